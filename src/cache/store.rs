//! The two places that hold extents, memory and the drives, and the way from one to the other.
//!
//! Extents are kept on the drives, and all of memory rotates. While no drive works, the RAM tier
//! keeps them under the same rules, and the rest of memory rotates.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use tokio::sync::oneshot;

use super::account::{Account, AccountIndex, Accounts};
use super::array::Array;
use super::extent::{EXTENT_BLOCKS, Extent, Key, Place};
use super::fill::Damage;
use super::lock;
use super::ram::{Need, NoRoom, RamTier};
use super::shelves::Shelf;
use super::slots::DriveSlots;
use super::space::{Held, Intent, Space};
use super::writer::{Job, Write};
use crate::buffer::{Reservation, Shared};
use crate::drive::{DriveIndex, Stripe};

/// How often a fill or a write looks for room while readers and drives hold all of memory.
pub const ROOM_POLL: Duration = Duration::from_millis(1);

/// A burst of so many unreadable extents is a failed drive, and not a bad spot.
const UNREADABLE: u64 = 32;

pub struct Store {
    pub ram: RamTier,
    pub array: Arc<Array>,
    pub accounts: Accounts,
    /// Whether extents that are on a drive are served from memory too.
    pub has_ram_tier: bool,
    /// Blocks on their way to a drive.
    pub pending_blocks: CachePadded<AtomicU64>,
    /// By drive. No thread locks two at once.
    spaces: Vec<Mutex<Space<DriveSlots>>>,
    stripe: Stripe,
    writers: Vec<Sender<Job>>,
    /// Blocks of small extents that have been dealt out so far.
    packed_blocks: CachePadded<AtomicU64>,
}

impl Store {
    pub fn new(
        ram: RamTier,
        array: Array,
        has_ram_tier: bool,
        writers: Vec<Sender<Job>>,
    ) -> io::Result<Self> {
        let sizes: Vec<u64> = array.bays().iter().map(|bay| bay.slots().into()).collect();
        let (pending_blocks, packed_blocks) = Default::default();
        let (array, stripe) = (Arc::new(array), Stripe::new(&sizes));
        let space = |drive| Mutex::new(DriveSlots::space(&array, DriveIndex(drive)));
        Ok(Self {
            spaces: (0..sizes.len() as u16).map(space).collect(),
            accounts: Accounts::new()?,
            ram,
            array,
            has_ram_tier,
            pending_blocks,
            stripe,
            writers,
            packed_blocks,
        })
    }

    pub fn contains(&self, key: Key) -> bool {
        // In this order, because extents move from memory to the drives.
        self.ram.contains(key) || self.array.find_settled(key).is_some()
    }

