//! Turns keys, in order, into a tree: names every file and directory, and places their inodes.
//!
//! The keys under one directory are adjacent, so only the directories above the current key are
//! held. Names sort differently from keys, so they go to a sorter for `directories` to write.

use std::io::{self, Write};

use zerocopy::IntoBytes;

use super::deal::{Dealer, Lanes};
use super::devices::Devices;
use super::directories::{Heading, Names, ROOT_NID};
use super::erofs::Kind;
use super::erofs::format::{
    BLOCK, CHUNK_INDEX, CHUNK_INDEXES, ChunkIndex, DIRENT, FORMAT_CHUNKS, INODE, MODE_FILE,
    RawInode, SLOT,
};
use super::escape::{self, TakenTags};
use super::record::{self, ObjectVersion};

/// A directory whose keys are still arriving.
struct Directory {
    /// Its position in the order that directories were opened.
    number: u64,
    /// The length of its prefix of the key and of the path, the final `/` included.
    key_end: usize,
    path_end: usize,
    escaped: bool,
    /// The length of its entries, were they all in one block.
    size: u64,
    links: u32,
    /// The time of the newest key under it.
    modified: Option<i64>,
}

/// A file that waits for its name. `a` is escaped if `a/x` exists, and `a-b` comes between them.
struct Unnamed {
    key_end: usize,
    depth: usize,
    nid: u64,
}

/// What a finished tree holds.
#[derive(Default)]
pub struct Totals {
    pub files: u64,
    pub directories: u64,
    pub escaped: u64,
    /// Bytes of inodes, and of the directories and chunk indexes that are stored with theirs.
    pub inode_bytes: u64,
}

/// Where the objects are.
pub enum Places<'a> {
    /// With the metadata, at their blocks of the table.
    OneDisk,
    Devices(&'a Devices),
    /// The dealer has dealt the objects before the next one.
    Shards(Dealer, Lanes),
}

pub struct Tree<'a, W> {
    inodes: &'a mut W,
    escapes: &'a mut W,
    names: &'a mut Names,
    taken: &'a TakenTags,
    hash: [u8; 32],
    places: Places<'a>,
    /// The latest key, of which every open directory and unnamed file is a prefix.
    key: Vec<u8>,
    /// The path of the deepest open directory.
    path: Vec<u8>,
    open: Vec<Directory>,
    unnamed: Vec<Unnamed>,
    totals: Totals,
}

impl<'a, W: Write> Tree<'a, W> {
    pub fn new(
        inodes: &'a mut W,
        escapes: &'a mut W,
        names: &'a mut Names,
        taken: &'a TakenTags,
        hash: [u8; 32],
        places: Places<'a>,
    ) -> io::Result<Self> {
        let mut tree = Self {
            inodes,
            escapes,
            names,
            taken,
            hash,
            places,
            key: Vec::new(),
            path: Vec::new(),
            open: Vec::new(),
            unnamed: Vec::new(),
            totals: Totals::default(),
        };
        // The root is finished last but its nid must fit 16 bits, so it gets the first block.
        tree.skip(BLOCK)?;
        tree.push_directory(0, false);
        Ok(tree)
    }

