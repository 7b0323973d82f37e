//! An association with one subsystem: Connect, enabling, Identify, keep-alive and I/O queues.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use zerocopy::{FromBytes, IntoBytes};

use super::authenticate::authenticate;
use super::{AccessLog, Address, Data, Error, Options, Queue};
use crate::auth::{Keys, Names};
use crate::mutex::lock;
use crate::nvme::admin::{Admin, HostBehavior, LogRequest, feature};
use crate::nvme::fabrics::{
    ANY_CONTROLLER, Connect, ConnectData, DISCOVERY_NQN, Fabrics, MAX_NQN_LEN, MUST_AUTHENTICATE,
    Parameter,
};
use crate::nvme::identify::{self, cns};
use crate::nvme::register::{self, Capabilities, Configuration};
use crate::nvme::{Command, Status, Text, auth, format_uuid, log};

/// Slots on the admin queue. With the one that a full queue leaves empty, it is the 32 entries
/// that every fabrics controller has.
const ADMIN_DEPTH: usize = 31;
/// Room for any Identify answer, and for a part of any log.
pub(super) const ADMIN_BUFFER_LEN: usize = 8192;
/// The I/O queues that a host asks for. Targets grant fewer.
const WANTED_QUEUES: u16 = 1024;
/// The most that one command moves, whatever the target allows: 65,536 blocks of 512 bytes.
const MAX_TRANSFER_SHIFT: u32 = 25;

/// What a host needs to know to read a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub id: u32,
    pub blocks: u64,
    pub block_size: usize,
}

/// An enabled controller. A thread keeps it alive; dropping it ends its I/O queues.
pub struct Controller {
    admin: Arc<Mutex<Queue>>,
    pub(super) options: Options,
    /// The data of an I/O queue's Connect.
    names: ConnectData,
    capabilities: Capabilities,
    identity: Box<identify::Controller>,
    granted_queues: u16,
    last_queue: AtomicU16,
    _keep_alive: mpsc::Sender<()>,
}

impl Controller {
    pub fn connect(address: &Address, nqn: &str, options: &Options) -> Result<Self, Error> {
        let mut names = names(nqn, options)?;
        let mut admin = Queue::open(address, options, 0, (ADMIN_DEPTH, ADMIN_BUFFER_LEN), None)?;
        names.controller = connect_queue(&mut admin, 0, &names, options)?.into();
        let capabilities = enable(&mut admin)?;
        let identity: Box<identify::Controller> =
            Box::new(identify(&mut admin, cns::CONTROLLER, 0)?);

        let set = |feature, value| Admin::set_feature(feature, value).command(0);
        if identity.crdt[0] != 0 {
            // Without it, failures name no delay and are retried at once. That is no reason to stop.
            let behavior = HostBehavior {
                advanced_retry: 1,
                ..HostBehavior::default()
            };
            admin.execute(
                set(feature::HOST_BEHAVIOR, 0),
                Data::Out(behavior.as_bytes()),
            )?;
        }
        let mut granted_queues = 0;
        if identity.nn != 0 {
            let command = set(
                feature::NUMBER_OF_QUEUES,
                feature::queues_value(WANTED_QUEUES),
            );
            let granted = admin.run("Set Features", command, Data::None)?;
            granted_queues = feature::queue_pairs(granted as u32).unwrap_or(WANTED_QUEUES);
        }
        let admin = Arc::new(Mutex::new(admin));
        Ok(Self {
            _keep_alive: keep_alive(&admin, options.keep_alive)?,
            admin,
            options: options.clone(),
            names,
            capabilities,
            identity,
            granted_queues,
            last_queue: AtomicU16::new(0),
        })
    }

