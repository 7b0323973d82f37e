//! `drives list`: each NVMe controller, and what this machine lacks for polling them.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use serde::Serialize;

use super::{all_functions, start};
use crate::cli::output::{headed, report, size};
use crate::drive::pci::{Function, IOMMU_FIX, Link, VFIO_DRIVER};
use crate::drive::vfio;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listed {
    pci: String,
    model: Option<String>,
    serial: Option<String>,
    size_bytes: Option<u64>,
    numa_node: Option<u32>,
    driver: Option<String>,
    devices: Vec<PathBuf>,
    /// A process has it open through VFIO, and nothing else can ask it what it is.
    claimed: bool,
    link: Option<Link>,
    best_link: Option<Link>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let functions = all_functions();
    let drives: Vec<_> = functions.iter().map(describe).collect();
    let heads = [
        "ADDRESS", "MODEL", "SERIAL", "SIZE", "NODE", "DRIVER", "LINK",
    ];
    report(args.json, &drives, headed(heads, drives.iter().map(row)))?;
    if functions.is_empty() {
        tracing::info!("this machine has no NVMe drives on PCIe");
    } else {
        advise(&functions);
    }
    Ok(())
}

fn describe(function: &Function) -> Listed {
    let (devices, sizes): (Vec<_>, Vec<_>) = function.disks().into_iter().unzip();
    let mut listed = Listed {
        pci: function.address().into(),
        model: function.kernel_attribute("model"),
        serial: function.kernel_attribute("serial"),
        size_bytes: sizes.into_iter().reduce(u64::saturating_add),
        numa_node: function.numa_node(),
        driver: function.driver(),
        devices,
        claimed: vfio::is_claimed(function),
        link: function.link(),
        best_link: function.best_link(),
    };
    if function.is_on(VFIO_DRIVER) && !listed.claimed {
        match start(function) {
            Ok(drive) => {
                let names = drive.model().map(|(a, b)| (a.into(), b.into()));
                (listed.model, listed.serial) = names.unzip();
                listed.size_bytes = Some(drive.size());
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
    listed
}

fn row(drive: &Listed) -> [String; 7] {
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let mut driver = drive.driver.clone().unwrap_or("none".into());
    for device in &drive.devices {
        driver += &format!(" {}", device.display());
    }
    if drive.claimed {
        driver += " (in use)";
    }
    [
        drive.pci.clone(),
        or_dash(drive.model.clone()),
        or_dash(drive.serial.clone()),
        or_dash(drive.size_bytes.map(size)),
        or_dash(drive.numa_node.map(|node| node.to_string())),
        driver,
        or_dash(drive.link.map(|link| compare(link, drive.best_link))),
    ]
}

fn compare(link: Link, best: Option<Link>) -> String {
    match best {
        Some(best) if link.is_below(best) => format!("{link}, below the drive's {best}"),
        Some(_) => format!("{link}, the drive's best"),
        None => link.to_string(),
    }
}

fn advise(functions: &[Function]) {
    if functions.iter().any(|function| function.group().is_none()) {
        tracing::warn!("polled drives need an IOMMU: {IOMMU_FIX}");
    }
    if !functions.iter().any(|it| it.is_loaded(VFIO_DRIVER)) {
        tracing::warn!("polled drives need the {VFIO_DRIVER} driver: run `modprobe {VFIO_DRIVER}`");
    }
    let is_exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    if let (false, Some(limit)) = (is_exempt, getrlimit(Resource::Memlock).current) {
        tracing::warn!(
            "polled drives lock the RAM tier and all buffers, and the memlock limit is {}: run \
             `ulimit -l unlimited`, or set `LimitMEMLOCK=infinity` in the unit",
            size(limit)
        );
    }
    let pools = fs::read_dir("/sys/kernel/mm/hugepages")
        .into_iter()
        .flatten();
    let mut counts = (pools.flatten()).map(|it| fs::read_to_string(it.path().join("nr_hugepages")));
    if !counts.any(|count| count.is_ok_and(|count| count.trim() != "0")) {
        tracing::warn!(
            "no huge pages are reserved, so the IOMMU has more to look up: run \
             `sysctl vm.nr_hugepages=N`, with 512 for each GiB of the node's `memory`"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_is_slower_or_narrower_than_the_drive_is_pointed_out() {
        let link = |speed, width| Link { speed, width };
        let best = Some(link(32.0, 4));
        assert_eq!(compare(link(32.0, 4), best), "32 GT/s x4, the drive's best");
        for poor in [link(2.5, 4), link(32.0, 2)] {
            assert!(compare(poor, best).ends_with("below the drive's 32 GT/s x4"));
        }
    }
}
