//! A catalog that is away, lost, damaged or unfit.

use std::time::{Duration, Instant};

use forebay::internals::initiator::Controller;
use serde_json::json;

use super::*;
use crate::mock_s3::Fault;

#[test]
fn only_a_node_with_saved_state_serves_while_the_catalog_is_away() {
    let rig = Rig::new();
    let [mut a] = rig.start(["a"]);
    let (image, ids) = (survey(&a), standing(&a).controller_ids);
    a.process.stop(Signal::KILL);
    let away = rig.home.path().join("away");
    fs::rename(rig.path(""), &away).unwrap();

    a.start_again(&[]);
    check(&a, &image);
    assert_eq!(standing(&a).controller_ids, ids);
    assert_has(&run(&a, "status"), &["cannot reach the catalog"]);
    refused(&a, "dataset refresh data", 1, &["keeps version", "catalog"]);
    let mut b = Server::spawn(&rig.settings("b"));
    b.process.logged("waits for controller IDs");
    assert_eq!(b.get("/readyz").0, 503);
    assert_eq!(listings(&rig.origin), 1);

    fs::rename(away, rig.home.path().join("catalog")).unwrap();
    b.wait_until_ready();
    check(&b, &image);
    wait_for("the errors to clear", || {
        (standing(&a).error.is_none() && a.dataset(DATASET).error.is_none()).then_some(())
    });
}

#[test]
fn a_node_starts_while_the_catalog_is_silent_and_fills_it_again_once_it_is_lost() {
    let mut rig = Rig::new();
    let [mut a] = rig.start(["a"]);
    let image = survey(&a);
    a.process.stop(Signal::KILL);

    // The same state, as if its catalog had always been in this store.
    let (store, directory) = (MockS3::start(), rig.catalog.clone());
    store.hang(true);
    rig.catalog = in_bucket(&store.endpoint());
    let path = a.home().join("state").join(CLAIMS);
    let saved = fs::read(&path).unwrap();
    let mut held: Value = serde_json::from_slice(&saved).unwrap();
    held["catalog"] = "s3://bucket/ops/".into();
    fs::write(&path, held.to_string()).unwrap();
    a.settings = rig.settings("a");
    a.start_again(&[]);
    check(&a, &image);
    assert_has(&standing(&a).error.unwrap(), &["no answer came"]);
    a.process.stop(Signal::KILL);

    rig.catalog = directory;
    fs::write(path, saved).unwrap();
    fs::remove_dir_all(rig.path("")).unwrap();
    fs::create_dir(rig.path("")).unwrap();
    rig.origin.put("added", "new");
    a.settings = rig.settings("a");
    a.start_again(&[]);
    a.process.logged("INFO gave data@");
    let [b] = rig.start(["b"]);
    check(&b, &image);
    assert_eq!((current(&b), listings(&rig.origin)), (current(&a), 1));
}

/// With this retention, a node listens for 13 s after its start or an outage before anything expires.
#[test]
fn an_idle_version_does_not_expire_as_soon_as_an_outage_ends() {
    let rig = Rig {
        dataset: "retention = '1s'",
        ..Rig::new()
    };
    let [a] = rig.start(["a"]);
    let (old, away) = (current(&a).unwrap(), rig.home.path().join("away"));
    let is_stored = || rig.document(ENTRY)["versions"].get(&old).is_some();
    rig.grow(&a, "new");
    fs::rename(rig.path(""), &away).unwrap();
    wait_for("the outage to show", || standing(&a).error);
    std::thread::sleep(Duration::from_secs(10));

    let back = Instant::now();
    fs::rename(away, rig.home.path().join("catalog")).unwrap();
    wait_for("the expiry", || (!is_stored()).then_some(()));
    let waited = back.elapsed();
    assert!(waited > Duration::from_secs(8), "{waited:?}");
}

/// Ways to spoil a document, each with what the error must say. `change` makes it unsound.
fn spoiled(sound: &Value, change: impl Fn(&mut Value)) -> Vec<(Vec<u8>, &'static str)> {
    let text = sound.to_string();
    let (mut newer, mut unsound) = (sound.clone(), sound.clone());
    newer["format"] = 2.into();
    change(&mut unsound);
    vec![
        (Vec::new(), "damaged (EOF while parsing a value"),
        (newer.to_string().into(), "newer Forebay"),
        (
            text[..text.len() - 1].into(),
            "damaged (EOF while parsing an object",
        ),
        (b"\x1b[2J\xff".into(), "damaged (expected value"),
        ((text + &" ".repeat(8 << 20)).into(), "larger than"),
        (b"{\"format\": 1}".into(), "missing field"),
        (unsound.to_string().into(), "no node would write"),
    ]
}

