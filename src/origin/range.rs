//! Ranged GETs: the checks that a reply passes before any of its bytes count.

use std::ops::Range;

use http::{HeaderMap, Response, StatusCode};

use super::http::header;
use super::resume::Reply;
use super::{Body, Error, text};

/// How much to discard when a store ignores `Range` and sends the whole object. Past this, reading
/// an object in pieces would download it many times over.
const MAX_DISCARD: u64 = 64 << 20;

/// The value of a `Range` header.
pub fn header_for(wanted: &Range<u64>) -> String {
    format!("bytes={}-{}", wanted.start, wanted.end - 1)
}

/// Places a reply within an object of `size` bytes, or refuses it.
pub fn accept(response: Response<Body>, wanted: &Range<u64>, size: u64) -> Result<Reply, Error> {
    Ok(Reply {
        offset: first_byte(response.status(), response.headers(), wanted, size)?,
        body: response.into_body(),
    })
}

/// Where in the object the reply's body starts, if it is certain to cover the start of `wanted`.
fn first_byte(
    status: StatusCode,
    headers: &HeaderMap,
    wanted: &Range<u64>,
    size: u64,
) -> Result<u64, Error> {
    let length = header(headers, "content-length").and_then(|length| length.parse::<u64>().ok());
    let stated = header(headers, "content-range");
    let (sent, total) = match (status.as_u16(), stated, length) {
        (200 | 206, Some(stated), _) => content_range(stated),
        (200, None, Some(length)) => Some((0..length, length)),
        // With no length, only a request for everything leaves no doubt about what was sent.
        (200, None, None) if *wanted == (0..size) && !headers.contains_key("content-encoding") => {
            Some((0..size, size))
        }
        _ => None,
    }
    .filter(|(sent, _)| sent.contains(&wanted.start))
    .filter(|(sent, _)| length.is_none_or(|length| length == sent.end - sent.start))
    .ok_or_else(|| {
        Error::Transient(format!(
            "asked for bytes {wanted:?} and got {status} with Content-Range {} and Content-Length \
             {}; check that the store and any proxy support ranges",
            text::excerpt(stated.unwrap_or("none")),
            length.map_or("none".into(), |length| length.to_string()),
        ))
    })?;
    if total != size {
        return Err(Error::stale(&format!("went from {size} to {total} bytes")));
    }
    if wanted.start - sent.start > MAX_DISCARD {
        return Err(Error::Permanent(
            "the store ignored the Range header; large objects need a store that supports it"
                .into(),
        ));
    }
    Ok(sent.start)
}

/// Parses `bytes FIRST-LAST/TOTAL` (RFC 9110, section 14.4).
fn content_range(value: &str) -> Option<(Range<u64>, u64)> {
    let (span, total) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = span.split_once('-')?;
    let [first, last, total] = [first, last, total].map(|number| number.parse::<u64>().ok());
    let (first, last, total) = (first?, last?, total?);
    (first <= last && last < total).then(|| (first..last + 1, total))
}

#[cfg(test)]
mod tests {
    use http::HeaderName;

    use super::*;

    fn start(status: u16, range: &str, length: &str, wanted: Range<u64>, size: u64) -> Option<u64> {
        let headers = [("content-range", range), ("content-length", length)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        first_byte(
            status.try_into().unwrap(),
            &headers.collect(),
            &wanted,
            size,
        )
        .ok()
    }

    #[test]
    fn a_reply_counts_only_when_its_place_in_the_object_is_certain() {
        assert_eq!(start(206, "bytes 10-19/100", "10", 10..20, 100), Some(10));
        assert_eq!(start(200, "bytes 10-19/100", "", 10..20, 100), Some(10));
        assert_eq!(start(200, "", "100", 10..20, 100), Some(0));
        assert_eq!(start(200, "", "", 0..100, 100), Some(0));
        for (status, range, length) in [
            (200, "", "10"),
            (200, "", ""),
            (204, "", "100"),
            (206, "", "10"),
            (206, "bytes 11-20/100", "10"),
            (206, "bytes 0-9/100", "10"),
            (206, "bytes 10-19/101", "10"),
            (206, "bytes 10-19/*", "10"),
            (206, "bytes 10-19/100", "100"),
            (206, "bytes 19-10/100", ""),
            (206, "bytes 10-18446744073709551615/100", ""),
        ] {
            assert_eq!(
                start(status, range, length, 10..20, 100),
                None,
                "{status} {range} {length}"
            );
        }
    }

    #[test]
    fn offsets_past_4_gib_work_but_not_by_discarding() {
        let (far, size) = (5 << 30..(5 << 30) + 1, 6 << 30);
        let range = format!("bytes {0}-{0}/{size}", far.start);
        assert_eq!(start(206, &range, "1", far.clone(), size), Some(far.start));
        assert_eq!(start(200, "", &size.to_string(), far, size), None);
    }
}
