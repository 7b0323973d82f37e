//! A local directory as an origin. All file system calls run on tokio's blocking threads.

mod registers;
mod tree;
mod walk;
mod write;

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustix::fs::{CWD, Mode, OFlags, openat};

use super::resume::{self, Fetch, Meter, Reply};
use super::{Body, Environment, Error, Listing, Object, ObjectId, Origin, Traffic, text};
pub use registers::Files;
use walk::Walk;

/// Bounds the memory of one read, and the time until its first bytes.
const CHUNK: u64 = 1 << 20;
/// The longest path that one system call takes: `PATH_MAX` less the terminator.
const MAX_PATH: usize = 4095;

pub struct Directory {
    /// Ends in `/`. Symlinks in it are not resolved, since it may not exist yet.
    root: Vec<u8>,
    location: String,
    may_be_file: bool,
    private: Arc<[PathBuf]>,
    meter: Meter,
}

impl Directory {
    pub fn new(root: &Path, environment: &Environment) -> Self {
        let root = root.components().collect::<PathBuf>().join("");
        let root = root.as_os_str().as_bytes().to_vec();
        let location = format!("file://{}", text::in_location(&root));
        Self {
            root,
            location,
            may_be_file: false,
            private: environment.private.clone(),
            meter: Meter::default(),
        }
    }

    /// Lets the root be a file, which is then the only object and has an empty key.
    pub fn or_file(self) -> Self {
        Self {
            may_be_file: true,
            ..self
        }
    }

    fn walk(self: Arc<Self>) -> Listing {
        let (root, private) = (self.root.clone(), self.private.clone());
        stream::once(blocking(move || Walk::new(&root, &private)))
            .map_ok(|walk| {
                stream::try_unfold(walk, |mut walk| {
                    blocking(move || Ok(walk.page()?.map(|page| (page, walk))))
                })
            })
            .try_flatten()
            .map_err(move |error| error.during(&format!("cannot list {}", self.location)))
            .boxed()
    }
}

impl Origin for Directory {
    fn location(&self) -> &str {
        &self.location
    }

    fn id(&self, object: &Object) -> ObjectId {
        let path = [&self.root[..], &object.key].concat();
        ObjectId::derive(&[b"file", &path, &object.identity, &object.size.to_le_bytes()])
    }

    fn list(self: Arc<Self>) -> Listing {
        if !self.may_be_file {
            return self.walk();
        }
        let choose = blocking(move || match as_file(&self.root).metadata() {
            Ok(file) if file.is_file() => {
                Ok(stream::iter([Ok(vec![file_object(Vec::new(), &file)])]).boxed())
            }
            Ok(other) if other.is_dir() => Ok(self.walk()),
            other => Err(Error::Transient(format!(
                "cannot list {:?}: {}; check that it is a file, is mounted and is open to this user",
                as_file(&self.root),
                other.map_or_else(|error| error.to_string(), |_| "it is a special file".into())
            ))),
        });
        stream::once(choose).try_flatten().boxed()
    }

    fn read(self: Arc<Self>, object: Object, range: Range<u64>, deadline: Instant) -> Body {
        resume::read(self, object, range, deadline)
    }

    fn traffic(&self) -> Traffic {
        self.meter.traffic()
    }
}

impl Fetch for Directory {
    async fn fetch(&self, object: &Object, range: Range<u64>) -> Result<Reply, Error> {
        let offset = range.start;
        let reader = Reader {
            root: self.root.clone(),
            object: object.clone(),
            rest: range,
            file: None,
        };
        let chunks = stream::try_unfold(reader, |mut reader| async move {
            if reader.rest.is_empty() {
                return Ok(None);
            }
            blocking(move || Ok(Some((reader.chunk()?, reader)))).await
        });
        Ok(Reply {
            offset,
            body: chunks.boxed(),
        })
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }
}

struct Reader {
    root: Vec<u8>,
    object: Object,
    rest: Range<u64>,
    file: Option<File>,
}

impl Reader {
    fn chunk(&mut self) -> Result<Bytes, Error> {
        let file = self.file.take().map_or_else(|| self.open(), Ok)?;
        let mut chunk = vec![0; (self.rest.end - self.rest.start).min(CHUNK) as usize];
        let outcome = file.read_exact_at(&mut chunk, self.rest.start);
        // A write sets the times before it changes any data, so this check must follow the read.
        self.check(&file)?;
        outcome.map_err(read_failure)?;
        self.rest.start += chunk.len() as u64;
        self.file = Some(file);
        Ok(chunk.into())
    }

    fn open(&self) -> Result<File, Error> {
        let (mut directory, mut key) = (&self.root[..], &self.object.key[..]);
        if key.is_empty() {
            let file = as_file(directory).as_os_str().as_bytes();
            let slash = file.iter().rposition(|&byte| byte == b'/');
            (directory, key) = file.split_at(slash.map_or(0, |slash| slash + 1));
        }
        let root = open_root(directory)?;
        let open = |flags| {
            open_below(&root, key, flags).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                    Error::stale("was deleted")
                }
                _ => read_failure(error),
            })
        };
        // A pipe or a device may have taken the name. `PATH` looks at it without opening it.
        self.check(&open(OFlags::PATH)?)?;
        open(OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)
    }

    fn check(&self, file: &File) -> Result<(), Error> {
        if identity(&file.metadata().map_err(read_failure)?) != self.object.identity {
            return Err(Error::stale("changed"));
        }
        Ok(())
    }
}

fn file_object(key: Vec<u8>, file: &Metadata) -> Object {
    Object {
        key,
        size: file.size(),
        identity: identity(file),
        modified: file.mtime(),
    }
}

/// Leaves out the device number, which can change at a reboot.
fn identity(file: &Metadata) -> Vec<u8> {
    let times = [
        file.mtime(),
        file.mtime_nsec(),
        file.ctime(),
        file.ctime_nsec(),
    ];
    let fields = [file.ino(), file.size()]
        .into_iter()
        .chain(times.map(i64::cast_unsigned));
    fields.flat_map(u64::to_le_bytes).collect()
}

/// The root without its final `/`.
fn as_file(root: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(root)).components().as_path()
}

/// A missing root is transient, because it may be a mount that is yet to come.
fn open_root(root: &[u8]) -> Result<OwnedFd, Error> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    openat(CWD, root, flags, Mode::empty()).map_err(|errno| {
        Error::Transient(format!(
            "{errno}; check that the source is a directory, is mounted and is open to this user"
        ))
    })
}

/// Opens a path of any length, in as many steps as it takes.
fn open_below(directory: impl AsFd, path: &[u8], flags: OFlags) -> io::Result<File> {
    let too_long = path.get(..=MAX_PATH);
    match too_long.and_then(|head| head.iter().rposition(|&byte| byte == b'/')) {
        Some(slash) => {
            let step = openat(
                directory,
                &path[..slash],
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            open_below(step, &path[slash + 1..], flags)
        }
        None => Ok(openat(directory, path, flags | OFlags::CLOEXEC, Mode::empty())?.into()),
    }
}

fn read_failure(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            Error::Permanent(format!("{error}; let the user that runs Forebay read it"))
        }
        _ => Error::Transient(format!("{error}; check the file system")),
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|error| Error::Transient(error.to_string()))?
}
