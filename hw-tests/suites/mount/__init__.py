"""`forebay mount`, `forebay umount` and their helpers for fstab."""

import tempfile
from pathlib import Path

from rig.context import Rig
from rig.kernel_log import DISCONNECTING, RECONNECTING, SCAN_CUT_SHORT
from suites.mount import basics, follow, fstab, keys, layouts, paths, sharing, tending
from suites.mount.client import Client

KERNEL = "6.12"


def hardware(_: Path) -> list[str]:
    """A boot of its own, since it unloads the kernel's NVMe modules."""
    return []


def run(rig: Rig) -> None:
    rig.expected_warnings += RECONNECTING + DISCONNECTING + SCAN_CUT_SHORT
    node, origin = rig.serve()
    with tempfile.TemporaryDirectory(dir=rig.fixtures.home) as source:
        client = Client(rig, node, Path(source))
        basics.run(client, origin)
        sharing.run(client)
        follow.run(client)
        fstab.run(client)
        tending.run(client)
        keys.run(client)
        layouts.run(client)
        paths.run(client)
