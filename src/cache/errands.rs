//! What a drive's thread does for the borrowers of its slots.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::oneshot;

use super::loans::Loan;
use super::{Store, format};
use crate::buffer::Shared;
use crate::drive::{Blocking, DriveIndex, Transfer};

pub type Reply<T> = oneshot::Sender<io::Result<T>>;

/// Work on lent slots, for a drive's thread.
pub enum Errand {
    Write(Arc<Loan>, u16, Shared, Reply<()>),
    Read(Arc<Loan>, u16, u16, Reply<Vec<u8>>),
    Flush(Reply<()>),
    GiveBack(Arc<Loan>),
}

/// The errands that wait on one drive's thread.
#[derive(Default)]
pub struct Errands {
    pub waiting: Vec<Errand>,
    is_unflushed: bool,
}

impl Errands {
    /// Runs them all, the writes side by side. Returns how the writing went, if there was any.
    pub fn run(
        &mut self,
        store: &Store,
        drive: DriveIndex,
        io: &mut Blocking,
    ) -> Option<io::Result<()>> {
        let bay = store.array.bay(drive);
        let (mut transfers, mut writes, mut flushes) = (Vec::new(), Vec::new(), Vec::new());
        let mut outcome = None;
        // Those who asked may have stopped waiting for their replies.
        for errand in self.waiting.drain(..) {
            match errand {
                Errand::Write(loan, first, data, reply) => {
                    bay.activity.written_blocks.add(data.span().blocks.into());
                    let block = format::data_block(loan.slot, first);
                    transfers.push((block, Transfer::WriteShared(data)));
                    writes.push((loan, reply));
                }
                Errand::Read(loan, first, blocks, reply) => {
                    let data = io.read(format::data_block(loan.slot, first), blocks.into());
                    drop(reply.send(data.map(|data| data.to_vec())));
                }
                Errand::Flush(reply) => flushes.push(reply),
                Errand::GiveBack(_) if bay.has_failed() => {}
                Errand::GiveBack(loan) => {
                    let block = format::record_block(loan.slot, 0);
                    // A mark that stays is given back again at the next start.
                    let zeros = io.buffer(1).map(|zeros| [(block, Transfer::Write(zeros))]);
                    outcome = Some(zeros.and_then(|zeros| io.run_all(zeros)));
                    let mut space = store.space(drive);
                    space.take_back(loan.slot);
                    if loan.is_bad.load(Relaxed) {
                        space.retire(loan.slot);
                    }
                    bay.activity.is_full.store(false, Relaxed);
                }
            }
        }
        if !writes.is_empty() {
            self.is_unflushed = true;
            let loans = Vec::from_iter(writes.iter().map(|(loan, _)| &**loan));
            let written = write(&loans, transfers, bay.id, io);
            for (loan, reply) in writes {
                let is_bad = |error| !bay.drive.was_offline(error);
                (loan.is_bad).fetch_or(written.as_ref().is_err_and(is_bad), Relaxed);
                drop(reply.send(copy(&written)));
            }
            outcome = Some(written);
        }
        if !flushes.is_empty() {
            let flushed = match std::mem::take(&mut self.is_unflushed) {
                true => io.flush(),
                false => Ok(()),
            };
            (flushes.into_iter()).for_each(|reply| drop(reply.send(copy(&flushed))));
        }
        outcome
    }
}

/// Writes the data, and beside it the marks of slots that have none yet.
fn write(
    loans: &[&Loan],
    mut transfers: Vec<(u64, Transfer)>,
    drive_id: u64,
    io: &mut Blocking,
) -> io::Result<()> {
    let mut unmarked = Vec::from_iter(loans.iter().filter(|it| !it.is_marked.load(Relaxed)));
    unmarked.sort_by_key(|loan| loan.slot);
    unmarked.dedup_by_key(|loan| loan.slot);
    for loan in &unmarked {
        let mut page = io.buffer(1)?;
        loan.mark.encode(drive_id, loan.slot, &mut page);
        transfers.push((format::record_block(loan.slot, 0), Transfer::Write(page)));
    }
    io.run_all(transfers)?;
    (unmarked.iter()).for_each(|loan| loan.is_marked.store(true, Relaxed));
    Ok(())
}

fn copy(outcome: &io::Result<()>) -> io::Result<()> {
    let copy = |error: &io::Error| io::Error::new(error.kind(), error.to_string());
    outcome.as_ref().copied().map_err(copy)
}
