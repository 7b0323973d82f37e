//! One core's NFS connections, as one loop that never waits: receive, read, send.
//!
//! A request is cut out by `inbox`, and `connection` makes it a hit or hands it to a housekeeping
//! thread. Either way its reply leaves through `outbox`. A client that sends more than there is
//! memory for is simply not read from, so the sockets are watched for readiness alone.

mod connection;
mod inbox;
mod outbox;

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use slab::Slab;
use socket2::{Socket, TcpKeepalive};

#[cfg(feature = "internals")]
pub use self::inbox::{Inbox, Need};

use self::connection::{Connection, Ended};
use super::Service;
use super::compound::Reply;
use super::hit::Volumes;
use super::limits::TICK;
use super::state::out_of_memory;
use crate::cache::{Progress, Reader};

/// Set in the tags of this module's reads, and in no others.
const TAG: u64 = 1 << 63;
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
const EVENTS_PER_POLL: usize = 256;
/// Asking about the sockets is a system call. Once they have been quiet for the first of these, a
/// core that is busy with other work asks only as often as the second.
const QUIET_AFTER: Duration = Duration::from_millis(1);
const QUIET_PERIOD: Duration = Duration::from_micros(50);

pub struct Connections {
    core: Core,
    epoll: OwnedFd,
    events: Vec<Event>,
    all: Slab<Connection>,
    /// Those that may have something to do. Idle ones cost a poll nothing.
    active: VecDeque<usize>,
    adopted: u64,
    quiet_at: Instant,
    next_look: Instant,
    next_tick: Instant,
}

/// What a core's connections share.
struct Core {
    service: Arc<Service>,
    volumes: Volumes,
    mailbox: Arc<Mailbox>,
}

struct Mailbox {
    replies: SegQueue<(Ticket, Reply)>,
    waker: Waker,
}

/// Finds a connection again, unless it has ended.
#[derive(Clone, Copy, PartialEq)]
struct Ticket {
    key: usize,
    serial: u64,
}

impl Core {
    fn spawn(&self, ticket: Ticket, work: impl Future<Output = Reply> + Send + 'static) {
        let mailbox = Arc::clone(&self.mailbox);
        self.service.housekeeping.spawn(async move {
            mailbox.replies.push((ticket, work.await));
            mailbox.waker.wake_by_ref();
        });
    }
}

impl Connections {
    /// `waker` is woken when another thread has left something for a poll.
    pub fn new(service: Arc<Service>, waker: Waker) -> io::Result<Self> {
        let (now, replies) = (Instant::now(), SegQueue::new());
        Ok(Self {
            core: Core {
                service,
                volumes: Volumes::new(),
                mailbox: Arc::new(Mailbox { replies, waker }),
            },
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            events: Vec::with_capacity(EVENTS_PER_POLL),
            all: Slab::new(),
            active: VecDeque::new(),
            adopted: 0,
            quiet_at: now,
            next_look: now,
            next_tick: now,
        })
    }

    /// `held` is dropped when the connection ends.
    pub fn adopt(&mut self, stream: TcpStream, held: impl Send + 'static) -> io::Result<()> {
        let address = stream.peer_addr()?;
        let socket = Socket::from(stream);
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        self.adopted += 1;
        let (key, serial) = (self.all.vacant_key(), self.adopted);
        let flags = EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP | EventFlags::ET;
        let connection = Connection::new(
            socket,
            address,
            Ticket { key, serial },
            Box::new(held),
            &self.core,
        );
        let Some(connection) = connection else {
            out_of_memory();
            return Err(io::ErrorKind::OutOfMemory.into());
        };
        epoll::add(
            &self.epoll,
            &connection.socket,
            EventData::new_u64(key as u64),
            flags,
        )?;
        self.all.insert(connection);
        self.active.reserve(self.all.len());
        Ok(())
    }

    /// Takes what clients and other threads have sent, and starts reads. Returns whether any had.
    #[inline]
    pub fn receive(&mut self, reader: &mut Reader, now: Instant) -> bool {
        if self.next_tick().is_some_and(|tick| now >= tick) {
            self.tick(reader, now);
        }
        let mut progress = false;
        while let Some((ticket, reply)) = self.core.mailbox.replies.pop() {
            if let Some(connection) = self
                .all
                .get_mut(ticket.key)
                .filter(|it| it.ticket == ticket)
            {
                connection.deliver(reply);
                activate(&mut self.active, connection);
            }
        }
        if !self.all.is_empty() && (now < self.quiet_at || now >= self.next_look) {
            self.next_look = now + QUIET_PERIOD;
            self.look();
        }
        for _ in 0..self.active.len() {
            self.take_turn(reader, |connection, core, reader| {
                progress |= connection.receive(core, now)?;
                if connection.is_writable {
                    connection
                        .outbox
                        .start(reader, TAG | (connection.ticket.key as u64) << 8);
                }
                Ok(true)
            });
        }
        progress
    }

