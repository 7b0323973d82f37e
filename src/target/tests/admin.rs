//! Identify and log pages.

use super::*;
use crate::nvme::identify::{Controller, Namespace, cns, parse_namespace_list};
use crate::nvme::log;

fn namespace_uuid(nqn: &str, nsid: u32) -> String {
    crate::nvme::format_uuid(subsystem::uuid_bytes(nqn, nsid))
}

#[test]
fn identifiers_never_change() {
    let mut admin = enabled(&target(), NQN);
    let controller =
        Controller::read_from_bytes(&admin.identify(cns::CONTROLLER, 0).unwrap()).unwrap();
    assert_eq!(controller.mn.get(), Some("Forebay"));
    assert_eq!(
        (controller.sn.get().unwrap(), &*namespace_uuid(NQN, 1)),
        (
            "d3b74b79f42922593dfb",
            "bd5e9324-9a2a-8541-9536-57e6940813e2"
        )
    );
    assert_ne!(namespace_uuid(NQN, 1), namespace_uuid(NQN, 2));
    let descriptors = admin.identify(cns::DESCRIPTORS, 2).unwrap();
    assert_eq!(descriptors[..4], [3, 16, 0, 0]);
    assert_eq!(
        crate::nvme::format_uuid(descriptors[4..20].try_into().unwrap()),
        namespace_uuid(NQN, 2)
    );
}

#[test]
fn the_controller_passes_the_checks_of_linux() {
    let mut admin = enabled(&target(), NQN);
    let id = Controller::read_from_bytes(&admin.identify(cns::CONTROLLER, 0).unwrap()).unwrap();
    assert_eq!(
        (id.cntlid.get(), id.subnqn.get(), id.mdts),
        (1, Some(NQN), 8)
    );
    assert_eq!(id.crdt, [10, 100, 1800]);
    assert!(id.kas != 0 && id.maxcmd != 0 && id.ioccsz >= 4 && id.iorcsz >= 1);
    assert!(id.mnan != 0 && id.mnan <= id.nn);

    let len = 16 + id.nanagrpid.get() * 32 + id.mnan.get() * 4;
    let ana = admin.log(log::ANA, 0, len.into()).unwrap();
    assert_eq!(ana[8], 2);
    let (second, nsids) = log::AnaGroup::read_from_prefix(&ana[16 + 36..]).unwrap();
    assert_eq!(
        (second.id.get(), second.state, nsids),
        (2, 1, &[2, 0, 0, 0][..])
    );
}

#[test]
fn namespaces_are_listed_as_shared_and_write_protected() {
    let target = target();
    let (mut admin, _other) = (enabled(&target, NQN), enabled(&target, NQN));
    let namespace =
        Namespace::read_from_bytes(&admin.identify(cns::NAMESPACE, 2).unwrap()).unwrap();
    assert_eq!(
        (namespace.nsze.get(), namespace.format().block_shift),
        (BLOCKS[1], 12)
    );
    assert_eq!(
        (namespace.nmic, namespace.nsattr, namespace.anagrpid.get()),
        (1, 1, 2)
    );
    assert_eq!(
        admin.identify(cns::NAMESPACE, 3),
        Err(Status::INVALID_NAMESPACE)
    );
    for (after, expected) in [(0, &[1, 2][..]), (1, &[2]), (9, &[])] {
        let list = admin.identify(cns::ACTIVE_NAMESPACES, after).unwrap();
        assert_eq!(parse_namespace_list(&list).collect::<Vec<_>>(), expected);
    }
    assert_eq!(
        admin.identify(cns::CONTROLLERS, 0).unwrap()[..8],
        [2, 0, 1, 0, 2, 0, 0, 0]
    );
}

#[test]
fn exactly_the_advertised_logs_can_be_read() {
    for (nqn, count) in [(NQN, 7), (crate::nvme::fabrics::DISCOVERY_NQN, 2)] {
        let mut admin = enabled(&target(), nqn);
        let supported = admin.log(log::SUPPORTED, 0, 1024).unwrap();
        let readable = (0..=255).filter(|&id| {
            let readable = admin.log(id, 0, 4096).is_ok();
            assert_eq!(readable, supported[usize::from(id) * 4] == 1);
            readable
        });
        assert_eq!(readable.count(), count);
    }
}

#[test]
fn log_offsets_and_lengths_are_bounded() {
    let mut admin = enabled(&target(), NQN);
    assert_eq!(
        admin.log(log::EFFECTS, 1024 + 8, 8),
        Ok(vec![1, 0, 0, 0, 0, 0, 0, 0])
    );
    for (offset, len) in [
        (2, 4),
        (516, 4),
        (u64::MAX - 3, 4),
        (0, 1 << 20),
        (0, 1 << 34),
    ] {
        assert_eq!(
            admin.log(log::HEALTH, offset, len),
            Err(Status::INVALID_FIELD)
        );
    }
}
