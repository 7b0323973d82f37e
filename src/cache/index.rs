//! A hash table from extent keys to places, which cores read without a lock or a write.
//!
//! Each shard is an open-addressed table behind a sequence lock. Its address range is reserved at
//! the largest size and it grows in place, so no memory is ever freed under a reader. Eviction
//! does not touch the index: entries go stale when their slot is reused, users check for that,
//! and a shard sheds its stale entries before it grows.

use std::io;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Mutex, MutexGuard};

use super::extent::{Key, Packed};
use crate::buffer::{NEAR_BYTES, Table, load_ahead};
use crate::mutex::lock;

/// A key's two words, then a value's two. The value's first word is zero in an empty cell.
type Cell = [AtomicU64; 4];

/// The first word of a value that was removed. Its cell still carries probes past it.
const REMOVED: u64 = u64::MAX;
/// Cells in a shard at its largest, which bounds how long readers wait while one is rebuilt.
const SHARD_CELLS: usize = 1 << 15;
const FIRST_CELLS: usize = 128;
/// How often a reader retries a shard that is being written.
const ATTEMPTS: usize = 64;

pub struct Index<V> {
    /// For each shard, a version in the high half, odd during a write, and its cells in the low.
    headers: Table<AtomicU64>,
    /// For each shard, the writers' lock, around its number of used cells.
    used: Box<[Mutex<usize>]>,
    cells: Table<Cell>,
    cells_per_shard: usize,
    values: PhantomData<V>,
}

impl<V: Packed> Index<V> {
    /// An index that never takes much more than `bytes`, and only what its entries need.
    pub fn new(bytes: u64) -> io::Result<Self> {
        let cells = (bytes as usize / size_of::<Cell>()).max(FIRST_CELLS);
        let shards = cells.div_ceil(SHARD_CELLS);
        Ok(Self {
            headers: Table::new(shards)?,
            used: (0..shards).map(|_| Mutex::new(0)).collect(),
            cells: Table::new(cells)?,
            cells_per_shard: cells / shards,
            values: PhantomData,
        })
    }

    /// How many live entries always fit. The rest is room for short probes and stale entries.
    pub fn capacity(&self) -> usize {
        self.cells.len() * 5 / 8
    }

    /// The bytes that an index needs in order to hold this many entries.
    pub fn bytes_for(entries: u64) -> u64 {
        (entries * 8).div_ceil(5) * size_of::<Cell>() as u64
    }

    /// The key's value, which may be stale. Never waits: it also finds nothing while the key's
    /// shard is being rebuilt.
    #[inline]
    pub fn get(&self, key: Key) -> Option<V> {
        let (shard, hash) = self.hash(key);
        let header = &self.headers[shard];
        for _ in 0..ATTEMPTS {
            let before = header.load(Acquire);
            if before >> 32 & 1 == 0 {
                let words = probe(self.shard(shard, before), key, hash).map(value);
                fence(Acquire);
                if header.load(Relaxed) == before {
                    return words.and_then(live);
                }
            }
            std::hint::spin_loop();
        }
        None
    }

    /// Has the CPU start loading the cell where a search for the key begins. Returns false if the
    /// index is too small for that to pay.
    #[inline]
    pub fn expect(&self, key: Key) -> bool {
        let (shard, hash) = self.hash(key);
        let cells = self.shard(shard, self.headers[shard].load(Relaxed));
        cells
            .get(home(cells, hash))
            .into_iter()
            .for_each(load_ahead);
        size_of_val(cells) * self.used.len() > NEAR_BYTES
    }

    /// As [`Self::get`], but waits for writers, so that finding nothing is final.
    pub fn get_settled(&self, key: Key) -> Option<V> {
        let shard = self.lock(key);
        probe(shard.cells(), key, shard.hash)
            .map(value)
            .and_then(live)
    }

