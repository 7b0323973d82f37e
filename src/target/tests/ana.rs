//! ANA states, drains, and the rest that a member of a cluster tells hosts.

use std::collections::HashSet;

use super::*;
use crate::nvme::admin::{event, feature};
use crate::nvme::log::{self, AnaGroup, AnaHeader};

const SHARDED: &str = "nqn.2026-12.dev.forebay:imagenet:1";

fn members(node: &str, names: &str) -> Members {
    Members {
        node: node.into(),
        names: names.split(' ').map(String::from).collect(),
    }
}

fn with_namespaces(nqn: &str, count: usize) -> Subsystem {
    let blank = |_| Arc::new(Blank(8)) as Arc<dyn Volume>;
    Subsystem {
        namespaces: (0..count).map(blank).collect(),
        ..subsystem("imagenet", nqn)
    }
}

/// A member of a, b and c that serves eight shards, whose owners are b c a b a c b a.
fn member(node: &str) -> Arc<Target> {
    let target = Arc::new(Target::new());
    target.set_members(members(node, "a b c"));
    target.publish(with_namespaces(SHARDED, 9));
    target
}

/// An admin queue that has asked for events.
fn listening(target: &Arc<Target>) -> QueuePair {
    let mut admin = enabled(target, SHARDED);
    let notices = event::ANA_NOTICES | event::NAMESPACE_NOTICES;
    admin.set(feature::ASYNC_EVENTS, notices).unwrap();
    for _ in 0..4 {
        admin.ask(Admin::AsyncEventRequest.command(0), 0);
    }
    admin
}

/// The log's change count, and a digit for each group's state and for its change count.
fn read(admin: &mut QueuePair) -> (u64, String, String) {
    let page = admin.log(log::ANA, 0, 16 + 9 * 36).unwrap();
    let (header, rest) = AnaHeader::read_from_prefix(&page).unwrap();
    let groups = rest.chunks(36).take(header.groups.get().into());
    let groups = groups.map(|bytes| AnaGroup::read_from_prefix(bytes).unwrap().0);
    let digits = groups.map(|it| (it.state.to_string(), it.changes.to_string()));
    let (states, changes) = digits.unzip();
    (header.changes.get(), states, changes)
}

fn states(admin: &mut QueuePair) -> String {
    read(admin).1
}

fn event(admin: &mut QueuePair) -> Option<u64> {
    admin.next_event().map(|it| it.result.get())
}

#[test]
fn a_shard_is_optimized_on_its_owner_and_metadata_on_every_member() {
    for (node, sharded, whole) in [
        ("a", "122121221", "2"),
        ("b", "112212212", "1"),
        ("c", "121222122", "2"),
        ("d", "222222222", "2"),
    ] {
        let target = member(node);
        target.publish_unlisted(with_namespaces("nqn.whole", 1));
        assert_eq!(states(&mut enabled(&target, SHARDED)), sharded);
        assert_eq!(states(&mut enabled(&target, "nqn.whole")), whole);
    }
}

#[test]
fn a_change_of_states_is_counted_and_reported_once_until_the_log_is_read() {
    let target = member("a");
    let mut admin = listening(&target);
    assert_eq!(read(&mut admin), (0, "122121221".into(), "1".repeat(9)));
    target.set_members(members("a", "c b a"));
    assert_eq!(event(&mut admin), None);

    target.set_members(members("a", "a"));
    assert_eq!(event(&mut admin), Some(0x0c_0302));
    target.set_members(members("a", "b"));
    assert_eq!(event(&mut admin), None);
    let peek = LogRequest {
        log: log::ANA,
        len: 16,
        retain_event: true,
        ..LogRequest::default()
    };
    admin.fetch(Admin::GetLogPage(peek).command(0), 16).unwrap();
    target.set_members(members("a", "a b c"));
    assert_eq!(event(&mut admin), None);
    assert_eq!(read(&mut admin), (3, "122121221".into(), "3".repeat(9)));
    assert_eq!(event(&mut admin), None);

    target.set_members(members("a", "a"));
    assert_eq!(event(&mut admin), Some(0x0c_0302));
    // A host that ignores the ANA log still hears that its disk has gone.
    target.withdraw(&[SHARDED], true).unwrap();
    assert_eq!(event(&mut admin), Some(0x04_0002));
}

