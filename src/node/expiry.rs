//! Removes old versions that no host has been connected to for their dataset's `retention`.
//!
//! In a cluster, it removes those that the catalog has dropped instead (see `follow`).
//!
//! The same tick looks after pins that a drive has taken with it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Node;
use super::record::Time;
use super::slot::Slot;

const PERIOD: Duration = Duration::from_secs(1);
/// After a start, a version that had hosts counts as connected for this long, unless one comes
/// back sooner. It is how long Linux tries to reconnect by default.
const RECONNECTION: Duration = Duration::from_secs(600);
/// The same for a version that was current at the start, whose hosts are not on record. Linux
/// tries every 10 s.
const FIRST_ATTEMPTS: Duration = Duration::from_secs(60);

/// Call it before any listing has started.
pub(super) fn watch(node: Arc<Node>) -> impl Future<Output = ()> {
    let mut expected = HashMap::new();
    for slot in node.slots() {
        let state = slot.state();
        let dated = state.record.versions.iter();
        for (version, dates) in dated.filter(|(_, dates)| dates.idle_since.is_none()) {
            let wait = dates.replaced.map_or(FIRST_ATTEMPTS, |_| RECONNECTION);
            expected.insert(slot.nqn(version), Instant::now() + wait);
        }
    }
    tick(node, expected)
}

/// `expected` holds the NQNs whose hosts may be on their way back, and until when.
async fn tick(node: Arc<Node>, mut expected: HashMap<String, Instant>) {
    let mut failed_drives = 0;
    // An NFS client has no connection to a version, so it counts for a while after each use.
    let mut used_over_nfs = HashMap::new();
    loop {
        tokio::time::sleep(PERIOD).await;
        node.mend_pins(&mut failed_drives).await;
        let (now, used) = (Instant::now(), node.exports.take_used().into_iter());
        used_over_nfs.extend(used.map(|nqn| (nqn, now + RECONNECTION)));
        used_over_nfs.retain(|_, until| now < *until);
        let mut connected = node.target.host_counts();
        expected.retain(|nqn, until| !connected.contains_key(nqn) && now < *until);
        let counted = expected.keys().chain(used_over_nfs.keys());
        connected.extend(counted.map(|nqn| (nqn.clone(), 1)));
        for slot in node.slots() {
            sweep(&node, &slot, &connected).await;
        }
    }
}

async fn sweep(node: &Node, slot: &Slot, connected: &HashMap<String, usize>) {
    let (Ok(source), Ok(_changing)) = (&slot.source, slot.changing.try_lock()) else {
        return;
    };
    let (mut expired, mut changed) = (Vec::new(), false);
    {
        let mut state = slot.state();
        if state.is_removed {
            return;
        }
        let record = &mut state.record;
        let dated = record.versions.iter_mut();
        for (version, dates) in dated.filter(|(_, dates)| dates.replaced.is_some()) {
            let is_idle = !connected.contains_key(&slot.nqn(version));
            if is_idle != dates.idle_since.is_some() {
                (dates.idle_since, changed) = (is_idle.then(Time::now), true);
            }
            let expires = dates.expires(source.config.upkeep.retention);
            let is_over = match &node.catalog {
                Some(_) => is_idle && (record.catalog.iter()).any(|it| it.has_dropped(version)),
                None => expires.is_some_and(|time| time <= Time::now()),
            };
            if is_over {
                expired.push(version.clone());
            }
        }
    }
    for version in expired {
        // A host that has connected since the count keeps it.
        if node.target.withdraw(&[&slot.nqn(&version)], false).is_ok() {
            slot.forget(node, &version).await;
            tracing::info!("{}@{version} has expired", slot.name);
            if let Err(error) = source.versions.delete(&version).await {
                tracing::warn!("{error}");
            }
            changed = true;
        }
    }
    if changed {
        slot.save_dates(node).await;
    }
}
