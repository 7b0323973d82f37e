//! What reaches the bucket and when, through outages and lost replies.

use std::thread;
use std::time::{Duration, Instant};

use forebay::internals::config::WriteMode::{Back, Through};
use forebay::internals::share::{Access, Error, Time};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::rig::{Bucket, LARGE, Setup};
use crate::process::{scratch, wait_for};
use crate::served::{MIB, content};

#[test]
fn minio_gets_files_whole_and_in_the_order_of_their_closes() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let (minio, relay) = bucket.parts();
    let setup = Setup::new(home.path(), bucket.address(), Back);
    let rig = setup.start();
    let (first, second) = (content("first", 2 * LARGE), content("second", LARGE));

    // The marker is made first and closed last. A commit publishes nothing.
    let marker = rig.open("DONE").unwrap();
    rig.write(marker, 0, b"done").unwrap();
    rig.commit(marker);
    assert_eq!((rig.backlog().pending, rig.backlog().open_files), (0, 1));
    relay.refuse(Some("partNumber=3"));
    rig.save("first", &first);
    rig.save("second", &second);
    rig.close(marker);
    assert!(rig.trouble().contains("cannot upload \"first\""));
    let mut seen = Vec::new();
    wait_for("the parts of the second file", || {
        seen.extend(relay.requests());
        let is_its_part = |it: &&String| it.contains("/second?") && it.contains("partNumber");
        (seen.iter().filter(is_its_part).count() == 2).then_some(())
    });
    bucket.assert_holds(&[]);
    assert_eq!(rig.backlog().pending_bytes, 3 * LARGE as u64 + 4);
    assert!(rig.load("first").unwrap() == first);

    // Both uploads are abandoned, and cleaned up after the restart.
    drop(rig);
    assert_eq!(minio.unfinished_uploads(), 2);
    relay.refuse(None);
    relay.requests();
    let rig = setup.start();
    assert_eq!(rig.flush().error, None);
    bucket.assert_holds(&[("DONE", b"done"), ("first", &first), ("second", &second)]);
    assert_eq!(minio.unfinished_uploads(), 0);
    let mut published = relay.requests();
    published.retain(|it| {
        it.ends_with("/DONE") && it.starts_with("PUT")
            || it.starts_with("POST") && it.contains("uploadId")
    });
    let keys = published
        .iter()
        .map(|it| it.split(['/', '?']).nth(3).unwrap());
    assert_eq!(Vec::from_iter(keys), ["first", "second", "DONE"]);
}

#[test]
fn a_new_mode_does_not_reorder_a_rename_in_minio() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let relay = bucket.parts().1;
    bucket.put("tmp/found", b"found");
    let rig = Setup::new(home.path(), bucket.address(), Through).start();
    let files = [
        rig.save("tmp/data", b"data"),
        rig.find("tmp/found").unwrap().ino,
    ];
    rig.close(rig.open("tmp/DONE").unwrap());
    for file in files {
        rig.change(file, |it| it.mode = Some(0o400)).unwrap();
    }
    relay.requests();
    rig.rename("tmp", "final").unwrap();
    let requests = relay.requests();
    let stored = (requests.iter()).filter_map(|it| it.strip_prefix("PUT /bucket/p/final/"));
    assert_eq!(Vec::from_iter(stored), ["", "found", "data", "DONE"]);
}

#[test]
fn writers_outlast_an_outage_of_minio() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let relay = bucket.parts().1;
    let mut setup = Setup::new(home.path(), bucket.address(), Back);
    setup.refresh = Duration::ZERO;
    let (rig, data) = (setup.start(), content("data", LARGE));
    assert_eq!(rig.names("").unwrap(), [""; 0]);

    relay.refuse(Some("/"));
    rig.mkdir("tmp").unwrap();
    rig.save("tmp/data", &data);
    rig.rename("tmp", "step").unwrap();
    for line in 0..50 {
        let log = rig.open("log").unwrap();
        rig.write(log, line, b"x").unwrap();
        rig.close(log);
    }
    rig.trouble();
    // The appends are one upload.
    assert_eq!(rig.backlog().pending, 7);
    assert_eq!(rig.names("").unwrap(), ["log", "step"]);
    assert!(rig.load("step/data").unwrap() == data);
    relay.refuse(None);
    rig.flush();
    bucket.assert_holds(&[("log", &[b'x'; 50]), ("step/data", &data)]);
    drop(rig);

    setup.write = Through;
    let rig = setup.start();
    let file = rig.open("through").unwrap();
    rig.write(file, 0, b"late").unwrap();
    relay.refuse(Some("/"));
    thread::scope(|scope| {
        let close = scope.spawn(|| rig.close(file));
        rig.trouble();
        assert!(!close.is_finished());
        relay.refuse(None);
        close.join().unwrap();
        assert_eq!(bucket.get("through").unwrap(), b"late");
    });
}

#[test]
fn a_lost_reply_from_minio_is_not_a_conflict() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let (minio, relay) = bucket.parts();
    let rig = Setup::new(home.path(), bucket.address(), Through).start();
    let large = content("large", LARGE);
    for (request, key, bytes) in [
        ("PUT /bucket/p/a", "a", &b"new"[..]),
        ("PUT /bucket/p/a", "a", b"again"),
        ("POST /bucket/p/b?uploads", "b", &large[1..]),
        ("POST /bucket/p/b?uploadId", "b", &large),
    ] {
        relay.lose_reply(request);
        rig.save(key, bytes);
    }
    relay.lose_reply("DELETE /bucket/p/a");
    rig.rename("a", "c").unwrap();
    assert_eq!(relay.spoiled(), 5);
    bucket.assert_holds(&[("b", &large), ("c", b"again")]);
    assert_eq!(rig.share.status().conflicts_total, 0);
    assert_eq!(minio.unfinished_uploads(), 0);
}

