//! Identities at stores that follow HTTP's rules for conditional requests: S3 and Azure.

use std::ops::Range;

use http::header::{IF_MATCH, IF_UNMODIFIED_SINCE, RANGE};
use http::request::Builder;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimePrinter;

use super::http::header;
use super::resume::Reply;
use super::{Body, Error, Object, range, text};

/// Starts a stored identity that has a version ID. The ID, a zero byte and the validator follow.
const PINNED: u8 = 1;

pub struct Identity<'a> {
    pub validator: Validator<'a>,
    /// The store's name for this version, which outlasts an overwrite.
    pub version_id: Option<&'a str>,
}

impl<'a> Identity<'a> {
    /// From the fields of a listing's entry.
    pub fn listed(etag: &'a str, modified: i64, version_id: Option<&'a str>) -> Self {
        Self {
            validator: match etag.trim() {
                "" | "\"\"" => Validator::Modified(modified),
                etag => Validator::etag(etag.as_bytes()),
            },
            version_id: version_id.filter(|id| !id.is_empty() && !id.contains('\0')),
        }
    }

    pub fn of(object: &'a Object) -> Self {
        let pinned = || {
            let rest = object.identity.strip_prefix(&[PINNED])?;
            let (id, validator) = rest.split_at(rest.iter().position(|&byte| byte == 0)?);
            Some((str::from_utf8(id).ok(), &validator[1..]))
        };
        let (version_id, validator) = pinned().unwrap_or((None, &object.identity));
        Self {
            validator: Validator::decode(validator),
            version_id,
        }
    }

    /// The stored form.
    pub fn encode(&self) -> Vec<u8> {
        match self.version_id {
            Some(id) => [&[PINNED], id.as_bytes(), &[0], &self.validator.encode()].concat(),
            None => self.validator.encode(),
        }
    }

    /// `/KEY`, with the version ID, if there is one, in the query under `parameter`.
    pub fn target(&self, key: &[u8], parameter: &str) -> String {
        let query = self
            .version_id
            .map(|id| format!("?{parameter}={}", text::in_query(id)));
        format!("/{}{}", text::in_path(key), query.unwrap_or_default())
    }

    /// A GET of `wanted` from this version only.
    ///
    /// A version ID does not replace the condition: S3 reuses `null`, and a store may ignore it.
    pub fn request(&self, wanted: &Range<u64>) -> Result<Builder, Error> {
        let (name, value) = self.validator.condition().ok_or_else(|| {
            Error::Permanent("its listed ETag is not valid in HTTP; upload it again".into())
        })?;
        Ok(Request::builder()
            .header(RANGE, range::header_for(wanted))
            .header(name, value))
    }

    /// Checks the reply to [`Self::request`].
    pub fn accept(
        &self,
        response: Response<Body>,
        wanted: &Range<u64>,
        size: u64,
    ) -> Result<Reply, Error> {
        self.validator.check(response.headers())?;
        range::accept(response, wanted, size)
    }
}

/// What tells one version of an object from the next.
#[derive(Debug, PartialEq)]
pub enum Validator<'a> {
    /// Opaque, and without its quotes.
    ETag(&'a [u8]),
    /// Seconds since the Unix epoch, for stores whose listings have no ETags.
    Modified(i64),
}

impl<'a> Validator<'a> {
    fn etag(quoted: &'a [u8]) -> Self {
        let bare = quoted
            .strip_prefix(b"\"")
            .and_then(|rest| rest.strip_suffix(b"\""));
        Self::ETag(bare.unwrap_or(quoted))
    }

    /// The stored form. No ETag starts with a control character, which HTTP forbids.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::ETag(tag) => tag.to_vec(),
            Self::Modified(time) => [&[0][..], &time.to_le_bytes()].concat(),
        }
    }

    fn decode(identity: &'a [u8]) -> Self {
        match identity
            .strip_prefix(&[0])
            .and_then(|time| time.try_into().ok())
        {
            Some(time) => Self::Modified(i64::from_le_bytes(time)),
            None => Self::ETag(identity),
        }
    }

    fn condition(&self) -> Option<(HeaderName, HeaderValue)> {
        Some(match *self {
            Self::ETag(tag) => (IF_MATCH, [b"\"", tag, b"\""].concat().try_into().ok()?),
            Self::Modified(time) => {
                let time = Timestamp::from_second(time).ok()?;
                let date = DateTimePrinter::new()
                    .timestamp_to_rfc9110_string(&time)
                    .ok()?;
                (IF_UNMODIFIED_SINCE, date.try_into().ok()?)
            }
        })
    }

    /// Stores and caches may ignore the condition, so the reply must name this version too.
    fn check(&self, headers: &HeaderMap) -> Result<(), Error> {
        let (name, found) = match self {
            Self::ETag(_) => (
                "ETag",
                headers
                    .get("etag")
                    .map(|tag| Validator::etag(tag.as_bytes())),
            ),
            Self::Modified(_) => {
                let time = header(headers, "last-modified").and_then(text::http_date);
                ("Last-Modified", time.map(Validator::Modified))
            }
        };
        match found {
            Some(found) if found == *self => Ok(()),
            Some(_) => Err(Error::stale("changed")),
            None => Err(Error::Permanent(format!(
                "the reply has no {name}, so it may be another version; check the store and any proxy"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_forms_never_change_and_read_back() {
        for (etag, id, stored) in [
            ("\"e\"", None, &b"e"[..]),
            ("e", Some(""), b"e"),
            ("e", Some("v 1"), b"\x01v 1\0e"),
            ("", None, b"\0\x07\0\0\0\0\0\0\0"),
            ("", Some("v"), b"\x01v\0\0\x07\0\0\0\0\0\0\0"),
        ] {
            let listed = Identity::listed(etag, 7, id);
            let object = Object {
                identity: listed.encode(),
                ..Object::default()
            };
            assert_eq!(object.identity, stored);
            let read = Identity::of(&object);
            assert_eq!(
                (read.validator, read.version_id),
                (listed.validator, listed.version_id)
            );
        }
    }
}
