//! A share's nodes and its queue of jobs. Only records change them, so a replay gives the same.

mod apply;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::mem::take;
use std::ops::Range;
use std::sync::Weak;
use std::time::Instant;

use super::journal::{Batch, Header};
use super::layer::{self, Layer, Span};
use super::record::{Action, Base, Job, Node};
use super::spool::{Pace, Piece};
use super::{Attributes, Error, FIRST_COOKIE, Ino, Kind, ROOT, Time, View};

/// Each start has 2^40 numbers for nodes, and as many for segments.
const START_SHIFT: u32 = 40;

/// The part of a node that a restart forgets, or works out again.
#[derive(Default)]
pub struct Memory {
    /// By the hash of their names.
    pub children: BTreeMap<u128, Ino>,
    /// The numbers of its jobs.
    pub jobs: VecDeque<u64>,
    pub readers: u32,
    pub writers: u32,
    /// It was open before the start, and its client may come back to it.
    pub is_held: bool,
    pub pace: Option<Pace>,
    pub change: u64,
    /// When it was last compared with the origin.
    pub checked: Option<Instant>,
    /// When its entries were.
    pub listed: Option<Instant>,
    /// It has had all its entries, and none has been dropped to save memory.
    pub is_complete: bool,
    pub view: Weak<View>,
}

impl Node {
    /// Whether the origin has it, or is going to.
    pub fn is_published(&self) -> bool {
        self.base.is_some() || !self.memory.jobs.is_empty()
    }

    /// Whether it knows better than the origin.
    pub fn is_ahead(&self) -> bool {
        self.is_dirty || self.memory.writers > 0 || !self.memory.jobs.is_empty()
    }

    pub fn is_open(&self) -> bool {
        self.memory.readers > 0 || self.memory.writers > 0
    }

    pub fn retire_view(&mut self) {
        if let Some(view) = take(&mut self.memory.view).upgrade() {
            view.retire();
        }
    }
}

pub struct State {
    pub header: Header,
    pub nodes: HashMap<Ino, Box<Node>>,
    /// The first has the number `header.done + 1`.
    pub queue: VecDeque<Job>,
    /// The last job for each key. Until it is done, what the origin says of the key is old.
    pub masks: BTreeMap<String, u64>,
    /// Questions that are out to the origin, counted by the jobs that were done before them.
    pub probes: BTreeMap<u64, u32>,
    /// Our copies of files that somebody else wrote too, with the paths that they were meant for.
    pub conflicts: BTreeMap<Ino, String>,
    /// Every node that is dirty, and some that were.
    dirtied: HashSet<Ino>,
    pub unsaved: Batch,
    /// How many records this run has made.
    pub logged: u64,
    /// Some of `unsaved` refer to bytes that the drives have not flushed.
    pub needs_flush: bool,
    next_ino: u64,
    clock: u64,
}

impl State {
    pub fn new(header: Header) -> Self {
        Self {
            next_ino: (header.starts << START_SHIFT) + ROOT.0 + 1,
            clock: Time::now().as_nanos(),
            header,
            nodes: HashMap::new(),
            queue: VecDeque::new(),
            masks: BTreeMap::new(),
            probes: BTreeMap::new(),
            conflicts: BTreeMap::new(),
            dirtied: HashSet::new(),
            unsaved: Batch::default(),
            logged: 0,
            needs_flush: false,
        }
    }

    pub fn first_segment(&self) -> u64 {
        self.header.starts << START_SHIFT
    }

    pub fn new_ino(&mut self) -> Ino {
        self.next_ino += 1;
        Ino(self.next_ino - 1)
    }

    /// A node that clients may use.
    pub fn node(&self, ino: Ino) -> Result<&Node, Error> {
        let node = self.nodes.get(&ino).filter(|node| !node.is_doomed);
        node.map(|node| &**node).ok_or(Error::Stale)
    }

    pub fn memory(&mut self, ino: Ino) -> Result<&mut Memory, Error> {
        let node = self.nodes.get_mut(&ino).filter(|node| !node.is_doomed);
        node.map(|node| &mut node.memory).ok_or(Error::Stale)
    }

    pub fn file(&self, ino: Ino) -> Result<&Node, Error> {
        let node = Some(self.node(ino)?).filter(|node| node.kind == Kind::File);
        node.ok_or(Error::IsDirectory)
    }

    pub fn directory(&self, ino: Ino) -> Result<&Node, Error> {
        let node = Some(self.node(ino)?).filter(|node| node.kind == Kind::Directory);
        node.ok_or(Error::NotDirectory)
    }

    pub fn child(&self, directory: Ino, name: &str) -> Option<&Node> {
        let children = &self.nodes.get(&directory)?.memory.children;
        self.node(*children.get(&self.hash(name))?).ok()
    }

