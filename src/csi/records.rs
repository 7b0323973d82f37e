//! What each mount was asked to be, for as long as it lasts.
//!
//! The kernel says what is mounted. A record only tells a repeat from a conflict, or from a change
//! of keys.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};

use super::volume::Volume;
use crate::auth::Keys;
use crate::files::replace;

/// The number is the format's version.
const HOME: &str = "/run/forebay-csi/1";
const EXTENSION: &str = "json";

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub target: PathBuf,
    pub volume: Volume,
    /// A hash of the keys that a server last took for it.
    pub keys: Option<String>,
}

pub fn fingerprint(keys: &Keys) -> String {
    let mut hasher = blake3::Hasher::new_derive_key("forebay volume keys");
    for key in [&keys.host].into_iter().chain(&keys.node) {
        hasher.update(key.text().as_bytes());
    }
    hasher.finalize().to_string()
}

/// Only one process has them at a time.
pub struct Records {
    _lock: File,
}

impl Records {
    pub fn open() -> anyhow::Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(HOME);
        let lock = (made.and_then(|()| File::open(HOME)))
            .with_context(|| format!("cannot create {HOME}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another `forebay csi` runs on this machine"),
            result => result.with_context(|| format!("cannot lock {HOME}"))?,
        }
        // A plugin that was killed may have left a draft.
        for draft in files().filter(|it| !is_record(it)) {
            let _ = fs::remove_file(draft);
        }
        Ok(Self { _lock: lock })
    }

    /// One that cannot be read counts as missing, which costs the next call a question to a server.
    pub fn get(&self, target: &Path) -> Option<Record> {
        load(&file(target))
    }

    pub fn all(&self) -> impl Iterator<Item = Record> {
        files()
            .filter(|it| is_record(it))
            .filter_map(|it| load(&it))
    }

    pub fn put(&self, record: &Record) -> anyhow::Result<()> {
        replace(&file(&record.target), &serde_json::to_vec(record)?)
            .with_context(|| format!("cannot write in {HOME}"))
    }

    pub fn remove(&self, target: &Path) -> anyhow::Result<()> {
        match fs::remove_file(file(target)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot write in {HOME}")),
        }
    }
}

fn file(target: &Path) -> PathBuf {
    let hash = blake3::hash(target.as_os_str().as_bytes());
    Path::new(HOME).join(format!("{}.{EXTENSION}", &hash.to_hex()[..32]))
}

fn files() -> impl Iterator<Item = PathBuf> {
    (fs::read_dir(HOME).into_iter().flatten().flatten()).map(|it| it.path())
}

fn is_record(file: &Path) -> bool {
    file.extension().is_some_and(|it| it == EXTENSION)
}

fn load(file: &Path) -> Option<Record> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
