"""RDMA hosts that come and go, and what they might leave behind in the node."""

from harness.process import wait_until
from rig.context import expect
from rig.guest_node import PORT, GuestNode

CYCLES = 100


def holdings(node: GuestNode) -> dict[str, int]:
    """What the kernel says that the node has."""
    guest, pid = node.guest, node.pid
    held = {"fd": len(guest.sh(f"ls /proc/{pid}/fd").split())}
    # It files each object under the thread that made it.
    thread = int(guest.sh(f"grep -lx rdma-listener /proc/{pid}/task/*/comm | cut -d/ -f5"))
    for kind in ["qp", "mr"]:
        listed = guest.json(f"rdma --json resource show {kind}")
        held[kind] = sum(entry.get("pid") == thread for entry in listed)
    # These it does not, but only the node's have its port at their own end.
    listed = guest.json("rdma --json resource show cm_id")
    held["cm_id"] = sum(entry.get("src-addr", "").endswith(f":{PORT}") for entry in listed)
    return held


def wait_for_holdings(node: GuestNode, wanted: dict[str, int]) -> None:
    try:
        wait_until("the node to let go", lambda: holdings(node) == wanted, 60)
    finally:
        expect(holdings(node), wanted, "what the node holds")


def connect_and_disconnect(node: GuestNode, dataset: str, cycles: int) -> None:
    nqn = node.nqn(dataset)
    # Each cycle is an admin queue and an I/O queue, and the kernel reads the new disk.
    options = f"transport=rdma,traddr={node.addresses['rdma']},trsvcid={PORT},nr_io_queues=1"
    node.guest.sh(f"""
        for _ in $(seq {cycles}); do
          exec 5<>/dev/nvme-fabrics
          echo {options},queue_size=16,duplicate_connect,nqn={nqn} >&5
          read -r answer <&5; exec 5>&-
          instance=${{answer#instance=}}
          echo 1 >/sys/class/nvme/nvme${{instance%%,*}}/delete_controller
        done
    """)
