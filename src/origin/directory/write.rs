//! Writes to a directory: a temporary file beside the target, flushed and then renamed.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tempfile::NamedTempFile;

use super::{CHUNK, Directory, blocking};
use crate::origin::write::{self, Pieces};
use crate::origin::{Body, Destination, Error, IfExists, RESERVED_PREFIX};

impl Destination for Directory {
    fn names(self: Arc<Self>, stem: String) -> BoxFuture<'static, Result<Vec<String>, Error>> {
        let action = format!("cannot list {}", self.location);
        let list = move || {
            let entries = match fs::read_dir(self.root()) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries?,
            };
            let mut names = Vec::new();
            for entry in entries {
                let name = entry?.file_name().into_string().ok();
                names.extend(name.filter(|name| name.starts_with(&stem)));
            }
            Ok(names)
        };
        blocking(move || list().map_err(|error| write_failure(error).during(&action))).boxed()
    }

    fn write(
        self: Arc<Self>,
        key: String,
        size: u64,
        body: Body,
        if_exists: IfExists,
    ) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(async move {
            let outcome =
                async { store(self.path(&key)?, Pieces::new(body, size), if_exists).await };
            outcome
                .await
                .map_err(|error| write::failed("write", &key, &self.location, error))
        })
    }

    fn delete(self: Arc<Self>, key: String) -> BoxFuture<'static, Result<(), Error>> {
        let remove = |path: PathBuf| match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            outcome => outcome
                .and_then(|()| sync_parent(&path))
                .map_err(write_failure),
        };
        Box::pin(blocking(move || {
            let outcome = self.path(&key).and_then(remove);
            outcome.map_err(|error| write::failed("delete", &key, &self.location, error))
        }))
    }
}

impl Directory {
    pub(super) fn root(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.root))
    }

    pub(super) fn path(&self, key: &str) -> Result<PathBuf, Error> {
        if key.split('/').any(|name| matches!(name, "" | "." | "..")) {
            return Err(Error::Permanent(
                "that is not a path below the directory; choose another name".into(),
            ));
        }
        Ok(self.root().join(key))
    }
}

async fn store(path: PathBuf, mut pieces: Pieces, if_exists: IfExists) -> Result<(), Error> {
    let beside = path.clone();
    let mut file = blocking(move || create_beside(&beside).map_err(write_failure)).await?;
    loop {
        let piece = pieces.next(CHUNK).await?;
        file =
            blocking(move || file.write_all(&piece).map(|()| file).map_err(write_failure)).await?;
        if pieces.left == 0 {
            break;
        }
    }
    blocking(move || {
        file.as_file().sync_all().map_err(write_failure)?;
        let renamed = match if_exists {
            IfExists::Fail => file.persist_noclobber(&path),
            IfExists::Replace => file.persist(&path),
        };
        match renamed.map_err(|refused| refused.error) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(write::exists()),
            renamed => renamed
                .and_then(|_| sync_parent(&path))
                .map_err(write_failure),
        }
    })
    .await
}

pub(super) fn create_directories(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|step| !step.exists()));
    fs::create_dir_all(path)?;
    missing.into_iter().try_for_each(sync_parent)
}

pub(super) fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    let parent = path.parent().unwrap_or(path);
    create_directories(parent)?;
    // The umask applies, as for any new file.
    tempfile::Builder::new()
        .prefix(RESERVED_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(parent)
}

pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

pub(super) fn write_failure(error: io::Error) -> Error {
    Error::Permanent(format!(
        "{error}; check that this user may write to the directory, and that it has room"
    ))
}
