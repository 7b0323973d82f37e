"""On two NUMA nodes, threads, pages and connections are where the kernel says they should be.

Node 0 has CPUs 0-3 and the guest's own NIC. Node 1 has CPUs 4-7, a second NIC and an NVMe drive.
Each core has two threads. The target runs in the guest, and so does its host.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.process import wait_until
from rig import pci
from rig.context import Rig, expect, expect_in, require
from rig.guest import LITTLE_MEMLOCK

KERNEL = "6.1"
HOME = "/run/placement"
ADDRESSES = ["10.0.2.15", "192.0.2.1"]
DRIVE = "/dev/nvme0n1"
POOL = "/sys/devices/system/node/node{}/hugepages/hugepages-2048kB/{}_hugepages"


def hardware(directory: Path) -> list[str]:
    image = pci.image(directory, "drive", 128)
    machine = [
        "-smp 8,sockets=2,cores=2,threads=2",
        # QEMU gives an AMD processor no threads.
        "-global max-x86_64-cpu.vendor=GenuineIntel",
        *(f"-object memory-backend-ram,id=ram{node},size=1G" for node in (0, 1)),
        "-numa node,nodeid=0,cpus=0-3,memdev=ram0 -numa node,nodeid=1,cpus=4-7,memdev=ram1",
        "-device pxb-pcie,id=far,bus=pcie.0,bus_nr=128,numa_node=1",
        *(f"-device pcie-root-port,id=far{n},bus=far,chassis={n + 20}" for n in (0, 1)),
        f"-drive if=none,id=cache,format=raw,file={image}",
        "-device nvme,bus=far0,drive=cache,serial=cache",
        "-netdev user,id=alone,restrict=on,ipv6=off",
        "-device virtio-net-pci,bus=far1,netdev=alone,romfile=",
    ]
    # With a thread for each of so many CPUs, QEMU 7.2 sometimes crashes as PCI devices are mapped.
    return ["--one-thread", "--mem", "2048", "--cpus", "8", "--qemu", " ".join(machine)]


class Target:
    def __init__(self, rig: Rig, pid: int) -> None:
        self._sh = rig.guest.sh
        self._forebay = rig.fixtures.forebay
        self._proc = f"/proc/{pid}"

    def log(self) -> str:
        return self._sh(f"cat {HOME}/log")

    def _threads(self, prefix: str, field: str) -> list[str]:
        """A field from the status of each thread whose name starts so."""
        # A thread may end between the listing and the reading.
        status = self._sh(f"cat {self._proc}/task/*/status || true")
        return re.findall(rf"Name:\t{prefix}.*?\n{field}:\t(\S+)", status, re.DOTALL)

    def affinities(self, prefix: str) -> set[str]:
        return set(self._threads(prefix, "Cpus_allowed_list"))

    def pages(self, policy: str) -> dict[int, int]:
        """The KiB on each node of the one mapping that has this memory policy."""
        lines = self._sh(f"grep -w {policy} {self._proc}/numa_maps").splitlines()
        expect(len(lines), 1, f"mappings with {policy}")
        size = re.search(r"kernelpagesize_kB=(\d+)", lines[0])
        counts = re.findall(r" N(\d+)=(\d+)", lines[0])
        return {int(node): int(count) * int(size[1]) for node, count in counts if size}

    def memory(self, field: str) -> int:
        """KiB, from the process's status."""
        return int(self._sh(f"grep {field}: {self._proc}/status").split()[1])

    def read(self, address: str) -> None:
        self._sh(f"{self._forebay} cat {address}/data/file | cmp - {HOME}/data/file")

    def sleeps(self, reactor: str) -> int:
        """How often a reactor has gone to sleep."""
        return sum(map(int, self._threads(reactor, "voluntary_ctxt_switches")))


@contextmanager
def serve(rig: Rig, flags: str, wrapper: str = "") -> Iterator[Target]:
    sh = rig.guest.sh
    pid = int(
        sh(f"""
            cd {HOME}; : >log
            {wrapper} {rig.fixtures.forebay} serve data --state-dir state --memory 384MiB \
              --ram 64MiB --drive {DRIVE} {flags} >/dev/null 2>log &
            echo $!
        """)
    )
    target = Target(rig, pid)

    def is_running() -> bool:
        return rig.guest.succeeds(f"grep -q '^State:.[^Z]' /proc/{pid}/status")

    try:
        wait_until("the target", lambda: " ready\n" in target.log() or not is_running())
        expect_in(" ready\n", target.log())
        yield target
    finally:
        rig.guest.attempt(f"kill {pid}")
        wait_until("the target to stop", lambda: not is_running())


