//! Tries paths from user space, all at once, before the kernel is given them.
//!
//! The kernel connects one path at a time, under a lock that the whole machine shares. It would
//! spend minutes on a node that hangs, and report every refusal as an I/O error.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use super::stop::{self, Stopped};
use super::{Request, Version, plan};
use crate::dataset::MAX_DEVICES;
use crate::initiator::{Access, Address, Controller, Error, Options, crowd};
use crate::nvme::fabrics::Transport;

const STEP: Duration = Duration::from_millis(100);
/// Nodes take up a new version within about a second of each other.
const LAG: Duration = Duration::from_secs(3);
const LAG_PAUSE: Duration = Duration::from_millis(500);
/// The I/O queues of a version, over all its paths. Each is a connection that moves a few GB/s.
const QUEUES: usize = 64;
const LEAST_QUEUES: usize = 2;
/// A node grants no more than this.
pub const MOST_QUEUES: usize = 16;

/// One path to a subsystem.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub transport: Transport,
    pub address: SocketAddr,
}

impl Route {
    /// One for each IP address of its name.
    pub(super) fn all(address: &Address) -> impl Iterator<Item = Self> {
        let transport = address.transport;
        let resolved = address.resolve().into_iter().flatten();
        resolved.map(move |address| Self { transport, address })
    }

    pub(super) fn to_address(self) -> Address {
        Address::from(self.address).over(self.transport)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_address().fmt(f)
    }
}

/// A path that is worth connecting.
#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub route: Route,
    /// How many of the namespaces that hold objects it is optimized for, and how many there are.
    owned: (usize, usize),
}

