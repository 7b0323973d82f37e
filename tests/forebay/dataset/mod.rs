//! Datasets, from a listing in memory to the bytes of the image.

mod devices;
mod image;
mod keys;
mod owners;
mod raw;
mod saved;
mod shards;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use forebay::internals::cache::{Run, Volume};
use forebay::internals::dataset::erofs::{BLOCK, Inode, Kind, Reader};
use forebay::internals::dataset::{Dataset, Error, OpenOptions, Versions};
use forebay::internals::origin::{self, Body, Listing, Object, ObjectId, Origin, Traffic};
use futures_util::{StreamExt, TryStreamExt, stream};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::process::Process;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

const MIB: u64 = 1 << 20;
const GUARD: u64 = 512;
const OPTIONS: OpenOptions = OpenOptions {
    memory: 64 << 20,
    relist: false,
    progress: None,
};

/// An origin whose objects' bytes are computed from their keys and identities.
struct Bucket {
    location: &'static str,
    list: Box<dyn Fn() -> Listing + Send + Sync>,
    listings: AtomicU64,
    reads: AtomicU64,
    bytes: AtomicU64,
}

impl Bucket {
    fn listing(list: impl Fn() -> Listing + Send + Sync + 'static) -> Self {
        Self {
            location: "s3://bucket/prefix/",
            list: Box::new(list),
            listings: AtomicU64::new(0),
            reads: AtomicU64::new(0),
            bytes: AtomicU64::new(0),
        }
    }

    /// Lists the objects in the order given, in short pages with empty ones between them.
    fn of(objects: &[Object]) -> Self {
        let pages = objects.chunks(7).flat_map(|page| [page.to_vec(), vec![]]);
        let pages: Vec<_> = pages.map(Ok).collect();
        Self::listing(move || stream::iter(pages.clone()).boxed())
    }
}

impl Origin for Bucket {
    fn location(&self) -> &str {
        self.location
    }

    fn id(&self, object: &Object) -> ObjectId {
        ObjectId::derive(&[self.location.as_bytes(), &object.key, &object.identity])
    }

    fn list(self: Arc<Self>) -> Listing {
        self.listings.fetch_add(1, Ordering::Relaxed);
        (self.list)()
    }

    fn read(self: Arc<Self>, object: Object, range: Range<u64>, _: Instant) -> Body {
        assert!(range.start < range.end && range.end <= object.size);
        self.reads.fetch_add(1, Ordering::Relaxed);
        (self.bytes).fetch_add(range.end - range.start, Ordering::Relaxed);
        let mut first = Bytes::from(content(&object, range));
        match &object.identity[..] {
            b"archived" => {
                let error = origin::Error::Permanent("it is in GLACIER".to_owned());
                return stream::iter([Err(error)]).boxed();
            }
            b"short" => first.truncate(first.len() - 1),
            b"long" => first = [&first[..], b"!"].concat().into(),
            _ => {}
        }
        let second = first.split_off(first.len() / 3);
        stream::iter([Ok(first), Ok(second)]).boxed()
    }

    fn traffic(&self) -> Traffic {
        Traffic::default()
    }
}

fn object(key: impl AsRef<[u8]>, size: u64) -> Object {
    Object {
        key: key.as_ref().to_vec(),
        size,
        identity: b"etag".to_vec(),
        modified: 1_700_000_000 + (size % 1000) as i64,
    }
}

fn content(object: &Object, range: Range<u64>) -> Vec<u8> {
    let mut hasher = blake3::Hasher::new();
    let mut output = hasher
        .update(&object.key)
        .update(&object.identity)
        .finalize_xof();
    output.set_position(range.start);
    let mut bytes = vec![0; (range.end - range.start) as usize];
    output.fill(&mut bytes);
    bytes
}

/// One of every kind of key that is hard to make a path of.
fn awkward() -> Vec<Object> {
    let names = "a|a-b|a.txt|a/x|x//y|x/y|/lead|lead|p/../q|p/./q|q|.|..|...|é|e\u{301}|A|a b|a+b|\
                 a%20b|#|?|&|<|new\nline|\u{1}\u{7f}|nul\0byte|!|-|.-|.hidden|full/|logs.txt|//";
    let mut keys: Vec<Vec<u8>> = names.split('|').map(Vec::from).collect();
    keys.push(b"\xff\xfe".to_vec());
    keys.push(vec![b'n'; 255]);
    keys.push(vec![b'n'; 256]);
    keys.push(format!("{}/{}.jpg", "界".repeat(100), "é".repeat(200)).into());
    keys.push(format!("{}leaf", "d/".repeat(210)).into());
    keys.extend(
        (0..400).map(|number| format!("many/{number:0width$}", width = number % 50).into()),
    );
    let mut objects: Vec<_> = (1..)
        .zip(keys)
        .map(|(n, key)| object(key, n * 37))
        .collect();
    objects.extend(["logs/", "empty", "m//", ""].map(|key| object(key, 0)));
    objects
}

