//! What a node that owns some of a dataset's namespaces fetches.

use std::ops::RangeInclusive;

use forebay::internals::cache::{LocalVolume, Progress};
use forebay::internals::dataset::Geometry;
use forebay::internals::dataset::erofs::Piece;

use super::devices::pieces;
use super::*;
use crate::caching::bare::{Bare, Shape};
use crate::process::scratch;

/// One of three nodes, with an empty cache.
struct Owner {
    bare: Bare,
    bucket: Arc<Bucket>,
    dataset: Arc<Dataset>,
    disks: Vec<Arc<dyn Volume>>,
    owned: Vec<bool>,
}

impl Owner {
    fn of_shards(node: u32, objects: &[Object]) -> Self {
        Self::new(node, objects, |versions| versions.sharded(Some(12)))
    }

    fn new(node: u32, objects: &[Object], lay_out: fn(Versions) -> Versions) -> Self {
        let (bucket, state) = (Arc::new(Bucket::of(objects)), scratch());
        let versions = Versions::new("data", bucket.clone(), state.path()).unwrap();
        let dataset = open_with(lay_out(versions)).unwrap();
        // Some of a node's shards are neighbours, and some are not.
        let owners = [0, 0, 1, 2, 1, 0, 2, 2, 1, 0, 1, 2, 0].into_iter().cycle();
        let owners = owners.take(dataset.namespace_count() as usize);
        let owned = Vec::from_iter(owners.map(|owner| owner == node));
        dataset.set_owned(&owned);
        let bare = Bare::start(Shape {
            staging: 160,
            fetches: 128,
            workers: 1,
            ..Shape::ram(24)
        });
        Self {
            disks: dataset.namespaces(),
            bare,
            bucket,
            dataset,
            owned,
        }
    }

    fn owns(&self, piece: &Piece) -> bool {
        self.owned[piece.namespace as usize - 1]
    }

    /// Reads the pieces that a host would send here, and checks them. Returns their bytes.
    fn read(&mut self, objects: &[Object], is_sent_here: fn(&Self, &Piece) -> bool) -> u64 {
        let volumes = Vec::from_iter(self.disks.iter().cloned().map(LocalVolume::new));
        let mut total = 0;
        for object in objects {
            let mut offset = 0;
            for piece in pieces(&self.disks, &object.key) {
                let is_here = is_sent_here(self, &piece);
                for at in (0..piece.bytes).step_by(MIB as usize).filter(|_| is_here) {
                    let (block, length) = (piece.block + at / 4096, MIB.min(piece.bytes - at));
                    let volume = &volumes[piece.namespace as usize - 1];
                    let bytes = self
                        .bare
                        .read_from(volume, block..block + length.div_ceil(4096));
                    let right = content(object, offset + at..offset + at + length);
                    assert!(bytes.unwrap().starts_with(&right));
                    total += length;
                }
                offset += piece.bytes;
            }
        }
        total
    }

    /// The bytes of these objects that it owns, by their chunk indexes.
    fn share(&self, objects: &[Object]) -> u64 {
        let all = objects.iter().flat_map(|it| pieces(&self.disks, &it.key));
        all.filter(|it| self.owns(it)).map(|it| it.bytes).sum()
    }

    /// What the origin has sent, with and without the most that hedges may have asked for again.
    fn fetched(&self) -> RangeInclusive<u64> {
        let all = self.bucket.bytes.load(Ordering::Relaxed);
        all.saturating_sub(self.bare.cache().status().prefetch.hedges * 8 * MIB)..=all
    }

    #[track_caller]
    fn check_fetched(&self, bytes: u64) {
        let fetched = self.fetched();
        assert!(fetched.contains(&bytes), "{fetched:?} for {bytes}");
    }

    fn foreseen(&self) -> u64 {
        self.bare.cache().status().prefetch.used_bytes
    }

