//! `drives health`: the SMART log, from whoever has the drive.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde::Serialize;

use super::{all_functions, function_of, parse_drive, start};
use crate::cli::output::{headed, report, size};
use crate::cli::remote::{Remote, runtime};
use crate::config::DriveConfig;
use crate::drive::pci::Function;
use crate::drive::{Health, vfio};

#[derive(clap::Args)]
pub struct Args {
    /// A PCI address or an NVMe block device [default: every NVMe drive]
    #[arg(value_name = "DRIVE", value_parser = parse_drive)]
    drives: Vec<DriveConfig>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    node: Remote,
}

#[derive(Serialize)]
struct Report {
    pci: String,
    warnings: Vec<&'static str>,
    #[serde(flatten)]
    health: Health,
}

/// It fails if a drive cannot be asked, or has a warning.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let functions = match args.drives.is_empty() {
        true => all_functions(),
        false => (args.drives.iter().map(function_of)).collect::<Result<_, _>>()?,
    };
    if functions.is_empty() {
        bail!("this machine has no NVMe drives on PCIe");
    }
    let (mut reports, mut troubles) = (Vec::new(), Vec::new());
    for function in &functions {
        let pci = function.address().to_owned();
        match ask(function, &args.node) {
            Ok(health) => {
                let warnings = health.warnings();
                troubles.extend(
                    warnings
                        .iter()
                        .map(|it| format!("drive {pci:?} warns: {it}")),
                );
                reports.push(Report {
                    pci,
                    warnings,
                    health,
                });
            }
            Err(error) => troubles.push(format!("{error:#}")),
        }
    }
    report(args.json, &reports, render(&reports))?;
    if !troubles.is_empty() {
        bail!(troubles.join("\n"));
    }
    Ok(())
}

fn ask(function: &Function, node: &Remote) -> anyhow::Result<Health> {
    let address = function.address();
    if let Some(name) = function.kernel_name() {
        let controller = Path::new("/dev").join(name);
        return vfio::kernel::health(&controller).with_context(|| {
            format!("cannot ask {controller:?} for its health, which needs root")
        });
    }
    let health = if vfio::is_claimed(function) {
        let in_use = || format!("drive {address:?} is in use; name its node's --config or --admin");
        let status = runtime()?.block_on(node.client()?.status());
        let drives = status.with_context(in_use)?.drives;
        let drive = drives.into_iter().find(|drive| drive.path == address);
        drive.with_context(in_use)?.health
    } else {
        start(function)?.health()
    };
    health.ok_or_else(|| anyhow!("drive {address:?} does not report its health"))
}

fn render(reports: &[Report]) -> String {
    let heads = [
        "ADDRESS",
        "STATE",
        "TEMPERATURE",
        "SPARE",
        "WORN",
        "READ",
        "WRITTEN",
        "HOURS",
        "UNSAFE STOPS",
        "MEDIA ERRORS",
    ];
    let row = |Report {
                   pci,
                   warnings,
                   health,
               }: &Report| {
        [
            pci.clone(),
            if warnings.is_empty() { "ok" } else { "warning" }.into(),
            format!("{} C", health.celsius),
            format!("{}%", health.spare_percent),
            format!("{}%", health.worn_percent),
            size(health.read_bytes),
            size(health.written_bytes),
            health.power_on_hours.to_string(),
            health.unsafe_shutdowns.to_string(),
            health.media_errors.to_string(),
        ]
    };
    headed(heads, reports.iter().map(row))
}
