//! A local directory as a tree. Labels lie in an extended attribute, where there can be one.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rustix::fs::{XattrFlags, fsetxattr, lgetxattr};

use super::write::{create_directories, sync_parent, write_failure};
use super::{CHUNK, Directory, blocking, file_object, identity, open_root};
use crate::origin::listing::Page;
use crate::origin::tree::{Described, Draft, Labels, RESERVED_PREFIX, Tree};
use crate::origin::{Error, Object};

const ATTRIBUTE: &str = "user.forebay";

impl Tree for Directory {
    fn describe<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<Described>, Error>> {
        let key = key.to_owned();
        self.at(&key.clone(), move |path| {
            let Some(found) = look(path)? else {
                return Ok(None);
            };
            // If the name seemed free, a directory made there would lead through the link.
            if found.is_symlink() {
                return Err(linked());
            }
            let object = object(key.trim_end_matches('/'), &found);
            let object = object.filter(|object| object.key == key.as_bytes());
            let labels = labels(path, &found);
            Ok(object.map(|object| Described { object, labels }))
        })
    }

    fn level<'a>(
        &'a self,
        prefix: &'a str,
        _: Option<&'a str>,
        most: usize,
    ) -> BoxFuture<'a, Result<Page, Error>> {
        let prefix = prefix.to_owned();
        self.at(&prefix.clone(), move |path| {
            let (mut objects, mut next) = (Vec::new(), None);
            if !prefix.is_empty() {
                let Some(found) = look(path)?.filter(Metadata::is_dir) else {
                    return Ok(Page { objects, next });
                };
                objects.extend(object(prefix.trim_end_matches('/'), &found));
            }
            for entry in fs::read_dir(path)? {
                if objects.len() >= most {
                    // It has no second page. This only says that there is more.
                    next = Some(String::new());
                    break;
                }
                let entry = entry?;
                if let (Some(name), Some(found)) =
                    (entry.file_name().to_str(), look(&entry.path())?)
                {
                    objects.extend(object(&format!("{prefix}{name}"), &found));
                }
            }
            Ok(Page { objects, next })
        })
    }

    fn store(self: Arc<Self>, draft: Draft) -> BoxFuture<'static, Result<Option<Object>, Error>> {
        Box::pin(async move {
            let (key, labels) = (draft.key.clone(), draft.labels.clone());
            // First, as the directories on the way to the key appear with the temporary file.
            let replaces = draft.content.turn().await;
            if key.ends_with('/') {
                let make = move |path: &Path| {
                    if path.is_symlink() {
                        return Err(linked());
                    }
                    create_directories(path)?;
                    label(&File::open(path)?, &labels, 0o700)?;
                    Ok(object(key.trim_end_matches('/'), &fs::metadata(path)?))
                };
                return self.at(&draft.key, make).await;
            }
            let outcome = self.store_file(&draft, replaces).await;
            if !matches!(outcome, Ok(Some(_))) {
                self.tidy(&key).await?;
            }
            outcome
        })
    }

    fn erase<'a>(&'a self, object: &'a Object) -> BoxFuture<'a, Result<(), Error>> {
        let (key, expected) = (
            String::from_utf8_lossy(&object.key),
            object.identity.clone(),
        );
        let is_marker = key.ends_with('/');
        self.at(&key, move |path| {
            let removed = match look(path)? {
                Some(found) if is_marker && found.is_dir() => fs::remove_dir(path),
                Some(found) if identity(&found) == expected => fs::remove_file(path),
                _ => return Ok(()),
            };
            match removed {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
                removed => removed.and_then(|()| sync_parent(path)),
            }
        })
    }

    fn tidy<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<(), Error>> {
        self.at(key, |path| {
            let path = temporary(path);
            look(&path)?.map_or(Ok(()), |_| fs::remove_file(path))
        })
    }
}

