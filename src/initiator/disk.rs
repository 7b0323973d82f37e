//! Reads namespaces in order: pipelined, each through its best path, and again when a path fails
//! or the target allows it.

use std::time::Instant;
use std::{slice, thread};

use super::multipath::{FRESH, Session};
use super::{Address, Data, Error, Multipath, Namespace, Options, ana};
use crate::nvme::fabrics::Transport;
use crate::nvme::{Command, Status};

/// Reads in flight and the size of each: enough for a cold file to keep an origin busy.
const DEPTH: usize = 16;
const CHUNK_LEN: usize = 1 << 20;
/// RDMA pins the buffers, and these fit an ordinary user's memlock limit of 8 MiB.
const PINNED_CHUNK_LEN: usize = 256 << 10;
/// Each path has buffers of its own. With more paths than this over TCP, or than one over RDMA,
/// reads shrink to keep the sum, down to the least length.
const FULL_SIZE_PATHS: usize = 4;
const LEAST_CHUNK_LEN: usize = 32 << 10;
/// How often one read may move to another path, beyond twice for each.
const SPARE_MOVES: usize = 4;

/// A subsystem's namespaces, with controllers and I/O queues of its own.
pub struct Disk {
    paths: Multipath,
    namespace: Namespace,
    chunk_len: usize,
    /// By slot. A chunk has the same slot on whichever path it is sent.
    chunks: Vec<Chunk>,
}

/// Bytes from the start of a block.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub namespace: u32,
    pub block: u64,
    pub len: u64,
}

#[derive(Clone, Copy, Default)]
struct Chunk {
    namespace: u32,
    block: u64,
    /// The bytes that the caller wants. The read covers whole blocks.
    len: usize,
    retries: u8,
    moves: usize,
    sent: Option<Session>,
    ended: Option<(Status, Instant)>,
}

impl Disk {
    /// Reads through one address only.
    pub fn open(address: &Address, nqn: &str, nsid: u32, options: &Options) -> Result<Self, Error> {
        Self::over(
            Multipath::open(slice::from_ref(address), nqn, options)?,
            nsid,
        )
    }

    pub fn over(mut paths: Multipath, nsid: u32) -> Result<Self, Error> {
        let namespace = paths.namespace(nsid)?;
        let count = paths.count().next_power_of_two();
        let chunk_len = match paths.address(0).transport {
            Transport::Tcp => CHUNK_LEN / count.div_ceil(FULL_SIZE_PATHS),
            Transport::Rdma => PINNED_CHUNK_LEN / count,
        };
        let controller = paths.controller()?;
        let chunk_len = chunk_len.max(LEAST_CHUNK_LEN);
        let chunk_len = chunk_len.clamp(namespace.block_size, controller.max_transfer());
        // With no slot, a read would end at once with no bytes. One is refused as its queue connects.
        let depth = controller.max_depth().clamp(1, DEPTH);
        if paths.count() == 1 {
            paths.queue(0, (depth, chunk_len))?;
        }
        Ok(Self {
            paths,
            namespace,
            chunk_len,
            chunks: vec![Chunk::default(); depth],
        })
    }

    pub fn namespace(&self) -> Namespace {
        self.namespace
    }

    pub fn into_paths(self) -> Multipath {
        self.paths
    }

    fn check_block_size(&mut self, nsid: u32) -> Result<(), Error> {
        if self.paths.namespace(nsid)?.block_size != self.namespace.block_size {
            let problem = format!("namespace {nsid} has a block size of its own");
            return Err(Error::Unsupported(problem));
        }
        Ok(())
    }

    /// Fills a buffer of any length from the start of a block.
    pub fn read(&mut self, block: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let mut filled = 0;
        self.stream(block, buffer.len() as u64, |bytes| {
            buffer[filled..][..bytes.len()].copy_from_slice(bytes);
            filled += bytes.len();
            Ok(())
        })
    }

    /// Gives `sink` the `len` bytes from the start of a block, in order.
    pub fn stream<E: From<Error>>(
        &mut self,
        block: u64,
        len: u64,
        sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let namespace = self.namespace.id;
        let only = Extent {
            namespace,
            block,
            len,
        };
        self.gather([only], sink)
    }

