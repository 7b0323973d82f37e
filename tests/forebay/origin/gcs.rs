//! Google Cloud Storage: an emulator for the API's shape, and scripted replies for what it lacks.

use forebay::internals::origin::IfExists;
use serde_json::json;

use super::writes::{LARGE, assert_keeps_its_promises, write};
use super::*;
use crate::mock_s3::{Fault, MODIFIED, Request};
use crate::servers::GcsEmulator;

const TOKEN: (&str, &str) = ("CLOUDSDK_AUTH_ACCESS_TOKEN", "static-token");

fn scripted(variables: &[(&str, &str)]) -> (MockS3, Arc<dyn Destination>, Arc<dyn Origin>) {
    let mock = MockS3::start();
    let store = open_any(Source::Gcs(mock.source("p/")), variables);
    (mock, store.clone(), store)
}

fn object(size: usize) -> Object {
    Object {
        key: b"../b".into(),
        size: size as u64,
        identity: b"17".into(),
        modified: MODIFIED,
    }
}

fn media(generation: &str, stored: &str, sent: &str, bytes: &[u8]) -> Fault {
    let headers = [
        ("x-goog-generation", generation),
        ("x-goog-stored-content-encoding", stored),
        ("content-encoding", sent),
    ];
    Fault::Answer(
        200,
        headers.map(|(name, value)| (name, value.into())).into(),
        bytes.into(),
    )
}

fn refusal(status: u16, reason: &str, message: &str) -> Fault {
    Fault::Reply(
        status,
        json!({"error": {"message": message, "errors": [{"reason": reason}]}}).to_string(),
    )
}

#[tokio::test]
async fn the_emulator_lists_raw_keys_and_serves_only_the_listed_generation() {
    let emulator = GcsEmulator::start();
    // Google allows no line ends in a name.
    let mut expected = Vec::from_iter(
        AWKWARD_KEYS
            .into_iter()
            .filter(|key| !key.contains(['\n', '\r'])),
    );
    // The emulator refuses `..`.
    expected.extend(["x//y", "/lead", "p/./q"]);
    expected.sort();
    expected
        .iter()
        .for_each(|key| emulator.put(&format!("p +é/{key}"), key.as_bytes()));
    emulator.put("p +é2", b"outside");
    let source = BucketSource {
        endpoint: None,
        ..emulator.0.source("p +é/")
    };
    let host = emulator.0.endpoint.replace("http://", "");
    let origin: Arc<dyn Origin> =
        open_any(Source::Gcs(source), &[("STORAGE_EMULATOR_HOST", &host)]);
    assert!(origin.location().ends_with(&emulator.0.endpoint));
    let objects = assert_serves_raw_keys(&origin, &expected).await;
    emulator.put("p +é/ edge ", b" EDGE ");
    assert_unreadable(&origin, &objects[0], &["changed"]).await;

    assert_finds_one_object(Source::Gcs(emulator.0.source("p +é2")), &[], b"outside").await;

    let missing = BucketSource {
        bucket: "missing".into(),
        ..emulator.0.source("")
    };
    let error = list(&(open_any(Source::Gcs(missing), &[]) as _))
        .await
        .unwrap_err();
    assert_permanent(error, &["gs://missing/", "bucket's name"]);
}

#[tokio::test]
async fn the_emulator_takes_simple_and_resumable_uploads() {
    let emulator = GcsEmulator::start();
    let to = open_any(Source::Gcs(emulator.0.source("p/")), &[]);
    assert_keeps_its_promises(&to, false, |key| emulator.get(&format!("p/{key}"), "media")).await;
}

