//! Keeps a dataset's versions on this node the same as those in the cluster's catalog.
//!
//! It takes what it lacks and offers what the catalog lacks (`transfer`), lists when no other node
//! has (`refresh`), and takes part in the expiry of old versions (`retention`).

mod refresh;
mod retention;
mod transfer;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::Node;
use super::record::Time;
use super::slot::{Failure, Outlook, Slot, Source, State};
use crate::catalog::{Entry, Settings, Shelf};
use crate::config::Upkeep;
use crate::dataset::Versions;

/// How often the entry is read when there is no news of it, which a dying node may fail to give.
const PERIOD: Duration = Duration::from_secs(30);
/// The waits after a failed transfer double from the first to the last.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(300);

/// What a node remembers of a dataset's entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Followed {
    entry: String,
    /// The current version, with its place in the order of listings.
    current: Option<(String, u64)>,
    /// The `uses` of each version that the entry has had. None once it has dropped the version.
    uses: BTreeMap<String, Option<u64>>,
}

pub(super) struct Follower {
    node: Arc<Node>,
    slot: Arc<Slot>,
    versions: Versions,
    upkeep: Upkeep,
    settings: Settings,
    shelf: Arc<Shelf>,
    /// Held through each round and each listing.
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// By version.
    setbacks: BTreeMap<String, Setback>,
    /// What was last said of nodes with other settings.
    dissent: String,
}

struct Setback {
    failure: Failure,
    pause: Duration,
    until: Instant,
}

struct Round {
    entry: Entry,
    /// Whether the catalog's current version is this node's, or this node's is on its way there.
    current: Result<(), Failure>,
    /// When there is more to do.
    pause: Duration,
}

impl Followed {
    pub fn has_dropped(&self, version: &str) -> bool {
        self.uses.get(version) == Some(&None)
    }
}

impl Follower {
    /// None outside a cluster.
    pub fn new(node: &Arc<Node>, slot: &Arc<Slot>, source: &Source) -> Option<Arc<Self>> {
        Some(Arc::new(Self {
            shelf: Arc::new(node.shelf(&slot.name)?),
            settings: Settings {
                source: source.versions.source(),
                shards: source.config.shards,
            },
            node: node.clone(),
            slot: slot.clone(),
            versions: source.versions.clone(),
            upkeep: source.config.upkeep.clone(),
            progress: Mutex::default(),
        }))
    }

    pub async fn run(self: Arc<Self>) {
        tokio::join!(self.follow(), self.retain());
    }

    async fn follow(&self) {
        let mut complaint = None;
        loop {
            let mut progress = self.progress.lock().await;
            let news = self.shelf.news();
            let (outcome, pause) = match self.catch_up(&mut progress).await {
                Ok(round) => (round.current, round.pause),
                Err(error) => (Err(error.into()), 2 * FIRST_RETRY),
            };
            drop(progress);
            self.show(outcome, &mut complaint);
            let _ = timeout(pause, news).await;
        }
    }

    /// Puts a failure in the status until it has passed. With no version, the listing's is there.
    fn show(&self, outcome: Result<(), Failure>, complaint: &mut Option<String>) {
        let mut state = self.slot.state();
        let old = complaint.take();
        if outcome.is_ok() && state.current.is_some() {
            (state.failure)
                .take_if(|it| it.outlook == Outlook::Catalog || Some(&it.message) == old.as_ref());
        }
        if let (Err(failure), Some(_)) = (outcome, &state.current) {
            if old.as_ref() != Some(&failure.message) {
                tracing::warn!("{} keeps its version: {}", self.slot.name, failure.message);
            }
            *complaint = Some(failure.message.clone());
            state.failure = Some(failure);
        }
    }

    /// However the first round ends, start-up goes on after it.
    async fn catch_up(&self, progress: &mut Progress) -> anyhow::Result<Round> {
        let round = self.round(progress).await;
        if std::mem::take(&mut self.slot.state().is_unchecked) {
            self.node.settling.notify_one();
        }
        round
    }

    /// A version that cannot be carried over holds up no other.
    async fn round(&self, progress: &mut Progress) -> anyhow::Result<Round> {
        self.node.check_claim()?;
        let entry = self.shelf.join(&self.settings).await?;
        self.warn_of_dissent(&entry, progress);
        self.compare(&entry).await;

        let line = entry.line(&self.settings).cloned().unwrap_or_default();
        let mut pause = PERIOD;
        let current = match (self.own_current(), &line.current) {
            // The catalog is new, or has gone back to an older listing.
            (Some((own, order)), theirs) if theirs.is_none() || order > line.order => {
                let offer = self.offer(&entry, &own, Some(order));
                pause = FIRST_RETRY;
                progress.attempt(&own, offer).await.map(drop)
            }
            (_, Some(theirs)) => self.adopt(&entry, theirs, line.order, progress).await,
            (_, None) => Ok(()),
        };
        self.evict(&entry).await;
        let mut is_whole = true;
        for (version, stored) in self.missing(&entry) {
            let fetch = self.fetch(version, stored);
            is_whole &= progress.attempt(version, fetch).await.is_ok();
        }
        self.slot.set_catching_up(&self.node, !is_whole);
        for version in self.unshared(&entry) {
            let offer = self.offer(&entry, &version, None);
            if let Ok(false) = progress.attempt(&version, offer).await {
                pause = FIRST_RETRY;
            }
        }

        let (now, state) = (Instant::now(), self.slot.state());
        (progress.setbacks)
            .retain(|it, _| entry.versions.contains_key(it) || state.versions.contains_key(it));
        let waits = progress.setbacks.values();
        let waits = waits.filter_map(|it| it.until.checked_duration_since(now));
        Ok(Round {
            pause: waits.fold(pause, Duration::min),
            entry,
            current,
        })
    }

