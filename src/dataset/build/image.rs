//! Lays a sorted listing out as an EROFS file system: on one disk, on extra devices or in shards.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use zerocopy::{FromZeros, IntoBytes};

use super::{Site, Survey, after};
use crate::dataset::deal::{Dealer, HEAD, Stripe};
use crate::dataset::devices::{self, MAX_DEVICES};
use crate::dataset::directories::{Area, Names, ROOT_NID};
use crate::dataset::erofs::format::{self, BLOCK, CHUNK_INDEX, DeviceSlot, Superblock};
use crate::dataset::error::Error;
use crate::dataset::escape::TakenTags;
use crate::dataset::layout::Layout;
use crate::dataset::manifest::Header;
use crate::dataset::pages::{self, PAGE};
use crate::dataset::record::{ObjectVersion, Record};
use crate::dataset::table::{GUARD, NARROW_BLOCKS};
use crate::dataset::tree::{Places, Totals, Tree};

impl Site {
    /// Lays a file system out on one disk if it fits, and otherwise with extra devices.
    pub(super) fn write_image(&self, header: &mut Header, survey: &Survey) -> Result<(), Error> {
        let failed = Error::at(&self.directory);
        // The metadata's size is not known until it is written, so a near miss is laid out twice.
        if self.geometry.holds(header.data_blocks.get()) {
            (self.begin(header, Layout::ONE_DISK, survey.objects)).map_err(failed)?;
            let inodes =
                (self.write_tree(header, &survey.taken, Places::OneDisk)).map_err(failed)?;
            let end = header.metadata_span().end;
            if self.geometry.holds(end - GUARD) {
                return self.write_superblock(header, inodes, (end + GUARD) as u32);
            }
        }

        let devices = &survey.devices;
        let layout = Layout::on_devices(devices.count(), self.geometry);
        header.device_blocks = self.geometry.device_blocks.into();
        self.begin(header, layout, survey.objects).map_err(failed)?;
        let inodes = self.write_tree(header, &survey.taken, Places::Devices(devices));
        let inodes = inodes.map_err(failed)?;
        self.write_devices(header, inodes, |blocks| devices.table(blocks))
    }

    /// Lays a file system out over shards.
    ///
    /// Their addresses start past the end of the first disk, so that reads fail if a mount names
    /// that in place of a shard. Its size is guessed, and a guess that was short is laid out again.
    pub(super) fn write_shards(
        &self,
        header: &mut Header,
        survey: &Survey,
        shards: u32,
    ) -> Result<(), Error> {
        let failed = Error::at(&self.directory);
        let (stripe, end) = (
            Stripe::new(shards, self.geometry),
            self.geometry.device_blocks,
        );
        let dealt = self.deal(header, stripe).map_err(failed)?;
        header.device_blocks = end.into();
        header.parts = dealt.parts.iter().sum::<u64>().into();

        let indexes = stripe.chunks(header.data_blocks.get()) * CHUNK_INDEX as u64;
        let mut first = HEAD + (4 * header.listing.length() + indexes) / PAGE;
        loop {
            let Some(lanes) = dealt.lanes(first, end) else {
                return Err(self.refusal(header, shards, first).unwrap_or_else(failed));
            };
            header.first_lane = (first as u32).into();
            (self.begin(header, Layout::in_shards(stripe), survey.objects)).map_err(failed)?;
            let places = Places::Shards(Dealer::new(stripe), lanes);
            let inodes = (self.write_tree(header, &survey.taken, places)).map_err(failed)?;
            if header.first_disk_blocks() <= first {
                return self.write_devices(header, inodes, |blocks| dealt.table(lanes, blocks));
            }
            first = header.first_disk_blocks();
        }
    }

    /// Deals all of the listing out.
    fn deal(&self, header: &Header, stripe: Stripe) -> io::Result<Dealer> {
        let mut listing = pages::reader(&self.file, header.listing.range());
        let (mut dealer, mut record) = (Dealer::new(stripe), Record::default());
        while record.read(&mut listing)? {
            self.cancel.check()?;
            let blocks = ObjectVersion::decode(&record.value)?
                .size
                .div_ceil(BLOCK as u64);
            dealer.deal(stripe.home(&record.key), blocks);
        }
        Ok(dealer)
    }

    /// For too few shards: finds the next number with which all fit, from the block `first` on.
    fn refusal(&self, header: &Header, shards: u32, first: u64) -> io::Result<Error> {
        let (end, bytes) = (self.geometry.device_blocks, header.bytes.get());
        let room = u64::from(end).saturating_sub(first + GUARD);
        let might_do = |&count: &u32| u64::from(count) * room >= header.data_blocks.get();
        for enough in (shards + 1..=MAX_DEVICES).filter(might_do) {
            let dealt = self.deal(header, Stripe::new(enough, self.geometry))?;
            if dealt.lanes(first, end).is_some() {
                return Ok(Error::FewShards {
                    bytes,
                    shards,
                    enough,
                });
            }
        }
        Ok(Error::TooLarge { bytes })
    }

