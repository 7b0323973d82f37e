//! Hosts that do not follow the protocol, against the controller model and its clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay::internals::auth::{self, Group, Hash, Key, Keys, Names, Suite};
use forebay::internals::config::{Access, HostConfig};
use forebay::internals::nvme::auth::{BUFFER_LEN, Message, Reason, Reply};
use forebay::internals::nvme::fabrics::{ANY_CONTROLLER, Connect, ConnectData, Fabrics};
use forebay::internals::nvme::register::Configuration;
use forebay::internals::nvme::{Command as Nvme, Sgl, Status, Text};
use forebay::internals::target::limits::{KEY_CHECKS, SETUP_TIMEOUT};
use forebay::internals::target::{Action, Closed, Link, QueuePair, Subsystem, Target, Transport};
use zerocopy::IntoBytes;

use super::{Site, nqn};
use crate::process::wait_for;

const ID: u16 = 7;

struct Bench {
    target: Arc<Target>,
    names: Names,
    keys: Keys,
    now: Instant,
    _site: Site,
}

impl Bench {
    fn new() -> Self {
        let bench = Self::with_no_threads();
        bench.target.gate.start().unwrap();
        bench
    }

    fn with_no_threads() -> Self {
        let (site, [host, subsystem]) = (Site::new(), ["a", "data"].map(nqn));
        let hosts = vec![HostConfig {
            name: "a".into(),
            nqn: host.clone(),
            key_file: Some(site.path("a")),
            node_key_file: Some(site.path("node")),
        }];
        let target = Target::new().guarded(&Access {
            hosts,
            ..Access::default()
        });
        target.publish(Subsystem {
            nqn: subsystem.clone(),
            name: "data".into(),
            namespaces: Vec::new(),
            hosts: None,
        });
        Self {
            target: Arc::new(target),
            names: Names { host, subsystem },
            keys: Keys {
                host: Key::read(&site.path("a")).unwrap(),
                node: Key::read(&site.path("node")).ok(),
            },
            now: Instant::now(),
            _site: site,
        }
    }

    /// An I/O queue joins the first controller.
    fn connect(&self, id: u16) -> QueuePair {
        let (transport, local) = (Transport::Tcp, ([127, 0, 0, 1], 4420).into());
        let link = Link {
            transport,
            local,
            peer: local,
        };
        let mut queue = QueuePair::new(self.target.clone(), link, self.now);
        let connect = Connect {
            queue: id.into(),
            sq_size: 31.into(),
            ..Connect::default()
        };
        let data = ConnectData {
            controller: if id == 0 { ANY_CONTROLLER } else { 1 }.into(),
            subsystem_nqn: Text::nqn(&self.names.subsystem),
            host_nqn: Text::nqn(&self.names.host),
            ..ConnectData::default()
        };
        let status = self.run(
            &mut queue,
            Fabrics::Connect(connect).command(),
            data.as_bytes(),
        );
        assert_eq!(status, Status::SUCCESS);
        queue
    }

    fn start(&self, queue: &mut QueuePair, command: Nvme, data: &[u8]) -> Action {
        let command = command.with_sgl(Sgl::new(Sgl::IN_CAPSULE, data.len() as u32));
        queue.execute(&command, data, self.now)
    }

    fn run(&self, queue: &mut QueuePair, command: Nvme, data: &[u8]) -> Status {
        match self.start(queue, command, data) {
            Action::Complete(outcome) => outcome.status,
            Action::Hold => wait_for("the key check", || queue.next_event()).status(),
            action => panic!("{action:?}"),
        }
    }

    fn tell(&self, queue: &mut QueuePair, message: &Message) -> Status {
        let bytes = message.encode(ID);
        self.run(
            queue,
            Fabrics::AuthSend(bytes.len() as u32).command(),
            &bytes,
        )
    }

    fn ask(&self, queue: &mut QueuePair, message: &Message) -> Message {
        assert_eq!(self.tell(queue, message), Status::SUCCESS);
        let (len, command) = (
            BUFFER_LEN as u32,
            Fabrics::AuthReceive(BUFFER_LEN as u32).command(),
        );
        match queue.execute(
            &command.with_sgl(Sgl::new(Sgl::TRANSPORT, len)),
            &[],
            self.now,
        ) {
            Action::Data(bytes) => Message::parse(&bytes).unwrap(),
            action => panic!("{action:?}"),
        }
    }

    /// The right reply to a new challenge, and that challenge.
    fn reply(&self, queue: &mut QueuePair) -> (Reply, Vec<u8>) {
        let Message::Challenge(challenge) = self.ask(queue, &auth::offer()) else {
            panic!("no challenge")
        };
        let (reply, _) = auth::answer((ID, &self.names), &challenge, &self.keys).unwrap();
        (reply, challenge.nonce)
    }

    /// Returns the status of the last step, and calls `between` before each.
    fn prove(&self, queue: &mut QueuePair, between: impl Fn(&mut QueuePair)) -> Status {
        between(queue);
        let (reply, _) = self.reply(queue);
        between(queue);
        let verdict = self.ask(queue, &Message::Reply(reply));
        assert!(matches!(verdict, Message::Success1 { .. }), "{verdict:?}");
        between(queue);
        self.tell(queue, &Message::Success2)
    }

    fn enable(&self, admin: &mut QueuePair) -> Status {
        let set = Fabrics::configure(Configuration::ENABLED);
        self.run(admin, set.command(), &[])
    }
}

