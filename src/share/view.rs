//! A file's object as a volume, which the cache serves and prefetches as it does a dataset.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Instant;

use futures_util::{StreamExt, stream};

use super::layer::Span;
use super::record::Base;
use super::{Attributes, Ino, Share};
use crate::buffer::BLOCK;
use crate::cache::{EXTENT_BLOCKS, Member, ObjectIndex, Run, Volume, padded};
use crate::origin::{self, Body, Object, Tree};

const EXTENT_BYTES: u64 = EXTENT_BLOCKS * BLOCK as u64;

/// One object, from block 0.
pub struct Stored {
    account: Arc<str>,
    tree: Arc<dyn Tree>,
    pub object: Object,
    member: Member,
}

/// A file that is wholly in the bucket.
pub struct View {
    stored: Stored,
    attributes: Attributes,
    is_current: AtomicBool,
}

impl View {
    pub fn size(&self) -> u64 {
        self.attributes.size
    }

    /// False for good once the file, its mode or its owner has changed, or the export has ended.
    #[inline]
    pub fn is_current(&self) -> bool {
        self.is_current.load(Acquire)
    }

    pub fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    pub(super) fn retire(&self) {
        self.is_current.store(false, Release);
    }
}

impl Volume for View {
    fn dataset(&self) -> &str {
        self.stored.dataset()
    }

    fn blocks(&self) -> u64 {
        self.stored.blocks()
    }

    #[inline]
    fn locate(&self, block: u64) -> Run {
        self.stored.locate(block)
    }

    fn is_local(&self, _: ObjectIndex) -> bool {
        false
    }

    fn fetch(&self, index: ObjectIndex, blocks: Range<u64>, deadline: Instant) -> Body {
        self.stored.fetch(index, blocks, deadline)
    }
}

impl Volume for Stored {
    fn dataset(&self) -> &str {
        &self.account
    }

    fn blocks(&self) -> u64 {
        self.member.blocks
    }

    #[inline]
    fn locate(&self, first: u64) -> Run {
        let member = self.member;
        Run::Object { member, first }
    }

    fn is_local(&self, _: ObjectIndex) -> bool {
        false
    }

    fn fetch(&self, _: ObjectIndex, blocks: Range<u64>, deadline: Instant) -> Body {
        let (start, end) = (blocks.start * BLOCK as u64, blocks.end * BLOCK as u64);
        let bytes = start..end.min(self.object.size);
        if bytes.is_empty() {
            return stream::empty().boxed();
        }
        let (length, zeros) = (bytes.end - start, (end - bytes.end) as usize);
        let body = Arc::clone(&self.tree).read(self.object.clone(), bytes, deadline);
        padded(body, length, zeros)
    }
}

/// Why a file's bytes could not be had.
pub enum Unread {
    Object(origin::Error),
    Written,
}

pub const LOST: &str = "no drive has a good copy of data that was written to it; bring back the \
                        drives that held it and restart the node, or remove the file";

impl Share {
    /// For a reactor: it never waits. None if the file is not wholly in the bucket, if the share
    /// is not exported, or if another thread has the state.
    pub fn view(&self, ino: Ino) -> Option<Arc<View>> {
        let mut state = self.state.try_lock().ok()?;
        let node = state.file(ino).ok().filter(|_| self.is_exported())?;
        if let Some(view) = node.memory.view.upgrade() {
            return Some(view);
        }
        let is_settled = !node.is_dirty && node.memory.jobs.is_empty() && node.is_labelled;
        let view = Arc::new(View {
            stored: self.stored(node.base.as_ref().filter(|_| is_settled)?),
            attributes: state.attributes(node),
            is_current: AtomicBool::new(true),
        });
        state.memory(ino).ok()?.view = Arc::downgrade(&view);
        Some(view)
    }

    pub(super) fn stored(&self, base: &Base) -> Stored {
        let object = base.object();
        Stored {
            account: Arc::clone(&self.account),
            tree: Arc::clone(&self.tree),
            member: Member {
                id: self.tree.id(&object),
                index: ObjectIndex(0),
                blocks: object.size.div_ceil(BLOCK as u64),
            },
            object,
        }
    }

    /// Copies the spans of `range` together. With `skips_lost`, what the object no longer gives
    /// stays zeros.
    pub(super) async fn gather(
        &self,
        range: Range<u64>,
        spans: &[Span],
        stored: Option<&Arc<Stored>>,
        skips_lost: bool,
    ) -> Result<Vec<u8>, Unread> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let mut put = |at: u64, data: &[u8]| {
            bytes[(at - range.start) as usize..][..data.len()].copy_from_slice(data);
        };
        for (span, piece) in spans {
            if let Some(piece) = piece {
                let data = self.spool.load(piece).await;
                put(span.start, &data.ok_or(Unread::Written)?);
                continue;
            }
            let Some(stored) = stored else { continue };
            for number in span.start / EXTENT_BYTES..span.end.div_ceil(EXTENT_BYTES) {
                let first = number * EXTENT_BYTES;
                let (start, end) = (span.start.max(first), span.end.min(first + EXTENT_BYTES));
                let volume = Arc::clone(stored);
                let extent = (self.cache).extent(volume, stored.member, number * EXTENT_BLOCKS);
                match extent.await {
                    Ok(data) => put(
                        start,
                        &data[(start - first) as usize..(end - first) as usize],
                    ),
                    Err(origin::Error::Permanent(_)) if skips_lost => {}
                    Err(error) => return Err(Unread::Object(error)),
                }
            }
        }
        Ok(bytes)
    }
}