    /// The upper half is the name's cookie.
    fn hash(&self, name: &str) -> u128 {
        let (mut hasher, mut hash) = (blake3::Hasher::new(), [0; 16]);
        hasher.update(&self.header.id.to_le_bytes());
        hasher.update(name.as_bytes());
        hasher.finalize_xof().fill(&mut hash);
        (u128::from_le_bytes(hash) >> 1).max(u128::from(FIRST_COOKIE) << 64)
    }

    /// The node, its directory, and so on up.
    pub fn ancestry(&self, ino: Ino) -> impl Iterator<Item = &Node> {
        let get = |ino: Ino| self.nodes.get(&ino).map(|node| &**node);
        std::iter::successors(get(ino), move |node| get(node.place.as_ref()?.0))
    }

    /// The key that its place gives it. A directory's ends in `/`, and the root's is empty.
    pub fn key(&self, ino: Ino) -> String {
        let mut parts = Vec::new();
        for node in self.ancestry(ino) {
            if let Some((_, name)) = &node.place {
                parts.extend((node.kind == Kind::Directory).then_some("/"));
                parts.push(name);
            }
        }
        parts.into_iter().rev().collect()
    }

    /// The node and all that is known beneath it, each directory before its entries.
    pub fn subtree(&self, ino: Ino) -> Vec<&Node> {
        let get = |ino: &Ino| self.nodes.get(ino).map(|node| &**node);
        let (mut nodes, mut next) = (Vec::from_iter(get(&ino)), 0);
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.memory.children.values().filter_map(get));
            next += 1;
        }
        nodes
    }

    pub fn dirty(&self) -> impl Iterator<Item = &Node> {
        let nodes = self.dirtied.iter().filter_map(|&ino| self.node(ino).ok());
        nodes.filter(|node| node.is_dirty)
    }

    /// Drops the masks that no question needs any more, and the nodes that are no longer dirty.
    pub fn prune(&mut self) {
        let done = *self.probes.keys().next().unwrap_or(&self.header.done);
        self.masks.retain(|_, job| *job > done);
        self.dirtied = self.dirty().map(|node| node.ino).collect();
    }

    pub fn last_job(&self) -> u64 {
        self.header.done + self.queue.len() as u64
    }

    pub fn job(&self, number: u64) -> Option<&Job> {
        (self.queue).get(number.checked_sub(self.header.done + 1)? as usize)
    }

    /// From the bottom up.
    pub fn layers<'a>(&'a self, node: &'a Node) -> impl DoubleEndedIterator<Item = &'a Layer> {
        let closed = node.memory.jobs.iter();
        (closed.filter_map(|&number| self.job(number)?.layer())).chain([&node.live])
    }

    pub fn size(&self, node: &Node) -> u64 {
        (self.layers(node)).fold(size_of_base(&node.base), |size, layer| layer.size(size))
    }

    pub fn spans(&self, node: &Node, range: Range<u64>) -> Vec<Span> {
        layer::spans(self.layers(node).rev(), size_of_base(&node.base), range)
    }

    /// An object has no owner unless it says so, and is then everybody's.
    pub fn attributes(&self, node: &Node) -> Attributes {
        let (size, mode) = match node.kind {
            Kind::File => (self.size(node), 0o666),
            Kind::Directory => (4096, 0o777),
        };
        Attributes {
            ino: node.ino,
            kind: node.kind,
            size,
            mode: node.meta.mode.unwrap_or(mode),
            uid: node.meta.uid.unwrap_or(0),
            gid: node.meta.gid.unwrap_or(0),
            links: (node.place.is_some() || node.ino == ROOT).into(),
            mtime: node.meta.mtime.unwrap_or(node.ctime),
            ctime: node.ctime,
            change: node.memory.change,
        }
    }

    pub fn pieces_mut(&mut self) -> impl Iterator<Item = &mut Piece> {
        let closed = (self.queue.iter_mut()).filter_map(|job| match &mut job.action {
            Action::Store { layer, .. } => Some(layer),
            _ => None,
        });
        let layers = closed.chain(self.nodes.values_mut().map(|node| &mut node.live));
        layers.flat_map(|layer| layer.pieces.values_mut())
    }

    /// Tells clients that what they have cached of the node is old.
    pub fn bump(&mut self, ino: Ino) -> Option<&mut Node> {
        let node = self.nodes.get_mut(&ino)?;
        self.clock += 1;
        node.memory.change = self.clock;
        node.retire_view();
        Some(node)
    }
}

pub fn size_of_base(base: &Option<Base>) -> u64 {
    base.as_ref().map_or(0, |base| base.size)
}
