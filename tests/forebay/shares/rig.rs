//! A share that a test drives by paths from its own thread, and its origin as others see it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay::internals::cache::Cache;
use forebay::internals::config::{
    BucketSource, File, Machine, Roster, ShareConfig, Source, WriteMode,
};
use forebay::internals::share::Tenure::Held;
use forebay::internals::share::{
    Access, Attributes, Backlog, Changes, Create, Error, Ino, MAX_IO, ROOT, Share, StartError,
    Status,
};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::relay::Relay;
use crate::mock_s3::ENVIRONMENT;
use crate::process::{ACCESS_KEY, SECRET_KEY, Server, scratch, wait_for, write_config};
use crate::served::{MIB, cache};
use crate::servers::Minio;

/// More than one part of an upload.
pub const LARGE: usize = 9 * MIB;
const PREFIX: &str = "p/";

pub type Contents = BTreeMap<String, Vec<u8>>;

pub enum Bucket {
    Minio(Minio, Relay),
    Directory(TempDir),
}

impl Bucket {
    pub fn minio() -> Self {
        Self::relayed(Minio::start(None))
    }

    /// With the credentials that the binary has.
    pub fn minio_for_node() -> Self {
        Self::relayed(Minio::start_as(ACCESS_KEY, SECRET_KEY, None))
    }

    fn relayed(minio: Minio) -> Self {
        let relay = Relay::start(&minio.server.endpoint);
        Self::Minio(minio, relay)
    }

    pub fn directory() -> Self {
        Self::Directory(scratch())
    }

    pub fn parts(&self) -> (&Minio, &Relay) {
        let Self::Minio(minio, relay) = self else {
            panic!("this needs MinIO");
        };
        (minio, relay)
    }

    /// An endpoint or a path, for [`Setup::origin`].
    pub fn address(&self) -> String {
        match self {
            Self::Minio(_, relay) => relay.endpoint.clone(),
            Self::Directory(root) => root.path().to_str().unwrap().into(),
        }
    }

