//! Tests against a scripted target on loopback, whose answers to reads each test chooses.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::load::{self, Pattern, Span, Workload};
use super::*;
use crate::nvme::admin::Admin;
use crate::nvme::fabrics::{self, Fabrics};
use crate::nvme::identify::{self, cns};
use crate::nvme::register::{self, Capabilities};
use crate::nvme::tcp::encode::{self, C2hData};
use crate::nvme::tcp::{Digests, Fault, HostPdu, Parsed, digest, parse_host_pdu};
use crate::nvme::{Command, Completion, Status, Text};

const BLOCK: usize = 512;
const BLOCKS: u64 = 1 << 20;

/// The bytes that answer one command.
struct Reply {
    digests: Digests,
    cid: u16,
    bytes: Vec<u8>,
}

impl Reply {
    fn put(&mut self, write: impl FnOnce(&mut [u8]) -> usize) {
        let mut out = [0; encode::MAX_LEN];
        let len = write(&mut out);
        self.bytes.extend(&out[..len]);
    }

    fn data(&mut self, offset: usize, data: &[u8], success: bool) {
        let digests = self.digests;
        let part = C2hData {
            cid: self.cid,
            offset: offset as u32,
            len: data.len() as u32,
            last: success,
            success,
        };
        self.put(|out| encode::c2h_data(out, digests, 0, part));
        self.bytes.extend(data);
        self.bytes.extend(&digest(data)[..digests.data_len()]);
    }

    fn status(&mut self, status: Status, result: u64) {
        let (digests, completion) = (self.digests, Completion::new(self.cid, status, result));
        self.put(|out| encode::response(out, digests, &completion));
    }
}

fn contents(block: u64, len: usize) -> Vec<u8> {
    let words = (block * BLOCK as u64 / 8..).flat_map(|word| (word * 0x9e37_79b9).to_le_bytes());
    words.take(len).collect()
}

/// Serves 512-byte blocks, 64 KiB and one I/O queue at a time. `script` gets each read's right bytes.
fn target(script: impl Fn(&mut Reply, &[u8]) + Send + Sync + 'static) -> Address {
    target_with(9, script)
}

/// The same, with I/O queues of up to this many entries.
fn target_with(
    entries: u16,
    script: impl Fn(&mut Reply, &[u8]) + Send + Sync + 'static,
) -> Address {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, script) = (listener.local_addr().unwrap(), Arc::new(script));
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let script = script.clone();
            thread::spawn(move || serve(socket, entries, &*script));
        }
    });
    address.into()
}

fn serve(
    mut socket: TcpStream,
    entries: u16,
    script: &dyn Fn(&mut Reply, &[u8]),
) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    let (mut digests, mut is_io, mut input) = (Digests::NONE, false, Vec::new());
    loop {
        let mut reply = Reply {
            digests,
            cid: 0,
            bytes: Vec::new(),
        };
        match parse_host_pdu(&input, digests, 8192).unwrap() {
            Parsed::Need(len) => {
                let have = input.len();
                input.resize(len, 0);
                socket.read_exact(&mut input[have..])?;
                continue;
            }
            Parsed::Pdu {
                pdu: HostPdu::IcReq { digests: asked, .. },
                ..
            } => {
                digests = asked;
                reply.put(|out| encode::ic_resp(out, digests, 4096));
            }
            Parsed::Pdu {
                pdu: HostPdu::Command { command, .. },
                ..
            } => {
                reply.cid = command.cid();
                if is_io {
                    let (block, blocks) = command.blocks();
                    script(&mut reply, &contents(block, blocks as usize * BLOCK));
                } else {
                    is_io = control(command, entries, &mut reply);
                }
            }
            pdu => panic!("{pdu:?}"),
        }
        input.clear();
        socket.write_all(&reply.bytes)?;
    }
}

