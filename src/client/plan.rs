//! Asks a node which version to mount, and by which paths. Needs no root, and changes nothing.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};

use super::probe::{self, Answer, Failure};
use super::{Request, Tend, Version, fabric, program, stop};
use crate::initiator::{self, Address, Found};
use crate::nvme::fabrics::Transport;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Which of the paths that a node lists to connect.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Paths {
    /// Every path that answers
    All,
    /// Those over TCP
    Tcp,
    /// Those over RDMA
    Rdma,
    /// Only the addresses given, such as those in a tunnel
    Given,
}

impl Paths {
    pub(super) fn admits(self, transport: Transport) -> bool {
        match (self, transport) {
            (Self::Tcp, Transport::Rdma) | (Self::Rdma, Transport::Tcp) => false,
            (Self::All, Transport::Rdma) => fabric::has_rdma_device(),
            _ => true,
        }
    }
}

pub struct Plan {
    pub version: Version,
    /// Those that answered, the best first. They need not lead to one node.
    pub paths: Vec<Answer>,
    /// Its namespaces are numbered from 1 to this.
    pub disks: u32,
    /// Every address that the node listed, whether or not it answered.
    pub(super) listed: Vec<Address>,
    /// Whether its paths should be looked after while it is mounted.
    pub(super) is_tended: bool,
}

/// No node serves the dataset or the version, which one may yet do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unlisted(String);

impl Plan {
    /// For the given version, or else the current one.
    pub fn make(request: &Request, version: Option<&Version>) -> anyhow::Result<Self> {
        let start = Instant::now();
        loop {
            let error = match Self::attempt(request, version) {
                Ok(plan) => return Ok(plan),
                Err(error) => error,
            };
            let cause = error.downcast_ref::<initiator::Error>();
            let may_pass = cause.is_some_and(|it| it.is_down() || it.is_busy());
            if !(may_pass || error.is::<Unlisted>()) || start.elapsed() >= request.wait {
                return Err(error);
            }
            tracing::debug!("waiting: {error:#}");
            stop::sleep(RETRY_PAUSE)?;
        }
    }

    fn attempt(request: &Request, version: Option<&Version>) -> anyhow::Result<Self> {
        let found = discover(request, &request.addresses)?;
        let current = current(request, &found);
        let is_current = version.is_none_or(|it| current.as_ref().is_ok_and(|other| it == other));
        let version = version.map_or(current, |it| Ok(it.clone()))?;
        let listed = listed(request, &found);
        // The node that answered comes first, and is asked even if it is no path of the right kind.
        let others = request.addresses.iter().filter(|it| **it != found.address);
        let others = wanted(request, others.chain(&listed));
        let mut addresses = vec![found.peer.clone()];
        addresses.extend(others.into_iter().filter(|it| *it != found.peer));

        let survey = probe::survey(request, &version, &addresses, is_current)?;
        let (mut paths, mut failures) = (survey.answers, survey.failures.into_iter());
        let Some(disks) = survey.disks else {
            let (address, dataset) = (&found.address, &request.dataset);
            match failures.next().map(|(_, failure)| failure) {
                Some(Failure::Target(initiator::Error::NoSubsystem(_))) => {
                    bail!(Unlisted(format!(
                        "{address} does not serve {version}; `forebay dataset versions {dataset}` on \
                         that node lists those that it does"
                    )))
                }
                Some(Failure::Target(error)) => return Err(error.into()),
                Some(Failure::Drained) => bail!(Unlisted(format!(
                    "{address} is drained, and no other node serves {version}; see \
                     `forebay status` on that node"
                ))),
                _ => bail!("{version} does not have the namespaces of a dataset"),
            }
        };
        for (address, failure) in failures {
            tracing::warn!("going without the path {address}: {failure}");
        }
        paths.retain(|it| request.paths.admits(it.route.transport));
        ensure!(
            !paths.is_empty(),
            "{} has no path of the kind that was asked for",
            request.addresses
        );
        let may_grow = request.paths != Paths::Given && (disks > 1 || listed.len() > 1);
        Ok(Self {
            is_tended: match request.tuning.tend {
                Tend::Auto => may_grow || request.addresses.len() > 1,
                tend => tend == Tend::Yes,
            },
            version,
            paths,
            disks,
            listed,
        })
    }
}

/// The log of whichever of these nodes first lists the dataset, or else of any.
pub fn discover(request: &Request, addresses: &[Address]) -> anyhow::Result<Found> {
    prepare(addresses);
    let has_it = |found: &Found| found.listings.iter().any(|it| is_ours(request, &it.nqn));
    Ok(Found::among(addresses, &request.host, has_it)?)
}

/// Lets the initiator reach these addresses.
pub fn prepare(addresses: &[Address]) {
    // Only root can load it, and without it the initiator's error says what is missing.
    if addresses.iter().any(|it| it.transport == Transport::Rdma) && fabric::has_rdma_device() {
        let _ = program::load_module("rdma_ucm");
    }
}

fn is_ours(request: &Request, nqn: &str) -> bool {
    Version::from_nqn(nqn).is_some_and(|it| it.dataset() == request.dataset)
}

pub fn current(request: &Request, found: &Found) -> anyhow::Result<Version> {
    let (address, dataset) = (&found.address, &request.dataset);
    let nqns = found.nqns();
    let versions = Vec::from_iter(nqns.iter().filter_map(|it| Version::from_nqn(it)));
    if let Some(version) = versions.iter().find(|it| it.dataset() == dataset) {
        return Ok(version.clone());
    }
    let names: Vec<_> = versions.iter().map(Version::dataset).collect();
    let others = match &names[..] {
        [] => "nothing".into(),
        names => names.join(", "),
    };
    let host = request.host_nqn();
    bail!(Unlisted(format!(
        "{address} has no dataset {dataset:?} for the host {host}; it serves {others}"
    )))
}

/// The dataset's addresses. An old version is not listed, and has those of the current one.
pub fn listed(request: &Request, found: &Found) -> Vec<Address> {
    match request.paths {
        Paths::Given => Vec::new(),
        _ => found.ports(|nqn| is_ours(request, nqn)),
    }
}

/// Those of the right kind, each once.
pub fn wanted<'a>(request: &Request, all: impl IntoIterator<Item = &'a Address>) -> Vec<Address> {
    let mut wanted = Vec::new();
    for address in all {
        if !wanted.contains(address) && request.paths.admits(address.transport) {
            wanted.push(address.clone());
        }
    }
    wanted
}
