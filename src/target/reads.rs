//! The reads of one I/O queue, from their arrival until a transport has sent their bytes.
//!
//! It decides when each may start, so that no queue takes more than its share of a core's
//! buffers, and turns the cache's outcomes into NVMe statuses.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use super::QueuePair;
use super::limits::WINDOW_BLOCKS;
use super::meter::{Meter, QueueMeter, Stamp};
use crate::cache::{LocalVolume, Progress, ReadId, Reader};
use crate::nvme::Status;

/// How long an outage has lasted when hosts are asked for the second and third retry delays.
const LONGER_DELAY_AFTER: [Duration; 2] = [Duration::from_secs(15), Duration::from_secs(45)];
/// How long a miss that had to wait for room may take in all. The cache starts its own clock only
/// when it takes the miss, and Linux resets the controller at 30 s.
const DEFERRED_PATIENCE: Duration = Duration::from_secs(22);

/// Finds a read again when the cache has news of it.
#[derive(Clone, Copy, Debug)]
pub struct Tag {
    /// The transport's number for the queue.
    pub queue: u32,
    pub read: u16,
}

impl From<Tag> for u64 {
    #[inline]
    fn from(tag: Tag) -> Self {
        u64::from(tag.queue) << 16 | u64::from(tag.read)
    }
}

impl From<u64> for Tag {
    #[inline]
    fn from(word: u64) -> Self {
        Self {
            queue: (word >> 16) as u32,
            read: word as u16,
        }
    }
}

/// A read command that the controller model has checked.
#[derive(Clone, Copy)]
pub struct Request {
    pub cid: u16,
    pub namespace: usize,
    pub block: u64,
    pub blocks: u32,
}

struct Entry {
    request: Request,
    stage: Stage,
    /// When to give up on it, if it has ever been deferred.
    due: Option<Instant>,
    stamp: Stamp,
}

enum Stage {
    /// In `pending` or `deferred`.
    Idle,
    /// It counts against the window.
    Started(ReadId),
    /// It waits for an origin, and does not count, so that hits can pass it.
    Missed(ReadId),
    /// In `ready`, and it counts.
    Ready(ReadId),
    /// The transport has it, and it counts.
    Sending,
}

/// A read whose bytes the transport is sending. It goes back through [`Reads::sent`].
#[must_use]
pub struct Sending {
    pub request: Request,
    pub bytes: ReadId,
    key: u16,
}

#[derive(Default)]
pub struct Reads {
    /// None for a queue that may not read.
    volume: Option<LocalVolume>,
    entries: Slab<Entry>,
    pending: VecDeque<u16>,
    /// How many have joined `pending` since the last start.
    arrivals: usize,
    /// Misses that the core had no room for. They are tried again at the next tick.
    deferred: Vec<u16>,
    /// No entry that waits for an origin is due before this.
    next_due: Option<Instant>,
    ready: VecDeque<u16>,
    window_used: u32,
    /// When a miss first went unanswered, if none has been answered since.
    outage: Option<Instant>,
    /// Every I/O queue has one.
    meter: Option<Box<QueueMeter>>,
}

impl Reads {
    /// Room for `depth` reads, so that none of them allocates.
    pub fn new(queue: &QueuePair, depth: usize, meter: &Arc<Meter>) -> Self {
        let meter = queue.account().map(|it| QueueMeter::new(meter, it));
        Self {
            volume: LocalVolume::among(queue.namespaces()),
            meter: meter.map(Box::new),
            entries: Slab::with_capacity(depth),
            pending: VecDeque::with_capacity(depth),
            ready: VecDeque::with_capacity(depth),
            arrivals: 0,
            deferred: Vec::new(),
            next_due: None,
            window_used: 0,
            outage: None,
        }
    }

