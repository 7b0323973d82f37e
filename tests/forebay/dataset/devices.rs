//! Datasets that one disk cannot hold: small ones on small devices, and a petabyte.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use forebay::internals::dataset::Geometry;
use forebay::internals::dataset::erofs::Piece;
use forebay::internals::initiator::{Address, Disk};

use super::*;
use crate::embedded::Embedded;
use crate::process::{forebay, scratch};
use crate::served::{cache, patient};

/// Room for three chunks of 1 MiB and a little more.
const SMALL: Geometry = Geometry {
    device_blocks: 1024 + 800,
    chunk_blocks: 256,
};

fn open_on(geometry: Geometry, state: &Path, objects: &[Object]) -> Result<Arc<Dataset>, Error> {
    let versions = Versions::new("data", Arc::new(Bucket::of(objects)), state)?;
    open_with(versions.with_geometry(geometry))
}

/// The awkward keys, with files around the size of a chunk and one larger than two devices.
pub fn mixed() -> Vec<Object> {
    let sizes = [MIB - 1, MIB, MIB + 1, 7 * MIB + 5, 3 * MIB];
    let large = sizes.map(|size| object(format!("large/{size}"), size));
    [&awkward()[..80], &large, &[object("none", 0)]].concat()
}

/// Forty of 5 TB, one of 800 TB, and a small one at each end.
fn petabyte() -> Vec<Object> {
    let shard = |number: u64| object(format!("b/{number:02}"), 5_000_000_000_000 + number);
    let others = [("a", 5000), ("c", 800_000_000_000_001), ("z", 4097)];
    let others = others.map(|(key, size)| object(key, size));
    (0..40).map(shard).chain(others).collect()
}

/// Every disk's bytes, with 0xEE where reads are refused.
pub fn images(dataset: &Arc<Dataset>) -> Vec<Vec<u8>> {
    let whole = |disk: Arc<dyn Volume>| {
        let refused = (0..disk.blocks()).filter(|&block| disk.locate(block) == Run::Refused);
        let refused = Vec::from_iter(refused);
        let start = refused.first().map_or(0, |&block| block);
        let before = read(&*disk, 0..start).unwrap();
        let after = read(&*disk, start + refused.len() as u64..disk.blocks()).unwrap();
        [before, vec![0xEE; refused.len() * BLOCK], after].concat()
    };
    dataset.namespaces().into_iter().map(whole).collect()
}

pub fn hash(images: &[Vec<u8>]) -> String {
    let each = images.iter().map(|image| *blake3::hash(image).as_bytes());
    blake3::hash(&each.collect::<Vec<_>>().concat()).to_hex()[..32].to_owned()
}

pub fn pieces(disks: &[Arc<dyn Volume>], path: &[u8]) -> Vec<Piece> {
    let mut reader = mount_disk(&*disks[0]);
    let file = reader.lookup(path).unwrap();
    reader.pieces(&file).unwrap()
}

/// Compares the first and last block of each piece of a file with its object.
pub fn check_ends(disks: &[Arc<dyn Volume>], object: &Object) {
    let mut offset = 0;
    for piece in pieces(disks, &object.key) {
        for at in [0, (piece.bytes - 1) / 4096] {
            let (start, block) = (offset + at * 4096, piece.block + at);
            let mut expected = content(object, start..object.size.min(start + 4096));
            expected.resize(BLOCK, 0);
            let disk = &*disks[piece.namespace as usize - 1];
            assert!(read(disk, block..block + 1).unwrap() == expected);
        }
        offset += piece.bytes;
    }
    assert_eq!(offset, object.size);
}

/// Writes a disk as a file, with holes where it has no object.
fn save(disk: &dyn Volume, path: &Path) {
    let (file, mut block) = (fs::File::create(path).unwrap(), 0);
    file.set_len(disk.blocks() * 4096).unwrap();
    while block < disk.blocks() {
        block += match disk.locate(block) {
            Run::Zeros { blocks } => blocks,
            Run::Refused => 1,
            Run::Object { member, first } => {
                let blocks = (member.blocks - first).min(256 - first % 256);
                let bytes = read(disk, block..block + blocks).unwrap();
                file.write_all_at(&bytes, block * 4096).unwrap();
                blocks
            }
        };
    }
}

#[test]
fn fsck_extracts_every_object_from_the_devices() {
    let (objects, state) = (mixed(), scratch());
    let dataset = open_on(SMALL, state.path(), &objects).unwrap();
    assert!(dataset.namespace_count() > 5);
    check_with_fsck(&dataset, &objects);
}

