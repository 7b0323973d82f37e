//! Adding, refreshing and removing datasets while the node serves.
//!
//! Run each to its end, even if whoever asked has gone. A change is on disk before it is answered.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::record::Record;
use super::slot::Slot;
use super::{Node, lock, some_of};
use crate::catalog;
use crate::config::DatasetTable;
use crate::dataset::{Dataset, Versions, is_version};
use crate::target::{Host, InUse};

/// A host that has just disconnected may take this long to be missed.
const LEAVING: Duration = Duration::from_secs(1);
/// How many names an error spells out.
const NAMED: usize = 5;

/// Why a change was not made. The text names the fix.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// It goes against the node's state, and nothing was changed.
    #[error("{0}")]
    Conflict(String),
    /// The origin, the state directory or memory did not allow it.
    #[error("{0}")]
    Failed(String),
    #[error("the node is starting or stopping; try again in a moment")]
    NotOpen,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Addition {
    /// None brings back the config's dataset of that name.
    pub settings: Option<DatasetTable>,
    /// Answer before the source is listed, and keep the dataset however that ends.
    pub no_wait: bool,
}

/// The version that a listing led to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refreshed {
    pub name: String,
    pub version: String,
    pub nqn: String,
    pub files: u64,
    pub bytes: u64,
    pub changed: bool,
    /// The version that it replaced.
    pub previous: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Removed {
    pub versions: usize,
    /// Those that were connected, and have lost the disk.
    pub hosts: usize,
    /// The config still has a table for it, which is now passed over.
    pub in_config: bool,
}

impl Refreshed {
    /// `before` was the current version.
    pub(super) fn of(dataset: &Dataset, before: Option<String>) -> Self {
        let version = dataset.version();
        let changed = before.as_ref() != Some(&version);
        Self {
            name: dataset.name().into(),
            nqn: dataset.nqn().into(),
            files: dataset.files(),
            bytes: dataset.bytes(),
            previous: before.filter(|_| changed),
            version,
            changed,
        }
    }
}

impl Node {
    /// Returns once the dataset is served. If its source cannot be listed, it is not added.
    pub async fn add(
        self: &Arc<Self>,
        name: &str,
        addition: Addition,
    ) -> Result<Option<Refreshed>, Refusal> {
        let roster = self.roster.lock().await;
        self.check_open()?;
        let Addition {
            mut settings,
            no_wait,
        } = addition;
        let configured = self.configured(name);
        let overrules_config = configured.is_some() && settings.is_some();
        let config = match &mut settings {
            Some(table) => (table.resolve(name, Path::new("/"))).map_err(|it| it.to_string()),
            None => configured.ok_or(format!("the config has no dataset {name:?}; give a source")),
        };
        let config = config.map_err(Refusal::Invalid)?;
        if let Some(cluster) = &self.config.cluster {
            (cluster.check_apart(&config.source)).map_err(Refusal::Invalid)?;
        }
        let access = &self.config.access;
        (access.check_hosts(&config)).map_err(|it| Refusal::Invalid(it.to_string()))?;
        if let Some(warning) = access.warning(&config) {
            tracing::warn!("{warning}");
        }
        if lock(&self.slots).contains_key(name) {
            return Err(Refusal::Conflict(format!(
                "there is already a dataset {name}; choose another name, or remove it first"
            )));
        }
        let record = Record {
            added: settings,
            overrules_config,
            ..Record::default()
        };
        let (node, owned) = (self.clone(), name.to_owned());
        // Setting an origin up reads certificates and profiles.
        let slot =
            tokio::task::spawn_blocking(move || Slot::new(&node, &owned, Ok(config), record));
        let slot = slot.await.or(Err(Refusal::NotOpen))?;
        let not_added = |why: &str| Refusal::Failed(format!("{name} was not added: {why}"));
        slot.source.as_ref().map_err(|it| not_added(&it.message))?;
        (slot.save(self).await).map_err(|error| not_added(&format!("{error:#}")))?;

        // Manifests from when the config had it.
        slot.restore_old(self).await;
        let had_versions = Versions::has_any(name, &self.config.state_dir);
        let listing = slot.ask_for_listing();
        slot.configure_cache(self);
        slot.set_catching_up(self, true);
        // In a cluster it takes the version that other nodes serve.
        slot.start_listing(self, self.catalog.is_none());
        lock(&self.slots).insert(name.into(), slot.clone());
        drop(roster);
        if no_wait {
            return Ok(None);
        }
        match listing.await.map_err(|_| interrupted(name))? {
            Ok(refreshed) => Ok(Some(refreshed)),
            Err(failure) => {
                self.remove_dataset(&slot, false, had_versions).await?;
                Err(not_added(&failure.message))
            }
        }
    }

