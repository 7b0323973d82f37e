//! In-band authentication on one queue (Base 8.13): whose turn it is, and how long they have.
//!
//! An Authentication Send that needs arithmetic is held while the gate's threads do it. So the
//! answer is ready by the time that the host asks for it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::action::{Step, check_room, receive_bytes};
use super::limits::{FAILURE_GRACE, SETUP_TIMEOUT};
use super::{Action, Closed, Gate};
use crate::auth::{Challenger, Key, Keys, Names};
use crate::config::HostConfig;
use crate::mutex::lock;
use crate::nvme::auth::{BUFFER_LEN, Message, Reason, Reply};
use crate::nvme::{Command, Status};

/// A host that says who it is, and has to show it.
pub(super) struct Claimant {
    pub gate: Arc<Gate>,
    pub host: Arc<HostConfig>,
    pub names: Names,
    pub peer: SocketAddr,
}

pub(super) struct Authentication {
    claimant: Arc<Claimant>,
    transaction: u16,
    stage: Stage,
    /// For the host's next step.
    pub deadline: Instant,
}

enum Stage {
    /// No transaction has begun.
    New,
    /// The command with this ID is held until the next stage is there.
    Working(u16, Arc<Mutex<Option<Stage>>>),
    /// The host has yet to fetch the challenge.
    Challenging(Challenger),
    Challenged(Challenger),
    /// The host has yet to fetch Success1.
    Succeeding(Message),
    /// The host has yet to accept the node's proof.
    Confirming,
    /// The host may begin again whenever it likes.
    Proven,
    /// The host has yet to fetch Failure1. A connection gets no second try.
    Failing(Reason),
    Failed,
    /// The node cannot judge now. Linux connects again after this, and never after a failure.
    Unable,
}

impl Authentication {
    pub fn new(claimant: Claimant, now: Instant) -> Self {
        Self {
            claimant: Arc::new(claimant),
            transaction: 0,
            stage: Stage::New,
            deadline: now + SETUP_TIMEOUT,
        }
    }

    pub fn is_proven(&self) -> bool {
        matches!(self.stage, Stage::Proven)
    }

    #[inline]
    pub fn is_working(&self) -> bool {
        matches!(self.stage, Stage::Working(..))
    }

    /// Authentication Send.
    pub fn take(&mut self, command: &Command, len: usize, data: &[u8], now: Instant) -> Step {
        if !(1..=BUFFER_LEN).contains(&len) {
            return Err(Status::INVALID_FIELD.into());
        }
        match self.stage {
            Stage::Working(..) | Stage::Failing(_) | Stage::Failed => {
                return Err(Status::COMMAND_SEQUENCE_ERROR.into());
            }
            Stage::Unable => return Err(Status::INTERNAL_ERROR.into()),
            _ => {}
        }
        let bytes = receive_bytes(command, data, len)?;
        let (cid, transaction) = (command.cid(), Message::transaction(bytes));
        let stage = std::mem::replace(&mut self.stage, Stage::Failed);
        if matches!(stage, Stage::New | Stage::Proven) {
            self.transaction = transaction;
        }
        let claimant = Arc::clone(&self.claimant);
        self.stage = match (stage, Message::parse(bytes)) {
            (_, Err(reason)) => claimant.fail(reason),
            _ if transaction != self.transaction => claimant.fail(Reason::PAYLOAD),
            (Stage::New | Stage::Proven, Ok(Message::Negotiate { hashes, groups })) => {
                match claimant.gate.suite.among(&hashes, &groups) {
                    Ok(suite) => self.work(cid, move || Stage::Challenging(Challenger::new(suite))),
                    Err(reason) => claimant.fail(reason),
                }
            }
            (Stage::Challenged(challenger), Ok(Message::Reply(reply))) => {
                self.work(cid, move || claimant.judge(challenger, transaction, &reply))
            }
            (Stage::Confirming, Ok(Message::Success2)) => Stage::Proven,
            (Stage::Confirming, Ok(Message::Failure2(_))) => {
                claimant.refuse("it does not accept the key in its node_key_file");
                Stage::Failed
            }
            (_, Ok(Message::Failure2(reason))) => {
                claimant.refuse(format_args!("it gave up, because {reason}"));
                Stage::Failed
            }
            _ => claimant.fail(Reason::SEQUENCE),
        };
        self.wait_from(now);
        Ok(match self.stage {
            Stage::Working(..) => Action::Hold,
            Stage::Unable => Status::INTERNAL_ERROR.into(),
            _ => Status::SUCCESS.into(),
        })
    }

