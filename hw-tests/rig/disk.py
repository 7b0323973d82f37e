"""A dataset as the guest's kernel sees it: a controller and a block device."""

from harness.node import Node
from harness.process import wait_until
from rig.guest import HOST, Guest
from rig.meter import Meter

# On a busy machine an emulated guest can stand still for longer than the default 5 s. A suite that
# tests keep-alives names a time of its own.
KEEP_ALIVE_SECONDS = 30


def address(node: Node | Meter) -> str:
    """nvme-cli's options for reaching a node on the host, or a relay to one."""
    return f"--transport tcp --traddr {HOST} --trsvcid {node.port}"


class Disk:
    def __init__(
        self, guest: Guest, node: Node, dataset: str, options: str = "", via: Meter | None = None
    ) -> None:
        nqn = node.dataset(dataset)["nqn"]
        self._connect(guest, nqn, dataset, f"{address(via or node)} {options}")

    def _connect(self, guest: Guest, nqn: str, dataset: str, options: str) -> None:
        self._guest = guest
        self.nqn = nqn
        self.directory = f"/mnt/{dataset}"
        guest.sh(f"nvme connect --nqn {nqn} --keep-alive-tmo {KEEP_ALIVE_SECONDS} {options}")
        self.controller = self._find("/sys/class/nvme/*/subsysnqn", field=5)
        self.device = self._find("/sys/block/nvme+([0-9])n1/device/subsysnqn", field=4)

    def _find(self, pattern: str, field: int) -> str:
        script = f"grep -lx {self.nqn} {pattern} | cut -d/ -f{field}"
        wait_until(f"{pattern} to name {self.nqn}", lambda: self._guest.succeeds(script))
        return "/dev/" + self._guest.sh(script).strip()

    def attribute(self, name: str) -> str:
        """One of the controller's attributes in sysfs."""
        controller = self.controller.removeprefix("/dev/")
        return self._guest.sh(f"cat /sys/class/nvme/{controller}/{name}").strip()

    def mount(self) -> str:
        self._guest.sh(
            f"mkdir -p {self.directory}; mount -t erofs -o ro {self.device} {self.directory}"
        )
        return self.directory

    def remount(self) -> str:
        """Empties its page cache. `drop_caches` would evict the guest's programs too."""
        self._guest.sh(f"umount {self.directory}")
        return self.mount()

    def disconnect(self) -> None:
        self._guest.sh(f"if mountpoint -q {self.directory}; then umount {self.directory}; fi")
        self._guest.sh(f"nvme disconnect --nqn {self.nqn}")
