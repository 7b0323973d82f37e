//! The image as a whole: what other tools make of it, and how blocks map to members.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use super::*;

fn fsck(image: &[u8], directory: &Path, option: &str) -> bool {
    fs::write(directory.join("image"), image).unwrap();
    let output = Command::new("fsck.erofs")
        .args([option, "image"])
        .current_dir(directory)
        .output()
        .expect("this test needs fsck.erofs, from the package erofs-utils");
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    output.status.success() && output.stderr.is_empty()
}

#[test]
fn fsck_accepts_the_image_and_extracts_every_object() {
    let objects = awkward();
    let (dataset, state) = open(&objects);
    let mut image = whole_image(&dataset);
    assert!(fsck(&image, state.path(), "--extract=out"));

    let escapes = escapes(&dataset);
    for object in &objects {
        let path = OsStr::from_bytes(escapes.get(&object.key).unwrap_or(&object.key));
        let path = state.path().join("out").join(path);
        let status = fs::metadata(&path).unwrap();
        if status.is_file() {
            assert!(fs::read(&path).unwrap() == content(object, 0..object.size));
            assert_eq!(status.mtime(), object.modified);
        }
        assert_eq!(status.is_file(), object.size > 0 || object.key == b"empty");
        assert_eq!(status.mode() & 0o222, 0);
    }
    make_writable(state.path());

    image[1024 + 64] ^= 1;
    assert!(!fsck(&image, state.path(), "--extract"), "no checksum");
}

#[test]
fn an_empty_dataset_is_a_valid_empty_file_system() {
    let (dataset, state) = open(&[]);
    assert!(fsck(&whole_image(&dataset), state.path(), "--extract"));
    assert_eq!(walk(&dataset).len(), 1);
    assert_eq!((dataset.files(), dataset.members().len()), (0, 0));
}

