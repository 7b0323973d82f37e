//! Preloads and pins, from the config and from `forebay preload`.

use std::time::Duration;

use forebay::internals::node::{Preload, PreloadState};

use super::*;
use crate::mock_s3::Fault;
use crate::process::{Signal, wait_for};
use crate::served::{MIB, Served, cache, content};

/// Waits until the node has this many requests and has finished with all of them.
#[track_caller]
fn finished(server: &Server, count: usize) -> Vec<Preload> {
    let has_ended = |it: &Preload| matches!(it.state, PreloadState::Done | PreloadState::Failed);
    wait_for("the preloads", || {
        Some(server.status().preloads).filter(|all| all.len() == count && all.iter().all(has_ended))
    })
}

/// The keys that the origin has been asked for, each once.
fn fetched(origin: &MockS3) -> Vec<String> {
    let keys = origin.requests().into_iter().filter_map(|it| it.key);
    let keys = keys.map(|key| String::from_utf8(key).unwrap());
    Vec::from_iter(std::collections::BTreeSet::from_iter(keys))
}

fn pinned(server: &Server, name: &str) -> u64 {
    server.dataset(name).cache.pinned_bytes
}

#[test]
fn a_preload_fetches_what_matches_once_and_nothing_else() {
    let objects = [
        ("a-empty", 0),
        ("index/deep/x", 5000),
        ("other", MIB),
        ("train-0", 3 * MIB + 1),
        ("train-1", 100),
    ];
    let served = Served::start(&cache(0, &[32, 32]), objects);
    let (server, origin, bytes) = (&served.server, &served.origin, 3 * MIB as u64 + 5101);
    let done = Process::run(
        &mut command(server, "preload data train-* index typo --wait"),
        0,
    );
    assert_has(&done.stdout(), &["Preloaded 3 files"]);
    assert_has(&done.stderr(), &["no file matches [\"typo\"]"]);
    assert_eq!(fetched(origin), ["index/deep/x", "train-0", "train-1"]);
    assert_eq!(server.dataset("data").cached_bytes, bytes);
    served.host().check(served.image.blocks_of("train-0"));
    assert_has(&run(server, "status"), &["done", "train-* index typo"]);

    let all = json(server, "preload data --wait");
    assert_eq!([&all["bytes"], &all["done_bytes"]], [bytes + MIB as u64; 2]);
    served.host().check(served.image.all());
    assert_eq!(origin.bytes(), bytes + MIB as u64);

    refused(
        server,
        "preload data nothing*",
        1,
        &["no file of data", "nothing*"],
    );
    refused(server, "preload data a[", 2, &["cannot be a glob"]);
    refused(server, "preload nothing", 1, &["no dataset"]);
    refused(
        server,
        "preload data --pin --cancel",
        2,
        &["cannot be used"],
    );
    assert_eq!(server.status().preloads.len(), 2);
}

#[test]
fn the_settings_preload_and_pin_and_reach_new_files_after_a_refresh() {
    let origin = MockS3::start();
    for key in ["a/0", "b/0", "c/0"] {
        origin.put(key, content(key, MIB));
    }
    let data = table("data", &origin, "") + "preload = ['a/*']\npin = 'b'";
    let server = Server::start(&(cache(0, &[32]) + &data));
    finished(&server, 2);
    assert_eq!(fetched(&origin), ["a/0", "b/0"]);
    refused(&server, "preload data --cancel", 1, &["settings"]);

    run(&server, "preload data c/1* c/0 --wait");
    for key in ["a/1", "b/1", "c/1", "c/2"] {
        origin.put(key, content(key, MIB));
    }
    run(&server, "dataset refresh data");
    assert!(finished(&server, 3).iter().all(|it| it.files == 2));
    assert_eq!(fetched(&origin), ["a/0", "a/1", "b/0", "b/1", "c/0", "c/1"]);
    assert_eq!(origin.bytes(), 6 * MIB as u64);

    let flags = "--pin 2 --preload 0 --preload 1";
    run(
        &server,
        &format!("dataset add c {} {flags}", source(&origin, "c")),
    );
    finished(&server, 5);
    assert_eq!(origin.bytes(), 7 * MIB as u64);
}

