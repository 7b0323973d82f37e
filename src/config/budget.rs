//! Shares `memory` out among everything that the process allocates.

const MIB: u64 = 1 << 20;

/// Code, stacks, the HTTP client and listing pages.
const PROCESS: u64 = 40 * MIB;
/// A reactor's rings and tables, apart from its drive buffers.
const REACTOR: u64 = 6 * MIB;
/// The least that is worth sharing among the parts that scale with `memory`.
const LEAST_SHARED: u64 = 64 * MIB;
/// What each reactor adds to that: room for a few reads of the largest size.
const LEAST_BUFFERS: u64 = 4 * MIB;
/// NFS takes a sixteenth of `memory`, within these. The least has room for three of the longest writes.
const LEAST_NFS: u64 = 12 * MIB;
const MOST_NFS: u64 = 2048 * MIB;
/// Room for the parts of two uploads, and for some thousands of files.
const LEAST_SHARE: u64 = 32 * MIB;
/// An entry of the index takes at most 64 bytes, and stands for at least a block.
const CACHED_PER_INDEX_BYTE: u64 = 4096 / 64;
/// A block's checksum takes 4 bytes, and a little more with its tag.
const CACHED_PER_CHECKSUM_BYTE: u64 = 1000;

/// What the CRCs of so much memory take, 4 bytes for each block. [`PROCESS`] covers the odd bytes.
const fn crcs(bytes: u64) -> u64 {
    bytes / 1024 / MIB * MIB
}

/// Bytes of memory by use. The parts add up to no more than `memory`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub memory: u64,
    /// The RAM tier.
    pub ram: u64,
    /// Fetched extents on their way to readers and drives.
    pub staging: u64,
    /// Response bodies that are still arriving from origins.
    pub fetches: u64,
    /// Each reactor's buffers for drive reads.
    pub buffers_per_core: u64,
    /// The index of cached extents.
    pub index: u64,
    /// Checksums of data on drives. The rest are read from the drives as needed.
    pub checksums: u64,
    /// Every dataset's block-to-object table, and sorting while a manifest is built.
    pub datasets: u64,
    /// The state of every connection.
    pub connections: u64,
    /// NFS requests, replies and state.
    pub nfs: u64,
    /// What shares know of their files, and the parts of their uploads.
    pub shares: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("this needs at least {}MiB of memory", needed.div_ceil(MIB))]
pub struct BudgetError {
    /// The least `memory` that would do.
    pub needed: u64,
}

impl Budget {
    /// Plans for a RAM tier of `ram` bytes, or by default of half of what can be spared.
    pub fn plan(memory: u64, ram: Option<u64>, cores: usize) -> Result<Self, BudgetError> {
        let cores = cores.max(1) as u64;
        let fixed = PROCESS + cores * (REACTOR + LEAST_BUFFERS);
        let needed = (fixed + LEAST_SHARED + ram.map_or(0, crcs)).saturating_add(ram.unwrap_or(0));
        let spare = memory.checked_sub(needed).ok_or(BudgetError { needed })?;
        let ram = ram.unwrap_or(spare / 2 / MIB * MIB);

        let shared = memory - fixed - ram - crcs(ram);
        let staging = (shared / 16).clamp(24 * MIB, 2048 * MIB);
        let fetches = (shared / 16).clamp(12 * MIB, 2048 * MIB);
        let more_buffers = (shared / 16 / cores).min(60 * MIB) / MIB * MIB;
        let connections = (shared / 14).min(1024 * MIB);
        let tables =
            shared - staging - crcs(staging) - fetches - more_buffers * cores - connections;
        Ok(Self {
            memory,
            ram,
            staging,
            fetches,
            buffers_per_core: LEAST_BUFFERS + more_buffers,
            index: tables / 4,
            checksums: tables / 4,
            datasets: tables / 2,
            connections,
            nfs: 0,
            shares: 0,
        })
    }

    /// As [`Self::plan`], for a node that also serves NFS.
    pub fn plan_with_nfs(memory: u64, ram: Option<u64>, cores: usize) -> Result<Self, BudgetError> {
        let plan = |nfs| {
            let rest = Self::plan(memory.saturating_sub(nfs), ram, cores);
            rest.map(|rest| Self {
                memory,
                nfs,
                ..rest
            })
        };
        let plan = plan((memory / 16).clamp(LEAST_NFS, MOST_NFS)).or_else(|_| plan(LEAST_NFS));
        plan.map_err(|error| BudgetError {
            needed: error.needed.saturating_add(LEAST_NFS),
        })
    }

    /// Sets an eighth of `memory` aside for so many shares, and has `plan` divide the rest.
    pub fn with_shares(
        memory: u64,
        count: usize,
        plan: impl Fn(u64) -> Result<Self, BudgetError>,
    ) -> Result<Self, BudgetError> {
        let least = count as u64 * LEAST_SHARE;
        let plan = |shares| {
            let rest = plan(memory.saturating_sub(shares));
            rest.map(|rest| Self {
                memory,
                shares,
                ..rest
            })
        };
        let ample = if count == 0 { 0 } else { least.max(memory / 8) };
        plan(ample)
            .or_else(|_| plan(least))
            .map_err(|error| BudgetError {
                needed: error.needed.saturating_add(least),
            })
    }

    /// Gives datasets what a cache with this many bytes of drives, if that is known, cannot use.
    pub fn with_drives(self, bytes: Option<u64>) -> Self {
        let Some(drives) = bytes else { return self };
        // Beside drives, the RAM tier has at most half of the index.
        let indexed = ((self.ram + self.staging).saturating_mul(2)).saturating_add(drives);
        let index = self.index.min(indexed / CACHED_PER_INDEX_BYTE + MIB);
        let checksums = self.checksums.min(drives / CACHED_PER_CHECKSUM_BYTE + MIB);
        Self {
            index,
            checksums,
            datasets: self.datasets + (self.index - index) + (self.checksums - checksums),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_never_exceed_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let scale = random.u32(27..44);
            let memory = random.u64(..1 << scale);
            let ram = random.bool().then(|| random.u64(..=memory));
            let cores = random.u64(1..=64);
            let plan = match Budget::plan(memory, ram, cores as usize) {
                Ok(plan) => plan,
                Err(error) => {
                    assert!(error.needed > memory);
                    Budget::plan(error.needed, ram, cores as usize).unwrap()
                }
            };
            let plan = plan.with_drives(random.bool().then(|| u64::MAX >> random.u32(..64)));
            let per_core = cores * (REACTOR + plan.buffers_per_core);
            let tables = plan.index + plan.checksums + plan.datasets + plan.connections;
            let data = plan.ram + crcs(plan.ram) + plan.staging + crcs(plan.staging) + plan.fetches;
            assert!(PROCESS + per_core + tables + data <= plan.memory);
            assert!(plan.index >= MIB && plan.checksums >= MIB);
        }
    }

    #[test]
    fn a_small_cache_leaves_2_gib_room_for_50_million_files() {
        // Their table, and the most that listings take.
        let needed = 50_000_000 * 24 + 137 * MIB;
        for (ram, cores) in [(256 * MIB, 1), (64 * MIB, 8)] {
            let plan = Budget::plan(2048 * MIB, Some(ram), cores).unwrap();
            assert!(plan.with_drives(Some(1 << 30)).datasets >= needed);
            assert_eq!(plan.with_drives(Some(1 << 40)), plan);
            assert_eq!(plan.with_drives(None), plan);
        }
    }
}
