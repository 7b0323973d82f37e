//! A snapshot of a node. These types are the JSON of `forebay status --json`: add, never rename.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::task::{JoinError, spawn_blocking};

use super::record::Time;
use super::slot::Slot;
use super::{ClusterStatus, Node, Ownership, Preload, Refusal, census};
use crate::cache::{self, DriveStatus};
use crate::config::Format;
use crate::origin::Traffic;
use crate::target::Host;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// Whether start-up is over: each dataset is served, has failed or has stalled.
    pub ready: bool,
    /// Whether it asks hosts to read elsewhere.
    #[serde(default)]
    pub drained: bool,
    pub cluster: Option<ClusterStatus>,
    /// Where hosts connect. Empty until the drives are open.
    pub tcp: Vec<SocketAddr>,
    pub rdma: Vec<SocketAddr>,
    #[serde(default)]
    pub nfs: Vec<SocketAddr>,
    pub cores: Vec<usize>,
    pub memory_bytes: u64,
    /// Whether any host has a key.
    #[serde(default)]
    pub has_keys: bool,
    pub datasets: Vec<DatasetStatus>,
    /// The datasets that are not served yet.
    pub opening: Vec<Opening>,
    pub preloads: Vec<Preload>,
    #[serde(default)]
    pub shares: Vec<crate::share::Status>,
    /// None outside a cluster.
    #[serde(default)]
    pub catalog: Option<super::CatalogStatus>,
    pub drives: Vec<DriveStatus>,
    pub cache: cache::Status,
    pub hosts: Vec<Host>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatasetStatus {
    pub name: String,
    pub nqn: String,
    pub source: String,
    pub format: Format,
    /// More than one if its files lie on extra devices, which a mount has to name.
    pub namespaces: u32,
    pub files: u64,
    pub bytes: u64,
    /// How much of `bytes` can be read with no request to the origin.
    pub cached_bytes: u64,
    /// The dataset is too large to count quickly, so `cached_bytes` comes from a sample.
    pub cached_is_estimate: bool,
    #[serde(flatten)]
    pub ownership: Ownership,
    /// How many keys have a path that differs from the key.
    pub escaped: u64,
    pub origin: Traffic,
    #[serde(default)]
    pub cache: cache::Usage,
    /// How many hosts may read it, unless any may.
    pub allowed_hosts: Option<usize>,
    /// Why the last refresh failed, if it did.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opening {
    pub name: String,
    /// Objects listed so far.
    pub listed: u64,
    /// Why the last attempt failed, if it did.
    pub error: Option<String>,
}

/// A row of `dataset list`. Times are in RFC 3339.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatasetInfo {
    pub name: String,
    /// None if its settings cannot be used.
    pub source: Option<String>,
    pub state: DatasetState,
    /// It comes from `dataset add`, and not from the config.
    pub added: bool,
    /// These four describe the current version.
    pub version: Option<String>,
    pub nqn: Option<String>,
    pub files: u64,
    pub bytes: u64,
    /// These two count over all versions.
    pub versions: usize,
    pub hosts: usize,
    /// The objects found so far, while a listing runs.
    pub listing: Option<u64>,
    pub last_listed: Option<String>,
    pub next_listing: Option<String>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DatasetState {
    Served,
    /// Its first listing runs, or waits its turn.
    Listing,
    Failed,
}

/// A row of `dataset versions`. Times are in RFC 3339.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VersionInfo {
    pub version: String,
    pub nqn: String,
    pub current: bool,
    pub files: u64,
    pub bytes: u64,
    pub created: String,
    pub replaced: Option<String>,
    /// None while it is current or connected to, and if versions are kept forever.
    pub expires: Option<String>,
    pub hosts: Vec<Host>,
    /// Why it is not served, if it is not.
    pub error: Option<String>,
}

impl Node {
    pub async fn status(self: &Arc<Self>) -> Result<Status, JoinError> {
        let (node, turn) = (self.clone(), self.surveying.clone().lock_owned().await);
        spawn_blocking(move || {
            let _turn = turn;
            node.survey()
        })
        .await
    }

    pub fn datasets(&self) -> Vec<DatasetInfo> {
        let connected = self.target.host_counts();
        let slots = self.slots();
        slots.iter().map(|slot| info(slot, &connected)).collect()
    }

