//! The READ that stays on its core: SEQUENCE, PUTFH and READ, as Linux sends them.
//!
//! Once a core knows the session and the volume, this takes no lock and allocates nothing. It only
//! ever says yes. Whatever is unusual or wrong is left to a `compound`, which names the error.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;

use super::compound::Reply;
use super::exports::{Tree, Version};
use super::handle::{FileId, Handle};
use super::limits::MAX_TRANSFER;
use super::op::{Preamble, Read, Sequence, code};
use super::rpc::{self, Call, HEADER_BYTES};
use super::session::Session;
use super::xdr::{Decoder, Encode, padding, patch};
use super::{Service, Status};
use crate::buffer::BLOCK;
use crate::cache::LocalVolume;
use crate::config::admits;
use crate::share::{Share, View};

const LONGEST_TAG: usize = 16;
/// A reply up to its data, with the longest tag.
const HEAD_BYTES: usize = 108 + LONGEST_TAG;
/// The volumes that a core knows at once, and for how long it knows one that is not read.
const VOLUMES: usize = 1024;
const FORGET_AFTER: Duration = Duration::from_secs(5);

/// A READ that has been admitted, and lacks only its bytes.
pub struct Hit {
    /// Its reply up to the data.
    pub head: ArrayVec<u8, HEAD_BYTES>,
    pub volume: LocalVolume,
    /// Where its bytes are in the volume. They lie in no more blocks than one read may have.
    pub start: u64,
    pub len: u32,
    /// Its session has few slots left.
    pub is_crowded: bool,
    pub handle: Handle,
}

/// One core's handles on what it reads.
pub struct Volumes(HashMap<FileId, Known>);

struct Known {
    source: Source,
    volume: LocalVolume,
    used: Instant,
}

enum Source {
    Dataset(Arc<Version>),
    File(Arc<Share>, Arc<View>),
}

/// What a connection knows of its client.
pub struct Peer {
    pub address: IpAddr,
    pub session: Option<Arc<Session>>,
}

impl Hit {
    #[inline]
    pub fn admit(
        call: &Call,
        peer: &mut Peer,
        volumes: &mut Volumes,
        service: &Service,
        now: Instant,
    ) -> Option<Self> {
        let (tag, sequence, handle, read) = decode(call.arguments.clone()).ok()??;
        let is_it = |it: &Arc<Session>| it.id == sequence.session && !it.is_destroyed();
        if !peer.session.as_ref().is_some_and(is_it) {
            peer.session = service.try_session(&sequence.session);
        }
        let (session, address) = (peer.session.as_ref()?, peer.address);
        let known = volumes.find(&handle, address, service, now)?;
        // The open is not looked up, so the file's mode must allow the read by itself.
        let is_open = read.state.boot == service.boot;
        let (block, size, is_allowed) = match &known.source {
            Source::Dataset(_) => {
                let is_shown = service.exports.shows_datasets_to(address);
                (
                    handle.block,
                    handle.size,
                    is_shown && (is_open || read.state.is_anonymous()),
                )
            }
            Source::File(share, view) => {
                let config = share.config();
                let may_read = match config.root_squash {
                    true => call.user.squashed().may_read(view.attributes()),
                    false => call.user.may_read(view.attributes()),
                };
                (
                    0,
                    view.size(),
                    is_open && may_read && admits(&config.clients, address),
                )
            }
        };
        let left = size.checked_sub(read.offset)?;
        let longest = MAX_TRANSFER - (read.offset % BLOCK as u64) as u32;
        let len = left.min(read.count.min(longest).into()) as u32;
        let is_inside = block.checked_add(size.div_ceil(BLOCK as u64))? <= known.volume.blocks();
        let fits = len + HEAD_BYTES as u32 <= session.channel.reply && session.channel.ops >= 3;
        if !(is_allowed
            && is_inside
            && fits
            && len > 0
            && session.pass(&sequence, service.seconds(now)))
        {
            return None;
        }

        let (mut head, ok) = (ArrayVec::new(), Status::OK.0);
        rpc::begin(call.xid, &mut head);
        head.u32(ok).opaque(tag).u32(3).u32(code::SEQUENCE).u32(ok);
        session.encode(&sequence, &mut head);
        head.u32(code::PUTFH).u32(ok).u32(code::READ).u32(ok);
        head.bool(u64::from(len) == left).u32(len);
        rpc::seal(&mut head, len as usize + padding(len as usize).len());
        Some(Self {
            head,
            volume: known.volume.clone(),
            start: block * BLOCK as u64 + read.offset,
            len,
            is_crowded: session.is_crowded(&sequence),
            handle,
        })
    }

