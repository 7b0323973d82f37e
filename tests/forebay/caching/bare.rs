//! A cache with no node around it, read by two cores from the test's own thread.

use std::collections::HashMap;
use std::fs;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use forebay::internals::cache::{
    Cache, LocalVolume, Member, Policy, Progress, ReadId, Reader, Status, Volume, WarmError,
};
use forebay::internals::config::{Budget, File, Machine, Roster};
use futures_util::stream;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;

use super::model::{EXTENT, Model};
use crate::process::{scratch, wait_for, write_config};
use crate::served::{BLOCK, MIB, cache, pieces};

const CORES: usize = 2;

/// The size in MiB of a drive that has so many slots of 4 MiB.
pub const fn drive_of(slots: usize) -> usize {
    (256 + slots * 1040).div_ceil(256)
}

/// Sizes in MiB.
#[derive(Clone, Debug)]
pub struct Shape {
    pub ram: usize,
    pub drives: Vec<usize>,
    pub staging: usize,
    pub fetches: usize,
    pub index_bytes: Option<u64>,
    /// Housekeeping threads. With one, misses on different objects are followed in the order made.
    pub workers: usize,
}

impl Shape {
    /// So many slots on each drive, and the least memory for extents to pass through.
    pub fn drives(slots: &[usize]) -> Self {
        Self {
            ram: 0,
            drives: slots.iter().map(|&slots| drive_of(slots)).collect(),
            staging: 8,
            fetches: 32,
            index_bytes: None,
            workers: 2,
        }
    }

    pub fn ram(slots: usize) -> Self {
        Self {
            ram: 4 * slots,
            ..Self::drives(&[])
        }
    }
}

pub struct Bare {
    pub shape: Shape,
    running: Option<Running>,
    /// Files in memory, which can be sealed to make them fail.
    pub drives: Vec<fs::File>,
    home: TempDir,
}