impl Answer {
    /// Its I/O queues as one of this many paths, unless it should have all that it can get.
    ///
    /// The owner of most of a dataset carries most of its reads, however many nodes stand by.
    pub(super) fn queues(&self, paths: usize) -> Option<u16> {
        let (owned, all) = self.owned;
        let queues = (QUEUES / paths.max(1)).max(QUEUES * owned / all.max(1));
        (queues < MOST_QUEUES).then_some(queues.max(LEAST_QUEUES) as u16)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Target(Error),
    #[error("the node is drained")]
    Drained,
    #[error("it does not have the version's namespaces")]
    Foreign,
}

pub struct Survey {
    /// RDMA comes first, as Linux reads through the first path unless it is told otherwise.
    pub answers: Vec<Answer>,
    /// In the order of the addresses.
    pub failures: Vec<(Address, Failure)>,
    /// The version's namespaces, if any node serves it.
    pub disks: Option<u32>,
}

/// What a node says of each of a version's namespaces. Empty if they are not a dataset's.
type Account = (Route, Vec<Access>);

/// Once one node has answered, the others have as long as a keep-alive would give them.
/// For a version that `is_current`, a node that lacks it gets a moment to load it.
pub fn survey(
    request: &Request,
    version: &Version,
    addresses: &[Address],
    is_current: bool,
) -> Result<Survey, Stopped> {
    plan::prepare(addresses);
    let (patience, lag) = (request.tuning.keep_alive, LAG * u32::from(is_current));
    let (sender, replies) = mpsc::channel();
    for (number, address) in addresses.iter().enumerate() {
        let (address, nqn, host) = (address.clone(), version.nqn(), request.host.clone());
        crowd::ask(&sender, number, move || probe(&address, &nqn, &host, lag));
    }
    drop(sender);
    let mut accounts = Vec::from_iter(addresses.iter().map(|_| Err(Error::Timeout(patience))));
    let mut answered: Option<Instant> = None;
    loop {
        stop::check()?;
        match replies.recv_timeout(STEP) {
            Ok((number, account)) => {
                if account.as_ref().is_ok_and(|(_, states)| serves(states)) {
                    answered.get_or_insert_with(Instant::now);
                }
                accounts[number] = account;
            }
            Err(RecvTimeoutError::Timeout) if answered.is_none_or(|it| it.elapsed() < patience) => {
            }
            Err(_) => return Ok(judge(addresses, accounts)),
        }
    }
}

fn probe(address: &Address, nqn: &str, host: &Options, lag: Duration) -> Result<Account, Error> {
    let start = Instant::now();
    let is_loading = |error: &Error| error.is_busy() || matches!(error, Error::NoSubsystem(_));
    let controller = loop {
        match Controller::connect(address, nqn, host) {
            Err(error) if is_loading(&error) && start.elapsed() < lag => thread::sleep(LAG_PAUSE),
            result => break result?,
        }
    };
    let route = Route::all(&controller.peer()).next();
    let (ids, log) = (controller.namespace_ids()?, controller.access()?);
    let count = ids.len() as u32;
    let is_dataset = count <= 1 + MAX_DEVICES && ids.iter().copied().eq(1..=count);
    let states = ids.iter().filter(|_| is_dataset).map(|&id| log.of(id));
    Ok((route.ok_or(Error::Closed)?, states.collect()))
}

fn serves(states: &[Access]) -> bool {
    states.iter().any(|&it| it != Access::Inaccessible)
}

fn judge(addresses: &[Address], accounts: Vec<Result<Account, Error>>) -> Survey {
    let serving = accounts.iter().flatten().find(|(_, states)| serves(states));
    let disks = serving.map(|(_, states)| states.len());
    let (mut answers, mut failures, mut untried) = (Vec::new(), Vec::new(), Vec::new());
    for (address, account) in addresses.iter().cloned().zip(accounts) {
        match account {
            Ok((_, states)) if states.is_empty() || disks.is_some_and(|it| it != states.len()) => {
                failures.push((address, Failure::Foreign));
            }
            Ok((_, states)) if !serves(&states) => failures.push((address, Failure::Drained)),
            Ok((route, states)) => {
                // Namespace 1 holds only metadata, if there are others.
                let data = &states[usize::from(states.len() > 1)..];
                let owned = data.iter().filter(|&&it| it == Access::Optimized).count();
                let owned = (owned, data.len());
                answers.push(Answer { route, owned });
            }
            Err(error @ Error::Unsupported(_)) if address.transport == Transport::Rdma => {
                untried.push((address, error));
            }
            Err(error) => failures.push((address, Failure::Target(error))),
        }
    }
    // This build or machine may lack RDMA in user space, which the kernel does not need. It is left
    // to try such a path, which takes it seconds at worst, unless the node has failed over TCP.
    let is_at = |it: &Answer, route: Route| it.route.address.ip() == route.address.ip();
    for (address, error) in untried {
        let route = Route::all(&address).next();
        let twin = route.and_then(|route| answers.iter().find(|it| is_at(it, route)).copied());
        let failed = failures.iter().flat_map(|(it, _)| Route::all(it));
        let failed = Vec::from_iter(failed.map(|it| it.address.ip()));
        match route.filter(|it| twin.is_some() || !failed.contains(&it.address.ip())) {
            Some(route) if disks.is_some() => {
                let owned = twin.map_or((0, 1), |it| it.owned);
                answers.push(Answer { route, owned });
            }
            _ => failures.push((address, Failure::Target(error))),
        }
    }
    failures.sort_by_key(|(address, _)| addresses.iter().position(|it| it == address));
    answers.sort_by_key(|it| it.route.transport != Transport::Rdma);
    // A name and an IP address may be the same path.
    let mut seen = HashSet::new();
    answers.retain(|it| seen.insert((it.route.transport as u8, it.route.address)));
    Survey {
        answers,
        failures,
        disks: disks.map(|it| it as u32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_nodes_share_the_queues_and_a_sole_owner_keeps_its_own() {
        let route = Route::all(&"127.0.0.1".parse().unwrap()).next().unwrap();
        let queues = |owned, paths| Answer { route, owned }.queues(paths);
        assert_eq!(queues((8, 32), 4), None);
        assert_eq!(queues((4, 32), 8), Some(8));
        assert_eq!(queues((1, 128), 128), Some(2));
        assert_eq!(queues((1, 1), 64), None);
        assert_eq!(queues((0, 1), 64), Some(2));
    }
}
