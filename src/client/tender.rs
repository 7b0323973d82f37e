//! The one process on a machine that runs the upkeep of every version that has asked for it.
//!
//! A mount leaves a note in the ledger. Keys and the time to give up are not in it: they are read
//! from the version's connections, so they are always those of its latest mount.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::Context;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::{Deserialize, Serialize};

use super::fabric::Controller;
use super::ledger::{self, Lock};
use super::upkeep::Upkeep;
use super::{Paths, Plan, Request, Tuning, Version, connection, stop};
use crate::initiator::Options;

const NOTES: &str = "tended";
/// The subject of the lock that the tender holds. No path or NQN is spelt like it.
const TENDER: &str = "the tender";
/// That of a second lock, which only a tender that will end by itself holds.
const DETACHED: &str = "the tender in the background";
const INTERVAL: Duration = Duration::from_secs(5);
/// How soon it notices that it is no longer needed.
const TICK: Duration = Duration::from_millis(500);
/// Before it does, it may have to give up on a silent node.
const FAREWELL: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Note {
    nqn: String,
    host_nqn: String,
    addresses: String,
    listed: Vec<String>,
    paths: Paths,
    keep_alive: Duration,
    queues: Option<u16>,
    readahead_bytes: Option<u64>,
    /// Differs for each mount, whose disks may have new names.
    token: u64,
}

/// Asks for the upkeep of a version that has just been connected.
pub fn enrol(request: &Request, plan: &Plan, readahead_bytes: Option<u64>) -> anyhow::Result<()> {
    let note = Note {
        nqn: plan.version.nqn(),
        host_nqn: request.host_nqn().into(),
        addresses: request.addresses.to_string(),
        listed: plan.listed.iter().map(ToString::to_string).collect(),
        paths: request.paths,
        keep_alive: request.tuning.keep_alive,
        queues: request.tuning.queues,
        readahead_bytes,
        token: fastrand::u64(..),
    };
    let path = ledger::file(NOTES, format!("{} {}", plan.version, note.host_nqn))?;
    // `Note::all` knows a draft by its extension.
    let next = path.with_extension("next");
    fs::write(&next, serde_json::to_vec(&note)?)
        .and_then(|()| fs::rename(&next, &path))
        .with_context(|| format!("cannot write {path:?}"))
}