#[test]
fn a_preload_waits_for_its_origin_shows_progress_and_outlives_a_kill() {
    let mut served = Served::start(&cache(0, &[64]), [("a", 8 * MIB), ("b", 8 * MIB)]);
    let is_b = |request: &crate::mock_s3::Request| request.key.as_deref() == Some(b"b");
    (served.origin).inject(move |it| is_b(it).then_some(Fault::Delay(Duration::from_secs(600))));
    let mut waiting = Process::spawn(&mut command(&served.server, "preload data --wait"));
    assert_has(&waiting.logged("8.00 MiB of 16.00 MiB, "), &["/s, "]);
    served.settle();
    served.server.process.stop(Signal::KILL);
    assert_eq!(waiting.wait().code(), Some(1));

    served.origin.inject(|_| None);
    served.server.start_again(&[]);
    assert_eq!(finished(&served.server, 1)[0].state, PreloadState::Done);
    served.host().check(served.image.all());
    assert_eq!(served.origin.bytes(), 16 * MIB as u64);
}

#[test]
fn a_cancelled_preload_stays_cancelled() {
    let mut served = Served::start(&cache(0, &[32]), [("a", MIB), ("b", MIB)]);
    served.origin.hang(true);
    let mut waiting = Process::spawn(&mut command(&served.server, "preload data a b --wait"));
    wait_for("a request", || (served.origin.gets() > 0).then_some(()));
    refused(&served.server, "preload data --unpin", 1, &["such a pin"]);
    run(&served.server, "preload data a --cancel");
    assert_eq!(waiting.wait().code(), Some(1));
    assert_has(&waiting.stderr(), &["cancelled"]);

    served.server.restart(Signal::KILL);
    served.origin.hang(false);
    assert_eq!(finished(&served.server, 1)[0].globs, ["b"]);
    assert_eq!(served.server.dataset("data").cached_bytes, MIB as u64);
}

#[test]
fn a_pin_outlasts_a_scan_and_a_restart_until_it_is_unpinned() {
    let objects = [("hot", 8 * MIB), ("scan", 64 * MIB)];
    let mut served = Served::start(&cache(0, &[32]), objects);
    run(&served.server, "preload data hot --pin --wait");
    let refetched_after_a_scan = |served: &Served| {
        served.host().check(served.image.blocks_of("scan"));
        let asked = || served.origin.requests().into_iter();
        let count = || {
            asked()
                .filter(|it| it.key.as_deref() == Some(b"hot"))
                .count()
        };
        let before = count();
        served.host().check(served.image.blocks_of("hot"));
        count() > before
    };
    served.server.restart(Signal::TERM);
    assert!(!refetched_after_a_scan(&served));
    assert_eq!(pinned(&served.server, "data"), 8 << 20);
    run(&served.server, "preload data hot --unpin");
    assert_eq!(pinned(&served.server, "data"), 0);
}

#[test]
fn a_pin_that_cannot_fit_is_refused_with_the_numbers() {
    let origin = MockS3::start();
    for (key, size) in [("a/file", 20), ("b/file", 20), ("big/file", 40)] {
        origin.put(key, content(key, size * MIB));
    }
    let tables = String::from_iter(["a", "b", "big"].map(|name| table(name, &origin, name)));
    let server = Server::start(&(cache(0, &[32]) + &tables + "pin = '*'"));
    let error = finished(&server, 1).remove(0).error.unwrap();
    assert_has(&error, &["would take 40.00 MiB", "may pin 2"]);
    assert_has(&run(&server, "preload big --list"), &["failed", &error]);
    assert_eq!(origin.gets(), 0);

    // The first pin has its room before any of it is fetched.
    origin.hang(true);
    run(&server, "preload a --pin");
    refused(&server, "preload b --pin", 1, &["would take 20.00 MiB"]);
    assert_has(&run(&server, "preload b --list"), &["no preloads"]);
    origin.hang(false);
    finished(&server, 2);

    // One that outgrows its room keeps what it has.
    let before = pinned(&server, "a");
    origin.put("a/more", content("more", 20 * MIB));
    run(&server, "dataset refresh a");
    assert_eq!(finished(&server, 2)[0].state, PreloadState::Failed);
    assert!(before >= 20 * MIB as u64 && pinned(&server, "a") == before);
    assert_eq!(fetched(&origin), ["a/file"]);

    run(&server, "dataset remove a");
    assert_has(
        &run(&server, "preload b --pin --wait"),
        &["Pinned 1 file of"],
    );
}

