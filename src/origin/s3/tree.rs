//! HeadObject, listings by level, conditional deletes, and the clean-up of abandoned uploads.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::IF_MATCH;
use http::{HeaderMap, Method, Request, StatusCode};

use super::put::upload_query;
use super::{Bucket, draft, list};
use crate::origin::http::{collect, header};
use crate::origin::identity::Identity;
use crate::origin::listing::{Page, Pages};
use crate::origin::refusal::Failure;
use crate::origin::tree::{Described, Draft, Labels, Tree};
use crate::origin::{Error, Object, text, xml};

/// The names and forms that s3fs uses: decimal numbers, and a mode with its file type.
const MODE: &str = "x-amz-meta-mode";
const UID: &str = "x-amz-meta-uid";
const GID: &str = "x-amz-meta-gid";
const MTIME: &str = "x-amz-meta-mtime";
const TOKEN: &str = "x-amz-meta-forebay-write";
const KEPT: [&str; 5] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
];
/// A thousand uploads of the longest key.
const MAX_UPLOADS_BYTES: usize = 4 << 20;

impl Tree for Bucket {
    fn describe<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Described>, Error>> {
        Box::pin(async move {
            match self.head(key).await {
                // A reply to HEAD has no document. A listing's names the cause, or the region.
                Err(Error::Permanent(_)) => {
                    list::level(self, key, None, 1).await?;
                    self.head(key).await
                }
                outcome => outcome,
            }
        })
    }

    fn level<'a>(
        &'a self,
        prefix: &'a str,
        token: Option<&'a str>,
        most: usize,
    ) -> BoxFuture<'a, Result<Page, Error>> {
        list::level(self, prefix, token, most.min(Self::PAGE_KEYS)).boxed()
    }

    fn store(self: Arc<Self>, draft: Draft) -> BoxFuture<'static, Result<Option<Object>, Error>> {
        draft::store(self, draft).boxed()
    }

    fn erase<'a>(&'a self, object: &'a Object) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            let path = self.path(&object.key);
            let mut condition = etag(object);
            // Many stores pay no heed to a condition on a delete.
            if condition.is_some() {
                let now = self.describe(&String::from_utf8_lossy(&object.key)).await?;
                if now.is_none_or(|now| now.object.identity != object.identity) {
                    return Ok(());
                }
            }
            loop {
                let mut request = Request::builder().method(Method::DELETE);
                if let Some(etag) = &condition {
                    request = request.header(IF_MATCH, etag);
                }
                let Err(failure) = self.send_hashed(request, &path, Bytes::new()).await else {
                    return Ok(());
                };
                match failure.refusal.status {
                    StatusCode::NOT_FOUND | StatusCode::PRECONDITION_FAILED => return Ok(()),
                    StatusCode::NOT_IMPLEMENTED if condition.take().is_some() => {}
                    _ => return Err(failure.error),
                }
            }
        })
    }

    fn tidy<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        Box::pin(async move {
            for id in self.uploads(key).await.map_err(|failure| failure.error)? {
                match self.abandon(key, &upload_query(&id)).await {
                    Err(failure) if failure.refusal.status != StatusCode::NOT_FOUND => {
                        return Err(failure.error);
                    }
                    _ => {}
                }
            }
            Ok(())
        })
    }
}

impl Bucket {
    async fn head(&self, key: &str) -> Result<Option<Described>, Error> {
        let (request, path) = (Request::head("/"), self.path(key.as_bytes()));
        let response = match self.send(request, &path, Bytes::new()).await {
            Ok(response) => response,
            Err(failure) if failure.refusal.status == StatusCode::NOT_FOUND => return Ok(None),
            Err(failure) => return Err(failure.error),
        };
        let headers = response.headers();
        let size = header(headers, "content-length").and_then(|length| length.parse().ok());
        let no_length =
            || Error::Permanent("the reply has no length; check the store and any proxy".into());
        let modified = header(headers, "last-modified")
            .and_then(text::http_date)
            .unwrap_or(0);
        let etag = header(headers, "etag").unwrap_or_default();
        let object = Object {
            key: key.into(),
            size: size.ok_or_else(no_length)?,
            identity: Identity::listed(etag, modified, None).encode(),
            modified,
        };
        let labels = labels(headers);
        Ok(Some(Described { object, labels }))
    }

