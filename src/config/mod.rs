//! Typed settings. Uses only `files`.
//!
//! A [`File`] or a command line gives [`Settings`], which hold only what the user wrote. Checked
//! against a [`Machine`], they become a [`Config`].

mod access;
mod budget;
mod cluster;
mod document;
mod drives;
mod entry;
mod file;
mod format;
mod globs;
mod keys;
mod machine;
mod nfs;
mod pci;
mod policy;
mod roster;
mod settings;
mod share;
mod source;
mod table;
mod upkeep;
mod value;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use access::{Access, HostConfig, check_host_name, parse_nqn};
pub use budget::Budget;
pub use cluster::{ClusterConfig, ClusterSettings, MAX_SHARDS};
pub use file::{Error, File};
pub use format::Format;
pub use globs::Globs;
pub use machine::Machine;
pub use nfs::{NfsConfig, admits};
pub use pci::PCI_DEVICES;
pub use policy::{Eviction, Policy};
pub use roster::Roster;
pub use settings::{ADMIN_PORT, DatasetSettings, Invalid, Settings, TCP_PORT};
pub use share::{ShareConfig, ShareSettings, WriteMode};
pub use table::DatasetTable;
pub use upkeep::Upkeep;
pub use value::{address_from_here, parse_address, parse_size};

/// A node's settings, checked and with every default filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub state_dir: PathBuf,
    /// The CPUs that run a reactor each.
    pub cores: Vec<usize>,
    /// How `memory` and `cache.ram` are shared out.
    pub budget: Budget,
    pub drives: Vec<DriveConfig>,
    pub listen: Listen,
    pub access: Access,
    pub nfs: NfsConfig,
    pub datasets: Vec<DatasetConfig>,
    pub shares: Vec<ShareConfig>,
    /// The node that each share belongs to, for those that name one.
    pub share_owners: BTreeMap<String, String>,
    pub cluster: Option<ClusterConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DriveConfig {
    /// A file, created if missing, a block device, or a controller's entry in [`PCI_DEVICES`].
    pub path: PathBuf,
    /// How many bytes to use. Required for a file that does not exist yet.
    pub size: Option<u64>,
}

/// The admin token's file in `state_dir`.
pub const TOKEN_FILE: &str = "admin-token";

impl Config {
    /// What the node must never serve: its state directory, its token and its keys.
    pub fn private_paths(&self) -> Vec<PathBuf> {
        let hosts = self.access.hosts.iter();
        let keys = hosts.flat_map(|host| host.key_file.iter().chain(&host.node_key_file));
        let own = [self.state_dir.clone(), self.state_dir.join(TOKEN_FILE)];
        keys.cloned().chain(own).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listen {
    pub tcp: Vec<SocketAddr>,
    pub rdma: Vec<SocketAddr>,
    pub nfs: Vec<SocketAddr>,
    pub admin: SocketAddr,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DatasetConfig {
    pub name: String,
    pub source: Source,
    pub format: Format,
    pub upkeep: Upkeep,
    pub policy: Policy,
    /// The NQNs or names of the hosts that may read it. None lets in any.
    pub hosts: Option<Vec<String>>,
    /// How many extra devices its objects are hashed over. None is as few as the size needs.
    pub shards: Option<u32>,
}

/// Where a dataset's objects are.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    S3(BucketSource),
    Gcs(BucketSource),
    /// The bucket is a container, and the endpoint is its account's.
    Azure(BucketSource),
    /// An absolute path.
    Directory(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BucketSource {
    pub bucket: String,
    /// As written. It is empty or ends in `/`, unless it names the object of a raw dataset.
    pub prefix: String,
    /// An `http://` or `https://` URL. For S3 it implies path-style requests.
    pub endpoint: Option<String>,
    /// For S3 only.
    pub region: Option<String>,
    /// Send unsigned requests and look for no credentials.
    pub anonymous: bool,
    /// List version IDs, and read each object by its own.
    pub version_ids: bool,
}
