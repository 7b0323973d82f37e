//! Reads [`Settings`] from parsed TOML, with a function for each kind of table.
//!
//! It walks the tree itself, not through serde, so that each error can name the whole key and a fix.

use super::access::{self, KEYS_IN_FILES};
use super::cluster::ClusterSettings;
use super::entry::Entry;
use super::format::Format;
use super::keys::{AUTH, CACHE, CLUSTER, DATASET, DRIVE, HOST, LISTEN, NFS, SHARE, TOP};
use super::nfs::{NFS_PORT, parse_lease};
use super::policy::parse_eviction;
use super::share::{self, ShareSettings};
use super::upkeep::{parse_refresh, parse_retention};
use super::{
    ADMIN_PORT, Access, DatasetSettings, DriveConfig, HostConfig, Invalid, Settings, TCP_PORT,
};

const NO_SOURCE: &str = "`source` is missing; add source = \"s3://bucket/prefix\"";

pub(super) fn settings(root: &Entry) -> Result<Settings, Invalid> {
    let mut settings = Settings::default();
    for entry in root.children() {
        match entry.name {
            "state_dir" => settings.state_dir = Some(entry.text()?.into()),
            "cores" => settings.cores = Some(cores(&entry)?),
            "memory" => settings.memory = Some(entry.size()?),
            "cache" => cache(&entry, &mut settings)?,
            "listen" => listen(&entry, &mut settings)?,
            "nfs" => nfs(&entry, &mut settings)?,
            "auth" => auth(&entry, &mut settings.access)?,
            "host" => {
                let tables = entry.table("[host.NAME]")?;
                settings.access.hosts = tables.iter().map(host).collect::<Result<_, _>>()?;
            }
            "dataset" => {
                let tables = entry.table("[dataset.NAME]")?;
                settings.datasets = tables.iter().map(dataset).collect::<Result<_, _>>()?;
            }
            "share" => {
                let tables = entry.table("[share.NAME]")?;
                settings.shares = tables.iter().map(share).collect::<Result<_, _>>()?;
            }
            "cluster" => settings.cluster = Some(cluster(&entry)?),
            other => return Err(entry.invalid(TOP.advice(other))),
        }
    }
    Ok(settings)
}

fn cores(entry: &Entry) -> Result<Vec<usize>, Invalid> {
    // `cores = 4` could mean CPU 4 or four CPUs.
    if !entry.value.is_array() {
        return Err(entry.expected("a list of CPU numbers, like [2, 3]"));
    }
    entry.each(|core| core.number("a CPU's number, like 2"))
}

fn cache(table: &Entry, settings: &mut Settings) -> Result<(), Invalid> {
    for entry in table.table("[cache]")? {
        match entry.name {
            "ram" => settings.ram = Some(entry.size()?),
            "drives" => settings.drives = entry.each(drive)?,
            other => return Err(entry.invalid(CACHE.advice(other))),
        }
    }
    Ok(())
}

fn drive(table: &Entry) -> Result<DriveConfig, Invalid> {
    let (mut path, mut size) = (None, None);
    for entry in table.table("{ path = \"/mnt/nvme/forebay.cache\", size = \"100GiB\" }")? {
        match entry.name {
            "path" | "pci" if path.is_some() => {
                return Err(entry.invalid("a drive has `path` or `pci`; take one out"));
            }
            "path" => path = Some(entry.text()?.into()),
            "pci" => {
                let drive = DriveConfig::at_pci(entry.text()?, None);
                path = Some(drive.map_err(|problem| entry.invalid(problem))?.path);
            }
            "size" => size = Some(entry.size()?),
            other => return Err(entry.invalid(DRIVE.advice(other))),
        }
    }
    let path = path
        .ok_or_else(|| table.invalid("`path` is missing; name a file or device, or give `pci`"))?;
    Ok(DriveConfig { path, size })
}

fn listen(table: &Entry, settings: &mut Settings) -> Result<(), Invalid> {
    for entry in table.table("[listen]")? {
        match entry.name {
            "tcp" => settings.tcp = Some(entry.each(|item| item.address(TCP_PORT))?),
            "rdma" => settings.rdma = entry.each(|item| item.address(TCP_PORT))?,
            "nfs" => settings.nfs_addresses = entry.each(|item| item.address(NFS_PORT))?,
            "admin" => settings.admin = Some(entry.address(ADMIN_PORT)?),
            other => return Err(entry.invalid(LISTEN.advice(other))),
        }
    }
    Ok(())
}

fn nfs(table: &Entry, settings: &mut Settings) -> Result<(), Invalid> {
    for entry in table.table("[nfs]; addresses to listen on go under [listen]")? {
        match entry.name {
            "clients" => settings.nfs.clients = entry.networks()?,
            "lease" => settings.nfs.lease = entry.parsed(parse_lease)?,
            other => return Err(entry.invalid(NFS.advice(other))),
        }
    }
    Ok(())
}

fn auth(table: &Entry, access: &mut Access) -> Result<(), Invalid> {
    for entry in table.table("[auth]")? {
        match entry.name {
            "required" => access.required = entry.switch()?,
            "discovery" => access.discovery = entry.switch()?,
            "hash" => access.hash_bits = entry.parsed(access::parse_hash)?,
            "dh_group" => access.group_bits = entry.parsed(access::parse_group)?,
            other => return Err(entry.invalid(AUTH.advice(other))),
        }
    }
    Ok(())
}

