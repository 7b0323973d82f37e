//! One listing for all nodes, refreshes, and the life of old versions.

use super::*;
use crate::live::{command, versions};
use crate::nfs::client::{Client, READ};
use crate::process::{ACCESS_KEY, SECRET_KEY};
use crate::servers::Minio;
use crate::shares::relay::Relay;

/// Three nodes start together, and a fourth after the bucket has changed.
fn share_one_listing(rig: &Rig) -> [Server; 4] {
    let nodes = rig.start(["a", "b", "c"]);
    let image = survey(&nodes[0]);
    for node in &nodes {
        wait_for_version([node], &current(&nodes[0]).unwrap());
        check(node, &image);
    }
    // A machine that stands still for long enough costs a lister its lease.
    let lost = |node: &Server| node.process.stderr().matches("taken over").count();
    let listed = listings(&rig.origin);
    assert!((1..=1 + nodes.iter().map(lost).sum::<usize>()).contains(&listed));

    rig.origin.put("added", "new");
    rig.origin.put("three", "changed");
    let [late] = rig.start(["d"]);
    assert_eq!(late.dataset(DATASET).nqn, image.nqn);
    assert_eq!(listings(&rig.origin), listed);
    let (mut host, changed) = (
        Host::connect(late.tcp, &image, &patient()),
        image.blocks_of("three"),
    );
    host.check(0..changed.start);
    host.check(changed.end..image.all().end);
    assert!(!host.read(changed).is_success());
    let [a, b, c] = nodes;
    [a, b, c, late]
}

/// Each refresh must see what was in the bucket when it was asked for.
fn race_refreshes(rig: &Rig, nodes: &[Server]) {
    let before = OBJECTS.len() + 1;
    let racers = Vec::from_iter(nodes.iter().enumerate().map(|(at, node)| {
        rig.origin.put(format!("race/{at}"), "x");
        Process::spawn(&mut command(node, "dataset refresh data --json"))
    }));
    let mut last = Value::Null;
    for (at, mut racer) in racers.into_iter().enumerate() {
        assert!(racer.wait().success());
        last = serde_json::from_str(&racer.stdout()).unwrap();
        assert!(last["files"].as_u64().unwrap() as usize > before + at);
    }
    wait_for_version(nodes, last["version"].as_str().unwrap());
    wait_for("the same old versions", || {
        let sorted = |node| std::collections::BTreeSet::from_iter(versions(node, DATASET));
        let mut all = nodes.iter().map(sorted);
        let first = all.next()?;
        all.all(|it| it == first).then_some(())
    });
}

#[test]
fn nodes_share_one_listing_and_racing_refreshes_converge_in_a_directory() {
    let rig = Rig::new();
    let nodes = share_one_listing(&rig);
    race_refreshes(&rig, &nodes);
    wait_for_version(&nodes, &rig.grow(&nodes[1], "last"));
}

#[test]
fn nodes_share_one_listing_and_racing_refreshes_converge_on_minio() {
    let minio = Minio::start_as(ACCESS_KEY, SECRET_KEY, None);
    let relay = Relay::start(&minio.server.endpoint);
    let rig = Rig {
        catalog: in_bucket(&relay.endpoint),
        ..Rig::new()
    };
    let mut nodes = share_one_listing(&rig);
    race_refreshes(&rig, &nodes);

    relay.lose_reply("PUT /bucket/ops/datasets/data/entry.json");
    let version = rig.grow(&nodes[1], "last");
    assert_eq!(relay.spoiled(), 1);
    wait_for_version(&nodes, &version);
    let entry: Value =
        serde_json::from_slice(&minio.get(&format!("ops/{ENTRY}")).unwrap()).unwrap();
    assert_eq!(entry["lines"][0]["current"], *version);

    relay.refuse(Some("/ops/"));
    nodes[0].restart(Signal::KILL);
    assert_eq!(current(&nodes[0]), Some(version));
    assert_has(&standing(&nodes[0]).error.unwrap(), &["s3://bucket/ops/"]);
}

#[test]
fn a_lister_that_dies_is_replaced() {
    let rig = Rig::new();
    rig.origin.hang(true);
    let mut lister = Server::spawn(&rig.settings("a"));
    wait_for("a listing", || (listings(&rig.origin) > 0).then_some(()));
    lister.process.stop(Signal::KILL);
    assert_eq!(rig.document(ENTRY)["lease"]["node"], "a");
    rig.origin.hang(false);

    let mut nodes = ["b", "c"].map(|name| Server::spawn(&rig.settings(name)));
    nodes.iter_mut().for_each(Server::wait_until_ready);
    check(&nodes[1], &survey(&nodes[0]));
    assert_has(&nodes[0].process.stderr(), &["waiting for node a"]);
    lister.start_again(&[]);
    assert_eq!(current(&lister), current(&nodes[0]));
}