#[tokio::test]
async fn a_long_listing_follows_tokens_in_several_lanes() {
    let (mock, _, origin) = scripted(&[]);
    let names = Vec::from_iter((0..20_000).map(|number| format!("p/{number:05}")));
    let expected = Vec::from_iter(names.iter().map(|name| name[2..].to_owned()));
    mock.inject(move |sent| {
        let text = |name| String::from_utf8(sent.query(name).unwrap_or_default()).unwrap();
        let offset = text("startOffset");
        let start = text("pageToken")
            .parse()
            .unwrap_or(names.partition_point(|name| *name < offset));
        let end = names
            .len()
            .min(start + text("maxResults").parse::<usize>().unwrap());
        let items = names[start..end]
            .iter()
            .map(|name| format!(r#"{{"name":"{name}","size":"1","generation":"2"}}"#));
        let (items, next) = (
            Vec::from_iter(items).join(","),
            json!((end < names.len()).then(|| end.to_string())),
        );
        Some(Fault::Reply(
            200,
            format!(r#"{{"kind":"storage#objects","nextPageToken":{next},"items":[{items}]}}"#),
        ))
    });
    assert!(keys(&list(&origin).await.unwrap()) == expected);
    let in_later_lane =
        |sent: &Request| sent.query("startOffset").is_some() && sent.query("pageToken").is_some();
    assert!(mock.requests().iter().any(in_later_lane));
}

#[tokio::test]
async fn foreign_json_is_never_an_empty_listing() {
    let (mock, _, origin) = scripted(&[]);
    let item = r#"{"kind":"storage#objects","items":[{"name":"p/k","size":"1","generation":"2"}]}"#;
    let replies = [
        "{}",
        r#"{"kind":"storage#bucket"}"#,
        &item.replace("\"1\"", "\"-1\""),
        &item[..50],
        item,
    ];
    mock.inject_next(replies.map(|reply| Fault::Reply(200, reply.into())));
    assert_eq!(keys(&list(&origin).await.unwrap()), ["k"]);
}

#[tokio::test]
async fn a_read_names_its_generation_and_takes_only_the_stored_bytes() {
    let (mock, _, origin) = scripted(&[TOKEN]);
    let object = object(GZIP_OF_A.len());
    mock.inject_next([
        refusal(429, "rateLimitExceeded", "slow down"),
        media("17", "gzip", "gzip", GZIP_OF_A),
        media("17", "gzip", "", GZIP_OF_A),
        media("17", "identity", "gzip", GZIP_OF_A),
        media("18", "identity", "", GZIP_OF_A),
        Fault::Reply(404, "No such object".into()),
    ]);
    assert_eq!(read_range(&origin, &object, 2..9).await, GZIP_OF_A[2..9]);
    let sent = mock.requests().pop().unwrap();
    assert_eq!(
        sent.target,
        "/download/storage/v1/b/bucket/o/p%2F..%2Fb?alt=media&generation=17"
    );
    assert_eq!(
        ["range", "accept-encoding", "authorization"].map(|name| sent.header(name)),
        ["bytes=2-8", "gzip", "Bearer static-token"]
    );
    for words in ["no-transform", "no-transform", "changed", "has not kept"] {
        assert_unreadable(&origin, &object, &[words]).await;
    }
}

#[tokio::test]
async fn denials_name_their_fix_and_hold_no_token() {
    for (variables, status, words) in [
        (&[TOKEN][..], 403, "roles/storage.objectViewer"),
        (&[TOKEN], 401, "(no: [hidden]); the credentials are wrong"),
        (&[], 401, "unsigned; set GOOGLE_APPLICATION_CREDENTIALS"),
    ] {
        let (mock, _, origin) = scripted(variables);
        mock.inject(move |_| Some(refusal(status, "no", TOKEN.1)));
        assert_permanent(list(&origin).await.unwrap_err(), &[words]);
    }
    let mock = MockS3::start();
    mock.inject(|_| Some(refusal(401, "required", "Anonymous caller")));
    let anonymous = open_any(
        Source::Gcs(BucketSource {
            anonymous: true,
            ..mock.source("")
        }),
        &[TOKEN],
    );
    assert_permanent(
        list(&(anonymous as _)).await.unwrap_err(),
        &["remove `anonymous`"],
    );
    assert_eq!(mock.requests()[0].header("authorization"), "");

    let (mock, _, origin) = scripted(&[("GOOGLE_APPLICATION_CREDENTIALS", "/missing.json")]);
    let (_, error) = read_within(&origin, &object(1), 0..1, Duration::from_secs(1)).await;
    assert_transient(
        error.unwrap(),
        &["cannot get Google credentials", "/missing.json"],
    );
    assert!(mock.requests().is_empty());
}

#[tokio::test]
async fn a_refused_token_is_replaced_from_a_stand_in_for_the_metadata_server() {
    let metadata = MockS3::start();
    let token = |name| {
        Fault::Reply(
            200,
            json!({"access_token": name, "expires_in": 3600}).to_string(),
        )
    };
    metadata.inject_next([token("first"), token("second")]);
    let (mock, _, origin) = scripted(&[(
        "GCE_METADATA_HOST",
        &metadata.endpoint().replace("http://", ""),
    )]);
    mock.inject(|sent| {
        Some(match sent.header("authorization") {
            "Bearer second" => media("17", "", "", b"x"),
            _ => refusal(401, "authError", "Invalid Credentials"),
        })
    });
    assert_eq!(read(&origin, &object(1)).await, b"x");
    assert_eq!(mock.requests()[0].header("authorization"), "Bearer first");
}

#[tokio::test]
async fn uploads_carry_their_condition_and_checksum_and_resend_what_was_not_kept() {
    let (mock, to, _) = scripted(&[TOKEN]);
    let answer =
        |status, name, value: &str| Fault::Answer(status, vec![(name, value.into())], Vec::new());
    mock.inject_next([
        Fault::Reply(200, "{}".into()),
        answer(200, "location", "http://127.0.0.1:1/elsewhere?upload_id=u"),
        answer(308, "range", "bytes=0-262143"),
        answer(308, "range", "bytes=0-8388607"),
        answer(308, "range", "bytes=0-16777215"),
        refusal(412, "conditionNotMet", ""),
        Fault::Reply(499, String::new()),
        Fault::Reply(200, r#"{"kind":"storage#objects"}"#.into()),
    ]);
    write(&to, "k", b"123456789", IfExists::Fail).await.unwrap();
    let large = noise(LARGE);
    assert_permanent(
        write(&to, "k", &large, IfExists::Fail).await.unwrap_err(),
        &["already exists"],
    );
    let sent = mock.requests();
    assert!(
        sent[..2]
            .iter()
            .all(|sent| sent.query("ifGenerationMatch") == Some(b"0".into()))
    );
    // 0xe3069283, the standard check value.
    assert_eq!(sent[0].header("x-goog-hash"), "crc32c=4waSgw==");
    let whole = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &large) as u32;
    assert!(
        sent[5]
            .header("x-goog-hash")
            .ends_with(&reqsign_core::hash::base64_encode(&whole.to_be_bytes()))
    );
    assert_eq!(
        sent[2].header("content-range"),
        sent[3].header("content-range")
    );
    assert_eq!(
        (&*sent[6].method, &*sent[6].target),
        ("DELETE", "/upload/storage/v1/b/bucket/o?upload_id=u")
    );
}
