//! An overview in words and plain tables.

use std::time::Duration;

use crate::admin::overview::{Overview, Rates};
use crate::cli::flush;
use crate::cli::output::{printable, size, table};
use crate::config::TCP_PORT;
use crate::node::PreloadState;

pub(super) const BAR: [char; 2] = ['█', '░'];
const BAR_WIDTH: usize = 10;

/// A figure that is followed over time.
pub(super) struct Measure {
    pub title: &'static str,
    pub value: fn(&Rates) -> Option<f32>,
    pub unit: Unit,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Speed,
    Rate,
    Count,
    Share,
    Time,
}

macro_rules! measures {
    ($($title:literal: $field:ident $(as $float:ty)?, $unit:ident;)+) => {
        &[$(Measure {
            title: $title,
            value: |rates| (rates.$field $(as $float)?).into(),
            unit: Unit::$unit,
        }),+]
    };
}

pub(super) const FIGURES: &[Measure] = measures! {
    "Throughput": read_bytes, Speed;
    "Hit ratio": hit_ratio, Share;
    "Latency, p99": read_p99, Time;
    "From the origin": origin_bytes, Speed;
};

pub(super) const DETAILS: &[Measure] = measures! {
    "Reads": reads, Rate;
    "Failed reads": failed_reads, Rate;
    "Hit latency, median": hit_p50, Time;
    "Hit latency, p99": hit_p99, Time;
    "Miss latency, median": miss_p50, Time;
    "Miss latency, p99": miss_p99, Time;
    "Origin requests": origin_requests, Rate;
    "Origin errors": origin_errors, Rate;
    "Prefetch used": prefetch_used_bytes, Speed;
    "Prefetch wasted": prefetch_wasted_bytes, Speed;
    "Extents from RAM": ram_hits, Rate;
    "Extents from drives": drive_hits, Rate;
    "Reads in flight": reads_in_flight as f32, Count;
    "Reads at the origin": reads_waiting_for_origin as f32, Count;
    "Requests at drives": drive_queue_depth as f32, Count;
    "Drive reads": drive_read_bytes, Speed;
    "Drive writes": drive_written_bytes, Speed;
    "Checksum errors": checksum_errors, Rate;
    "Load, mean": mean_load, Share;
    "Load, busiest core": peak_load, Share;
};

impl Unit {
    pub fn write(self, value: impl Into<Option<f32>>) -> String {
        let Some(value) = value.into() else {
            return "-".into();
        };
        match self {
            Self::Speed => format!("{}/s", size(value as u64)),
            Self::Rate if value < 100.0 && value > 0.0 => format!("{value:.1}/s"),
            Self::Rate => format!("{value:.0}/s"),
            Self::Count => format!("{value:.0}"),
            // Rounded down, so that 100% means all of it.
            Self::Share => format!("{}%", (value * 1000.0).floor() / 10.0),
            Self::Time => {
                let time = Duration::try_from_secs_f32(value).unwrap_or_default();
                format!("{time:.1?}")
            }
        }
    }
}

impl Measure {
    pub fn write(&self, rates: &Rates) -> String {
        self.unit.write((self.value)(rates))
    }
}

/// Everything, for a pipe.
pub(super) fn frame(node: &str, overview: &Overview) -> String {
    let verdict = &overview.verdict;
    let mut lines = vec![about(node, overview), String::new()];
    lines.push(format!("{}. {}", verdict.headline, verdict.summary));
    let reasons = verdict.evidence.iter().chain(&verdict.fixes);
    lines.extend(reasons.chain(&verdict.doubt).map(|it| format!("  {it}")));
    lines.extend(overview.alerts.iter().map(|it| format!("! {it}")));
    let measures = FIGURES.iter().chain(DETAILS);
    let measures = measures.map(|it| [it.title.into(), it.write(&overview.now)]);
    let parts = [
        lines.iter().map(|line| safe(line) + "\n").collect(),
        table(&measures.collect::<Vec<_>>()),
        datasets(overview),
        mounts(overview),
        shares(overview),
        preloads(overview),
        hosts(overview),
        drives(overview),
        cores(overview),
    ];
    parts.join("\n")
}

pub(super) fn about(node: &str, overview: &Overview) -> String {
    let uptime = Duration::from_secs(overview.uptime_seconds as u64);
    let (version, uptime) = (&overview.version, humantime::format_duration(uptime));
    format!("{node}, version {version}, up {uptime}")
}

/// One line, with nothing that could drive the terminal or reorder the text around it.
pub(super) fn safe(text: &str) -> String {
    let escape = |c| match c {
        '\n' | '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' => escaped(c),
        '\u{2066}'..='\u{2069}' => escaped(c),
        _ => c.to_string(),
    };
    printable(text).chars().map(escape).collect()
}

fn escaped(character: char) -> String {
    character.escape_default().to_string()
}

pub(super) fn datasets(overview: &Overview) -> String {
    let rows = overview.datasets.iter().map(|it| {
        let about = if it.cached_is_estimate { "~" } else { "" };
        let warmth = match (it.served, &it.error) {
            (true, _) => bar(fraction(it.cached_bytes, it.bytes), about),
            (false, None) => format!("listing: {}", it.files),
            (false, Some(_)) => "not served".into(),
        };
        [
            it.name.clone(),
            warmth,
            size(it.bytes),
            Unit::Speed.write(it.read_bytes),
            Unit::Share.write(it.hit_ratio),
            Unit::Speed.write(it.origin_bytes),
            it.hosts.to_string(),
            it.error.as_ref().unwrap_or(&it.source).clone(),
        ]
    });
    let heading = "DATASET WARMTH SIZE THROUGHPUT HITS ORIGIN HOSTS SOURCE";
    listing(heading, rows, "No datasets")
}

