//! Origins against a mock store, real ones and local directories.

mod access;
mod azure;
mod directory;
mod gcs;
mod listing;
mod minio;
mod node;
mod reads;
mod versions;
mod writes;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay::internals::config::{BucketSource, Source};
use forebay::internals::origin::{self, Destination, Error, Object, Origin};
use futures_util::{StreamExt, TryStreamExt};

use crate::mock_s3::{ENVIRONMENT, MODIFIED, MockS3};

/// Keys that a client could mangle on the way.
const AWKWARD_KEYS: [&str; 16] = [
    "a b",
    "a+b",
    "a%20b",
    "a#b",
    "a?b=c",
    "a&b<c>",
    "a\nb",
    "a\x01\t\rb",
    " edge ",
    "\u{e9}",
    "e\u{301}",
    "A",
    "a",
    "~*'()!$,;:@=",
    "back\\slash",
    "%2E%2E/x",
];

const GZIP_OF_A: &[u8] = b"\x1f\x8b\x08\0\0\0\0\0\0\x03\x4b\x04\0\x43\xbe\xb7\xe8\x01\0\0\0";

/// The mock's credentials and no metadata lookups, overridden by `variables`.
fn environment(variables: &[(&str, &str)]) -> origin::Environment {
    let no_metadata = [("NO_GCE_CHECK", "true"), ("AZURE_TOKEN_CREDENTIALS", "dev")];
    let all = ENVIRONMENT.iter().chain(&no_metadata).chain(variables);
    all.copied().collect()
}

fn open_any(source: Source, variables: &[(&str, &str)]) -> Arc<dyn Destination> {
    origin::open_destination(&source, &environment(variables)).unwrap()
}

/// Opens a source as a raw dataset does.
async fn assert_finds_one_object(source: Source, variables: &[(&str, &str)], bytes: &[u8]) {
    let origin = origin::open_object(&source, &environment(variables)).unwrap();
    let objects = list(&origin).await.unwrap();
    assert_eq!(keys(&objects), [""]);
    assert_eq!(read(&origin, &objects[0]).await, bytes);
}

fn open(source: BucketSource, variables: &[(&str, &str)]) -> Arc<dyn Origin> {
    open_any(Source::S3(source), variables)
}

/// The whole listing, sorted by key.
async fn list(origin: &Arc<dyn Origin>) -> Result<Vec<Object>, Error> {
    let mut objects = origin.clone().list().try_concat().await?;
    objects.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(objects)
}

fn keys(objects: &[Object]) -> Vec<String> {
    objects
        .iter()
        .map(|object| String::from_utf8_lossy(&object.key).into())
        .collect()
}

/// What a read yields within `limit`, and the error that it ends with.
async fn read_within(
    origin: &Arc<dyn Origin>,
    object: &Object,
    range: Range<u64>,
    limit: Duration,
) -> (Vec<u8>, Option<Error>) {
    let mut body = origin
        .clone()
        .read(object.clone(), range, Instant::now() + limit);
    let mut bytes = Vec::new();
    while let Some(chunk) = body.next().await {
        match chunk {
            Ok(chunk) => bytes.extend_from_slice(&chunk),
            Err(error) => return (bytes, Some(error)),
        }
    }
    (bytes, None)
}

async fn read_range(origin: &Arc<dyn Origin>, object: &Object, range: Range<u64>) -> Vec<u8> {
    let (bytes, error) = read_within(origin, object, range, Duration::from_secs(60)).await;
    assert_eq!(error, None);
    bytes
}

async fn read(origin: &Arc<dyn Origin>, object: &Object) -> Vec<u8> {
    read_range(origin, object, 0..object.size).await
}

/// Lists objects that each hold their own key, and reads them. The first is " edge ".
async fn assert_serves_raw_keys(origin: &Arc<dyn Origin>, expected: &[&str]) -> Vec<Object> {
    let objects = list(origin).await.unwrap();
    assert_eq!(keys(&objects), expected);
    for object in &objects {
        assert_eq!(read(origin, object).await, object.key);
        assert!(object.modified > MODIFIED);
    }
    assert_eq!(read_range(origin, &objects[0], 1..5).await, b"edge");
    objects
}