    /// Takes the cache's news of a read, and returns true, if the read is one of its own.
    #[inline]
    pub fn hear(&mut self, tag: u64, news: Progress, reader: &mut Reader, now: Instant) -> bool {
        if tag & TAG == 0 {
            return false;
        }
        let key = ((tag & !TAG) >> 8) as usize;
        if let Some(connection) = self.all.get_mut(key) {
            activate(&mut self.active, connection);
            if let Err(why) = connection.hear(tag as u8, news, &self.core, reader, now) {
                self.end(key, why, reader);
            }
        }
        true
    }

    /// Gives each active connection one turn to send. Returns whether there may be more to do.
    #[inline]
    pub fn send(&mut self, reader: &mut Reader, now: Instant) -> bool {
        let mut progress = false;
        for _ in 0..self.active.len() {
            self.take_turn(reader, |connection, _, reader| {
                progress |= connection.send(reader, now)?;
                let has_work = connection.has_work();
                progress |= has_work && reader.has_room();
                Ok(has_work || connection.awaits_memory())
            });
        }
        if progress {
            self.quiet_at = now + QUIET_AFTER;
            // The first in line gets the reader's room when there is too little for all.
            self.active.rotate_left(self.active.len().min(1));
        }
        progress
    }

    /// When it next has timers to look at, if it has any.
    #[inline]
    pub fn next_tick(&self) -> Option<Instant> {
        (!self.all.is_empty() || !self.core.volumes.is_empty()).then_some(self.next_tick)
    }

    /// Becomes readable when a socket has something for a poll.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    #[inline]
    fn look(&mut self) {
        let at_once = Timespec::default();
        // It fails only for a signal, and the events then wait for the next look.
        let _ = epoll::wait(
            &self.epoll,
            spare_capacity(&mut self.events),
            Some(&at_once),
        );
        for Event { flags, data, .. } in self.events.drain(..) {
            if let Some(connection) = self.all.get_mut(data.u64() as usize) {
                connection.has_hung_up |=
                    flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                connection.is_readable |= flags.contains(EventFlags::IN) || connection.has_hung_up;
                connection.is_writable |= flags.contains(EventFlags::OUT) || connection.has_hung_up;
                activate(&mut self.active, connection);
            }
        }
    }

    /// Runs `turn` for the first active connection, which goes to the back if that returns true.
    #[inline]
    fn take_turn(
        &mut self,
        reader: &mut Reader,
        turn: impl FnOnce(&mut Connection, &mut Core, &mut Reader) -> Result<bool, Ended>,
    ) {
        let Some(key) = self.active.pop_front() else {
            return;
        };
        let connection = &mut self.all[key];
        match turn(connection, &mut self.core, reader) {
            Ok(true) => self.active.push_back(key),
            Ok(false) => connection.is_active = false,
            Err(why) => self.end(key, why, reader),
        }
    }

    fn tick(&mut self, reader: &mut Reader, now: Instant) {
        self.next_tick = now + TICK;
        self.core.volumes.tick(now);
        let mut ended = Vec::new();
        for (key, connection) in &mut self.all {
            match connection.tick(&self.core, reader, now) {
                Ok(()) if connection.has_work() => activate(&mut self.active, connection),
                Ok(()) => {}
                Err(why) => ended.push((key, why)),
            }
        }
        for (key, why) in ended {
            self.end(key, why, reader);
        }
    }

    #[cold]
    fn end(&mut self, key: usize, why: Ended, reader: &mut Reader) {
        let mut connection = self.all.remove(key);
        self.active.retain(|&other| other != key);
        connection.outbox.let_go(reader);
        let _ = epoll::delete(&self.epoll, &connection.socket);
        let address = connection.address;
        match why {
            Ended::HungUp | Ended::Idle => {
                tracing::debug!("the NFS connection from {address} ended: {why}")
            }
            _ => tracing::warn!("closed the NFS connection from {address}: {why}"),
        }
    }
}

#[inline]
fn activate(active: &mut VecDeque<usize>, connection: &mut Connection) {
    if !std::mem::replace(&mut connection.is_active, true) {
        active.push_back(connection.ticket.key);
    }
}
