//! The manifest file: its header, and verified reads of its sections.
//!
//! docs/manifest-format.md describes the format. Files that exist must open in every later release.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::devices;
use super::error::{Error, damage};
use super::layout::{Layout, Scheme};
use super::pages::{BUFFER, PAGE, Pages};
use super::record::{MAX_FIELD, ObjectVersion, Record};
use super::shards::Shards;
use super::table::{GUARD, NARROW_BLOCKS, Size, Table, WIDE_BLOCKS};
use super::task::Cancel;
use crate::origin::Object;

const MAGIC: [u8; 8] = *b"FBMANIFS";
const FORMAT: u32 = 1;
/// Bytes per object in the `offsets` section.
pub const OFFSET: u64 = 8;
/// A manifest up to this size (about a million files) is verified whole when it is opened, since
/// an error at start-up is better than one in a job. A larger one would delay a restart.
const VERIFY_WHOLE: u64 = 256 << 20;

/// A range of the file's bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Section {
    start: U64,
    end: U64,
}

impl Section {
    pub fn range(self) -> Range<u64> {
        self.start.get()..self.end.get()
    }

    pub fn length(self) -> u64 {
        self.end.get() - self.start.get()
    }

    /// Where the section after this one starts.
    pub fn next(self) -> u64 {
        self.end.get().next_multiple_of(PAGE)
    }
}

impl From<Range<u64>> for Section {
    fn from(range: Range<u64>) -> Self {
        Self {
            start: range.start.into(),
            end: range.end.into(),
        }
    }
}

/// The first page. The meaning of its first three fields is the same in every format.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    /// CRC-32C of the rest of the page.
    checksum: U32,
    format: U32,
    pub layout: Layout,
    pub hash: [u8; 32],
    pub files: U64,
    pub bytes: U64,
    pub escaped: U64,
    /// Blocks that objects fill.
    pub data_blocks: U64,
    pub source: Section,
    pub listing: Section,
    pub table: Section,
    pub offsets: Section,
    pub superblock: Section,
    pub metadata: Section,
    pub escapes: Section,
    /// The rest of the layout: the most blocks on an extra device. Zero if there are none.
    pub device_blocks: U32,
    /// With shards: the lowest address that a chunk may have, and the parts of all objects.
    pub first_lane: U32,
    pub parts: U64,
    reserved: [u8; 3872],
}

const _: () = assert!(size_of::<Header>() == PAGE as usize);

impl Header {
    pub fn new() -> Self {
        Self {
            magic: MAGIC,
            format: FORMAT.into(),
            layout: Layout::ONE_DISK,
            ..Self::new_zeroed()
        }
    }

    /// The hash as NQNs and file names hold it.
    pub fn version(&self) -> String {
        blake3::Hash::from_bytes(self.hash).to_hex()[..32].to_owned()
    }

    /// The layout's parameters, as the hash covers them.
    pub fn layout_bytes(&self) -> Vec<u8> {
        let mut bytes = self.layout.as_bytes().to_vec();
        if self.layout.devices() > 0 {
            bytes.extend(self.device_blocks.as_bytes());
        }
        bytes
    }

    /// The blocks of the table that the metadata fills. The objects end where it starts.
    pub fn metadata_span(&self) -> Range<u64> {
        let start = GUARD + self.data_blocks.get();
        start..start + self.metadata.length() / PAGE
    }

    /// The size of namespace 1, where there are extra devices.
    pub fn first_disk_blocks(&self) -> u64 {
        self.metadata.length() / PAGE + 2 * GUARD
    }

    /// The length of the `table` section: the table, and with shards each object's home.
    pub fn table_length(&self, size: Size) -> u64 {
        size.stored() + self.layout.stripe().map_or(0, |_| size.objects)
    }

    pub fn table_size(&self) -> Size {
        Size {
            objects: self.offsets.length() / OFFSET,
            is_wide: self.layout != Layout::ONE_DISK,
        }
    }

