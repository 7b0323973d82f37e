//! Shuffles a listing and cuts it into shards. The files' order is kept in a temporary file, so
//! memory does not grow with their number.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use tokio::task::spawn_blocking;
use zerocopy::byteorder::big_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Options, Progress, Totals, name, tar};
use crate::dataset::{Cancel, Sorter};
use crate::origin::{Object, Origin, quoted};

const SORT_MEMORY: u64 = 64 << 20;
/// Bytes of the hash that ranks a sample.
const RANK: usize = 16;
/// Far more than any store's ETag and version ID.
const LONGEST_IDENTITY: usize = 4096;
const NO_ROOM: &str = "cannot shuffle the listing; set TMPDIR to a directory with room";

pub struct Plan {
    /// An [`Entry`], a path and an identity for each file.
    file: File,
    pub shards: Vec<Shard>,
    pub totals: Totals,
}

/// A run of whole samples.
#[derive(Clone, Default)]
pub struct Shard {
    /// Where its files stand in the plan.
    entries: Range<u64>,
    pub samples: u64,
    pub bytes: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    /// Flipped, so that of two versions of a key the newer sorts first.
    age: I64,
    size: U64,
    path_length: U32,
    identity_length: U32,
}

impl Plan {
    pub async fn make(
        source: &Arc<dyn Origin>,
        options: &Options,
        progress: &Progress,
    ) -> anyhow::Result<Self> {
        let mut shuffle = Shuffle {
            sorter: Sorter::new(&std::env::temp_dir(), SORT_MEMORY, &Cancel::default())
                .context(NO_ROOM)?,
            seed: options.seed,
            bad_names: BadNames {
                allowed: options.skip_bad_names,
                count: 0,
            },
            strays: None,
        };
        let mut pages = source.clone().list();
        while let Some(page) = pages.try_next().await? {
            progress.listed.fetch_add(page.len() as u64, Relaxed);
            shuffle = spawn_blocking(move || {
                page.iter()
                    .try_for_each(|object| shuffle.add(object))
                    .map(|()| shuffle)
            })
            .await??;
        }
        let shard_size = options.shard_size;
        let plan = spawn_blocking(move || shuffle.cut(shard_size)).await??;
        ensure!(
            plan.totals.files > 0,
            "{} holds no files to pack; check the source",
            source.location()
        );
        Ok(plan)
    }

    /// The files of one shard, in order. Each step reads the temporary file.
    pub fn files(
        &self,
        shard: &Shard,
    ) -> io::Result<impl Iterator<Item = io::Result<Object>> + use<>> {
        let (file, mut rest) = (self.file.try_clone()?, shard.entries.clone());
        let read = move |offset: &mut u64| {
            let mut entry = Entry::new_zeroed();
            let mut take = |bytes: &mut [u8]| {
                file.read_exact_at(bytes, *offset)
                    .map(|()| *offset += bytes.len() as u64)
            };
            take(entry.as_mut_bytes())?;
            let [mut key, mut identity] = [entry.path_length, entry.identity_length]
                .map(|length| vec![0; length.get() as usize]);
            take(&mut key)?;
            take(&mut identity)?;
            Ok(Object {
                key,
                size: entry.size.get(),
                identity,
                modified: entry.age.get() ^ i64::MAX,
            })
        };
        Ok(std::iter::from_fn(move || {
            (!rest.is_empty()).then(|| read(&mut rest.start))
        }))
    }
}

struct BadNames {
    allowed: bool,
    count: u64,
}

impl BadNames {
    fn skip(&mut self, key: &[u8], why: &str) -> anyhow::Result<()> {
        let key = quoted(key);
        if !self.allowed {
            bail!("cannot pack {key}: {why}; rename it, or pass --skip-bad-names to leave it out");
        }
        tracing::warn!("leaving out {key}: {why}");
        self.count += 1;
        Ok(())
    }
}

struct Shuffle {
    sorter: Sorter,
    seed: u64,
    bad_names: BadNames,
    /// The first file that readers will not see as a sample's field, and how many there are.
    strays: Option<(String, u64)>,
}

