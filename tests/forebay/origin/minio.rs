//! A real S3 server, which checks signatures.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use forebay::internals::origin::IfExists;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::servers::Minio;

#[tokio::test]
async fn awkward_keys_conditions_and_gzip_work() {
    let minio = Minio::start(None);
    let mut expected = AWKWARD_KEYS;
    expected.sort();
    expected
        .iter()
        .for_each(|key| minio.put(&format!("p +é/{key}"), key.as_bytes()));
    let origin = open(minio.source("p +é/"), &[]);
    let objects = assert_serves_raw_keys(&origin, &expected).await;
    minio.put("p +é/ edge ", b" EDGE ");
    assert_unreadable(&origin, &objects[0], &["changed"]).await;

    let encoding = ["-H", "content-encoding: gzip"];
    minio.call("PUT", "/gzip/a", &encoding, GZIP_OF_A).unwrap();
    let origin = open(minio.source("gzip/"), &[]);
    assert_eq!(
        read(&origin, &list(&origin).await.unwrap()[0]).await,
        GZIP_OF_A
    );
}

#[tokio::test]
async fn a_listing_in_lanes_has_every_key_once_with_and_without_versions() {
    let minio = Minio::start(None);
    minio.set_versioning("Enabled");
    let options = ["--parallel", "--parallel-max", "8"];
    for target in [
        "/many/%2B%20[0000-3099]",
        "/many/t/[0-9]/[a-c]/[10-29]",
        "/many/t-[100-199]",
        "/many/t-[100-199]",
    ] {
        minio.call("PUT", target, &options, b"").unwrap();
    }
    let mut expected = Vec::from_iter((0..3100).map(|index| format!("+ {index:04}")));
    expected.extend((100..200).map(|index| format!("t-{index}")));
    expected.extend((0..600).map(|n| {
        format!(
            "t/{}/{}/{}",
            n / 60,
            ["a", "b", "c"][n / 20 % 3],
            10 + n % 20
        )
    }));
    for version_ids in [false, true] {
        let origin = open(
            BucketSource {
                version_ids,
                ..minio.source("many/")
            },
            &[],
        );
        let pages: Vec<_> = origin.list().try_collect().await.unwrap();
        let mut listed = keys(&pages.concat());
        listed.sort();
        assert!(listed == expected, "{} keys", listed.len());
    }
}

#[tokio::test]
async fn uploads_keep_their_promises_and_a_multipart_etag_reads_back() {
    let minio = Minio::start(None);
    let to = open_any(Source::S3(minio.source("p/")), &[]);
    writes::assert_keeps_its_promises(&to, true, |key| minio.get(&format!("p/{key}"))).await;
    assert_eq!(minio.unfinished_uploads(), 0);
    // As a retry would, after its first reply was lost.
    writes::write(&to, "a/large", &vec![1; writes::LARGE], IfExists::Fail)
        .await
        .unwrap();
    let origin = open(minio.source("p/a/"), &[]);
    let object = list(&origin).await.unwrap().remove(0);
    assert!(object.identity.ends_with(b"-3"));
    assert_eq!(
        read_range(&origin, &object, (8 << 20) - 1..(8 << 20) + 1).await,
        [1, 1]
    );
}

#[tokio::test]
async fn refusals_name_their_fix_and_a_public_bucket_needs_no_credentials() {
    let minio = Minio::start(None);
    minio.put("key", b"public");
    let no_keys = ("AWS_ACCESS_KEY_ID", "");
    for (variable, words) in [
        (
            ("AWS_SECRET_ACCESS_KEY", "wrong"),
            ["SignatureDoesNotMatch", "AWS_SECRET_ACCESS_KEY"],
        ),
        (
            ("AWS_ACCESS_KEY_ID", "wrong"),
            ["InvalidAccessKeyId", "AWS_ACCESS_KEY_ID"],
        ),
        (no_keys, ["AccessDenied", "no credentials were found"]),
    ] {
        assert_permanent(
            list(&open(minio.source(""), &[variable]))
                .await
                .unwrap_err(),
            &words,
        );
    }
    let missing = open(
        BucketSource {
            bucket: "missing".into(),
            ..minio.source("")
        },
        &[],
    );
    assert_permanent(
        list(&missing).await.unwrap_err(),
        &["s3://missing/", "NoSuchBucket"],
    );

    let policy = br#"{"Version":"2012-10-17","Statement":[{"Effect":"Allow","Principal":"*",
        "Action":["s3:GetObject","s3:ListBucket"],
        "Resource":["arn:aws:s3:::bucket","arn:aws:s3:::bucket/*"]}]}"#;
    minio.call("PUT", "?policy=", &[], policy).unwrap();
    for (anonymous, variable) in [(false, no_keys), (true, ("AWS_ACCESS_KEY_ID", "wrong"))] {
        let origin = open(
            BucketSource {
                anonymous,
                ..minio.source("")
            },
            &[variable],
        );
        assert_eq!(
            read(&origin, &list(&origin).await.unwrap()[0]).await,
            b"public"
        );
    }
}

