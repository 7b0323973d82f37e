//! No host and no origin holds up the others, or leaves anything behind.

use std::fs;
use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use forebay::internals::config::Machine;
use forebay::internals::initiator::{Controller, Data, Disk, Options};
use forebay::internals::nvme::admin::{Admin, LogRequest};
use forebay::internals::nvme::fabrics::ANY_CONTROLLER;
use forebay::internals::nvme::{Command, Sgl, Status, log};
use forebay::internals::target::limits::{HOLD_WHILE_BLOCKED, SETUP_TIMEOUT};
use socket2::SockRef;

use super::warm;
use super::wire::{C2H_DATA, Wire, ic_req, read};
use crate::process::{Signal, wait_for};
use crate::served::{BLOCK, DEPTH, LONGEST, MIB, Served, cache, patient, pieces};

/// So that all hosts compete for the same buffers, on any machine.
fn on_one_core(settings: &str) -> String {
    format!("cores = [{}]\n{settings}", Machine::detect().cpus[0])
}

fn descriptors(served: &Served) -> usize {
    let directory = format!("/proc/{}/fd", served.server.process.pid());
    fs::read_dir(directory).unwrap().count()
}

#[test]
fn a_host_that_stops_reading_holds_up_nobody_and_may_go_on_later() {
    // Enough memory to keep the stalled hosts' replies, but far less RAM than they ask for.
    let settings = on_one_core(&cache(0, &[96]).replace("160MiB", "400MiB"));
    let served = Served::start(&settings, [("a", 64 * MIB), ("b", 8 * MIB)]);
    let [a, b] = ["a", "b"].map(|path| served.image.blocks_of(path));
    let reads: Vec<_> = pieces(a.clone(), LONGEST).collect();
    // First with misses, then with hits.
    for _ in 0..2 {
        let mut stalled = [(); 4].map(|()| served.host());
        for (host, reads) in stalled.iter_mut().zip(reads.chunks(DEPTH)) {
            host.start(reads.to_vec());
        }
        served.host().check(a.start..b.end);
        // Long enough for the node to copy their replies, and start their other reads over.
        sleep(3 * HOLD_WHILE_BLOCKED);
        for host in &mut stalled {
            (0..DEPTH).for_each(|_| assert!(host.finish().1.is_success()));
        }
    }
}

#[test]
fn hosts_that_stop_reading_are_dropped_when_they_are_too_many_to_wait_for() {
    let mut served = warm();
    let file = served.image.blocks_of("a");
    let mut stalled: Vec<_> = (0..8).map(|_| served.host()).collect();
    for host in &mut stalled {
        host.start(std::iter::repeat_n(file.start..file.start + LONGEST, DEPTH));
    }
    served.host().check(served.image.all());
    served.server.process.logged("does not read its replies");
    served.host().check(served.image.all());
}

#[test]
fn a_host_that_sends_commands_and_reads_no_reply_is_dropped() {
    let mut served = warm();
    let mut bystander = served.host();
    let (_admin, mut wire) = Wire::queues(&served, false);
    let refused = wire.capsule(read(0, u64::MAX, 1), &[]).repeat(10_000);
    while wire.socket.write_all(&refused).is_ok() {
        bystander.check(served.image.blocks_of("b"));
    }
    served.server.process.logged("does not read its replies");
    bystander.check(served.image.all());
}

#[test]
fn a_host_may_not_queue_more_logs_than_its_core_has_memory_for() {
    // Together they are within what one connection may leave unread on a large node.
    const LOGS: usize = 60;
    // This one keeps under 3.5 MiB for all unread replies.
    let mut served = Served::start("memory = '146MiB'\ncache.ram = '0'\n", [("a", 4 * MIB)]);
    let request = LogRequest {
        log: log::SUPPORTED,
        len: 64 << 10,
        ..LogRequest::default()
    };
    let room = Sgl::new(Sgl::TRANSPORT, 64 << 10);
    let get_log = Admin::GetLogPage(request).command(0).with_sgl(room);
    // The second host finds the memory that the first one took given back.
    for _ in 0..2 {
        let (mut admin, _io) = Wire::queues(&served, false);
        let capsule = admin.capsule(get_log, &[]);
        for _ in 0..LOGS {
            admin.send(&capsule);
            assert_eq!(admin.receive().unwrap().data.len(), 64 << 10);
            assert!(admin.completion().status().is_success());
        }
        admin.send(&capsule.repeat(LOGS));
        let replies = std::iter::from_fn(|| admin.receive()).filter(|pdu| pdu.kind == C2H_DATA);
        assert!(replies.take(LOGS).count() < LOGS);
    }
    served.server.process.logged("does not read its replies");
    served.host().check(served.image.all());
}