#[test]
fn a_queue_does_nothing_and_holds_nothing_until_its_last_step() {
    let bench = Bench::new();
    let mut admin = bench.connect(0);
    let is_locked = |admin: &mut _| {
        assert_eq!(bench.enable(admin), Status::AUTHENTICATION_REQUIRED);
        assert!(bench.target.hosts().is_empty() && bench.target.host_counts().is_empty());
    };
    assert_eq!(bench.prove(&mut admin, is_locked), Status::SUCCESS);
    assert_eq!(bench.enable(&mut admin), Status::SUCCESS);

    let read = |queue: &mut _| bench.run(queue, Nvme::read(1, 0, 1), &[]);
    let is_locked = |queue: &mut _| assert_eq!(read(queue), Status::AUTHENTICATION_REQUIRED);
    let (mut late, mut queue) = (bench.connect(1), bench.connect(1));
    assert_eq!(bench.prove(&mut queue, is_locked), Status::SUCCESS);
    // The subsystem has none, and only a queue that may read is told so.
    assert_eq!(read(&mut queue), Status::INVALID_NAMESPACE);
    assert_eq!(
        bench.prove(&mut late, is_locked),
        Status::COMMAND_SEQUENCE_ERROR
    );
    is_locked(&mut late);
    drop(late);
    assert_eq!(bench.target.hosts()[0].io_queues, 1);
}

#[test]
fn a_bad_reply_fails_and_gets_no_second_try() {
    let bench = Bench::new();
    let (replayed, _) = bench.reply(&mut bench.connect(0));
    type Spoil<'a> = &'a dyn Fn(&mut Reply, Vec<u8>);
    let cases: [(Spoil, Reason); 7] = [
        (&|reply, _| *reply = replayed.clone(), Reason::FAILED),
        (&|reply, _| reply.proof[31] ^= 1, Reason::FAILED),
        (
            &|reply, _| (reply.proof, reply.nonce) = (vec![], None),
            Reason::PAYLOAD,
        ),
        (&|reply, ours| reply.nonce = Some(ours), Reason::PAYLOAD),
        (&|reply, _| reply.public.clear(), Reason::PAYLOAD),
        (
            &|reply, _| reply.public = [&[0; 255][..], &[1]].concat(),
            Reason::PAYLOAD,
        ),
        (&|reply, _| reply.public.fill(0xff), Reason::PAYLOAD),
    ];
    for (spoil, reason) in cases {
        let mut admin = bench.connect(0);
        let (mut reply, nonce) = bench.reply(&mut admin);
        spoil(&mut reply, nonce);
        assert_eq!(
            bench.ask(&mut admin, &Message::Reply(reply)),
            Message::Failure1(reason)
        );
        assert_eq!(
            bench.tell(&mut admin, &auth::offer()),
            Status::COMMAND_SEQUENCE_ERROR
        );
        assert_eq!(bench.enable(&mut admin), Status::AUTHENTICATION_REQUIRED);
        assert_eq!(
            admin.check(bench.now + SETUP_TIMEOUT),
            Err(Closed::KeyRefused)
        );
    }
}

#[test]
fn a_host_cannot_skip_a_step_or_the_key_exchange() {
    let bench = Bench::new();
    let (hashes, groups) = (vec![1], vec![Group::Null as u8]);
    for (message, reason) in [
        (Message::Success2, Reason::SEQUENCE),
        (Message::Negotiate { hashes, groups }, Reason::GROUP),
    ] {
        let mut admin = bench.connect(0);
        assert_eq!(bench.ask(&mut admin, &message), Message::Failure1(reason));
    }
    let mut admin = bench.connect(0);
    bench.reply(&mut admin);
    let skipped = bench.ask(&mut admin, &Message::Success2);
    assert_eq!(skipped, Message::Failure1(Reason::SEQUENCE));

    let suite = |hash, group| Suite { hash, group };
    let chosen = suite(Hash::Sha256, Group::Ffdhe3072).among(&[2, 3], &[5, 4, 1, 0]);
    assert_eq!(chosen, Ok(suite(Hash::Sha512, Group::Ffdhe6144)));
}

#[test]
fn silence_long_messages_and_a_crowd_are_all_bounded() {
    // So whatever is done here is done by the caller, which is a reactor.
    let bench = Bench::with_no_threads();
    let mut silent = bench.connect(0);
    let long = Fabrics::AuthSend(BUFFER_LEN as u32 + 1).command();
    assert_eq!(bench.run(&mut silent, long, &[]), Status::INVALID_FIELD);
    let almost = bench.now + SETUP_TIMEOUT - Duration::from_millis(1);
    assert_eq!(silent.check(almost), Ok(()));
    assert_eq!(
        silent.check(bench.now + SETUP_TIMEOUT),
        Err(Closed::NeverProven)
    );

    let offer = auth::offer().encode(ID);
    let send = Fabrics::AuthSend(offer.len() as u32).command();
    let mut crowd: Vec<_> = (0..KEY_CHECKS).map(|_| bench.connect(0)).collect();
    for admin in &mut crowd {
        assert_eq!(bench.start(admin, send, &offer), Action::Hold);
    }
    let one_more = bench.run(&mut bench.connect(0), send, &offer);
    assert!(one_more.is_retryable(), "{one_more}");

    // One that waits for the node is not timed out, and those that have left cost nothing.
    let mut last = crowd.pop().unwrap();
    drop(crowd);
    assert_eq!(last.check(bench.now + 9 * SETUP_TIMEOUT), Ok(()));
    assert_eq!(last.next_event(), None);
    bench.target.gate.start().unwrap();
    assert!(
        wait_for("its turn", || last.next_event())
            .status()
            .is_success()
    );
}
