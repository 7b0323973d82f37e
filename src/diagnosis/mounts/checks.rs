//! The checks of a mount: its paths, its shards' owners, and the kernel's settings for it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use indicatif::HumanBytes;

use super::{Host, LEAST_READAHEAD, Mount, number};
use crate::files::text;
use crate::node::checkup::{Finding, Level};

/// The shards in one finding.
const MOST_NAMED: usize = 8;

impl Host {
    pub fn check(&self, mount: &Mount) -> Vec<Finding> {
        let Mount {
            directory, disk, ..
        } = mount;
        let controllers = self.controllers(&mount.nqn);
        if controllers.is_empty() {
            let text = format!("the disk of {directory:?} is gone: unmount it, and mount it again");
            return vec![Level::Fault.of("paths", text)];
        }
        let (live, down): (Vec<_>, Vec<_>) = controllers.iter().partition(|it| self.is_live(it));
        let mut text = format!(
            "{directory:?} has {} of {} paths to {} live",
            live.len(),
            controllers.len(),
            mount.dataset
        );
        for name in &down {
            let [state, address] =
                ["state", "address"].map(|it| self.attribute(name, it).unwrap_or_default());
            text += &format!("; {name} ({address}) is {state}");
        }
        let advice = ": check the node and the network";
        let mut findings = vec![match (live.is_empty(), down.is_empty()) {
            (true, _) => Level::Fault.of("paths", text + advice),
            (false, false) => Level::Warning.of("paths", text + advice),
            (false, true) => Level::Ok.of("paths", text),
        }];
        findings.extend(self.check_owners(directory, &live));
        for name in &controllers {
            let patience = self.attribute(name, "ctrl_loss_tmo");
            if let Some(seconds) = patience.filter(|it| it != "off") {
                let text = format!(
                    "{name} gives its node up after {seconds} s, and reads then fail: run \
                     `echo -1 > /sys/class/nvme/{name}/ctrl_loss_tmo`"
                );
                findings.push(Level::Warning.of("reconnect", text));
            }
        }
        findings.extend(mount.readahead_bytes.map(|bytes| {
            let text = format!("{directory:?} reads {} ahead", HumanBytes(bytes));
            match bytes < LEAST_READAHEAD {
                true => Level::Warning.of(
                    "readahead",
                    format!(
                        "{text}, too little for large files: run `blockdev --setra 8192 /dev/{disk}`"
                    ),
                ),
                false => Level::Ok.of("readahead", text),
            }
        }));
        findings
    }

    /// Whether each namespace has a live path to its owner. One node that serves all needs no word.
    fn check_owners(&self, directory: &Path, live: &[&String]) -> Option<Finding> {
        let mut states = BTreeMap::<u64, Vec<String>>::new();
        for controller in live {
            let entries = fs::read_dir(self.root.join("sys/class/nvme").join(controller));
            for home in entries.into_iter().flatten().flatten().map(|it| it.path()) {
                if let Some(nsid) = number(&home.join("nsid")) {
                    (states.entry(nsid).or_default()).extend(text(home.join("ana_state")));
                }
            }
        }
        states.retain(|_, states| !states.is_empty());
        let lacking = |is_enough: fn(&str) -> bool| {
            let lacking = states
                .iter()
                .filter(|it| !it.1.iter().any(|it| is_enough(it)));
            let ids = Vec::from_iter(lacking.map(|(&nsid, _)| nsid));
            (!ids.is_empty()).then(|| shards(&ids, states.len()))
        };
        if let Some(shards) = lacking(|it| it.ends_with("optimized")) {
            let text = format!(
                "{directory:?} has only drained nodes for {shards}, so reads wait: bring a node \
                 back, and see `forebay status`"
            );
            return Some(Level::Fault.of("owners", text));
        }
        if let Some(shards) = lacking(|it| it == "optimized") {
            let text = format!(
                "{directory:?} has no optimized path for {shards}, so other nodes than the owner \
                 fetch it: see `forebay status`, and if the owner is up, repeat the mount"
            );
            return Some(Level::Warning.of("owners", text));
        }
        let text = format!("{directory:?} reads each shard from its owner");
        (states.values().flatten().any(|it| it != "optimized"))
            .then(|| Level::Ok.of("owners", text))
    }
}

/// Names some of a dataset's `all` namespaces. The first is no shard if there are others.
fn shards(nsids: &[u64], all: usize) -> String {
    let shards = Vec::from_iter(nsids.iter().filter_map(|it| it.checked_sub(2)));
    if shards.is_empty() || nsids.len() == all {
        return "the dataset".into();
    }
    let named = shards.iter().take(MOST_NAMED).map(u64::to_string);
    let named = Vec::from_iter(named).join(", ");
    match shards.len() {
        1 => format!("shard {named}"),
        ..=MOST_NAMED => format!("shards {named}"),
        count => format!("shards {named} and {} more", count - MOST_NAMED),
    }
}
