//! The cluster as one node sees it. These types are JSON of the API: add, never rename.

use std::net::SocketAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::report::{MemberState, Report};
use crate::dataset::Dataset;
use crate::node::{Node, some_of};

/// In one warning.
const MOST_NAMES: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterStatus {
    /// This node's name. It is not among the members if it has been taken out of the list.
    pub node: String,
    pub catalog: String,
    /// In order of name.
    pub members: Vec<Member>,
    pub catalog_error: Option<String>,
    /// Why the config file, as it stands, was not taken.
    pub config_error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub address: SocketAddr,
    pub state: MemberState,
    /// The age of its last report. This and the next two are None if there is none.
    pub reported_seconds: Option<u64>,
    pub version: Option<String>,
    pub cached_bytes: Option<u64>,
    /// It runs with another list of members than this node has.
    pub disagrees: bool,
    /// Why its report cannot be understood.
    pub error: Option<String>,
}

/// A node's part of one version. A node that stands alone owns all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ownership {
    /// The namespaces that hold objects.
    pub shards: u32,
    pub owned_shards: u32,
    pub owned_bytes: u64,
}

impl ClusterStatus {
    /// What an operator should know, a sentence each.
    pub fn warnings(&self) -> Vec<String> {
        use MemberState::{Silent, Stopped, Unknown};
        let naming = |what: &str, test: fn(&Member) -> bool| {
            let names = self.members.iter().filter(|it| test(it));
            let names = Vec::from_iter(names.map(|it| it.name.clone()));
            (!names.is_empty())
                .then(|| format!("{what}: {}", some_of(names.into_iter(), MOST_NAMES)))
        };
        let is_outside = self.members.iter().all(|it| it.name != self.node);
        let warnings = [
            (self.catalog_error.as_ref()).map(|error| format!("Catalog: {error}")),
            (self.config_error.as_ref()).map(|it| format!("The config file was not taken: {it}")),
            is_outside.then(|| "This node is not in cluster.nodes, so it owns nothing".into()),
            naming("Members that are not reporting", |it| {
                matches!(it.state, Silent | Stopped | Unknown)
            }),
            naming(
                "Members whose cluster.nodes differs, so that shards may be cached twice",
                |it| it.disagrees,
            ),
        ];
        warnings.into_iter().flatten().collect()
    }
}

impl Node {
    pub(in crate::node) fn cluster_status(&self) -> Option<ClusterStatus> {
        let config = self.config.cluster.as_ref()?;
        let trouble = self.catalog_status().and_then(|it| it.error);
        let (own, state, now) = (self.own_report(), self.cluster.state(), Instant::now());
        let members = state.members.iter().map(|(name, &address)| {
            let peer = state.peers.get(name);
            let (standing, heard): (_, Option<(&Report, u64)>) = match peer {
                None => (own.state, Some((&own, 0))),
                Some(peer) => (
                    peer.state(state.reading_period(), now),
                    (peer.heard.as_ref()).map(|it| (&it.report, it.age(now).as_secs())),
                ),
            };
            let is_up = standing.takes_reads() || standing == MemberState::Drained;
            Member {
                name: name.clone(),
                address,
                state: standing,
                reported_seconds: heard.map(|(_, age)| age),
                version: heard.map(|(it, _)| it.release.clone()),
                cached_bytes: heard.map(|(it, _)| it.cached_bytes),
                disagrees: is_up && heard.is_some_and(|(it, _)| it.members != own.members),
                error: peer.and_then(|it| it.error.clone()),
            }
        });
        Some(ClusterStatus {
            node: config.node.clone(),
            catalog: config.catalog.to_string(),
            members: members.collect(),
            catalog_error: (trouble.or_else(|| state.write_error.clone()))
                .or_else(|| state.read_error.clone()),
            config_error: state.config_error.clone(),
        })
    }

    pub(in crate::node) fn ownership(&self, dataset: &Dataset) -> Ownership {
        let owned = self.target.owned(dataset.nqn()).unwrap_or_default();
        let shards = &owned[usize::from(owned.len() > 1)..];
        Ownership {
            shards: shards.len() as u32,
            owned_shards: shards.iter().filter(|&&is_owned| is_owned).count() as u32,
            owned_bytes: dataset.owned_bytes(),
        }
    }
}
