//! This node's controller IDs and shares in a cluster.
//!
//! They are claimed in the catalog, checked every second, and kept in `claims.json` in `state_dir`
//! for a start while the catalog is down.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::versioned::{Versioned, format_of, replace_durably};
use super::{Node, lock};
use crate::catalog::{self, Catalog, Claimant, Claims, Ids, Shelf};
use crate::config::{ClusterConfig, Config};

const FILE: &str = "claims.json";
const FORMAT: u32 = 1;
const PERIOD: Duration = Duration::from_secs(1);
/// How long a start waits for a silent catalog before it goes by what it remembers.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
/// How long the owners of shares have to claim them again, once the claims are lost.
const WARINESS: Duration = Duration::from_secs(30);
const LEAVING_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Held {
    catalog: String,
    node: String,
    /// Drawn once for each state directory.
    state: String,
    controller_ids: Option<Ids>,
    /// The shares' sources.
    pub sources: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Standing {
    held: Held,
    on_disk: Held,
    /// The catalog has answered since the start.
    is_heard: bool,
    /// When it last found its claim gone.
    lost: Option<Instant>,
    /// Everybody's, as last read.
    pub claims: Claims,
    trouble: Option<catalog::Error>,
    /// What was last said of each share that is not exported.
    pub notes: BTreeMap<String, String>,
    /// Datasets that this node no longer has, though the catalog may think so.
    pub departed: BTreeSet<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CatalogStatus {
    pub location: String,
    /// Why it could not be used at the last attempt, if it could not.
    pub error: Option<String>,
    /// No host can connect to a dataset until there are some.
    pub controller_ids: Option<Ids>,
    /// Why each share that this node does not export is not, and where it is.
    pub shares_elsewhere: BTreeMap<String, String>,
}

impl Held {
    /// None if there is no file, or it is of another node or cluster.
    pub fn read(config: &Config, cluster: &ClusterConfig) -> anyhow::Result<Option<Self>> {
        let path = config.state_dir.join(FILE);
        let json = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            json => json.with_context(|| format!("cannot read {path:?}"))?,
        };
        if format_of(&json).is_ok_and(|format| format > FORMAT) {
            bail!("{path:?} was written by a newer Forebay; upgrade, or delete it and restart");
        }
        let Ok(Versioned::<Self> {
            content: mut held, ..
        }) = serde_json::from_slice(&json)
        else {
            tracing::warn!("{path:?} is damaged, so this node needs the catalog to start");
            return Ok(None);
        };
        let ids = held.controller_ids.filter(|ids| ids.is_valid());
        held.controller_ids = ids.map(|ids| ids.among(cluster.nodes.len()));
        let is_own = held.node == cluster.node && held.catalog == cluster.catalog.as_prefix();
        Ok(is_own.then_some(held))
    }
}

impl Node {
    /// Puts its controller IDs in force, or none. Call it before the ports open.
    pub(super) async fn make_first_claim(&self) -> anyhow::Result<()> {
        let Some((catalog, cluster)) = self.membership() else {
            return Ok(());
        };
        let held = Held::read(&self.config, cluster)?.unwrap_or_else(|| Held {
            catalog: catalog.location().into(),
            node: cluster.node.clone(),
            state: catalog::token(),
            ..Held::default()
        });
        self.hold(held.clone());
        self.remember(held).await?;
        if timeout(FIRST_ANSWER, self.claim()).await.is_err() {
            self.note_trouble(Some(catalog::Error::Unreachable {
                location: catalog.location().into(),
                cause: format!("no answer came within {FIRST_ANSWER:?}; check the store"),
            }));
        }
        Ok(())
    }

    pub(super) async fn keep_claims(self: Arc<Self>) {
        let claiming = async {
            while self.catalog.is_some() {
                self.claim().await;
                sleep(PERIOD).await;
            }
        };
        let leaving = async {
            while self.catalog.is_some() {
                let departed = std::mem::take(&mut lock(&self.standing).departed);
                for name in departed {
                    self.leave(&name).await;
                }
                sleep(LEAVING_PERIOD).await;
            }
        };
        tokio::join!(claiming, leaving);
    }

    /// Takes this node off a dataset's entry, now or when the catalog is back.
    pub(super) async fn leave(&self, name: &str) {
        let is_served = lock(&self.slots).contains_key(name);
        if let Some(shelf) = self.shelf(name).filter(|_| !is_served)
            && shelf.leave().await.is_err()
        {
            lock(&self.standing).departed.insert(name.into());
        }
    }

    /// None outside a cluster.
    pub(super) fn shelf(&self, dataset: &str) -> Option<Shelf> {
        let (catalog, cluster) = self.membership()?;
        Some(Shelf::new(catalog, dataset, &cluster.node))
    }

    /// Fails, with the reason, while the node is in a cluster and has no controller IDs.
    pub(super) fn check_claim(&self) -> Result<(), catalog::Error> {
        let standing = lock(&self.standing);
        match standing.held.controller_ids {
            Some(_) => Ok(()),
            None => standing.trouble.clone().map_or(Ok(()), Err),
        }
    }

    pub(super) fn is_catalog_away(&self) -> bool {
        let standing = lock(&self.standing);
        matches!(standing.trouble, Some(catalog::Error::Unreachable { .. }))
    }

    pub(super) fn catalog_status(&self) -> Option<CatalogStatus> {
        let standing = lock(&self.standing);
        Some(CatalogStatus {
            location: self.catalog.as_ref()?.location().into(),
            error: standing.trouble.as_ref().map(ToString::to_string),
            controller_ids: standing.held.controller_ids,
            shares_elsewhere: standing.notes.clone(),
        })
    }

    fn membership(&self) -> Option<(&Arc<Catalog>, &ClusterConfig)> {
        self.catalog.as_ref().zip(self.config.cluster.as_ref())
    }

    async fn claim(&self) {
        let Some((catalog, cluster)) = self.membership() else {
            return;
        };
        let (mut held, is_new, lost) = {
            let standing = lock(&self.standing);
            (standing.held.clone(), !standing.is_heard, standing.lost)
        };
        let wanted = self.wanted_shares();
        // A source is forgotten before it is given up, so that no later start takes it for granted.
        let mut fewer = held.clone();
        (fewer.sources).retain(|it| wanted.contains_key(it) || self.may_have_uploads_to(it));
        if fewer != held && self.remember(fewer.clone()).await.is_ok() {
            held = fewer;
        }
        self.hold(held.clone());
        let claimant = Claimant {
            node: &cluster.node,
            state: &held.state,
            members: cluster.nodes.len(),
            ids: held.controller_ids,
            kept: held.sources.clone(),
            ending: self.ending_shares(&held.sources),
            is_wary: lost.is_some_and(|it| it.elapsed() < WARINESS),
            is_new,
            wanted,
        };
        let (claims, granted) = match catalog.claim(&claimant).await {
            Ok(answer) => answer,
            Err(error) => return self.note_trouble(Some(error)),
        };

        let trouble = match (granted.ids, granted.has_twin) {
            (None, _) => Some(no_ids_left(&claims, cluster)),
            (_, true) => Some(format!(
                "another node has started as {:?} too, so hosts cannot use both; give each its \
                 own `node`, and then restart them",
                cluster.node
            )),
            _ => None,
        };
        {
            let mut standing = lock(&self.standing);
            (standing.claims, standing.is_heard) = (claims, true);
            standing.lost = granted.was_lost.then(Instant::now).or(lost);
        }
        (held.controller_ids, held.sources) = (granted.ids, granted.sources);
        self.hold(held.clone());
        let unsaved = self.remember(held).await.err().map(|it| format!("{it:#}"));
        self.note_trouble(trouble.or(unsaved).map(catalog::Error::Conflict));
    }

    /// Acts on these claims.
    fn hold(&self, held: Held) {
        let ids = held.controller_ids;
        let range = ids.map_or(RangeInclusive::new(1, 0), |ids| ids.first..=ids.last);
        self.target.set_controller_ids(range);
        self.set_tenures(&held.sources);
        let before = std::mem::replace(&mut lock(&self.standing).held, held);
        if let Some(Ids { first, last }) = ids.filter(|_| ids != before.controller_ids) {
            tracing::info!("this node's controller IDs are {first} to {last}");
            self.settling.notify_one();
        }
    }

    async fn remember(&self, held: Held) -> anyhow::Result<()> {
        if lock(&self.standing).on_disk == held {
            return Ok(());
        }
        let (path, content) = (self.config.state_dir.join(FILE), held.clone());
        let format = FORMAT;
        spawn_blocking(move || replace_durably(&path, Some(&Versioned { format, content })))
            .await??;
        lock(&self.standing).on_disk = held;
        Ok(())
    }

    fn note_trouble(&self, trouble: Option<catalog::Error>) {
        let mut standing = lock(&self.standing);
        match (&trouble, standing.held.controller_ids) {
            _ if trouble == standing.trouble => return,
            (None, _) => tracing::info!("the catalog is in order again"),
            (Some(error), Some(_)) => tracing::warn!("{error}"),
            (Some(error), None) => {
                tracing::warn!("this node waits for controller IDs, and takes no hosts: {error}");
            }
        }
        standing.trouble = trouble;
        self.settling.notify_one();
    }
}

fn no_ids_left(claims: &Claims, cluster: &ClusterConfig) -> String {
    let mut nodes = claims.nodes.keys();
    match nodes.find(|node| !cluster.nodes.contains_key(*node)) {
        Some(gone) => format!(
            "all controller IDs are taken; free those of nodes that have left, as with \
             `forebay catalog forget {gone}`"
        ),
        None => "all controller IDs are taken; restart a node with the new `nodes`, which then \
                 gives up half of its own"
            .into(),
    }
}
