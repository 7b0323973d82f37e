//! Takes a snapshot of the kernel's counters behind some mounts.

use std::path::Path;

use super::{Host, Mount, number};
use crate::diagnosis::client::{Disk, Nic, Snapshot};
use crate::files::text;

impl Host {
    pub fn snapshot(&self, mounts: &[Mount]) -> Snapshot {
        let table = |file, group, name| counter(&self.root.join(file), group, name).unwrap_or(0);
        let pressure = |resource| {
            let text = text(self.root.join("proc/pressure").join(resource))?;
            text.lines().next()?.split_once("total=")?.1.parse().ok()
        };
        let disk = |name: &String| {
            let stat = text(self.root.join("sys/block").join(name).join("stat"))?;
            let fields = stat.split_whitespace().map(|it| it.parse().ok());
            // The kernel's Documentation/block/stat.rst gives the order.
            let fields: Vec<u64> = fields.collect::<Option<_>>()?;
            let fields: &[u64; 10] = fields.first_chunk()?;
            let disk = Disk {
                reads: fields[0],
                sectors: fields[2],
                wait_milliseconds: fields[3],
                in_flight: fields[8],
                busy_milliseconds: fields[9],
            };
            Some((name.clone(), disk))
        };
        let nic = |name: &String| {
            let home = self.root.join("sys/class/net").join(name);
            let nic = Nic {
                received_bytes: number(&home.join("statistics/rx_bytes"))?,
                megabits: number(&home.join("speed")).filter(|&speed| speed > 0),
            };
            Some((name.clone(), nic))
        };
        let is_cut_off =
            |mount: &&Mount| !(self.controllers(&mount.nqn).iter()).any(|it| self.is_live(it));
        let each = || mounts.iter();
        Snapshot {
            seconds: self.started.elapsed().as_secs_f64(),
            disks: each().flat_map(|it| &it.counted).filter_map(disk).collect(),
            cut_off: each().filter(is_cut_off).count(),
            nics: each().flat_map(|it| &it.nics).filter_map(nic).collect(),
            segments: table("proc/net/snmp", "Tcp:", "InSegs"),
            // The node sends the data, so most of its losses show here only as gaps.
            losses: table("proc/net/netstat", "TcpExt:", "TCPOFOQueue").saturating_add(table(
                "proc/net/snmp",
                "Tcp:",
                "RetransSegs",
            )),
            cpu_pressure: pressure("cpu"),
            memory_pressure: pressure("memory"),
            io_pressure: pressure("io"),
        }
    }
}

/// From a file that has, for each group, a line of names and a line of values.
fn counter(file: &Path, group: &str, name: &str) -> Option<u64> {
    let text = text(file)?;
    let mut lines = text.lines().filter(|line| line.starts_with(group));
    let mut pairs = lines.next()?.split(' ').zip(lines.next()?.split(' '));
    pairs.find(|(its, _)| *its == name)?.1.parse().ok()
}