    /// The admin queue, for any command. Keep-alives wait while it is held, and need slot 0.
    pub fn admin(&self) -> MutexGuard<'_, Queue> {
        lock(&self.admin)
    }

    /// The one address of the target's that it reached.
    pub fn peer(&self) -> Address {
        self.admin().peer()
    }

    /// The most bytes that one read may ask for.
    pub fn max_transfer(&self) -> usize {
        1 << match self.identity.mdts {
            0 => MAX_TRANSFER_SHIFT,
            mdts => MAX_TRANSFER_SHIFT.min(self.capabilities.page_shift() + u32::from(mdts)),
        }
    }

    /// The most slots that an I/O queue may have.
    pub fn max_depth(&self) -> usize {
        let slots = self.capabilities.queue_entries() as usize - 1;
        match self.identity.maxcmd.get() {
            0 => slots,
            commands => slots.min(commands.into()),
        }
    }

    /// How many more I/O queues may be connected.
    pub fn spare_queues(&self) -> usize {
        (self.granted_queues - self.last_queue.load(Ordering::Relaxed)).into()
    }

    /// How long the target wants a host to wait before it retries after this status.
    pub(super) fn retry_delay(&self, status: Status) -> Duration {
        let index = usize::from(status.retry_delay()).checked_sub(1);
        let units = index.map_or(0, |index| self.identity.crdt[index].get());
        Duration::from_millis((u32::from(units) * identify::Controller::TIME_UNIT_MS).into())
    }

    /// The IDs of the active namespaces, up to the first 1,024.
    pub fn namespace_ids(&self) -> Result<Vec<u32>, Error> {
        let list: [u8; identify::LEN] = identify(&mut self.admin(), cns::ACTIVE_NAMESPACES, 0)?;
        Ok(identify::parse_namespace_list(&list).collect())
    }

    pub fn namespace(&self, id: u32) -> Result<Namespace, Error> {
        let answer: identify::Namespace = identify(&mut self.admin(), cns::NAMESPACE, id)?;
        let format = answer.format();
        let problem = if answer.nsze == 0 {
            "is not active"
        } else if format.metadata_size != 0 {
            "has metadata in its blocks, which this host cannot read"
        } else if !(9..=self.max_transfer().ilog2()).contains(&format.block_shift.into()) {
            "has an impossible block size"
        } else {
            return Ok(Namespace {
                id,
                blocks: answer.nsze.get(),
                block_size: 1 << format.block_shift,
            });
        };
        Err(Error::Unsupported(format!("namespace {id} {problem}")))
    }

    /// The subsystem that it says it belongs to.
    pub(super) fn nqn(&self) -> Option<&str> {
        self.identity.subnqn.get()
    }

    pub(super) fn uuid(&self, nsid: u32) -> Result<Option<[u8; 16]>, Error> {
        let page: [u8; identify::LEN] = identify(&mut self.admin(), cns::DESCRIPTORS, nsid)?;
        Ok(identify::parse_uuid(&page))
    }

    /// How well it reaches each namespace now. Even without ANA, it has to answer.
    pub fn access(&self) -> Result<AccessLog, Error> {
        let (identity, mut admin) = (&self.identity, self.admin());
        if identity.cmic & identify::Controller::CMIC_ANA == 0 {
            admin.execute(Admin::KeepAlive.command(0), Data::None)?;
            return Ok(AccessLog::default());
        }
        let len = AccessLog::len(identity.nanagrpid.get(), identity.mnan.get());
        let len = len.min(ADMIN_BUFFER_LEN).min(self.max_transfer());
        read_log(&mut admin, log::ANA, 0, len).map(AccessLog::parse)
    }

    /// Connects another I/O queue, of `depth` slots with buffers of `buffer_len` bytes.
    pub fn queue(&self, depth: usize, buffer_len: usize) -> Result<Queue, Error> {
        let most = self.max_depth();
        if !(1..=most).contains(&depth) {
            return Err(Error::Unsupported(format!(
                "the target allows a queue depth of at most {most}, not {depth}"
            )));
        }
        let next = |last| (last < self.granted_queues).then(|| last + 1);
        let last = self
            .last_queue
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, next)
            .map_err(|granted| {
                Error::Unsupported(format!(
                    "the target allows {granted} I/O queues for each controller"
                ))
            })?;
        // A name may have many addresses, and only one of them has this controller.
        let address = self.peer();
        let capsule = self.identity.ioccsz.get() as usize * identify::Controller::CAPSULE_UNIT;
        let least_buffer = match self.options.keys {
            Some(_) => auth::BUFFER_LEN,
            None => size_of::<ConnectData>(),
        };
        let mut queue = Queue::open(
            &address,
            &self.options,
            last + 1,
            (depth, buffer_len.max(least_buffer)),
            Some(capsule.saturating_sub(size_of::<Command>())),
        )?;
        connect_queue(&mut queue, last + 1, &self.names, &self.options)?;
        queue.timeout = self.options.timeout;
        Ok(queue)
    }
}

/// A part of a log page, of up to [`ADMIN_BUFFER_LEN`] bytes.
pub(super) fn read_log(admin: &mut Queue, log: u8, at: usize, len: usize) -> Result<&[u8], Error> {
    let request = LogRequest {
        log,
        offset: at as u64,
        len: len as u64,
        ..LogRequest::default()
    };
    let command = Admin::GetLogPage(request).command(0);
    admin.run("Get Log Page", command, Data::In(len))?;
    Ok(&admin.buffer(0)[..len])
}

fn identify<T: FromBytes + IntoBytes>(admin: &mut Queue, cns: u8, nsid: u32) -> Result<T, Error> {
    let (command, len) = (Admin::identify(cns).command(nsid), size_of::<T>());
    admin.run("Identify", command, Data::In(len))?;
    let mut answer = T::new_zeroed();
    answer
        .as_mut_bytes()
        .copy_from_slice(&admin.buffer(0)[..len]);
    Ok(answer)
}

