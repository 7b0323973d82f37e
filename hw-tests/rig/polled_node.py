"""A node with no RAM tier whose dataset the kernel has mounted, for the checks of polled drives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness.process import wait_until
from rig import tree
from rig.context import Rig, expect, require
from rig.guest_node import GuestNode

DATASET = "forebay-polled"
SOURCE = "/run/forebay-polled"
HOME = "/run/forebay-polled-node"
FIO = f"fio {tree.FIO_JOB} --output-format=json"


def tables(key: str, names: Sequence[str]) -> list[str]:
    return [f'{{ {key} = "{name}" }}' for name in names]


class Served:
    """A running node, with the dataset mounted by the kernel."""

    def __init__(self, rig: Rig, node: GuestNode) -> None:
        self._guest = rig.guest
        self.node = node
        self.connect("tcp")

    def connect(self, transport: str) -> None:
        self.disk = self.node.connect(DATASET, transport, "--reconnect-delay 1")
        self.disk.mount()

    def drives(self, field: str) -> list[object]:
        return [drive[field] for drive in self.node.status()["drives"]]

    def counter(self, name: str) -> int:
        return int(self.node.status()["cache"][name])

    def compare(self) -> None:
        """Compares every file, with nothing in the host's cache, and lets the writers finish."""
        self._guest.sh(f"umount {self.disk.directory}")
        self._guest.sh(f"diff -r {SOURCE} {self.disk.mount()}")
        wait_until("the writers", lambda: self.counter("pending_bytes") == 0)

    def compare_warm(self) -> None:
        misses, hits = self.counter("misses"), self.counter("drive_hits")
        self.compare()
        expect(self.counter("misses"), misses, "misses")
        expect(self.counter("checksum_errors"), 0, "checksum errors")
        require(self.counter("drive_hits") > hits, "no read reached a drive")

    def verify_with_fio(self) -> None:
        options = "--readonly --direct=1 --ioengine=libaio --rw=randread --iodepth=64"
        job = self._guest.json(f"{FIO} {options} --filename={self.disk.directory}/fio")["jobs"][0]
        expect((job["error"], job["read"]["io_bytes"]), (0, 4 * tree.MIB), "error and bytes")

    def read_large(self) -> str:
        """A script that compares the large file, past the host's cache."""
        read = f"dd if={self.disk.directory}/large bs=4M iflag=direct status=none"
        return f"{read} | cmp - {SOURCE}/large"

    @contextmanager
    def under_load(self) -> Iterator[None]:
        """Reads from before the block until after it. Every pass must give the right bytes."""
        hits, ended = self.counter("drive_hits"), f"{HOME}/load-status"
        self._guest.sh(f"""
            rm -f {ended} {HOME}/load-stop
            (
              trap 'echo $? >{ended}' EXIT
              until [[ -e {HOME}/load-stop ]]; do {self.read_large()}; done
            ) >{HOME}/load-log 2>&1 &
        """)
        try:
            wait_until("the load", lambda: self.counter("drive_hits") > hits)
            yield
        finally:
            self._guest.sh(f"touch {HOME}/load-stop")
            wait_until("the load to end", lambda: self._guest.succeeds(f"test -s {ended}"))
        expect(self._guest.sh(f"cat {ended} {HOME}/load-log"), "0\n", "the readers' outcome")

    def holdings(self) -> tuple[int, int]:
        """The node's VFIO device descriptors, and its mappings of their registers."""
        proc = f"/proc/{self.node.pid}"
        links, maps = (
            self._guest.sh(f"{show} || true")
            for show in (f"readlink {proc}/fd/*", f"cat {proc}/maps")
        )
        return links.count("[vfio-device]"), maps.count("[vfio-device]")

    def wait_until_asleep(self) -> None:
        """A reactor spins for as long as one request is on a polled drive, so none is left."""
        states = f"""
            cd /proc/{self.node.pid}/task
            for name in $(grep -ls ^reactor */comm); do
              for _ in {{1..10}}; do read -r _ _ state _ <${{name%comm}}stat; echo $state; done
            done
        """
        wait_until("the reactors to sleep", lambda: set(self._guest.sh(states).split()) == {"S"})


@contextmanager
def serve(rig: Rig, drives: Sequence[str], rdma: str | None = None) -> Iterator[Served]:
    """With no RAM tier, so that every hit is a read from a drive."""
    datasets = {DATASET: SOURCE}
    with GuestNode(rig, datasets, rdma=rdma, drives=drives, ram="0", home=HOME) as node:
        yield Served(rig, node)
