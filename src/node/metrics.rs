//! A node's counts since it started. These types are the JSON of the API: add, never rename.
//!
//! A snapshot looks up no extent, so it is cheap enough to take every second.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::slot::Slot;
use super::{ClusterStatus, Node, Ownership};
use crate::cache;
use crate::origin::Traffic;
use crate::stats::{Buckets, Counter, Histogram};
use crate::target::{Books, Meter, Seats, Totals};

const MICROS: f64 = 1e6;
const NANOS: f64 = 1e9;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    pub uptime_seconds: f64,
    /// The `memory` setting, and what the process holds.
    pub memory_bytes: u64,
    pub resident_bytes: u64,
    /// Seconds from a read command's arrival until its bytes were ready.
    pub hit_latency: Histogram,
    /// The same, for those that waited for an origin.
    pub miss_latency: Histogram,
    /// In bytes.
    pub read_sizes: Histogram,
    pub cache: cache::Status,
    /// In order of name, served or not.
    pub datasets: Vec<DatasetMetrics>,
    pub shares: Vec<crate::share::Status>,
    /// Those that have disconnected stay, with no queues.
    pub hosts: Vec<HostMetrics>,
    pub cores: Vec<CoreMetrics>,
    /// The most connections that the cores take together.
    pub connection_limit: usize,
    pub refused_connections: u64,
    pub drained: bool,
    pub cluster: Option<ClusterStatus>,
}

/// The counts are over all versions, and the sizes are those of the current one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DatasetMetrics {
    pub name: String,
    pub served: bool,
    pub files: u64,
    pub bytes: u64,
    #[serde(flatten)]
    pub ownership: Ownership,
    /// Read commands that were answered with data.
    pub reads: u64,
    pub read_bytes: u64,
    /// Those that waited for the origin.
    pub missed_reads: u64,
    /// Those that began in the superblock, inodes or directories.
    pub metadata_reads: u64,
    /// Those that began where a recent one on their queue had ended.
    pub sequential_reads: u64,
    /// Read commands that the cache could not answer. They are not among `reads`.
    pub failed_reads: u64,
    pub failed_listings: u64,
    /// The last attempt to open or list it did.
    pub listing_failed: bool,
    pub origin: Traffic,
    pub cache: cache::Usage,
}

/// One host's use of one dataset over one path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostMetrics {
    /// What the host calls itself, unchecked. Hosts past the limit are `other`, at 0.0.0.0.
    pub host_nqn: String,
    pub address: IpAddr,
    pub dataset: String,
    /// `tcp`, `rdma` or `nfs`.
    pub transport: String,
    pub io_queues: usize,
    pub reads: u64,
    pub read_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CoreMetrics {
    pub cpu: usize,
    /// Time spent working: neither asleep, nor polling and finding nothing.
    pub busy_seconds: f64,
    pub connections: usize,
    /// Read commands that have arrived and not been sent.
    pub reads_in_flight: u64,
    pub reads_waiting_for_origin: u64,
    /// Requests to drives that have not ended.
    pub drive_queue_depth: u64,
    /// How often a queue had replies ready that its socket or NIC would not take.
    pub send_stalls: u64,
    /// The time during which that was so for any of the core's queues.
    pub send_stalled_seconds: f64,
}

/// Where the data plane counts.
#[derive(Clone)]
pub struct Meters {
    books: Arc<Books>,
    seats: Arc<Seats>,
    pub cores: Vec<Arc<Meter>>,
}

impl Meters {
    pub fn new(cores: usize, seats: Arc<Seats>) -> Self {
        let books = Arc::<Books>::default();
        Self {
            cores: (0..cores).map(|_| Meter::new(Arc::clone(&books))).collect(),
            books,
            seats,
        }
    }

