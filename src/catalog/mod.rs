//! What the nodes of a cluster have in common, kept in a bucket or a shared directory.
//!
//! One `document` holds the `claims` to controller IDs and shares, which `claiming` changes. Each
//! dataset has another, its `entry`, which a node changes through a `shelf`. The node whose `turn`
//! it is lists the source, and stores the listing in `pieces`. docs/catalog.md has the format.
//!
//! Uses `origin`, `auth` and `config`, and runs on the housekeeping threads.

mod claiming;
mod claims;
mod document;
mod entry;
mod pieces;
mod requests;
mod shelf;
mod turn;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{OnceCell, watch};

pub use self::claims::{Claimant, Claims, Holding, Ids};
pub use self::entry::{Entry, Settings, Stored};
pub use self::pieces::PIECE;
pub use self::shelf::Shelf;
pub use self::turn::{Publication, Turn};
use crate::config::ClusterConfig;
use crate::origin::{self, Condition, Environment, Registers};

pub struct Catalog {
    /// Or why its settings cannot be used.
    registers: Result<Arc<dyn Registers>, Error>,
    location: String,
    /// Set once the store has shown that it heeds conditions.
    probed: OnceCell<()>,
    /// As in the claims that were last read. None while they cannot be.
    news: watch::Sender<Option<BTreeMap<String, u32>>>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("cannot reach the catalog {location}: {cause}")]
    Unreachable { location: String, cause: String },
    #[error("cannot use the catalog {location}: {cause}")]
    Refused { location: String, cause: String },
    #[error("{path} is damaged ({cause}); delete it, and the nodes write it again")]
    Damaged { path: String, cause: String },
    #[error("{0} was written by a newer Forebay; upgrade this node")]
    Newer(String),
    #[error(
        "the catalog's listing of {label} is damaged ({cause}); a node that has this version \
         stores it again, or else run `forebay dataset refresh`"
    )]
    BadListing { label: String, cause: String },
    #[error("{0}; remove old versions, lower `retention` or refresh less often")]
    Full(String),
    /// What the catalog holds does not allow it. The text names the fix.
    #[error("{0}")]
    Conflict(String),
}

impl Catalog {
    /// Does not touch the store, so a node can start while it is down.
    pub fn open(cluster: &ClusterConfig, environment: &Environment) -> Arc<Self> {
        let location = cluster.catalog.as_prefix();
        let registers = origin::open_registers(&cluster.catalog, environment);
        Arc::new(Self {
            registers: registers.map_err(|error| Error::of(&location, error)),
            location,
            probed: OnceCell::new(),
            news: watch::Sender::new(None),
        })
    }

    /// Without the endpoint.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// Replaces what a node says about itself.
    pub async fn put_report(&self, node: &str, json: Vec<u8>) -> Result<(), Error> {
        let key = report_key(node);
        self.save(&key, json.into(), &Condition::Anything).await?;
        Ok(())
    }

    /// It is as the store has it, cut at 2 MiB, and may be anything.
    pub async fn report(&self, node: &str) -> Result<Option<Vec<u8>>, Error> {
        let loaded = self.load(&report_key(node)).await?;
        Ok(loaded.map(|it| it.bytes.into()))
    }
}

impl Error {
    fn of(location: &str, error: origin::Error) -> Self {
        let location = location.into();
        match error {
            origin::Error::Transient(cause) => Self::Unreachable { location, cause },
            origin::Error::Permanent(cause) => Self::Refused { location, cause },
        }
    }
}

fn report_key(node: &str) -> String {
    format!("reports/{node}.json")
}

/// 32 hex digits that nobody else draws.
pub fn token() -> String {
    origin::hex(&crate::auth::random::<16>())
}
