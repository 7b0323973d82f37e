//! What a program does to whole files, in the requests that Linux makes of it.

use super::client::*;
use crate::served::MIB;

impl Client {
    /// Finds a path's directory, and gives its last name.
    fn place<'a>(&mut self, path: &'a str) -> Result<(Handle, &'a str), u32> {
        let (directory, name) = path.rsplit_once('/').unwrap();
        Ok((self.find(directory)?, name))
    }

    pub fn mkdir(&mut self, path: &str) -> Result<(), u32> {
        let (directory, name) = self.place(path)?;
        let make = op(CREATE).words(&[2]).bytes(name).words(&[0, 0]);
        self.on(&directory, make).map(drop)
    }

    pub fn remove(&mut self, path: &str) -> Result<(), u32> {
        let (directory, name) = self.place(path)?;
        self.on(&directory, op(REMOVE).bytes(name)).map(drop)
    }

    pub fn rename(&mut self, from: &str, to: &str) -> Result<(), u32> {
        let ((source, old), (target, new)) = (self.place(from)?, self.place(to)?);
        let [source, target] = [source, target].map(|it| op(PUTFH).bytes(it));
        let rename = op(RENAME).bytes(old).bytes(new);
        self.run(&[source, op(SAVEFH), target, rename]).map(drop)
    }

    /// Unstable writes and a commit, as for `fsync`.
    pub fn sync(
        &mut self,
        (file, state): &(Handle, StateId),
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), u32> {
        for (piece, at) in bytes.chunks(MIB).zip((offset as u64..).step_by(MIB)) {
            let write = op(WRITE).raw(state).long(at).words(&[0]).bytes(piece);
            assert_eq!(self.on(file, write)?.word() as usize, piece.len());
        }
        self.on(file, op(COMMIT).long(0).words(&[0])).map(drop)
    }

    /// Opens or makes a file, writes at an offset, and closes it.
    pub fn save(&mut self, path: &str, offset: usize, bytes: &[u8]) -> Result<(), u32> {
        let open = match self.find(path) {
            Ok(file) => (file.clone(), self.open(&file, BOTH, 0)?),
            Err(NOENT) => self.create(path, 0o644)?,
            Err(status) => return Err(status),
        };
        self.sync(&open, offset, bytes)?;
        self.on(&open.0, op(CLOSE).words(&[0]).raw(&open.1))
            .map(drop)
    }

    pub fn load(&mut self, path: &str) -> Result<Vec<u8>, u32> {
        let (file, mut bytes) = (self.find(path)?, Vec::new());
        loop {
            let next = read(ANONYMOUS, bytes.len() as u64, MIB);
            let (data, is_end) = self.on(&file, next)?.data();
            bytes.extend_from_slice(&data);
            if is_end {
                return Ok(bytes);
            }
        }
    }

    pub fn names(&mut self, path: &str) -> Vec<String> {
        let (directory, mut names, mut cookie) = (self.find(path).unwrap(), Vec::new(), 0);
        loop {
            let (entries, is_end) = self.list(&directory, cookie);
            cookie = entries.last().map_or(cookie, |entry| entry.1);
            names.extend(entries.into_iter().map(|entry| entry.0));
            if is_end {
                return names;
            }
        }
    }
}