#[test]
fn a_change_before_events_are_enabled_is_reported_after() {
    let target = member("a");
    let mut admin = enabled(&target, SHARDED);
    read(&mut admin);
    target.set_members(members("a", "a"));
    admin.ask(Admin::AsyncEventRequest.command(0), 0);
    assert_eq!(event(&mut admin), None);
    (admin.set(feature::ASYNC_EVENTS, event::ANA_NOTICES)).unwrap();
    assert_eq!(event(&mut admin), Some(0x0c_0302));
}

#[test]
fn a_drain_dismisses_a_host_only_while_it_can_read_elsewhere() {
    let (a, b) = (member("a"), member("b"));
    let mut admin = listening(&a);
    let mut io = Request::new(SHARDED, 1, 1).connect(&a);
    read(&mut admin);
    let review = |seconds| {
        let keys = HashSet::from_iter(b.path_keys());
        a.dismiss(Dismissed::WithPaths(&keys), at(seconds));
    };
    let departure = || a.departures()[0].1;
    let _other = enabled(&b, SHARDED);
    review(0);
    assert_eq!((event(&mut admin), departure()), (None, Departure::Kept));

    let other_io = Request::new(SHARDED, 1, 1).connect(&b);
    review(1);
    assert_eq!(event(&mut admin), Some(0x0c_0302));
    admin.log(log::ANA, 0, 16).unwrap();
    assert_eq!(departure(), Departure::Asked);
    assert_eq!(states(&mut admin), "333333333");
    assert_eq!(departure(), Departure::Gone);
    let late = Command::new(crate::nvme::io::READ, 2, [0; 6]);
    assert!(matches!(io.ask(late, 4096), Action::Read { .. }));

    drop(other_io);
    review(60);
    assert_eq!(event(&mut admin), Some(0x0c_0302));
    assert_eq!(states(&mut admin), "122121221");
    a.dismiss(Dismissed::Everybody, at(61));
    assert_eq!(states(&mut admin), "333333333");
    a.dismiss(Dismissed::Nobody, at(62));
    assert_eq!(states(&mut admin), "122121221");
    assert_eq!(states(&mut enabled(&a, SHARDED)), "122121221");
}

#[test]
fn machines_that_share_a_host_nqn_have_paths_of_their_own() {
    let keys = |peer| {
        let target = member("a");
        let queue = || QueuePair::new(target.clone(), link("192.0.2.1:4420", peer), at(0));
        let (mut admin, mut io) = (queue(), queue());
        Request::admin(SHARDED).send(&mut admin);
        admin.configure(Configuration::ENABLED);
        Request::new(SHARDED, 1, 1).send(&mut io);
        target.path_keys()
    };
    assert_eq!(keys("192.0.2.9:1"), keys("[::ffff:192.0.2.9]:2"));
    assert_ne!(keys("192.0.2.9:1"), keys("192.0.2.8:1"));
}

#[test]
fn a_host_that_comes_during_a_drain_is_served_if_it_goes_nowhere_else() {
    let (target, nowhere) = (member("a"), HashSet::new());
    target.dismiss(Dismissed::WithPaths(&nowhere), at(0));
    let mut admin = listening(&target);
    target.dismiss(Dismissed::WithPaths(&nowhere), at(1));
    assert_eq!(states(&mut admin), "333333333");
    target.dismiss(Dismissed::WithPaths(&nowhere), at(60));
    assert_eq!(event(&mut admin), Some(0x0c_0302));
    assert_eq!(states(&mut admin), "122121221");
}

#[test]
fn controllers_take_their_ids_from_the_range_that_is_set() {
    let target = target();
    target.set_controller_ids(700..=700);
    let mut first = unconnected(&target);
    assert_eq!(Request::admin(NQN).send(&mut first).result, 700);
    let second = Request::admin(NQN).send(&mut unconnected(&target));
    assert_eq!(second.status, Status::CONNECT_CONTROLLER_BUSY);
    let discovery = Request::admin(crate::nvme::fabrics::DISCOVERY_NQN);
    assert_eq!(discovery.send(&mut unconnected(&target)).result, 1);
}

#[test]
fn a_version_that_may_yet_come_is_not_refused_for_good() {
    let target = target();
    let status = |nqn| Request::admin(nqn).send(&mut unconnected(&target)).status;
    target.set_catching_up("nqn.2026-12.dev.forebay:imagenet:", true);
    assert!(status(SHARDED).is_retryable());
    assert_eq!(status("nqn.other"), Status::CONNECT_INVALID_PARAMETERS);
    target.set_catching_up("nqn.2026-12.dev.forebay:imagenet:", false);
    assert_eq!(status(SHARDED), Status::CONNECT_INVALID_PARAMETERS);
}
