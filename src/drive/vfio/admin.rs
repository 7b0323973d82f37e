//! Starting and stopping a controller (Base 3.5.1, 3.6.1), and its admin queue. All of it waits.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::FromBytes;

use super::Bus;
use super::dma::Pages;
use super::ring::{MOST_BLOCKS, MOST_ENTRIES, Ring};
use crate::buffer::BLOCK;
use crate::drive::Health;
use crate::nvme::admin::{Admin, LogRequest, feature};
use crate::nvme::identify::{self, cns};
use crate::nvme::register::{self, CAP, CC, CSTS, Capabilities, Configuration, status};
use crate::nvme::{ALL_NAMESPACES, Command, log, pcie};

const ADMIN_ENTRIES: u16 = 32;
/// More than any machine has cores.
const MOST_PAIRS: usize = 4096;
/// The pause between looks at a register or at the admin queue.
const NAP: Duration = Duration::from_micros(200);

/// What a controller says of itself and of its first namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub model: String,
    pub serial: String,
    pub geometry: Geometry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    pub namespace: u32,
    pub blocks: u64,
    /// The drive's own blocks in one of ours, as a power of two.
    pub block_shift: u32,
    /// The blocks of the largest command.
    pub most_blocks: u32,
    pub entries: u16,
    pub pairs: u16,
    pub can_deallocate: bool,
    pub has_write_cache: bool,
}

pub fn gone() -> io::Error {
    io::Error::new(ErrorKind::NotConnected, "it has gone from the PCI bus")
}

fn unsupported(what: String) -> io::Error {
    io::Error::new(ErrorKind::Unsupported, what)
}

pub fn capabilities(bus: &dyn Bus) -> io::Result<Capabilities> {
    let value = u64::from(bus.read(CAP)) | u64::from(bus.read(CAP + 4)) << 32;
    let capabilities = Capabilities(value);
    if value == u64::MAX || value == 0 {
        Err(gone())
    } else if !capabilities.has_nvm_command_set()
        || capabilities.page_shift() != register::PAGE_SHIFT
        || capabilities.queue_entries() < 2
        || capabilities.doorbell_pairs(bus.register_bytes()) < 2
    {
        Err(unsupported(format!(
            "its controller (CAP {value:#x}) does not take block commands on 4 KiB pages; \
             unbind it, and name its block device with `path`"
        )))
    } else {
        Ok(capabilities)
    }
}

/// Waits until these bits of CSTS have this value.
fn wait_for(bus: &dyn Bus, mask: u32, wanted: u32, limit: Duration) -> io::Result<()> {
    let give_up = Instant::now() + limit;
    loop {
        let is_late = Instant::now() > give_up;
        match bus.read(CSTS) {
            pcie::ABSENT => return Err(gone()),
            found if found & mask == wanted => return Ok(()),
            found if is_late => {
                let what = format!("its controller's status is still {found:#x} after {limit:?}");
                return Err(io::Error::new(ErrorKind::TimedOut, what));
            }
            _ => std::thread::sleep(NAP),
        }
    }
}

pub fn wait_until_ready(bus: &dyn Bus, limit: Duration) -> io::Result<()> {
    wait_for(bus, status::READY, status::READY, limit)
}

/// Resets the controller. Once this succeeds, it has forgotten every queue and command.
pub fn disable(bus: &dyn Bus, limit: Duration) -> io::Result<()> {
    bus.cut_doorbells();
    bus.write(CC, 0);
    wait_for(bus, status::READY, 0, limit)?;
    // Some buses give zeros for a device that does not answer, and that would pass for a reset.
    capabilities(bus).map(drop)
}

/// Has the controller save what it holds, so that losing power afterwards is safe.
pub fn shut_down(bus: &dyn Bus, limit: Duration) -> io::Result<()> {
    bus.write(CC, Configuration::SHUT_DOWN.0);
    wait_for(bus, pcie::SHUTDOWN_STATUS, status::SHUTDOWN_COMPLETE, limit)
}

