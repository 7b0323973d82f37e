//! The discovery log, and subsystems that come and go.

use super::*;
use crate::nvme::admin::{event, feature};
use crate::nvme::fabrics::DISCOVERY_NQN;
use crate::nvme::log::{self, DiscoveryEntry, DiscoveryHeader};

fn add_ports(target: &Target, addresses: &[&str]) {
    for address in addresses {
        target.add_port(Port {
            transport: Transport::Tcp,
            address: address.parse().unwrap(),
        });
    }
}

fn entries(admin: &mut QueuePair) -> Vec<DiscoveryEntry> {
    let header =
        DiscoveryHeader::read_from_bytes(&admin.log(log::DISCOVERY, 0, 1024).unwrap()).unwrap();
    let pages = (1..=header.entries.get())
        .map(|index| admin.log(log::DISCOVERY, index * 1024, 1024).unwrap());
    pages
        .map(|page| DiscoveryEntry::read_from_bytes(&page).unwrap())
        .collect()
}

#[test]
fn hosts_are_told_only_of_addresses_that_they_can_reach() {
    let target = target();
    add_ports(
        &target,
        &["0.0.0.0:1", "[::]:2", "127.0.0.1:3", "192.0.2.1:1"],
    );
    for (local, peer, expected) in [
        ("192.0.2.1:1", "192.0.2.9:9", "192.0.2.1 1"),
        (
            "127.0.0.1:3",
            "127.0.0.1:9",
            "127.0.0.1 1, 127.0.0.1 3, 192.0.2.1 1",
        ),
        (
            "[2001:db8::1]:2",
            "[2001:db8::9]:9",
            "2001:db8::1 2, 192.0.2.1 1",
        ),
        (
            "[::ffff:192.0.2.1]:2",
            "[::ffff:192.0.2.9]:9",
            "192.0.2.1 1, 192.0.2.1 2",
        ),
    ] {
        let mut admin = QueuePair::new(target.clone(), link(local, peer), at(0));
        Request::admin(DISCOVERY_NQN).send(&mut admin);
        admin.configure(Configuration::ENABLED);
        let show = |entry: &DiscoveryEntry| {
            format!(
                "{} {}",
                entry.address.get().unwrap(),
                entry.service.get().unwrap()
            )
        };
        assert_eq!(
            entries(&mut admin)
                .iter()
                .map(show)
                .collect::<Vec<_>>()
                .join(", "),
            expected
        );
    }
}

#[test]
fn a_new_version_replaces_the_old_in_the_log_and_both_connect() {
    let target = target();
    add_ports(&target, &["192.0.2.1:4420"]);
    target.publish(subsystem("other", "nqn.other"));
    target.publish(subsystem("data", "nqn.newer"));
    let entries = entries(&mut enabled(&target, DISCOVERY_NQN));
    let nqns: Vec<_> = entries.iter().filter_map(|entry| entry.nqn.get()).collect();
    assert_eq!(nqns, ["nqn.other", "nqn.newer"]);
    enabled(&target, NQN);
    enabled(&target, "nqn.newer");
}

#[test]
fn a_change_is_reported_once_until_the_log_is_read() {
    let target = target();
    let mut admin = enabled(&target, DISCOVERY_NQN);
    admin
        .set(feature::ASYNC_EVENTS, event::DISCOVERY_NOTICES)
        .unwrap();
    let request = Admin::AsyncEventRequest.command(0);
    for cid in 0..4 {
        assert_eq!(admin.ask(request.with_cid(cid), 0), Action::Hold);
    }
    assert_eq!(admin.run(request), Err(Status::EVENT_LIMIT_EXCEEDED));
    assert_eq!(admin.next_event(), None);
    for cid in 0..2 {
        target.publish(subsystem("data", "nqn.second"));
        let completion = admin.next_event().unwrap();
        assert_eq!(
            (completion.cid(), completion.result.get()),
            (cid, 0x70_f002)
        );
        target.publish(subsystem("data", "nqn.third"));
        assert_eq!(admin.next_event(), None);
        entries(&mut admin);
        assert_eq!(admin.next_event(), None);
    }
}

