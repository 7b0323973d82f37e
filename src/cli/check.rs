//! `forebay check`: validates a config file and shows what it comes to on this machine.

use std::path::PathBuf;

use super::output::{print, size, table};
use super::settings::resolve_file;
use crate::cluster::owners;
use crate::config::{ClusterConfig, DatasetConfig, Eviction, Format, Machine, Source};
use crate::node::Plan;

#[derive(clap::Args)]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let machine = Machine::detect();
    let config = resolve_file(&args.config, &machine)?;
    let plan = Plan::new(&config);
    for warning in config.warnings(&machine).iter().chain(&plan.warnings) {
        tracing::warn!("{warning}");
    }

    let mut rows = Vec::new();
    let mut row = |key: &str, value: String| rows.push([key.to_owned(), value]);
    row("state_dir", config.state_dir.display().to_string());
    row("cores", format!("{:?}", config.cores));
    row("memory", size(config.budget.memory));
    row("cache.ram", size(config.budget.ram));
    for drive in &config.drives {
        let used = drive.size.map_or("all of it".into(), size);
        row("cache.drives", format!("{}, {used}", drive.name()));
    }
    for address in &config.listen.tcp {
        row("listen.tcp", address.to_string());
    }
    for address in &config.listen.rdma {
        row("listen.rdma", address.to_string());
    }
    for address in &config.listen.nfs {
        row("listen.nfs", address.to_string());
    }
    row("listen.admin", config.listen.admin.to_string());
    if !config.listen.nfs.is_empty() {
        let clients = Vec::from_iter(config.nfs.clients.iter().map(ToString::to_string));
        let clients = (!clients.is_empty()).then(|| clients.join(", "));
        row("nfs.clients", clients.unwrap_or("loopback only".into()));
    }
    row("auth.required", config.access.required.to_string());
    for host in &config.access.hosts {
        let keys = match (&host.key_file, &host.node_key_file) {
            (None, _) => "no key",
            (Some(_), None) => "proves its key",
            (Some(_), Some(_)) => "proves its key, and may ask for the node's",
        };
        row(
            &format!("host.{}", host.name),
            format!("{}, {keys}", host.nqn),
        );
    }
    if let Some(cluster) = &config.cluster {
        row("cluster.catalog", cluster.catalog.to_string());
        for (name, address) in &cluster.nodes {
            let own = if *name == cluster.node {
                ", this node"
            } else {
                ""
            };
            row("cluster.nodes", format!("{name}, {address}{own}"));
        }
    }
    for dataset in &config.datasets {
        row(&format!("dataset.{}", dataset.name), source(dataset));
        row("", treatment(dataset));
        if let Some(cluster) = &config.cluster {
            row("", ownership(dataset, cluster));
        }
    }
    for share in &config.shares {
        let refresh = humantime::format_duration(share.refresh);
        let summary = format!("{}, write {}, refresh {refresh}", share.source, share.write);
        row(&format!("share.{}", share.name), summary);
    }
    for line in plan.lines {
        row("placement", line);
    }
    print(format!("The config is valid.\n\n{}", table(&rows)))
}

fn ownership(dataset: &DatasetConfig, cluster: &ClusterConfig) -> String {
    let names = Vec::from_iter(cluster.nodes.keys().map(String::as_str));
    let owners = owners(&dataset.name, dataset.shards.unwrap_or(1), &names);
    match (dataset.shards, &owners[..]) {
        (None, &[owner]) => format!("no shards: below 16 TiB, node {} owns it all", names[owner]),
        _ => {
            let owned = owners.iter().filter(|&&at| names[at] == cluster.node);
            format!(
                "this node owns {} of {} shards",
                owned.count(),
                owners.len()
            )
        }
    }
}

fn source(dataset: &DatasetConfig) -> String {
    let mut parts = vec![dataset.source.to_string()];
    if let Source::S3(bucket) | Source::Gcs(bucket) | Source::Azure(bucket) = &dataset.source {
        parts.extend(bucket.endpoint.iter().chain(&bucket.region).cloned());
        parts.extend(bucket.anonymous.then(|| "anonymous".into()));
        parts.extend(bucket.version_ids.then(|| "version IDs".into()));
    }
    parts.extend((dataset.format == Format::Raw).then(|| "raw".into()));
    parts.extend((dataset.hosts.as_ref()).map(|hosts| format!("only for {}", hosts.join(" "))));
    parts.join(", ")
}

fn treatment(dataset: &DatasetConfig) -> String {
    let DatasetConfig { upkeep, policy, .. } = dataset;
    let time = |span: Option<_>, none: &str| {
        span.map_or(none.into(), |it| humantime::format_duration(it).to_string())
    };
    let eviction = match policy.eviction {
        Eviction::Keep => "keep",
        Eviction::Lru => "lru",
    };
    let mut parts = vec![
        format!("eviction {eviction}"),
        format!("quota {}", policy.quota.map_or("none".into(), size)),
        format!("prefetch {}", if policy.prefetch { "on" } else { "off" }),
        format!("refresh {}", time(upkeep.refresh, "never")),
        format!("retention {}", time(upkeep.retention, "forever")),
    ];
    parts.extend(dataset.shards.map(|count| format!("shards {count}")));
    for (name, globs) in [("preload", &upkeep.preload), ("pin", &upkeep.pin)] {
        parts.extend((!globs.is_empty()).then(|| format!("{name} {:?}", Vec::from(globs.clone()))));
    }
    parts.join(", ")
}
