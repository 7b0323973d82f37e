//! Object stores: listing them, reading the listed bytes or failing, and writing whole objects.
//!
//! `s3`, `gcs` and `azure` each know one protocol, and make single attempts. Paging (`listing`),
//! resumed reads (`resume`), uploads in parts (`upload`) and renewal (`credentials`) are shared.
//!
//! A source is opened as an [`Origin`] to read a dataset, a [`Destination`] to pack one, a [`Tree`]
//! for a share, or [`Registers`] for a catalog. `directory` is all four for local files.
//!
//! Runs on the housekeeping threads, never on a reactor. Uses `config` only.

mod azure;
mod credentials;
mod directory;
mod endpoint;
mod environment;
mod gcs;
mod http;
mod identity;
mod listing;
mod object;
mod platform;
mod range;
mod refusal;
mod registers;
mod resume;
mod retry;
mod s3;
mod text;
mod tls;
mod tree;
mod upload;
mod write;
mod xml;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::stream::BoxStream;

use crate::config::Source;
pub use environment::Environment;
pub use object::{open_dataset, open_object};
pub use registers::{Condition, LARGEST_REGISTER, Loaded, Registers, open_registers};
pub use retry::Backoff;
pub use text::{excerpt, hex, quoted};
pub use tree::{Content, Described, Draft, Labels, RESERVED_PREFIX, Tree, open_tree};
pub use upload::{MOST_PARTS, PART};
pub use write::{Destination, IfExists};

/// Prepares to read `source`, with settings from this process's environment.
///
/// It does not touch the source, so a node can start while its origin is down. The streams that
/// the origin returns must be polled on a tokio runtime.
pub fn open(source: &Source) -> Result<Arc<dyn Origin>, Error> {
    open_in(source, &Environment::of_process())
}

/// As [`open`], with settings from `environment`.
pub fn open_in(source: &Source, environment: &Environment) -> Result<Arc<dyn Origin>, Error> {
    Ok(open_destination(source, environment)?)
}

/// As [`open_in`], for writing too.
pub fn open_destination(
    source: &Source,
    environment: &Environment,
) -> Result<Arc<dyn Destination>, Error> {
    Ok(match source {
        Source::Gcs(source) => Arc::new(gcs::Bucket::new(source, environment)?),
        Source::Azure(source) => Arc::new(azure::Container::new(source, environment)?),
        Source::S3(source) => Arc::new(s3::Bucket::new(source, environment)?),
        Source::Directory(root) => Arc::new(directory::Directory::new(root, environment)),
    })
}

/// One entry of a listing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Object {
    /// The raw key less the source's prefix. A directory marker ends in `/`.
    pub key: Vec<u8>,
    pub size: u64,
    /// Opaque bytes that change whenever the object's bytes do.
    pub identity: Vec<u8>,
    /// Seconds since the Unix epoch.
    pub modified: i64,
}

/// Names one version of one object's bytes, whichever dataset it is reached through.
///
/// Manifests and drives store it, so the way it is derived can never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectId(pub [u8; 16]);

impl ObjectId {
    /// Hashes the fields that tell this object's bytes from all others.
    pub fn derive(fields: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for field in fields {
            hasher.update(&(field.len() as u64).to_le_bytes());
            hasher.update(field);
        }
        let mut id = [0; 16];
        hasher.finalize_xof().fill(&mut id);
        Self(id)
    }
}

/// Why an origin could not answer. The text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The same request may succeed later.
    #[error("{0}")]
    Transient(String),
    /// Asking again is useless: the object changed, is gone or archived, or access is denied.
    #[error("{0}")]
    Permanent(String),
}

impl Error {
    /// Puts what was being done in front of the cause.
    fn during(self, action: &str) -> Self {
        match self {
            Self::Transient(cause) => Self::Transient(format!("{action}: {cause}")),
            Self::Permanent(cause) => Self::Permanent(format!("{action}: {cause}")),
        }
    }

    /// The object is no longer the one that was listed.
    fn stale(what_happened: &str) -> Self {
        Self::Permanent(format!(
            "it {what_happened} after the listing; restore it, or serve a new listing of the source"
        ))
    }

    /// The store no longer keeps the version that was asked for by its ID.
    fn version_gone() -> Self {
        Self::Permanent(
            "it changed or was deleted after the listing, and the store has not kept the listed \
             version; check the bucket's versioning and lifecycle rules, and serve a new listing"
                .into(),
        )
    }
}

/// The bytes of a range, in order. It yields all of them or ends with an error.
pub type Body = BoxStream<'static, Result<Bytes, Error>>;

/// The pages of a listing. Keys may come in any order, and twice if the store changes or misorders
/// them meanwhile.
pub type Listing = BoxStream<'static, Result<Vec<Object>, Error>>;

/// What has been asked of an origin since the node started.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Traffic {
    /// Requests for object bytes, retries included.
    pub requests: u64,
    /// Object bytes received.
    pub bytes: u64,
    /// Requests for object bytes that failed.
    pub errors: u64,
}

/// The objects under one source.
pub trait Origin: Send + Sync {
    /// The source in one fixed spelling, endpoint included and credentials left out.
    fn location(&self) -> &str;

    fn id(&self, object: &Object) -> ObjectId;

    fn list(self: Arc<Self>) -> Listing;

    /// Reads a non-empty range within `object`, retrying until `deadline` and never waiting past it.
    ///
    /// Every byte that the body yields is one of the listed version, even if it later fails.
    fn read(self: Arc<Self>, object: Object, range: Range<u64>, deadline: Instant) -> Body;

    fn traffic(&self) -> Traffic;
}
