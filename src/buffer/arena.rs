//! Memory that one thread fills, every core reads, and that is reused a slot at a time.
//!
//! A slot is appended to and never overwritten within a generation. It moves to a new generation
//! only when nobody holds it. Reactors hold a slot through counts of their own ([`Pins`]), so a
//! hit writes to no cache line that another core writes. Other threads use a shared count.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use super::{BLOCK, Region, Table, crc};

pub const SLOT_BLOCKS: usize = 1024;

/// Set in a slot's generation while a thread checks whether it can be reused.
const RETIRING: u64 = 1 << 63;
/// A core's count for a slot holds its pins in the low half and its uses so far in the high half.
const ONE_USE: u64 = 1 << 32;

pub struct Arena {
    /// Slots go round these in turn, so that what is filled in order spreads over all of them.
    shares: Vec<Region>,
    generations: Table<AtomicU64>,
    holders: Table<AtomicU32>,
    /// Those of published blocks, which reach other threads as the blocks do.
    crcs: Table<[AtomicU32; SLOT_BLOCKS]>,
    cores: Vec<CoreCounts>,
}

struct CoreCounts {
    counts: Table<AtomicU64>,
    taken: AtomicBool,
}

/// Some blocks of one generation of a slot. It holds nothing, so it may be out of date.
///
/// Spans come from [`Reservation::publish`], and may be narrowed but never widened.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub generation: u64,
    pub slot: u32,
    pub first: u16,
    pub blocks: u16,
}

impl Span {
    /// These blocks of the span. Panics if they do not lie inside it.
    #[inline]
    pub fn narrow(self, blocks: Range<u16>) -> Self {
        assert!(blocks.start <= blocks.end && blocks.end <= self.blocks);
        Self {
            first: self.first + blocks.start,
            blocks: blocks.end - blocks.start,
            ..self
        }
    }
}

impl Arena {
    /// An arena with memory of its own.
    #[cfg(any(test, feature = "internals"))]
    pub fn new(slots: usize, cores: usize) -> io::Result<Arc<Self>> {
        let region = Region::dense(slots.saturating_mul(SLOT_BLOCKS * BLOCK))?;
        Self::over(vec![region], slots, cores)
    }

    /// An arena in regions that nothing else uses.
    pub(super) fn over(shares: Vec<Region>, slots: usize, cores: usize) -> io::Result<Arc<Self>> {
        let core = |_| {
            Ok(CoreCounts {
                counts: Table::new(slots)?,
                taken: AtomicBool::new(false),
            })
        };
        Ok(Arc::new(Self {
            shares,
            generations: Table::new(slots)?,
            holders: Table::new(slots)?,
            crcs: Table::new(slots)?,
            cores: (0..cores).map(core).collect::<io::Result<_>>()?,
        }))
    }

    pub fn slots(&self) -> usize {
        self.generations.len()
    }

    /// Whether the span's slot has not been reused yet.
    pub fn is_current(&self, span: Span) -> bool {
        self.generations[span.slot as usize].load(Relaxed) & !RETIRING == span.generation
    }

    /// A number that changes whenever a reactor reads from the slot.
    pub fn uses(&self, slot: usize) -> u64 {
        self.cores
            .iter()
            .map(|core| core.counts[slot].load(Relaxed) / ONE_USE)
            .sum()
    }

    /// Starts the slot's next generation, unless it is held. That ends every span in it.
    pub fn reuse(self: &Arc<Self>, slot: usize) -> Option<Appender> {
        let generation = &self.generations[slot];
        let old = generation.load(Relaxed) & !RETIRING;
        if self.is_held(slot) {
            return None;
        }
        generation
            .compare_exchange(old, old | RETIRING, SeqCst, Relaxed)
            .ok()?;
        // Readers announce themselves and then look at the generation, and this does the
        // reverse, so at least one side sees the other.
        fence(SeqCst);
        if self.is_held(slot) {
            generation.store(old, Release);
            return None;
        }
        let empty = Span {
            generation: old + 1,
            slot: slot as u32,
            first: 0,
            blocks: 0,
        };
        let rest = Shared::count(
            self,
            Span {
                blocks: SLOT_BLOCKS as u16,
                ..empty
            },
        );
        generation.store(old + 1, Release);
        Some(Appender(rest))
    }

    fn is_held(&self, slot: usize) -> bool {
        self.holders[slot].load(Acquire) != 0
            || self
                .cores
                .iter()
                .any(|core| core.counts[slot].load(Acquire) % ONE_USE != 0)
    }

