"""Forebay against itself: many connections against few, and many files against one."""

import argparse
import json
import os
import signal
import sys
import tempfile
from pathlib import Path
from statistics import median

from comparison.model import GIB, KIB
from comparison.options import ROOT
from harness.arguments import positive
from harness.node import Node, Settings
from harness.process import Failure, pinned, run, unwind_on_sigterm

BLOCK = 4 * KIB
# Under ext4's limit on the links to one file.
LINKS = 50_000
# Random reads of 4 KiB: the dataset, the connections and the depth of each.
PAIRS = {
    "256 connections against 4, with 256 reads in flight": [("one", 256, 1), ("one", 4, 64)],
    "256 connections against 4, at depth 1 each": [("one", 256, 1), ("one", 4, 1)],
    "256 connections against 4, at depth 32 each": [("one", 256, 32), ("one", 4, 32)],
    "many files against one": [("many", 1, 128), ("one", 1, 128)],
}


def write_sources(home: Path, files: int) -> None:
    """So many files of one block, and one file of so many blocks."""
    for number in range(files):
        path = home / f"many/{number // LINKS}/{number % LINKS}"
        if number % LINKS:
            path.hardlink_to(path.with_name("0"))
        else:
            path.parent.mkdir(parents=True)
            path.write_bytes(os.urandom(BLOCK))
    (home / "one").mkdir()
    with (home / "one/file").open("wb") as file:
        file.truncate(files * BLOCK)


def compare(node: Node, client_cpu: int, rounds: int, seconds: int) -> None:
    def iops(dataset: str, connections: int, depth: int) -> float:
        command = [*pinned(client_cpu), str(node.binary), "bench", "--json"]
        command += [f"127.0.0.1:{node.port}/{dataset}", f"--duration={seconds}s"]
        command += [f"--connections={connections}", f"--depth={depth}"]
        return float(json.loads(run(command))["iops"])

    def fetched() -> list[int]:
        return [it["origin"]["bytes"] for it in node.status()["datasets"]]

    for dataset in ["one", "many"]:
        node.command("preload", dataset, "--wait")
        # The metadata, too.
        iops(dataset, 1, 128)
    warm = fetched()
    for name, pair in PAIRS.items():
        turns = [[iops(*load) for load in pair] for _ in range(rounds)]
        first, second = map(median, zip(*turns, strict=True))
        print(f"{name}: {first:,.0f} and {second:,.0f} IOPS, ratio {first / second:.2f}")
    if fetched() != warm:
        raise Failure("the node fetched during the turns")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/scale", description=__doc__)
    parser.add_argument("--forebay", type=Path, default=ROOT / "target/release/forebay")
    for name, default in [("files", 1_000_000), ("rounds", 5), ("seconds", 2)]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args()
    unwind_on_sigterm()
    cpus = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory(prefix="forebay-bench-", dir="/var/tmp") as directory:
        home = Path(directory)
        write_sources(home, options.files)
        ram = options.files * BLOCK * 5 // 2 + GIB // 8
        datasets = {name: {"source": f"file://{home}/{name}"} for name in ["one", "many"]}
        settings = Settings(ram + 2 * GIB, ram, 0, 0, datasets, cpu=cpus[-1])
        node = Node(options.forebay.resolve(), home / "node", settings)
        try:
            compare(node, cpus[0], options.rounds, options.seconds)
        finally:
            node.stop(signal.SIGKILL)


try:
    main()
except (Failure, OSError) as failure:
    sys.exit(f"bench/scale: {failure}")
