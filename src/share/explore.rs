//! Attributes, look-ups and listings. What is unknown or old is put to the origin (`ask`), and a
//! `probe` takes in the answer.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::ask::wait_for;
use super::names::check_name;
use super::probe::Probe;
use super::state::State;
use super::{Attributes, Entry, Error, Ino, Kind, Listing, ROOT, Share};

/// Entries of one page whose metadata is fetched side by side.
const DESCRIPTIONS: usize = 32;
/// Directories that are listed side by side. Each is whole in memory meanwhile.
pub const SURVEYS: usize = 2;

impl Share {
    pub async fn attributes(&self, ino: Ino) -> Result<Attributes, Error> {
        loop {
            let (directory, name) = {
                let mut state = self.state();
                let node = state.node(ino)?;
                let (kind, place) = (node.kind, node.place.clone());
                let is_ours = kind == Kind::File && (node.is_ahead() || place.is_none());
                if is_ours || self.is_fresh(node.memory.checked) {
                    return Ok(state.attributes(node));
                }
                if kind == Kind::Directory {
                    // Others may have added to it, and clients list it again only if it changes.
                    state.memory(ino)?.listed = None;
                    state.bump(ino);
                }
                let Some(place) = place else {
                    state.mark_checked(ino, Instant::now());
                    return Ok(state.attributes(state.node(ino)?));
                };
                place
            };
            let outcome = self.check(directory, &name).await;
            let state = self.state();
            let node = state.node(ino)?;
            if node.place == Some((directory, name)) {
                return outcome.map(|()| state.attributes(node));
            }
        }
    }

    /// Asks the origin for any name that the share does not know, so new keys open at once.
    pub async fn lookup(&self, directory: Ino, name: &[u8]) -> Result<Attributes, Error> {
        let name = check_name(name)?;
        let (known, is_worth_asking) = {
            let state = self.state();
            state.directory(directory)?;
            let path = state.key(directory) + name;
            let is_possible = path.len() <= self.longest_key + super::KEY_MARGIN;
            let is_open_question = is_possible && !state.is_masked(&path, state.header.done);
            let known = state.child(directory, name).map(|node| node.ino);
            (known, is_open_question)
        };
        match known {
            // If it turns out to be stale, what has replaced it is known by then.
            Some(ino) => match self.attributes(ino).await {
                Ok(_) | Err(Error::Stale) => {}
                Err(error) => return Err(error),
            },
            None if is_worth_asking => self.check(directory, name).await?,
            None => {}
        }
        let state = self.state();
        let node = state.child(directory, name).ok_or(Error::NotFound)?;
        Ok(state.attributes(node))
    }

    pub fn parent(&self, directory: Ino) -> Result<Ino, Error> {
        let state = self.state();
        let place = state.directory(directory)?.place.as_ref();
        Ok(place.ok_or(Error::NotFound)?.0)
    }

    /// Up to `most` entries that follow the cookie `after`, which is 0 at first.
    pub async fn list(&self, directory: Ino, after: u64, most: usize) -> Result<Listing, Error> {
        let (most, mut after) = (most.clamp(1, self.most_nodes / 16), after);
        let is_first = after == 0;
        for _ in 0..self.most_nodes {
            let is_due = {
                let state = self.state();
                let memory = &state.directory(directory)?.memory;
                !memory.is_complete || (is_first && !self.is_fresh(memory.listed))
            };
            if is_due {
                self.survey(directory).await?;
            }
            let page = {
                let state = self.state();
                let memory = &state.directory(directory)?.memory;
                if !memory.is_complete {
                    continue;
                }
                let first = u128::from(after.saturating_add(1)) << 64;
                let page = memory.children.range(first..).take(most + 1);
                Vec::from_iter(page.filter_map(|(hash, &ino)| {
                    let name = state.node(ino).ok()?.place.as_ref()?.1.clone();
                    Some((name, (hash >> 64) as u64, ino))
                }))
            };
            let is_end = page.len() <= most;
            let page = Vec::from_iter(page.into_iter().take(most));
            after = page.last().map_or(after, |entry| entry.1);
            let entries = stream::iter(page).map(|(name, cookie, ino)| async move {
                let attributes = match self.attributes(ino).await {
                    Err(Error::Stale) => self.lookup(directory, name.as_bytes()).await,
                    outcome => outcome,
                };
                match attributes {
                    Err(Error::NotFound) => Ok(None),
                    outcome => outcome.map(|attributes| {
                        Some(Entry {
                            name,
                            cookie,
                            attributes,
                        })
                    }),
                }
            });
            let entries: Vec<_> = entries.buffered(DESCRIPTIONS).try_collect().await?;
            let entries = Vec::from_iter(entries.into_iter().flatten());
            if is_end || !entries.is_empty() {
                return Ok(Listing { entries, is_end });
            }
        }
        Err(Error::TooMany)
    }

