"""A reader rides out a restart of the target, with the right bytes and no refetch."""

import signal

from harness.process import wait_until
from rig.context import Rig, expect, require
from rig.disk import Disk
from rig.fixtures import EXPECTED
from rig.kernel_log import RECONNECTING
from rig.reader import TreeReader


def run(rig: Rig) -> None:
    rig.expected_warnings += RECONNECTING
    for how, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)]:
        restart(rig, how, status)


def restart(rig: Rig, how: signal.Signals, status: int) -> None:
    # A node of its own, so that no earlier clean stop has saved anything for this one.
    node, meter = rig.serve()
    disk = Disk(rig.guest, node, "tree", "--reconnect-delay 1 --ctrl-loss-tmo=-1")
    diff = f"diff -r {EXPECTED} {disk.mount()}"
    rig.guest.sh(diff)
    if how == signal.SIGKILL:
        node.wait_until_written()
    fetched = meter.received

    with rig.check(f"a running reader resumes with the right bytes after {how.name}"):
        reader = TreeReader(rig, disk)
        reader.wait_for_a_whole_pass()
        stopped = node.stop(how)
        wait_until("the host to miss the target", lambda: disk.attribute("state") != "live")
        node.start()
        reader.wait_for_a_whole_pass()
        expect(reader.stop(), "", "the reader's errors")
        expect(stopped, status, "exit status")

    with rig.check(f"after {how.name} the whole tree is equal, with no listing and no refetch"):
        expect(node.dataset("tree")["nqn"], disk.nqn, "NQN")
        disk.remount()
        rig.guest.sh(diff)
        require(fetched >= sum(rig.fixtures.sizes), "the meter missed the first fetches")
        expect(meter.received - fetched, 0, "bytes from S3 since the restart")
    disk.disconnect()