#[test]
fn a_preload_fails_if_it_overflows_or_an_object_has_changed() {
    let objects = [("big", 48 * MIB), ("changed", MIB), ("same", MIB)];
    let served = Served::start(&cache(0, &[32]), objects);
    let server = &served.server;
    served.origin.put("changed", "other");
    refused(
        server,
        "preload data changed same --wait",
        1,
        &["1.00 MiB of 2.00 MiB", "changed"],
    );
    run(server, "dataset refresh data");
    assert_eq!(finished(server, 1)[0].state, PreloadState::Done);
    refused(
        server,
        "preload data big --wait",
        1,
        &["of 48.00 MiB", "no more room"],
    );
}

#[test]
fn a_pin_moves_on_with_the_dataset_unless_it_names_a_version() {
    let served = Served::start(&cache(0, &[64]), [("a", 8 * MIB), ("b", 4 * MIB)]);
    let (server, origin) = (&served.server, &served.origin);
    let old = format!("data@{}", versions(server, "data")[0]);
    run(server, "preload data a --pin --wait");
    run(server, &format!("preload {old} b --pin --wait"));
    origin.put("a", content("new", 4 * MIB));
    origin.delete("b");
    run(server, "dataset refresh data");
    let reaches = |mib: u64| {
        wait_for("pins", || {
            (pinned(server, "data") == mib << 20).then_some(())
        })
    };
    reaches(8);
    run(server, &format!("dataset remove {old}"));
    assert_eq!(finished(server, 1)[0].globs, ["a"]);
    reaches(4);
}

#[test]
fn the_cached_share_of_a_dataset_too_large_to_count_is_estimated() {
    let source = crate::process::scratch();
    for (name, size) in [
        ("huge", 4 << 40),
        ("set/large", 17 << 30),
        ("set/small", 32 << 20),
    ] {
        let path = source.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::File::create(path).unwrap().set_len(size).unwrap();
    }
    // With these 17, a set has some 15,000 samples: about one for each MiB.
    let line =
        |name: &str, path| format!("dataset.{name}.source = {:?}\n", source.path().join(path));
    let sets = String::from_iter((0..16).map(|n| line(&format!("set{n}"), "set")));
    let server = Server::start(&(sets + &line("all", "") + &cache(0, &[64])));
    run(&server, "preload set0 small --wait");
    let status = server.dataset("set0");
    assert!(status.cached_is_estimate && server.dataset("all").cached_is_estimate);
    assert!(
        (29..35).contains(&(status.cached_bytes >> 20)),
        "{status:?}"
    );
    assert_has(&run(&server, "status"), &["about "]);
}

#[test]
fn a_pin_takes_over_from_a_dataset_that_unpins_is_renamed_or_leaves_the_config() {
    let origin = MockS3::start();
    for key in ["a/file", "b/file"] {
        origin.put(key, content(key, 20 * MIB));
    }
    for store in [cache(0, &[64]), cache(64, &[])] {
        let tables = table("a", &origin, "a") + &table("twin", &origin, "a");
        let server = Server::start(&(store + &tables));
        run(&server, "preload a --pin --wait");
        run(&server, "preload twin --pin --wait");
        let (held, fetched) = (pinned(&server, "a"), origin.bytes());
        assert!(held >= 20 << 20 && pinned(&server, "twin") == 0);
        run(&server, "preload a --unpin");
        wait_for("the twin to hold the pins", || {
            (pinned(&server, "twin") == held).then_some(())
        });
        assert_eq!((pinned(&server, "a"), origin.bytes()), (0, fetched));
    }

    // There is room to pin only one of the files.
    let settings = |name, prefix| cache(0, &[32]) + &table(name, &origin, prefix) + "pin = '*'";
    let mut server = Server::start(&settings("old", "a"));
    finished(&server, 1);
    for (name, prefix, mib) in [("renamed", "a", 0), ("other", "b", 20)] {
        let before = origin.bytes();
        server.settings = settings(name, prefix);
        server.restart(Signal::TERM);
        assert_eq!(finished(&server, 1)[0].error, None);
        assert!(pinned(&server, name) >= 20 << 20);
        assert_eq!(origin.bytes() - before, mib << 20);
    }
}
