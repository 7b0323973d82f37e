//! Turns keys, and whatever a server says, into text that is safe in a URL or a log, and reads
//! HTTP's dates.

use std::fmt::Write;

use jiff::fmt::rfc2822::DateTimeParser;
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode};

/// The most characters of a server's words that a message repeats.
const MAX_EXCERPT: usize = 300;

/// All but the unreserved characters of RFC 3986, as Signature Version 4 asks.
const QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
const PATH: &AsciiSet = &QUERY.remove(b'/');
/// Locations feed stored hashes, so this set can never change.
const LOCATION: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');

pub fn in_query(value: &(impl AsRef<[u8]> + ?Sized)) -> String {
    percent_encode(value.as_ref(), QUERY).to_string()
}

pub fn in_path(key: &[u8]) -> String {
    percent_encode(key, PATH).to_string()
}

pub fn in_location(path: &[u8]) -> String {
    percent_encode(path, LOCATION).to_string()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A key in double quotes, with control characters and stray bytes escaped.
pub fn quoted(key: &[u8]) -> String {
    let mut text = String::from('"');
    for chunk in key.utf8_chunks() {
        let _ = write!(
            text,
            "{}{}",
            chunk.valid().escape_debug(),
            chunk.invalid().escape_ascii()
        );
    }
    text + "\""
}

/// The start of someone else's words, on one line.
pub fn excerpt(words: &str) -> String {
    let kept = words.trim().chars().take(MAX_EXCERPT);
    kept.map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// An HTTP date, in seconds since the Unix epoch.
pub fn http_date(date: &str) -> Option<i64> {
    let time = DateTimeParser::new().parse_timestamp(date).ok()?;
    Some(time.as_second())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_stays_on_one_line() {
        assert_eq!(quoted(b"a\n\x1b\"\xff\xc3\xa9"), r#""a\n\u{1b}\"\xffé""#);
        assert_eq!(excerpt(" a\r\n\x1bb "), "a   b");
        assert_eq!(excerpt(&"é".repeat(1000)).chars().count(), MAX_EXCERPT);
    }
}
