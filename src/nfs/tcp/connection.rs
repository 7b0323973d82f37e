//! One client's socket: taking its requests, sending its replies, and its timers.

use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::io::Read;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use socket2::Socket;

use super::inbox::{Inbox, Need};
use super::outbox::{Failed, Outbox, Slices};
use super::{Core, Ticket};
use crate::cache::{Progress, Reader};
use crate::nfs::Status;
use crate::nfs::compound::{self, Reply};
use crate::nfs::hit::{Hit, Peer};
use crate::nfs::limits::{
    CALL_BYTES, CONNECTION_BYTES, CONNECTION_CALLS, HOLD_WHILE_BLOCKED, IDLE_TIMEOUT,
    SETUP_TIMEOUT, STALL_TIMEOUT, STALL_TIMEOUT_WHILE_NEEDED,
};
use crate::nfs::memory::{Charge, Pool};
use crate::nfs::rpc::{Call, Message, Verdict};

/// Why a connection ends.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Ended {
    #[error("the client closed it")]
    HungUp,
    #[error("it was idle")]
    Idle,
    #[error("its address is not in `clients`")]
    Refused,
    #[error("the client sent something that is no RPC call")]
    Noise,
    #[error("the client sent a request of more than 1 MiB")]
    TooLong,
    #[error("the client stopped in the middle of a request")]
    NotSending,
    #[error("the client does not read its replies")]
    NotReading,
    #[error("a read failed when its reply had begun")]
    ReadFailed,
}

pub struct Connection {
    pub socket: Socket,
    pub address: SocketAddr,
    pub ticket: Ticket,
    pub is_readable: bool,
    /// The end of the stream is waiting to be read.
    pub has_hung_up: bool,
    pub is_writable: bool,
    /// It is in the list of connections with work to do.
    pub is_active: bool,
    pub outbox: Outbox,
    peer: Peer,
    is_admitted: bool,
    inbox: Inbox,
    /// What the inbox has grown by, and since when.
    growth: Option<(Charge, Instant)>,
    /// Its place in the queue for a pool.
    waiting: Option<Pin<Box<dyn Future<Output = Charge>>>>,
    /// It has all the requests that it may, and others may be waiting to be taken.
    is_full: bool,
    /// Its requests on housekeeping threads.
    running: usize,
    idle_at: Instant,
    /// When its socket filled, if no whole reply has gone since.
    blocked_since: Option<Instant>,
    last_sent: Instant,
    _memory: Option<Charge>,
    _held: Box<dyn Send>,
}

impl Connection {
    /// None if there is no memory for it. One that is only there to be refused takes none.
    pub fn new(
        socket: Socket,
        address: SocketAddr,
        ticket: Ticket,
        held: Box<dyn Send>,
        core: &Core,
    ) -> Option<Self> {
        let (ip, now) = (address.ip().to_canonical(), Instant::now());
        let is_admitted = core.service.exports.shows_anything_to(ip);
        let pool = &core.service.memory.state;
        Some(Self {
            _memory: if is_admitted {
                Some(pool.try_take(CONNECTION_BYTES)?)
            } else {
                None
            },
            socket,
            address,
            ticket,
            is_readable: false,
            has_hung_up: false,
            is_writable: true,
            is_active: false,
            outbox: Outbox::new(if is_admitted { CONNECTION_CALLS } else { 0 }),
            peer: Peer {
                address: ip,
                session: None,
            },
            is_admitted,
            inbox: Inbox::default(),
            growth: None,
            waiting: None,
            is_full: false,
            running: 0,
            idle_at: now + SETUP_TIMEOUT,
            blocked_since: None,
            last_sent: now,
            _held: held,
        })
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.running + self.outbox.outstanding() < CONNECTION_CALLS
    }

    /// Whether a poll could do something without waiting for an event.
    #[inline]
    pub fn has_work(&self) -> bool {
        let can_receive = (self.is_readable || self.is_full) && self.waiting.is_none();
        let can_send = self.outbox.has_output() || self.outbox.can_start();
        (can_receive && self.has_room()) || (can_send && self.is_writable)
    }

    /// A pool's waker says only that some connection's turn has come.
    #[inline]
    pub fn awaits_memory(&self) -> bool {
        self.waiting.is_some()
    }

    /// Takes the requests that have come, with at most one system call. Returns whether any did.
    #[inline]
    pub fn receive(&mut self, core: &mut Core, now: Instant) -> Result<bool, Ended> {
        let (mut progress, mut has_read) = (false, false);
        loop {
            self.is_full = !self.has_room();
            if self.is_full {
                return Ok(progress);
            }
            match self.inbox.need() {
                Need::Bytes if has_read || !self.is_readable => return Ok(progress),
                Need::Bytes => {
                    has_read = true;
                    self.read_socket()?;
                }
                Need::Answer if self.answer(core, now)? => {}
                Need::Answer => return Ok(progress),
                Need::Memory(_) if !self.is_admitted => return Err(Ended::Refused),
                Need::Memory(bytes) => {
                    let Some(charge) =
                        self.take(&core.service.memory.requests, bytes, &core.mailbox.waker)
                    else {
                        return Ok(progress);
                    };
                    self.inbox.grow(bytes);
                    self.growth = Some((charge, now));
                }
                Need::End => return Err(Ended::TooLong),
            }
            progress = true;
        }
    }

    #[inline]
    fn read_socket(&mut self) -> Result<(), Ended> {
        let space = self.inbox.space();
        match (&self.socket).read(space) {
            Ok(count @ 1..) => {
                self.is_readable = count == space.len() || self.has_hung_up;
                self.inbox.advance(count);
            }
            Err(error) if error.kind() == WouldBlock => self.is_readable = false,
            Err(error) if error.kind() == Interrupted => {}
            _ => return Err(Ended::HungUp),
        }
        Ok(())
    }

