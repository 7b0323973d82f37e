//! A range of one generation of an object.

use std::ops::Range;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, RANGE};
use http::{HeaderMap, Request, StatusCode};

use super::Bucket;
use crate::origin::http::header;
use crate::origin::refusal::Failure;
use crate::origin::resume::{Fetch, Meter, Reply};
use crate::origin::{Error, Object, range, text};

impl Fetch for Bucket {
    async fn fetch(&self, object: &Object, wanted: Range<u64>) -> Result<Reply, Error> {
        let (name, generation) = (self.name(&object.key), text::in_query(&object.identity));
        let url = format!(
            "{}/{name}?alt=media&generation={generation}",
            self.objects("/download")
        );
        // Unless gzip is accepted, Google decompresses an object stored in it, and ignores `Range`.
        let request = Request::builder()
            .header(RANGE, range::header_for(&wanted))
            .header(ACCEPT_ENCODING, "gzip");
        let response = self.send(request, &url, Bytes::new()).await.map_err(gone)?;
        let sent = match header(response.headers(), "x-goog-generation") {
            Some(generation) => generation.to_owned(),
            // Emulators leave it out. A generation that was live before the reply and is live
            // after it is the one that was sent.
            None => self.live_generation(&object.key).await.map_err(gone)?,
        };
        if sent.as_bytes() != object.identity {
            return Err(Error::stale("changed"));
        }
        check_encoding(response.headers())?;
        range::accept(response, &wanted, object.size)
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}

fn gone(failure: Failure) -> Error {
    match failure.refusal.status {
        StatusCode::NOT_FOUND => Error::version_gone(),
        _ => failure.error,
    }
}

/// Refuses bytes that were compressed or decompressed on the way.
fn check_encoding(headers: &HeaderMap) -> Result<(), Error> {
    let sent = header(headers, "content-encoding").unwrap_or("identity");
    match header(headers, "x-goog-stored-content-encoding") {
        Some(stored)
            if stored.eq_ignore_ascii_case("gzip") != sent.eq_ignore_ascii_case("gzip") =>
        {
            Err(Error::Permanent(format!(
                "it is stored with encoding {} but came as {}; set its Cache-Control to \
                 no-transform, and check any proxy",
                text::excerpt(stored),
                text::excerpt(sent)
            )))
        }
        _ => Ok(()),
    }
}
