//! Turns a config file or flags into a node's [`Config`], and names the line or flag of each fault.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::Usage;
use crate::auth::Key;
use crate::config::{Access, Config, DatasetSettings, File, Invalid, Machine, Settings};
use crate::node;

#[derive(clap::Args)]
#[command(next_help_heading = "Options for a SOURCE in an object store")]
pub(super) struct SourceFlags {
    /// The URL of an S3-compatible store, an Azure account or an emulator
    #[arg(long, value_name = "URL", requires = "source")]
    endpoint: Option<String>,
    /// The region of an S3 bucket
    #[arg(long, requires = "source")]
    region: Option<String>,
    /// Send unsigned requests, for a public bucket
    #[arg(long, requires = "source")]
    anonymous: bool,
    /// Read each object by its version ID, which outlasts an overwrite in a versioned bucket
    #[arg(long, requires = "source")]
    version_ids: bool,
}

impl SourceFlags {
    pub(super) fn dataset(self, source: String) -> DatasetSettings {
        DatasetSettings {
            name: None,
            source,
            endpoint: self.endpoint,
            region: self.region,
            anonymous: self.anonymous,
            version_ids: self.version_ids,
            ..DatasetSettings::default()
        }
    }
}

/// Reads and checks a config file, and chooses the cores if it names none.
pub(super) fn resolve_file(path: &Path, machine: &Machine) -> anyhow::Result<Config> {
    Ok(read_file(path, machine)?.0)
}

/// That config, and the same before the cores were chosen.
pub(super) fn read_file(path: &Path, machine: &Machine) -> anyhow::Result<(Config, Config)> {
    let file = File::read(path)?;
    let as_written = file.resolve(machine)?;
    check_keys(&as_written.access).map_err(|invalid| file.locate(&invalid))?;
    let mut config = as_written.clone();
    node::choose_cores(file.settings(), &mut config);
    Ok((config, as_written))
}

/// Checks settings that came from flags, and names the flag that is at fault.
pub(super) fn resolve(settings: &Settings, machine: &Machine) -> anyhow::Result<Config> {
    let here = working_directory()?;
    let blame = |Invalid { key, problem }| {
        let parts: Vec<_> = key.split(['.', '[']).collect();
        let flag = match parts[..] {
            ["dataset", _, .., "source"] => "SOURCE".into(),
            [
                "dataset",
                _,
                ..,
                flag @ ("endpoint" | "region" | "anonymous" | "version_ids"),
            ] => format!("--{}", flag.replace('_', "-")),
            ["dataset", ..] => "--name".into(),
            ["cache", "drives", ..] => "--drive".into(),
            ["listen", "tcp", ..] => "--listen".into(),
            ["listen", "rdma", ..] => "--rdma".into(),
            ["cache" | "listen", flag] | [flag, ..] => format!("--{}", flag.replace('_', "-")),
            [] => key.clone(),
        };
        Usage(format!("{flag}: {problem}"))
    };
    let mut config = settings.resolve(&here, machine).map_err(blame)?;
    node::choose_cores(settings, &mut config);
    Ok(config)
}

/// Where a relative path in a flag starts.
pub(super) fn working_directory() -> anyhow::Result<PathBuf> {
    std::env::current_dir().context("cannot find the working directory")
}

/// Reads every key file, so that a bad one shows at the start and not when its host connects.
fn check_keys(access: &Access) -> Result<(), Invalid> {
    for host in &access.hosts {
        let mut earlier = None;
        for (name, path) in [
            ("key_file", &host.key_file),
            ("node_key_file", &host.node_key_file),
        ] {
            let Some(path) = path else { continue };
            let setting = format!("host.{}.{name}", host.name);
            let key = Key::read(path).map_err(|problem| Invalid::new(&setting, problem))?;
            if earlier.replace(key.clone()) == Some(key) {
                let problem = "this is the host's own key; make another with `forebay key`";
                return Err(Invalid::new(setting, problem));
            }
            if path.metadata().is_ok_and(|file| file.mode() & 0o007 != 0) {
                tracing::warn!("{setting}: {path:?} is open to every user; run `chmod o= FILE`");
            }
        }
    }
    Ok(())
}
