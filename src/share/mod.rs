//! A share: a source as a tree of files that clients may write. One file is one plain object.
//!
//! Clients work on `names` and `files`, and `explore` finds what the origin already holds. Written
//! bytes go to the drives (`spool`) as layers over the file's object (`layer`). A close, a rename or
//! a removal puts jobs in one `queue`, which the `worker` carries out in order. The nodes and the
//! queue (`state`) change only by records, which the `journal` keeps.
//!
//! It runs on the housekeeping threads, apart from `view`. Uses `cache`, `origin` and below.

mod ask;
mod backlog;
mod explore;
mod files;
mod grace;
mod journal;
mod layer;
mod mirror;
mod names;
mod probe;
mod queue;
mod record;
mod save;
mod skip;
mod spool;
mod start;
mod state;
mod tenure;
mod types;
mod upload;
mod view;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore, watch};
use tokio::task::JoinHandle;

pub use backlog::{Backlog, Status};
pub use tenure::Tenure;
pub use types::*;
pub use view::View;

use self::journal::Journal;
use self::spool::Spool;
use self::state::State;
use crate::cache::Cache;
use crate::config::{ShareConfig, WriteMode};
use crate::mutex::lock;
use crate::origin::Tree;

/// What the name of a conflict's copy may add to a key.
const KEY_MARGIN: usize = 64;
/// How often unstable writes are saved, and unused slots given back.
const TICK: Duration = Duration::from_secs(1);

/// How far the queue has got.
#[derive(Clone, Copy)]
struct Done {
    /// How many jobs the journal has as done.
    jobs: u64,
    is_stopped: bool,
}

pub struct Share {
    this: Weak<Self>,
    /// The shares that write to the same drives, with this one.
    neighbours: OnceLock<Vec<Weak<Self>>>,
    config: ShareConfig,
    id: u64,
    verifier: [u8; 8],
    /// Its name in the cache, which no dataset can have.
    account: Arc<str>,
    cache: Arc<Cache>,
    tree: Arc<dyn Tree>,
    spool: Spool,
    state: Mutex<State>,
    journal: Arc<tokio::sync::Mutex<Journal>>,
    queued: Notify,
    awaits_writers: AtomicBool,
    done: watch::Sender<Done>,
    tenure: watch::Sender<Tenure>,
    /// In MiB.
    upload_memory: Arc<Semaphore>,
    surveys: Semaphore,
    max_file_size: u64,
    most_nodes: usize,
    longest_key: usize,
    patience_ms: AtomicU64,
    /// Files whose removals are jobs up to this one may be skipped, whatever that deletes.
    skips_until: AtomicU64,
    trouble: Mutex<Option<backlog::Trouble>>,
    /// When the origin last failed to answer a look-up, if it has not answered since.
    unanswered: Mutex<Option<Instant>>,
    uploaded_files: AtomicU64,
    uploaded_bytes: AtomicU64,
    upload_errors: AtomicU64,
    tasks: Mutex<Vec<JoinHandle<()>>>,
}

impl Share {
    pub fn config(&self) -> &ShareConfig {
        &self.config
    }

    /// It survives restarts.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Changes whenever unstable writes may have been lost.
    pub fn verifier(&self) -> [u8; 8] {
        self.verifier
    }

    pub fn max_file_size(&self) -> u64 {
        self.max_file_size
    }

    /// Sets how long writers wait for room while uploads fail.
    #[cfg(feature = "internals")]
    pub fn set_patience(&self, patience: Duration) {
        (self.patience_ms).store(
            patience.as_millis() as u64,
            std::sync::atomic::Ordering::Relaxed,
        );
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Checks that the share takes another change.
    fn admit(&self) -> Result<(), Error> {
        match self.config.write {
            WriteMode::Off => Err(Error::ReadOnly),
            _ if !self.is_exported() => Err(Error::ReadOnly),
            _ if self.state().queue.len() >= self.most_nodes / 2 => Err(backlog_is_full()),
            _ => Ok(()),
        }
    }
}

fn backlog_is_full() -> Error {
    Error::Unavailable("too many changes wait for the origin".into())
}