    /// With its order, which is zero if it did not come from a catalog.
    fn own_current(&self) -> Option<(String, u64)> {
        let state = self.slot.state();
        let version = state.current.clone()?;
        let followed = (state.record.catalog.as_ref()).and_then(|it| it.current.clone());
        (followed.filter(|(followed, _)| *followed == version)).or(Some((version, 0)))
    }

    /// Notes which of this node's versions the entry has, has dropped, or has seen used.
    async fn compare(&self, entry: &Entry) {
        self.change(|state| {
            let followed = state.record.catalog.get_or_insert_default();
            if followed.entry != entry.id {
                (followed.entry, followed.uses) = (entry.id.clone(), BTreeMap::new());
            }
            (followed.uses).retain(|version, _| state.versions.contains_key(version));
            for version in Vec::from_iter(state.versions.keys().cloned()) {
                let uses = entry.versions.get(&version).map(|stored| stored.uses);
                if uses.is_some() || state.uses(&version).is_some() {
                    state.set_uses(&version, uses);
                }
            }
        })
        .await;
    }

    /// Makes the catalog's current version this node's.
    async fn adopt(
        &self,
        entry: &Entry,
        version: &str,
        order: u64,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let (slot, node) = (&self.slot, &self.node);
        let is_missing = slot.state().dataset(Some(version)).is_none();
        if is_missing && let Some(stored) = entry.versions.get(version) {
            (progress.attempt(version, self.fetch(version, stored))).await?;
        }
        let _changing = slot.changing.lock().await;
        let followed = Some((version.to_owned(), order));
        let (dataset, changed) = {
            let state = slot.state();
            let is_followed =
                (state.record.catalog.as_ref()).is_some_and(|it| it.current == followed);
            if is_followed && state.is_current(version) {
                return Ok(());
            }
            (state.dataset(Some(version)), !state.is_current(version))
        };
        let dataset = dataset.ok_or_else(|| Failure {
            message: format!("its version {version} was removed a moment ago; try again"),
            outlook: Outlook::Catalog,
        })?;
        if changed {
            // The next start would catch up again.
            if let Err(error) = self.versions.set_current(version).await {
                tracing::warn!("{error}");
            }
            slot.make_current(node, dataset);
        }
        let has_failures = {
            let mut state = slot.state();
            state.record.catalog.get_or_insert_default().current = followed;
            (state.record.listed, state.failure) = (Some(Time::now()), None);
            state.plan.has_failures()
        };
        slot.save_dates(node).await;
        if changed || has_failures {
            slot.replan(node).await;
        }
        node.settling.notify_one();
        Ok(())
    }

    /// Edits the state, and saves the record if that has changed.
    async fn change(&self, change: impl FnOnce(&mut State)) {
        let _changing = self.slot.changing.lock().await;
        let has_changed = {
            let mut state = self.slot.state();
            let before = state.record.clone();
            change(&mut state);
            state.record != before
        };
        if has_changed {
            self.slot.save_dates(&self.node).await;
        }
    }

    fn warn_of_dissent(&self, entry: &Entry, progress: &mut Progress) {
        let others = entry.lines.iter().filter(|it| it.settings != self.settings);
        let others = others.map(|line| {
            let nodes = Vec::from_iter(line.nodes.iter().map(String::as_str));
            format!("{} on {}", line.settings, nodes.join(", "))
        });
        let dissent = Vec::from_iter(others).join(", and ");
        if !dissent.is_empty() && dissent != progress.dissent {
            tracing::warn!(
                "{} is {} here, but {dissent}, so each group has its own current version; give \
                 all nodes the same source, endpoint, format and shards",
                self.slot.name,
                self.settings
            );
        }
        progress.dissent = dissent;
    }
}

impl Progress {
    /// Carries a version over, unless that has failed too lately.
    async fn attempt<T>(
        &mut self,
        version: &str,
        transfer: impl Future<Output = anyhow::Result<T>>,
    ) -> Result<T, Failure> {
        let last = self.setbacks.get(version);
        if let Some(last) = last.filter(|it| Instant::now() < it.until) {
            return Err(last.failure.clone());
        }
        let pause = last.map_or(FIRST_RETRY, |it| LAST_RETRY.min(it.pause * 2));
        let outcome = transfer.await.map_err(Failure::from);
        self.setbacks.remove(version);
        if let Err(failure) = outcome.as_ref() {
            tracing::warn!("{}", failure.message);
            let setback = Setback {
                failure: failure.clone(),
                until: Instant::now() + pause,
                pause,
            };
            self.setbacks.insert(version.into(), setback);
        }
        outcome
    }
}

impl Slot {
    /// While it is on, a host that asks for a version that is not here is told to try again.
    pub(super) fn set_catching_up(&self, node: &Node, on: bool) {
        if node.catalog.is_some() {
            node.target.set_catching_up(&self.nqn(""), on);
        }
    }
}
