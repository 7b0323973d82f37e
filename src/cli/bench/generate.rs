//! Writes a dataset of equal files that do not compress.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, bail};
use indicatif::ProgressBar;

use crate::cli::output;

const FILES_PER_DIRECTORY: usize = 1000;
const CHUNK: u64 = 1 << 20;

pub fn run(root: &Path, files: usize, size: u64, seed: u64) -> anyhow::Result<()> {
    let failed = || format!("cannot generate files in {root:?}");
    fs::create_dir_all(root).with_context(failed)?;
    if fs::read_dir(root).with_context(failed)?.next().is_some() {
        bail!("{root:?} is not empty; name a new or empty directory");
    }
    let space = rustix::fs::statvfs(root).with_context(failed)?;
    let total = size.saturating_mul(files as u64);
    let free = space.f_bavail.saturating_mul(space.f_frsize);
    // Some FUSE file systems report no size at all.
    if space.f_blocks != 0 && total > free {
        let (total, free) = (output::size(total), output::size(free));
        bail!("the files take {total} and {root:?} has {free} free; lower --generate");
    }
    write(root, files, size, seed).with_context(failed)?;
    let files = output::counted(files as u64, "file");
    output::print(format!("wrote {files}, {}\n", output::size(total)))
}

fn write(root: &Path, files: usize, size: u64, seed: u64) -> io::Result<()> {
    let mut hasher = blake3::Hasher::new();
    let mut noise = hasher.update(&seed.to_le_bytes()).finalize_xof();
    let mut buffer = vec![0; size.min(CHUNK) as usize];
    let bar = ProgressBar::new(files as u64);
    for number in bar.wrap_iter(0..files) {
        let directory = root.join(format!("{:05}", number / FILES_PER_DIRECTORY));
        if number % FILES_PER_DIRECTORY == 0 {
            fs::create_dir(&directory)?;
        }
        let mut file = File::create_new(directory.join(format!("{number:08}.bin")))?;
        for start in (0..size).step_by(CHUNK as usize) {
            let chunk = &mut buffer[..CHUNK.min(size - start) as usize];
            noise.fill(chunk);
            file.write_all(chunk)?;
        }
    }
    bar.finish_and_clear();
    // A run cannot drop dirty pages from the page cache.
    Ok(rustix::fs::syncfs(File::open(root)?)?)
}
