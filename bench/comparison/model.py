"""What is measured, and what a measurement holds."""

from dataclasses import dataclass, field
from typing import Protocol

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Each run starts with this long a spell that is not counted.
WARM_UP_SECONDS = 1

CASES = {
    "drives": "cache on drive files, no RAM tier",
    "ram": "cache in memory",
    "spill": "cache on drive files, with more checksums than memory holds",
}


@dataclass(frozen=True)
class Workload:
    name: str
    pattern: str
    size: int
    depth: int

    @property
    def latency_bound(self) -> bool:
        return self.depth == 1


WORKLOADS = [
    Workload("seq-1m", "read", MIB, 8),
    Workload("seq-128k", "read", 128 * KIB, 32),
    Workload("rand-4k", "randread", 4 * KIB, 128),
    Workload("latency-4k", "randread", 4 * KIB, 1),
]


@dataclass
class Sample:
    iops: float
    p50_us: float
    p99_us: float
    # The target's CPU time for each second of the run.
    cpu: float = 0
    # The target's own count of its time at work, for each read. Polling in vain is left out.
    busy_us: float = 0
    # How much each of the target's own counters grew.
    counters: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Work:
    """What a target has done since it started."""

    busy_seconds: float
    reads: int

    def us_per_read(self, before: "Work") -> float:
        return (self.busy_seconds - before.busy_seconds) * 1e6 / max(self.reads - before.reads, 1)


class Contender(Protocol):
    """A server that is stopped except during its turn, so that no other run shares its core."""

    @property
    def name(self) -> str: ...

    def measure(self, workload: Workload, seconds: int) -> Sample: ...


@dataclass(frozen=True)
class Result:
    case: str
    dataset_bytes: int
    workload: Workload
    # By the contender's name, Forebay first.
    samples: dict[str, list[Sample]]
