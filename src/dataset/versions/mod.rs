//! The versions of one dataset: opening saved ones, and listing the source for a new one.
//!
//! Each step is a call of its own, so that a node can find memory for it first. Dropping any of
//! the futures stops its work.

mod exchange;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures_util::{Stream, TryStreamExt};

use super::build::{Builder, Site};
use super::devices::Geometry;
use super::manifest::Manifest;
use super::store::{Draft, Store};
use super::task::{Cancel, CancelOnDrop, blocking};
use super::{Dataset, Error, MAX_NAME, OpenOptions};
use crate::config::Format;
use crate::origin::{Object, Origin};

#[derive(Clone)]
pub struct Versions {
    name: String,
    origin: Arc<dyn Origin>,
    format: Format,
    geometry: Geometry,
    shards: Option<u32>,
    store: Store,
}

/// All of a source's keys, not yet laid out.
pub struct Listed {
    versions: Versions,
    draft: Draft,
    builder: Builder,
    running: CancelOnDrop,
}

/// A version whose table is not in memory.
pub struct Candidate {
    versions: Versions,
    manifest: Manifest,
    /// Set if it comes from a listing, and is not saved yet.
    draft: Option<Draft>,
    /// Saving it does not make it current.
    is_aside: bool,
}

impl Versions {
    pub fn new(name: &str, origin: Arc<dyn Origin>, state_dir: &Path) -> Result<Self, Error> {
        Self::in_format(Format::Erofs, name, origin, state_dir)
    }

    /// Each format of a source has versions of its own.
    pub fn in_format(
        format: Format,
        name: &str,
        origin: Arc<dyn Origin>,
        state_dir: &Path,
    ) -> Result<Self, Error> {
        check_name(name)?;
        Ok(Self {
            name: name.to_owned(),
            store: Store::new(state_dir, name, &source(format, &*origin)),
            geometry: Geometry::default(),
            shards: None,
            format,
            origin,
        })
    }

    /// Lays new versions out over this many shards. One with another count is not current.
    pub fn sharded(self, shards: Option<u32>) -> Self {
        Self { shards, ..self }
    }

    /// Lays new versions out on smaller devices. Saved ones stay as they are.
    #[cfg(feature = "internals")]
    pub fn with_geometry(self, geometry: Geometry) -> Self {
        let chunk = geometry.chunk_blocks;
        assert!(Geometry::is_chunk_size(chunk) && geometry.holds(chunk.into()));
        Self { geometry, ..self }
    }

    pub fn origin(&self) -> &Arc<dyn Origin> {
        &self.origin
    }

    /// Every saved version, with the time at which its manifest was written.
    pub async fn saved(&self) -> Result<Vec<(String, SystemTime)>, Error> {
        self.with_store(|store, _| store.versions()).await
    }

    /// The version that was made current last, unless the number of shards has changed since.
    pub async fn current(&self) -> Result<Option<Candidate>, Error> {
        let manifest = self.with_store(Store::current).await?;
        let manifest = manifest.filter(|manifest| manifest.shards() == self.shards);
        Ok(manifest.map(|manifest| self.candidate(manifest, None)))
    }

    /// One of [`Self::saved`].
    pub async fn version(&self, version: &str) -> Result<Option<Candidate>, Error> {
        let version = version.to_owned();
        let open = self.with_store(move |store, cancel| store.open(&version, cancel));
        Ok(open.await?.map(|manifest| self.candidate(manifest, None)))
    }

    /// Lists the source, and sorts in `options.memory`. Only this step waits for the origin.
    pub async fn list(&self, options: &OpenOptions) -> Result<Listed, Error> {
        let draft = self.with_store(Store::draft).await?;
        self.list_into(draft, options).await
    }

    /// Deletes a version's manifest. A dataset that is open on it goes on working.
    pub async fn delete(&self, version: &str) -> Result<(), Error> {
        let version = version.to_owned();
        (self.with_store(move |store, _| store.delete(&version))).await
    }

    /// Whether a dataset of this name has been listed, from whatever source.
    pub fn has_any(name: &str, state_dir: &Path) -> bool {
        Store::has_any(state_dir, name)
    }

    /// Deletes every manifest of a dataset, from whatever source.
    pub async fn delete_all(name: &str, state_dir: &Path) -> Result<(), Error> {
        check_name(name)?;
        let (name, state_dir) = (name.to_owned(), state_dir.to_owned());
        blocking(move || Store::delete_all(&state_dir, &name)).await
    }