struct Running {
    /// By tag.
    in_flight: HashMap<u64, (ReadId, Arc<Model>, Range<u64>)>,
    /// By the model's address. Each is a host that stays connected.
    hosts: HashMap<(usize, usize), LocalVolume>,
    readers: Vec<Reader>,
    next_tag: u64,
    runtime: Runtime,
    cache: Arc<Cache>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Bare {
    pub fn start(shape: Shape) -> Self {
        let mut bare = Self {
            shape,
            running: None,
            drives: Vec::new(),
            home: scratch(),
        };
        bare.restart();
        bare
    }

    pub fn stop(&mut self) {
        self.running = None;
    }

    /// Stops cleanly if it runs, and starts with the present shape.
    pub fn restart(&mut self) {
        self.stop();
        (self.drives.len()..self.shape.drives.len()).for_each(|number| self.replace_drive(number));
        let (shape, any) = (&self.shape, "127.0.0.1:0".parse().unwrap());
        let path = write_config(self.home.path(), &cache(shape.ram, &shape.drives), any, any);
        let config = File::read(&path).unwrap().resolve(&Machine::detect());
        let config = config.unwrap();
        let budget = Budget {
            staging: (shape.staging * MIB) as u64,
            fetches: (shape.fetches * MIB) as u64,
            index: shape.index_bytes.unwrap_or(config.budget.index),
            ..config.budget
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime
            .worker_threads(self.shape.workers)
            .enable_all()
            .build()
            .unwrap();
        let cache = Cache::open(
            &budget,
            &config.drives,
            &Roster::default(),
            CORES,
            runtime.handle(),
        )
        .unwrap();
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let reader = |core| Reader::new(&cache, core, waker.clone()).unwrap();
        self.running = Some(Running {
            in_flight: HashMap::new(),
            hosts: HashMap::new(),
            readers: (0..CORES).map(reader).collect(),
            next_tag: 0,
            runtime,
            cache: Arc::new(cache),
        });
    }

    pub fn cache(&self) -> &Arc<Cache> {
        &self.running.as_ref().unwrap().cache
    }

    /// Puts a blank drive in this place, for the next start.
    pub fn replace_drive(&mut self, number: usize) {
        let file = memfd_create("drive", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        let link = self.home.path().join(format!("drive{number}"));
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(format!("/proc/self/fd/{}", file.as_raw_fd()), link).unwrap();
        match self.drives.get_mut(number) {
            Some(old) => *old = file.into(),
            None => self.drives.push(file.into()),
        }
    }

    /// Makes every write to a drive fail from now on, and with `reads` every read too.
    pub fn break_drive(&self, number: usize, reads: bool) {
        fcntl_add_seals(&self.drives[number], SealFlags::WRITE | SealFlags::GROW).unwrap();
        if reads {
            self.drives[number].set_len(0).unwrap();
        }
    }

    pub fn configure(&self, model: &Model, policy: Policy) {
        self.cache().configure(model.dataset(), policy);
    }

    /// In MiB.
    pub fn kept(&self, model: &Model) -> u64 {
        self.settle();
        self.cache().usage(model.dataset()).kept_bytes / MIB as u64
    }

    pub fn settle(&self) -> Status {
        wait_for("writes to the drives", || {
            Some(self.cache().status()).filter(|status| status.pending_bytes == 0)
        })
    }

    /// Makes every dataset idle until it is read again.
    pub fn rest(&self) {
        self.settle();
        self.cache().pass_time(Duration::from_secs(100));
    }

    /// Starts a read, on the cores in turn.
    pub fn begin(&mut self, model: &Arc<Model>, blocks: Range<u64>) {
        let running = self.running.as_mut().unwrap();
        let (tag, core) = (running.next_tag, running.next_tag as usize % CORES);
        running.next_tag += 1;
        let host = running.hosts.entry((Arc::as_ptr(model).addr(), core));
        let volume = host.or_insert_with(|| LocalVolume::new(model.clone()));
        let count = (blocks.end - blocks.start) as u32;
        let id = running.readers[core].start(volume, blocks.start, count, tag);
        // As a reactor does in the same pass, whatever the other core is doing.
        running.readers[core].poll();
        running.in_flight.insert(tag, (id, model.clone(), blocks));
    }

    /// Waits for any read to end, and compares its bytes if it has them.
    pub fn finish(&mut self) -> (Range<u64>, Progress) {
        let running = self.running.as_mut().unwrap();
        let give_up = Instant::now() + Duration::from_secs(120);
        loop {
            let mut is_busy = false;
            for reader in &mut running.readers {
                is_busy |= reader.poll();
                let mut events = std::iter::from_fn(|| reader.next_event());
                let Some((tag, news)) = events.find(|&(_, news)| news != Progress::Missed) else {
                    continue;
                };
                let (id, model, blocks) = running.in_flight.remove(&tag).unwrap();
                if news == Progress::Ready {
                    let got: Vec<_> = reader.bytes(&id).flat_map(|it| it.chunks(BLOCK)).collect();
                    assert_eq!(got.len() as u64, blocks.end - blocks.start);
                    let whole = crc_fast::crc32_iscsi(&got.concat());
                    assert_eq!(reader.crc(&id), whole, "blocks {blocks:?}");
                    (blocks.clone().zip(got)).for_each(|(at, bytes)| model.verify(at, bytes));
                }
                reader.finish(id);
                return (blocks, news);
            }
            assert!(Instant::now() < give_up, "no read ended");
            if !is_busy {
                thread::park_timeout(Duration::from_micros(200));
            }
        }
    }

    /// Makes one read of any volume, while no other is under way.
    pub fn read_from(
        &mut self,
        volume: &LocalVolume,
        blocks: Range<u64>,
    ) -> Result<Vec<u8>, Progress> {
        let reader = &mut self.running.as_mut().unwrap().readers[0];
        let id = reader.start(volume, blocks.start, (blocks.end - blocks.start) as u32, 0);
        let give_up = Instant::now() + Duration::from_secs(120);
        let news = loop {
            reader.poll();
            match reader.next_event() {
                Some((_, Progress::Missed)) => {}
                Some((_, news)) => break news,
                None => thread::park_timeout(Duration::from_micros(200)),
            }
            assert!(Instant::now() < give_up, "the read did not end");
        };
        let bytes = Vec::from_iter(reader.bytes(&id)).concat();
        reader.finish(id);
        (news == Progress::Ready).then_some(bytes).ok_or(news)
    }

    /// Makes these reads, `depth` at a time. Every one must succeed.
    #[track_caller]
    pub fn read_each(
        &mut self,
        model: &Arc<Model>,
        reads: impl IntoIterator<Item = Range<u64>>,
        depth: usize,
    ) {
        let (mut reads, mut out) = (reads.into_iter().fuse(), 0);
        loop {
            while out < depth
                && let Some(blocks) = reads.next()
            {
                self.begin(model, blocks);
                out += 1;
            }
            if out == 0 {
                return;
            }
            let (blocks, news) = self.finish();
            assert_eq!(news, Progress::Ready, "blocks {blocks:?}");
            out -= 1;
        }
    }

    /// Reads these files whole. Returns the share of their blocks that were not fetched.
    #[track_caller]
    pub fn read(&mut self, model: &Arc<Model>, files: Vec<Range<u64>>) -> f64 {
        let (before, size) = (model.sent(), files.iter().map(|it| it.end - it.start));
        let size: u64 = size.sum();
        self.read_each(
            model,
            files.into_iter().flat_map(|it| pieces(it, EXTENT)),
            4,
        );
        self.settle();
        1.0 - (model.sent() - before) as f64 / size as f64
    }

    /// The hit ratio of one pass in a new order.
    #[track_caller]
    pub fn epoch(&mut self, model: &Arc<Model>) -> f64 {
        let seed = self.running.as_ref().unwrap().next_tag;
        self.read(model, model.shuffled(seed))
    }

    pub fn begin_warming(
        &self,
        model: &Arc<Model>,
        members: &[Member],
        pin: bool,
    ) -> JoinHandle<Result<u64, WarmError>> {
        let Running { runtime, cache, .. } = self.running.as_ref().unwrap();
        let (cache, model, members) = (cache.clone(), model.clone(), members.to_vec());
        runtime.spawn(async move {
            let done = AtomicU64::new(0);
            cache.warm(model, stream::iter(members), pin, &done).await?;
            Ok(done.into_inner())
        })
    }

    pub fn join<T>(&self, task: JoinHandle<T>) -> T {
        wait_for("a preload", || task.is_finished().then_some(()));
        (self.running.as_ref().unwrap().runtime.block_on(task)).unwrap()
    }

    /// Returns the bytes that it reported as done.
    pub fn warm(
        &self,
        model: &Arc<Model>,
        files: Range<usize>,
        pin: bool,
    ) -> Result<u64, WarmError> {
        self.join(self.begin_warming(model, &model.members()[files], pin))
    }
}
