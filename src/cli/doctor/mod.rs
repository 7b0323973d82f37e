//! `forebay doctor`: checks a node or a client, watches it, and names what limits its reads.

mod report;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;

use self::report::Report;
use super::remote::{self, Remote};
use super::settings::resolve_file;
use super::{Usage, output};
use crate::admin::{Client, Rejected};
use crate::config::{File, Machine};
use crate::diagnosis::{Host, Mount, diagnose};
use crate::node::Metrics;
use crate::node::checkup::{Finding, Level, check_config};

#[derive(clap::Args)]
#[command(after_help = "The exit status is 1 if a check finds a fault, whatever limits reads.")]
pub struct Args {
    /// Mounts to watch [default: all Forebay mounts, unless only --config is given]
    #[arg(value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// How long to watch. With 0, it only checks
    #[arg(short, long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u64).range(..=3600))]
    seconds: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Remote,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let runtime = remote::runtime()?;
    let report = runtime.block_on(examine(&args));
    // A check may be stuck in a hung file system.
    runtime.shutdown_background();
    let report = report?;
    output::report(args.json, &report, report.text())?;
    match report.faults() {
        0 => Ok(()),
        1 => bail!("a check found a fault"),
        faults => bail!("the checks found {faults} faults"),
    }
}

async fn examine(args: &Args) -> anyhow::Result<Report> {
    let host = Host::at("/");
    let mut mounts = choose_mounts(args, &host)?;
    let mut checks = Vec::new();
    let node = find_node(args, &mounts, &mut checks).await?;
    if let Some((client, metrics)) = &node {
        let serves = |it: &Mount| metrics.datasets.iter().any(|its| its.name == it.dataset);
        if args.directories.is_empty() {
            mounts.retain(serves);
        } else if let Some(Mount { directory, .. }) =
            (mounts.iter()).find(|it| !it.nqn.is_empty() && !serves(it))
        {
            bail!(Usage(format!(
                "{client} does not serve the dataset in {directory:?}; name the node that does"
            )));
        }
    }
    checks.extend(mounts.iter().flat_map(|mount| host.check(mount)));

    let mut report = Report::default();
    let length = Duration::from_secs(args.seconds);
    let client = node.as_ref().map(|(client, _)| client.clone());
    let of_node = async {
        let outcome = client.as_ref()?.checks().await;
        Some(outcome.unwrap_or_else(|error| vec![Level::Fault.of("node", format!("{error:#}"))]))
    };
    let watching = async {
        let is_wanted = !length.is_zero() && (node.is_some() || !mounts.is_empty());
        if is_wanted {
            tracing::info!("watching for {length:?}");
            return Some(watch::watch(node, &host, &mounts, length).await);
        }
        None
    };
    let (of_node, watched) = tokio::join!(of_node, watching);
    checks.extend(of_node.unwrap_or_default());
    if let Some((observed, findings)) = watched {
        checks.extend(findings);
        report.verdict = Some(diagnose(&observed));
        report.observed = Some(observed);
    }
    report.checks = checks;
    Ok(report)
}

fn choose_mounts(args: &Args, host: &Host) -> anyhow::Result<Vec<Mount>> {
    if args.directories.is_empty() {
        let is_node = args.node.config.is_some() && args.node.admin.is_none();
        return Ok(if is_node { Vec::new() } else { host.mounts() });
    }
    let find = |directory: &PathBuf| {
        let path = (directory.canonicalize())
            .map_err(|error| Usage(format!("cannot find {directory:?}: {error}")))?;
        let mount = host.mount_of(&path).ok_or_else(|| {
            Usage(format!(
                "{directory:?} is not in a Forebay mount; `findmnt -t erofs` lists the likely \
                 ones, and a node is checked with --config FILE"
            ))
        });
        Ok(mount?)
    };
    args.directories.iter().map(find).collect()
}

/// The node and its first snapshot, if it answers. One that is stopped is checked from here.
async fn find_node(
    args: &Args,
    mounts: &[Mount],
    checks: &mut Vec<Finding>,
) -> anyhow::Result<Option<(Client, Metrics)>> {
    let Remote { config, admin, .. } = &args.node;
    if config.is_none() && admin.is_none() && !mounts.is_empty() {
        return Ok(None);
    }
    let local = config.as_deref().filter(|_| admin.is_none());
    let has_no_port = |file: File| file.settings().admin_address().port() == 0;
    let why = if local.map(File::read).transpose()?.is_some_and(has_no_port) {
        "listen.admin has port 0, so a running node must be named with --admin".into()
    } else {
        let client = args.node.client()?;
        match client.metrics().await {
            Ok(metrics) => return Ok(Some((client, metrics))),
            Err(error) if error.is::<Rejected>() => return Err(remote::explain(error)),
            Err(error) if local.is_some() => format!("{error:#}"),
            Err(error) if mounts.is_empty() && admin.is_none() => {
                return Err(error.context("this machine has no Forebay mount"));
            }
            Err(error) => format!("{error:#}"),
        }
    };
    if let Some(path) = local {
        let text = format!("these checks use this shell's limits and credentials: {why}");
        checks.push(Level::Note.of("node", text));
        checks.extend(check_config(resolve_file(path, &Machine::detect())?).await?);
    } else {
        checks.push(Level::Fault.of("node", why));
    }
    Ok(None)
}
