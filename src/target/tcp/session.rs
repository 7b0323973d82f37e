//! The NVMe/TCP protocol on one connection, with no socket: bytes come in, and an outbox fills.

use std::sync::Arc;
use std::time::Instant;

use super::Ended;
use super::outbox::Outbox;
use crate::buffer::BLOCK;
use crate::cache::{Progress, Reader};
use crate::nvme::tcp::encode::{self, C2hData};
use crate::nvme::tcp::{self, Digests, Fault, HostPdu, Parsed, parse_host_pdu};
use crate::nvme::{Command, Status};
use crate::target::limits::{BATCH_READS, CAPSULE_DATA};
use crate::target::reads::{Reads, Request};
use crate::target::unread::Unread;
use crate::target::{Action, Meter, Outcome, QueuePair};

/// Enough for any read command that is split between two receives.
const CARRY_BYTES: usize = 256;

pub struct Session {
    queue: QueuePair,
    /// What ICReq asked for, once it has come.
    framing: Option<Framing>,
    /// The start of a PDU whose end has not arrived.
    carry: Vec<u8>,
    /// The one command whose data has been asked for.
    upload: Option<Box<Upload>>,
    has_namespaces: bool,
    pub reads: Reads,
    pub outbox: Outbox,
    /// Counts the outbox's extra bytes.
    pub unread: Unread,
    meter: Arc<Meter>,
}

#[derive(Clone, Copy, Default)]
struct Framing {
    digests: Digests,
    hpda: u8,
}

struct Upload {
    command: Command,
    len: usize,
    data: Vec<u8>,
    is_intact: bool,
}

impl Session {
    pub fn new(queue: QueuePair, unread: Unread, meter: Arc<Meter>) -> Self {
        let (reads, outbox) = Default::default();
        let carry = Vec::with_capacity(CARRY_BYTES);
        Self {
            queue,
            framing: None,
            carry,
            upload: None,
            has_namespaces: false,
            reads,
            outbox,
            unread,
            meter,
        }
    }

    /// Acts on bytes from the host.
    #[inline]
    pub fn receive(&mut self, mut input: &[u8], now: Instant) -> Result<(), Ended> {
        if !self.carry.is_empty() {
            let mut carry = std::mem::take(&mut self.carry);
            while let Parsed::Need(len) = self.take_pdu(&carry, now)? {
                if input.is_empty() {
                    self.carry = carry;
                    return Ok(());
                }
                let (more, rest) = input.split_at(input.len().min(len - carry.len()));
                carry.extend_from_slice(more);
                input = rest;
            }
            carry.clear();
            carry.shrink_to(CARRY_BYTES);
            self.carry = carry;
        }
        while let Parsed::Pdu { len, .. } = self.take_pdu(input, now)? {
            input = &input[len..];
        }
        self.carry.extend_from_slice(input);
        Ok(())
    }

    /// Acts on the PDU at the start of `input`, if all of it is there.
    #[inline]
    fn take_pdu(&mut self, input: &[u8], now: Instant) -> Result<Parsed<()>, Ended> {
        let outcome = match parse_host_pdu(input, self.framing().digests, CAPSULE_DATA) {
            Ok(Parsed::Need(len)) => Ok(Parsed::Need(len)),
            Ok(Parsed::Pdu { pdu, len }) => {
                self.act(pdu, now).map(|()| Parsed::Pdu { pdu: (), len })
            }
            Err(fault) => Err(fault.into()),
        };
        if let Err(Ended::Fault(fault)) = outcome {
            self.outbox
                .push_pdu(|out| encode::c2h_term_req(out, fault, input));
        }
        outcome
    }

    #[inline]
    fn act(&mut self, pdu: HostPdu, now: Instant) -> Result<(), Ended> {
        match (pdu, self.framing) {
            (
                HostPdu::Command {
                    command,
                    data,
                    data_ok,
                },
                Some(_),
            ) => self.execute(command, data, data_ok, now),
            (
                HostPdu::Data {
                    cid,
                    tag,
                    offset,
                    data,
                    data_ok,
                    ..
                },
                Some(_),
            ) => {
                let upload = self
                    .upload
                    .as_mut()
                    .filter(|upload| upload.command.cid() == cid);
                let upload = upload.ok_or(Fault::UnknownCommand(cid))?;
                if tag != cid {
                    return Err(Fault::UnknownTag(tag).into());
                } else if offset as usize != upload.data.len()
                    || data.len() > upload.len - upload.data.len()
                {
                    return Err(Fault::OutOfRange.into());
                }
                upload.data.extend_from_slice(data);
                upload.is_intact &= data_ok;
                match self
                    .upload
                    .take_if(|upload| upload.data.len() == upload.len)
                {
                    Some(whole) => self.execute(&whole.command, &whole.data, whole.is_intact, now),
                    None => Ok(()),
                }
            }
            (HostPdu::IcReq { digests, hpda }, None) => {
                self.framing = Some(Framing { digests, hpda });
                self.outbox
                    .push_pdu(|out| encode::ic_resp(out, digests, CAPSULE_DATA as u32));
                Ok(())
            }
            (HostPdu::Terminate, _) => Err(Ended::Terminated),
            (HostPdu::IcReq { .. }, Some(_)) => Err(Fault::Sequence("a second ICReq").into()),
            (_, None) => Err(Fault::Sequence("a PDU before ICReq").into()),
        }
    }

