"""SPDK's nvmf_tgt as a contender, in each set-up that might be its best."""

import json
import os
import socket
from pathlib import Path
from typing import Any

from comparison.clients import SpdkPerf, spdk_program
from comparison.model import KIB, MIB, Sample, Work, Workload
from comparison.options import Options
from comparison.turn import running
from harness.process import Failure, Server, free_port, listening, pinned, run

NQN = "nqn.2016-06.io.spdk:bench"
BLOCK = 4 * KIB
# The same as Forebay's extents.
STRIP = MIB

Call = dict[str, object]


def variants(case: str, options: Options) -> list[str]:
    """Each is STORE+SOCKETS. With `zcopy`, a malloc bdev lends its memory instead of copying."""
    stores = ["malloc", "zcopy"] if case == "ram" else ["aio", "uring"]
    known = [f"{store}+{sockets}" for store in stores for sockets in ["posix", "uring"]]
    chosen = [name for name in known if name in (options.spdk_variant or known)]
    if not chosen:
        raise Failure(f"--spdk-variant names no set-up for {case}: choose from {', '.join(known)}")
    return chosen


def write_drives(home: Path, count: int, size: int) -> list[Path]:
    """Every block is written, because a file system answers for holes without the disk."""
    data = os.urandom(STRIP)
    paths = [home / f"spdk-drive{n}" for n in range(count)]
    for path in paths:
        with path.open("wb") as file:
            # Allocated in one go, as Forebay's are.
            os.posix_fallocate(file.fileno(), 0, size // count // STRIP * STRIP)
            file.writelines([data] * (size // count // STRIP))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return paths


def call(method: str, **params: object) -> Call:
    return {"method": method, "params": params}


def bdevs(store: str, drives: list[Path], size: int) -> list[Call]:
    if not drives:
        return [call("bdev_malloc_create", name="disk", block_size=BLOCK, num_blocks=size // BLOCK)]
    members = [
        call(f"bdev_{store}_create", name=path.name, filename=str(path), block_size=BLOCK)
        for path in drives
    ]
    shape = {"raid_level": "raid0", "strip_size_kb": STRIP // KIB}
    names = [path.name for path in drives]
    return [*members, call("bdev_raid_create", name="disk", base_bdevs=names, **shape)]


def configuration(variant: str, drives: list[Path], size: int, port: int) -> str:
    store, sockets = variant.split("+")
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}
    subsystems = {
        "sock": [call("sock_set_default_impl", impl_name=sockets)],
        "iobuf": [call("iobuf_set_options", large_pool_count=2048)],
        "bdev": bdevs(store, drives, size),
        "nvmf": [
            # A queue holds one command fewer than its depth, so the default would not take 128.
            call(
                "nvmf_create_transport",
                trtype="TCP",
                max_io_size=MIB,
                max_queue_depth=256,
                zcopy=store == "zcopy",
            ),
            call("nvmf_create_subsystem", nqn=NQN, allow_any_host=True),
            call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "disk"}),
            call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address),
        ],
    }
    listed = [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]
    return json.dumps({"subsystems": listed})


class Spdk:
    def __init__(
        self, tree: Path, options: Options, variant: str, drives: list[Path], size: int, home: Path
    ) -> None:
        self.name = f"SPDK {variant}"
        self._client = SpdkPerf(tree, options)
        self._port = free_port()
        self._rpc = home / f"{variant}.sock"
        config = home / f"{variant}.json"
        config.write_text(configuration(variant, drives, size, self._port))
        memory = 1024 + (0 if drives else size // MIB)
        command = [
            *pinned(options.target_cpu),
            *spdk_program(tree, "nvmf_tgt"),
            *("--no-pci", "--mem-size", str(memory), "--json", str(config)),
            *("--cpumask", hex(1 << options.target_cpu), "--disable-cpumask-locks"),
            *("--rpc-socket", str(self._rpc), "--num-trace-entries", "0"),
        ]
        self.server = Server(command, home / f"spdk-{variant}.log")
        self.server.wait_until("listen", lambda: listening(self._port))
        if not drives:
            fill = self._client.command(self._port, NQN, Workload("fill", "write", 128 * KIB, 8))
            run([*fill, "--number-ios", "100%", "--time", "500"])
        self.server.pause()

    def _ask(self, method: str) -> Any:
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(10)
            peer.connect(str(self._rpc))
            request = {"jsonrpc": "2.0", "id": 1, "method": method}
            peer.sendall(json.dumps(request).encode())
            with peer.makefile() as replies:
                return json.loads(replies.readline())["result"]

    def _work(self) -> Work:
        stats = self._ask("framework_get_reactors")
        busy = sum(reactor["busy"] for reactor in stats["reactors"]) / stats["tick_rate"]
        groups = self._ask("nvmf_get_stats")["poll_groups"]
        return Work(busy, sum(group["completed_nvme_io"] for group in groups))

    def measure(self, workload: Workload, seconds: int) -> Sample:
        with running(self.server):
            before = self._work()
            sample = self._client.measure(self.server, self._port, NQN, workload, seconds)
            sample.busy_us = self._work().us_per_read(before)
        return sample
