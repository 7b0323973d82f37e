//! A controller's life: Connect, enabling, timers, resets and shutdown.

use super::*;
use crate::nvme::admin::feature;
use crate::nvme::fabrics::DISCOVERY_NQN;
use crate::nvme::register;

fn status(admin: &mut QueuePair) -> u64 {
    admin
        .run(
            Fabrics::PropertyGet {
                offset: register::CSTS,
                wide: false,
            }
            .command(),
        )
        .unwrap()
}

#[test]
fn a_refused_connect_points_at_the_wrong_parameter() {
    let target = target();
    let _admin = enabled(&target, NQN);
    type Change = fn(&mut Request);
    let cases: [(Change, u64); 11] = [
        (|request| request.0.sq_size = 0.into(), 44),
        (|request| request.0.sq_size = 1024.into(), 44),
        (|request| request.0.queue = 17.into(), 42),
        (
            |request| request.1.subsystem_nqn = Text::nqn(DISCOVERY_NQN),
            42,
        ),
        (|request| request.1.host_id = [1; 16], 0x1_0000),
        (|request| request.1.controller = 2.into(), 0x1_0010),
        (|request| request.0.queue = 0.into(), 0x1_0010),
        (
            |request| request.1.subsystem_nqn = Text::nqn("nqn.other"),
            0x1_0100,
        ),
        (
            |request| request.1.host_nqn = Text::nqn("nqn.other"),
            0x1_0200,
        ),
        (|request| *request = named("nqn.\x1b[2J"), 0x1_0200),
        (|request| *request = named(&"n".repeat(224)), 0x1_0200),
    ];
    fn named(host: &str) -> Request {
        let mut request = Request::admin(NQN);
        request.1.host_nqn = Text::nqn(host);
        request
    }
    let mut queue = unconnected(&target);
    for (change, result) in cases {
        let mut request = Request::new(NQN, 1, 1);
        change(&mut request);
        assert_eq!(
            request.send(&mut queue),
            Outcome {
                status: Status::CONNECT_INVALID_PARAMETERS,
                result
            }
        );
    }
    assert_eq!(
        Request::new(NQN, 1, 1).send(&mut queue).status,
        Status::SUCCESS
    );
}

#[test]
fn a_host_that_gives_no_name_is_served() {
    let mut request = Request::admin(NQN);
    request.1.host_nqn = Text::nqn("");
    let outcome = request.send(&mut unconnected(&target()));
    assert_eq!(outcome.status, Status::SUCCESS);
}

#[test]
fn commands_out_of_order_are_refused() {
    let (target, early) = (target(), Status::COMMAND_SEQUENCE_ERROR);
    assert_eq!(unconnected(&target).run(Command::read(1, 0, 1)), Err(early));
    let mut admin = Request::admin(NQN).connect(&target);
    assert_eq!(Request::admin(NQN).send(&mut admin).status, early);
    assert_eq!(admin.identify(1, 0), Err(early));
    let io = Request::new(NQN, 1, 1);
    assert_eq!(io.send(&mut unconnected(&target)).status, early);
    admin.configure(Configuration::ENABLED);
    let first = io.connect(&target);
    assert_eq!(io.send(&mut unconnected(&target)).status, early);
    assert_eq!(admin.set(feature::NUMBER_OF_QUEUES, 0), Err(early));
    drop(first);
    io.connect(&target);
}

#[test]
fn connect_data_outside_the_capsule_is_asked_for() {
    let Request(connect, data) = Request::admin(NQN);
    let command = Fabrics::Connect(connect).command();
    let mut queue = unconnected(&target());
    assert_eq!(
        queue.ask(command, 1 << 20),
        Status::SGL_LENGTH_INVALID.into()
    );
    assert_eq!(queue.ask(command, 1024), Action::NeedData(1024));
    let command = command.with_sgl(Sgl::new(Sgl::TRANSPORT, 1024));
    assert_eq!(
        queue.execute(&command, data.as_bytes(), at(0)),
        Action::success(1_u16)
    );
}

