//! `forebay drain`: which hosts are told to leave, and when it ends.

use super::*;
use crate::nfs::client::Client;

#[test]
fn a_drain_moves_hosts_that_can_move_and_lets_them_back_if_they_must() {
    let mut cluster = Cluster::start(2);
    let here = cluster.connect(0);
    let before = here.states();
    let [a, b] = &cluster.nodes[..] else { panic!() };
    let stranded = format!("({HOST}), on imagenet, has no path");
    eventually(a, "drain --timeout 0s", 1, &stranded);
    assert_eq!(here.states(), before);
    assert_eq!(a.get("/readyz"), (503, "drained\n".into()));

    let _there = cluster.connect(1);
    assert_eq!(here.event(), ANA_CHANGED);
    eventually(a, "drain --timeout 0s", 1, "has not read its new path");
    wait_for("the host to leave", || {
        let has_read = here.states() == "333333333";
        (has_read && spawn(a, "drain --timeout 0s").wait().success()).then_some(())
    });

    cluster.until(1, "the drain to be known", |it| {
        it.members[0].state == MemberState::Drained
    });
    eventually(b, "drain", 1, "no other member is serving and undrained");
    assert_eq!(b.get("/readyz").0, 200);

    assert!(cluster.nodes[1].process.stop(Signal::TERM).success());
    wait_for("the host to be let back", || {
        (here.states() == before).then_some(())
    });
    assert_eq!(
        cluster.connect(0).states(),
        before,
        "the last node takes newcomers"
    );
    let status = command(&cluster.nodes[0], "status", 0).stdout();
    assert_has(&status, &["drained, version"]);
    eventually(&cluster.nodes[0], "status", 0, "not reporting: b");
}

#[test]
fn a_lone_node_drains_only_by_force_and_until_it_is_undone_or_restarted() {
    let (source, share) = (scratch(), scratch());
    fs::write(source.path().join("file"), "text").unwrap();
    let mut server = Server::start(&format!(
        "{}[dataset.data]\nsource = 'file://{}'\n[share.runs]\nsource = 'file://{}'\n",
        crate::served::cache(0, &[24]),
        source.path().display(),
        share.path().display(),
    ));
    let host = Host::connect(&server, &server.dataset("data").nqn);
    assert_has(
        &command(&server, "drain", 1).stderr(),
        &["there is no other node"],
    );
    let admin = server.admin.to_string();
    let mut stranger = forebay();
    stranger.env("FOREBAY_TOKEN", "0123456789abcdef0123456789abcdef");
    let refused = Process::run(stranger.args(["drain", "--force", "--admin", &admin]), 1);
    assert_has(&refused.stderr(), &["refused the token"]);
    assert_eq!((server.status().drained, &*host.states()), (false, "1"));

    let mut drain = spawn(&server, "drain --force");
    assert_eq!((host.event(), &*host.states()), (ANA_CHANGED, "3"));
    assert!(drain.wait().success());
    assert_has(&drain.stdout(), &["/runs/ is in its bucket"]);
    assert_has(&drain.stdout(), &["waits for it"]);
    assert_has(&server.get("/metrics").1, &["\nforebay_drained 1\n"]);

    command(&server, "drain --undo", 0);
    assert_eq!((host.event(), &*host.states()), (ANA_CHANGED, "1"));
    assert_eq!(server.get("/readyz").0, 200);
    drop(host);
    command(&server, "drain --force", 0);
    server.restart(Signal::TERM);
    assert_eq!(
        (server.get("/readyz").0, server.status().drained),
        (200, false)
    );
}

#[test]
fn a_member_that_has_just_died_is_no_place_to_send_hosts() {
    let mut cluster = Cluster::start(2);
    let (here, _there) = (cluster.connect(0), cluster.connect(1));
    let before = here.states();
    // So b's last report names the host.
    eventually(&cluster.nodes[0], "drain --timeout 0s", 1, "has not read");
    command(&cluster.nodes[0], "drain --undo", 0);

    cluster.nodes[1].process.stop(Signal::KILL);
    let refused = command(&cluster.nodes[0], "drain", 1);
    assert_has(&refused.stderr(), &["no other member is serving"]);
    assert!(!cluster.nodes[0].status().drained);
    assert_eq!(here.states(), before);
}

#[test]
fn a_drain_ends_only_when_what_was_written_is_in_the_bucket() {
    let share = scratch();
    let server = Server::start(&format!(
        "memory = '512MiB'\n[cache]\nram = '0'\ndrives = [{{ path = 'drive', size = '128MiB' }}]\n\
         [nfs]\n[share.runs]\nsource = 'file://{}'\nwrite = 'back'\n",
        share.path().display(),
    ));
    let mut writer = Client::mount(&server, "writer");
    let (file, state) = writer.create("runs/model", 0o666).unwrap();
    writer.write(&file, state, b"weights").unwrap();
    let early = command(&server, "drain --force", 1);
    assert_has(&early.stderr(), &["\"model\" is still open"]);
    assert_has(&early.stdout(), &["wait while the node is down: 1"]);

    writer.close(&file, state);
    command(&server, "drain --force", 0);
    assert_eq!(fs::read(share.path().join("model")).unwrap(), b"weights");
}
