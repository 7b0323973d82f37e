"""Forebay itself on each kernel: its first commands, its limits and real block devices."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.process import wait_until
from rig import pci, s3
from rig.context import Rig, expect, expect_in, require
from rig.fixtures import EXPECTED
from rig.guest import AS_USER, HOST

DRIVES = 2
DRIVE_MIB = 128
SOURCE = f"{EXPECTED}/sizes"
DEMO = "demo --size 16MiB"
CONFIG = "/run/forebay.toml"
LOG = "/run/serve.log"


def hardware(home: Path) -> list[str]:
    images = [pci.image(home, f"nvme{n}", DRIVE_MIB) for n in range(DRIVES)]
    return [word for image in images for word in ("--nvme", str(image))]


def run(rig: Rig) -> None:
    guest = rig.guest
    guest.sh(f"install -D {rig.fixtures.forebay} /usr/local/bin/forebay")

    with rig.check("demo passes for an ordinary user with 8 MiB of locked memory"):
        guest.sh(f"ulimit -l 8192; {AS_USER} /usr/local/bin/forebay {DEMO}")

    check_printed_commands(rig)
    check_block_devices(rig)

    # Linux 6.6 added the switch.
    if guest.kernel != "6.1":
        with rig.check("a blocked io_uring gets a message with the fix"):
            switch = "/proc/sys/kernel/io_uring_disabled"
            script = f"trap 'echo 0 >{switch}' EXIT; echo 2 >{switch}"
            message = guest.refused(f"{script}; timeout 100 forebay serve file://{SOURCE}")
            expect_in("kernel.io_uring_disabled", message)
            require("panicked" not in message, message)


@contextmanager
def serving(rig: Rig, arguments: str) -> Iterator[str]:
    """Runs `forebay serve` in the guest. Yields what it has printed by the time it is ready."""
    guest = rig.guest
    credentials = " ".join(f"{name}={value}" for name, value in s3.CLIENT_ENV.items())
    guest.sh(f"""
        export {credentials}
        cd /run; rm -f serve.*; touch serve.out
        {{
          forebay serve {arguments} >serve.out 2>{LOG} & echo $! >serve.pid
          set +e; wait $!; echo $? >serve.status
        }} >/dev/null 2>&1 &
    """)

    def exited() -> bool:
        return guest.succeeds("test -s /run/serve.status")

    try:
        wait_until("serve", lambda: exited() or "mount -t" in guest.sh("cat /run/serve.out"))
        require(not exited(), guest.sh(f"cat {LOG}"))
        yield guest.sh("cat /run/serve.out")
    finally:
        guest.attempt("umount --all --types erofs; nvme disconnect-all")
        guest.attempt("kill $(</run/serve.pid)")
        wait_until("serve to stop", exited)
    expect(guest.sh("cat /run/serve.status"), "0\n", "exit status")


def paste(rig: Rig, printed: str) -> str:
    """Runs the commands that `serve` printed, and returns where they mounted the dataset."""
    rig.guest.sh(printed)
    return rig.guest.sh("findmnt --noheadings --types erofs --output TARGET").strip()


def check_printed_commands(rig: Rig) -> None:
    guest = rig.guest
    with rig.check("the commands that `serve s3://...` prints mount the bucket as they are"):
        guest.sh("modprobe --remove nvme-tcp erofs")
        bucket = f"{s3.SOURCE}/sizes --endpoint http://{HOST}:{rig.fixtures.s3.port}"
        with serving(rig, bucket) as printed:
            guest.sh(f"diff -r {SOURCE} {paste(rig, printed)}")

    with rig.check("a Hugging Face cache mounts with its links as files"):
        guest.sh(f"""
            mkdir -p /run/hub/models--a--b/{{blobs,refs,snapshots/1/onnx,.no_exist/1}}
            cd /run/hub/models--a--b; printf 1 >refs/main
            cp {SOURCE}/{{4097,1048577}} blobs
            ln -s ../../blobs/4097 snapshots/1/config.json
            ln -s ../../../blobs/1048577 snapshots/1/onnx/model.onnx
        """)
        with serving(rig, "/run/hub") as printed:
            mounted = paste(rig, printed)
            expect(guest.sh(f"diff -r /run/hub {mounted}; find {mounted} -type l"), "", "links")


def configure(rig: Rig, device: str) -> None:
    rig.guest.sh(f"""cat >{CONFIG} <<END
state_dir = "/run/forebay"
memory = "256MiB"
[cache]
ram = "0"
drives = [{{ path = "{device}" }}]
[dataset.sizes]
source = "file://{SOURCE}"
END""")


def check_block_devices(rig: Rig) -> None:
    guest = rig.guest
    guest.sh("modprobe -a nvme ext4")
    wait_until("the drives", lambda: len(guest.attempt("ls /dev/nvme?n1")[1].split()) == DRIVES)
    blank, foreign = guest.sh("ls /dev/nvme?n1").split()
    serve = f"timeout 100 forebay serve --config {CONFIG}"
    status = f"forebay status --json --config {CONFIG}"
    size = int(guest.sh(f"cat {SOURCE}/* | wc -c"))

    configure(rig, blank)
    with rig.check("a blank block device becomes a cache drive"):
        with serving(rig, f"--config {CONFIG}") as printed:
            guest.sh(f"diff -r {SOURCE} {paste(rig, printed)}")
        used = int(guest.sh(f"tr -d '\\0' <{blank} | wc -c"))
        require(used > 0.99 * size, f"the device holds {used} bytes of a dataset of {size}")

    with rig.check("the device is warm after a restart"):
        with serving(rig, f"--config {CONFIG}") as printed:
            guest.sh(f"diff -r {SOURCE} {paste(rig, printed)}")
            report = guest.json(status)
        expect(report["drives"][0]["state"], "online", "the drive's state")
        expect(report["datasets"][0]["origin"]["bytes"], 0, "bytes fetched")

    configure(rig, foreign)
    guest.sh(f"mkfs.ext4 -q {foreign}; mkdir -p /mnt/foreign")
    before = guest.sh(f"cksum <{foreign}")
    with rig.check("a device with a file system is refused and left untouched"):
        expect_in(foreign, guest.refused(serve))
        expect(guest.sh(f"cksum <{foreign}"), before, "the device's checksum")

    with rig.check("a mounted device is refused as in use, and left untouched"):
        guest.sh(f"mount -o ro {foreign} /mnt/foreign")
        message = guest.refused(serve)
        require(foreign in message and re.search("in use|mounted", message), message)
        expect(guest.sh(f"umount /mnt/foreign; cksum <{foreign}"), before, "the device's checksum")
