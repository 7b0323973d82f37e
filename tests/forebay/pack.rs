//! `forebay pack`, through the binary. Python's `webdataset` and GNU tar read what it writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::mock_s3::{ENVIRONMENT, Fault, MockS3};
use crate::process::{Process, Signal, forebay, scratch, wait_for};
use crate::served::content;
use crate::servers::Minio;

type Files = BTreeMap<String, Vec<u8>>;

fn command(home: &Path, arguments: &str) -> Command {
    let mut command = forebay();
    command
        .current_dir(home)
        .envs(ENVIRONMENT)
        .arg("pack")
        .args(arguments.split(' '));
    command
}

#[track_caller]
fn pack(home: &Path, arguments: &str, code: i32) -> String {
    let process = Process::run(&mut command(home, arguments), code);
    process.stdout() + &process.stderr()
}

/// Samples whose files are not neighbours in key order, with names that need pax headers.
fn dataset() -> Files {
    let mut paths = Vec::new();
    for number in 0..20 {
        let sample = format!("v1.{}/{number}", number % 3);
        paths.extend(
            [".cls", ".jpg", ".seg.png", ".d/x.bin"].map(|suffix| format!("{sample}{suffix}")),
        );
    }
    paths.extend([
        "é \"+%20.txt".into(),
        format!("{0}/{0}.txt", "long".repeat(30)),
    ]);
    let bytes = |(index, path): (usize, String)| {
        let bytes = content(&path, [0, 1, 511, 512, 513, 3000][index % 6]);
        (path, bytes)
    };
    paths.into_iter().enumerate().map(bytes).collect()
}

fn create(root: &Path, files: &Files) {
    for (path, bytes) in files {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), bytes).unwrap();
    }
}

fn contents(directory: &Path) -> Files {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries
        .map(|entry| {
            (
                entry.file_name().into_string().unwrap(),
                fs::read(entry.path()).unwrap(),
            )
        })
        .collect()
}

