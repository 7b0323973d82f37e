//! From a listing to a disk image: one version of a source, as read-only disks.
//!
//! `build` sorts a listing and lays it out (`layout`, `devices`, `deal`, `tree`, `directories`,
//! `escape`) in a `manifest`, which the `store` keeps and `versions` opens. Serving needs only the
//! `table`, `shards`, `volume`, `namespace` and `owned`, and NFS also `browse`.
//!
//! Uses `cache`, `origin` and `config`.

#[cfg(test)]
mod balance;
mod browse;
mod build;
mod coarse;
mod deal;
mod devices;
mod directories;
pub mod erofs;
mod error;
mod escape;
mod layout;
mod manifest;
mod namespace;
mod owned;
mod pages;
mod raw;
mod record;
mod shards;
mod sort;
mod store;
mod table;
mod task;
mod tree;
mod versions;
mod volume;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub use self::browse::{Child, Stat};
#[cfg(feature = "internals")]
pub use self::devices::Geometry;
pub use self::devices::MAX_DEVICES;
pub use self::directories::ROOT_NID;
pub use self::error::Error;
use self::layout::Scheme;
use self::manifest::Manifest;
use self::owned::Owned;
use self::shards::Shards;
pub use self::sort::Sorter;
pub use self::store::is_version;
pub use self::table::GUARD;
use self::table::Table;
pub use self::task::Cancel;
pub use self::versions::{Candidate, Listed, Versions, is_name};
use crate::cache::Member;
use crate::config::Format;
use crate::origin::Origin;

/// What every dataset's NQN starts with. `<name>:<hash>` follows.
pub const NQN_PREFIX: &str = "nqn.2026-12.dev.forebay:";
/// The longest name that keeps an NQN, with its colon and hash, within NVMe's 223 bytes.
const MAX_NAME: usize = 223 - NQN_PREFIX.len() - 33;

#[derive(Clone, Debug)]
pub struct OpenOptions {
    /// Bytes for sorting while a manifest is built, and then for the resident table.
    pub memory: u64,
    /// List the source even if a manifest is saved, and make the result the current version.
    pub relist: bool,
    /// Set to the number of keys listed so far.
    pub progress: Option<Arc<AtomicU64>>,
}

/// One version of a source. Its bytes never change.
pub struct Dataset {
    name: String,
    nqn: String,
    origin: Arc<dyn Origin>,
    manifest: Arc<Manifest>,
    table: Table,
    /// The blocks of the table that each extra device holds, unless those are shards.
    devices: Vec<Range<u64>>,
    shards: Option<Arc<Shards>>,
    owned: Owned,
}

impl Dataset {
    /// Opens the saved version of this name and source with no request to the origin, or else lists
    /// the source and saves that. For tests and benchmarks: a node takes the steps of [`Versions`].
    #[cfg_attr(not(feature = "internals"), allow(dead_code))]
    pub async fn open(
        name: &str,
        origin: Arc<dyn Origin>,
        state_dir: &Path,
        options: OpenOptions,
    ) -> Result<Arc<Self>, Error> {
        let versions = Versions::new(name, origin, state_dir)?;
        versions.open(options).await
    }

    /// Reads the table, if it fits in `memory`. Blocks.
    fn load(
        name: String,
        origin: Arc<dyn Origin>,
        manifest: Manifest,
        memory: u64,
        cancel: &Cancel,
    ) -> Result<Self, Error> {
        let table = manifest.table(memory, cancel)?;
        let shards = manifest.shard_tables(&table, cancel)?;
        if shards.as_ref().is_some_and(|shards| !shards.are_disjoint) {
            tracing::warn!(
                "{name} is too large for its shards to tell when a host has them in the wrong \
                 order; mount it with `forebay mount`"
            );
        }
        Ok(Self {
            nqn: format!("{NQN_PREFIX}{name}:{}", manifest.header.version()),
            table,
            devices: manifest.devices()?,
            shards: shards.map(Arc::new),
            owned: Owned::all(1 + manifest.header.layout.devices()),
            manifest: Arc::new(manifest),
            name,
            origin,
        })
    }

    /// The number of shards, if it is laid out in shards.
    #[cfg_attr(not(feature = "internals"), allow(dead_code))]
    pub fn shards(&self) -> Option<u32> {
        self.manifest.shards()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn nqn(&self) -> &str {
        &self.nqn
    }

    /// The hash at the end of the NQN.
    pub fn version(&self) -> String {
        self.manifest.header.version()
    }

    pub fn format(&self) -> Format {
        match self.manifest.scheme {
            Scheme::OneDisk | Scheme::Devices | Scheme::Shards => Format::Erofs,
            Scheme::Raw => Format::Raw,
        }
    }

    /// The number of files, empty ones included.
    pub fn files(&self) -> u64 {
        self.manifest.header.files.get()
    }

    /// The sum of the files' sizes.
    pub fn bytes(&self) -> u64 {
        self.manifest.header.bytes.get()
    }

    /// The number of keys whose path differs from the key.
    pub fn escaped_count(&self) -> u64 {
        self.manifest.header.escaped.get()
    }

    /// Those keys, each with its path. Reads the manifest as it goes, so it blocks.
    pub fn escaped(&self) -> impl Iterator<Item = Result<(Vec<u8>, Vec<u8>), Error>> + '_ {
        self.manifest.escapes()
    }

    /// The part of [`OpenOptions::memory`] that stays in use.
    #[cfg_attr(not(feature = "internals"), allow(dead_code))]
    pub fn resident_bytes(&self) -> u64 {
        self.manifest.table_bytes()
    }

    pub fn origin(&self) -> &Arc<dyn Origin> {
        &self.origin
    }

    /// Every non-empty object in key order, with its size in bytes. Does no I/O.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (Member, u64)> + '_ {
        self.table.members()
    }

    /// The key of each of [`Self::members`]. Reads the manifest as it goes, so it blocks.
    pub fn keys(&self) -> impl Iterator<Item = Result<Vec<u8>, Error>> + '_ {
        self.manifest.keys()
    }

    /// The file that this version is saved in.
    #[cfg_attr(not(feature = "internals"), allow(dead_code))]
    pub fn manifest_path(&self) -> &Path {
        &self.manifest.path
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.nqn)
    }
}
