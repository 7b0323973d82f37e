//! The kernel's NVMe-oF host, through `/dev/nvme-fabrics` and sysfs.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use zeroize::Zeroizing;

use super::probe::Route;
use super::{Request, Version, identity, program};
use crate::auth::Keys;
use crate::nvme::fabrics::Transport;

const DEVICE: &str = "/dev/nvme-fabrics";
const HOST_SECRET: &str = "dhchap_secret";
const NODE_SECRET: &str = "dhchap_ctrl_secret";
const STATE: &str = "ana_state";
const CONTROLLERS: &str = "/sys/class/nvme";
/// Linux's 10 s would be most of the pause that a node's restart causes.
const RECONNECT_SECONDS: u32 = 2;

/// A small file's content, unless it is missing or blank.
pub fn text(file: impl AsRef<Path>) -> Option<String> {
    crate::files::text(file).filter(|it| !it.is_empty())
}

/// Whether the kernel joins a namespace's paths in one disk.
pub fn has_multipath() -> bool {
    text("/sys/module/nvme_core/parameters/multipath").is_some_and(|it| it == "Y")
}

pub fn load(transport: Transport) -> anyhow::Result<()> {
    program::load_module(&format!("nvme_{}", name(transport)))
}

pub fn has_rdma_device() -> bool {
    fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

fn name(transport: Transport) -> &'static str {
    match transport {
        Transport::Tcp => "tcp",
        Transport::Rdma => "rdma",
    }
}

/// One connection to one subsystem, such as `nvme0`.
#[derive(Clone, Debug, PartialEq)]
pub struct Controller(pub String);