    fn warm(&self, pin: bool) {
        let (volume, done) = (self.dataset.owned_volume(), AtomicU64::new(0));
        let members = stream::iter(Vec::from_iter(self.dataset.members().map(|it| it.0)));
        let warming = self.bare.cache().warm(volume, members, pin, &done);
        RUNTIME.block_on(warming).unwrap();
    }
}

fn files(count: u64, size: u64) -> Vec<Object> {
    Vec::from_iter((0..count).map(|number| object(format!("{number:04}"), size)))
}

#[test]
fn each_node_runs_ahead_of_a_reader_over_its_own_chunks_and_fetches_no_other() {
    for objects in [files(1, 120 * MIB), files(5, 30 * MIB), files(1200, 8192)] {
        let mut together = 0;
        for node in 0..3 {
            let mut owner = Owner::of_shards(node, &objects);
            let read = owner.read(&objects, Owner::owns);
            owner.check_fetched(read);
            let foreseen = owner.foreseen();
            assert!(foreseen >= read * 8 / 10, "{foreseen} of {read}");
            together += read;
        }
        assert_eq!(together, objects.iter().map(|it| it.size).sum::<u64>());
    }
}

#[test]
fn shuffled_small_files_bring_few_of_their_neighbours() {
    let mut objects = files(3000, 4096);
    let mut owner = Owner::of_shards(1, &objects);
    fastrand::Rng::with_seed(1).shuffle(&mut objects);
    let read = owner.read(&objects[..1500], Owner::owns);
    let fetched = *owner.fetched().start();
    assert!(fetched <= read * 105 / 100, "{fetched} for {read}");
}

#[test]
fn another_nodes_chunks_are_served_and_not_fetched_ahead() {
    let objects = files(1, 48 * MIB);
    let mut owner = Owner::of_shards(1, &objects);
    assert_eq!(owner.read(&objects, |_, _| true), 48 * MIB);
    owner.check_fetched(48 * MIB);
    assert!((12 * MIB..=16 * MIB).contains(&owner.foreseen()));

    // A node that the members leave out.
    let mut owner = Owner::of_shards(3, &objects);
    owner.read(&objects, |_, _| true);
    owner.check_fetched(48 * MIB);
    assert_eq!(owner.foreseen(), 0);
}

#[test]
fn a_preload_takes_the_owned_bytes_of_any_layout_and_follows_a_change() {
    let objects = [files(40, 5000), vec![object("big", 21 * MIB + 1)]].concat();
    let layouts: [fn(Versions) -> Versions; 3] = [
        |versions| versions.sharded(Some(12)),
        |versions| versions,
        |versions| {
            versions.with_geometry(Geometry {
                device_blocks: 1824,
                chunk_blocks: 256,
            })
        },
    ];
    for lay_out in layouts {
        for node in 0..2 {
            let mut owner = Owner::new(node, &objects, lay_out);
            let (share, dataset) = (owner.share(&objects), owner.dataset.clone());
            let parts = dataset.members().map(|it| dataset.owned_part(&it.0, it.1));
            assert_eq!(parts.sum::<u64>(), share);
            assert!(dataset.owned_bytes().abs_diff(share) <= share / 50);
            owner.warm(node == 0);
            owner.check_fetched(share);
            owner.read(&objects, Owner::owns);
            owner.check_fetched(share);

            dataset.set_owned(&vec![true; owner.owned.len()]);
            owner.warm(false);
            owner.check_fetched(dataset.bytes());
            assert_eq!(dataset.owned_bytes(), dataset.bytes());
        }
    }
}

#[test]
fn a_read_that_touches_another_shards_addresses_fails_and_fetches_nothing() {
    let objects = files(1, 48 * MIB);
    let mut owner = Owner::of_shards(0, &objects);
    let all = pieces(&owner.disks, &objects[0].key);
    let last = all.iter().find(|piece| piece.namespace == 13).unwrap();
    let volume = LocalVolume::new(owner.disks[12].clone());
    for blocks in [4090..4100, last.block - 1..last.block + 9] {
        assert_eq!(owner.bare.read_from(&volume, blocks), Err(Progress::Lost));
    }
    owner.check_fetched(0);
}
