"""Reads small files and one large model from a slow origin, by each path in turn."""

import argparse
import json
import shlex
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from harness.arguments import positive
from harness.process import Failure, run, unwind_on_sigterm
from training import paths
from training.paths import MIB, Cache, Origin

# The least that Forebay's warm rate for small files should be, over that of direct GETs.
TARGET = 10
# One GET is much like the next, so a few tell their rate.
GETS_PER_READER = 50


@dataclass(frozen=True)
class Result:
    workload: str
    readers: int
    path: str
    state: str
    rate: float
    unit: str
    fetched_bytes: int


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/train",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    release = Path(__file__).resolve().parents[2] / "target/release/forebay"
    add("--forebay", type=Path, default=release, help="the binary to measure")
    add("--rclone", type=Path, help="an rclone binary to compare with; it needs FUSE")
    add("--rclone-flags", type=shlex.split, default=[], help="more flags for `rclone mount`")
    add("--delay-ms", type=positive, default=30, help="the origin's wait before each reply")
    add("--files", type=positive, default=960, help="small files of 323 kB, at least 48")
    add("--model-mib", type=positive, default=512, help="the size of the model")
    add("--readers", type=positive, nargs="+", default=[8, 32], help="for the small files")
    add("--rounds", type=positive, default=3, help="warm passes, of which the median counts")
    add("--dir", type=Path, default=Path("/var/tmp"), help="where the data and the caches go")
    add("--json", action="store_true", help="print the results as JSON")
    options = parser.parse_args()
    if options.files < 48 or options.files % 24:
        parser.error("--files takes a multiple of the batch, which is 24, from 48 up")
    return options


def measure(options: argparse.Namespace, origin: Origin, name: str, cache: Cache) -> list[Result]:
    def bench(*words: object) -> Any:
        return json.loads(run([options.forebay, "bench", *map(str, words), "--json"]))

    def small(readers: int, rounds: int) -> float:
        job = ["--shape", "retinanet", "--unpaced", "--readers", readers, "--epochs", rounds]
        epochs = bench("train", f"{cache.prefix}/small", *job)["epochs"]
        return float(statistics.median(epoch["samples_per_second"] for epoch in epochs))

    def model(readers: int, rounds: int) -> float:
        load = ["model", f"{cache.prefix}/model", "--readers", readers, "--seed"]
        rates = [bench(*load, seed)["bytes_per_second"] for seed in range(rounds)]
        return float(statistics.median(rates)) / MIB

    results = []
    for workload, read, unit, counts in [
        ("small files", small, "files/s", options.readers),
        ("model", model, "MiB/s", [8]),
    ]:
        for state, readers in [("cold", max(counts)), *(("warm", count) for count in counts)]:
            print(f"{name}: {workload}, {state}, {readers} readers", file=sys.stderr)
            before = origin.sent()
            rate = read(readers, 1 if state == "cold" else options.rounds)
            if state == "cold":
                cache.settle()
            fetched = origin.sent() - before
            if state == "cold" and not fetched:
                raise Failure(f"{name} fetched nothing, so it was not cold")
            results.append(Result(workload, readers, name, state, rate, unit, fetched))
    return results


def measure_all(options: argparse.Namespace, home: Path) -> Iterator[Result]:
    data = home / "data"
    generate = [options.forebay, "bench", "train", "--shape", "retinanet", "--generate"]
    run([*generate, str(options.files), data / "small"])
    run([*generate, "1", "--file-size", f"{options.model_mib}MiB", data / "model"])
    size = sum(path.stat().st_size for path in data.rglob("*"))
    with closing(Origin(data, options.delay_ms / 1000, home / "origin.log")) as origin:
        for readers in options.readers:
            before = origin.sent()
            rate = origin.direct("small", readers, GETS_PER_READER)
            fetched = origin.sent() - before
            yield Result("small files", readers, "direct GETs", "-", rate, "files/s", fetched)
        work = home / "cache"
        caches = {
            "forebay, drives": paths.forebay(options.forebay, origin, work, size, ram=False),
            "forebay, RAM": paths.forebay(options.forebay, origin, work, size, ram=True),
        }
        if options.rclone:
            caches["rclone"] = paths.rclone(options.rclone, origin, work, options.rclone_flags)
        for name, starting in caches.items():
            with starting as cache:
                results = measure(options, origin, name, cache)
            shutil.rmtree(work)
            yield from results


def table(results: list[Result]) -> str:
    direct = {it.readers: it.rate for it in results if it.path == "direct GETs"}
    rows = [["Workload", "Readers", "State", "Path", "Rate", "Fetched", "Over direct"]]
    for it in sorted(results, key=lambda it: (it.workload, it.readers, it.state)):
        ratio = ""
        if it.workload == "small files":
            times = it.rate / direct[it.readers]
            ratio = f"{times:.1f}x"
            if it.state == "warm" and it.path.startswith("forebay"):
                ratio += f" ({'meets' if times >= TARGET else 'misses'} {TARGET}x)"
        figures = [f"{it.rate:.0f} {it.unit}", f"{it.fetched_bytes / MIB:.0f} MiB", ratio]
        rows.append([it.workload, str(it.readers), it.state, it.path, *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def main() -> int:
    options = parse_arguments()
    unwind_on_sigterm()
    try:
        binaries = filter(None, [options.forebay, options.rclone])
        versions = [run([binary, "--version"]).splitlines()[0] for binary in binaries]
        with tempfile.TemporaryDirectory(prefix="forebay-train-", dir=options.dir) as home:
            results = list(measure_all(options, Path(home).resolve()))
    except (Failure, OSError) as failure:
        print(f"bench/train: {failure}", file=sys.stderr)
        return 1
    if options.json:
        setup = {"versions": versions, "delay_ms": options.delay_ms}
        print(json.dumps({**setup, "results": list(map(asdict, results))}, indent=2))
    else:
        print(f"{', '.join(versions)}; the origin waits {options.delay_ms} ms\n\n{table(results)}")
    return 0


sys.exit(main())
