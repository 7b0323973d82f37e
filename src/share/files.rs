//! Opening, reading, writing and closing files.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::record::{Meta, Record};
use super::spool::{Lane, Piece, Refusal};
use super::view::{LOST, Unread};
use super::{Access, Changes, Data, Error, Ino, Kind, MAX_IO, Share, Time};
use crate::origin;

/// Enough for a drive that fails every write to be given up on.
const WRITE_ATTEMPTS: u32 = 32;
/// An upload can replace the object that a read is after, a moment before the share hears of it.
const READ_ATTEMPTS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(50);

impl Share {
    /// Each open needs one [`Self::close`] with the same access.
    pub async fn open(&self, ino: Ino, access: Access) -> Result<(), Error> {
        if access == Access::Write {
            self.admit()?;
        }
        self.attributes(ino).await?;
        let mut state = self.state();
        state.file(ino)?;
        let memory = state.memory(ino)?;
        match access {
            Access::Read => memory.readers += 1,
            Access::Write => memory.writers += 1,
        }
        Ok(())
    }

    /// The last writer's close queues the upload, and when writing through, waits for it.
    pub async fn close(&self, ino: Ino, access: Access) -> Result<(), Error> {
        {
            let mut state = self.state();
            let logged = state.logged;
            let Ok(memory) = state.memory(ino) else {
                return Ok(());
            };
            match access {
                Access::Read => memory.readers = memory.readers.saturating_sub(1),
                Access::Write => memory.writers = memory.writers.saturating_sub(1),
            }
            // Its writer has come back after a restart, and is done.
            memory.is_held &= access == Access::Read || memory.writers > 0;
            state.let_go(ino);
            if access == Access::Read && state.logged == logged {
                return Ok(());
            }
        }
        self.commit(ino).await.or_else(|error| match error {
            Error::Stale => Ok(()),
            error => Err(error),
        })?;
        self.conclude_for(ino).await
    }

    /// Unless it `is_stable`, a crash before the next [`Self::commit`] may lose it.
    pub async fn write(
        &self,
        ino: Ino,
        offset: u64,
        bytes: &[u8],
        is_stable: bool,
    ) -> Result<(), Error> {
        if bytes.len() > MAX_IO {
            return Err(Error::Invalid);
        }
        let end = offset.saturating_add(bytes.len() as u64);
        self.prepare_edit(ino, end).await?;
        if bytes.is_empty() {
            return Ok(());
        }
        let lane = (self.spool).lane(&mut self.state().memory(ino)?.pace, bytes.len());
        let piece = self.spool(lane, bytes).await?;
        let is_open = {
            let mut state = self.state();
            let is_open = state.file(ino)?.memory.writers > 0;
            state.log(Record::Write(ino, offset, piece, Time::now()));
            state.let_go(ino);
            is_open
        };
        if !is_open {
            self.queued.notify_one();
        }
        match is_stable {
            true => self.commit(ino).await,
            false => Ok(()),
        }
    }

    /// Makes what was written durable on the drives. It publishes nothing.
    pub async fn commit(&self, ino: Ino) -> Result<(), Error> {
        self.save().await?;
        let has_lost_drives = self.cache.has_failed_drives();
        let state = self.state();
        let layers = state.layers(state.node(ino)?).filter(|_| has_lost_drives);
        let mut pieces = layers.flat_map(|layer| layer.pieces.values());
        match pieces.all(|piece| self.spool.holds(piece)) {
            true => Ok(()),
            false => Err(Error::Io(LOST.into())),
        }
    }

    pub async fn set_attributes(&self, ino: Ino, changes: Changes) -> Result<(), Error> {
        self.admit()?;
        self.attributes(ino).await?;
        if let Some(size) = changes.size {
            self.prepare_edit(ino, size).await?;
        }
        {
            let mut state = self.state();
            let (node, now) = (state.node(ino)?, Time::now());
            let (meta, is_file) = (Meta::from(changes), node.kind == Kind::File);
            let is_relabelled = meta.or(node.meta) != node.meta;
            if let Some(size) = changes.size.filter(|_| is_file) {
                state.log(Record::Resize(ino, size, now));
            }
            if is_relabelled || (changes.size.is_some() && meta.mtime.is_some()) {
                state.log(Record::Label(ino, meta, now));
            }
            state.let_go(ino);
        }
        self.conclude_for(ino).await
    }

