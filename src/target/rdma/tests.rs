//! Sessions over a real cache, with a NIC and a host made of function calls.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::Ended;
use super::limits::*;
use super::session::Session;
use crate::buffer::BLOCK;
use crate::cache::{Cache, Member, ObjectIndex, Reader, Run, Volume};
use crate::config::Budget;
use crate::nvme::admin::{Admin, LogRequest};
use crate::nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, DISCOVERY_NQN, Fabrics};
use crate::nvme::log::{self, DiscoveryEntry};
use crate::nvme::rdma::Keyed;
use crate::nvme::register::Configuration;
use crate::nvme::{Command, Completion, Sgl, Status, Text, io};
use crate::origin::{Body, ObjectId};
use crate::rdma::{Batch, Buffer, Keys, Work};
use crate::stats::{Buckets, Counter};
use crate::target::reads::Tag;
use crate::target::unread::Unread;
use crate::target::{Link, Meter, Port, QueuePair, Subsystem, Target, Transport};

const NQN: &str = "nqn.2026-12.dev.forebay:data:1";
const ENTRIES: u16 = 128;
/// The blocks below this are an object each, and the rest are one object.
const SMALL: u64 = 512;
const BLOCKS: u64 = 1 << 16;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

struct Numbered;

/// Each block holds its own number, over and over.
fn contents(blocks: Range<u64>) -> Vec<u8> {
    let block = |number: u64| number.to_le_bytes().repeat(BLOCK / 8);
    blocks.map(block).collect::<Vec<_>>().concat()
}

impl Volume for Numbered {
    fn dataset(&self) -> &str {
        "data"
    }

    fn blocks(&self) -> u64 {
        BLOCKS
    }

    fn locate(&self, block: u64) -> Run {
        let start = block.min(SMALL);
        let member = Member {
            id: ObjectId(u128::from(start).to_le_bytes()),
            index: ObjectIndex(start as u32),
            blocks: if block < SMALL { 1 } else { BLOCKS - SMALL },
        };
        let first = block - start;
        Run::Object { member, first }
    }

    fn is_local(&self, _: ObjectIndex) -> bool {
        false
    }

    fn fetch(&self, index: ObjectIndex, blocks: Range<u64>, _: Instant) -> Body {
        let start = u64::from(index.0);
        stream::iter(blocks.map(move |at| Ok(contents(start + at..start + at + 1).into()))).boxed()
    }
}

struct Core {
    /// Each is the tag of its own reads.
    hosts: Vec<Host>,
    reader: Reader,
    keys: Keys,
    unread: Unread,
    meter: Arc<Meter>,
    target: Arc<Target>,
    _cache: Cache,
    _runtime: tokio::runtime::Runtime,
}

struct Host {
    session: Session,
    /// The send queue: each batch, and the number of its first work.
    posted: VecDeque<(u64, Batch)>,
    is_stalled: bool,
    memory: Vec<u8>,
    responses: Vec<(Completion, Option<u32>)>,
}

impl Host {
    /// Does the oldest batch.
    fn run_nic(&mut self, reader: &mut Reader) {
        let Some((first, batch)) = self.posted.pop_front() else {
            return;
        };
        for work in batch.works() {
            match work {
                Work::Write(pieces, to) => {
                    assert!(pieces.len() <= PIECES);
                    let bytes = batch.gather(pieces);
                    self.memory[to.address as usize..][..bytes.len()].copy_from_slice(&bytes);
                }
                Work::Read(piece, from) => {
                    batch.scatter(piece, &self.memory[from.address as usize..]);
                }
                Work::Inline(message, key) => self.responses.push((transmute!(*message), *key)),
                Work::Send(_) => panic!("every response is inline"),
            }
        }
        let works = batch.works().len();
        assert_eq!(self.session.retire(first + works as u64 - 1, reader), works);
        self.session.resume(Instant::now()).unwrap();
    }
}

