//! Starting and stopping a node's shares, and which of them it exports.
//!
//! In a cluster every node starts every share, and the one that holds the claim exports it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::runtime::Handle;

use super::claims::Held;
use super::{Node, lock};
use crate::cache::Cache;
use crate::catalog::Claims;
use crate::config::{Config, ShareConfig, WriteMode};
use crate::origin::Environment;
use crate::share::{self, Share, Tenure};

/// Dropping it stops them.
#[derive(Default)]
pub struct Shares(pub Vec<Arc<Share>>);

impl Shares {
    pub fn start(
        config: &Config,
        cache: &Arc<Cache>,
        housekeeping: &Handle,
    ) -> anyhow::Result<Self> {
        let (environment, mut shares) = (Environment::of_process(), Self::default());
        let held = config.cluster.as_ref().map(|it| Held::read(config, it));
        let held = held.transpose()?.flatten().unwrap_or_default();
        for share in &config.shares {
            let tenure = tenure(config, share, &held.sources);
            let directory = config.state_dir.join("shares").join(&share.name);
            let memory = config.budget.shares / config.shares.len() as u64;
            let share = Share::start(
                tenure,
                share,
                &environment,
                cache,
                &directory,
                memory,
                housekeeping,
            )?;
            if config.listen.nfs.is_empty() {
                // No client can come back to its files.
                share.end_grace();
            }
            shares.0.push(share);
        }
        Share::introduce(&shares.0);
        if let bytes @ 1.. = cache.unclaimed_bytes() {
            tracing::warn!(
                "the drives keep {}MiB that was written to a share that this node no longer has; \
                 bring back its [share.NAME] and state_dir to upload it, or give it up with \
                 `forebay drives format --force`",
                bytes >> 20
            );
        }
        Ok(shares)
    }

    pub fn stop(&mut self) {
        std::thread::scope(|scope| {
            for share in self.0.drain(..) {
                scope.spawn(move || {
                    share.stop();
                    let share::Status { name, backlog, .. } = share.status();
                    if let count @ 1.. = backlog.pending + backlog.open_files {
                        tracing::warn!("share {name} uploads {count} changes at the next start");
                    }
                });
            }
        });
    }
}

impl Drop for Shares {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Node {
    /// None until the drives are open.
    pub fn shares(&self) -> Option<&[Arc<Share>]> {
        self.serving.get().map(|serving| &serving.shares[..])
    }

    /// Leaves out those that are another node's.
    pub(super) fn share_statuses(&self) -> Vec<share::Status> {
        let shares = self.shares().unwrap_or_default().iter();
        let own = shares.filter(|share| share.tenure() != Tenure::Lacking);
        own.map(|share| share.status()).collect()
    }

    /// Where a share is that this node does not export.
    pub fn whereabouts(&self, share: &str) -> Option<String> {
        lock(&self.standing).notes.get(share).cloned()
    }

    /// The names of those that it should claim, by source.
    pub(super) fn wanted_shares(&self) -> BTreeMap<String, String> {
        let is_wanted = |it: &&ShareConfig| it.write != WriteMode::Off && may_own(&self.config, it);
        let wanted = self.config.shares.iter().filter(is_wanted);
        (wanted.map(|it| (it.source.as_prefix(), it.name.clone()))).collect()
    }

    /// Likewise for those that it holds only until their changes are uploaded.
    pub(super) fn ending_shares(&self, held: &BTreeSet<String>) -> BTreeMap<String, String> {
        let is_ending = |it: &&ShareConfig| tenure(&self.config, it, held) == Tenure::Ending;
        let ending = self.config.shares.iter().filter(is_ending);
        (ending.map(|it| (it.source.as_prefix(), it.name.clone()))).collect()
    }

    pub(super) fn may_have_uploads_to(&self, source: &str) -> bool {
        let has = |it: &Arc<Share>| it.config().source.as_prefix() == source && is_ahead(it);
        self.shares().is_none_or(|shares| shares.iter().any(has))
    }

    /// Exports the shares of the sources that it holds, and says where the others are.
    pub(super) fn set_tenures(&self, held: &BTreeSet<String>) {
        for share in self.shares().unwrap_or_default() {
            let (name, tenure) = (
                &share.config().name,
                tenure(&self.config, share.config(), held),
            );
            share.set_tenure(tenure);
            if tenure == Tenure::Ending {
                // No client can come back to its files.
                share.end_grace();
            }
            let mut standing = lock(&self.standing);
            if tenure == Tenure::Held {
                if standing.notes.remove(name).is_some() {
                    tracing::info!("this node now owns share {name}");
                }
                continue;
            }
            let note = note(&self.config, share, &standing.claims);
            if standing.notes.insert(name.clone(), note.clone()).as_ref() != Some(&note) {
                tracing::info!("share {name} is not exported here: {note}");
            }
        }
    }
}

/// Whether the config lets this node have the share.
fn may_own(config: &Config, share: &ShareConfig) -> bool {
    let node = config.cluster.as_ref().map(|cluster| &cluster.node);
    (config.share_owners.get(&share.name)).is_none_or(|owner| Some(owner) == node)
}

fn tenure(config: &Config, share: &ShareConfig, held: &BTreeSet<String>) -> Tenure {
    let is_held = held.contains(&share.source.as_prefix());
    let needs_no_claim = config.cluster.is_none() || share.write == WriteMode::Off;
    match may_own(config, share) {
        true if is_held || needs_no_claim => Tenure::Held,
        false if is_held => Tenure::Ending,
        _ => Tenure::Lacking,
    }
}

/// Whether it has changes that are not uploaded.
fn is_ahead(share: &Share) -> bool {
    let backlog = share.status().backlog;
    backlog.pending + backlog.open_files > 0
}

fn note(config: &Config, share: &Share, claims: &Claims) -> String {
    let (name, source) = (&share.config().name, share.config().source.as_prefix());
    let own = config.cluster.as_ref().map_or("", |cluster| &cluster.node);
    let owner = config.share_owners.get(name).map(String::as_str);
    let holder = claims.over(&source).max_by_key(|claim| claim.node != own);
    let release = |name: &str| format!("run `forebay catalog release {name}`");
    let note = match (holder, owner) {
        (_, Some(owner)) if share.tenure() == Tenure::Ending => {
            return format!("it goes to node {owner} once its changes are uploaded");
        }
        (Some(claim), _) if claim.node == own && may_own(config, share.config()) => format!(
            "a node {own} with another state_dir owns it; if that one is gone, {}",
            release(&claim.name)
        ),
        (Some(claim), Some(owner)) if owner == own => format!(
            "node {} still owns it; restart that with the new `owner`, or if it is dead, {}",
            claim.node,
            release(&claim.name)
        ),
        (Some(claim), _) if claim.node != own => format!("node {} owns it", claim.node),
        (_, Some(owner)) if owner != own => format!("node {owner} owns it"),
        _ => "it waits for a claim in the catalog".into(),
    };
    match is_ahead(share) {
        true => note + ". Changes that were not uploaded stay here until this node owns it again",
        false => note,
    }
}
