//! What all cores share, and the task that keeps its time.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::ledger::Ledger;
use super::memory::Memory;
use super::session::{Session, SessionId};
use super::state::{Hold, State};
use super::{Exports, Status, lock};
use crate::auth::random;
use crate::cache::Cache;
use crate::share::Share;

pub struct Service {
    pub(super) exports: Arc<Exports>,
    pub(super) cache: Arc<Cache>,
    pub(super) memory: Memory,
    pub(super) housekeeping: Handle,
    pub(super) ledger: Ledger,
    pub(super) boot: u32,
    /// In seconds.
    pub(super) lease: u32,
    started: Instant,
    state: Mutex<State>,
    /// The revision of the holders that the ledger has.
    saved: tokio::sync::Mutex<u64>,
}

impl Service {
    /// Takes up from where the last start with this `state_dir` ended. Blocks.
    pub fn start(
        exports: Arc<Exports>,
        shares: Vec<Arc<Share>>,
        cache: Arc<Cache>,
        state_dir: &Path,
        memory: u64,
        housekeeping: Handle,
    ) -> io::Result<Arc<Self>> {
        let (ledger, roll) = Ledger::open(state_dir, random())?;
        // Special state IDs have all zeros or all ones there.
        let boot = u32::from_ne_bytes(random()).clamp(1, u32::MAX - 1);
        let (memory, lease) = (Memory::new(memory), exports.config().lease.as_secs() as u32);
        exports.set_shares(shares);
        let service = Arc::new(Self {
            state: Mutex::new(State::new(boot, lease, memory.state.clone(), roll)),
            exports,
            cache,
            memory,
            housekeeping,
            ledger,
            boot,
            lease,
            started: Instant::now(),
            saved: Default::default(),
        });
        service
            .housekeeping
            .spawn(keep_time(Arc::downgrade(&service)));
        Ok(service)
    }

    /// The time as the state keeps it.
    #[inline]
    pub(super) fn seconds(&self, now: Instant) -> u32 {
        (now - self.started).as_secs() as u32
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// The clients that have a mount, or had one and have not yet expired.
    pub fn client_count(&self) -> usize {
        self.state().client_count()
    }

    /// Never waits, so it may find nothing when there is something.
    pub(super) fn try_session(&self, id: &SessionId) -> Option<Arc<Session>> {
        self.state.try_lock().ok()?.session(id).ok()
    }

    /// Once every writer from before the restart is back, what none has reclaimed counts as closed.
    pub(super) fn close_unreclaimed(&self) {
        if !self.state().awaits_writers() {
            (self.exports.shares().iter()).for_each(|it| it.stop_awaiting_writers());
        }
    }

    /// Returns once the ledger says who locks or writes now.
    pub(super) async fn save_holders(&self) {
        let mut saved = self.saved.lock().await;
        let Some((revision, roll)) = self.state().roll_since(*saved) else {
            return;
        };
        let ledger = self.ledger.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || ledger.save(roll)).await {
            tracing::warn!("cannot write to state_dir, so a restart may end NFS locks: {error}");
        }
        *saved = revision;
    }
}

/// Closes a file of a share, if there is one. That may wait for its upload.
pub async fn release(hold: Option<Hold>) -> Result<(), Status> {
    match hold {
        Some(Hold { share, ino, access }) => Ok(share.close(ino, access).await?),
        None => Ok(()),
    }
}

async fn keep_time(service: Weak<Service>) {
    let mut has_ended_grace = false;
    while let Some(service) = service.upgrade() {
        let abandoned = service.state().expire(service.seconds(Instant::now()));
        for hold in abandoned {
            tokio::spawn(release(Some(hold)));
        }
        let open = service.state().open_exports();
        service.exports.touch(&open);
        service.close_unreclaimed();
        if !has_ended_grace && !service.state().is_in_grace() {
            has_ended_grace = true;
            service
                .exports
                .shares()
                .iter()
                .for_each(|it| it.end_grace());
        }
        service.save_holders().await;
        drop(service);
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
