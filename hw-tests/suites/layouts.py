"""Extra devices, shards and raw images, each mounted by the commands that `serve` prints."""

import re
import shlex
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from harness.node import Node, Settings
from harness.process import run as run_on_host
from rig import kernel_log, s3, synthetic
from rig.context import Rig, expect, expect_in, require
from rig.fixtures import EXPECTED
from rig.guest import HOST
from rig.tree import BLOCK, MIB

GIB = 1 << 30
HUGE_FILES = {f"c/{n:02}": 17_000_000_000_001 + n for n in range(57)}
SIZES = {"a": 5000, "b": (40 << 40) + 5, **HUGE_FILES, "z": 3 * BLOCK + 1}
# Where `b` goes on to its second and third devices, each of which holds 16,383 whole chunks.
CROSSINGS = [16383 * GIB, 2 * 16383 * GIB]

CHUNK = 4 * MIB
# In four shards, this file of the tree has a chunk on each.
SPREAD = f"sizes/{3 * CHUNK + 123}"
# Two shards of this have no room for addresses of their own.
CROWDED = (16 << 40) + 2 * CHUNK

# Prints the CRC-32 or the error of each read that its arguments name as PATH:START:END.
READ = """
import errno, os, sys, zlib
for argument in sys.argv[1:]:
    path, start, end = argument.split(":")
    try:
        print(zlib.crc32(os.pread(os.open(path, os.O_RDONLY), int(end) - int(start), int(start))))
    except OSError as error:
        print(errno.errorcode[error.errno])
"""

WITHOUT_DEVICES = ["empty device tag", "attempt to access beyond end", r"nvme\w+: rw="]
WRONG_DEVICES = ["extra devices don't match", "sct 0x2 / sc 0x81", "critical medium error"]

Range = tuple[str, int, int]


def run(rig: Rig) -> None:
    with closing(synthetic.Synthetic(SIZES)) as origin:
        table = {"source": synthetic.SOURCE, "endpoint": origin.url, "region": s3.REGION}
        with serving(rig, "huge", table) as script:
            check_petabyte(rig, script)
    check_shards(rig)
    check_crowded_shards(rig)
    check_raw(rig)


@contextmanager
def serving(rig: Rig, name: str, table: Mapping[str, str], tail: str = "") -> Iterator[str]:
    """Runs a node on the host. Yields the commands that it printed, for the guest."""
    home = Path(tempfile.mkdtemp(dir=rig.fixtures.home)) / name
    settings = Settings(
        512 * MIB, 64 * MIB, drives=1, drive_size=128 * MIB, datasets={name: table}, tail=tail
    )
    node = Node(rig.fixtures.forebay, home, settings, s3.CLIENT_ENV)
    try:
        node.server.wait_until("print its commands", lambda: "&& mount " in node.server.log())
        yield "\n".join(re.findall(r"(?m)^  .*", node.server.log())).replace("127.0.0.1", HOST)
    finally:
        rig.guest.attempt(f"umount /mnt/{name}")
        rig.guest.attempt("nvme disconnect-all")
        status = node.stop()
    expect(status, 0, "exit status")


def read(rig: Rig, ranges: list[Range], directory: str = "/mnt/huge") -> list[str]:
    arguments = " ".join(f"{key}:{start}:{end}" for key, start, end in ranges)
    return rig.guest.sh(f"cd {directory}; python3 -IS -c {shlex.quote(READ)} {arguments}").split()


def compare(rig: Rig, ranges: list[Range]) -> None:
    for (key, start, end), found in zip(ranges, read(rig, ranges), strict=True):
        wanted = zlib.crc32(synthetic.content(key, start, end))
        expect(found, str(wanted), f"the CRC of {key} from {start} to {end}")


