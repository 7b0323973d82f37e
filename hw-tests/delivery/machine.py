"""A whole machine in QEMU, with systemd, that is reached over SSH."""

import json
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

from delivery.site import STORE, Site
from harness.process import Failure, Server, free_port, tail, wait_until
from rig.guest import COMMAND_SECONDS, Guest

# Kernel arguments that skip what a slow emulator fails or is slow at, and ask no time server.
EMULATED = (
    "no_timer_check tsc=reliable cryptomgr.notests mitigations=off norandmaps nokaslr nowatchdog "
    "init_on_alloc=0 audit=0 lsm=capability systemd.default_timeout_start_sec=600 "
    "systemd.mask=systemd-timesyncd.service"
)
BOOT_SECONDS = 1200
CONFIG = "/etc/forebay/forebay.toml"


def nvme(images: list[Path]) -> list[str]:
    """QEMU's options for drives at 0000:01:00.0 and on, each with its file's stem as its serial."""
    options = []
    for n, image in enumerate(images, 1):
        options += ["-drive", f"if=none,id=drive{n},format=raw,cache=unsafe,file={image}"]
        options += ["-device", f"pcie-root-port,id=port{n},chassis={n},addr={0x10 + n:x}"]
        options += ["-device", f"nvme,bus=port{n},drive=drive{n},serial={image.stem}"]
    return options


class Machine(Guest):
    def __init__(self, site: Site, home: Path, options: list[str]) -> None:
        """It can reach the store, through a meter, and nothing else."""
        self.home = home
        self.key = site.key
        self.meter = site.meter()
        self.port = free_port()
        self._ssh_port = free_port()
        self._console = home / "console.log"
        network = ["user,id=net,ipv6=off,restrict=on"]
        for port, inside in [(self._ssh_port, 22), (self.port, 4420)]:
            network.append(f"hostfwd=tcp:127.0.0.1:{port}-:{inside}")
        network.append(f"guestfwd=tcp:{STORE}-cmd:socat -b65536 - TCP:127.0.0.1:{self.meter.port}")
        # One CPU, since the emulator can crash with more.
        self._command = (
            f"""
            qemu-system-x86_64 -nodefaults -no-user-config -no-reboot -display none -smp 1 -m 2048
            -machine q35,sata=off,smbus=off -accel tcg -cpu max,erms=off,fsrm=off,la57=off
            -device intel-iommu,intremap=on,aw-bits=48 -device virtio-rng-pci
            -device virtio-net-pci,netdev=net,romfile=
            -chardev file,id=console,append=on,path={self._console} -serial chardev:console
        """.split()
            + ["-netdev", ",".join(network), *options]
        )
        self.power_on([])

    def power_on(self, options: list[str]) -> None:
        self._qemu = Server([*self._command, *options], self.home / "qemu.log")

    def _ssh(self, *words: str) -> list[str]:
        """The host key of the first connection is the only one that later ones accept."""
        settings = [
            *("BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "LogLevel=error"),
            *(f"UserKnownHostsFile={self.home}/known_hosts", "StrictHostKeyChecking=accept-new"),
            *(f"ControlPath={self.home}/ssh", "ControlMaster=auto", "ControlPersist=10m"),
            *("KexAlgorithms=curve25519-sha256", "ConnectTimeout=60"),
        ]
        login = ["-F", "none", "-i", str(self.key), "-p", str(self._ssh_port), "root@127.0.0.1"]
        return ["ssh", *(f"-o{setting}" for setting in settings), *login, *words]

    def attempt(self, script: str) -> tuple[int, str, str]:
        prelude = "set -eo pipefail; shopt -s extglob; export AWS_EC2_METADATA_DISABLED=true\n"
        result = subprocess.run(
            self._ssh(prelude + script),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=COMMAND_SECONDS,
        )
        return result.returncode, result.stdout, result.stderr

    def wait_for_boot(self) -> None:
        """Fails if a unit did."""
        try:
            self._qemu.wait_until("boot", self._lets_in, BOOT_SECONDS)
        except Failure as failure:
            console = tail(self._console.read_text(errors="replace"))
            raise Failure(f"{failure}\n{self.attempt('true')[2]}{console}") from failure
        self.sh("""
            systemctl is-system-running --wait ||
              { journalctl --boot --priority warning | tail -15; systemctl --failed; false; }
        """)

    def _lets_in(self) -> bool:
        # Each attempt takes CPU from the boot.
        time.sleep(2)
        return self.succeeds("true")

    def reboot(self, options: list[str]) -> None:
        """Starts it again with more devices."""
        self.attempt("systemctl reboot")
        wait_until("the machine to stop", self._has_stopped, BOOT_SECONDS)
        self.power_on(options)

    def _has_stopped(self) -> bool:
        try:
            self._qemu.must_be_running()
        except Failure:
            return True
        return False

    def write(self, path: str, text: str) -> None:
        self.sh(f"printf %s {shlex.quote(text)} >{path}")

    def service(self, name: str) -> str:
        """A property of forebay.service."""
        return self.sh(f"systemctl show --value --property {name} forebay").strip()

    def log(self) -> str:
        return self.sh("journalctl --sync; journalctl --boot --unit forebay --output cat")

    def status(self) -> Any:
        return json.loads(self.sh(f"forebay status --json --config {CONFIG}"))

    def wait_until_served(self) -> Any:
        """Returns the status of a node that is ready, and whose cache is all on its drives."""
        statuses = []

        def is_settled() -> bool:
            statuses.append(self.status())
            return bool(statuses[-1]["ready"] and statuses[-1]["cache"]["pending_bytes"] == 0)

        wait_until("the node to settle", is_settled)
        return statuses[-1]

    def close(self) -> None:
        self._qemu.stop()
        self.meter.close()
