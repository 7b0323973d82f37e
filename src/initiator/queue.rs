//! A queue pair as a host sees it: numbered slots, each with a buffer and at most one command.

use std::time::Duration;

use super::link::Link;
use super::slots::{Slots, Transfer};
use super::{Address, Done, Error, Options};
use crate::nvme::{Command, Completion};

/// The data that goes with a command.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    None,
    /// This many bytes from the target, into the slot's buffer.
    In(usize),
    Out(&'a [u8]),
}

/// A connected queue. It allocates nothing for a read. After an error from the connection,
/// it is of no further use.
pub struct Queue {
    connection: Link,
    slots: Slots,
    /// The most data that goes in a command's capsule.
    capsule_data: usize,
    /// The longest silence that a wait sits through.
    pub(super) timeout: Duration,
}

impl Queue {
    /// Opens the transport for queue number `id`, whose first command must be Connect.
    /// `capsule_data` is what the controller takes in a capsule, if this is an I/O queue.
    pub(super) fn open(
        address: &Address,
        options: &Options,
        id: u16,
        (depth, buffer_len): (usize, usize),
        capsule_data: Option<usize>,
    ) -> Result<Self, Error> {
        let (connection, slots) = Link::open(address, options, id, (depth, buffer_len))?;
        Ok(Self {
            capsule_data: match options.in_capsule {
                true => connection.capsule_data(capsule_data),
                false => 0,
            },
            connection,
            slots,
            timeout: options.setup_timeout(),
        })
    }

    pub(super) fn peer(&self) -> Address {
        self.connection.peer()
    }

    /// The number of slots.
    pub fn depth(&self) -> usize {
        self.slots.count()
    }

    /// The commands that were submitted and have not been returned as [`Done`].
    pub fn outstanding(&self) -> usize {
        self.slots.busy
    }

    /// A slot's buffer, which starts with the data of its last command.
    pub fn buffer(&self, slot: usize) -> &[u8] {
        self.slots.buffer(slot)
    }

    /// Puts a command in a free slot, and sets its ID and data pointer. It is sent, with all
    /// others so far, when the queue next runs out of ended commands.
    pub fn submit(&mut self, slot: usize, command: Command, data: Data<'_>) -> Result<(), Error> {
        if !self.slots.is_free(slot) {
            return Err(Error::Unsupported(format!(
                "the queue has no free slot {slot}"
            )));
        }
        let (len, in_capsule) = match data {
            Data::None => (0, &[][..]),
            Data::In(len) => (len, &[][..]),
            Data::Out(bytes) if bytes.len() <= self.capsule_data => (0, bytes),
            Data::Out(bytes) => (bytes.len(), &[][..]),
        };
        let Some(buffer) = self.slots.buffer_mut(slot).get_mut(..len) else {
            return Err(Error::Unsupported(format!(
                "{len} bytes do not fit the queue's buffers"
            )));
        };
        if let Data::Out(bytes) = data {
            buffer.copy_from_slice(&bytes[..len]);
        }
        self.slots.start(
            slot,
            Transfer {
                len,
                to_host: matches!(data, Data::In(_)),
                ..Transfer::default()
            },
        );
        self.connection
            .submit(command.with_cid(slot as u16), in_capsule, len);
        Ok(())
    }

    /// Sends what has been submitted and takes in what has come, without blocking. Returns whether
    /// anything came.
    pub fn exchange(&mut self) -> Result<bool, Error> {
        self.connection.exchange(&mut self.slots)
    }

    /// A command that an earlier [`exchange`](Self::exchange) saw end. Makes no system call.
    pub fn poll(&mut self) -> Option<Done> {
        self.slots.take(None)
    }

    /// Blocks until some command has ended.
    pub fn wait(&mut self) -> Result<Done, Error> {
        self.wait_for(None)
    }

    /// Runs one command in slot 0. A failure status is not an error here.
    pub fn execute(&mut self, command: Command, data: Data<'_>) -> Result<Completion, Error> {
        self.submit(0, command, data)?;
        Ok(self.wait_for(Some(0))?.completion)
    }

    /// Runs a command that has to succeed in slot 0, and returns its result.
    pub(super) fn run(
        &mut self,
        name: &'static str,
        command: Command,
        data: Data<'_>,
    ) -> Result<u64, Error> {
        let completion = self.execute(command, data)?;
        match completion.status() {
            status if status.is_success() => Ok(completion.result.get()),
            status => Err(Error::Command {
                command: name,
                status,
            }),
        }
    }

    /// Blocks until an exchange on one of these queues can make progress, or for this long.
    pub(super) fn pause<'a>(
        queues: impl Iterator<Item = &'a Self>,
        time: Duration,
    ) -> Result<(), Error> {
        match Link::wait(queues.map(|queue| &queue.connection), time) {
            Err(Error::Timeout(_)) => Ok(()),
            result => result,
        }
    }

    fn wait_for(&mut self, slot: Option<usize>) -> Result<Done, Error> {
        loop {
            if let Some(done) = self.slots.take(slot) {
                return Ok(done);
            }
            if !self.exchange()? {
                Link::wait([&self.connection].into_iter(), self.timeout)?;
            }
        }
    }
}
