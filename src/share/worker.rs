//! Carrying out the queue. Jobs take effect one by one, and each is in the journal as done before
//! the next may. Large files send their parts ahead of their turn. A job is tried until it works.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::JoinSet;

use super::record::{Action, Base, Job, Record};
use super::state::{State, size_of_base};
use super::upload::{Outcome, Upload, limited};
use super::{Kind, Share};
use crate::origin::{Error, Object, PART};

/// Files that send parts at once, and how far into the queue they are looked for.
const UPLOADS: usize = 4;
const LOOK_AHEAD: usize = 256;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A store that refuses this often for no reason that it shows has something else at the key.
const REFUSALS: u32 = 4;

pub async fn run(share: Arc<Share>) {
    let (mut tasks, mut running) = (JoinSet::new(), BTreeSet::new());
    loop {
        let picked = pick(&mut share.state(), &running);
        for (number, is_retry) in picked {
            running.insert(number);
            tasks.spawn(Arc::clone(&share).work(number, is_retry));
        }
        tokio::select! {
            () = share.queued.notified() => {}
            Some(Ok(number)) = tasks.join_next() => {
                running.remove(&number);
            }
        }
    }
}

/// The jobs to start, each with whether it was started before.
fn pick(state: &mut State, running: &BTreeSet<u64>) -> Vec<(u64, bool)> {
    let (first, mut keys, mut picked) = (state.header.done + 1, HashSet::new(), Vec::new());
    for (job, number) in state.queue.iter().zip(first..).take(LOOK_AHEAD) {
        let is_large = (state.nodes.get(&job.ino).zip(job.layer())).is_some_and(|(node, layer)| {
            node.memory.jobs.front() == Some(&number) && layer.size(size_of_base(&node.base)) > PART
        });
        let may_go = keys.insert(&job.key) && is_large && running.len() + picked.len() < UPLOADS;
        if (number == first || may_go) && !running.contains(&number) {
            picked.push((number, job.is_started));
        }
    }
    for (number, _) in &picked {
        state.queue[(number - first) as usize].is_started = true;
    }
    picked
}

impl Share {
    async fn work(self: Arc<Self>, number: u64, mut is_retry: bool) -> u64 {
        self.save_until_done().await;
        let (mut pause, mut refusals) = (FIRST_PAUSE, 0);
        let most_steps = Arc::default();
        let stored = loop {
            self.may_upload().await;
            let is_blocked = refusals >= REFUSALS;
            let outcome = self
                .attempt(number, is_retry, is_blocked, &most_steps)
                .await;
            is_retry = true;
            match outcome {
                Ok(Outcome::Done(stored)) => break stored,
                Ok(Outcome::Again) => refusals = 0,
                Ok(Outcome::Refused) => {
                    tokio::time::sleep(FIRST_PAUSE * refusals * refusals).await;
                    refusals += 1;
                }
                Err(error) => {
                    self.turn(number).await;
                    if self.skip_or_report(number, error) {
                        continue;
                    }
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            }
            self.save_until_done().await;
        };
        if let Some(file) = stored.as_ref().filter(|it| !it.key.ends_with(b"/")) {
            self.uploaded_files.fetch_add(1, Relaxed);
            self.uploaded_bytes.fetch_add(file.size, Relaxed);
        }
        self.note_success(number);
        (self.state()).log(Record::Done(stored.as_ref().map(Base::from)));
        self.save_until_done().await;
        self.done.send_modify(|done| done.jobs = number);
        number
    }

    async fn save_until_done(&self) {
        while self.save().await.is_err() {
            tokio::time::sleep(LONGEST_PAUSE).await;
        }
    }

    /// Waits until the jobs before this one are done, and the share may write to its source.
    pub(super) async fn turn(&self, number: u64) {
        // The sender lives as long as the share.
        let _ = (self.done.subscribe())
            .wait_for(|done| done.jobs + 1 >= number)
            .await;
        self.may_upload().await;
    }

    async fn attempt(
        self: &Arc<Self>,
        number: u64,
        is_retry: bool,
        is_blocked: bool,
        most_steps: &Arc<AtomicU64>,
    ) -> Result<Outcome, Error> {
        let found = {
            let state = self.state();
            state.job(number).and_then(|job| {
                let node = state.nodes.get(&job.ino)?;
                Some((job.clone(), node.kind, node.base.clone(), node.left.clone()))
            })
        };
        let Some((job, kind, base, mut doomed)) = found else {
            self.turn(number).await;
            return Ok(Outcome::Done(None));
        };
        let Job {
            ino, key, action, ..
        } = job;
        match action {
            Action::Store { layer, meta, .. } => {
                let upload = Upload::new(self, number, ino, key, layer, base, most_steps);
                return upload.attempt(kind, meta, is_retry, is_blocked).await;
            }
            Action::Erase if kind == Kind::File => doomed.extend(base.clone()),
            Action::Nothing => doomed.clear(),
            Action::Sweep | Action::Erase => {}
        }
        self.turn(number).await;
        for object in doomed {
            limited(self.tree.erase(&object.object())).await?;
        }
        if kind == Kind::Directory && !matches!(action, Action::Nothing) {
            let marker = Object {
                key: key.into(),
                ..Object::default()
            };
            match limited(self.tree.erase(&marker)).await {
                // It never had one, perhaps because the store refuses the name.
                Err(Error::Permanent(_)) if base.is_none() => {}
                outcome => outcome?,
            }
        }
        Ok(Outcome::Done(None))
    }
}
