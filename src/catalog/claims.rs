//! Which node has which controller IDs, and which writes to each share's source. Does no I/O.
//!
//! A claim never runs out, since its holder must be able to start while the catalog is down.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::document::{Document, is_name, is_text};

/// NVMe has controller IDs up to FFEFh, which is 128 units. A node takes one or two.
const UNIT: u16 = 511;
const UNITS: u16 = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claims {
    pub nodes: BTreeMap<String, NodeClaim>,
    /// By source.
    pub shares: BTreeMap<String, ShareClaim>,
    /// A number for each group of datasets, which changes when one of their entries has news.
    pub(super) news: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeClaim {
    pub controller_ids: Ids,
    state: String,
    /// Somebody is about to take it away. A holder that runs clears this.
    is_doubted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShareClaim {
    pub name: String,
    pub node: String,
    state: String,
    is_doubted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ids {
    pub first: u16,
    pub last: u16,
}

/// A node, and what it asks for.
pub struct Claimant<'a> {
    pub node: &'a str,
    /// Tells its `state_dir` from that of any other node of its name.
    pub state: &'a str,
    /// It has yet to be heard since it started.
    pub is_new: bool,
    /// The claims were lost lately, so a share that nobody claims may still have an owner.
    pub is_wary: bool,
    pub members: usize,
    /// Those that it has been using.
    pub ids: Option<Ids>,
    /// The names of the shares that it wants, by source.
    pub wanted: BTreeMap<String, String>,
    /// Sources that it has held until now, and holds on to even if it does not want them.
    pub kept: BTreeSet<String>,
    /// The names of those of them that it is handing over, by source.
    pub ending: BTreeMap<String, String>,
}

pub struct Granted {
    /// None if all are taken.
    pub ids: Option<Ids>,
    pub sources: BTreeSet<String>,
    /// Another node has started under this one's name.
    pub has_twin: bool,
    /// The node had a claim, and the catalog no longer did.
    pub was_lost: bool,
}

/// What can be taken from a node that is gone.
#[derive(Clone, Copy)]
pub enum Holding<'a> {
    /// Its controller IDs and its shares.
    Node(&'a str),
    /// By name.
    Share(&'a str),
}

impl Ids {
    /// No more of them than a node may have among so many members.
    pub fn among(self, members: usize) -> Self {
        let last = self.first.saturating_add(share_of_ids(members) - 1);
        Self {
            last: self.last.min(last),
            ..self
        }
    }

    pub fn is_valid(self) -> bool {
        [1, self.first, self.last, UNIT * UNITS].is_sorted()
    }

    fn overlaps(self, other: Self) -> bool {
        self.first <= other.last && other.first <= self.last
    }
}

fn share_of_ids(members: usize) -> u16 {
    match members <= usize::from(UNITS / 2) {
        true => 2 * UNIT,
        false => UNIT,
    }
}

impl Claims {
    /// The claims that keep others from `source`, as they are on it, above it or beneath it.
    pub fn over<'a>(&'a self, source: &'a str) -> impl Iterator<Item = &'a ShareClaim> {
        let overlaps = move |other: &str| other.starts_with(source) || source.starts_with(other);
        (self.shares.iter()).filter_map(move |(other, claim)| overlaps(other).then_some(claim))
    }

    pub(super) fn grant(&mut self, to: &Claimant) -> Granted {
        let was_lost = to.ids.is_some() && !self.nodes.contains_key(to.node);
        if !self.nodes.contains_key(to.node)
            && let Some(controller_ids) = self.free_ids(to)
        {
            let claim = NodeClaim {
                controller_ids,
                state: to.state.into(),
                is_doubted: false,
            };
            self.nodes.insert(to.node.into(), claim);
        }
        let claim = self.nodes.get_mut(to.node).map(|claim| {
            // Only once, or twins would take it from each other for ever.
            if to.is_new {
                claim.state = to.state.into();
                claim.controller_ids = claim.controller_ids.among(to.members);
            }
            claim.is_doubted = false;
            (claim.controller_ids, claim.state != to.state)
        });

        self.shares.retain(|source, claim| {
            !claim.is_of(to) || to.wanted.contains_key(source) || to.kept.contains(source)
        });
        for (source, name) in to.wanted.iter().chain(&to.ending) {
            let may_take = to.kept.contains(source) || !(was_lost || to.is_wary);
            if may_take && self.over(source).all(|claim| claim.is_of(to)) {
                let claim = ShareClaim {
                    name: name.clone(),
                    node: to.node.into(),
                    state: to.state.into(),
                    is_doubted: false,
                };
                self.shares.insert(source.clone(), claim);
            }
        }
        let held = self.shares.iter_mut().filter(|(_, claim)| claim.is_of(to));
        let sources = held.map(|(source, claim)| {
            claim.is_doubted = false;
            source.clone()
        });
        Granted {
            sources: sources.collect(),
            ids: claim.map(|(ids, _)| ids),
            has_twin: claim.is_some_and(|(_, has_twin)| has_twin),
            was_lost,
        }
    }

    /// Asks the holder to show that it runs. False if there is no such claim.
    pub(super) fn doubt(&mut self, holding: Holding) -> bool {
        let mut doubts = self.doubts(holding);
        doubts.iter_mut().for_each(|doubt| **doubt = true);
        !doubts.is_empty()
    }

    /// Whether the holder has yet to answer a [doubt](Self::doubt).
    pub(super) fn is_doubted(&mut self, holding: Holding) -> bool {
        self.doubts(holding).iter().all(|doubt| **doubt)
    }

    /// Takes the claims away. False if their holder has answered, and they stay.
    pub(super) fn take_if_doubted(&mut self, holding: Holding) -> bool {
        let is_doubted = self.is_doubted(holding);
        if is_doubted {
            self.shares.retain(|_, claim| !holding.covers(claim));
            if let Holding::Node(node) = holding {
                self.nodes.remove(node);
            }
        }
        is_doubted
    }

    fn free_ids(&self, to: &Claimant) -> Option<Ids> {
        let ranges = |count: u16| {
            let firsts = (1..=UNIT * UNITS).step_by(count.into());
            firsts.map(move |first| Ids {
                first,
                last: first + (count - 1),
            })
        };
        let mut choices = (to.ids.into_iter())
            .chain(ranges(share_of_ids(to.members)))
            .chain(ranges(UNIT));
        choices.find(|ids| !(self.nodes.values()).any(|it| it.controller_ids.overlaps(*ids)))
    }

    fn doubts<'a>(&'a mut self, holding: Holding<'a>) -> Vec<&'a mut bool> {
        let shares = self.shares.values_mut().filter(|it| holding.covers(it));
        let node = match holding {
            Holding::Node(node) => self.nodes.get_mut(node),
            Holding::Share(_) => None,
        };
        let shares = shares.map(|claim| &mut claim.is_doubted);
        shares.chain(node.map(|it| &mut it.is_doubted)).collect()
    }
}

impl ShareClaim {
    fn is_of(&self, claimant: &Claimant) -> bool {
        self.node == claimant.node && self.state == claimant.state
    }
}

impl Holding<'_> {
    fn covers(self, claim: &ShareClaim) -> bool {
        match self {
            Self::Node(node) => claim.node == node,
            Self::Share(name) => claim.name == name,
        }
    }
}

impl Document for Claims {
    fn is_sound(&self) -> bool {
        let mut ids = Vec::from_iter(self.nodes.values().map(|claim| claim.controller_ids));
        ids.sort_by_key(|ids| ids.first);
        let is_sound = |(source, claim): (&String, &ShareClaim)| {
            is_text(source) && is_name(&claim.name) && is_name(&claim.node)
        };
        ids.iter().all(|ids| ids.is_valid())
            && ids.windows(2).all(|pair| !pair[0].overlaps(pair[1]))
            && self.nodes.keys().all(|node| is_name(node))
            && self.shares.iter().all(is_sound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claimant<'a>(node: &'a str, members: usize, sources: &[&str]) -> Claimant<'a> {
        let wanted = sources.iter().map(|it| (it.to_string(), "work".into()));
        Claimant {
            node,
            state: node,
            is_new: true,
            is_wary: false,
            members,
            ids: None,
            wanted: wanted.collect(),
            kept: BTreeSet::new(),
            ending: BTreeMap::new(),
        }
    }

    #[test]
    fn sixty_four_nodes_get_1022_ids_each_and_halve_them_for_more() {
        let names = Vec::from_iter((0..129).map(|number| format!("n{number}")));
        let mut claims = Claims::default();
        let mut count = |name: &str, members| {
            let ids = claims.grant(&claimant(name, members, &[])).ids;
            assert!(claims.is_sound());
            ids.map(|ids| ids.last - ids.first + 1)
        };
        assert!(names[..64].iter().all(|it| count(it, 64) == Some(1022)));
        assert_eq!(count(&names[64], 65), None);
        assert!(names[..128].iter().all(|it| count(it, 128) == Some(511)));
        assert_eq!(count(&names[128], 128), None);
    }

    #[test]
    fn a_node_keeps_its_ids_in_a_new_catalog_unless_they_are_taken() {
        let ids = Claims::default().free_ids(&claimant("a", 2, &[]));
        let ids = ids.map(|it| Ids {
            first: it.first + 4 * UNIT,
            last: it.last + 4 * UNIT,
        });
        let mut claims = Claims::default();
        let mut grant = |node| {
            let claimant = claimant(node, 2, &[]);
            claims.grant(&Claimant { ids, ..claimant }).ids
        };
        assert_eq!(grant("a"), ids);
        assert_eq!(grant("b").map(|ids| ids.first), Some(1));
    }

    #[test]
    fn a_share_stays_with_its_owner_whoever_first_finds_the_claims_lost() {
        let mut claims = Claims::default();
        let [owner, other] = ["a", "b"].map(|node| {
            let claimant = claimant(node, 2, &["s3://b/x/"]);
            let granted = claims.grant(&claimant);
            Claimant {
                ids: granted.ids,
                kept: granted.sources,
                ..claimant
            }
        });
        let mut claims = Claims::default();
        let granted = claims.grant(&other);
        assert!(granted.was_lost && granted.sources.is_empty());
        let wary = Claimant {
            is_wary: true,
            ..other
        };
        assert!(claims.grant(&wary).sources.is_empty());
        assert_eq!(claims.grant(&owner).sources, owner.kept);
        assert_eq!(owner.kept.len(), 1);

        let leaving = Claimant {
            ending: owner.wanted.clone(),
            wanted: BTreeMap::new(),
            ..owner
        };
        assert_eq!(Claims::default().grant(&leaving).sources, leaving.kept);
    }

    #[test]
    fn sources_that_overlap_go_to_one_state_directory() {
        let mut claims = Claims::default();
        let mut held = |claimant| Vec::from_iter(claims.grant(&claimant).sources);
        assert_eq!(held(claimant("a", 2, &["s3://b/x/"])), ["s3://b/x/"]);
        let others = ["s3://b/", "s3://b/x/", "s3://b/x/y/", "s3://b/xy/"];
        assert_eq!(held(claimant("b", 2, &others)), ["s3://b/xy/"]);
        let twin = Claimant {
            state: "other",
            ..claimant("a", 2, &["s3://b/x/"])
        };
        assert!(held(twin).is_empty());
        let first = Claimant {
            is_new: false,
            ..claimant("a", 2, &["s3://b/x/"])
        };
        let before = claims.clone();
        assert!(claims.grant(&first).has_twin && claims == before);
    }
}
