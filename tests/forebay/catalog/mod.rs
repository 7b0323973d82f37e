//! Several `forebay serve` processes that share a catalog.

mod claims;
mod faults;
mod versions;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use forebay::internals::node::CatalogStatus;
use serde_json::Value;
use tempfile::TempDir;

use crate::live::{SMALL, listings, refused, run};
use crate::mock_s3::MockS3;
use crate::process::{Process, Server, Signal, assert_has, forebay, scratch, wait_for};
use crate::served::{DATASET, Host, Image, dataset_table, generate, patient};

/// Nothing dials these addresses: nodes do not talk, and these tests' hosts use no discovery.
const MEMBERS: &str =
    "{ a = '127.0.0.1:1', b = '127.0.0.1:2', c = '127.0.0.1:3', d = '127.0.0.1:4' }";
const OBJECTS: [(&str, usize); 3] = [("one", 5000), ("deep/two", 70_000), ("three", 1)];
const ENTRY: &str = "datasets/data/entry.json";
const CLAIMS: &str = "claims.json";

/// An origin with [`OBJECTS`], and a catalog in a directory.
struct Rig {
    origin: MockS3,
    /// The lines of `[cluster]` that say where the catalog is.
    catalog: String,
    /// More lines for the dataset's table.
    dataset: &'static str,
    home: TempDir,
}

impl Rig {
    fn new() -> Self {
        let (origin, home) = (MockS3::start(), scratch());
        for (key, bytes) in generate(OBJECTS) {
            origin.put(key, bytes);
        }
        fs::create_dir(home.path().join("catalog")).unwrap();
        Self {
            catalog: format!("catalog = 'file://{}/catalog'", home.path().display()),
            dataset: "",
            origin,
            home,
        }
    }

    fn cluster(&self, node: &str) -> String {
        let catalog = &self.catalog;
        format!("[cluster]\n{catalog}\nnode = '{node}'\nnodes = {MEMBERS}\n")
    }

    fn settings(&self, node: &str) -> String {
        let (table, more) = (dataset_table(&self.origin, ""), self.dataset);
        format!("{SMALL}{table}{more}\n{}", self.cluster(node))
    }

    /// Starts them all at once, and waits until they are ready.
    fn start<const N: usize>(&self, names: [&str; N]) -> [Server; N] {
        let mut nodes = std::thread::scope(|scope| {
            let spawn = |name| scope.spawn(move || Server::spawn(&self.settings(name)));
            names.map(spawn).map(|it| it.join().unwrap())
        });
        nodes.iter_mut().for_each(Server::wait_until_ready);
        nodes
    }

    fn path(&self, key: &str) -> PathBuf {
        self.home.path().join("catalog").join(key)
    }

    fn document(&self, key: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(key)).unwrap()).unwrap()
    }

    /// Replaces an object in one step, as a store does.
    fn replace(&self, key: &str, bytes: impl AsRef<[u8]>) {
        let draft = self.home.path().join("draft");
        fs::write(&draft, bytes).unwrap();
        fs::rename(draft, self.path(key)).unwrap();
    }

    /// Adds an object and refreshes on one node. Returns the new version.
    fn grow(&self, node: &Server, key: &str) -> String {
        self.origin.put(key, key);
        run(node, "dataset refresh data");
        current(node).unwrap()
    }
}

/// For [`Rig::catalog`].
fn in_bucket(endpoint: &str) -> String {
    format!("catalog = 's3://bucket/ops'\nendpoint = '{endpoint}'")
}

fn current(node: &Server) -> Option<String> {
    let nqn = node.status().datasets.pop()?.nqn;
    Some(nqn.rsplit(':').next()?.into())
}

#[track_caller]
fn wait_for_version<'a>(nodes: impl IntoIterator<Item = &'a Server>, version: &str) {
    for node in nodes {
        wait_for(version, || current(node).filter(|it| it == version));
    }
}

/// The disk that a node serves now, which must hold [`OBJECTS`] and no other file.
fn survey(node: &Server) -> Arc<Image> {
    Image::survey(node.tcp, &node.dataset(DATASET).nqn, &generate(OBJECTS))
}

/// Compares every block, and leaves the host connected.
#[track_caller]
fn check(node: &Server, image: &Arc<Image>) -> Host {
    let mut host = Host::connect(node.tcp, image, &patient());
    host.check(image.all());
    host
}

fn standing(node: &Server) -> CatalogStatus {
    node.status().catalog.unwrap()
}
