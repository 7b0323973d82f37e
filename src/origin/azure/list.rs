//! One page of List Blobs.

use bytes::Bytes;
use http::Request;
use percent_encoding::percent_decode_str;

use super::Container;
use crate::origin::http::collect;
use crate::origin::identity::Identity;
use crate::origin::listing::{self, Page, Pages, Query};
use crate::origin::refusal::Failure;
use crate::origin::{Error, Object, text, xml};

/// More than a page of names of 1024 characters takes.
const MAX_PAGE_BYTES: usize = 32 << 20;

impl Pages for Container {
    const PAGE_KEYS: usize = 5000;
    const SEEKS: bool = false;

    async fn page(&self, query: &Query) -> Result<Page, Failure> {
        let mut target = format!("?restype=container&comp=list&maxresults={}", query.keys);
        let prefix = format!("{}{}", self.prefix, query.stem);
        for (name, value) in [("prefix", Some(&prefix)), ("marker", query.token.as_ref())] {
            if let Some(value) = value.filter(|value| !value.is_empty()) {
                target += &format!("&{name}={}", text::in_query(value));
            }
        }
        let response = self.send(Request::builder(), &target, Bytes::new()).await?;
        let document = collect(response.into_body(), MAX_PAGE_BYTES).await?;
        let Page { objects, next } = parse(&document, self.version_ids).map_err(|cause| {
            Error::Transient(format!(
                "the reply is not a List Blobs page ({}); check that the endpoint is an Azure Blob service",
                text::excerpt(&cause)
            ))
        })?;
        let unversioned = |object| Identity::of(object).version_id.is_none();
        if self.version_ids
            && query.is_first()
            && !objects.is_empty()
            && objects.iter().all(unversioned)
        {
            listing::warn_of_no_version_ids(&self.location);
        }
        let objects = objects
            .into_iter()
            .filter_map(|object| listing::below(&self.prefix, object));
        Ok(Page {
            objects: objects.collect(),
            next,
        })
    }
}

#[derive(Default)]
struct Blob {
    name: Option<String>,
    /// The name has characters that XML cannot hold, and so is percent-encoded.
    encoded: bool,
    size: Option<u64>,
    etag: String,
    modified: i64,
    version_id: Option<String>,
    is_directory: bool,
}

impl Blob {
    fn into_object(self) -> Result<Object, &'static str> {
        let name = self.name.ok_or("an entry has no name")?;
        let mut key = match self.encoded {
            true => percent_decode_str(&name).collect(),
            false => name.into_bytes(),
        };
        if self.is_directory {
            key.push(b'/');
        }
        Ok(Object {
            key,
            size: self.size.ok_or("an entry has no valid size")?,
            identity: Identity::listed(&self.etag, self.modified, self.version_id.as_deref())
                .encode(),
            modified: self.modified,
        })
    }
}

fn parse(document: &[u8], version_ids: bool) -> Result<Page, String> {
    let (mut objects, mut next, mut blob) = (Vec::new(), None, Blob::default());
    let mut has_blobs = false;
    xml::visit(document, "EnumerationResults", |path, value| {
        match path.strip_prefix("Blobs/Blob/").unwrap_or(path) {
            "Name" => blob.name = Some(value),
            "Name@Encoded" => blob.encoded = value == "true",
            "VersionId" if version_ids => blob.version_id = Some(value),
            "Properties/Content-Length" => blob.size = value.trim().parse().ok(),
            "Properties/Etag" => blob.etag = value,
            "Properties/ResourceType" => blob.is_directory = value == "directory",
            "Properties/Last-Modified" => blob.modified = text::http_date(&value).unwrap_or(0),
            "Blobs/Blob" => objects.push(std::mem::take(&mut blob).into_object()?),
            "Blobs" => has_blobs = true,
            "NextMarker" if !value.is_empty() => next = Some(value),
            _ => {}
        }
        Ok(())
    })?;
    // A list of containers has the same root.
    has_blobs
        .then_some(Page { objects, next })
        .ok_or("it has no <Blobs>".into())
}
