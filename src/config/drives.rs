//! Checks the drives' paths and sizes, without opening them.

use std::io::ErrorKind::NotFound;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::value::absolute;
use super::{DriveConfig, Invalid, Roster};
use crate::files::real;

/// A drive's own records would take most of anything smaller.
const SMALLEST: u64 = 16 << 20;

/// Tells when two paths lead to one drive.
#[derive(PartialEq)]
enum Identity {
    Device(u64),
    File { device: u64, inode: u64 },
    Missing(PathBuf),
    Controller(String),
}

pub(super) fn resolve(
    drives: &[DriveConfig],
    base: &Path,
    roster: &Roster,
) -> Result<Vec<DriveConfig>, Invalid> {
    let mut seen = Vec::new();
    let mut resolved = Vec::new();
    for (index, drive @ &DriveConfig { ref path, size }) in drives.iter().enumerate() {
        let key = |field| format!("cache.drives[{index}].{field}");
        if let Some(size) = size.filter(|&size| size < SMALLEST) {
            let problem = format!("{size} bytes is too small for a drive; give it at least 16MiB");
            return Err(Invalid::new(key("size"), problem));
        }
        let field = drive.pci().map_or("path", |_| "pci");
        let invalid = |problem| Invalid::new(key(field), problem);
        let path = absolute(path, base).map_err(invalid)?;
        let identity = match drive.pci() {
            Some(address) => Identity::Controller(address.into()),
            None => match identify(&path, size) {
                Err(_) if roster.has(&path) => Identity::Missing(path.clone()),
                identity => identity.map_err(invalid)?,
            },
        };
        if seen.contains(&identity) {
            let name = drive.pci().map_or(&*path, Path::new);
            let problem = format!("{name:?} is the same as an earlier drive; list it once");
            return Err(invalid(problem));
        }
        seen.push(identity);
        resolved.push(DriveConfig { path, size });
    }
    Ok(resolved)
}

impl DriveConfig {
    /// Why its path cannot be a drive now. A config with such a path passes only if it once was.
    pub fn fault(&self) -> Option<String> {
        self.pci()
            .is_none()
            .then(|| identify(&self.path, self.size).err())?
    }
}

fn identify(path: &Path, size: Option<u64>) -> Result<Identity, String> {
    match path.metadata() {
        Ok(found) if found.file_type().is_block_device() => Ok(Identity::Device(found.rdev())),
        Ok(found) if !found.is_file() => Err(format!(
            "{path:?} is neither a file nor a block device; \
             name one, like \"/mnt/nvme/forebay.cache\" or \"/dev/nvme1n1\""
        )),
        Ok(found) if size.is_none() && found.len() < SMALLEST => Err(format!(
            "{path:?} is under 16MiB, too small for a drive; name a new file and give its size"
        )),
        Ok(found) => Ok(Identity::File {
            device: found.dev(),
            inode: found.ino(),
        }),
        Err(error) if error.kind() != NotFound => Err(format!("cannot use {path:?}: {error}")),
        // A mistyped device must not become a file in /dev, which is held in memory.
        Err(_) if path.starts_with("/dev") && !path.starts_with("/dev/shm") => {
            Err(format!("there is no device {path:?}; `lsblk` lists them"))
        }
        Err(_) if size.is_none() => Err(format!(
            "{path:?} does not exist; give a size, like \"100GiB\", to have it created"
        )),
        Err(_) => Ok(Identity::Missing(real(path))),
    }
}
