//! Attributes, look-ups and listings, alike in the top tree, in a dataset and in a share.

use std::net::IpAddr;
use std::sync::Arc;

use super::{DATASETS, Exports, ROOT, Tree, Version, hash};
use crate::dataset::{self, Stat, erofs};
use crate::nfs::handle::Handle;
use crate::nfs::status::require;
use crate::nfs::{Status, lock};
use crate::share::{self, Attributes, FIRST_COOKIE, Ino, Kind, Share, Time};

const DATASETS_NAME: &str = "datasets";

/// A file or directory, as it was when it was looked at.
#[derive(Clone)]
pub struct Node {
    pub tree: Tree,
    pub handle: Handle,
    pub attributes: Attributes,
}

pub struct Entry {
    pub name: Vec<u8>,
    pub cookie: u64,
    pub node: Node,
}

impl Exports {
    pub(in crate::nfs) async fn node(&self, tree: &Tree, handle: Handle) -> Result<Node, Status> {
        match tree {
            Tree::Top => Ok(self.top(handle)),
            Tree::Dataset(version) => version.stat(handle.ino.0).await,
            Tree::Share(share) => Ok(Node::in_share(share, share.attributes(handle.ino).await?)),
        }
    }

    pub(in crate::nfs) async fn lookup(
        &self,
        of: &Node,
        name: &[u8],
        peer: IpAddr,
    ) -> Result<Node, Status> {
        match &of.tree {
            Tree::Top => {
                let mut members = self.members(of.handle, peer).into_iter();
                let found = members.find(|(its, _)| its.as_bytes() == name);
                self.root_of(found.ok_or(Status::NO_ENTRY)?.1).await
            }
            Tree::Dataset(version) => version.child(of.handle.ino, name).await,
            Tree::Share(share) => {
                let found = share.lookup(of.handle.ino, name).await?;
                Ok(Node::in_share(share, found))
            }
        }
    }

    pub(in crate::nfs) async fn parent(&self, of: &Node) -> Result<Node, Status> {
        match &of.tree {
            Tree::Top if of.handle == ROOT => Err(Status::NO_ENTRY),
            Tree::Dataset(_) if of.is_root_of_export() => Ok(self.top(DATASETS)),
            Tree::Dataset(version) => version.child(of.handle.ino, b"..").await,
            Tree::Share(share) if !of.is_root_of_export() => {
                let parent = share.attributes(share.parent(of.handle.ino)?).await?;
                Ok(Node::in_share(share, parent))
            }
            _ => Ok(self.top(ROOT)),
        }
    }

    /// Up to `most` entries after the one with this cookie, and whether they are the last.
    pub(in crate::nfs) async fn list(
        &self,
        of: &Node,
        after: u64,
        most: usize,
        peer: IpAddr,
    ) -> Result<(Vec<Entry>, bool), Status> {
        require(after == 0 || after >= FIRST_COOKIE, Status::BAD_COOKIE)?;
        match &of.tree {
            Tree::Top => {
                let mut members = self.members(of.handle, peer);
                members.retain(|(name, _)| hash(name) > after);
                members.sort_by_cached_key(|(name, _)| hash(name));
                let (is_end, mut entries) = (members.len() <= most, Vec::new());
                for (name, tree) in members.into_iter().take(most) {
                    let (cookie, node) = (hash(&name), self.root_of(tree).await?);
                    let name = name.into_bytes();
                    entries.push(Entry { name, cookie, node });
                }
                Ok((entries, is_end))
            }
            Tree::Dataset(version) => {
                let from = after.saturating_sub(FIRST_COOKIE);
                let found = version.dataset.children(of.handle.ino.0, from, most).await;
                let (children, is_end) = found.map_err(|error| version.failure(error))?;
                let entry = |child: dataset::Child| Entry {
                    cookie: child.next + FIRST_COOKIE,
                    node: version.node(&child.stat),
                    name: child.name,
                };
                Ok((children.into_iter().map(entry).collect(), is_end))
            }
            Tree::Share(share) => {
                let share::Listing { entries, is_end } =
                    share.list(of.handle.ino, after, most).await?;
                let entry = |entry: share::Entry| Entry {
                    cookie: entry.cookie,
                    node: Node::in_share(share, entry.attributes),
                    name: entry.name.into_bytes(),
                };
                Ok((entries.into_iter().map(entry).collect(), is_end))
            }
        }
    }

