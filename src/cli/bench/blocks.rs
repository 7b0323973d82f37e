//! `forebay bench ADDRESS`: measures reads from any NVMe/TCP or NVMe/RDMA target.

use std::time::Duration;

use anyhow::bail;

use super::{count, spans};
use crate::cli::identity::Identity;
use crate::cli::location::{Location, Reach, Subsystem};
use crate::cli::{Usage, output};
use crate::config::parse_size;
use crate::initiator::Options;
use crate::initiator::load::{self, MAX_BUFFERS, Pattern, Report, Workload};
use crate::nvme::fabrics::{MAX_NQN_LEN, Transport};
use crate::nvme::tcp::Digests;

/// The smallest block that any namespace has.
const SECTOR: u64 = 512;

#[derive(clap::Args)]
pub struct Args {
    /// The target, with rdma:// before it for RDMA. The dataset may be left out if it serves only one subsystem
    #[arg(value_name = "ADDRESS[/DATASET]", value_parser = Location::parser())]
    location: Location,
    /// Read this subsystem, without discovery
    #[arg(long, value_parser = parse_nqn)]
    nqn: Option<String>,
    /// The namespace's ID [default: a dataset's shards or extra devices, or else the first]
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(u32).range(1..0xffff_ffff))]
    namespace: Option<u32>,
    /// The order of the reads
    #[arg(short, long, default_value = "random")]
    pattern: Pattern,
    /// The size of each read
    #[arg(short, long, value_name = "SIZE", default_value = "4KiB", value_parser = parse_block_size)]
    block_size: usize,
    /// Reads in flight on each connection
    #[arg(short = 'q', long, value_name = "N", default_value_t = 32, value_parser = count(65_535))]
    depth: usize,
    /// I/O queues to each node that is read, each a connection [default: one for each thread]
    #[arg(short, long, value_name = "N", value_parser = count(1024))]
    connections: Option<usize>,
    /// Threads to share the connections
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = count(1024))]
    threads: usize,
    /// How long to read, such as 500ms, 30s or 2m
    #[arg(short, long, value_name = "TIME", default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// Use header and data digests, over TCP
    #[arg(long)]
    digests: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args, identity: &Identity, reach: Reach) -> anyhow::Result<()> {
    let workload = workload(&args)?;
    let digests = if args.digests {
        Digests::BOTH
    } else {
        Digests::NONE
    };
    let options = Options {
        digests,
        ..identity.options()?
    };
    let subsystem = match args.nqn {
        None => args.location.find(&options, reach)?,
        Some(nqn) => Subsystem {
            nqn,
            addresses: args.location.addresses.to_vec(),
            options,
        },
    };
    let (paths, spans) = spans::find(subsystem.connect()?, args.namespace)?;
    let (nqn, report) = (subsystem.nqn, load::run(paths, &spans, &workload)?);
    if !args.json {
        return output::print(summary(&nqn, &workload, &report));
    }
    #[derive(serde::Serialize)]
    struct Json {
        nqn: String,
        digests: bool,
        #[serde(flatten)]
        workload: Workload,
        #[serde(flatten)]
        report: Report,
    }
    let json = Json {
        nqn,
        digests: args.digests,
        workload,
        report,
    };
    output::print_json(&json)
}

fn workload(args: &Args) -> anyhow::Result<Workload> {
    let &Args {
        pattern,
        block_size,
        depth,
        threads,
        duration,
        ..
    } = args;
    let connections = args.connections.unwrap_or(threads);
    let problem = if !args.location.path.is_empty() {
        "bench reads a whole dataset; leave the path out".into()
    } else if args.location.dataset.is_some() && args.nqn.is_some() {
        "give a dataset or --nqn, not both".into()
    } else if args.digests && args.location.addresses.transport() == Transport::Rdma {
        "RDMA has no digests; leave --digests out".into()
    } else if threads > connections {
        "each thread needs a connection; raise --connections or lower --threads".into()
    } else if block_size as u64 * depth as u64 * connections as u64 > MAX_BUFFERS {
        format!(
            "--block-size times --depth times --connections is over {}; lower one",
            output::size(MAX_BUFFERS)
        )
    } else {
        return Ok(Workload {
            pattern,
            block_size,
            depth,
            connections,
            threads,
            duration,
        });
    };
    bail!(Usage(problem))
}

fn summary(nqn: &str, workload: &Workload, report: &Report) -> String {
    let Workload {
        block_size,
        depth,
        connections,
        threads,
        ..
    } = *workload;
    let Report {
        median_us,
        p99_us,
        max_us,
        ..
    } = report;
    let pattern = match workload.pattern {
        Pattern::Random => "random",
        Pattern::Sequential => "sequential",
    };
    let size = output::size(block_size as u64);
    let rows = [
        ("subsystem", nqn.to_owned()),
        (
            "workload",
            format!(
                "{size} {pattern}, depth {depth}, connections {connections}, threads {threads}"
            ),
        ),
        (
            "read",
            format!("{} in {:.2} s", output::size(report.bytes), report.seconds),
        ),
        ("IOPS", format!("{:.0}", report.iops)),
        (
            "throughput",
            format!("{}/s", output::size(report.bytes_per_second as u64)),
        ),
        (
            "latency",
            format!("median {median_us:.1} µs, p99 {p99_us:.1} µs, max {max_us:.1} µs"),
        ),
    ];
    let table = output::table(&rows.map(|(name, value)| [name.to_owned(), value]));
    let nodes = report.nodes.iter().map(|node| {
        let rate = output::size(node.bytes_per_second as u64);
        let iops = format!("{:.0}", node.iops);
        [node.address.clone(), iops, format!("{rate}/s")]
    });
    match report.nodes.len() {
        ..=1 => table,
        _ => table + &output::section(["NODE", "IOPS", "THROUGHPUT"], nodes),
    }
}

fn parse_nqn(text: &str) -> Result<String, String> {
    if !text.starts_with("nqn.") || text.len() > MAX_NQN_LEN {
        return Err(format!(
            "an NQN starts with \"nqn.\" and has at most {MAX_NQN_LEN} bytes"
        ));
    }
    Ok(text.to_owned())
}

fn parse_block_size(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        size @ SECTOR..=MAX_BUFFERS if size.is_multiple_of(SECTOR) => Ok(size as usize),
        _ => Err(format!(
            "expected a multiple of {SECTOR} bytes, such as 4KiB or 1MiB"
        )),
    }
}

/// A bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or("expected a time such as 500ms, 30s or 2m")
}
