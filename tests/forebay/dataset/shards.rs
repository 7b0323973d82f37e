//! The sharded layout: where chunks lie, and what a disk gives to a reader that wanted another.

use std::fs;

use forebay::internals::dataset::erofs::Piece;
use forebay::internals::dataset::{Geometry, ROOT_NID};

use super::devices::{check_ends, check_with_fsck, hash, images, mixed, pieces};
use super::*;
use crate::fuzz::targets::dataset::seal;
use crate::process::scratch;

const HEAD: u64 = 4096;
const ROOMY: Geometry = Geometry {
    device_blocks: u32::MAX,
    chunk_blocks: 256,
};
/// Has addresses for 30 MiB of chunks.
const TIGHT: Geometry = Geometry {
    device_blocks: 12_288,
    chunk_blocks: 256,
};

fn versions(shards: u32, state: &Path, objects: &[Object]) -> Versions {
    let versions = Versions::new("data", Arc::new(Bucket::of(objects)), state);
    versions.unwrap().sharded(Some(shards))
}

fn open_on(geometry: Geometry, shards: u32, objects: &[Object]) -> Result<Arc<Dataset>, Error> {
    open_with(versions(shards, scratch().path(), objects).with_geometry(geometry))
}

fn sharded(shards: u32, objects: &[Object]) -> Arc<Dataset> {
    open_on(Geometry::default(), shards, objects).unwrap()
}

/// What docs/manifest-format.md says.
fn namespace_of(key: &[u8], chunk: u64, shards: u32) -> u32 {
    let hash = u64::from_le_bytes(*blake3::hash(key).as_bytes().first_chunk().unwrap());
    2 + ((hash % u64::from(shards) + chunk) % u64::from(shards)) as u32
}

fn blocks_of(piece: &Piece) -> Range<u64> {
    piece.block..piece.block + piece.bytes.div_ceil(4096)
}

fn random_objects(random: &mut fastrand::Rng) -> Vec<Object> {
    let file = |number| {
        let size = match random.u8(..4) {
            0 => random.u64(1..9000),
            1 => random.u64(1..MIB),
            2 => random.u64(1..4) * MIB + random.u64(..3) - 1,
            _ => random.u64(1..12) * MIB,
        };
        object(format!("{}/{number}", number % 3), size)
    };
    (0..12).map(file).collect()
}

#[test]
fn fsck_extracts_every_object_from_the_shards() {
    let real = vec![object("a", 13 * MIB + 1), object("b", 1)];
    for (geometry, shards, objects) in [
        (ROOMY, 1, mixed()),
        (ROOMY, 5, mixed()),
        (TIGHT, 7, mixed()),
        (Geometry::default(), 3, real),
        (Geometry::default(), 128, vec![object("tiny", 1)]),
        (Geometry::default(), 2, vec![]),
    ] {
        let dataset = open_on(geometry, shards, &objects).unwrap();
        assert_eq!(dataset.namespace_count(), shards + 1);
        check_with_fsck(&dataset, &objects);
    }
}

/// Hosts cache blocks by NQN. If this fails, undo the change or give the layout a new number.
#[test]
fn listings_give_the_golden_nqns_and_images() {
    let apart = sharded(3, &[mixed(), vec![object("big", 17 * MIB)]].concat());
    let shared = open_on(TIGHT, 7, &mixed()).unwrap();
    assert_eq!(
        [apart, shared].map(|it| [it.version(), hash(&images(&it))]),
        [
            [
                "a0174e6edbf95135d854b82e3d1a5107",
                "f8ce670905b90533bacbee82a58bd9e5"
            ],
            [
                "834f1fd3703777346ade71ca78efa8f4",
                "a84a3f24ad5c38398615340413b3d407"
            ]
        ]
    );
}

#[test]
fn every_block_of_random_objects_lies_once_on_the_shard_that_its_key_gives() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (objects, shards) = (random_objects(&mut random), random.u32(4..10));
        let dataset = open_on([ROOMY, TIGHT][seed as usize % 2], shards, &objects).unwrap();
        let (disks, origin) = (dataset.namespaces(), dataset.origin());
        let mut model = BTreeMap::new();
        for object in &objects {
            for (chunk, piece) in (0..).zip(pieces(&disks, &object.key)) {
                assert_eq!(piece.namespace, namespace_of(&object.key, chunk, shards));
                for (block, first) in blocks_of(&piece).zip(chunk * 256..) {
                    let taken = model.insert((piece.namespace, block), (origin.id(object), first));
                    assert_eq!(taken, None);
                }
            }
        }
        let blocks = objects.iter().map(|it| it.size.div_ceil(4096));
        assert_eq!(model.len() as u64, blocks.sum::<u64>());
        for (namespace, disk) in (1..).zip(&disks).skip(1) {
            for block in 0..disk.blocks() {
                let found = match disk.locate(block) {
                    Run::Object { member, first } => Some((member.id, first)),
                    Run::Zeros { .. } | Run::Refused => None,
                };
                assert_eq!(found, model.remove(&(namespace, block)), "seed {seed}");
            }
        }
        assert!(model.is_empty());
        check_ends(&disks, &objects[0]);
    }
}

