//! What a node remembers of a dataset besides its manifests: `datasets/NAME.json` in `state_dir`.
//!
//! One file for each dataset, so that damage to one costs no other. A file arrives by rename.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::follow::Followed;
use super::preload::Request;
use super::versioned::{Versioned, format_of, replace_durably};
use crate::config::DatasetTable;

const FORMAT: u32 = 1;
pub(super) const DIRECTORY: &str = "datasets";
const SUFFIX: &str = ".json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Record {
    /// The settings from `dataset add`.
    pub added: Option<DatasetTable>,
    /// `dataset remove` took away the config's dataset of this name.
    pub overrules_config: bool,
    /// When the source was last listed to its end.
    pub listed: Option<Time>,
    /// The manifests say which versions exist. This only adds their dates.
    pub versions: BTreeMap<String, Dates>,
    /// From `forebay preload`, the oldest first.
    #[serde(default)]
    pub preloads: Vec<Request>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub catalog: Option<Followed>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Dates {
    pub created: Time,
    /// When it stopped being the current version.
    pub replaced: Option<Time>,
    /// Since when it has been neither current nor connected to.
    pub idle_since: Option<Time>,
}

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Time(u64);

#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("{0:?} was written by a newer Forebay; upgrade, or delete it and restart")]
    Newer(PathBuf),
    #[error("cannot read {0:?} ({1}); restore it from a copy and restart, or remove the dataset")]
    Damaged(PathBuf, String),
}

/// Every record in a state directory, by dataset.
pub(super) fn read_all(
    state_dir: &Path,
) -> anyhow::Result<BTreeMap<String, Result<Record, Unreadable>>> {
    let directory = state_dir.join(DIRECTORY);
    let read = || {
        fs::create_dir_all(&directory)?;
        File::open(state_dir)?.sync_all()?;
        let mut records = BTreeMap::new();
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            let file = entry.file_name();
            let name = file.to_str().and_then(|name| name.strip_suffix(SUFFIX));
            if let Some(name) = name.filter(|name| !name.starts_with('.')) {
                records.insert(name.to_owned(), Record::read(&entry.path()));
            }
        }
        io::Result::Ok(records)
    };
    read().with_context(|| format!("cannot use {directory:?}; check that state_dir is writable"))
}

impl Record {
    fn read(path: &Path) -> Result<Self, Unreadable> {
        let damaged = |cause: String| Unreadable::Damaged(path.into(), cause);
        let json = fs::read(path).map_err(|error| damaged(error.to_string()))?;
        let malformed = |error: serde_json::Error| damaged(error.to_string());
        if format_of(&json).map_err(malformed)? > FORMAT {
            return Err(Unreadable::Newer(path.into()));
        }
        let whole: Versioned<Self> = serde_json::from_slice(&json).map_err(malformed)?;
        Ok(whole.content)
    }

    pub async fn write(self, state_dir: &Path, name: &str) -> anyhow::Result<()> {
        let (state_dir, name) = (state_dir.to_owned(), name.to_owned());
        tokio::task::spawn_blocking(move || self.write_now(&state_dir, &name)).await?
    }

    /// Replaces the dataset's file, durably. A record with nothing in it needs none.
    pub fn write_now(&self, state_dir: &Path, name: &str) -> anyhow::Result<()> {
        let path = state_dir.join(DIRECTORY).join(format!("{name}{SUFFIX}"));
        let (format, content) = (FORMAT, self);
        let file = (*self != Self::default()).then_some(Versioned { format, content });
        replace_durably(&path, file.as_ref())
    }
}

impl Time {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis() as u64))
    }

    /// Zero if it has passed.
    pub fn remaining(self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(Self::now().0))
    }

    /// RFC 3339, in UTC and whole seconds.
    pub fn text(self) -> String {
        let time = jiff::Timestamp::from_second((self.0 / 1000) as i64);
        time.unwrap_or(jiff::Timestamp::MAX).to_string()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        Self(since.unwrap_or_default().as_millis() as u64)
    }
}

impl Dates {
    /// When the version goes, unless a host connects to it first.
    pub fn expires(&self, retention: Option<Duration>) -> Option<Time> {
        Some(self.idle_since?.plus(retention?))
    }

    pub fn new(created: Time) -> Self {
        Self {
            created,
            replaced: None,
            idle_since: None,
        }
    }
}
