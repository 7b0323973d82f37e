//! JSON that carries the number of its format: a node's files in `state_dir`, and its reports.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::anyhow;
use serde::{Deserialize, Serialize};

use crate::files;

#[derive(Serialize, Deserialize)]
pub(super) struct Versioned<T> {
    pub format: u32,
    #[serde(flatten)]
    pub content: T,
}

/// Skips the content, which in another format may be anything.
pub(super) fn format_of(json: &[u8]) -> serde_json::Result<u32> {
    #[derive(Deserialize)]
    #[serde(expecting = "struct Versioned")]
    struct Head {
        format: u32,
    }
    serde_json::from_slice(json).map(|Head { format }| format)
}

/// Writes a file in `state_dir` as JSON, or with no content removes it.
pub(super) fn replace_durably(path: &Path, content: Option<&impl Serialize>) -> anyhow::Result<()> {
    let directory = path.parent().unwrap_or(path);
    let write = || {
        if let Some(content) = content {
            let json = serde_json::to_string_pretty(content)? + "\n";
            return files::replace(path, json.as_bytes());
        }
        match fs::remove_file(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed?,
        }
        File::open(directory)?.sync_all()
    };
    let advice = "check that state_dir is writable and has free space";
    write().map_err(|error| anyhow!("cannot save {path:?}: {error}; {advice}"))
}
