//! The cache: extents of objects, in memory and striped over drives.
//!
//! It knows objects and not images, so datasets that share an object share its bytes. Reactors
//! use a [`Reader`] each (`reader`, `hit`), misses are filled on the housekeeping threads (`fill`),
//! and each drive has a thread that writes to it (`writer`). Uses `origin`, `drive` and below.

mod account;
mod array;
mod checksum;
mod errands;
mod extent;
mod fill;
mod format;
mod hit;
mod index;
mod label;
mod loans;
mod muster;
mod pace;
mod placement;
mod prepare;
mod promote;
mod ram;
mod read;
mod reader;
mod recover;
mod repeats;
mod room;
mod shelves;
mod slots;
mod space;
mod status;
mod store;
mod streams;
mod transfer;
mod usage;
mod volume;
mod warm;
mod writer;

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use crossbeam_queue::ArrayQueue;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

pub use crate::config::{Eviction, Policy};
pub use extent::EXTENT_BLOCKS;
pub use format::Mark;
pub use loans::{Loan, NoLoan};
pub use placement::{Placement, run_on};
pub use prepare::{check_drive, check_nothing_lent, format_drive};
pub use read::{LocalVolume, Progress};
pub use reader::{ReadId, Reader};
pub use status::{DriveState, DriveStatus, Status};
pub use usage::{Prefetch, Usage};
pub use volume::{Member, ObjectIndex, Run, Volume, padded};
pub use warm::Footprint;
#[cfg(feature = "internals")]
pub use {account::DatasetId, format::Label, format::SlotRecords, format::Superblock};
#[cfg(feature = "internals")]
pub use {checksum::Owner, extent::ContentId, extent::Key, extent::Place, index::Index};
#[cfg(feature = "internals")]
pub use {reader::MAX_READ_BLOCKS, warm::WarmError};

use crate::buffer::{BLOCK, Memory, Span};
use crate::config::{Budget, DriveConfig, Roster};
use crate::drive::{self, DriveIndex};
use crate::mutex::lock;
use extent::MAX_DRIVES;
use store::Store;
use writer::Job;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Drive(#[from] drive::Error),
    #[error("the cache takes at most {MAX_DRIVES} drives")]
    TooManyDrives,
    #[error("cannot set the cache's memory aside: {0}. Lower `memory` or `cache.ram`")]
    Memory(io::Error),
}

pub struct Cache {
    store: Arc<Store>,
    fills: Arc<fill::Fills>,
    filler: fill::Filler,
    /// Blocks of memory that preloads may hold until a drive has taken them.
    warming: Semaphore,
    /// The same for writes to lent slots.
    lent_writes: Semaphore,
    cores: Vec<Arc<CoreState>>,
    memory: Arc<Memory>,
    absent: Vec<muster::Absent>,
    writers: Mutex<Vec<JoinHandle<()>>>,
    tasks: Vec<tokio::task::JoinHandle<()>>,
}

/// What one core writes and other threads now and then read.
#[repr(align(128))]
struct CoreState {
    counters: status::Counters,
    samples: ArrayQueue<extent::Key>,
}

impl Cache {
    /// Claims the drives, and formats or recovers them. Unless all that are not in the `roster`
    /// can be used, none is changed.
    pub fn open(
        budget: &Budget,
        drives: &[DriveConfig],
        roster: &Roster,
        placement: impl Into<Placement>,
        housekeeping: &Handle,
    ) -> Result<Self, Error> {
        if drives.len() > MAX_DRIVES {
            return Err(Error::TooManyDrives);
        }
        let placement = placement.into();
        let arena_bytes = budget.ram + budget.staging;
        let memory = Memory::new(&placement.cores, arena_bytes, budget.buffers_per_core)
            .map_err(Error::Memory)?;
        let (claimed, absent) = muster::claim(drives, roster, &memory, placement.cores.len() + 1)?;

        let (senders, receivers): (Vec<_>, Vec<_>) =
            claimed.iter().map(|_| mpsc::channel()).unzip();
        let store = Arc::new(
            new_store(budget, &claimed, &memory, placement.cores.len(), senders)
                .map_err(Error::Memory)?,
        );
        let core = |_| {
            Arc::new(CoreState {
                counters: status::Counters::new(claimed.len()),
                samples: ArrayQueue::new(promote::SAMPLES),
            })
        };
        let cores: Vec<_> = (0..placement.cores.len()).map(core).collect();
        let promoter = (store.has_ram_tier && !claimed.is_empty()).then(|| {
            housekeeping.spawn(promote::promote_hot_extents(
                Arc::clone(&store),
                cores.clone(),
            ))
        });
        let fills = fill::Fills::new(Arc::clone(&store), budget.fetches);
        let clock = housekeeping.spawn(usage::keep_time(Arc::clone(&fills), cores.clone()));
        let warming = (store.ram.rotating_blocks() / 2).max(warm::SPAN * extent::EXTENT_BLOCKS);
        let cache = Self {
            filler: fill::Filler::start(&fills, housekeeping),
            fills,
            warming: Semaphore::new(warming as usize),
            lent_writes: Semaphore::new(warming as usize),
            memory,
            absent,
            writers: Mutex::default(),
            store,
            cores,
            tasks: promoter.into_iter().chain([clock]).collect(),
        };
        cache.start_writers(claimed, receivers, &placement)?;
        for (bay, index) in cache.store.array.bays().iter().zip(0..) {
            let store = Arc::downgrade(&cache.store);
            bay.drive.on_failure(move || {
                if let Some(store) = store.upgrade() {
                    store.fail(DriveIndex(index), &"the driver has given it up");
                }
            });
        }
        Ok(cache)
    }

    /// Holds every byte that a [`Reader`] returns or reads from a drive, and every extent written.
    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    /// Writes what has been fetched to the drives, and flushes them.
    pub fn close(&self) {
        let writers = std::mem::take(&mut *lock(&self.writers));
        self.tasks.iter().for_each(tokio::task::JoinHandle::abort);
        for drive in 0..writers.len() as u16 {
            self.store.tell(DriveIndex(drive), Job::Stop);
        }
        for writer in writers {
            // A panic has been reported where it happened.
            let _ = writer.join();
        }
        // Side by side, because a drive may take seconds to shut down.
        std::thread::scope(|scope| {
            for bay in self.store.array.bays() {
                scope.spawn(|| bay.drive.close());
            }
        });
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        self.close();
    }
}

fn new_store(
    budget: &Budget,
    drives: &[muster::Claimed],
    memory: &Memory,
    cores: usize,
    writers: Vec<mpsc::Sender<Job>>,
) -> io::Result<Store> {
    // Neither index is given more than it would need if every extent were a single block.
    let enough_for = |bytes: u64| index::Index::<Span>::bytes_for(bytes / BLOCK as u64);
    let ram_bytes = budget.ram + budget.staging;
    let ram_index = enough_for(ram_bytes).min(budget.index / if drives.is_empty() { 1 } else { 2 });
    let drive_bytes = drives.iter().map(|it| it.drive.size()).sum();
    let drive_index = enough_for(drive_bytes).min(budget.index - ram_index);

    let drives = drives
        .iter()
        .map(|it| (Arc::clone(&it.drive), it.sequences.drive_id()));
    let array = array::Array::new(drives.collect(), drive_index, budget.checksums, cores)?;
    let ram = ram::RamTier::new(Arc::clone(memory.arena()), ram_index, budget.ram)?;
    Store::new(ram, array, budget.ram > 0, writers)
}