    fn core(&self, core: usize, cpu: usize) -> CoreMetrics {
        let (meter, seconds) = (&self.cores[core], |it: &Counter| it.get() as f64 / NANOS);
        CoreMetrics {
            cpu,
            busy_seconds: seconds(&meter.busy_nanos),
            connections: self.seats.taken_on(core),
            reads_in_flight: meter.in_flight.get(),
            reads_waiting_for_origin: meter.waiting.get(),
            drive_queue_depth: meter.drive_depth.get(),
            send_stalls: meter.stalls.get(),
            send_stalled_seconds: seconds(&meter.stalled_nanos),
        }
    }
}

impl Node {
    pub fn metrics(&self) -> Metrics {
        let (serving, slots) = (self.serving.get(), self.slots());
        let meters = serving.map(|it| &it.meters);
        let exists = |name: &str| super::lock(&self.slots).contains_key(name);
        let summary = meters.map(|it| it.books.summary(exists));
        let summary = summary.unwrap_or_default();
        let datasets = slots.iter().map(|slot| {
            let totals = summary.datasets.get(&slot.name).copied();
            self.dataset_metrics(slot, totals.unwrap_or_default())
        });
        let hosts = (summary.accounts.iter()).map(|(account, queues, totals)| HostMetrics {
            host_nqn: account.host_nqn.clone(),
            address: account.address,
            dataset: account.dataset.clone(),
            transport: account.transport.into(),
            io_queues: *queues,
            reads: totals.reads,
            read_bytes: totals.bytes,
        });
        let cores = self.config.cores.iter().enumerate();
        let cores = cores.filter_map(|(core, &cpu)| Some(meters?.core(core, cpu)));
        let each = || meters.into_iter().flat_map(|it| &it.cores);
        Metrics {
            uptime_seconds: self.started.elapsed().as_secs_f64(),
            memory_bytes: self.config.budget.memory,
            resident_bytes: resident_bytes(),
            hit_latency: Buckets::total(each().map(|it| &it.hits), MICROS),
            miss_latency: Buckets::total(each().map(|it| &it.misses), MICROS),
            read_sizes: Buckets::total(each().map(|it| &it.sizes), 1.0),
            cache: serving.map(|it| it.cache.status()).unwrap_or_default(),
            datasets: datasets.collect(),
            shares: self.share_statuses(),
            hosts: hosts.collect(),
            cores: cores.collect(),
            connection_limit: meters.map_or(0, |it| it.seats.limit()),
            refused_connections: meters.map_or(0, |it| it.seats.refusals()),
            drained: self.is_drained(),
            cluster: self.cluster_status(),
        }
    }

    fn dataset_metrics(&self, slot: &Slot, totals: Totals) -> DatasetMetrics {
        let (current, failed_listings, listing_failed) = {
            let state = slot.state();
            (
                state.dataset(None),
                state.failed_listings,
                state.failure.is_some(),
            )
        };
        let (serving, source) = (self.serving.get(), slot.source.as_ref().ok());
        let origin = source.map(|it| it.versions.origin().traffic());
        let cache = serving.map(|it| it.cache.usage(&slot.name));
        DatasetMetrics {
            name: slot.name.clone(),
            served: serving.is_some() && current.is_some(),
            files: current.as_ref().map_or(0, |it| it.files()),
            bytes: current.as_ref().map_or(0, |it| it.bytes()),
            ownership: current.map(|it| self.ownership(&it)).unwrap_or_default(),
            reads: totals.reads,
            read_bytes: totals.bytes,
            missed_reads: totals.missed,
            metadata_reads: totals.metadata,
            sequential_reads: totals.sequential,
            failed_reads: totals.failed,
            failed_listings,
            listing_failed,
            origin: origin.unwrap_or_default(),
            cache: cache.unwrap_or_default(),
        }
    }
}

/// Linux leaves reserved huge pages out of a process's resident size.
fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = |line: &str| {
        let value = (line.strip_prefix("VmRSS:")).or(line.strip_prefix("HugetlbPages:"))?;
        value.trim_end_matches("kB").trim().parse::<u64>().ok()
    };
    status.lines().filter_map(kib).sum::<u64>() << 10
}
