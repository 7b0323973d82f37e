//! One try at storing a file or a marker, and what to do if somebody else has written its key.
//!
//! Each object names the job that wrote it, so a try after a crash or a lost reply knows its own
//! work from somebody else's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::layer::{self, Layer, Span};
use super::record::{Action, Base, Meta, Record};
use super::state::size_of_base;
use super::view::{LOST, Stored, Unread};
use super::{Ino, Kind, MAX_IO, Share, Time};
use crate::origin::{Content, Draft, Error, Object, PART, quoted};

const CONFLICT: &str = ".conflict-";
const INCOMPLETE: &str = ".incomplete";
/// Leaves room in a name for the marks above.
const LONGEST_STEM: usize = 200;

pub enum Outcome {
    Done(Option<Object>),
    /// The job has changed, or needs a closer look.
    Again,
    /// The store turned its condition down.
    Refused,
}

pub struct Upload {
    share: Arc<Share>,
    number: u64,
    ino: Ino,
    key: String,
    size: u64,
    layer: Layer,
    /// The object beneath the layer.
    stored: Option<Arc<Stored>>,
    /// Somebody else has replaced or deleted that object, so only the cache may have its bytes.
    is_base_gone: bool,
    /// The key was seen to hold nothing.
    is_key_free: bool,
    /// The requests that have worked in this try, and in the job's best.
    steps: AtomicU64,
    most_steps: Arc<AtomicU64>,
}

impl Upload {
    pub fn new(
        share: &Arc<Share>,
        number: u64,
        ino: Ino,
        key: String,
        layer: Layer,
        base: Option<Base>,
        most_steps: &Arc<AtomicU64>,
    ) -> Self {
        Self {
            share: Arc::clone(share),
            number,
            ino,
            key,
            size: layer.size(size_of_base(&base)),
            layer,
            stored: base.map(|it| Arc::new(share.stored(&it))),
            is_base_gone: false,
            is_key_free: false,
            steps: AtomicU64::new(0),
            most_steps: Arc::clone(most_steps),
        }
    }

    pub async fn attempt(
        mut self,
        kind: Kind,
        meta: Meta,
        is_retry: bool,
        is_blocked: bool,
    ) -> Result<Outcome, Error> {
        let share = Arc::clone(&self.share);
        let mut labels = meta.labels();
        labels.token = Some(format!("{:016x}-{}", share.id, self.number));
        let mut present = None;
        if is_retry && kind == Kind::File {
            share.turn(self.number).await;
            self.tidy().await?;
            present = limited(share.tree.describe(&self.key)).await?;
            if let Some(ours) = present.take_if(|it| it.labels.token == labels.token) {
                return Ok(Outcome::Done(Some(ours.object)));
            }
            self.is_key_free = present.is_none();
        }
        let shows_base = kind == Kind::File && !self.layer.hides_all_beneath();
        if let Some(base) = self.base().filter(|_| shows_base) {
            match limited(share.tree.describe(&base.key)).await? {
                Some(now) if Base::from(&now.object) == base => labels.others = now.labels.others,
                _ if !is_retry => return Ok(Outcome::Again),
                now if self.follow(now.as_ref().map(|it| Base::from(&it.object))) => {
                    return Ok(Outcome::Again);
                }
                _ => self.is_base_gone = true,
            }
        }
        if self.is_base_gone && !self.key.ends_with(INCOMPLETE) && !self.is_whole().await? {
            return Ok(self.divert(INCOMPLETE));
        }
        let present = present.map(|it| Base::from(&it.object));
        if is_blocked || (present.is_some() && present != self.expected()) {
            return Ok(self.divert(""));
        }
        let upload = Arc::new(self);
        let draft = Draft {
            key: upload.key.clone(),
            labels,
            content: upload.clone(),
            memory: Arc::clone(&share.upload_memory),
        };
        let stored = Arc::clone(&share.tree).store(draft).await?;
        if is_retry && stored.is_some() {
            // The store may have been slow to act on an earlier try's request to begin.
            let _ = upload.tidy().await;
        }
        Ok(stored.map_or(Outcome::Refused, |object| Outcome::Done(Some(object))))
    }

    fn base(&self) -> Option<Base> {
        self.stored.as_ref().map(|it| Base::from(&it.object))
    }

    fn spans(&self, range: Range<u64>) -> Vec<Span> {
        let beneath = self.stored.as_ref().map_or(0, |it| it.object.size);
        layer::spans([&self.layer], beneath, range)
    }

    /// What the key holds if nobody else has written it.
    fn expected(&self) -> Option<Base> {
        let state = self.share.state();
        let Action::Store { victim, .. } = state.job(self.number)?.action else {
            return None;
        };
        let owners = [Some(self.ino), victim].into_iter().flatten();
        let mut bases = owners.filter_map(|ino| state.nodes.get(&ino)?.base.clone());
        bases.find(|base| base.key == self.key)
    }