pub(super) fn mounts(overview: &Overview) -> String {
    let address = overview.addresses.first();
    let served = overview.datasets.iter().filter(|it| it.served);
    let rows = served.filter_map(|it| {
        let (address, name) = (address?, &it.name);
        let address = (address.strip_suffix(&format!(":{TCP_PORT}"))).unwrap_or(address);
        // The brackets of IPv6 are a glob to a shell.
        let quote = if address.contains('[') { "'" } else { "" };
        let place = format!("{quote}{address}/{name}{quote}");
        Some([format!("forebay mount {place} /mnt/{name}")])
    });
    listing("MOUNT", rows, "Nothing to mount")
}

pub(super) fn shares(overview: &Overview) -> String {
    let rows = overview.shares.iter().map(|it| {
        let backlog = &it.backlog;
        let conflicts = (backlog.conflicts.iter()).map(|it| format!("conflict: {}", it.copy));
        let troubles = Vec::from_iter(backlog.error.iter().cloned().chain(conflicts));
        let [name, write, waiting, oldest, open, uploaded, room] = flush::row(it);
        [
            name,
            write,
            waiting,
            oldest,
            open,
            uploaded,
            room,
            troubles.join("; "),
        ]
    });
    let heading = "SHARE WRITE WAITING OLDEST OPEN UPLOADED ROOM TROUBLE";
    listing(heading, rows, "No shares")
}

pub(super) fn preloads(overview: &Overview) -> String {
    let rows = overview.preloads.iter().map(|it| {
        let done = match it.state {
            PreloadState::Done => 1.0,
            _ => fraction(it.done_bytes, it.bytes),
        };
        let state = format!("{:?}{}", it.state, if it.pin { ", pinned" } else { "" });
        let unmatched = it
            .unmatched
            .iter()
            .map(|it| format!("no file matches {it}"));
        let notes = [it.globs.join(" ")].into_iter().chain(unmatched);
        [
            it.dataset.clone(),
            bar(done, ""),
            size(it.bytes),
            state.to_lowercase(),
            notes.chain(it.error.clone()).collect::<Vec<_>>().join("; "),
        ]
    });
    listing("PRELOAD PROGRESS SIZE STATE FILES", rows, "No preloads")
}

pub(super) fn hosts(overview: &Overview) -> String {
    let rows = overview.hosts.iter().map(|it| {
        [
            it.address.to_string(),
            it.dataset.clone(),
            Unit::Speed.write(it.read_bytes),
            Unit::Rate.write(it.reads),
            it.total_bytes.map_or("-".into(), size),
            it.transport.as_deref().unwrap_or("-").into(),
            it.io_queues.to_string(),
            it.host_nqn.clone(),
        ]
    });
    let heading = "HOST DATASET THROUGHPUT READS TOTAL VIA QUEUES NQN";
    let more = match overview.host_count.saturating_sub(overview.hosts.len()) {
        0 => String::new(),
        count => format!("{count} not shown: choose with --hosts\n"),
    };
    listing(heading, rows, "No hosts") + &more
}

pub(super) fn drives(overview: &Overview) -> String {
    let rows = overview.drives.iter().map(|it| {
        let health = it.drive.health.map(|health| {
            let (celsius, worn, spare) =
                (health.celsius, health.worn_percent, health.spare_percent);
            format!("{celsius} °C, {worn}% worn, {spare}% spare")
        });
        let health: Vec<_> = health.into_iter().chain(it.warnings.clone()).collect();
        [
            it.drive.path.clone(),
            it.drive.state.to_string(),
            bar(fraction(it.drive.used_bytes, it.drive.size_bytes), ""),
            size(it.drive.size_bytes),
            Unit::Speed.write(it.read_rate),
            Unit::Speed.write(it.write_rate),
            it.drive.errors.to_string(),
            health.join(", "),
        ]
    });
    let heading = "DRIVE STATE USED SIZE READ WRITTEN ERRORS HEALTH";
    let (used, all) = (size(overview.ram_used_bytes), size(overview.ram_bytes));
    listing(heading, rows, "No drives") + &format!("RAM tier: {used} of {all}\n")
}

pub(super) fn cores(overview: &Overview) -> String {
    let rows = overview.cores.iter().map(|it| {
        [
            it.cpu.to_string(),
            bar(it.load, ""),
            it.connections.to_string(),
            it.reads_in_flight.to_string(),
            it.reads_waiting_for_origin.to_string(),
            it.drive_queue_depth.to_string(),
            Unit::Rate.write(it.send_stalls),
        ]
    });
    let heading = "CPU LOAD CONNECTIONS IN-FLIGHT AT-ORIGIN AT-DRIVES SEND-STALLS";
    listing(heading, rows, "No core serves yet")
}

/// Its first line is the heading, or says that there are no rows.
fn listing<const N: usize>(
    heading: &str,
    rows: impl Iterator<Item = [String; N]>,
    empty: &str,
) -> String {
    let mut words = heading.split(' ');
    let mut all = vec![std::array::from_fn(|_| {
        words.next().unwrap_or_default().into()
    })];
    all.extend(rows.map(|row| row.map(|cell| safe(&cell))));
    match all.len() {
        1 => format!("{empty}\n"),
        _ => table(&all),
    }
}

fn fraction(part: u64, whole: u64) -> f32 {
    (part as f64 / whole.max(1) as f64) as f32
}

fn bar(share: f32, about: &str) -> String {
    let full = (share * BAR_WIDTH as f32).round() as usize;
    let cells = (0..BAR_WIDTH).map(|cell| BAR[usize::from(cell >= full)]);
    let cells: String = cells.collect();
    format!("{cells} {about}{}", Unit::Share.write(share))
}
