//! The state of one read on its core, and of its parts: one for each extent that it touches.

use std::cell::OnceCell;
use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use super::account::{AccountIndex, Accounts, DatasetId};
use super::extent::{Extent, Place};
use super::fill::Damage;
use super::{CoreState, Volume};
use crate::buffer::{Buffer, Pinned, Pool, Shared, Summed};

/// A core's own handle on a volume: a hit can keep it without writing to a shared count.
#[derive(Clone)]
pub struct LocalVolume {
    local: Rc<Local>,
    selected: usize,
}

struct Local {
    /// The disks of one dataset. A handle for each would double the memory of a host's queue.
    volumes: Box<[Arc<dyn Volume>]>,
    dataset: DatasetId,
    /// Where its reads are counted, from the first one on.
    meter: OnceCell<(Arc<CoreState>, AccountIndex)>,
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Some((core, account)) = self.meter.get() {
            core.counters.datasets[usize::from(account.0)]
                .detached
                .add(1);
        }
    }
}

impl LocalVolume {
    pub fn new(volume: Arc<dyn Volume>) -> Self {
        Self::of(DatasetId::of(volume.dataset()), Box::new([volume]))
    }

    /// On the first of a dataset's disks, if there are any.
    pub fn among(volumes: &[Arc<dyn Volume>]) -> Option<Self> {
        let dataset = DatasetId::of(volumes.first()?.dataset());
        Some(Self::of(dataset, volumes.into()))
    }

    fn of(dataset: DatasetId, volumes: Box<[Arc<dyn Volume>]>) -> Self {
        let local = Rc::new(Local {
            volumes,
            dataset,
            meter: OnceCell::new(),
        });
        Self { local, selected: 0 }
    }

    /// Moves to another of the disks that it is [`among`](Self::among). Its clones stay.
    #[inline]
    pub fn select(&mut self, position: usize) -> &Self {
        self.selected = position;
        self
    }

    /// Counts a read, which is how the cache knows that the dataset is in use.
    #[inline]
    pub(super) fn count_read(&self, core: &Arc<CoreState>, accounts: &Accounts) {
        let (core, account) = self.local.meter.get_or_init(|| {
            let account = accounts.index(self.local.dataset);
            core.counters.datasets[usize::from(account.0)]
                .attached
                .add(1);
            (Arc::clone(core), account)
        });
        core.counters.datasets[usize::from(account.0)].reads.add(1);
    }
}

impl Deref for LocalVolume {
    type Target = Arc<dyn Volume>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.local.volumes[self.selected]
    }
}

/// What has become of a read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// All its bytes are here and verified.
    Ready,
    /// It waits for an origin. Another event follows.
    Missed,
    /// It missed, and the core has all the misses out that it may. Try again later.
    Busy,
    /// The origin did not deliver in time. It may yet.
    Unavailable,
    /// The origin no longer has the listed bytes, or will not give them. Or the volume has none there.
    Lost,
}

pub(super) struct Read {
    pub volume: LocalVolume,
    pub tag: u64,
    /// The volume's block at which it starts.
    pub block: u64,
    pub first_part: u32,
    pub parts: u32,
    /// Drive reads and misses that have not come back, or its wait for the first poll. It moves on
    /// when there are none.
    pub outstanding: u32,
    /// What to tell the caller next. While there is any, the read is in the queue of events.
    pub news: Option<Progress>,
    pub in_starved: bool,
    /// It is ready or has failed.
    pub has_ended: bool,
    /// The caller is done with it. It lingers until nothing refers to it.
    pub abandoned: bool,
    /// When to stop waiting for origins. Set at its first miss.
    pub deadline: Option<Instant>,
    /// Some of its bytes had yet to come from an origin when it asked for them.
    pub has_missed: bool,
}

impl Read {
    /// A core has three parts for each read, so this measures the share that it takes of both.
    pub fn weight(&self) -> u32 {
        self.parts.max(3)
    }
}

/// No part, at the end of a read's chain.
pub(super) const END: u32 = u32::MAX;

pub(super) struct Part {
    pub read: u32,
    pub next: u32,
    /// None for zeros.
    pub extent: Option<Extent>,
    /// The blocks wanted, within the extent.
    pub first: u16,
    pub blocks: u16,
    pub state: State,
}

impl Part {
    #[inline]
    pub fn is_local(&self, volume: &LocalVolume) -> bool {
        (self.extent.as_ref()).is_some_and(|extent| volume.is_local(extent.member.index))
    }

    /// Lets go of memory that other reads may need. Cached bytes are looked up again later.
    /// Fetched ones are copied to `kept` if it has room, or a small cache might lose each part of
    /// a read while it waits for another.
    pub fn shed(&mut self, kept: &Pool) {
        self.state = match &self.state {
            State::Ready(Data::Fetched(bytes)) => {
                let room = kept.take(self.blocks.into());
                room.map_or(State::Wanted, |it| State::Ready(Data::Kept(it.copy(bytes))))
            }
            State::Ready(Data::Pinned(_) | Data::Read(_)) => State::Wanted,
            _ => return,
        };
    }
}

pub(super) enum State {
    /// To be looked up.
    Wanted,
    /// To be read from a drive, and its checksums with it if the cached ones are in doubt.
    Located {
        place: Place,
        reread_sums: bool,
    },
    /// The drive's copy is no good, so it is to be fetched.
    Damaged(Place, Damage),
    Reading(Reading),
    Fetching,
    Ready(Data),
}

pub(super) struct Reading {
    pub place: Place,
    pub in_flight: u8,
    pub data: Option<Buffer>,
    pub sums: Option<Buffer>,
    pub error: Option<io::Error>,
}

pub(super) enum Data {
    Zeros,
    Pinned(Pinned),
    Fetched(Shared),
    Read(Summed),
    Kept(Summed),
}
