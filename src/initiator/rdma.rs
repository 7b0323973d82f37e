//! The host's side of an NVMe/RDMA connection. The target's NIC writes straight into the slots.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, epoll};
use zerocopy::{FromBytes, IntoBytes};

use super::link::wait;
use super::slots::Slots;
use super::{Address, Error};
use crate::nvme::rdma::{Keyed, Refusal, Request};
use crate::nvme::{Command, Completion, Sgl};
use crate::rdma::{
    self, Access, Batch, Buffer, Channel, Device, Event, Id, Ledger, Poller, QueuePair, Remote,
};

/// The most data that goes in a capsule: that of Connect.
pub(super) const CAPSULE_DATA: usize = 1024;
const CAPSULE: usize = size_of::<Command>() + CAPSULE_DATA;
/// How long to poll before sleeping. An interrupt takes longer than a hit does.
const SPIN: Duration = Duration::from_micros(50);

pub(super) struct Connection {
    queue_pair: QueuePair,
    pub peer: SocketAddr,
    channel: Arc<Channel>,
    poller: Poller,
    /// Holds the descriptors of those two.
    epoll: OwnedFd,
    /// By slot, room for a capsule.
    capsules: Buffer,
    /// The slots' buffers, as the target names them, and the length of each.
    buffers: (Remote, usize),
    /// The start and length of each capsule that is yet to be posted.
    unsent: VecDeque<(usize, usize)>,
    batch: Batch,
    ledger: Ledger,
    idle_since: Option<Instant>,
    /// Whether a completion would end a wait on [`Self::interest`].
    may_sleep: bool,
}

impl Connection {
    /// Connects queue number `queue`, and makes slots that the target can reach.
    pub fn open(
        address: &Address,
        queue: u16,
        (depth, buffer_len): (usize, usize),
        timeout: Duration,
    ) -> Result<(Self, Slots), Error> {
        if buffer_len > Keyed::MAX_LENGTH {
            let problem = "a read over RDMA must be smaller than 16 MiB";
            return Err(Error::Unsupported(problem.into()));
        }
        let here = |error: io::Error| Error::Unsupported(error.to_string());
        let unreachable = |cause| Error::Unreachable {
            address: address.clone(),
            cause,
        };
        rdma::raise_memlock_limit();
        let channel = Channel::new().map_err(here)?;
        let mut found = Err(io::Error::other("the name has no address"));
        for candidate in address.resolve().map_err(unreachable)? {
            found = found.or_else(|_| find_route(&channel, candidate, timeout));
        }
        let id = Arc::new(found.map_err(|cause| {
            Error::Unsupported(format!(
                "no RDMA device has a route to {address}: {cause}; check the address against the \
                 interfaces that `rdma link` lists"
            ))
        })?);

        let device = Device::open(&id).map_err(here)?;
        // A response can come before the completion of its command, whose slot is then reused.
        let (entries, works) = (depth + 1, 2 * depth);
        let poller = Poller::new(&device, (entries, size_of::<Completion>()), works, 0);
        let poller = poller.map_err(here)?;
        let buffers = Buffer::new(&device, depth * buffer_len, Access::Remote).map_err(here)?;
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        for fd in [channel.as_fd(), poller.wake_fd()] {
            let data = epoll::EventData::new_u64(0);
            epoll::add(&epoll, fd, data, epoll::EventFlags::IN).map_err(io::Error::from)?;
        }
        let connection = Self {
            queue_pair: QueuePair::new(&id, poller.queues(), works, 1).map_err(here)?,
            peer: id.peer(),
            channel,
            poller,
            epoll,
            capsules: Buffer::new(&device, depth * CAPSULE, Access::Local).map_err(here)?,
            buffers: (buffers.remote(), buffer_len),
            unsent: VecDeque::with_capacity(depth),
            batch: Batch::new(1),
            ledger: Ledger::new(works, 0),
            idle_since: None,
            may_sleep: false,
        };

        let request = Request {
            queue: queue.into(),
            receive_entries: (entries as u16).into(),
            sq_size: (depth as u16).into(),
            ..Request::default()
        };
        let asked = connection.queue_pair.connect(request.as_bytes());
        match asked.and_then(|()| next_event(&connection.channel, timeout)) {
            Ok(Event::Established) => Ok((connection, Slots::over(buffers, depth, buffer_len))),
            Ok(Event::Rejected { private }) => Err(match Refusal::parse(&private) {
                Some(why) => Error::Unsupported(format!("{address} refused to connect: {why}")),
                None => unreachable(ErrorKind::ConnectionRefused.into()),
            }),
            Ok(_) => Err(Error::Closed),
            Err(cause) => Err(unreachable(cause)),
        }
    }

