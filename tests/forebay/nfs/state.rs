//! Sessions, leases and locks, and what a restart does to them.

use std::fs;

use super::client::*;
use super::shares::Shared;
use crate::process::{Signal, wait_for};

#[test]
fn a_request_that_is_sent_again_runs_once() {
    let shared = Shared::start("", "");
    let mut client = Client::mount(&shared.server, "a");
    let top = client.find("out").unwrap();
    let (file, state) = client.create("out/f", 0o644).unwrap();
    client.close(&file, state);
    let remove = client.sequenced(1, &[op(PUTFH).bytes(&top), op(REMOVE).bytes("f")]);
    let first = client.exchange(&remove);

    client.create("out/f", 0o644).unwrap();
    let mut client = client.reconnect();
    assert_eq!(client.exchange(&remove), first);
    // The same slot and number, from another user.
    let mut false_retry = remove.clone();
    false_retry.0[47] = 7;
    assert_eq!(
        client.exchange(&false_retry).result(0),
        Err(SEQ_FALSE_RETRY)
    );
    assert_eq!(client.exchange(&remove), first);
    first.result(1).unwrap();
    client.find("out/f").unwrap();

    let onto_itself = op(RENAME).bytes("f").bytes("f");
    let mut changes = client
        .run(&[op(PUTFH).bytes(&top), op(SAVEFH), onto_itself])
        .unwrap();
    assert_eq!((changes.word(), changes.long()), (1, changes.long()));

    let (_, skipping) = (
        client.sequenced(1, &[]),
        client.sequenced(1, &[op(PUTROOTFH)]),
    );
    assert_eq!(client.exchange(&skipping).result(0), Err(SEQ_MISORDERED));
}

#[test]
fn locks_agree_with_a_model_of_single_bytes() {
    const BYTES: usize = 24;
    let shared = Shared::start("", "write = 'back'");
    let mut clients = ["a", "b"].map(|name| Client::mount(&shared.server, name));
    let (file, _) = clients[0].create("out/f", 0o666).unwrap();
    let mut states = clients.each_mut().map(|client| {
        let open = client.open(&file, BOTH, 0).unwrap();
        let far_off = 99 + u64::from(open[15]);
        client
            .on(&file, lock(open, "owner", (far_off, 1), false))
            .unwrap()
            .id()
    });
    // By client and byte: 0 if unlocked, 1 if shared and 2 if exclusive.
    let (mut model, mut random) = ([[0; BYTES]; 2], fastrand::Rng::with_seed(1));
    for _ in 0..1000 {
        let (who, kind, first) = (random.usize(..2), random.u32(..3), random.usize(..BYTES));
        let end = random.usize(first + 1..=BYTES.min(first + 8));
        let range = Xdr::default()
            .long(first as u64)
            .long((end - first) as u64)
            .0;
        let request = match kind {
            0 => op(LOCKU).words(&[1, 0]).raw(&states[who]).raw(&range),
            _ => op(LOCK)
                .words(&[kind, 0])
                .raw(&range)
                .words(&[0])
                .raw(&states[who])
                .words(&[0]),
        };
        let result = clients[who].on(&file, request);
        if model[1 - who][first..end]
            .iter()
            .any(|other| kind + other > 2)
        {
            assert_eq!(result, Err(DENIED));
        } else {
            states[who] = result.unwrap().id();
            model[who][first..end].fill(kind);
        }
    }
}

#[test]
fn a_silent_client_loses_its_locks_to_one_that_asks_and_its_files_are_closed() {
    let shared = Shared::start("lease = '5s'", "");
    let [mut silent, mut other] = ["a", "b"].map(|name| Client::mount(&shared.server, name));
    let (written, state) = silent.create("out/log", 0o666).unwrap();
    silent.write(&written, state, b"so far").unwrap();
    let (file, state) = silent.create("out/f", 0o666).unwrap();
    let (own, since) = (
        other.open(&file, BOTH, 0).unwrap(),
        std::time::Instant::now(),
    );
    silent
        .on(&file, lock(state, "owner", (0, 9), false))
        .unwrap();

    wait_for("the lease to end", || {
        let refusal = other.on(&file, lock(own, "owner", (8, 1), false)).err();
        assert!(refusal.is_none_or(|status| status == DENIED));
        refusal.is_none().then_some(())
    });
    assert!(since.elapsed().as_secs() >= 5);
    assert_eq!(silent.find("out"), Err(BADSESSION));
    assert_eq!(
        wait_for("the upload", || fs::read(shared.path("log")).ok()),
        b"so far"
    );
}

