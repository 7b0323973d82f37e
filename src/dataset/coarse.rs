//! Finds the row of a sorted table that holds a block, with two array reads and a short search.

use std::hint::select_unpredictable;

use crate::buffer::{dense_vec, load_ahead};

/// Rows per slot, at least. Two keeps most searches in two cache lines.
const ROWS_PER_SLOT: u64 = 2;

#[derive(Default)]
pub struct Coarse {
    /// For every `1 << shift` blocks, the last row that starts at or before the first of them.
    slots: Vec<u32>,
    shift: u32,
}

impl Coarse {
    /// Bytes in memory, for a table of this many rows.
    pub fn resident(rows: u64) -> u64 {
        slots(rows) * size_of::<u32>() as u64
    }

    /// For rows that fill the blocks below `end`. `start` gives each one's first block, in order.
    pub fn new(rows: usize, end: u64, start: impl Fn(usize) -> u64) -> Self {
        let count = slots(rows as u64);
        let shift = end.div_ceil(count - 1).next_power_of_two().ilog2();
        let (mut slots, mut row) = (dense_vec(count as usize), 0);
        for slot in 0..count {
            while row + 1 < rows && start(row + 1) <= slot << shift {
                row += 1;
            }
            slots.push(row as u32);
        }
        Self { slots, shift }
    }

    /// Has the CPU start loading the first and last row that [`Self::find`] may look at, and the
    /// one after them.
    #[inline]
    pub fn expect<T>(&self, block: u64, rows: &[T]) {
        if let Some(&[first, last, ..]) = self.slots.get((block >> self.shift) as usize..) {
            for row in [first as usize, last as usize, last as usize + 1] {
                rows.get(row).into_iter().for_each(load_ahead);
            }
        }
    }

    /// The last row that starts at or before a block below the end, or else the first row.
    #[inline]
    pub fn find(&self, block: u64, start: impl Fn(usize) -> u64) -> usize {
        let slot = (block >> self.shift) as usize;
        let mut row = self.slots[slot] as usize;
        let mut candidates = self.slots[slot + 1] as usize + 1 - row;
        while candidates > 1 {
            let half = candidates / 2;
            row = select_unpredictable(start(row + half) <= block, row + half, row);
            candidates -= half;
        }
        row
    }
}

fn slots(rows: u64) -> u64 {
    rows / ROWS_PER_SLOT + 2
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_block_may_be_expected_and_each_is_found_in_its_row() {
        let starts = [0, 1, 2, 70, 71, 900];
        let coarse = Coarse::new(starts.len(), 1000, |row| starts[row]);
        for block in (0..5000).chain([u64::MAX]) {
            coarse.expect(block, &starts);
            Coarse::default().expect(block, &starts[..0]);
        }
        for block in 0..1000 {
            let row = starts.partition_point(|&start| start <= block) - 1;
            assert_eq!(coarse.find(block, |row| starts[row]), row);
        }
    }
}
