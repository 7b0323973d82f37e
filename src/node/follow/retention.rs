//! Old versions in a cluster. They stay on every node while any node has hosts for them.
//!
//! A node with hosts changes the version's `uses` now and then. A node that has seen no change for
//! the `retention`, by its own clock, drops the version from the catalog, and `expiry` does the rest.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Follower;
use crate::catalog::{Entry, Error};
use crate::node::record::Time;
use crate::node::slot::State;

const TICK: Duration = Duration::from_secs(1);
const AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Bounds on how often a node says that a version is in use.
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(600);
/// A node leaves out its turn if another has spoken, so two periods may pass in silence.
const SPARE_PERIODS: u32 = 3;

impl Follower {
    pub(super) async fn retain(&self) {
        let (mut noted, mut complaint) = (HashMap::new(), None);
        let mut heard_since = Instant::now();
        loop {
            tokio::time::sleep(TICK).await;
            // No node can tell of its hosts during an outage, so all get time to do so after it.
            if self.node.is_catalog_away() {
                heard_since = Instant::now();
            }
            if let Err(error) = self.tend(&mut noted, heard_since).await {
                // An outage is reported elsewhere.
                if matches!(error, Error::Refused { .. }) && complaint.as_ref() != Some(&error) {
                    tracing::warn!("old versions of {} stay: {error}", self.slot.name);
                }
                tokio::time::sleep(AFTER_FAILURE).await;
                if matches!(error, Error::Unreachable { .. }) {
                    heard_since = Instant::now();
                }
                complaint = Some(error);
            }
        }
    }

    /// `noted` has when this node last said that each version is in use.
    async fn tend(
        &self,
        noted: &mut HashMap<String, Instant>,
        heard_since: Instant,
    ) -> Result<(), Error> {
        let retention = self.upkeep.retention;
        let period = retention.map_or(LONGEST_PERIOD, |it| it / 4);
        let period = period.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        let kept = retention.map(|it| it + SPARE_PERIODS * period);
        let has_heard_all = heard_since.elapsed() >= SPARE_PERIODS * period + AFTER_FAILURE;
        noted.retain(|_, when| when.elapsed() < period);
        let old: Vec<_> = {
            let state = self.slot.state();
            let dated = state.record.versions.iter();
            let old = dated.filter(|(_, dates)| dates.replaced.is_some());
            old.filter_map(|(it, dates)| Some((it.clone(), *dates, state.uses(it)??)))
                .collect()
        };
        for (version, dates, seen) in old {
            let uses = if dates.idle_since.is_none() && !noted.contains_key(&version) {
                noted.insert(version.clone(), Instant::now());
                self.shelf.note_use(&version, seen).await?
            } else if has_heard_all && dates.expires(kept).is_some_and(|time| time <= Time::now()) {
                self.shelf.expire(&version, seen).await?
            } else {
                continue;
            };
            // A round tells whether one that is missing was dropped, or lost with its entry.
            let Some(uses) = uses else { continue };
            let note = |state: &mut State| {
                state.set_uses(&version, Some(uses));
                state.restart_idle_time(&version);
            };
            self.change(note).await;
        }
        self.shelf.tidy().await
    }

    /// Cuts off the hosts of versions that were removed by force on another node.
    pub(super) async fn evict(&self, entry: &Entry) {
        let (slot, node) = (&self.slot, &self.node);
        let _changing = slot.changing.lock().await;
        for version in &entry.evicted {
            let is_old = {
                let state = slot.state();
                state.versions.contains_key(version) && !state.is_current(version)
            };
            if is_old && node.target.withdraw(&[&slot.nqn(version)], true).is_ok() {
                slot.forget(node, version).await;
                tracing::info!("removed {}@{version}, as another node has", slot.name);
                if let Err(error) = self.versions.delete(version).await {
                    tracing::warn!("{error}");
                }
                slot.save_dates(node).await;
            }
        }
    }
}

impl State {
    /// None if the catalog has never had the version, and `Some(None)` if it has dropped it.
    pub(super) fn uses(&self, version: &str) -> Option<Option<u64>> {
        self.record.catalog.as_ref()?.uses.get(version).copied()
    }

    pub(super) fn set_uses(&mut self, version: &str, uses: Option<u64>) {
        let followed = self.record.catalog.get_or_insert_default();
        let before = followed.uses.insert(version.into(), uses);
        if uses.is_some() && before != Some(uses) {
            self.restart_idle_time(version);
        }
    }

    pub(super) fn forget_uses(&mut self, version: &str) {
        let followed = self.record.catalog.get_or_insert_default();
        followed.uses.remove(version);
    }

    fn restart_idle_time(&mut self, version: &str) {
        if let Some(dates) = self.record.versions.get_mut(version) {
            dates.idle_since = dates.idle_since.map(|_| Time::now());
        }
    }
}
