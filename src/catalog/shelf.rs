//! One node's way to one dataset's entry: joining, leaving, and the life of old versions.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::turn::Watch;
use super::{Catalog, Entry, Error, Settings, Stored, claiming};

/// A node that misses more forced removals than this may put one of the versions back.
const MOST_EVICTED: usize = 256;

pub struct Shelf {
    pub(super) catalog: Arc<Catalog>,
    pub(super) name: String,
    pub(super) node: String,
    pub(super) watch: Mutex<Watch>,
    /// An edit of this node's has left something to delete.
    has_litter: AtomicBool,
}

impl Shelf {
    pub fn new(catalog: &Arc<Catalog>, name: &str, node: &str) -> Self {
        Self {
            catalog: catalog.clone(),
            name: name.into(),
            node: node.into(),
            watch: Mutex::default(),
            has_litter: AtomicBool::new(false),
        }
    }

    /// Ends when the entry may have changed since this call, or the catalog has gone or come back.
    pub fn news(&self) -> impl Future<Output = ()> + use<> {
        let (mut news, group) = (self.catalog.news.subscribe(), claiming::group(&self.name));
        let then = news.borrow().as_ref().map(|all| all.get(&group).copied());
        async move {
            let is_new = |now: &Option<BTreeMap<String, u32>>| {
                now.as_ref().map(|all| all.get(&group).copied()) != then
            };
            // If the catalog has been dropped, so will this be.
            let _ = news.wait_for(is_new).await;
        }
    }

    /// Reads the entry, and puts this node on the line of these settings alone.
    pub async fn join(&self, settings: &Settings) -> Result<Entry, Error> {
        let enrol = |entry: &mut Entry| {
            entry.enrol(&self.node, settings);
            entry.keep_nodes(|its, node| node != self.node || its == settings);
        };
        let (entry, ()) = self.edit(enrol).await?;
        match entry.lines.len() {
            1 => Ok(entry),
            _ => self.drop_the_forgotten(entry).await,
        }
    }

    /// With the last node go all versions.
    pub async fn leave(&self) -> Result<(), Error> {
        let leave = |entry: &mut Entry| entry.keep_nodes(|_, node| node != self.node);
        let (entry, ()) = self.edit(leave).await?;
        self.drop_the_forgotten(entry).await?;
        self.tidy().await
    }

    /// A node claims before it joins, so one in `entry` that has no claim now has been forgotten.
    async fn drop_the_forgotten(&self, entry: Entry) -> Result<Entry, Error> {
        let claims = self.catalog.claims().await?;
        let nodes = entry.lines.iter().flat_map(|line| &line.nodes);
        let is_gone = |node: &&String| **node != self.node && !claims.nodes.contains_key(*node);
        let gone = Vec::from_iter(nodes.filter(is_gone).cloned());
        if gone.is_empty() {
            return Ok(entry);
        }
        let drop = |entry: &mut Entry| entry.keep_nodes(|_, it| gone.iter().all(|node| node != it));
        Ok(self.edit(drop).await?.0)
    }

    /// Says that a version has hosts, unless another node has since its `uses` were `seen`.
    /// Returns them, if the catalog has the version.
    pub async fn note_use(&self, version: &str, seen: u64) -> Result<Option<u64>, Error> {
        let note = |entry: &mut Entry| {
            let stored = entry.versions.get_mut(version)?;
            stored.uses = stored.uses.wrapping_add((stored.uses == seen).into());
            Some(stored.uses)
        };
        Ok(self.edit(note).await?.1)
    }

    /// Drops a version unless it is current or has been used since. Returns its `uses` if it stays.
    pub async fn expire(&self, version: &str, seen: u64) -> Result<Option<u64>, Error> {
        let expire = |entry: &mut Entry| {
            let uses = entry.versions.get(version).map(|stored| stored.uses);
            if uses == Some(seen) && !entry.is_current(version) {
                entry.drop_version(version);
                return (None, true);
            }
            (uses, false)
        };
        let (_, (uses, is_news)) = self.edit(expire).await?;
        if is_news {
            self.catalog.announce(&self.name).await;
        }
        Ok(uses)
    }

    /// Without `force`, a node that has hosts connected to the version puts it back.
    pub async fn remove(&self, version: &str, force: bool) -> Result<(), Error> {
        let remove = |entry: &mut Entry| {
            let is_old = !entry.is_current(version);
            if is_old {
                entry.drop_version(version);
            }
            if is_old && force && entry.evicted.iter().all(|it| it != version) {
                entry.evicted.push(version.into());
                (entry.evicted).drain(..entry.evicted.len().saturating_sub(MOST_EVICTED));
            }
            is_old
        };
        if !self.edit(remove).await?.1 {
            return Err(Error::Conflict(format!(
                "{}@{version} is the current version on other nodes; refresh it there first",
                self.name
            )));
        }
        self.catalog.announce(&self.name).await;
        self.tidy().await
    }

    /// Asks for a version to be stored again, unless that has happened.
    pub async fn report_damage(&self, version: &str, read: &Stored) -> Result<(), Error> {
        let mark = |entry: &mut Entry| {
            let stored = entry.versions.get_mut(version);
            let stored = stored.filter(|stored| stored.upload == read.upload);
            stored.is_some_and(|stored| !std::mem::replace(&mut stored.is_damaged, true))
        };
        if self.edit(mark).await?.1 {
            self.catalog.announce(&self.name).await;
        }
        Ok(())
    }

    /// Deletes the listings that no version needs, if this node has come upon any.
    pub async fn tidy(&self) -> Result<(), Error> {
        if !self.has_litter.swap(false, Relaxed) {
            return Ok(());
        }
        let tidy = async {
            let litter = self.catalog.read::<Entry>(&self.key()).await?.litter;
            for upload in &litter {
                self.delete(upload).await?;
            }
            let clear = |entry: &mut Entry| entry.litter.retain(|it| !litter.contains(it));
            self.edit(clear).await.map(drop)
        };
        (tidy.await).inspect_err(|_| self.has_litter.store(true, Relaxed))
    }

    pub(super) async fn edit<R>(
        &self,
        mut change: impl FnMut(&mut Entry) -> R,
    ) -> Result<(Entry, R), Error> {
        // Only a node that writes looks after the litter, or all would delete the same.
        let change = |entry: &mut Entry| {
            let before = (!entry.litter.is_empty()).then(|| entry.clone());
            let outcome = change(entry);
            let is_tidy = entry.litter.is_empty() || before.is_some_and(|it| it == *entry);
            (outcome, is_tidy)
        };
        let (entry, (outcome, is_tidy)) = self.catalog.edit(&self.key(), change).await?;
        self.has_litter.fetch_or(!is_tidy, Relaxed);
        Ok((entry, outcome))
    }

    fn key(&self) -> String {
        format!("datasets/{}/entry.json", self.name)
    }
}