fn sha256(bytes: &[u8]) -> String {
    forebay::internals::origin::hex(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// Checks a pack against its index and against `files`. Returns the samples in reading order.
fn assert_holds(directory: &Path, files: &Files) -> Vec<String> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/read_shards.py");
    let output = Command::new("python3")
        .arg(script)
        .arg(directory)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let samples: Vec<(String, String, BTreeMap<String, String>)> =
        serde_json::from_slice(&output.stdout).unwrap();

    let stored = contents(directory);
    let index: Value = serde_json::from_slice(&stored["index.json"]).unwrap();
    let described = stored.iter().filter(|(name, _)| name.ends_with(".tar")).map(|(name, bytes)| {
        let count = samples.iter().filter(|(shard, ..)| shard == name).count();
        assert!(count == 1 || bytes.len() as u64 <= index["forebay"]["shard_size"].as_u64().unwrap());
        json!({"url": name, "nsamples": count, "filesize": bytes.len(), "sha256": sha256(bytes)})
    });
    assert_eq!(index["shardlist"], Value::from_iter(described));

    let found = samples.iter().flat_map(|(_, key, fields)| {
        fields
            .iter()
            .map(move |(field, hash)| (format!("{key}.{field}"), hash.clone()))
    });
    let mut found = Vec::from_iter(found);
    found.sort();
    assert_eq!(
        found,
        Vec::from_iter(
            files
                .iter()
                .map(|(path, bytes)| (path.clone(), sha256(bytes)))
        )
    );
    let keys = Vec::from_iter(samples.into_iter().map(|(_, key, _)| key));
    assert_eq!(
        BTreeSet::from_iter(&keys).len(),
        keys.len(),
        "a sample was split"
    );
    keys
}

#[test]
fn webdataset_reads_whole_samples_in_an_order_that_only_the_seed_decides() {
    let (home, files) = (scratch(), dataset());
    let home = home.path();
    create(&home.join("raw"), &files);
    fs::create_dir(home.join("raw/empty")).unwrap();
    let said = pack(home, "raw one --seed 1 --shard-size 16KiB", 0);
    assert!(
        said.contains("82 files as 42 samples") && said.contains("/one/shard-{000000.."),
        "{said}"
    );
    pack(home, "raw two --seed 2 --shard-size 16KiB", 0);
    let [one, two] = ["one", "two"].map(|name| assert_holds(&home.join(name), &files));
    assert!(one != two && !one.is_sorted());

    // The index holds each shard's hash, so this pins every byte. No release may change it.
    let expected = contents(&home.join("one"));
    assert_eq!(
        sha256(&expected["index.json"]),
        "9f93a03dc4bad7637d24df47b4edde883cfd96e042bc8d00db2ee0b9042c1457"
    );
    let mock = MockS3::start();
    files
        .iter()
        .for_each(|(path, bytes)| mock.put(format!("raw/{path}"), bytes));
    mock.inject_next([Fault::Error(503, "SlowDown"), Fault::Reset]);
    pack(
        home,
        &format!(
            "s3://bucket/raw again --seed 1 --shard-size 16KiB --jobs 1 --endpoint {}",
            mock.endpoint()
        ),
        0,
    );
    assert!(contents(&home.join("again")) == expected);

    fs::create_dir(home.join("unpacked")).unwrap();
    for shard in expected.keys().filter(|name| name.ends_with(".tar")) {
        let mut tar = Command::new("tar");
        tar.current_dir(home).env("LC_ALL", "C.UTF-8").args([
            "-C",
            "unpacked",
            "-xf",
            &format!("one/{shard}"),
        ]);
        assert!(tar.output().unwrap().status.success());
    }
    assert!(
        files
            .iter()
            .all(|(path, bytes)| fs::read(home.join("unpacked").join(path)).unwrap() == *bytes)
    );
}

#[test]
fn minio_gets_the_same_bytes_in_parts_and_keeps_no_part_of_a_stopped_pack() {
    let (home, minio, mut files) = (scratch(), Minio::start(None), dataset());
    let home = home.path();
    files.retain(|path, _| !path.starts_with("v1.") || path.starts_with("v1.0/"));
    files.insert(
        "large.bin".into(),
        Vec::from_iter((0..9 << 18).flat_map(u32::to_le_bytes)),
    );
    files
        .iter()
        .for_each(|(path, bytes)| minio.put(&format!("raw/{path}"), bytes));
    let endpoint = &minio.server.endpoint;
    let arguments =
        format!("s3://bucket/raw s3://bucket/packed --shard-size 16KiB --endpoint {endpoint}");
    pack(home, &arguments, 0);
    create(&home.join("raw"), &files);
    pack(home, "raw local --shard-size 16KiB", 0);
    assert_holds(&home.join("local"), &files);
    for (name, bytes) in contents(&home.join("local")) {
        assert!(
            minio.get(&format!("packed/{name}")) == Some(bytes),
            "{name}"
        );
    }
    assert!(pack(home, &arguments, 1).contains("--overwrite"));

    let mock = MockS3::start();
    mock.put("large.bin", &files["large.bin"]);
    mock.inject(|sent| sent.key.is_some().then_some(Fault::Error(503, "SlowDown")));
    let arguments = format!(
        "s3://bucket s3://bucket/stopped --endpoint {} --to-endpoint {endpoint}",
        mock.endpoint()
    );
    let mut stopped = Process::spawn(&mut command(home, &arguments));
    wait_for("the upload to begin", || {
        (mock.gets() > 0 && minio.unfinished_uploads() == 1).then_some(())
    });
    assert_eq!(stopped.stop(Signal::INT).code(), Some(1));
    assert_eq!(
        (minio.unfinished_uploads(), minio.get("stopped/index.json")),
        (0, None)
    );
}

#[test]
fn overwrite_must_be_asked_for_and_touches_only_shards_and_the_index() {
    let (home, files) = (scratch(), dataset());
    let (home, out) = (home.path(), home.path().join("out"));
    create(&home.join("raw"), &files);
    let others =
        Files::from(["index.json.bak", "shard-1.tar"].map(|name| (name.into(), b"other".into())));
    create(&out, &others);
    pack(home, "raw out --shard-size 16KiB", 0);
    fs::remove_file(out.join("index.json")).unwrap();
    let before = contents(&out);
    assert!(pack(home, "raw out", 1).contains("already holds shard-000000.tar"));
    assert!(contents(&out) == before);

    pack(home, "raw out --overwrite", 0);
    pack(home, "raw fresh", 0);
    let mut expected = contents(&home.join("fresh"));
    expected.extend(others);
    assert!(contents(&out) == expected);
}

#[test]
fn reads_run_in_parallel_within_a_bound_and_a_changed_file_leaves_no_index() {
    let (home, mock) = (scratch(), MockS3::start());
    (0..200).for_each(|number| mock.put(format!("{number}.txt"), "old"));
    let arguments = format!("s3://bucket out --overwrite --endpoint {}", mock.endpoint());
    pack(home.path(), &arguments, 0);
    let before = contents(&home.path().join("out"));

    mock.inject(|sent| sent.key.is_some().then_some(Fault::Error(503, "SlowDown")));
    let asked = mock.requests().len();
    let mut process = Process::spawn(&mut command(home.path(), &arguments));
    let keys = || {
        BTreeSet::from_iter(
            mock.requests()
                .into_iter()
                .skip(asked)
                .filter_map(|sent| sent.key),
        )
    };
    wait_for("each read to be retried", || {
        (mock.requests().len() > asked + 100 && keys().len() >= 32).then_some(())
    });
    assert_eq!(keys().len(), 32);
    mock.put("7.txt", "new");
    mock.inject(|_| None);
    assert_eq!(process.wait().code(), Some(1));
    assert!(process.stderr().contains("\"7.txt\"") && process.stderr().contains("changed"));
    let shard = "shard-000000.tar";
    assert!(
        contents(&home.path().join("out")) == Files::from([(shard.into(), before[shard].clone())])
    );
}

#[test]
fn a_bad_name_stops_the_pack_before_any_write_unless_it_may_be_skipped() {
    let (home, mock) = (scratch(), MockS3::start());
    let arguments = format!("s3://bucket out --endpoint {}", mock.endpoint());
    assert!(pack(home.path(), &arguments, 1).contains("no files to pack"));
    mock.put("a.JPG", "kept");
    mock.put("README", "packed");
    for (key, words) in [("a.jpg", "\"a.JPG\""), ("../\x1b.x", "plain relative path")] {
        mock.put(key, "bad");
        let said = pack(home.path(), &arguments, 1);
        assert!(
            said.contains(words) && said.contains("--skip-bad-names") && !said.contains('\x1b'),
            "{said}"
        );
        assert!(!home.path().join("out").exists());
    }
    let said = pack(home.path(), &(arguments + " --skip-bad-names"), 0);
    let lines = [
        "Packed 2 files",
        "names: 2",
        "leaving out \"a.jpg\"",
        "such as \"README\"",
    ];
    assert!(lines.iter().all(|line| said.contains(line)), "{said}");
}

#[test]
fn a_destination_cannot_enter_the_source_through_a_missing_directory() {
    let home = scratch();
    let home = home.path();
    create(&home.join("raw"), &Files::from([("a.txt".into(), vec![1])]));
    assert!(pack(home, "raw missing/../raw/out", 2).contains("within SOURCE"));
    assert!(!home.join("raw/out").exists());
}

#[test]
fn the_summary_counts_one_of_a_thing_in_the_singular() {
    let home = scratch();
    let home = home.path();
    create(&home.join("raw"), &Files::from([("a.txt".into(), vec![1])]));
    let said = pack(home, "raw out", 0);
    assert!(said.contains("1 file as 1 sample in 1 shard, "), "{said}");
}

#[test]
fn a_bad_invocation_exits_with_2_and_is_named() {
    let (home, mock) = (scratch(), MockS3::start());
    fs::create_dir(home.path().join("raw")).unwrap();
    std::os::unix::fs::symlink("raw", home.path().join("link")).unwrap();
    for (arguments, words) in [
        ("missing out", "SOURCE: "),
        ("raw ftp://out", "DESTINATION: "),
        ("raw link/out", "within SOURCE"),
        (
            &format!(
                "s3://bucket/raw s3://bucket/raw/out --endpoint {}",
                mock.endpoint()
            ),
            "within SOURCE",
        ),
        ("raw out --to-region x", "--to-region: "),
        ("raw out --shard-size 256", "at least 4KiB"),
        ("raw out --jobs 0", "--jobs"),
    ] {
        let said = pack(home.path(), arguments, 2);
        assert!(said.contains(words), "{said}");
    }
}
