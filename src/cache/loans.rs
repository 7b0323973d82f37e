//! Slots that are lent out, to hold bytes that the origin does not have yet.
//!
//! The cache neither evicts nor indexes a lent slot. It marks the slot on the drive, keeps it over
//! restarts until its borrower gives it back, and moves its blocks on the drive's thread. What the
//! blocks mean, and their checksums, are the borrower's to remember.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::errands::{Errand, Reply};
use super::format::Mark;
use super::ram::Need;
use super::space::SLOT_BYTES;
use super::store::ROOM_POLL;
use super::writer::Job;
use super::{Cache, EXTENT_BLOCKS};
use crate::buffer::{BLOCK, SLOT_BLOCKS};
use crate::drive::DriveIndex;

/// One slot. It stays lent until [`Cache::give_back`], even if this is dropped.
#[derive(Debug)]
pub struct Loan {
    pub(super) drive: DriveIndex,
    pub(super) slot: u32,
    pub mark: Mark,
    pub(super) is_marked: AtomicBool,
    /// A write to it has failed.
    pub(super) is_bad: AtomicBool,
}

impl Loan {
    pub(super) fn new(drive: DriveIndex, slot: u32, mark: Mark, is_marked: bool) -> Arc<Self> {
        Arc::new(Self {
            drive,
            slot,
            mark,
            is_marked: is_marked.into(),
            is_bad: false.into(),
        })
    }
}

/// Why no slots were lent.
#[derive(Debug, PartialEq)]
pub enum NoLoan {
    NoDrives,
    Full,
}

impl Cache {
    /// A slot on each of two drives, or on the only one that works. It evicts what it must, and
    /// `dataset`'s own extents before those of others that are in use.
    pub fn borrow(&self, dataset: &str, mark: Mark) -> Result<Vec<Arc<Loan>>, NoLoan> {
        let drives = self.working_drives();
        self.borrow_from(drives.len().min(2), drives, dataset, mark)
    }

    fn borrow_from(
        &self,
        wanted: usize,
        mut drives: Vec<DriveIndex>,
        dataset: &str,
        mark: Mark,
    ) -> Result<Vec<Arc<Loan>>, NoLoan> {
        let store = &self.store;
        drives.sort_by_cached_key(|&drive| std::cmp::Reverse(store.space(drive).lendable()));
        let owner = store.accounts.named(dataset).index;
        let lend = |drive| {
            let slot = store.space(drive).lend(owner)?;
            Some(Loan::new(drive, slot, mark, false))
        };
        let loans: Vec<_> = drives.into_iter().filter_map(lend).take(wanted).collect();
        match loans.len() {
            _ if wanted == 0 => Err(NoLoan::NoDrives),
            count if count == wanted => Ok(loans),
            _ => {
                (loans.iter()).for_each(|it| store.space(it.drive).take_back(it.slot));
                Err(NoLoan::Full)
            }
        }
    }

    /// Copies a slot that nobody writes any more to another drive, durably. None if there is no room.
    pub async fn copy_lent(
        &self,
        dataset: &str,
        from: &Arc<Loan>,
    ) -> Option<io::Result<Arc<Loan>>> {
        let mut drives = self.working_drives();
        drives.retain(|&drive| drive != from.drive);
        let copy = self
            .borrow_from(1, drives, dataset, from.mark)
            .ok()?
            .pop()?;
        let transfer = async |first: u16, blocks: u16| {
            let bytes = self.read_lent(from, first, blocks).await?;
            (self.write_lent(std::slice::from_ref(&copy), first, &bytes)).await
        };
        let flush = async || {
            let flushed = answer(self.ask(copy.drive, Errand::Flush)).await;
            flushed.inspect_err(|error| self.store.fail(copy.drive, error))
        };
        let steps = async {
            // The mark comes last, so that a crash leaves no half that counts as a copy.
            copy.is_marked.store(true, Relaxed);
            for first in (0..SLOT_BLOCKS as u16).step_by(EXTENT_BLOCKS as usize) {
                transfer(first, EXTENT_BLOCKS as u16).await?;
            }
            flush().await?;
            copy.is_marked.store(false, Relaxed);
            transfer(0, 1).await?;
            flush().await
        };
        let outcome = steps.await;
        if outcome.is_err() {
            self.give_back(Arc::clone(&copy));
        }
        Some(outcome.map(|()| copy))
    }

    /// How many drives work.
    pub fn lenders(&self) -> usize {
        self.working_drives().len()
    }

