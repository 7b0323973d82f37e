//! What the cache needs to know about a disk in order to serve it.

use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::buffer::BLOCK;
use crate::origin::{self, Body, ObjectId};

static ZEROS: [u8; BLOCK] = [0; BLOCK];

/// An object's position in its volume's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ObjectIndex(pub u32);

/// An object, as a volume holds it: whole blocks, with zeros after the last byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub id: ObjectId,
    pub index: ObjectIndex,
    pub blocks: u64,
}

/// What a volume holds from some block onward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Run {
    /// This many blocks of zeros, at least one.
    Zeros { blocks: u64 },
    /// The rest of `member`, from its block `first`. A volume may leave a member where one of its
    /// extents ends, so each extent is located afresh.
    Object { member: Member, first: u64 },
    /// Nothing: only a reader that takes this for another disk comes here, so its read fails.
    Refused,
}

/// A disk that never changes, made of objects and zeros.
pub trait Volume: Send + Sync {
    /// The name of the dataset that it is part of, whose quota and policy apply to it.
    fn dataset(&self) -> &str;

    /// The size, in blocks.
    fn blocks(&self) -> u64;

    /// Maps a block below [`Self::blocks`]. Runs for every hit: no lock, allocation or I/O.
    fn locate(&self, block: u64) -> Run;

    /// Has the CPU start loading what [`Self::locate`] will need for this block. Called for
    /// many reads in a short loop, it makes their waits for memory overlap. Returns false if the
    /// volume has too few members for that to pay.
    fn expect(&self, _block: u64) -> bool {
        false
    }

    /// Whether the node holds this member itself, so that it need not queue behind an origin.
    fn is_local(&self, index: ObjectIndex) -> bool;

    /// Fetches exactly these blocks of a member, zeros after its last byte included.
    ///
    /// Called and polled on a housekeeping thread.
    fn fetch(&self, index: ObjectIndex, blocks: Range<u64>, deadline: Instant) -> Body;

    /// If this is one of several disks: a volume that holds the members of all of them whole and in
    /// key order, and the block there at which this member starts. Prefetch follows readers there.
    fn in_key_order(&self, _: ObjectIndex) -> Option<(&dyn Volume, u64)> {
        None
    }

    /// Whether prefetch and preloads may fetch the extent with this block of a member. Hosts
    /// normally read the others from other nodes.
    fn owns(&self, _: ObjectIndex, _block: u64) -> bool {
        true
    }

    /// In a volume in key order: the first block from this one on that it owns, if one is near.
    fn next_owned(&self, block: u64) -> Option<u64> {
        Some(block)
    }

    /// In a volume in key order: about how many blocks it does not own.
    fn foreign_blocks(&self) -> u64 {
        0
    }
}

/// Follows a body of exactly `length` bytes with zeros, which must never stand in for lost bytes.
pub fn padded(body: Body, length: u64, zeros: usize) -> Body {
    let wrong_length = || origin::Error::Transient("the origin sent the wrong length".to_owned());
    stream::try_unfold(Some((body, length)), move |state| async move {
        let Some((mut body, left)) = state else {
            return Ok(None);
        };
        match body.try_next().await? {
            Some(piece) => {
                let left = left.checked_sub(piece.len() as u64);
                Ok(Some((piece, Some((body, left.ok_or_else(wrong_length)?)))))
            }
            None if left > 0 => Err(wrong_length()),
            None => Ok((zeros > 0).then(|| (Bytes::from_static(&ZEROS[..zeros]), None))),
        }
    })
    .boxed()
}