/// Linux would read both from the first one's device.
#[test]
fn no_chunk_starts_at_the_address_where_the_one_before_it_ends_on_another_shard() {
    let mut shared = 0;
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let shards = random.u32(2..5);
        let size = 4 * u64::from(shards)..6 * u64::from(shards);
        let objects = ["a", "b", "c"].map(|key| object(key, random.u64(size.clone()) * MIB));
        let disks = open_on(TIGHT, shards, &objects).unwrap().namespaces();
        for object in &objects {
            for pair in pieces(&disks, &object.key).windows(2) {
                assert_ne!(blocks_of(&pair[0]).end, pair[1].block, "seed {seed}");
                let same_address = disks[pair[0].namespace as usize - 1].locate(pair[1].block);
                shared += u32::from(matches!(same_address, Run::Object { .. }));
            }
        }
    }
    assert!(shared > 100, "the shards do not share addresses");
}

#[test]
fn a_read_that_is_sent_to_any_other_disk_fails() {
    // These make the first disk larger than was guessed.
    let deep = (0..8).map(|number| object(format!("{number}{}", "/".repeat(16_000)), 0));
    let plain = random_objects(&mut fastrand::Rng::with_seed(1));
    for (shards, others) in [(2, vec![]), (128, vec![]), (3, deep.collect())] {
        let disks = sharded(shards, &[&plain[..], &others].concat()).namespaces();
        assert_eq!(disks[0].blocks() > HEAD + 200, !others.is_empty());
        for piece in plain.iter().flat_map(|it| pieces(&disks, &it.key)) {
            let ends = [piece.block, blocks_of(&piece).end - 1];
            for (_, disk) in (1..).zip(&disks).filter(|it| it.0 != piece.namespace) {
                let fails = |block| block >= disk.blocks() || disk.locate(block) == Run::Refused;
                assert!(ends.into_iter().all(fails), "{piece:?}");
            }
        }
    }
}

#[test]
fn probes_at_both_ends_of_every_shard_find_zeros() {
    for disk in &sharded(40, &mixed()[78..]).namespaces()[1..] {
        let tail = Run::Zeros { blocks: GUARD };
        assert_eq!(disk.locate(0), Run::Zeros { blocks: HEAD });
        assert_eq!(disk.locate(disk.blocks() - GUARD), tail);
    }
}

#[test]
fn one_huge_file_and_many_small_ones_both_fill_the_shards_evenly() {
    let small = (0..20_000).map(|number| object(format!("train/{number:06}.jpg"), 100_000));
    for (objects, spread) in [
        (vec![object("a", 100 << 30)], 0.001),
        (small.collect(), 0.15),
    ] {
        let dataset = sharded(32, &objects);
        let share = |shard| {
            dataset.set_owned(&Vec::from_iter((0..33).map(|it| it == shard)));
            dataset.owned_bytes() as f64 / dataset.bytes() as f64 * 32.0
        };
        let shares = Vec::from_iter((1..33).map(share));
        let is_even = |share: &f64| (share - 1.0).abs() < spread;
        assert!(shares.iter().all(is_even), "{shares:?}");
    }
}

#[test]
fn chunks_keep_their_shards_when_objects_come_go_and_are_overwritten() {
    let before = ["b", "c", "d"].map(|key| object(key, 30 * MIB));
    let overwritten = Object {
        identity: b"another".to_vec(),
        ..object("d", 50 * MIB)
    };
    let after = [object("a", 7 * MIB), before[1].clone(), overwritten];
    let [before, after] = [before, after].map(|objects| sharded(16, &objects).namespaces());
    for key in [b"c", b"d"] {
        let shards = |disks| Vec::from_iter(pieces(disks, key).iter().map(|it| it.namespace));
        assert_eq!(shards(&before), shards(&after)[..8]);
    }
}

