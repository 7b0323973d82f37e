//! `forebay preload`: gets a dataset's files into a running node's cache, and keeps them there.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use clap::ArgGroup;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::output::{BYTES_BAR, counted, report, section, size};
use super::remote::{self, Remote};
use crate::admin::Client;
use crate::node::{Preload, PreloadState, Wish};

const POLL: Duration = Duration::from_millis(200);
/// Where there is no terminal for a bar, a line is logged this often.
const LOG_PERIOD: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(group = ArgGroup::new("other").conflicts_with_all(["pin", "wait"]))]
pub struct Args {
    #[arg(value_name = "DATASET[@VERSION]", value_parser = NonEmptyStringValueParser::new())]
    dataset: String,
    /// Which files, relative to the source, as in 'train/*.tar' [default: all]
    #[arg(value_name = "GLOB")]
    globs: Vec<String>,
    /// Never evict them
    #[arg(long)]
    pin: bool,
    /// Show progress, and return once they are cached
    #[arg(long)]
    wait: bool,
    /// Stop and forget the preloads and pins of these globs, or all of them
    #[arg(long, group = "other")]
    cancel: bool,
    /// As --cancel, for pins only
    #[arg(long, group = "other")]
    unpin: bool,
    /// Show the dataset's preloads and pins
    #[arg(long, group = "other", conflicts_with = "globs")]
    list: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Remote,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    remote::run(talk(args))
}

async fn talk(args: Args) -> anyhow::Result<()> {
    let (name, json) = (&args.dataset, args.json);
    if args.list {
        let all = args.node.client()?.preloads(name).await?;
        let text = match table(&all) {
            text if text.is_empty() => format!("{name} has no preloads or pins.\n"),
            text => text.trim_start().into(),
        };
        return report(json, &all, text);
    }
    let client = args.node.trusted_client()?;
    let wish = Wish {
        globs: args.globs,
        pin: args.pin || args.unpin,
    };
    if args.cancel || args.unpin {
        let globs = client.cancel_preload(name, &wish).await?;
        let text = format!("Dropped {globs:?} of {name}. What is cached may now be evicted.\n");
        return report(json, &globs, text);
    }
    let mut preload = client.preload(name, &wish).await?;
    if !preload.unmatched.is_empty() {
        tracing::warn!("no file matches {:?}", preload.unmatched);
    }
    if args.wait {
        preload = wait(&client, name, &preload).await?;
    }
    let what = format!(
        "{} of {name}, {}",
        counted(preload.files, "file"),
        size(preload.bytes)
    );
    let next = format!("`forebay preload {name} --list` shows the progress");
    let text = match (args.wait, args.pin) {
        (true, true) => format!("Pinned {what}\n"),
        (true, false) => format!("Preloaded {what}\n"),
        (false, true) => format!("Pinning {what}; {next}\n"),
        (false, false) => format!("Preloading {what}; {next}\n"),
    };
    report(json, &preload, text)
}

async fn wait(client: &Client, name: &str, asked: &Preload) -> anyhow::Result<Preload> {
    let bar = ProgressBar::new(asked.bytes).with_style(ProgressStyle::with_template(BYTES_BAR)?);
    let is_it = |it: &Preload| {
        (&it.globs, it.pin, &it.version) == (&asked.globs, asked.pin, &asked.version)
            && !it.in_config
    };
    let (mut logged, mut is_first) = (Instant::now(), true);
    loop {
        tokio::time::sleep(POLL).await;
        let all = client.preloads(name).await;
        let all = all.context("lost sight of the preload, which a restart of the node resumes")?;
        let now = all.into_iter().find(is_it);
        let now = now.context("the preload was cancelled")?;
        let has_started_over = now.done_bytes < bar.position();
        bar.set_length(now.bytes);
        bar.set_position(now.done_bytes);
        // A pass begins with a leap over what is cached, which says nothing of the rate.
        if std::mem::take(&mut is_first) || has_started_over {
            bar.reset_eta();
        }
        if let Some(error) = now.error {
            bar.abandon();
            bail!(error);
        } else if now.state == PreloadState::Done {
            bar.finish_and_clear();
            return Ok(now);
        } else if bar.is_hidden() && logged.elapsed() >= LOG_PERIOD {
            let (done, all, rate) = (now.done_bytes, now.bytes, bar.per_sec() as u64);
            let left = match rate {
                0 => "waiting for the origin or an earlier pin".into(),
                _ => format!("{} left", HumanDuration(bar.eta())),
            };
            tracing::info!("{} of {}, {}/s, {left}", size(done), size(all), size(rate));
            logged = Instant::now();
        }
    }
}

/// The requests, after a blank line and with their errors below.
pub(super) fn table(all: &[Preload]) -> String {
    let rows = all.iter().map(|it| {
        let name = &it.dataset;
        [
            (it.version.as_ref()).map_or(name.into(), |version| format!("{name}@{version}")),
            if it.pin { "pin" } else { "preload" }.into(),
            format!("{:?}", it.state).to_lowercase(),
            it.files.to_string(),
            format!("{} of {}", size(it.done_bytes), size(it.bytes)),
            if it.in_config { "settings" } else { "command" }.into(),
            it.globs.join(" "),
        ]
    });
    let errors = all
        .iter()
        .filter_map(|it| Some(format!("\n{}\n", it.error.as_ref()?)));
    let heading = ["DATASET", "KIND", "STATE", "FILES", "DONE", "FROM", "GLOBS"];
    section(heading, rows) + &errors.collect::<String>()
}