    /// What a directory of the top tree holds for this address.
    fn members(&self, of: Handle, peer: IpAddr) -> Vec<(String, Tree)> {
        if of == ROOT {
            let share = |it: &Arc<Share>| (it.config().name.clone(), Tree::Share(Arc::clone(it)));
            let datasets =
                (self.shows_datasets_to(peer)).then(|| (DATASETS_NAME.into(), Tree::Top));
            return self.shares_for(peer).map(share).chain(datasets).collect();
        }
        let datasets = lock(&self.datasets);
        let member = |(name, export): (&String, _)| {
            let version = Arc::clone(datasets.versions.get(export)?);
            Some((name.clone(), Tree::Dataset(version)))
        };
        datasets.current.iter().filter_map(member).collect()
    }

    async fn root_of(&self, tree: Tree) -> Result<Node, Status> {
        match &tree {
            Tree::Top => Ok(self.top(DATASETS)),
            Tree::Dataset(version) => version.stat(dataset::ROOT_NID).await,
            Tree::Share(share) => self.node(&tree, Handle::new(share.id(), share::ROOT)).await,
        }
    }

    fn top(&self, handle: Handle) -> Node {
        let changed = lock(&self.datasets).changed;
        Node {
            tree: Tree::Top,
            handle,
            attributes: Attributes {
                change: changed.as_nanos(),
                ..read_only(handle.ino, Kind::Directory, changed)
            },
        }
    }
}

impl Version {
    async fn stat(self: &Arc<Self>, nid: u64) -> Result<Node, Status> {
        let found = self.dataset.stat(nid).await;
        Ok(self.node(&found.map_err(|error| self.failure(error))?))
    }

    async fn child(self: &Arc<Self>, of: Ino, name: &[u8]) -> Result<Node, Status> {
        let found = self.dataset.child(of.0, name.to_vec()).await;
        Ok(self.node(&found.map_err(|error| self.failure(error))?))
    }

    fn node(self: &Arc<Self>, Stat { inode, block }: &Stat) -> Node {
        let (kind, size) = match inode.kind {
            erofs::Kind::File => (Kind::File, inode.size),
            erofs::Kind::Directory => (Kind::Directory, 0),
        };
        let (ino, seconds) = (Ino(inode.nid), inode.modified);
        Node {
            tree: Tree::Dataset(Arc::clone(self)),
            handle: Handle {
                block: *block,
                size,
                ..Handle::new(self.export, ino)
            },
            attributes: Attributes {
                size: inode.size,
                links: inode.links,
                ..read_only(ino, kind, Time { seconds, nanos: 0 })
            },
        }
    }

    fn failure(&self, error: erofs::Error) -> Status {
        match error {
            erofs::Error::NotFound => Status::NO_ENTRY,
            erofs::Error::NotADirectory => Status::NOT_DIRECTORY,
            // The manifest passed its checksums, so it is the handle that names no inode.
            erofs::Error::Invalid(_) | erofs::Error::TooManyChunks => Status::STALE,
            erofs::Error::Io(error) => {
                tracing::error!("cannot serve {} over NFS: {error}", self.dataset.name());
                Status::IO
            }
        }
    }
}

impl Node {
    pub fn in_share(share: &Arc<Share>, attributes: Attributes) -> Self {
        Self {
            tree: Tree::Share(Arc::clone(share)),
            handle: Handle::new(share.id(), attributes.ino),
            attributes,
        }
    }

    pub fn is_root_of_export(&self) -> bool {
        match self.tree {
            Tree::Top => false,
            Tree::Dataset(_) => self.handle.ino.0 == dataset::ROOT_NID,
            Tree::Share(_) => self.handle.ino == share::ROOT,
        }
    }
}

fn read_only(ino: Ino, kind: Kind, time: Time) -> Attributes {
    Attributes {
        ino,
        kind,
        size: 0,
        mode: if kind == Kind::File { 0o444 } else { 0o555 },
        uid: 0,
        gid: 0,
        links: 1,
        mtime: time,
        ctime: time,
        change: 1,
    }
}