    /// Writes the device table, which `table` makes from the first disk's size, and the superblock.
    fn write_devices(
        &self,
        header: &Header,
        inodes: u64,
        table: impl FnOnce(u32) -> Vec<u8>,
    ) -> Result<(), Error> {
        let blocks = header.first_disk_blocks();
        if blocks > NARROW_BLOCKS {
            let bytes = header.bytes.get();
            return Err(Error::TooLarge { bytes });
        }
        let (table, start) = (table(blocks as u32), header.metadata.range().start);
        (self.file.write_all_at(&table, start)).map_err(Error::at(&self.directory))?;
        self.write_superblock(header, inodes, blocks as u32)
    }

    fn write_superblock(&self, header: &Header, inodes: u64, blocks: u32) -> Result<(), Error> {
        let block = superblock(header, inodes, blocks);
        (self.file.write_all_at(&block, header.offsets.next())).map_err(Error::at(&self.directory))
    }

    /// Writes the table, the offsets, the inodes, the directories and the escapes. Counts the inodes.
    fn write_tree(
        &self,
        header: &mut Header,
        taken: &TakenTags,
        places: Places,
    ) -> io::Result<u64> {
        header.superblock = after(header.offsets, PAGE);
        let start = header.superblock.next();
        let offset = start + devices::table_blocks(header.layout.devices()) * PAGE;

        let mut names = Names::new(self.sorter()?);
        let escapes = tempfile::tempfile_in(&self.directory)?;
        let totals: Totals = {
            let mut inodes = pages::writer(&self.file, offset);
            let mut escapes = pages::writer(&escapes, 0);
            let hash = header.hash;
            let mut tree = Tree::new(&mut inodes, &mut escapes, &mut names, taken, hash, places)?;
            self.place_objects(header, |key, version, block| tree.add(key, version, block))?;
            let totals = tree.finish()?;
            inodes.flush()?;
            escapes.flush()?;
            totals
        };
        header.files = totals.files.into();
        header.escaped = totals.escaped.into();

        let area = Area {
            file: &self.file,
            offset,
            block: first_inode_block(header),
            inode_blocks: totals.inode_bytes.div_ceil(BLOCK as u64),
        };
        let end = offset + names.write(&area)? * BLOCK as u64;
        header.metadata = (start..end).into();

        let mut output = pages::writer(&self.file, end);
        while io::copy(&mut io::Read::take(&escapes, 1 << 20), &mut output)? > 0 {
            self.cancel.check()?;
        }
        header.escapes = (end..pages::finish(output)?).into();
        Ok(totals.files + totals.directories)
    }
}

/// Where the inodes start on the first disk: after the objects, or after the device table.
fn first_inode_block(header: &Header) -> u64 {
    match header.layout.devices() {
        0 => GUARD + header.data_blocks.get(),
        count => GUARD + devices::table_blocks(count),
    }
}

/// Block 0 of the image.
fn superblock(header: &Header, inodes: u64, blocks: u32) -> [u8; BLOCK] {
    let mut superblock = Superblock::new_zeroed();
    superblock.magic = format::MAGIC.into();
    superblock.feature_compat = (format::COMPAT_CHECKSUM | format::COMPAT_MTIME).into();
    superblock.block_bits = format::BLOCK_BITS;
    superblock.root_nid = (ROOT_NID as u16).into();
    superblock.inodes = inodes.into();
    superblock.blocks = blocks.into();
    superblock.metadata_block = (first_inode_block(header) as u32).into();
    if let count @ 1.. = header.layout.devices() {
        superblock.feature_incompat = format::INCOMPAT_DEVICES.into();
        superblock.extra_devices = (count as u16).into();
        superblock.device_table = ((GUARD * PAGE / size_of::<DeviceSlot>() as u64) as u16).into();
    }
    superblock.volume_name[..7].copy_from_slice(b"forebay");
    superblock.uuid.copy_from_slice(&header.hash[..16]);
    // Version 8 of RFC 9562. The variant bits also keep ext4's magic number from these bytes.
    superblock.uuid[6] = superblock.uuid[6] & 0x0F | 0x80;
    superblock.uuid[8] = superblock.uuid[8] & 0x3F | 0x80;

    let in_block = |superblock: &Superblock| {
        let mut block = [0; BLOCK];
        block[format::SUPERBLOCK_OFFSET..][..size_of::<Superblock>()]
            .copy_from_slice(superblock.as_bytes());
        block
    };
    superblock.checksum = format::superblock_checksum(in_block(&superblock)).into();
    in_block(&superblock)
}
