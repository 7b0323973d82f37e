"""The kernel's multipath spreads a sharded dataset over nodes, and rides out their loss."""

import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.process import wait_until
from rig.cluster import BYTES, DATASET, FIO_JOB, SHARDS, Cluster, write_dataset
from rig.context import Rig, expect, require
from rig.guest import HOST
from rig.kernel_log import NO_PARTITION_TABLE, RECONNECTING
from rig.reader import FileReader

KERNEL = "6.1"
MOUNT = "/mnt/spread"
COPY = "/run/spread"
FOREBAY = "/run/forebay"
# A job that verifies ends after one pass, of 25 s, whatever `loops` says.
FIO_PASSES = 24
# What the host says of a node that has stopped without closing its connections.
SILENCE = [r"queue \d+: timeout", r"QID \d+ timeout", r"Property Set error"]


def hardware(_: Path) -> list[str]:
    """A boot of its own, with room for a copy of the dataset."""
    return ["--mem", "4096"]


def run(rig: Rig) -> None:
    rig.expected_warnings += RECONNECTING + SILENCE + NO_PARTITION_TABLE
    with tempfile.TemporaryDirectory(dir=rig.fixtures.home) as files:
        write_dataset(Path(files))
        cluster = Cluster(rig, Path(files))
        rig.guest.sh(f"cp -r {files} {COPY}; cp {rig.fixtures.forebay} {FOREBAY}; mkdir -p {MOUNT}")
    for name in "abc":
        cluster.start(name, "abc")
    check_spread(rig, cluster)
    check_losses(rig, cluster)
    check_members(rig, cluster)
    with rig.check("umount drops every path"):
        rig.guest.sh(f"{FOREBAY} umount {MOUNT}")
        expect(rig.guest.sh("ls /sys/class/nvme"), "", "the controllers")
    with rig.check("a new mount has a path to each of the four"):
        expect_four_paths(rig, cluster)


def expect_four_paths(rig: Rig, cluster: Cluster) -> None:
    """Mounts the dataset anew, and prints what that costs the guest."""

    def kernel_kib() -> int:
        rows = [it.split() for it in rig.guest.sh("cat /proc/meminfo").splitlines()]
        return sum(int(it[1]) for it in rows if it[0] in ("SUnreclaim:", "Percpu:", "VmallocUsed:"))

    before = kernel_kib()
    rig.guest.sh(f"{FOREBAY} mount {cluster.address('d')}/{DATASET} {MOUNT}")
    queues = list(map(int, rig.guest.sh("cat /sys/class/nvme/*/queue_count").split()))
    expect(len(queues), 4, "paths")
    print(f"     {sum(queues)} connections, and {kernel_kib() - before} KiB in the guest's kernel")
    rig.guest.sh(f"{FOREBAY} umount {MOUNT}")


def compare(rig: Rig) -> None:
    """With none of the files in the guest's page cache."""
    rig.guest.sh(f"""
        for it in {MOUNT}/huge {MOUNT}/fio; do dd if=$it iflag=nocache count=0 status=none; done
        diff -r {COPY} {MOUNT}
    """)


def check_spread(rig: Rig, cluster: Cluster) -> None:
    nodes = cluster.nodes.values()
    with rig.check("three nodes export one NQN, and discovery on one lists them all"):
        nqns = {node.dataset(DATASET)["nqn"] for node in nodes}
        expect(len(nqns), 1, "NQNs")
        log = rig.guest.json(f"nvme discover -t tcp -a {HOST} -s {cluster.nodes['c'].port} -o json")
        found = [f"{it['traddr']}:{it['trsvcid']}" for it in log["records"] if it["subnqn"] in nqns]
        expect(sorted(found), sorted(map(cluster.address, "abc")), "the addresses")

    with rig.check("one command mounts them, and diff -r passes with each byte fetched once"):
        # The process that it leaves to look after the paths must not keep the lock.
        command = f"{FOREBAY} mount {cluster.address('b')}/{DATASET} {MOUNT}"
        rig.guest.sh(f"flock /run/held {command}; flock --wait 60 /run/held true")
        expect(set(cluster.owners()), set("abc"), "the owners")
        compare(rig)
        fetched = cluster.origin.received / BYTES
        print(f"     fetched {fetched:.3f} times the dataset")
        require(1 <= fetched <= 1.1, f"they fetched {fetched:.3f} times the dataset")

    with rig.check("each caches a third, so 2.5 times one node's drive is warm on a second pass"):
        for node in nodes:
            node.wait_until_written()
        thirds = [round(3 * node.dataset(DATASET)["cached_bytes"] / BYTES, 2) for node in nodes]
        print(f"     cached {thirds} times a third")
        require(all(0.8 <= it <= 1.2 for it in thirds), f"they hold {thirds} times a third")
        before, reads = cluster.origin.received, list(map(cluster.reads, "abc"))
        compare(rig)
        expect(cluster.origin.received - before, 0, "bytes from S3")
        require(all(map(int.__gt__, map(cluster.reads, "abc"), reads)), "a node was not read")


