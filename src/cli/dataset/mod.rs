//! `forebay dataset`: adds, lists, refreshes and removes the datasets of a running node.

mod flags;
mod show;

use std::time::Duration;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{HumanCount, ProgressBar};

use self::flags::Flags;
use super::Usage;
use super::output::report;
use super::remote::{self, Remote};
use super::settings::working_directory;
use crate::admin::Client;
use crate::config::{DatasetTable, Invalid};
use crate::node::Addition;

const PROGRESS_PERIOD: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    node: Remote,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve another source, now and after restarts
    Add {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// A URL or a directory, as for `serve`. Without it, the config's dataset is brought back
        source: Option<String>,
        /// Return before the source is listed, and keep the dataset even if that fails
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        settings: Flags,
    },
    /// Show each dataset's state and current version
    List {
        /// Show only this one
        name: Option<String>,
    },
    /// List a source again, and return once what it holds now is served
    Refresh {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Remove a dataset with all its versions, or one old version
    Remove {
        #[arg(value_name = "NAME[@VERSION]", value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// Even if hosts are connected. Their reads then fail
        #[arg(long)]
        force: bool,
    },
    /// Show a dataset's versions, with their dates and hosts
    Versions {
        #[arg(value_name = "NAME[@VERSION]", value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
}

pub fn run(args: Args) -> anyhow::Result<()> {
    remote::run(talk(args))
}

async fn talk(
    Args {
        command,
        json,
        node,
    }: Args,
) -> anyhow::Result<()> {
    match command {
        Command::Add {
            name,
            source,
            no_wait,
            settings,
        } => {
            let settings = source.map(|source| checked(&name, settings.table(&source)));
            let addition = Addition {
                settings: settings.transpose()?,
                no_wait,
            };
            let client = node.trusted_client()?;
            let added = while_listing(&client, &name, client.add(&name, &addition)).await?;
            report(json, &added, show::added(&name, added.as_ref()))
        }
        Command::List { name } => {
            let mut datasets = node.client()?.datasets().await?;
            if let Some(name) = name {
                datasets.retain(|dataset| dataset.name == name);
                let advice = || format!("no dataset {name:?}; `forebay dataset list` shows them");
                datasets.first().with_context(advice)?;
            }
            report(json, &datasets, show::datasets(&datasets))
        }
        Command::Refresh { name } => {
            let client = node.trusted_client()?;
            let refreshed = while_listing(&client, &name, client.refresh(&name)).await?;
            report(json, &refreshed, show::refreshed(&refreshed))
        }
        Command::Remove { name, force } => {
            let removed = node.trusted_client()?.remove(&name, force).await?;
            report(json, &removed, show::removed(&name, &removed))
        }
        Command::Versions { name } => {
            let versions = node.client()?.versions(&name).await?;
            report(json, &versions, show::versions(&versions))
        }
    }
}

/// Checks settings here first, where a relative path has a meaning and a flag can be named.
fn checked(name: &str, mut table: DatasetTable) -> anyhow::Result<DatasetTable> {
    let here = working_directory()?;
    table
        .resolve(name, &here)
        .map_err(|Invalid { key, problem }| {
            let setting = key.strip_prefix(&format!("dataset.{name}."));
            let setting = setting.and_then(|key| key.split('[').next());
            let flag = setting.map_or("NAME".into(), flags::spelling);
            Usage(format!("{flag}: {problem}"))
        })?;
    Ok(table)
}

/// Counts the objects on a terminal while a change waits for a listing.
async fn while_listing<T>(client: &Client, name: &str, change: impl Future<Output = T>) -> T {
    let spinner = ProgressBar::new_spinner();
    let watch = async {
        while !spinner.is_hidden() {
            tokio::time::sleep(PROGRESS_PERIOD).await;
            let mut datasets = client.datasets().await.into_iter().flatten();
            if let Some(objects) = datasets.find_map(|it| it.listing.filter(|_| it.name == name)) {
                spinner.set_message(format!("Listing {name}: {} objects", HumanCount(objects)));
                spinner.tick();
            }
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = change => outcome,
        never = watch => never,
    };
    spinner.finish_and_clear();
    outcome
}
