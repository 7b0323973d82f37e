//! `forebay catalog`: shows a cluster's claims, and takes them from nodes that are gone.
//!
//! It talks to the catalog itself, so it works with no node running.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;

use super::output::{print, section};
use super::{Usage, remote};
use crate::catalog::{Catalog, Claims, Holding};
use crate::config::File;
use crate::origin::Environment;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List each node's controller IDs, and each share's owner
    Show(Place),
    /// Free the controller IDs and the shares of a node that has left for good
    Forget {
        /// Its name
        node: String,
        #[command(flatten)]
        taking: Taking,
    },
    /// Take a share from an owner that is dead, so that another node can have it
    Release {
        /// Its name
        share: String,
        #[command(flatten)]
        taking: Taking,
    },
}

#[derive(clap::Args)]
struct Place {
    /// The config file of any node of the cluster
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
}

#[derive(clap::Args)]
struct Taking {
    #[command(flatten)]
    place: Place,
    /// How long the holder has to show that it still runs, which stops the command
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_wait)]
    wait: Duration,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    remote::run(async move {
        let (holding, taking, done) = match &args.command {
            Command::Show(place) => return print(show(&open(&place.config)?.claims().await?)),
            Command::Forget { node, taking } => (Holding::Node(node), taking, "Forgot node"),
            Command::Release { share, taking } => (Holding::Share(share), taking, "Released share"),
        };
        let catalog = open(&taking.place.config)?;
        catalog.revoke(holding, taking.wait).await?;
        let (Holding::Node(name) | Holding::Share(name)) = holding;
        print(format!("{done} {name}.\n"))
    })
}

fn open(path: &Path) -> anyhow::Result<Arc<Catalog>> {
    let Some(cluster) = File::read(path)?.cluster()? else {
        bail!(Usage(format!(
            "{path:?} has no [cluster]; give the config of a cluster's node"
        )));
    };
    Ok(Catalog::open(&cluster, &Environment::of_process()))
}

fn show(claims: &Claims) -> String {
    if claims.nodes.is_empty() && claims.shares.is_empty() {
        return "No node has used this catalog yet.\n".into();
    }
    let nodes = claims.nodes.iter().map(|(name, claim)| {
        let ids = claim.controller_ids;
        [name.clone(), format!("{} to {}", ids.first, ids.last)]
    });
    let shares = (claims.shares.iter())
        .map(|(source, claim)| [claim.name.clone(), claim.node.clone(), source.clone()]);
    let text =
        section(["NODE", "CONTROLLER IDS"], nodes) + &section(["SHARE", "OWNER", "SOURCE"], shares);
    text.trim_start().into()
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    let wait = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    match wait <= Duration::from_secs(3600) {
        true => Ok(wait),
        false => Err("write at most 1h".into()),
    }
}
