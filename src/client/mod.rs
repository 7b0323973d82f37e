//! Mounts datasets on a client, through the kernel's NVMe host.
//!
//! `plan` asks a node what to connect to, and `probe` which of that answers. `connection` makes and
//! ends connections, through `fabric` and `disks`, and the `ledger` says which are ours. `point`
//! mounts on a directory, and `follow` keeps a link on the newest version. The `tender` runs the
//! `upkeep` of a cluster's paths. No daemon counts users: the kernel knows who has a disk.
//! Uses `initiator`, `target` and below.

mod background;
mod connection;
mod disks;
mod fabric;
mod flags;
mod follow;
mod identity;
mod ledger;
mod plan;
mod point;
mod probe;
mod program;
mod stop;
pub mod table;
mod tender;
mod upkeep;
pub mod values;
mod version;
mod warm;

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;

pub use background::detach;
pub use flags::Flags;
pub use follow::{Follower, Pace};
pub use identity::default_host_nqn;
pub use plan::{Paths, Plan, Unlisted};
pub use tender::{Until, detach_tender, start_tender, tend};
pub use version::Version;

use crate::config::Globs;
use crate::initiator::{Addresses, Options};
use follow::Link;
use ledger::Lock;

/// What to mount, and how.
#[derive(Clone)]
pub struct Request {
    /// Any nodes of one cluster. One has to answer.
    pub addresses: Addresses,
    pub dataset: String,
    /// None asks for the current one.
    pub version: Option<Version>,
    /// Who this host is, to discovery and to the kernel alike. It has an NQN, with no comma.
    pub host: Options,
    pub paths: Paths,
    /// How long to wait for a node or a dataset that is not there yet.
    pub wait: Duration,
    /// How long reads wait for a node that has gone. None is for ever.
    pub give_up: Option<Duration>,
    pub readahead_bytes: Option<u64>,
    pub flags: Flags,
    pub warm: Globs,
    pub tuning: Tuning,
}

impl Request {
    /// For the current version, with every default.
    pub fn new(addresses: Addresses, dataset: &str, host: Options) -> Self {
        Self {
            addresses,
            dataset: dataset.into(),
            version: None,
            host,
            paths: Paths::All,
            wait: Duration::ZERO,
            give_up: None,
            readahead_bytes: None,
            flags: Flags::default(),
            warm: Globs::default(),
            tuning: Tuning::default(),
        }
    }

    fn host_nqn(&self) -> &str {
        self.host.host_nqn.as_deref().unwrap_or_default()
    }
}

/// How paths are kept.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How long a node may be silent before its reads go to another.
    pub keep_alive: Duration,
    /// The I/O queues of each path. None gives each a share of a fixed number.
    pub queues: Option<u16>,
    pub tend: Tend,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            // As Linux has it.
            keep_alive: Duration::from_secs(5),
            queues: None,
            tend: Tend::Auto,
        }
    }
}

/// Whether [`tend`] looks after a mount's paths.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Tend {
    /// If the dataset has several addresses or disks
    Auto,
    Yes,
    No,
}

/// Checks that this process may mount. From here on, SIGINT and SIGTERM make it undo its work.
pub fn begin() -> anyhow::Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "mounting and unmounting need root; `forebay ls` and `forebay cat` do not"
    );
    stop::catch()
}

/// Mounts on a directory, or keeps the version of the dataset that is mounted there.
pub fn mount(request: &Request, directory: &Path) -> anyhow::Result<Version> {
    let (link, directory) = (Link::at(directory)?, point::resolve(directory)?);
    let _lock = Lock::take(&directory)?;
    if let Some(link) = link {
        link.check_absent()?;
    }
    let mounted = point::mounted(request, &directory)?;
    let plan = Plan::make(request, mounted.as_ref().or(request.version.as_ref()))?;
    point::mount(request, &plan, &directory, point::Kind::Plain, || Ok(()))?;
    Ok(plan.version)
}

/// The version that is mounted on a directory, if anything is. It asks no node.
pub fn version_at(directory: &Path) -> anyhow::Result<Option<Version>> {
    point::version_at(&point::resolve(directory)?)
}

#[derive(Clone, Copy, Default)]
pub struct Unmount {
    /// Detach it even if it is in use.
    pub lazy: bool,
    /// Unmount it even if it is not a dataset.
    pub anything: bool,
}

/// Unmounts a directory or a followed link, and ends the connections that nothing uses any more.
pub fn unmount(directory: &Path, how: Unmount) -> anyhow::Result<()> {
    if let Some(link) = Link::at(directory)? {
        link.remove(how)?;
    }
    let directory = point::resolve(directory)?;
    let _lock = Lock::take(&directory)?;
    point::unmount(&directory, how)?;
    connection::tidy();
    tender::see_off();
    Ok(())
}

/// Ends the connections whose last user has gone, such as with its mount namespace.
pub fn release_idle() -> anyhow::Result<()> {
    connection::release_idle()?;
    tender::see_off();
    Ok(())
}