    /// Deals with the inbox's record, unless that has to wait for memory.
    #[inline]
    fn answer(&mut self, core: &mut Core, now: Instant) -> Result<bool, Ended> {
        match Message::decode(self.inbox.record()) {
            Message::Noise => return Err(Ended::Noise),
            Message::Compound(call) if self.is_admitted => {
                self.idle_at = now + IDLE_TIMEOUT;
                let admit =
                    || Hit::admit(&call, &mut self.peer, &mut core.volumes, &core.service, now);
                match self.waiting.is_none().then(admit).flatten() {
                    Some(hit) => self.outbox.push_read(hit),
                    None => return Ok(self.hand_over(core)),
                }
            }
            Message::Answered(xid, verdict) if self.is_admitted => {
                self.outbox.push_reply(verdict.reply(xid).into());
            }
            Message::Answered(xid, _) | Message::Compound(Call { xid, .. }) => {
                let _ = (self.socket)
                    .send_with_flags(&Verdict::TOO_WEAK.reply(xid), libc::MSG_NOSIGNAL);
                return Err(Ended::Refused);
            }
        }
        self.inbox.discard();
        self.growth = None;
        Ok(true)
    }

    /// Runs the record as a compound, to its end even if the connection's comes first.
    fn hand_over(&mut self, core: &Core) -> bool {
        let Some(charge) = self.take(&core.service.memory.calls, CALL_BYTES, &core.mailbox.waker)
        else {
            return false;
        };
        let (record, growth) = (self.inbox.take(), self.growth.take());
        let (service, peer) = (Arc::clone(&core.service), self.peer.address);
        self.running += 1;
        core.spawn(self.ticket, async move {
            let mut reply = match Message::decode(&record) {
                Message::Compound(call) => compound::run(&service, peer, call, record.len()).await,
                _ => Vec::new().into(),
            };
            drop((record, growth));
            reply.charges.push(charge);
            reply
        });
        true
    }

    fn take(&mut self, pool: &Pool, bytes: u32, waker: &Waker) -> Option<Charge> {
        let turn = (self.waiting).get_or_insert_with(|| Box::pin(pool.clone().take(bytes)));
        let Poll::Ready(charge) = turn.as_mut().poll(&mut Context::from_waker(waker)) else {
            return None;
        };
        self.waiting = None;
        Some(charge)
    }

    pub fn deliver(&mut self, reply: Reply) {
        self.running -= 1;
        self.outbox.push_reply(reply);
    }

    #[inline]
    pub fn hear(
        &mut self,
        key: u8,
        news: Progress,
        core: &Core,
        reader: &mut Reader,
        now: Instant,
    ) -> Result<(), Ended> {
        match self.outbox.hear(key, news, reader, now) {
            None => {}
            Some(Failed::InPart) => return Err(Ended::ReadFailed),
            Some(Failed::Unsent(hit)) if news == Progress::Lost => {
                self.running += 1;
                core.spawn(self.ticket, hit.recover(Arc::clone(&core.service)));
            }
            Some(Failed::Unsent(hit)) => self.outbox.push_reply(hit.fail(Status::DELAY)),
        }
        Ok(())
    }

    /// Makes at most one system call, so that connections take turns. Returns whether it did.
    #[inline]
    pub fn send(&mut self, reader: &mut Reader, now: Instant) -> Result<bool, Ended> {
        if !self.is_writable || !self.outbox.has_output() {
            return Ok(false);
        }
        let mut slices = Slices::new();
        let offered = self.outbox.gather(reader, &mut slices);
        let sent = match (self.socket).send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL) {
            Ok(sent) => sent,
            Err(error) if error.kind() == WouldBlock => 0,
            Err(error) if error.kind() == Interrupted => return Ok(true),
            Err(_) => return Err(Ended::HungUp),
        };
        drop(slices);
        if sent > 0 || self.blocked_since.is_none() {
            self.last_sent = now;
        }
        if self.outbox.advance(sent, reader) {
            self.blocked_since = None;
        }
        if sent < offered {
            self.is_writable = false;
            self.blocked_since.get_or_insert(now);
        }
        Ok(true)
    }

    pub fn tick(&mut self, core: &Core, reader: &mut Reader, now: Instant) -> Result<(), Ended> {
        while let Some(key) = self.outbox.overdue(now) {
            self.hear(key, Progress::Busy, core, reader, now)?;
        }
        self.peer.session.take_if(|session| session.is_destroyed());
        let memory = &core.service.memory;
        let patience = |is_needed| -> Duration {
            if is_needed {
                STALL_TIMEOUT_WHILE_NEEDED
            } else {
                STALL_TIMEOUT
            }
        };
        if let Some(since) = self.blocked_since.filter(|_| !self.is_writable) {
            if now - since > HOLD_WHILE_BLOCKED {
                self.outbox.let_go(reader);
            }
            let is_short = memory.replies.is_spent() || memory.calls.is_scarce();
            if now - self.last_sent > patience(is_short && self.outbox.holds_replies()) {
                // Or the kernel would keep what the client does not read.
                let _ = self.socket.set_linger(Some(Duration::ZERO));
                return Err(Ended::NotReading);
            }
        }
        let is_held_up = self.waiting.is_some() || !self.has_room() || self.is_readable;
        match &self.growth {
            Some((_, since))
                if !is_held_up && now - *since > patience(memory.requests.is_spent()) =>
            {
                Err(Ended::NotSending)
            }
            None if !is_held_up
                && now > self.idle_at
                && self.running + self.outbox.outstanding() == 0 =>
            {
                Err(Ended::Idle)
            }
            _ => Ok(()),
        }
    }
}