pub fn check_with_fsck(dataset: &Arc<Dataset>, objects: &[Object]) {
    let (mut fsck, state) = (Command::new("fsck.erofs"), scratch());
    for (number, disk) in dataset.namespaces().iter().enumerate() {
        save(&**disk, &state.path().join(number.to_string()));
        fsck.args((number > 0).then(|| format!("--device={number}")));
    }
    let fsck = fsck.args(["--extract=out", "0"]).current_dir(state.path());
    let output = fsck.output().expect("fsck.erofs is in erofs-utils");
    assert!(output.status.success(), "{output:?}");

    let escapes = escapes(dataset);
    for object in objects {
        let path = OsStr::from_bytes(escapes.get(&object.key).unwrap_or(&object.key));
        let bytes = fs::read(state.path().join("out").join(path)).unwrap();
        assert!(bytes == content(object, 0..object.size), "{path:?}");
    }
    make_writable(state.path());
}

#[test]
fn the_node_finds_each_file_whole_in_its_own_volume() {
    let (objects, state) = (mixed(), scratch());
    let dataset = open_on(SMALL, state.path(), &objects).unwrap();
    let large = dataset.child(forebay::internals::dataset::ROOT_NID, b"large".into());
    let large = RUNTIME.block_on(large).unwrap().inode.nid;
    let (files, is_end) = RUNTIME.block_on(dataset.children(large, 0, 5)).unwrap();
    assert!(is_end && files.len() == 5);
    for file in files {
        let key = [b"large/", &file.name[..]].concat();
        let object = objects.iter().find(|it| it.key == key).unwrap();
        let (first, size) = (file.stat.block, file.stat.inode.size);
        let bytes = read(&*dataset, first..first + size.div_ceil(4096)).unwrap();
        assert!(bytes[..size as usize] == content(object, 0..object.size));
    }
}

#[test]
fn both_ends_of_every_device_are_zeros() {
    let state = scratch();
    let mut images = images(&open_on(SMALL, state.path(), &mixed()).unwrap());
    images[0][1024..1024 + 128].fill(0);
    for image in images {
        for part in [&image[..2 << 20], &image[image.len() - (2 << 20)..]] {
            assert!(part == vec![0; 2 << 20]);
        }
    }
}

/// Hosts cache blocks by NQN. If this fails, undo the change or give the layout a new number.
#[test]
fn listings_give_the_golden_nqns_and_images() {
    let state = scratch();
    let small = open_on(SMALL, state.path(), &mixed()).unwrap();
    let (large, _state) = open(&petabyte());
    let disks = large.namespaces();
    let sizes = disks.iter().flat_map(|disk| disk.blocks().to_le_bytes());
    let metadata = read(&*disks[0], 0..disks[0].blocks()).unwrap();
    assert_eq!(
        [
            small.version(),
            hash(&images(&small)),
            large.version(),
            hash(&[metadata, sizes.collect()]),
        ],
        [
            "1055b43cf607a044e6831c8c2d670b16",
            "164441ee4a10d64dde0fef22517695b2",
            "ca5ea617f9c0e8424199bcf62c248c1d",
            "d6eda34b54068ee87b2551134b1de95b",
        ]
    );
}

#[test]
fn each_size_is_in_the_nqn_and_a_saved_version_keeps_its_own() {
    let objects = [object("a", 4 * MIB)];
    let mut seen = std::collections::HashSet::new();
    // All three give two devices.
    for (device_blocks, chunk_blocks) in [(1824, 256), (1825, 256), (1824, 512)] {
        let state = scratch();
        let geometry = Geometry {
            device_blocks,
            chunk_blocks,
        };
        let built = open_on(geometry, state.path(), &objects).unwrap();
        assert!(seen.insert(built.version()) && built.namespace_count() == 3);
        let again = open_on(Geometry::default(), state.path(), &[]).unwrap();
        assert!(again.nqn() == built.nqn() && images(&again) == images(&built));
    }
}

