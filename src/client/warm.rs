//! Reads files into this machine's page cache.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use indicatif::HumanBytes;
use walkdir::WalkDir;

use super::stop;
use crate::config::Globs;
use crate::files::meminfo;
use crate::mutex;

/// Each reads ahead on its own, so together they keep a fast link or a cold origin busy.
const READERS: usize = 16;
/// Readers share a large file in parts of this size.
const PART: u64 = 128 << 20;
/// A signal is noticed after this much.
const STEP: u64 = 8 << 20;
/// The least that a file takes in memory.
const PAGE: u64 = 4096;

/// The files that are chosen, as they are found, so that a list of them is never held.
struct Parts<'a> {
    root: &'a Path,
    globs: &'a Globs,
    walk: walkdir::IntoIter,
    unmatched: Globs,
    /// The file in hand, where its next part starts, and its size.
    file: (PathBuf, u64, u64),
    /// The memory that is left. Reading more would only push the first files out.
    room: u64,
    files: u64,
    bytes: u64,
    left_out: u64,
}

impl Parts<'_> {
    /// A file, and the start and end of a part of it.
    fn take(&mut self) -> anyhow::Result<Option<(PathBuf, u64, u64)>> {
        while self.file.1 >= self.file.2 {
            let Some(entry) = self.walk.next().transpose()? else {
                return Ok(None);
            };
            stop::check()?;
            let name = entry.path().strip_prefix(self.root)?.to_string_lossy();
            if entry.file_type().is_dir() && !self.globs.iter().any(|it| it.reaches(&name)) {
                self.walk.skip_current_dir();
            } else if entry.file_type().is_file() && self.globs.matches(&name) {
                self.unmatched.retain(|glob| !glob.matches(&name));
                let size = entry.metadata()?.len();
                let Some(room) = self.room.checked_sub(size.next_multiple_of(PAGE)) else {
                    self.left_out += 1;
                    continue;
                };
                (self.room, self.files, self.bytes) = (room, self.files + 1, self.bytes + size);
                self.file = (entry.into_path(), 0, size);
            }
        }
        let (path, start, size) = self.file.clone();
        self.file.1 = size.min(start + PART);
        Ok(Some((path, start, self.file.1)))
    }
}

pub fn load(root: &Path, globs: &Globs) -> anyhow::Result<()> {
    if globs.is_empty() {
        return Ok(());
    }
    let (start, room) = (Instant::now(), meminfo("MemAvailable").unwrap_or(u64::MAX));
    let parts = Mutex::new(Parts {
        root,
        globs,
        walk: WalkDir::new(root).min_depth(1).into_iter(),
        unmatched: globs.clone(),
        file: Default::default(),
        room,
        files: 0,
        bytes: 0,
        left_out: 0,
    });
    let lock = || mutex::lock(&parts);
    let null = File::options().write(true).open("/dev/null")?;
    let has_failed = AtomicBool::new(false);
    let work = || -> anyhow::Result<()> {
        let take = || lock().take();
        while !has_failed.load(Ordering::Relaxed)
            && let Some((path, start, end)) = take()?
        {
            read(&path, start, end, &null).with_context(|| format!("cannot warm {path:?}"))?;
        }
        Ok(())
    };
    let reader = || work().inspect_err(|_| has_failed.store(true, Ordering::Relaxed));
    thread::scope(|scope| {
        let readers: Vec<_> = (0..READERS).map(|_| scope.spawn(reader)).collect();
        readers
            .into_iter()
            .filter_map(|it| it.join().ok())
            .collect::<anyhow::Result<()>>()
    })?;

    let parts = lock();
    for glob in parts.unmatched.iter() {
        tracing::warn!("no file matches {:?}", glob.text());
    }
    if parts.left_out > 0 {
        let (count, room) = (parts.left_out, HumanBytes(room));
        tracing::warn!("left {count} of the files cold, as only {room} of memory is available");
    }
    let time = Duration::from_millis(start.elapsed().as_millis() as u64);
    let (files, bytes) = (parts.files, HumanBytes(parts.bytes));
    let plural = if files == 1 { "" } else { "s" };
    tracing::info!("warmed {files} file{plural}, {bytes}, in {time:?}");
    Ok(())
}

/// Sending to `/dev/null` waits for the pages and reports errors, as `read` does, with no copy.
fn read(path: &Path, mut at: u64, end: u64, null: &File) -> anyhow::Result<()> {
    let file = File::open(path)?;
    while at < end {
        stop::check()?;
        let count = STEP.min(end - at) as usize;
        match rustix::fs::sendfile(null, &file, Some(&mut at), count) {
            Ok(0) => break,
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