    /// Removes the parts that earlier tries have left.
    async fn tidy(&self) -> Result<(), Error> {
        if self.size <= PART {
            return Ok(());
        }
        match limited(self.share.tree.tidy(&self.key)).await {
            Err(Error::Permanent(cause)) => {
                let key = quoted(self.key.as_bytes());
                tracing::warn!("the store may keep parts of an earlier upload of {key}: {cause}");
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// If the file has no bytes of ours, takes what somebody else has made of its object, as if
    /// that had come before the rename or the change of mode.
    fn follow(&self, now: Option<Base>) -> bool {
        let mut state = self.share.state();
        let Some(node) = state.nodes.get(&self.ino) else {
            return false;
        };
        if !state.layers(node).all(Layer::is_blank) {
            return false;
        }
        let (meta, key, is_gone) = (node.meta, state.key(self.ino), now.is_none());
        state.log(Record::Learn(self.ino, meta, now));
        if is_gone {
            state.log(Record::Abandon(self.ino));
            state.log(Record::Move(self.ino, None, Time::now()));
            state.dispose(self.ino, key);
        }
        true
    }

    /// Whether the cache has all that the file needs of its lost object.
    async fn is_whole(&self) -> Result<bool, Error> {
        for (span, _) in self.spans(0..self.size).iter().filter(|it| it.1.is_none()) {
            for start in span.clone().step_by(MAX_IO) {
                let range = start..span.end.min(start + MAX_IO as u64);
                let (spans, stored) = ([(range.clone(), None)], self.stored.as_ref());
                match self.share.gather(range, &spans, stored, false).await {
                    Ok(_) => {}
                    Err(Unread::Object(error @ Error::Transient(_))) => return Err(error),
                    Err(_) => return Ok(false),
                }
            }
        }
        Ok(true)
    }

    /// Sends our version to a key of its own, and leaves the other writer's where it is.
    fn divert(&self, mark: &str) -> Outcome {
        let (folder, name) = self
            .key
            .split_at(self.key.rfind('/').map_or(0, |at| at + 1));
        let stem = name.split(CONFLICT).next().unwrap_or(name);
        let stem = &stem[..stem.floor_char_boundary(LONGEST_STEM)];
        let (id, count) = (
            self.share.id as u32,
            self.share.state().header.conflicts + 1,
        );
        let name = format!("{stem}{CONFLICT}{id:08x}-{count}{mark}");
        let key = format!("{folder}{name}");
        tracing::error!(
            "share {}: somebody else has changed {} at the origin, so this node's version is {}",
            self.share.config.name,
            quoted(self.key.as_bytes()),
            quoted(key.as_bytes()),
        );
        let mut state = self.share.state();
        state.log(Record::Divert(self.ino, self.key.clone(), key));
        let place = state.node(self.ino).ok().and_then(|it| it.place.clone());
        if let Some((directory, _)) = place
            && state.key(self.ino) == self.key
            && state.child(directory, &name).is_none()
        {
            let meant = state.conflicts.get(&self.ino).unwrap_or(&self.key).clone();
            state.log(Record::Move(self.ino, Some((directory, name)), Time::now()));
            state.log(Record::Conflict(self.ino, meant));
            if let Ok(memory) = state.memory(directory) {
                memory.listed = None;
            }
        }
        Outcome::Again
    }
}

impl Content for Upload {
    fn size(&self) -> u64 {
        self.size
    }

    fn copy_of(&self, range: &Range<u64>) -> Option<Object> {
        let stored = self.stored.as_ref().filter(|_| !self.is_base_gone)?;
        let is_untouched = matches!(&self.spans(range.clone())[..], [(all, None)] if all == range);
        is_untouched.then(|| stored.object.clone())
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, Error>> {
        Box::pin(async move {
            let skips_lost = self.is_base_gone && self.key.ends_with(INCOMPLETE);
            let (spans, stored) = (self.spans(range.clone()), self.stored.as_ref());
            match self.share.gather(range, &spans, stored, skips_lost).await {
                Ok(bytes) => Ok(bytes.into()),
                Err(Unread::Object(error)) => Err(error),
                Err(Unread::Written) => Err(Error::Permanent(LOST.into())),
            }
        })
    }

    fn turn(&self) -> BoxFuture<'_, Option<Object>> {
        Box::pin(async move {
            self.share.turn(self.number).await;
            let expected = self.expected().filter(|_| !self.is_key_free);
            expected.map(|base| base.object())
        })
    }

    fn report(&self, failure: Option<&Error>) {
        match failure {
            Some(error) => self.share.note_failure(self.number, error),
            None => {
                // To repeat what an earlier try did is no progress.
                let steps = self.steps.fetch_add(1, Relaxed) + 1;
                if self.most_steps.fetch_max(steps, Relaxed) < steps {
                    self.share.note_success(self.number);
                }
            }
        }
    }
}

/// Gives up on a request that the origin does not answer.
pub async fn limited<T>(request: BoxFuture<'_, Result<T, Error>>) -> Result<T, Error> {
    const LIMIT: Duration = Duration::from_secs(60);
    let silent = || Error::Transient(format!("the origin sent no answer in {LIMIT:?}"));
    (tokio::time::timeout(LIMIT, request).await).unwrap_or_else(|_| Err(silent()))
}