    /// Completes a file whose sections are written, and makes it durable.
    pub fn seal(mut self, file: File, cancel: &Cancel) -> io::Result<()> {
        self.checksum = self.checksum().into();
        file.write_all_at(self.as_bytes(), 0)?;
        let pages = self.pages(file);
        pages.seal(cancel)?;
        pages.file.sync_all()
    }

    fn checksum(&self) -> u32 {
        crc_fast::crc32_iscsi(&self.as_bytes()[std::mem::offset_of!(Self, format)..])
    }

    fn pages(&self, file: File) -> Pages {
        let [a, b, c, d, ..] = self.hash;
        Pages {
            file,
            end: self.escapes.next(),
            seed: u32::from_le_bytes([a, b, c, d]),
        }
    }

    /// Whether later arithmetic on these fields is safe, in a file of `length` bytes.
    fn is_consistent(&self, length: u64) -> bool {
        let sections = [
            self.source,
            self.listing,
            self.table,
            self.offsets,
            self.superblock,
            self.metadata,
            self.escapes,
        ];
        let bounds = sections.iter().flat_map(|s| [s.start.get(), s.end.get()]);
        if ![PAGE].into_iter().chain(bounds).chain([length]).is_sorted() {
            return false;
        }
        let size = self.table_size();
        let most = if size.is_wide {
            WIDE_BLOCKS
        } else {
            NARROW_BLOCKS
        };
        let superblock = if self.layout == Layout::RAW { 0 } else { PAGE };
        self.table.length() == self.table_length(size)
            && self.parts.get() <= size.objects * u64::from(self.layout.devices())
            && self.superblock.length() == superblock
            && self.metadata.length() >= devices::table_bytes(self.layout.devices())
            && (self.data_blocks.get()).saturating_add(self.metadata.length() / PAGE)
                <= most - 2 * GUARD
    }
}

/// An open manifest.
pub struct Manifest {
    pub path: PathBuf,
    pub header: Header,
    pub scheme: Scheme,
    pages: Pages,
}

impl Manifest {
    pub fn open(file: File, path: PathBuf, cancel: &Cancel) -> Result<Self, Error> {
        let failed = Error::at(&path);
        let length = file.metadata().map_err(failed)?.len();
        let mut header = Header::new_zeroed();
        file.read_exact_at(header.as_mut_bytes(), 0)
            .map_err(failed)?;
        if header.magic != MAGIC || header.checksum != header.checksum() {
            return Err(failed(damage("the header fails its checksum")));
        }
        let Some(scheme) = header.layout.scheme().filter(|_| header.format == FORMAT) else {
            return Err(Error::Newer { path });
        };
        let pages = header.is_consistent(length).then(|| header.pages(file));
        let Some(pages) = pages.filter(|pages| pages.file_length() == length) else {
            return Err(failed(damage("its length does not match its header")));
        };
        if length <= VERIFY_WHOLE {
            for start in (PAGE..pages.end).step_by(BUFFER) {
                cancel.check().map_err(failed)?;
                let end = pages.end.min(start + BUFFER as u64);
                pages.read(start..end).map_err(failed)?;
            }
        }
        Ok(Self {
            path,
            header,
            scheme,
            pages,
        })
    }

    pub fn is_of(&self, location: &str) -> Result<bool, Error> {
        let source = self.header.source;
        Ok(source.length() == location.len() as u64 && self.read(source.range())? == location)
    }

    /// The number of shards, if it is laid out in shards.
    pub fn shards(&self) -> Option<u32> {
        self.header.layout.stripe().map(|stripe| stripe.shards)
    }

    /// What [`Self::table`] and [`Self::shard_tables`] take in memory.
    pub fn table_bytes(&self) -> u64 {
        let (size, parts) = (self.header.table_size(), self.header.parts.get());
        let shards = |stripe| Shards::resident(stripe, size.objects, parts);
        size.resident() + self.header.layout.stripe().map_or(0, shards)
    }

