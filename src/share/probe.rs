//! Taking the origin's answers into the state, and forgetting what memory cannot keep.
//!
//! Where the share is ahead of the origin, with an open file or a job, the share's word stands.

use std::time::Instant;

use super::ask::Found;
use super::record::{Base, Meta, Node, Record};
use super::state::State;
use super::{Error, Ino, Kind, Share, Time};

/// A question about a directory's entries. Keys that jobs touch while it is out stay masked.
pub struct Probe<'a> {
    share: &'a Share,
    directory: Ino,
    pub prefix: String,
    done: u64,
    pub asked: Instant,
}

impl<'a> Probe<'a> {
    pub fn new(share: &'a Share, directory: Ino) -> Self {
        let mut state = share.state();
        let done = state.header.done;
        *state.probes.entry(done).or_default() += 1;
        Self {
            share,
            directory,
            prefix: state.key(directory),
            done,
            asked: Instant::now(),
        }
    }

    /// Takes in the answers, unless the directory has moved. Returns whether it has not.
    pub async fn settle(&self, take: impl FnOnce(&mut State)) -> Result<bool, Error> {
        let has_news = {
            let mut state = self.share.state();
            state.directory(self.directory)?;
            if state.key(self.directory) != self.prefix {
                return Ok(false);
            }
            let logged = state.logged;
            take(&mut state);
            state.logged > logged
        };
        // So that the numbers outlast a crash. Reading goes on without that.
        if has_news && let Err(error) = self.share.save().await {
            tracing::debug!("{error}");
        }
        Ok(true)
    }

    pub fn reconcile(&self, state: &mut State, name: &str, found: Option<Found>) {
        let base = found.as_ref().and_then(|it| it.object.as_ref());
        let base = base.map(Base::from);
        let is_masked = state.is_masked(&format!("{}{name}", self.prefix), self.done);
        if let Some(node) = state.child(self.directory, name) {
            let (ino, is_file) = (node.ino, node.kind == Kind::File);
            let is_ours = node.is_ahead() || node.memory.checked > Some(self.asked);
            let same = (found.as_ref())
                .filter(|it| it.kind == node.kind && (!is_file || base == node.base));
            if let Some(found) = same {
                let Some(mut meta) = found.meta else {
                    if is_file && node.is_labelled {
                        state.mark_checked(ino, self.asked);
                    }
                    return;
                };
                // A directory's time follows its entries, and its marker's does not.
                meta.mtime = meta.mtime.filter(|_| is_file || !node.is_labelled);
                let meta = meta.or(node.meta);
                let is_news = !node.is_labelled || (meta, &base) != (node.meta, &node.base);
                let key = state.key(ino);
                if is_news && !is_ours && state.masks.get(&key) <= Some(&self.done) {
                    state.log(Record::Learn(ino, meta, base));
                }
                return state.mark_checked(ino, self.asked);
            }
            let subtree = state.subtree(ino);
            if is_masked || is_ours || subtree.iter().any(|node| node.is_ahead()) {
                return state.mark_checked(ino, self.asked);
            }
            for ino in Vec::from_iter(subtree.iter().rev().map(|node| node.ino)) {
                state.log(Record::Forget(ino));
            }
        }
        let Some(found) = found.filter(|_| !is_masked) else {
            return;
        };
        let seconds = found.object.map_or(0, |object| object.modified);
        let time = match seconds {
            0 => Time::now(),
            _ => Time { seconds, nanos: 0 },
        };
        let meta = found.meta.unwrap_or_default().or(Meta::dated(time));
        let place = Some((self.directory, name.into()));
        let mut node = Node::new(state.new_ino(), found.kind, place, meta);
        (node.base, node.ctime, node.is_labelled) = (base, time, found.meta.is_some());
        node.memory.checked = found.meta.map(|_| self.asked);
        state.log(Record::Node(node));
    }
}

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        let probes = &mut self.share.state().probes;
        match probes.get_mut(&self.done) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(probes.remove(&self.done)),
        }
    }
}

impl State {
    /// Whether a job after the first `done` touches the path, or anything beneath it.
    pub fn is_masked(&self, path: &str, done: u64) -> bool {
        // `0` follows `/`.
        let mut beneath = self.masks.range(format!("{path}/")..format!("{path}0"));
        self.masks.get(path) > Some(&done) || beneath.any(|(_, &job)| job > done)
    }

    pub fn mark_checked(&mut self, ino: Ino, time: Instant) {
        if let Ok(memory) = self.memory(ino) {
            memory.checked = memory.checked.max(Some(time));
        }
    }

    /// Forgets the nodes that were checked longest ago, files first, until `more` will fit.
    pub fn make_room(&mut self, more: usize, most: usize, spared: Ino) {
        if self.nodes.len() + more <= most {
            return;
        }
        let idle = self.nodes.values().filter(|node| {
            let is_needed = node.is_ahead() || node.is_open() || node.ino == spared;
            !is_needed && node.memory.children.is_empty() && !self.conflicts.contains_key(&node.ino)
        });
        let mut idle = Vec::from_iter(idle.filter_map(|node| {
            let age = (node.kind == Kind::Directory, node.memory.checked);
            Some((age, node.ino, node.place.as_ref()?.0))
        }));
        idle.sort_unstable();
        idle.truncate(self.nodes.len() + more + most / 8 - most);
        for (_, ino, directory) in idle {
            if self.is_masked(self.key(ino).trim_end_matches('/'), self.header.done) {
                continue;
            }
            self.log(Record::Forget(ino));
            if let Ok(memory) = self.memory(directory) {
                (memory.listed, memory.is_complete) = (None, false);
            }
        }
    }
}