    /// The config of a share `work` on it.
    pub fn table(&self, write: WriteMode) -> String {
        let source = match self {
            Self::Minio(..) => format!("'s3://bucket/{PREFIX}'\nendpoint = '{}'", self.address()),
            Self::Directory(_) => format!("'file://{}'", self.address()),
        };
        format!("[share.work]\nsource = {source}\nwrite = '{write}'\n")
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        match self {
            Self::Minio(minio, _) => minio.put(&format!("{PREFIX}{key}"), bytes),
            Self::Directory(root) => {
                let (path, draft) = (root.path().join(key), root.path().join(".forebay-test"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(&draft, bytes).unwrap();
                fs::rename(draft, path).unwrap();
            }
        }
    }

    pub fn delete(&self, key: &str) {
        match self {
            Self::Minio(minio, _) => {
                (minio.call("DELETE", &format!("/{PREFIX}{key}"), &[], b"")).unwrap();
            }
            Self::Directory(root) => fs::remove_file(root.path().join(key)).unwrap(),
        }
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        match self {
            Self::Minio(minio, _) => minio.get(&format!("{PREFIX}{key}")),
            Self::Directory(root) => fs::read(root.path().join(key)).ok(),
        }
    }

    /// Every key. A directory's ends in `/`.
    pub fn keys(&self) -> Vec<String> {
        let mut keys = Vec::new();
        match self {
            Self::Minio(minio, _) => {
                let page = minio.call("GET", "?list-type=2", &[], b"").unwrap();
                let page = String::from_utf8(page).unwrap();
                assert!(page.contains("<IsTruncated>false"));
                let starts = page.split("<Key>p/").skip(1);
                keys.extend(starts.map(|it| it.split_once('<').unwrap().0.to_owned()));
            }
            Self::Directory(root) => {
                let mut left = vec![String::new()];
                while let Some(prefix) = left.pop() {
                    for entry in fs::read_dir(root.path().join(&prefix)).unwrap().flatten() {
                        let mut key = format!("{prefix}{}", entry.file_name().display());
                        if entry.path().is_dir() {
                            key.push('/');
                            left.push(key.clone());
                        }
                        keys.push(key);
                    }
                }
            }
        }
        keys.sort();
        keys
    }

    /// The objects that are not directories.
    pub fn files(&self) -> Contents {
        let keys = self.keys().into_iter().filter(|key| !key.ends_with('/'));
        (keys.filter_map(|key| Some((key.clone(), self.get(&key)?)))).collect()
    }

    #[track_caller]
    pub fn assert_holds(&self, expected: &[(&str, &[u8])]) {
        let expected = expected
            .iter()
            .map(|(key, it)| (key.to_string(), it.to_vec()));
        assert_same(&self.files(), &expected.collect());
    }
}

/// Waits until a node's share has nothing queued.
#[track_caller]
pub fn flush(server: &Server) -> Status {
    wait_for("the uploads", || {
        let share = server.status().shares.pop();
        share.filter(|it| it.backlog.pending == 0)
    })
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(found: &Contents, expected: &Contents) {
    let summary = |contents: &Contents| {
        let line = |(key, it): (_, &Vec<u8>)| {
            format!(
                "{key} {} {:.8}",
                it.len(),
                blake3::hash(it).to_hex().as_str()
            )
        };
        Vec::from_iter(contents.iter().map(line))
    };
    assert_eq!(summary(found), summary(expected));
}

#[derive(Clone)]
pub struct Setup {
    pub home: PathBuf,
    /// From [`Bucket::address`].
    pub origin: String,
    pub write: WriteMode,
    pub refresh: Duration,
    /// In MiB.
    pub drives: Vec<usize>,
    pub memory: u64,
    /// The access key and its secret.
    pub keys: [&'static str; 2],
}

impl Setup {
    pub fn new(home: &Path, origin: String, write: WriteMode) -> Self {
        Self {
            home: home.into(),
            origin,
            write,
            refresh: Duration::from_secs(3600),
            drives: vec![96, 96],
            memory: 64 << 20,
            keys: [ENVIRONMENT[0].1, ENVIRONMENT[1].1],
        }
    }

    pub fn start(&self) -> Rig {
        self.try_start().unwrap()
    }

    pub fn try_start(&self) -> Result<Rig, StartError> {
        let any = "127.0.0.1:0".parse().unwrap();
        let path = write_config(&self.home, &cache(0, &self.drives), any, any);
        let node = File::read(&path)
            .unwrap()
            .resolve(&Machine::detect())
            .unwrap();
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.worker_threads(2).enable_all().build().unwrap();
        let (roster, handle) = (Roster::default(), runtime.handle());
        let cache = Arc::new(Cache::open(&node.budget, &node.drives, &roster, 1, handle).unwrap());
        let source = match self.origin.starts_with('/') {
            true => Source::Directory(self.origin.clone().into()),
            false => Source::S3(BucketSource {
                bucket: "bucket".into(),
                prefix: PREFIX.into(),
                endpoint: Some(self.origin.clone()),
                ..BucketSource::default()
            }),
        };
        let config = ShareConfig {
            name: "work".into(),
            source,
            write: self.write,
            quota: None,
            refresh: self.refresh,
            clients: Default::default(),
            root_squash: false,
        };
        let mut variables = ENVIRONMENT;
        [variables[0].1, variables[1].1] = self.keys;
        let (environment, state) = (variables.into_iter().collect(), self.home.join("share"));
        let share = Share::start(
            Held,
            &config,
            &environment,
            &cache,
            &state,
            self.memory,
            handle,
        )?;
        Ok(Rig {
            runtime: Some(runtime),
            share,
            cache,
        })
    }
}

pub struct Rig {
    runtime: Option<Runtime>,
    pub share: Arc<Share>,
    pub cache: Arc<Cache>,
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.share.stop();
        self.runtime = None;
        self.cache.close();
    }
}

impl Rig {
    pub fn run<T>(&self, call: impl Future<Output = T>) -> T {
        let limited = async { tokio::time::timeout(Duration::from_secs(240), call).await };
        let runtime = self.runtime.as_ref().unwrap();
        runtime.block_on(limited).expect("the share hangs")
    }

    /// Another share on the same drives, which the caller must stop.
    pub fn neighbour(&self, home: &Path, source: &Path) -> Arc<Share> {
        let config = ShareConfig {
            name: "other".into(),
            source: Source::Directory(source.into()),
            ..self.share.config().clone()
        };
        let environment = ENVIRONMENT.into_iter().collect();
        let handle = self.runtime.as_ref().unwrap().handle();
        let other = Share::start(
            Held,
            &config,
            &environment,
            &self.cache,
            home,
            64 << 20,
            handle,
        );
        let other = other.unwrap();
        Share::introduce(&[Arc::clone(&self.share), Arc::clone(&other)]);
        other
    }

    pub fn find(&self, path: &str) -> Result<Attributes, Error> {
        let mut names = path.split('/').filter(|name| !name.is_empty());
        let root = self.run(self.share.attributes(ROOT))?;
        names.try_fold(root, |it, name| {
            self.run(self.share.lookup(it.ino, name.as_bytes()))
        })
    }

    pub fn place<'a>(&self, path: &'a str) -> Result<(Ino, &'a [u8]), Error> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.find(directory)?.ino, name.as_bytes()))
    }

    /// Opens a file for writing, and makes it if it is missing.
    pub fn open(&self, path: &str) -> Result<Ino, Error> {
        let (directory, name) = self.place(path)?;
        let create = (self.share).create(directory, name, Create::Unchecked, Changes::default());
        let created = self.run(create)?;
        if !created.is_new {
            self.run(self.share.open(created.attributes.ino, Access::Write))?;
        }
        Ok(created.attributes.ino)
    }

    pub fn write(&self, ino: Ino, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        let mut pieces = bytes.chunks(MAX_IO).zip((offset as u64..).step_by(MAX_IO));
        pieces.try_for_each(|(piece, at)| self.run(self.share.write(ino, at, piece, false)))
    }

    pub fn change(&self, ino: Ino, edit: impl FnOnce(&mut Changes)) -> Result<(), Error> {
        let mut changes = Changes::default();
        edit(&mut changes);
        self.run(self.share.set_attributes(ino, changes))
    }

    pub fn commit(&self, ino: Ino) {
        self.run(self.share.commit(ino)).unwrap();
    }

    pub fn close(&self, ino: Ino) {
        self.run(self.share.close(ino, Access::Write)).unwrap();
    }

    /// Opens a file, replaces its bytes and closes it.
    pub fn save(&self, path: &str, bytes: &[u8]) -> Ino {
        let ino = self.open(path).unwrap();
        self.change(ino, |it| it.size = Some(0)).unwrap();
        self.write(ino, 0, bytes).unwrap();
        self.close(ino);
        ino
    }

    pub fn read(&self, ino: Ino) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        loop {
            // Not a whole number of blocks.
            let data = self.run(self.share.read(ino, bytes.len() as u64, 1_000_003))?;
            bytes.extend_from_slice(&data.bytes);
            if data.is_end {
                return Ok(bytes);
            }
        }
    }

    pub fn load(&self, path: &str) -> Result<Vec<u8>, Error> {
        self.read(self.find(path)?.ino)
    }

    pub fn mkdir(&self, path: &str) -> Result<(), Error> {
        let (directory, name) = self.place(path)?;
        let make = self
            .share
            .make_directory(directory, name, Changes::default());
        self.run(make).map(drop)
    }

    pub fn remove(&self, path: &str) -> Result<(), Error> {
        let (directory, name) = self.place(path)?;
        self.run(self.share.remove(directory, name)).map(drop)
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<(), Error> {
        let (from, to) = (self.place(from)?, self.place(to)?);
        let rename = self.share.rename(from.0, from.1, to.0, to.1);
        self.run(rename).map(drop)
    }

    /// In order, fetched a few at a time.
    pub fn names(&self, path: &str) -> Result<Vec<String>, Error> {
        let (directory, mut names, mut after) = (self.find(path)?.ino, Vec::new(), 0);
        loop {
            let page = self.run(self.share.list(directory, after, 3))?;
            after = page.entries.last().map_or(after, |entry| entry.cookie);
            names.extend(page.entries.into_iter().map(|entry| entry.name));
            if page.is_end {
                names.sort();
                return Ok(names);
            }
        }
    }

    pub fn backlog(&self) -> Backlog {
        self.share.status().backlog
    }

    #[track_caller]
    pub fn flush(&self) -> Backlog {
        let mut said = None;
        wait_for("the uploads", || {
            let backlog = self.backlog();
            if backlog.error != said {
                eprintln!("{:?}", backlog.error);
                said = backlog.error.clone();
            }
            (backlog.pending == 0).then_some(backlog)
        })
    }

    /// Waits until uploads fail, and returns why.
    pub fn trouble(&self) -> String {
        wait_for("an upload to fail", || self.backlog().error)
    }
}