    /// Refuses a table unless it fits in `memory`, with those of its shards.
    pub fn table(&self, memory: u64, cancel: &Cancel) -> Result<Table, Error> {
        let header = &self.header;
        let (size, metadata) = (header.table_size(), header.metadata_span());
        let (objects, needed) = (size.objects, self.table_bytes());
        if needed > memory {
            return Err(Error::Memory {
                objects,
                needed,
                memory,
            });
        }
        let rows = self.pages.reader(header.table.range());
        Table::load(rows, size, metadata, &header.hash, cancel).map_err(Error::at(&self.path))
    }

    /// The blocks of the table that each extra device holds.
    pub fn devices(&self) -> Result<Vec<Range<u64>>, Error> {
        if self.scheme != Scheme::Devices {
            return Ok(Vec::new());
        }
        let spans = devices::spans(&self.device_table()?, self.header.data_blocks.get());
        spans.map_err(Error::at(&self.path))
    }

    /// What each shard holds, if it is laid out in shards.
    pub fn shard_tables(&self, table: &Table, cancel: &Cancel) -> Result<Option<Shards>, Error> {
        let header = &self.header;
        let Some(stripe) = header.layout.stripe() else {
            return Ok(None);
        };
        let Range { start, end } = header.table.range();
        let homes = self.pages.reader(start + header.table_size().stored()..end);
        let shards = Shards::load(homes, header, stripe, table, &self.device_table()?, cancel);
        shards.map(Some).map_err(Error::at(&self.path))
    }

    fn device_table(&self) -> Result<Bytes, Error> {
        let start = self.header.metadata.range().start;
        self.read(start..start + devices::table_bytes(self.header.layout.devices()))
    }

    pub fn read(&self, range: Range<u64>) -> Result<Bytes, Error> {
        self.pages.read(range).map_err(Error::at(&self.path))
    }

    /// The object of a row of the table.
    pub fn object(&self, row: u32) -> Result<Object, Error> {
        let read = || {
            let at = self.header.offsets.start.get() + u64::from(row) * OFFSET;
            let mut offset = U64::ZERO;
            (self.pages.reader(at..at + OFFSET)).read_exact(offset.as_mut_bytes())?;
            let end = self.header.listing.end.get();
            let listing = self.pages.reader(offset.get().min(end)..end);
            // Most records are far shorter than this, and so cost one page.
            let mut listing = BufReader::with_capacity(MAX_FIELD / 32, listing);
            let mut record = Record::default();
            record.read(&mut listing)?;
            Ok(ObjectVersion::decode(&record.value)?.to_object(record.key))
        };
        read().map_err(Error::at(&self.path))
    }

    /// The key of each row of the table, in order.
    pub fn keys(&self) -> impl Iterator<Item = Result<Vec<u8>, Error>> + '_ {
        let records = self.records(self.header.listing);
        let row = |(key, value): (_, Vec<u8>)| {
            let version = ObjectVersion::decode(&value).map_err(Error::at(&self.path))?;
            Ok((version.size > 0).then_some(key))
        };
        records.filter_map(move |record| record.and_then(row).transpose())
    }

    pub fn escapes(&self) -> impl Iterator<Item = Result<(Vec<u8>, Vec<u8>), Error>> + '_ {
        self.records(self.header.escapes)
    }

    fn records(&self, section: Section) -> impl Iterator<Item = Result<(Vec<u8>, Vec<u8>), Error>> {
        let section = self.pages.reader(section.range());
        let mut input = Some(BufReader::with_capacity(BUFFER, section));
        std::iter::from_fn(move || {
            let mut record = Record::default();
            match record.read(input.as_mut()?) {
                Ok(found) => found.then_some(Ok((record.key, record.value))),
                Err(error) => {
                    input = None;
                    Some(Err(Error::at(&self.path)(error)))
                }
            }
        })
    }
}