    /// Hands over the slots that the drives held for this borrower at the start.
    pub fn claim_loans(&self, borrower: u64) -> Vec<Arc<Loan>> {
        let claim = |drive| {
            let found = &mut self.store.space(drive).medium.found;
            Vec::from_iter(found.extract_if(.., |loan| loan.mark.borrower == borrower))
        };
        self.working_drives().into_iter().flat_map(claim).collect()
    }

    /// The bytes in lent slots that nobody has claimed.
    pub fn unclaimed_bytes(&self) -> u64 {
        let found = |drive| self.store.space(drive).medium.found.len() as u64;
        self.working_drives().into_iter().map(found).sum::<u64>() * SLOT_BYTES
    }

    /// The bytes that can still be borrowed, counting each pair of copies once. None with no drive.
    pub fn lendable_bytes(&self) -> Option<u64> {
        let free = |drive| u64::from(self.store.space(drive).lendable());
        let free: Vec<_> = self.working_drives().into_iter().map(free).collect();
        let (sum, most) = (free.iter().sum::<u64>(), *free.iter().max()?);
        let slots = match free.len() {
            1 => sum,
            _ => (sum / 2).min(sum - most),
        };
        Some(slots * SLOT_BYTES)
    }

    pub fn give_back(&self, loan: Arc<Loan>) {
        (self.store).tell(loan.drive, Job::Errand(Errand::GiveBack(loan)));
    }

    pub fn has_failed_drives(&self) -> bool {
        self.store.array.bays().iter().any(|bay| bay.has_failed())
    }

    /// Whether the loan's drive still works.
    pub fn is_sound(&self, loan: &Loan) -> bool {
        !self.store.array.bay(loan.drive).has_failed()
    }

    /// Writes up to an extent to each of the slots, from block `first`, with zeros after it.
    pub async fn write_lent(
        &self,
        loans: &[Arc<Loan>],
        first: u16,
        bytes: &[u8],
    ) -> io::Result<()> {
        let blocks = bytes.len().div_ceil(BLOCK) as u16;
        let _memory = self.lent_writes.acquire_many(blocks.into()).await;
        let mut room = loop {
            match self.store.ram.reserve(blocks, Need::Fill) {
                Some(room) => break room,
                None => tokio::time::sleep(ROOM_POLL).await,
            }
        };
        room[..bytes.len()].copy_from_slice(bytes);
        room[bytes.len()..].fill(0);
        let data = room.publish();
        let writes = loans.iter().map(|loan| {
            let write = |reply| Errand::Write(Arc::clone(loan), first, data.clone(), reply);
            answer(self.ask(loan.drive, write))
        });
        join_all(writes).await.into_iter().collect()
    }

    /// Reads up to an extent. Nothing verifies it.
    pub async fn read_lent(
        &self,
        loan: &Arc<Loan>,
        first: u16,
        blocks: u16,
    ) -> io::Result<Vec<u8>> {
        let read = |reply| Errand::Read(Arc::clone(loan), first, blocks, reply);
        answer(self.ask(loan.drive, read)).await
    }

    /// Counts a copy that its borrower found damaged.
    pub fn report_lent(&self, loan: &Loan, why: &dyn std::fmt::Display) {
        let bay = self.store.array.bay(loan.drive);
        bay.report(&format_args!("a copy of written data is bad: {why}"));
    }

    /// Makes the writes to lent slots that have ended survive a power cut. A drive that cannot do
    /// that has failed when this returns. It blocks.
    pub fn flush_lent(&self) {
        let ask = |drive| (drive, self.ask(drive, Errand::Flush));
        for (drive, reply) in Vec::from_iter(self.working_drives().into_iter().map(ask)) {
            let outcome = reply.blocking_recv();
            if let Err(error) = outcome.unwrap_or(Err(ErrorKind::BrokenPipe.into())) {
                self.store.fail(drive, &error);
            }
        }
    }

    fn working_drives(&self) -> Vec<DriveIndex> {
        let bays = self.store.array.bays().iter().zip(0..);
        let working = bays.filter(|(bay, _)| !bay.has_failed());
        working.map(|(_, index)| DriveIndex(index)).collect()
    }

    fn ask<T>(
        &self,
        drive: DriveIndex,
        errand: impl FnOnce(Reply<T>) -> Errand,
    ) -> oneshot::Receiver<io::Result<T>> {
        let (reply, answer) = oneshot::channel();
        self.store.tell(drive, Job::Errand(errand(reply)));
        answer
    }
}

async fn answer<T>(reply: oneshot::Receiver<io::Result<T>>) -> io::Result<T> {
    reply.await.unwrap_or(Err(ErrorKind::BrokenPipe.into()))
}
