//! `forebay status`: asks a running node what it is doing.

use anyhow::Context;
use futures_util::TryStreamExt;

use super::output::{print, report, section, size, table};
use super::remote::{self, Remote};
use crate::node::{ClusterStatus, Status};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: Remote,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// List the keys of a dataset that are not valid paths, each with its escaped path
    #[arg(long, value_name = "DATASET", conflicts_with = "json")]
    escaped: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (client, runtime) = (args.node.client()?, remote::runtime()?);
    if let Some(dataset) = args.escaped {
        let mut lines = runtime.block_on(client.escaped(&dataset))?;
        while let Some(chunk) = runtime
            .block_on(lines.try_next())
            .context("the list was cut short")?
        {
            print(chunk)?;
        }
        return Ok(());
    }
    let status = runtime.block_on(client.status())?;
    report(args.json, &status, render(&status))
}

fn render(status: &Status) -> String {
    let Status { version, cache, .. } = status;
    let state = match status.ready {
        _ if status.drained => "drained",
        true => "ready",
        false => "not ready",
    };
    let rdma = status
        .rdma
        .iter()
        .map(|address| format!("rdma://{address}"));
    let tcp = status.tcp.iter().map(ToString::to_string);
    let nfs = status.nfs.iter().map(|address| format!("nfs://{address}"));
    let listening: Vec<_> = tcp.chain(rdma).chain(nfs).collect();
    let (in_ram, on_drives, misses) = (cache.ram_hits, cache.drive_hits, cache.misses);
    let mut summary = vec![
        ("node", format!("{state}, version {version}")),
        ("listening", listening.join(", ")),
        ("cores", format!("{:?}", status.cores)),
        ("memory", size(status.memory_bytes)),
        ("RAM tier", part_of(cache.ram_used_bytes, cache.ram_bytes)),
        (
            "reads",
            format!("{in_ram} RAM hits, {on_drives} drive hits, {misses} misses"),
        ),
        (
            "prefetch",
            format!(
                "{} hits, {} fetched, {} used, {} wasted, {} requests hedged",
                cache.prefetch.hits,
                size(cache.prefetch.bytes),
                size(cache.prefetch.used_bytes),
                size(cache.prefetch.wasted_bytes),
                cache.prefetch.hedges
            ),
        ),
        ("checksum errors", cache.checksum_errors.to_string()),
    ];
    if let Some(cluster) = &status.cluster {
        let ClusterStatus { node, catalog, .. } = cluster;
        summary.push(("cluster", format!("node {node}, catalog {catalog}")));
        summary.extend(cluster.warnings().into_iter().map(|it| ("warning", it)));
    }
    summary.extend(status.opening.iter().map(|it| match &it.error {
        Some(error) => ("not served", format!("{}: {error}", it.name)),
        None => (
            "opening",
            format!("{}, {} objects listed", it.name, it.listed),
        ),
    }));
    summary.extend(status.datasets.iter().filter_map(|it| {
        let error = it.error.as_ref()?;
        Some(("not refreshed", format!("{}: {error}", it.name)))
    }));
    summary.extend(status.datasets.iter().filter_map(|it| {
        let seconds = it.cache.outage_seconds?;
        Some(("origin down", format!("{}: for {seconds} s", it.name)))
    }));
    if let Some(catalog) = &status.catalog {
        let elsewhere = catalog.shares_elsewhere.iter();
        summary.extend(elsewhere.map(|(name, why)| ("not exported", format!("{name}: {why}"))));
    }
    let summary: Vec<_> = summary
        .into_iter()
        .map(|(label, value)| [label.into(), value])
        .collect();

    let datasets = status.datasets.iter().map(|dataset| {
        let about = if dataset.cached_is_estimate {
            "about "
        } else {
            ""
        };
        [
            dataset.name.clone(),
            dataset.files.to_string(),
            dataset.escaped.to_string(),
            about.to_owned() + &part_of(dataset.cached_bytes, dataset.bytes),
            size(dataset.origin.bytes),
            dataset.origin.errors.to_string(),
            dataset.nqn.clone(),
        ]
    });
    let drives = status.drives.iter().map(|drive| {
        [
            drive.path.clone(),
            drive.state.to_string(),
            part_of(drive.used_bytes, drive.size_bytes),
            size(drive.read_bytes),
            size(drive.written_bytes),
            drive.errors.to_string(),
        ]
    });
    let hosts = status.hosts.iter().map(|host| {
        [
            host.peer.to_string(),
            host.subsystem_nqn
                .split(':')
                .nth(1)
                .unwrap_or_default()
                .into(),
            host.io_queues.to_string(),
            if host.authenticated { "proven" } else { "none" }.into(),
            host.host_nqn.clone(),
        ]
    });
    [
        table(&summary),
        section(
            [
                "DATASET", "FILES", "ESCAPED", "CACHED", "FETCHED", "ERRORS", "NQN",
            ],
            datasets,
        ),
        (status.cluster.as_ref()).map_or_else(String::new, |it| cluster_tables(status, it)),
        section(
            ["DRIVE", "STATE", "USED", "READ", "WRITTEN", "ERRORS"],
            drives,
        ),
        super::flush::table(&status.shares),
        super::preload::table(&status.preloads),
        section(["HOST", "DATASET", "QUEUES", "KEY", "NQN"], hosts),
    ]
    .concat()
}

fn cluster_tables(status: &Status, cluster: &ClusterStatus) -> String {
    let members = cluster.members.iter().map(|it| {
        let notes = [
            (it.name == cluster.node).then(|| "this node".into()),
            it.disagrees.then(|| "its list differs".into()),
            (it.error.as_ref()).map(|error| format!("its report cannot be read: {error}")),
        ];
        [
            it.name.clone(),
            it.address.to_string(),
            it.state.name().into(),
            (it.reported_seconds).map_or("never".into(), |age| format!("{age} s ago")),
            it.cached_bytes.map_or("-".into(), size),
            it.version.clone().unwrap_or("-".into()),
            Vec::from_iter(notes.into_iter().flatten()).join(", "),
        ]
    });
    let shards = status.datasets.iter().map(|it| {
        [
            it.name.clone(),
            format!("{} of {}", it.ownership.owned_shards, it.ownership.shards),
            size(it.ownership.owned_bytes),
            size(it.cached_bytes),
        ]
    });
    let heading = [
        "MEMBER", "ADDRESS", "STATE", "REPORTED", "CACHED", "VERSION", "NOTE",
    ];
    section(heading, members) + &section(["DATASET", "SHARDS", "OWNED", "CACHED"], shards)
}

fn part_of(part: u64, whole: u64) -> String {
    format!("{} of {}", size(part), size(whole))
}
