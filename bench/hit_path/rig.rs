//! A warm cache, and cores that answer reads from it with no socket.

use std::fs;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use forebay::internals::cache::{Cache, LocalVolume, Progress, Reader, Volume};
use forebay::internals::config::{Budget, DriveConfig, Roster, Source};
use forebay::internals::dataset::{Dataset, OpenOptions};
use forebay::internals::nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Fabrics};
use forebay::internals::nvme::register::Configuration;
use forebay::internals::nvme::tcp::{Digests, encode};
use forebay::internals::nvme::{Command, Sgl, Text};
use forebay::internals::origin;
use forebay::internals::target::{Meter, Subsystem, Target, Unplugged};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use zerocopy::IntoBytes;

pub const CORES: usize = 2;
/// The reads that arrive together, as about half of a queue of 128 do.
pub const BATCH: usize = 64;
const BLOCK: usize = 4096;
const FILE_BLOCKS: u64 = 64;
/// The first block of the first file.
const DATA: u64 = 512;
/// A data PDU's header and a response, as Linux gets them.
const OVERHEAD: usize = 48;

pub struct Bench {
    target: Arc<Target>,
    cache: Cache,
    meters: [Arc<Meter>; CORES],
    nqn: String,
    disk: Arc<dyn Volume>,
    blocks: u64,
    housekeeping: Option<Runtime>,
    _home: TempDir,
}

impl Bench {
    /// Each block of each file is filled with the low byte of its address.
    pub fn new(files: u64, has_drive: bool) -> Self {
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        let source = home.path().join("source");
        fs::create_dir(&source).unwrap();
        for file in 0..files {
            let blocks = (0..FILE_BLOCKS).map(|at| [(DATA + file * FILE_BLOCKS + at) as u8; BLOCK]);
            let bytes = Vec::from_iter(blocks);
            fs::write(source.join(format!("{file:08}")), bytes.as_flattened()).unwrap();
        }
        let room = 2 * files * FILE_BLOCKS * BLOCK as u64 + (16 << 20);
        let drive = DriveConfig {
            path: home.path().join("drive"),
            size: Some(room),
        };
        let (ram, drives) = match has_drive {
            true => (0, vec![drive]),
            false => (room, Vec::new()),
        };
        let budget = Budget::plan(ram + (256 << 20), Some(ram), CORES).unwrap();
        let housekeeping = Runtime::new().unwrap();
        let (roster, handle) = (Roster::default(), housekeeping.handle());
        let cache = Cache::open(&budget, &drives, &roster, CORES, handle).unwrap();
        let options = OpenOptions {
            memory: 32 << 20,
            relist: true,
            progress: None,
        };
        let origin = origin::open(&Source::Directory(source)).unwrap();
        let dataset = housekeeping.block_on(Dataset::open("data", origin, home.path(), options));
        let (dataset, target) = (dataset.unwrap(), Arc::new(Target::new()));
        target.publish(Subsystem {
            nqn: dataset.nqn().into(),
            name: dataset.name().into(),
            namespaces: dataset.namespaces(),
            hosts: None,
        });
        let books = Arc::default();
        Self {
            target,
            cache,
            meters: [(); CORES].map(|()| Meter::new(Arc::clone(&books))),
            nqn: dataset.nqn().into(),
            disk: dataset.namespaces().remove(0),
            blocks: files * FILE_BLOCKS,
            housekeeping: Some(housekeeping),
            _home: home,
        }
    }

    /// Call it on the core's own thread. The core has then read and checked every block.
    pub fn core(&self, number: usize) -> Core {
        let mut reader = Reader::new(&self.cache, number, Waker::noop().clone()).unwrap();
        self.warm(&mut reader);
        let (mut admin, controller) = self.connect(number, &mut reader, 0, ANY_CONTROLLER);
        let enable = Fabrics::configure(Configuration::ENABLED);
        run(&mut admin, &mut reader, enable.command(), &[]);
        let (mut queue, _) = self.connect(number, &mut reader, 1, controller);
        for block in DATA..DATA + self.blocks {
            let (read, mut data) = (reads([block]), Vec::new());
            while data.is_empty() {
                let keep = |bytes: &[u8]| data.extend((bytes.len() == BLOCK).then(|| bytes[99]));
                queue.exchange(&read, &mut reader, keep).unwrap();
            }
            assert_eq!(data, [block as u8]);
        }
        while self.cache.status().pending_bytes > 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        // Every core gets the same reads, so that they have the most to share.
        let mut random = fastrand::Rng::with_seed(1);
        let batch = |_| reads((0..BATCH).map(|_| DATA + random.u64(..self.blocks)));
        Core {
            batches: (0..self.blocks.div_ceil(BATCH as u64)).map(batch).collect(),
            reader,
            queue,
            _admin: admin,
        }
    }

