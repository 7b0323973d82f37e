"""Warm reads from Forebay and from nfs-ganesha, in turns."""

import argparse
import itertools
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from harness.node import Node, Settings
from harness.process import Failure, Server, free_port, listening, pinned
from nfs_speed.client import MIB, File

# The size of a read, how many are in flight, and whether they are in order.
WORKLOADS = {
    "seq-1m": (MIB, 8, True),
    "seq-128k": (128 << 10, 32, True),
    "rand-4k": (4096, 32, False),
}
GANESHA = """
NFS_CORE_PARAM {{
  Protocols = 4; Bind_addr = 127.0.0.1; NFS_Port = {port};
  Enable_UDP = false; Enable_NLM = false; Enable_RQUOTA = false; {plugins}
}}
NFSV4 {{ Graceless = true; Only_Numeric_Owners = true; RecoveryRoot = "{home}"; }}
EXPORT {{
  Export_Id = 1; Path = "{source}"; Pseudo = /datasets/data; Access_Type = RO; SecType = sys;
  FSAL {{ Name = VFS; }}
}}
"""


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):8.0f} ({min(values):.0f} to {max(values):.0f})"


def turn(
    server: Server, file: File, size: int, workload: str, seconds: float
) -> tuple[float, float]:
    """MiB for each second, and for each second of the server's CPU."""
    length, depth, is_in_order = WORKLOADS[workload]
    offsets = list(range(0, size, length))
    if not is_in_order:
        random.Random(1).shuffle(offsets)
    start, cpu = time.monotonic(), server.cpu_seconds()
    asked = itertools.takewhile(
        lambda _: time.monotonic() < start + seconds, itertools.cycle(offsets)
    )
    mib = sum(map(len, file.read(asked, length, depth))) / MIB
    return mib / (time.monotonic() - start), mib / max(server.cpu_seconds() - cpu, 0.01)


def start_ganesha(options: argparse.Namespace, home: Path, cpu: int) -> tuple[Server, int]:
    port, config, directory = free_port(), home / "ganesha.conf", options.ganesha_plugins
    plugins = f'Plugins_Dir = "{directory}";' if directory else ""
    config.write_text(GANESHA.format(port=port, plugins=plugins, home=home, source=home / "data"))
    command = [options.ganesha, "-F", "-f", config, "-L", "STDERR", "-p", home / "ganesha.pid"]
    server = Server([*pinned(cpu), *command], home / "ganesha.log")
    server.wait_until("listen", lambda: listening(port))
    return server, port


def reads(options: argparse.Namespace, home: Path, cpu: int, cleanup: ExitStack) -> None:
    size, block = options.read_mib * MIB, random.Random(1).randbytes(MIB)
    (home / "data").mkdir()
    with (home / "data/file").open("wb") as output:
        output.writelines(itertools.repeat(block, options.read_mib))
    datasets = {"data": {"source": f"file://{home}/data"}}
    settings = Settings(2 * size + 512 * MIB, size + 64 * MIB, 0, 0, datasets, cpu, nfs="")
    node = Node(options.forebay, home / "reads", settings)
    cleanup.callback(node.stop)
    servers = {"forebay": (node.server, node.nfs_port)}
    if options.ganesha:
        servers["ganesha"] = start_ganesha(options, home, cpu)
        cleanup.callback(servers["ganesha"][0].stop)

    files = {name: File(port, "datasets/data/file") for name, (_, port) in servers.items()}
    for name, file in files.items():
        if not all(bytes(data) == block for data in file.read(range(0, size, MIB), MIB, 4)):
            raise Failure(f"{name} sent wrong bytes")
    misses = node.cache_counter("misses")
    print(f"{'Reads':10}{'Server':9}{'MiB/s':>8}{'':18}{'MiB per CPU second'}")
    for workload in WORKLOADS:
        rounds = [
            {it: turn(servers[it][0], files[it], size, workload, options.seconds) for it in files}
            for _ in range(options.rounds)
        ]
        for name in files:
            speeds, yields = (
                list(column) for column in zip(*(it[name] for it in rounds), strict=True)
            )
            print(f"{workload:10}{name:9}{summary(speeds):26}{summary(yields)}", flush=True)
    if node.cache_counter("misses") != misses:
        raise Failure("Forebay's reads were not all warm")
