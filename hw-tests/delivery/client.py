"""The checks that a node from the package and a node from the image must both pass."""

from collections.abc import Callable

from delivery.build import NEW
from delivery.machine import CONFIG, Machine
from delivery.site import SIZES
from rig.context import expect, expect_in, require
from rig.disk import Disk
from rig.guest import Guest
from rig.reader import FileReader

DIRECTORY = "/mnt/tree"
EXPECTED = "/run/expected"
# With no RAM tier, so that the drives serve reads.
SETTINGS = """
memory = "256MiB"

[cache]
ram = "0"
drives = [{ pci = "0000:01:00.0" }, { path = "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_block" }]

[listen]
tcp = ["0.0.0.0:4420"]
"""


class Mount(Disk):
    """The dataset of `node`, mounted at DIRECTORY on a `client` that has a copy at EXPECTED."""

    def __init__(self, client: Guest, node: Machine, via: str, address: str, port: int) -> None:
        self._node = node
        nqn = node.wait_until_served()["datasets"][0]["nqn"]
        client.sh(f"modprobe -a nvme-{via} erofs")
        options = f"-t {via} -a {address} -s {port} --reconnect-delay 2 --ctrl-loss-tmo=-1"
        self._connect(client, nqn, "tree", options)
        self.mount()

    def compare(self) -> None:
        """Reads every byte from the node, and not from the client's page cache."""
        self._guest.sh(f"""
            for file in {DIRECTORY}/*; do dd if=$file iflag=nocache count=0 status=none; done
            diff -r {EXPECTED} {DIRECTORY}
        """)

    def expect_cold_read(self) -> None:
        self.compare()
        fetched = self._node.meter.received
        require(fetched >= sum(SIZES), f"the meter saw only {fetched} bytes")
        drives = self._node.wait_until_served()["drives"]
        expect(
            [(it["state"], it["used_bytes"] > 0) for it in drives], [("online", True)] * 2, "use"
        )
        expect_in("on 2 MiB huge pages", self._node.log())

    def expect_to_outlast(self, upgrade: Callable[[], object]) -> None:
        node = self._node
        node.sh(f"forebay dataset add added /usr/share/forebay --config {CONFIG}")
        identity = "cat /var/lib/forebay/admin-token"
        token, before = node.sh(identity), node.wait_until_served()
        fetched, process = node.meter.received, node.service("InvocationID")

        reader = FileReader(self._guest, f"{DIRECTORY}/{max(SIZES)}", f"{EXPECTED}/{max(SIZES)}")
        reader.wait_for_a_whole_pass()
        upgrade()
        reader.wait_for_a_whole_pass()
        expect(reader.stop(), "", "the reader's errors")
        self.compare()

        expect(node.sh("dpkg-query --show --showformat '${Version}' forebay"), NEW, "version")
        require(node.service("InvocationID") != process, "the old process still runs")
        expect(node.meter.received - fetched, 0, "bytes from S3 since the upgrade")
        after = node.wait_until_served()
        names = [{it["name"]: it["nqn"] for it in status["datasets"]} for status in (before, after)]
        expect(names[1], names[0], "datasets")
        require(all(it["read_bytes"] for it in after["drives"]), "a drive served nothing")
        require(node.sh(identity) == token, "the admin token changed")
