//! What the server keeps in `state_dir`: who it is, and which clients a restart waits for.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::state::{Key, Roll};
use crate::files;

const FILE: &str = "nfs.json";
const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Ledger {
    directory: PathBuf,
    /// Linux reclaims its state only from a server with the identity that it knew.
    pub identity: [u8; 16],
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    identity: [u8; 16],
    holders: Vec<(Key, bool)>,
    #[serde(default)]
    lease: u32,
}

impl Ledger {
    /// Also returns what the previous start left, if there was one. Blocks.
    pub fn open(directory: &Path, identity: [u8; 16]) -> io::Result<(Self, Option<Roll>)> {
        let (path, directory) = (directory.join(FILE), directory.into());
        let mut ledger = Self {
            directory,
            identity,
        };
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return ledger.save(Roll::default()).map(|()| (ledger, None));
            }
            text => text?,
        };
        let stored = serde_json::from_slice::<Stored>(&text).ok();
        let Some(stored) = stored.filter(|stored| stored.format == FORMAT) else {
            tracing::warn!(
                "{path:?} is damaged or from a later release, so NFS clients lose their locks"
            );
            ledger.save(Roll::default())?;
            return Ok((ledger, Some(Roll::default())));
        };
        ledger.identity = stored.identity;
        let (holders, lease) = (stored.holders.into_iter().collect(), stored.lease);
        Ok((ledger, Some(Roll { holders, lease })))
    }

    /// Blocks until the record is durable.
    pub fn save(&self, Roll { holders, lease }: Roll) -> io::Result<()> {
        let stored = Stored {
            format: FORMAT,
            identity: self.identity,
            holders: holders.into_iter().collect(),
            lease,
        };
        files::replace(&self.directory.join(FILE), &serde_json::to_vec(&stored)?)
    }
}
