//! The directories that volumes are mounted on, and the right to change one.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use tonic::Status;

use super::volume::required;
use crate::client::table::entries;
use crate::mutex::lock;

pub struct Targets {
    /// As the kubelet writes it, and with its links resolved.
    pods: PathBuf,
    resolved: PathBuf,
    claimed: Mutex<HashSet<PathBuf>>,
}

/// A directory that no other call is working on. It need not exist.
pub struct Claim<'a> {
    targets: &'a Targets,
    pub path: PathBuf,
}

impl Targets {
    pub fn under(pods: &Path) -> anyhow::Result<Self> {
        let resolved = pods.canonicalize().with_context(|| {
            format!("cannot use {pods:?}; give --pods the kubelet's directory of pods")
        })?;
        Ok(Self {
            pods: pods.into(),
            resolved,
            claimed: Mutex::default(),
        })
    }

    /// Otherwise every mount would succeed here, and each pod would find an empty directory.
    pub fn check_propagation(&self) -> anyhow::Result<()> {
        let id = statx(CWD, &self.resolved, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
        let table = fs::read("/proc/self/mountinfo").context("cannot list the mounts")?;
        ensure!(
            entries(&table).any(|it| it.id == Some(id) && it.is_shared),
            "mounts under {:?} would not reach the kubelet; give that volume of the plugin's \
             container `mountPropagation: Bidirectional`",
            self.pods
        );
        Ok(())
    }

    /// The path as the table of mounts would have it. It must be within the pods' directory, and
    /// get there by no link.
    fn resolve(&self, text: &str) -> Result<PathBuf, Status> {
        let outside = || {
            Status::invalid_argument(format!(
                "target_path must be a plain path under {:?}; check the plugin's --pods",
                self.pods
            ))
        };
        let whole = Path::new(required("target_path", text)?);
        let rest = whole.strip_prefix(&self.pods).map_err(|_| outside())?;
        let mut path = self.resolved.clone();
        for part in rest.components() {
            let Component::Normal(name) = part else {
                return Err(outside());
            };
            path.push(name);
            match fs::symlink_metadata(&path) {
                Ok(found) if !found.is_dir() => return Err(outside()),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(outside()),
                // It is missing, or a mount whose disk has gone.
                _ => {}
            }
        }
        (path != self.resolved).then_some(path).ok_or_else(outside)
    }

    /// Fails if `most` directories are claimed already.
    pub fn claim(&self, target_path: &str, most: usize) -> Result<Claim<'_>, Status> {
        self.hold(self.resolve(target_path)?, most)
    }

    /// The same, for a path that has been claimed before.
    pub fn hold(&self, path: PathBuf, most: usize) -> Result<Claim<'_>, Status> {
        let mut claimed = lock(&self.claimed);
        if claimed.len() >= most {
            return Err(Status::unavailable(format!(
                "{most} calls are under way on this machine; try again"
            )));
        }
        if !claimed.insert(path.clone()) {
            return Err(Status::aborted("another call for this volume is under way"));
        }
        let targets = self;
        Ok(Claim { targets, path })
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.claimed).is_empty()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.targets.claimed).remove(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use tonic::Code;

    use super::*;

    #[test]
    fn a_target_cannot_lead_out_of_the_pods_directory() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path().canonicalize().unwrap();
        fs::create_dir_all(home.join("real/a")).unwrap();
        symlink("real", home.join("pods")).unwrap();
        symlink(&home, home.join("real/a/link")).unwrap();
        fs::write(home.join("real/a/file"), "").unwrap();
        let targets = Targets::under(&home.join("pods")).unwrap();
        let resolve = |path: &str| targets.resolve(&format!("{}/{path}", home.display()));
        assert_eq!(resolve("pods/a//new/").unwrap(), home.join("real/a/new"));
        for path in [
            "pods",
            "podsy/a",
            "pods/../a",
            "pods/gone/../../a",
            "pods/a/link",
            "pods/a/link/new",
            "pods/a/file",
            "pods/a/\0",
        ] {
            let code = resolve(path).unwrap_err().code();
            assert_eq!(code, Code::InvalidArgument, "{path}");
        }
    }

    #[test]
    fn calls_exclude_each_other_by_directory_and_are_bounded() {
        let targets = Targets::under(Path::new("/")).unwrap();
        let code = |path: &str, most| targets.hold(path.into(), most).err().map(|it| it.code());
        let claim = targets.hold("/a".into(), 2).unwrap();
        assert_eq!(code("/a", 2), Some(Code::Aborted));
        assert_eq!(code("/b", 1), Some(Code::Unavailable));
        assert_eq!(code("/b", 2), None);
        assert!(!targets.is_idle());
        drop(claim);
        assert!(targets.is_idle());
    }
}