/// The admin queue of one run of a controller, from enabling it to the next reset.
pub struct AdminQueue {
    bus: Arc<dyn Bus>,
    capabilities: Capabilities,
    doorbells: Arc<Pages>,
    ring: Ring,
    limit: Duration,
    last_cid: u16,
    /// A command went unanswered, so only a reset makes the queue usable again.
    is_stuck: bool,
}

impl AdminQueue {
    /// Enables a disabled controller. Wait until it is ready before using the queue.
    pub fn enable(
        bus: &Arc<dyn Bus>,
        capabilities: Capabilities,
        epoch: u32,
        limit: Duration,
    ) -> io::Result<Self> {
        let (space, doorbells) = (bus.address_space(), bus.connect_doorbells()?);
        let bells = capabilities.doorbells(0);
        let ring = Ring::new(space, &doorbells, bells, ADMIN_ENTRIES, epoch)?;
        if !bus.allow_dma(true) {
            return Err(gone());
        }
        bus.write(pcie::AQA, pcie::admin_queue_sizes(ADMIN_ENTRIES));
        for (register, address) in [pcie::ASQ, pcie::ACQ].into_iter().zip(ring.addresses()) {
            bus.write(register, address as u32);
            bus.write(register + 4, (address >> 32) as u32);
        }
        // The admin queue cannot be made without an interrupt, so that is masked.
        bus.write(pcie::INTMS, 1);
        bus.write(CC, Configuration::ENABLED.0);
        Ok(Self {
            bus: Arc::clone(bus),
            capabilities,
            doorbells,
            ring,
            limit,
            last_cid: 0,
            is_stuck: false,
        })
    }

    pub fn epoch(&self) -> u32 {
        self.ring.epoch
    }

