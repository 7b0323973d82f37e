//! A depth-first walk that holds one open directory per level and one page of results.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use rustix::fs::{Dir, OFlags};

use super::{file_object, open_below, open_root, read_failure};
use crate::origin::{Error, Object, text};

/// A page ends at this many objects, or once its keys take this many bytes.
const PAGE_OBJECTS: usize = 1000;
const PAGE_KEY_BYTES: usize = 1 << 20;
/// Each level holds a descriptor, and a process may have as few as 1024.
const MAX_DEPTH: usize = 512;
/// File times come from a clock that ticks at least every 10 ms. A second write within one tick
/// would leave the identity unchanged, so a page with a file this fresh is held back.
const CLOCK_TICK: Duration = Duration::from_millis(10);

pub struct Walk {
    levels: Vec<Level>,
    /// The key of the entry in hand.
    key: Vec<u8>,
    /// The page in hand has a file that changed within the last tick.
    fresh: bool,
    /// The devices and inodes to leave out.
    private: HashSet<(u64, u64)>,
}

struct Level {
    entries: Dir,
    /// The length of this directory's key, with its `/`.
    key_length: usize,
    modified: i64,
    /// Nothing in it has been listed, so it needs a marker to show.
    empty: bool,
}

impl Walk {
    pub fn new(root: &[u8], private: &[PathBuf]) -> Result<Self, Error> {
        let private = private.iter().flat_map(|path| path.metadata());
        let mut walk = Self {
            levels: Vec::new(),
            key: Vec::new(),
            fresh: false,
            private: private.map(|it| (it.dev(), it.ino())).collect(),
        };
        let root = open_directory(open_root(root)?, b".");
        root.and_then(|root| walk.enter(root))
            .map_err(read_failure)?;
        Ok(walk)
    }

    /// The next objects, or `None` at the end.
    pub fn page(&mut self) -> Result<Option<Vec<Object>>, Error> {
        let (mut page, mut key_bytes) = (Vec::new(), 0);
        while !self.levels.is_empty() && page.len() < PAGE_OBJECTS && key_bytes < PAGE_KEY_BYTES {
            let at = |error: Error, key| error.during(&text::quoted(key));
            if self.levels.len() > MAX_DEPTH + 1 {
                let cause = format!("more than {MAX_DEPTH} levels deep; move it out of the source");
                return Err(at(Error::Permanent(cause), &self.key));
            }
            match self.step() {
                Ok(Some(object)) => {
                    key_bytes += object.key.len();
                    page.push(object);
                }
                Ok(None) => {}
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    self.skip("it was just deleted")
                }
                // Only root may look in there, and it is at the top of every ext4 file system.
                Err(_) if self.key == b"lost+found" => self.skip("it is not readable"),
                Err(error) => return Err(at(read_failure(error), &self.key)),
            }
        }
        if std::mem::take(&mut self.fresh) {
            std::thread::sleep(2 * CLOCK_TICK);
        }
        Ok((!page.is_empty()).then_some(page))
    }

    /// Handles one directory entry, or the end of a directory.
    fn step(&mut self) -> io::Result<Option<Object>> {
        let Some(level) = self.levels.last_mut() else {
            return Ok(None);
        };
        self.key.truncate(level.key_length);
        let Some(entry) = level.entries.next().transpose()? else {
            let marker = (level.empty && !self.key.is_empty()).then(|| Object {
                key: self.key.clone(),
                modified: level.modified,
                ..Object::default()
            });
            self.levels.pop();
            return Ok(marker);
        };
        let name = entry.file_name().to_bytes();
        if name == b"." || name == b".." {
            return Ok(None);
        }
        self.key.extend_from_slice(name);
        let parent = level.entries.fd()?;
        let look = |flags| open_below(parent, name, OFlags::PATH | flags)?.metadata();
        let mut found = look(OFlags::NOFOLLOW)?;
        let is_private = |it: &Metadata| self.private.contains(&(it.dev(), it.ino()));
        if found.is_dir() && !is_private(&found) {
            let directory = open_directory(parent, name)?;
            level.empty = false;
            self.key.push(b'/');
            return self.enter(directory).map(|()| None);
        }
        if found.is_symlink() {
            match look(OFlags::empty()) {
                Ok(target) => found = target,
                Err(error) if leads_nowhere(&error) => {}
                Err(error) => return Err(error),
            }
        }
        if is_private(&found) {
            self.skip("it is the node's own state or key");
            return Ok(None);
        }
        if found.is_file() {
            level.empty = false;
            self.fresh |= is_fresh(&found);
            return Ok(Some(file_object(self.key.clone(), &found)));
        }
        self.skip(if found.is_dir() {
            "links to directories are not followed; use a bind mount"
        } else if found.is_symlink() {
            "the link leads nowhere"
        } else {
            "it is not a regular file"
        });
        Ok(None)
    }

    fn enter(&mut self, directory: File) -> io::Result<()> {
        self.levels.push(Level {
            modified: directory.metadata()?.mtime(),
            entries: Dir::new(directory)?,
            key_length: self.key.len(),
            empty: true,
        });
        Ok(())
    }

    fn skip(&self, reason: &str) {
        tracing::warn!("leaving out {}: {reason}", text::quoted(&self.key));
    }
}

fn open_directory(parent: impl AsFd, name: &[u8]) -> io::Result<File> {
    open_below(
        parent,
        name,
        OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW,
    )
}

fn leads_nowhere(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG)
    )
}

fn is_fresh(file: &Metadata) -> bool {
    let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.abs_diff(changed) < 2 * CLOCK_TICK
}