impl Shuffle {
    /// Sorts by the sample's rank, then the sample, then the suffix in lower case, then the path.
    fn add(&mut self, object: &Object) -> anyhow::Result<()> {
        if object.size == 0 && object.key.ends_with(b"/") {
            return Ok(());
        }
        let path = match name::member(&object.key) {
            Ok(path) => path,
            Err(why) => return self.bad_names.skip(&object.key, why),
        };
        ensure!(
            object.identity.len() <= LONGEST_IDENTITY,
            "the ETag of {path:?} is too long; check the store"
        );
        if !name::is_field(path) {
            self.strays
                .get_or_insert_with(|| (quoted(&object.key), 0))
                .1 += 1;
        }
        let (sample, suffix) = name::split(path);
        let rank = blake3::hash(&[&self.seed.to_le_bytes(), sample.as_bytes()].concat());
        let folded = suffix.to_ascii_lowercase();
        let key = [
            &rank.as_bytes()[..RANK],
            sample.as_bytes(),
            b"\0",
            folded.as_bytes(),
            b"\0",
            suffix.as_bytes(),
        ];
        let entry = Entry {
            age: (object.modified ^ i64::MAX).into(),
            size: object.size.into(),
            path_length: (path.len() as u32).into(),
            identity_length: (object.identity.len() as u32).into(),
        };
        let value = [entry.as_bytes(), &object.key, &object.identity];
        self.sorter
            .push(&key.concat(), &value.concat())
            .context(NO_ROOM)
    }

    fn cut(mut self, shard_size: u64) -> anyhow::Result<Plan> {
        let mut output = BufWriter::new(tempfile::tempfile().context(NO_ROOM)?);
        let mut cutter = Cutter {
            shard_size,
            ..Cutter::default()
        };
        let mut previous = String::new();
        let mut visit = |value: &[u8]| {
            let (entry, rest) = Entry::read_from_prefix(value).ok().context(NO_ROOM)?;
            let path = str::from_utf8(
                rest.get(..entry.path_length.get() as usize)
                    .context(NO_ROOM)?,
            )?;
            let ((sample, suffix), before) = (name::split(path), name::split(&previous));
            if path == previous {
                // A listing may repeat a key.
                return Ok(());
            } else if sample != before.0 {
                cutter.end_sample()?;
            } else if suffix.eq_ignore_ascii_case(before.1) {
                let why = format!("readers cannot tell its extension from that of {previous:?}");
                return self.bad_names.skip(path.as_bytes(), &why);
            }
            cutter.add_file(value.len() as u64, tar::length(path, entry.size.get()));
            path.clone_into(&mut previous);
            output.write_all(value).context(NO_ROOM)
        };
        let mut refusal = None;
        let drained = self.sorter.drain(|_, value| {
            visit(value).map_err(|error| {
                refusal = Some(error);
                io::ErrorKind::Other.into()
            })
        });
        refusal.map_or_else(|| drained.context(NO_ROOM), Err)?;
        cutter.end_sample()?;
        if let Some((example, count)) = self.strays {
            tracing::warn!(
                "files that are not named SAMPLE.EXTENSION are packed, but WebDataset readers skip \
                 or misread them: {count} in all, such as {example}"
            );
        }
        let sum =
            |part: fn(&Shard) -> u64| cutter.shards.iter().map(part).fold(0, u64::saturating_add);
        Ok(Plan {
            file: output
                .into_inner()
                .map_err(io::Error::from)
                .context(NO_ROOM)?,
            totals: Totals {
                files: cutter.files,
                samples: sum(|shard| shard.samples),
                shards: cutter.shards.len() as u64,
                bytes: sum(|shard| shard.bytes),
                skipped: self.bad_names.count,
            },
            shards: cutter.shards,
        })
    }
}

/// Fills each shard with as many of the next samples as fit.
#[derive(Default)]
struct Cutter {
    shard_size: u64,
    shards: Vec<Shard>,
    /// The files of the sample that is being read.
    sample: Shard,
    files: u64,
}

impl Cutter {
    fn add_file(&mut self, entry_length: u64, bytes: u64) {
        self.sample.entries.end += entry_length;
        self.sample.bytes = self.sample.bytes.saturating_add(bytes);
        self.files += 1;
    }

    fn end_sample(&mut self) -> anyhow::Result<()> {
        let Shard { entries, bytes, .. } = self.sample.clone();
        self.sample = Shard {
            entries: entries.end..entries.end,
            ..Shard::default()
        };
        match self.shards.last_mut() {
            _ if entries.is_empty() => {}
            Some(shard) if shard.bytes.saturating_add(bytes) <= self.shard_size => {
                shard.entries.end = entries.end;
                shard.samples += 1;
                shard.bytes = shard.bytes.saturating_add(bytes);
            }
            _ => self.shards.push(Shard {
                entries,
                samples: 1,
                bytes: bytes.saturating_add(tar::END.len() as u64),
            }),
        }
        ensure!(
            self.shards.len() <= name::MOST_SHARDS,
            "there would be more than {} shards; raise --shard-size",
            name::MOST_SHARDS
        );
        Ok(())
    }
}