fn host(table: &Entry) -> Result<HostConfig, Invalid> {
    access::check_host_name(table.name).map_err(|problem| table.invalid(problem))?;
    let mut host = HostConfig::default();
    for entry in table.table("[host.NAME] with `nqn` under it")? {
        match entry.name {
            "nqn" => host.nqn = entry.parsed(access::parse_nqn)?,
            "key_file" => host.key_file = Some(entry.parsed(access::parse_key_file)?),
            "node_key_file" => host.node_key_file = Some(entry.parsed(access::parse_key_file)?),
            "key" | "node_key" | "secret" => return Err(entry.invalid(KEYS_IN_FILES)),
            _ if entry.value.is_table() => {
                let problem = "a name with a dot needs quotes, as in [host.\"gpu1.example\"]";
                return Err(entry.invalid(problem));
            }
            other => return Err(entry.invalid(HOST.advice(other))),
        }
    }
    if host.nqn.is_empty() {
        return Err(table.invalid("`nqn` is missing; copy it from /etc/nvme/hostnqn on the host"));
    }
    host.name = table.name.into();
    Ok(host)
}

fn dataset(table: &Entry) -> Result<DatasetSettings, Invalid> {
    let mut dataset = DatasetSettings::default();
    let mut source = None;
    for entry in table.table("[dataset.NAME] with `source` under it")? {
        match entry.name {
            "source" => source = Some(entry.text()?.into()),
            "format" => dataset.format = entry.parsed(Format::parse)?,
            "endpoint" => dataset.endpoint = Some(entry.text()?.into()),
            "region" => dataset.region = Some(entry.text()?.into()),
            "anonymous" => dataset.anonymous = entry.switch()?,
            "version_ids" => dataset.version_ids = entry.switch()?,
            "quota" => dataset.policy.quota = Some(entry.quota()?),
            "eviction" => dataset.policy.eviction = entry.parsed(parse_eviction)?,
            "prefetch" => dataset.policy.prefetch = entry.switch()?,
            "hosts" if entry.list().is_empty() => {
                let problem = "the list is empty, so no host could connect; name one, or leave \
                               this out to let in any";
                return Err(entry.invalid(problem));
            }
            "hosts" => dataset.hosts = Some(entry.each(|it| it.parsed(access::parse_host))?),
            "shards" => dataset.shards = Some(entry.number("a number of shards, like 32")?),
            "refresh" => dataset.upkeep.refresh = entry.parsed(parse_refresh)?,
            "preload" => dataset.upkeep.preload = entry.globs()?,
            "pin" => dataset.upkeep.pin = entry.globs()?,
            "retention" => dataset.upkeep.retention = entry.parsed(parse_retention)?,
            _ if entry.value.get("source").is_some() => {
                let name = format!("{}.{}", table.name, entry.name);
                let problem = format!("a name with a dot needs quotes; write [dataset.{name:?}]");
                return Err(entry.invalid(problem));
            }
            other => return Err(entry.invalid(DATASET.advice(other))),
        }
    }
    dataset.source = source.ok_or_else(|| table.invalid(NO_SOURCE))?;
    dataset.name = Some(table.name.into());
    Ok(dataset)
}

fn share(table: &Entry) -> Result<ShareSettings, Invalid> {
    let (mut share, mut source) = (ShareSettings::default(), None);
    for entry in table.table("[share.NAME] with `source` under it")? {
        match entry.name {
            "source" => source = Some(entry.text()?.into()),
            "endpoint" => share.origin.endpoint = Some(entry.text()?.into()),
            "region" => share.origin.region = Some(entry.text()?.into()),
            "write" => share.write = entry.parsed(share::parse_write)?,
            "refresh" => share.refresh = Some(entry.parsed(share::parse_refresh)?),
            "quota" => share.origin.policy.quota = Some(entry.quota()?),
            "clients" => share.clients = entry.networks()?,
            "root_squash" => share.root_squash = entry.switch()?,
            "owner" => share.owner = Some(entry.text()?.into()),
            other => return Err(entry.invalid(SHARE.advice(other))),
        }
    }
    share.origin.source = source.ok_or_else(|| table.invalid(NO_SOURCE))?;
    share.origin.name = Some(table.name.into());
    Ok(share)
}

fn cluster(table: &Entry) -> Result<ClusterSettings, Invalid> {
    let mut cluster = ClusterSettings::default();
    for entry in table.table("[cluster]")? {
        match entry.name {
            "catalog" => cluster.catalog = Some(entry.text()?.into()),
            "endpoint" => cluster.endpoint = Some(entry.text()?.into()),
            "region" => cluster.region = Some(entry.text()?.into()),
            "node" => cluster.node = Some(entry.text()?.into()),
            "nodes" => {
                for node in entry.table("{ a = \"192.0.2.1:4420\", b = \"192.0.2.2:4420\" }")? {
                    (cluster.nodes).push((node.name.into(), node.address(TCP_PORT)?));
                }
            }
            other => return Err(entry.invalid(CLUSTER.advice(other))),
        }
    }
    Ok(cluster)
}
