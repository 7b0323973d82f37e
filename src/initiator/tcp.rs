//! The host's side of an NVMe/TCP connection: it moves commands out of slots and data into them.

use std::io::{self, ErrorKind, IoSliceMut, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::link::wait;
use super::slots::{Slots, Transfer};
use super::{Address, Error};
use crate::nvme::tcp::encode::{self, H2cData};
use crate::nvme::tcp::{
    ControllerPdu, Digests, Fault, MAX_OVERHEAD, Parsed, digest, parse_controller_header,
};
use crate::nvme::{Command, Completion, Sgl, Status};

/// The input buffer: one system call brings many small reads, and it still fits a core's cache.
const INPUT_LEN: usize = 256 << 10;
/// Payloads of this size go straight to their slots, since a system call costs less than the copy.
const DIRECT_LEN: usize = 32 << 10;
/// The least MAXH2CDATA that a controller may state (TCP 3.6.2.3).
const LEAST_MAX_DATA: usize = 4096;

pub(super) struct Connection {
    socket: TcpStream,
    pub peer: SocketAddr,
    digests: Digests,
    /// The controller's alignment and its largest H2CData payload, once it has sent ICResp.
    agreed: Option<(u8, usize)>,
    output: Vec<u8>,
    input: Box<[u8]>,
    unread: Range<usize>,
    payload: Option<Payload>,
    /// Whether the last payload was large, so that the next is likely to be.
    direct: bool,
}

/// The data of a C2HData PDU on its way into a slot's buffer.
struct Payload {
    cid: u16,
    start: usize,
    missing: Range<usize>,
    success: bool,
}

impl Connection {
    pub fn open(address: &Address, digests: Digests, timeout: Duration) -> Result<Self, Error> {
        let socket = dial(address, timeout).map_err(|cause| Error::Unreachable {
            address: address.clone(),
            cause,
        })?;
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let mut connection = Self {
            peer: socket.peer_addr()?,
            socket,
            digests,
            agreed: None,
            output: Vec::new(),
            input: vec![0; INPUT_LEN].into(),
            unread: 0..0,
            payload: None,
            direct: false,
        };
        append(&mut connection.output, 0, |out| {
            encode::ic_req(out, digests)
        });
        while connection.agreed.is_none() {
            wait(&mut [connection.interest()], timeout)?;
            connection.exchange(&mut Slots::new(0, 0))?;
        }
        Ok(connection)
    }

    /// Queues a command, with its data in the capsule or with `len` bytes to move apart from it.
    pub fn submit(&mut self, command: Command, in_capsule: &[u8], len: usize) {
        let sgl = match in_capsule.len() {
            0 => Sgl::new(Sgl::TRANSPORT, len as u32),
            len => Sgl::new(Sgl::IN_CAPSULE, len as u32),
        };
        let (cpda, _) = self.agreed.unwrap_or_default();
        append(&mut self.output, in_capsule.len(), |out| {
            encode::command(out, self.digests, cpda, &command.with_sgl(sgl), in_capsule)
        });
    }

    /// What to [`wait`] for before another exchange can make progress.
    pub fn interest(&self) -> PollFd<'_> {
        let output = if self.output.is_empty() {
            PollFlags::empty()
        } else {
            PollFlags::OUT
        };
        PollFd::new(&self.socket, PollFlags::IN | output)
    }

    /// Sends what is queued, as far as the socket takes it.
    fn flush(&mut self) -> Result<(), Error> {
        if !self.output.is_empty() {
            let sent = unless_blocked(self.socket.write(&self.output))?;
            self.output.drain(..sent.unwrap_or(0));
        }
        Ok(())
    }

    /// Sends and receives once, without blocking. Returns whether any bytes came.
    pub fn exchange(&mut self, slots: &mut Slots) -> Result<bool, Error> {
        self.flush()?;
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        // Between large payloads, take little more than what separates them.
        let end = if self.direct {
            self.unread.end + MAX_OVERHEAD
        } else {
            INPUT_LEN
        };
        let spare = &mut self.input[self.unread.end..end.min(INPUT_LEN)];
        let in_place = match &self.payload {
            Some(payload) => &mut slots.buffer_mut(payload.cid.into())[payload.missing.clone()],
            None => &mut [],
        };
        let wanted = in_place.len();
        let received = match unless_blocked(
            self.socket
                .read_vectored(&mut [IoSliceMut::new(in_place), IoSliceMut::new(spare)]),
        )? {
            None => return Ok(false),
            Some(0) => return Err(Error::Closed),
            Some(received) => received,
        };
        if let Some(payload) = &mut self.payload {
            payload.missing.start += received.min(wanted);
        }
        self.unread.end += received.saturating_sub(wanted);
        while self.finish_payload(slots)? {
            let Parsed::Pdu { pdu, len } =
                parse_controller_header(&self.input[self.unread.clone()], self.digests)?
            else {
                break;
            };
            // A PDU that is refused stays unread, so that nothing after it is ever believed.
            self.accept(pdu, slots)?;
            self.unread.start += len;
        }
        Ok(true)
    }

    /// Moves unread bytes into the current payload. Returns whether a header comes next.
    fn finish_payload(&mut self, slots: &mut Slots) -> Result<bool, Fault> {
        let Some(payload) = &mut self.payload else {
            return Ok(true);
        };
        let buffer = slots.buffer_mut(payload.cid.into());
        let unread = &self.input[self.unread.clone()];
        let (data, rest) = unread.split_at(unread.len().min(payload.missing.len()));
        buffer[payload.missing.start..][..data.len()].copy_from_slice(data);
        payload.missing.start += data.len();
        self.unread.start += data.len();
        let Some(trailer) = rest
            .get(..self.digests.data_len())
            .filter(|_| payload.missing.is_empty())
        else {
            return Ok(false);
        };
        self.unread.start += trailer.len();
        let corrupt =
            !trailer.is_empty() && trailer != digest(&buffer[payload.start..payload.missing.end]);
        in_flight(slots, payload.cid)?.corrupt |= corrupt;
        if payload.success {
            complete(slots, Completion::new(payload.cid, Status::SUCCESS, 0))?;
        }
        self.payload = None;
        Ok(true)
    }

    fn accept(&mut self, pdu: ControllerPdu, slots: &mut Slots) -> Result<(), Error> {
        match (pdu, self.agreed) {
            (
                ControllerPdu::Terminate {
                    status,
                    information,
                },
                _,
            ) => {
                return Err(Error::Terminated {
                    status,
                    information,
                });
            }
            (ControllerPdu::IcResp { digests, .. }, None) if digests != self.digests => {
                return Err(Error::Unsupported(
                    "the target does not agree to the digests that were asked for".into(),
                ));
            }
            (ControllerPdu::IcResp { cpda, max_data, .. }, None) => {
                self.agreed = Some((cpda, LEAST_MAX_DATA.max(max_data as usize)));
            }
            (ControllerPdu::IcResp { .. }, Some(_)) | (_, None) => {
                return Err(Fault::Sequence("ICResp must come first, and once").into());
            }
            (ControllerPdu::Response(completion), _) => complete(slots, completion)?,
            (
                ControllerPdu::Data {
                    cid,
                    offset,
                    len,
                    success,
                    ..
                },
                _,
            ) => {
                let missing = advance(in_flight(slots, cid)?, true, offset, len)?;
                self.direct = missing.len() >= DIRECT_LEN;
                self.payload = Some(Payload {
                    cid,
                    start: missing.start,
                    missing,
                    success,
                });
            }
            (
                ControllerPdu::R2t {
                    cid,
                    tag,
                    offset,
                    len,
                },
                Some((cpda, max_data)),
            ) => {
                let range = advance(in_flight(slots, cid)?, false, offset, len)?;
                for start in range.clone().step_by(max_data) {
                    let end = range.end.min(start + max_data);
                    let data = &slots.buffer(cid.into())[start..end];
                    let part = H2cData {
                        cid,
                        tag,
                        offset: start as u32,
                        last: end == range.end,
                        data,
                    };
                    append(&mut self.output, data.len(), |out| {
                        encode::h2c_data(out, self.digests, cpda, part)
                    });
                }
            }
        }
        Ok(())
    }
}