/// Makes `public.crt` and `private.key` for 127.0.0.1, self-signed unless there is an `issuer`.
fn certify(issuer: Option<&TempDir>) -> TempDir {
    let directory = tempdir().unwrap();
    let mut openssl = Command::new("openssl");
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                     -keyout private.key -out public.crt -addext subjectAltName=IP:127.0.0.1";
    openssl.current_dir(&directory).args(arguments.split(' '));
    match issuer {
        None => openssl.args(["-subj", "/CN=root"]),
        Some(issuer) => openssl
            .args(["-subj", "/CN=leaf", "-addext", "basicConstraints=CA:FALSE"])
            .args(["-CA", &certificate(issuer), "-CAkey"])
            .arg(issuer.path().join("private.key")),
    };
    let output = openssl.output().expect("openssl is missing: install it");
    assert!(output.status.success(), "{output:?}");
    directory
}

fn certificate(directory: &TempDir) -> String {
    format!("{}/public.crt", directory.path().display())
}

/// Serves one CONNECT to `target`, and returns its address and the head of the request.
fn tunnel(target: String) -> (String, std::sync::mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, head) = std::sync::mpsc::channel();
    thread::spawn(move || {
        let client = listener.accept()?.0;
        let lines = BufReader::new(&client).lines().map_while(Result::ok);
        sender
            .send(lines.take_while(|line| !line.is_empty()).collect())
            .unwrap();
        let server = TcpStream::connect(target)?;
        (&client).write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &client));
            io::copy(&mut &client, &mut &server)
        })
    });
    (address, head)
}

#[tokio::test]
async fn https_needs_the_private_ca_and_works_through_a_proxy() {
    let ca = certify(None);
    let leaf = certify(Some(&ca));
    let minio = Minio::start(Some(leaf.path()));
    let bytes = noise(1 << 20);
    minio.put("key", &bytes);
    assert_permanent(
        list(&open(minio.source(""), &[])).await.unwrap_err(),
        &["not trusted", "AWS_CA_BUNDLE"],
    );

    let origin = open(minio.source(""), &[("SSL_CERT_FILE", &certificate(&ca))]);
    let object = list(&origin).await.unwrap().remove(0);
    assert!(read(&origin, &object).await == bytes);

    let target = minio.server.endpoint.replace("https://", "");
    let (proxy, head) = tunnel(target.clone());
    let variables = [
        ("AWS_CA_BUNDLE", &*certificate(&ca)),
        ("HTTPS_PROXY", &format!("http://user:hunter2@{proxy}")),
    ];
    let source = BucketSource {
        region: Some("eu-west-1".into()),
        ..minio.source("")
    };
    assert!(read(&open(source, &variables), &object).await == bytes);
    let head = head.try_recv().unwrap();
    assert!(
        head.starts_with(&format!("CONNECT {target}")) && head.contains("dXNlcjpodW50ZXIy"),
        "{head}"
    );
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_only_if_bundled_and_for_its_names() {
    let (own, other) = (certify(None), certify(None));
    let minio = Minio::start(Some(own.path()));
    let attempt = async |host, bundle| {
        let endpoint = Some(minio.server.endpoint.replace("127.0.0.1", host));
        list(&open(
            BucketSource {
                endpoint,
                ..minio.source("")
            },
            &[("AWS_CA_BUNDLE", &certificate(bundle))],
        ))
        .await
    };
    assert_eq!(attempt("127.0.0.1", &own).await, Ok(Vec::new()));
    assert_permanent(
        attempt("127.0.0.1", &other).await.unwrap_err(),
        &["not trusted"],
    );
    assert_permanent(
        attempt("localhost", &own).await.unwrap_err(),
        &["not valid for name"],
    );
}
