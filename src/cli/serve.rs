//! `forebay serve`: runs a node in the foreground until SIGTERM or SIGINT. SIGHUP reads its config again.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use clap::ArgGroup;

use super::output::{print, size};
use super::settings::{SourceFlags, read_file, resolve};
use super::{Usage, paste};
use crate::admin;
use crate::config::{
    ADMIN_PORT, Config, DatasetSettings, DriveConfig, Format, Machine, Settings, TCP_PORT,
    parse_address, parse_size,
};
use crate::node::{self, ConfigWatch, Node, StopSignals, Supervisor};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("what").required(true).args(["source", "config"]))]
pub struct Args {
    /// What to serve: s3://BUCKET/PREFIX, the same with gs:// or az://, file:///DIRECTORY or a directory's path
    source: Option<String>,
    /// Take every setting from this file
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["SourceFlags", "NodeFlags"])]
    config: Option<PathBuf>,
    /// List each source again, and serve what it holds now as a new version
    #[arg(long)]
    refresh: bool,
    /// What the disk holds: erofs, with a file for each object, or raw, the one object that SOURCE names
    #[arg(long, value_parser = Format::parse, conflicts_with = "config")]
    format: Option<Format>,
    #[command(flatten)]
    source_flags: SourceFlags,
    #[command(flatten)]
    node_flags: NodeFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Options for any SOURCE")]
struct NodeFlags {
    /// The dataset's name [default: the source's last component]
    #[arg(long)]
    name: Option<String>,
    /// Where hosts connect; may be repeated [default: 127.0.0.1:4420]
    #[arg(long, value_name = "ADDRESS", value_parser = |s: &str| parse_address(s, TCP_PORT))]
    listen: Option<Vec<SocketAddr>>,
    /// Where hosts connect over RDMA; may be repeated
    #[arg(long, value_name = "ADDRESS", value_parser = |s: &str| parse_address(s, TCP_PORT))]
    rdma: Vec<SocketAddr>,
    /// Where the HTTP API listens [default: 127.0.0.1:9420]
    #[arg(long, value_name = "ADDRESS", value_parser = |s: &str| parse_address(s, ADMIN_PORT))]
    admin: Option<SocketAddr>,
    /// A file, block device or PCI address to cache on; may be repeated. A new file needs a size
    #[arg(long, value_name = "PATH[:SIZE]", value_parser = parse_drive)]
    drive: Vec<DriveConfig>,
    /// The limit for the whole process [default: a quarter of the machine's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The RAM tier's part of that; 0 turns it off [default: about half]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    ram: Option<u64>,
    /// The numbers of the CPUs that serve, such as 2,3 [default: half of them, at most 8]
    #[arg(long, value_name = "CPUS", value_delimiter = ',')]
    cores: Option<Vec<usize>>,
    /// Where manifests and the admin token are kept [default: /var/lib/forebay for root, else ~/.local/state/forebay]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let machine = Machine::detect();
    let mut file = None;
    let config = match (args.config, args.source) {
        (Some(path), _) => {
            let (config, as_written) = read_file(&path, &machine)?;
            file = Some((path, as_written));
            config
        }
        (None, Some(source)) if source.ends_with(".toml") && Path::new(&source).is_file() => {
            bail!(Usage(format!(
                "{source:?} is not a source; put --config before a config file"
            )))
        }
        (None, source) => {
            let mut dataset = args.source_flags.dataset(source.unwrap_or_default());
            dataset.format = args.format.unwrap_or_default();
            resolve(&args.node_flags.settings(dataset), &machine)?
        }
    };
    for warning in config.warnings(&machine) {
        tracing::warn!("{warning}");
    }
    let runtime = node::housekeeping(&machine, &config.cores)?;
    let result = runtime.block_on(async {
        let watch = file.map(|(path, as_written)| ConfigWatch::new(path, machine, as_written));
        serve(config, watch.transpose()?, args.refresh).await
    });
    // A listing may be stuck in a hung file system, and nothing that is left needs to finish.
    runtime.shutdown_background();
    result
}

async fn serve(config: Config, watch: Option<ConfigWatch>, relist: bool) -> anyhow::Result<()> {
    let mut signals = StopSignals::catch()?;
    tracing::info!(
        cores = ?config.cores,
        memory = size(config.budget.memory),
        ram = size(config.budget.ram),
        drives = config.drives.len(),
        "starting forebay {}",
        crate::VERSION
    );
    let listener = tokio::select! {
        listener = node::listen(config.listen.admin) => listener,
        () = signals.next() => return Ok(()),
    };
    let listener = listener.context("the admin API (listen.admin or --admin)")?;
    tracing::info!(address = %listener.local_addr()?, "listening for the admin API");
    let token = admin::Token::establish(&config.state_dir)?;
    let node = Node::new(config);
    tokio::spawn(admin::serve(listener, node.clone(), token));
    let supervisor = Supervisor::start(&node);

    let result = tokio::select! {
        Err(error) = start(&node, watch, relist) => Err(error),
        () = signals.next() => {
            tracing::info!("stopping");
            Ok(())
        }
    };
    drop(supervisor);
    let stop = async { tokio::join!(node.take_leave(), node.stop()).1 };
    tokio::select! {
        stopped = stop => result.and(stopped),
        () = signals.next() => bail!("stopped by a second signal before the drives were flushed"),
    }
}

/// Starts the node and follows its config file. Returns only if the start fails.
async fn start(
    node: &Arc<Node>,
    watch: Option<ConfigWatch>,
    relist: bool,
) -> anyhow::Result<Infallible> {
    node.open(relist).await?;
    let Some(watch) = watch else {
        // A source that was typed in and does not answer is more often mistyped than down.
        return announce(node, false).await;
    };
    tokio::select! {
        failure = announce(node, true) => failure,
        never = watch.follow(node) => Ok(never),
        never = node.keep_in_touch() => Ok(never),
    }
}

/// Tells the user how to reach the node, once it is ready.
async fn announce(node: &Arc<Node>, patient: bool) -> anyhow::Result<Infallible> {
    node.settle(patient).await?;
    tracing::info!("ready");
    let status = node.status().await?;
    // Hosts still need serving if nobody reads this.
    tokio::task::spawn_blocking(move || {
        if let Err(error) = print(paste::script(&status)) {
            tracing::warn!("cannot print the commands for clients: {error:#}");
        }
    });
    std::future::pending().await
}

impl NodeFlags {
    fn settings(self, mut dataset: DatasetSettings) -> Settings {
        dataset.name = self.name;
        Settings {
            state_dir: self.state_dir,
            cores: self.cores,
            memory: self.memory,
            ram: self.ram,
            drives: self.drive,
            tcp: self.listen,
            rdma: self.rdma,
            admin: self.admin,
            datasets: vec![dataset],
            ..Settings::default()
        }
    }
}

fn parse_drive(text: &str) -> Result<DriveConfig, String> {
    if let Ok(polled) = DriveConfig::at_pci(text, None) {
        return Ok(polled);
    }
    // Names in /dev/disk/by-path hold colons of their own.
    let sized = |(_, size): &(&str, &str)| !size.contains('/') && !PathBuf::from(text).exists();
    let (path, size) = match text.rsplit_once(':').filter(sized) {
        Some((path, size)) => (path.into(), Some(parse_size(size)?)),
        None => (text.into(), None),
    };
    Ok(DriveConfig { path, size })
}
