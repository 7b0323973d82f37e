"""The command line."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from comparison.model import CASES, GIB, MIB, WORKLOADS, Workload
from harness.arguments import positive

ROOT = Path(__file__).resolve().parents[2]
# Sizes are whole numbers of these, the files of the dataset.
FILE_SIZE = 64 * MIB


@dataclass(frozen=True)
class Options:
    forebay: Path
    spdk: Path | None
    spdk_variant: list[str] | None
    cases: list[str]
    workloads: list[Workload]
    rounds: int
    seconds: int
    digests: bool
    size: int
    spill_size: int
    drives: int
    target_cpu: int
    client_cpu: int
    directory: Path
    json: bool


def size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([MG])(iB)?", text)
    count = int(match[1]) * {"M": MIB, "G": GIB}[match[2]] if match else None
    if count is None or count % FILE_SIZE:
        raise argparse.ArgumentTypeError("give a multiple of 64MiB, such as 256MiB or 4GiB")
    return count


def cases(text: str) -> list[str]:
    if not set(text.split(",")) <= set(CASES):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(CASES)}")
    return list(dict.fromkeys(text.split(",")))


def workloads(text: str) -> list[Workload]:
    known = {workload.name: workload for workload in WORKLOADS}
    chosen = []
    for item in text.split(","):
        name, _, depth = item.partition(":")
        if name not in known:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
        chosen.append(replace(known[name], depth=positive(depth)) if depth else known[name])
    return chosen


def parse() -> Options:
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        prog="bench/compare",
        description="Measure Forebay, a peer, raw TCP and the raw disk in turns, on two cores.",
    )

    def option(
        name: str, metavar: str, default: object, what: str, kind: Callable[[str], object]
    ) -> None:
        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(name, metavar=metavar, default=default, help=what + shown, type=kind)

    every = ",".join(workload.name for workload in WORKLOADS)
    option("--forebay", "FILE", ROOT / "target/release/forebay", "the binary to measure", Path)
    option("--spdk", "DIR", None, "a built SPDK tree: the peer, and the client for both", Path)
    parser.add_argument(
        "--spdk-variant",
        action="append",
        metavar="NAME",
        help="try only this set-up, such as aio+posix; repeatable (default: the best of all)",
    )
    option("--cases", "LIST", ",".join(CASES), "where the data is cached", cases)
    option("--workloads", "LIST", every, "NAME, or NAME:DEPTH for another queue depth", workloads)
    option("--rounds", "N", 5, "turns for each contender and workload", positive)
    option("--seconds", "N", 5, "length of a turn", positive)
    parser.add_argument("--digests", action="store_true", help="use header and data digests")
    option("--size", "SIZE", "2GiB", "dataset for the drives and ram cases", size)
    option("--spill-size", "SIZE", "16GiB", "dataset for the spill case", size)
    option("--drives", "N", 4, "drive files for each target", positive)
    option("--target-cpu", "N", cpus[-1], "the CPU for targets", int)
    option("--client-cpu", "N", cpus[0], "the CPU for the client", int)
    option("--directory", "DIR", "/var/tmp", "where the drive files go", Path)
    parser.add_argument("--json", action="store_true", help="print every sample as JSON")

    options = Options(**vars(parser.parse_args()))
    if not options.forebay.is_file():
        parser.error(f"no {options.forebay}: run `cargo build --release`, or give --forebay")
    if len({options.target_cpu, options.client_cpu} & set(cpus)) < 2:
        parser.error(f"the target and the client each need a CPU of their own, from {cpus}")
    if options.spdk_variant and not options.spdk:
        parser.error("--spdk-variant needs --spdk")
    return replace(options, forebay=options.forebay.resolve())
