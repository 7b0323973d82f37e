//! What every thread knows about the drives: which extents they hold, and where.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam_utils::CachePadded;

use super::checksum::{ChecksumCache, Line, Owner};
use super::extent::{Key, Place};
use super::format;
use super::index::Index;
use crate::buffer::{BLOCK, Table};
use crate::drive::{Drive, DriveIndex};
use crate::stats::Counter;

pub struct Array {
    drives: Vec<Bay>,
    index: Index<Place>,
    checksums: ChecksumCache,
    /// For each core, a bit for every slot that it has read since eviction last looked.
    read: Vec<Table<AtomicU64>>,
}

/// One drive of the array.
pub struct Bay {
    pub drive: Arc<Drive>,
    pub id: u64,
    /// How many slots the drives before this one have.
    slots_before: u64,
    /// For each slot, the sequence number of what it holds, or zero. A place is current only while
    /// this matches, so changing it evicts the whole slot at once.
    sequences: Table<AtomicU64>,
    failed: AtomicBool,
    pub activity: CachePadded<Activity>,
}

/// Kept apart from what hits read.
#[derive(Default)]
pub struct Activity {
    /// Whether a new slot would have to evict another.
    pub is_full: AtomicBool,
    pub written_blocks: Counter,
    pub errors: AtomicU64,
    /// Extents that could not be read, less one for every tick of the cache's clock since.
    pub unreadable: AtomicU64,
    promotions: AtomicU64,
}

impl Activity {
    /// Promotions that may wait for one drive, so that they never hold its writes up for long.
    const PROMOTIONS: u64 = 64;

    /// Returns false if too many are waiting.
    pub fn start_promotion(&self) -> bool {
        let one_more = |waiting| (waiting < Self::PROMOTIONS).then_some(waiting + 1);
        self.promotions
            .fetch_update(Relaxed, Relaxed, one_more)
            .is_ok()
    }

    pub fn end_promotion(&self) {
        self.promotions.fetch_sub(1, Relaxed);
    }
}

impl Array {
    /// An array with nothing in it, on drives with these IDs.
    pub fn new(
        drives: Vec<(Arc<Drive>, u64)>,
        index_bytes: u64,
        checksum_bytes: u64,
        cores: usize,
    ) -> io::Result<Self> {
        let mut bays = Vec::new();
        let mut slots_before = 0;
        for (drive, id) in drives {
            let slots = format::slots_in(drive.size() / BLOCK as u64);
            let sequences = Table::new(slots as usize)?;
            let (failed, activity) = Default::default();
            bays.push(Bay {
                drive,
                id,
                slots_before,
                sequences,
                failed,
                activity,
            });
            slots_before += u64::from(slots);
        }
        let bits = |_| Table::new(slots_before.div_ceil(64) as usize);
        Ok(Self {
            read: (0..cores).map(bits).collect::<io::Result<_>>()?,
            drives: bays,
            index: Index::new(index_bytes)?,
            checksums: ChecksumCache::new(checksum_bytes, slots_before)?,
        })
    }

    pub fn bays(&self) -> &[Bay] {
        &self.drives
    }

    #[inline]
    pub fn bay(&self, drive: DriveIndex) -> &Bay {
        &self.drives[drive.0 as usize]
    }

    /// How many extents this drive may hold: its share, by size, of what the index can.
    pub fn extent_limit(&self, drive: DriveIndex) -> u64 {
        let all: u128 = self.drives.iter().map(|bay| u128::from(bay.slots())).sum();
        (self.index.capacity() as u128 * u128::from(self.bay(drive).slots()) / all.max(1)) as u64
    }

    /// See [`Index::expect`].
    #[inline]
    pub fn expect(&self, key: Key) -> bool {
        self.index.expect(key)
    }

    /// Where the extent is, for a reactor. It may overlook one that is there.
    #[inline]
    pub fn find(&self, key: Key) -> Option<Place> {
        self.index.get(key).filter(|&place| self.is_current(place))
    }

    /// Where the extent is, for any other thread.
    pub fn find_settled(&self, key: Key) -> Option<Place> {
        self.index
            .get_settled(key)
            .filter(|&place| self.is_current(place))
    }

    /// Whether the place's slot has not been evicted. A read is good only if this still holds
    /// when it has ended.
    #[inline]
    pub fn is_current(&self, place: Place) -> bool {
        (self.bay(place.drive)).holds(place.slot, place.content.sequence())
    }

    pub fn insert(&self, key: Key, place: Place) {
        // Drives keep within their limits, so the index is full only while recovering a cache
        // that was filled with more `memory`. What does not fit is then simply not cached.
        self.index
            .insert(key, place, |place| self.is_current(place));
    }

    /// Forgets a copy that could not be read back. Returns false if it was gone already.
    pub fn discard(&self, key: Key, bad: Place) -> bool {
        self.index.remove_if(key, |place| place == bad).is_some()
    }

    /// Notes that a core has read the place's slot. It writes only the first time.
    #[inline]
    pub fn note_read(&self, core: usize, place: Place) {
        let (word, bit) = self.read_bit(place.drive, place.slot);
        let word = &self.read[core][word];
        if word.load(Relaxed) & bit == 0 {
            word.fetch_or(bit, Relaxed);
        }
    }

    /// Whether any core has read the slot since this was last asked.
    pub fn take_read(&self, drive: DriveIndex, slot: u32) -> bool {
        let (word, bit) = self.read_bit(drive, slot);
        let set =
            (self.read.iter().map(|core| &core[word])).filter(|it| it.load(Relaxed) & bit != 0);
        set.fold(0, |all, word| all | word.fetch_and(!bit, Relaxed)) != 0
    }

    #[inline]
    fn read_bit(&self, drive: DriveIndex, slot: u32) -> (usize, u64) {
        let at = self.bay(drive).slots_before + u64::from(slot);
        ((at / 64) as usize, 1 << (at % 64))
    }

    #[inline]
    pub fn owner(&self, place: Place) -> Owner {
        Owner {
            drive_id: self.bay(place.drive).id,
            content: place.content,
        }
    }

    /// The cached checksums of the place's slot.
    #[inline]
    pub fn checksums(&self, place: Place) -> Line<'_> {
        let slot = self.bay(place.drive).slots_before + u64::from(place.slot);
        self.checksums.line(slot, self.owner(place))
    }
}

impl Bay {
    pub fn slots(&self) -> u32 {
        self.sequences.len() as u32
    }

    #[inline]
    pub fn holds(&self, slot: u32, sequence: u64) -> bool {
        self.sequences[slot as usize].load(Acquire) == sequence
    }

    /// Says what a slot holds from now on: zero for nothing.
    pub fn set_sequence(&self, slot: u32, sequence: u64) {
        self.sequences[slot as usize].store(sequence, Release);
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Takes the drive out of use, along with all that it holds.
    pub fn fail(&self) {
        self.failed.store(true, Relaxed);
        (0..self.slots()).for_each(|slot| self.set_sequence(slot, 0));
    }

    /// Counts an error, and logs ever fewer of them so that a dying drive cannot flood the log.
    pub fn report(&self, what: &dyn std::fmt::Display) {
        let count = self.activity.errors.fetch_add(1, Relaxed) + 1;
        if count <= 8 || count.is_power_of_two() {
            tracing::warn!("drive {:?}, error {count}: {what}", self.drive.name());
        }
    }
}
