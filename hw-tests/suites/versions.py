"""Datasets change under a connected kernel: discovery events, old versions and forced removal."""

import json
import random
import signal
import tempfile
from hashlib import sha256
from pathlib import Path
from typing import Any

from harness.node import Node
from harness.process import wait_until
from rig.context import Rig, expect, expect_in, require
from rig.disk import Disk, address
from rig.guest import HW_TESTS
from rig.kernel_log import RECONNECTING

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
DISCOVERY_CHANGED = "NVME_AEN=0x70f002"
# What the host says once a version has been taken from under it.
FORCED = [
    r"Connect Invalid Data Parameter",
    r"failed to connect queue",
    r"Property Set error",
    r"no available path - failing I/O",
    r"I/O error",
    r"attempt to access beyond end of device",
    r"rw=\d+, sector=\d+, nr_sectors = \d+ limit=0",
    r"erofs",
]


class Discovery:
    """A persistent discovery controller in the guest, and the events that the kernel reports."""

    def __init__(self, rig: Rig, node: Node) -> None:
        self._guest = rig.guest
        self._listener = rig.guest.sh(
            f"'{HW_TESTS}/in-guest/uevents.py' >/run/uevents 2>&1 & echo $!"
        ).strip()
        wait_until("the listener", lambda: "listening" in rig.guest.sh("cat /run/uevents"))
        options = f"--nqn {DISCOVERY_NQN} --keep-alive-tmo 120"
        rig.guest.sh(f"nvme connect {address(node)} {options}")
        found = rig.guest.sh(f"grep -lx {DISCOVERY_NQN} /sys/class/nvme/*/subsysnqn")
        self._device = found.split("/")[4]
        self._where = address(node)
        self._changes = 0
        self._generation = self._log()["genctr"]

    def _log(self) -> Any:
        command = f"nvme discover {self._where} --device {self._device} --output-format json"
        return self._guest.json(command)

    def _events(self) -> int:
        return self._guest.sh("cat /run/uevents").count(DISCOVERY_CHANGED)

    def after_one_event(self) -> list[str]:
        """Waits for one more event, and returns the NQNs in the log, as udev's rule reads it."""
        self._changes += 1
        wait_until("the discovery event", lambda: self._events() >= self._changes, 60)
        log = self._log()
        expect(self._events(), self._changes, "events so far")
        expect(log["genctr"] - self._generation, self._changes, "the generation's growth")
        return [record["subnqn"] for record in log["records"]]

    def close(self) -> None:
        self._guest.sh(f"kill {self._listener}; nvme disconnect --device {self._device}")


def dataset(node: Node, *words: str) -> Any:
    return json.loads(node.command("dataset", *words, "--json"))


def run(rig: Rig) -> None:
    rig.expected_warnings += RECONNECTING
    with tempfile.TemporaryDirectory(dir=rig.fixtures.home) as source:
        change_under_a_host(rig, rig.serve()[0], Path(source))


def change_under_a_host(rig: Rig, node: Node, source: Path) -> None:
    guest, generator = rig.guest, random.Random(1)

    def write(*names: str) -> dict[str, str]:
        """Writes these files anew, and returns the digest of each file in the source."""
        for name in names:
            (source / name).write_bytes(generator.randbytes(300_000))
        return {path.name: sha256(path.read_bytes()).hexdigest() for path in source.iterdir()}

    def digests(directory: str) -> dict[str, str]:
        lines = guest.sh(f"cd {directory}; sha256sum *").splitlines()
        return {line.split()[1]: line.split()[0] for line in lines}

    before = write("same", "changed", "deleted")
    discovery = Discovery(rig, node)
    with rig.check("the kernel hears of an added dataset"):
        first = dataset(node, "add", "live", str(source))
        require(first["nqn"] in discovery.after_one_event(), "the log lacks the new dataset")
    old = Disk(guest, node, "live", "--reconnect-delay 1 --ctrl-loss-tmo=-1")
    expect(digests(old.mount()), before, "the files")

    with rig.check("the kernel hears of a new version, and not of an unchanged listing"):
        expect(dataset(node, "refresh", "live")["changed"], False, "changed")
        (source / "deleted").unlink()
        after = write("changed", "added")
        second = dataset(node, "refresh", "live")
        listed = [nqn for nqn in discovery.after_one_event() if ":live:" in nqn]
        expect(listed, [second["nqn"]], "the log's entries")

    new = Disk(guest, node, "live", "--reconnect-delay 1 --ctrl-loss-tmo=-1")
    new.directory += "-new"
    with rig.check("both versions are mounted at once, and each has its own bytes"):
        expect(digests(new.mount()), after, "the new version")
        expect(digests(old.remount()), before, "the old version")
        hosts = [len(version["hosts"]) for version in dataset(node, "versions", "live")]
        expect(hosts, [1, 1], "each version's hosts")

    with rig.check("the kernel hears of a removed dataset"):
        dataset(node, "remove", "sparse")
        require(":sparse:" not in str(discovery.after_one_event()), "the log still has it")
    discovery.close()

    with rig.check("the old version's mount rides out a restart"):
        node.wait_until_written()
        node.stop(signal.SIGKILL)
        node.start()
        expect(digests(old.remount()), before, "the old version")

    with rig.check("a mounted version goes only by force, and its readers fail and do not hang"):
        rig.expected_warnings += FORCED
        name = f"live@{first['version']}"
        expect_in("--force", node.refused("dataset", "remove", name, "--json"))
        expect(digests(old.remount()), before, "the old version")
        # A reader that has the file open, and has read none of it.
        holder = guest.sh(f"exec 3<{old.remount()}/same; sleep 600 <&3 &>/dev/null & echo $!")
        held = f"/proc/{holder.strip()}/fd/0"
        expect(dataset(node, "remove", name, "--force")["hosts"], 1, "hosts cut off")
        disk = f"/sys/block/{old.device.removeprefix('/dev/')}"
        wait_until("the kernel to drop the disk", lambda: not guest.succeeds(f"test -e {disk}"))
        read = guest.refused(f"timeout 60 head --bytes 1 {held}")
        guest.sh(f"kill {holder}")
        expect_in("Input/output error", read)
        guest.refused(f"timeout 60 cat {old.directory}/changed")
        wait_until("the node to hang up", lambda: "removed by force" in node.server.log())
        expect(digests(new.remount()), after, "the new version")
