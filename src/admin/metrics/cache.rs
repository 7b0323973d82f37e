//! The metrics of the cache and its drives.

use super::page::Page;
use crate::cache::{DriveState, DriveStatus, Status};

pub(super) fn tiers(page: &mut Page, cache: &Status) {
    let tiers = [
        ("ram", cache.ram_hits),
        ("drive", cache.drive_hits),
        ("prefetch", cache.prefetch.hits),
    ];
    page.rows(["tier"], tiers.map(|(tier, hits)| ([tier.into()], hits)))
        .counter(
            "forebay_cache_hits_total",
            "Extents that reads found in each tier.",
            |hits| hits,
        );
    page.one(cache)
        .gauge(
            "forebay_cache_ram_size_bytes",
            "The RAM tier, with the memory that fetches pass through.",
            |it| it.ram_bytes,
        )
        .gauge(
            "forebay_cache_ram_used_bytes",
            "How much of that holds data.",
            |it| it.ram_used_bytes,
        )
        .gauge(
            "forebay_cache_pending_bytes",
            "Fetched bytes that are not on a drive yet.",
            |it| it.pending_bytes,
        )
        .counter(
            "forebay_cache_checksum_reads_total",
            "Hits that also read checksums from a drive.",
            |it| it.checksum_reads,
        )
        .counter(
            "forebay_cache_checksum_errors_total",
            "Drive reads that failed verification.",
            |it| it.checksum_errors,
        );
}

pub(super) fn drives(page: &mut Page, drives: &[DriveStatus]) {
    let rows = || drives.iter().map(|it| ([it.path.clone()], it));
    page.rows(["drive"], rows())
        .gauge(
            "forebay_drive_online",
            "0 if the drive has failed or is missing.",
            |it| it.state == DriveState::Online,
        )
        .gauge("forebay_drive_size_bytes", "Its size.", |it| it.size_bytes)
        .gauge("forebay_drive_used_bytes", "The cached data on it.", |it| {
            it.used_bytes
        })
        .counter(
            "forebay_drive_read_bytes_total",
            "Bytes that hits read from it.",
            |it| it.read_bytes,
        )
        .counter(
            "forebay_drive_written_bytes_total",
            "Bytes that were written to it.",
            |it| it.written_bytes,
        )
        .counter(
            "forebay_drive_errors_total",
            "Its I/O and checksum errors.",
            |it| it.errors,
        );

    let logs = rows().filter_map(|(labels, it)| Some((labels, it.health?)));
    let ratio = |percent: u8| f64::from(percent) / 100.0;
    page.rows(["drive"], logs)
        .gauge(
            "forebay_drive_critical_warning",
            "The bits of its critical warning, or 0.",
            |it| it.critical_warning,
        )
        .gauge(
            "forebay_drive_temperature_celsius",
            "Its composite temperature.",
            |it| it.celsius,
        )
        .gauge(
            "forebay_drive_spare_ratio",
            "The spare capacity that is left.",
            |it| ratio(it.spare_percent),
        )
        .gauge(
            "forebay_drive_wear_ratio",
            "The rated life that is used, which may pass 1.",
            |it| ratio(it.worn_percent),
        )
        .counter(
            "forebay_drive_media_errors_total",
            "Unrecovered errors in its life.",
            |it| it.media_errors,
        )
        .counter(
            "forebay_drive_unsafe_shutdowns_total",
            "Losses of power with no warning.",
            |it| it.unsafe_shutdowns,
        )
        .counter(
            "forebay_drive_power_on_seconds_total",
            "Its time with power, to the hour.",
            |it| it.power_on_hours.saturating_mul(3600),
        )
        .counter(
            "forebay_drive_lifetime_read_bytes_total",
            "Bytes read from it in its life.",
            |it| it.read_bytes,
        )
        .counter(
            "forebay_drive_lifetime_written_bytes_total",
            "Bytes written to it in its life.",
            |it| it.written_bytes,
        );
}
