"""Hosts, the target and its NIC come and go under load. Bytes stay right, and nothing leaks."""

from harness.process import wait_until
from rig import tree
from rig.churn import CYCLES, connect_and_disconnect, holdings, wait_for_holdings
from rig.context import Rig, expect, require
from rig.disk import Disk
from rig.fixtures import EXPECTED
from rig.guest_node import GuestNode, loop_drive
from rig.kernel_log import RECONNECTING, SCAN_CUT_SHORT
from rig.rdma import SOFT_DEVICE, SOFT_WARNINGS, add_soft_roce, rdma_address
from rig.reader import TreeReader

KERNEL = "6.1"
SIZES = f"{EXPECTED}/sizes"
KILLS = 5
# What the host says while its target or its device is away.
AWAY = [
    *RECONNECTING,
    r"Connect rejected",
    r"rdma connection establishment failed",
    r"for CQE .* failed with status",
    r"failed to initialize|Property Set error",
]


def run(rig: Rig) -> None:
    rig.expected_warnings += SOFT_WARNINGS
    address = rdma_address(rig.guest)
    datasets = {"tree": EXPECTED, "sizes": SIZES}
    with (
        loop_drive(rig.guest) as drive,
        GuestNode(rig, datasets, rdma=address, drives=[drive], ram="0") as node,
    ):
        disk = node.connect("tree", "rdma", "--reconnect-delay 1 --ctrl-loss-tmo=-1")
        rig.guest.sh(f"diff -r {SIZES} {disk.mount()}/sizes")
        rig.guest.sh(
            f"{node.forebay} bench rdma://{node.endpoint('rdma')}/sizes -b 1MiB -d 1ms -p read"
        )
        wait_until("the drive", lambda: node.status()["cache"]["pending_bytes"] == 0)
        check_restart(rig, node, disk)
        check_churn(rig, node, disk)
        disk.disconnect()
        check_device_removal(rig, node)


def busy_host(node: GuestNode) -> str:
    """A script that leaves the process `$host` keeping a queue full of large reads."""
    return f"""
        {node.forebay} bench rdma://{node.endpoint("rdma")}/sizes -b 1MiB -q 8 -d 10m & host=$!
        until grep -qsx load /proc/$host/task/*/comm; do kill -0 $host; sleep 0.05; done
        sleep 0.2"""


def check_churn(rig: Rig, node: GuestNode, disk: Disk) -> None:
    guest, before = rig.guest, holdings(node)
    rig.expected_warnings += SCAN_CUT_SHORT
    with rig.check("the kernel shows the node's queue pairs"):
        require(before["qp"] >= 2 and all(before.values()), str(before))
    reader, recoveries = TreeReader(rig, disk), guest.sh("dmesg").count("error recovery")

    with rig.check(f"{CYCLES} connect and disconnect cycles under load leak nothing"):
        connect_and_disconnect(node, "sizes", CYCLES)
        wait_for_holdings(node, before)

    # Since the restart every read is from the drive, into the core's 7 MiB of buffers. If those of
    # a killed host were lost, the reader would soon have none.
    with rig.check("hosts that are killed with reads in flight leak nothing"):
        for _ in range(KILLS):
            guest.sh(f"{busy_host(node)}; kill -KILL $host; wait $host || (($? == 137))")
        wait_for_holdings(node, before)

    with rig.check("a reader had the right bytes throughout, on one unbroken connection"):
        reader.wait_for_a_whole_pass()
        expect(reader.stop(), "", "the reader's errors")
        expect(guest.sh("dmesg").count("error recovery"), recoveries, "recoveries by the host")


def check_restart(rig: Rig, node: GuestNode, disk: Disk) -> None:
    rig.expected_warnings += AWAY
    reader = TreeReader(rig, disk)
    for signal, status in [("KILL", 137), ("TERM", 0)]:
        with rig.check(f"a running reader resumes after SIG{signal} and a restart"):
            expect(node.stop(signal), status, "exit status")
            wait_until("the host to miss the target", lambda: disk.attribute("state") != "live")
            node.start()
            reader.wait_for_a_whole_pass()
    with rig.check("it had the right bytes throughout"):
        expect(reader.stop(), "", "the reader's errors")


def check_device_removal(rig: Rig, node: GuestNode) -> None:
    guest, address, largest = rig.guest, node.addresses["rdma"], max(tree.SIZES)
    over_rdma, over_tcp = f"rdma://{node.endpoint('rdma')}", node.endpoint("tcp")

    def read(target: str) -> str:
        return f"{node.forebay} cat {target}/sizes/{largest} | cmp - {SIZES}/{largest}"

    with rig.check("a device that is removed under load is served again once it is back"):
        # librdmacm does not notice the removal of a machine's only device.
        add_soft_roce(guest, "rxe1", "198.51.100.1")
        guest.sh(f"""
            {busy_host(node)}
            rm -f /run/removed
            {{ rdma link delete {SOFT_DEVICE} && touch /run/removed; }} >/dev/null 2>&1 &
            timeout 60 tail --pid=$host -f /dev/null
            wait $host || (($? == 1))
        """)
        wait_until("the removal", lambda: guest.succeeds("test -e /run/removed"), 60)
        guest.sh(read(over_tcp))
        add_soft_roce(guest, SOFT_DEVICE, address)
        wait_until("the node to listen again", lambda: guest.succeeds(read(over_rdma)))