impl Core {
    /// A node that keeps nothing, so that its memory is soon reused.
    fn new() -> Self {
        Self::with_ram(0)
    }

    fn with_ram(ram: u64) -> Self {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let budget = Budget::plan((128 << 20) + ram, Some(ram), 1).unwrap();
        let cache = Cache::open(&budget, &[], &Default::default(), 1, runtime.handle()).unwrap();
        let regions = cache.memory().regions().iter().map(|region| {
            let start = region.start().addr().get();
            (start..start + region.size(), 1)
        });
        let target = Arc::new(Target::new());
        target.publish(Subsystem {
            nqn: NQN.into(),
            name: "data".into(),
            namespaces: vec![Arc::new(Numbered)],
            hosts: None,
        });
        Self {
            hosts: Vec::new(),
            reader: Reader::new(&cache, 0, Waker::noop().clone()).unwrap(),
            keys: regions.collect(),
            unread: Unread::new(100 << 10),
            meter: Arc::default(),
            target,
            _cache: cache,
            _runtime: runtime,
        }
    }

    /// Connects a queue. An admin queue's data goes by RDMA READ, and an I/O queue's in the capsule.
    fn connect(&mut self, nqn: &str, controller: u16, queue: u16) -> (usize, u16) {
        let link = Link {
            transport: Transport::Rdma,
            local: "192.0.2.1:4420".parse().unwrap(),
            peer: "192.0.2.9:5000".parse().unwrap(),
        };
        let model = QueuePair::new(self.target.clone(), link, Instant::now());
        let host = self.hosts.len();
        self.hosts.push(Host {
            session: Session::new(
                model,
                Buffer::unregistered(PAGE).unwrap(),
                1 << 40,
                self.unread.share(),
                self.meter.clone(),
            ),
            posted: VecDeque::new(),
            is_stalled: false,
            memory: vec![0; 16 << 20],
            responses: Vec::new(),
        });
        let data = ConnectData {
            controller: controller.into(),
            subsystem_nqn: Text::nqn(nqn),
            host_nqn: Text::nqn("nqn.2014-08.org.example:host"),
            ..ConnectData::default()
        };
        let connect = Fabrics::Connect(Connect {
            queue: queue.into(),
            sq_size: (if queue == 0 { 31 } else { ENTRIES - 1 }).into(),
            ..Connect::default()
        });
        if queue == 0 {
            self.hosts[host].memory[100..1124].copy_from_slice(data.as_bytes());
            self.submit(host, keyed(connect.command(), 100, 1024));
        } else {
            let command = connect.command().with_sgl(Sgl::new(Sgl::IN_CAPSULE, 1024));
            let capsule = [command.as_bytes(), data.as_bytes()].concat();
            let session = &mut self.hosts[host].session;
            session.receive(&capsule, Instant::now()).unwrap();
        }
        let (response, _) = self.responses(host, 1)[0];
        assert_eq!(response.status(), Status::SUCCESS);
        (host, response.result.get() as u16)
    }

    fn admin(&mut self, nqn: &str) -> (usize, u16) {
        let (host, controller) = self.connect(nqn, ANY_CONTROLLER, 0);
        let enable = Fabrics::configure(Configuration::ENABLED);
        assert_eq!(self.execute(host, enable.command()), Status::SUCCESS);
        (host, controller)
    }

    fn io_queue(&mut self) -> usize {
        let (_, controller) = self.admin(NQN);
        self.connect(NQN, controller, 1).0
    }

    fn submit(&mut self, host: usize, command: Command) {
        let session = &mut self.hosts[host].session;
        session.receive(command.as_bytes(), Instant::now()).unwrap();
    }

    /// Asks for `count` reads of `blocks` each, which land end to end in the host's memory.
    fn read(&mut self, host: usize, first: u64, count: u16, blocks: u32) {
        for cid in 0..count {
            let offset = u64::from(cid) * u64::from(blocks);
            let read = Command::read(1, first + offset, blocks).with_cid(cid);
            let len = blocks as usize * BLOCK;
            self.submit(host, keyed(read, offset * BLOCK as u64, len));
        }
    }

