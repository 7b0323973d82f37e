//! `drives prepare`: does as root what a config needs, so that its node can run as any user.

use std::fs;
use std::os::unix::fs::{FileTypeExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, bail};

use super::{about, change, function_of};
use crate::cache::check_drive;
use crate::cli::Usage;
use crate::cli::settings::resolve_file;
use crate::config::{DriveConfig, Machine, Roster};
use crate::drive::Drive;
use crate::drive::pci::VFIO_DRIVER;
use crate::node::reserve_huge_pages;

#[derive(clap::Args)]
pub struct Args {
    /// The node's config file
    #[arg(short, long, value_name = "FILE")]
    config: PathBuf,
    /// Make this user the owner of the drives' device files
    #[arg(long)]
    user: Option<String>,
    /// Reserve as many huge pages as the node's buffers take, until the machine restarts
    #[arg(long)]
    huge_pages: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let owner = args.user.as_deref().map(user_id).transpose()?;
    // Early in a boot, drives and their links in /dev/disk may still be on their way. Whatever is
    // missing after this and after modprobe gets an error of its own, with the fix.
    let _ = Command::new("udevadm").arg("settle").output();
    let config = resolve_file(&args.config, &Machine::detect())?;
    let polls = config.drives.iter().any(|drive| drive.pci().is_some());
    for (module, is_needed) in [
        (VFIO_DRIVER, polls),
        ("rdma_ucm", !config.listen.rdma.is_empty()),
    ] {
        if is_needed {
            let _ = Command::new("modprobe").arg(module).output();
        }
    }

    let roster = Roster::read(&config.state_dir);
    for drive in &config.drives {
        match prepare(drive, owner) {
            // The node starts without a drive that has failed since its last start.
            Err(error) if roster.has(&drive.path) => tracing::error!("{error:#}"),
            outcome => outcome?,
        }
    }
    if args.huge_pages
        && let Err(error) = reserve_huge_pages(&config)
    {
        tracing::warn!("the node goes without reserved huge pages: {error:#}");
    }
    Ok(())
}

/// A drive that holds other data is neither bound nor given away.
fn prepare(drive: &DriveConfig, owner: Option<u32>) -> anyhow::Result<()> {
    let device = if drive.pci().is_some() {
        let function = function_of(drive)?;
        change::wait_for_disk(&function);
        change::check(&function, false)?;
        if !function.is_on(VFIO_DRIVER) {
            change::take(&function, false)?;
        }
        function.check_for_vfio().map_err(about(&function))?;
        Path::new("/dev/vfio").join(function.group().unwrap_or_default())
    } else if is_device(&drive.path) {
        check_drive(&Arc::new(Drive::claim(drive)?), false)?;
        drive.path.clone()
    } else {
        return Ok(());
    };
    if owner.is_some() {
        chown(&device, owner, None)
            .with_context(|| format!("cannot change the owner of {device:?} (run this as root)"))?;
    }
    tracing::info!("drive {} is ready for the node", drive.name());
    Ok(())
}

/// Elsewhere than in /dev, the node's user might plant a link to a device that is not its own.
fn is_device(path: &Path) -> bool {
    path.starts_with("/dev")
        && !path.starts_with("/dev/shm")
        && fs::metadata(path).is_ok_and(|found| found.file_type().is_block_device())
}

fn user_id(name: &str) -> anyhow::Result<u32> {
    let output = Command::new("id").args(["-u", "--", name]).output();
    let output = output.context("cannot run `id`")?;
    match String::from_utf8_lossy(&output.stdout).trim().parse() {
        Ok(id) => Ok(id),
        Err(_) => bail!(Usage(format!("--user: there is no user {name:?}"))),
    }
}