    /// Lists a dataset's source, and returns once the result is served.
    pub async fn refresh(&self, name: &str) -> Result<Refreshed, Refusal> {
        self.check_open()?;
        let (slot, None) = self.find(name)? else {
            let advice = "a version never changes; name the dataset without its @VERSION";
            return Err(Refusal::Invalid(advice.into()));
        };
        let outcome = slot.ask_for_listing().await;
        outcome.map_err(|_| interrupted(name))?.map_err(|failure| {
            Refusal::Failed(match &slot.state().current {
                Some(version) => format!("{name} keeps version {version}: {}", failure.message),
                None => format!("{name} is not served: {}", failure.message),
            })
        })
    }

    /// Removes `NAME` with all its versions, or the old version `NAME@VERSION`.
    pub async fn remove(&self, name: &str, force: bool) -> Result<Removed, Refusal> {
        self.check_open()?;
        let give_up = Instant::now() + LEAVING;
        let (slot, version) = self.find(name)?;
        let is_meant = |host: &Host| match version {
            Some(version) => host.subsystem_nqn == slot.nqn(version),
            None => host.subsystem_nqn.starts_with(&slot.nqn("")),
        };
        while !force && Instant::now() < give_up && self.target.hosts().iter().any(is_meant) {
            tokio::time::sleep(LEAVING / 20).await;
        }
        // What this node would refuse stays in the catalog too.
        if let (Some(version), Some(shelf)) = (version, self.shelf(&slot.name))
            && !slot.state().is_current(version)
            && (force || !self.target.hosts().iter().any(is_meant))
            && (force || !self.exports.is_in_use(&slot.nqn(version)))
        {
            (shelf.remove(version, force).await).map_err(|error| match error {
                catalog::Error::Conflict(problem) => Refusal::Conflict(problem),
                error => Refusal::Failed(format!("{name} stays: {error}")),
            })?;
        }
        match version {
            Some(version) => self.remove_version(&slot, version, force).await,
            None => self.remove_dataset(&slot, force, false).await,
        }
    }

