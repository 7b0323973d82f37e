//! The drives that a node had at its last start.
//!
//! A new drive that cannot be used is a mistake in the config, and stops the start. One of these
//! has failed, and the node goes on without it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::DriveConfig;
use crate::files;

const FILE: &str = "drives.json";
const VERSION: u32 = 1;

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    version: u32,
    drives: Vec<PathBuf>,
}

impl Roster {
    /// Empty if there is none that can be read, which makes every drive new.
    pub fn read(state_dir: &Path) -> Self {
        let bytes = fs::read(state_dir.join(FILE)).unwrap_or_default();
        let roster = serde_json::from_slice::<Self>(&bytes).ok();
        (roster.filter(|roster| roster.version == VERSION)).unwrap_or_default()
    }

    pub fn has(&self, path: &Path) -> bool {
        self.drives.iter().any(|drive| drive == path)
    }

    /// Replaces the one that was read, if the drives have changed.
    pub fn update(&self, state_dir: &Path, drives: &[DriveConfig]) -> io::Result<()> {
        let roster = Self {
            version: VERSION,
            drives: drives.iter().map(|drive| drive.path.clone()).collect(),
        };
        if roster.drives != self.drives {
            files::replace(&state_dir.join(FILE), &serde_json::to_vec(&roster)?)?;
        }
        Ok(())
    }
}
