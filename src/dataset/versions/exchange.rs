//! Carries a version from one node to another, as its manifest's listing.
//!
//! The version's hash covers nothing else, so the receiver works all the rest out again and has to
//! trust no byte.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, stream};

use super::{Listed, Versions, source};
use crate::dataset::error::damage;
use crate::dataset::record::{MAX_FIELD, ObjectVersion, Record};
use crate::dataset::store::Store;
use crate::dataset::task::blocking;
use crate::dataset::{Error, OpenOptions};
use crate::origin::Object;

/// A saved version's listing.
pub struct Export {
    pub shards: Option<u32>,
    pub bytes: u64,
    pub pieces: BoxStream<'static, Result<Bytes, Error>>,
}

impl Versions {
    /// What its manifests record as their source.
    pub fn source(&self) -> String {
        source(self.format, &*self.origin)
    }

    /// Reads a version's listing, verified, in pieces of so many bytes.
    pub async fn export(&self, version: &str, piece: u64) -> Result<Option<Export>, Error> {
        let Some(saved) = self.version(version).await? else {
            return Ok(None);
        };
        let manifest = Arc::new(saved.manifest);
        let (shards, range) = (manifest.shards(), manifest.header.listing.range());
        let (bytes, end) = (range.end - range.start, range.end);
        let pieces = stream::iter(range.step_by(piece as usize)).then(move |start| {
            let manifest = Arc::clone(&manifest);
            blocking(move || manifest.read(start..end.min(start + piece)))
        });
        Ok(Some(Export {
            pieces: pieces.boxed(),
            shards,
            bytes,
        }))
    }

    /// Takes the whole records off the front of an exported listing.
    pub fn decode(bytes: &mut Vec<u8>) -> io::Result<Vec<Object>> {
        let (mut objects, mut record, mut used) = (Vec::new(), Record::default(), 0);
        loop {
            match record.read(&mut &bytes[used..]) {
                Ok(true) => used += record.stored_length() as usize,
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
                _ => break,
            }
            let version = ObjectVersion::decode(&record.value)?;
            if record.key.len().max(version.identity.len()) > MAX_FIELD {
                return Err(damage("a record is too long"));
            }
            objects.push(version.to_object(record.key.clone()));
        }
        bytes.drain(..used);
        Ok(objects)
    }

    /// As [`Self::list`], with another node's listing and number of shards.
    pub async fn import<E: From<Error>>(
        &self,
        shards: Option<u32>,
        pages: impl Stream<Item = Result<Vec<Object>, E>> + Unpin,
        options: &OpenOptions,
    ) -> Result<Listed, E> {
        let draft = self.with_store(Store::draft).await?;
        let versions = self.clone().sharded(shards);
        versions.build(draft, pages, options).await
    }

    /// Makes a saved version the one that the next start serves.
    pub async fn set_current(&self, version: &str) -> Result<(), Error> {
        let version = version.to_owned();
        (self.with_store(move |store, cancel| store.draft(cancel)?.0.point_at(&version))).await
    }
}
