//! From two snapshots of counts to rates.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::cache::DriveStatus;
use crate::node::{CoreMetrics, DatasetMetrics, HostMetrics, Metrics};
use crate::stats::Histogram;

/// Counts are for a second, and latencies in seconds. What no read has measured is None.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rates {
    pub read_bytes: f32,
    pub reads: f32,
    pub failed_reads: f32,
    /// The share of the reads that did not wait for an origin.
    pub hit_ratio: Option<f32>,
    pub read_p50: Option<f32>,
    pub read_p99: Option<f32>,
    pub hit_p50: Option<f32>,
    pub hit_p99: Option<f32>,
    pub miss_p50: Option<f32>,
    pub miss_p99: Option<f32>,
    /// These four count extents.
    pub ram_hits: f32,
    pub drive_hits: f32,
    pub prefetch_hits: f32,
    pub misses: f32,
    pub origin_bytes: f32,
    pub origin_requests: f32,
    pub origin_errors: f32,
    pub prefetch_used_bytes: f32,
    pub prefetch_wasted_bytes: f32,
    pub drive_read_bytes: f32,
    pub drive_written_bytes: f32,
    pub drive_errors: f32,
    pub checksum_errors: f32,
    /// Shares of the time.
    pub mean_load: f32,
    pub peak_load: f32,
    /// These four are readings at the end.
    pub reads_in_flight: u64,
    pub reads_waiting_for_origin: u64,
    pub drive_queue_depth: u64,
    pub celsius: Option<i32>,
}

/// How many reads fell in each bucket. The last bucket has no bound.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Latencies {
    pub bounds: Vec<f64>,
    pub hits: Vec<u64>,
    pub misses: Vec<u64>,
}

/// The time between two snapshots of one run.
pub(super) struct Span<'a> {
    pub first: &'a Metrics,
    pub last: &'a Metrics,
}

/// Something that counts, at both ends of a span. What came meanwhile has no first state.
pub(super) struct Change<'a, T> {
    first: Option<&'a T>,
    pub last: &'a T,
    per_second: f64,
}

impl<T> Change<'_, T> {
    pub fn rate(&self, count: fn(&T) -> u64) -> f32 {
        let growth = count(self.last).saturating_sub(self.first.map_or(0, count));
        (growth as f64 * self.per_second) as f32
    }
}

impl Change<'_, CoreMetrics> {
    pub fn load(&self) -> f32 {
        self.rate(|it| (it.busy_seconds * 1e6) as u64).min(1e6) / 1e6
    }
}

impl<'a> Span<'a> {
    pub fn node(&self) -> Change<'a, Metrics> {
        self.change(Some(self.first), self.last)
    }

    pub fn datasets(&self) -> Vec<Change<'a, DatasetMetrics>> {
        self.changes(|it| &it.datasets, |it| &it.name)
    }

    pub fn hosts(&self) -> Vec<Change<'a, HostMetrics>> {
        self.changes(
            |it| &it.hosts,
            |it| (it.address, &it.host_nqn, &it.dataset, &it.transport),
        )
    }

    pub fn drives(&self) -> Vec<Change<'a, DriveStatus>> {
        self.changes(|it| &it.cache.drives, |it| &it.path)
    }

    pub fn cores(&self) -> Vec<Change<'a, CoreMetrics>> {
        self.changes(|it| &it.cores, |it| it.cpu)
    }

    pub fn rates(&self) -> Rates {
        let (node, datasets, drives) = (self.node(), self.datasets(), self.drives());
        let reads = total(&datasets, |it| it.reads);
        let [hits, misses] = self.histograms();
        let counts = hits.counts.iter().zip(&misses.counts);
        let both = Histogram {
            counts: counts.map(|(hits, misses)| hits + misses).collect(),
            ..hits.clone()
        };
        let quantile = |of: &Histogram, q| of.quantile(q).map(|it| it as f32);
        let loads: Vec<_> = self.cores().iter().map(Change::load).collect();
        let gauge = |of: fn(&CoreMetrics) -> u64| self.last.cores.iter().map(of).sum();
        let healths = drives.iter().filter_map(|it| it.last.health);
        Rates {
            read_bytes: total(&datasets, |it| it.read_bytes),
            reads,
            failed_reads: total(&datasets, |it| it.failed_reads),
            hit_ratio: hit_ratio(reads, total(&datasets, |it| it.missed_reads)),
            read_p50: quantile(&both, 0.5),
            read_p99: quantile(&both, 0.99),
            hit_p50: quantile(&hits, 0.5),
            hit_p99: quantile(&hits, 0.99),
            miss_p50: quantile(&misses, 0.5),
            miss_p99: quantile(&misses, 0.99),
            ram_hits: node.rate(|it| it.cache.ram_hits),
            drive_hits: node.rate(|it| it.cache.drive_hits),
            prefetch_hits: node.rate(|it| it.cache.prefetch.hits),
            misses: node.rate(|it| it.cache.misses),
            origin_bytes: total(&datasets, |it| it.origin.bytes),
            origin_requests: total(&datasets, |it| it.origin.requests),
            origin_errors: total(&datasets, |it| it.origin.errors),
            prefetch_used_bytes: node.rate(|it| it.cache.prefetch.used_bytes),
            prefetch_wasted_bytes: node.rate(|it| it.cache.prefetch.wasted_bytes),
            drive_read_bytes: total(&drives, |it| it.read_bytes),
            drive_written_bytes: total(&drives, |it| it.written_bytes),
            drive_errors: total(&drives, |it| it.errors),
            checksum_errors: node.rate(|it| it.cache.checksum_errors),
            mean_load: sum(loads.iter().copied()) / loads.len().max(1) as f32,
            peak_load: loads.iter().copied().fold(0.0, f32::max),
            reads_in_flight: gauge(|it| it.reads_in_flight),
            reads_waiting_for_origin: gauge(|it| it.reads_waiting_for_origin),
            drive_queue_depth: gauge(|it| it.drive_queue_depth),
            celsius: healths.map(|it| it.celsius).max(),
        }
    }

    pub fn latencies(&self) -> Latencies {
        let [hits, misses] = self.histograms();
        Latencies {
            bounds: hits.bounds,
            hits: hits.counts,
            misses: misses.counts,
        }
    }

    fn histograms(&self) -> [Histogram; 2] {
        [
            self.last.hit_latency.since(&self.first.hit_latency),
            self.last.miss_latency.since(&self.first.miss_latency),
        ]
    }

    fn changes<T, K: Hash + Eq>(
        &self,
        list: fn(&'a Metrics) -> &'a Vec<T>,
        key: fn(&'a T) -> K,
    ) -> Vec<Change<'a, T>> {
        let first: HashMap<_, _> = list(self.first).iter().map(|it| (key(it), it)).collect();
        let change = |last| self.change(first.get(&key(last)).copied(), last);
        list(self.last).iter().map(change).collect()
    }

    fn change<T>(&self, first: Option<&'a T>, last: &'a T) -> Change<'a, T> {
        let seconds = self.last.uptime_seconds - self.first.uptime_seconds;
        Change {
            first,
            last,
            per_second: if seconds > 0.0 { 1.0 / seconds } else { 0.0 },
        }
    }
}

pub(super) fn hit_ratio(reads: f32, missed: f32) -> Option<f32> {
    (reads > 0.0).then(|| (1.0 - missed / reads).max(0.0))
}

fn total<T>(all: &[Change<T>], count: fn(&T) -> u64) -> f32 {
    sum(all.iter().map(|it| it.rate(count)))
}

/// `Iterator::sum` of nothing is minus zero, which would be shown so.
fn sum(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |sum, value| sum + value)
}
