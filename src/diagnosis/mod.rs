//! Names what limits reads, with the evidence and the fix.
//!
//! `node`, `client` and `gpu` each turn a series of snapshots into shares and counts. `rules` is a
//! pure function from those to a [`Verdict`], and `words` spells it out. `mounts` finds and checks a
//! client's mounts, and takes its snapshots. Uses the crate's `node` and `client`, and below.

mod client;
pub mod gpu;
mod mounts;
mod node;
mod rules;
mod words;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use client::{ClientLoad, ClientWatch};
pub use mounts::{Host, Mount};
pub use node::{NodeLoad, NodeWatch};
pub use rules::diagnose;

/// A share that is taken from this many snapshots is good to about a tenth.
const SNAPSHOTS: u32 = 40;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What was seen during one watch. Any part may be missing.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Observed {
    pub node: Option<NodeLoad>,
    pub client: Option<ClientLoad>,
    pub gpus: Vec<gpu::Gpu>,
}

/// Part of the JSON of `forebay doctor` and of the admin API: add, never rename.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub cause: Cause,
    /// Whether the cause is a limit of storage, which somebody can act on.
    pub is_limit: bool,
    /// A few words, for a heading.
    pub title: String,
    /// One sentence.
    pub summary: String,
    pub evidence: Vec<String>,
    /// The most promising first.
    pub fixes: Vec<String>,
    /// What the evidence cannot tell, and how to find out.
    pub doubt: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    ColdMisses,
    Bandwidth,
    SmallRandomReads,
    FileCount,
    Network,
    NotStorage,
    /// Nothing was read, and nothing shows that a job runs.
    Idle,
    Unclear,
}

/// The time between the snapshots of a watch of this length.
pub fn pause(length: Duration) -> Duration {
    (length / SNAPSHOTS).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

/// Zero where there is nothing to divide by.
fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

fn share(part: f64, whole: f64) -> f64 {
    ratio(part, whole).clamp(0.0, 1.0)
}

fn growth(earlier: u64, later: u64) -> f64 {
    later.saturating_sub(earlier) as f64
}

/// The readings of a gauge that counts things in progress.
#[derive(Clone, Copy, Debug, Default)]
struct Gauge {
    readings: f64,
    above_zero: f64,
    sum: f64,
}

impl Gauge {
    fn add(&mut self, value: f64) {
        self.readings += 1.0;
        self.above_zero += f64::from(value > 0.0);
        self.sum += value.max(0.0);
    }

    fn mean(&self) -> f64 {
        ratio(self.sum, self.readings)
    }

    /// The share of the time in which anything was in progress.
    fn occupied(&self) -> f64 {
        share(self.above_zero, self.readings)
    }
}
