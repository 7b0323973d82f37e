//! Carries versions from the catalog to this node, and from this node to the catalog.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use futures_util::{StreamExt, TryStreamExt};

use super::Follower;
use crate::catalog::{self, Entry, PIECE, Publication, Settings, Stored, Turn};
use crate::dataset::{Dataset, OpenOptions, Versions};
use crate::node::allowance::Lease;
use crate::node::record::Time;

/// Pieces in flight, if memory allows.
const MOST_LANES: u64 = 16;

impl Follower {
    /// The versions of its source that it does not serve, the newest first.
    pub(super) fn missing<'a>(&self, entry: &'a Entry) -> Vec<(&'a String, &'a Stored)> {
        let state = self.slot.state();
        let mut missing = Vec::from_iter(entry.versions.iter().filter(|(version, stored)| {
            stored.settings.source == self.settings.source && state.dataset(Some(version)).is_none()
        }));
        missing.sort_by_key(|(_, stored)| std::cmp::Reverse(stored.created));
        missing
    }

    /// The versions that it serves and that the catalog should have a sound copy of, but has not.
    pub(super) fn unshared(&self, entry: &Entry) -> Vec<String> {
        let connected = self.node.target.host_counts();
        let mut used = Vec::from_iter(self.slot.state().versions.keys().cloned());
        used.retain(|version| {
            let nqn = self.slot.nqn(version);
            connected.contains_key(&nqn) || self.node.exports.is_in_use(&nqn)
        });
        let state = self.slot.state();
        let is_wanted = |version: &String| match entry.versions.get(version) {
            Some(stored) => stored.is_damaged,
            None if entry.evicted.contains(version) => false,
            None if used.contains(version) => true,
            None => state.uses(version).is_none() && !state.is_current(version),
        };
        let served = state.versions.iter().filter(|(_, it)| it.is_ok());
        let served = served.map(|(version, _)| version.clone());
        served.filter(is_wanted).collect()
    }

    /// Serves a version of the catalog's, as an old one.
    pub(super) async fn fetch(&self, version: &str, stored: &Stored) -> anyhow::Result<()> {
        let (slot, node) = (&self.slot, &self.node);
        slot.set_catching_up(node, true);
        tracing::info!("loading {}@{version} from the catalog", slot.name);
        let loaded = self.download(version, stored).await;
        if let Err(error) = &loaded
            && let Some(catalog::Error::BadListing { .. }) = error.downcast_ref()
        {
            self.shelf.report_damage(version, stored).await?;
        }
        let served = loaded.as_ref().cloned().map_err(|it| format!("{it:#}"));
        let created = SystemTime::UNIX_EPOCH + Duration::from_millis(stored.created);
        let _changing = slot.changing.lock().await;
        self.serve(version, served, created.into());
        slot.state().set_uses(version, Some(stored.uses));
        slot.save_dates(node).await;
        (loaded.map(drop)).with_context(|| format!("cannot load {}@{version}", slot.name))
    }

    /// Call it with [`Slot::changing`] held.
    pub(super) fn serve(&self, version: &str, loaded: Result<Arc<Dataset>, String>, created: Time) {
        self.slot.serve_old(&self.node, version, loaded, created);
        if let Some(dates) = self.slot.state().record.versions.get_mut(version) {
            dates.idle_since = dates.idle_since.or(dates.replaced);
        }
    }

    async fn download(&self, version: &str, stored: &Stored) -> anyhow::Result<Arc<Dataset>> {
        let lease = self.node.allowance.lease().await;
        let lanes = lanes(&lease);
        let options = OpenOptions {
            // A piece is also held as objects.
            memory: lease.bytes().saturating_sub((lanes as u64 + 2) * PIECE),
            relist: true,
            progress: Some(self.slot.listed.clone()),
        };
        let mut rest = Vec::new();
        let pages = self.shelf.download(version, stored, lanes).map(|piece| {
            rest.extend_from_slice(&piece?);
            let objects = Versions::decode(&mut rest);
            anyhow::Ok(objects.map_err(|it| self.shelf.bad_listing(version, it.to_string()))?)
        });
        let shards = stored.settings.shards;
        let listed = self.versions.import(shards, pages.boxed(), &options);
        let candidate = listed.await?.finish().await?;
        drop(lease);
        if candidate.version() != version || candidate.shards() != shards {
            let cause = "it gives another version, perhaps as nodes run different releases";
            return Err(self.shelf.bad_listing(version, cause.into()).into());
        }
        self.node.allowance.load(candidate.aside()).await
    }

    /// Gives the catalog a version, as the current one if it has an `order`. False if another node
    /// was in the way.
    pub(super) async fn offer(
        &self,
        entry: &Entry,
        version: &str,
        order: Option<u64>,
    ) -> anyhow::Result<bool> {
        let is_needed = |now: &Entry| match order {
            Some(order) => (now.line(&self.settings))
                .is_some_and(|line| line.current.is_none() || line.order < order),
            None => now.versions.get(version).is_none_or(|it| it.is_damaged),
        };
        let Some(turn) = self.shelf.take_turn(is_needed).await? else {
            return Ok(false);
        };
        let upload = self.upload(&turn, entry, version);
        let Some(stored) = turn.during(&AtomicU64::new(0), upload).await else {
            return Ok(false);
        };
        let name = &self.slot.name;
        let publication = Publication {
            stored: stored
                .with_context(|| format!("cannot give {name}@{version} to the catalog"))?,
            current: order.map(|order| (&self.settings, order)),
            version,
        };
        let is_done = turn.publish(publication).await?;
        if is_done {
            tracing::info!("gave {name}@{version} to the catalog");
        }
        Ok(is_done)
    }

    /// Stores a saved version's listing, unless the entry has it.
    pub(super) async fn upload(
        &self,
        turn: &Turn,
        entry: &Entry,
        version: &str,
    ) -> anyhow::Result<Option<Stored>> {
        if (entry.versions.get(version)).is_some_and(|stored| !stored.is_damaged) {
            return Ok(None);
        }
        let lease = self.node.allowance.lease().await;
        let export = self.versions.export(version, PIECE).await?;
        let export = export.context("its manifest is gone from state_dir")?;
        let settings = Settings {
            source: self.settings.source.clone(),
            shards: export.shards,
        };
        let pieces = export.pieces.err_into::<anyhow::Error>().boxed();
        let stored = turn.upload(version, settings, export.bytes, pieces, lanes(&lease));
        Ok(Some(stored.await?))
    }
}

fn lanes(lease: &Lease) -> usize {
    (lease.bytes() / 4 / PIECE).clamp(1, MOST_LANES) as usize
}
