//! `forebay pack`: writes a source's files back as shuffled tar shards.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::Notify;

use super::Usage;
use super::output::{BYTES_BAR, counted, print, size};
use super::settings::{SourceFlags, working_directory};
use crate::config::{DatasetSettings, Invalid, Machine, Source, parse_size};
use crate::files::real;
use crate::node::{self, StopSignals};
use crate::origin::{self, Environment};
use crate::pack::{self, Options, Progress};

const REDRAW: Duration = Duration::from_millis(200);
/// With no terminal, progress is logged this often.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// What to pack: an s3://, gs://, az:// or file:// URL, or a directory's path
    source: String,
    /// Where the shards and index go, in the same forms. A directory is created if missing
    destination: String,
    /// The same files, seed and shard size always give the same bytes
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The most that a shard holds, unless one sample is larger
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = parse_shard_size)]
    shard_size: u64,
    /// Shards to write at once. Each has 32 reads in flight and about 64 MiB of buffers
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=64))]
    jobs: u16,
    /// Replace the shards and index that DESTINATION holds. Nothing else there is touched
    #[arg(long)]
    overwrite: bool,
    /// Leave out files whose names a shard cannot hold, instead of failing
    #[arg(long)]
    skip_bad_names: bool,
    /// DESTINATION's endpoint [default: --endpoint, if both have the same scheme]
    #[arg(long, value_name = "URL")]
    to_endpoint: Option<String>,
    /// DESTINATION's region, for s3://
    #[arg(long, value_name = "REGION")]
    to_region: Option<String>,
    #[command(flatten)]
    source_flags: SourceFlags,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let here = working_directory()?;
    let from = args.source_flags.dataset(args.source);
    let scheme = |url: &str| {
        url.trim_start()
            .split_once("://")
            .map(|(scheme, _)| scheme.to_ascii_lowercase())
    };
    let inherits = args.to_endpoint.is_none() && scheme(&from.source) == scheme(&args.destination);
    let to = DatasetSettings {
        endpoint: args
            .to_endpoint
            .or(from.endpoint.clone().filter(|_| inherits)),
        region: args.to_region.or(from.region.clone().filter(|_| inherits)),
        source: as_url(args.destination, &here)?,
        ..DatasetSettings::default()
    };
    let from = resolve(&from, &here, "SOURCE", "--")?;
    let to = resolve(&to, &here, "DESTINATION", "--to-")?;
    if lies_within(&to, &from) {
        let problem = "DESTINATION lies within SOURCE, where the shards would join the dataset; \
                       choose a place beside it";
        return Err(Usage(problem.into()).into());
    }
    let options = Options {
        seed: args.seed,
        shard_size: args.shard_size,
        jobs: args.jobs.into(),
        overwrite: args.overwrite,
        skip_bad_names: args.skip_bad_names,
    };
    let runtime = node::housekeeping(&Machine::detect(), &[])?;
    let totals = runtime.block_on(pack(&from, &to, &options));
    runtime.shutdown_background();
    let totals = totals?;
    let skipped = match totals.skipped {
        0 => String::new(),
        count => format!("Files left out for their names: {count}\n"),
    };
    print(format!(
        "Packed {} as {} in {}, {} in all.\n{skipped}{}/shard-{{000000..{:06}}}.tar\n",
        counted(totals.files, "file"),
        counted(totals.samples, "sample"),
        counted(totals.shards, "shard"),
        size(totals.bytes),
        to.to_string().trim_end_matches('/'),
        totals.shards - 1,
    ))
}

async fn pack(from: &Source, to: &Source, options: &Options) -> anyhow::Result<pack::Totals> {
    let source = origin::open(from)?;
    let destination = origin::open_destination(to, &Environment::of_process())?;
    let (mut signals, stop) = (StopSignals::catch()?, Notify::new());
    let second_signal = async {
        signals.next().await;
        stop.notify_one();
        signals.next().await;
    };
    let (progress, bar) = (Arc::default(), ProgressBar::new_spinner());
    let outcome = tokio::select! {
        totals = pack::pack(source, destination, options, &progress, stop.notified()) => totals,
        Err(error) = show(&progress, &bar) => Err(error),
        () = second_signal => bail!("stopped by a second signal; the store may keep unfinished uploads"),
    };
    bar.finish_and_clear();
    outcome
}

async fn show(progress: &Progress, bar: &ProgressBar) -> anyhow::Result<std::convert::Infallible> {
    let packing = ProgressStyle::with_template(BYTES_BAR)?;
    let mut logged = Instant::now();
    loop {
        let (packed, total) = (
            progress.packed_bytes.load(Relaxed),
            progress.total_bytes.load(Relaxed),
        );
        let words = match total {
            0 => format!("listed {} objects", progress.listed.load(Relaxed)),
            _ => format!("packed {} of {}", size(packed), size(total)),
        };
        if bar.is_hidden() && logged.elapsed() >= LOG_INTERVAL {
            tracing::info!("{words}");
            logged = Instant::now();
        }
        if total > 0 && bar.length().is_none() {
            bar.set_length(total);
            bar.set_style(packing.clone());
            bar.reset_eta();
        }
        bar.set_position(packed);
        bar.set_message(words);
        tokio::time::sleep(REDRAW).await;
    }
}

fn parse_shard_size(text: &str) -> Result<u64, String> {
    match parse_size(text)? {
        ..4096 => Err("a shard is at least 4KiB; write a size like \"256MiB\"".into()),
        size => Ok(size),
    }
}

/// A bare path names a source only if it exists, so a new directory needs the URL form.
fn as_url(destination: String, here: &Path) -> anyhow::Result<String> {
    if destination.contains("://") || destination.is_empty() || destination.starts_with(['~', '$'])
    {
        return Ok(destination);
    }
    let path = here.join(destination);
    let path = path
        .to_str()
        .context("the working directory's name is not UTF-8; give a whole path")?;
    Ok(format!("file://{path}"))
}

/// Checks one side's settings, and names the argument or flag that is at fault.
fn resolve(
    settings: &DatasetSettings,
    here: &Path,
    argument: &str,
    dashes: &str,
) -> Result<Source, Usage> {
    let blame = |Invalid { key, problem }| match key.rsplit('.').next() {
        Some("source") | None => Usage(format!("{argument}: {problem}")),
        Some(flag) => Usage(format!("{dashes}{}: {problem}", flag.replace('_', "-"))),
    };
    Ok(settings.resolve(here).map_err(blame)?.source)
}

fn lies_within(inner: &Source, outer: &Source) -> bool {
    match (inner, outer) {
        (Source::Directory(inner), Source::Directory(outer)) => {
            real(inner).starts_with(real(outer))
        }
        (Source::S3(inner), Source::S3(outer))
        | (Source::Gcs(inner), Source::Gcs(outer))
        | (Source::Azure(inner), Source::Azure(outer)) => {
            (&inner.endpoint, &inner.bucket) == (&outer.endpoint, &outer.bucket)
                && inner.prefix.starts_with(&outer.prefix)
        }
        _ => false,
    }
}