#[test]
fn queues_and_controllers_stay_within_their_limits() {
    let limits = Limits {
        io_queues: 2.try_into().unwrap(),
        controllers: 2,
        controller_ids: 10..=12,
    };
    let target = target_with(limits);
    let connect = || {
        let mut queue = unconnected(&target);
        (Request::admin(NQN).send(&mut queue), queue)
    };
    let ((first, mut admin), second) = (connect(), connect());
    assert_eq!((first.result, second.0.result), (10, 11));
    assert_eq!(connect().0.status, Status::CONNECT_CONTROLLER_BUSY);
    drop(second);
    assert_eq!(connect().0.result, 12);
    assert_eq!(connect().0.result, 11);

    admin.configure(Configuration::ENABLED);
    assert_eq!(
        admin.set(feature::NUMBER_OF_QUEUES, u32::MAX),
        Err(Status::INVALID_FIELD)
    );
    assert_eq!(
        admin.set(feature::NUMBER_OF_QUEUES, 0x00ff_00ff),
        Ok(0x0001_0001)
    );
}

#[test]
fn slow_and_silent_hosts_are_closed() {
    let target = target();
    let mut queue = unconnected(&target);
    assert_eq!(
        (queue.check(at(9)), queue.check(at(10))),
        (Ok(()), Err(Closed::NeverConnected))
    );
    let mut admin = Request::admin(NQN).connect(&target);
    assert_eq!(
        (admin.check(at(9)), admin.check(at(10))),
        (Ok(()), Err(Closed::NeverEnabled))
    );

    admin.configure(Configuration::ENABLED);
    admin.execute(&Admin::KeepAlive.command(0), &[], at(4));
    assert_eq!(
        (admin.check(at(10)), admin.check(at(11))),
        (Ok(()), Err(Closed::KeepAliveExpired))
    );

    let mut discovery = enabled(&target, DISCOVERY_NQN);
    for queue in [&mut admin, &mut discovery] {
        queue.set(feature::KEEP_ALIVE_TIMER, 0).unwrap();
    }
    assert_eq!(admin.check(at(1 << 20)), Ok(()));
    assert_eq!(discovery.check(at(120)), Err(Closed::KeepAliveExpired));
}

#[test]
fn a_reset_ends_io_queues_and_frees_their_ids() {
    let target = target();
    let (mut admin, mut old) = connected(&target);
    assert_eq!((status(&mut admin), old.check(at(1))), (1, Ok(())));
    admin.configure(Configuration(0));
    assert_eq!((status(&mut admin), admin.check(at(60))), (0, Ok(())));
    admin.configure(Configuration::ENABLED);
    let mut new = Request::new(NQN, 1, 1).connect(&target);
    assert_eq!(
        (old.check(at(1)), new.check(at(1))),
        (Err(Closed::Reset), Ok(()))
    );
    drop(old);
    assert_eq!(target.hosts()[0].io_queues, 1);
}

#[test]
fn a_shutdown_completes_and_leaves_the_admin_queue_to_say_so() {
    let (mut admin, mut io) = connected(&target());
    admin.configure(Configuration::SHUT_DOWN);
    assert_eq!((status(&mut admin), admin.check(at(60))), (0b1001, Ok(())));
    assert_eq!(io.check(at(0)), Err(Closed::ShutDown));
    assert_eq!(admin.check(at(120)), Err(Closed::ShutDown));
}

#[test]
fn an_unsupported_configuration_is_fatal() {
    let mut admin = Request::admin(NQN).connect(&target());
    admin.configure(Configuration(Configuration::ENABLED.0 | 1 << 7));
    assert_eq!(status(&mut admin), 0b10);
}

#[test]
fn a_controller_goes_with_its_admin_queue() {
    let target = target();
    let (admin, mut io) = connected(&target);
    let peer = "192.0.2.9:5000".parse().unwrap();
    assert_eq!(
        target.hosts(),
        [Host {
            host_nqn: HOST.into(),
            subsystem_nqn: NQN.into(),
            peer,
            io_queues: 1,
            authenticated: false
        }]
    );
    drop(admin);
    assert_eq!(target.hosts(), []);
    assert_eq!(io.check(at(0)), Err(Closed::AdminQueueGone));
}
