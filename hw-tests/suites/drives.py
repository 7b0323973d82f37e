"""`forebay drives` prepares emulated drives, agrees with nvme-cli, and refuses what it should."""

from pathlib import Path

from rig import pci
from rig.context import Rig, expect, expect_in, require
from rig.guest import AS_USER, LITTLE_MEMLOCK
from rig.guest_node import GuestNode

KERNEL = "6.1"
MIDDLE = "bs=1M skip=32 count=1 iflag=direct status=none"


def hardware(directory: Path) -> list[str]:
    outside = [
        "-device pxb-pcie,id=bare,bus=pcie.0,bus_nr=128,bypass_iommu=true",
        "-device pcie-root-port,id=bareport,bus=bare,chassis=20",
        f"-drive if=none,id=baredrive,format=raw,file={pci.image(directory, 'bare')}",
        "-device nvme,bus=bareport,drive=baredrive,serial=bare",
        "-set drive.drive1.discard=unmap",
    ]
    return [
        *("--iommu", "--nvme", f"{pci.image(directory, 'blank')},smart_critical_warning=4"),
        *("--nvme", str(pci.image(directory, "used")), "--qemu", " ".join(outside)),
    ]


class Drives:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.guest = rig, rig.guest
        self.forebay = rig.fixtures.forebay
        self.command = f"{self.forebay} drives"
        # Its interrupts would not arrive either, so the kernel's driver is kept off it.
        self.bare = "0000:81:00.0"
        self.guest.sh(f"echo none >{pci.DEVICES}/{self.bare}/driver_override")
        found = pci.find_drives(self.guest, 2)
        self.blank, self.used = found["nvme0"], found["nvme1"]

    def listed(self, address: str) -> dict[str, object]:
        drives = self.guest.json(f"{self.command} list --json")
        return dict(next(drive for drive in drives if drive["pci"] == address))

    def disk(self) -> str:
        """The block device that the used drive has now."""
        name = self.guest.sh(f"ls {pci.DEVICES}/{self.used}/nvme/*/ | grep -x 'nvme[0-9]*n1'")
        return f"/dev/{name.strip()}"

    def refuses(self, arguments: str, why: str, status: int = 1) -> None:
        expect_in(why, self.guest.refused(f"{self.command} {arguments}", status))

    def refuses_to_serve(self, address: str, why: str, wrapper: str = "") -> None:
        config = (
            f'state_dir = "/tmp/state"\nmemory = "192MiB"\ncache.drives = [{{pci="{address}"}}]'
        )
        self.guest.sh(f"echo '{config}\ndataset.a.source = \"file:///run/lock\"' >/run/try.toml")
        serve = f"timeout 100 {wrapper} {self.forebay} serve --config /run/try.toml"
        expect_in(why, self.guest.refused(serve))


def run(rig: Rig) -> None:
    drives = Drives(rig)
    unprepared(rig, drives)
    other_data(rig, drives)
    bound(rig, drives)


def unprepared(rig: Rig, drives: Drives) -> None:
    guest = rig.guest
    with rig.check("list describes each drive as lspci and nvme-cli do"):
        listed = drives.listed(drives.used)
        disk = guest.json(f"nvme id-ctrl -o json {drives.disk()}")
        expect((listed["model"], listed["serial"]), (disk["mn"].strip(), "nvme1"), "names")
        expect((listed["driver"], listed["size_bytes"]), ("nvme", 64 << 20), "driver and size")
        link = guest.json(f"{drives.command} list --json")[0]["link"]
        lspci = guest.sh(f"lspci -vvs {drives.blank} | grep LnkSta:")
        expect_in(f"Speed {link['speed']:g}GT/s, Width x{link['width']}", lspci)

    with rig.check("list names all that is missing, each with its fix"):
        printed = guest.sh(f"{AS_USER} {drives.command} list 2>&1")
        for part in ["QEMU NVMe", "intel_iommu=on", "modprobe vfio-pci", "ulimit -l", "nr_huge"]:
            expect_in(part, printed)

    with rig.check("bind and serve give the fix for a missing driver, IOMMU or right"):
        drives.refuses(f"bind {drives.blank}", "`modprobe vfio-pci`")
        guest.sh("modprobe vfio-pci")
        drives.refuses(f"bind {drives.blank} {drives.bare}", "intel_iommu=on")
        expect(pci.driver(guest, drives.blank), "nvme", "the first drive's driver")
        drives.refuses_to_serve(drives.blank, f"`forebay drives bind {drives.blank}`")
        drives.refuses("bind 0000:00:00.0", "is not an NVMe controller")
        drives.refuses("bind 0000:7f:00.0", "is not on this machine's PCI bus")
        drives.refuses("bind /dev/null", "is not a whole NVMe drive", 2)
        expect_in("Permission", guest.refused(f"{AS_USER} {drives.command} bind {drives.blank}"))