    /// Up to [`MAX_IO`] bytes of any file, by copying. See [`Self::view`] for the fast way.
    pub async fn read(&self, ino: Ino, offset: u64, length: u32) -> Result<Data, Error> {
        for _ in 0..READ_ATTEMPTS {
            let (range, spans, base, is_end) = {
                let state = self.state();
                let node = state.file(ino)?;
                let (size, length) = (state.size(node), u64::from(length).min(MAX_IO as u64));
                let range = offset.min(size)..offset.saturating_add(length).min(size);
                let (spans, is_end) = (state.spans(node, range.clone()), range.end == size);
                (range, spans, node.base.clone(), is_end)
            };
            let stored = base.as_ref().map(|base| Arc::new(self.stored(base)));
            let cause = match self.gather(range, &spans, stored.as_ref(), false).await {
                Ok(bytes) => {
                    let bytes = bytes.into();
                    return Ok(Data { bytes, is_end });
                }
                Err(Unread::Written) => return Err(Error::Io(LOST.into())),
                Err(Unread::Object(origin::Error::Permanent(cause))) => cause,
                Err(Unread::Object(error)) => return Err(error.into()),
            };
            let is_settled = {
                let mut state = self.state();
                let is_same = state.file(ino)?.base == base;
                let memory = state.memory(ino)?;
                memory.checked = None;
                is_same && memory.jobs.is_empty()
            };
            if is_settled {
                // It is stale if somebody else has replaced it.
                self.attributes(ino).await?;
                return Err(Error::Io(cause));
            }
            tokio::time::sleep(PAUSE).await;
        }
        Err(Error::Unavailable("the file is being uploaded".into()))
    }

    /// Checks that a file may be changed, and reach `end`.
    async fn prepare_edit(&self, ino: Ino, end: u64) -> Result<(), Error> {
        let (size, is_open) = {
            let state = self.state();
            let node = state.file(ino)?;
            (state.size(node), node.memory.writers > 0)
        };
        if !is_open {
            self.admit()?;
            self.attributes(ino).await?;
        }
        // A larger object can still be emptied.
        match end > 0 && end.max(size) > self.max_file_size() {
            true => Err(Error::TooBig),
            false => Ok(()),
        }
    }

    fn is_making_room(&self) -> bool {
        let is_idle = self.state().queue.is_empty();
        !is_idle && !self.is_stuck()
    }

    /// Puts bytes on the drives. When they are full, it waits for as long as uploads make room.
    async fn spool(&self, mut lane: Lane, bytes: &[u8]) -> Result<Piece, Error> {
        let (mut failures, mut is_last_try) = (0, false);
        loop {
            match self.spool.store(lane, bytes).await {
                Ok(piece) => return Ok(piece),
                Err(Refusal::NoDrives) => return Err(Error::Io("no drive works".into())),
                Err(Refusal::Failed(error)) if failures == WRITE_ATTEMPTS => {
                    return Err(Error::Unavailable(format!("a drive fails writes: {error}")));
                }
                Err(Refusal::Failed(_)) => failures += 1,
                Err(Refusal::Full) if is_last_try && lane == Lane::Trickle => lane = Lane::Bulk,
                Err(Refusal::Full) if is_last_try => return Err(Error::NoSpace),
                Err(Refusal::Full) => {
                    is_last_try = !self.is_making_room();
                    self.reclaim().await?;
                    // They cannot help a share that has too many pieces.
                    let others = self.neighbours.get().filter(|_| !self.spool.is_crowded());
                    for other in others.into_iter().flatten().filter_map(Weak::upgrade) {
                        is_last_try &= !other.is_making_room();
                        // It reports its own failures.
                        let _ = other.reclaim().await;
                    }
                }
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
