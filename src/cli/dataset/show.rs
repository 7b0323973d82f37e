//! What `forebay dataset` prints for people.

use crate::cli::output::{counted, headed, section, size};
use crate::node::{DatasetInfo, DatasetState, Refreshed, Removed, VersionInfo};

pub fn added(name: &str, version: Option<&Refreshed>) -> String {
    match version {
        Some(version) => format!("Added {}", summary(version)),
        None => format!("Added {name}; `forebay dataset list` shows when it is served\n"),
    }
}

pub fn refreshed(new: &Refreshed) -> String {
    let (name, summary) = (&new.name, summary(new));
    match &new.previous {
        Some(old) => format!("Serving {summary}Connected hosts keep {name}@{old}.\n"),
        None if new.changed => format!("Serving {summary}"),
        None => format!("Unchanged: {summary}"),
    }
}

pub fn removed(name: &str, removed: &Removed) -> String {
    let mut text = format!("Removed {name}\n");
    if removed.hosts > 0 {
        text += &format!("Hosts that have lost the disk: {}\n", removed.hosts);
    }
    if removed.in_config {
        text += &format!(
            "The config still names it. It stays removed until `forebay dataset add {name}`.\n"
        );
    }
    text
}

pub fn datasets(datasets: &[DatasetInfo]) -> String {
    if datasets.is_empty() {
        return "The node has no datasets; `forebay dataset add NAME SOURCE` adds one.\n".into();
    }
    let rows = datasets.iter().map(|it| {
        let state = match (it.state, it.listing) {
            (DatasetState::Served, Some(objects)) => format!("refreshing ({objects})"),
            (DatasetState::Served, None) => "served".into(),
            (DatasetState::Failed, None) => "failed".into(),
            (_, objects) => format!("listing ({})", objects.unwrap_or(0)),
        };
        [
            it.name.clone(),
            state,
            it.files.to_string(),
            size(it.bytes),
            it.versions.to_string(),
            it.hosts.to_string(),
            or_dash(&it.last_listed),
            if it.added { "command" } else { "config" }.into(),
            or_dash(&it.source),
        ]
    });
    let heading = [
        "DATASET", "STATE", "FILES", "SIZE", "VERSIONS", "HOSTS", "LISTED", "FROM", "SOURCE",
    ];
    let errors = datasets.iter().map(|it| (&it.name, &it.error));
    headed(heading, rows) + &notes(errors)
}

pub fn versions(versions: &[VersionInfo]) -> String {
    if versions.is_empty() {
        return "It has no version yet; `forebay dataset list` says why.\n".into();
    }
    let rows = versions.iter().map(|it| {
        let state = match (it.current, &it.error) {
            (true, _) => "current",
            (false, None) => "old",
            (false, Some(_)) => "failed",
        };
        [
            it.version.clone(),
            state.into(),
            it.files.to_string(),
            size(it.bytes),
            it.created.clone(),
            or_dash(&it.replaced),
            or_dash(&it.expires),
            it.hosts.len().to_string(),
        ]
    });
    let hosts = versions.iter().flat_map(|it| {
        let hosts = it.hosts.iter();
        hosts.map(|host| {
            [
                host.peer.to_string(),
                it.version.clone(),
                host.host_nqn.clone(),
            ]
        })
    });
    let heading = [
        "VERSION", "STATE", "FILES", "SIZE", "CREATED", "REPLACED", "EXPIRES", "HOSTS",
    ];
    headed(heading, rows)
        + &section(["HOST", "VERSION", "NQN"], hosts)
        + &notes(versions.iter().map(|it| (&it.version, &it.error)))
}

fn summary(it: &Refreshed) -> String {
    let (name, version, bytes, nqn) = (&it.name, &it.version, it.bytes, &it.nqn);
    let files = counted(it.files, "file");
    format!("{name}@{version}, {files}, {}\nNQN {nqn}\n", size(bytes))
}

fn notes<'a>(errors: impl Iterator<Item = (&'a String, &'a Option<String>)>) -> String {
    let note = |(name, error): (_, &Option<_>)| Some(format!("\n{name}: {}\n", error.as_ref()?));
    errors.filter_map(note).collect()
}

fn or_dash(text: &Option<String>) -> String {
    text.as_deref().unwrap_or("-").into()
}
