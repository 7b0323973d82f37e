"""Forebay as a contender: warmed first, and checked to fetch nothing afterwards."""

import os
from pathlib import Path

from comparison.clients import Client
from comparison.model import GIB, MIB, Sample, Work, Workload
from comparison.options import FILE_SIZE, Options
from comparison.turn import running
from harness.node import Node, Settings
from harness.process import Failure, run

DATASET = "bench"
# The least that a one-core node accepts. It holds the checksums of 5 GiB of data.
SPILL_MEMORY = 114 * MIB
# A pass may outrun the drives and leave some extents uncached.
WARMING_PASSES = 5


def write_source(directory: Path, size: int) -> list[str]:
    """Links to one random file: distinct objects to the cache, and little room on the disk."""
    names = [f"{n:05}" for n in range(size // FILE_SIZE)]
    directory.mkdir()
    (directory / names[0]).write_bytes(os.urandom(FILE_SIZE))
    for name in names[1:]:
        (directory / name).hardlink_to(directory / names[0])
    return names


class Forebay:
    name = "Forebay"

    def __init__(self, options: Options, case: str, size: int, client: Client, home: Path) -> None:
        self._client = client
        self._files = write_source(home / "source", size)
        room = size + size // 4
        ram = room if case == "ram" else 0
        settings = Settings(
            memory=SPILL_MEMORY if case == "spill" else ram + GIB + size // 64,
            ram=ram,
            drives=0 if case == "ram" else options.drives,
            drive_size=room // options.drives + 64 * MIB,
            datasets={DATASET: {"source": f"file://{home}/source"}},
            cpu=options.target_cpu,
        )
        self._node = Node(options.forebay, home / "forebay", settings)
        self.server, self.drives = self._node.server, self._node.drives(settings.drives)
        self._nqn = self._node.dataset(DATASET)["nqn"]

    def warm(self) -> None:
        """Reads every file until a whole pass fetches nothing."""
        address = f"127.0.0.1:{self._node.port}/{DATASET}"
        for _ in range(WARMING_PASSES):
            before = self._fetched()
            for name in self._files:
                run([self._node.binary, "cat", f"{address}/{name}"], discard=True)
            self._node.wait_until_written()
            if self._fetched() == before > 0:
                self.server.pause()
                return
        raise Failure(f"Forebay is not warm after {WARMING_PASSES} passes: {self._node.status()}")

    def _fetched(self) -> int:
        return int(self._node.dataset(DATASET)["origin"]["bytes"])

    def _work(self) -> Work:
        busy = self._node.metric("forebay_reactor_busy_seconds_total")
        return Work(busy, int(self._node.metric("forebay_dataset_reads_total")))

    def measure(self, workload: Workload, seconds: int) -> Sample:
        node = self._node
        with running(self.server):
            fetched, checksum_reads = self._fetched(), node.cache_counter("checksum_reads")
            before = self._work()
            sample = self._client.measure(self.server, node.port, self._nqn, workload, seconds)
            sample.busy_us = self._work().us_per_read(before)
            if extra := self._fetched() - fetched:
                raise Failure(f"Forebay fetched {extra} bytes during {workload.name}")
            sample.counters["checksum_reads"] = (
                node.cache_counter("checksum_reads") - checksum_reads
            )
        return sample