/// Connections that have stopped at each step on the way to a queue, in turn.
fn unfinished(served: &Served, count: usize) -> Vec<Wire> {
    let start = |number: usize| {
        let mut wire = Wire::dial(served);
        let steps = [ic_req(false), wire.connect(served, 0, ANY_CONTROLLER)].concat();
        // One that was refused has nothing more to show.
        let _ = wire
            .socket
            .write_all(&steps[..[0, 5, 128, 150, 700][number % 5]]);
        wire
    };
    (0..count).map(start).collect()
}

#[test]
fn hosts_that_never_finish_connecting_make_room_for_others() {
    let served = warm();
    let mut early = served.host();
    // More than the node has room for with this much memory.
    let (since, wires) = (Instant::now(), unfinished(&served, 200));
    let (address, nqn) = (served.server.tcp.into(), &served.image.nqn);
    wait_for("room", || Disk::open(&address, nqn, 1, &patient()).ok());
    assert!(since.elapsed() < SETUP_TIMEOUT);
    early.check(served.image.all());
    for mut wire in wires {
        assert_eq!(wire.end(), None);
    }
}

#[test]
fn connections_past_the_limit_are_refused_and_the_others_carry_on() {
    let mut served = warm();
    let mut early = served.host();
    let (address, nqn) = (served.server.tcp.into(), &served.image.nqn);
    let connect = || Controller::connect(&address, nqn, &patient()).ok();
    let controllers: Vec<_> = std::iter::from_fn(connect).take(500).collect();
    assert!((20..500).contains(&controllers.len()));
    served.server.process.logged("connections are in use");
    let counts = crate::metrics::metrics(&served.server);
    let connections = counts.cores.iter().map(|core| core.connections);
    assert_eq!(connections.sum::<usize>(), counts.connection_limit);
    assert!(counts.refused_connections > 0);
    early.check(served.image.all());
    drop(controllers);
    wait_for("room", connect);
}

#[test]
fn hits_and_keep_alives_go_on_while_the_origin_hangs() {
    let objects = [("cold", 64 * MIB), ("warm", 4 * MIB)];
    let mut served = Served::start(&cache(0, &[96]), objects);
    let [cold, warm] = ["cold", "warm"].map(|path| served.image.blocks_of(path));
    served.host().check(warm.clone());
    served.server.restart(Signal::TERM);

    served.origin.hang(true);
    let requests = served.origin.gets();
    // Between them they wait for more than all the node's buffers and fetches.
    let reads: Vec<_> = pieces(cold.clone(), LONGEST).collect();
    let wait = |reads: &[_]| {
        let mut host = served.host();
        host.start(reads.to_vec());
        host
    };
    let mut hosts: Vec<_> = reads.chunks(DEPTH - 1).map(wait).collect();
    wait_for("fetches", || {
        (served.origin.gets() > requests).then_some(())
    });

    // On the very queues that wait, and on a new one.
    for host in hosts.iter_mut().chain([&mut served.host()]) {
        host.check(0..cold.start);
        host.check(warm.start..served.image.all().end);
        let keep_alive = Admin::KeepAlive.command(0);
        let completion = host.controller.admin().execute(keep_alive, Data::None);
        assert!(completion.unwrap().status().is_success());
    }
    assert_eq!(served.server.get("/readyz").0, 200);

    served.origin.hang(false);
    for host in &mut hosts {
        while host.queue.outstanding() > 0 {
            let (blocks, status) = host.finish();
            assert!(status.is_success(), "blocks {blocks:?}: {status}");
        }
    }
}

