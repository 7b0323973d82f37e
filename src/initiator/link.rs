//! A queue's connection, over either transport.

use std::io;
use std::time::Duration;

use rustix::event::{PollFd, Timespec};

#[cfg(feature = "rdma")]
use super::rdma;
use super::slots::Slots;
use super::{Address, Error, Options, tcp};
use crate::nvme::Command;
use crate::nvme::fabrics::Transport;

pub(super) enum Link {
    Tcp(tcp::Connection),
    #[cfg(feature = "rdma")]
    Rdma(Box<rdma::Connection>),
}

/// Evaluates an expression with the connection of whichever transport.
macro_rules! either {
    ($link:expr, $connection:ident => $body:expr) => {
        match $link {
            Link::Tcp($connection) => $body,
            #[cfg(feature = "rdma")]
            Link::Rdma($connection) => $body,
        }
    };
}

impl Link {
    /// Connects queue number `queue`, and makes `depth` slots that suit the transport.
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables))]
    pub fn open(
        address: &Address,
        options: &Options,
        queue: u16,
        (depth, buffer_len): (usize, usize),
    ) -> Result<(Self, Slots), Error> {
        let timeout = options.setup_timeout();
        match address.transport {
            Transport::Tcp => {
                let connection = tcp::Connection::open(address, options.digests, timeout)?;
                Ok((Self::Tcp(connection), Slots::new(depth, buffer_len)))
            }
            #[cfg(feature = "rdma")]
            Transport::Rdma => rdma::Connection::open(address, queue, (depth, buffer_len), timeout)
                .map(|(connection, slots)| (Self::Rdma(Box::new(connection)), slots)),
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => Err(Error::Unsupported(crate::NO_RDMA.into())),
        }
    }

    /// The one address of the target's that it reached.
    pub fn peer(&self) -> Address {
        match self {
            Self::Tcp(connection) => connection.peer.into(),
            #[cfg(feature = "rdma")]
            Self::Rdma(connection) => Address::from(connection.peer).over(Transport::Rdma),
        }
    }

    /// The most data in a capsule. `offered` is what the controller takes on I/O queues, and is
    /// none for an admin queue.
    pub fn capsule_data(&self, offered: Option<usize>) -> usize {
        match self {
            Self::Tcp(_) => {
                let on_admin = crate::nvme::tcp::ADMIN_CAPSULE_DATA;
                offered.map_or(on_admin, |offered| offered.min(on_admin))
            }
            #[cfg(feature = "rdma")]
            Self::Rdma(_) => offered.map_or(0, |offered| offered.min(rdma::CAPSULE_DATA)),
        }
    }

    pub fn submit(&mut self, command: Command, in_capsule: &[u8], len: usize) {
        either!(self, connection => connection.submit(command, in_capsule, len));
    }

    pub fn exchange(&mut self, slots: &mut Slots) -> Result<bool, Error> {
        either!(self, connection => connection.exchange(slots))
    }

    /// Sleeps until one of the links can make progress, unless one has to be polled again first.
    pub fn wait<'a>(links: impl Iterator<Item = &'a Self>, timeout: Duration) -> Result<(), Error> {
        let mut interests = links.map(Self::interest).peekable();
        let Some(first) = interests.next() else {
            return Ok(());
        };
        if interests.peek().is_none() {
            return first.map_or(Ok(()), |only| wait(&mut [only], timeout));
        }
        let interests: Option<Vec<_>> = [first].into_iter().chain(interests).collect();
        interests.map_or(Ok(()), |mut all| wait(&mut all, timeout))
    }

    fn interest(&self) -> Option<PollFd<'_>> {
        match self {
            Self::Tcp(connection) => Some(connection.interest()),
            #[cfg(feature = "rdma")]
            Self::Rdma(connection) => connection.interest(),
        }
    }
}

/// Sleeps until one of the descriptors is ready.
pub(super) fn wait(interests: &mut [PollFd<'_>], timeout: Duration) -> Result<(), Error> {
    let limit = Timespec::try_from(timeout).ok();
    match rustix::io::retry_on_intr(|| rustix::event::poll(interests, limit.as_ref()))
        .map_err(io::Error::from)?
    {
        0 => Err(Error::Timeout(timeout)),
        _ => Ok(()),
    }
}
