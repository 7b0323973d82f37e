//! The shards of a loaded dataset: from a block of one to an object of the `table`.
//!
//! A manifest holds only each object's home. The rows here, one for each part, come from dealing
//! the objects out again.

use std::io::{self, Read};

use super::coarse::Coarse;
use super::deal::{Dealer, HEAD, Stripe};
use super::erofs::BLOCK;
use super::error::damage;
use super::manifest::Header;
use super::table::{GUARD, Table};
use super::task::Cancel;
use crate::buffer::dense_vec;
use crate::cache::{ObjectIndex, Run};

/// The chunks that one object has on one shard.
struct Part {
    /// Counted from the shard's base.
    start: u32,
    object: u32,
}

struct Shard {
    base: u64,
    length: u64,
    /// Of objects, without their padding.
    bytes: u64,
    parts: Vec<Part>,
    coarse: Coarse,
}

pub struct Shards {
    pub stripe: Stripe,
    /// Whether no two of them have an address in common.
    pub are_disjoint: bool,
    /// The shard of each object's first chunk.
    homes: Vec<u8>,
    shards: Vec<Shard>,
}

impl Shards {
    /// Bytes in memory.
    pub fn resident(stripe: Stripe, objects: u64, parts: u64) -> u64 {
        let each = size_of::<Shard>() as u64 + Coarse::resident(0);
        let rows = parts * size_of::<Part>() as u64 + Coarse::resident(parts);
        objects + rows + u64::from(stripe.shards) * each
    }

    /// Reads the homes. What follows from them must agree with the header and the device table.
    pub fn load(
        mut input: impl Read,
        header: &Header,
        stripe: Stripe,
        table: &Table,
        device_table: &[u8],
        cancel: &Cancel,
    ) -> io::Result<Self> {
        let mut homes = vec![0; table.objects() as usize];
        input.read_exact(&mut homes)?;
        if homes.iter().any(|&home| u32::from(home) >= stripe.shards) {
            return Err(damage("an object is on no shard"));
        }
        let objects = || table.members().zip(homes.iter().copied());
        let mut dealt = Dealer::new(stripe);
        for ((member, _), home) in objects() {
            cancel.check()?;
            dealt.deal(home, member.blocks);
        }
        let (first, first_disk) = (header.first_lane.get().into(), header.first_disk_blocks());
        let lanes = dealt.lanes(first, header.device_blocks.get());
        let lanes = lanes.filter(|&lanes| {
            first >= HEAD.max(first_disk)
                && dealt.parts.iter().sum::<u64>() == header.parts.get()
                && dealt.table(lanes, first_disk as u32) == device_table
        });
        let lanes = lanes.ok_or_else(|| damage("the shards do not add up to the objects"))?;

        let empty = |(number, &parts): (usize, &u64)| Shard {
            base: lanes.base(number),
            length: dealt.lengths[number],
            bytes: 0,
            parts: dense_vec(parts as usize),
            coarse: Coarse::default(),
        };
        let mut shards = Vec::from_iter(dealt.parts.iter().enumerate().map(empty));
        let mut dealer = Dealer::new(stripe);
        for ((member, size), home) in objects() {
            cancel.check()?;
            let parts = dealer.deal(home, member.blocks).iter();
            for (&(shard, start), (_, blocks)) in parts.zip(stripe.parts(home, member.blocks)) {
                let (start, object) = (start as u32, member.index.0);
                shards[shard].parts.push(Part { start, object });
                shards[shard].bytes += blocks * BLOCK as u64;
            }
            let last = stripe.shard(home, stripe.chunks(member.blocks) - 1);
            shards[last].bytes -= member.blocks * BLOCK as u64 - size;
        }
        for shard in &mut shards {
            let start = |row: usize| shard.parts[row].start.into();
            shard.coarse = Coarse::new(shard.parts.len(), shard.length, start);
        }
        Ok(Self {
            stripe,
            are_disjoint: lanes.count >= stripe.shards.into(),
            homes,
            shards,
        })
    }

    /// The size of a shard's disk.
    pub fn blocks(&self, shard: usize) -> u64 {
        self.shards[shard].base + self.length(shard) + GUARD
    }

    /// The blocks of it that objects take.
    pub fn length(&self, shard: usize) -> u64 {
        self.shards[shard].length
    }

    /// The bytes of objects on it.
    pub fn bytes(&self, shard: usize) -> u64 {
        self.shards[shard].bytes
    }

    pub fn home(&self, index: ObjectIndex) -> u8 {
        self.homes[index.0 as usize]
    }

    /// See [`Coarse::expect`].
    #[inline]
    pub fn expect(&self, number: usize, block: u64) {
        let shard = &self.shards[number];
        (shard.coarse).expect(block.saturating_sub(shard.base), &shard.parts);
    }

    #[inline]
    pub fn locate(&self, table: &Table, number: usize, block: u64) -> Run {
        let shard = &self.shards[number];
        let inside = block.wrapping_sub(shard.base);
        if inside >= shard.length {
            return self.locate_outside(number, block);
        }
        let start = |row: usize| u64::from(shard.parts[row].start);
        let part = &shard.parts[shard.coarse.find(inside, start)];
        let member = table.member(part.object as usize);
        if let Some(offset) = inside.checked_sub(part.start.into()) {
            let (count, home) = (self.shards.len(), usize::from(self.home(member.index)));
            let turn = number + if number < home { count } else { 0 } - home;
            let shift = self.stripe.chunk_blocks.trailing_zeros();
            let chunk = (offset >> shift) * count as u64 + turn as u64;
            let first = chunk << shift | offset & ((1 << shift) - 1);
            if first < member.blocks {
                return Run::Object { member, first };
            }
        }
        // The dealer left this block out.
        Run::Zeros { blocks: 1 }
    }

    #[cold]
    fn locate_outside(&self, shard: usize, block: u64) -> Run {
        let end = match block {
            ..HEAD => HEAD,
            _ if block < self.shards[shard].base => return Run::Refused,
            _ => self.blocks(shard),
        };
        let blocks = end.saturating_sub(block).max(1);
        Run::Zeros { blocks }
    }
}