def check_petabyte(rig: Rig, script: str) -> None:
    guest = rig.guest
    ends = [("a", 0, SIZES["a"]), ("z", 0, SIZES["z"])]

    with rig.check("the printed commands mount a petabyte, with the right bytes at both ends"):
        guest.sh(script)
        sizes = guest.sh("find /mnt/huge -type f -printf '%s\\n'").split()
        expect(sorted(map(int, sizes)), sorted(SIZES.values()), "the files' sizes")
        require(sum(SIZES.values()) >= 10**15, "the dataset is under a petabyte")
        compare(rig, ends)

    with rig.check("a file larger than a device reads rightly across each boundary"):
        compare(rig, [("b", at - BLOCK - 1, at + BLOCK + 1) for at in [GIB, *CROSSINGS]])

    # None of HUGE_FILES is larger than a device, so each device has the end of one.
    with rig.check("every device has its own bytes"):
        compare(rig, [(key, size - 100, size) for key, size in SIZES.items()])

    rig.expected_warnings += WITHOUT_DEVICES
    with rig.check("a mount without the extra devices gives errors, and no byte of any file"):
        disk = guest.sh("findmnt --noheadings --output SOURCE /mnt/huge; umount /mnt/huge").strip()
        if guest.succeeds(f"mount -t erofs -o ro {disk} /mnt/huge"):
            # A device's first chunk has the address of the metadata on the first disk.
            ranges = [*ends, *(("b", at, at + BLOCK) for at in [0, *CROSSINGS])]
            expect(read(rig, ranges), ["EIO"] * len(ranges), "what the reads gave")
        else:
            expect_in("empty device tag", guest.sh("dmesg"))


def check_shards(rig: Rig) -> None:
    origin = rig.meter(rig.fixtures.s3.port)
    table = {"source": s3.SOURCE, "endpoint": origin.url, "region": s3.REGION}
    with serving(rig, "tree", table, "shards = 4") as script:
        with rig.check("diff -r finds a tree in four shards equal"):
            rig.guest.sh(f"{script}\necho $disk$devices >/run/disks\ndiff -r {EXPECTED} /mnt/tree")
        with rig.check("shards that are swapped or missing give errors, and never wrong bytes"):
            # Probes of the disks, and the right mount, must have logged nothing.
            logged = kernel_log.errors(rig.guest.sh("dmesg --raw"), rig.expected_warnings)
            expect(logged, [], "the kernel's errors")
            rig.expected_warnings += WRONG_DEVICES
            check_wrong_mounts(rig, *rig.guest.sh("cat /run/disks").strip().split(",device="))


def check_wrong_mounts(rig: Rig, disk: str, *shards: str) -> None:
    guest, (a, b, c, d) = rig.guest, shards
    chunks = [(SPREAD, at, at + CHUNK) for at in range(0, 4 * CHUNK, CHUNK)]
    ranges = [*chunks, *((f"sizes/{size}", 0, size) for size in (1, BLOCK + 1, MIB + 1))]
    right = [
        str(zlib.crc32((rig.fixtures.tree / key).read_bytes()[start:end]))
        for key, start, end in ranges
    ]
    # Each with the number of shards that are out of place, and why Linux may refuse to mount it.
    for devices, misplaced, refusal in [
        ([b, a, c, d], 2, None),
        ([d, a, b, c], 4, None),
        ([a, b, c], 4, "extra devices don't match"),
        ([], 4, "empty device tag"),
        ([a, b, c, d], 0, None),
    ]:
        guest.attempt("umount /mnt/tree")
        options = ",device=".join(["ro", *devices])
        if not guest.succeeds(f"mount -t erofs -o {options} {disk} /mnt/tree"):
            require(refusal and refusal in guest.sh("dmesg"), f"{options} did not mount")
            continue
        found = read(rig, ranges, "/mnt/tree")
        for where, got, wanted in zip(ranges, found, right, strict=True):
            require(got in ("EIO", wanted), f"with {options}, {where} gave {got}")
        expect(found[: len(chunks)].count("EIO"), misplaced, f"chunks that fail with {options}")


def check_crowded_shards(rig: Rig) -> None:
    with (
        rig.check("readahead keeps to each chunk's shard where shards share addresses"),
        closing(synthetic.Synthetic({"a": CROWDED})) as origin,
    ):
        table = {"source": synthetic.SOURCE, "endpoint": origin.url, "region": s3.REGION}
        with serving(rig, "huge", table, "shards = 2") as script:
            rig.guest.sh(script)
            crossings = [CHUNK, 2 * CHUNK, CROWDED - CHUNK]
            compare(rig, [("a", at - 2 * BLOCK, at + 2 * BLOCK) for at in crossings])


def check_raw(rig: Rig) -> None:
    image = Path(tempfile.mkdtemp(dir=rig.fixtures.home)) / "sizes.squashfs"
    run_on_host(["mksquashfs", rig.fixtures.tree / "sizes", image, "-nopad", "-quiet"])
    table = {"source": f"file://{image}", "format": "raw"}
    with rig.check("a raw squashfs image mounts"), serving(rig, "image", table) as script:
        require(image.stat().st_size % BLOCK, "the image's last block needs no padding")
        rig.guest.sh(f"modprobe squashfs\n{script}\ndiff -r {EXPECTED}/sizes /mnt/image")
