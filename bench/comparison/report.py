"""Medians, spread and ratios, as tables or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import median

from comparison.model import CASES, MIB, Result, Sample, Workload


@dataclass(frozen=True)
class Figure:
    metric: str
    contender: str
    median: float
    least: float
    most: float
    # Forebay's speed over this contender's, so that above 1 always means that Forebay is faster.
    forebay_ratio: float
    cpu: float
    cpu_us_per_read: float
    busy_us_per_read: float


def metrics(workload: Workload, sample: Sample) -> dict[str, float]:
    if workload.latency_bound:
        return {"p50 us": sample.p50_us, "p99 us": sample.p99_us}
    if workload.pattern == "read":
        return {"MiB/s": sample.iops * workload.size / MIB}
    return {"IOPS": sample.iops}


def figures(result: Result) -> Iterator[Figure]:
    ours = next(iter(result.samples.values()))
    for metric in metrics(result.workload, ours[0]):
        bases = [metrics(result.workload, sample)[metric] for sample in ours]
        for name, samples in result.samples.items():
            values = [metrics(result.workload, sample)[metric] for sample in samples]
            middle = median(values)
            # Round by round: two medians may come from moments when the machine's speed differed.
            pairs = (values, bases) if result.workload.latency_bound else (bases, values)
            ratio = median(above / below for above, below in zip(*pairs, strict=True))
            cpu = median(sample.cpu for sample in samples)
            cost = median(sample.cpu * 1e6 / sample.iops for sample in samples)
            busy = median(sample.busy_us for sample in samples)
            yield Figure(metric, name, middle, min(values), max(values), ratio, cpu, cost, busy)


def checksum_reads(result: Result) -> int:
    ours = next(iter(result.samples.values()))
    return sum(sample.counters["checksum_reads"] for sample in ours)


def rows(result: Result) -> Iterator[list[str]]:
    for figure in figures(result):
        ours = figure.contender == next(iter(result.samples))
        digits = 1 if result.workload.latency_bound else 0
        yield [
            f"{result.workload.name}:{result.workload.depth} {figure.metric}" if ours else "",
            figure.contender,
            f"{figure.median:,.{digits}f}",
            f"{figure.least:,.{digits}f} to {figure.most:,.{digits}f}",
            f"{(figure.most - figure.least) / figure.median:.0%}",
            "" if ours else f"{figure.forebay_ratio:.2f}",
            f"{figure.cpu:.0%}",
            f"{figure.cpu_us_per_read:,.1f}",
            f"{figure.busy_us_per_read:,.2f}" if figure.busy_us_per_read else "",
            f"{checksum_reads(result):,}" if ours else "",
        ]


def table(results: list[Result]) -> str:
    """One case, in Markdown."""
    heads = ["Workload", "Target", "Median", "Range", "Spread", "Ratio", "CPU", "CPU us/read"]
    heads += ["Busy us/read", "Checksum reads"]
    cells = [heads, *(row for result in results for row in rows(result))]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    first = results[0]
    lines = [f"{first.case}: {CASES[first.case]}, {first.dataset_bytes // MIB:,} MiB of data", ""]
    for row in cells:
        padded = (f"{cell:{'<' if n < 2 else '>'}{widths[n]}}" for n, cell in enumerate(row))
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines) + "\n"


def as_json(conditions: dict[str, object], results: list[Result]) -> str:
    listed = [
        {**asdict(result), "figures": [asdict(figure) for figure in figures(result)]}
        for result in results
    ]
    return json.dumps({"conditions": conditions, "results": listed}, indent=2)
