//! The checksum of each block on a drive, and the cache of those checksums in memory.
//!
//! A block's checksum is the CRC-32C of its bytes, XORed with a hash of whose bytes they are: the
//! drive's ID, the content ID and the block's position in its extent. So a block that is intact
//! but old, misplaced or from another drive fails just as a damaged one does. Part of the format.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::extent::ContentId;
use crate::buffer::{BLOCK, SLOT_BLOCKS, Table};

/// Whose bytes some blocks are.
#[derive(Clone, Copy)]
pub struct Owner {
    pub drive_id: u64,
    pub content: ContentId,
}

impl Owner {
    /// The checksums of blocks with these CRCs, from block `first` of the extent.
    #[inline]
    pub fn checksums(
        self,
        first: u16,
        crcs: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = u32> {
        let seed = mix(self.drive_id ^ mix(self.content.0));
        (crcs.zip(u64::from(first)..)).map(move |(crc, at)| crc ^ mix(seed.wrapping_add(at)) as u32)
    }
}

/// The finaliser of SplitMix64: every bit of the input affects every bit of the output.
#[inline]
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

/// The checksums in a slot's checksum block, from that of its block `first`.
#[inline]
pub fn stored(page: &[u8], first: u16) -> impl Iterator<Item = u32> {
    page.as_chunks()
        .0
        .iter()
        .skip(first.into())
        .map(|&bytes| u32::from_le_bytes(bytes))
}

/// Slots' checksum blocks, direct-mapped and shared by all cores.
///
/// Nothing orders its reads and writes, and nothing needs to: a checksum that is stale or
/// another slot's does not match, and the reader then asks the drive.
pub struct ChecksumCache {
    /// Which slot each line was last loaded from. Only a hint.
    tags: Table<AtomicU64>,
    lines: Table<[AtomicU32; SLOT_BLOCKS]>,
}

/// Where the cache keeps one slot's checksums.
pub struct Line<'a> {
    wanted: u64,
    tag: &'a AtomicU64,
    sums: &'a [AtomicU32; SLOT_BLOCKS],
}

impl ChecksumCache {
    pub fn new(bytes: u64, slots: u64) -> io::Result<Self> {
        let lines = (bytes / (BLOCK as u64 + 8)).min(slots).max(1) as usize;
        Ok(Self {
            tags: Table::new(lines)?,
            lines: Table::new(lines)?,
        })
    }

    /// The line for the slot that holds `owner`'s bytes, with slots numbered across all drives.
    #[inline]
    pub fn line(&self, slot: u64, owner: Owner) -> Line<'_> {
        let at = slot as usize % self.tags.len();
        let wanted = owner.drive_id ^ owner.content.sequence();
        Line {
            wanted,
            tag: &self.tags[at],
            sums: &self.lines[at],
        }
    }
}

impl Line<'_> {
    #[inline]
    pub fn is_loaded(&self) -> bool {
        self.tag.load(Relaxed) == self.wanted
    }

    /// The checksums from that of the slot's block `first`.
    #[inline]
    pub fn sums(&self, first: u16) -> impl Iterator<Item = u32> {
        self.sums
            .iter()
            .skip(first.into())
            .map(|sum| sum.load(Relaxed))
    }

    pub fn load(&self, page: &[u8]) {
        for (sum, value) in self.sums.iter().zip(stored(page, 0)) {
            sum.store(value, Relaxed);
        }
        self.tag.store(self.wanted, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_covers_the_bytes_and_whose_they_are() {
        let sum = |drive_id, content, at, data: &[u8]| {
            Owner {
                drive_id,
                content: ContentId(content),
            }
            .checksums(at, crate::buffer::crc::of_blocks(data))
            .next()
            .unwrap()
        };
        let mut flipped = [7; BLOCK];
        flipped[BLOCK - 1] ^= 1;
        let right = sum(1, 2, 3, &[7; BLOCK]);
        assert_ne!(sum(1, 2, 3, &flipped), right);
        assert_ne!(sum(9, 2, 3, &[7; BLOCK]), right);
        assert_ne!(sum(1, 9, 3, &[7; BLOCK]), right);
        assert_ne!(sum(1, 2, 9, &[7; BLOCK]), right);
        assert_ne!(sum(1, 3, 2, &[7; BLOCK]), right);
    }
}