    /// The versions of `NAME`, the current one and then the newest first, or just `NAME@VERSION`.
    pub fn versions(&self, name: &str) -> Result<Vec<VersionInfo>, Refusal> {
        let ((slot, only), hosts) = (self.find(name)?, self.target.hosts());
        let retention = (slot.source.as_ref().ok()).and_then(|it| it.config.upkeep.retention);
        let state = slot.state();
        let mut dated: Vec<_> = state.record.versions.iter().collect();
        dated.retain(|(version, _)| only.is_none_or(|only| only == *version));
        dated.sort_by_key(|(_, it)| (it.replaced.map(std::cmp::Reverse), it.created));
        let rows = dated.into_iter().filter_map(|(version, dates)| {
            let (dataset, nqn) = (state.versions.get(version)?, slot.nqn(version));
            let hosts = hosts.iter().filter(|host| host.subsystem_nqn == nqn);
            let hosts: Vec<_> = hosts.cloned().collect();
            let expires = dates.expires(retention).filter(|_| hosts.is_empty());
            Some(VersionInfo {
                version: version.clone(),
                current: state.is_current(version),
                files: dataset.as_ref().map_or(0, |it| it.files()),
                bytes: dataset.as_ref().map_or(0, |it| it.bytes()),
                created: dates.created.text(),
                replaced: dates.replaced.map(Time::text),
                expires: expires.map(Time::text),
                error: dataset.as_ref().err().cloned(),
                nqn,
                hosts,
            })
        });
        Ok(rows.collect())
    }

    fn survey(&self) -> Status {
        let ready = self.is_ready();
        let serving = self.serving.get();
        let cache = serving.map(|s| s.cache.status()).unwrap_or_default();
        let (mut served, mut opening, mut preloads) = (Vec::new(), Vec::new(), Vec::new());
        for slot in self.slots() {
            let state = slot.state();
            preloads.extend(state.plan.progress());
            let error = state.failure.as_ref().map(|it| it.message.clone());
            match serving.and(state.dataset(None)) {
                Some(dataset) => served.push((dataset, slot.hosts.clone(), error)),
                None => opening.push(Opening {
                    name: slot.name.clone(),
                    listed: slot.listed(),
                    error,
                }),
            }
        }
        let current: Vec<_> = served.iter().map(|(dataset, ..)| &**dataset).collect();
        let cached = serving.map(|it| census::take(&current, &it.cache));
        let datasets = served.into_iter().zip(cached.unwrap_or_default());
        let usage = |name: &str| serving.map(|it| it.cache.usage(name)).unwrap_or_default();
        let datasets = datasets.map(|((dataset, hosts, error), cached)| DatasetStatus {
            name: dataset.name().into(),
            nqn: dataset.nqn().into(),
            source: dataset.origin().location().into(),
            format: dataset.format(),
            namespaces: dataset.namespace_count(),
            files: dataset.files(),
            bytes: dataset.bytes(),
            cached_bytes: cached.bytes,
            cached_is_estimate: cached.is_estimate,
            ownership: self.ownership(&dataset),
            escaped: dataset.escaped_count(),
            origin: dataset.origin().traffic(),
            cache: usage(dataset.name()),
            allowed_hosts: hosts.map(|hosts| hosts.len()),
            error,
        });
        Status {
            version: crate::VERSION.into(),
            ready,
            drained: self.is_drained(),
            cluster: self.cluster_status(),
            tcp: serving.map(|s| s.tcp.clone()).unwrap_or_default(),
            nfs: serving.map(|s| s.nfs.clone()).unwrap_or_default(),
            rdma: serving.map(|s| s.rdma.clone()).unwrap_or_default(),
            cores: self.config.cores.clone(),
            memory_bytes: self.config.budget.memory,
            has_keys: (self.config.access.hosts.iter()).any(|host| host.key_file.is_some()),
            datasets: datasets.collect(),
            opening,
            preloads,
            shares: self.share_statuses(),
            catalog: self.catalog_status(),
            drives: cache.drives.clone(),
            cache,
            hosts: self.target.hosts(),
        }
    }
}

fn info(slot: &Slot, connected: &HashMap<String, usize>) -> DatasetInfo {
    let state = slot.state();
    let (current, source) = (state.dataset(None), slot.source.as_ref().ok());
    let hosts = state.versions.keys().map(|it| connected.get(&slot.nqn(it)));
    DatasetInfo {
        name: slot.name.clone(),
        source: source.map(|it| it.versions.origin().location().into()),
        state: match (&current, &state.failure) {
            (Some(_), _) => DatasetState::Served,
            (None, Some(_)) => DatasetState::Failed,
            (None, None) => DatasetState::Listing,
        },
        added: state.record.added.is_some(),
        version: state.current.clone(),
        nqn: current.as_ref().map(|it| it.nqn().into()),
        files: current.as_ref().map_or(0, |it| it.files()),
        bytes: current.as_ref().map_or(0, |it| it.bytes()),
        versions: state.versions.len(),
        hosts: hosts.flatten().sum(),
        listing: state.is_listing.then(|| slot.listed()),
        last_listed: state.record.listed.map(Time::text),
        next_listing: state.due.map(Time::text),
        error: state.failure.as_ref().map(|it| it.message.clone()),
    }
}
