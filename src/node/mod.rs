//! Start-up and shutdown: the only place that wires the other modules together.
//!
//! A [`Node`] can report its status from the moment that it is made. [`Node::open`] then does the
//! steps that fail quickly (manifests, drives, ports), and [`Node::settle`] waits for the one that
//! may take long (listing).
//!
//! Each dataset has a `slot`, which holds its versions and has a `record` on disk. A task of its own
//! lists it (`listing`), so no source waits for another. `changes` adds and removes datasets.
//! In a cluster, it also has to `follow` the catalog, where the node has its `claims`.

mod allowance;
mod census;
mod changes;
pub mod checkup;
mod claims;
mod cluster;
mod data_plane;
mod doorbell;
mod expiry;
mod follow;
mod listing;
mod metrics;
mod placement;
mod preload;
mod process;
mod reactor;
mod record;
mod shares;
mod slot;
mod startup;
mod status;
mod supervisor;
mod versioned;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, Notify};
use tokio::task::{JoinHandle, spawn_blocking};

pub use changes::{Addition, Refreshed, Refusal, Removed};
pub use claims::CatalogStatus;
pub use cluster::{ClusterStatus, ConfigWatch, Drain, Leaver, MemberState, Ownership};
pub use data_plane::DataPlane;
pub use metrics::{CoreMetrics, DatasetMetrics, HostMetrics, Metrics};
pub use placement::{Plan, choose_cores, reserve_huge_pages};
pub use preload::{Preload, PreloadState, Wish};
pub use process::{StopSignals, end_on_panic, housekeeping};
pub use status::{DatasetInfo, DatasetState, DatasetStatus, Status, VersionInfo};
pub use supervisor::Supervisor;

use self::allowance::Allowance;
use self::slot::Slot;
use crate::cache::Cache;
use crate::catalog::Catalog;
use crate::config::Config;
use crate::dataset::Dataset;
use crate::mutex::lock;
use crate::nfs::Exports;
use crate::origin::{Environment, Origin};
use crate::target::Target;

pub struct Node {
    config: Config,
    started: Instant,
    target: Arc<Target>,
    cluster: cluster::Cluster,
    /// None outside a cluster.
    catalog: Option<Arc<Catalog>>,
    standing: std::sync::Mutex<claims::Standing>,
    exports: Arc<Exports>,
    /// Locked while it starts, so that a stop waits until the drives are in a known state.
    data_plane: Arc<Mutex<Option<DataPlane>>>,
    serving: OnceLock<Serving>,
    /// Origins that stand in for sources, by dataset.
    origins: BTreeMap<String, Arc<dyn Origin>>,
    environment: Environment,
    slots: std::sync::Mutex<BTreeMap<String, Arc<Slot>>>,
    /// Held while a dataset is added or removed, but not while it is listed.
    roster: Mutex<()>,
    allowance: Allowance,
    grants: std::sync::Mutex<Vec<Weak<preload::Grant>>>,
    /// The task that expires versions and keeps the claims, from when the ports are open until the
    /// node stops. Datasets change only then.
    upkeep: std::sync::Mutex<Option<JoinHandle<()>>>,
    /// Told when a dataset stops holding readiness up.
    settling: Notify,
    ready: AtomicBool,
    /// Held while a status looks into the index, so that many requests occupy one thread.
    surveying: Arc<Mutex<()>>,
}

/// What others may see of the data plane once it runs.
struct Serving {
    cache: Arc<Cache>,
    meters: metrics::Meters,
    shares: Vec<Arc<crate::share::Share>>,
    tcp: Vec<SocketAddr>,
    rdma: Vec<SocketAddr>,
    nfs: Vec<SocketAddr>,
    nfs_service: Weak<crate::nfs::Service>,
}

impl Node {
    /// A node for the configured datasets, and those that were added to its state directory.
    pub fn new(config: Config) -> Arc<Self> {
        Self::with_origins(config, Vec::new())
    }