    fn check_read(&mut self, host: usize, first: u64, count: u16, blocks: u32) {
        self.read(host, first, count, blocks);
        for (response, key) in self.responses(host, count.into()) {
            assert_eq!(response.status(), Status::SUCCESS);
            assert_eq!(key, Some(key_of(response.cid())));
        }
        let wanted = contents(first..first + u64::from(count) * u64::from(blocks));
        assert!(self.hosts[host].memory[..wanted.len()] == wanted);
    }

    fn execute(&mut self, host: usize, command: Command) -> Status {
        self.submit(host, command);
        self.responses(host, 1)[0].0.status()
    }

    fn responses(&mut self, host: usize, count: usize) -> Vec<(Completion, Option<u32>)> {
        self.poll_until(|core| core.hosts[host].responses.len() >= count);
        std::mem::take(&mut self.hosts[host].responses)
    }

    fn poll_until(&mut self, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !done(self) {
            assert!(Instant::now() < deadline, "it never happened");
            self.poll();
            std::thread::yield_now();
        }
    }

    fn poll(&mut self) {
        let reader = &mut self.reader;
        reader.poll();
        while let Some((tag, news)) = reader.next_event() {
            let tag = Tag::from(tag);
            let session = &mut self.hosts[tag.queue as usize].session;
            session.hear(tag.read, news, reader, Instant::now());
        }
        for (tag, host) in (0..).zip(&mut self.hosts) {
            host.session.start_reads(reader, tag);
            while host.session.has_work() {
                let mut batch = Batch::new(PIECES);
                let first = host
                    .session
                    .fill(&mut batch, CORE_WORKS, &self.keys, reader);
                if batch.works().is_empty() {
                    break;
                }
                host.posted.push_back((first.unwrap(), batch));
            }
            let on_queue = host.posted.iter().map(|(_, batch)| batch.works().len());
            assert!(on_queue.sum::<usize>() <= SEND_QUEUE);
            if !host.is_stalled {
                host.run_nic(reader);
            }
        }
    }

    /// A queue whose NIC has taken some of its reads, and completes nothing.
    fn stalled(&mut self, first: u64, count: u16, blocks: u32) -> usize {
        let host = self.io_queue();
        self.hosts[host].is_stalled = true;
        self.read(host, first, count, blocks);
        self.poll_until(|core| !core.hosts[host].posted.is_empty());
        host
    }

    /// How many of `most` ticks the session lives through.
    fn tick(&mut self, host: usize, most: u32, is_crowding: bool) -> u32 {
        let session = &mut self.hosts[host].session;
        let lives = |_: &u32| match session.tick(&mut self.reader, is_crowding, Instant::now()) {
            Err(Ended::Stalled) => false,
            other => other.map(|()| true).unwrap(),
        };
        (0..most).take_while(lives).count() as u32
    }
}

fn key_of(cid: u16) -> u32 {
    0xab00_0000 + u32::from(cid)
}

fn keyed(command: Command, address: u64, len: usize) -> Command {
    let key = key_of(command.cid());
    command.with_sgl(Keyed::new(Keyed::KIND_INVALIDATE, address, len, key).into())
}

#[test]
fn reads_of_any_shape_fit_the_send_queue_and_invalidate_their_keys() {
    let mut core = Core::new();
    let host = core.io_queue();
    core.check_read(host, SMALL, ENTRIES, 1);
    core.check_read(host, 3, 8, 256);
    core.check_read(host, SMALL - 100, 100, 7);
}