fn open_in(
    state: &Path,
    bucket: &Arc<Bucket>,
    options: OpenOptions,
) -> Result<Arc<Dataset>, Error> {
    let (bucket, state) = (bucket.clone(), state.to_owned());
    // Spawned, as a node does, which needs the future to be `Send`.
    let task = RUNTIME.spawn(async move { Dataset::open("data", bucket, &state, options).await });
    RUNTIME.block_on(task).unwrap()
}

fn open_with(versions: Versions) -> Result<Arc<Dataset>, Error> {
    RUNTIME.block_on(versions.open(OPTIONS))
}

fn open(objects: &[Object]) -> (Arc<Dataset>, TempDir) {
    let state = tempfile::tempdir().unwrap();
    let dataset = open_in(state.path(), &Bucket::of(objects).into(), OPTIONS).unwrap();
    (dataset, state)
}

/// Reads blocks of the disk as the cache does.
fn read(volume: &dyn Volume, blocks: Range<u64>) -> Result<Vec<u8>, origin::Error> {
    let mut bytes = Vec::new();
    let mut block = blocks.start;
    while block < blocks.end {
        let wanted = blocks.end - block;
        match volume.locate(block) {
            Run::Zeros { blocks } => {
                block += blocks.min(wanted);
                bytes.extend_from_slice(&vec![0; blocks.min(wanted) as usize * BLOCK]);
            }
            Run::Refused => return Err(origin::Error::Permanent("refused".into())),
            Run::Object { member, first } => {
                let count = wanted.min(member.blocks - first).min(256 - first % 256);
                let deadline = Instant::now() + Duration::from_secs(60);
                let body = volume.fetch(member.index, first..first + count, deadline);
                bytes.extend_from_slice(&RUNTIME.block_on(body.try_collect::<Vec<_>>())?.concat());
                block += count;
            }
        }
        assert_eq!(bytes.len(), (block - blocks.start) as usize * BLOCK);
    }
    Ok(bytes)
}

fn whole_image(dataset: &Dataset) -> Vec<u8> {
    read(dataset, 0..dataset.blocks()).unwrap()
}

fn mount(dataset: &Dataset) -> Reader<impl FnMut(u64, &mut [u8]) -> io::Result<()>> {
    mount_disk(dataset)
}

fn mount_disk(disk: &dyn Volume) -> Reader<impl FnMut(u64, &mut [u8]) -> io::Result<()>> {
    Reader::open(move |block, buffer: &mut [u8]| {
        buffer.copy_from_slice(&read(disk, block..block + 1).unwrap());
        Ok(())
    })
    .unwrap()
}

fn cat(dataset: &Dataset, file: &Inode) -> Vec<u8> {
    let mut bytes = read(dataset, file.blocks.clone()).unwrap();
    let tail = bytes.split_off(file.size as usize);
    assert!(tail.len() < BLOCK && tail.iter().all(|&byte| byte == 0));
    bytes
}

/// Every path in the image, with a `/` after each directory. Checks what each directory says of
/// itself on the way.
fn walk(dataset: &Dataset) -> BTreeMap<Vec<u8>, Inode> {
    let mut reader = mount(dataset);
    let root = reader.lookup(b"").unwrap();
    let mut found = BTreeMap::new();
    let mut pending = vec![(Vec::new(), root.nid, root)];
    while let Some((path, parent, directory)) = pending.pop() {
        let entries: Result<Vec<_>, _> = reader.list(&directory).unwrap().collect();
        let mut links = 2;
        for entry in entries.unwrap() {
            let inode = reader.inode(entry.nid).unwrap();
            assert_eq!(inode.kind, entry.kind);
            let mut child = [&path[..], &entry.name].concat();
            if entry.kind == Kind::Directory {
                links += 1;
                child.push(b'/');
                pending.push((child, directory.nid, inode));
            } else {
                found.insert(child, inode);
            }
        }
        assert_eq!(directory.links, links);
        let mut dot = |name: &[u8]| reader.lookup(&[&path, name].concat()).unwrap().nid;
        assert_eq!((dot(b"."), dot(b"..")), (directory.nid, parent));
        found.insert(path, directory);
    }
    found
}

fn escapes(dataset: &Dataset) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let escapes: BTreeMap<_, _> = dataset.escaped().map(Result::unwrap).collect();
    assert_eq!(escapes.len() as u64, dataset.escaped_count());
    escapes
}

/// The read-only directories that fsck extracts would stop an ordinary user's clean-up.
fn make_writable(directory: &Path) {
    Process::run(Command::new("chmod").args(["-R", "u+w"]).arg(directory), 0);
}