    /// The dataset that `NAME` or `NAME@VERSION` stands for, and the version if one is named.
    pub(super) fn find<'a>(&self, text: &'a str) -> Result<(Arc<Slot>, Option<&'a str>), Refusal> {
        let (name, version) = text
            .split_once('@')
            .map_or((text, None), |(name, version)| (name, Some(version)));
        let slots = lock(&self.slots);
        let Some(slot) = slots.get(name).cloned() else {
            let known = match slots.len() {
                0 => "the node has none".into(),
                _ => format!("the node has {}", some_of(slots.keys().cloned(), NAMED)),
            };
            return Err(Refusal::NotFound(format!("no dataset {name:?}; {known}")));
        };
        drop(slots);
        let advice = format!("`forebay dataset versions {name}` lists them");
        match version {
            Some(version) if !is_version(version) => Err(Refusal::Invalid(format!(
                "{version:?} is not a version, which has 32 hex digits; {advice}"
            ))),
            Some(version) if !slot.state().versions.contains_key(version) => Err(
                Refusal::NotFound(format!("{name} has no version {version}; {advice}")),
            ),
            _ => Ok((slot, version)),
        }
    }

    pub(super) fn check_open(&self) -> Result<(), Refusal> {
        lock(&self.upkeep).as_ref().ok_or(Refusal::NotOpen)?;
        Ok(())
    }

    async fn remove_dataset(
        &self,
        slot: &Slot,
        force: bool,
        keep_manifests: bool,
    ) -> Result<Removed, Refusal> {
        let (name, state_dir) = (&slot.name, &self.config.state_dir);
        // In this order, so that a dataset which is loading a large table holds up no other.
        let _changing = slot.changing.lock().await;
        let roster = self.roster.lock().await;
        let nqns: Vec<_> = match slot.state() {
            state if state.is_removed => return Err(interrupted(name)),
            state => state.versions.keys().map(|it| slot.nqn(it)).collect(),
        };
        let hosts = self.withdraw(name, &nqns, force)?;
        let in_config = self.configured(name).is_some();
        let record = Record {
            overrules_config: in_config,
            ..Record::default()
        };
        if let Err(error) = record.write(state_dir, name).await {
            slot.republish(self);
            return Err(Refusal::Failed(format!("{name} stays: {error:#}")));
        }
        slot.state().is_removed = true;
        slot.end_tasks().await;
        nqns.iter().for_each(|nqn| self.exports.withdraw(nqn));
        slot.state().versions.clear();
        self.unpin_all(name);
        slot.set_catching_up(self, false);
        lock(&self.slots).remove(name);
        self.settling.notify_one();
        if !keep_manifests && let Err(error) = Versions::delete_all(name, state_dir).await {
            tracing::warn!("{error}");
        }
        drop(roster);
        self.leave(name).await;
        tracing::info!(hosts, "removed {name}");
        Ok(Removed {
            versions: nqns.len(),
            hosts,
            in_config,
        })
    }

    async fn remove_version(
        &self,
        slot: &Slot,
        version: &str,
        force: bool,
    ) -> Result<Removed, Refusal> {
        let _changing = slot.changing.lock().await;
        let (name, label) = (&slot.name, format!("{}@{version}", slot.name));
        let (Ok(source), false) = (&slot.source, slot.state().is_removed) else {
            return Err(interrupted(name));
        };
        if slot.state().is_current(version) {
            return Err(Refusal::Conflict(format!(
                "{label} is the current version; `forebay dataset remove {name}` removes the \
                 whole dataset"
            )));
        }
        let hosts = self.withdraw(&label, &[slot.nqn(version)], force)?;
        if let Err(error) = source.versions.delete(version).await {
            slot.republish(self);
            return Err(Refusal::Failed(format!("{label} stays: {error}")));
        }
        slot.forget(self, version).await;
        slot.save_dates(self).await;
        tracing::info!(hosts, "removed {label}");
        Ok(Removed {
            versions: 1,
            hosts,
            in_config: false,
        })
    }

    /// Returns how many hosts were cut off.
    fn withdraw(&self, label: &str, nqns: &[String], force: bool) -> Result<usize, Refusal> {
        let nqns: Vec<_> = nqns.iter().map(String::as_str).collect();
        if !force && nqns.iter().any(|nqn| self.exports.is_in_use(nqn)) {
            return Err(Refusal::Conflict(format!(
                "{label} is in use over NFS; unmount it and wait for `nfs.lease` to pass, or add \
                 --force, which fails those clients' reads"
            )));
        }
        match self.target.withdraw(&nqns, false) {
            Ok(()) => Ok(0),
            Err(InUse(hosts)) if force && self.target.withdraw(&nqns, true).is_ok() => {
                Ok(hosts.len())
            }
            Err(InUse(hosts)) => Err(Refusal::Conflict(format!(
                "{label} has hosts connected from {}; unmount and disconnect them, or add --force, \
                 which fails their reads",
                some_of(hosts.iter().map(|host| host.peer.to_string()), NAMED)
            ))),
        }
    }
}

fn interrupted(name: &str) -> Refusal {
    Refusal::Conflict(format!("{name} was removed meanwhile, or the node stopped"))
}