#[test]
fn minio_copies_what_a_rename_or_an_append_leaves_alone_and_keeps_the_metadata() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let (minio, relay) = bucket.parts();
    let mut large = content("large", 16 * MIB);
    (minio.call("PUT", "/p/old/a", &["-H", "x-amz-meta-step: 7"], &large)).unwrap();
    let rig = Setup::new(home.path(), bucket.address(), Through).start();
    let (ino, seconds) = (rig.find("old/a").unwrap().ino, 1_600_000_000);

    rig.rename("old", "new").unwrap();
    assert_eq!(rig.open("new/a"), Ok(ino));
    rig.write(ino, large.len(), b"more").unwrap();
    large.extend(b"more");
    let mtime = Some(Time { seconds, nanos: 5 });
    let label = rig.change(ino, |it| {
        (it.mode, it.uid, it.gid, it.mtime) = (Some(0o640), Some(12), Some(34), mtime)
    });
    label.unwrap();
    rig.close(ino);
    let is_download = |it: &String| it.starts_with("GET /bucket/p/");
    assert!(!relay.requests().iter().any(is_download));
    bucket.assert_holds(&[("new/a", &large)]);
    let reply = minio.call("GET", "/p/new/a", &["--include", "--range", "0-0"], b"");
    let headers = String::from_utf8_lossy(&reply.unwrap()).to_lowercase();
    for label in [
        "step: 7",
        "mode: 33184",
        "uid: 12",
        "gid: 34",
        "mtime: 1600000000.000000005",
    ] {
        assert!(
            headers.contains(&format!("x-amz-meta-{label}\r")),
            "{headers}"
        );
    }

    let home = scratch();
    let other = Setup::new(home.path(), bucket.address(), Back).start();
    let found = other.find("new/a").unwrap();
    assert_eq!(
        (found.mode, found.uid, found.gid, Some(found.mtime)),
        (0o640, 12, 34, mtime)
    );
}

#[test]
fn a_full_spool_makes_writers_wait_for_minio_and_then_refuses() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let relay = bucket.parts().1;
    let mut setup = Setup::new(home.path(), bucket.address(), Back);
    setup.drives = vec![24, 24];
    let rig = setup.start();
    let room = rig.share.space().free as usize;
    let data = content("data", room);

    // An open file cannot be uploaded, so waiting would not help.
    relay.refuse(Some("uploads"));
    let file = rig.open("a").unwrap();
    rig.write(file, 0, &data).unwrap();
    assert_eq!(rig.write(file, room, b"x"), Err(Error::NoSpace));
    assert_eq!(rig.share.space().free, 0);
    rig.close(file);

    let file = rig.open("b").unwrap();
    rig.trouble();
    rig.share.set_patience(Duration::ZERO);
    assert_eq!(rig.write(file, 0, b"x"), Err(Error::NoSpace));
    rig.share.set_patience(Duration::from_secs(3600));
    thread::scope(|scope| {
        let (write, before) = (scope.spawn(|| rig.write(file, 0, &data)), relay.spoiled());
        wait_for("more failures", || {
            (relay.spoiled() > before + 1).then_some(())
        });
        assert!(!write.is_finished());
        relay.refuse(None);
        write.join().unwrap().unwrap();
    });
    rig.close(file);
    rig.flush();
    bucket.assert_holds(&[("a", &data), ("b", &data)]);
    wait_for("the slots", || {
        (rig.share.space().free == room as u64).then_some(())
    });
}

/// FOREBAY_TEST_CHECKPOINT_MIB makes a benchmark of it.
#[test]
fn a_checkpoint_of_32_writers_does_not_wait_for_a_slow_minio() {
    let size = std::env::var("FOREBAY_TEST_CHECKPOINT_MIB").map_or(64, |it| it.parse().unwrap());
    let (home, bucket, each) = (scratch(), Bucket::minio(), size / 32);
    let mut setup = Setup::new(home.path(), bucket.address(), Back);
    setup.drives = vec![size * 3 / 2 + 32; 2];
    let (rig, data) = (setup.start(), content("data", MIB + size));
    let (data, share, relay) = (&data, &rig.share, bucket.parts().1);
    let bytes = |rank: usize, at: usize| &data[rank * each + at..][..MIB];
    rig.mkdir("step").unwrap();
    let files = Vec::from_iter((0..32).map(|rank| rig.open(&format!("step/{rank}")).unwrap()));
    relay.slow_down(Duration::from_millis(100));

    let started = Instant::now();
    let writers = stream::iter(files.iter().enumerate()).map(|(rank, &file)| async move {
        for at in 0..each {
            (share.write(file, (at * MIB) as u64, bytes(rank, at), false)).await?;
        }
        share.close(file, Access::Write).await
    });
    rig.run(writers.buffer_unordered(32).try_collect::<()>())
        .unwrap();
    let speed = size as f64 / started.elapsed().as_secs_f64();
    let process = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = process.lines().find(|line| line.starts_with("VmHWM"));
    println!("{size} MiB at {speed:.0} MiB/s, {}", peak.unwrap());
    assert!(rig.backlog().pending > 0);

    relay.slow_down(Duration::ZERO);
    let whole = |rank| Vec::from_iter((0..each).map(|at| bytes(rank, at))).concat();
    assert!(rig.read(files[31]).unwrap() == whole(31));
    if size <= 1024 {
        rig.flush();
        assert!((0..32).all(|rank| bucket.get(&format!("step/{rank}")) == Some(whole(rank))));
    }
}
