"""A booted guest that runs shell commands on request, through `in-guest/agent`."""

import json
import select
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.process import Failure, Server, tail

HW_TESTS = Path(__file__).resolve().parent.parent

# The host's loopback, as the guest sees it.
HOST = "10.0.2.2"
AS_USER = "setpriv --reuid 65534 --regid 65534 --clear-groups env -C /tmp HOME=/tmp"
LITTLE_MEMLOCK = "prlimit --memlock=8388608 setpriv --bounding-set -ipc_lock"

# Far above what they take, so that only a hang reaches these limits.
BOOT_SECONDS = 300
COMMAND_SECONDS = 600
LIFE_SECONDS = 3600


def emulator_crashed(home: Path) -> bool:
    """Whether QEMU itself, and not what ran in it, ended the guest that had this directory."""
    log = home / "guest.log"
    return log.exists() and b"guest: QEMU crashed" in log.read_bytes()


def panicked_booting(home: Path) -> bool:
    """Whether the kernel died before any test could run, as it may when it patches its own code
    while another emulated CPU runs it."""
    console = home / "console.log"
    has_panicked = console.exists() and b"Kernel panic" in console.read_bytes()
    return has_panicked and not (home / "booted").exists()


class Guest:
    def __init__(self, kernel: str, home: Path, options: list[str]) -> None:
        self.kernel = kernel
        self._console = home / "console.log"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [
                *(str(HW_TESTS / "guest"), "--kernel", kernel, "--timeout", str(LIFE_SECONDS)),
                *("--console", str(self._console), *options, "--"),
                *(str(HW_TESTS / "in-guest/agent"), HOST, str(listener.getsockname()[1])),
            ]
            self._qemu = Server(command, home / "guest.log")
            self._qemu.wait_until(
                "boot", lambda: bool(select.select([listener], [], [], 0)[0]), BOOT_SECONDS
            )
            with listener.accept()[0] as agent:
                agent.settimeout(COMMAND_SECONDS)
                self._agent = agent.makefile("rwb")
        (home / "booted").touch()

    def close(self) -> None:
        with suppress(OSError):
            self._agent.close()
        self._qemu.stop()

    def attempt(self, script: str) -> tuple[int, str, str]:
        """Runs bash as root until a command fails. Returns the status, output and errors."""
        try:
            self._agent.write(script.encode() + b"\0")
            self._agent.flush()
            status, *sizes = map(int, self._agent.readline().split())
            output, errors = (self._agent.read(size).decode(errors="replace") for size in sizes)
        except (OSError, ValueError) as error:
            console = tail(self._console.read_text(errors="replace"))
            raise Failure(f"the guest did not finish `{script}`: {error}\n{console}") from error
        return status, output, errors

    def succeeds(self, script: str) -> bool:
        return self.attempt(script)[0] == 0

    def sh(self, script: str) -> str:
        """Runs a script that must succeed, and returns its output."""
        status, output, errors = self.attempt(script)
        if status != 0:
            raise Failure(f"`{script}` exited with {status}:\n{tail(output + errors)}")
        return output

    def refused(self, script: str, status: int = 1) -> str:
        """Runs a script that must fail with `status`, and returns all that it printed."""
        actual, output, errors = self.attempt(script)
        if actual != status:
            raise Failure(f"`{script}` exited with {actual}, not {status}:\n{output}{errors}")
        return output + errors

    def json(self, script: str) -> Any:
        return json.loads(self.sh(script))