def run(rig: Rig) -> None:
    rig.guest.sh(f"""
        modprobe nvme
        mkdir -p {HOME}/data; head -c 6M /dev/urandom >{HOME}/data/file
        ip address add {ADDRESSES[1]}/24 dev eth1; ip link set eth1 up
        # QEMU's firmware names no node for the main bus.
        echo 0 >/sys/class/net/eth0/device/../numa_node
        timeout 120 sh -c 'until [ -b {DRIVE} ]; do sleep 0.2; done'
        dmesg --clear
    """)
    unprepared(rig)
    both_nodes(rig)
    named_cores(rig)


def unprepared(rig: Rig) -> None:
    """Leaves the huge pages that the target asked for."""
    with serve(rig, "--listen 0.0.0.0", LITTLE_MEMLOCK) as target:
        with rig.check("starts with 8 MiB of memlock and no huge pages, and touches little"):
            expect_in("the memlock limit is 8.00 MiB", target.log())
            expect_in("`ulimit -l unlimited`", target.log())
            touched = sum(sum(target.pages(f"prefer:{node}").values()) for node in (0, 1))
            require(touched <= 8 << 10, f"{touched} KiB of buffers are resident")

        with rig.check("ordinary pages are on their own node, whoever touches them first"):
            target.read(ADDRESSES[0])
            for node in (0, 1):
                expect(list(target.pages(f"prefer:{node}")), [node], "nodes with pages")
        fixes = re.findall(r"WARN .* Run `(.*)`", target.log())

    with rig.check("the printed commands reserve huge pages"):
        expect(len(fixes), 2, "commands")
        rig.guest.sh("\n".join(fixes))


def both_nodes(rig: Rig) -> None:
    with serve(rig, "--listen 0.0.0.0") as target:
        with rig.check("each NIC's node has a reactor, and other threads keep off their cores"):
            require("WARN" not in target.log(), target.log())
            expect_in('NIC "eth1" (node 1) is served by CPU 6', target.log())
            expect(target.affinities("reactor"), {"2", "6"}, "the reactors' CPUs")
            expect(target.affinities("housekeeping"), {"0-1,4-5"}, "housekeeping's CPUs")
            expect(target.affinities("drive-0"), {"4-5"}, "the writer's CPUs")

        with rig.check("each node's buffers are exactly the huge pages that were asked for"):
            for node in (0, 1):
                reserved = int(rig.guest.sh(f"cat {POOL.format(node, 'nr')}"))
                expect(target.pages(f"bind:{node}"), {node: reserved * 2048}, "KiB by node")
                expect_in(f"(node {node}) on 2 MiB huge pages", target.log())

        with rig.check("io_uring has locked the cores' buffers"):
            require(target.memory("VmPin") >= 8 << 10, "less is pinned than two cores have")

        with rig.check("connections wake only the reactor beside their NIC"):
            # The first reactor accepts all connections, so only the second can stay asleep.
            for address, wakes in zip(ADDRESSES, [False, True], strict=True):
                before = target.sleeps("reactor-6")
                target.read(address)
                woken = target.sleeps("reactor-6") > before
                expect(woken, wakes, f"whether reads at {address} woke node 1's reactor")


def named_cores(rig: Rig) -> None:
    # Node 1 could lend as many as are needed, but they would be far.
    rig.guest.sh(f"echo 4 >{POOL.format(0, 'nr')}; echo 128 >{POOL.format(1, 'nr')}")
    with serve(rig, f"--listen {ADDRESSES[0]} --cores 1") as target:
        with rig.check("named cores are kept, and a far drive gets a warning"):
            expect(target.affinities("reactor"), {"1"}, "the reactors' CPUs")
            expect_in(f'every read from them crosses over: "{DRIVE}" (node 1)', target.log())

        with rig.check("a node that is short of huge pages takes none from the other"):
            target.read(ADDRESSES[0])
            expect(list(target.pages("prefer:0")), [0], "nodes with pages")
            expect(target.memory("HugetlbPages"), 0, "KiB of huge pages")
            expect_in("but 4 are free", target.log())
