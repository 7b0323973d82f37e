//! The `[share.NAME]` tables, and the check that no share exposes the node's own files.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Config, DatasetSettings, Invalid, Settings, Source};
use crate::files::real;

const DEFAULT_REFRESH: Duration = Duration::from_secs(5);
const LONGEST_REFRESH: Duration = Duration::from_secs(24 * 3600);

/// A `[share.NAME]` table as written.
#[derive(Clone, Debug, Default)]
pub struct ShareSettings {
    /// The name, source and quota, which are checked as a dataset's are.
    pub origin: DatasetSettings,
    pub write: WriteMode,
    pub refresh: Option<Duration>,
    pub clients: Vec<IpNet>,
    pub root_squash: bool,
    pub owner: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ShareConfig {
    pub name: String,
    pub source: Source,
    pub write: WriteMode,
    /// The most bytes of the cache that it may keep, beside those that are not uploaded yet.
    pub quota: Option<u64>,
    /// How long the origin's word on a file or a directory holds.
    pub refresh: Duration,
    /// If there are none, only loopback.
    pub clients: Vec<IpNet>,
    pub root_squash: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WriteMode {
    /// A close or a rename returns once the origin has it.
    #[default]
    Through,
    /// It returns once the drives have it.
    Back,
    Off,
}

impl fmt::Display for WriteMode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Through => "through",
            Self::Back => "back",
            Self::Off => "off",
        })
    }
}

impl ShareSettings {
    pub(super) fn resolve(&self, base: &Path, has_drives: bool) -> Result<ShareConfig, Invalid> {
        let origin = self.origin.resolve(base).map_err(|invalid| {
            Invalid::new(invalid.key.replacen("dataset", "share", 1), invalid.problem)
        })?;
        let refuse = |key: &str, problem: &str| {
            Err(Invalid::new(format!("share.{}{key}", origin.name), problem))
        };
        if origin.name == "datasets" {
            return refuse("", "NFS shows the datasets under this name; choose another");
        } else if matches!(origin.source, Source::Gcs(_) | Source::Azure(_)) {
            return refuse(".source", "a share needs an s3:// or file:// source");
        } else if self.write != WriteMode::Off && !has_drives {
            let problem = "written data is kept on a drive until it is uploaded; add one to \
                           cache.drives, or set write = \"off\"";
            return refuse("", problem);
        }
        Ok(ShareConfig {
            name: origin.name,
            source: origin.source,
            write: self.write,
            quota: origin.policy.quota,
            refresh: self.refresh.unwrap_or(DEFAULT_REFRESH),
            clients: self.clients.clone(),
            root_squash: self.root_squash,
        })
    }
}

impl Settings {
    pub(super) fn share_owners(&self) -> Result<BTreeMap<String, String>, Invalid> {
        let mut owners = BTreeMap::new();
        for share in &self.shares {
            let (Some(name), Some(owner)) = (&share.origin.name, &share.owner) else {
                continue;
            };
            let problem = match &self.cluster {
                None => "only a cluster's shares have owners; remove this, or add [cluster]".into(),
                Some(cluster) if cluster.nodes.iter().all(|(node, _)| node != owner) => {
                    format!("{owner:?} is not in `cluster.nodes`; name one of those")
                }
                Some(_) => {
                    owners.insert(name.clone(), owner.clone());
                    continue;
                }
            };
            return Err(Invalid::new(format!("share.{name}.owner"), problem));
        }
        Ok(owners)
    }
}

impl Config {
    /// Refuses a share through which clients could reach `private`, or a link on the way to it.
    pub(super) fn check_unshared(&self, private: &Path) -> Result<(), Invalid> {
        for share in &self.shares {
            let Source::Directory(source) = &share.source else {
                continue;
            };
            let source = real(source);
            let is_exposed = private.ancestors().any(|it| real(it).starts_with(&source));
            if is_exposed || source.starts_with(real(private)) {
                let problem = format!(
                    "{source:?} overlaps the node's own {private:?}, which clients must not \
                     reach; share a directory that lies apart from it"
                );
                return Err(Invalid::new(
                    format!("share.{}.source", share.name),
                    problem,
                ));
            }
        }
        Ok(())
    }
}

pub(super) fn parse_write(text: &str) -> Result<WriteMode, String> {
    let mut modes = [WriteMode::Through, WriteMode::Back, WriteMode::Off].into_iter();
    (modes.find(|mode| mode.to_string() == text))
        .ok_or_else(|| format!("{text:?} is not a mode; write \"through\", \"back\" or \"off\""))
}

pub(super) fn parse_refresh(text: &str) -> Result<Duration, String> {
    let refresh = humantime::parse_duration(&text.trim().to_lowercase()).ok();
    (refresh.filter(|it| *it <= LONGEST_REFRESH))
        .ok_or_else(|| format!("{text:?} is not a time for this; write from \"0s\" to \"24h\""))
}
