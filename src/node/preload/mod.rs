//! Preloads and pins: the standing requests of the config and of `forebay preload`.
//!
//! Whenever a dataset's requests or versions change, a `survey` finds what each one selects, and a
//! `plan` works through them. What is cached already costs a lookup, so a plan always starts over.

mod plan;
mod survey;

use serde::{Deserialize, Serialize};

pub(super) use self::plan::{Grant, Plan};
use super::slot::Slot;
use super::{Node, Refusal};
use crate::cache::DriveState;
use crate::config::Globs;

/// A survey tries each request on every key.
const MOST_REQUESTS: usize = 64;

/// What `forebay preload` asks for or takes back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wish {
    /// If empty, every file or every request.
    pub globs: Vec<String>,
    pub pin: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Request {
    globs: Globs,
    pin: bool,
    /// None follows the current version.
    version: Option<String>,
}

/// A request, and how far it has come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preload {
    pub dataset: String,
    pub globs: Vec<String>,
    pub pin: bool,
    /// None if it follows the current version.
    pub version: Option<String>,
    pub in_config: bool,
    pub state: PreloadState,
    pub files: u64,
    pub bytes: u64,
    pub done_bytes: u64,
    /// The globs that select no file.
    pub unmatched: Vec<String>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PreloadState {
    Waiting,
    Running,
    Done,
    Failed,
}

impl Node {
    /// The requests of `NAME`, or those that name `NAME@VERSION`.
    pub fn preloads(&self, name: &str) -> Result<Vec<Preload>, Refusal> {
        let (slot, version) = self.find(name)?;
        let mut all = slot.state().plan.progress();
        all.retain(|it| version.is_none() || it.version.as_deref() == version);
        Ok(all)
    }

    /// Saves a request and starts on it. One that was made before is done again.
    pub async fn preload(&self, name: &str, wish: Wish) -> Result<Preload, Refusal> {
        self.check_open()?;
        let (slot, version) = self.find(name)?;
        let globs = if wish.globs.is_empty() {
            vec!["*".into()]
        } else {
            wish.globs
        };
        let request = Request {
            globs: globs.try_into().map_err(Refusal::Invalid)?,
            pin: wish.pin,
            version: version.map(String::from),
        };
        let _changing = slot.changing.lock().await;
        if slot.state().dataset(version).is_none() {
            let text = format!("{name} is not served; `forebay dataset list` says why");
            return Err(Refusal::Conflict(text));
        }
        let mut requests = slot.state().record.preloads.clone();
        requests.retain(|other| *other != request);
        if requests.len() >= MOST_REQUESTS {
            return Err(Refusal::Conflict(format!(
                "{name} has {MOST_REQUESTS} preloads and pins; drop some with --cancel"
            )));
        }
        requests.push(request);

        let plan = Plan::make(self, &slot, &requests).await;
        let asked = plan.progress().pop().ok_or(Refusal::NotOpen)?;
        if let Some(error) = &asked.error {
            return Err(Refusal::Conflict(error.clone()));
        } else if asked.unmatched.len() == asked.globs.len() {
            return Err(Refusal::NotFound(format!(
                "no file of {name} that holds data matches {:?}; a glob starts at the source, and \
                 only ** crosses a slash",
                asked.globs
            )));
        }
        self.replace_requests(&slot, requests).await?;
        plan.follow(self, &slot).await;
        Ok(asked)
    }

    /// Takes these globs out of the requests that commands have made, or only out of the pins.
    ///
    /// Returns the globs. What they brought in stays cached, but is no longer pinned.
    pub async fn cancel_preload(&self, name: &str, wish: Wish) -> Result<Vec<String>, Refusal> {
        self.check_open()?;
        let (slot, version) = self.find(name)?;
        let named = Globs::try_from(wish.globs).map_err(Refusal::Invalid)?;
        let _changing = slot.changing.lock().await;
        let (mut requests, mut taken) = (slot.state().record.preloads.clone(), Vec::new());
        for request in &mut requests {
            if (request.pin || !wish.pin)
                && (version.is_none() || request.version.as_deref() == version)
            {
                taken.extend(request.globs.take(&named));
            }
        }
        if taken.is_empty() {
            let (kind, name) = (if wish.pin { "pin" } else { "preload or pin" }, &slot.name);
            return Err(Refusal::NotFound(format!(
                "no command has made such a {kind}; `forebay preload {name} --list` shows them, \
                 and those of the dataset's settings go only with the settings"
            )));
        }
        requests.retain(|request| !request.globs.is_empty());
        self.replace_requests(&slot, requests).await?;
        slot.state().plan.must_unpin = true;
        slot.replan(self).await;
        Ok(taken)
    }

    /// For a dataset that is removed. Its objects stay cached, in case it is added again.
    pub(super) fn unpin_all(&self, name: &str) {
        if let Some(serving) = self.serving.get() {
            serving.cache.begin_plan(name);
            serving.cache.end_plan(name);
        }
    }

    /// Pins again if more drives have failed than the caller has seen, or if a dataset may have
    /// let go of pins that it shared.
    pub(super) async fn mend_pins(&self, seen: &mut usize) {
        let mut pinning = self.slots();
        pinning.retain(|slot| slot.state().plan.has_pins());
        let Some(serving) = self.serving.get().filter(|_| !pinning.is_empty()) else {
            return;
        };
        let drives = serving.cache.status().drives.into_iter();
        let failed = drives.filter(|it| it.state == DriveState::Failed).count();
        let has_lost_drive = std::mem::replace(seen, failed) < failed;
        let has_lost_pins = serving.cache.take_lost_pins();
        for slot in pinning {
            if has_lost_drive || (has_lost_pins && serving.cache.shares_pins(&slot.name)) {
                let _changing = slot.changing.lock().await;
                slot.replan(self).await;
            }
        }
    }

    async fn replace_requests(&self, slot: &Slot, requests: Vec<Request>) -> Result<(), Refusal> {
        if slot.state().is_removed {
            return Err(Refusal::NotFound(format!("{} was removed", slot.name)));
        }
        let before = std::mem::replace(&mut slot.state().record.preloads, requests);
        slot.save(self).await.map_err(|error| {
            slot.state().record.preloads = before;
            Refusal::Failed(format!("{error:#}"))
        })
    }
}

impl Slot {
    /// Starts over on its requests. Call it with [`Slot::changing`] held.
    pub(super) async fn replan(&self, node: &Node) {
        if self.state().dataset(None).is_none() {
            return;
        }
        let requests = self.state().record.preloads.clone();
        let plan = Plan::make(node, self, &requests).await;
        plan.follow(node, self).await;
    }

    /// Drops the requests that name a version which has gone.
    pub(super) async fn drop_preloads_of(&self, node: &Node, version: &str) {
        let names_it = |request: &mut Request| request.version.as_deref() == Some(version);
        let dropped = (self.state().record.preloads.extract_if(.., names_it)).count();
        if dropped > 0 {
            self.state().plan.must_unpin = true;
            self.replan(node).await;
        }
    }
}
