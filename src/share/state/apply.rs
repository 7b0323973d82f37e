//! What each record does to the state, and the records that would make the state again.

use std::mem::take;

use serde::Serialize;

use super::State;
use crate::share::journal::Batch;
use crate::share::layer::Layer;
use crate::share::record::{Action, Base, Job, Node, Place, Record};
use crate::share::{Ino, Kind, ROOT, Time};

/// A snapshot is cut into lines of about this length.
const LINE_BYTES: usize = 1 << 20;

impl State {
    /// Makes a change, which the next save makes durable.
    pub fn log(&mut self, record: Record) {
        self.needs_flush |= matches!(record, Record::Write(..));
        self.unsaved.push(&record);
        self.logged += 1;
        self.apply(record);
    }

    /// None if the record's node is not there, which changes nothing.
    pub fn apply(&mut self, record: Record) -> Option<()> {
        match record {
            Record::Node(mut node) => {
                let (ino, place) = (node.ino, node.place.take());
                self.dirtied.extend(node.is_dirty.then_some(ino));
                self.nodes.insert(ino, node);
                self.bump(ino);
                self.place(ino, place)?;
            }
            Record::Forget(ino) => {
                self.place(ino, None);
                self.nodes.remove(&ino)?.retire_view();
            }
            Record::Move(ino, place, time) => {
                self.place(ino, place);
                self.bump(ino)?.ctime = time;
            }
            Record::Label(ino, meta, time) => {
                let node = self.bump(ino)?;
                (node.meta, node.ctime) = (meta.or(node.meta), time);
                node.is_dirty = ino != ROOT;
                self.dirtied.insert(ino);
            }
            Record::Learn(ino, meta, base) => {
                let node = self.bump(ino)?;
                (node.meta, node.base, node.is_labelled) = (meta, base, true);
            }
            Record::Touch(ino, time) => _ = self.modify(ino, time)?,
            Record::Write(ino, offset, piece, time) => self.edit(ino, time)?.write(offset, piece),
            Record::Resize(ino, size, time) => self.edit(ino, time)?.resize(size),
            Record::Queue { job, closes, joins } => self.enqueue(*job, closes, joins)?,
            Record::Done(stored) => self.finish(stored)?,
            Record::Divert(ino, from, to) => {
                self.header.conflicts += 1;
                (self.masks).insert(to.clone(), *self.nodes.get(&ino)?.memory.jobs.back()?);
                for job in &mut self.queue {
                    if job.ino == ino && job.key == from && job.layer().is_some() {
                        job.meant.get_or_insert_with(|| from.clone());
                        job.key.clone_from(&to);
                    }
                }
            }
            Record::Conflict(ino, path) => _ = self.conflicts.insert(ino, path),
            Record::Abandon(ino) => {
                for job in &mut self.queue {
                    if job.ino == ino && job.layer().is_some() {
                        job.action = Action::Nothing;
                    }
                }
            }
        }
        Some(())
    }

    fn modify(&mut self, ino: Ino, time: Time) -> Option<&mut Node> {
        let node = self.bump(ino)?;
        (node.meta.mtime, node.ctime) = (Some(time), time);
        Some(node)
    }

    fn edit(&mut self, ino: Ino, time: Time) -> Option<&mut Layer> {
        self.dirtied.insert(ino);
        let node = self.modify(ino, time)?;
        node.is_dirty = true;
        Some(&mut node.live)
    }

    fn place(&mut self, ino: Ino, place: Option<Place>) -> Option<()> {
        self.conflicts.remove(&ino);
        if let Some((directory, name)) = self.nodes.get_mut(&ino)?.place.take() {
            let hash = self.hash(&name);
            self.bump(directory)?.memory.children.remove(&hash);
        }
        if let Some((directory, name)) = &place {
            let hash = self.hash(name);
            let memory = &mut self.nodes.get_mut(directory)?.memory;
            memory.children.insert(hash, ino);
            // Otherwise no client has its listing, and this may only be the first look at it.
            if memory.is_complete {
                self.bump(*directory);
            }
        }
        self.nodes.get_mut(&ino)?.place = place;
        Some(())
    }

    fn enqueue(&mut self, mut job: Job, closes: bool, joins: bool) -> Option<()> {
        let number = self.last_job() + u64::from(!joins);
        let node = self.nodes.get_mut(&job.ino)?;
        node.retire_view();
        match &mut job.action {
            Action::Store { layer, .. } => {
                if closes {
                    // A new mode, owner or time does not move it in the order of a rename.
                    if !node.live.is_blank() || !node.is_published() {
                        node.closed = number;
                    }
                    (*layer, node.is_dirty) = (take(&mut node.live), false);
                    node.memory.pace = None;
                }
                if joins && let Some(last) = self.queue.pop_back() {
                    job.time = last.time;
                    if let Action::Store { layer: lower, .. } = last.action {
                        let upper = std::mem::replace(layer, lower);
                        layer.absorb(upper);
                    }
                }
            }
            Action::Erase => {
                (node.is_doomed, node.is_dirty, node.live) = (true, false, Layer::default());
            }
            Action::Sweep | Action::Nothing => {}
        }
        if !joins {
            node.memory.jobs.push_back(number);
        }
        self.masks.insert(job.key.clone(), number);
        self.queue.push_back(job);
        Some(())
    }

    fn finish(&mut self, stored: Option<Base>) -> Option<()> {
        let job = self.queue.pop_front()?;
        self.header.done += 1;
        let node = self.nodes.get_mut(&job.ino)?;
        node.memory.jobs.pop_front();
        match job.action {
            Action::Store { victim, .. } => {
                let old = std::mem::replace(&mut node.base, stored);
                let is_left = |old: &Base| {
                    let is_replaced = old.key == job.key || job.meant.as_ref() == Some(&old.key);
                    !is_replaced && node.kind == Kind::File
                };
                node.left.extend(old.filter(is_left));
                (self.nodes.get_mut(&victim?)?.base).take_if(|base| base.key == job.key);
            }
            Action::Sweep => node.left.clear(),
            Action::Erase => _ = self.nodes.remove(&job.ino),
            Action::Nothing => {}
        }
        Some(())
    }

    /// Lines whose records give this state.
    pub fn snapshot(&self) -> Vec<Vec<u8>> {
        /// As [`Record`], with nothing copied.
        #[derive(Serialize)]
        #[serde(rename_all = "lowercase")]
        enum Borrowed<'a> {
            Node(&'a Node),
            Queue {
                job: &'a Job,
                closes: bool,
                joins: bool,
            },
            Conflict(Ino, &'a str),
        }
        let all = self.nodes.values().map(|node| &**node);
        let unlinked = all.filter(|node| node.place.is_none() && node.ino != ROOT);
        let nodes = self.subtree(ROOT).into_iter().chain(unlinked);
        let jobs = self.queue.iter().map(|job| Borrowed::Queue {
            job,
            closes: false,
            joins: false,
        });
        let conflicts = (self.conflicts.iter()).map(|(ino, path)| Borrowed::Conflict(*ino, path));
        let (mut lines, mut batch) = (Vec::new(), Batch::default());
        for record in nodes.map(Borrowed::Node).chain(jobs).chain(conflicts) {
            batch.push(&record);
            if batch.bytes() > LINE_BYTES {
                lines.push(batch.take_line());
            }
        }
        lines.push(batch.take_line());
        lines
    }
}