    /// How many have arrived and not been sent.
    #[inline]
    pub fn outstanding(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn push(&mut self, request: Request) {
        let Some(meter) = &mut self.meter else { return };
        let key = self.entries.insert(Entry {
            stamp: meter.arrive(request.namespace, request.block, request.blocks),
            request,
            stage: Stage::Idle,
            due: None,
        });
        self.pending.push_back(key as u16);
        self.arrivals += 1;
    }

    /// Whether [`Self::start`] has something to do, given room in the reader.
    #[inline]
    pub fn can_start(&self) -> bool {
        !self.pending.is_empty() && self.window_used < WINDOW_BLOCKS
    }

    /// Starts as many as the window and the reader have room for.
    #[inline]
    pub fn start(&mut self, reader: &mut Reader, queue: u32) {
        let Some(volume) = &mut self.volume else {
            return;
        };
        for &key in (self.pending.iter().rev()).take(std::mem::take(&mut self.arrivals)) {
            let request = &self.entries[key.into()].request;
            if !volume.select(request.namespace).expect(request.block) {
                break;
            }
        }
        while self.window_used < WINDOW_BLOCKS
            && reader.has_room()
            && let Some(key) = self.pending.pop_front()
        {
            let Entry { request, stage, .. } = &mut self.entries[key.into()];
            let tag = Tag { queue, read: key }.into();
            let volume = volume.select(request.namespace);
            *stage = Stage::Started(reader.start(volume, request.block, request.blocks, tag));
            self.window_used += request.blocks;
        }
    }

    /// Takes the cache's news of a read. If that ends it, returns its command ID and status.
    #[inline]
    pub fn hear(
        &mut self,
        key: u16,
        news: Progress,
        reader: &mut Reader,
        now: Instant,
    ) -> Option<(u16, Status)> {
        let Entry {
            request,
            stage,
            due,
            stamp,
        } = &mut self.entries[key.into()];
        let (meter, volume) = (self.meter.as_ref()?, self.volume.as_mut()?);
        let (id, missed) = match std::mem::replace(stage, Stage::Idle) {
            Stage::Started(id) => (id, false),
            Stage::Missed(id) => (id, true),
            other => {
                *stage = other;
                return None;
            }
        };
        if !missed {
            self.window_used -= request.blocks;
        }
        let status = match news {
            Progress::Ready => {
                meter.ready(stamp, due.is_some() || reader.has_missed(&id));
                *stage = Stage::Ready(id);
                self.window_used += request.blocks;
                self.ready.push_back(key);
                self.outage.take_if(|_| missed);
                return None;
            }
            Progress::Missed => {
                meter.wait(stamp);
                *stage = Stage::Missed(id);
                self.next_due = self.next_due.into_iter().chain(*due).min();
                return None;
            }
            Progress::Busy if now < *due.get_or_insert(now + DEFERRED_PATIENCE) => {
                meter.wait(stamp);
                reader.finish(id);
                self.deferred.push(key);
                return None;
            }
            Progress::Busy | Progress::Unavailable => {
                // A host has one timer for all its retries, so its queues must agree on the delay.
                let outage = reader.outage(volume.select(request.namespace));
                let outage = outage.max(now - *self.outage.get_or_insert(now));
                let delay = 1 + LONGER_DELAY_AFTER
                    .iter()
                    .filter(|&&after| outage >= after)
                    .count();
                // Linux with NVMe multipath, the default, retries a path error without counting.
                Status::INTERNAL_PATH_ERROR.with_retry_delay(delay as u8)
            }
            Progress::Lost => Status::UNRECOVERED_READ_ERROR.with_do_not_retry(),
        };
        reader.finish(id);
        meter.fail();
        Some((self.remove(key).cid, status))
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The read that has been ready for longest.
    #[inline]
    pub fn next_ready(&mut self, reader: &Reader) -> Option<Sending> {
        let key = self.ready.pop_front()?;
        let entry = &mut self.entries[key.into()];
        let Stage::Ready(bytes) = std::mem::replace(&mut entry.stage, Stage::Sending) else {
            return None;
        };
        let (meter, request) = (self.meter.as_ref()?, entry.request);
        meter.answer(&entry.stamp, request.blocks, reader.is_local(&bytes));
        Some(Sending {
            request,
            bytes,
            key,
        })
    }

    #[inline]
    pub fn sent(&mut self, sending: Sending, reader: &mut Reader) {
        reader.finish(sending.bytes);
        self.window_used -= self.remove(sending.key).blocks;
    }

    /// Says whether the transport has replies that its socket or NIC will not take.
    #[inline]
    pub fn set_stalled(&mut self, is_stalled: bool) {
        if let Some(meter) = &mut self.meter {
            meter.set_stalled(is_stalled);
        }
    }

    #[inline]
    fn remove(&mut self, key: u16) -> Request {
        let Entry { request, stamp, .. } = self.entries.remove(key.into());
        if let Some(meter) = &self.meter {
            meter.leave(stamp);
        }
        request
    }

    pub fn retry_deferred(&mut self) {
        self.pending.extend(self.deferred.drain(..));
    }

    /// The misses that have waited too long. Give each [`Progress::Unavailable`] as its news.
    pub fn overdue(&mut self, now: Instant) -> Vec<u16> {
        if self.next_due.is_none_or(|due| now < due) {
            return Vec::new();
        }
        let waiting = self.entries.iter().filter_map(|(key, entry)| {
            let due = entry
                .due
                .filter(|_| matches!(entry.stage, Stage::Missed(_)))?;
            Some((key as u16, due))
        });
        let (overdue, rest): (Vec<_>, Vec<_>) = waiting.partition(|&(_, due)| due <= now);
        self.next_due = rest.into_iter().map(|(_, due)| due).min();
        overdue.into_iter().map(|(key, _)| key).collect()
    }

    /// Gives back all that its reads hold in the cache. They start over when next started.
    pub fn release(&mut self, reader: &mut Reader) {
        self.ready.clear();
        for (key, Entry { request, stage, .. }) in &mut self.entries {
            match std::mem::replace(stage, Stage::Idle) {
                Stage::Started(id) | Stage::Ready(id) => {
                    self.window_used -= request.blocks;
                    reader.finish(id);
                }
                Stage::Missed(id) => reader.finish(id),
                other => {
                    *stage = other;
                    continue;
                }
            }
            self.pending.push_front(key as u16);
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        if let Some(meter) = &self.meter {
            self.entries.drain().for_each(|it| meter.leave(it.stamp));
        }
    }
}