    /// It sleeps through the misses, since Lackey would list every turn of a spin.
    fn warm(&self, reader: &mut Reader) {
        let disk = LocalVolume::new(self.disk.clone());
        for block in (DATA..DATA + self.blocks).step_by(FILE_BLOCKS as usize) {
            let read = reader.start(&disk, block, FILE_BLOCKS as u32, 0);
            while reader
                .next_event()
                .is_none_or(|it| it.1 == Progress::Missed)
            {
                std::thread::sleep(Duration::from_millis(1));
                reader.poll();
            }
            reader.finish(read);
        }
    }

    fn connect(&self, core: usize, reader: &mut Reader, id: u16, to: u16) -> (Unplugged, u16) {
        let mut queue = Unplugged::new(self.target.clone(), self.meters[core].clone());
        let mut request = [0; encode::MAX_LEN];
        let len = encode::ic_req(&mut request, Digests::NONE);
        queue.exchange(&request[..len], reader, |_| ()).unwrap();
        let connect = Connect {
            queue: id.into(),
            sq_size: if id == 0 { 31 } else { 127 }.into(),
            ..Connect::default()
        };
        let data = ConnectData {
            controller: to.into(),
            subsystem_nqn: Text::nqn(&self.nqn),
            host_nqn: Text::nqn("nqn.2026-12.dev.forebay:bench-host"),
            ..ConnectData::default()
        };
        let connect = Fabrics::Connect(connect).command();
        let controller = run(&mut queue, reader, connect, data.as_bytes());
        (queue, controller)
    }

    /// Hits so far, in RAM and on drives.
    pub fn hits(&self) -> [u64; 2] {
        let status = self.cache.status();
        [status.ram_hits, status.drive_hits]
    }

    /// Takes the threads that would run beside the cores. Dropping them ends them.
    pub fn take_housekeeping(&mut self) -> Runtime {
        self.housekeeping.take().unwrap()
    }
}

/// Runs a command that must succeed, and returns the low bits of its result.
fn run(queue: &mut Unplugged, reader: &mut Reader, command: Command, data: &[u8]) -> u16 {
    let command = command.with_sgl(Sgl::new(Sgl::IN_CAPSULE, data.len() as u32));
    let (mut request, mut reply) = (vec![0; encode::MAX_LEN + data.len()], Vec::new());
    let len = encode::command(&mut request, Digests::NONE, 0, &command, data);
    let keep = |bytes: &[u8]| reply.extend_from_slice(bytes);
    queue.exchange(&request[..len], reader, keep).unwrap();
    assert_eq!(reply[22..], [0, 0], "the status");
    u16::from_le_bytes([reply[8], reply[9]])
}

fn reads(blocks: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let (mut all, mut one) = (Vec::new(), [0; encode::MAX_LEN]);
    for (block, cid) in blocks.into_iter().zip(0..) {
        let read = Command::read(1, block, 1).with_cid(cid);
        let read = read.with_sgl(Sgl::new(Sgl::TRANSPORT, BLOCK as u32));
        let len = encode::command(&mut one, Digests::NONE, 0, &read, &[]);
        all.extend_from_slice(&one[..len]);
    }
    all
}

pub struct Core {
    batches: Vec<Vec<u8>>,
    queue: Unplugged,
    _admin: Unplugged,
    reader: Reader,
}

impl Core {
    /// Answers so many batches of random reads of 4 KiB. Callgrind finds it by its name.
    #[inline(never)]
    pub fn serve_batches(&mut self, count: usize) {
        let mut sent = 0;
        for batch in self.batches.iter().cycle().take(count) {
            let send = |bytes: &[u8]| sent += bytes.len();
            self.queue.exchange(batch, &mut self.reader, send).unwrap();
        }
        assert_eq!(sent, count * BATCH * (BLOCK + OVERHEAD));
    }
}
