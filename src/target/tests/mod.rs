//! Tests of the controller model, and a host made of function calls to run them with.

mod admin;
mod ana;
mod discovery;
mod io;
mod life;

use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::limits::Limits;
use super::*;
use crate::cache::{ObjectIndex, Run, Volume};
use crate::nvme::admin::{Admin, LogRequest};
use crate::nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Fabrics};
use crate::nvme::register::Configuration;
use crate::nvme::{Command, Sgl, Status, Text};
use crate::origin::Body;

const NQN: &str = "nqn.2026-12.dev.forebay:data:1";
const HOST: &str = "nqn.2014-08.org.example:host";
/// The sizes of namespaces 1 and 2.
const BLOCKS: [u64; 2] = [1000, 5 << 32];

struct Blank(u64);

impl Volume for Blank {
    fn dataset(&self) -> &str {
        "test"
    }

    fn blocks(&self) -> u64 {
        self.0
    }
    fn locate(&self, _: u64) -> Run {
        unreachable!("the model reads nothing")
    }
    fn is_local(&self, _: ObjectIndex) -> bool {
        unreachable!("the model reads nothing")
    }
    fn fetch(&self, _: ObjectIndex, _: Range<u64>, _: Instant) -> Body {
        unreachable!("the model reads nothing")
    }
}

fn at(seconds: u64) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_secs(seconds)
}

fn subsystem(name: &str, nqn: &str) -> Subsystem {
    let namespaces = BLOCKS
        .map(|blocks| Arc::new(Blank(blocks)) as Arc<dyn Volume>)
        .into();
    Subsystem {
        nqn: nqn.into(),
        name: name.into(),
        namespaces,
        hosts: None,
    }
}

fn target_with(limits: Limits) -> Arc<Target> {
    let target = Target::with_limits(limits);
    target.publish(subsystem("data", NQN));
    Arc::new(target)
}

fn target() -> Arc<Target> {
    target_with(Limits::default())
}

fn link(local: &str, peer: &str) -> Link {
    Link {
        transport: Transport::Tcp,
        local: local.parse().unwrap(),
        peer: peer.parse().unwrap(),
    }
}

fn unconnected(target: &Arc<Target>) -> QueuePair {
    QueuePair::new(
        target.clone(),
        link("192.0.2.1:4420", "192.0.2.9:5000"),
        at(0),
    )
}

/// A Connect command and its data.
#[derive(Clone, Copy)]
struct Request(Connect, ConnectData);

impl Request {
    fn new(nqn: &str, controller: u16, queue: u16) -> Self {
        Self(
            Connect {
                queue: queue.into(),
                sq_size: 31.into(),
                keep_alive_ms: 5000.into(),
                ..Connect::default()
            },
            ConnectData {
                controller: controller.into(),
                subsystem_nqn: Text::nqn(nqn),
                host_nqn: Text::nqn(HOST),
                ..ConnectData::default()
            },
        )
    }

    fn admin(nqn: &str) -> Self {
        Self::new(nqn, ANY_CONTROLLER, 0)
    }

    fn send(&self, queue: &mut QueuePair) -> Outcome {
        queue.send(Fabrics::Connect(self.0).command(), self.1.as_bytes())
    }

    fn connect(&self, target: &Arc<Target>) -> QueuePair {
        let mut queue = unconnected(target);
        assert_eq!(self.send(&mut queue).status, Status::SUCCESS);
        queue
    }
}

fn enabled(target: &Arc<Target>, nqn: &str) -> QueuePair {
    let mut admin = Request::admin(nqn).connect(target);
    admin.configure(Configuration::ENABLED);
    admin
}

/// The admin queue and first I/O queue of a target's first controller.
fn connected(target: &Arc<Target>) -> (QueuePair, QueuePair) {
    (
        enabled(target, NQN),
        Request::new(NQN, 1, 1).connect(target),
    )
}