impl Controller {
    pub fn list() -> io::Result<Vec<Self>> {
        match fs::read_dir(CONTROLLERS) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?
                .map(|entry| Ok(Self(entry?.file_name().to_string_lossy().into())))
                .collect(),
        }
    }

    pub fn connect(
        request: &Request,
        version: &Version,
        route: Route,
        queues: Option<u16>,
    ) -> anyhow::Result<Self> {
        let host = request.host_nqn();
        // A duplicate, since a connection that was made by hand may end whenever its maker likes.
        let mut options = format!(
            "nqn={},transport={},traddr={},trsvcid={},hostnqn={host},hostid={},\
             reconnect_delay={RECONNECT_SECONDS},ctrl_loss_tmo={},keep_alive_tmo={},\
             duplicate_connect",
            version.nqn(),
            name(route.transport),
            route.address.ip(),
            route.address.port(),
            identity::host_id(host),
            seconds(request.give_up),
            request.tuning.keep_alive.as_secs().max(1),
        );
        options.extend(queues.map(|it| format!(",nr_io_queues={it}")));
        let mut secrets = secrets(request);
        // A kernel that cannot authenticate may take the keys, and report only an I/O error.
        let advice = match secrets.is_empty() {
            true => "`dmesg` may say why",
            false => "`dmesg` may say why, and keys need a kernel with CONFIG_NVME_HOST_AUTH",
        };
        // The kernel logs an option that it does not know, with its value. It needs no key for a
        // node that asks for none, and a node that must prove itself is known to ask.
        if !secrets.is_empty() && !io::read_to_string(open()?)?.contains(HOST_SECRET) {
            secrets.clear();
        }
        let mut parts = vec![&*options];
        parts.extend((secrets.iter()).flat_map(|(name, key)| [",", name, "=", key.as_str()]));
        let mut device = open()?;
        (device.write_all(Zeroizing::new(parts.concat()).as_bytes()))
            .map_err(|error| anyhow!("the kernel could not connect: {error}; {advice}"))?;
        let mut answer = String::new();
        device.read_to_string(&mut answer)?;
        let instance = field(&answer, "instance").context("the kernel named no controller")?;
        let controller = Self(format!("nvme{instance}"));
        for (name, _) in secrets {
            // Some kernels show them to every user.
            let private = Permissions::from_mode(0o600);
            let _ = fs::set_permissions(controller.home().join(name), private);
        }
        Ok(controller)
    }

    /// Whether it is the same host, with a key wherever the request has one.
    pub fn speaks_for(&self, request: &Request) -> bool {
        let lacks = |name| self.attribute(name).is_some_and(|it| it == "none");
        self.attribute("hostnqn") == request.host.host_nqn
            && !secrets(request).iter().any(|(name, _)| lacks(name))
    }

    /// The keys that it proves and expects.
    pub fn keys(&self) -> Option<Keys> {
        let key = |name| Zeroizing::new(self.attribute(name)?).parse().ok();
        let (host, node) = (key(HOST_SECRET)?, key(NODE_SECRET));
        Some(Keys { host, node })
    }

    /// Gives it the request's keys, if it has older ones. The kernel then authenticates again.
    pub fn renew_keys(&self, request: &Request) -> anyhow::Result<()> {
        for (name, key) in secrets(request) {
            if (self.attribute(name).map(Zeroizing::new)).is_some_and(|old| old != key) {
                fs::write(self.home().join(name), key.as_bytes())
                    .with_context(|| format!("cannot give {} its new key", self.0))?;
                tracing::info!("{} has a new {name}", self.0);
            }
        }
        Ok(())
    }

    /// Returns once it has gone.
    pub fn disconnect(&self) -> anyhow::Result<()> {
        match fs::write(self.home().join("delete_controller"), "1") {
            Err(_) if !self.is_usable() => Ok(()),
            result => result.with_context(|| format!("cannot disconnect {}", self.0)),
        }
    }

    pub fn home(&self) -> PathBuf {
        Path::new(CONTROLLERS).join(&self.0)
    }

    pub fn attribute(&self, name: &str) -> Option<String> {
        text(self.home().join(name))
    }

    pub fn version(&self) -> Option<Version> {
        Version::from_nqn(&self.attribute("subsysnqn")?)
    }

    pub fn route(&self) -> Option<Route> {
        let (kind, address) = (self.attribute("transport")?, self.attribute("address")?);
        let ip = field(&address, "traddr")?.parse().ok()?;
        let mut transports = [Transport::Tcp, Transport::Rdma].into_iter();
        Some(Route {
            transport: transports.find(|&it| name(it) == kind)?,
            address: SocketAddr::new(ip, field(&address, "trsvcid")?.parse().ok()?),
        })
    }

    pub fn is_live(&self) -> bool {
        self.attribute("state").is_some_and(|it| it == "live")
    }

    /// Whether it is live, or trying to be.
    pub fn is_usable(&self) -> bool {
        let state = self.attribute("state").unwrap_or_default();
        matches!(&*state, "live" | "connecting" | "resetting")
    }

    /// The ANA state of each namespace that the kernel has found through it so far. It has none
    /// without multipath, and an invalid one for a moment at first.
    fn states(&self) -> Vec<Option<String>> {
        let entries = fs::read_dir(self.home()).into_iter().flatten().flatten();
        let homes = entries.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"nvme"));
        let homes = homes.map(|it| it.path());
        let states = (homes.filter(|it| it.join("nsid").exists())).map(|it| text(it.join(STATE)));
        (states.filter(|it| it.as_deref() != Some("invalid state"))).collect()
    }

    pub fn namespaces(&self) -> usize {
        self.states().len()
    }

    /// Whether reads can go through it. None until the kernel has found a namespace there.
    pub fn serves(&self) -> Option<bool> {
        if !self.is_live() {
            return Some(false);
        }
        let states = self.states();
        let serves = |it: &Option<String>| it.as_ref().is_none_or(|it| it.ends_with("optimized"));
        (!states.is_empty()).then(|| states.iter().any(serves))
    }

    /// How long it tries to reconnect. None is for ever.
    pub fn patience(&self) -> Option<Duration> {
        let seconds = self.attribute("ctrl_loss_tmo")?.parse().ok();
        seconds.map(Duration::from_secs)
    }

    pub fn set_patience(&self, patience: Option<Duration>) -> anyhow::Result<()> {
        fs::write(self.home().join("ctrl_loss_tmo"), seconds(patience))
            .with_context(|| format!("cannot set how long {} reconnects", self.0))
    }
}

/// Each key, under its name in the kernel's options and in sysfs.
fn secrets(request: &Request) -> Vec<(&'static str, Zeroizing<String>)> {
    let Some(keys) = &request.host.keys else {
        return Vec::new();
    };
    let node = keys.node.iter().map(|key| (NODE_SECRET, key.text()));
    node.chain([(HOST_SECRET, keys.host.text())]).collect()
}

fn open() -> anyhow::Result<File> {
    let device = File::options().read(true).write(true).open(DEVICE);
    device.with_context(|| format!("cannot open {DEVICE}, which a container needs from its host"))
}

/// In whole attempts, which is what sysfs gives back.
pub fn rounded(patience: Duration) -> Duration {
    Duration::from_secs((patience.as_secs()).next_multiple_of(RECONNECT_SECONDS.into()))
}

fn seconds(patience: Option<Duration>) -> String {
    patience.map_or("-1".into(), |it| it.as_secs().to_string())
}

/// From a list like `traddr=192.0.2.1,trsvcid=4420`.
fn field<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = list.trim().split(',').filter_map(|it| it.split_once('='));
    pairs.find(|(its, _)| *its == name).map(|(_, value)| value)
}