#[test]
fn a_node_that_was_away_has_the_versions_that_it_missed_when_it_is_ready() {
    let rig = Rig::new();
    let [a, mut b] = rig.start(["a", "b"]);
    b.process.stop(Signal::KILL);
    let missed = ["x", "y"].map(|key| rig.grow(&a, key));
    let listed = listings(&rig.origin);
    b.start_again(&[]);
    // A node does not wait for a catalog that is slow to answer.
    if !b.process.stderr().contains("no answer came") {
        let log = b.process.stderr();
        let (starting, _) = log.split_once("INFO ready").unwrap();
        assert_has(starting, &[&missed[0], &missed[1]]);
    }
    wait_for_version([&b], &missed[1]);
    wait_for("all three", || {
        (versions(&b, DATASET).len() == 3).then_some(())
    });
    assert_eq!(listings(&rig.origin), listed);
}

#[test]
fn a_version_stays_on_every_node_while_one_has_a_host_for_it() {
    let rig = Rig {
        dataset: "retention = '1s'",
        ..Rig::new()
    };
    let [a, b] = rig.start(["a", "b"]);
    let (image, used) = (survey(&a), current(&a).unwrap());
    let mut host = check(&a, &image);
    rig.grow(&b, "unused");
    let newest = rig.grow(&b, "newest");
    let until_served = |expected: &[&str]| {
        for node in [&a, &b] {
            wait_for("an expiry", || {
                (versions(node, DATASET) == expected).then_some(())
            });
        }
    };
    until_served(&[&newest, &used]);
    wait_for("word of the host", || {
        let uses = rig.document(ENTRY)["versions"][&used]["uses"].as_u64();
        uses.filter(|&uses| uses > 1)
    });
    host.check(image.all());

    drop(host);
    until_served(&[&newest]);
    wait_for("the old listings to go", || {
        let files = fs::read_dir(rig.path("datasets/data")).unwrap().flatten();
        let pieces = files.filter(|it| it.path().extension().is_some_and(|it| it == "0"));
        (pieces.count() == 1).then_some(())
    });
}

#[test]
fn only_force_takes_a_version_from_the_hosts_of_another_node() {
    let rig = Rig::new();
    let [a, b] = rig.start(["a", "b"]);
    let (image, old) = (survey(&a), current(&a).unwrap());
    let mut host = check(&a, &image);
    wait_for_version([&a], &rig.grow(&b, "new"));
    let until_count = |node, count| {
        wait_for("the versions", || {
            (versions(node, DATASET).len() == count).then_some(())
        });
    };

    run(&b, &format!("dataset remove data@{old}"));
    until_count(&b, 2);
    check(&b, &image);
    host.check(image.all());

    run(&b, &format!("dataset remove data@{old} --force"));
    until_count(&a, 1);
    until_count(&b, 1);
}

#[test]
fn use_over_nfs_keeps_a_version_in_the_catalog() {
    let rig = Rig {
        dataset: "[nfs]",
        ..Rig::new()
    };
    let [a, b] = rig.start(["a", "b"]);
    let (image, old) = (survey(&b), current(&a).unwrap());
    let mut client = Client::mount(&a, "reader");
    let file = client.find("datasets/data/one").unwrap();
    client.open(&file, READ, 0).unwrap();
    wait_for_version([&a], &rig.grow(&b, "new"));
    let stored = || rig.document(ENTRY)["versions"][&old].take();
    wait_for("word of the client", || {
        stored()["uses"].as_u64().filter(|&uses| uses > 0)
    });

    let (remove, upload) = (
        format!("dataset remove data@{old}"),
        stored()["upload"].take(),
    );
    refused(&a, &remove, 1, &["in use over NFS"]);
    assert_eq!(stored()["upload"], upload);

    run(&b, &remove);
    wait_for("the version to be put back", || {
        (stored()["upload"] != upload && versions(&b, DATASET).contains(&old)).then_some(())
    });
    check(&b, &image);
}

#[test]
fn nodes_with_other_settings_keep_their_own_current_version_and_say_so() {
    let mut rig = Rig::new();
    let [a] = rig.start(["a"]);
    let plain = current(&a);
    rig.dataset = "shards = 4";
    let [mut b, c] = rig.start(["b", "c"]);
    assert_eq!(current(&b), current(&c));
    assert_ne!(current(&b), plain);
    assert_has(&b.process.logged("in 4 shards here"), &["no shards on a"]);
    // So hosts keep every path while the change goes round.
    check(&b, &survey(&a));
    assert_eq!(current(&a), plain);
}