impl QueuePair {
    fn send(&mut self, command: Command, data: &[u8]) -> Outcome {
        match self.execute(
            &command.with_sgl(Sgl::new(Sgl::IN_CAPSULE, data.len() as u32)),
            data,
            at(0),
        ) {
            Action::Complete(outcome) => outcome,
            action => panic!("{action:?}"),
        }
    }

    fn run(&mut self, command: Command) -> Result<u64, Status> {
        let Outcome { status, result } = self.send(command, &[]);
        if status.is_success() {
            Ok(result)
        } else {
            Err(status)
        }
    }

    fn ask(&mut self, command: Command, len: u32) -> Action {
        self.execute(&command.with_sgl(Sgl::new(Sgl::TRANSPORT, len)), &[], at(0))
    }

    fn fetch(&mut self, command: Command, len: u32) -> Result<Vec<u8>, Status> {
        match self.ask(command, len) {
            Action::Data(data) => Ok(data),
            Action::Complete(outcome) => Err(outcome.status),
            action => panic!("{action:?}"),
        }
    }

    fn configure(&mut self, configuration: Configuration) {
        self.run(Fabrics::configure(configuration).command())
            .unwrap();
    }

    fn set(&mut self, feature: u8, value: u32) -> Result<u64, Status> {
        self.run(Admin::set_feature(feature, value).command(1))
    }

    fn identify(&mut self, cns: u8, nsid: u32) -> Result<Vec<u8>, Status> {
        self.fetch(Admin::identify(cns).command(nsid), 4096)
    }

    fn log(&mut self, log: u8, offset: u64, len: u64) -> Result<Vec<u8>, Status> {
        let request = LogRequest {
            log,
            offset,
            len,
            ..LogRequest::default()
        };
        self.fetch(Admin::GetLogPage(request).command(0), len as u32)
    }
}

#[test]
fn random_commands_never_panic_and_get_only_what_they_have_room_for() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (mut reads, mut pages) = (0, 0);
    for _ in 0..200 {
        let target = target();
        let (admin, io) = connected(&target);
        let discovery = enabled(&target, crate::nvme::fabrics::DISCOVERY_NQN);
        let mut queues = [admin, io, discovery, unconnected(&target)];
        for _ in 0..500 {
            let mut word = || match rng.u8(..8) {
                0..4 => 0,
                4 | 5 => rng.u32(..5),
                6 => u32::MAX - rng.u32(..2),
                _ => rng.u32(..) >> rng.u32(..32),
            };
            let (nsid, dwords) = (word(), std::array::from_fn(|_| word()));
            let mut sgl = Sgl::new(Sgl::TRANSPORT, 0);
            sgl.address = u64::from(word()).into();
            sgl.length = rng
                .choice([0, 4, 512, 1024, 4096, u32::MAX])
                .unwrap()
                .into();
            sgl.kind = rng
                .choice([Sgl::TRANSPORT, Sgl::TRANSPORT, Sgl::IN_CAPSULE, 0])
                .unwrap();
            let opcode = rng
                .choice([2, 2, 6, 9, 10, 12, 0x7f, dwords[5] as u8])
                .unwrap();
            let command = Command::new(opcode, nsid, dwords).with_sgl(sgl);
            let data = vec![rng.u8(..); rng.choice([0, 512, 1024]).unwrap()];
            match queues[rng.usize(..4)].execute(&command, &data, at(0)) {
                Action::Read {
                    namespace,
                    block,
                    blocks,
                } => {
                    assert!(block + u64::from(blocks) <= BLOCKS[namespace]);
                    assert_eq!(blocks * 4096, sgl.length.get());
                    reads += 1;
                }
                Action::Data(data) => {
                    assert_eq!(data.len(), sgl.length.get() as usize);
                    pages += 1;
                }
                Action::NeedData(len) => assert!(len <= 1024),
                Action::Complete(_) | Action::Hold => {}
            }
        }
    }
    assert!(reads > 10 && pages > 10, "{reads} reads, {pages} pages");
}