    /// Authentication Receive.
    pub fn give(&mut self, command: &Command, len: usize, now: Instant) -> Step {
        let message = match &self.stage {
            Stage::Challenging(challenger) => challenger.message(),
            Stage::Succeeding(success) => success.clone(),
            Stage::Failing(reason) => Message::Failure1(*reason),
            _ => return Err(Status::COMMAND_SEQUENCE_ERROR.into()),
        };
        let mut bytes = message.encode(self.transaction);
        if !(bytes.len()..=2 * BUFFER_LEN).contains(&len) {
            return Err(Status::INVALID_FIELD.into());
        }
        check_room(command, len)?;
        bytes.resize(len, 0);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Failed) {
            Stage::Challenging(challenger) => Stage::Challenged(challenger),
            Stage::Succeeding(Message::Success1 { proof: None, .. }) => Stage::Proven,
            Stage::Succeeding(_) => Stage::Confirming,
            _ => Stage::Failed,
        };
        self.wait_from(now);
        Ok(Action::Data(bytes))
    }

    /// The held command's ID and status, once the work for it is done.
    pub fn finished(&mut self) -> Option<(u16, Status)> {
        let Stage::Working(cid, outcome) = &self.stage else {
            return None;
        };
        let (cid, next) = (*cid, outcome.try_lock().ok()?.take()?);
        self.stage = next;
        Some(match self.stage {
            Stage::Unable => (cid, Status::INTERNAL_ERROR),
            _ => (cid, Status::SUCCESS),
        })
    }

    pub fn check(&mut self, now: Instant) -> Result<(), Closed> {
        match self.stage {
            // The node's own delay is not held against the host.
            Stage::Working(..) => self.wait_from(now),
            Stage::Proven => {}
            _ if now < self.deadline => {}
            Stage::Failing(_) | Stage::Failed | Stage::Unable => return Err(Closed::KeyRefused),
            _ => return Err(Closed::NeverProven),
        }
        Ok(())
    }

    /// The key was right, but the queue cannot be had.
    pub fn abandon(&mut self, now: Instant) {
        self.stage = Stage::Failed;
        self.wait_from(now);
    }

    fn wait_from(&mut self, now: Instant) {
        self.deadline = match self.stage {
            Stage::Failed => now + FAILURE_GRACE,
            _ => now + SETUP_TIMEOUT,
        };
    }

    fn work(&self, cid: u16, work: impl FnOnce() -> Stage + Send + 'static) -> Stage {
        let outcome = Arc::new(Mutex::new(None));
        let wanted = Arc::downgrade(&outcome);
        let job = move || {
            // A connection that has gone costs nothing more.
            if let Some(outcome) = wanted.upgrade() {
                let next = work();
                *lock(&outcome) = Some(next);
            }
        };
        if self.claimant.gate.submit(job) {
            return Stage::Working(cid, outcome);
        }
        (self.claimant).refuse("too many keys wait to be checked; it may try again");
        Stage::Unable
    }
}

impl Claimant {
    /// Reads the keys each time, so that a new one needs no restart.
    fn judge(&self, challenger: Challenger, transaction: u16, reply: &Reply) -> Stage {
        let keys = || {
            Ok::<_, String>(Keys {
                host: Key::read(self.host.key_file.as_deref().ok_or("it has no key_file")?)?,
                node: self
                    .host
                    .node_key_file
                    .as_deref()
                    .map(Key::read)
                    .transpose()?,
            })
        };
        match keys().map(|keys| challenger.judge((transaction, &self.names), reply, &keys)) {
            Ok(Ok(success)) => Stage::Succeeding(success),
            Ok(Err((reason, why))) => {
                self.refuse(why);
                Stage::Failing(reason)
            }
            Err(problem) => {
                self.refuse(problem);
                Stage::Unable
            }
        }
    }

    fn fail(&self, reason: Reason) -> Stage {
        self.refuse(reason);
        Stage::Failing(reason)
    }

    fn refuse(&self, why: impl std::fmt::Display) {
        self.gate.refuse(&self.host.name, self.peer, why);
    }
}
