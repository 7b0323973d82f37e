//! Refreshes, and the life of old versions.

use std::fs;

use forebay::internals::dataset::NQN_PREFIX;
use forebay::internals::initiator::Controller;

use super::*;
use crate::mock_s3::Fault;
use crate::nfs::client::{Client, READ};
use crate::process::{Signal, wait_for};
use crate::served::{MIB, Served, cache, patient};

fn serve(more: &str) -> (MockS3, Server) {
    let origin = MockS3::start();
    origin.put("first", "1");
    let server = Server::start(&format!("{SMALL}{}{more}", table("data", &origin, "")));
    (origin, server)
}

/// Adds an object and refreshes. Returns the version that this replaced.
fn grow(origin: &MockS3, server: &Server, key: &str) -> String {
    origin.put(key, key);
    let refreshed = json(server, "dataset refresh data");
    refreshed["previous"].as_str().unwrap().into()
}

/// As [`grow`], and waits until the version that it returns has expired.
fn replace_and_expire(origin: &MockS3, server: &mut Server, key: &str) -> String {
    let idle = grow(origin, server, key);
    server.process.logged(&format!("data@{idle} has expired"));
    idle
}

fn connect(server: &Server, version: &str) -> Controller {
    let nqn = format!("{NQN_PREFIX}data:{version}");
    Controller::connect(&server.tcp.into(), &nqn, &patient()).unwrap()
}

#[test]
fn an_old_version_stays_right_and_shares_the_cache_also_after_a_restart() {
    let objects = [("changed", MIB), ("deleted", 5000), ("same", 3 * MIB)];
    let mut served = Served::start(&cache(0, &[32]), objects);
    let mut host = served.host();
    host.check(served.image.all());
    let (origin, fetched) = (&served.origin, served.origin.bytes());
    origin.put("added", "new");
    origin.put("changed", "other");
    origin.delete("deleted");

    let text = run(&served.server, "dataset refresh data");
    let [new, old] = &versions(&served.server, "data")[..] else {
        panic!("{text}");
    };
    assert_has(&text, &[&format!("Serving data@{new}"), &format!("@{old}")]);
    assert!(served.image.nqn.ends_with(old));
    assert_eq!(served.server.dataset("data").cached_bytes, 3 * MIB as u64);
    assert_eq!(cat(&served.server, "data/changed"), "other");
    cat(&served.server, "data/same");
    host.check(served.image.all());

    let rows = json(&served.server, &format!("dataset versions data@{old}"));
    let peer = rows[0]["hosts"][0]["peer"].as_str().unwrap();
    let dates = ["created", "replaced"].map(|key| rows[0][key].as_str().unwrap());
    assert!(dates.is_sorted() && humantime::parse_rfc3339(dates[0]).is_ok());
    let text = run(&served.server, "dataset versions data");
    assert_has(&text, &[new, old, peer, dates[0], dates[1], "current"]);

    served.settle();
    served.server.restart(Signal::KILL);
    served.host().check(served.image.all());
    assert_eq!(served.origin.bytes(), fetched + "other".len() as u64);
    let after = api(&served.server, "/data/versions");
    assert_eq!([&after[1]["created"], &after[1]["replaced"]], dates);
    assert_eq!(discovered(&served.server), ["data"]);
}

#[test]
fn a_version_can_be_named_wherever_a_dataset_can() {
    let (origin, server) = serve("");
    let old = format!("data@{}", grow(&origin, &server, "second"));
    assert_eq!(over_fabric(&server, "ls", &old, 0).stdout(), "first\n");
    assert_eq!(cat(&server, &format!("{old}/first")), "1");
    let bench = over_fabric(&server, "bench --duration 50ms", &old, 0);
    assert_has(&bench.stdout(), &[&old.replace('@', ":")]);
    run(&server, &format!("status --escaped {old}"));
    refused(&server, &format!("dataset refresh {old}"), 2, &["@VERSION"]);

    let current = format!("dataset remove data@{}", versions(&server, "data")[0]);
    refused(&server, &current, 1, &["is the current version"]);
    for bad in ["data@", "data@12ab", "data@.."] {
        refused(&server, &format!("dataset remove {bad}"), 2, &["32 hex"]);
        assert_has(&over_fabric(&server, "ls", bad, 2).stderr(), &["32 hex"]);
    }
    run(&server, &format!("dataset remove {old}"));
    assert_has(
        &over_fabric(&server, "ls", &old, 1).stderr(),
        &["no version"],
    );
    refused(
        &server,
        &format!("dataset remove {old}"),
        1,
        &["no version"],
    );
    assert_eq!(manifests(&server, "data").len(), 1);
}

#[test]
fn an_unchanged_or_failed_listing_keeps_the_current_version() {
    let (origin, server) = serve("");
    let before = versions(&server, "data");
    assert_has(&run(&server, "dataset refresh data"), &["Unchanged"]);

    origin.put("second", "2");
    origin.inject(|_| Some(Fault::Error(403, "AccessDenied")));
    refused(
        &server,
        "dataset refresh data",
        1,
        &["keeps version", "cannot list"],
    );
    assert_has(&run(&server, "status"), &["not refreshed"]);
    origin.inject(|_| None);
    assert_eq!(cat(&server, "data/first"), "1");
    assert_eq!(versions(&server, "data"), before);
    assert_eq!(manifests(&server, "data").len(), 1);

    run(&server, "dataset refresh data");
    assert_eq!(server.dataset("data").error, None);
}