#[test]
fn hits_allocate_nothing_even_on_a_new_queue_that_is_kept_full() {
    let mut core = Core::with_ram(32 << 20);
    let (warm, host) = (core.io_queue(), core.io_queue());
    core.check_read(warm, 0, 1, 256);
    let (session, reader) = (&mut core.hosts[host].session, &mut core.reader);
    let (mut batch, now) = (Batch::new(PIECES), Instant::now());

    let (before, mut free, mut last_work) = (ALLOCATIONS.get(), usize::from(ENTRIES), 0);
    for blocks in [1, 256].into_iter().cycle().take(200) {
        for _ in 0..free {
            let read = keyed(Command::read(1, 0, blocks), 0, blocks as usize * BLOCK);
            session.receive(read.as_bytes(), now).unwrap();
        }
        // The completion of the last batch comes only after the host has reused its places.
        session.retire(last_work, reader);
        session.start_reads(reader, 0);
        reader.poll();
        while let Some((tag, news)) = reader.next_event() {
            session.hear(Tag::from(tag).read, news, reader, now);
        }
        batch.clear();
        let first = session.fill(&mut batch, CORE_WORKS, &core.keys, reader);
        last_work = first.unwrap() + batch.works().len() as u64 - 1;
        free = (batch.works().iter())
            .filter(|work| matches!(work, Work::Inline(..)))
            .count();
        assert!(free > 0);
    }
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn a_log_longer_than_the_page_arrives_whole_and_lists_both_transports() {
    let mut core = Core::new();
    let transports = [Transport::Tcp, Transport::Rdma];
    for (port, transport) in (1..=10).zip(transports.into_iter().cycle()) {
        let address = ([192, 0, 2, 1], port).into();
        core.target.add_port(Port { transport, address });
    }
    let (host, _) = core.admin(DISCOVERY_NQN);
    let request = LogRequest {
        log: log::DISCOVERY,
        len: 11 * 1024,
        ..LogRequest::default()
    };
    let command = keyed(Admin::GetLogPage(request).command(0), 0, 11 * 1024);
    assert_eq!(core.execute(host, command), Status::SUCCESS);
    for port in 1..=10 {
        let bytes = &core.hosts[host].memory[port * 1024..][..1024];
        let entry = DiscoveryEntry::read_from_bytes(bytes).unwrap();
        let (transport, specific) = [(1, [1, 1, 1]), (3, [0, 0, 0])][port % 2];
        assert_eq!(entry.service, Text::ascii(&port.to_string()));
        assert_eq!(entry.transport, transport);
        assert_eq!(entry.transport_specific[..3], specific);
    }
}

#[test]
fn a_bad_command_fails_alone_and_a_bad_capsule_ends_the_connection() {
    let mut core = Core::new();
    let host = core.io_queue();
    let (read, write) = (
        Command::read(1, 0, 1),
        Command::on_blocks(io::WRITE, 1, 0, 1),
    );
    let with = |kind| read.with_sgl(Sgl::new(kind, BLOCK as u32));
    for (command, status) in [
        (with(Sgl::TRANSPORT), Status::SGL_TYPE_INVALID),
        (with(Sgl::IN_CAPSULE), Status::SGL_TYPE_INVALID),
        (keyed(read, 0, BLOCK - 1), Status::SGL_LENGTH_INVALID),
        (keyed(write, 0, BLOCK), Status::WRITE_PROTECTED),
    ] {
        assert_eq!(core.execute(host, command), status);
    }
    core.check_read(host, 0, 1, 1);

    core.read(host, 0, ENTRIES, 1);
    let mut receive = |capsule| core.hosts[host].session.receive(capsule, Instant::now());
    assert!(matches!(receive(&[0; 63]), Err(Ended::ShortCapsule)));
    assert!(matches!(receive(&[0; 64]), Err(Ended::Overrun)));
}

#[test]
fn posted_bytes_stay_as_they_are_after_the_end_while_others_reuse_the_memory() {
    let mut core = Core::new();
    let stalled = core.stalled(SMALL, 16, 256);
    assert!(core.hosts[stalled].session.end(&mut core.reader));

    let other = core.io_queue();
    for round in 1..=8 {
        core.check_read(other, SMALL + round * 4096, 8, 256);
    }
    let host = &mut core.hosts[stalled];
    host.run_nic(&mut core.reader);
    let block = u64::from(host.responses[0].0.cid()) * 256;
    let arrived = &host.memory[block as usize * BLOCK..][..256 * BLOCK];
    assert!(arrived == contents(SMALL + block..SMALL + block + 256));
}

#[test]
fn a_stalled_host_holds_little_and_resumes_or_is_closed() {
    let mut core = Core::new();
    let host = core.stalled(SMALL, 16, 256);
    assert_eq!(core.hosts[host].session.stalled_blocks(), 0);
    assert_eq!(core.tick(host, STALL_TICKS, false), STALL_TICKS);
    let held = core.hosts[host].session.stalled_blocks();
    assert!((1..=POSTED_BLOCKS).contains(&held));
    assert!(!core.hosts[host].session.has_work());
    assert_eq!(core.meter.in_flight.get(), 16);

    core.hosts[host].is_stalled = false;
    assert_eq!(core.responses(host, 16).len(), 16);
    assert!(core.hosts[host].memory == contents(SMALL..SMALL + 4096));
    assert_eq!(core.tick(host, 1000, true), 1000);
    // Reads that were given back and started again count once.
    let sizes = Buckets::total([&core.meter.sizes].into_iter(), 1.0);
    let timed = Buckets::total([&core.meter.misses].into_iter(), 1.0);
    assert_eq!(sizes.sum, f64::from(16 << 20));
    assert!((1..=16).contains(&timed.count()));

    for (is_crowding, ticks) in [(false, STALL_TICKS), (true, CROWDING_STALL_TICKS)] {
        let host = core.stalled(SMALL, 16, 256);
        assert_eq!(core.tick(host, 1000, is_crowding), ticks);
    }
}

#[test]
fn connections_that_end_with_work_in_flight_leave_nothing_in_the_cache() {
    let mut core = Core::new();
    // Were one read of each left, the reader would have no room for the parts of another.
    for _ in 0..100 {
        core.stalled(0, 2, 256);
        for host in core.hosts.drain(..) {
            let on_queue = host.posted.iter().map(|(_, batch)| batch.works().len());
            assert_eq!(
                host.session.release(&mut core.reader).0,
                on_queue.sum::<usize>()
            );
        }
    }
    core.poll_until(|core| core.reader.has_room());
    assert_eq!(
        [&core.meter.in_flight, &core.meter.waiting].map(Counter::get),
        [0, 0]
    );
}

#[test]
fn a_full_send_queue_is_one_stall() {
    let mut core = Core::with_ram(32 << 20);
    let host = core.io_queue();
    core.check_read(host, SMALL, 4, 256);
    let before = core.meter.stalls.get();
    core.stalled(SMALL, 4, 256);
    (0..10).for_each(|_| core.poll());
    assert_eq!(core.meter.stalls.get(), before + 1);
}

#[test]
fn logs_that_hosts_have_not_taken_count_against_their_core() {
    let mut core = Core::new();
    let [first, second, third] = [(); 3].map(|()| core.admin(DISCOVERY_NQN).0);
    let request = LogRequest {
        log: log::DISCOVERY,
        len: 64 << 10,
        ..LogRequest::default()
    };
    let command = keyed(Admin::GetLogPage(request).command(0), 0, 64 << 10);
    for _ in 0..4 {
        assert_eq!(core.execute(third, command), Status::SUCCESS);
    }
    core.submit(first, command);
    core.submit(second, command);
    let refused = (core.hosts[third].session).receive(command.as_bytes(), Instant::now());
    assert!(matches!(refused, Err(Ended::Stalled)));
    core.hosts[first].session.end(&mut core.reader);
    core.submit(second, command);
}