    /// Gives `sink` the bytes of extents of any namespaces, in order.
    pub fn gather<E: From<Error>>(
        &mut self,
        extents: impl IntoIterator<Item = Extent>,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (depth, chunk_len) = (self.chunks.len(), self.chunk_len as u64);
        // An earlier call may have stopped short.
        for slot in 0..depth {
            self.settle(slot)?;
        }
        let block_size = self.namespace.block_size as u64;
        let mut unsent = extents.into_iter().flat_map(|extent| {
            let offsets = (0..extent.len).step_by(chunk_len as usize);
            offsets.map(move |offset| Chunk {
                namespace: extent.namespace,
                block: extent.block.saturating_add(offset / block_size),
                len: chunk_len.min(extent.len - offset) as usize,
                ..Chunk::default()
            })
        });
        let (mut started, mut finished) = (0, 0);
        loop {
            while started < finished + depth
                && let Some(chunk) = unsent.next()
            {
                self.check_block_size(chunk.namespace)?;
                self.chunks[started % depth] = chunk;
                self.submit(started % depth)?;
                started += 1;
            }
            if finished == started {
                return Ok(());
            }
            let slot = finished % depth;
            let path = self.finish(slot)?;
            let queue = self.paths.queue(path, (depth, self.chunk_len))?;
            sink(&queue.buffer(slot)[..self.chunks[slot].len])?;
            finished += 1;
        }
    }

    /// Sends a chunk on its best path. If that fails, the chunk is left for [`Self::finish`].
    fn submit(&mut self, slot: usize) -> Result<(), Error> {
        let size = (self.chunks.len(), self.chunk_len);
        let (chunk, block_size) = (&mut self.chunks[slot], self.namespace.block_size);
        (chunk.sent, chunk.ended) = (None, None);
        let blocks = chunk.len.div_ceil(block_size);
        let command = Command::read(chunk.namespace, chunk.block, blocks as u32);
        let session = self.paths.choose(chunk.namespace)?;
        let queue = self.paths.queue(session.path, size);
        match queue.and_then(|it| it.submit(slot, command, Data::In(blocks * block_size))) {
            Ok(()) => chunk.sent = Some(session),
            Err(error) => self.paths.lose(session.path, error)?,
        }
        Ok(())
    }

    /// Waits until a slot holds its chunk, and returns the path whose slot that is.
    fn finish(&mut self, slot: usize) -> Result<usize, Error> {
        loop {
            let ended = self.settle(slot)?;
            let chunk = &mut self.chunks[slot];
            let (block, count) = (chunk.block, self.paths.count());
            let may_move = count > 1 && chunk.moves < 2 * count + SPARE_MOVES;
            match ended {
                Some((path, status, _)) if status.is_success() => return Ok(path),
                Some((path, status, _)) if ana::is_change(status) && may_move => {
                    chunk.moves += 1;
                    self.paths.expire(path);
                }
                Some((_, status, at))
                    if status.is_retryable() && chunk.retries < self.paths.options.retries =>
                {
                    chunk.retries += 1;
                    let delay = self.paths.controller()?.retry_delay(status);
                    tracing::warn!("block {block}: {status}; trying again in {delay:?}");
                    thread::sleep(delay.saturating_sub(at.elapsed()));
                }
                Some((_, status, _)) => return Err(Error::Read { block, status }),
                None if may_move => chunk.moves += 1,
                None => return Err(Error::NoPath(format!("each fails at block {block}"))),
            }
            self.submit(slot)?;
        }
    }

    /// Waits until a slot's read is no longer in flight. Returns its path, status and time, unless
    /// it was lost with its connection.
    fn settle(&mut self, slot: usize) -> Result<Option<(usize, Status, Instant)>, Error> {
        let mut heard = None;
        while let Some(session) = self.chunks[slot].sent
            && self.paths.is_current(session)
        {
            if let Some((status, at)) = self.chunks[slot].ended {
                return Ok(Some((session.path, status, at)));
            }
            let mut is_idle = true;
            for path in 0..self.paths.count() {
                if self.exchange(path)? {
                    is_idle = false;
                    heard = heard.filter(|_| path != session.path);
                }
            }
            let silence = heard.get_or_insert_with(Instant::now).elapsed();
            let timeout = self.paths.options.timeout;
            if silence >= timeout {
                self.paths.lose(session.path, Error::Timeout(timeout))?;
                continue;
            }
            // A slow origin leaves the admin queue answering, and a dead node does not.
            if silence >= FRESH {
                self.paths.refresh(session.path)?;
            }
            if is_idle {
                self.paths.pause(FRESH.min(timeout - silence))?;
            }
        }
        Ok(None)
    }

    /// Moves one path's reads on. Returns whether anything happened.
    fn exchange(&mut self, path: usize) -> Result<bool, Error> {
        let Some(queue) = self.paths.busy_queue(path) else {
            return Ok(false);
        };
        match queue.exchange() {
            Ok(has_moved) => {
                while let Some(done) = queue.poll() {
                    self.chunks[done.slot].ended = Some((done.completion.status(), Instant::now()));
                }
                Ok(has_moved)
            }
            Err(error) => self.paths.lose(path, error).map(|()| true),
        }
    }
}