fn listed(target: &Arc<Target>) -> Vec<String> {
    let entries = entries(&mut enabled(target, DISCOVERY_NQN));
    let nqns = entries.iter().filter_map(|entry| entry.nqn.get());
    nqns.map(String::from).collect()
}

#[test]
fn only_a_change_to_the_log_moves_its_generation() {
    let target = target();
    add_ports(&target, &["192.0.2.1:4420"]);
    let before = target.generation();
    target.publish(subsystem("data", NQN));
    target.publish_unlisted(subsystem("data", "nqn.old"));
    drop(enabled(&target, "nqn.old"));
    target.withdraw(&["nqn.old"], false).unwrap();
    assert_eq!(target.generation(), before);
    assert_eq!(listed(&target), [NQN]);

    target.publish_unlisted(subsystem("data", "nqn.old"));
    target.withdraw(&[NQN], false).unwrap();
    assert_eq!(target.generation(), before + 1);
    assert!(listed(&target).is_empty());
}

#[test]
fn a_subsystem_in_use_goes_only_by_force_and_its_host_is_told() {
    let target = target();
    target.publish(subsystem("other", "nqn.other"));
    let mut admin = enabled(&target, NQN);
    (admin.set(feature::ASYNC_EVENTS, event::NAMESPACE_NOTICES)).unwrap();
    admin.ask(Admin::AsyncEventRequest.command(0), 0);
    let refused = target.withdraw(&["nqn.other", NQN], false).unwrap_err();
    assert_eq!(refused.0, target.hosts());
    assert_eq!(admin.next_event(), None);
    drop(enabled(&target, "nqn.other"));

    target.withdraw(&[NQN], true).unwrap();
    assert_eq!(admin.next_event().unwrap().result.get(), 0x04_0002);
    assert_eq!(admin.log(log::CHANGED_NAMESPACES, 0, 4).unwrap()[0], 1);
    let now = at(0);
    assert_eq!(admin.check(now), Ok(()));
    let later = now + crate::target::limits::WITHDRAWAL_GRACE;
    assert_eq!(admin.check(later), Err(Closed::Withdrawn));

    // The same NQN again, with a controller that has the old one's ID.
    target.publish(subsystem("data", NQN));
    let _newer = enabled(&target, NQN);
    drop(admin);
    assert_eq!(target.host_counts()[NQN], 1);
}

#[test]
fn any_part_of_a_large_clusters_log_can_be_read() {
    let target = Arc::new(Target::new());
    add_ports(&target, &["192.0.2.200:4420"]);
    for number in 0..1000 {
        target.publish(Subsystem {
            hosts: (number == 0).then(Arc::default),
            ..subsystem(&format!("d{number}"), &format!("nqn.{number}"))
        });
    }
    let port = |node: u8| Port {
        transport: Transport::Tcp,
        address: ([192, 0, 2, node], 4420).into(),
    };
    let ports = Vec::from_iter((1..=128).map(|node| (u16::from(node) << 8, port(node))));
    let before = target.generation();
    target.set_cluster_ports(ports.clone());
    target.set_cluster_ports(ports);
    assert_eq!(target.generation(), before + 1);

    let mut admin = enabled(&target, DISCOVERY_NQN);
    let mut read = |offset, len| admin.log(log::DISCOVERY, offset, len);
    let count = 999 * 128;
    assert_eq!(read(8, 8).unwrap(), u64::to_le_bytes(count));
    for (index, nqn, node) in [(1, "nqn.1", 1), (130, "nqn.2", 2), (count, "nqn.999", 128)] {
        let entry = DiscoveryEntry::read_from_bytes(&read(index * 1024, 1024).unwrap()).unwrap();
        assert_eq!(
            (entry.nqn.get(), entry.port_id.get()),
            (Some(nqn), node << 8)
        );
        assert_eq!(entry.address.get().unwrap(), format!("192.0.2.{node}"));
    }
    let (last, end) = (read((count - 1) * 1024, 4096).unwrap(), (count + 1) * 1024);
    assert_eq!(
        read((count - 1) * 1024 + 516, 2000).unwrap(),
        last[516..2516]
    );
    assert_eq!(read(end, 2048).unwrap(), last[2048..]);
    assert_eq!(read(end + 4, 4), Err(Status::INVALID_FIELD));
}