def other_data(rig: Rig, drives: Drives) -> None:
    guest, address, disk = rig.guest, drives.used, drives.disk()
    guest.sh(f"""
        mkdir -p /run/files /mnt/used; echo kept >/run/files/file
        mkfs.erofs --quiet /run/files.img /run/files
        dd if=/run/files.img of={disk} conv=fsync status=none
        head -c 1M /dev/urandom | dd of={disk} bs=1M seek=32 conv=fsync status=none
        mount -t erofs -o ro {disk} /mnt/used
    """)
    with rig.check("bind and format refuse a mounted drive, even when forced"):
        drives.refuses(f"bind --force {address}", "is in use by a mount")
        drives.refuses(f"format --force {disk}", "is in use by a mount")
    guest.sh("umount /mnt/used")

    with rig.check("they refuse other data, under either driver or none, and leave it intact"):
        drives.refuses(f"bind {disk}", "not a Forebay cache")
        drives.refuses(f"format {address}", "not a Forebay cache")
        guest.sh(f"echo {address} >{pci.DEVICES}/{address}/driver/unbind")
        drives.refuses(f"bind {address}", "not a Forebay cache")
        expect(pci.driver(guest, address), "nvme", "the driver")
        guest.sh(f"{drives.command} bind --force {address}")
        drives.refuses(f"format {address}", "not a Forebay cache")
        drives.refuses_to_serve(address, "not a Forebay cache")
        guest.sh(f"{drives.command} unbind {address}")
        guest.sh(f"cmp --bytes=$(stat -c %s /run/files.img) /run/files.img {drives.disk()}")

    with rig.check("a forced format through VFIO removes the file system and deallocates"):
        guest.refused(f"dd if={drives.disk()} {MIDDLE} | cmp --bytes=1M - /dev/zero")
        guest.sh(f"{drives.command} bind --force {address}")
        expect_in("MiB, deallocated", guest.sh(f"{drives.command} format --force {address}"))
        guest.sh(f"{drives.command} unbind {address}")
        guest.refused(f"blkid --probe {drives.disk()}", 2)
        guest.sh(f"dd if={drives.disk()} {MIDDLE} | cmp --bytes=1M - /dev/zero")


def bound(rig: Rig, drives: Drives) -> None:
    guest, address = rig.guest, drives.used
    health = f"{drives.command} health --json {address}"
    with rig.check("health agrees with nvme-cli under both drivers, and fails on a warning"):
        [ours] = guest.json(health)
        theirs = guest.json(f"nvme smart-log -o json {drives.disk()}")
        expect(ours["celsius"] + 273, theirs["temperature"], "kelvin")
        expect(ours["written_bytes"], int(theirs["data_units_written"]) * 512_000, "bytes written")
        require(ours["written_bytes"], "nothing was written")
        drives.refuses("health", "reliability is degraded")
        guest.sh(f"{drives.command} bind {drives.blank} {address}")
        expect(guest.json(health)[0]["written_bytes"], ours["written_bytes"], "bytes written")
        drives.refuses(f"health {drives.blank}", "reliability is degraded")
        expect(drives.listed(address)["serial"], "nvme1", "the serial number through VFIO")

    rig.expected_warnings.append(r"RLIMIT_MEMLOCK .* exceeded")
    with rig.check("serve gives the fix for a low memlock limit, and for a closed group"):
        drives.refuses_to_serve(address, "is 8192 KiB. Run `ulimit -l unlimited`", LITTLE_MEMLOCK)
        guest.sh("chmod 666 /dev/vfio/vfio")
        expect_in("with `chown`", guest.refused(f"{AS_USER} {health}"))

    with GuestNode(rig, {"empty": "/run/files"}, drives=[f'{{ pci = "{address}" }}']) as node:
        with rig.check("a drive that a node has is neither unbound nor formatted"):
            drives.refuses(f"unbind {address}", "is in use by another process")
            drives.refuses(f"format --force {address}", "is in use by another process")
            expect(drives.listed(address)["claimed"], True, "claimed")
            [drive] = node.status()["drives"]
            expect((drive["path"], drive["state"]), (address, "online"), "the drive")

        with rig.check("health asks the node about a drive that it has"):
            [asked] = guest.json(f"{health} --config {node.config}")
            expect(asked["celsius"], ours["celsius"], "temperature")
