//! Builds a manifest from a listing, in three streaming passes: sort the keys, place the objects
//! and their inodes, and write the directories.
//!
//! The sections that every manifest has are written here, and the file system in `image`.

mod image;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::devices::{Devices, Geometry, MAX_DEVICES};
use super::erofs::BLOCK;
use super::error::Error;
use super::escape::TakenTags;
use super::layout::Layout;
use super::manifest::{Header, OFFSET, Section};
use super::pages::{self, PAGE};
use super::raw::{self, Only};
use super::record::{self, MAX_FIELD, ObjectVersion, Record};
use super::sort::Sorter;
use super::table::{self, Size};
use super::task::Cancel;
use crate::config::Format;
use crate::origin::{Object, Origin};

/// The part of `memory` that is kept from the sorter, for file buffers and the taken tags.
const BUFFERS: u64 = 1 << 20;

/// What a build works with.
pub struct Site {
    pub origin: Arc<dyn Origin>,
    /// What the manifest records as its source.
    pub source: String,
    pub format: Format,
    pub geometry: Geometry,
    pub shards: Option<u32>,
    /// The empty file that becomes the manifest.
    pub file: File,
    /// Where spill files go.
    pub directory: PathBuf,
    pub memory: u64,
    pub cancel: Cancel,
}

pub struct Builder {
    site: Site,
    keys: Sorter,
    /// Set for a raw dataset.
    only: Option<Only>,
}

/// What the first pass finds out about the sorted keys.
struct Survey {
    /// Those that are not empty.
    objects: u64,
    taken: TakenTags,
    /// Where they go if one disk is too small.
    devices: Devices,
}

impl Builder {
    pub fn new(site: Site) -> Result<Self, Error> {
        let keys = site.sorter().map_err(Error::at(&site.directory))?;
        let only = (site.format == Format::Raw).then(Only::default);
        Ok(Self { site, keys, only })
    }

    pub fn add(&mut self, page: &[Object]) -> Result<(), Error> {
        let mut value = Vec::new();
        for object in page {
            if object.key.len().max(object.identity.len()) > MAX_FIELD {
                let start = String::from_utf8_lossy(&object.key[..object.key.len().min(80)]);
                let start = start.into_owned();
                return Err(Error::LongKey { start });
            }
            if let Some(only) = &mut self.only
                && !only.admit(object, self.site.origin.location())?
            {
                continue;
            }
            ObjectVersion::encode(object, self.site.origin.id(object), &mut value);
            let pushed = self.keys.push(&object.key, &value);
            pushed.map_err(Error::at(&self.site.directory))?;
        }
        Ok(())
    }

    /// Writes the manifest, durably, and returns its version.
    pub fn finish(self) -> Result<String, Error> {
        let Self { site, keys, .. } = self;
        let failed = Error::at(&site.directory);
        let mut header = Header::new();
        let survey = site.write_listing(keys, &mut header).map_err(failed)?;
        if survey.devices.count() > MAX_DEVICES {
            let bytes = header.bytes.get();
            return Err(Error::TooLarge { bytes });
        }
        match (site.format, site.shards) {
            (Format::Erofs, None) => site.write_image(&mut header, &survey)?,
            (Format::Erofs, Some(shards)) => site.write_shards(&mut header, &survey, shards)?,
            (Format::Raw, _) => {
                raw::check_size(header.bytes.get(), site.origin.location())?;
                site.write_raw(&mut header, &survey).map_err(failed)?;
            }
        }
        let version = header.version();
        header.seal(site.file, &site.cancel).map_err(failed)?;
        Ok(version)
    }
}

impl Site {
    fn sorter(&self) -> io::Result<Sorter> {
        let memory = self.memory.saturating_sub(BUFFERS);
        Sorter::new(&self.directory, memory, &self.cancel)
    }

