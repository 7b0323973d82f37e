"""The disk alone as a contender: fio on Forebay's own drive files, with no network."""

import json
from pathlib import Path

from comparison.model import WARM_UP_SECONDS, Sample, Workload
from comparison.options import Options
from harness.process import Server, pinned, run


class Disk:
    name = "raw disk"

    def __init__(self, options: Options, drives: list[Path], size: int, home: Path) -> None:
        self._command = [
            *(*pinned(options.target_cpu), "fio", "--name=disk", "--output-format=json"),
            *("--readonly", "--direct=1", "--ioengine=io_uring", "--norandommap", "--time_based"),
            # Only the part of each file that is in use: unwritten blocks are read without the disk.
            *(f"--filename={':'.join(map(str, drives))}", f"--filesize={size // len(drives)}"),
        ]
        self._spin = [*pinned(options.client_cpu), "sh", "-c", "while :; do :; done"]
        self._log = home / "spin.log"

    def measure(self, workload: Workload, seconds: int) -> Sample:
        shape = [f"--rw={workload.pattern}", f"--bs={workload.size}", f"--iodepth={workload.depth}"]
        shape += [f"--iodepth_batch_submit={max(workload.depth // 4, 1)}"]
        shape += [f"--iodepth_batch_complete_max={workload.depth}"]
        timing = ["--lat_percentiles=1", f"--ramp_time={WARM_UP_SECONDS}", f"--runtime={seconds}"]
        # In place of the client, which polls. A hypervisor may emulate the disk on an idle CPU.
        spinner = Server(self._spin, self._log)
        try:
            job = json.loads(run([*self._command, *shape, *timing]))["jobs"][0]
        finally:
            spinner.stop()
        nanos = job["read"]["lat_ns"]["percentile"]
        p50, p99 = nanos["50.000000"] / 1000, nanos["99.000000"] / 1000
        return Sample(job["read"]["iops"], p50, p99, (job["usr_cpu"] + job["sys_cpu"]) / 100)