    /// Sets the key's value. It returns false if the key's shard is full of current entries.
    pub fn insert(&self, key: Key, new: V, is_current: impl Fn(V) -> bool) -> bool {
        let mut shard = self.lock(key);
        let is_new = probe(shard.cells(), key, shard.hash).is_none_or(|cell| value(cell)[0] == 0);
        if is_new && !shard.has_room() {
            shard.rebuild(is_current);
            if !shard.has_room() {
                return false;
            }
        }
        *shard.used += usize::from(is_new);
        shard.write(shard.cells().len(), |cells| {
            set(cells, key, shard.hash, new.pack())
        });
        true
    }

    /// Removes the key if its value matches, and returns what was removed.
    pub fn remove_if(&self, key: Key, matches: impl Fn(V) -> bool) -> Option<V> {
        let shard = self.lock(key);
        let cell = probe(shard.cells(), key, shard.hash)?;
        let old = live(value(cell)).filter(|&old| matches(old))?;
        shard.write(shard.cells().len(), |_| cell[2].store(REMOVED, Relaxed));
        Some(old)
    }

    /// The key's shard, and the hash that places it there.
    #[inline]
    fn hash(&self, key: Key) -> (usize, u32) {
        // The keys of one object differ only in their low bits, which the product spreads out.
        let mixed = (key.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let scaled = u128::from(mixed) * self.used.len() as u128;
        ((scaled >> 64) as usize, (scaled >> 32) as u32)
    }

    #[inline]
    fn shard(&self, shard: usize, header: u64) -> &[Cell] {
        &self.cells[shard * self.cells_per_shard..][..header as u32 as usize]
    }

    fn lock(&self, key: Key) -> Locked<'_, V> {
        let (shard, hash) = self.hash(key);
        let used = lock(&self.used[shard]);
        Locked {
            index: self,
            shard,
            hash,
            used,
        }
    }
}

struct Locked<'a, V> {
    index: &'a Index<V>,
    shard: usize,
    hash: u32,
    used: MutexGuard<'a, usize>,
}

impl<'a, V: Packed> Locked<'a, V> {
    fn cells(&self) -> &'a [Cell] {
        self.index
            .shard(self.shard, self.index.headers[self.shard].load(Relaxed))
    }

    fn has_room(&self) -> bool {
        *self.used < self.cells().len() * 3 / 4
    }

    /// Changes the shard, which then has `size` cells, while readers know to look again.
    fn write(&self, size: usize, change: impl FnOnce(&[Cell])) {
        let header = &self.index.headers[self.shard];
        let version = header.load(Relaxed) >> 32;
        header.store((version + 1) << 32 | size as u64, Relaxed);
        fence(Release);
        change(self.cells());
        header.store((version + 2) << 32 | size as u64, Release);
    }

    /// Drops stale entries, and grows until half of the cells are free or it can grow no more.
    fn rebuild(&mut self, is_current: impl Fn(V) -> bool) {
        let kept: Vec<_> = (self.cells().iter())
            .filter(|cell| live(value(cell)).is_some_and(&is_current))
            .map(|cell| (cell_key(cell), value(cell)))
            .collect();
        let size = (kept.len() * 2).max(FIRST_CELLS).max(self.cells().len());
        self.write(size.min(self.index.cells_per_shard), |cells| {
            cells.iter().for_each(|cell| cell[2].store(0, Relaxed));
            for &(key, words) in &kept {
                set(cells, key, self.index.hash(key).1, words);
            }
        });
        *self.used = kept.len();
    }
}

#[inline]
fn home(cells: &[Cell], hash: u32) -> usize {
    ((u64::from(hash) * cells.len() as u64) >> 32) as usize
}

/// The cell that holds the key, or else the empty one where it would go.
#[inline]
fn probe(cells: &[Cell], key: Key, hash: u32) -> Option<&Cell> {
    let (before, after) = cells.split_at(home(cells, hash));
    after
        .iter()
        .chain(before)
        .find(|cell| cell[2].load(Relaxed) == 0 || cell_key(cell) == key)
}

fn set(cells: &[Cell], key: Key, hash: u32, [first, second]: [u64; 2]) {
    let words = [key.0 as u64, (key.0 >> 64) as u64, first, second];
    for (cell, word) in probe(cells, key, hash).into_iter().flatten().zip(words) {
        cell.store(word, Relaxed);
    }
}

