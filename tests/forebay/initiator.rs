//! `ls`, `cat` and `bench` against a running node.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::Value;
use tempfile::TempDir;

use crate::process::{Process, Server, forebay, scratch};

/// Serves a Hugging Face cache as `hub`. Also returns the text of its one blob, of a few extents.
fn hub() -> (TempDir, Server, String) {
    let source = scratch();
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..(3 << 20) + 1).map(|_| random.alphanumeric()).collect();
    let at = |path| source.path().join(path);
    fs::create_dir(at("blobs")).unwrap();
    fs::create_dir_all(at("snapshots/1")).unwrap();
    fs::write(at("blobs/ab"), &text).unwrap();
    fs::write(at("empty"), "").unwrap();
    symlink("../../blobs/ab", at("snapshots/1/a model")).unwrap();
    let settings = format!(
        "memory = '128MiB'\n[dataset.hub]\nsource = {:?}",
        source.path()
    );
    (source, Server::start(&settings), text)
}

#[track_caller]
fn run(server: &Server, words: &str, path: &str, code: i32) -> Process {
    let location = format!("{}/{path}", server.tcp);
    Process::run(forebay().args(words.split(' ')).arg(location), code)
}

#[test]
fn ls_and_cat_show_what_the_source_holds() {
    let (_source, server, text) = hub();
    let output = |words, path| run(&server, words, path, 0).stdout();
    assert_eq!(output("ls", ""), "hub\n");
    assert_eq!(
        output("ls -R", "hub"),
        "blobs\nempty\nsnapshots\nblobs/ab\nsnapshots/1\nsnapshots/1/a model\n"
    );
    let line = output("ls -l", "hub/snapshots/1/");
    let words: Vec<_> = line.split_whitespace().take(2).collect();
    assert_eq!(words, ["-r--r--r--", &text.len().to_string()]);
    assert!(output("cat", "hub/snapshots/1/a model") == text);
    assert_eq!(output("cat", "hub/empty"), "");
}

#[test]
fn bench_counts_the_reads_that_the_node_served() {
    let (_source, server, _) = hub();
    let words = "bench --json --digests -p sequential -b 1MiB -q 16 -d 100ms";
    let report: Value = serde_json::from_str(&run(&server, words, "", 0).stdout()).unwrap();
    let dataset = server.dataset("hub");
    assert_eq!(report["nqn"], dataset.nqn);
    let reads = report["reads"].as_u64().unwrap();
    assert!(reads >= 16, "{report}");
    assert_eq!(report["bytes"], reads << 20);
    assert!(dataset.origin.bytes > 0);
}

#[test]
fn a_mistake_is_named_and_prints_no_result() {
    let (_source, server, _) = hub();
    for (words, path, code, expected) in [
        ("ls", "other", 1, "it serves hub"),
        ("ls", "hub/missing", 1, "hub/missing: no such file"),
        ("cat", "hub/blobs", 1, "is a directory"),
        ("cat", "hub", 2, "ADDRESS/DATASET/PATH"),
        ("bench", "hub/empty", 2, "leave the path out"),
        ("bench -b 512", "hub", 1, "multiples of 4096"),
        ("bench -q 5000", "hub", 1, "depth of at most"),
    ] {
        let failed = run(&server, words, path, code);
        assert!(failed.stderr().contains(expected), "{words} {path}");
        assert_eq!(failed.stdout(), "");
    }
}
