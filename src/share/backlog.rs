//! What has yet to reach the origin. These types are JSON in the admin API: add, never rename.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::spool::SEGMENT_BYTES;
use super::state::State;
use super::{Error, Kind, Share, Space, Time, lock};
use crate::config::WriteMode;
use crate::origin::{self, quoted};

/// The most paths that a report names in each of its lists.
const NAMED: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub source: String,
    pub write: WriteMode,
    #[serde(flatten)]
    pub backlog: Backlog,
    /// Room for more data that is not uploaded.
    pub free_bytes: u64,
    /// These three count since the start.
    pub uploaded_files: u64,
    pub uploaded_bytes: u64,
    pub upload_errors: u64,
    /// Since the share was made.
    pub conflicts_total: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    /// Uploads and deletions that wait, and the written bytes in them.
    pub pending: u64,
    pub pending_bytes: u64,
    /// The number of the last of them.
    pub last_pending: u64,
    pub oldest_seconds: u64,
    /// Files that are changed and not closed, and so not on their way yet.
    pub open_files: u64,
    pub open_bytes: u64,
    pub open_paths: Vec<String>,
    /// Conflicts whose copies have not been renamed or removed.
    pub conflicts: Vec<Conflict>,
    /// Why uploads are held up.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    /// Holds the other writer's version.
    pub path: String,
    /// Holds this node's.
    pub copy: String,
}

/// Why the first job of the queue does not get on.
pub struct Trouble {
    since: Instant,
    cause: String,
}

impl Share {
    pub fn status(&self) -> Status {
        let conflicts_total = self.state().header.conflicts;
        Status {
            name: self.config.name.clone(),
            source: self.tree.location().into(),
            write: self.config.write,
            backlog: self.backlog("", u64::MAX),
            free_bytes: self.cache.lendable_bytes().unwrap_or(0),
            uploaded_files: self.uploaded_files.load(Relaxed),
            uploaded_bytes: self.uploaded_bytes.load(Relaxed),
            upload_errors: self.upload_errors.load(Relaxed),
            conflicts_total,
        }
    }

    /// What waits at or beneath `path`, among the jobs up to the number `until`.
    pub fn backlog(&self, path: &str, until: u64) -> Backlog {
        let path = path.trim_matches('/');
        let is_within = |key: &str| {
            let rest = key.strip_prefix(path);
            rest.is_some_and(|rest| path.is_empty() || rest.is_empty() || rest.starts_with('/'))
        };
        let mut backlog = Backlog {
            error: lock(&self.trouble).as_ref().map(|it| it.cause.clone()),
            ..Backlog::default()
        };
        let (state, now) = (self.state(), Time::now());
        for (job, number) in state.queue.iter().zip(state.header.done + 1..=until) {
            if is_within(&job.key) || job.meant.as_deref().is_some_and(is_within) {
                let age = u64::try_from(now.seconds - job.time.seconds).unwrap_or(0);
                backlog.oldest_seconds = backlog.oldest_seconds.max(age);
                backlog.pending += 1;
                backlog.pending_bytes += job.layer().map_or(0, |layer| layer.written_bytes());
                backlog.last_pending = number;
            }
        }
        let dirty = state.dirty().filter(|node| node.place.is_some());
        for node in dirty.filter(|node| node.kind == Kind::File) {
            let key = state.key(node.ino);
            if is_within(&key) {
                backlog.open_files += 1;
                backlog.open_bytes += node.live.written_bytes();
                (backlog.open_paths).extend((backlog.open_files <= NAMED as u64).then_some(key));
            }
        }
        let conflicts = conflicts(&state).filter(|it| is_within(&it.path) || is_within(&it.copy));
        backlog.conflicts = conflicts.take(NAMED).collect();
        backlog
    }

    /// Asks the origin itself whether it has anything at or beneath `path`.
    pub async fn is_at_origin(&self, path: &str) -> Result<bool, Error> {
        let path = path.trim_matches('/');
        if path.is_empty() {
            return self.ask(false, || self.has_keys("")).await.map(|_| true);
        }
        for name in path.split('/') {
            super::names::check_name(name.as_bytes())?;
        }
        let prefix = format!("{path}/");
        let file = self.ask(false, || self.tree.describe(path)).await?;
        Ok(file.is_some() || self.ask(false, || self.has_keys(&prefix)).await?)
    }

    pub fn space(&self) -> Space {
        let free = self.cache.lendable_bytes().unwrap_or(0);
        let backlog = self.backlog("", u64::MAX);
        let used = (backlog.pending_bytes + backlog.open_bytes).next_multiple_of(SEGMENT_BYTES);
        let total = free + used;
        Space { total, free }
    }

    /// Whether uploads have failed for so long that writers should no longer wait for room.
    pub(super) fn is_stuck(&self) -> bool {
        let patience = Duration::from_millis(self.patience_ms.load(Relaxed));
        (lock(&self.trouble).as_ref()).is_some_and(|it| it.since.elapsed() >= patience)
    }

    pub(super) fn note_failure(&self, number: u64, error: &origin::Error) {
        self.upload_errors.fetch_add(1, Relaxed);
        let cause = {
            let state = self.state();
            let first = state
                .job(number)
                .filter(|_| number == state.header.done + 1);
            let Some(job) = first else { return };
            let verb = job.layer().map_or("delete", |_| "upload");
            format!("cannot {verb} {}: {error}", quoted(job.key.as_bytes()))
        };
        let trouble = &mut *lock(&self.trouble);
        if trouble.is_none() {
            tracing::warn!("share {} keeps trying, but {cause}", self.config.name);
        }
        let since = trouble.as_ref().map_or_else(Instant::now, |it| it.since);
        *trouble = Some(Trouble { since, cause });
    }

    pub(super) fn note_success(&self, number: u64) {
        let is_first = number == self.state().header.done + 1;
        if is_first && lock(&self.trouble).take().is_some() {
            tracing::info!("share {} is uploading again", self.config.name);
        }
    }
}

fn conflicts(state: &State) -> impl Iterator<Item = Conflict> {
    state.conflicts.iter().map(|(&ino, path)| Conflict {
        path: path.clone(),
        copy: state.key(ino),
    })
}
