//! One core's way into the cache. A hit runs here from start to end: no lock, no allocation, no
//! copy, and no write that another core sees.
//!
//! A read goes in rounds. Each looks up the parts that it lacks, then either asks the filler for
//! those that are nowhere, or reads the rest from the drives. A read that waits for an origin
//! holds none of the shared memory, and all such reads together hold only part of the buffers.

use std::collections::VecDeque;
use std::io;
use std::mem::replace;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use slab::Slab;

use super::extent::{EXTENT_BLOCKS, Extent};
use super::fill::{Answer, Filler, Mailbox, Miss, PATIENCE};
use super::hit::Hits;
use super::read::{Data, END, LocalVolume, Part, Progress, Read, State};
use super::{Cache, Run};
use crate::buffer::{BLOCK, CoreMemory, Pool, Zeros, crc};
use crate::origin;

/// The longest read: 1 MiB.
pub const MAX_READ_BLOCKS: u32 = 256;
/// Reads, and parts of reads, that a core has at once. Callers wait beyond that.
const READS: usize = 8192;
const PARTS: usize = 3 * READS;
/// Reads that wait for origins may take half of each. See `Read::weight`.
const WAITING_WEIGHT: u32 = PARTS as u32 / 2;
/// Blocks verified in one poll, and so sent together. Fewer make more and slower system calls.
const POLL_BLOCKS: u32 = 512;

/// A read that has been started and not finished. Give it back with [`Reader::finish`].
#[derive(Debug)]
#[must_use]
pub struct ReadId(u32);

pub struct Reader {
    hits: Hits,
    filler: Filler,
    mailbox: Arc<Mailbox>,
    reads: Slab<Read>,
    parts: Slab<Part>,
    /// Reads that the next poll looks up, all together.
    fresh: VecDeque<u32>,
    events: VecDeque<u32>,
    /// Reads that wait for buffers, in order, so that small ones cannot starve a large one.
    starved: VecDeque<u32>,
    waiting_weight: u32,
    started: u64,
    /// The only buffers that waiting reads may hold.
    kept: Pool,
    zeros: Zeros,
}

impl Reader {
    /// The reader for one core, made on that core's thread. `waker` is woken when a miss returns.
    pub fn new(cache: &Cache, core: usize, waker: Waker) -> io::Result<Self> {
        let memory = cache.memory.take_core(core);
        let CoreMemory { pool, kept, zeros } = memory.ok_or(io::ErrorKind::AlreadyExists)?;
        Ok(Self {
            hits: Hits::new(cache, core, pool)?,
            kept,
            filler: cache.filler.clone(),
            mailbox: Arc::new(Mailbox {
                answers: Default::default(),
                waker,
            }),
            reads: Slab::with_capacity(READS),
            parts: Slab::with_capacity(PARTS),
            fresh: VecDeque::with_capacity(READS),
            events: VecDeque::with_capacity(READS),
            starved: VecDeque::with_capacity(READS),
            waiting_weight: 0,
            started: 0,
            zeros,
        })
    }

