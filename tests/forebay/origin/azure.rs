//! Azure Blob Storage: Azurite, and scripted replies for what it lacks.

use serde_json::json;

use super::writes::assert_keeps_its_promises;
use super::*;
use crate::mock_s3::{Fault, MODIFIED};
use crate::servers::Azurite;

const ACCOUNT: (&str, &str) = ("AZURE_STORAGE_ACCOUNT", Azurite::ACCOUNT);

fn open(source: BucketSource, variables: &[(&str, &str)]) -> Arc<dyn Origin> {
    open_any(Source::Azure(source), variables)
}

/// One test, because Azurite is slow to start.
#[tokio::test]
async fn azurite_lists_reads_refuses_and_stores() {
    let (azurite, key) = (Azurite::start(), Azurite::key());
    let shared_key = [ACCOUNT, ("AZURE_STORAGE_KEY", &key)];
    raw_keys_and_conditions(&azurite, &shared_key).await;
    credentials_and_refusals(&azurite).await;
    let to = open_any(Source::Azure(azurite.0.source("w/")), &shared_key);
    assert_keeps_its_promises(&to, true, |key| {
        azurite.call("GET", &format!("bucket/w/{key}"), "", &[], b"")
    })
    .await;
}

async fn raw_keys_and_conditions(azurite: &Azurite, variables: &[(&str, &str)]) {
    // Azure allows no control characters in a name, and turns a backslash into a slash.
    let mut expected = Vec::from_iter(
        AWKWARD_KEYS
            .into_iter()
            .filter(|key| !key.contains(['\n', '\r', '\\'])),
    );
    expected.push("x//y");
    expected.sort();
    expected
        .iter()
        .for_each(|key| azurite.put(&format!("bucket/p +é/{key}"), &[], key.as_bytes()));
    let origin = open(azurite.0.source("p +é/"), variables);
    let objects = assert_serves_raw_keys(&origin, &expected).await;
    azurite.put("bucket/p +é/ edge ", &[], b" EDGE ");
    assert_unreadable(&origin, &objects[0], &["changed"]).await;
    azurite
        .call("DELETE", "bucket/p +é/ edge ", "", &[], b"")
        .unwrap();
    assert_unreadable(&origin, &objects[0], &["after the listing"]).await;

    azurite.put("bucket/odd/cold", &[], b"x");
    azurite
        .call(
            "PUT",
            "bucket/odd/cold",
            "comp=tier&",
            &["x-ms-access-tier: Archive"],
            b"",
        )
        .unwrap();
    azurite.put(
        "bucket/odd/gzip",
        &["x-ms-blob-content-encoding: gzip"],
        GZIP_OF_A,
    );
    azurite.put("bucket/disk", &[], b"raw");
    azurite.put("bucket/disk.sha256", &[], b"neighbour");
    assert_finds_one_object(Source::Azure(azurite.0.source("disk")), variables, b"raw").await;
    let origin = open(azurite.0.source("odd/"), variables);
    let objects = list(&origin).await.unwrap();
    assert_unreadable(&origin, &objects[0], &["Archive tier", "rehydrate"]).await;
    assert_eq!(
        read_range(&origin, &objects[1], 2..9).await,
        GZIP_OF_A[2..9]
    );
}

async fn credentials_and_refusals(azurite: &Azurite) {
    let container = |name: &str, anonymous| BucketSource {
        bucket: name.into(),
        anonymous,
        ..azurite.0.source("")
    };
    azurite
        .call(
            "PUT",
            "public",
            "restype=container&",
            &["x-ms-blob-public-access: container"],
            b"",
        )
        .unwrap();
    azurite.put("public/key", &[], b"public");
    azurite.put("bucket/private/key", &[], b"private");
    let (key, sas, read_only) = (Azurite::key(), Azurite::sas("rl"), Azurite::sas("r"));
    let connection = format!(
        "AccountName={};AccountKey={key};BlobEndpoint={}",
        Azurite::ACCOUNT,
        azurite.0.endpoint
    );
    let private = azurite.0.source("private/");
    let wrong_key = ("AZURE_STORAGE_KEY", "d3Jvbmc=");
    for (source, variable, bytes) in [
        (
            BucketSource {
                endpoint: None,
                ..private.clone()
            },
            ("AZURE_STORAGE_CONNECTION_STRING", &*connection),
            "private",
        ),
        (
            private.clone(),
            ("AZURE_STORAGE_SAS_TOKEN", &sas),
            "private",
        ),
        (container("public", true), wrong_key, "public"),
        (container("public", false), ACCOUNT, "public"),
    ] {
        let origin = open(source, &[ACCOUNT, variable]);
        assert_eq!(
            read(&origin, &list(&origin).await.unwrap()[0]).await,
            bytes.as_bytes()
        );
    }
    for (source, variable, words) in [
        (private.clone(), wrong_key, "check AZURE_STORAGE_KEY"),
        (
            private.clone(),
            ("AZURE_STORAGE_SAS_TOKEN", &read_only),
            "a SAS with read and list",
        ),
        (private, ACCOUNT, "no credentials were found"),
        (container("bucket", true), ACCOUNT, "remove `anonymous`"),
        (
            container("missing", false),
            ("AZURE_STORAGE_KEY", &key),
            "container's name",
        ),
    ] {
        assert_permanent(
            list(&open(source, &[ACCOUNT, variable])).await.unwrap_err(),
            &[words],
        );
    }
}

fn blob(name: &str, properties: &str) -> String {
    format!(
        "<Blob>{name}<Properties><Last-Modified>Tue, 14 Nov 2023 22:13:20 GMT</Last-Modified>\
         <Etag>0x1</Etag>{properties}</Properties></Blob>"
    )
}