    /// The IDs of the unfinished uploads to exactly this key.
    async fn uploads(&self, key: &str) -> Result<Vec<String>, Failure> {
        let key = format!("{}{key}", self.prefix);
        let target = format!("?uploads=&prefix={}", text::in_query(&key));
        let response = self.send(Request::builder(), &target, Bytes::new()).await?;
        let document = collect(response.into_body(), MAX_UPLOADS_BYTES).await?;
        let (mut ids, mut id, mut is_ours) = (Vec::new(), None, false);
        let visited = xml::visit(&document, "ListMultipartUploadsResult", |path, value| {
            match path {
                "Upload/Key" => is_ours = value == key,
                "Upload/UploadId" => id = Some(value),
                "Upload" => ids.extend(id.take().filter(|_| std::mem::take(&mut is_ours))),
                _ => {}
            }
            Ok(())
        });
        visited.map_err(|cause| {
            let cause = text::excerpt(&cause);
            Error::Permanent(format!("the reply is not a list of uploads ({cause})"))
        })?;
        Ok(ids)
    }
}

/// In quotes. None for a marker, and at a store that has no ETags.
pub(super) fn etag(object: &Object) -> Option<String> {
    let tag = str::from_utf8(&object.identity).ok()?;
    (!tag.is_empty() && !tag.contains(char::is_control)).then(|| format!("\"{tag}\""))
}

fn labels(headers: &HeaderMap) -> Labels {
    let number = |name| header(headers, name)?.parse::<u32>().ok();
    let others = headers.iter().filter_map(|(name, value)| {
        let name = name.as_str();
        let is_foreign =
            name.starts_with("x-amz-meta-") && ![MODE, UID, GID, MTIME, TOKEN].contains(&name);
        let value = value.to_str().ok()?;
        (is_foreign || KEPT.contains(&name)).then(|| (name.into(), value.into()))
    });
    Labels {
        // Without a file type it is some other tool's, in a base that is not known.
        mode: number(MODE)
            .filter(|mode| [libc::S_IFREG, libc::S_IFDIR].contains(&(mode & !0o7777)))
            .map(|mode| mode & 0o7777),
        uid: number(UID),
        gid: number(GID),
        mtime: header(headers, MTIME).and_then(parse_time),
        token: header(headers, TOKEN).map(String::from),
        others: others.collect(),
    }
}

fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanos = format!("{fraction:0<9}").get(..9)?.parse().ok()?;
    Some((seconds.parse().ok()?, nanos))
}

pub(super) fn headers(draft: &Draft) -> impl Iterator<Item = (String, String)> {
    let labels = &draft.labels;
    let kind = match draft.key.ends_with('/') {
        true => libc::S_IFDIR,
        false => libc::S_IFREG,
    };
    let ours = [
        (MODE, labels.mode.map(|mode| (mode | kind).to_string())),
        (UID, labels.uid.map(|uid| uid.to_string())),
        (GID, labels.gid.map(|gid| gid.to_string())),
        (MTIME, labels.mtime.map(|(s, n)| format!("{s}.{n:09}"))),
        (TOKEN, labels.token.clone()),
    ];
    (ours.into_iter())
        .filter_map(|(name, value)| Some((name.into(), value?)))
        .chain(labels.others.iter().cloned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_of_other_tools_are_read_or_passed_over() {
        assert_eq!(parse_time("12"), Some((12, 0)));
        assert_eq!(parse_time("12.5"), Some((12, 500_000_000)));
        assert_eq!(parse_time("-1.0000000019"), Some((-1, 1)));
        assert_eq!(["", "2020-01-01", "1.é"].map(parse_time), [None; 3]);
    }
}
