//! `forebay demo`: serves a dataset to itself over NVMe/TCP, and compares cold reads with warm.
//!
//! It takes a `sample` from the origin, runs a `pass` over it for each state of the cache, and
//! prints a `report`. The node is the one that `serve` runs, in a temporary directory.

mod generated;
mod pass;
mod report;
mod sample;

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::task::spawn_blocking;

use self::generated::Generated;
use self::pass::Workload;
use self::report::Pass;
use self::sample::Piece;
use super::output::{print, size};
use super::settings::{SourceFlags, resolve};
use crate::config::{Config, DriveConfig, Machine, Settings, parse_size};
use crate::initiator::{Address, Disk, Options};
use crate::node::{self, Node, StopSignals};
use crate::origin::{self, Origin, Traffic};

const MIB: u64 = 1 << 20;
const DEFAULT_SIZE: u64 = 1024 * MIB;
/// The sample's checksums are held in memory.
const LARGEST_SIZE: u64 = 1 << 40;
/// Well short of the time after which the node gives up on a fetch.
const LONGEST_DELAY: Duration = Duration::from_secs(5);
const DRIVES: u64 = 2;
const NAME: &str = "demo";

#[derive(clap::Args)]
pub struct Args {
    /// Read from this bucket or directory, in place of generated data
    source: Option<String>,
    /// How much to read [default: 1GiB, or less on a small machine]
    #[arg(long, value_parser = parse_demo_size)]
    size: Option<u64>,
    /// The simulated wait before each reply of the generated origin
    #[arg(long, default_value = "30ms", value_parser = parse_delay, conflicts_with = "source")]
    delay: Duration,
    #[command(flatten)]
    source_flags: SourceFlags,
}

/// Two views of the same objects. The node counts its requests on one, and the other is the truth.
struct Origins {
    served: Arc<dyn Origin>,
    reference: Arc<dyn Origin>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let machine = Machine::detect();
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let settings = Settings {
        state_dir: Some(std::env::temp_dir()),
        tcp: Some(vec![any_port]),
        datasets: Vec::from_iter(args.source.map(|source| args.source_flags.dataset(source))),
        ..Settings::default()
    };
    let config = resolve(&settings, &machine)?;
    let runtime = node::housekeeping(&machine, &config.cores)?;
    // Before the directory exists, so that no signal can leave it behind.
    let mut signals = runtime.block_on(async { StopSignals::catch() })?;
    let home = tempfile::Builder::new().prefix("forebay-demo-").tempdir();
    let home = home.context("cannot make a temporary directory; set TMPDIR to a writable one")?;

    let fitting = DEFAULT_SIZE
        .min(machine.memory / 8)
        .min(free_space(home.path())? / 4);
    let bytes = args.size.unwrap_or((fitting / MIB * MIB).max(MIB));
    let origins = if let Some(dataset) = config.datasets.first() {
        let source = &dataset.source;
        print(format!("Origin  {source}, up to {} of it\n", size(bytes)))?;
        Origins {
            served: origin::open(source)?,
            reference: origin::open(source)?,
        }
    } else {
        let (amount, delay) = (size(bytes), args.delay);
        print(format!(
            "Origin  {amount} of generated shards and small files, \
             with a simulated delay of {delay:?}\n"
        ))?;
        Origins {
            served: Arc::new(Generated::new(bytes, delay)),
            reference: Arc::new(Generated::new(bytes, Duration::ZERO)),
        }
    };

    let mut demo = Demo {
        machine,
        settings,
        home: home.path(),
        node: None,
    };
    let result = runtime.block_on(async {
        let result = tokio::select! {
            result = demo.run(origins, bytes) => result,
            () = signals.next() => Err(anyhow!("interrupted")),
        };
        demo.stop().await.and(result)
    });
    // Lets a cancelled listing finish with the directory before that is removed.
    runtime.shutdown_timeout(Duration::from_secs(2));
    print(result? + "\nTo serve your own data, run: forebay serve s3://BUCKET/PREFIX\n")
}

struct Demo<'a> {
    machine: Machine,
    settings: Settings,
    home: &'a Path,
    /// Kept here so that it can be stopped when [`Self::run`] fails or is dropped.
    node: Option<Arc<Node>>,
}

