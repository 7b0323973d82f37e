//! Datasets under `/datasets`.

use std::collections::HashMap;
use std::time::Duration;

use super::client::*;
use crate::live::{refused, run};
use crate::process::{Process, Signal, forebay, wait_for};
use crate::served::{BLOCK, MIB, Served, cache, content};

pub fn serve<K: ToString>(objects: impl IntoIterator<Item = (K, usize)>) -> (Served, Client) {
    let served = Served::start(&format!("{}[nfs]\n", cache(0, &[32, 32])), objects);
    let client = Client::mount(&served.server, "reader");
    (served, client)
}

#[test]
fn any_range_reads_right_from_the_bytes_that_the_fabric_cached() {
    let sizes = [0, 1, BLOCK - 1, BLOCK + 1, MIB, 3 * MIB + 5];
    let (served, mut client) = serve(sizes.map(|size| (format!("d/{size}"), size)));
    served.host().check(served.image.all());
    served.settle();
    let (fetched, mut random) = (served.origin.bytes(), fastrand::Rng::with_seed(1));
    for size in sizes {
        let file = client.find(&format!("datasets/data/d/{size}")).unwrap();
        let (state, bytes) = (
            client.open(&file, READ, 0).unwrap(),
            content(&format!("d/{size}"), size),
        );
        for round in 0..40 {
            let (offset, count) = match round {
                0..2 => (0, MIB),
                _ => (
                    random.usize(..size + 2),
                    random.usize(..=(2 * MIB) >> (round % 20)),
                ),
            };
            // Any other compound than the one that Linux sends is answered by copying.
            let mut ops = vec![op(PUTFH).bytes(&file); 1 + round % 2];
            ops.push(read(state, offset as u64, count));
            let (data, is_end) = client.run(&ops).unwrap().data();
            let rest = &bytes[offset.min(size)..];
            let least = rest.len().min(count).min(MIB - offset % BLOCK);
            assert!(
                (least..=count).contains(&data.len()),
                "{offset}+{count} of {size}"
            );
            assert!(rest.starts_with(&data), "{offset}+{count} of {size}");
            assert_eq!(is_end, data.len() == rest.len());
        }
        client.close(&file, state);
    }
    assert_eq!(served.origin.bytes(), fetched);
}

#[test]
fn handles_and_cookies_survive_a_restart() {
    let names = Vec::from_iter((0..1000).map(|number| format!("{number:04}")));
    let (mut served, mut client) = serve(names.iter().map(|name| (name, 10)));
    let [top, file] = client.handles(["datasets/data", "datasets/data/0007"]);
    let (mut listed, mut is_end) = client.list(&top, 0);
    assert!(!is_end);

    served.server.restart(Signal::KILL);
    let mut client = Client::mount(&served.server, "reader");
    while !is_end {
        let (more, is_last) = client.list(&top, listed.last().unwrap().1);
        listed.extend(more);
        is_end = is_last;
    }
    assert_eq!(Vec::from_iter(listed.into_iter().map(|it| it.0)), names);
    let data = client.on(&file, read(ANONYMOUS, 0, 99)).unwrap().data();
    assert_eq!(data, (content("0007", 10), true));
}

#[test]
fn a_handle_keeps_its_version_until_that_is_removed() {
    let (served, mut client) = serve([("a", 10)]);
    let [old, file] = client.handles(["datasets/data", "datasets/data/a"]);
    served.origin.put("b", "new");
    run(&served.server, "dataset refresh data");
    client.find("datasets/data/b").unwrap();
    assert_eq!(client.on(&old, op(LOOKUP).bytes("b")), Err(NOENT));
    client.on(&file, read(ANONYMOUS, 0, 10)).unwrap();

    client.open(&file, READ, 0).unwrap();
    refused(&served.server, "dataset remove data", 1, &["over NFS"]);
    run(&served.server, "dataset remove data --force");
    assert_eq!(client.on(&file, read(ANONYMOUS, 0, 10)), Err(STALE));
    assert_eq!(client.find("datasets/data"), Err(NOENT));
}

#[test]
fn a_dataset_cannot_be_changed() {
    let (_served, mut client) = serve([("a", 10)]);
    let [top, file] = client.handles(["datasets/data", "datasets/data/a"]);
    assert_eq!(client.open(&file, BOTH, 0), Err(ROFS));
    assert_eq!(client.write(&file, ANONYMOUS, b"x"), Err(ROFS));
    assert_eq!(client.create("datasets/data/b", 0o644), Err(ROFS));
    assert_eq!(client.on(&top, op(REMOVE).bytes("a")), Err(ROFS));
}

#[test]
fn a_dataset_that_hosts_or_keys_guard_is_not_reached_by_name_or_by_handle() {
    let (mut served, mut client) = serve([("a", 10)]);
    let (file, open) = (
        client.find("datasets/data/a").unwrap(),
        served.server.settings.clone(),
    );
    let mut key = forebay();
    key.current_dir(served.server.home()).args(["key", "key"]);
    Process::run(&mut key, 0);
    for guard in [
        "hosts = ['nqn.2014-08.org.example:one']",
        "[auth]\nrequired = true\n[host.one]\nnqn = 'nqn.2014-08.org.example:one'\nkey_file = 'key'",
    ] {
        served.server.settings = format!("{open}{guard}");
        served.server.restart(Signal::TERM);
        let mut client = Client::mount(&served.server, "reader");
        let datasets = client.find("datasets").unwrap();
        assert_eq!(client.list(&datasets, 0), (Vec::new(), true));
        assert_eq!(client.find("datasets/data"), Err(NOENT));
        assert_eq!(client.on(&file, read(ANONYMOUS, 0, 10)), Err(STALE));
    }
}