#[test]
fn a_source_that_changes_back_gets_its_old_version_back() {
    let (origin, mut server) = serve("");
    let first = grow(&origin, &server, "second");
    origin.delete("second");
    assert_eq!(json(&server, "dataset refresh data")["version"], first);
    server.restart(Signal::KILL);
    let all = versions(&server, "data");
    assert_eq!((all.len(), &all[0]), (2, &first));
    assert_eq!(over_fabric(&server, "ls", "data", 0).stdout(), "first\n");
}

#[test]
fn a_refresh_sees_what_was_written_before_it_even_if_a_listing_runs() {
    let (origin, server) = serve("");
    let stale = crate::mock_s3::listing("", None);
    origin.inject_next([Fault::Reply(200, stale)]);
    origin.hang(true);
    let mut early = Process::spawn(&mut command(&server, "dataset refresh data"));
    wait_for("a listing", || (listings(&origin) == 2).then_some(()));
    origin.put("second", "2");
    let mut late = Process::spawn(&mut command(&server, "dataset refresh data"));
    std::thread::sleep(std::time::Duration::from_millis(300));
    origin.hang(false);
    assert!(early.wait().success() && late.wait().success());
    assert_has(&early.stdout(), &[" 0 files"]);
    assert_has(&late.stdout(), &[" 2 files"]);
}

#[test]
fn a_schedule_refreshes_and_goes_on_after_a_failure() {
    let (origin, server) = serve("refresh = '1s'");
    origin.inject(|_| Some(Fault::Error(403, "AccessDenied")));
    wait_for("a failure", || server.dataset("data").error);
    origin.put("second", "2");
    origin.inject(|_| None);
    wait_for("a refresh", || {
        (server.dataset("data").files == 2).then_some(())
    });
    assert_eq!(versions(&server, "data").len(), 2);
}

#[test]
fn a_restart_keeps_the_schedule() {
    let (origin, mut server) = serve("refresh = '1h'");
    let next = |server: &Server| api(server, "")[0]["next_listing"].clone();
    assert!(next(&server).is_string());
    server.restart(Signal::KILL);
    assert_eq!(listings(&origin), 1);

    // As if the node had been down for years.
    assert!(server.process.stop(Signal::TERM).success());
    let path = server.home().join("state/datasets/data.json");
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["listed"] = 1.into();
    fs::write(path, record.to_string()).unwrap();
    server.start_again(&[]);
    server.process.logged("data is unchanged");
}

#[test]
fn old_versions_expire_but_not_while_a_host_has_them() {
    let (origin, mut server) = serve("retention = '0s'");
    let held = versions(&server, "data").remove(0);
    let _host = connect(&server, &held);
    grow(&origin, &server, "second");
    let expire_another = |server: &mut Server, key| {
        let idle = replace_and_expire(&origin, server, key);
        let left = versions(server, "data");
        assert!(left.contains(&held) && !left.contains(&idle));
    };
    expire_another(&mut server, "third");

    // Its host has yet to reconnect, and so has any that the current version had.
    server.restart(Signal::KILL);
    let was_current = grow(&origin, &server, "more");
    expire_another(&mut server, "fourth");
    let hosts = [&held, &was_current].map(|version| connect(&server, version));
    expire_another(&mut server, "fifth");

    drop(hosts);
    wait_for("expiry", || {
        (manifests(&server, "data").len() == 1).then_some(())
    });
    over_fabric(&server, "ls", &format!("data@{held}"), 1);
    assert_eq!(cat(&server, "data/fifth"), "fifth");
}

#[test]
fn a_version_in_use_over_nfs_outlasts_its_last_nvme_host() {
    let (origin, mut server) = serve("retention = '0s'\n[nfs]");
    let held = versions(&server, "data").remove(0);
    let host = connect(&server, &held);
    let mut client = Client::mount(&server, "reader");
    let file = client.find("datasets/data/first").unwrap();
    client.open(&file, READ, 0).unwrap();
    grow(&origin, &server, "second");
    replace_and_expire(&origin, &mut server, "third");

    drop(host);
    wait_for("the host to leave", || {
        server.status().hosts.is_empty().then_some(())
    });
    for key in ["fourth", "fifth"] {
        replace_and_expire(&origin, &mut server, key);
    }
    assert!(versions(&server, "data").contains(&held));
}

#[test]
fn a_connected_version_is_removed_only_by_force() {
    let (origin, server) = serve("");
    let old = grow(&origin, &server, "second");
    let host = connect(&server, &old);
    for name in ["data", &format!("data@{old}")] {
        let remove = format!("dataset remove {name}");
        refused(&server, &remove, 1, &["127.0.0.1:", "--force"]);
    }
    assert_eq!(discovered(&server), ["data"]);
    host.namespace(1).unwrap();

    let removed = json(&server, &format!("dataset remove data@{old} --force"));
    assert_eq!(removed["hosts"], 1);
    over_fabric(&server, "ls", &format!("data@{old}"), 1);
    wait_for("the host to be cut off", || host.namespace(1).err());
    assert_eq!(cat(&server, "data/second"), "second");
}

#[test]
fn a_damaged_manifest_costs_only_its_own_version() {
    let (origin, mut server) = serve("");
    let damaged = grow(&origin, &server, "second");
    let sound = grow(&origin, &server, "third");
    let mut paths = manifests(&server, "data").into_iter();
    let path = paths.find(|path| path.to_string_lossy().contains(&damaged));
    fs::write(path.unwrap(), "lost").unwrap();
    server.restart(Signal::KILL);
    assert_eq!(cat(&server, &format!("data@{sound}/second")), "second");
    assert_has(&run(&server, "dataset versions data"), &["is damaged"]);
    run(&server, &format!("dataset remove data@{damaged}"));
    assert_eq!(manifests(&server, "data").len(), 2);
}
