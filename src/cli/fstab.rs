//! The binary as `mount.forebay` and `umount.forebay`, which mount(8) and umount(8) run.
//!
//! An option in fstab is a flag of `forebay mount`, so it is checked in the same way.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::bail;
use clap::Parser;

use super::{Usage, log, mount};
use crate::client::{self, Flags, Unmount};

/// The exit statuses of mount(8).
const MISUSE: u8 = 1;
const FAILURE: u8 = 32;
/// The flags of `forebay mount` that make sense in fstab. Each takes a value.
const OURS: &str =
    "warm paths readahead give-up wait keep-alive queues tend host-nqn key-file node-key-file";
/// For mount(8) or systemd. The former passes `rw` whenever `ro` is not written.
const THEIRS: &str = "rw defaults auto noauto nofail _netdev user nouser users owner group comment";

/// Mount a Forebay dataset, for mount(8)
#[derive(Parser)]
struct Mounting {
    #[arg(value_name = "ADDRESS/DATASET")]
    source: OsString,
    #[arg(value_name = "DIR")]
    directory: OsString,
    /// Options as in fstab
    #[arg(short, value_name = "LIST")]
    options: Vec<String>,
    /// Pass over unknown options
    #[arg(short)]
    sloppy: bool,
    /// Print the version and its paths, and mount nothing
    #[arg(short)]
    fake: bool,
    #[command(flatten)]
    shared: Shared,
}

/// Unmount a Forebay dataset, for umount(8)
#[derive(Parser)]
struct Unmounting {
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Take it away even if it is in use
    #[arg(short)]
    lazy: bool,
    // Neither forcing nor falling back to read-only means anything for a read-only disk.
    #[arg(short = 'f', hide = true)]
    _force: bool,
    #[arg(short = 'r', hide = true)]
    _read_only: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(clap::Args)]
struct Shared {
    /// Log each step
    #[arg(short)]
    verbose: bool,
    #[arg(short = 'n', hide = true)]
    _no_mtab: bool,
    #[arg(short = 't', hide = true)]
    _type: Option<String>,
    #[arg(short = 'N', hide = true)]
    namespace: Option<OsString>,
}

#[derive(Parser)]
#[command(name = "mount.forebay", no_binary_name = true)]
struct Translated {
    #[command(flatten)]
    args: mount::Args,
}

/// Does a helper's work, if the binary was run under a helper's name.
pub fn run() -> Option<ExitCode> {
    let program = env::args_os().next()?;
    let parsed = match Path::new(&program).file_name()?.to_str()? {
        "mount.forebay" => Mounting::try_parse().map(mount),
        "umount.forebay" => Unmounting::try_parse().map(unmount),
        _ => return None,
    };
    Some(match parsed {
        Ok(result) => super::conclude(result, MISUSE, FAILURE),
        Err(error) => {
            let _ = error.print();
            ExitCode::from(if error.use_stderr() { MISUSE } else { 0 })
        }
    })
}

impl Shared {
    fn apply(&self) -> anyhow::Result<()> {
        if self.namespace.is_some() {
            bail!(Usage(
                "--namespace does not work here; use nsenter --mount".into()
            ));
        }
        log::start(if self.verbose { "info" } else { "warn" })
    }
}

fn mount(mounting: Mounting) -> anyhow::Result<()> {
    mounting.shared.apply()?;
    mount::run_quietly(translate(mounting)?)
}

fn unmount(unmounting: Unmounting) -> anyhow::Result<()> {
    unmounting.shared.apply()?;
    client::begin()?;
    let how = Unmount {
        lazy: unmounting.lazy,
        // umount(8) goes by a note that may have outlived its mount, and must still work.
        anything: true,
    };
    client::unmount(&unmounting.directory, how)
}

fn translate(mounting: Mounting) -> Result<mount::Args, Usage> {
    let mut words = Vec::from_iter(mounting.fake.then(|| OsString::from("--dry-run")));
    for option in mounting.options.iter().flat_map(|list| Flags::split(list)) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let (flag, value) = (name.replace('_', "-"), value.trim_matches('"'));
        if OURS.split(' ').any(|it| it == flag) {
            words.push(format!("--{flag}={value}").into());
        } else if Flags::allows(option) {
            words.push(format!("--options={option}").into());
        } else if name == "follow" {
            return Err(Usage(
                "a followed path is a link and not a mount point, so fstab cannot make one; run \
                 `forebay mount --follow --foreground` as a service"
                    .into(),
            ));
        } else if name == "remount" {
            return Err(Usage(
                "to change a dataset's options, unmount it first".into(),
            ));
        } else if !(mounting.sloppy
            || THEIRS.split(' ').any(|it| it == name)
            || flag.to_ascii_lowercase().starts_with("x-"))
        {
            // No more of it than this, as it may be a secret.
            let name = name.split(':').next().unwrap_or_default();
            let known = OURS.replace(' ', ", ");
            return Err(Usage(format!(
                "unknown option {name:?}; beside the usual ones there are {known}"
            )));
        }
    }
    words.extend(["--".into(), mounting.source, mounting.directory]);
    let translated = Translated::try_parse_from(words).map_err(|error| {
        let text = error.to_string();
        let line = text.split("\n\n").next().unwrap_or_default();
        Usage(line.trim_start_matches("error: ").into())
    })?;
    Ok(translated.args)
}