/// Ends the upkeep of a version that has no connection. The caller holds the version's lock.
pub fn withdraw(version: &Version) -> anyhow::Result<()> {
    for (path, note) in Note::all()? {
        if note.nqn == version.nqn() {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

/// Waits for the end of a tender in the background that has nothing left to do.
pub fn see_off() {
    let start = Instant::now();
    while Note::all().is_ok_and(|it| it.is_empty())
        && matches!(Lock::try_take(DETACHED), Ok(None))
        && start.elapsed() < FAREWELL
        && stop::sleep(TICK / 10).is_ok()
    {}
}

impl Note {
    fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    fn all() -> anyhow::Result<HashMap<PathBuf, Self>> {
        let entries = fs::read_dir(ledger::section(NOTES)?)?.flatten();
        let paths = entries.map(|it| it.path());
        let whole = paths.filter(|it| it.extension().is_none());
        Ok((whole.filter_map(|it| Some((it.clone(), Self::read(&it)?)))).collect())
    }

    fn request(&self) -> Option<(Request, Version)> {
        let version = Version::from_nqn(&self.nqn)?;
        let host = Options {
            host_nqn: Some(self.host_nqn.clone()),
            ..Options::default()
        };
        let request = Request {
            paths: self.paths,
            readahead_bytes: self.readahead_bytes,
            tuning: Tuning {
                keep_alive: self.keep_alive,
                queues: self.queues,
                ..Tuning::default()
            },
            ..Request::new(self.addresses.parse().ok()?, version.dataset(), host)
        };
        Some((request, version))
    }
}

struct Charge {
    note: Note,
    upkeep: Upkeep,
    complaint: String,
}

impl Charge {
    fn new(note: Note) -> Self {
        let listed = note.listed.iter().filter_map(|it| it.parse().ok());
        Self {
            upkeep: Upkeep::new(listed.collect()),
            note,
            complaint: String::new(),
        }
    }

    /// Logs each trouble once.
    fn tend(&mut self, path: &Path) {
        let complaint = self.round(path).err().map(|it| format!("{it:#}"));
        if let Some(new) = complaint.as_ref().filter(|&it| *it != self.complaint) {
            tracing::warn!("{}: {new}", self.note.nqn);
        }
        self.complaint = complaint.unwrap_or_default();
    }

    fn round(&mut self, path: &Path) -> anyhow::Result<()> {
        let (mut request, version) = self.note.request().context("its note is damaged")?;
        let is_wanted = || Note::read(path).is_some_and(|it| it == self.note);
        let controllers = connection::ours_for(&request, &version)?;
        if controllers.is_empty() {
            // A new mount would have written a note of its own.
            if let Some(_locks) = connection::lock_unless_in_hand(&version)?.filter(|_| is_wanted())
            {
                let _ = fs::remove_file(path);
            }
            return Ok(());
        }
        request.host.keys = controllers.iter().find_map(Controller::keys);
        let times: Option<Vec<_>> = controllers.iter().map(Controller::patience).collect();
        request.give_up = times.and_then(|it| it.into_iter().max());
        self.upkeep.round(&request, &version, is_wanted)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Until {
    /// No version needs it, or another process is doing it.
    Idle,
    Signalled,
}

/// Looks after every version that has asked for it.
pub fn tend(until: Until) -> anyhow::Result<()> {
    let _detached = (until == Until::Idle).then(|| Lock::try_take(DETACHED));
    let (mut lock, mut charges) = (None, HashMap::<PathBuf, Charge>::new());
    loop {
        if lock.is_none() {
            lock = Lock::try_take(TENDER)?;
        }
        let mut notes = Note::all()?;
        if until == Until::Idle && (notes.is_empty() || lock.is_none()) {
            // A mount that has come meanwhile found the lock taken, and started nobody.
            if lock.take().is_none() || Note::all()?.is_empty() {
                return Ok(());
            }
            continue;
        }
        notes.retain(|_, _| lock.is_some());
        charges.retain(|path, charge| notes.get(path) == Some(&charge.note));
        for (path, note) in notes {
            charges.entry(path).or_insert_with(|| Charge::new(note));
        }
        thread::scope(|scope| {
            for (path, charge) in &mut charges {
                let thread = thread::Builder::new().name("tend".into());
                if let Err(error) = thread.spawn_scoped(scope, || charge.tend(path)) {
                    tracing::warn!("cannot start a thread: {error}");
                }
            }
        });
        let rested = Instant::now();
        while rested.elapsed() < INTERVAL && (until != Until::Idle || !Note::all()?.is_empty()) {
            if stop::sleep(TICK).is_err() {
                return Ok(());
            }
        }
    }
}

/// Starts `forebay tend` in the background, if it is needed and not running. The mount stands
/// whether or not that works.
pub fn start_tender() {
    let start = || {
        if Note::all()?.is_empty() || Lock::try_take(TENDER)?.is_none() {
            return Ok(());
        }
        let path = ledger::section("")?.join("tend.log");
        let log = File::create(&path).with_context(|| format!("cannot write {path:?}"))?;
        let mut command = Command::new(env::current_exe()?);
        command.arg0("forebay").args(["tend", "--detached"]);
        let command = command.current_dir("/").stdin(Stdio::null());
        let mut child = command.stdout(Stdio::null()).stderr(log).spawn()?;
        let id = child.id();
        tracing::info!("process {id} looks after the paths, and logs to {path:?}");
        // A follower outlives it, and would keep it as a zombie.
        thread::Builder::new().spawn(move || child.wait())?;
        anyhow::Ok(())
    };
    if let Err(error) = start() {
        tracing::warn!(
            "nodes that come later will not be connected; run `forebay tend`: {error:#}"
        );
    }
}

/// Leaves the session and the mount namespace of the mount that started this process, which would
/// otherwise keep that namespace's mounts for ever. The process must have only one thread.
pub fn detach_tender() -> anyhow::Result<()> {
    super::detach()?;
    let home = ledger::section("")?;
    let theirs = Path::new("/proc/1/root").join(home.strip_prefix("/")?);
    let identity = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    if identity(&home) == identity(&theirs)
        && identity("/".as_ref()) == identity("/proc/1/root/".as_ref())
        && let Ok(first) = File::open("/proc/1/ns/mnt")
        && let Err(error) = move_into_link_name_space(first.as_fd(), Some(LinkNameSpaceType::Mount))
    {
        tracing::debug!("staying in this mount namespace: {error}");
    }
    Ok(())
}
