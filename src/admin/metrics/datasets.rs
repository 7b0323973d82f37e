//! The metrics of what is served: datasets with their preloads and hosts, and shares.

use super::Scrape;
use super::page::Page;
use crate::node::{DatasetMetrics, HostMetrics, Preload, PreloadState};

pub(super) fn totals(page: &mut Page, scrape: &Scrape) {
    // The survey may be of the version before.
    let cached = |it: &DatasetMetrics| {
        it.bytes
            .min(*scrape.cached_bytes.get(&it.name).unwrap_or(&0))
    };
    let rows = scrape.metrics.datasets.iter();
    page.rows(["dataset"], rows.map(|it| ([it.name.clone()], it)))
        .gauge(
            "forebay_dataset_served",
            "1 if hosts can connect to the dataset.",
            |it| it.served,
        )
        .gauge(
            "forebay_dataset_files",
            "Files in the current version.",
            |it| it.files,
        )
        .gauge("forebay_dataset_size_bytes", "Their size.", |it| it.bytes)
        .gauge(
            "forebay_dataset_cached_bytes",
            "How much of the current version is cached.",
            cached,
        )
        .gauge(
            "forebay_dataset_kept_bytes",
            "The space that counts against its quota.",
            |it| it.cache.kept_bytes,
        )
        .gauge(
            "forebay_dataset_pinned_bytes",
            "The space that its pins take.",
            |it| it.cache.pinned_bytes,
        )
        .counter(
            "forebay_dataset_reads_total",
            "Reads that were answered with data.",
            |it| it.reads,
        )
        .counter(
            "forebay_dataset_read_bytes_total",
            "Bytes that were sent to hosts.",
            |it| it.read_bytes,
        )
        .counter(
            "forebay_dataset_missed_reads_total",
            "Reads that waited for the origin.",
            |it| it.missed_reads,
        )
        .counter(
            "forebay_dataset_metadata_reads_total",
            "Reads of inodes and directories.",
            |it| it.metadata_reads,
        )
        .counter(
            "forebay_dataset_sequential_reads_total",
            "Reads that began where a recent one ended.",
            |it| it.sequential_reads,
        )
        .counter(
            "forebay_dataset_failed_reads_total",
            "Reads that were answered with an error.",
            |it| it.failed_reads,
        )
        .counter(
            "forebay_dataset_failed_listings_total",
            "Listings that failed.",
            |it| it.failed_listings,
        )
        .gauge(
            "forebay_dataset_listing_failed",
            "1 if the last attempt to open or list it failed.",
            |it| it.listing_failed,
        )
        .counter(
            "forebay_origin_requests_total",
            "Requests for object bytes, retries included.",
            |it| it.origin.requests,
        )
        .counter(
            "forebay_origin_errors_total",
            "Requests for object bytes that failed.",
            |it| it.origin.errors,
        )
        .counter(
            "forebay_origin_hedges_total",
            "Slow requests that were made a second time.",
            |it| it.cache.prefetch.hedges,
        )
        .counter(
            "forebay_origin_received_bytes_total",
            "Object bytes that were received.",
            |it| it.origin.bytes,
        )
        .gauge(
            "forebay_origin_outage_seconds",
            "For how long fetches have been failing.",
            |it| it.cache.outage_seconds.unwrap_or(0),
        )
        .counter(
            "forebay_prefetch_fetched_bytes_total",
            "Bytes fetched before a reader asked.",
            |it| it.cache.prefetch.bytes,
        )
        .counter(
            "forebay_prefetch_used_bytes_total",
            "Prefetched bytes that were then read.",
            |it| it.cache.prefetch.used_bytes,
        )
        .counter(
            "forebay_prefetch_wasted_bytes_total",
            "Prefetched bytes that were dropped unread.",
            |it| it.cache.prefetch.wasted_bytes,
        );
}

/// By dataset, as globs would make poor labels.
pub(super) fn preloads(page: &mut Page, scrape: &Scrape) {
    let groups = || scrape.preloads.chunk_by(|a, b| a.dataset == b.dataset);
    let sum = |all: &[Preload], bytes: fn(&Preload) -> u64| all.iter().map(bytes).sum::<u64>();
    page.rows(
        ["dataset"],
        groups().map(|it| ([it[0].dataset.clone()], it)),
    )
    .gauge(
        "forebay_preload_size_bytes",
        "What its preloads and pins select.",
        |it| sum(it, |it| it.bytes),
    )
    .gauge(
        "forebay_preload_done_bytes",
        "How much of that they have gone through.",
        |it| sum(it, |it| it.done_bytes),
    );

    let states = [
        ("waiting", PreloadState::Waiting),
        ("running", PreloadState::Running),
        ("done", PreloadState::Done),
        ("failed", PreloadState::Failed),
    ];
    let rows = groups().flat_map(|all| {
        states.map(|(name, state)| {
            let count = all.iter().filter(|it| it.state == state).count();
            ([all[0].dataset.clone(), name.into()], count)
        })
    });
    page.rows(["dataset", "state"], rows).gauge(
        "forebay_preloads",
        "Preloads and pins in each state.",
        |count| count,
    );
}

pub(super) fn shares(page: &mut Page, shares: &[crate::share::Status]) {
    page.rows(["share"], shares.iter().map(|it| ([it.name.clone()], it)))
        .gauge(
            "forebay_share_pending_changes",
            "Uploads and deletions that wait for the origin.",
            |it| it.backlog.pending,
        )
        .gauge(
            "forebay_share_pending_bytes",
            "The written bytes in them.",
            |it| it.backlog.pending_bytes,
        )
        .gauge(
            "forebay_share_oldest_pending_seconds",
            "For how long the first of them has waited.",
            |it| it.backlog.oldest_seconds,
        )
        .gauge(
            "forebay_share_open_bytes",
            "Bytes written to files that are not closed yet.",
            |it| it.backlog.open_bytes,
        )
        .gauge(
            "forebay_share_free_bytes",
            "Room on the drives for more written data.",
            |it| it.free_bytes,
        )
        .gauge(
            "forebay_share_uploads_failing",
            "1 while the next change cannot be uploaded.",
            |it| it.backlog.error.is_some(),
        )
        .counter(
            "forebay_share_uploaded_files_total",
            "Files that were stored, those that a rename copied included.",
            |it| it.uploaded_files,
        )
        .counter("forebay_share_uploaded_bytes_total", "Their size.", |it| {
            it.uploaded_bytes
        })
        .counter(
            "forebay_share_upload_errors_total",
            "Requests to change the origin that failed.",
            |it| it.upload_errors,
        )
        .counter(
            "forebay_share_conflicts_total",
            "Files that somebody else wrote too, since the share was made.",
            |it| it.conflicts_total,
        );
}

pub(super) fn hosts(page: &mut Page, hosts: &[HostMetrics]) {
    let rows = hosts.iter().map(|it| {
        let labels = [
            &it.dataset,
            &it.host_nqn,
            &it.address.to_string(),
            &it.transport,
        ];
        (labels.map(String::clone), it)
    });
    page.rows(["dataset", "host_nqn", "address", "transport"], rows)
        .gauge(
            "forebay_host_io_queues",
            "I/O queues that the host has connected.",
            |it| it.io_queues,
        )
        .counter(
            "forebay_host_reads_total",
            "Reads that were answered with data.",
            |it| it.reads,
        )
        .counter(
            "forebay_host_read_bytes_total",
            "Bytes that were sent to the host.",
            |it| it.read_bytes,
        );
}
