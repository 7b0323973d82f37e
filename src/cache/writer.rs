//! The thread that looks after one drive: it recovers it, appends fetched extents to it, and reads
//! hot ones back into the RAM tier. A slow or dead drive holds up only its own thread.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::Store;
use super::account::Account;
use super::array::Bay;
use super::checksum;
use super::errands::{Errand, Errands};
use super::extent::{ContentId, EXTENT_BLOCKS, Key, Place};
use super::fill::Damage;
use super::format::{self, EXTENTS_PER_SLOT, SlotRecords};
use super::label::Sequences;
use super::ram::Need;
use super::recover::recover;
use super::space::{Intent, Lane};
use crate::buffer::{BLOCK, SLOT_BLOCKS, Shared};
use crate::drive::{Blocking, DriveIndex, Problem, Transfer};

/// Enough for a batch of recovery, or an extent and its checksums. Only what is used is resident.
const BUFFER_BYTES: usize = 3 << 19;
/// How long small objects wait for company, so that they are written in runs.
const GATHER: Duration = Duration::from_millis(20);
/// Errands that run together.
const ERRANDS: usize = 64;
/// How soon after a write the drive's own cache is flushed.
const FLUSH_AFTER: Duration = Duration::from_secs(5);
/// Failed writes in a row after which the drive is given up on.
const FAILURES: u32 = 3;
/// How often to look whether a drive that timed out has let go of the memory it was given.
const REAP_EVERY: Duration = Duration::from_millis(100);

pub enum Job {
    Write(Write),
    Promote(Key),
    /// Read an extent into memory. No answer means that it could not be done now.
    Load(Key, oneshot::Sender<Shared>),
    Errand(Errand),
    /// Write what has been sent so far, flush, and end.
    Stop,
}

pub struct Write {
    pub key: Key,
    pub data: Shared,
    pub account: Arc<Account>,
    pub intent: Intent,
    /// Answered if the extent is kept, and dropped if not.
    pub done: Option<oneshot::Sender<()>>,
}

impl Write {
    fn blocks(&self) -> u16 {
        self.data.span().blocks
    }

    fn succeed(&mut self) {
        if let Some(done) = self.done.take() {
            // Its caller may have stopped waiting.
            let _ = done.send(());
        }
    }
}

pub struct Writer {
    store: Arc<Store>,
    drive: DriveIndex,
    io: Blocking,
    sequences: Sequences,
    open: HashMap<Lane, OpenSlot>,
    waiting: VecDeque<(Lane, Write)>,
    errands: Errands,
    /// When to flush what has been written.
    flush_at: Option<Instant>,
    failures: u32,
}

/// A slot that is being appended to.
struct OpenSlot {
    records: SlotRecords,
    checksums: Vec<u8>,
}

impl OpenSlot {
    fn blocks(&self) -> u16 {
        (self.checksums.len() / 4) as u16
    }

    fn has_room(&self, write: &Write) -> bool {
        usize::from(self.blocks() + write.blocks()) <= SLOT_BLOCKS
            && self.records.extents.len() < EXTENTS_PER_SLOT
    }

    /// Whether it has not been evicted.
    fn is_current(&self, bay: &Bay) -> bool {
        bay.holds(self.records.slot, self.records.sequence)
    }

    /// Gives an extent the next blocks. Its checksums are left as zeros.
    fn place(&mut self, write: &Write) {
        let (records, first) = (&self.records, self.blocks());
        let place = Place {
            content: ContentId::new(records.sequence, first),
            drive: records.drive,
            slot: records.slot,
            first,
            blocks: write.blocks(),
        };
        self.records.extents.push((write.key, place));
        (self.checksums).resize(4 * usize::from(first + place.blocks), 0);
    }
}

impl Writer {
    /// Formats or recovers the drive. Call it on the thread that will run the writer.
    pub fn start(
        store: Arc<Store>,
        drive: DriveIndex,
        mut sequences: Sequences,
    ) -> Result<Self, Problem> {
        let bay = store.array.bay(drive);
        let mut io =
            Blocking::new(&bay.drive, BUFFER_BYTES).map_err(Problem::io("given a queue"))?;
        bay.drive.allocate()?;
        if sequences.has_history() {
            recover(&store, drive, &mut io).map_err(Problem::io("read"))?;
        }
        sequences.reserve(&mut io).map_err(Problem::io("written"))?;
        store.check_drives();
        let waiting = VecDeque::new();
        Ok(Self {
            store,
            drive,
            io,
            sequences,
            open: HashMap::new(),
            waiting,
            errands: Errands::default(),
            flush_at: None,
            failures: 0,
        })
    }