    /// Holds the span for any thread, unless its slot has been reused. Not for reactors: it waits.
    pub fn hold(self: &Arc<Self>, span: Span) -> Option<Shared> {
        let shared = Shared::count(self, span);
        fence(SeqCst);
        loop {
            match self.generations[span.slot as usize].load(Acquire) {
                now if now == span.generation => return Some(shared),
                now if now == span.generation | RETIRING => std::thread::yield_now(),
                _ => return None,
            }
        }
    }

    /// One core's counts. They can be taken once, since only one thread may write them.
    pub fn pins(self: &Arc<Self>, core: usize) -> Option<Pins> {
        let taken = self.cores.get(core)?.taken.swap(true, SeqCst);
        (!taken).then(|| {
            Pins(Rc::new(Core {
                arena: Arc::clone(self),
                core,
            }))
        })
    }

    #[inline]
    fn crcs(&self, span: Span) -> &[AtomicU32] {
        &self.crcs[span.slot as usize][span.first.into()..][..span.blocks.into()]
    }

    #[inline]
    fn address(&self, span: Span) -> NonNull<[u8]> {
        let (share, slot) = match self.shares.len() as u32 {
            1 => (0, span.slot),
            shares => (span.slot % shares, span.slot / shares),
        };
        let block = slot as usize * SLOT_BLOCKS + span.first as usize;
        self.shares[share as usize].range(block * BLOCK, span.blocks as usize * BLOCK)
    }
}

/// The part of a slot that is still unwritten.
pub struct Appender(Shared);

impl Appender {
    pub fn slot(&self) -> usize {
        self.0.span.slot as usize
    }

    /// The next `blocks` of the slot, if it has that many left.
    pub fn reserve(&mut self, blocks: u16) -> Option<Reservation> {
        let rest = self.0.span;
        if blocks > rest.blocks {
            return None;
        }
        self.0.span = rest.narrow(blocks..rest.blocks);
        Some(Reservation(Shared::count(
            &self.0.arena,
            rest.narrow(0..blocks),
        )))
    }
}

/// Blocks that only their holder can reach, until it publishes them.
pub struct Reservation(Shared);

impl Reservation {
    pub fn publish(self) -> Shared {
        let cells = self.0.arena.crcs(self.0.span).iter();
        (cells.zip(crc::of_blocks(&self))).for_each(|(cell, crc)| cell.store(crc, Relaxed));
        self.0
    }

    /// Publishes a copy, with the original's CRCs: new ones would vouch for a block that went bad.
    pub fn publish_copy(mut self, original: &Shared) -> Shared {
        self.copy_from_slice(original);
        let cells = self.0.arena.crcs(self.0.span).iter();
        (cells.zip(original.crcs())).for_each(|(cell, crc)| cell.store(crc, Relaxed));
        self.0
    }
}

impl Deref for Reservation {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Reservation {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the appender gave these blocks out once, and no span names them yet.
        unsafe { self.0.address().as_mut() }
    }
}

/// Published blocks, held for any thread.
pub struct Shared {
    arena: Arc<Arena>,
    span: Span,
}

impl Shared {
    fn count(arena: &Arc<Arena>, span: Span) -> Self {
        arena.holders[span.slot as usize].fetch_add(1, SeqCst);
        Self {
            arena: Arc::clone(arena),
            span,
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }

    /// Each block's, as it was published.
    pub fn crcs(&self) -> impl Iterator<Item = u32> {
        self.arena.crcs(self.span).iter().map(|it| it.load(Relaxed))
    }

    /// Another hold, on these blocks of this one.
    pub fn narrow(&self, blocks: Range<u16>) -> Self {
        Self::count(&self.arena, self.span.narrow(blocks))
    }

    /// Grows to cover `next` too, if that begins where this ends.
    pub fn join(&mut self, next: &Self) -> bool {
        let (mine, theirs) = (self.span, next.span);
        let adjacent = Arc::ptr_eq(&self.arena, &next.arena)
            && (mine.slot, mine.first + mine.blocks) == (theirs.slot, theirs.first);
        if adjacent {
            self.span.blocks += theirs.blocks;
        }
        adjacent
    }

    /// The address for a device to read while its queue owns this hold.
    pub fn address(&self) -> NonNull<[u8]> {
        self.arena.address(self.span)
    }
}

impl Clone for Shared {
    fn clone(&self) -> Self {
        Self::count(&self.arena, self.span)
    }
}

impl Deref for Shared {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: published blocks do not change until their slot is reused, which this prevents.
        unsafe { self.address().as_ref() }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.arena.holders[self.span.slot as usize].fetch_sub(1, Release);
    }
}

/// One core's way to hold slots.
pub struct Pins(Rc<Core>);

struct Core {
    arena: Arc<Arena>,
    core: usize,
}

impl Core {
    #[inline]
    fn count(&self, slot: u32) -> &AtomicU64 {
        &self.arena.cores[self.core].counts[slot as usize]
    }
}

