//! Written bytes, until the origin has them: in slots that the cache lends, on two drives.
//!
//! Each write is appended to a segment, which is a slot and its copy, and nothing is overwritten.
//! A segment goes back to the cache once no piece refers to it and the journal says so. So files that
//! trickle, such as logs, fill segments of their own: else each line could keep a whole one.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::lock;
use crate::buffer::{BLOCK, SLOT_BLOCKS};
use crate::cache::{Cache, Loan, Mark, NoLoan};

pub const SEGMENT_BYTES: u64 = (SLOT_BLOCKS * BLOCK) as u64;

/// A write of fewer blocks is small.
const SMALL: u64 = 64;

#[derive(Debug, Default)]
struct Segments {
    live: HashMap<u64, Weak<Segment>>,
    /// The slots of those that have ended.
    retired: Vec<Arc<Loan>>,
}

#[derive(Debug)]
struct Segment {
    number: u64,
    /// Some may be on drives that have failed.
    copies: Mutex<Vec<Arc<Loan>>>,
    /// Each write that is under way has a clone.
    writes: Arc<()>,
    all: Arc<Mutex<Segments>>,
}

impl Segment {
    fn copies(&self) -> Vec<Arc<Loan>> {
        lock(&self.copies).clone()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let mut all = lock(&self.all);
        all.live.remove(&self.number);
        all.retired.append(&mut lock(&self.copies));
    }
}

/// Part of one write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Piece {
    segment: u64,
    /// Where the whole write lies in the segment, its length and its CRC-32C.
    block: u16,
    bytes: u32,
    crc: u32,
    /// The part of the write that this is.
    skip: u32,
    length: u32,
    /// None only while the journal is read. The second part counts pieces.
    #[serde(skip)]
    hold: Option<(Arc<Segment>, Arc<()>)>,
}

impl Piece {
    pub fn length(&self) -> u64 {
        self.length.into()
    }

    pub fn slice(&self, range: Range<u64>) -> Self {
        Self {
            skip: self.skip + range.start as u32,
            length: (range.end - range.start) as u32,
            ..self.clone()
        }
    }

    fn copies(&self) -> Vec<Arc<Loan>> {
        (self.hold.as_ref()).map_or(Vec::new(), |(segment, _)| segment.copies())
    }
}

pub enum Refusal {
    Full,
    NoDrives,
    /// Another try gets other slots.
    Failed(std::io::Error),
}

/// Which of the open segments a write goes to.
#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Bulk,
    Trickle,
}

/// The last write to an open file.
#[derive(Clone, Copy)]
pub struct Pace {
    lane: Lane,
    is_small: bool,
    /// What [`Head::blocks`] was after it.
    end: u64,
}

struct Head {
    /// For each lane, the segment that is being filled, and its first free block.
    open: [Option<(Arc<Segment>, usize)>; 2],
    /// Counts the blocks of all writes.
    blocks: u64,
    next_number: u64,
}

pub struct Spool {
    cache: Arc<Cache>,
    account: String,
    borrower: u64,
    head: Mutex<Head>,
    segments: Arc<Mutex<Segments>>,
    pieces: Arc<()>,
    most_pieces: usize,
}

impl Spool {
    /// No segment from `first_number` on may ever have been borrowed.
    pub fn new(
        cache: &Arc<Cache>,
        account: &str,
        borrower: u64,
        first_number: u64,
        most_pieces: usize,
    ) -> Self {
        Self {
            cache: Arc::clone(cache),
            account: account.into(),
            borrower,
            head: Mutex::new(Head {
                open: [None, None],
                blocks: 0,
                next_number: first_number,
            }),
            segments: Arc::default(),
            pieces: Arc::default(),
            most_pieces,
        }
    }

