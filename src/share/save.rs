//! Making changes durable: first the drives, then the journal, and only then are slots given back.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::journal::Journal;
use super::{Error, Ino, Share, TICK};
use crate::config::WriteMode;

impl Share {
    /// Makes a change durable, and when writing through, waits until the origin has `job`.
    pub(super) async fn conclude(&self, job: Option<u64>) -> Result<(), Error> {
        self.queued.notify_one();
        self.save().await?;
        let Some(job) = job.filter(|_| self.config.write == WriteMode::Through) else {
            return Ok(());
        };
        let mut done = self.done.subscribe();
        match done.wait_for(|it| it.jobs >= job || it.is_stopped).await {
            Ok(done) if done.jobs >= job => Ok(()),
            _ => Err(stopping()),
        }
    }

    /// The same for a node's jobs, unless it is still being written.
    pub(super) async fn conclude_for(&self, ino: Ino) -> Result<(), Error> {
        let job = {
            let state = self.state();
            let node = state.nodes.get(&ino).filter(|it| it.memory.writers == 0);
            // One that has just been done may not be in the journal yet, which the save sees to.
            node.and_then(|node| node.memory.jobs.back().copied())
        };
        self.conclude(job).await
    }

    /// Makes every change so far durable. Callers that come together share one flush.
    pub(super) async fn save(&self) -> Result<(), Error> {
        let wanted = self.state().logged;
        self.save_if(|journal| journal.saved < wanted).await
    }

    /// Gives the cache back the slots that are no longer needed.
    pub(super) async fn reclaim(&self) -> Result<(), Error> {
        self.spool.rest();
        let wanted = self.state().logged;
        (self.save_if(|journal| journal.saved < wanted || self.spool.has_retired())).await
    }

    async fn save_if(&self, is_needed: impl FnOnce(&Journal) -> bool) -> Result<(), Error> {
        let mut journal = Arc::clone(&self.journal).lock_owned().await;
        if !is_needed(&journal) {
            return Ok(());
        }
        let share = self.this.upgrade().filter(|_| !journal.is_closed);
        let share = share.ok_or_else(stopping)?;
        let written = spawn_blocking(move || share.write_journal(&mut journal)).await;
        written
            .map_err(|_| stopping())?
            .map_err(|error| match error.kind() {
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Error::NoSpace,
                _ => Error::Io(format!("cannot write the share's journal: {error}")),
            })
    }

    pub(super) fn write_journal(&self, journal: &mut Journal) -> io::Result<()> {
        self.spool.release(|| {
            let mut state = self.state();
            let (logged, needs_flush) = (state.logged, std::mem::take(&mut state.needs_flush));
            let line = state.unsaved.take_line();
            let snapshot =
                (journal.needs_rewrite()).then(|| (state.header.clone(), state.snapshot()));
            drop(state);
            // The journal must never refer to bytes that a power cut could take.
            if needs_flush {
                self.cache.flush_lent();
            }
            match snapshot {
                Some((header, lines)) => journal.rewrite(header, &lines)?,
                None => journal.append(&line)?,
            }
            journal.saved = logged;
            Ok(())
        })
    }

    pub(super) async fn keep_time(self: Arc<Self>) {
        let mut has_failed = false;
        loop {
            tokio::time::sleep(TICK).await;
            self.state().prune();
            // For jobs whose callers have failed before they could say so.
            self.queued.notify_one();
            let outcome = self.reclaim().await;
            if let Err(error) = &outcome
                && !has_failed
            {
                let name = &self.config.name;
                tracing::error!("share {name} takes no changes until state_dir works: {error}");
            }
            has_failed = outcome.is_err();
        }
    }
}

fn stopping() -> Error {
    Error::Unavailable("the node is stopping".into())
}
