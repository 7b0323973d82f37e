//! What a view leads with: the diagnosis as a headline, and the node's faults.

use serde::{Deserialize, Serialize};

use super::rates::{Rates, Span};
use crate::cache::DriveState;
use crate::diagnosis::{Cause, Verdict};
use crate::node::{ClusterStatus, Status};

/// One fault, such as a store that is down, can touch every dataset.
const MOST_NAMES: usize = 3;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Banner {
    pub tone: Tone,
    pub headline: String,
    /// The rest are sentences.
    pub summary: String,
    pub fixes: Vec<String>,
    pub evidence: Vec<String>,
    pub doubt: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tone {
    #[default]
    Neutral,
    Good,
    Limited,
    Failing,
}

impl Banner {
    pub(super) fn new(verdict: Option<Verdict>, is_ready: bool, now: &Rates) -> Self {
        let Some(verdict) = verdict.filter(|it| is_ready || it.cause != Cause::Idle) else {
            return Self {
                headline: "Starting".into(),
                summary: "The node opens its drives and lists its datasets.".into(),
                ..Self::default()
            };
        };
        let (tone, headline) = match verdict.cause {
            _ if now.failed_reads > 0.0 => (Tone::Failing, "Reads are failing".into()),
            _ if verdict.is_limit => {
                let cause = verdict.title.to_lowercase();
                (Tone::Limited, format!("Storage is the limit: {cause}"))
            }
            Cause::NotStorage => (Tone::Good, "Storage is keeping up".into()),
            _ => (Tone::Neutral, verdict.title),
        };
        let sentence = |text: String| text + ".";
        Self {
            summary: match tone {
                Tone::Failing => "Hosts get errors for data. The node's log says why.".into(),
                _ => verdict.summary,
            },
            tone,
            headline,
            fixes: verdict.fixes.into_iter().map(sentence).collect(),
            evidence: verdict.evidence.into_iter().map(sentence).collect(),
            doubt: verdict.doubt.map(sentence),
        }
    }
}

pub(super) fn alerts(span: &Span, status: &Status) -> Vec<String> {
    let (node, drives) = (span.node(), &span.last.cache.drives);
    let failed = drives.iter().filter(|it| it.state == DriveState::Failed);
    let ailing = (drives.iter()).filter(|it| it.health.is_some_and(|it| it.critical_warning != 0));
    let cut_off = (span.last.datasets.iter()).filter(|it| it.cache.outage_seconds.is_some());
    let unserved = status.opening.iter().filter(|it| it.error.is_some());
    let held_up = (span.last.shares.iter()).filter(|it| it.backlog.error.is_some());
    let contested = (span.last.shares.iter()).filter(|it| !it.backlog.conflicts.is_empty());
    let alerts = [
        naming("Drive failed", failed.map(|it| &it.path)),
        naming("Drive warns of its health", ailing.map(|it| &it.path)),
        naming("Origin failing", cut_off.map(|it| &it.name)),
        naming("Uploads failing", held_up.map(|it| &it.name)),
        naming("Files in conflict", contested.map(|it| &it.name)),
        naming("Not served", unserved.map(|it| &it.name)),
        (node.rate(|it| it.cache.checksum_errors) > 0.0)
            .then(|| "A drive gave wrong bytes, which were fetched again".into()),
        (node.rate(|it| it.refused_connections) > 0.0)
            .then(|| "Connections are being refused: the node is at a limit".into()),
        (status.drained).then(|| "Drained: `forebay drain --undo` lets hosts come back".into()),
    ];
    let cluster = status.cluster.iter().flat_map(ClusterStatus::warnings);
    alerts.into_iter().flatten().chain(cluster).collect()
}

fn naming<'a>(fault: &str, names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names: Vec<_> = names.map(String::as_str).collect();
    let (named, others) = names.split_at(names.len().min(MOST_NAMES));
    let more = match others.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    (!named.is_empty()).then(|| format!("{fault}: {}{more}", named.join(", ")))
}
