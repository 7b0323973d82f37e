//! What clients see: a root that holds each share, and `/datasets`, which holds each dataset.
//!
//! This says what is exported and to whom, and `walk` finds the files in it.

mod walk;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

pub use walk::Node;

use super::handle::Handle;
use super::rpc::User;
use super::status::require;
use super::{Status, lock};
use crate::config::{NfsConfig, WriteMode, admits};
use crate::dataset::Dataset;
use crate::share::{FIRST_COOKIE, Ino, Share, Space, Time};

pub const ROOT: Handle = Handle::new(0, Ino(1));
const DATASETS: Handle = Handle::new(0, Ino(2));

pub struct Exports {
    config: NfsConfig,
    shares: OnceLock<Vec<Arc<Share>>>,
    datasets: Mutex<Datasets>,
}

struct Datasets {
    /// By export.
    versions: HashMap<u64, Arc<Version>>,
    current: BTreeMap<String, u64>,
    changed: Time,
}

/// A version of a dataset. It is a file system of its own, so a mount keeps the one that it found.
pub struct Version {
    pub dataset: Arc<Dataset>,
    export: u64,
    is_withdrawn: AtomicBool,
    is_used: AtomicBool,
    /// When `is_used` was last found set.
    used_at: Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub enum Tree {
    /// The root and `/datasets`.
    Top,
    Dataset(Arc<Version>),
    Share(Arc<Share>),
}

impl Exports {
    pub fn new(config: NfsConfig) -> Self {
        Self {
            config,
            shares: OnceLock::new(),
            datasets: Mutex::new(Datasets {
                versions: HashMap::new(),
                current: BTreeMap::new(),
                changed: Time::now(),
            }),
        }
    }

    /// Offers a version to clients that have its handles, and if it is current, under its name.
    pub fn publish(&self, dataset: &Arc<Dataset>, is_current: bool) {
        let (export, mut datasets) = (hash(dataset.nqn()), lock(&self.datasets));
        datasets.versions.entry(export).or_insert_with(|| {
            Arc::new(Version {
                dataset: Arc::clone(dataset),
                export,
                is_withdrawn: AtomicBool::new(false),
                is_used: AtomicBool::new(false),
                used_at: Mutex::default(),
            })
        });
        if is_current {
            datasets.current.insert(dataset.name().into(), export);
            datasets.changed = Time::now();
        }
    }

    /// Makes a version's handles stale.
    pub fn withdraw(&self, nqn: &str) {
        let (export, mut datasets) = (hash(nqn), lock(&self.datasets));
        let gone = datasets.versions.remove(&export);
        datasets.current.retain(|_, current| *current != export);
        datasets.changed = Time::now();
        // Reactors take the lock, and freeing a large table takes a while.
        drop(datasets);
        gone.inspect(|version| version.is_withdrawn.store(true, Relaxed));
    }

    /// The NQNs of the versions that clients have used since the last call.
    pub fn take_used(&self) -> Vec<String> {
        let datasets = lock(&self.datasets);
        let used = datasets.versions.values();
        let used = used.filter(|version| version.is_used.swap(false, Relaxed));
        let used = used.inspect(|version| *lock(&version.used_at) = Some(Instant::now()));
        used.map(|version| version.dataset.nqn().into()).collect()
    }

    /// Whether a client has used the version, or had a file of it open, within the last lease.
    /// A mount as such leaves no state at the server.
    pub fn is_in_use(&self, nqn: &str) -> bool {
        let is_recent = |time: Instant| time.elapsed() < self.config.lease;
        let datasets = lock(&self.datasets);
        (datasets.versions.get(&hash(nqn)))
            .is_some_and(|it| it.is_used.load(Relaxed) || lock(&it.used_at).is_some_and(is_recent))
    }

    /// Counts as a use of those exports that are datasets.
    pub(super) fn touch(&self, exports: &HashSet<u64>) {
        let datasets = lock(&self.datasets);
        for version in exports.iter().filter_map(|it| datasets.versions.get(it)) {
            version.touch();
        }
    }

    pub(super) fn config(&self) -> &NfsConfig {
        &self.config
    }

    pub(super) fn set_shares(&self, shares: Vec<Arc<Share>>) {
        self.shares.get_or_init(|| shares);
    }

    pub(super) fn shares(&self) -> &[Arc<Share>] {
        self.shares.get().map_or(&[], Vec::as_slice)
    }

    pub(super) fn share(&self, export: u64) -> Option<&Arc<Share>> {
        self.shares().iter().find(|it| it.id() == export)
    }

    fn shares_for(&self, peer: IpAddr) -> impl Iterator<Item = &Arc<Share>> {
        let shares = self.shares().iter().filter(|share| share.is_exported());
        shares.filter(move |share| admits(&share.config().clients, peer))
    }

    #[inline]
    pub(super) fn shows_datasets_to(&self, peer: IpAddr) -> bool {
        admits(&self.config.clients, peer)
    }

    pub(super) fn shows_anything_to(&self, peer: IpAddr) -> bool {
        self.shows_datasets_to(peer) || self.shares_for(peer).next().is_some()
    }

    /// The tree that a handle is in. Every use of a handle passes here, as handles can be guessed.
    pub(super) fn tree(&self, handle: &Handle, peer: IpAddr) -> Result<Tree, Status> {
        if *handle == ROOT {
            return Ok(Tree::Top);
        }
        if let Some(share) = self.share(handle.export) {
            require(admits(&share.config().clients, peer), Status::ACCESS)?;
            require(share.is_exported(), Status::STALE)?;
            return Ok(Tree::Share(Arc::clone(share)));
        }
        let tree = match *handle == DATASETS {
            true => Tree::Top,
            false => {
                let version = lock(&self.datasets).versions.get(&handle.export).cloned();
                Tree::Dataset(version.filter(|it| it.touch()).ok_or(Status::STALE)?)
            }
        };
        require(self.shows_datasets_to(peer), Status::ACCESS)?;
        Ok(tree)
    }
}

impl Version {
    /// Notes that a client uses it, and returns whether it is still served.
    #[inline]
    pub(super) fn touch(&self) -> bool {
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
        !self.is_withdrawn.load(Relaxed)
    }
}

impl Tree {
    pub fn writable(&self) -> Result<&Arc<Share>, Status> {
        match self {
            Self::Share(share) if share.config().write != WriteMode::Off => Ok(share),
            _ => Err(Status::READ_ONLY),
        }
    }

    /// Who a caller is here.
    #[inline]
    pub fn user(&self, caller: &User) -> User {
        match self {
            Self::Share(share) if share.config().root_squash => caller.squashed(),
            _ => caller.clone(),
        }
    }

    pub fn space(&self) -> Space {
        match self {
            Self::Top => Space { total: 0, free: 0 },
            Self::Dataset(version) => Space {
                total: version.dataset.bytes(),
                free: 0,
            },
            Self::Share(share) => share.space(),
        }
    }

    pub fn max_file_size(&self) -> u64 {
        match self {
            Self::Share(share) => share.max_file_size(),
            _ => i64::MAX as u64,
        }
    }
}

/// A number for a name that never changes, and that serves as an export or a cookie.
fn hash(name: &str) -> u64 {
    let mut bytes = [0; 8];
    let mut hasher = blake3::Hasher::new();
    hasher
        .update(name.as_bytes())
        .finalize_xof()
        .fill(&mut bytes);
    (u64::from_be_bytes(bytes) >> 2) + FIRST_COOKIE
}
