//! A node inside the test's own process, for what cannot be seen or arranged from outside.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use forebay::internals::config::{File, Machine};
use forebay::internals::node::{self, Node, Status};
use forebay::internals::origin::Origin;
use tokio::runtime::Runtime;

use crate::process::{ANY, write_config};
use crate::served::DATASET;

/// Dropping it stops it cleanly.
pub struct Embedded {
    pub tcp: SocketAddr,
    pub nqn: String,
    node: Arc<Node>,
    runtime: Runtime,
}

impl Embedded {
    /// Serves `origin`, with its state and drives in `home`.
    pub fn start(home: &Path, settings: &str, origin: Arc<dyn Origin>) -> Self {
        let machine = Machine::detect();
        let settings = format!("{settings}\n[dataset.{DATASET}]\nsource = '.'");
        let file = File::read(&write_config(home, &settings, ANY, ANY)).unwrap();
        let config = file.resolve(&machine).unwrap();
        let runtime = node::housekeeping(&machine, &config.cores).unwrap();
        let node = Node::with_origins(config, vec![(DATASET.into(), origin)]);
        runtime.block_on(node.clone().start(false)).unwrap();
        let status = runtime.block_on(node.status()).unwrap();
        Self {
            tcp: status.tcp[0],
            nqn: status.datasets[0].nqn.clone(),
            node,
            runtime,
        }
    }

    pub fn status(&self) -> Status {
        self.runtime.block_on(self.node.status()).unwrap()
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        let _ = self.runtime.block_on(self.node.stop());
    }
}
