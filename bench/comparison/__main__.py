"""Sets up each case and gives the contenders their turns."""

import os
import platform
import re
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from comparison import report, spdk
from comparison.ceiling import Ceiling
from comparison.clients import Client, ForebayBench, SpdkPerf, spdk_program
from comparison.disk import Disk
from comparison.forebay import Forebay
from comparison.model import Contender, Result, Sample, Workload
from comparison.options import Options, parse
from harness.process import Failure, run, unwind_on_sigterm

# The length and number of the runs that choose the peer's best set-up for a workload.
TRIAL_SECONDS = 2
TRIAL_ROUNDS = 3


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def take_turns(
    contenders: Sequence[Contender], workload: Workload, rounds: int, seconds: int
) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {contender.name: [] for contender in contenders}
    for number in range(rounds):
        # Reversing the order each round evens out drift in the machine.
        for contender in reversed(contenders) if number % 2 else contenders:
            sample = contender.measure(workload, seconds)
            if sample.iops == 0:
                raise Failure(f"{contender.name} completed no read in {workload.name}")
            samples[contender.name].append(sample)
            figures = report.metrics(workload, sample).items()
            shown = ", ".join(f"{value:,.1f} {metric}" for metric, value in figures)
            progress(f"  {contender.name}: {shown}")
    return samples


def best(peers: list[spdk.Spdk], workload: Workload, options: Options) -> list[spdk.Spdk]:
    """The fastest set-up, if there is a peer. Its trials do not count towards its result."""
    if len(peers) < 2:
        return peers
    progress(f"{workload.name}: choosing the peer's set-up")
    rounds, seconds = min(TRIAL_ROUNDS, options.rounds), min(TRIAL_SECONDS, options.seconds)
    trials = take_turns(peers, workload, rounds, seconds)
    return [max(peers, key=lambda peer: sum(sample.iops for sample in trials[peer.name]))]


def run_case(case: str, options: Options, client: Client) -> list[Result]:
    size = options.spill_size if case == "spill" else options.size
    variants = spdk.variants(case, options) if options.spdk else []
    with ExitStack() as cleanup:
        directory = tempfile.TemporaryDirectory(prefix="forebay-bench-", dir=options.directory)
        home = Path(cleanup.enter_context(directory)).resolve()
        progress(f"{case}: warming Forebay")
        forebay = Forebay(options, case, size, client, home)
        cleanup.callback(forebay.server.stop, signal.SIGKILL)
        forebay.warm()
        ceiling = Ceiling(options, home)
        cleanup.callback(ceiling.server.stop)
        limits: list[Contender] = [ceiling]
        if case == "drives":
            limits.append(Disk(options, forebay.drives, size, home))
        peers = []
        if options.spdk:
            progress(f"{case}: preparing SPDK")
            drives = [] if case == "ram" else spdk.write_drives(home, options.drives, size)
            for variant in variants:
                peers.append(spdk.Spdk(options.spdk, options, variant, drives, size, home))
                cleanup.callback(peers[-1].server.stop)

        results = []
        for workload in options.workloads:
            contenders: list[Contender] = [forebay, *best(peers, workload, options), *limits]
            progress(f"{workload.name}: measuring")
            samples = take_turns(contenders, workload, options.rounds, options.seconds)
            results.append(Result(case, size, workload, samples))
    if case == "spill" and not any(map(report.checksum_reads, results)):
        raise Failure("Forebay read no checksums from its drives: raise --spill-size or --seconds")
    return results


def conditions(options: Options, client: Client) -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found: dict[str, object] = {
        "forebay": run([options.forebay, "--version"]).strip(),
        "client": client.name,
        "machine": f"{model[1] if model else platform.machine()}, Linux {platform.release()}",
        "load": round(os.getloadavg()[0], 2),
        "cpus": f"target on {options.target_cpu}, client on {options.client_cpu}",
        "turns": f"{options.rounds} of {options.seconds} s",
        "drives": f"{options.drives} files in {options.directory}",
        "digests": "on" if options.digests else "off",
    }
    if options.spdk:
        found["peer"] = run([*spdk_program(options.spdk, "nvmf_tgt"), "--version"]).strip()
    return found


def main() -> None:
    options = parse()
    unwind_on_sigterm()
    client: Client = SpdkPerf(options.spdk, options) if options.spdk else ForebayBench(options)
    found = conditions(options, client)
    if not options.json:
        print(*(f"{key}: {value}" for key, value in found.items()), sep="\n")
        print("Ratio is Forebay's speed over that row's: above 1, Forebay is faster.\n")
    results = []
    for case in options.cases:
        measured = run_case(case, options, client)
        results += measured
        if not options.json:
            print(report.table(measured), flush=True)
    if options.json:
        print(report.as_json(found, results))


try:
    main()
except (Failure, OSError) as failure:
    sys.exit(f"bench/compare: {failure}")
