//! Who a command says that it is on the fabric, and the keys that show it.

use std::fs;
use std::path::{Path, PathBuf};

use super::Usage;
use crate::auth::{Key, Keys};
use crate::config::parse_nqn;
use crate::initiator::Options;

/// Where nvme-cli keeps it.
const HOST_NQN: &str = "/etc/nvme/hostnqn";
pub(super) const HOST_KEY: &str = "/etc/forebay/host.key";
pub(super) const NODE_KEY: &str = "/etc/forebay/node.key";
const HEADING: &str = "This host";

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub(super) struct Identity {
    /// Connect under this NQN [default: the one in /etc/nvme/hostnqn, or else a generated one]
    #[arg(long, value_name = "NQN", help_heading = HEADING)]
    pub host_nqn: Option<String>,
    /// The key to prove, if the node asks for one [default: /etc/forebay/host.key]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub key_file: Option<PathBuf>,
    /// Refuse a node that does not prove this key [default: /etc/forebay/node.key]
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    pub node_key_file: Option<PathBuf>,
}

impl Identity {
    /// The usual options, with `host_nqn` and `keys` filled in.
    pub fn options(&self) -> anyhow::Result<Options> {
        let host_nqn = match &self.host_nqn {
            Some(nqn) => Some(parse_nqn(nqn).map_err(|why| Usage(format!("--host-nqn: {why}")))?),
            None => (fs::read_to_string(HOST_NQN).ok()).and_then(|text| parse_nqn(&text).ok()),
        };
        let keys = match key("--key-file", &self.key_file, HOST_KEY)? {
            Some(host) => {
                let node = key("--node-key-file", &self.node_key_file, NODE_KEY)?;
                Some(Keys { host, node })
            }
            None if self.node_key_file.is_some() => {
                let problem = "a node proves itself only to a host that has; add --key-file";
                return Err(Usage(problem.into()).into());
            }
            None => None,
        };
        Ok(Options {
            host_nqn,
            keys,
            ..Options::default()
        })
    }
}

/// The usual file counts only if this user may read it.
fn key(flag: &str, named: &Option<PathBuf>, usual: &str) -> Result<Option<Key>, Usage> {
    let usual = fs::File::open(usual).is_ok().then_some(Path::new(usual));
    let key = named.as_deref().or(usual).map(Key::read).transpose();
    key.map_err(|problem| Usage(format!("{flag}: {problem}")))
}