impl Demo<'_> {
    /// Returns the report.
    async fn run(&mut self, origins: Origins, bytes: u64) -> anyhow::Result<String> {
        let Origins { served, reference } = origins;
        let bar = step("Checksumming the origin", bytes);
        let mut pieces = sample::take(reference, bytes, &bar).await?;
        bar.finish();
        let bytes = pieces.iter().map(Piece::len).sum();
        let config = self.configure(&pieces)?;

        let (node, mut address) = self.start(&config, &served).await?;
        let dataset = node.dataset(NAME).context("the dataset is not served")?;
        let nqn = dataset.nqn().to_owned();
        print(format!(
            "Node    NVMe/TCP on loopback, with {} of RAM tier, {DRIVES} drive files and \
             serving cores {:?}\n",
            size(config.budget.ram),
            config.cores
        ))?;
        let at = address.clone();
        let locate = move || {
            let disk = Disk::open(&at, dataset.nqn(), 1, &Options::default())?;
            sample::locate(&mut pieces, &dataset, disk).map(|()| Workload::new(pieces))
        };
        let workload = Arc::new(spawn_blocking(locate).await??);
        drop(node);

        let mut passes = Vec::new();
        for (name, title, restart) in [
            ("cold", "Reading cold", false),
            ("warm", "Reading warm", false),
            ("restarted", "Reading after a restart", true),
        ] {
            if restart {
                self.stop().await?;
                (_, address) = self.start(&config, &served).await?;
            }
            let (bar, before) = (step(title, bytes), served.traffic());
            let (workload, address, nqn) = (workload.clone(), address.clone(), nqn.clone());
            let read = move || workload.run(&address, &nqn, &bar).inspect(|_| bar.finish());
            let times = spawn_blocking(read).await??;
            let after = served.traffic();
            let traffic = Traffic {
                requests: after.requests - before.requests,
                bytes: after.bytes - before.bytes,
                errors: after.errors - before.errors,
            };
            passes.push(Pass {
                name,
                times,
                traffic,
            });
        }
        Ok(report::render(&workload, &passes))
    }

    /// Gives the node drives that hold the sample, and a RAM tier that does if memory allows.
    fn configure(&mut self, pieces: &[Piece]) -> anyhow::Result<Config> {
        let blocks: u64 = pieces.iter().map(|piece| piece.padded_len() as u64).sum();
        let roomy = (blocks + blocks / 4 + 32 * MIB).next_multiple_of(DRIVES * MIB);
        let free = free_space(self.home)?;
        ensure!(
            roomy < free,
            "the drive files need {} and {:?} has {} free; lower --size or set TMPDIR",
            size(roomy),
            std::env::temp_dir(),
            size(free)
        );
        let drive = |n| DriveConfig {
            path: self.home.join(format!("drive{n}")),
            size: Some(roomy / DRIVES),
        };
        self.settings.drives = (0..DRIVES).map(drive).collect();
        self.settings.state_dir = Some(self.home.join("state"));
        self.settings.ram = Some(roomy.min(self.machine.memory / 4));
        resolve(&self.settings, &self.machine)
    }

    async fn start(
        &mut self,
        config: &Config,
        origin: &Arc<dyn Origin>,
    ) -> anyhow::Result<(Arc<Node>, Address)> {
        let node = Node::with_origins(config.clone(), vec![(NAME.into(), origin.clone())]);
        self.node = Some(node.clone());
        node.clone().start(false).await?;
        let address = *node
            .status()
            .await?
            .tcp
            .first()
            .context("the node has no port")?;
        Ok((node, address.into()))
    }

    async fn stop(&mut self) -> anyhow::Result<()> {
        if let Some(node) = &self.node {
            node.stop().await?;
        }
        self.node = None;
        Ok(())
    }
}

/// Shows a step on standard error: a bar on a terminal, or else one line.
fn step(title: &'static str, bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("  {msg:24} {bar:30.cyan/blue} {bytes:>10} {elapsed:>4}");
    let bar = ProgressBar::new(bytes)
        .with_style(style.expect("the template is valid"))
        .with_message(title)
        .with_finish(ProgressFinish::Abandon);
    if bar.is_hidden() {
        let _ = writeln!(std::io::stderr(), "  {title}");
    }
    bar.tick();
    bar
}

fn free_space(directory: &Path) -> anyhow::Result<u64> {
    let volume = rustix::fs::statvfs(directory)?;
    Ok(volume.f_bavail.saturating_mul(volume.f_frsize))
}

fn parse_demo_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        size @ MIB..=LARGEST_SIZE => Ok(size),
        _ => Err("choose from 1MiB to 1TiB".into()),
    }
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    let delay = humantime::parse_duration(text).ok();
    (delay.filter(|&delay| delay <= LONGEST_DELAY))
        .ok_or_else(|| format!("write it like 30ms, up to {LONGEST_DELAY:?}"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::config::Source;

    #[tokio::test(flavor = "multi_thread")]
    async fn one_wrong_byte_fails_the_demo() {
        let home = tempfile::tempdir().unwrap();
        let origin = |name, byte| {
            let (root, mut bytes) = (home.path().join(name), vec![0; 3 << 20]);
            bytes[(1 << 20) + 5] = byte;
            fs::create_dir(&root).unwrap();
            fs::write(root.join("shard"), bytes).unwrap();
            origin::open(&Source::Directory(root)).unwrap()
        };
        let origins = Origins {
            served: origin("served", 1),
            reference: origin("reference", 0),
        };
        let mut demo = Demo {
            machine: Machine::detect(),
            settings: Settings {
                tcp: Some(vec![(Ipv4Addr::LOCALHOST, 0).into()]),
                ..Settings::default()
            },
            home: home.path(),
            node: None,
        };
        let result = demo.run(origins, 4 * MIB).await;
        demo.stop().await.unwrap();
        assert_eq!(
            result.unwrap_err().to_string(),
            "wrong bytes: \"shard\" differs from the origin within 1048576..2097152"
        );
    }
}