fn dial(address: &Address, timeout: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for candidate in address.resolve()? {
        match TcpStream::connect_timeout(&candidate, timeout) {
            Ok(socket) => return Ok(socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

fn append(output: &mut Vec<u8>, data_len: usize, write: impl FnOnce(&mut [u8]) -> usize) {
    let start = output.len();
    output.resize(start + encode::MAX_LEN + data_len, 0);
    let len = write(&mut output[start..]);
    output.truncate(start + len);
}

fn in_flight(slots: &mut Slots, cid: u16) -> Result<&mut Transfer, Fault> {
    slots.in_flight(cid).ok_or(Fault::UnknownCommand(cid))
}

/// Takes the next range of a command's data. Ranges must come in order, with no gap (TCP 3.3.2).
fn advance(
    transfer: &mut Transfer,
    to_host: bool,
    offset: u32,
    len: u32,
) -> Result<Range<usize>, Fault> {
    let (start, len) = (offset as usize, len as usize);
    if transfer.to_host != to_host
        || start != transfer.moved
        || !(1..=transfer.len - start).contains(&len)
    {
        return Err(Fault::OutOfRange);
    }
    transfer.moved += len;
    Ok(start..start + len)
}

fn complete(slots: &mut Slots, mut completion: Completion) -> Result<(), Fault> {
    let transfer = in_flight(slots, completion.cid())?;
    if completion.status().is_success() && transfer.to_host {
        if transfer.moved != transfer.len {
            return Err(Fault::Sequence(
                "a command succeeded before all its data came",
            ));
        }
        if transfer.corrupt {
            completion = Completion::new(completion.cid(), Status::TRANSIENT_TRANSPORT_ERROR, 0);
        }
    }
    slots.finish(completion);
    Ok(())
}