    /// Whether a read can be started now.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.reads.len() < READS && self.parts.len() + MAX_READ_BLOCKS as usize <= PARTS
    }

    /// Starts reading up to [`MAX_READ_BLOCKS`] that lie inside the volume. Its events carry `tag`,
    /// and come after a [`Self::poll`].
    #[inline]
    pub fn start(&mut self, volume: &LocalVolume, block: u64, blocks: u32, tag: u64) -> ReadId {
        let id = self.reads.vacant_key() as u32;
        let (mut first_part, mut last_part, mut parts) = (END, END, 0);
        let (mut at, end) = (block, block + u64::from(blocks));
        let mut is_refused = false;
        while at < end {
            let (extent, first, available) = match volume.locate(at) {
                Run::Zeros { blocks } => (None, 0, blocks),
                Run::Refused => {
                    is_refused = true;
                    break;
                }
                Run::Object { member, first } => {
                    let extent = Extent {
                        member,
                        number: first / EXTENT_BLOCKS,
                    };
                    let first = first % EXTENT_BLOCKS;
                    (Some(extent), first, u64::from(extent.blocks()) - first)
                }
            };
            let (first, blocks) = (first as u16, available.min(end - at) as u16);
            let state = if extent.is_some() {
                State::Wanted
            } else {
                State::Ready(Data::Zeros)
            };
            let part = self.parts.insert(Part {
                read: id,
                next: END,
                extent,
                first,
                blocks,
                state,
            }) as u32;
            match replace(&mut last_part, part) {
                END => first_part = part,
                previous => self.parts[previous as usize].next = part,
            }
            parts += 1;
            at += u64::from(blocks);
        }
        self.reads.insert(Read {
            volume: volume.clone(),
            tag,
            block,
            first_part,
            parts,
            outstanding: 1,
            news: None,
            in_starved: false,
            has_ended: false,
            abandoned: false,
            deadline: None,
            has_missed: false,
        });
        self.started += 1;
        self.hits.count_read(volume);
        if is_refused {
            self.tell(id, Progress::Lost);
        }
        self.fresh.push_back(id);
        ReadId(id)
    }

    /// Moves reads along. Returns whether anything happened, or may happen with no wake-up.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let mut progress = false;
        while let Some(&id) = self.starved.front()
            && (self.reads[id as usize].abandoned || self.try_round(id, true))
        {
            self.starved.pop_front();
            self.reads[id as usize].in_starved = false;
            self.free_if_unused(id);
            progress = true;
        }
        progress |= !self.fresh.is_empty();
        self.look_up_fresh();
        self.hits.queues.submit();
        let mut verified = 0;
        while verified < POLL_BLOCKS
            && let Some(completion) = self.hits.queues.poll()
        {
            let part = &mut self.parts[Hits::part_of(&completion)];
            verified += u32::from(part.blocks);
            let id = part.read;
            self.hits.complete(part, completion);
            self.came_back(id);
            progress = true;
        }
        while let Some((ticket, waited, answer)) = self.mailbox.answers.pop() {
            self.take_answer(ticket, waited, answer);
            progress = true;
        }
        progress || self.hits.queues.needs_polling()
    }

    /// The next read that has news, by its tag.
    #[inline]
    pub fn next_event(&mut self) -> Option<(u64, Progress)> {
        loop {
            let id = self.events.pop_front()?;
            let read = &mut self.reads[id as usize];
            match read.news.take() {
                Some(news) if !read.abandoned => return Some((read.tag, news)),
                _ => self.free_if_unused(id),
            }
        }
    }

    /// The bytes of a read that is ready, in order. They lie in the regions of [`Cache::memory`].
    #[inline]
    pub fn bytes(&self, id: &ReadId) -> impl Iterator<Item = &[u8]> {
        self.data(id).map(|(data, blocks)| match data {
            Data::Zeros => &self.zeros[..blocks * BLOCK],
            Data::Pinned(bytes) => bytes,
            Data::Fetched(bytes) => bytes,
            Data::Read(bytes) | Data::Kept(bytes) => bytes,
        })
    }

    /// The CRC-32C of all of [`Self::bytes`], found without reading them.
    #[inline]
    pub fn crc(&self, id: &ReadId) -> u32 {
        self.data(id).fold(0, |sum, (data, blocks)| match data {
            Data::Zeros => std::iter::repeat_n(crc::OF_ZEROS, blocks).fold(sum, crc::append),
            Data::Pinned(bytes) => bytes.crcs().fold(sum, crc::append),
            Data::Fetched(bytes) => bytes.crcs().fold(sum, crc::append),
            Data::Read(bytes) | Data::Kept(bytes) => bytes.crcs().fold(sum, crc::append),
        })
    }

    /// What each part of a read that is ready holds, and how many blocks.
    #[inline]
    fn data(&self, id: &ReadId) -> impl Iterator<Item = (&Data, usize)> {
        let part = |key: u32| self.parts.get(key as usize);
        let first = part(self.reads[id.0 as usize].first_part);
        std::iter::successors(first, move |it| part(it.next)).map_while(|part| match &part.state {
            State::Ready(data) => Some((data, part.blocks.into())),
            _ => None,
        })
    }

    /// Whether a read has waited for an origin. One that prefetch had the bytes for has not.
    #[inline]
    pub fn has_missed(&self, id: &ReadId) -> bool {
        self.reads[id.0 as usize].has_missed
    }

    /// Whether a read begins in what the node holds itself, which is a volume's metadata.
    #[inline]
    pub fn is_local(&self, id: &ReadId) -> bool {
        let read = &self.reads[id.0 as usize];
        let first = self.parts.get(read.first_part as usize);
        first.is_some_and(|part| part.is_local(&read.volume))
    }

    /// The requests that it has on the drives.
    #[inline]
    pub fn drive_depth(&self) -> usize {
        self.hits.queues.depth()
    }

    /// Lets go of a read, ready or not. There are no more events for it.
    #[inline]
    pub fn finish(&mut self, id: ReadId) {
        self.reads[id.0 as usize].abandoned = true;
        self.free_if_unused(id.0);
    }

    /// For how long the volume's origin has been failing.
    #[cold]
    pub fn outage(&self, volume: &LocalVolume) -> Duration {
        let account = self.hits.accounts().named(volume.dataset());
        account.pace.outage().unwrap_or_default()
    }

    /// How many reads have been started.
    #[inline]
    pub fn started(&self) -> u64 {
        self.started
    }

    /// Becomes readable when a drive has finished something.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.hits.queues.wake_fd()
    }

    /// Only in a loop this short does the CPU wait for several index entries at once.
    #[inline]
    fn look_up_fresh(&mut self) {
        for &id in &self.fresh {
            let first = self.parts.get(self.reads[id as usize].first_part as usize);
            if let Some(extent) = first.and_then(|part| part.extent.as_ref())
                && !self.hits.expect(extent.key())
            {
                break;
            }
        }
        while let Some(id) = self.fresh.pop_front() {
            self.came_back(id);
        }
    }

    /// Starts a read's next round, or queues it for buffers. Nothing of it is outstanding.
    #[inline]
    fn advance(&mut self, id: u32) {
        if !self.try_round(id, self.starved.is_empty()) {
            self.reads[id as usize].in_starved = true;
            self.starved.push_back(id);
        }
    }

    /// Returns false if the round needs buffers and gets none.
    #[inline]
    fn try_round(&mut self, id: u32, may_take_buffers: bool) -> bool {
        let (mut missing, mut located) = (false, false);
        for_each_part(&mut self.parts, &self.reads[id as usize], |_, part| {
            if matches!(part.state, State::Wanted) {
                self.hits.look_up(part);
            }
            missing |= matches!(part.state, State::Wanted | State::Damaged(..));
            located |= matches!(part.state, State::Located { .. });
        });
        if missing {
            self.fetch(id);
        } else if !located {
            self.tell(id, Progress::Ready);
        } else if !(may_take_buffers && self.read_drives(id)) {
            self.shed(id);
            return false;
        }
        true
    }

    /// Reads every located part, or none if there are not buffers for all.
    #[inline]
    fn read_drives(&mut self, id: u32) -> bool {
        let read = &mut self.reads[id as usize];
        let mut has_buffers = true;
        for_each_part(&mut self.parts, read, |_, part| {
            has_buffers = has_buffers && self.hits.equip(part)
        });
        let mut started = 0;
        for_each_part(&mut self.parts, read, |key, part| match has_buffers {
            true => started += self.hits.launch(key, part),
            false => Hits::unequip(part),
        });
        read.outstanding = started;
        has_buffers
    }

    /// Asks the filler for the parts that are missing.
    #[cold]
    fn fetch(&mut self, id: u32) {
        let read = &mut self.reads[id as usize];
        let is_first_miss = read.deadline.is_none();
        if is_first_miss && self.waiting_weight + read.weight() > WAITING_WEIGHT {
            return self.tell(id, Progress::Busy);
        }
        let deadline = *read
            .deadline
            .get_or_insert_with(|| Instant::now() + PATIENCE);
        if is_first_miss {
            self.waiting_weight += read.weight();
        } else if deadline <= Instant::now() {
            return self.tell(id, Progress::Unavailable);
        }

        let (mut asked, mut block) = (0, read.block);
        for_each_part(&mut self.parts, read, |ticket, part| {
            let at = block.saturating_sub(part.first.into());
            block += u64::from(part.blocks);
            let (Some(extent), State::Wanted | State::Damaged(..)) = (part.extent, &part.state)
            else {
                return;
            };
            let bad_copy = match replace(&mut part.state, State::Fetching) {
                State::Damaged(place, damage) => Some((place, damage)),
                _ => None,
            };
            let (volume, mailbox) = (Arc::clone(&read.volume), Arc::clone(&self.mailbox));
            let from_start = part.first == 0;
            self.filler.send(Miss {
                volume,
                extent,
                at,
                from_start,
                bad_copy,
                deadline,
                mailbox,
                ticket,
                waits: false,
            });
            asked += 1;
        });
        read.outstanding = asked;
        self.hits.counters().misses.add(asked.into());
        self.shed(id);
        if is_first_miss {
            self.tell(id, Progress::Missed);
        }
    }

    #[cold]
    fn take_answer(&mut self, ticket: u32, waited: bool, answer: Answer) {
        let part = &mut self.parts[ticket as usize];
        let id = part.read;
        let read = &mut self.reads[id as usize];
        read.has_missed |= waited && !part.is_local(&read.volume);
        part.state = State::Wanted;
        match answer {
            Answer::Here(extent) => {
                let data = extent.narrow(part.first..part.first + part.blocks);
                part.state = State::Ready(Data::Fetched(data));
                if self.reads[id as usize].outstanding > 1 {
                    part.shed(&self.kept);
                }
            }
            Answer::Cached => {}
            Answer::Failed(origin::Error::Transient(_)) => self.tell(id, Progress::Unavailable),
            Answer::Failed(origin::Error::Permanent(_)) => self.tell(id, Progress::Lost),
        }
        self.came_back(id);
    }

    /// Makes a read that has to wait let go of what others may need.
    #[cold]
    fn shed(&mut self, id: u32) {
        for_each_part(&mut self.parts, &self.reads[id as usize], |_, part| {
            part.shed(&self.kept)
        });
    }

    #[inline]
    fn came_back(&mut self, id: u32) {
        let read = &mut self.reads[id as usize];
        read.outstanding -= 1;
        if read.abandoned {
            self.free_if_unused(id);
        } else if read.outstanding == 0 && !read.has_ended {
            self.advance(id);
        }
    }

    #[inline]
    fn tell(&mut self, id: u32, news: Progress) {
        let read = &mut self.reads[id as usize];
        if !read.has_ended {
            read.has_ended = news != Progress::Missed;
            if read.news.replace(news).is_none() {
                self.events.push_back(id);
            }
        }
    }

    #[inline]
    fn free_if_unused(&mut self, id: u32) {
        let read = &self.reads[id as usize];
        if !read.abandoned || read.outstanding > 0 || read.news.is_some() || read.in_starved {
            return;
        }
        let read = self.reads.remove(id as usize);
        if read.deadline.is_some() {
            self.waiting_weight -= read.weight();
        }
        let mut next = read.first_part;
        while let Some(part) = self.parts.try_remove(next as usize) {
            next = part.next;
        }
    }
}

#[inline]
fn for_each_part(parts: &mut Slab<Part>, read: &Read, mut visit: impl FnMut(u32, &mut Part)) {
    let mut key = read.first_part;
    while let Some(part) = parts.get_mut(key as usize) {
        visit(key, part);
        key = part.next;
    }
}
