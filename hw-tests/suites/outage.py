"""Readers wait through an outage of the origin, and then of the node, and see no error.

`FOREBAY_TEST_OUTAGE=600` makes each last ten minutes, with the host's settings as they come.
"""

import os
import signal
import time

from harness.process import wait_until
from rig.context import Rig, expect, require
from rig.disk import Disk
from rig.fixtures import EXPECTED
from rig.kernel_log import RECONNECTING

FULL_SECONDS = int(os.environ.get("FOREBAY_TEST_OUTAGE", "0"))
# The target holds a miss for 20 s. With one retry, a status that the host counted would reach
# the direct reader at about 41 s.
SHORT_SECONDS = 45
MAX_RETRIES = "/sys/module/nvme_core/parameters/max_retries"

MAPPED = (
    "import mmap, sys; file = open(sys.argv[1], 'rb');"
    "sys.stdout.buffer.write(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:])"
)
READERS = {
    "read": "cat",
    "direct": "dd iflag=direct bs=1M status=none <",
    "mmap": f'python3 -c "{MAPPED}"',
}


class Readers:
    """Each compares a large file once, in the background."""

    def __init__(self, rig: Rig, disk: Disk) -> None:
        self._guest = rig.guest
        name = f"sizes/{max(rig.fixtures.sizes)}"
        self._guest.sh("rm -rf /run/outage; mkdir /run/outage")
        for kind, command in READERS.items():
            self._guest.sh(f"""
                cd /run/outage
                {{
                  {command} {disk.directory}/{name} | cmp - {EXPECTED}/{name} || echo {kind} failed
                  touch {kind}.ended
                }} >{kind}.errors 2>&1 &
            """)

    def ended(self) -> int:
        return self._guest.sh("ls /run/outage").count(".ended")

    def finish(self) -> None:
        wait_until("the readers to end", lambda: self.ended() == len(READERS))
        expect(self._guest.sh("cat /run/outage/*.errors"), "", "the readers' errors")


def run(rig: Rig) -> None:
    # Linux retries no readahead. The page that a reader needs is then asked for by itself.
    rig.expected_warnings += [
        r"\(sct 0x3 / sc 0x0\)",
        r"I/O error, dev .* flags 0x[0-9a-f]*8....\b",
    ]
    node, meter = rig.serve()
    options = "--reconnect-delay 1 --ctrl-loss-tmo=-1 --keep-alive-tmo 15"
    disk = Disk(rig.guest, node, "tree", options)
    disk.mount()
    retries = rig.guest.sh(f"cat {MAX_RETRIES}").strip()
    seconds = FULL_SECONDS or SHORT_SECONDS

    with rig.check(f"readers wait {seconds} s for the origin, with no error and no reset"):
        rig.guest.sh(f"echo {retries if FULL_SECONDS else 1} >{MAX_RETRIES}")
        meter.is_down = True
        readers = Readers(rig, disk)
        time.sleep(seconds)
        expect(readers.ended(), 0, "readers that ended during the outage")
        require(
            node.dataset("tree")["cache"]["outage_seconds"],
            "the status shows no outage",
        )
        meter.is_down = False
        readers.finish()
        require("error recovery" not in rig.guest.sh("dmesg"), "the controller was reset")
    rig.guest.sh(f"echo {retries} >{MAX_RETRIES}")

    if FULL_SECONDS:
        rig.expected_warnings += RECONNECTING
        with rig.check(f"readers wait {seconds} s for the node, with no error"):
            rig.guest.sh(f"ls -l {disk.remount()}/sizes")
            node.stop(signal.SIGKILL)
            readers = Readers(rig, disk)
            time.sleep(seconds)
            expect(readers.ended(), 0, "readers that ended during the outage")
            node.start()
            readers.finish()
    disk.disconnect()
