"""A Forebay node inside the guest, where its devices are, and the kernel's disks on it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from harness.process import Failure, tail, wait_until
from rig.context import Rig, expect, require
from rig.disk import Disk
from rig.guest import Guest

PORT = 4420
ADMIN_PORT = 9420


@contextmanager
def loop_drive(guest: Guest) -> Iterator[str]:
    """A blank 64 MiB block device in memory, as an entry of `cache.drives`."""
    device = guest.sh("""
        modprobe loop; image=$(mktemp -p /run); truncate --size 64M "$image"
        losetup --find --show "$image"; rm "$image"
    """).strip()
    try:
        yield f'{{ path = "{device}" }}'
    finally:
        guest.sh(f"losetup --detach {device}")


class GuestNode:
    """As a context manager, it starts the node and then checks that it stops cleanly.

    `datasets` gives each name's directory. Each of `drives` is a TOML table, as in the config.
    The node listens for TCP on `tcp`, and for RDMA on `rdma` if that is given.
    """

    def __init__(
        self,
        rig: Rig,
        datasets: Mapping[str, str],
        *,
        tcp: str = "127.0.0.1",
        rdma: str | None = None,
        drives: Sequence[str] = (),
        memory: str = "160MiB",
        ram: str = "8MiB",
        home: str = "/run/node",
    ) -> None:
        self.guest = rig.guest
        self.forebay = str(rig.fixtures.forebay)
        self.home = home
        self.config = f"{home}/forebay.toml"
        self.addresses = {"tcp": tcp} | ({"rdma": rdma} if rdma else {})
        lines = [
            *(f'state_dir = "{home}/state"', f'memory = "{memory}"'),
            *("[cache]", f'ram = "{ram}"', f"drives = [{', '.join(drives)}]"),
            *("[listen]", f'admin = "127.0.0.1:{ADMIN_PORT}"'),
            *(f'{transport} = ["{self.endpoint(transport)}"]' for transport in self.addresses),
        ]
        for name, directory in datasets.items():
            lines += [f"[dataset.{name}]", f"source = {json.dumps(f'file://{directory}')}"]
        text = "\n".join(lines)
        self.guest.sh(f"rm -rf {home}; mkdir {home}; cat >{self.config} <<'END'\n{text}\nEND")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for dataset in self.status()["datasets"] if self.is_running() else []:
            self.guest.attempt(
                f"umount /mnt/{dataset['name']}; nvme disconnect -n {dataset['nqn']}"
            )
        status = self.stop()
        if kind is None:
            expect(status, 0, f"the node's exit status, after\n{tail(self.log())}\n")
            require("panicked" not in self.log(), tail(self.log()))

    def add_tcp_address(self, address: str) -> None:
        """From its next start, it listens there too."""
        self.guest.sh(f"""sed -i 's/^tcp = \\[/&"{address}:{PORT}", /' {self.config}""")

    def start(self) -> None:
        self.guest.sh(f"""
            cd {self.home}; rm -f pid status; : >out
            {{
              {self.forebay} serve --config {self.config} >out 2>>log & echo $! >pid
              set +e; wait $!; echo $? >status
            }} >/dev/null 2>&1 &
        """)
        wait_until("the node", lambda: "mount -t" in self.printed() or not self.is_running())
        if not self.is_running():
            raise Failure(f"the node did not start:\n{tail(self.log())}")

    def stop(self, signal: str = "TERM") -> int:
        """Returns the exit status as a shell gives it."""
        if self.is_running():
            self.guest.sh(f"kill -{signal} {self.pid}")
        wait_until("the node to stop", lambda: not self.is_running())
        return int(self.guest.sh(f"cat {self.home}/status"))

    def is_running(self) -> bool:
        return not self.guest.succeeds(f"test -s {self.home}/status")

    @property
    def pid(self) -> int:
        return int(self.guest.sh(f"cat {self.home}/pid"))

    def printed(self) -> str:
        return self.guest.sh(f"cat {self.home}/out")

    def log(self) -> str:
        return self.guest.sh(f"cat {self.home}/log")

    def status(self) -> Any:
        return self.guest.json(f"{self.forebay} status --json --config {self.config}")

    def metric(self, name: str, label: str = "") -> list[float]:
        """The value of each series of a Prometheus metric whose labels hold the text `label`."""
        page = self.guest.sh(f"busybox wget -qO- http://127.0.0.1:{ADMIN_PORT}/metrics")
        samples = [line.rpartition(" ") for line in page.splitlines()]
        return [float(v) for s, _, v in samples if s.split("{")[0] == name and label in s]

    def nqn(self, dataset: str) -> str:
        return str(next(d["nqn"] for d in self.status()["datasets"] if d["name"] == dataset))

    def endpoint(self, transport: str) -> str:
        address = self.addresses[transport]
        return f"[{address}]:{PORT}" if ":" in address else f"{address}:{PORT}"

    def address(self, transport: str) -> str:
        """nvme-cli's options for reaching it."""
        return f"--transport {transport} --traddr {self.addresses[transport]} --trsvcid {PORT}"

    def connect(self, dataset: str, transport: str, options: str = "") -> Disk:
        options = f"{self.address(transport)} {options}"
        return _Disk(self.guest, self.nqn(dataset), dataset, options)


class _Disk(Disk):
    def __init__(self, guest: Guest, nqn: str, dataset: str, options: str) -> None:
        self._connect(guest, nqn, dataset, options)
