//! The commands that connect a client and mount a node's datasets, as one shell script.

use std::net::SocketAddr;

use super::identity::{HOST_KEY, NODE_KEY};
use super::output::{counted, size};
use crate::admin::overview::reachable;
use crate::config::Format;
use crate::node::{DatasetStatus, Status};

/// In 512-byte sectors. The kernel's default of 128 KiB leaves a fabric idle between reads.
const READAHEAD: u32 = (4 << 20) / 512;
/// The disk appears a moment after `connect` returns. Sysfs finds it with or without udev, and the
/// last `grep` passes over the hidden per-path devices of multipath, such as `nvme0c0n1`.
const FIND_DISK: &str = "  for try in $(seq 100); do
    disk=/dev/$(grep -lsxF $nqn /sys/block/*/device/subsysnqn | cut -d/ -f4 | grep -v c) &&
      test -b $disk && break
    sleep 0.1
  done";

/// Comments avoid quotes and other shell syntax: zsh runs them when they are pasted.
///
/// It uses RDMA if the node listens for that.
pub fn script(status: &Status) -> String {
    let (tcp, rdma, datasets) = (&status.tcp, &status.rdma[..], &status.datasets);
    let tcp = reachable(tcp);
    let (transport, addresses) = match rdma {
        [] => ("tcp", &tcp[..]),
        _ => ("rdma", rdma),
    };
    let Some((address, others)) = addresses.split_first().filter(|_| !datasets.is_empty()) else {
        return String::new();
    };

    let mut script = String::from("\n# Paste these commands on a client, as root.\n");
    if address.ip().is_loopback() {
        let port = address.port();
        script += &format!(
            "# Only this machine can connect. To let in any host that can reach the port, serve\n\
             # with --listen 0.0.0.0:{port}, or set listen.tcp in the config.\n"
        );
    } else if !others.is_empty() {
        let others: Vec<_> = others
            .iter()
            .map(|a| format!("{} port {}", a.ip(), a.port()))
            .collect();
        script += &format!("# The node also answers at {}.\n", others.join(", "));
    }
    if let Some(tcp) = tcp.first().filter(|_| !rdma.is_empty()) {
        let (ip, port) = (tcp.ip(), tcp.port());
        script +=
            &format!("# With no RDMA NIC, use nvme-tcp and -t tcp -a {ip} -s {port} below.\n");
    }
    script += "# A client that has Forebay needs only: forebay mount ADDRESS/DATASET DIR\n";
    script += "# The nvme command is in the package nvme-cli. If modprobe finds no module, install\n\
               # linux-modules-extra for the running kernel on Ubuntu, or kernel-modules-extra on\n\
               # Fedora and RHEL. Or use forebay ls and forebay cat, which need no module or root.\n";
    script += &format!("  modprobe -a nvme-{transport} erofs\n");
    let mut keys = "";
    if status.has_keys {
        script += &format!(
            "# A host with a key needs a kernel that has NVMe authentication, and these files.\n  \
             key=$(cat {HOST_KEY} 2>/dev/null || true)\n  \
             node_key=$(cat {NODE_KEY} 2>/dev/null || true)\n"
        );
        keys = " ${key:+--dhchap-secret=$key} ${node_key:+--dhchap-ctrl-secret=$node_key}";
    }
    for dataset in datasets {
        script += &mount(transport, *address, keys, dataset);
    }
    script + "\n"
}

/// Names and NQNs hold no character that a shell treats specially.
fn mount(transport: &str, address: SocketAddr, keys: &str, dataset: &DatasetStatus) -> String {
    let DatasetStatus { name, nqn, .. } = dataset;
    let (ip, port, bytes) = (address.ip(), address.port(), size(dataset.bytes));
    let files = counted(dataset.files, "file");
    let (find, devices) = match dataset.namespaces {
        ..=1 => (FIND_DISK.into(), ""),
        count => (find_disks(count), "$devices"),
    };
    let (note, kind) = match dataset.format {
        Format::Erofs => ("", "-t erofs "),
        Format::Raw => (", a raw image. Mount it if it holds a file system", ""),
    };
    let hosts = match dataset.allowed_hosts {
        Some(_) => {
            "\n# Only the hosts that it lists can connect. A host has its NQN in /etc/nvme/hostnqn."
        }
        None => "",
    };
    format!(
        "
# {name}: {files}, {bytes}{note}{hosts}
  nqn={nqn}
  nvme connect -t {transport} -a {ip} -s {port} -n $nqn --ctrl-loss-tmo=-1{keys}
{find}
  blockdev --setra {READAHEAD} $disk
  mkdir -p /mnt/{name} && mount {kind}-o ro{devices} $disk /mnt/{name}
"
    )
}

/// Sets `disk` to namespace 1, and `devices` to the options that name the others in order.
///
/// Linux accepts devices in any order and then reads wrong bytes, and `nvme0nY` is not always
/// namespace Y. Until all are there, `disk` stays empty, so that nothing is mounted.
fn find_disks(count: u32) -> String {
    format!(
        r#"# Its {count} disks must be given in order of namespace ID, whatever they are called.
  disk= devices=
  for try in $(seq 600); do
    disks=$(for name in $(grep -lsxF $nqn /sys/block/*/device/subsysnqn | cut -d/ -f4 | grep -v c); do
      if test -b /dev/$name && read -r id </sys/block/$name/nsid; then echo $id /dev/$name; fi
    done | sort -n | cut -d' ' -f2)
    if test $(echo "$disks" | wc -w) = {count}; then
      disk=$(echo "$disks" | sed -n 1p)
      devices=$(printf ,device=%s $(echo "$disks" | sed 1d))
      break
    fi
    sleep 0.1
  done"#
    )
}
