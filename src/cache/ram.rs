//! Extents in memory. Every fetched one passes through the rotating area, which is all the slots
//! that no dataset keeps.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use super::account::Account;
use super::extent::Key;
use super::index::Index;
use super::lock;
use super::space::{Intent, Lane, Medium, SLOT_BYTES, Space};
use crate::buffer::{Appender, Arena, BLOCK, Pinned, Pins, Reservation, SLOT_BLOCKS, Shared, Span};

/// An extent from a drive displaces only what nobody has read for this long, so that a working
/// set larger than the tier does not churn it.
const IDLE: Duration = Duration::from_secs(10);
/// How many slots a promotion looks at before it gives up.
const PROMOTION_SWEEP: usize = 64;

/// How much an extent needs its place in the rotating area.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// A reader is waiting for it.
    Fill,
    /// A reader is expected, so it must outlast what has been read already.
    Prefetch,
    /// It is on a drive already.
    Promotion,
}

/// Why an extent cannot be kept in memory.
pub enum NoRoom {
    Refused,
    /// For the moment, every slot that it could take is held.
    Held,
}

pub struct RamTier {
    arena: Arc<Arena>,
    index: Index<Span>,
    space: Mutex<Space<Slots>>,
    /// How many slots were kept when the last one was taken.
    kept: AtomicU32,
}

/// Reuses the rotating slots in turn, and passes over those that were read since it last came by.
pub struct Slots {
    arena: Arc<Arena>,
    /// Keeps the index within its size however small the extents are.
    extents_per_slot: usize,
    rotating: VecDeque<u32>,
    /// The slot being filled for each lane, and for the rotating area under None.
    open: HashMap<Option<Lane>, Appender>,
    uses: Vec<SlotUse>,
}

#[derive(Clone, Default)]
struct SlotUse {
    blocks: usize,
    extents: usize,
    uses: u64,
    /// It holds prefetched extents, and has not been passed over yet.
    is_awaited: bool,
    /// When `uses` was last seen to have changed. None for a slot that was never filled.
    since: Option<Instant>,
}

impl RamTier {
    /// Datasets may keep up to `kept_bytes` of the arena.
    pub fn new(arena: Arc<Arena>, index_bytes: u64, kept_bytes: u64) -> io::Result<Self> {
        let count = arena.slots();
        let index = Index::new(index_bytes)?;
        let slots = Slots {
            arena: Arc::clone(&arena),
            extents_per_slot: (index.capacity() / count).max(1),
            rotating: (0..count as u32).collect(),
            open: HashMap::new(),
            uses: vec![SlotUse::default(); count],
        };
        let capacity = (kept_bytes / SLOT_BYTES).min(count.saturating_sub(2) as u64);
        // One more than its slots can take, so that it is always they that run out.
        let extent_limit = capacity * slots.extents_per_slot as u64 + 1;
        Ok(Self {
            space: Mutex::new(Space::new(slots, capacity as u32, extent_limit)),
            kept: AtomicU32::new(0),
            arena,
            index,
        })
    }

    pub fn pins(&self, core: usize) -> Option<Pins> {
        self.arena.pins(core)
    }

    /// See [`Index::expect`].
    #[inline]
    pub fn expect(&self, key: Key) -> bool {
        self.index.expect(key)
    }

    /// Holds some blocks of an extent, for a reactor.
    #[inline]
    pub fn pin(&self, pins: &Pins, key: Key, first: u16, blocks: u16) -> Option<Pinned> {
        let span = self
            .index
            .get(key)
            .filter(|span| first + blocks <= span.blocks)?;
        pins.pin(span.narrow(first..first + blocks))
    }

    /// Holds an extent, for any other thread.
    pub fn hold(&self, key: Key) -> Option<Shared> {
        self.hold_span(self.index.get_settled(key)?)
    }

    pub fn hold_span(&self, span: Span) -> Option<Shared> {
        self.arena.hold(span)
    }

    pub fn is_current(&self, span: Span) -> bool {
        self.arena.is_current(span)
    }

    pub fn contains(&self, key: Key) -> bool {
        (self.index.get_settled(key)).is_some_and(|span| self.is_current(span))
    }

    /// Whether the extent is kept here as this intent needs.
    pub fn confirm(&self, key: Key, intent: Intent) -> bool {
        self.index.get_settled(key).is_some_and(|span| {
            let mut space = self.space();
            self.is_current(span) && space.confirm(span.slot, intent)
        })
    }

    /// See [`Space::adopt`].
    pub fn adopt(&self, key: Key, account: &Arc<Account>) {
        if let Some(span) = self.index.get_settled(key) {
            let mut space = self.space();
            if self.is_current(span) {
                space.adopt(span.slot, account);
            }
        }
    }

    /// Room in the rotating area, or none while every slot that it could take is held.
    pub fn reserve(&self, blocks: u16, need: Need) -> Option<Reservation> {
        let slots = &mut self.space().medium;
        loop {
            if let Some((slot, reservation)) = slots.append(None, blocks) {
                slots.uses[slot as usize].is_awaited |= need == Need::Prefetch;
                return Some(reservation);
            }
            if need != Need::Promotion {
                // Its hold could be the one thing that keeps every slot from being reused.
                slots.open.remove(&None);
            }
            let appender = slots.sweep(need)?;
            slots.rotating.push_back(appender.slot() as u32);
            slots.open.insert(None, appender);
        }
    }

