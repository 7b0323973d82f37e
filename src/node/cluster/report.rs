//! What a node tells the others about itself, through the catalog. It never decides ownership.
//!
//! Nodes of different releases read each other's reports: add fields, and never rename one.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Addresses;
use super::ports::Listeners;
use crate::node::versioned::{Versioned, format_of};

const FORMAT: u32 = 1;
/// At 16 bytes each. A drain keeps the hosts that a node had no room to name.
const MOST_PATHS: usize = 32_768;
const LONGEST_TEXT: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    pub release: String,
    /// Since the Unix epoch, by its writer's clock.
    pub written_ms: u64,
    pub state: MemberState,
    #[serde(flatten)]
    pub listeners: Listeners,
    /// A digest of its `cluster.nodes`.
    pub members: String,
    /// A digest of its [`Paths`].
    pub paths: String,
    pub cached_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemberState {
    /// Its ports are open, and a first listing still runs.
    Starting,
    Serving,
    Drained,
    Stopped,
    /// Its report has stopped changing: it is down, or one of the two cannot reach the catalog.
    Silent,
    /// No report of it has been read.
    #[serde(other)]
    Unknown,
}

/// Which hosts read which subsystems on a node. It is large, so it is written only when it changes
/// and read only by a node that drains.
#[derive(Serialize, Deserialize)]
pub(super) struct Paths {
    /// Sixteen hexadecimal digits each.
    keys: String,
}

impl MemberState {
    pub const ALL: [Self; 6] = [
        Self::Starting,
        Self::Serving,
        Self::Drained,
        Self::Stopped,
        Self::Silent,
        Self::Unknown,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Serving => "serving",
            Self::Drained => "drained",
            Self::Stopped => "stopped",
            Self::Silent => "silent",
            Self::Unknown => "unknown",
        }
    }

    pub(super) fn takes_reads(self) -> bool {
        matches!(self, Self::Starting | Self::Serving)
    }
}

impl Report {
    pub fn parse(json: &[u8]) -> anyhow::Result<Self> {
        let report: Self = decode(json)?;
        let texts = [&report.release, &report.members, &report.paths];
        let is_plain = |it: &&String| it.len() <= LONGEST_TEXT && !it.contains(char::is_control);
        ensure!(texts.iter().all(is_plain), "it is damaged");
        Ok(report)
    }
}

impl Paths {
    pub fn new(keys: &BTreeSet<u64>) -> Self {
        let digits = keys.iter().take(MOST_PATHS).map(|it| format!("{it:016x}"));
        Self {
            keys: digits.collect(),
        }
    }

    /// Its name among the catalog's reports. No node's name has an `@`.
    pub fn name(node: &str) -> String {
        format!("{node}@paths")
    }

    pub fn digest(&self) -> String {
        digest(&self.keys)
    }

    pub fn keys(&self) -> Vec<u64> {
        let keys = self.keys.as_bytes().chunks_exact(16).take(MOST_PATHS);
        let parse = |digits| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        keys.filter_map(parse).collect()
    }
}

pub(super) fn encode(content: &impl Serialize) -> serde_json::Result<Vec<u8>> {
    let format = FORMAT;
    serde_json::to_vec(&Versioned { format, content })
}

pub(super) fn decode<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    // The parser's message would quote what it found, of any length.
    let format = format_of(json).ok().context("it is damaged")?;
    ensure!(
        format == FORMAT,
        "it has format {format}, and this release reads {FORMAT}; upgrade this node"
    );
    serde_json::from_slice(json).ok().context("it is damaged")
}

pub(super) fn digest_of(members: &Addresses) -> String {
    let lines = members.iter().map(|(name, at)| format!("{name} {at}\n"));
    digest(&String::from_iter(lines))
}

fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..16].into()
}

pub(super) fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITTEN: &str = r#"{"format":1,"release":"1.0","written_ms":5,"state":"drained","tcp":["0.0.0.0:4420"],"rdma":[],"members":"m","paths":"p","cached_bytes":7}"#;

    #[test]
    fn a_report_keeps_its_form_and_takes_what_a_later_release_adds() {
        let report = Report::parse(WRITTEN.as_bytes()).unwrap();
        assert_eq!(encode(&report).unwrap(), WRITTEN.as_bytes());
        let later = WRITTEN.replace(r#""drained""#, r#""resting","more":1"#);
        let state = Report::parse(later.as_bytes()).unwrap().state;
        assert_eq!(state, MemberState::Unknown);
    }

    #[test]
    fn a_report_that_cannot_be_trusted_is_refused() {
        for (part, instead, reason) in [
            (":1,", ":2,", "upgrade this node"),
            ("1.0", r"\u001b[2J", "damaged"),
            ("1.0", &"9".repeat(200), "damaged"),
            ("}", "", "damaged"),
        ] {
            let error = Report::parse(WRITTEN.replace(part, instead).as_bytes()).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn paths_are_cut_to_their_limit() {
        let json = encode(&Paths::new(&(0..40_000).collect())).unwrap();
        let keys = decode::<Paths>(&json).unwrap().keys();
        assert_eq!(keys, Vec::from_iter(0..MOST_PATHS as u64));
    }
}