#[test]
fn a_bad_entry_is_named_and_left_alone_and_is_written_again_once_it_is_deleted() {
    let rig = Rig::new();
    let [a] = rig.start(["a"]);
    let (image, version) = (survey(&a), current(&a).unwrap());
    let escape = |it: &mut Value| it["versions"][&version]["upload"]["id"] = "../../x".into();
    for (bytes, words) in spoiled(&rig.document(ENTRY), escape) {
        rig.replace(ENTRY, &bytes);
        refused(&a, "dataset refresh data", 1, &[ENTRY, words]);
        check(&a, &image);
        assert!(fs::read(rig.path(ENTRY)).unwrap() == bytes);
    }
    rig.replace(ENTRY, json!({"format": 2}).to_string());
    let mut refused = Server::spawn(&rig.settings("b"));
    assert_eq!(refused.process.wait().code(), Some(1));
    assert_has(&refused.process.stderr(), &[ENTRY, "upgrade this node"]);

    fs::remove_file(rig.path(ENTRY)).unwrap();
    run(&a, "dataset refresh data");
    let [c] = rig.start(["c"]);
    check(&c, &image);
}

#[test]
fn bad_claims_are_named_and_take_nothing_from_a_node() {
    let rig = Rig::new();
    let nodes = rig.start(["a", "b"]);
    let ids = || nodes.each_ref().map(|it| standing(it).controller_ids);
    let (image, before) = (survey(&nodes[0]), ids());
    let collide = |it: &mut Value| it["nodes"]["a"] = it["nodes"]["b"].clone();
    for (bytes, words) in spoiled(&rig.document(CLAIMS), collide) {
        rig.replace(CLAIMS, bytes);
        let is_named = |error: &String| error.contains(CLAIMS) && error.contains(words);
        wait_for(words, || standing(&nodes[0]).error.filter(is_named));
        check(&nodes[0], &image);
    }
    fs::remove_file(rig.path(CLAIMS)).unwrap();
    wait_for("both claims", || {
        let is_back = |it| standing(it).error.is_none() && rig.path(CLAIMS).exists();
        (nodes.iter().all(is_back) && rig.document(CLAIMS)["nodes"].as_object()?.len() == 2)
            .then_some(())
    });
    assert_eq!(ids(), before);
}

#[test]
fn a_damaged_listing_is_never_served_and_is_stored_again() {
    let rig = Rig::new();
    let long = vec!["n".repeat(200); 4].join("/");
    (0..1300).for_each(|number| rig.origin.put(format!("{long}/{number}"), ""));
    let [mut a] = rig.start(["a"]);
    let (nqn, version) = (a.dataset(DATASET).nqn, current(&a).unwrap());
    let spoil = |number: u8, change: fn(&mut Vec<u8>)| {
        let upload = &rig.document(ENTRY)["versions"][&version]["upload"];
        let key = format!("datasets/data/{}.{number}", upload["id"].as_str().unwrap());
        let mut bytes = fs::read(rig.path(&key)).unwrap();
        change(&mut bytes);
        rig.replace(&key, bytes);
    };
    let listed = listings(&rig.origin);
    for (number, change, words) in [
        (0, (|it| it[9] ^= 1) as fn(&mut Vec<u8>), "checksum"),
        (0, |it| it.fill(0xff), "too long"),
        (1, |it| it.truncate(10), "missing or cut"),
        (1, |it| it.resize(8 << 20, 0), "missing or cut"),
    ] {
        spoil(number, change);
        let [b] = rig.start(["b"]);
        assert_has(&b.process.stderr(), &["is damaged", words]);
        assert_eq!(b.dataset(DATASET).nqn, nqn);
    }
    assert_eq!(listings(&rig.origin), listed);

    // With no node that has it, only a new listing helps.
    a.process.stop(Signal::KILL);
    spoil(0, |it| it[9] ^= 1);
    let mut c = Server::spawn(&rig.settings("c"));
    c.process.logged("forebay dataset refresh");
    assert!(Controller::connect(&c.tcp.into(), &nqn, &patient()).is_err());
    run(&c, "dataset refresh data");
    assert_eq!(c.dataset(DATASET).nqn, nqn);
}

#[test]
fn the_catalog_cannot_be_added_as_a_dataset() {
    let rig = Rig::new();
    let [a] = rig.start(["a"]);
    let words = format!("dataset add inner {}", rig.home.path().display());
    refused(&a, &words, 2, &["overlaps the cluster's catalog"]);
}

#[test]
fn a_store_that_ignores_conditions_is_refused() {
    let store = MockS3::start();
    store.inject(|request| (request.method == "PUT").then(|| Fault::Reply(200, String::new())));
    let rig = Rig {
        catalog: in_bucket(&store.endpoint()),
        ..Rig::new()
    };
    let mut node = Server::spawn(&rig.settings("a"));
    assert_eq!(node.process.wait().code(), Some(1));
    assert_has(&node.process.stderr(), &["ignores If-None-Match"]);
    assert_eq!(listings(&rig.origin), 0);
}