impl Directory {
    /// Does `work` on a key's path, unless the root is missing, as a mount may be.
    pub(super) fn at<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> BoxFuture<'static, Result<T, Error>> {
        let path = match key {
            "" => Ok(self.root().into()),
            key => self.path(key.trim_end_matches('/')),
        };
        let (root, depth) = (
            self.root.clone(),
            key.trim_end_matches('/').matches('/').count(),
        );
        blocking(move || {
            open_root(&root)?;
            let path = path?;
            if path.ancestors().skip(1).take(depth).any(Path::is_symlink) {
                return Err(write_failure(linked()));
            }
            work(&path).map_err(write_failure)
        })
        .boxed()
    }

    async fn store_file(
        &self,
        draft: &Draft,
        replaces: Option<Object>,
    ) -> Result<Option<Object>, Error> {
        let (content, size) = (&draft.content, draft.content.size());
        self.tidy(&draft.key).await?;
        let create = |path: &Path| {
            create_directories(path.parent().unwrap_or(path))?;
            let mut options = File::options();
            (options.write(true).create_new(true).mode(0o600)).open(temporary(path))
        };
        let mut file = self.at(&draft.key, create).await?;
        for start in (0..size).step_by(CHUNK as usize) {
            let _memory = draft.memory_for(CHUNK).await;
            let bytes = content.read(start..size.min(start + CHUNK)).await?;
            let write = move || {
                // Holes stay holes.
                if bytes.iter().any(|&byte| byte != 0) {
                    file.write_all_at(&bytes, start).map_err(write_failure)?;
                }
                Ok(file)
            };
            file = blocking(write).await?;
            content.report(None);
        }
        let (key, labels) = (draft.key.clone(), draft.labels.clone());
        let expected = replaces.map(|object| object.identity);
        let publish = move |path: &Path| {
            file.set_len(size)?;
            label(&file, &labels, 0o600)?;
            if look(path)?.map(|found| identity(&found)) != expected {
                return Ok(None);
            }
            let temporary = tempfile::TempPath::try_from_path(temporary(path))?;
            let renamed = match expected {
                Some(_) => temporary.persist(path),
                None => temporary.persist_noclobber(path),
            };
            match renamed.map_err(|refused| refused.error) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
                renamed => renamed?,
            }
            sync_parent(path)?;
            Ok(object(&key, &file.metadata()?))
        };
        self.at(&draft.key, publish).await
    }
}

fn linked() -> io::Error {
    io::Error::other("a symbolic link is in the way, and a share follows none")
}

/// Follows no symbolic link.
fn look(path: &Path) -> io::Result<Option<Metadata>> {
    match fs::symlink_metadata(path) {
        Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// None for anything but a file or a directory.
fn object(key: &str, found: &Metadata) -> Option<Object> {
    if found.is_file() {
        return Some(file_object(key.into(), found));
    }
    found.is_dir().then(|| Object {
        key: format!("{key}/").into(),
        modified: found.mtime(),
        ..Object::default()
    })
}

/// The same for each attempt, so that the next one finds what a crash has left.
fn temporary(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    let hash = blake3::hash(name).to_hex();
    path.with_file_name(format!("{RESERVED_PREFIX}{}", &hash[..32]))
}

fn labels(path: &Path, found: &Metadata) -> Labels {
    let mut text = [0; 512];
    let length = lgetxattr(path, ATTRIBUTE, &mut text).unwrap_or(0);
    let saved: Labels = serde_json::from_slice(&text[..length]).unwrap_or_default();
    Labels {
        mode: Some(saved.mode.unwrap_or(found.mode()) & 0o7777),
        uid: saved.uid.or(Some(found.uid())),
        gid: saved.gid.or(Some(found.gid())),
        mtime: Some((found.mtime(), found.mtime_nsec() as u32)),
        ..saved
    }
}

/// The real owner stays this process's user, who keeps the rights in `needed`. So the real mode
/// never gets a set-ID bit.
fn label(file: &File, labels: &Labels, needed: u32) -> io::Result<()> {
    // Not every file system has such attributes, and a directory may be somebody else's.
    let _ = fsetxattr(
        file,
        ATTRIBUTE,
        &serde_json::to_vec(labels)?,
        XattrFlags::empty(),
    );
    if let Some(mode) = labels.mode {
        let _ = file.set_permissions(Permissions::from_mode(mode & 0o1777 | needed));
    }
    let time = labels.mtime.and_then(|(seconds, nanos)| {
        SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds.try_into().ok()?, nanos))
    });
    if let Some(time) = time {
        let _ = file.set_modified(time);
    }
    file.sync_all()
}
