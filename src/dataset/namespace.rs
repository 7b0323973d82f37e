//! The disks that hosts see: all of a dataset's table, a span of it between guards, or a shard.
//!
//! Other nodes serve the same disks, so these tell the cache which part this node owns.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::Dataset;
use super::layout::Scheme;
use super::shards::Shards;
use super::table::{GUARD, ROW};
use crate::buffer::NEAR_BYTES;
use crate::cache::{ObjectIndex, Run, Volume};
use crate::origin::Body;

struct Namespace {
    dataset: Arc<Dataset>,
    content: Content,
    /// Where prefetch follows the readers of all the disks together, unless this is that one.
    whole: Option<Arc<dyn Volume>>,
}

enum Content {
    Whole,
    Span(Span),
    Shard(Arc<Shards>, usize),
}

struct Span {
    blocks: Range<u64>,
    /// Blocks of zeros at each end.
    guard: u64,
    has_superblock: bool,
}

impl Dataset {
    /// Namespace 1, and then the extra devices in the order that a mount must name them.
    pub fn namespaces(self: &Arc<Self>) -> Vec<Arc<dyn Volume>> {
        let whole = self.owned_volume();
        let namespace = |content| -> Arc<dyn Volume> {
            Arc::new(Namespace {
                dataset: Arc::clone(self),
                content,
                whole: Some(Arc::clone(&whole)),
            })
        };
        let span = |blocks, guard, has_superblock| {
            namespace(Content::Span(Span {
                blocks,
                guard,
                has_superblock,
            }))
        };
        let metadata = self.manifest.header.metadata_span();
        match self.manifest.scheme {
            Scheme::OneDisk => vec![whole],
            Scheme::Raw => vec![span(GUARD..metadata.start, 0, false)],
            Scheme::Devices | Scheme::Shards => {
                let device = |at: usize| match &self.shards {
                    Some(shards) => namespace(Content::Shard(Arc::clone(shards), at)),
                    None => span(self.devices[at].clone(), GUARD, false),
                };
                let devices = (0..self.namespace_count() as usize - 1).map(device);
                let first = std::iter::once(span(metadata, GUARD, true));
                first.chain(devices).collect()
            }
        }
    }

    pub fn namespace_count(&self) -> u32 {
        1 + self.manifest.header.layout.devices()
    }

    /// The dataset's own volume, but with only what the node owns fetched unasked.
    pub fn owned_volume(self: &Arc<Self>) -> Arc<dyn Volume> {
        Arc::new(Namespace {
            dataset: Arc::clone(self),
            content: Content::Whole,
            whole: None,
        })
    }
}

impl Volume for Namespace {
    fn dataset(&self) -> &str {
        self.dataset.name()
    }

    fn blocks(&self) -> u64 {
        match &self.content {
            Content::Whole => self.dataset.table.blocks(),
            Content::Span(span) => span.blocks.end - span.blocks.start + 2 * span.guard,
            Content::Shard(shards, shard) => shards.blocks(*shard),
        }
    }

    #[inline]
    fn locate(&self, block: u64) -> Run {
        let table = &self.dataset.table;
        let span = match &self.content {
            Content::Whole => return table.locate(block),
            Content::Shard(shards, shard) => return shards.locate(table, *shard, block),
            Content::Span(span) => span,
        };
        let blocks = match block.checked_sub(span.guard) {
            Some(inside) if inside < span.blocks.end - span.blocks.start => {
                return table.locate(span.blocks.start + inside);
            }
            None if block == 0 && span.has_superblock => return table.locate(0),
            None => span.guard - block,
            Some(_) => self.blocks().saturating_sub(block).max(1),
        };
        Run::Zeros { blocks }
    }

    #[inline]
    fn expect(&self, block: u64) -> bool {
        let table = &self.dataset.table;
        match &self.content {
            Content::Whole => table.expect(block),
            Content::Span(span) => {
                table.expect(span.blocks.start + block.saturating_sub(span.guard))
            }
            Content::Shard(shards, shard) => shards.expect(*shard, block),
        }
        u64::from(table.objects()) * ROW > NEAR_BYTES as u64
    }

    fn is_local(&self, index: ObjectIndex) -> bool {
        self.dataset.is_local(index)
    }

    fn fetch(&self, index: ObjectIndex, blocks: Range<u64>, deadline: Instant) -> Body {
        self.dataset.fetch(index, blocks, deadline)
    }

    fn in_key_order(&self, index: ObjectIndex) -> Option<(&dyn Volume, u64)> {
        let whole = self.whole.as_deref()?;
        Some((whole, self.dataset.table.start(index.0 as usize)))
    }

    fn owns(&self, index: ObjectIndex, block: u64) -> bool {
        self.dataset.owns_block(index, block)
    }

    fn next_owned(&self, block: u64) -> Option<u64> {
        self.dataset.next_owned_block(block)
    }

    fn foreign_blocks(&self) -> u64 {
        self.dataset.unowned_blocks()
    }
}
