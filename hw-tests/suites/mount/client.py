"""The guest as a client, and a small dataset on the host that the checks can change."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.node import Node
from harness.process import wait_until
from rig import kernel_state
from rig.context import Rig, expect
from rig.guest import HOST

# Builtins only, as programs are slow to start.
TENDERS = """
    for it in /proc/[0-9]*; do
      if mapfile -d '' words 2>/dev/null <$it/cmdline && [[ ${words[1]-} == tend ]]; then
        echo $it
      fi
    done
"""
# A busy machine must not make a node look dead.
STEADY = "--keep-alive 120"
RESET = """
    set +e; cd /
    [[ -e /run/jobs ]] && kill $(</run/jobs); rm -f /run/jobs
    for it in $(findmnt -rno TARGET | grep ^/mnt/ | tac); do umount -il $it; done
    nvme disconnect-all; rm -rf /mnt/* /mnt/.[a-z]*
"""


class Client:
    def __init__(self, rig: Rig, node: Node, source: Path) -> None:
        self.rig, self.guest, self.node, self.source = rig, rig.guest, node, source
        # Its pages would otherwise come from the host at each start.
        self.forebay = "/run/forebay"
        self.guest.sh(f"cp {rig.fixtures.forebay} {self.forebay}")
        self.address = f"{HOST}:{node.port}"
        self.live = f"{self.address}/live"
        self.text = "first"
        (source / "file").write_text(self.text)
        self.version = self._dataset("add", "live", str(source))

    def _dataset(self, *words: str) -> str:
        self.node.command("dataset", *words)
        return str(
            json.loads(self.node.command("dataset", "versions", "live", "--json"))[0]["version"]
        )

    def publish(self, text: str) -> None:
        """Makes a new version of `live`, whose file holds this text."""
        (self.source / "file").write_text(text)
        self.text, self.version = text, self._dataset("refresh", "live")

    @contextmanager
    def check(self, behaviour: str) -> Iterator[None]:
        """A check that must itself leave nothing mounted or connected."""
        with self.rig.check(behaviour):
            try:
                yield
                self.expect_connections(0)
                expect(self.mounts(), [], "what is left mounted")
            except Exception:
                self.guest.attempt(RESET)
                raise

    def mount(self, arguments: str) -> str:
        return self.guest.sh(f"{self.forebay} mount {arguments}").strip()

    def umount(self, arguments: str) -> None:
        self.guest.sh(f"{self.forebay} umount {arguments}")

    def refused(self, arguments: str, status: int = 1) -> str:
        return self.guest.refused(f"{self.forebay} {arguments}", status)

    def connections(self, attribute: str) -> list[str]:
        return kernel_state.controllers(self.guest, attribute)

    def expect_connections(self, count: int) -> None:
        expect(self.connections("state"), ["live"] * count, "the connections")

    def wait_for_connections(self, count: int) -> None:
        wait_until(f"{count} connections", lambda: self.connections("state") == ["live"] * count)

    def tenders(self) -> list[str]:
        return self.guest.sh(TENDERS).split()

    def mounts(self) -> list[str]:
        return kernel_state.mounts(self.guest, "/mnt")

    def disk(self, directory: str) -> str:
        return self.guest.sh(f"findmnt -no SOURCE {directory}").strip()

    def readahead(self, directory: str) -> int:
        """In KiB."""
        return int(self.guest.sh(f"blockdev --getra {self.disk(directory)}")) // 2

    def read(self, directory: str) -> str:
        """The file of `live`, past the page cache, so that it takes a connection."""
        return self.guest.sh(f"dd if={directory}/file iflag=direct bs=4k status=none")

    def job(self, setup: str, prefix: str = "") -> str:
        """Starts a process that runs `setup` and then waits. Returns its ID."""
        return self.guest.sh(f"""
            rm -f /run/ready; mkfifo /run/ready
            {prefix} bash -ec '{setup}; echo yes >&9; exec sleep 999 9>&-' 9>/run/ready &>/run/job &
            echo $! | tee -a /run/jobs
            read -r </run/ready || {{ cat /run/job; false; }}
        """).strip()

    def end(self, job: str) -> None:
        self.guest.sh(f"kill {job}; while [[ -e /proc/{job} ]]; do sleep 0.05; done")
