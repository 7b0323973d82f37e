//! The block-to-object table: the part of a manifest that stays in memory.
//!
//! Every hit goes through [`Table::locate`], so it is two array reads and a short search.
//!
//! Its blocks are those of one disk that holds the whole dataset. Where there is no such disk,
//! each `namespace` is a span of them, or one of the `shards`.

use std::io::{self, Read, Write};
use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::coarse::Coarse;
use super::erofs::BLOCK;
use super::error::damage;
use super::task::Cancel;
use crate::buffer::dense_vec;
use crate::cache::{Member, ObjectIndex, Run};
use crate::origin::ObjectId;

/// Blocks at each end of the disk that hold nothing from the source. Hosts probe the first and
/// last 2 MiB for partition tables and RAID signatures.
pub const GUARD: u64 = (2 << 20) / BLOCK as u64;
/// The most blocks in a narrow table, which is all that EROFS addresses on one disk.
pub const NARROW_BLOCKS: u64 = u32::MAX as u64;
/// The most in a wide one, which has one more byte for each row.
pub const WIDE_BLOCKS: u64 = (1 << 40) - 1;

/// One non-empty object. It ends where the next row starts.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Row {
    /// The low 32 bits of its first block.
    start: U32,
    /// Zeros after the object's last byte.
    padding: U16,
    id: [u8; 16],
}

pub const ROW: u64 = size_of::<Row>() as u64;

/// How many objects a table has, and whether their blocks need more than 32 bits.
#[derive(Clone, Copy)]
pub struct Size {
    pub objects: u64,
    pub is_wide: bool,
}

impl Size {
    /// Bytes in a manifest: the rows, and then the high byte of each if it is wide.
    pub fn stored(self) -> u64 {
        self.objects * self.per_row()
    }

    /// Bytes in memory.
    pub fn resident(self) -> u64 {
        (self.objects + 2) * self.per_row() + Coarse::resident(self.objects + 2)
    }

    fn per_row(self) -> u64 {
        ROW + u64::from(self.is_wide)
    }
}

/// Writes a table's rows, each object after the last.
pub struct Writer<W> {
    rows: W,
    high: Option<W>,
    block: u64,
}

impl<W: Write> Writer<W> {
    /// `at` gives a writer that starts at an offset in the table's section.
    pub fn new(size: Size, at: impl Fn(u64) -> W) -> Self {
        Self {
            rows: at(0),
            high: size.is_wide.then(|| at(size.objects * ROW)),
            block: GUARD,
        }
    }

    /// Adds a non-empty object, and returns its first block.
    pub fn add(&mut self, id: ObjectId, size: u64) -> io::Result<u64> {
        let (start, blocks) = (self.block, size.div_ceil(BLOCK as u64));
        let row = Row {
            start: (start as u32).into(),
            padding: ((blocks * BLOCK as u64 - size) as u16).into(),
            id: id.0,
        };
        self.rows.write_all(row.as_bytes())?;
        if let Some(high) = &mut self.high {
            high.write_all(&[(start >> 32) as u8])?;
        }
        self.block += blocks;
        Ok(start)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.high.as_mut().map_or(Ok(()), W::flush)?;
        self.rows.flush()
    }
}

/// Members are numbered: the objects in key order, then the metadata, then the superblock.
pub struct Table {
    /// The objects, the metadata, and a row that marks where the metadata ends.
    rows: Vec<Row>,
    /// Bits 32 to 39 of each row's first block. Empty in a narrow table.
    high: Vec<u8>,
    coarse: Coarse,
    superblock: ObjectId,
    blocks: u64,
}

impl Table {
    /// Reads the rows of an image in which the metadata fills the blocks `metadata`.
    pub fn load(
        mut input: impl Read,
        size: Size,
        metadata: Range<u64>,
        hash: &[u8; 32],
        cancel: &Cancel,
    ) -> io::Result<Self> {
        let local = |part: &[u8]| ObjectId::derive(&[b"forebay image", hash, part]);
        let objects = size.objects as usize;
        let mut rows = dense_vec(objects + 2);
        rows.resize(objects + 2, Row::new_zeroed());
        let (stored, added) = rows.split_at_mut(objects);
        for chunk in stored.as_mut_bytes().chunks_mut(1 << 20) {
            cancel.check()?;
            input.read_exact(chunk)?;
        }
        added[0].start = (metadata.start as u32).into();
        added[0].id = local(b"metadata").0;
        added[1].start = (metadata.end as u32).into();
        let mut high = Vec::new();
        if size.is_wide {
            high = vec![(metadata.start >> 32) as u8; objects + 2];
            high[objects + 1] = (metadata.end >> 32) as u8;
            input.read_exact(&mut high[..objects])?;
        }

        let mut table = Self {
            rows,
            high,
            coarse: Coarse::default(),
            superblock: local(b"superblock"),
            blocks: metadata.end + GUARD,
        };
        let is_sound = |row: usize| {
            table.start(row) < table.start(row + 1)
                && usize::from(table.rows[row].padding.get()) < BLOCK
        };
        if table.start(0) != GUARD || !(0..objects).all(is_sound) {
            return Err(damage("the block table is out of order"));
        }
        table.coarse = Coarse::new(objects + 2, metadata.end, |row| table.start(row));
        Ok(table)
    }

    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// The number of non-empty objects, which is also the index of the metadata.
    pub fn objects(&self) -> u32 {
        (self.rows.len() - 2) as u32
    }

    #[inline]
    pub fn locate(&self, block: u64) -> Run {
        if !(GUARD..self.blocks - GUARD).contains(&block) {
            return self.locate_in_guard(block);
        }
        let row = self.coarse.find(block, |row| self.start(row));
        Run::Object {
            member: self.member(row),
            first: block - self.start(row),
        }
    }

    /// See [`Coarse::expect`].
    #[inline]
    pub fn expect(&self, block: u64) {
        self.coarse.expect(block, &self.rows);
    }

    /// Every non-empty object, with its size in bytes.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (Member, u64)> + '_ {
        (0..self.objects() as usize).map(|row| {
            let member = self.member(row);
            let padding = u64::from(self.rows[row].padding.get());
            (member, member.blocks * BLOCK as u64 - padding)
        })
    }

    #[cold]
    fn locate_in_guard(&self, block: u64) -> Run {
        match block {
            0 => Run::Object {
                member: Member {
                    id: self.superblock,
                    index: ObjectIndex(self.objects() + 1),
                    blocks: 1,
                },
                first: 0,
            },
            1..GUARD => Run::Zeros {
                blocks: GUARD - block,
            },
            _ => Run::Zeros {
                blocks: self.blocks.saturating_sub(block).max(1),
            },
        }
    }

    #[inline]
    pub fn member(&self, row: usize) -> Member {
        Member {
            id: ObjectId(self.rows[row].id),
            index: ObjectIndex(row as u32),
            blocks: self.start(row + 1) - self.start(row),
        }
    }

    /// A member's first block.
    #[inline]
    pub fn start(&self, row: usize) -> u64 {
        let high = self.high.get(row).map_or(0, |&high| u64::from(high) << 32);
        high | u64::from(self.rows[row].start.get())
    }
}
