//! Writing: what every destination promises, and uploads to a store that fails.

use std::fs;

use bytes::Bytes;
use forebay::internals::origin::{Body, Destination, IfExists};
use futures_util::stream;

use super::*;
use crate::mock_s3::{Fault, Request};

/// Takes two whole parts and a short one.
pub const LARGE: usize = (16 << 20) + 5;

fn body(bytes: &[u8], end: Option<Error>) -> Body {
    let chunks = Vec::from_iter(bytes.chunks(3_000_001).map(Bytes::copy_from_slice).map(Ok));
    stream::iter(chunks)
        .chain(stream::iter(end.map(Err)))
        .boxed()
}

pub async fn write(
    to: &Arc<dyn Destination>,
    key: &str,
    bytes: &[u8],
    if_exists: IfExists,
) -> Result<(), Error> {
    to.clone()
        .write(key.into(), bytes.len() as u64, body(bytes, None), if_exists)
        .await
}

/// `stored` looks at the destination by other means. A `conditional` one has [`IfExists::Fail`].
pub async fn assert_keeps_its_promises(
    to: &Arc<dyn Destination>,
    conditional: bool,
    stored: impl Fn(&str) -> Option<Vec<u8>>,
) {
    for (key, size) in [("a +é%20&", 7), ("a/large", LARGE)] {
        let (old, new) = (noise(size), vec![1; size]);
        let cancelled = Some(Error::Permanent("cancelled".into()));
        for (stated, end, words) in [
            (size, cancelled, "cancelled"),
            (size + 1, None, "fewer"),
            (size - 1, None, "more"),
        ] {
            let write =
                to.clone()
                    .write(key.into(), stated as u64, body(&old, end), IfExists::Fail);
            assert_permanent(write.await.unwrap_err(), &["cannot write", words]);
            assert!(stored(key).is_none(), "{key}: {words}");
        }
        write(to, key, &old, IfExists::Fail).await.unwrap();
        if conditional {
            assert_permanent(
                write(to, key, &new, IfExists::Fail).await.unwrap_err(),
                &["already exists"],
            );
        }
        assert!(stored(key).unwrap() == old, "{key}");
        write(to, key, &new, IfExists::Replace).await.unwrap();
        assert!(stored(key).unwrap() == new, "{key}");
    }
    write(to, "b", b"b", IfExists::Fail).await.unwrap();
    assert_eq!(to.clone().names("a ".into()).await.unwrap(), ["a +é%20&"]);
    for _ in 0..2 {
        to.clone().delete("a +é%20&".into()).await.unwrap();
    }
    assert_eq!(
        keys(&list(&(to.clone() as _)).await.unwrap()),
        ["a/large", "b"]
    );
}

#[tokio::test]
async fn a_directory_keeps_its_promises_and_takes_no_path_that_leads_out() {
    let home = tempfile::tempdir().unwrap();
    let root = home.path().join("new/place");
    let to = open_any(Source::Directory(root.clone()), &[]);
    assert_eq!(to.clone().names(String::new()).await, Ok(Vec::new()));
    assert_keeps_its_promises(&to, true, |key| fs::read(root.join(key)).ok()).await;
    let outside = home.path().join("outside");
    for key in ["../../outside", outside.to_str().unwrap()] {
        assert_permanent(
            write(&to, key, b"x", IfExists::Fail).await.unwrap_err(),
            &["below the directory"],
        );
    }
    assert!(!outside.exists());
    write(&to, "empty", b"", IfExists::Fail).await.unwrap();
    assert_eq!(fs::read(root.join("empty")).unwrap(), b"");
}

/// S3's answer to each step of a multipart upload.
fn multipart(sent: &Request) -> Fault {
    let document =
        |root, field| Fault::Reply(200, format!("<{root}><{field}>u 1</{field}></{root}>"));
    match (sent.method.as_str(), sent.query("partNumber")) {
        ("PUT", Some(number)) => Fault::Answer(
            200,
            vec![("etag", format!("\"e{}\"", number[0] as char))],
            Vec::new(),
        ),
        ("POST", _) if sent.query("uploadId").is_none() => {
            document("InitiateMultipartUploadResult", "UploadId")
        }
        ("POST", _) => document("CompleteMultipartUploadResult", "ETag"),
        _ => Fault::Reply(204, String::new()),
    }
}

#[tokio::test]
async fn each_step_is_retried_even_when_the_error_comes_with_status_200() {
    let mock = MockS3::start();
    let mut seen = std::collections::HashSet::new();
    mock.inject(move |sent| {
        Some(match seen.insert(sent.target.clone()) {
            false => multipart(sent),
            true if sent.method == "POST" => Fault::Error(200, "InternalError"),
            true if sent.target.ends_with('2') => Fault::Reset,
            true => Fault::Error(503, "SlowDown"),
        })
    });
    let to = open_any(Source::S3(mock.source("")), &[]);
    write(&to, "key", &noise(LARGE), IfExists::Fail)
        .await
        .unwrap();
    let mut requests = mock.requests();
    assert_eq!(requests.len(), 10);
    let last = requests.pop().unwrap();
    let parts =
        (1..=3).map(|n| format!("<Part><PartNumber>{n}</PartNumber><ETag>\"e{n}\"</ETag></Part>"));
    assert!(String::from_utf8_lossy(&last.body).contains(&String::from_iter(parts)));
    assert_eq!(
        (
            last.header("if-none-match"),
            last.query("uploadId").unwrap()
        ),
        ("*", b"u 1".into())
    );
}

#[tokio::test]
async fn a_lost_reply_is_a_success_only_if_the_stored_bytes_are_ours() {
    let mock = MockS3::start();
    let to = open_any(Source::S3(mock.source("")), &[]);
    mock.put("key", "ours");
    for (bytes, succeeds) in [(b"ours", true), (b"else", false)] {
        mock.inject_next([Fault::Reset, Fault::Error(412, "PreconditionFailed")]);
        assert_eq!(
            write(&to, "key", bytes, IfExists::Fail).await.is_ok(),
            succeeds
        );
    }
}

#[tokio::test]
async fn a_denied_part_names_the_permission_and_aborts_the_upload() {
    let mock = MockS3::start();
    mock.inject(|sent| {
        Some(if sent.method == "PUT" {
            Fault::Error(403, "AccessDenied")
        } else {
            multipart(sent)
        })
    });
    let to = open_any(Source::S3(mock.source("")), &[]);
    let error = write(&to, "key", &noise(LARGE), IfExists::Fail)
        .await
        .unwrap_err();
    assert_permanent(
        error,
        &["cannot write \"key\" in s3://bucket/", "s3:PutObject"],
    );
    assert!(mock.requests().iter().any(|sent| sent.method == "DELETE"));
}
