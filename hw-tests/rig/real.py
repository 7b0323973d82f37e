"""Runs the checks of polled drives on this machine's own hardware, and erases those drives."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.process import unwind_on_sigterm
from rig import polled
from rig.context import Rig, Tally
from rig.fixtures import Fixtures
from rig.guest import Guest
from rig.polled_node import HOME, SOURCE


class ThisMachine(Guest):
    def __init__(self) -> None:
        self.kernel = os.uname().release

    def attempt(self, script: str) -> tuple[int, str, str]:
        # Files and not pipes, which a command left in the background would hold open.
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            status = subprocess.call(
                ["bash", "-O", "extglob", "-eo", "pipefail", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, "LC_ALL": "C.UTF-8", "AWS_EC2_METADATA_DISABLED": "true"},
            )
            output.seek(0)
            errors.seek(0)
            return status, output.read(), errors.read()


class OnlyTheBinary(Fixtures):
    def __init__(self, forebay: Path) -> None:
        self.forebay = forebay.resolve()


def pci_address(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", text):
        raise argparse.ArgumentTypeError("give it as `forebay drives list` does: 0000:5e:00.0")
    return text


def main() -> int:
    parser = argparse.ArgumentParser(prog="hw-tests/real", description=__doc__)
    add = parser.add_argument
    add("--forebay", type=Path, required=True, help="the binary to test")
    add("--pci", type=pci_address, action="append", required=True, help="a drive; two or more")
    add("--rdma", metavar="ADDRESS", help="an IP address of one of this machine's RDMA NICs")
    add("--erase", action="store_true", help="agree to lose all that the drives hold")
    arguments = parser.parse_args()
    if not arguments.erase:
        parser.error(f"this destroys all data on {', '.join(arguments.pci)}; add --erase to agree")
    if len(set(arguments.pci)) < max(2, len(arguments.pci)):
        parser.error("give two or more different drives")
    if os.geteuid() != 0:
        parser.error("run this as root")
    if not arguments.rdma:
        print("SKIPPED: the checks over RDMA, which need --rdma.")

    unwind_on_sigterm()
    tally = Tally()
    with tempfile.TemporaryDirectory() as home, tally.guard("between checks"):
        machine = ThisMachine()
        rig = Rig("polled", machine, OnlyTheBinary(arguments.forebay), Path(home) / "rig", tally)
        if arguments.rdma:
            machine.sh("modprobe -a rdma_ucm nvme-rdma")
        polled.prepare(rig, arguments.pci)
        polled.run(rig, arguments.pci, arguments.rdma)
        machine.sh(f"{rig.fixtures.forebay} drives unbind {' '.join(arguments.pci)}")
        machine.sh(f"rm -r {SOURCE} {HOME}")
    return tally.finish()


if __name__ == "__main__":
    sys.exit(main())