    /// Sets how long a command may take.
    pub fn set_limit(&mut self, limit: Duration) {
        self.limit = limit;
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Runs a command, and returns its result.
    fn run(&mut self, command: Command, limit: Duration) -> io::Result<u32> {
        let about = |what: &dyn std::fmt::Display| {
            format!("admin command {:#04x} {what}", command.opcode())
        };
        let silent = || io::Error::new(ErrorKind::TimedOut, about(&"got no answer"));
        if std::mem::replace(&mut self.is_stuck, true) {
            return Err(silent());
        }
        self.last_cid = (self.last_cid + 1) % 0x8000;
        self.ring.push(command.with_cid(self.last_cid));
        self.ring.announce();
        let give_up = Instant::now() + limit;
        loop {
            let is_late = Instant::now() > give_up;
            if self.bus.read(CSTS) == pcie::ABSENT {
                return Err(gone());
            }
            match self.ring.pop() {
                Some(done) if done.cid() == self.last_cid => {
                    self.is_stuck = false;
                    return match done.status() {
                        status if status.is_success() => Ok(done.result.get() as u32),
                        status => Err(io::Error::other(about(&format_args!("failed: {status}")))),
                    };
                }
                None if !is_late => std::thread::sleep(NAP),
                _ => return Err(silent()),
            }
        }
    }

    fn fetch<T: FromBytes>(&mut self, admin: Admin, namespace: u32) -> io::Result<T> {
        let command = admin.command(namespace);
        self.run(command.with_prps(self.ring.page_address(), 0), self.limit)?;
        let page = self.ring.page();
        let (data, _) = T::read_from_prefix(&page).map_err(|_| ErrorKind::InvalidData)?;
        Ok(data)
    }

    fn identify_as<T: FromBytes>(&mut self, cns: u8, namespace: u32) -> io::Result<T> {
        self.fetch(Admin::identify(cns), namespace)
    }

    /// Identifies the drive, and asks for as many queue pairs as it will give.
    pub fn identify(&mut self) -> io::Result<Identity> {
        let controller: identify::Controller = self.identify_as(cns::CONTROLLER, 0)?;
        let list: [u8; identify::LEN] = self.identify_as(cns::ACTIVE_NAMESPACES, 0)?;
        let id = identify::parse_namespace_list(&list)
            .next()
            .ok_or_else(|| {
                unsupported(
                    "it has no namespace; unbind it, and make one with `nvme create-ns`".into(),
                )
            })?;
        let namespace: identify::Namespace = self.identify_as(cns::NAMESPACE, id)?;
        let format = namespace.format();
        let block_shift = BLOCK.ilog2().checked_sub(format.block_shift.into());
        let block_shift = block_shift.filter(|&shift| shift <= 3 && format.metadata_size == 0);
        let block_shift = block_shift.ok_or_else(|| {
            unsupported(format!(
                "its blocks have 2^{} bytes and {} of metadata; unbind it, and choose 512 to 4096 \
                 bytes with no metadata in `nvme format`",
                format.block_shift, format.metadata_size
            ))
        })?;
        let most_blocks = match u32::from(controller.mdts) {
            0 => MOST_BLOCKS,
            mdts => 1 << mdts.min(MOST_BLOCKS.ilog2()),
        };
        let entries = self.capabilities.queue_entries().min(MOST_ENTRIES.into());
        Ok(Identity {
            model: controller.mn.get().unwrap_or_default().trim().to_owned(),
            serial: controller.sn.get().unwrap_or_default().trim().to_owned(),
            geometry: Geometry {
                namespace: id,
                // The bound keeps sizes in bytes from overflowing.
                blocks: (namespace.nsze.get() >> block_shift).min(1 << 40),
                block_shift,
                most_blocks,
                entries: entries as u16,
                pairs: self.ask_for_pairs()?,
                can_deallocate: controller.oncs.get() & pcie::ONCS_DEALLOCATE != 0,
                has_write_cache: controller.vwc & pcie::VWC_PRESENT != 0,
            },
        })
    }

    fn ask_for_pairs(&mut self) -> io::Result<u16> {
        let with_bells = self.capabilities.doorbell_pairs(self.bus.register_bytes()) - 1;
        let wanted = with_bells.min(MOST_PAIRS) as u16;
        let admin = Admin::set_feature(feature::NUMBER_OF_QUEUES, feature::queues_value(wanted));
        let granted = self.run(admin.command(0).with_prps(0, 0), self.limit)?;
        Ok(feature::queue_pairs(granted).map_or(wanted, |granted| granted.min(wanted)))
    }

    pub fn health(&mut self) -> io::Result<Health> {
        let admin = Admin::GetLogPage(LogRequest {
            log: log::HEALTH,
            len: size_of::<log::Health>() as u64,
            ..LogRequest::default()
        });
        Ok(Health::from(&self.fetch(admin, ALL_NAMESPACES)?))
    }

    pub fn create_pair(&mut self, id: u16, entries: u16) -> io::Result<Ring> {
        let (space, bells) = (self.bus.address_space(), self.capabilities.doorbells(id));
        let ring = Ring::new(space, &self.doorbells, bells, entries, self.epoch())?;
        let [submissions, completions] = ring.addresses();
        let create = Command::create_completion_queue(id, entries, completions);
        self.run(create, self.limit)?;
        let create = Command::create_submission_queue(id, entries, submissions);
        self.run(create, self.limit)?;
        Ok(ring)
    }

    pub fn delete_pair(&mut self, id: u16) -> io::Result<()> {
        Command::delete_queues(id)
            .into_iter()
            .try_for_each(|command| self.run(command, self.limit).map(drop))
    }

    /// Asks the controller to drop a command. Only that command's completion tells whether it did.
    pub fn abort(&mut self, queue: u16, cid: u16, limit: Duration) -> io::Result<()> {
        let command = Admin::Abort { queue, cid }.command(0).with_prps(0, 0);
        self.run(command, limit).map(drop)
    }
}
