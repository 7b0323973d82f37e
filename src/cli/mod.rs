//! The command line: a module for each subcommand, which parses, calls and prints.
//!
//! Results go to standard output through [`output`]. The [`log`] and progress go to standard error.
//! Commands share [`settings`] to configure a node, [`remote`] to reach its admin port, and
//! [`location`] and [`identity`] to read over the fabric.

mod bench;
mod cat;
mod catalog;
mod check;
mod csi;
mod dataset;
mod demo;
mod doctor;
mod drain;
mod drives;
mod flush;
mod fstab;
mod identity;
mod key;
mod location;
mod log;
mod ls;
mod manual;
mod mount;
mod output;
mod pack;
mod paste;
mod preload;
mod remote;
mod secret;
mod serve;
mod settings;
mod status;
mod tend;
mod top;
mod umount;
mod wireguard;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{config, node};

#[derive(Parser)]
#[command(about, version = crate::VERSION, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The form of the log and of errors [default: FOREBAY_LOG_FORMAT, or text]
    #[arg(long, global = true, value_name = "FORMAT", display_order = 1000)]
    log_format: Option<log::Format>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve generated data, read it back cold and warm, and compare
    Demo(demo::Args),
    /// Serve a bucket or directory as an NVMe disk
    Serve(serve::Args),
    /// Validate a config file without starting anything
    Check(check::Args),
    /// Connect to a dataset and mount it, on a client
    Mount(mount::Args),
    /// Unmount a dataset, and disconnect if nothing else uses it
    Umount(umount::Args),
    /// Keep a client's mounts connected to a cluster's nodes as they come and go
    Tend(tend::Args),
    /// Show a running node's datasets, drives and hosts
    Status(status::Args),
    /// Watch a running node in the terminal
    Top(top::Args),
    /// Check a node or a client, and name what limits its reads
    Doctor(doctor::Args),
    /// Add, list, refresh and remove a running node's datasets
    Dataset(dataset::Args),
    /// Show a cluster's claims, and take them from nodes that are gone
    Catalog(catalog::Args),
    /// Fetch or pin a dataset's files before anybody reads them
    Preload(preload::Args),
    /// Wait until what was written to a share is in its bucket
    Flush(flush::Args),
    /// Move hosts off a node and flush its shares, so that it can be stopped
    Drain(drain::Args),
    /// Prepare and inspect drives
    Drives(drives::Args),
    /// List a node's datasets or a dataset's files, with no kernel module or root
    Ls(ls::Args),
    /// Print a dataset's file, with no kernel module or root
    Cat(cat::Args),
    /// Write a dataset of small files back as shuffled WebDataset tar shards
    Pack(pack::Args),
    /// Measure reads from any NVMe-oF target
    Bench(bench::Args),
    /// Give Kubernetes pods datasets as volumes, as a CSI node plugin
    Csi(csi::Args),
    /// Make a key for in-band authentication
    Key(key::Args),
    /// Write WireGuard configs for a node and its clients
    Wireguard(wireguard::Args),
    /// Write man pages and shell completions
    Manual(manual::Args),
}

/// A bad invocation that the argument parser could not see. It exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

/// Runs the command in the process's arguments and returns its exit status.
pub fn run() -> ExitCode {
    node::end_on_panic();
    if let Some(status) = fstab::run() {
        return status;
    }
    let cli = Cli::parse();
    let (command, format) = (cli.command, log::choose_format(cli.log_format));
    // A node's running commentary would break up the demo's progress bars.
    let level = match command {
        Command::Demo(_) => "warn",
        _ => "info",
    };
    let logging = format.and_then(|()| log::start(level));
    let result = logging.and_then(|()| match command {
        Command::Demo(args) => demo::run(args),
        Command::Serve(args) => serve::run(args),
        Command::Check(args) => check::run(args),
        Command::Status(args) => status::run(args),
        Command::Dataset(args) => dataset::run(args),
        Command::Catalog(args) => catalog::run(args),
        Command::Preload(args) => preload::run(args),
        Command::Flush(args) => flush::run(args),
        Command::Drain(args) => drain::run(args),
        Command::Drives(args) => drives::run(args),
        Command::Ls(args) => ls::run(args),
        Command::Cat(args) => cat::run(args),
        Command::Pack(args) => pack::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Mount(args) => mount::run(args),
        Command::Umount(args) => umount::run(args),
        Command::Tend(args) => tend::run(args),
        Command::Top(args) => top::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Csi(args) => csi::run(args),
        Command::Key(args) => key::run(args),
        Command::Wireguard(args) => wireguard::run(args),
        Command::Manual(args) => manual::run(args),
    });
    conclude(result, 2, 1)
}

/// Reports an error, and gives one of these two statuses for it.
fn conclude(result: anyhow::Result<()>, misused: u8, failed: u8) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            log::report_failure(&format!("{error:#}"));
            let misuse = error.is::<Usage>() || error.is::<config::Error>();
            ExitCode::from(if misuse { misused } else { failed })
        }
    }
}
