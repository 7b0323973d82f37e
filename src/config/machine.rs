//! What the process may use of the machine, and the defaults that follow from it.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

use super::Budget;
use crate::files::meminfo;

const MIB: u64 = 1 << 20;
/// A default below this leaves too little to cache anything.
const LEAST_DEFAULT_MEMORY: u64 = 512 * MIB;
/// Taking more than this should be the user's decision.
const MOST_DEFAULT_MEMORY: u64 = 32 << 30;
/// Busy reactors spin, so taking more cores than this should be the user's decision too.
const MOST_DEFAULT_CORES: usize = 8;

#[derive(Clone, Debug)]
pub struct Machine {
    /// The affinity mask, ascending.
    pub cpus: Vec<usize>,
    /// How many of those the cgroup's quota can keep busy.
    pub parallelism: usize,
    /// Physical memory or the cgroup's limit, whichever is less.
    pub memory: u64,
    /// Where this user keeps state, if anywhere.
    pub state_dir: Option<PathBuf>,
}

impl Machine {
    /// Looks at the machine as the calling thread sees it.
    pub fn detect() -> Self {
        let parallelism = std::thread::available_parallelism().map_or(1, usize::from);
        let cpus = match sched_getaffinity(None) {
            Ok(mask) => (0..CpuSet::MAX_CPU).filter(|&n| mask.is_set(n)).collect(),
            Err(_) => (0..parallelism).collect(),
        };
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limits = [
            meminfo("MemTotal"),
            cgroup_memory(Path::new("/sys/fs/cgroup"), &groups),
        ];
        Self {
            cpus,
            parallelism,
            memory: (limits.into_iter().flatten().min()).unwrap_or(4 * LEAST_DEFAULT_MEMORY),
            state_dir: state_dir(),
        }
    }

    /// Writes ascending numbers as the kernel writes CPU lists: `0-3,8`.
    pub fn list(numbers: &[usize]) -> String {
        let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        runs.collect::<Vec<_>>().join(",")
    }

    /// A quarter of the memory, or more if `ram` and `cores` need it.
    pub(super) fn default_memory(&self, ram: Option<u64>, cores: usize) -> u64 {
        let share = (self.memory / 4).clamp(LEAST_DEFAULT_MEMORY, MOST_DEFAULT_MEMORY);
        let share = share.min(self.memory / 4 * 3) / MIB * MIB;
        let least = Budget::plan(0, None, cores).map_or_else(|error| error.needed, |_| 0);
        let beside_ram = ram.map_or(least, |ram| ram.saturating_add(least.max(share / 2)));
        share.max(beside_ram)
    }

    /// Half of the CPUs, or fewer if `memory` is tight.
    ///
    /// They come from the top of the mask, since CPU 0 takes most of a machine's chores.
    pub(super) fn default_cores(&self, memory: Option<u64>, ram: Option<u64>) -> Vec<usize> {
        let memory = memory.unwrap_or_else(|| self.default_memory(ram, 1));
        let spare = memory.saturating_sub(ram.unwrap_or(0));
        let most = (self.parallelism.min(self.cpus.len()) / 2).min(MOST_DEFAULT_CORES);
        let fits = |&count: &usize| Budget::plan(spare / 2, None, count).is_ok();
        let count = (1..=most).rev().find(fits).unwrap_or(1);
        self.cpus[self.cpus.len().saturating_sub(count)..].to_vec()
    }
}

fn state_dir() -> Option<PathBuf> {
    if rustix::process::geteuid().is_root() {
        return Some("/var/lib/forebay".into());
    }
    // The XDG Base Directory Specification has relative paths ignored.
    let named = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let in_home = std::env::home_dir().map(|home| home.join(".local/state"));
    let base = named.into_iter().chain(in_home).find(|p| p.is_absolute())?;
    Some(base.join("forebay"))
}

/// The tightest limit on the process's cgroup or one above it, in either cgroup version.
fn cgroup_memory(root: &Path, groups: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| fs::read_to_string(mount.join(group).join(file)).ok();
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|g| read(g)?.trim().parse().ok()).min()
    };
    groups.lines().filter_map(limit).min()
}

#[cfg(test)]
impl Machine {
    pub(super) fn with(cpus: usize, memory: u64) -> Self {
        Self {
            cpus: (0..cpus).collect(),
            parallelism: cpus,
            memory,
            state_dir: Some("/var/lib/forebay".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_cgroup_limits_memory() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/app")).unwrap();
        fs::write(root.path().join("pod/app/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_memory(root.path(), "0::/pod/app\n"), None);
        fs::write(root.path().join("pod/memory.max"), "4096\n").unwrap();
        assert_eq!(cgroup_memory(root.path(), "0::/pod/app\n"), Some(4096));

        fs::create_dir(root.path().join("memory")).unwrap();
        fs::write(root.path().join("memory/memory.limit_in_bytes"), "8192\n").unwrap();
        let version_1 = "4:memory:/docker/1\n3:cpu:/pod\n";
        assert_eq!(cgroup_memory(root.path(), version_1), Some(8192));
    }

    #[test]
    fn the_defaults_fit_each_other_on_any_machine() {
        for cpus in [1, 2, 3, 16, 384] {
            for memory in [256 * MIB, 2 << 30, 1 << 41] {
                let machine = Machine::with(cpus, memory);
                let cores = machine.default_cores(None, None).len();
                assert!(cores == 1 || cores <= cpus / 2);
                let default = machine.default_memory(None, cores);
                assert!(default < memory);
                Budget::plan(default, None, cores).unwrap();
            }
        }
    }

    #[test]
    fn tight_memory_means_fewer_cores() {
        let machine = Machine::with(64, 1 << 40);
        assert_eq!(machine.default_cores(None, None).len(), 8);
        assert_eq!(machine.default_cores(Some(128 * MIB), None), [63]);
    }
}
