//! Which datasets a node starts with, and when it is ready.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, bail};
use futures_util::{FutureExt, StreamExt, future, stream};
use tokio::task::spawn_blocking;

use super::record::{self, Record, Unreadable};
use super::slot::{Outlook, Slot};
use super::{Node, expiry, lock, process};
use crate::config::{DatasetConfig, DatasetSettings};

/// Manifests that are read and verified side by side.
const RESTORES: usize = 8;

impl Node {
    /// Serves every saved version, opens the drives and ports, and starts the listings.
    ///
    /// Call it once. However it ends, even by being dropped, call [`Self::stop`] afterwards.
    pub async fn open(self: &Arc<Self>, relist: bool) -> anyhow::Result<()> {
        process::raise_open_file_limit();
        let node = self.clone();
        spawn_blocking(move || node.make_slots()).await??;
        self.make_first_claim().await?;
        (self.slots().iter()).for_each(|slot| slot.set_catching_up(self, true));

        // Before the ports open: Linux gives up for good if it reconnects and its NQN is unknown.
        // Current versions come first, in case memory is short.
        let slots = || stream::iter(self.slots());
        let current = |slot: Arc<Slot>| async move { slot.restore_current(self).await };
        slots().for_each_concurrent(RESTORES, current).await;
        let old = |slot: Arc<Slot>| async move { slot.restore_old(self).await };
        slots().for_each_concurrent(RESTORES, old).await;
        self.start_data_plane().await?;
        let expiry = expiry::watch(self.clone());

        // Before any pin is planned, so that it gets the room of datasets that have gone.
        (self.slots().iter()).for_each(|slot| slot.configure_cache(self));
        if let Some(serving) = self.serving.get() {
            serving.cache.abandon_unknown();
        }
        for slot in self.slots() {
            let (name, state) = (&slot.name, slot.state());
            if let Some(failure) = &state.failure {
                tracing::error!("{name} is not served: {}", failure.message);
            } else if state.current.is_some() && !relist {
                tracing::info!(
                    "{name} comes from a saved manifest, so later changes to its source are not seen; \
                     `forebay dataset refresh {name}` or a start with --refresh lists it again"
                );
            }
            drop(state);
            slot.start_listing(self, relist);
        }
        let upkeep = future::join(expiry, self.clone().keep_claims());
        *lock(&self.upkeep) = Some(tokio::spawn(upkeep.map(drop)));
        Ok(())
    }

    /// Waits until each dataset is served, has failed or has stalled, and at least one is served.
    /// In a cluster it also waits for controller IDs.
    ///
    /// Fails if all are the config's and all have failed, unless it is `patient` and an origin may
    /// come back.
    pub async fn settle(&self, patient: bool) -> anyhow::Result<()> {
        loop {
            let slots = self.slots();
            let (mut is_awaited, mut lost) = (false, Vec::new());
            let mut serves = slots.is_empty() || !self.config.shares.is_empty();
            for slot in &slots {
                let state = slot.state();
                is_awaited |= state.is_awaited || state.is_unchecked;
                serves |= state.current.is_some();
                if let Some(failure) = &state.failure
                    && state.record.added.is_none()
                    && !(patient && matches!(failure.outlook, Outlook::Passing | Outlook::Catalog))
                {
                    lost.push(format!("dataset {}: {}", slot.name, failure.message));
                }
            }
            if !is_awaited && serves && self.check_claim().is_ok() {
                self.ready.store(true, Ordering::Release);
                return Ok(());
            } else if !is_awaited && !serves && lost.len() == slots.len() {
                bail!(lost.join("\n"));
            }
            self.settling.notified().await;
        }
    }

    /// The config's dataset of this name.
    pub(super) fn configured(&self, name: &str) -> Option<DatasetConfig> {
        let found = self.config.datasets.iter().find(|it| it.name == name);
        if self.origins.is_empty() {
            return found.cloned();
        }
        self.origins.get(name)?;
        let defaults = DatasetSettings {
            name: Some(name.into()),
            source: "file:///".into(),
            ..DatasetSettings::default()
        };
        found.cloned().or(defaults.resolve(Path::new("/")).ok())
    }

    fn make_slots(&self) -> anyhow::Result<()> {
        let state_dir = &self.config.state_dir;
        fs::create_dir_all(state_dir).with_context(|| {
            format!("cannot create {state_dir:?} (choose another with state_dir or --state-dir)")
        })?;
        let mut records = record::read_all(state_dir)?;
        let configured = self.config.datasets.iter().map(|dataset| &dataset.name);
        let names = configured.chain(self.origins.keys()).chain(records.keys());
        let mut slots = BTreeMap::new();
        for name in names.cloned().collect::<BTreeSet<_>>() {
            let record = records.remove(&name).unwrap_or(Ok(Record::default()));
            let was_followed = record.as_ref().is_ok_and(|it| it.catalog.is_some());
            match self.make_slot(&name, record) {
                Some(slot) => _ = slots.insert(name, slot),
                None if was_followed => _ = lock(&self.standing).departed.insert(name),
                None => {}
            }
        }
        *lock(&self.slots) = slots;
        Ok(())
    }

    /// Settles what the config and the commands of earlier runs say about one name.
    fn make_slot(&self, name: &str, record: Result<Record, Unreadable>) -> Option<Arc<Slot>> {
        let configured = self.configured(name);
        let mut record = match record {
            Ok(record) => record,
            Err(error @ Unreadable::Damaged(..)) if configured.is_some() => {
                tracing::warn!("{name} starts from the config alone: {error}");
                Record::default()
            }
            Err(error) => {
                // As if added, so that the node stays up for it to be removed.
                let record = Record {
                    added: Some(Default::default()),
                    ..Record::default()
                };
                return Some(Slot::new(self, name, Err(error.into()), record));
            }
        };
        let saved = record.clone();
        if configured.is_none() {
            record.overrules_config = false;
        } else if record.overrules_config {
            let command = record.added.as_ref().map_or("remove", |_| "add");
            tracing::warn!(
                "the config's {name} is not served, because of `forebay dataset {command}`; \
                 delete it from the config, or bring it back with `forebay dataset add {name}`"
            );
        } else if record.added.take().is_some() {
            tracing::warn!("the config's {name} replaces the one from `forebay dataset add`");
        }
        if record != saved
            && let Err(error) = record.write_now(&self.config.state_dir, name)
        {
            tracing::warn!("{error:#}");
        }
        let config = match record.added.clone() {
            Some(mut table) => table.resolve(name, Path::new("/")).map_err(Into::into),
            None => Ok(configured.filter(|_| !record.overrules_config)?),
        };
        Some(Slot::new(self, name, config, record))
    }
}
