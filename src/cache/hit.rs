//! A hit on one extent: finding it, reading it from its drive, and verifying it.

use std::io;
use std::sync::Arc;

use super::account::Accounts;
use super::checksum;
use super::extent::Key;
use super::fill::Damage;
use super::promote::SAMPLE_BLOCKS;
use super::read::{Data, LocalVolume, Part, Reading, State};
use super::status::Counters;
use super::{Cache, CoreState, Store, format};
use crate::buffer::{Buffer, Pins, Pool};
use crate::drive::{Completion, Queues, Request, Transfer};

/// In a request's tag, below the part's number: it reads the checksums and not the data.
const SUMS: u64 = 1;

pub(super) struct Hits {
    store: Arc<Store>,
    state: Arc<CoreState>,
    core: usize,
    pins: Pins,
    pool: Pool,
    pub queues: Queues,
    /// Blocks read from drives since one was noted for promotion.
    unsampled: u32,
}

impl Hits {
    pub fn new(cache: &Cache, core: usize, pool: Pool) -> io::Result<Self> {
        let store = Arc::clone(&cache.store);
        let pins = store.ram.pins(core).ok_or(io::ErrorKind::AlreadyExists)?;
        let drives: Vec<_> = store
            .array
            .bays()
            .iter()
            .map(|bay| Arc::clone(&bay.drive))
            .collect();
        let queues = Queues::new(&drives, &pool)?;
        Ok(Self {
            store,
            state: Arc::clone(&cache.cores[core]),
            core,
            pins,
            pool,
            queues,
            unsampled: 0,
        })
    }

    pub fn counters(&self) -> &Counters {
        &self.state.counters
    }

    pub fn accounts(&self) -> &Accounts {
        &self.store.accounts
    }

    #[inline]
    pub fn count_read(&self, volume: &LocalVolume) {
        volume.count_read(&self.state, &self.store.accounts);
    }

    /// Has the CPU start on the index entries that a look-up of this key will want. Returns false
    /// if there are too few for that to pay.
    #[inline]
    pub fn expect(&self, key: Key) -> bool {
        let Store { ram, array, .. } = &*self.store;
        (self.store.has_ram_tier && ram.expect(key))
            | (!array.bays().is_empty() && array.expect(key))
    }

    /// Makes a wanted part ready or located, if it is cached.
    #[inline]
    pub fn look_up(&self, part: &mut Part) {
        let Some(key) = part.extent.map(|extent| extent.key()) else {
            return;
        };
        let in_memory = || {
            let pinned = self
                .store
                .ram
                .pin(&self.pins, key, part.first, part.blocks)?;
            self.counters().ram_hits.add(1);
            Some(State::Ready(Data::Pinned(pinned)))
        };
        let on_drive = || {
            let place = self
                .store
                .array
                .find(key)
                .filter(|place| part.first + part.blocks <= place.blocks)?;
            Some(State::Located {
                place,
                reread_sums: false,
            })
        };
        let found = match self.store.has_ram_tier {
            true => in_memory().or_else(on_drive),
            false => on_drive().or_else(in_memory),
        };
        part.state = found.unwrap_or(State::Wanted);
    }

    /// Gives a located part its buffers. Returns false if there are none to give.
    #[inline]
    pub fn equip(&self, part: &mut Part) -> bool {
        let State::Located { place, reread_sums } = part.state else {
            return true;
        };
        let needs_sums = reread_sums || !self.store.array.checksums(place).is_loaded();
        let data = self.pool.take(part.blocks.into());
        let sums = needs_sums.then(|| self.pool.take(1)).flatten();
        let equipped = data.is_some() && sums.is_some() == needs_sums;
        if equipped {
            part.state = State::Reading(Reading {
                place,
                in_flight: 0,
                data,
                sums,
                error: None,
            });
        }
        equipped
    }

    pub fn unequip(part: &mut Part) {
        if let State::Reading(Reading { place, sums, .. }) = &part.state {
            part.state = State::Located {
                place: *place,
                reread_sums: sums.is_some(),
            };
        }
    }

    /// Queues an equipped part's reads, and returns how many there are.
    #[inline]
    pub fn launch(&mut self, key: u32, part: &mut Part) -> u32 {
        let State::Reading(reading) = &mut part.state else {
            return 0;
        };
        let (place, tag) = (reading.place, u64::from(key) << 1);
        let mut push = |buffer, block, tag| {
            self.queues.push(Request {
                drive: place.drive,
                block,
                transfer: Transfer::Read(buffer),
                tag,
            });
            reading.in_flight += 1;
        };
        if let Some(sums) = reading.sums.take() {
            self.state.counters.checksum_reads.add(1);
            push(sums, format::checksum_block(place.slot), tag | SUMS);
        }
        if let Some(data) = reading.data.take() {
            push(
                data,
                format::data_block(place.slot, place.first + part.first),
                tag,
            );
        }
        reading.in_flight.into()
    }

    /// The number of the part that a completion belongs to.
    #[inline]
    pub fn part_of(completion: &Completion) -> usize {
        (completion.request.tag >> 1) as usize
    }

    #[inline]
    pub fn complete(&mut self, part: &mut Part, completion: Completion) {
        let State::Reading(reading) = &mut part.state else {
            return;
        };
        let is_sums = completion.request.tag & SUMS != 0;
        match completion.into_read() {
            Ok(buffer) if is_sums => reading.sums = Some(buffer),
            Ok(buffer) => reading.data = Some(buffer),
            Err(error) => reading.error = Some(error),
        }
        reading.in_flight -= 1;
        if reading.in_flight == 0 {
            part.state = self.verify(reading, part.first);
            if matches!(part.state, State::Ready(_)) {
                self.sample(part);
            }
        }
    }

    /// Decides what a part's finished reads are worth.
    #[inline]
    fn verify(&self, reading: &mut Reading, first: u16) -> State {
        let (array, place) = (&self.store.array, reading.place);
        if !array.is_current(place) {
            // The slot was evicted, and may have been overwritten, while it was being read.
            return State::Wanted;
        }
        if let Some(error) = reading.error.take() {
            return State::Damaged(place, Damage::Unreadable(error));
        }
        let Some(data) = reading.data.take().map(Buffer::sum) else {
            return State::Wanted;
        };

        let (line, at) = (array.checksums(place), place.first + first);
        let actual = array.owner(place).checksums(first, data.crcs());
        if let Some(page) = &reading.sums {
            if !actual
                .zip(checksum::stored(page, at))
                .all(|(actual, stored)| actual == stored)
            {
                self.counters().checksum_errors.add(1);
                return State::Damaged(place, Damage::Checksum);
            }
            line.load(page);
        } else if !actual
            .zip(line.sums(at))
            .all(|(actual, cached)| actual == cached)
        {
            return State::Located {
                place,
                reread_sums: true,
            };
        }
        array.note_read(self.core, place);
        self.counters().drive_hits.add(1);
        self.counters().read_bytes[place.drive.0 as usize].add(data.len() as u64);
        State::Ready(Data::Read(data))
    }

    #[inline]
    fn sample(&mut self, part: &Part) {
        self.unsampled += u32::from(part.blocks);
        if self.unsampled >= SAMPLE_BLOCKS {
            self.unsampled = 0;
            if let (true, Some(extent)) = (self.store.has_ram_tier, part.extent) {
                let _ = self.state.samples.push(extent.key());
            }
        }
    }
}