    /// All the steps in one: the current version if one is saved and wanted, or else a new one.
    pub async fn open(&self, options: OpenOptions) -> Result<Arc<Dataset>, Error> {
        let wanted = !options.relist;
        if wanted && let Some(saved) = self.current().await? {
            return saved.load(options.memory).await;
        }
        let draft = self.with_store(Store::draft).await?;
        // Another process may have listed while this one waited for the draft.
        if wanted && let Some(saved) = self.current().await? {
            return saved.load(options.memory).await;
        }
        let listed = self.list_into(draft, &options).await?;
        listed.finish().await?.load(options.memory).await
    }

    async fn list_into(
        &self,
        draft: (Draft, File),
        options: &OpenOptions,
    ) -> Result<Listed, Error> {
        let pages = Arc::clone(&self.origin).list().err_into();
        self.build(draft, pages, options).await
    }

    async fn build<E: From<Error>>(
        &self,
        (draft, file): (Draft, File),
        mut pages: impl Stream<Item = Result<Vec<Object>, E>> + Unpin,
        options: &OpenOptions,
    ) -> Result<Listed, E> {
        let running = CancelOnDrop::default();
        let site = Site {
            origin: Arc::clone(&self.origin),
            source: source(self.format, &*self.origin),
            format: self.format,
            geometry: self.geometry,
            shards: self.shards,
            file,
            directory: self.store.directory.clone(),
            memory: options.memory,
            cancel: running.0.clone(),
        };
        let mut builder = blocking(move || Builder::new(site)).await?;
        let mut listed = 0;
        while let Some(page) = pages.try_next().await? {
            listed += page.len() as u64;
            builder = blocking(move || builder.add(&page).map(|()| builder)).await?;
            if let Some(progress) = &options.progress {
                progress.store(listed, Ordering::Relaxed);
            }
        }
        Ok(Listed {
            versions: self.clone(),
            draft,
            builder,
            running,
        })
    }

    fn candidate(&self, manifest: Manifest, draft: Option<Draft>) -> Candidate {
        Candidate {
            versions: self.clone(),
            manifest,
            draft,
            is_aside: false,
        }
    }

    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store, &Cancel) -> T + Send + 'static,
    ) -> T {
        let waiting = CancelOnDrop::default();
        let (store, cancel) = (self.store.clone(), waiting.0.clone());
        blocking(move || work(&store, &cancel)).await
    }
}

impl Listed {
    /// Writes the manifest. Nothing of it stays unless the result is loaded.
    pub async fn finish(self) -> Result<Candidate, Error> {
        let (versions, draft, builder) = (self.versions, self.draft, self.builder);
        let version = blocking(move || builder.finish()).await?;
        let cancel = self.running.0.clone();
        blocking(move || {
            let manifest = draft.open(&version, &cancel)?;
            Ok(versions.candidate(manifest, Some(draft)))
        })
        .await
    }
}

impl Candidate {
    pub fn version(&self) -> String {
        self.manifest.header.version()
    }

    pub fn shards(&self) -> Option<u32> {
        self.manifest.shards()
    }

    /// Has it saved beside the current version, and not in its place.
    pub fn aside(mut self) -> Self {
        self.is_aside = true;
        self
    }

    /// What [`Dataset::resident_bytes`] will be.
    pub fn resident_bytes(&self) -> u64 {
        self.manifest.table_bytes()
    }

    /// Reads the table, if it fits in `memory`. A version from a listing is saved, and becomes the
    /// current one unless it is [set aside](Self::aside).
    pub async fn load(self, memory: u64) -> Result<Arc<Dataset>, Error> {
        let waiting = CancelOnDrop::default();
        let cancel = waiting.0.clone();
        blocking(move || {
            let (version, Versions { name, origin, .. }) = (self.version(), self.versions);
            let dataset = Dataset::load(name, origin, self.manifest, memory, &cancel)?;
            save(self.draft, &version, self.is_aside)?;
            Ok(Arc::new(dataset))
        })
        .await
    }

    /// As [`Self::load`], for a version that is in memory already.
    pub async fn save(self) -> Result<(), Error> {
        let version = self.version();
        blocking(move || save(self.draft, &version, self.is_aside)).await
    }
}

fn save(draft: Option<Draft>, version: &str, is_aside: bool) -> Result<(), Error> {
    let Some(draft) = draft else { return Ok(()) };
    draft.save(version)?;
    match is_aside {
        true => Ok(()),
        false => draft.point_at(version),
    }
}

/// What manifests are saved under.
fn source(format: Format, origin: &dyn Origin) -> String {
    match format {
        Format::Erofs => origin.location().to_owned(),
        Format::Raw => format!("raw:{}", origin.location()),
    }
}

pub fn is_name(name: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    name.len() <= MAX_NAME && name.bytes().all(allowed) && !name.trim_matches('.').is_empty()
}

fn check_name(name: &str) -> Result<(), Error> {
    match is_name(name) {
        true => Ok(()),
        false => Err(Error::Name(name.to_owned())),
    }
}
