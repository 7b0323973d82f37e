//! Finds a client's Forebay mounts in `/proc` and `/sys`, for `checks` and `counters`.
//!
//! It reads nothing from a mount, so it answers while the node does not.

mod checks;
mod counters;

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::client::table::{Entry, entries};
use crate::dataset::NQN_PREFIX;
use crate::files::text;

/// With less, one reader never has a read of the largest size in flight.
pub(super) const LEAST_READAHEAD: u64 = 1 << 20;
/// A namespace has 2 MiB at each end that hold no file.
const MARGINS: u64 = 4 << 20;

/// A machine, as seen in the `proc` and `sys` under one directory.
pub struct Host {
    root: PathBuf,
    started: Instant,
}

#[derive(Clone, Debug, Default)]
pub struct Mount {
    pub directory: PathBuf,
    pub dataset: String,
    /// Empty if its disk has gone.
    pub nqn: String,
    disk: String,
    /// The disks whose statistics add up to its own, extra devices included.
    pub(super) counted: Vec<String>,
    /// The interfaces that its paths leave by.
    nics: Vec<String>,
    pub(super) readahead_bytes: Option<u64>,
    /// The space that a file or directory takes on average.
    pub(super) file_bytes: Option<f64>,
}

impl Host {
    pub fn at(root: impl Into<PathBuf>) -> Self {
        let (root, started) = (root.into(), Instant::now());
        Self { root, started }
    }

    /// One for each subsystem, however often it is mounted.
    pub fn mounts(&self) -> Vec<Mount> {
        let mut mounts: Vec<Mount> = Vec::new();
        for entry in entries(&self.mountinfo()) {
            if let Some(mount) = self.describe(&entry)
                && (mount.nqn.is_empty() || mounts.iter().all(|it| it.nqn != mount.nqn))
            {
                mounts.push(mount);
            }
        }
        mounts
    }

    /// The mount that a canonical path lies in, if that is Forebay's.
    pub fn mount_of(&self, path: &Path) -> Option<Mount> {
        let table = self.mountinfo();
        let above = entries(&table).filter(|it| path.starts_with(&it.directory));
        // Of several on one directory, the last hides the others.
        self.describe(&above.max_by_key(|it| it.directory.components().count())?)
    }

    fn mountinfo(&self) -> Vec<u8> {
        fs::read(self.root.join("proc/self/mountinfo")).unwrap_or_default()
    }

    fn describe(&self, entry: &Entry) -> Option<Mount> {
        let (directory, is_erofs) = (entry.directory.clone(), entry.kind == "erofs");
        let link = self.root.join("sys/dev/block").join(&entry.device);
        let Ok(mut home) = link.canonicalize() else {
            let is_gone = is_erofs && entry.source.starts_with("/dev/nvme");
            return is_gone.then(|| Mount {
                directory,
                ..Mount::default()
            });
        };
        if home.join("partition").exists() {
            home.pop();
        }
        let nqn = text(home.join("device/subsysnqn"))?;
        let dataset = nqn.strip_prefix(NQN_PREFIX)?.rsplit_once(':')?.0.to_owned();
        // With multipath, `nvme1c2n3` is a path to `nvme1n3`, which on Linux 6.1 counts nothing.
        let disks = self.naming("sys/block", "device/subsysnqn", &nqn);
        let (paths, heads): (Vec<_>, _) = disks.into_iter().partition(|name| name.contains('c'));
        let addresses = (self.controllers(&nqn).into_iter())
            .filter_map(|name| self.attribute(&name, "address"));
        let readahead = number(&home.join("queue/read_ahead_kb"));
        Some(Mount {
            file_bytes: is_erofs.then(|| file_bytes(&directory)).flatten(),
            directory,
            dataset,
            disk: home.file_name()?.to_str()?.into(),
            counted: if paths.is_empty() { heads } else { paths },
            nics: addresses.filter_map(|it| interface(&it)).collect(),
            readahead_bytes: readahead.map(|kibibytes| kibibytes.saturating_mul(1024)),
            nqn,
        })
    }

    /// The entries of a directory in which `file` holds this NQN.
    fn naming(&self, directory: &str, file: &str, nqn: &str) -> Vec<String> {
        let entries = fs::read_dir(self.root.join(directory)).into_iter();
        let entries = entries.flatten().flatten();
        let ours = entries.filter(|it| text(it.path().join(file)).is_some_and(|it| it == nqn));
        let mut names: Vec<_> = ours
            .filter_map(|it| it.file_name().into_string().ok())
            .collect();
        names.sort_unstable();
        names
    }

    fn controllers(&self, nqn: &str) -> Vec<String> {
        self.naming("sys/class/nvme", "subsysnqn", nqn)
    }

    fn attribute(&self, controller: &str, name: &str) -> Option<String> {
        text(self.root.join("sys/class/nvme").join(controller).join(name))
    }

    fn is_live(&self, controller: &str) -> bool {
        (self.attribute(controller, "state")).is_some_and(|state| state == "live")
    }
}

fn number(file: &Path) -> Option<u64> {
    text(file)?.parse().ok()
}

/// EROFS answers from its superblock, which is in memory.
fn file_bytes(directory: &Path) -> Option<f64> {
    let usage = rustix::fs::statvfs(directory).ok()?;
    let files = (usage.f_files.checked_sub(usage.f_ffree)).filter(|&files| files > 2)?;
    let bytes = usage.f_blocks.saturating_mul(usage.f_frsize);
    Some(bytes.saturating_sub(MARGINS) as f64 / files as f64)
}

/// The interface towards a controller's `traddr=...,trsvcid=...`.
fn interface(address: &str) -> Option<String> {
    let field = |name| -> Option<IpAddr> {
        let mut fields = address.split(',');
        fields.find_map(|it| it.strip_prefix(name))?.parse().ok()
    };
    let routed = || {
        let node = field("traddr=")?;
        let any = if node.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        };
        // Connecting a datagram socket looks the route up, and sends nothing.
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect(SocketAddr::new(node, 1)).ok()?;
        Some(socket.local_addr().ok()?.ip())
    };
    let local = (field("src_addr=").or_else(|| field("host_traddr="))).or_else(routed)?;
    let mut interfaces = if_addrs::get_if_addrs().ok()?.into_iter();
    let label = interfaces.find(|it| it.ip() == local)?.name;
    label.split(':').next().map(String::from)
}