    pub fn space(&self, drive: DriveIndex) -> MutexGuard<'_, Space<DriveSlots>> {
        lock(&self.spaces[drive.0 as usize])
    }

    fn spaces(&self) -> impl Iterator<Item = MutexGuard<'_, Space<DriveSlots>>> {
        self.spaces.iter().map(lock)
    }

    fn has_drives(&self) -> bool {
        self.array.bays().iter().any(|bay| !bay.has_failed())
    }

    /// Memory for a fetched extent: where it will be kept, if that is in memory. An extent that
    /// nobody has asked for has no intent.
    pub async fn reserve(
        &self,
        blocks: u16,
        account: &Arc<Account>,
        intent: Option<Intent>,
    ) -> Reservation {
        loop {
            let reserved = match intent {
                None => self.ram.reserve(blocks, Need::Prefetch),
                Some(_) if self.has_drives() => self.ram.reserve(blocks, Need::Fill),
                Some(intent) => (self.ram.reserve_kept(blocks, account, intent).ok())
                    .or_else(|| self.ram.reserve(blocks, Need::Fill)),
            };
            match reserved {
                Some(reservation) => return reservation,
                None => tokio::time::sleep(ROOM_POLL).await,
            }
        }
    }

    /// Makes an extent that a reader missed findable, and has it kept if there is room.
    pub fn admit(
        &self,
        extent: &Extent,
        data: Shared,
        account: &Arc<Account>,
        intent: Intent,
    ) -> Shared {
        if account.is_pressed() {
            account.repeats.note(extent.key(), extent.blocks());
        }
        let Some(drive) = self.pick(extent) else {
            let kept = self.ram.keep(extent.key(), &data, account, intent);
            return kept.unwrap_or_else(|_| {
                self.ram.insert(extent.key(), &data);
                data
            });
        };
        self.ram.insert(extent.key(), &data);
        self.write(drive, extent, &data, account, intent, None);
        data
    }

    /// Has an extent kept, wherever there is room, and waits to hear whether there was.
    pub async fn keep(
        &self,
        extent: &Extent,
        data: Shared,
        account: &Arc<Account>,
        intent: Intent,
    ) -> bool {
        // A second copy on the same drive is the later one, which is the one that recovery takes.
        let present = self.array.find_settled(extent.key()).map(|it| it.drive);
        if let Some(first) = present.or_else(|| self.pick(extent)) {
            let drives = (first.0..self.spaces.len() as u16).chain(0..first.0);
            for drive in drives.map(DriveIndex) {
                let (done, is_kept) = oneshot::channel();
                self.write(drive, extent, &data, account, intent, Some(done));
                if is_kept.await.is_ok() {
                    return true;
                }
            }
        }
        while !self.has_drives() {
            match self.ram.keep(extent.key(), &data, account, intent) {
                Err(NoRoom::Held) => tokio::time::sleep(ROOM_POLL).await,
                outcome => return outcome.is_ok(),
            }
        }
        false
    }

    /// Whether the extent is kept as this intent needs. If so, it joins its dataset's plan.
    pub fn confirm(&self, key: Key, intent: Intent) -> bool {
        let Some(place) = self.array.find_settled(key) else {
            return !self.has_drives() && self.ram.confirm(key, intent);
        };
        let mut space = self.space(place.drive);
        self.array.is_current(place) && space.confirm(place.slot, intent)
    }

    /// See [`Space::adopt`].
    pub fn adopt(&self, key: Key, account: &Arc<Account>) {
        let Some(place) = self.array.find_settled(key) else {
            return self.ram.adopt(key, account);
        };
        let mut space = self.space(place.drive);
        if self.array.is_current(place) {
            space.adopt(place.slot, account);
        }
    }

    /// Whether any slot has stopped being pinned since the last call.
    pub fn take_lost_pins(&self) -> bool {
        let in_memory = std::mem::take(&mut self.ram.space().has_lost_pins);
        let take =
            |any, mut space: MutexGuard<Space<_>>| std::mem::take(&mut space.has_lost_pins) | any;
        self.spaces().fold(in_memory, take)
    }

    /// Reads an extent from its drive into memory.
    pub async fn load(&self, key: Key) -> Option<Shared> {
        let (done, loaded) = oneshot::channel();
        self.tell(self.array.find_settled(key)?.drive, Job::Load(key, done));
        let loaded = loaded.await.ok();
        if loaded.is_none() {
            tokio::time::sleep(ROOM_POLL).await;
        }
        loaded
    }

    /// Forgets a copy that could not be read back. Returns how to keep the one that replaces it.
    pub fn discard(&self, key: Key, place: Place, why: &Damage) -> Intent {
        let was_pinned = self.space(place.drive).shelf(place.slot) == Some(Shelf::Pinned);
        if self.array.discard(key, place) {
            self.subtract(place);
            self.judge(place.drive, why);
        }
        if was_pinned {
            Intent::Pin
        } else {
            Intent::Read
        }
    }

    /// Counts a lost extent against its drive.
    pub(super) fn judge(&self, drive: DriveIndex, why: &Damage) {
        let bay = self.array.bay(drive);
        bay.report(&format_args!("{why}, so an extent is fetched again"));
        if matches!(why, Damage::Unreadable(error) if !bay.drive.was_offline(error))
            && bay.activity.unreadable.fetch_add(1, Relaxed) >= UNREADABLE
        {
            self.fail(drive, why);
        }
    }

    /// Makes a copy on a drive findable, in place of any other.
    pub fn index(&self, key: Key, place: Place) {
        if self.array.is_current(place) {
            let old = self.array.find_settled(key);
            self.array.insert(key, place);
            old.into_iter().for_each(|old| self.subtract(old));
        }
    }

    /// Accounts for a copy that the index no longer leads to.
    pub fn subtract(&self, place: Place) {
        let mut space = self.space(place.drive);
        if self.array.is_current(place) {
            space.subtract(place.slot, place.blocks);
        }
    }

    /// Takes a drive out of use, along with all that it holds.
    pub fn fail(&self, drive: DriveIndex, why: &dyn std::fmt::Display) {
        let bay = self.array.bay(drive);
        if !bay.has_failed() {
            tracing::error!(
                "drive {:?} has failed, and is not used until a restart: {why}",
                bay.drive.name()
            );
            bay.fail();
            self.check_drives();
        }
    }

    /// Catches up with drives that have failed, filled up or got room again.
    pub fn check_drives(&self) {
        for (bay, mut space) in self.array.bays().iter().zip(self.spaces()) {
            if bay.has_failed() {
                space.abandon();
            }
            bay.activity.is_full.store(!space.has_free_slot(), Relaxed);
        }
    }

    pub fn unpin(&self, account: &Account) {
        self.spaces().for_each(|mut space| space.unpin(account));
        self.ram.space().unpin(account);
    }

    #[cfg(feature = "internals")]
    pub fn forget(&self, owner: AccountIndex) {
        self.spaces().for_each(|mut space| space.forget(owner));
        self.ram.space().forget(owner);
    }

    /// Evicts what a dataset holds beyond its quota, from all drives alike. Pins stay.
    pub fn trim(&self, account: &Account) {
        let is_over = || account.slots.load(Relaxed) > account.quota_slots();
        while is_over() && self.ram.space().shrink(account.index) {}
        let mut has_shrunk = true;
        while is_over() && std::mem::take(&mut has_shrunk) {
            for mut space in self.spaces() {
                has_shrunk |= is_over() && space.shrink(account.index);
            }
        }
    }

    pub fn held(&self, owner: AccountIndex) -> Held {
        let in_memory = self.ram.space().held(owner);
        (self.spaces().map(|space| space.held(owner))).fold(in_memory, |sum, held| Held {
            blocks: sum.blocks + held.blocks,
            pinned_slots: sum.pinned_slots + held.pinned_slots,
        })
    }

    /// The slots and extents that a dataset may pin.
    pub fn pinnable(&self, owner: AccountIndex) -> (u64, u64) {
        if !self.has_drives() {
            return self.ram.space().pinnable(owner);
        }
        (self.spaces().map(|space| space.pinnable(owner)))
            .fold((0, 0), |sum, more| (sum.0 + more.0, sum.1 + more.1))
    }

    /// The drive for a fetched extent, if there is one that works.
    fn pick(&self, extent: &Extent) -> Option<DriveIndex> {
        let blocks = u64::from(extent.blocks());
        let turn = if blocks == EXTENT_BLOCKS {
            // Keys count up through an object, so its extents go round the drives in order
            // whatever order they arrive in.
            extent.key().0 as u64
        } else {
            // Small ones stay with a drive for an extent's worth, and so are written as one run.
            self.packed_blocks.fetch_add(blocks, Relaxed) / EXTENT_BLOCKS
        };
        let bay = |drive| self.array.bay(drive);
        let works = |drive| !bay(drive).has_failed();
        let due = self.stripe.pick(turn, works)?;
        if !bay(due).activity.is_full.load(Relaxed) {
            return Some(due);
        }
        // So a drive that was added fills before the others evict or refuse anything.
        let has_room = |drive| works(drive) && !bay(drive).activity.is_full.load(Relaxed);
        self.stripe.pick(turn, has_room).or(Some(due))
    }

    fn write(
        &self,
        drive: DriveIndex,
        extent: &Extent,
        data: &Shared,
        account: &Arc<Account>,
        intent: Intent,
        done: Option<oneshot::Sender<()>>,
    ) {
        let blocks = extent.blocks().into();
        self.pending_blocks.fetch_add(blocks, Relaxed);
        let write = Write {
            key: extent.key(),
            data: data.clone(),
            account: Arc::clone(account),
            intent,
            done,
        };
        if !self.tell(drive, Job::Write(write)) {
            self.pending_blocks.fetch_sub(blocks, Relaxed);
        }
    }

    /// Returns false if the drive has no writer: it failed to start, or the node is stopping.
    ///
    /// The queue needs no bound of its own: writes hold memory, and reads are rationed.
    pub fn tell(&self, drive: DriveIndex, job: Job) -> bool {
        self.writers[drive.0 as usize].send(job).is_ok()
    }
}