#[inline]
fn cell_key(cell: &Cell) -> Key {
    Key(u128::from(cell[0].load(Relaxed)) | u128::from(cell[1].load(Relaxed)) << 64)
}

#[inline]
fn value(cell: &Cell) -> [u64; 2] {
    [cell[2].load(Relaxed), cell[3].load(Relaxed)]
}

#[inline]
fn live<V: Packed>(words: [u64; 2]) -> Option<V> {
    (words[0] != 0 && words[0] != REMOVED).then(|| V::unpack(words))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::atomic::AtomicBool;

    use super::*;

    impl Packed for [u64; 2] {
        fn pack(self) -> Self {
            self
        }

        fn unpack(words: Self) -> Self {
            words
        }
    }

    fn key(number: u64) -> Key {
        Key(fastrand::Rng::with_seed(number / 50)
            .u128(..)
            .wrapping_add((number % 50).into()))
    }

    #[test]
    fn it_agrees_with_a_map() {
        let index = Index::<[u64; 2]>::new(4 << 20).unwrap();
        let mut model = HashMap::new();
        let mut random = fastrand::Rng::with_seed(3);
        for step in 1..200_000 {
            let key = key(random.u64(..30_000));
            match random.u8(..4) {
                0 => assert_eq!(index.remove_if(key, |_| true), model.remove(&key)),
                1 => assert_eq!(index.get(key), model.get(&key).copied()),
                _ => {
                    assert!(index.insert(key, [step, !step], |_| true));
                    model.insert(key, [step, !step]);
                }
            }
        }
        assert!(
            model
                .iter()
                .all(|(&key, &value)| index.get_settled(key) == Some(value))
        );
    }

    #[test]
    fn only_an_index_that_has_grown_large_is_loaded_ahead() {
        let index = Index::<[u64; 2]>::new(4 << 20).unwrap();
        assert!(!index.expect(key(0)));
        (0..20_000).for_each(|number| assert!(index.insert(key(number), [1, 0], |_| true)));
        assert!(index.expect(key(0)));
    }

    #[test]
    fn stale_entries_make_room_for_ever() {
        let index = Index::<[u64; 2]>::new(2 << 20).unwrap();
        let live = index.capacity() as u64;
        for step in 1..=live * 5 {
            assert!(index.insert(key(step), [step, 0], |[age, _]| age + live > step));
        }
        assert!((live * 4 + 1..=live * 5).all(|step| index.get(key(step)) == Some([step, 0])));
    }

    #[test]
    fn a_full_index_refuses_new_keys_and_keeps_the_old() {
        let index = Index::<[u64; 2]>::new(8192).unwrap();
        let held = (1..)
            .take_while(|&n| index.insert(key(n), [n, 0], |_| true))
            .count() as u64;
        assert!((index.capacity() as u64..256).contains(&held));
        assert!((1..=held).all(|n| index.get(key(n)) == Some([n, 0])));
    }

    #[test]
    fn an_entry_takes_at_most_64_bytes() {
        let index = Index::<[u64; 2]>::new(1 << 20).unwrap();
        for entries in 1..=index.capacity() {
            index.insert(key(entries as u64), [1, 0], |_| true);
            let cells = index.lock(key(0)).cells().len();
            assert!(cells == FIRST_CELLS || cells <= entries * 64 / size_of::<Cell>());
        }
    }

    #[test]
    fn readers_never_see_a_torn_or_foreign_value() {
        let index = Index::<[u64; 2]>::new(64 << 10).unwrap();
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for step in (1..).take_while(|_| !done.load(Relaxed)) {
                    let number = step % 3000;
                    index.insert(key(number), [step, step ^ number], |[age, _]| {
                        age + 1000 > step
                    });
                }
            });
            let found = (0..3000)
                .cycle()
                .filter_map(|number| Some((number, index.get(key(number))?)));
            let wrong = found
                .take(200_000)
                .filter(|&(number, [a, b])| a ^ b != number)
                .count();
            done.store(true, Relaxed);
            assert_eq!(wrong, 0);
        });
    }
}