/// Answers a command that sets things up. Returns whether it made this an I/O queue.
fn control(command: &Command, entries: u16, reply: &mut Reply) -> bool {
    let fabrics = Fabrics::parse(command).filter(|_| command.opcode() == fabrics::OPCODE);
    match (fabrics, Admin::parse(command)) {
        (
            Some(Fabrics::PropertyGet {
                offset: register::CAP,
                ..
            }),
            _,
        ) => reply.status(Status::SUCCESS, Capabilities::new(entries, 1).0),
        (Some(_), _) => reply.status(Status::SUCCESS, 1),
        (
            _,
            Admin::Identify {
                cns: cns::CONTROLLER,
                ..
            },
        ) => {
            let identity = identify::Controller {
                mdts: 4,
                subnqn: Text::nqn("nqn.test"),
                nn: 1.into(),
                crdt: [1.into(); 3],
                ..Default::default()
            };
            reply.data(0, identity.as_bytes(), true);
        }
        (_, Admin::Identify { .. }) => {
            let mut namespace = identify::Namespace {
                nsze: BLOCKS.into(),
                ..Default::default()
            };
            namespace.lbaf[0].block_shift = 9;
            reply.data(0, namespace.as_bytes(), true);
        }
        _ => reply.status(Status::SUCCESS, 0),
    }
    matches!(fabrics, Some(Fabrics::Connect(connect)) if connect.queue != 0)
}

fn open(address: &Address, digests: Digests) -> Disk {
    Disk::open(
        address,
        "nqn.test",
        1,
        &Options {
            digests,
            ..Options::default()
        },
    )
    .unwrap()
}

fn read(disk: &mut Disk, block: u64, len: usize) -> Result<(), Error> {
    let mut buffer = vec![0; len];
    disk.read(block, &mut buffer)?;
    assert!(buffer == contents(block, len), "wrong bytes");
    Ok(())
}

#[test]
fn reads_of_any_length_arrive_whole_however_the_target_cuts_them() {
    for digests in [Digests::NONE, Digests::BOTH] {
        let address = target(|reply, data| {
            let mut rng = fastrand::Rng::with_seed(u64::from(reply.cid) + data.len() as u64);
            let (flag, mut offset) = (rng.bool(), 0);
            while offset < data.len() {
                let end = data.len().min(offset + rng.usize(1..60_000));
                reply.data(offset, &data[offset..end], flag && end == data.len());
                offset = end;
            }
            if !flag {
                reply.status(Status::SUCCESS, 0);
            }
        });
        let mut disk = open(&address, digests);
        for len in [0, 1, 512, 513, 65_536, 65_537, 1_500_001] {
            read(&mut disk, 7, len).unwrap();
        }
    }
}

#[test]
fn retryable_failures_and_corrupt_data_are_read_again() {
    let count = AtomicU64::new(0);
    let address = target(
        move |reply, data| match count.fetch_add(1, Ordering::Relaxed) {
            0 => reply.status(Status::INTERNAL_ERROR.with_retry_delay(1), 0),
            1 => {
                reply.data(0, data, true);
                reply.bytes[100] ^= 1;
            }
            _ => reply.data(0, data, true),
        },
    );
    read(&mut open(&address, Digests::BOTH), 0, 4096).unwrap();
}

#[test]
fn retries_end_and_the_disk_lives_on() {
    for (failure, attempts) in [
        (Status::INTERNAL_ERROR, 6),
        (Status::UNRECOVERED_READ_ERROR, 1),
    ] {
        let count = Arc::new(AtomicU64::new(0));
        let failures = count.clone();
        let address = target(move |reply, data| {
            if data.starts_with(&contents(0, 16)) {
                failures.fetch_add(1, Ordering::Relaxed);
                reply.status(failure, 0);
            } else {
                reply.data(0, data, true);
            }
        });
        let mut disk = open(&address, Digests::NONE);
        assert!(
            matches!(read(&mut disk, 0, 1 << 20), Err(Error::Read { block: 0, status }) if status == failure)
        );
        assert_eq!(count.load(Ordering::Relaxed), attempts);
        read(&mut disk, 1, 1 << 20).unwrap();
    }
}