    /// Joins the journal's pieces to the slots on the drives. Returns how many found none.
    pub fn recover<'a>(&self, pieces: impl Iterator<Item = &'a mut Piece>) -> usize {
        let mut found = HashMap::<_, Vec<_>>::new();
        for loan in self.cache.claim_loans(self.borrower) {
            found.entry(loan.mark.number).or_default().push(loan);
        }
        let segments = found.into_iter().map(|(n, it)| (n, self.segment(n, it)));
        let segments: HashMap<_, _> = segments.collect();
        let mut missing = 0;
        for piece in pieces {
            let segment = segments.get(&piece.segment);
            missing += usize::from(segment.is_none());
            piece.hold = segment.map(|it| (Arc::clone(it), Arc::clone(&self.pieces)));
        }
        missing
    }

    /// A file trickles once others write much between two small writes of its own, and for as long
    /// as its writes stay small.
    pub fn lane(&self, pace: &mut Option<Pace>, bytes: usize) -> Lane {
        let (mut head, blocks) = (lock(&self.head), bytes.div_ceil(BLOCK) as u64);
        let is_small = blocks < SMALL;
        let lane = match pace.filter(|last| last.is_small && is_small) {
            Some(last) if head.blocks - last.end >= SMALL => Lane::Trickle,
            last => last.map_or(Lane::Bulk, |last| last.lane),
        };
        head.blocks += blocks;
        let end = head.blocks;
        *pace = Some(Pace {
            lane,
            is_small,
            end,
        });
        lane
    }

    /// Writes from one byte up to an extent to every copy. It does not flush.
    pub async fn store(&self, lane: Lane, bytes: &[u8]) -> Result<Piece, Refusal> {
        let (segment, block, _write) = self.reserve(lane, bytes.len().div_ceil(BLOCK))?;
        if let Err(error) = self.cache.write_lent(&segment.copies(), block, bytes).await {
            lock(&self.head).open[lane as usize].take_if(|(open, _)| Arc::ptr_eq(open, &segment));
            return Err(Refusal::Failed(error));
        }
        Ok(Piece {
            segment: segment.number,
            block,
            bytes: bytes.len() as u32,
            crc: crc_fast::crc32_iscsi(bytes),
            skip: 0,
            length: bytes.len() as u32,
            hold: Some((segment, Arc::clone(&self.pieces))),
        })
    }

    /// The piece's bytes, from the first copy that passes its checksum.
    pub async fn load(&self, piece: &Piece) -> Option<Bytes> {
        let mut copies = piece.copies();
        if piece.segment % 2 == 1 {
            copies.reverse();
        }
        copies.sort_by_key(|copy| !self.cache.is_sound(copy));
        let length = piece.bytes as usize;
        let wanted = piece.skip as usize..(piece.skip + piece.length) as usize;
        for copy in &copies {
            let blocks = length.div_ceil(BLOCK) as u16;
            match self.cache.read_lent(copy, piece.block, blocks).await {
                Ok(data) if crc_fast::crc32_iscsi(&data[..length]) == piece.crc => {
                    return Some(Bytes::from(data).slice(wanted));
                }
                Ok(_) => self.cache.report_lent(copy, &"it fails its checksum"),
                Err(error) => self.cache.report_lent(copy, &error),
            }
        }
        None
    }

    /// Whether a drive that works holds it.
    pub fn holds(&self, piece: &Piece) -> bool {
        (piece.copies().iter()).any(|copy| self.cache.is_sound(copy))
    }

    /// Gives each segment that is on only one working drive a second copy. Returns how many got
    /// one, and how many could not yet.
    pub async fn mirror(&self) -> (usize, usize) {
        let live = {
            // Any segment that is borrowed after this is on drives that work now.
            let _head = lock(&self.head);
            Vec::from_iter(lock(&self.segments).live.values().cloned())
        };
        let (mut copied, mut left) = (0, 0);
        for segment in live.iter().filter_map(Weak::upgrade) {
            tokio::task::consume_budget().await;
            let mut sound = segment.copies();
            sound.retain(|copy| self.cache.is_sound(copy));
            let [only] = &sound[..] else { continue };
            // It gets no new write, as it has a copy that is not sound or is from an earlier start.
            let is_quiet = {
                let _head = lock(&self.head);
                Arc::strong_count(&segment.writes) == 1
            };
            let copy = match is_quiet {
                true => self.cache.copy_lent(&self.account, only).await,
                false => None,
            };
            match copy {
                Some(Ok(copy)) => {
                    lock(&segment.copies).push(copy);
                    copied += 1;
                }
                _ => left += 1,
            }
        }
        (copied, left)
    }

    /// Lets go of each open segment in which nothing is needed.
    pub fn rest(&self) {
        for open in &mut lock(&self.head).open {
            open.take_if(|(open, _)| Arc::strong_count(open) == 1);
        }
    }

    /// Whether it has as many pieces as its memory allows.
    pub fn is_crowded(&self) -> bool {
        Arc::strong_count(&self.pieces) > self.most_pieces
    }

    pub fn has_retired(&self) -> bool {
        !lock(&self.segments).retired.is_empty()
    }

    /// Gives back the slots that nothing needs, if `save` succeeds in making that durable.
    pub fn release<T, E>(&self, save: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let mut retired = std::mem::take(&mut lock(&self.segments).retired);
        let outcome = save();
        if outcome.is_err() {
            lock(&self.segments).retired.append(&mut retired);
        } else if !retired.is_empty() {
            (retired.into_iter()).for_each(|loan| self.cache.give_back(loan));
            // Drives work in order, so the slots can be borrowed again after this.
            self.cache.flush_lent();
        }
        outcome
    }

    fn segment(&self, number: u64, copies: Vec<Arc<Loan>>) -> Arc<Segment> {
        let segment = Arc::new(Segment {
            number,
            copies: copies.into(),
            writes: Arc::default(),
            all: Arc::clone(&self.segments),
        });
        (lock(&self.segments).live).insert(number, Arc::downgrade(&segment));
        segment
    }

    fn reserve(&self, lane: Lane, blocks: usize) -> Result<(Arc<Segment>, u16, Arc<()>), Refusal> {
        if self.is_crowded() {
            return Err(Refusal::Full);
        }
        let mut head = lock(&self.head);
        let usable = head.open[lane as usize].take().filter(|(open, used)| {
            used + blocks <= SLOT_BLOCKS && open.copies().iter().all(|it| self.cache.is_sound(it))
        });
        let (segment, used) = match usable {
            Some(open) => open,
            None => {
                let (borrower, number) = (self.borrower, head.next_number);
                let copies = match self.cache.borrow(&self.account, Mark { borrower, number }) {
                    Ok(copies) => copies,
                    Err(NoLoan::Full) => return Err(Refusal::Full),
                    Err(NoLoan::NoDrives) => return Err(Refusal::NoDrives),
                };
                head.next_number += 1;
                (self.segment(number, copies), 0)
            }
        };
        head.open[lane as usize] = Some((Arc::clone(&segment), used + blocks));
        let write = Arc::clone(&segment.writes);
        Ok((segment, used as u16, write))
    }
}