fn names(nqn: &str, options: &Options) -> Result<ConnectData, Error> {
    let host_id = fastrand::u128(..).to_be_bytes();
    let generated = || format!("nqn.2014-08.org.nvmexpress:uuid:{}", format_uuid(host_id));
    let host_nqn = options.host_nqn.clone().unwrap_or_else(generated);
    if nqn.len().max(host_nqn.len()) > MAX_NQN_LEN {
        return Err(Error::Unsupported(format!(
            "an NQN has at most {MAX_NQN_LEN} bytes"
        )));
    }
    Ok(ConnectData {
        host_id,
        controller: ANY_CONTROLLER.into(),
        subsystem_nqn: Text::nqn(nqn),
        host_nqn: Text::nqn(&host_nqn),
        ..ConnectData::default()
    })
}

/// Sends Connect, authenticates if the target asks, and returns the controller's ID.
fn connect_queue(
    queue: &mut Queue,
    id: u16,
    names: &ConnectData,
    options: &Options,
) -> Result<u16, Error> {
    let keep_alive = if id == 0 {
        options.keep_alive
    } else {
        Duration::ZERO
    };
    let connect = Connect {
        queue: id.into(),
        sq_size: (queue.depth() as u16).into(),
        attributes: if options.flow_control {
            0
        } else {
            Connect::DISABLE_FLOW_CONTROL
        },
        keep_alive_ms: u32::try_from(keep_alive.as_millis())
            .unwrap_or(u32::MAX)
            .into(),
        ..Connect::default()
    };
    let completion = queue.execute(
        Fabrics::Connect(connect).command(),
        Data::Out(names.as_bytes()),
    )?;
    let (status, result) = (completion.status(), completion.result.get() as u32);
    let names = Names {
        host: names.host_nqn.get().unwrap_or_default().into(),
        subsystem: names.subsystem_nqn.get().unwrap_or_default().into(),
    };
    if status.is_success() {
        // Some targets ask on the admin queue alone, and many not on a discovery controller.
        let must_prove = id == 0 && names.subsystem != DISCOVERY_NQN;
        match (result & MUST_AUTHENTICATE != 0, &options.keys) {
            (true, Some(keys)) => authenticate(queue, &names, keys)?,
            (true, None) => return Err(Error::NoKey(names.host)),
            (false, Some(Keys { node: Some(_), .. })) if must_prove => return Err(Error::Impostor),
            (false, _) => {}
        }
        Ok(result as u16)
    } else if status.code() == Status::CONNECT_INVALID_HOST.code() {
        Err(Error::HostRefused(names.host))
    } else if status.code() == Status::CONNECT_INVALID_PARAMETERS.code()
        && result == Parameter::SubsystemNqn as u32
    {
        Err(Error::NoSubsystem(names.subsystem))
    } else {
        Err(Error::Command {
            command: "Connect",
            status,
        })
    }
}

fn enable(admin: &mut Queue) -> Result<Capabilities, Error> {
    let mut property =
        |command: Fabrics| admin.run("a property command", command.command(), Data::None);
    let capabilities = Capabilities(property(Fabrics::PropertyGet {
        offset: register::CAP,
        wide: true,
    })?);
    property(Fabrics::configure(Configuration::ENABLED))?;
    let deadline = Instant::now() + capabilities.timeout();
    loop {
        let status = property(Fabrics::PropertyGet {
            offset: register::CSTS,
            wide: false,
        })? as u32;
        if status & register::status::READY != 0 {
            return Ok(capabilities);
        }
        if status & register::status::FATAL != 0 || Instant::now() > deadline {
            return Err(Error::Unsupported(
                "the target's controller did not become ready".into(),
            ));
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Sends keep-alives until the returned handle is dropped. A thread does it, since the caller may
/// block for as long as it likes on other things, such as a full pipe.
fn keep_alive(admin: &Arc<Mutex<Queue>>, timeout: Duration) -> Result<mpsc::Sender<()>, Error> {
    let (handle, dropped) = mpsc::channel();
    let admin = Arc::downgrade(admin);
    if !timeout.is_zero() {
        thread::Builder::new()
            .name("keep-alive".into())
            .spawn(move || {
                // If one fails, the target closes the I/O queues, and their users report it.
                while dropped.recv_timeout(timeout / 3) == Err(RecvTimeoutError::Timeout)
                    && let Some(admin) = admin.upgrade()
                    && lock(&admin)
                        .execute(Admin::KeepAlive.command(0), Data::None)
                        .is_ok()
                {}
            })?;
    }
    Ok(handle)
}