#[test]
fn a_client_that_waits_for_the_node_keeps_its_lease() {
    let served = Served::start(
        &format!("{}[nfs]\nlease = '5s'\n", cache(0, &[])),
        [("a", 10)],
    );
    let [mut waiting, mut other] = ["a", "b"].map(|name| Client::mount(&served.server, name));
    let file = waiting.find("datasets/data/a").unwrap();
    let state = waiting.open(&file, READ, 0).unwrap();
    served.origin.hang(true);
    let call = waiting.sequenced(
        0,
        &[op(PUTROOTFH), op(PUTFH).bytes(&file), read(state, 0, 10)],
    );
    waiting.send(&call);
    wait_for("the miss", || (served.origin.gets() > 0).then_some(()));
    std::thread::sleep(Duration::from_secs(7));
    let denial = other.open(&file, READ, READ);
    served.origin.hang(false);
    // On a machine so slow that the read has given up, the lease may well have ended.
    let has_waited = waiting.receive().unwrap().1.result(2).is_ok();
    assert!(denial == Err(SHARE_DENIED) || !has_waited, "{denial:?}");
}

#[test]
fn an_address_that_no_list_names_is_refused() {
    let settings = format!("{}[nfs]\nclients = ['192.0.2.0/24']\n", cache(0, &[]));
    let mut served = Served::start(&settings, [("a", 10)]);
    let mut client = Client::connect(served.server.status().nfs[0]);
    let call = client.call(&[]);
    assert_eq!(client.exchange(&call).rest(), [1, 1, 1, 5], "AUTH_TOOWEAK");
    assert!(client.receive().is_none());
    served
        .server
        .process
        .logged("its address is not in `clients`");
}

#[test]
fn hits_and_lookups_pass_misses_that_hang() {
    let (served, mut client) = serve([("hot", MIB), ("cold", 20 * MIB)]);
    let [hot, cold] = client.handles(["datasets/data/hot", "datasets/data/cold"]);
    client.on(&hot, read(ANONYMOUS, 0, MIB)).unwrap();
    served.settle();
    served.origin.hang(true);
    let mut start = |slot| {
        (
            client.start_read(slot, &cold, (slot * MIB) as u64, MIB),
            slot,
        )
    };
    let waiting: HashMap<_, _> = (1..17).map(&mut start).collect();

    let data = client.on(&hot, read(ANONYMOUS, 0, MIB)).unwrap().data();
    assert!(data.0 == content("hot", MIB));
    client.find("datasets/data/hot").unwrap();
    // A miss does not keep one of the session's last slots.
    let crowded = client.start_read(SLOTS - 1, &cold, 0, MIB);
    let (xid, reply) = client.receive().unwrap();
    assert_eq!((xid, reply.result(1)), (crowded, Err(DELAY)));

    served.origin.hang(false);
    let bytes = content("cold", 20 * MIB);
    for _ in 0..waiting.len() {
        let (xid, reply) = client.receive().unwrap();
        assert!(reply.result(1).unwrap().data().0 == bytes[waiting[&xid] * MIB..][..MIB]);
    }
}

#[test]
fn an_object_that_has_changed_gives_an_error() {
    let (served, mut client) = serve([("a", 10)]);
    let file = client.find("datasets/data/a").unwrap();
    served.origin.put("a", "0123456789");
    assert_eq!(client.on(&file, read(ANONYMOUS, 0, 10)), Err(IO));
}

#[test]
fn clients_that_do_not_read_hold_up_no_other_and_get_the_right_bytes_later() {
    let size = 40 * MIB;
    let (served, mut client) = serve([("a", size)]);
    let (file, bytes) = (client.find("datasets/data/a").unwrap(), content("a", size));
    served.host().check(served.image.all());
    served.settle();
    // Between them they ask for more than the core has buffers for.
    let offset = |slot: usize| slot * MIB + slot;
    let slow = ["a", "b", "c"].map(|name| {
        let mut slow = Client::mount(&served.server, name);
        let mut start = |slot| {
            (
                slow.start_read(slot, &file, offset(slot) as u64, MIB - 99),
                slot,
            )
        };
        let asked: HashMap<_, _> = (0..24).map(&mut start).collect();
        wait_for("a first reply", || slow.stream.peek(&mut [0]).ok());
        (slow, asked)
    });
    for at in (0..size).step_by(MIB) {
        let data = client
            .on(&file, read(ANONYMOUS, at as u64, MIB))
            .unwrap()
            .data();
        assert!(data.0 == bytes[at..][..MIB]);
    }
    for (mut slow, asked) in slow {
        for _ in 0..asked.len() {
            let (xid, reply) = slow.receive().unwrap();
            assert!(reply.result(1).unwrap().data().0 == bytes[offset(asked[&xid])..][..MIB - 99]);
        }
    }
}
