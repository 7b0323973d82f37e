//! What a file protocol gives to a share and gets from it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::origin;

/// Names a file or directory. It survives restarts and renames, and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ino(pub u64);

pub const ROOT: Ino = Ino(1);
pub const MAX_NAME: usize = 255;
/// The longest read or write.
pub const MAX_IO: usize = 1 << 20;
/// Cookies below this have meanings of their own in NFS.
pub const FIRST_COOKIE: u64 = 3;

/// Since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

impl Time {
    pub fn now() -> Self {
        let now = jiff::Timestamp::now();
        Self {
            seconds: now.as_second(),
            nanos: now.subsec_nanosecond().unsigned_abs(),
        }
    }

    /// A time of the clock as one number, for [`Attributes::change`].
    pub fn as_nanos(self) -> u64 {
        self.seconds.unsigned_abs() * 1_000_000_000 + u64::from(self.nanos)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    File,
    Directory,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attributes {
    pub ino: Ino,
    pub kind: Kind,
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Zero once it is unlinked, and otherwise one.
    pub links: u32,
    pub mtime: Time,
    pub ctime: Time,
    /// Grows with every change, and at a restart.
    pub change: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Changes {
    pub size: Option<u64>,
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<Time>,
}

/// A directory's [`Attributes::change`] just before and just after one operation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Changed {
    pub before: u64,
    pub after: u64,
}

/// What a create does if the name is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Create {
    Unchecked,
    Guarded,
    /// Fails unless the file was made with this same verifier.
    Exclusive([u8; 8]),
}

#[derive(Clone, Copy, Debug)]
pub struct Created {
    pub attributes: Attributes,
    pub is_new: bool,
    pub directory: Changed,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    /// A hash of the name, so a listing can go on from it whatever has changed.
    pub cookie: u64,
    pub attributes: Attributes,
}

#[derive(Debug)]
pub struct Listing {
    pub entries: Vec<Entry>,
    pub is_end: bool,
}

#[derive(Debug)]
pub struct Data {
    pub bytes: Bytes,
    pub is_end: bool,
}

/// Bytes for data that is not uploaded yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("there is no such file or directory")]
    NotFound,
    #[error("the name is taken")]
    Exists,
    #[error("it is not a directory")]
    NotDirectory,
    #[error("it is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("the file was removed or replaced")]
    Stale,
    #[error("no file may have this name")]
    BadName,
    #[error("the request makes no sense")]
    Invalid,
    #[error("the name or the path is too long")]
    NameTooLong,
    #[error("the share is read-only")]
    ReadOnly,
    #[error("there is no room for more data that is not uploaded")]
    NoSpace,
    #[error("the file would be too large to upload")]
    TooBig,
    #[error("the directory holds too much for this node's memory")]
    TooMany,
    /// The same request may work later.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Io(String),
}

impl From<origin::Error> for Error {
    fn from(error: origin::Error) -> Self {
        match error {
            origin::Error::Transient(cause) => Self::Unavailable(cause),
            origin::Error::Permanent(cause) => Self::Io(cause),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("share {name}: {problem}")]
pub struct StartError {
    pub name: String,
    pub problem: String,
}