/// Checks that a read fails for good, with no bytes, and with these words in its message.
async fn assert_unreadable(origin: &Arc<dyn Origin>, object: &Object, words: &[&str]) {
    let (bytes, error) = read_within(origin, object, 0..object.size, Duration::from_secs(60)).await;
    assert_eq!(bytes, b"");
    assert_permanent(error.unwrap(), words);
}

#[track_caller]
fn assert_permanent(error: Error, words: &[&str]) {
    assert!(matches!(error, Error::Permanent(_)), "{error:?}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
}

#[track_caller]
fn assert_transient(error: Error, words: &[&str]) {
    assert!(matches!(error, Error::Transient(_)), "{error:?}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// A mock that holds `bytes` as "key", an origin on it, and that object.
async fn one_object(bytes: &[u8]) -> (MockS3, Arc<dyn Origin>, Object) {
    let mock = MockS3::start();
    mock.put("key", bytes);
    let origin = open(mock.source(""), &[]);
    let object = list(&origin).await.unwrap().remove(0);
    (mock, origin, object)
}

#[test]
fn locations_and_ids_never_change() {
    let object = |key: &str| Object {
        key: key.into(),
        size: 7,
        identity: b"etag".into(),
        modified: 1,
    };
    let bucket = |prefix: &str, endpoint: Option<&str>, region: &str| {
        let (endpoint, region) = (endpoint.map(Into::into), Some(region.into()));
        open(
            BucketSource {
                bucket: "b".into(),
                prefix: prefix.into(),
                endpoint,
                region,
                anonymous: true,
                ..BucketSource::default()
            },
            &[],
        )
    };
    let directory = |path: &str| origin::open(&Source::Directory(path.into())).unwrap();
    let golden = [
        (
            bucket("p q/", None, "us-east-1"),
            bucket("", None, "eu-west-1"),
            "s3://b/p%20q/",
            "cd4e5e45534d3c6f4a4ef8cd257eaa42",
        ),
        (
            bucket("p q/", Some("HTTP://localhost:80/"), "a"),
            bucket("", Some("http://localhost"), "b"),
            "s3://b/p%20q/?endpoint=http://localhost",
            "395b2c64d59b4831cd6297389a96cc19",
        ),
        (
            directory("/missing//./p q"),
            directory("/missing/"),
            "file:///missing/p%20q/",
            "72abb51e08f9d2bcb46e7a4e6772dc9e",
        ),
    ];
    for (origin, parent, location, id) in golden {
        assert_eq!(origin.location(), location);
        let found = origin.id(&object("k"));
        assert_eq!(format!("{:032x}", u128::from_be_bytes(found.0)), id);
        assert_eq!(parent.id(&object("p q/k")), found);
        assert_ne!(
            origin.id(&Object {
                size: 8,
                ..object("k")
            }),
            found
        );
        assert_ne!(
            origin.id(&Object {
                identity: b"other".into(),
                ..object("k")
            }),
            found
        );
    }
}

#[test]
fn locations_and_ids_at_google_and_azure_never_change() {
    let object = Object {
        key: b"k".into(),
        size: 7,
        identity: b"17".into(),
        modified: 1,
    };
    let source = BucketSource {
        bucket: "b".into(),
        prefix: "p q/".into(),
        version_ids: true,
        anonymous: true,
        ..BucketSource::default()
    };
    let (google, azure) = (
        "https://storage.googleapis.com",
        "https://a.blob.core.windows.net",
    );
    for (source, location, place) in [
        (
            Source::Gcs(source.clone()),
            "gs://b/p%20q/".to_owned(),
            &["gs", google, "b"][..],
        ),
        (
            Source::Azure(source),
            format!("az://b/p%20q/?endpoint={azure}&version_ids"),
            &["az", &format!("{azure}/b")],
        ),
    ] {
        let origin = open_any(source, &[("AZURE_STORAGE_ACCOUNT", "a")]);
        assert_eq!(origin.location(), location);
        let fields = place.iter().chain(&["p q/k", "17", "\x07\0\0\0\0\0\0\0"]);
        let fields = Vec::from_iter(fields.map(|field| field.as_bytes()));
        assert_eq!(origin.id(&object), origin::ObjectId::derive(&fields));
    }
}
