//! One thread's buffers for drive I/O.

use std::cell::Cell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::rc::Rc;

use super::{BLOCK, Region, Shared, crc};

/// Blocks that one word of the free map stands for.
const WORD: usize = u64::BITS as usize;
/// A pool's size is a multiple of this.
pub(super) const GRAIN: usize = WORD * BLOCK;

/// Hands out runs of blocks, lowest address first, so that the same few stay in the CPU's caches.
#[derive(Clone)]
pub struct Pool(Rc<FreeMap>);

struct FreeMap {
    region: Region,
    /// A set bit is a free block.
    words: Box<[Cell<u64>]>,
    /// No word before this one has a free block.
    first: Cell<usize>,
    /// Those of the blocks that are [`Summed`].
    crcs: Box<[Cell<u32>]>,
}

/// A run of blocks that nothing else can touch. It goes back to its pool when dropped.
pub struct Buffer {
    map: Rc<FreeMap>,
    first: u32,
    blocks: u32,
}

/// A buffer that can no longer change, and the CRC of each of its blocks.
pub struct Summed(Buffer);

impl Pool {
    /// A pool of `bytes`, rounded up to 256 KiB.
    pub fn new(bytes: usize) -> io::Result<Self> {
        Region::dense(bytes.next_multiple_of(GRAIN)).map(Self::over)
    }

    /// A pool of a region that nothing else uses.
    pub(super) fn over(region: Region) -> Self {
        Self(Rc::new(FreeMap {
            words: vec![Cell::new(u64::MAX); region.size() / GRAIN].into(),
            first: Cell::new(0),
            crcs: vec![Cell::new(0); region.size() / BLOCK].into(),
            region,
        }))
    }

    pub fn region(&self) -> &Region {
        &self.0.region
    }

    pub fn blocks(&self) -> usize {
        self.0.words.len() * WORD
    }

    /// A buffer that holds whatever its blocks last held, or none while there is no room.
    #[inline]
    pub fn take(&self, blocks: usize) -> Option<Buffer> {
        let map = &self.0;
        while map.words.get(map.first.get())?.get() == 0 {
            map.first.set(map.first.get() + 1);
        }
        let first = match blocks {
            0 => return None,
            1..=WORD => map.find_in_word(blocks)?,
            _ => map.find_words(blocks.div_ceil(WORD))?,
        };
        map.flip(first, blocks);
        Some(Buffer {
            map: Rc::clone(map),
            first: first as u32,
            blocks: blocks as u32,
        })
    }
}

impl FreeMap {
    /// Runs start on a multiple of their rounded-up size, which keeps large gaps whole.
    #[inline]
    fn find_in_word(&self, blocks: usize) -> Option<usize> {
        const STARTS: [u64; 7] = [
            u64::MAX,
            0x5555_5555_5555_5555,
            0x1111_1111_1111_1111,
            0x0101_0101_0101_0101,
            0x0001_0001_0001_0001,
            0x0000_0001_0000_0001,
            1,
        ];
        let order = blocks.next_power_of_two().trailing_zeros();
        (self.first.get()..self.words.len()).find_map(|at| {
            let runs = (0..order).fold(self.words[at].get(), |free, step| {
                free & free >> (1 << step)
            });
            let starts = runs & STARTS[order as usize];
            (starts != 0).then(|| at * WORD + starts.trailing_zeros() as usize)
        })
    }

    fn find_words(&self, count: usize) -> Option<usize> {
        let first = self.first.get();
        let at = self.words[first..]
            .windows(count)
            .position(|words| words.iter().all(|word| word.get() == u64::MAX))?;
        Some((first + at) * WORD)
    }

    #[inline]
    fn flip(&self, mut block: usize, mut blocks: usize) {
        while blocks > 0 {
            let count = blocks.min(WORD);
            let word = &self.words[block / WORD];
            word.set(word.get() ^ (u64::MAX >> (WORD - count)) << (block % WORD));
            block += count;
            blocks -= count;
        }
    }
}

impl Buffer {
    /// The address for a device to read or write while its queue owns this buffer.
    #[inline]
    pub fn address(&self) -> NonNull<[u8]> {
        self.map
            .region
            .range(self.first as usize * BLOCK, self.blocks as usize * BLOCK)
    }

    #[inline]
    pub fn sum(self) -> Summed {
        (self.crcs().iter().zip(crc::of_blocks(&self))).for_each(|(cell, crc)| cell.set(crc));
        Summed(self)
    }

    /// Becomes a copy, with the original's CRCs.
    pub fn copy(mut self, original: &Shared) -> Summed {
        self.copy_from_slice(original);
        (self.crcs().iter().zip(original.crcs())).for_each(|(cell, crc)| cell.set(crc));
        Summed(self)
    }

    #[inline]
    fn crcs(&self) -> &[Cell<u32>] {
        &self.map.crcs[self.first as usize..][..self.blocks as usize]
    }
}

impl Summed {
    #[inline]
    pub fn crcs(&self) -> impl Iterator<Item = u32> {
        self.0.crcs().iter().map(Cell::get)
    }
}

impl Deref for Summed {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the free map gives these blocks to this buffer alone, and `map` keeps them mapped.
        unsafe { self.address().as_ref() }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the buffer is borrowed exclusively.
        unsafe { self.address().as_mut() }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        let first = self.first as usize;
        self.map.flip(first, self.blocks as usize);
        self.map.first.set(self.map.first.get().min(first / WORD));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_never_overlap_and_all_come_back() {
        let pool = Pool::new(4 << 20).unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let mut held: Vec<(Buffer, u64)> = Vec::new();
        let mut taken = 0;
        for stamp in 0..20_000u64 {
            let largest = 1 << random.u32(0..=8);
            let blocks = random.usize(1..=largest);
            if let Some(mut buffer) = pool.take(blocks) {
                assert_eq!(buffer.len(), blocks * BLOCK);
                buffer
                    .chunks_mut(BLOCK)
                    .for_each(|b| b[..8].copy_from_slice(&stamp.to_le_bytes()));
                held.push((buffer, stamp));
                taken += 1;
            } else {
                let (buffer, stamp) = held.swap_remove(random.usize(..held.len()));
                assert!(
                    buffer
                        .chunks(BLOCK)
                        .all(|block| block[..8] == stamp.to_le_bytes())
                );
            }
        }
        assert!(taken > 5_000);
        held.clear();
        assert!(pool.take(pool.blocks()).is_some());
    }
}
