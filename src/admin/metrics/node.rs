//! The metrics of the process, its reads and its reactors.

use super::Scrape;
use super::page::Page;
use crate::node::{CoreMetrics, Metrics};

pub(super) fn process(page: &mut Page, scrape: &Scrape) {
    let (version, commit) = crate::VERSION
        .split_once(" (")
        .unwrap_or((crate::VERSION, ""));
    let build = [version, commit.trim_end_matches(')')].map(String::from);
    page.rows(["version", "revision"], [(build, 1)]).gauge(
        "forebay_build_info",
        "Always 1.",
        |one: u8| one,
    );
    page.one(scrape)
        .gauge("forebay_ready", "1 once start-up is over.", |it| it.ready)
        .gauge(
            "process_start_time_seconds",
            "When the node started, since the Unix epoch.",
            |it| it.start_time,
        )
        .gauge(
            "forebay_memory_resident_bytes",
            "Memory that the process holds, huge pages included.",
            |it| it.metrics.resident_bytes,
        )
        .gauge("forebay_memory_limit_bytes", "The memory setting.", |it| {
            it.metrics.memory_bytes
        })
        .gauge(
            "forebay_connection_limit",
            "The most connections that the node takes.",
            |it| it.metrics.connection_limit,
        )
        .counter(
            "forebay_refused_connections_total",
            "Connections that were refused at that limit.",
            |it| it.metrics.refused_connections,
        );
}

pub(super) fn reads(page: &mut Page, metrics: &Metrics) {
    let latencies = [
        ("hit", &metrics.hit_latency),
        ("miss", &metrics.miss_latency),
    ];
    page.rows(
        ["result"],
        latencies.map(|(result, it)| ([result.into()], it)),
    )
    .histogram(
        "forebay_read_duration_seconds",
        "From the arrival of a read until its bytes were ready.",
    );
    page.one(&metrics.read_sizes)
        .histogram("forebay_read_size_bytes", "The sizes of reads.");
}

pub(super) fn reactors(page: &mut Page, cores: &[CoreMetrics]) {
    page.rows(["cpu"], cores.iter().map(|it| ([it.cpu.to_string()], it)))
        .counter(
            "forebay_reactor_busy_seconds_total",
            "Time at work: neither asleep nor polling in vain.",
            |it| it.busy_seconds,
        )
        .gauge(
            "forebay_reactor_connections",
            "Connections, each of which is one queue.",
            |it| it.connections,
        )
        .gauge(
            "forebay_reactor_reads_in_flight",
            "Reads that have arrived and not been sent.",
            |it| it.reads_in_flight,
        )
        .gauge(
            "forebay_reactor_reads_waiting_for_origin",
            "Those of them that wait for a fetch.",
            |it| it.reads_waiting_for_origin,
        )
        .gauge(
            "forebay_reactor_drive_queue_depth",
            "Requests to drives that have not ended.",
            |it| it.drive_queue_depth,
        )
        .counter(
            "forebay_reactor_send_stalls_total",
            "Times that a socket or NIC would take no more replies.",
            |it| it.send_stalls,
        )
        .counter(
            "forebay_reactor_send_stalled_seconds_total",
            "Time during which that was so for any queue.",
            |it| it.send_stalled_seconds,
        );
}
