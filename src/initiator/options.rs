//! A host's settings: its name and keys, its framing, and how long it waits.

use std::time::Duration;

use crate::auth::Keys;
use crate::nvme::tcp::Digests;

/// Setting up involves no storage, so a target that is silent for this long is not going to answer.
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

/// How to behave as a host.
#[derive(Clone, Debug)]
pub struct Options {
    /// By default, a name made from a random host ID.
    pub host_nqn: Option<String>,
    /// For a target that asks. With the node's among them, a subsystem that does not is refused.
    pub keys: Option<Keys>,
    pub digests: Digests,
    /// The keep-alive timeout to ask for, or zero for none.
    pub keep_alive: Duration,
    /// The longest silence from a target that owes an answer.
    pub timeout: Duration,
    /// How often a [`Disk`](super::Disk) repeats a read that failed with a retryable status.
    pub retries: u8,
    /// Whether to keep submission queue flow control, which costs a PDU for each read.
    pub flow_control: bool,
    /// Whether data may go in a command's capsule. If not, the target has to ask for it.
    pub in_capsule: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host_nqn: None,
            keys: None,
            digests: Digests::NONE,
            keep_alive: Duration::from_secs(30),
            // These two are Linux's.
            timeout: Duration::from_secs(30),
            retries: 5,
            flow_control: false,
            in_capsule: true,
        }
    }
}

impl Options {
    pub(super) fn setup_timeout(&self) -> Duration {
        self.timeout.min(SETUP_TIMEOUT)
    }
}