    /// Room in a slot that the dataset keeps.
    pub fn reserve_kept(
        &self,
        blocks: u16,
        account: &Arc<Account>,
        intent: Intent,
    ) -> Result<Reservation, NoRoom> {
        let mut space = self.space();
        let lane = Some(space.lane(account, intent, blocks));
        loop {
            if let Some((slot, reservation)) = space.medium.append(lane, blocks) {
                space.add(slot, blocks, intent);
                return Ok(reservation);
            }
            if !space.make_room(account, intent, true) {
                return Err(NoRoom::Refused);
            }
            let appender = space.medium.sweep(Need::Fill).ok_or(NoRoom::Held)?;
            space.occupy(appender.slot() as u32, account, intent);
            space.medium.open.insert(lane, appender);
            self.kept.store(space.used_slots(), Relaxed);
        }
    }

    /// Has an extent kept here and findable. It is copied unless it lies where it may stay.
    pub fn keep(
        &self,
        key: Key,
        data: &Shared,
        account: &Arc<Account>,
        intent: Intent,
    ) -> Result<Shared, NoRoom> {
        let Span { slot, blocks, .. } = data.span();
        let mut kept = data.clone();
        if !self.space().confirm(slot, intent) {
            kept = (self.reserve_kept(blocks, account, intent)?).publish_copy(data);
            self.space().subtract(slot, blocks);
        }
        self.insert(key, &kept);
        Ok(kept)
    }

    /// Makes an extent findable.
    pub fn insert(&self, key: Key, data: &Shared) {
        // If the index has no room, those who wait for the extent and the drives still get it.
        (self.index).insert(key, data.span(), |span| self.is_current(span));
    }

    pub fn size_bytes(&self) -> u64 {
        self.arena.slots() as u64 * SLOT_BYTES
    }

    pub fn rotating_blocks(&self) -> u64 {
        (self.arena.slots() as u64 - u64::from(self.kept.load(Relaxed))) * SLOT_BLOCKS as u64
    }

    pub fn used_bytes(&self) -> u64 {
        let slots = &self.space().medium.uses;
        slots.iter().map(|slot| (slot.blocks * BLOCK) as u64).sum()
    }

    pub fn space(&self) -> MutexGuard<'_, Space<Slots>> {
        lock(&self.space)
    }
}

impl Slots {
    /// Room in a lane's open slot, if it has one with room.
    fn append(&mut self, lane: Option<Lane>, blocks: u16) -> Option<(u32, Reservation)> {
        let open = self.open.get_mut(&lane)?;
        let slot = &mut self.uses[open.slot()];
        let reservation =
            (slot.extents < self.extents_per_slot).then(|| open.reserve(blocks))??;
        slot.extents += 1;
        slot.blocks += usize::from(blocks);
        Some((open.slot() as u32, reservation))
    }

    /// Takes a slot out of the rotating area, and empties it.
    fn sweep(&mut self, need: Need) -> Option<Appender> {
        let (now, count) = (Instant::now(), self.rotating.len());
        let (steps, rest) = match need {
            Need::Fill | Need::Prefetch => (2 * count, Duration::ZERO),
            Need::Promotion => (count.min(PROMOTION_SWEEP), IDLE),
        };
        for step in 0..steps {
            let at = self.rotating.pop_front()?;
            // On its second lap a fill takes any slot that is not held.
            let is_spared = step < count
                && (self.take_read(at) | std::mem::take(&mut self.uses[at as usize].is_awaited));
            let slot = &mut self.uses[at as usize];
            if is_spared {
                slot.since = Some(now);
            } else if slot.since.is_none_or(|since| now - since >= rest)
                && let Some(appender) = self.arena.reuse(at as usize)
            {
                *slot = SlotUse {
                    uses: self.arena.uses(at as usize),
                    since: Some(now),
                    ..SlotUse::default()
                };
                return Some(appender);
            }
            self.rotating.push_back(at);
        }
        None
    }
}

impl Medium for Slots {
    fn take_read(&mut self, slot: u32) -> bool {
        let uses = self.arena.uses(slot as usize);
        std::mem::replace(&mut self.uses[slot as usize].uses, uses) != uses
    }

    fn release(&mut self, slot: u32) {
        self.open.retain(|_, open| open.slot() != slot as usize);
        self.take_read(slot);
        self.rotating.push_front(slot);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fills a whole slot with the extents `4 * slot..4 * slot + 4`.
    fn fill(ram: &RamTier, slot: u128, need: Need) -> Option<()> {
        (4 * slot..4 * slot + 4).try_for_each(|key| {
            ram.insert(Key(key), &ram.reserve(256, need)?.publish());
            Some(())
        })
    }

    fn full_tier() -> (RamTier, Pins) {
        let ram = RamTier::new(Arena::new(3, 1).unwrap(), 1 << 20, 0).unwrap();
        (0..3).for_each(|slot| fill(&ram, slot, Need::Fill).unwrap());
        let pins = ram.pins(0).unwrap();
        (ram, pins)
    }

    #[test]
    fn what_is_being_read_outlasts_what_is_not() {
        let (ram, pins) = full_tier();
        for slot in 3..20 {
            ram.pin(&pins, Key(0), 0, 1).unwrap();
            fill(&ram, slot, Need::Fill).unwrap();
        }
        assert!(ram.contains(Key(0)) && !ram.contains(Key(4)));
    }

    #[test]
    fn a_fill_waits_only_while_every_slot_is_held() {
        let (ram, pins) = full_tier();
        let mut held: Vec<_> = [0, 4, 8]
            .map(|key| ram.pin(&pins, Key(key), 0, 1).unwrap())
            .into();
        assert!(fill(&ram, 3, Need::Fill).is_none());
        held.pop();
        assert!(fill(&ram, 3, Need::Fill).is_some());
    }

    #[test]
    fn a_promotion_displaces_nothing_recent() {
        let (ram, _pins) = full_tier();
        assert!(fill(&ram, 3, Need::Promotion).is_none());
        assert!((0..12).all(|key| ram.contains(Key(key))));
    }
}