    /// A node that serves these named origins, if there are any, in place of the configured sources.
    pub fn with_origins(config: Config, origins: Vec<(String, Arc<dyn Origin>)>) -> Arc<Self> {
        let target = Arc::new(Target::new().guarded(&config.access));
        let environment = Environment::of_process().hiding(config.private_paths());
        Arc::new(Self {
            catalog: (config.cluster.as_ref()).map(|it| Catalog::open(it, &environment)),
            standing: Default::default(),
            exports: Arc::new(Exports::new(config.nfs.clone())),
            allowance: Allowance::new(config.budget.datasets),
            cluster: cluster::Cluster::new(&config, &target),
            target,
            environment,
            config,
            started: Instant::now(),
            data_plane: Arc::default(),
            serving: OnceLock::new(),
            origins: origins.into_iter().collect(),
            slots: Default::default(),
            roster: Mutex::default(),
            grants: Default::default(),
            upkeep: Default::default(),
            settling: Notify::new(),
            ready: AtomicBool::new(false),
            surveying: Arc::default(),
        })
    }

    /// [Opens](Self::open) the node and waits until it [settles](Self::settle), with no patience.
    pub async fn start(self: Arc<Self>, relist: bool) -> anyhow::Result<()> {
        self.open(relist).await?;
        self.settle(false).await
    }

    /// Ends every listing and connection, and flushes the drives.
    pub async fn stop(&self) -> anyhow::Result<()> {
        self.ready.store(false, Ordering::Release);
        let upkeep = lock(&self.upkeep).take();
        end(upkeep).await;
        for slot in self.slots() {
            slot.end_tasks().await;
        }
        if let Some(data_plane) = self.data_plane.lock().await.take() {
            spawn_blocking(|| data_plane.stop()).await?;
        }
        Ok(())
    }

    /// Whether start-up has [settled](Self::settle).
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Acquire)
    }

    /// The version that `NAME` or `NAME@VERSION` stands for, if it is served.
    pub fn dataset(&self, name: &str) -> Option<Arc<Dataset>> {
        let (slot, version) = self.find(name).ok()?;
        slot.state().dataset(version)
    }

    /// In order of name.
    fn slots(&self) -> Vec<Arc<Slot>> {
        lock(&self.slots).values().cloned().collect()
    }

    async fn start_data_plane(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut place = self.data_plane.clone().lock_owned().await;
        let (node, housekeeping) = (self.clone(), Handle::current());
        let start = move || {
            node.target.gate.start()?;
            let (target, exports) = (node.target.clone(), node.exports.clone());
            let data_plane = DataPlane::start(&node.config, housekeeping, target, exports)?;
            for address in data_plane.tcp_addresses() {
                tracing::info!(%address, "listening for NVMe/TCP");
            }
            for address in data_plane.nfs_addresses() {
                tracing::info!(%address, "listening for NFS");
            }
            node.serving.get_or_init(|| Serving {
                cache: data_plane.cache().clone(),
                meters: data_plane.meters().clone(),
                shares: data_plane.shares.0.clone(),
                tcp: data_plane.tcp_addresses().to_vec(),
                rdma: data_plane.rdma_addresses().to_vec(),
                nfs: data_plane.nfs_addresses().to_vec(),
                nfs_service: data_plane.nfs().map(Arc::downgrade).unwrap_or_default(),
            });
            *place = Some(data_plane);
            Ok(())
        };
        spawn_blocking(start).await?
    }
}

/// Stops tasks, and waits until they have let go of what they held.
async fn end(tasks: impl IntoIterator<Item = JoinHandle<()>>) {
    for task in tasks {
        task.abort();
        // It was cancelled, or its panic has been reported.
        let _ = task.await;
    }
}

/// Spells out up to `most` names, and counts the rest.
fn some_of(names: impl ExactSizeIterator<Item = String>, most: usize) -> String {
    let more = names.len().saturating_sub(most);
    let named = names.take(most).collect::<Vec<_>>().join(", ");
    match more {
        0 => named,
        _ => format!("{named} and {more} more"),
    }
}

/// Opens a port in the way that the fabric's are opened, with a short wait if it is busy.
pub async fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = spawn_blocking(move || data_plane::listen(address)).await??;
    Ok(TcpListener::from_std(listener)?)
}