#[test]
fn the_node_finds_each_file_whole_in_its_own_volume() {
    let objects = ["a", "b", "c", "d"].map(|key| object(key, 4 * MIB + 1));
    let dataset = open_on(ROOMY, 3, &objects).unwrap();
    let (files, _) = RUNTIME.block_on(dataset.children(ROOT_NID, 0, 9)).unwrap();
    assert_eq!(files.len(), objects.len());
    for (file, object) in files.iter().zip(&objects) {
        let bytes = read(&*dataset, file.stat.block..file.stat.block + 1025).unwrap();
        assert!(bytes.starts_with(&content(object, 0..object.size)));
    }
}

#[test]
fn too_few_shards_are_refused_with_the_least_number_that_fits() {
    let objects = Vec::from_iter((0..150).map(|number| object(number.to_string(), MIB)));
    let least = (1..).find(|&shards| open_on(TIGHT, shards, &objects).is_ok());
    let advice = format!("set shards = {},", least.unwrap());
    let error = open_on(TIGHT, 2, &objects).unwrap_err().to_string();
    assert!(error.contains(&advice), "{error}");

    for (size, advice) in [(40 << 40, "set shards = 3,"), (u64::MAX, "128 disks")] {
        let error = open_on(Geometry::default(), 2, &[object("a", size)]).unwrap_err();
        assert!(error.to_string().contains(advice), "{error}");
    }
}

#[test]
fn another_number_of_shards_is_another_version_and_the_same_is_not_listed_again() {
    let (state, objects) = (scratch(), [object("a", 9 * MIB)]);
    let open = |shards, objects| open_with(versions(1, state.path(), objects).sharded(shards));
    let mut seen = std::collections::HashSet::new();
    for shards in [None, Some(1), Some(2)] {
        let built = open(shards, &objects).unwrap();
        assert!(seen.insert(built.version()) && built.shards() == shards);
        assert_eq!(open(shards, &[]).unwrap().nqn(), built.nqn());
    }
    assert!(seen.contains(&open(None, &objects).unwrap().version()));
}

#[test]
fn memory_grows_with_parts_and_not_with_chunks_and_is_checked() {
    let resident = |count: u64, size| {
        let objects = Vec::from_iter((0..count).map(|number| object(number.to_string(), size)));
        sharded(8, &objects).resident_bytes()
    };
    assert_eq!(resident(10, 32 * MIB), resident(10, 10 << 30));
    assert_eq!((resident(2000, 1) - resident(1000, 1)) / 1000, 36);
    assert_eq!((resident(2000, 32 * MIB) - resident(2000, 1)) / 2000, 70);

    let (state, objects) = (scratch(), [object("a", 1)]);
    let options = OpenOptions {
        memory: resident(1, 1) - 1,
        ..OPTIONS
    };
    let refused = RUNTIME.block_on(versions(8, state.path(), &objects).open(options));
    assert!(matches!(refused, Err(Error::Memory { .. })), "{refused:?}");
}

#[test]
fn a_manifest_whose_shards_do_not_add_up_is_refused_even_with_right_checksums() {
    let (state, objects) = (scratch(), [object("a", 9 * MIB), object("b", 1)]);
    let open = || open_with(versions(4, state.path(), &objects));
    let path = open().unwrap().manifest_path().to_owned();
    let whole = fs::read(&path).unwrap();
    let field = |at: usize| u64::from_le_bytes(*whole[at..].first_chunk().unwrap()) as usize;
    let (last_home, device_table) = (field(136) - 1, field(176));
    // The chunk size, the first lane, the parts, a home that is wrong or none, a device's size.
    for (at, change) in [
        (29, 12),
        (212, 1),
        (216, 1),
        (last_home, 1),
        (last_home, 4),
        (device_table + 64, 1),
    ] {
        let mut bytes = whole.clone();
        bytes[at] ^= change;
        seal(&mut bytes).unwrap();
        fs::write(&path, bytes).unwrap();
        let error = open().unwrap_err().to_string();
        assert!(
            error.contains("shard") && error.contains("is damaged"),
            "{error}"
        );
    }
}

#[test]
fn the_reader_says_when_a_file_has_too_many_chunks_for_it() {
    let dataset = open_on(ROOMY, 2, &[object("a", (2 << 40) + 1)]).unwrap();
    let disks = dataset.namespaces();
    let mut reader = mount_disk(&*disks[0]);
    let file = reader.lookup(b"a").unwrap();
    let error = reader.pieces(&file).unwrap_err().to_string();
    assert!(error.contains("mount the dataset"), "{error}");
}