    /// The length of its whole reply.
    #[inline]
    pub fn reply_bytes(&self) -> usize {
        self.head.len() + (self.len as usize).next_multiple_of(4)
    }

    #[cold]
    pub fn fail(&self, status: Status) -> Reply {
        failure(self.stem(), status)
    }

    /// Answers it when the cache has lost its bytes. A share may know where they have moved to.
    #[cold]
    pub fn recover(&self, service: Arc<Service>) -> impl Future<Output = Reply> + Send + use<> {
        let (mut bytes, handle, offset, len) = (self.stem(), self.handle, self.start, self.len);
        async move {
            let read = async {
                let share = service.exports.share(handle.export).ok_or(Status::IO)?;
                let memory = service.memory.take_for_copy(len).await?;
                Ok::<_, Status>((share.read(handle.ino, offset, len).await?, memory))
            };
            match read.await {
                Ok((data, memory)) => {
                    bytes.bool(data.is_end).opaque(&data.bytes);
                    rpc::seal(&mut bytes, 0);
                    let charges = vec![memory];
                    Reply { bytes, charges }
                }
                Err(status) => failure(bytes, status),
            }
        }
    }

    /// Its reply up to the status of the READ.
    fn stem(&self) -> Vec<u8> {
        self.head[..self.head.len() - 8].to_vec()
    }
}

fn failure(mut stem: Vec<u8>, status: Status) -> Reply {
    for at in [HEADER_BYTES, stem.len() - 4] {
        patch(&mut stem, at, status.0);
    }
    rpc::seal(&mut stem, 0);
    stem.into()
}

type Parts<'a> = (&'a [u8], Sequence, Handle, Read);

/// None if it is another compound.
#[inline]
fn decode(mut input: Decoder<'_>) -> Result<Option<Parts<'_>>, Status> {
    let Preamble {
        tag,
        minor_version,
        ops,
    } = Preamble::decode(&mut input)?;
    let is_plain = tag.len() <= LONGEST_TAG && tag.is_ascii() && minor_version == 1 && ops == 3;
    if !is_plain || input.u32()? != code::SEQUENCE {
        return Ok(None);
    }
    let sequence = Sequence::decode(&mut input)?;
    if sequence.wants_kept || input.u32()? != code::PUTFH {
        return Ok(None);
    }
    let handle = Handle::decode(input.opaque()?)?;
    if input.u32()? != code::READ {
        return Ok(None);
    }
    Ok(Some((tag, sequence, handle, Read::decode(&mut input)?)))
}

impl Volumes {
    pub fn new() -> Self {
        Self(HashMap::with_capacity(VOLUMES))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lets go of those that are not being read, so that the cache sees them as idle.
    pub fn tick(&mut self, now: Instant) {
        self.0.retain(|_, known| now - known.used < FORGET_AFTER);
    }

    #[inline]
    fn find(
        &mut self,
        handle: &Handle,
        peer: IpAddr,
        service: &Service,
        now: Instant,
    ) -> Option<&Known> {
        // All the files of a dataset are in one volume, and only their handles have a size.
        let key = if handle.size == 0 {
            handle.file()
        } else {
            (handle.export, 0)
        };
        let is_current = |known: &Known| match &known.source {
            Source::Dataset(version) => version.touch(),
            Source::File(_, view) => view.is_current(),
        };
        if !self.0.get(&key).is_some_and(is_current) {
            self.learn(key, handle, peer, service, now)?;
        }
        let known = self.0.get_mut(&key)?;
        known.used = now;
        Some(known)
    }

    #[cold]
    fn learn(
        &mut self,
        key: FileId,
        handle: &Handle,
        peer: IpAddr,
        service: &Service,
        now: Instant,
    ) -> Option<()> {
        self.0.remove(&key);
        let (volume, source) = match service.exports.tree(handle, peer).ok()? {
            Tree::Dataset(version) if handle.size > 0 => (
                LocalVolume::new(version.dataset.clone()),
                Source::Dataset(version),
            ),
            Tree::Share(share) if handle.size == 0 => {
                let view = share.view(handle.ino)?;
                (LocalVolume::new(view.clone()), Source::File(share, view))
            }
            _ => return None,
        };
        if self.0.len() >= VOLUMES {
            self.0.clear();
        }
        self.0.insert(
            key,
            Known {
                source,
                volume,
                used: now,
            },
        );
        Some(())
    }
}
