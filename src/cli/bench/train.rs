//! `forebay bench train`: feeds simulated accelerators from a directory or a target.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use super::job::Job;
use super::report::Report;
use super::shape::Model;
use super::source::Source;
use super::{MAX_READERS, count, generate, parse_positive_size};
use crate::cli::identity::Identity;
use crate::cli::location::Reach;
use crate::cli::{Usage, output};

#[derive(clap::Args)]
pub struct Args {
    /// The files to train on. Subdirectories count too
    #[arg(value_name = "DIRECTORY|ADDRESS/DATASET[/PATH]")]
    source: OsString,
    /// The MLPerf Storage workload to imitate
    #[arg(short, long)]
    shape: Model,
    /// Simulated accelerators, which share the files out and step together
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = count(MAX_READERS))]
    accelerators: usize,
    /// Reading threads for each accelerator [default: the shape's]
    #[arg(short, long, value_name = "N", value_parser = count(MAX_READERS))]
    readers: Option<usize>,
    /// Passes over the files, each in a new order [default: the shape's]
    #[arg(short, long, value_name = "N", value_parser = count(100_000))]
    epochs: Option<usize>,
    /// Decides the order of the files, and the bytes of generated ones
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Do not wait for accelerators: read as fast as the storage allows
    #[arg(long)]
    unpaced: bool,
    /// Let this machine's page cache answer for a directory
    #[arg(long)]
    page_cache: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    /// Write this many files of the shape to a new or empty DIRECTORY, and stop
    #[arg(long, value_name = "FILES", value_parser = count(100_000_000))]
    #[arg(conflicts_with_all = ["accelerators", "readers", "epochs", "unpaced", "page_cache", "json"])]
    generate: Option<usize>,
    /// The size of each generated file [default: the shape's]
    #[arg(long, value_name = "SIZE", requires = "generate", value_parser = parse_positive_size)]
    file_size: Option<u64>,
    #[command(flatten)]
    reach: Reach,
    #[command(flatten)]
    identity: Identity,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let shape = args.shape.shape();
    if let Some(files) = args.generate {
        let size = args.file_size.unwrap_or(shape.file_bytes());
        return generate::run(Path::new(&args.source), files, size, args.seed);
    }
    let job = Job {
        shape,
        accelerators: args.accelerators,
        readers: args.readers.unwrap_or(shape.readers),
        epochs: args.epochs.unwrap_or(shape.epochs),
        seed: args.seed,
        compute: match args.unpaced {
            true => Duration::ZERO,
            false => shape.compute,
        },
    };
    if job.accelerators * job.readers > MAX_READERS as usize {
        let problem = format!("--accelerators times --readers is over {MAX_READERS}; lower one");
        return Err(Usage(problem).into());
    }
    let (source, files) = Source::open(&args.source, args.page_cache, &args.identity, args.reach)?;
    let epochs = job.run(&files, || source.reader())?;
    let report = Report::new(&job, &files, epochs);
    output::report(args.json, &report, report.text())
}