    #[inline]
    fn execute(
        &mut self,
        command: &Command,
        data: &[u8],
        data_ok: bool,
        now: Instant,
    ) -> Result<(), Ended> {
        let cid = command.cid();
        let action = match data_ok {
            true => self.queue.execute(command, data, now),
            false => Status::TRANSIENT_TRANSPORT_ERROR.into(),
        };
        match action {
            Action::Read {
                namespace,
                block,
                blocks,
            } => {
                if self.reads.outstanding() >= self.queue.depth() {
                    return Err(Fault::Sequence("more commands than the queue holds").into());
                }
                self.reads.push(Request {
                    cid,
                    namespace,
                    block,
                    blocks,
                });
                return Ok(());
            }
            Action::Complete(outcome) => self.respond(cid, outcome),
            Action::Data(bytes) => {
                self.start_data(cid, bytes.len());
                self.outbox.push_bytes(&bytes);
                self.end_data(cid, || tcp::digest(&bytes));
            }
            Action::NeedData(_) if self.upload.is_some() => {
                self.respond(cid, Status::COMMAND_INTERRUPTED.into())
            }
            Action::NeedData(len) => {
                let digests = self.framing().digests;
                self.outbox
                    .push_pdu(|out| encode::r2t(out, digests, cid, cid, 0, len));
                let upload = Upload {
                    command: *command,
                    len: len as usize,
                    data: Vec::new(),
                    is_intact: true,
                };
                self.upload = Some(Box::new(upload));
            }
            Action::Hold => {}
        }
        if !self.has_namespaces && !self.queue.namespaces().is_empty() {
            self.prepare_for_reads();
        }
        if self.unread.grow_to(self.outbox.extra_bytes()) {
            Ok(())
        } else {
            Err(Ended::NotReading)
        }
    }

    /// Allocates, once Connect has made this an I/O queue, all that its reads will need.
    #[cold]
    fn prepare_for_reads(&mut self) {
        let depth = self.queue.depth();
        let padding = 4 * usize::from(self.framing().hpda);
        let overhead = 2 * encode::MAX_RESPONSE_LEN + tcp::DIGEST_LEN + padding;
        self.outbox.reserve(depth.min(BATCH_READS), overhead);
        self.reads = Reads::new(&self.queue, depth, &self.meter);
        self.has_namespaces = true;
    }

    /// Takes the cache's news of one of its reads.
    #[inline]
    pub fn hear(&mut self, read: u16, news: Progress, reader: &mut Reader, now: Instant) {
        if let Some((cid, status)) = self.reads.hear(read, news, reader, now) {
            self.respond(cid, status.into());
        }
    }

    /// Frames a batch of ready reads. Each is one PDU, begun only now that all its bytes are here.
    #[inline]
    pub fn frame_reads(&mut self, reader: &Reader, batch_blocks: u32) {
        let (mut reads, mut blocks) = (0, 0);
        while reads < BATCH_READS
            && blocks < batch_blocks
            && let Some(read) = self.reads.next_ready(reader)
        {
            let request = read.request;
            let digest = self
                .framing()
                .digests
                .data
                .then(|| reader.crc(&read.bytes).to_le_bytes());
            self.start_data(request.cid, request.blocks as usize * BLOCK);
            self.outbox.push_read(read);
            self.end_data(request.cid, || digest.unwrap_or_default());
            reads += 1;
            blocks += request.blocks;
        }
    }

    pub fn queue(&self) -> &QueuePair {
        &self.queue
    }

    /// Looks after timers and events. Call it a few times a second.
    pub fn tick(&mut self, reader: &mut Reader, now: Instant) -> Result<(), Ended> {
        self.queue.check(now)?;
        self.reads.retry_deferred();
        for read in self.reads.overdue(now) {
            self.hear(read, Progress::Unavailable, reader, now);
        }
        self.take_events();
        Ok(())
    }

    /// Completes the held commands that can be.
    pub fn take_events(&mut self) {
        let digests = self.framing().digests;
        while let Some(completion) = self.queue.next_event() {
            self.outbox
                .push_pdu(|out| encode::response(out, digests, &completion));
        }
    }

    /// Carries on from a copy of its outbox, and gives the reads in it back to the cache.
    pub fn copy_outbox(&mut self, reader: &mut Reader) {
        for read in self.outbox.copy_reads(reader) {
            self.reads.sent(read, reader);
        }
        self.unread.set(self.outbox.extra_bytes());
    }

    pub fn end(mut self, reader: &mut Reader) {
        for read in self.outbox.take_reads() {
            self.reads.sent(read, reader);
        }
        self.reads.release(reader);
    }

    #[inline]
    fn start_data(&mut self, cid: u16, len: usize) {
        let Framing { digests, hpda } = self.framing();
        // TCP 3.3.2.1: the flag may stand in for the response only without SQ flow control.
        let success = !self.queue.flow_control();
        let data = C2hData {
            cid,
            offset: 0,
            len: len as u32,
            last: true,
            success,
        };
        self.outbox
            .push_pdu(|out| encode::c2h_data(out, digests, hpda, data));
    }

    #[inline]
    fn end_data(&mut self, cid: u16, digest: impl FnOnce() -> [u8; tcp::DIGEST_LEN]) {
        if self.framing().digests.data {
            self.outbox.push_bytes(&digest());
        }
        if self.queue.flow_control() {
            self.respond(cid, Outcome::SUCCESS);
        }
    }

    #[inline]
    fn respond(&mut self, cid: u16, outcome: Outcome) {
        let (digests, completion) = (self.framing().digests, self.queue.complete(cid, outcome));
        self.outbox
            .push_pdu(|out| encode::response(out, digests, &completion));
    }

    #[inline]
    fn framing(&self) -> Framing {
        self.framing.unwrap_or_default()
    }
}