    /// Writes the source and the sorted keys.
    fn write_listing(&self, keys: Sorter, header: &mut Header) -> io::Result<Survey> {
        let (mut taken, mut devices) = (TakenTags::new(), Devices::new(self.geometry));
        let source = self.source.as_bytes();
        self.file.write_all_at(source, PAGE)?;
        header.source = (PAGE..PAGE + source.len() as u64).into();

        let start = header.source.next();
        let mut listing = pages::writer(&self.file, start);
        let mut previous: Option<Vec<u8>> = None;
        let (mut objects, mut bytes, mut blocks) = (0, 0_u64, 0_u64);
        keys.drain(|key, value| {
            // A key that is written during a listing may show twice. The newest comes first.
            if previous.as_deref() == Some(key) {
                return Ok(());
            }
            key.clone_into(previous.get_or_insert_default());
            let size = ObjectVersion::decode(value)?.size;
            objects += u64::from(size > 0);
            bytes = bytes.saturating_add(size);
            blocks = blocks.saturating_add(size.div_ceil(BLOCK as u64));
            devices.add(size.div_ceil(BLOCK as u64));
            taken.note(key);
            record::write(&mut listing, key, value)
        })?;
        header.listing = (start..pages::finish(listing)?).into();
        header.bytes = bytes.into();
        header.data_blocks = blocks.into();
        Ok(Survey {
            objects,
            taken,
            devices,
        })
    }

    /// Drops all that follows the listing, takes the hash, and plans the table for a layout.
    fn begin(&self, header: &mut Header, layout: Layout, objects: u64) -> io::Result<()> {
        self.file.set_len(header.listing.range().end)?;
        header.layout = layout;

        // Hashing in large pieces is several times faster than a record at a time.
        let mut hasher = blake3::Hasher::new();
        record::write(&mut hasher, &header.layout_bytes(), self.source.as_bytes())?;
        let mut listing = pages::reader(&self.file, header.listing.range());
        while io::copy(&mut io::Read::take(&mut listing, 1 << 20), &mut hasher)? > 0 {
            self.cancel.check()?;
        }
        header.hash = hasher.finalize().into();

        let is_wide = layout != Layout::ONE_DISK;
        header.table = after(
            header.listing,
            header.table_length(Size { objects, is_wide }),
        );
        header.offsets = after(header.table, objects * OFFSET);
        Ok(())
    }

    /// Writes the table of the one object, and leaves the sections after it empty.
    fn write_raw(&self, header: &mut Header, survey: &Survey) -> io::Result<()> {
        self.begin(header, Layout::RAW, survey.objects)?;
        self.place_objects(header, |_, _, _| Ok(()))?;
        header.files = survey.objects.into();
        let empty = after(header.offsets, 0);
        (header.superblock, header.metadata, header.escapes) = (empty, empty, empty);
        Ok(())
    }

    /// Writes the table and the offsets. Visits every key, with its first block if it has one.
    fn place_objects(
        &self,
        header: &Header,
        mut visit: impl FnMut(&[u8], &ObjectVersion, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut listing = pages::reader(&self.file, header.listing.range());
        let in_table = |offset| pages::writer(&self.file, header.table.range().start + offset);
        let mut table = table::Writer::new(header.table_size(), in_table);
        let mut homes = in_table(header.table_size().stored());
        let mut offsets = pages::writer(&self.file, header.offsets.range().start);

        let mut record = Record::default();
        let mut offset = header.listing.range().start;
        while record.read(&mut listing)? {
            let version = ObjectVersion::decode(&record.value)?;
            let mut block = 0;
            if version.size > 0 {
                block = table.add(version.id, version.size)?;
                offsets.write_all(&offset.to_le_bytes())?;
                if let Some(stripe) = header.layout.stripe() {
                    homes.write_all(&[stripe.home(&record.key)])?;
                }
            }
            visit(&record.key, &version, block)?;
            offset += record.stored_length();
        }
        table.finish()?;
        homes.flush()?;
        offsets.flush()
    }
}

fn after(section: Section, length: u64) -> Section {
    (section.next()..section.next() + length).into()
}
