"""A job that must not notice what happens to the target."""

from harness.process import wait_until
from rig.context import Rig
from rig.disk import Disk
from rig.fixtures import EXPECTED
from rig.guest import Guest


class FileReader:
    """Compares a large file over and over in the guest, with no page cache to hide the target."""

    def __init__(self, guest: Guest, file: str, expected: str) -> None:
        self._guest = guest
        self._guest.sh(f"""
            rm -rf /run/reader; mkdir /run/reader; cd /run/reader; touch passes errors
            {{
              until [[ -e stop ]]; do
                dd if={file} iflag=direct bs=256k status=none |
                  cmp - {expected} || echo 'a pass failed'
                echo >>passes
              done
              touch stopped
            }} >errors 2>&1 &
        """)

    def passes(self) -> int:
        return int(self._guest.sh("wc -l </run/reader/passes"))

    def wait_for_a_whole_pass(self) -> None:
        goal = self.passes() + 2
        wait_until("the reader to make progress", lambda: self.passes() >= goal)

    def stop(self) -> str:
        """Returns the errors that it met."""
        return self._guest.sh("""
            cd /run/reader; touch stop
            timeout 120 sh -c 'until [ -e stopped ]; do sleep 0.2; done'
            cat errors
        """)


class TreeReader(FileReader):
    """Reads the tree's largest file."""

    def __init__(self, rig: Rig, disk: Disk) -> None:
        name = f"sizes/{max(rig.fixtures.sizes)}"
        super().__init__(rig.guest, f"{disk.directory}/{name}", f"{EXPECTED}/{name}")
