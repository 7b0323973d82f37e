//! The kernel's table of mounts.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

/// A line of `mountinfo`. See proc_pid_mountinfo(5).
pub struct Entry {
    pub id: Option<u64>,
    /// As `MAJOR:MINOR`.
    pub device: String,
    pub directory: PathBuf,
    pub kind: String,
    pub source: String,
    /// Whether mounts under it propagate to its peers.
    pub is_shared: bool,
}

pub fn entries(mountinfo: &[u8]) -> impl Iterator<Item = Entry> {
    mountinfo.split(|&byte| byte == b'\n').filter_map(|line| {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let dash = fields.iter().position(|field| field == b"-")?;
        let word = |at: usize| str::from_utf8(fields.get(at)?).ok().map(String::from);
        Some(Entry {
            id: word(0)?.parse().ok(),
            device: word(2)?,
            directory: unescape(fields.get(4)?),
            kind: word(dash + 1)?,
            source: word(dash + 2).unwrap_or_default(),
            is_shared: (fields.get(6..dash)?.iter()).any(|tag| tag.starts_with(b"shared:")),
        })
    })
}

/// The kernel writes spaces, tabs, newlines and backslashes as `\ooo`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// What is mounted on a canonical path. An automounter's trigger is there to be mounted over, and
/// does not count.
pub(super) fn at(directory: &Path) -> io::Result<Option<Entry>> {
    let table = fs::read("/proc/self/mountinfo")?;
    // The table also has mounts that others hide. If the kernel does not say which one the path
    // leads to, it is taken to be the last.
    let flags = AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let found = statx(CWD, directory, flags, StatxFlags::MNT_ID).ok();
    let found = found.filter(|it| it.stx_mask & StatxFlags::MNT_ID.bits() != 0);
    let is_seen = |it: &Entry| match found {
        Some(found) => it.id == Some(found.stx_mnt_id),
        None => directory.try_exists().unwrap_or(true),
    };
    let here = entries(&table).filter(|it| it.directory == directory);
    let top = here.filter(is_seen).last();
    Ok(top.filter(|it| it.kind != "autofs"))
}

/// Whether any process sees a mount on a path that ends like this.
///
/// Removing a directory takes away what other mount namespaces have mounted on it.
pub(super) fn is_used_anywhere(ending: &Path) -> bool {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut namespaces = HashSet::new();
    processes
        .map(|process| process.path())
        .filter(|it| fs::read_link(it.join("ns/mnt")).is_ok_and(|name| namespaces.insert(name)))
        .filter_map(|process| fs::read(process.join("mountinfo")).ok())
        .any(|table| entries(&table).any(|it| it.directory.ends_with(ending)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_tag_marks_a_mount_as_shared() {
        let table = b"1 0 8:1 / / rw master:2 shared:1 - ext4 /dev/sda1 rw\n\
                      2 1 8:2 / /slave rw master:1 - ext4 /dev/sda2 rw\n\
                      3 1 0:9 / /private rw - nfs shared:/export rw\n";
        let shared = Vec::from_iter(super::entries(table).map(|it| it.is_shared));
        assert_eq!(shared, [true, false, false]);
    }
}
