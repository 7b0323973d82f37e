//! Names, listings, create modes and views.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::Waker;

use forebay::internals::cache::{LocalVolume, Progress, Reader, Volume};
use forebay::internals::config::WriteMode::{Back, Off, Through};
use forebay::internals::share::{Access, Changes, Create, Error, ROOT, Tenure};

use super::rig::{Bucket, Setup};
use crate::process::{scratch, wait_for};
use crate::served::{BLOCK, content};

#[test]
fn bad_names_sizes_and_modes_of_creation_are_refused() {
    let (home, bucket) = (scratch(), Bucket::directory());
    let mut setup = Setup::new(home.path(), bucket.address(), Through);
    let rig = setup.start();
    let create = |name: &[u8], how| rig.run(rig.share.create(ROOT, name, how, Changes::default()));
    for (name, error) in [
        (&b".."[..], Error::BadName),
        (b".", Error::BadName),
        (b"../x", Error::BadName),
        (b"a\0", Error::BadName),
        (b".forebay-1", Error::BadName),
        (b"", Error::Invalid),
        (b"\xff", Error::Invalid),
        (&[b'x'; 256], Error::NameTooLong),
    ] {
        assert_eq!(create(name, Create::Guarded).err(), Some(error));
    }
    let long = ["x".repeat(255).as_str(); 4].join("/");
    (1..4).for_each(|depth| rig.mkdir(&long[..256 * depth - 1]).unwrap());
    assert_eq!(rig.open(&long), Err(Error::NameTooLong));

    let ino = create(b"a", Create::Exclusive([1; 8]))
        .unwrap()
        .attributes
        .ino;
    assert_eq!(create(b"a", Create::Guarded).err(), Some(Error::Exists));
    assert_eq!(
        create(b"a", Create::Exclusive([2; 8])).err(),
        Some(Error::Exists)
    );
    for offset in [rig.share.max_file_size() as usize, usize::MAX - (2 << 20)] {
        assert_eq!(rig.write(ino, offset, b"x"), Err(Error::TooBig));
    }
    assert_eq!(
        rig.change(ino, |it| it.size = Some(u64::MAX)),
        Err(Error::TooBig)
    );
    assert_eq!(
        rig.change(ROOT, |it| it.size = Some(0)),
        Err(Error::IsDirectory)
    );
    assert!(
        rig.run(rig.share.read(ino, u64::MAX, u32::MAX))
            .unwrap()
            .is_end
    );
    let verifier = rig.share.verifier();
    drop(rig);

    let rig = setup.start();
    assert_ne!(rig.share.verifier(), verifier);
    let again = (rig.share).create(ROOT, b"a", Create::Exclusive([1; 8]), Changes::default());
    assert_eq!(rig.run(again).unwrap().attributes.ino, ino);
    rig.close(ino);
    drop(rig);

    setup.write = Off;
    let rig = setup.start();
    assert_eq!(rig.load("a").unwrap(), b"");
    let changes = [
        rig.open("a").map(drop),
        rig.open("b").map(drop),
        rig.mkdir("b"),
    ];
    let more = [
        rig.remove("a"),
        rig.rename("a", "b"),
        rig.write(ino, 0, b"x"),
    ];
    assert!(
        changes
            .iter()
            .chain(&more)
            .all(|it| *it == Err(Error::ReadOnly))
    );
}

#[test]
fn a_listing_goes_on_from_its_cookie_across_changes_and_a_restart() {
    let (home, bucket) = (scratch(), Bucket::directory());
    (0..40).for_each(|number| bucket.put(&number.to_string(), b""));
    let setup = Setup::new(home.path(), bucket.address(), Back);
    let rig = setup.start();
    let first = rig.run(rig.share.list(ROOT, 0, 15)).unwrap().entries;
    (first.iter()).for_each(|entry| rig.remove(&entry.name).unwrap());
    drop(rig);
    let rig = setup.start();
    let rest = rig
        .run(rig.share.list(ROOT, first[14].cookie, 100))
        .unwrap();
    assert!(rest.is_end && rest.entries.len() == 25);
    let names = first.iter().chain(&rest.entries).map(|entry| &entry.name);
    assert_eq!(BTreeSet::from_iter(names).len(), 40);
}

