//! Which hosts need a key, and the threads that do the slow part of checking one.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use super::limits::{KEY_CHECK_THREADS, KEY_CHECKS, LOGGED_REFUSALS};
use crate::auth::{Group, Hash, Suite};
use crate::config::{Access, HostConfig};
use crate::mutex::lock;

type Job = Box<dyn FnOnce() + Send>;

pub struct Gate {
    /// The hosts that have a key, by NQN.
    keyed: HashMap<String, Arc<HostConfig>>,
    is_key_required: bool,
    guards_discovery: bool,
    pub(super) suite: Suite,
    jobs: SyncSender<Job>,
    queued: Arc<Mutex<Receiver<Job>>>,
    /// When this minute began, and the refusals in it.
    refusals: Mutex<(Instant, u32)>,
}

/// What becomes of a host that connects.
pub(super) enum Entrance {
    Free,
    WithKey(Arc<HostConfig>),
    Barred,
}

impl Gate {
    pub fn new(access: &Access) -> Self {
        let keyed = access.hosts.iter().filter(|host| host.key_file.is_some());
        let keyed = keyed.map(|host| (host.nqn.clone(), Arc::new(host.clone())));
        let (mut hashes, mut groups) = (Hash::ALL.into_iter(), Group::ALL.into_iter());
        let hash = hashes.find(|hash| hash.size() * 8 == usize::from(access.hash_bits));
        let group = groups.find(|group| group.bits() == usize::from(access.group_bits));
        let (jobs, queued) = sync_channel(KEY_CHECKS);
        Self {
            keyed: keyed.collect(),
            is_key_required: access.required,
            guards_discovery: access.discovery,
            suite: Suite {
                hash: hash.unwrap_or(Hash::Sha512),
                group: group.unwrap_or(Group::Ffdhe8192),
            },
            jobs,
            queued: Arc::new(Mutex::new(queued)),
            refusals: Mutex::new((Instant::now(), 0)),
        }
    }

    /// Starts its threads, if any host has a key. They run on the caller's CPUs, and end with it.
    pub fn start(&self) -> io::Result<()> {
        for _ in (0..KEY_CHECK_THREADS).filter(|_| !self.keyed.is_empty()) {
            let queued = Arc::clone(&self.queued);
            let next = move || lock(&queued).recv().ok();
            let thread = thread::Builder::new().name("key-check".into());
            thread.spawn(|| std::iter::from_fn(next).for_each(|job| job()))?;
        }
        Ok(())
    }

    pub(super) fn entrance(&self, host_nqn: &str, is_discovery: bool) -> Entrance {
        match self.keyed.get(host_nqn) {
            _ if is_discovery && !self.guards_discovery => Entrance::Free,
            Some(host) => Entrance::WithKey(Arc::clone(host)),
            None if self.is_key_required => Entrance::Barred,
            None => Entrance::Free,
        }
    }

    /// Hands work to its threads, unless they have too much. It never waits.
    pub(super) fn submit(&self, job: impl FnOnce() + Send + 'static) -> bool {
        self.jobs.try_send(Box::new(job)).is_ok()
    }

    /// Tells the operator, unless so many are refused that they would flood the log.
    pub(super) fn refuse(&self, host_nqn: &str, peer: SocketAddr, why: impl fmt::Display) {
        let mut refusals = lock(&self.refusals);
        if refusals.0.elapsed() >= Duration::from_secs(60) {
            *refusals = (Instant::now(), 0);
        }
        refusals.1 = refusals.1.saturating_add(1);
        let count = refusals.1;
        drop(refusals);
        if count <= LOGGED_REFUSALS {
            tracing::warn!("refused host {host_nqn:?} at {peer}: {why}");
        } else if count == LOGGED_REFUSALS + 1 {
            tracing::warn!("more hosts are refused, which the log leaves out for up to a minute");
        }
    }
}