@contextmanager
def under_load(rig: Rig) -> Iterator[FileReader]:
    """fio and cmp both check every byte that they read. Prints the longest wait of fio's."""
    reader = FileReader(rig.guest, f"{MOUNT}/fio", f"{COPY}/fio")
    rig.guest.sh(f"""
        cd /run; rm -f fio.*
        fio {FIO_JOB} --readonly --direct=1 --ioengine=libaio --iodepth=4 --rw=randread \\
          --rate_iops=40 --filename={MOUNT}/fio --output-format=json --output=fio.json \\
          {"--name=pass --stonewall " * FIO_PASSES} &>fio.errors &
        echo $! >fio.pid
    """)
    try:
        reader.wait_for_a_whole_pass()
        yield reader
    finally:
        errors = reader.stop()
        rig.guest.sh("pid=$(</run/fio.pid); kill -INT $pid; tail --pid $pid -s 0.1 -f /dev/null")
    expect(errors, "", "the reader's errors")
    report = rig.guest.sh("cat /run/fio.json")
    jobs = json.loads(report[report.index("{") :])["jobs"]
    expect({job["error"] for job in jobs}, {0}, "fio's errors")
    require(jobs[0]["read"]["io_bytes"], "fio read nothing")
    longest = max(job["read"]["lat_ns"]["max"] for job in jobs)
    print(f"     the longest read took {longest / 1e9:.2f} s")


def check_losses(rig: Rig, cluster: Cluster) -> None:
    owners, victim = cluster.owners(), cluster.nodes["a"]

    def wait_for_return(name: str) -> None:
        wait_until(f"{name} to get its shards back", lambda: cluster.owners() == owners)
        reads = cluster.reads(name)
        wait_until(f"reads to go to {name}", lambda: cluster.reads(name) > reads)

    with (
        rig.check("readers ride out a killed node, whose shards then return"),
        under_load(rig) as it,
    ):
        victim.stop(signal.SIGKILL)
        it.wait_for_a_whole_pass()
        victim.start()
        wait_for_return("a")

    with rig.check("readers ride out a node that falls silent"), under_load(rig) as it:
        victim.server.pause()
        try:
            it.wait_for_a_whole_pass()
        finally:
            victim.server.resume()
        wait_for_return("a")

    with rig.check("a rolling restart moves the host off each node first"), under_load(rig):
        for name, node in cluster.nodes.items():
            node.command("drain")
            require(name not in cluster.owners(), f"{name} is drained, and still optimized")
            expect(node.stop(), 0, "exit status")
            node.start()
            wait_for_return(name)


def check_members(rig: Rig, cluster: Cluster) -> None:
    before = cluster.owners()
    with rig.check("nodes whose member lists disagree serve the right bytes"):
        cluster.start("d", "abcd")
        cluster.tell("a", "ab")
        cluster.tell("b", "abcd")
        wait_until("shards with no owner and with two", lambda: is_muddled(cluster.owners()))
        compare(rig)

    with rig.check("a fourth node takes a quarter of the shards, with no restart or remount"):
        for name in "ac":
            cluster.tell(name, "abcd")
        after = cluster.wait_for_owners("abcd")
        expect(after.count("d"), SHARDS // 4, "its shards")
        others = sum(new not in (old, "d") for old, new in zip(before, after, strict=True))
        print(f"     {others} other shards moved")
        require(others <= SHARDS // 8, f"{others} other shards moved")
        reads = cluster.reads("d")
        compare(rig)
        require(cluster.reads("d") > reads, "it was not read")


def is_muddled(owners: list[str]) -> bool:
    return {0, 2} <= set(map(len, owners))