#[test]
fn every_miss_in_an_outage_fails_as_retryable_before_linux_would_reset() {
    const LINUX_TIMEOUT: Duration = Duration::from_secs(30);
    const READS: usize = 1000;
    let served = Served::start(&on_one_core(&cache(0, &[])), [("a", 4 * MIB)]);
    let (mut host, file) = (served.host(), served.image.blocks_of("a"));
    served.origin.hang(true);
    // More than a core lets wait for origins at once.
    let connect = |_| host.controller.queue(READS, BLOCK).unwrap();
    let mut queues: Vec<_> = (0..5).map(connect).collect();
    let sent = Instant::now();
    for queue in &mut queues {
        for (slot, block) in file.clone().take(READS).enumerate() {
            let command = Command::read(1, block, 1);
            queue.submit(slot, command, Data::In(BLOCK)).unwrap();
        }
        queue.exchange().unwrap();
    }
    let mut answered = 0;
    wait_for("answers", || {
        for queue in &mut queues {
            queue.exchange().unwrap();
            while let Some(done) = queue.poll() {
                let status = done.completion.status();
                assert_eq!(status.code(), Status::INTERNAL_PATH_ERROR.code());
                assert!(status.is_retryable() && status.retry_delay() > 0);
                assert!((LINUX_TIMEOUT / 2..LINUX_TIMEOUT).contains(&sent.elapsed()));
                answered += 1;
            }
        }
        (answered == queues.len() * READS).then_some(())
    });
    served.origin.hang(false);
    host.check(file);
}

#[test]
fn a_node_stops_cleanly_while_reads_wait_for_the_origin() {
    let mut served = Served::start(&cache(0, &[16]), [("a", 4 * MIB)]);
    served.origin.hang(true);
    let mut host = served.host();
    host.start(pieces(served.image.blocks_of("a"), LONGEST));
    wait_for("a fetch", || (served.origin.gets() > 0).then_some(()));
    assert!(served.server.process.stop(Signal::TERM).success());
    assert!(host.queue.wait().is_err());
}

#[test]
fn a_host_whose_keep_alives_stop_loses_its_queues() {
    let served = warm();
    let options = Options {
        keep_alive: Duration::from_secs(1),
        ..patient()
    };
    let mut host = served.host_with(&options);
    let _silenced = host.controller.admin();
    wait_for("the queue to close", || host.queue.exchange().err());
    wait_for("the controller to go", || {
        served.server.status().hosts.is_empty().then_some(())
    });
}

#[test]
fn disconnects_under_load_leak_no_buffer_or_descriptor() {
    let served = Served::start(&cache(0, &[16]), [("a", 40 * MIB)]);
    let before = descriptors(&served);
    let mut random = fastrand::Rng::with_seed(1);
    let mut reads = pieces(served.image.blocks_of("a"), LONGEST).collect::<Vec<_>>();
    // Each leaves as much in flight as the node has buffers: hits, misses and half-sent replies.
    for round in 0..60 {
        random.shuffle(&mut reads);
        let (admin, mut wire) = Wire::queues(&served, false);
        for (blocks, cid) in reads[..6].iter().zip(0..) {
            wire.send(&wire.capsule(read(cid, blocks.start, LONGEST as u32), &[]));
        }
        match round % 4 {
            0 => {}
            1 => sleep(Duration::from_micros(random.u64(..3000))),
            2 => {
                wire.receive().unwrap();
                let reset = Some(Duration::ZERO);
                SockRef::from(&wire.socket).set_linger(reset).unwrap();
            }
            _ if round % 12 == 3 => {
                drop(admin);
                wire.end();
            }
            _ => drop(wire.receive()),
        }
    }
    // Every buffer and every slot of memory is needed again, several times over.
    for _ in 0..2 {
        served.host().check(served.image.all());
    }
    wait_for("connections to go", || {
        // The node keeps connections to the origin for later.
        let kept = served.origin.connections() as usize;
        let is_clean = served.server.status().hosts.is_empty();
        (is_clean && descriptors(&served) <= before + kept).then_some(())
    });
}