    /// Adds the next key, whose bytes start at this block of the table, or zero if it has none.
    pub fn add(&mut self, key: &[u8], version: &ObjectVersion, block: u64) -> io::Result<()> {
        self.name_files_before(key)?;
        while !key.starts_with(&self.key[..self.deepest().key_end]) {
            self.close_directory()?;
        }
        self.key.clear();
        self.key.extend_from_slice(key);

        let mut rest = &key[self.deepest().key_end..];
        while let Some(slash) = rest.iter().position(|&byte| byte == b'/') {
            let name = &rest[..slash];
            rest = &rest[slash + 1..];
            self.open_directory(name, key.len() - rest.len());
        }
        let depth = self.open.len() - 1;
        let directory = &mut self.open[depth];
        directory.modified = directory.modified.max(Some(version.modified));
        if rest.is_empty() && version.size == 0 {
            if directory.escaped {
                self.totals.escaped += 1;
                record::write(self.escapes, key, &self.path)?;
            }
            return Ok(());
        }

        let nid = self.write_file(version, block)?;
        self.totals.files += 1;
        self.unnamed.push(Unnamed {
            key_end: key.len(),
            depth,
            nid,
        });
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<Totals> {
        while let Some(file) = self.unnamed.pop() {
            self.name_file(&file, false)?;
        }
        while !self.open.is_empty() {
            self.close_directory()?;
        }
        Ok(self.totals)
    }

    /// Writes the inode of the latest key's file, and returns its nid.
    fn write_file(&mut self, version: &ObjectVersion, block: u64) -> io::Result<u64> {
        let nid = self.make_room(INODE)?;
        let mut inode = RawInode::new(nid, MODE_FILE | 0o444, version.modified);
        inode.size = version.size.into();
        let (blocks, output) = (version.size.div_ceil(BLOCK as u64), &mut *self.inodes);
        let length = match &mut self.places {
            Places::Devices(devices) if blocks > 0 => {
                let chunks = devices.chunks(block..block + blocks);
                write_chunked(output, inode, devices.geometry.chunk_blocks, chunks)?
            }
            Places::Shards(dealer, lanes) if blocks > 0 => {
                let chunk_blocks = dealer.stripe.chunk_blocks;
                let chunks = dealer.chunks(&self.key, blocks, *lanes);
                write_chunked(output, inode, chunk_blocks, chunks)?
            }
            _ => {
                inode.block = (block as u32).into();
                output.write_all(inode.as_bytes())?;
                INODE
            }
        };
        self.totals.inode_bytes += length as u64;
        self.skip(length.next_multiple_of(SLOT) - length)?;
        Ok(nid)
    }

    /// Names the files for which `next` settles whether a directory has their name.
    fn name_files_before(&mut self, next: &[u8]) -> io::Result<()> {
        while let Some(file) = self.unnamed.pop() {
            match next.strip_prefix(&self.key[..file.key_end]) {
                Some([..b'/', ..]) => {
                    self.unnamed.push(file);
                    break;
                }
                rest => self.name_file(&file, matches!(rest, Some([b'/', ..])))?,
            }
        }
        Ok(())
    }

    fn name_file(&mut self, file: &Unnamed, shadowed: bool) -> io::Result<()> {
        let directory = &mut self.open[file.depth];
        let key = &self.key[..file.key_end];
        let name = &key[directory.key_end..];
        let escaped = (shadowed || !escape::is_valid(name))
            .then(|| self.taken.escape(name, Kind::File, &self.hash));
        let name = escaped.as_deref().unwrap_or(name);
        if escaped.is_some() || directory.escaped {
            self.totals.escaped += 1;
            let path = [&self.path[..directory.path_end], name].concat();
            record::write(self.escapes, key, &path)?;
        }
        directory.size += (DIRENT + name.len()) as u64;
        self.names.add(directory.number, name, Kind::File, file.nid)
    }

    fn open_directory(&mut self, name: &[u8], key_end: usize) {
        let valid = escape::is_valid(name);
        if valid {
            self.path.extend_from_slice(name);
        } else {
            let escaped = self.taken.escape(name, Kind::Directory, &self.hash);
            self.path.extend_from_slice(&escaped);
        }
        self.path.push(b'/');
        self.push_directory(key_end, !valid || self.deepest().escaped);
    }

    fn push_directory(&mut self, key_end: usize, escaped: bool) {
        self.open.push(Directory {
            number: self.totals.directories,
            key_end,
            path_end: self.path.len(),
            escaped,
            size: (2 * DIRENT + ".".len() + "..".len()) as u64,
            links: 2,
            modified: None,
        });
        self.totals.directories += 1;
    }

    fn close_directory(&mut self) -> io::Result<()> {
        let Some(directory) = self.open.pop() else {
            return Ok(());
        };
        let depth = self.open.len();
        let before = if depth == 0 { ROOT_NID } else { 0 } * SLOT as u64;
        let inline = before + INODE as u64 + directory.size <= BLOCK as u64;
        let mut nid = ROOT_NID;
        if depth > 0 {
            let entries = if inline { directory.size as usize } else { 0 };
            let length = (INODE + entries).next_multiple_of(SLOT);
            nid = self.make_room(length)?;
            self.skip(length)?;

            let parent = &mut self.open[depth - 1];
            let name = &self.path[parent.path_end..directory.path_end - 1];
            self.names.add(parent.number, name, Kind::Directory, nid)?;
            parent.size += (DIRENT + name.len()) as u64;
            parent.links = parent.links.saturating_add(1);
            parent.modified = parent.modified.max(directory.modified);
            self.path.truncate(parent.path_end);
        }
        let heading = Heading {
            nid,
            modified: directory.modified.unwrap_or(0),
            links: directory.links,
            depth: depth as u16,
            inline: inline.into(),
        };
        self.names.add_directory(directory.number, &heading)
    }

    fn deepest(&self) -> &Directory {
        &self.open[self.open.len() - 1]
    }

    /// Pads so that the next `length` bytes lie in one block, and returns their nid.
    fn make_room(&mut self, length: usize) -> io::Result<u64> {
        let left = BLOCK - (self.totals.inode_bytes % BLOCK as u64) as usize;
        if length > left {
            self.skip(left)?;
        }
        Ok(self.totals.inode_bytes / SLOT as u64)
    }

    fn skip(&mut self, length: usize) -> io::Result<()> {
        self.totals.inode_bytes += length as u64;
        self.inodes.write_all(&[0; BLOCK][..length])
    }
}

/// Writes an inode and the places of its chunks. Returns their length.
fn write_chunked(
    output: &mut impl Write,
    mut inode: RawInode,
    chunk_blocks: u32,
    chunks: impl Iterator<Item = ChunkIndex>,
) -> io::Result<usize> {
    inode.format = FORMAT_CHUNKS.into();
    inode.block = (CHUNK_INDEXES | chunk_blocks.ilog2()).into();
    output.write_all(inode.as_bytes())?;
    let mut length = INODE;
    for chunk in chunks {
        output.write_all(chunk.as_bytes())?;
        length += CHUNK_INDEX;
    }
    Ok(length)
}