    /// Queues a command, with its data in the capsule or with `len` bytes in its slot's buffer.
    pub fn submit(&mut self, command: Command, in_capsule: &[u8], len: usize) {
        let (slot, (buffers, buffer_len)) = (usize::from(command.cid()), self.buffers);
        let Remote { address, key } = buffers.plus(slot * buffer_len);
        let sgl = match (in_capsule.len(), len) {
            (0, 0) => Keyed::new(Keyed::KIND, 0, 0, 0).into(),
            (0, len) => Keyed::new(Keyed::KIND, address, len, key).into(),
            (len, _) => Sgl::new(Sgl::IN_CAPSULE, len as u32),
        };
        let (start, len) = (slot * CAPSULE, size_of::<Command>() + in_capsule.len());
        let (head, data) = self.capsules[start..start + len].split_at_mut(size_of::<Command>());
        head.copy_from_slice(command.with_sgl(sgl).as_bytes());
        data.copy_from_slice(in_capsule);
        self.unsent.push_back((start, len));
    }

    /// What to wait for, unless another exchange has to come first.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        (self.may_sleep).then(|| PollFd::new(&self.epoll, PollFlags::IN))
    }

    /// Posts and polls once, without blocking. Returns whether anything happened.
    pub fn exchange(&mut self, slots: &mut Slots) -> Result<bool, Error> {
        let (posted, mut outcome) = (self.post()?, Ok(()));
        let polled = self.poller.poll(|_, completion| {
            if outcome.is_ok() {
                outcome = take(completion, &mut self.ledger, slots);
            }
        })?;
        outcome?;
        if posted || polled > 0 {
            (self.idle_since, self.may_sleep) = (None, false);
            return Ok(true);
        }
        if self.idle_since.get_or_insert_with(Instant::now).elapsed() >= SPIN {
            while let Some((_, event)) = self.channel.next_event()? {
                if !matches!(event, Event::Other) {
                    return Err(Error::Closed);
                }
            }
            self.may_sleep = self.poller.arm()?;
        }
        Ok(false)
    }

    fn post(&mut self) -> io::Result<bool> {
        let count = (self.unsent.len().min(self.ledger.room())).min(Batch::MAX_WORKS);
        if count > 0 {
            self.batch.clear();
            for (start, len) in self.unsent.drain(..count) {
                self.batch.send([self.capsules.piece(start..start + len)]);
            }
            self.queue_pair.post(&self.batch, self.ledger.post(count))?;
        }
        Ok(count > 0)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.queue_pair.disconnect();
    }
}

fn take(taken: rdma::Completion, ledger: &mut Ledger, slots: &mut Slots) -> Result<(), Error> {
    let failed = |failure: rdma::Failure| match failure.is_flush() {
        true => Error::Closed,
        false => Error::Io(io::Error::other(failure)),
    };
    match taken {
        rdma::Completion::Sent(work, outcome) => {
            ledger.complete(work);
            outcome.map_err(failed)
        }
        rdma::Completion::Received(message) => {
            let completion = Completion::read_from_bytes(message.map_err(failed)?).ok();
            let completion = completion.filter(|c| slots.in_flight(c.cid()).is_some());
            let problem = "the target sent a message that answers no command";
            slots.finish(completion.ok_or_else(|| Error::Unsupported(problem.into()))?);
            Ok(())
        }
    }
}

fn find_route(channel: &Arc<Channel>, to: SocketAddr, timeout: Duration) -> io::Result<Id> {
    let resolved = || match next_event(channel, timeout)? {
        Event::Resolved => Ok(()),
        _ => Err(io::Error::from(ErrorKind::HostUnreachable)),
    };
    let mut id = Id::new(channel)?;
    id.resolve_address(to, timeout).and_then(|()| resolved())?;
    id.resolve_route(timeout).and_then(|()| resolved())?;
    Ok(id)
}

/// Waits for the next event of the channel's one ID.
fn next_event(channel: &Arc<Channel>, timeout: Duration) -> io::Result<Event> {
    loop {
        match channel.next_event()? {
            Some((_, Event::Failed(error))) => return Err(error),
            Some((_, event)) => return Ok(event),
            None => wait(&mut [PollFd::new(channel, PollFlags::IN)], timeout)
                .or(Err(ErrorKind::TimedOut))?,
        }
    }
}
