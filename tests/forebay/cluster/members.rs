//! Changes to the list of members, while the nodes serve.

use forebay::internals::node::PreloadState;

use super::*;

const DISCOVERY_CHANGED: u64 = 0x70_f002;

#[track_caller]
fn assert_reads_right(server: &Server) {
    for file in [0, 17] {
        let path = format!("{}/imagenet/{file}", server.tcp);
        let cat = Process::run(forebay().args(["cat", &path]), 0);
        assert_eq!(cat.stdout(), contents(file));
    }
}

/// Waits until a node has preloaded just what it owns, and returns how much that is.
fn preloaded(server: &Server, shards: u32) -> u64 {
    wait_for("the preload", || {
        let status = server.status();
        let (owned, preload) = (status.datasets[0].ownership, status.preloads.first()?);
        let is_done = preload.state == PreloadState::Done && preload.bytes == owned.owned_bytes;
        (is_done && owned.owned_shards == shards).then_some(owned.owned_bytes)
    })
}

#[test]
fn a_change_of_members_moves_shards_and_preloads_and_is_announced() {
    let mut cluster = Cluster::start(3);
    let hosts = [0, 1, 2].map(|at| cluster.connect(at));
    let states = hosts.each_ref().map(Host::states);
    assert_eq!(states, ["122121221", "112212212", "121222122"]);
    let [a, b, c] = [0, 1, 2].map(|at| cluster.nodes[at].tcp.port());
    let discovery = Host::connect(&cluster.nodes[1], DISCOVERY_NQN);
    assert_eq!(discovery.ports(), [(b, 0x201), (a, 0x101), (c, 0x301)]);
    let bytes = cluster.nodes[0].dataset("imagenet").bytes;
    let parts = cluster.nodes.iter().zip([3, 3, 2]);
    let parts = parts.map(|(node, shards)| preloaded(node, shards));
    assert_eq!(parts.sum::<u64>(), bytes);

    // With no signal, and on two nodes of the three.
    cluster.write_members(1, &[1]);
    cluster.write_members(2, &[1]);
    assert_eq!(discovery.event(), DISCOVERY_CHANGED);
    assert_eq!(discovery.ports(), [(b, 0x101)]);
    for (host, expected) in hosts[1..].iter().zip(["111111111", "222222222"]) {
        assert_eq!((host.event(), &*host.states()), (ANA_CHANGED, expected));
    }
    assert_eq!(preloaded(&cluster.nodes[1], 8), bytes);
    assert_eq!(preloaded(&cluster.nodes[2], 0), 0);
    let outsider = command(&cluster.nodes[2], "status", 0).stdout();
    assert_has(&outsider, &["This node is not in cluster.nodes"]);

    cluster.until(0, "the disagreement to show", |status| {
        status.members[1..].iter().all(|it| it.disagrees)
    });
    assert_eq!(hosts[0].states(), states[0]);
    cluster.nodes.iter().for_each(assert_reads_right);
    let first = &cluster.nodes[0];
    eventually(first, "status", 0, "cached twice: b, c");
    assert_has(&command(first, "status", 0).stdout(), &["3 of 8"]);
    for (path, text) in [
        ("/metrics", "\nforebay_cluster_disagreeing_members 2\n"),
        ("/metrics", "_owned_shards{dataset=\"imagenet\"} 3\n"),
        ("/api/v1/overview", "cached twice"),
    ] {
        wait_for(text, || first.get(path).1.contains(text).then_some(()));
    }
}

#[test]
fn a_bad_file_changes_nothing_and_other_settings_wait_for_a_restart() {
    let mut cluster = Cluster::start(1);
    let (host, alone) = (cluster.connect(0), cluster.settings(0, &[0]));
    let grown = cluster.settings(0, &[0, 1, 2]);
    cluster.write(0, &grown.replace("memory", "memroy"));
    cluster.hang_up(0);
    let line = cluster.nodes[0].process.logged("memroy");
    assert_has(&line, &["the node keeps its settings"]);
    cluster.until(0, "the fault to show", |it| it.config_error.is_some());
    assert_eq!(host.states(), "111111111");

    cluster.write(0, &grown.replace("160MiB", "161MiB"));
    cluster.hang_up(0);
    let line = cluster.nodes[0].process.logged("changes to memory");
    assert!(line.ends_with("need a restart"), "{line}");
    assert_eq!((host.event(), &*host.states()), (ANA_CHANGED, "122121221"));
    cluster.until(0, "the fault to clear", |it| {
        it.config_error.is_none() && it.members.len() == 3
    });
    assert_eq!(cluster.nodes[0].status().memory_bytes, 160 << 20);

    let config = cluster.nodes[0].home().join("forebay.toml");
    let check = Process::run(forebay().args(["check", "--config"]).arg(&config), 0).stdout();
    assert_has(&check, &["b, 127.0.0.1:2"]);
    assert_has(&check, &["this node owns 3 of 8 shards"]);

    let elsewhere = cluster.home.path().join("elsewhere.toml");
    fs::write(
        &elsewhere,
        grown.replacen("a = '127.0.0.1", "a = '192.0.2.1", 1),
    )
    .unwrap();
    let mut check = forebay();
    check
        .args(["check", "--config"])
        .arg(elsewhere)
        .env("HOME", cluster.home.path());
    assert_has(
        &Process::run(&mut check, 0).stderr(),
        &["listens only on loopback"],
    );

    // b's report is nonsense, and c's cannot be read at all.
    let reports = cluster.home.path().join("catalog/reports");
    fs::write(reports.join("b.json"), "{").unwrap();
    std::os::unix::fs::symlink("c.json", reports.join("c.json")).unwrap();
    cluster.until(0, "the troubles to show", |it| {
        it.members[1].error.is_some() && it.catalog_error.is_some()
    });
    assert_has(
        &command(&cluster.nodes[0], "drain", 1).stderr(),
        &["catalog"],
    );
    cluster.write(0, &alone);
    cluster.hang_up(0);
    cluster.until(0, "them to clear", |it| it.warnings().is_empty());
}
