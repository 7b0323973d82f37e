//! Commands on I/O queues, and their completions.

use super::*;
use crate::nvme::admin::{HostBehavior, feature};
use crate::nvme::{ALL_NAMESPACES, io};

#[test]
fn reads_are_checked_against_namespace_size_and_buffer() {
    let (_admin, mut queue) = connected(&target());
    let mut read = |nsid, block, blocks, len| queue.ask(Command::read(nsid, block, blocks), len);
    assert_eq!(
        read(1, 999, 1, 4096),
        Action::Read {
            namespace: 0,
            block: 999,
            blocks: 1
        }
    );
    assert_eq!(
        read(2, 4 << 32, 256, 1 << 20),
        Action::Read {
            namespace: 1,
            block: 4 << 32,
            blocks: 256
        }
    );
    assert_eq!(read(1, 999, 2, 8192), Status::LBA_OUT_OF_RANGE.into());
    assert_eq!(read(1, u64::MAX, 1, 4096), Status::LBA_OUT_OF_RANGE.into());
    assert_eq!(read(1, 0, 257, 257 * 4096), Status::INVALID_FIELD.into());
    assert_eq!(read(1, 0, 2, 4096), Status::SGL_LENGTH_INVALID.into());
    for nsid in [0, 3, ALL_NAMESPACES] {
        assert_eq!(read(nsid, 0, 1, 4096), Status::INVALID_NAMESPACE.into());
    }
    assert_eq!(
        queue.send(Command::read(1, 0, 1), &[0; 4096]).status,
        Status::SGL_TYPE_INVALID
    );
    assert_eq!(queue.namespaces()[1].blocks(), BLOCKS[1]);
}

#[test]
fn writes_are_refused_without_asking_for_their_data() {
    let (mut admin, mut queue) = connected(&target());
    for opcode in [
        io::WRITE,
        io::WRITE_ZEROES,
        io::WRITE_UNCORRECTABLE,
        io::DATASET_MANAGEMENT,
        io::COPY,
    ] {
        assert_eq!(
            queue.ask(Command::on_blocks(opcode, 1, 0, 1), 4096),
            Status::WRITE_PROTECTED.into()
        );
    }
    assert_eq!(
        admin.run(Command::new(0x80, 1, [0; 6])),
        Err(Status::WRITE_PROTECTED)
    );
    assert_eq!(
        admin.set(feature::WRITE_PROTECTION, 0),
        Err(Status::FEATURE_NOT_CHANGEABLE)
    );
    assert_eq!(queue.run(Command::new(io::FLUSH, 1, [0; 6])), Ok(0));
    assert_eq!(
        queue.run(Command::new(io::FLUSH, ALL_NAMESPACES, [0; 6])),
        Ok(0)
    );
    assert_eq!(
        queue.run(Command::new(0x55, 1, [0; 6])),
        Err(Status::INVALID_OPCODE)
    );
}

#[test]
fn the_head_pointer_goes_round_unless_flow_control_is_off() {
    let target = target();
    let (_admin, mut queue) = connected(&target);
    assert!(queue.flow_control());
    for count in 1..70 {
        let completion = queue.complete(count, Outcome::SUCCESS);
        assert_eq!((completion.cid(), completion.sq_id.get()), (count, 1));
        assert_eq!(completion.sq_head, count % 32);
    }
    let mut request = Request::new(NQN, 1, 2);
    request.0.attributes = Connect::DISABLE_FLOW_CONTROL;
    request.0.sq_size = 1023.into();
    let mut queue = request.connect(&target);
    assert_eq!((queue.flow_control(), queue.depth()), (false, 1024));
    assert_eq!(queue.complete(0, Outcome::SUCCESS).sq_head, 0xffff);
}

#[test]
fn retry_delays_go_only_to_hosts_that_asked_for_them() {
    let (mut admin, mut queue) = connected(&target());
    let delayed = Status::INTERNAL_ERROR.with_retry_delay(3);
    assert_eq!(
        queue.complete(0, delayed.into()).status(),
        Status::INTERNAL_ERROR
    );
    let set = Admin::set_feature(feature::HOST_BEHAVIOR, 0);
    let behavior = HostBehavior {
        advanced_retry: 1,
        ..HostBehavior::default()
    };
    assert_eq!(
        admin.send(set.command(0), behavior.as_bytes()),
        Outcome::SUCCESS
    );
    assert_eq!(queue.complete(0, delayed.into()).status(), delayed);
    let get = Admin::GetFeatures {
        feature: feature::HOST_BEHAVIOR,
        select: 0,
    };
    assert_eq!(
        admin.fetch(get.command(0), 512).unwrap(),
        behavior.as_bytes()
    );
}
