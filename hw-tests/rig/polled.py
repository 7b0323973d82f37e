"""The checks of polled drives that need no emulator, and so run on real hardware too.

They erase the drives that they are given.
"""

import re
from collections.abc import Sequence

from harness.process import wait_until
from rig import churn, pci, tree
from rig.context import Rig, expect, expect_in, require
from rig.kernel_log import SCAN_CUT_SHORT
from rig.polled_node import DATASET, FIO, SOURCE, Served, serve, tables

# Extents of the large file for each drive.
SHARE = 6


def prepare(rig: Rig, addresses: Sequence[str]) -> None:
    """Makes the dataset, and leaves the drives empty and bound."""
    drives = f"{rig.fixtures.forebay} drives"
    rig.guest.sh(f"""
        modprobe -a vfio-pci nvme nvme-tcp erofs
        rm -rf {SOURCE}; mkdir {SOURCE}; cd {SOURCE}
        head -c {SHARE * len(addresses) * tree.EXTENT} /dev/urandom >large
        for size in 0 1 4095 4097 8192 12289 131073; do head -c $size /dev/urandom >$size; done
        {FIO} --rw=write --do_verify=0 --filename=fio
        {drives} bind --force {" ".join(addresses)}
        {drives} format --force {" ".join(addresses)}
    """)


def run(rig: Rig, addresses: Sequence[str], rdma: str | None, cycles: int = churn.CYCLES) -> None:
    """Call `prepare` first."""
    polled, everyone = tables("pci", addresses), " ".join(addresses)
    drives = f"{rig.fixtures.forebay} drives"
    with serve(rig, polled, rdma) as served:
        with rig.check("diff -r finds a cold dataset equal"):
            served.compare()
        striping(rig, served, "over TCP")
        with rig.check("the metrics have each polled drive's SMART log"):
            degrees = served.node.metric("forebay_drive_temperature_celsius")
            expect([0 < value < 100 for value in degrees], [True] * len(addresses), f"{degrees}")
        if rdma:
            over_rdma(rig, served, cycles)
        with rig.check("an idle node's reactors sleep"):
            served.wait_until_asleep()
        with rig.check("a node that is killed restarts warm"):
            served.node.stop("KILL")
            served.node.start()
            served.compare_warm()
            expect(served.counter("misses"), 0, "misses")

    disks = re.findall(r"/dev/\S+", rig.guest.sh(f"{drives} unbind {everyone}"))
    files = tables("path", disks)
    with serve(rig, files) as served, rig.check("what VFIO wrote opens warm through io_uring"):
        served.compare_warm()
    rig.guest.sh(f"{drives} format {everyone}")
    with serve(rig, files) as served:
        with rig.check("formatting empties the cache"):
            # Mounting reads ahead into the small files.
            used = sum(drive["used_bytes"] for drive in served.node.status()["drives"])
            require(used < 2 * tree.EXTENT, f"{used} bytes are in use")
        served.compare()

    rig.guest.sh(f"{drives} bind {everyone}")
    with serve(rig, polled[::-1]) as served:
        with rig.check("what io_uring wrote opens warm through VFIO, in another order"):
            served.compare_warm()
        removal(rig, served, addresses[::-1])


def striping(rig: Rig, served: Served, how: str) -> None:
    with rig.check(f"diff -r and fio find the drives' bytes right {how}"):
        served.compare_warm()
        served.verify_with_fio()

    with rig.check(f"each drive serves within 10% of an equal share of a sequential read {how}"):
        before = served.node.status()["drives"]
        rig.guest.sh(served.read_large())
        after = served.node.status()["drives"]
        shares = [b["read_bytes"] - a["read_bytes"] for a, b in zip(before, after, strict=True)]
        equal = SHARE * tree.EXTENT
        require(all(abs(share - equal) <= equal / 10 for share in shares), f"shares: {shares}")
        expect(served.drives("errors"), [0] * len(shares), "errors")


def over_rdma(rig: Rig, served: Served, cycles: int) -> None:
    guest = rig.guest
    served.disk.disconnect()
    served.connect("rdma")
    expect(served.disk.attribute("transport"), "rdma", "the transport")
    striping(rig, served, "over RDMA")
    rig.expected_warnings += SCAN_CUT_SHORT
    with rig.check(f"{cycles} connect and disconnect cycles under load leak nothing"):
        held = churn.holdings(served.node)
        require(all(held.values()), str(held))
        with served.under_load():
            churn.connect_and_disconnect(served.node, DATASET, cycles)
        churn.wait_for_holdings(served.node, held)

    # A second path to the same disk, with the kernel sending commands down each in turn.
    subsystem = f"/sys/block/{served.disk.device.removeprefix('/dev/')}/device"
    guest.sh(f"nvme connect --nqn {served.disk.nqn} {served.node.address('tcp')}")
    guest.sh(f"echo round-robin >{subsystem}/iopolicy")

    def reads() -> dict[str, int]:
        script = f"""
            for path in {subsystem}/nvme*/nvme*c*n1; do
              echo $(<$path/../transport) $(<$path/stat)
            done
        """
        return {row[0]: int(row[1]) for row in map(str.split, guest.sh(script).splitlines())}

    wait_until("the second path", lambda: len(reads()) == 2)
    before = reads()
    striping(rig, served, "over both transports at once")
    with rig.check("both transports carried those reads"):
        carried = {transport: count - before[transport] for transport, count in reads().items()}
        require(min(carried["tcp"], carried["rdma"]) > 100, f"reads: {carried}")
    served.disk.disconnect()
    served.connect("tcp")


def removal(rig: Rig, served: Served, addresses: Sequence[str]) -> None:
    guest, count, victim = rig.guest, len(addresses), addresses[0]
    with rig.check("a drive that is removed under load fails alone, and reads stay right"):
        held = served.holdings()
        try:
            with served.under_load():
                guest.sh(f"echo 1 >{pci.DEVICES}/{victim}/remove")
        finally:
            guest.sh("echo 1 >/sys/bus/pci/rescan")
        expect(served.drives("state"), ["failed"] + ["online"] * (count - 1), "states")
        expect(served.drives("used_bytes")[0], 0, "bytes on the failed drive")
        expect_in("the kernel is removing", served.node.log())

    with rig.check("the other drives take its extents over, and nothing of it is left"):
        served.compare()
        served.compare_warm()
        expect(served.holdings(), tuple(n // count * (count - 1) for n in held), "holdings")
        expect(held[1], count, "mappings before")
        served.wait_until_asleep()