impl Pins {
    /// Holds the span, unless its slot has been reused or may be about to be.
    #[inline]
    pub fn pin(&self, span: Span) -> Option<Pinned> {
        let generation = &self.0.arena.generations[span.slot as usize];
        // An old span must not count as a use of what has replaced it.
        if generation.load(Relaxed) != span.generation {
            return None;
        }
        let count = self.0.count(span.slot);
        let before = count.load(Relaxed);
        count.store(before.wrapping_add(ONE_USE + 1), Relaxed);
        if before.is_multiple_of(ONE_USE) {
            // Pairs with the fence in `reuse`. Later pins shelter behind the first.
            fence(SeqCst);
        }
        let pinned = Pinned {
            core: Rc::clone(&self.0),
            span,
        };
        (generation.load(Acquire) == span.generation).then_some(pinned)
    }
}

/// Published blocks, held for one core.
pub struct Pinned {
    core: Rc<Core>,
    span: Span,
}

impl Pinned {
    /// Each block's, as it was published.
    #[inline]
    pub fn crcs(&self) -> impl Iterator<Item = u32> {
        let cells = self.core.arena.crcs(self.span);
        cells.iter().map(|it| it.load(Relaxed))
    }
}

impl Deref for Pinned {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: published blocks do not change until their slot is reused, which this prevents.
        unsafe { self.core.arena.address(self.span).as_ref() }
    }
}

impl Drop for Pinned {
    #[inline]
    fn drop(&mut self) {
        let count = self.core.count(self.span.slot);
        count.store(count.load(Relaxed) - 1, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    fn fill(arena: &Arc<Arena>, byte: u8) -> Option<Span> {
        let mut reservation = arena.reuse(0)?.reserve(1)?;
        reservation.fill(byte);
        Some(reservation.publish().span())
    }

    #[test]
    fn a_held_slot_is_not_reused_and_a_reused_one_cannot_be_held() {
        let arena = Arena::new(1, 1).unwrap();
        let pins = arena.pins(0).unwrap();
        let span = fill(&arena, 1).unwrap();

        let pinned = pins.pin(span).unwrap();
        assert!(arena.reuse(0).is_none());
        drop(pinned);
        let shared = arena.hold(span).unwrap();
        assert!(arena.reuse(0).is_none());
        drop(shared);

        fill(&arena, 2).unwrap();
        assert!(pins.pin(span).is_none() && arena.hold(span).is_none());
    }

    #[test]
    fn blocks_keep_the_crcs_that_they_were_published_with() {
        let arena = Arena::new(2, 1).unwrap();
        let mut appender = arena.reuse(1).unwrap();
        appender.reserve(3).unwrap().publish();
        let mut reservation = appender.reserve(4).unwrap();
        fastrand::Rng::with_seed(1).fill(&mut reservation);
        let right = Vec::from_iter(reservation.chunks(BLOCK).map(crc_fast::crc32_iscsi));
        let shared = reservation.publish();
        // SAFETY: nothing refers to these bytes. It stands for memory that goes bad.
        unsafe { shared.address().as_mut()[BLOCK] ^= 1 };
        assert_eq!(Vec::from_iter(shared.crcs()), right);
        let pinned = arena.pins(0).unwrap().pin(shared.span().narrow(1..3));
        assert_eq!(Vec::from_iter(pinned.unwrap().crcs()), right[1..3]);

        let copy = appender.reserve(4).unwrap().publish_copy(&shared);
        assert!(copy[..] == shared[..] && copy.crcs().eq(right.clone()));
        let buffer = crate::buffer::Pool::new(4 * BLOCK).unwrap().take(4);
        let copy = buffer.unwrap().copy(&shared);
        assert!(copy[..] == shared[..] && copy.crcs().eq(right));
    }

    #[test]
    fn pinned_bytes_stay_while_another_thread_tries_to_reuse_them() {
        let arena = Arena::new(1, 1).unwrap();
        let latest = Mutex::new((fill(&arena, 0).unwrap(), 0));
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in (1..=u8::MAX).cycle().take_while(|_| !done.load(Relaxed)) {
                    if let Some(span) = fill(&arena, byte) {
                        *latest.lock().unwrap() = (span, byte);
                        std::thread::yield_now();
                    }
                }
            });
            let pins = arena.pins(0).unwrap();
            let wrong = std::iter::repeat_with(|| *latest.lock().unwrap())
                .filter_map(|(span, byte)| Some(pins.pin(span)?[..] != [byte; BLOCK]))
                .take(100_000)
                .filter(|&wrong| wrong)
                .count();
            done.store(true, Relaxed);
            assert_eq!(wrong, 0);
        });
    }
}
