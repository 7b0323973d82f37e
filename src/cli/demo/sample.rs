//! What the demo reads, and the checksums that the origin itself gives for it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use crc_fast::{CrcAlgorithm, Digest};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;

use crate::buffer::BLOCK;
use crate::cli::location::file_system;
use crate::dataset::Dataset;
use crate::initiator::Disk;
use crate::origin::{Object, Origin};

/// The bytes of one read. A file that fits in one counts as small.
pub const PIECE: u64 = 1 << 20;
/// Keeps a source of tiny files to a demo's length.
const MOST_FILES: usize = 10_000;
const PARALLEL_FETCHES: usize = 32;
const FETCH_PATIENCE: Duration = Duration::from_secs(60);

/// A part of a file.
#[derive(Clone)]
pub struct Piece {
    pub object: Arc<Object>,
    pub range: Range<u64>,
    checksum: u64,
    /// Where it starts on the disk, once [`locate`] has run.
    pub block: u64,
}

impl Piece {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Its length in whole blocks.
    pub fn padded_len(&self) -> usize {
        (self.len() as usize).next_multiple_of(BLOCK)
    }

    pub fn name(&self) -> String {
        format!("{:?}", String::from_utf8_lossy(&self.object.key))
    }

    /// Checks a buffer that starts with the piece's blocks.
    pub fn verify(&self, buffer: &[u8]) -> anyhow::Result<()> {
        let (bytes, padding) = buffer[..self.padded_len()].split_at(self.len() as usize);
        let mut digest = digest();
        digest.update(bytes);
        ensure!(
            digest.finalize() == self.checksum && padding.iter().all(|&byte| byte == 0),
            "wrong bytes: {} differs from the origin within {:?}",
            self.name(),
            self.range
        );
        Ok(())
    }
}

/// Fast enough not to hide the node's speed, and unrelated to the cache's own CRC-32C.
fn digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Nvme)
}

/// Reads the first `size` bytes of the listing straight from the origin.
pub async fn take(
    origin: Arc<dyn Origin>,
    size: u64,
    bar: &ProgressBar,
) -> anyhow::Result<Vec<Piece>> {
    let (mut wanted, mut files, mut total) = (Vec::new(), 0, 0);
    let mut pages = origin.clone().list();
    'listing: while let Some(page) = pages.try_next().await? {
        for object in page
            .into_iter()
            .filter(|o| o.size > 0 && !o.key.ends_with(b"/"))
        {
            let (len, object) = (object.size.min(size - total), Arc::new(object));
            let starts = (0..len).step_by(PIECE as usize);
            // The last piece may pass `size`: only at the end of a file is a block padded with zeros.
            wanted.extend(starts.map(|at| (object.clone(), at..object.size.min(at + PIECE))));
            (files, total) = (files + 1, total + len);
            if files == MOST_FILES || total == size {
                break 'listing;
            }
        }
    }
    ensure!(
        total > 0,
        "{} has no file with any bytes to read",
        origin.location()
    );
    bar.set_length(total);

    let fetch = |(object, range): (Arc<Object>, Range<u64>)| {
        let deadline = Instant::now() + FETCH_PATIENCE;
        let mut body = origin
            .clone()
            .read(Object::clone(&object), range.clone(), deadline);
        async move {
            let mut digest = digest();
            while let Some(bytes) = body.try_next().await? {
                digest.update(&bytes);
                bar.inc(bytes.len() as u64);
            }
            let checksum = digest.finalize();
            anyhow::Ok(Piece {
                object,
                range,
                checksum,
                block: 0,
            })
        }
    };
    stream::iter(wanted)
        .map(fetch)
        .buffered(PARALLEL_FETCHES)
        .try_collect()
        .await
}

/// Finds each piece on the disk as a kernel would: by its path, through the file system.
pub fn locate(pieces: &mut [Piece], dataset: &Dataset, mut disk: Disk) -> anyhow::Result<()> {
    let key_as_path = |piece: &Piece| (piece.object.key.clone(), piece.object.key.clone());
    let mut paths: HashMap<_, _> = pieces.iter().map(key_as_path).collect();
    for pair in dataset.escaped() {
        let (key, escaped) = pair?;
        paths.entry(key).and_modify(|path| *path = escaped);
    }
    let mut image = file_system(&mut disk)?;
    for file in pieces.chunk_by_mut(|a, b| Arc::ptr_eq(&a.object, &b.object)) {
        let (name, object) = (file[0].name(), &file[0].object);
        let inode = image.lookup(&paths[&object.key]);
        let inode = inode.with_context(|| format!("cannot find {name} on the disk"))?;
        ensure!(
            inode.size == object.size,
            "{name} has {} bytes on the disk and {} at the origin; is the source changing?",
            inode.size,
            object.size
        );
        for piece in file {
            piece.block = inode.blocks.start + piece.range.start / BLOCK as u64;
        }
    }
    Ok(())
}