#[test]
fn both_ends_of_the_disk_hold_only_the_superblock() {
    let image = whole_image(&open(&awkward()).0);
    let (head, tail) = (&image[..2 << 20], &image[image.len() - (2 << 20)..]);
    for part in [&head[..1024], &head[1024 + 128..], tail] {
        assert!(part.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn blocks_map_to_their_members_however_uneven_the_sizes() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut objects = Vec::new();
        for number in 0..random.usize(1..400) {
            let scale = if random.u8(..) < 8 { 40 } else { 15 };
            objects.push(object(format!("{number:03}"), random.u64(1..1 << scale)));
        }
        let bucket = Bucket::of(&objects);
        let (dataset, _state) = open(&objects);
        assert_eq!(dataset.members().len(), objects.len());
        let mut start = 512;
        for (object, (member, size)) in objects.iter().zip(dataset.members()) {
            assert_eq!((member.id, size), (bucket.id(object), object.size));
            assert!(!dataset.is_local(member.index));
            for first in [0, random.u64(..member.blocks), member.blocks - 1] {
                assert_eq!(dataset.locate(start + first), Run::Object { member, first });
            }
            start += object.size.div_ceil(4096);
        }
    }
}

#[test]
fn metadata_is_local_and_has_ids_of_its_own_in_each_version() {
    let mut ids = Vec::new();
    for size in [1, 2] {
        let state = tempfile::tempdir().unwrap();
        let bucket = Arc::new(Bucket::of(&[object("a", size)]));
        let dataset = open_in(state.path(), &bucket, OPTIONS).unwrap();
        for block in [0, 513] {
            let Run::Object { member, first: 0 } = dataset.locate(block) else {
                panic!("no member starts at block {block}");
            };
            assert!(dataset.is_local(member.index) && !ids.contains(&member.id));
            ids.push(member.id);
        }
        assert_eq!(walk(&dataset).len(), 2);
        assert_eq!(bucket.reads.load(Ordering::Relaxed), 0);
    }
}

#[test]
fn a_body_of_the_wrong_length_is_an_error_and_never_padded() {
    for identity in ["short", "long"] {
        let mut faulty = object("a", 100);
        faulty.identity = identity.into();
        let result = read(&*open(&[faulty]).0, 512..513);
        assert!(matches!(result, Err(origin::Error::Transient(_))));
    }
}

#[test]
fn a_fetch_outside_a_member_is_refused() {
    let (dataset, _state) = open(&[object("a", 100)]);
    for (index, blocks) in [(0, 0..2), (1, 0..u64::MAX), (2, 1..2), (3, 0..1)] {
        let index = forebay::internals::cache::ObjectIndex(index);
        let first = RUNTIME.block_on(dataset.fetch(index, blocks, Instant::now()).try_next());
        assert!(matches!(first, Err(origin::Error::Permanent(_))));
    }
}

#[test]
fn the_largest_disk_is_served_and_one_byte_more_takes_extra_devices() {
    // Two guards and two blocks of inodes leave this much for the object.
    let most = (u64::from(u32::MAX) - 1024 - 2) * 4096;
    let (dataset, _state) = open(&[object("a", most)]);
    assert_eq!(dataset.blocks(), u64::from(u32::MAX));
    assert_eq!(mount(&dataset).lookup(b"a").unwrap().size, most);
    assert_eq!(dataset.namespaces().len(), 1);

    let (dataset, _state) = open(&[object("a", most + 1)]);
    let disks = dataset.namespaces();
    assert_eq!(disks.len(), 2);
    assert_eq!(mount_disk(&*disks[0]).lookup(b"a").unwrap().size, most + 1);
}

#[test]
fn the_reader_tells_a_missing_name_from_a_file_in_the_way() {
    let (dataset, _state) = open(&awkward());
    let mut reader = mount(&dataset);
    let mut error = |path: &str| reader.lookup(path.as_bytes()).unwrap_err().to_string();
    for path in ["none", "many/\u{1}", "many/00000x", "many/z"] {
        assert_eq!(error(path), "no such file or directory");
    }
    assert_eq!(error("a-b/x"), "not a directory");
}

#[test]
fn the_reader_survives_garbage() {
    let mut objects: Vec<_> = (0..150).map(|n| object(format!("d/{n:030}"), 0)).collect();
    objects.extend([object("e/f", 0), object("g", 0)]);
    let image = whole_image(&open(&objects).0);
    let (mut refused, mut listed) = (0, 0);
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let peer = |block: u64, buffer: &mut [u8]| {
            buffer.copy_from_slice(&image[block as usize * BLOCK..][..BLOCK]);
            for _ in 0..if block == 0 { seed % 50 / 49 } else { seed % 8 } {
                let span = [256, BLOCK][random.usize(..2)];
                buffer[random.usize(..span)] = [0, 0xFF, random.u8(..)][random.usize(..3)];
            }
            Ok(())
        };
        let outcome = Reader::open(peer).and_then(|mut reader| {
            for path in ["", "d", "e"] {
                let directory = reader.lookup(path.as_bytes())?;
                let mut entries = reader.list(&directory)?;
                while let Some(entry) = entries.next().transpose()? {
                    assert!(!entry.name.is_empty() && !entry.name.contains(&b'/'));
                    assert!(entries.inode(&entry)?.blocks.end as usize <= image.len() / BLOCK);
                }
            }
            Ok(())
        });
        refused += usize::from(outcome.is_err());
        listed += usize::from(outcome.is_ok());
    }
    assert!(refused > 100 && listed > 100, "{refused} {listed}");
}

#[test]
fn a_listing_ends_when_the_peer_repeats_a_block() {
    let objects: Vec<_> = (0..900).map(|n| object(format!("{n:030}"), 0)).collect();
    let (dataset, _state) = open(&objects);
    let root = mount(&dataset).lookup(b"").unwrap();
    let mut reader = Reader::open(|block: u64, buffer: &mut [u8]| {
        let block = block.min(root.blocks.start);
        buffer.copy_from_slice(&read(&*dataset, block..block + 1).unwrap());
        Ok(())
    })
    .unwrap();
    let entries: Vec<_> = reader.list(&root).unwrap().collect();
    assert!(entries.len() < 100 && entries.last().unwrap().is_err());
}
