//! The one variable-length record that manifests and spill files are made of: a key and a value.

use std::io::{self, BufRead, Read, Write};

use super::error::damage;
use crate::origin::{Object, ObjectId};

/// The longest key or identity. Stores allow keys of 1024 characters and Linux paths of 4096
/// bytes; the limit keeps the buffers of a merge small.
pub const MAX_FIELD: usize = 16 << 10;
/// The two lengths in front of a record.
const LENGTHS: usize = 8;

/// A record, in buffers that are reused. Ordered by key, then by value.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Record {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

pub fn write(output: &mut impl Write, key: &[u8], value: &[u8]) -> io::Result<()> {
    let lengths = key.len() as u64 | (value.len() as u64) << 32;
    output.write_all(&lengths.to_le_bytes())?;
    output.write_all(key)?;
    output.write_all(value)
}

impl Record {
    /// Replaces this record with the next one. Returns false at the end of the input.
    pub fn read(&mut self, input: &mut impl BufRead) -> io::Result<bool> {
        if input.fill_buf()?.is_empty() {
            return Ok(false);
        }
        let mut lengths = [0; LENGTHS];
        input.read_exact(&mut lengths)?;
        let lengths = u64::from_le_bytes(lengths);
        read_field(input, &mut self.key, lengths as u32)?;
        read_field(input, &mut self.value, (lengths >> 32) as u32)?;
        Ok(true)
    }

    pub fn stored_length(&self) -> u64 {
        (LENGTHS + self.key.len() + self.value.len()) as u64
    }
}

fn read_field(input: &mut impl Read, field: &mut Vec<u8>, length: u32) -> io::Result<()> {
    // Above the longest escaped path, which is that of a key made of slashes.
    if length as usize > MAX_FIELD * 64 {
        return Err(damage("a record is too long"));
    }
    field.resize(length as usize, 0);
    input.read_exact(field)
}

/// The value of a record in the listing.
pub struct ObjectVersion<'a> {
    pub modified: i64,
    pub size: u64,
    pub id: ObjectId,
    pub identity: &'a [u8],
}

impl<'a> ObjectVersion<'a> {
    /// Encodes so that, of several versions of one key, the newest sorts first.
    pub fn encode(object: &Object, id: ObjectId, value: &mut Vec<u8>) {
        value.clear();
        value.extend_from_slice(&(object.modified ^ i64::MAX).to_be_bytes());
        value.extend_from_slice(&object.size.to_be_bytes());
        value.extend_from_slice(&id.0);
        value.extend_from_slice(&object.identity);
    }

    pub fn decode(value: &'a [u8]) -> io::Result<Self> {
        let split = || {
            let (modified, rest) = value.split_first_chunk()?;
            let (size, rest) = rest.split_first_chunk()?;
            let (id, identity) = rest.split_first_chunk()?;
            Some(Self {
                modified: i64::from_be_bytes(*modified) ^ i64::MAX,
                size: u64::from_be_bytes(*size),
                id: ObjectId(*id),
                identity,
            })
        };
        split().ok_or_else(|| damage("a record is too short"))
    }

    pub fn to_object(&self, key: Vec<u8>) -> Object {
        Object {
            key,
            size: self.size,
            identity: self.identity.to_vec(),
            modified: self.modified,
        }
    }
}
