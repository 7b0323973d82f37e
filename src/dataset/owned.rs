//! Which of a dataset's bytes this node owns, and so fetches before anybody asks for them.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::Dataset;
use super::erofs::BLOCK;
use crate::cache::{Member, ObjectIndex, Run};

/// The most chunks in a row that prefetch passes over. An owner of one shard in 128 meets a longer
/// run of others' small files once in 3,000 times.
const HOPS: usize = 1024;

pub struct Owned {
    /// From namespace 1 on.
    namespaces: Vec<AtomicBool>,
    /// The blocks that objects take on the others.
    foreign_blocks: AtomicU64,
}

impl Owned {
    pub fn all(namespaces: u32) -> Self {
        Self {
            namespaces: (0..namespaces).map(|_| AtomicBool::new(true)).collect(),
            foreign_blocks: AtomicU64::new(0),
        }
    }

    fn has(&self, namespace: usize) -> bool {
        self.namespaces[namespace].load(Relaxed)
    }
}

impl Dataset {
    /// Says which namespaces this node owns, from namespace 1 on. At first it owns them all.
    ///
    /// Prefetch follows at once, and preloads from their next plan. Any read is still served.
    pub fn set_owned(&self, owned: &[bool]) {
        let flags = &self.owned.namespaces;
        for (flag, &is_owned) in flags.iter().zip(owned) {
            flag.store(is_owned, Relaxed);
        }
        let foreign = (0..flags.len()).filter(|&at| !self.owned.has(at));
        let blocks = foreign.map(|at| self.object_blocks(at)).sum();
        self.owned.foreign_blocks.store(blocks, Relaxed);
    }

    /// The part of [`Self::bytes`] that it owns. An estimate for extra devices that are not shards.
    pub fn owned_bytes(&self) -> u64 {
        if let Some(shards) = &self.shards {
            let owned = (0..shards.stripe.shards as usize).filter(|&at| self.owned.has(at + 1));
            return owned.map(|at| shards.bytes(at)).sum();
        }
        let all = self.manifest.header.data_blocks.get();
        let owned = u128::from(all.saturating_sub(self.unowned_blocks()));
        (u128::from(self.bytes()) * owned / u128::from(all.max(1))) as u64
    }

    /// How many bytes it owns of one of [`Self::members`]. Quick for an object of any size.
    pub fn owned_part(&self, member: &Member, size: u64) -> u64 {
        if self.unowned_blocks() == 0 {
            return size;
        }
        let owned = |(device, blocks): (usize, u64)| self.owned.has(device + 1).then_some(blocks);
        let blocks: u64 = if let Some(shards) = &self.shards {
            let parts = shards
                .stripe
                .parts(shards.home(member.index), member.blocks);
            parts.filter_map(owned).sum()
        } else {
            let start = self.table.start(member.index.0 as usize);
            let end = start + member.blocks;
            let on = |span: &Range<u64>| end.min(span.end).saturating_sub(start.max(span.start));
            let parts = self.devices.iter().map(on).enumerate();
            parts.filter_map(owned).sum()
        };
        let padding = match self.owns_block(member.index, member.blocks - 1) {
            true => member.blocks * BLOCK as u64 - size,
            false => 0,
        };
        (blocks * BLOCK as u64).saturating_sub(padding)
    }

    pub(super) fn unowned_blocks(&self) -> u64 {
        self.owned.foreign_blocks.load(Relaxed)
    }

    /// Every node owns the metadata.
    pub(super) fn owns_block(&self, index: ObjectIndex, block: u64) -> bool {
        if self.unowned_blocks() == 0 || index.0 >= self.table.objects() {
            return true;
        }
        self.owned.has(if let Some(shards) = &self.shards {
            let chunk = block / u64::from(shards.stripe.chunk_blocks);
            1 + shards.stripe.shard(shards.home(index), chunk)
        } else {
            let block = self.table.start(index.0 as usize) + block;
            self.devices.partition_point(|span| span.start <= block)
        })
    }

    /// The first block of the table that it owns from this one on, if there is one near.
    pub(super) fn next_owned_block(&self, mut block: u64) -> Option<u64> {
        match self.unowned_blocks() {
            0 => return Some(block),
            all if all >= self.manifest.header.data_blocks.get() => return None,
            _ => {}
        }
        for _ in 0..HOPS {
            match self.table.locate(block) {
                Run::Object { member, first } if !self.owns_block(member.index, first) => {
                    // In the other layouts, the next namespace is terabytes away.
                    let chunk = u64::from(self.shards.as_ref()?.stripe.chunk_blocks);
                    block += (chunk - first % chunk).min(member.blocks - first);
                }
                _ => return Some(block),
            }
        }
        None
    }

    /// The blocks that objects take on a namespace, counted from zero.
    fn object_blocks(&self, namespace: usize) -> u64 {
        match (namespace.checked_sub(1), &self.shards) {
            (Some(shard), Some(shards)) => shards.length(shard),
            (Some(device), None) => self.devices[device].end - self.devices[device].start,
            (None, _) if self.namespace_count() == 1 => self.manifest.header.data_blocks.get(),
            (None, _) => 0,
        }
    }
}