#[test]
fn after_a_restart_locks_wait_for_the_client_that_had_some() {
    let mut shared = Shared::start("lease = '1h'", "");
    let mut holder = Client::mount(&shared.server, "holder");
    let (file, state) = holder.create("out/f", 0o666).unwrap();
    holder.write(&file, state, b"stable").unwrap();
    holder
        .on(&file, lock(state, "owner", (0, 9), false))
        .unwrap();
    shared.server.restart(Signal::KILL);
    let address = shared.server.status().nfs[0];

    let mut other = Client::join(address, "other");
    let own = other.reclaim(&file, BOTH).unwrap();
    assert_eq!(
        other.on(&file, lock(own, "owner", (0, 1), true)),
        Err(NO_GRACE)
    );
    other.complete_reclaim();
    assert_eq!(
        other.on(&file, lock(own, "owner", (0, 1), false)),
        Err(GRACE)
    );

    let mut holder = Client::join(address, "holder");
    assert_eq!(holder.write(&file, state, b"old state"), Err(BAD_STATEID));
    let state = holder.reclaim(&file, BOTH).unwrap();
    holder
        .on(&file, lock(state, "owner", (0, 9), true))
        .unwrap();
    holder.complete_reclaim();
    assert_eq!(
        other.on(&file, lock(own, "owner", (0, 1), false)),
        Err(DENIED)
    );

    assert!(!shared.path("f").exists());
    holder.close(&file, state);
    other.on(&file, lock(own, "owner", (0, 1), false)).unwrap();
    other.close(&file, own);
    assert_eq!(fs::read(shared.path("f")).unwrap(), b"stable");
}

#[test]
fn nothing_passes_a_file_that_was_closed_while_the_node_was_down() {
    let mut shared = Shared::start("lease = '1h'", "");
    let [mut writer, mut other] = ["a", "b"].map(|name| Client::mount(&shared.server, name));
    let (shard, state) = writer.create("out/shard", 0o666).unwrap();
    writer.write(&shard, state, b"data").unwrap();
    let (marker, _) = other.create("out/DONE", 0o666).unwrap();
    shared.server.restart(Signal::KILL);

    let mut other = Client::join(shared.server.status().nfs[0], "b");
    let state = other.reclaim(&marker, BOTH).unwrap();
    other.complete_reclaim();
    let top = other.find("out").unwrap();
    assert_eq!(other.create("out/new", 0o666), Err(GRACE));
    let rename = [
        op(PUTFH).bytes(&top),
        op(SAVEFH),
        op(RENAME).bytes("shard").bytes("latest"),
    ];
    assert_eq!(other.run(&rename), Err(GRACE));
    assert_eq!(other.on(&top, op(REMOVE).bytes("old")), Err(GRACE));
    assert_eq!(
        other.on(&top, op(CREATE).words(&[2]).bytes("d").words(&[0, 0])),
        Err(DELAY)
    );
    assert_eq!(
        other.on(&marker, op(CLOSE).words(&[0]).raw(&state)),
        Err(DELAY)
    );
    let reading = other.open(&shard, READ, 0).unwrap();
    other.close(&shard, reading);

    // Its writer comes back, and reclaims nothing.
    Client::mount(&shared.server, "a");
    other.close(&marker, state);
    assert!(shared.path("DONE").exists());
    assert_eq!(fs::read(shared.path("shard")).unwrap(), b"data");
}

#[test]
fn a_restart_with_no_file_half_written_holds_up_no_writer() {
    let mut shared = Shared::start("lease = '1h'", "");
    let mut idle = Client::mount(&shared.server, "idle");
    let (file, state) = idle.create("out/f", 0o666).unwrap();
    idle.close(&file, state);
    shared.server.restart(Signal::KILL);
    let mut other = Client::mount(&shared.server, "other");
    other.create("out/new", 0o666).unwrap();
}