    pub fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            let stop = self.gather(jobs);
            if let Some(outcome) = self.errands.run(&self.store, self.drive, &mut self.io) {
                (self.flush_at).get_or_insert_with(|| Instant::now() + FLUSH_AFTER);
                self.judge(outcome);
            }
            (self.waiting.make_contiguous()).sort_by_key(|&(lane, _)| lane);
            while let Some((lane, write)) = self.waiting.pop_front() {
                self.append(lane, write);
            }
            if self
                .flush_at
                .take_if(|at| stop || *at <= Instant::now())
                .is_some()
            {
                let outcome = self.io.flush();
                self.judge(outcome);
            }
            if stop {
                return;
            }
        }
    }

    /// Takes jobs until it is time to write or flush. Returns whether to stop after that.
    fn gather(&mut self, jobs: &Receiver<Job>) -> bool {
        let (mut until, mut blocks) = (self.flush_at, 0);
        while blocks < SLOT_BLOCKS as u64 {
            let now = Instant::now();
            let job = match until {
                Some(until) => jobs.recv_timeout(until.saturating_duration_since(now)),
                None if !self.io.reap() => jobs.recv_timeout(REAP_EVERY),
                None => jobs.recv().map_err(RecvTimeoutError::from),
            };
            match job {
                Ok(Job::Write(mut write)) if self.store.confirm(write.key, write.intent) => {
                    (self.store.pending_blocks).fetch_sub(write.blocks().into(), Relaxed);
                    write.succeed();
                }
                Ok(Job::Write(write)) => {
                    blocks += u64::from(write.blocks());
                    if blocks >= EXTENT_BLOCKS {
                        until = Some(now);
                    } else if self.waiting.is_empty() && self.errands.waiting.is_empty() {
                        until = Some(Instant::now() + GATHER);
                    }
                    let space = self.store.space(self.drive);
                    let lane = space.lane(&write.account, write.intent, write.blocks());
                    self.waiting.push_back((lane, write));
                }
                Ok(Job::Errand(errand)) => {
                    // Somebody waits for it, so only what is queued already may join it.
                    until = Some(now);
                    self.errands.waiting.push(errand);
                    if self.errands.waiting.len() >= ERRANDS {
                        break;
                    }
                }
                Ok(Job::Promote(key)) => {
                    if !self.store.ram.contains(key) {
                        self.load(key, Need::Promotion);
                    }
                    self.bay().activity.end_promotion();
                    if !self.waiting.is_empty() {
                        break;
                    }
                }
                Ok(Job::Load(key, done)) => {
                    if let Some(data) = self.load(key, Need::Fill) {
                        drop(done.send(data));
                    }
                    if !self.waiting.is_empty() {
                        break;
                    }
                }
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => return true,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        false
    }

    /// Writes an extent, and those after it that fit in its slot, if its dataset gets the room.
    fn append(&mut self, lane: Lane, first: Write) {
        let mut batch = vec![first];
        match self.admit(lane, &mut batch) {
            Ok(None) => {}
            Err(error) => self.judge(Err(error)),
            Ok(Some(mut open)) => {
                let outcome = self.write(&mut open, &batch);
                let placed = &open.records.extents[open.records.extents.len() - batch.len()..];
                for (&(key, place), write) in placed.iter().zip(&mut batch) {
                    if outcome.is_ok() {
                        self.store.index(key, place);
                        write.succeed();
                    } else {
                        self.store.subtract(place);
                    }
                }
                match &outcome {
                    Ok(()) => drop(self.open.insert(lane, open)),
                    Err(error) if self.bay().drive.was_offline(error) => {}
                    // Or one bad spot would be tried again at once, until the drive had failed.
                    Err(_) => self.store.space(self.drive).retire(open.records.slot),
                }
                self.judge(outcome);
            }
        }
        let blocks = batch.iter().map(|write| u64::from(write.blocks())).sum();
        self.store.pending_blocks.fetch_sub(blocks, Relaxed);
        // Memory lets go of the extents only here, after the index has found them on the drive.
    }

    /// Places the batch's one extent in a slot, and moves to the batch all that can follow it.
    fn admit(&mut self, lane: Lane, batch: &mut Vec<Write>) -> io::Result<Option<OpenSlot>> {
        let (first, bay) = (&batch[0], self.store.array.bay(self.drive));
        if bay.has_failed() {
            return Ok(None);
        }
        // Before the lock, because it may write. A number that goes unused costs nothing.
        let sequence = self.sequences.take(&mut self.io)?;
        let mut space = self.store.space(self.drive);
        let fits = |open: &OpenSlot| open.is_current(bay) && open.has_room(first);
        let mut open = loop {
            let needs_slot = !self.open.get(&lane).is_some_and(fits);
            if !space.make_room(&first.account, first.intent, needs_slot) {
                return Ok(None);
            }
            if needs_slot {
                self.open.retain(|_, open| open.is_current(bay));
                self.open.remove(&lane);
                let slot = space.medium.take(sequence);
                space.occupy(slot, &first.account, first.intent);
                let records = SlotRecords {
                    drive: self.drive,
                    drive_id: bay.id,
                    slot,
                    sequence,
                    dataset: first.account.id,
                    is_pinned: first.intent == Intent::Pin,
                    extents: Vec::new(),
                };
                let checksums = Vec::new();
                break OpenSlot { records, checksums };
            }
            // Making room in the index may have evicted this very slot.
            if let Some(open) = self.open.remove(&lane).filter(fits) {
                break open;
            }
        };
        while let Some(write) = batch.last() {
            open.place(write);
            space.add(open.records.slot, write.blocks(), write.intent);
            let follows = |(its_lane, next): &mut (Lane, Write)| {
                *its_lane == lane && open.has_room(next) && space.has_index_room()
            };
            match self.waiting.pop_front_if(follows) {
                Some((_, next)) => batch.push(next),
                None => break,
            }
        }
        bay.activity.is_full.store(!space.has_free_slot(), Relaxed);
        Ok(Some(open))
    }

    /// Writes the extents that were placed last.
    fn write(&mut self, open: &mut OpenSlot, batch: &[Write]) -> io::Result<()> {
        let old_extents = open.records.extents.len() - batch.len();
        let (slot, placed) = (open.records.slot, &open.records.extents[old_extents..]);
        for (&(_, place), write) in placed.iter().zip(batch) {
            let sums = self
                .store
                .array
                .owner(place)
                .checksums(0, write.data.crcs());
            let (cells, _) = open.checksums[4 * usize::from(place.first)..].as_chunks_mut();
            (cells.iter_mut().zip(sums)).for_each(|(cell, sum)| *cell = sum.to_le_bytes());
        }

        let mut runs: Vec<(u64, Shared)> = Vec::new();
        for ((_, place), Write { data: extent, .. }) in placed.iter().zip(batch) {
            if !runs.last_mut().is_some_and(|(_, run)| run.join(extent)) {
                runs.push((format::data_block(slot, place.first), extent.clone()));
            }
        }
        self.io.run_all(
            runs.into_iter()
                .map(|(block, run)| (block, Transfer::WriteShared(run))),
        )?;

        // Records go after their data, so a killed process leaves none that point at nothing.
        let mut checksums = self.io.buffer(1)?;
        checksums[..open.checksums.len()].copy_from_slice(&open.checksums);
        self.store.array.checksums(placed[0].1).load(&checksums);
        let first_page = SlotRecords::page_of(old_extents);
        let last_page = SlotRecords::page_of(open.records.extents.len() - 1);
        let mut pages = self.io.buffer(last_page - first_page + 1)?;
        for (block, page) in pages.chunks_mut(BLOCK).zip(first_page..) {
            open.records.encode(page, block);
        }
        self.io.run_all([
            (format::checksum_block(slot), Transfer::Write(checksums)),
            (
                format::record_block(slot, first_page),
                Transfer::Write(pages),
            ),
        ])?;

        let blocks = open.blocks() - placed[0].1.first;
        self.bay().activity.written_blocks.add(blocks.into());
        self.flush_at
            .get_or_insert_with(|| Instant::now() + FLUSH_AFTER);
        Ok(())
    }

    fn judge(&mut self, outcome: io::Result<()>) {
        let Err(error) = outcome else {
            self.failures = 0;
            return;
        };
        self.bay().report(&format_args!("a write failed: {error}"));
        if self.bay().drive.was_offline(&error) {
            return;
        }
        self.failures += 1;
        if self.failures >= FAILURES || error.kind() == io::ErrorKind::TimedOut {
            self.store.fail(self.drive, &error);
        }
    }

    /// Copies an extent into memory, if it is still here and intact and there is room.
    fn load(&mut self, key: Key, need: Need) -> Option<Shared> {
        let Store { array, ram, .. } = &*self.store;
        let place = array
            .find_settled(key)
            .filter(|it| it.drive == self.drive)?;
        let mut room = ram.reserve(place.blocks, need)?;
        let read = || {
            let start = format::data_block(place.slot, place.first);
            let data = self.io.read(start, place.blocks.into())?;
            let page = self.io.read(format::checksum_block(place.slot), 1)?;
            let stored = checksum::stored(&page, place.first).take(place.blocks.into());
            room.copy_from_slice(&data);
            let data = room.publish();
            let is_intact = array.owner(place).checksums(0, data.crcs()).eq(stored);
            Ok(is_intact.then_some(data))
        };
        let damage = match read() {
            Ok(Some(data)) => {
                ram.insert(key, &data);
                return Some(data);
            }
            Ok(None) => Damage::Checksum,
            Err(error) => Damage::Unreadable(error),
        };
        // A promotion leaves damage for a reader to find, which fetches the extent again.
        if need == Need::Fill {
            self.store.discard(key, place, &damage);
        }
        None
    }

    fn bay(&self) -> &Bay {
        self.store.array.bay(self.drive)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::buffer::Memory;
    use crate::cache::Placement;
    use crate::cache::array::Array;
    use crate::cache::ram::RamTier;
    use crate::cache::slots::DriveSlots;
    use crate::cache::space::Space;
    use crate::config::Budget;
    use crate::drive::Drive;
    use crate::drive::vfio::model::{Model, Shape};

    fn on_polled_drive() -> Writer {
        let budget = Budget::plan(128 << 20, Some(0), 1).unwrap();
        let cores = Placement::from(1).cores;
        let memory = Memory::new(&cores, budget.staging, budget.buffers_per_core).unwrap();
        let model = Model::new(Shape {
            bytes: 16 << 20,
            ..Shape::default()
        });
        let drive = Drive::on_bus("model", model, None, Duration::from_secs(3600)).unwrap();
        let (drive, sequences) = (Arc::new(drive), Sequences::blank().unwrap());
        let drives = vec![(Arc::clone(&drive), sequences.drive_id())];
        let array = Array::new(drives, budget.index / 2, budget.checksums, 1).unwrap();
        let ram = RamTier::new(Arc::clone(memory.arena()), budget.index / 2, 0).unwrap();
        let store = Store::new(ram, array, false, Vec::new()).unwrap();
        Writer {
            store: Arc::new(store),
            drive: DriveIndex(0),
            io: Blocking::new(&drive, BLOCK).unwrap(),
            sequences,
            open: HashMap::new(),
            waiting: VecDeque::new(),
            errands: Errands::default(),
            flush_at: None,
            failures: 0,
        }
    }

    #[test]
    fn a_retired_slot_is_not_taken_again_whether_it_was_free_or_held() {
        let writer = on_polled_drive();
        let (account, slots) = (writer.store.accounts.named("a"), writer.bay().slots());
        let mut space = writer.store.space(writer.drive);
        let fill = |space: &mut Space<DriveSlots>| {
            let mut taken = Vec::new();
            while space.has_free_slot() {
                let slot = space.medium.take(1);
                space.occupy(slot, account, Intent::Read);
                space.add(slot, 1, Intent::Read);
                taken.push(slot);
            }
            taken
        };
        assert_eq!(fill(&mut space), Vec::from_iter(0..slots));
        space.subtract(0, 1);
        for slot in [0, 1, 1] {
            space.retire(slot);
        }
        assert_eq!(fill(&mut space), [0_u32; 0]);
        space.forget(account.index);
        let mut taken = fill(&mut space);
        taken.sort_unstable();
        assert_eq!(taken, Vec::from_iter(2..slots));
    }

    #[test]
    fn errors_fail_a_polled_drive_unless_they_come_from_a_slow_reset() {
        let write: fn(&mut Writer, io::Error) = |writer, error| writer.judge(Err(error));
        let read: fn(&mut Writer, io::Error) =
            |writer, error| writer.store.judge(writer.drive, &Damage::Unreadable(error));
        for fail in [write, read] {
            let mut writer = on_polled_drive();
            for (code, is_fatal) in [(libc::ENODEV, false), (libc::EIO, true)] {
                (0..100).for_each(|_| fail(&mut writer, io::Error::from_raw_os_error(code)));
                assert_eq!(writer.bay().has_failed(), is_fatal);
            }
        }
    }
}