fn page(blobs: &str, next: &str) -> Fault {
    let document = format!(
        "\u{feff}<?xml version=\"1.0\"?><EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{next}</NextMarker></EnumerationResults>"
    );
    Fault::Reply(200, document)
}

fn one_byte() -> Fault {
    Fault::Answer(200, vec![("etag", "\"0x1\"".into())], b"x".into())
}

const ONE: &str = "<Content-Length>1</Content-Length>";

#[tokio::test]
async fn pages_encoded_names_and_directories_make_one_listing() {
    let mock = MockS3::start();
    let directory = "<Content-Length>0</Content-Length><ResourceType>directory</ResourceType>";
    mock.inject_next([
        page("", "2!a+/="),
        Fault::Error(503, "ServerBusy"),
        Fault::Reply(
            200,
            "<EnumerationResults><Containers/></EnumerationResults>".into(),
        ),
        page(
            &(blob("<Name>p/d</Name>", directory) + &blob("<Name>p/%41+</Name>", ONE)),
            "3",
        ),
        page(
            &blob("<Name Encoded=\"true\">p%2F%EF%BF%BF+</Name>", ONE),
            "",
        ),
    ]);
    let objects = list(&open(mock.source("p/"), &[])).await.unwrap();
    assert_eq!(keys(&objects), ["%41+", "d/", "\u{ffff}+"]);
    assert_eq!(objects[0].modified, MODIFIED);
    assert_eq!(mock.requests()[3].query("marker").unwrap(), b"2!a+/=");
}

#[tokio::test]
async fn a_version_id_is_recorded_and_asked_for_only_as_an_option() {
    let mock = MockS3::start();
    let listed = page(
        &blob(
            "<Name>k</Name><VersionId>2023-11-14T22:13:20.0Z</VersionId>",
            ONE,
        ),
        "",
    );
    for (version_ids, target, words) in [
        (false, "/bucket/k", "was deleted after"),
        (
            true,
            "/bucket/k?versionid=2023-11-14T22%3A13%3A20.0Z",
            "has not kept",
        ),
    ] {
        mock.inject_next([
            listed.clone(),
            one_byte(),
            Fault::Error(404, "BlobNotFound"),
        ]);
        let origin = open(
            BucketSource {
                version_ids,
                ..mock.source("")
            },
            &[],
        );
        let object = list(&origin).await.unwrap().remove(0);
        assert_eq!(read(&origin, &object).await, b"x");
        let sent = mock.requests().pop().unwrap();
        assert_eq!(
            (&*sent.target, sent.header("if-match")),
            (target, "\"0x1\"")
        );
        assert_unreadable(&origin, &object, &[words]).await;
    }
}

#[tokio::test]
async fn entra_tokens_come_from_stand_ins_and_are_replaced_when_refused() {
    let (mock, entra) = (MockS3::start(), MockS3::start());
    let object = Object {
        key: b"k".into(),
        size: 1,
        identity: b"0x1".into(),
        modified: 0,
    };
    let federated = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&federated, "federated-jwt").unwrap();
    let (url, metadata) = (entra.endpoint(), entra.endpoint() + "/metadata/token");
    let application = [
        ("AZURE_AUTHORITY_HOST", &*url),
        ("AZURE_TENANT_ID", "t"),
        ("AZURE_CLIENT_ID", "c"),
    ];
    mock.inject(|sent| {
        Some(match sent.header("authorization") {
            "Bearer second" => one_byte(),
            _ => Fault::Error(401, "InvalidAuthenticationInfo"),
        })
    });
    for (variable, proof) in [
        (("AZURE_CLIENT_SECRET", "client-secret"), "client-secret"),
        (
            (
                "AZURE_FEDERATED_TOKEN_FILE",
                federated.path().to_str().unwrap(),
            ),
            "federated-jwt",
        ),
        (("AZURE_IMDS_ENDPOINT", &metadata), "/metadata/token"),
    ] {
        let token =
            |name| json!({"access_token": name, "expires_in": 3600, "expires_on": "32503680000"});
        entra.inject_next(
            ["first", "second"].map(|name| Fault::Reply(200, token(name).to_string())),
        );
        let origin = open(mock.source(""), &[&application[..], &[variable]].concat());
        assert_eq!(read(&origin, &object).await, b"x");
        let asked = entra.requests().pop().unwrap();
        assert!(format!("{} {}", asked.target, asked.body.escape_ascii()).contains(proof));
    }

    let before = mock.requests().len();
    let origin = open(
        mock.source(""),
        &[application[0], ("AZURE_CLIENT_SECRET", "alone")],
    );
    let (_, error) = read_within(&origin, &object, 0..1, Duration::from_secs(1)).await;
    assert_transient(
        error.unwrap(),
        &["cannot get Azure credentials", "AZURE_TENANT_ID"],
    );
    assert_eq!(mock.requests().len(), before);
}

#[tokio::test]
async fn clock_skew_is_told_from_a_wrong_key_by_the_date_of_the_reply() {
    let mock = MockS3::start();
    let date = vec![("date", "Tue, 14 Nov 2023 22:13:20 GMT".into())];
    mock.inject_next([Fault::Answer(
        403,
        date,
        "<Error><Code>AuthenticationFailed</Code></Error>".into(),
    )]);
    let origin = open(mock.source(""), &[ACCOUNT, ("AZURE_STORAGE_KEY", "a2V5")]);
    assert_permanent(list(&origin).await.unwrap_err(), &["2023", "NTP"]);
}