#[test]
fn a_tree_larger_than_memory_is_still_read_and_written() {
    let (home, bucket) = (scratch(), Bucket::directory());
    let path = |number: usize| format!("top/{}/{number}", number / 20);
    (0..200).for_each(|number| bucket.put(&path(number), path(number).as_bytes()));
    (0..70).for_each(|number| bucket.put(&format!("wide/{number}"), b""));
    let mut setup = Setup::new(home.path(), bucket.address(), Through);
    // For 128 nodes.
    setup.memory = 256 << 10;
    let rig = setup.start();
    let (open, first) = (rig.open("open").unwrap(), rig.find(&path(0)).unwrap().ino);
    for number in (0..200).chain(0..20) {
        assert_eq!(rig.load(&path(number)).unwrap(), path(number).as_bytes());
    }
    assert_eq!(rig.read(first), Err(Error::Stale));
    assert_eq!(rig.names("top/3").unwrap().len(), 20);
    assert_eq!(rig.names("wide"), Err(Error::TooMany));
    assert_eq!(rig.rename("top", "moved"), Err(Error::TooMany));
    rig.rename("top/4", "moved").unwrap();
    rig.close(open);
    let keys = bucket.files().into_keys();
    assert_eq!(
        keys.filter(|it| it.starts_with("moved/") || it == "open")
            .count(),
        21
    );
}

#[test]
fn a_view_reads_through_the_cache_until_the_file_changes() {
    let (home, bucket, data) = (scratch(), Bucket::directory(), content("a", 2 * BLOCK + 5));
    let rig = Setup::new(home.path(), bucket.address(), Through).start();
    let ino = rig.save("a", &data);
    let view = wait_for("a view", || rig.share.view(ino));
    assert_eq!((view.size(), view.blocks()), (data.len() as u64, 3));
    let mut reader = Reader::new(&rig.cache, 0, Waker::noop().clone()).unwrap();
    let volume = LocalVolume::new(Arc::clone(&view) as _);
    for is_cached in [false, true] {
        let read = reader.start(&volume, 0, 3, 0);
        let outcome = wait_for("the read", || {
            reader.poll();
            reader.next_event().filter(|it| it.1 != Progress::Missed)
        });
        assert_eq!(
            (outcome.1, reader.has_missed(&read)),
            (Progress::Ready, !is_cached)
        );
        let bytes = Vec::from_iter(reader.bytes(&read).flatten().copied());
        assert!(bytes == [&data[..], &[0; BLOCK - 5]].concat());
        reader.finish(read);
    }
    rig.run(rig.share.open(ino, Access::Write)).unwrap();
    assert!(view.is_current());
    rig.write(ino, 0, b"x").unwrap();
    assert!(!view.is_current() && rig.share.view(ino).is_none());
}

#[test]
fn a_view_ends_when_its_share_is_no_longer_exported() {
    let (home, bucket) = (scratch(), Bucket::directory());
    let rig = Setup::new(home.path(), bucket.address(), Through).start();
    let ino = rig.save("a", b"data");
    for tenure in [Tenure::Ending, Tenure::Lacking] {
        rig.share.set_tenure(Tenure::Held);
        let view = wait_for("a view", || rig.share.view(ino));
        rig.share.set_tenure(Tenure::Held);
        assert!(view.is_current());
        rig.share.set_tenure(tenure);
        assert!(!view.is_current() && rig.share.view(ino).is_none());
    }
}

#[test]
fn no_link_leads_out_of_a_directory() {
    let (home, bucket, outside) = (scratch(), Bucket::directory(), scratch());
    let root = std::path::PathBuf::from(bucket.address());
    let link = |name| std::os::unix::fs::symlink(outside.path(), root.join(name)).unwrap();
    std::fs::write(outside.path().join("private"), "").unwrap();
    link("link");
    let rig = Setup::new(home.path(), bucket.address(), Back).start();
    assert_eq!(rig.names("").unwrap(), [""; 0]);
    assert!(matches!(rig.mkdir("link"), Err(Error::Io(_))));

    rig.mkdir("swapped").unwrap();
    let file = rig.open("swapped/a").unwrap();
    rig.flush();
    std::fs::remove_dir(root.join("swapped")).unwrap();
    link("swapped");
    assert!(matches!(rig.find("swapped/private"), Err(Error::Io(_))));
    rig.close(file);
    assert!(rig.trouble().contains("symbolic link"));
    assert_eq!(outside.path().read_dir().unwrap().count(), 1);
}

#[test]
fn listings_that_come_together_share_their_requests_to_minio() {
    let (home, bucket) = (scratch(), Bucket::minio());
    let relay = bucket.parts().1;
    bucket.put("d/a", b"");
    let rig = Setup::new(home.path(), bucket.address(), Back).start();
    let directory = rig.find("d").unwrap().ino;
    relay.requests();
    let listings = (0..24).map(|_| rig.share.list(directory, 0, 9));
    for listing in rig.run(futures_util::future::join_all(listings)) {
        assert_eq!(listing.unwrap().entries.len(), 1);
    }
    let mut requests = relay.requests();
    requests.retain(|it| it.contains("list-type"));
    assert!((1..12).contains(&requests.len()), "{requests:?}");
}