#[test]
fn data_that_does_not_match_the_read_is_refused() {
    let scripts: [fn(&mut Reply, &[u8]); 5] = [
        |reply, _| reply.status(Status::SUCCESS, 0),
        |reply, data| reply.data(0, &data[4..], true),
        |reply, data| reply.data(4, &data[4..], true),
        |reply, data| reply.data(0, &data.repeat(2), true),
        |reply, data| {
            reply.cid += 1;
            reply.data(0, data, true);
        },
    ];
    for script in scripts {
        let result = read(&mut open(&target(script), Digests::NONE), 0, 4096);
        assert!(matches!(result, Err(Error::Protocol(_))), "{result:?}");
    }
}

#[test]
fn paths_whose_queues_hold_no_command_fail_a_read() {
    let addresses = [(); 2].map(|()| target_with(1, |reply, data| reply.data(0, data, true)));
    let paths = Multipath::open(&addresses, "nqn.test", &Options::default()).unwrap();
    let result = Disk::over(paths, 1).unwrap().read(0, &mut [0; BLOCK]);
    assert!(matches!(result, Err(Error::NoPath(_))), "{result:?}");
}

#[test]
fn damaged_replies_never_give_wrong_bytes_or_a_panic() {
    let seed = AtomicU64::new(0);
    let address = target(move |reply, data| {
        let mut rng = fastrand::Rng::with_seed(seed.fetch_add(1, Ordering::Relaxed));
        reply.data(0, data, true);
        let at = if rng.bool() {
            rng.usize(..28)
        } else {
            rng.usize(..reply.bytes.len())
        };
        reply.bytes[at] ^= rng.u8(1..);
        // Enough to satisfy any header whose length has grown.
        reply.bytes.extend([0xff; 256]);
    });
    for _ in 0..100 {
        assert!(read(&mut open(&address, Digests::BOTH), 0, 512).is_err());
    }
}

#[test]
fn a_silent_target_times_out_and_another_protocol_is_named() {
    let mut controller =
        Controller::connect(&target(|_, _| {}), "nqn.test", &Options::default()).unwrap();
    controller.options.timeout = Duration::from_millis(50);
    let result = controller
        .queue(1, 512)
        .unwrap()
        .execute(Command::read(1, 0, 1), Data::In(512));
    assert!(matches!(result, Err(Error::Timeout(_))), "{result:?}");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().into();
    let server = thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n").unwrap();
        socket
    });
    assert!(matches!(
        Found::among(&[address], &Options::default(), |_| true),
        Err(Error::Protocol(Fault::Type(b'H')))
    ));
    server.join().unwrap();
}

#[test]
fn the_load_generator_counts_exactly_the_reads_that_were_served() {
    let count = Arc::new(AtomicU64::new(0));
    let served = count.clone();
    let address = target(move |reply, data| {
        served.fetch_add(data.len() as u64, Ordering::Relaxed);
        reply.data(0, data, true);
    });
    let workload = Workload {
        pattern: Pattern::Random,
        block_size: 1024,
        depth: 8,
        connections: 3,
        threads: 2,
        duration: Duration::from_millis(50),
    };
    let run = |workload| {
        let only = std::slice::from_ref(&address);
        let paths = Multipath::open(only, "nqn.test", &Options::default())?;
        load::run(paths, &[Span::whole(1)], &workload)
    };
    let report = run(workload).unwrap();
    assert!(report.reads >= 24 && report.median_us <= report.p99_us);
    assert_eq!(report.bytes, count.load(Ordering::Relaxed));
    for refused in [
        Workload {
            depth: 9,
            ..workload
        },
        Workload {
            block_size: 1000,
            ..workload
        },
        Workload {
            block_size: 1 << 17,
            ..workload
        },
    ] {
        assert!(matches!(run(refused), Err(Error::Unsupported(_))));
    }
}
