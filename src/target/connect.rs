//! The Connect command (Base 6.3): it makes a controller, or joins one as an I/O queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::action::Step;
use super::admin::AdminQueue;
use super::authentication::Claimant;
use super::controller::{Controller, HostIdentity, IoQueue};
use super::gate::Entrance;
use super::limits::{ADMIN_QUEUE_ENTRIES, IO_QUEUE_ENTRIES};
use super::queue_pair::Role;
use super::registry::Entry;
use super::{Action, Link, Outcome, Target};
use crate::auth::Names;
use crate::nvme::Status;
use crate::nvme::fabrics::{
    ANY_CONTROLLER, Connect, ConnectData, DISCOVERY_NQN, MAX_NQN_LEN, Parameter,
};

/// Returns what the queue has become, its controller's ID, and who has yet to authenticate.
pub(super) fn connect(
    target: &Arc<Target>,
    link: Link,
    command: &Connect,
    data: &ConnectData,
    now: Instant,
) -> Step<(Role, u16, Option<Claimant>)> {
    if command.format != 0 {
        return Err(Status::CONNECT_INCOMPATIBLE_FORMAT.into());
    }
    let queue = command.queue.get();
    if !allows_sq_size(queue, command.sq_size.get()) {
        return Err(invalid(Parameter::SqSize));
    }
    // An empty one is allowed: `spdk_nvme_perf` sends that unless it is given another.
    let nqn = data.host_nqn.get().filter(|nqn| nqn.len() <= MAX_NQN_LEN);
    let nqn = nqn.ok_or(invalid(Parameter::HostNqn))?;
    let subsystem = data.subsystem_nqn.get().unwrap_or_default();
    let refuse = |why: &str| {
        target.gate.refuse(nqn, link.peer, why);
        Status::CONNECT_INVALID_HOST.into()
    };
    let claimant = match target.gate.entrance(nqn, subsystem == DISCOVERY_NQN) {
        Entrance::Barred => return Err(refuse("it has no key, and auth.required is set")),
        Entrance::Free => None,
        Entrance::WithKey(host) => Some(Claimant {
            gate: Arc::clone(&target.gate),
            host,
            names: Names {
                host: nqn.into(),
                subsystem: subsystem.into(),
            },
            peer: link.peer,
        }),
    };
    let host = HostIdentity {
        nqn: nqn.into(),
        id: data.host_id,
        has_key: claimant.is_some(),
    };

    let mut registry = target.lock();
    let (ids, is_drained) = (registry.controller_ids.clone(), registry.is_drained);
    let Some(entry) = registry.find(subsystem) else {
        let mut awaited = registry.awaited.iter();
        return Err(match awaited.any(|prefix| subsystem.starts_with(prefix)) {
            true => Status::CONNECT_CONTROLLER_BUSY.into(),
            false => invalid(Parameter::SubsystemNqn),
        });
    };
    if !entry.subsystem.admits(nqn) {
        let why = format!("it is not among the hosts of {}", entry.subsystem.name);
        drop(registry);
        return Err(refuse(&why));
    }
    if queue != 0 {
        let id = data.controller.get();
        return Ok((Role::Io(join(entry, id, &host, queue)?), id, claimant));
    }
    if data.controller != ANY_CONTROLLER {
        return Err(invalid(Parameter::Controller));
    }
    let id = entry
        .allocate_id(&target.limits, ids)
        .ok_or(Status::CONNECT_CONTROLLER_BUSY)?;
    let controller = Arc::new(Controller::new(
        id,
        entry.subsystem.clone(),
        host,
        link,
        now,
    ));
    controller.is_dismissed.store(is_drained, Ordering::Relaxed);
    entry.controllers.insert(id, controller.clone());
    let admin = AdminQueue::new(target.clone(), controller, command.keep_alive_ms.get(), now);
    Ok((Role::Admin(Box::new(admin)), id, claimant))
}

/// Whether the queue with this ID may have `sq_size` + 1 entries.
pub(super) fn allows_sq_size(queue: u16, sq_size: u16) -> bool {
    let most_entries = match queue {
        0 => ADMIN_QUEUE_ENTRIES,
        _ => IO_QUEUE_ENTRIES,
    };
    (1..most_entries).contains(&sq_size)
}

fn join(entry: &Entry, controller: u16, host: &HostIdentity, id: u16) -> Step<IoQueue> {
    if entry.subsystem.nqn == DISCOVERY_NQN {
        return Err(invalid(Parameter::Queue));
    }
    let controller = entry
        .controllers
        .get(&controller)
        .ok_or(invalid(Parameter::Controller))?;
    if controller.host.nqn != host.nqn {
        return Err(invalid(Parameter::HostNqn));
    }
    if controller.host.id != host.id {
        return Err(invalid(Parameter::HostId));
    }
    let mut queues = controller.io_queues();
    if id > queues.allowed.map_err(|_| Status::COMMAND_SEQUENCE_ERROR)? {
        return Err(invalid(Parameter::Queue));
    }
    if queues.connected.contains(&id) {
        return Err(Status::COMMAND_SEQUENCE_ERROR.into());
    }
    let holds_id = !host.has_key && queues.connected.insert(id);
    Ok(IoQueue {
        controller: controller.clone(),
        id,
        epoch: controller.epoch(),
        holds_id,
    })
}

fn invalid(parameter: Parameter) -> Action {
    Action::Complete(Outcome {
        status: Status::CONNECT_INVALID_PARAMETERS,
        result: parameter as u64,
    })
}
