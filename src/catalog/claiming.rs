//! The requests that read and change the `claims`, which also carry news of the datasets.

use std::time::Duration;

use super::claims::Granted;
use super::{Catalog, Claimant, Claims, Error, Holding, report_key};

const KEY: &str = "claims.json";

impl Catalog {
    pub async fn claims(&self) -> Result<Claims, Error> {
        self.read(KEY).await
    }

    /// Costs one read if there is nothing to change. It also wakes the shelves that have news.
    pub async fn claim(&self, claimant: &Claimant<'_>) -> Result<(Claims, Granted), Error> {
        let outcome = self.edit(KEY, |it: &mut Claims| it.grant(claimant)).await;
        let news = outcome.as_ref().ok().map(|(claims, _)| claims.news.clone());
        self.news
            .send_if_modified(|old| std::mem::replace(old, news) != *old);
        outcome
    }

    /// Takes claims away, unless their holder shows within `wait` that it runs.
    pub async fn revoke(&self, holding: Holding<'_>, wait: Duration) -> Result<(), Error> {
        let (what, name) = match holding {
            Holding::Node(name) => ("node", name),
            Holding::Share(name) => ("share", name),
        };
        let doubt = |claims: &mut Claims| claims.doubt(holding);
        if !self.edit(KEY, doubt).await?.1 {
            return Err(Error::Conflict(format!(
                "the catalog has no claim for a {what} {name:?}; `forebay catalog show` lists them"
            )));
        }
        let longest = humantime::format_duration(wait);
        tracing::info!("waiting up to {longest} for a sign of life");
        let deadline = tokio::time::Instant::now() + wait;
        while tokio::time::Instant::now() < deadline && self.claims().await?.is_doubted(holding) {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let take = |claims: &mut Claims| claims.take_if_doubted(holding);
        if !self.edit(KEY, take).await?.1 {
            return Err(Error::Conflict(match holding {
                Holding::Node(_) => format!("node {name} is running; stop it first"),
                Holding::Share(_) => format!(
                    "the node that owns {name} is running; to move the share, change its `owner` \
                     and restart both nodes"
                ),
            }));
        }
        if let Holding::Node(node) = holding {
            for report in [node, &format!("{node}@paths")] {
                self.discard(&report_key(report)).await?;
            }
        }
        Ok(())
    }

    /// Tells the nodes to read a dataset's entry. They do so after a while anyway.
    pub(super) async fn announce(&self, dataset: &str) {
        let number = fastrand::u32(..);
        let change = |claims: &mut Claims| _ = claims.news.insert(group(dataset), number);
        if let Err(error) = self.edit(KEY, change).await {
            tracing::warn!("other nodes will be late to see the change to {dataset}: {error}");
        }
    }
}

/// One of 256, so that the news stays small.
pub(super) fn group(dataset: &str) -> String {
    blake3::hash(dataset.as_bytes()).to_hex()[..2].into()
}
