//! Starting a share from its journal, with limits that follow from its memory, and stopping it.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, watch};

use super::journal::{self, Header, Journal};
use super::record::{Meta, Node, Record};
use super::spool::Spool;
use super::state::State;
use super::{
    Done, KEY_MARGIN, Kind, ROOT, Share, StartError, Tenure, explore, lock, mirror, worker,
};
use crate::cache::{Cache, Eviction, Policy};
use crate::config::{ShareConfig, Source};
use crate::origin::{self, Environment, MOST_PARTS, PART};

/// S3's limits on a key and on an object.
const LONGEST_KEY: usize = 1024;
const LARGEST_OBJECT: u64 = 5 << 40;
/// A node with its job, its mask and its part of a snapshot; and the same for a piece.
const NODE_BYTES: u64 = 1024;
const PIECE_BYTES: u64 = 256;
/// How long writers wait for room while uploads fail.
const PATIENCE: Duration = Duration::from_secs(60);

impl Share {
    /// Recovers the share from its journal in `directory`, and goes on with its uploads. It blocks,
    /// but not for the origin. Call [`Self::stop`] before the cache is closed.
    pub fn start(
        tenure: Tenure,
        config: &ShareConfig,
        environment: &Environment,
        cache: &Arc<Cache>,
        directory: &Path,
        memory: u64,
        housekeeping: &Handle,
    ) -> Result<Arc<Self>, StartError> {
        let refusal = |problem| StartError {
            name: config.name.clone(),
            problem,
        };
        let unusable = |error| refusal(format!("cannot use its journal in {directory:?}: {error}"));
        let _runtime = housekeeping.enter();
        let tree = origin::open_tree(&config.source, environment);
        let tree = tree.map_err(|error| refusal(error.to_string()))?;
        let journal = Journal::open(directory).map_err(unusable)?;
        let mut state = recover(&journal, tree.location()).map_err(unusable)?;

        let account: Arc<str> = format!("/{}", config.name).into();
        let policy = Policy {
            quota: config.quota,
            eviction: Eviction::Lru,
            prefetch: true,
        };
        cache.configure(&account, policy);
        let (id, most_pieces) = (state.header.id, (memory / 4 / PIECE_BYTES) as usize);
        let spool = Spool::new(cache, &account, id, state.first_segment(), most_pieces);
        let missing = spool.recover(state.pieces_mut());
        if missing > 0 {
            tracing::error!(
                "share {}: {missing} writes that are not uploaded are on drives that this node \
                 lacks; bring those back, or remove the files that `forebay status` names",
                config.name
            );
        }
        let upload_bytes = (memory / 4).clamp(2 * PART, 1 << 30) / PART * PART;
        let prefix = match &config.source {
            Source::S3(bucket) => bucket.prefix.len(),
            _ => 0,
        };
        let done = Done {
            jobs: state.header.done,
            is_stopped: false,
        };
        let awaits_writers = state.dirty().any(|node| node.place.is_some());
        let share = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            neighbours: OnceLock::new(),
            config: config.clone(),
            id,
            verifier: fastrand::u64(..).to_le_bytes(),
            account,
            cache: Arc::clone(cache),
            tree,
            spool,
            state: Mutex::new(state),
            journal: Arc::new(journal.into()),
            queued: Notify::new(),
            awaits_writers: awaits_writers.into(),
            done: watch::Sender::new(done),
            tenure: watch::Sender::new(tenure),
            upload_memory: Arc::new(Semaphore::new((upload_bytes >> 20) as usize)),
            surveys: Semaphore::new(explore::SURVEYS),
            max_file_size: LARGEST_OBJECT.min(upload_bytes * MOST_PARTS),
            most_nodes: (memory / 2 / NODE_BYTES).max(64) as usize,
            longest_key: (LONGEST_KEY - KEY_MARGIN).saturating_sub(prefix),
            patience_ms: AtomicU64::new(PATIENCE.as_millis() as u64),
            skips_until: AtomicU64::new(0),
            trouble: Mutex::default(),
            unanswered: Mutex::default(),
            uploaded_files: AtomicU64::new(0),
            uploaded_bytes: AtomicU64::new(0),
            upload_errors: AtomicU64::new(0),
            tasks: Mutex::default(),
        });
        (share.write_journal(&mut share.journal.blocking_lock())).map_err(unusable)?;
        let lister = Arc::clone(&share);
        *lock(&share.tasks) = vec![
            housekeeping.spawn(worker::run(Arc::clone(&share))),
            housekeeping.spawn(mirror::run(Arc::clone(&share))),
            housekeeping.spawn(Arc::clone(&share).keep_time()),
            housekeeping.spawn(async move { lister.list_root().await }),
        ];
        Ok(share)
    }

    /// Tells the shares of one cache about each other, as the uploads of each make room for all.
    pub fn introduce(shares: &[Arc<Self>]) {
        for share in shares {
            (share.neighbours).get_or_init(|| shares.iter().map(Arc::downgrade).collect());
        }
    }

    /// Saves all that was written. Uploads go on at the next start. It blocks.
    pub fn stop(&self) {
        lock(&self.tasks).drain(..).for_each(|task| task.abort());
        self.done.send_modify(|done| done.is_stopped = true);
        let mut journal = self.journal.blocking_lock();
        self.spool.rest();
        if !journal.is_closed
            && let Err(error) = self.write_journal(&mut journal)
        {
            tracing::error!(
                "share {} cannot write its journal: {error}",
                self.config.name
            );
        }
        journal.close();
    }
}

/// The state that the journal has for this source, or a new one.
fn recover(journal: &Journal, source: &str) -> io::Result<State> {
    let begin = |header: Header| {
        let starts = header.starts + 1;
        State::new(Header { starts, ..header })
    };
    if let Some(mut state) = journal.replay(begin, |state, record| _ = state.apply(record))? {
        state.queue.iter_mut().for_each(|job| job.is_started = true);
        let mut is_ahead = !state.queue.is_empty();
        for node in state.nodes.values_mut() {
            let is_unlinked = node.place.is_none() && node.ino != ROOT && !node.is_doomed;
            node.memory.is_held = node.is_dirty || is_unlinked;
            is_ahead |= node.is_dirty;
        }
        if state.header.source == source {
            return Ok(state);
        } else if is_ahead {
            return Err(io::Error::other(format!(
                "it holds changes for {} that are not uploaded; set that source again and run \
                 `forebay flush`, or give this share another name",
                state.header.source
            )));
        }
    }
    let mut state = State::new(Header {
        format: journal::FORMAT,
        id: fastrand::u64(1..),
        starts: 0,
        source: source.into(),
        done: 0,
        conflicts: 0,
        snapshot_bytes: 0,
    });
    let root = Node::new(ROOT, Kind::Directory, None, Meta::default());
    state.apply(Record::Node(root));
    Ok(state)
}
