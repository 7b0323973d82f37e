//! Several `forebay serve` processes with one catalog: owners, discovery, reports and drains.

mod drain;
mod members;

use std::fs;
use std::net::SocketAddr;

use forebay::internals::initiator::{Controller, Data, Options, Queue};
use forebay::internals::node::{ClusterStatus, MemberState};
use forebay::internals::nvme::admin::{Admin, LogRequest, event, feature};
use forebay::internals::nvme::fabrics::DISCOVERY_NQN;
use forebay::internals::nvme::log::{self, DiscoveryEntry, DiscoveryHeader};
use rustix::process::{Pid, kill_process};
use tempfile::TempDir;
use zerocopy::FromBytes;

use crate::process::{
    Process, Server, Signal, assert_has, forebay, scratch, wait_for, write_config,
};
use crate::served::patient;

const NAMES: [&str; 3] = ["a", "b", "c"];
const SHARDS: usize = 8;
const ANA_CHANGED: u64 = 0x0c_0302;
const HOST: &str = "nqn.2014-08.org.example:reader";

/// Nodes that serve the dataset `imagenet`, whose shards' owners among a, b and c are b c a b a c b a.
struct Cluster {
    nodes: Vec<Server>,
    home: TempDir,
}

fn contents(file: usize) -> String {
    format!("file {file}\n").repeat(3000)
}

impl Cluster {
    fn start(size: usize) -> Self {
        let home = scratch();
        for directory in ["source", "catalog"] {
            fs::create_dir(home.path().join(directory)).unwrap();
        }
        for file in 0..32 {
            fs::write(home.path().join(format!("source/{file}")), contents(file)).unwrap();
        }
        let mut cluster = Self {
            nodes: Vec::new(),
            home,
        };
        // The ports are not known until the nodes run.
        let all = Vec::from_iter(0..size);
        let nodes = all.iter().map(|&at| cluster.settings(at, &all));
        cluster.nodes = nodes.map(|settings| Server::spawn(&settings)).collect();
        for at in 0..size {
            cluster.nodes[at].wait_until_ready();
            cluster.write_members(at, &all);
            cluster.hang_up(at);
        }
        for at in 0..size {
            cluster.until(at, "all to agree", |status| {
                let mut members = status.members.iter().zip(&cluster.nodes);
                members.all(|(it, node)| {
                    it.state == MemberState::Serving && !it.disagrees && it.address == node.tcp
                })
            });
        }
        cluster
    }

    fn settings(&self, node: usize, members: &[usize]) -> String {
        let member = |&at: &usize| {
            let unknown = SocketAddr::from(([127, 0, 0, 1], at as u16 + 1));
            let address = self.nodes.get(at).map_or(unknown, |it| it.tcp);
            format!("{} = '{address}'", NAMES[at])
        };
        let members = Vec::from_iter(members.iter().map(member)).join(", ");
        let (home, node) = (self.home.path().display(), NAMES[node]);
        format!(
            "memory = '160MiB'\n\
             [dataset.imagenet]\nsource = 'file://{home}/source'\nshards = {SHARDS}\n\
             preload = ['*']\n\
             [cluster]\ncatalog = 'file://{home}/catalog'\nnode = '{node}'\nnodes = {{ {members} }}\n"
        )
    }

    fn write_members(&mut self, node: usize, members: &[usize]) {
        self.nodes[node].settings = self.settings(node, members);
        self.write(node, &self.nodes[node].settings);
    }

    fn write(&self, node: usize, settings: &str) {
        let any = "127.0.0.1:0".parse().unwrap();
        write_config(self.nodes[node].home(), settings, any, any);
    }

    fn hang_up(&self, node: usize) {
        let pid = Pid::from_raw(self.nodes[node].process.pid() as i32).unwrap();
        kill_process(pid, Signal::HUP).unwrap();
    }

    #[track_caller]
    fn until(&self, node: usize, what: &str, test: impl Fn(&ClusterStatus) -> bool) {
        let status = || self.nodes[node].status().cluster;
        wait_for(what, || status().filter(&test));
    }

    fn connect(&self, node: usize) -> Host {
        Host::connect(&self.nodes[node], &self.nodes[0].dataset("imagenet").nqn)
    }
}

/// Repeats a command until it ends with `code` and says `text`, since on a stalled machine a member
/// may look silent for a while.
#[track_caller]
fn eventually(server: &Server, words: &str, code: i32, text: &str) {
    wait_for(text, || {
        let mut process = spawn(server, words);
        let has_code = process.wait().code() == Some(code);
        (has_code && (process.stdout() + &process.stderr()).contains(text)).then_some(())
    });
}

/// Runs a command against a node, with its token.
#[track_caller]
fn command(server: &Server, words: &str, code: i32) -> Process {
    let mut process = spawn(server, words);
    assert_eq!(process.wait().code(), Some(code), "{words}");
    process
}

fn spawn(server: &Server, words: &str) -> Process {
    Process::spawn(&mut crate::live::command(server, words))
}

/// One controller, which reads a log only when it is told to.
struct Host {
    controller: Controller,
    _queue: Option<Queue>,
}

impl Host {
    fn connect(server: &Server, nqn: &str) -> Self {
        let options = Options {
            host_nqn: Some(HOST.into()),
            ..patient()
        };
        let address = server.tcp.to_string().parse().unwrap();
        let controller = Controller::connect(&address, nqn, &options).unwrap();
        let enable = Admin::SetFeatures {
            feature: feature::ASYNC_EVENTS,
            save: false,
            value: event::ANA_NOTICES | event::DISCOVERY_NOTICES,
        };
        (controller.admin().execute(enable.command(0), Data::None)).unwrap();
        Self {
            _queue: (nqn != DISCOVERY_NQN).then(|| controller.queue(1, 4096).unwrap()),
            controller,
        }
    }

    fn log(&self, log: u8, offset: u64, len: usize) -> Vec<u8> {
        let request = Admin::GetLogPage(LogRequest {
            log,
            offset,
            len: len as u64,
            ..LogRequest::default()
        });
        let mut admin = self.controller.admin();
        let completion = admin.execute(request.command(0), Data::In(len)).unwrap();
        assert!(completion.status().is_success());
        admin.buffer(0)[..len].to_vec()
    }

    /// A digit for each namespace: 1 is optimized, 2 non-optimized and 3 inaccessible.
    fn states(&self) -> String {
        let page = self.log(log::ANA, 0, 16 + (1 + SHARDS) * 36);
        let groups = page[16..].chunks(36).take(page[8].into());
        groups.map(|group| group[16].to_string()).collect()
    }

    /// The ports in the discovery log, each with its ID.
    fn ports(&self) -> Vec<(u16, u16)> {
        let record = |index: u64| self.log(log::DISCOVERY, index * 1024, 1024);
        let header = DiscoveryHeader::read_from_bytes(&record(0)).unwrap();
        let entries = (1..=header.entries.get()).map(|index| {
            let entry = DiscoveryEntry::read_from_bytes(&record(index)).unwrap();
            let port = entry.service.get().unwrap().parse().unwrap();
            (port, entry.port_id.get())
        });
        entries.collect()
    }

    fn event(&self) -> u64 {
        let request = Admin::AsyncEventRequest.command(0);
        (self.controller.admin().submit(1, request, Data::None)).unwrap();
        wait_for("an event", || {
            let mut admin = self.controller.admin();
            admin.exchange().unwrap();
            admin.poll().map(|done| done.completion.result.get())
        })
    }
}