    /// Brings a directory's entries up to date, or keeps the old ones while the origin is down.
    pub(super) async fn survey(&self, directory: Ino) -> Result<(), Error> {
        let called = Instant::now();
        let has_old = self.state().directory(directory)?.memory.is_complete;
        let _turn = match tokio::time::timeout(wait_for(has_old), self.surveys.acquire()).await {
            Ok(turn) => turn,
            Err(_) if has_old => return Ok(()),
            Err(_) => return Err(Error::Unavailable("other listings are slow".into())),
        };
        loop {
            let probe = Probe::new(self, directory);
            let (has_old, listed) = {
                let state = self.state();
                let memory = &state.directory(directory)?.memory;
                (memory.is_complete, memory.listed)
            };
            if has_old && listed > Some(called) {
                return Ok(());
            }
            let found = match self.level(&probe.prefix, has_old).await {
                Err(Error::Unavailable(_)) if has_old => return Ok(()),
                found => found?,
            };
            let take = |state: &mut State| {
                let is_new = |name: &&String| state.child(directory, name).is_none();
                let more = found.keys().filter(is_new).count();
                state.make_room(more, self.most_nodes, directory);
                let known = state.node(directory).into_iter();
                let known = known.flat_map(|node| node.memory.children.values());
                let names = known.filter_map(|&ino| Some(&state.node(ino).ok()?.place.as_ref()?.1));
                let gone = Vec::from_iter(names.filter(|it| !found.contains_key(*it)).cloned());
                (gone.iter()).for_each(|name| probe.reconcile(state, name, None));
                for (name, found) in found {
                    probe.reconcile(state, &name, Some(found));
                }
                if let Ok(memory) = state.memory(directory) {
                    (memory.listed, memory.is_complete) = (Some(probe.asked), true);
                }
            };
            if probe.settle(take).await? {
                return Ok(());
            }
        }
    }

    /// Makes room for a node that a client is about to make.
    pub(super) fn make_room_for_one(&self, state: &mut State, directory: Ino) -> Result<(), Error> {
        state.make_room(1, self.most_nodes, directory);
        match state.nodes.len() < self.most_nodes {
            true => Ok(()),
            false if state.queue.is_empty() => Err(Error::NoSpace),
            false => Err(super::backlog_is_full()),
        }
    }

    fn is_fresh(&self, checked: Option<Instant>) -> bool {
        checked.is_some_and(|time| time.elapsed() < self.config.refresh)
    }

    /// Brings one name up to date, or keeps what is known of it while the origin is down.
    async fn check(&self, directory: Ino, name: &str) -> Result<(), Error> {
        loop {
            let probe = Probe::new(self, directory);
            let (has_old, file) = {
                let state = self.state();
                let is_complete = state.directory(directory)?.memory.is_complete;
                let node = state.child(directory, name);
                let file = node.filter(|node| node.kind == Kind::File);
                let has_old = node.map_or(is_complete, |node| node.is_labelled);
                (has_old, file.and_then(|node| node.base.clone()))
            };
            let path = format!("{}{name}", probe.prefix);
            let found = match self.ask(has_old, || self.find(&path, file.as_ref())).await {
                Err(Error::Unavailable(_)) if has_old => return Ok(()),
                found => found?,
            };
            let take = |state: &mut State| {
                if found.is_some() && state.child(directory, name).is_none() {
                    state.make_room(1, self.most_nodes, directory);
                }
                probe.reconcile(state, name, found);
            };
            if probe.settle(take).await? {
                return Ok(());
            }
        }
    }

    /// Lists the root once, so that files can be made in it during an outage.
    pub(super) async fn list_root(&self) {
        if let Err(error) = self.survey(ROOT).await {
            tracing::warn!("share {} cannot list its source: {error}", self.config.name);
        }
    }
}