#[test]
fn random_sizes_lie_where_their_indexes_say() {
    for seed in 0..8 {
        let (mut random, state) = (fastrand::Rng::with_seed(seed), scratch());
        let mut objects = vec![object("x", 4 * MIB)];
        for number in 0..random.usize(..60) {
            let size = match random.u8(..3) {
                0 => random.u64(1..9000),
                1 => random.u64(1..4) * MIB + random.u64(..3) - 1,
                _ => random.u64(1..MIB),
            };
            objects.push(object(format!("{}/{number}", number % 3), size));
        }
        let dataset = open_on(SMALL, state.path(), &objects).unwrap();
        let disks = dataset.namespaces();
        assert!(disks.iter().all(|disk| disk.blocks() <= 1824));
        objects.iter().for_each(|it| check_ends(&disks, it));
    }
}

#[test]
fn a_petabyte_has_the_right_bytes_at_each_edge_of_every_device() {
    let objects = petabyte();
    let (dataset, _state) = open(&objects);
    let disks = dataset.namespaces();
    assert_eq!(disks.len(), 58);
    objects.iter().for_each(|object| check_ends(&disks, object));
    let sizes = dataset.members().map(|(_, size)| size);
    assert_eq!(sizes.sum::<u64>(), dataset.bytes());
}

#[test]
fn the_last_device_is_served_and_one_more_is_refused() {
    let open = |size| open_on(SMALL, scratch().path(), &[object("a", size)]);
    assert_eq!(open(128 * 3 * MIB).unwrap().namespace_count(), 129);
    for size in [129 * 3 * MIB, u64::MAX] {
        let error = open(size).unwrap_err().to_string();
        assert!(error.contains("must fit on 128 disks"), "{error}");
    }
}

#[test]
fn ls_and_cat_read_both_sides_of_16_tib() {
    // The first two fill a device to its last block.
    let room = (u64::from(u32::MAX) - 2 * GUARD) * 4096;
    let objects = [object("a", room - 4096), object("b", 1), object("c", 5000)];
    let home = scratch();
    let node = Embedded::start(home.path(), &cache(8, &[]), Arc::new(Bucket::of(&objects)));
    assert_eq!(node.status().datasets[0].namespaces, 3);
    let run = |verb: &str, path: &str| {
        let location = format!("{}/data/{path}", node.tcp);
        let output = forebay().args([verb, &location]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout
    };
    assert_eq!(run("ls", ""), b"a\nb\nc\n");
    assert!(run("cat", "b") == content(&objects[1], 0..1));
    assert!(run("cat", "c") == content(&objects[2], 0..5000));
}

#[test]
fn a_read_that_leaves_a_device_in_the_middle_of_a_file_ends_in_zeros() {
    let (objects, home) = ([object("a", 5 * MIB + 3)], scratch());
    // The node finds this version saved, and so serves small devices.
    open_on(SMALL, &home.path().join("state"), &objects).unwrap();
    let node = Embedded::start(home.path(), &cache(8, &[]), Arc::new(Bucket::of(&objects)));

    let address: Address = node.tcp.to_string().parse().unwrap();
    let mut disk = Disk::open(&address, &node.nqn, 2, &patient()).unwrap();
    let mut bytes = vec![1; 2 * BLOCK];
    disk.read(GUARD + 3 * 256 - 1, &mut bytes).unwrap();
    assert!(bytes[..BLOCK] == content(&objects[0], 3 * MIB - 4096..3 * MIB));
    assert!(bytes[BLOCK..] == [0; BLOCK]);

    let location = format!("{}/data/a", node.tcp);
    let output = forebay().args(["cat", &location]).output().unwrap();
    assert!(output.stdout == content(&objects[0], 0..objects[0].size));
}

#[test]
fn the_reader_survives_garbage_in_chunk_indexes() {
    let state = scratch();
    let dataset = open_on(SMALL, state.path(), &[object("a", 5 * MIB)]).unwrap();
    let image = &images(&dataset)[0];
    let mut refused = 0;
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let peer = |block: u64, buffer: &mut [u8]| {
            buffer.copy_from_slice(&image[block as usize * BLOCK..][..BLOCK]);
            // After the device table and the root.
            if block == GUARD + 2 {
                buffer[random.usize(..104)] = random.u8(..);
            }
            Ok(())
        };
        let mut reader = Reader::open(peer).unwrap();
        match (reader.lookup(b"a")).and_then(|file| Ok((reader.pieces(&file)?, file.size))) {
            Ok((pieces, size)) => {
                assert_eq!(pieces.iter().map(|it| it.bytes).sum::<u64>(), size);
                assert!(pieces.iter().all(|it| (1..=3).contains(&it.namespace)));
            }
            Err(_) => refused += 1,
        }
    }
    assert!((20..400).contains(&refused), "{refused}");
}
