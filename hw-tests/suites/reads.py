"""A bucket's files come back exactly, however the kernel reads them."""

from harness.node import Node
from rig import tree
from rig.context import Rig, expect, expect_in, require
from rig.disk import Disk, address
from rig.fixtures import COMPARE, EXPECTED
from rig.guest import AS_USER

# The offset of the DGST field (NVMe/TCP 3.6.2.3).
ICRESP_DIGESTS = 11


def run(rig: Rig) -> None:
    guest = rig.guest
    node, meter = rig.serve()
    size = sum(rig.fixtures.sizes)

    with rig.check("status counts the files and bytes under the prefix"):
        expect(node.dataset("tree")["files"], len(rig.fixtures.sizes), "files")
        expect(node.dataset("tree")["bytes"], size, "bytes")

    with rig.check("discovery lists both datasets"):
        records = guest.json(f"nvme discover {address(node)} -o json")["records"]
        listed = {entry["subnqn"] for entry in records if entry["subtype"] == "nvme subsystem"}
        expect(listed, {entry["nqn"] for entry in node.status()["datasets"]}, "subsystems")

    listing = meter.received
    disk = Disk(guest, node, "tree")
    with rig.check("connecting and probing both ends of the disk fetch nothing"):
        # Direct, or readahead would go on into the files.
        read = f"dd if={disk.device} of=/dev/null iflag=direct,skip_bytes bs=2M count=1"
        guest.sh(f"{read}; {read} skip=$(($(blockdev --getsize64 {disk.device}) - (2 << 20)))")
        expect(meter.received, listing, "bytes from S3")

    # This does fetch: it looks for a second LUKS header as far in as 4 MiB.
    with rig.check("blkid recognises the disk"):
        expect_in('TYPE="erofs"', guest.sh(f"blkid --probe {disk.device}"))

    disk.mount()
    with rig.check("diff -r finds a cold dataset equal"):
        guest.sh(f"diff -r {EXPECTED} {disk.directory}")
        require(meter.received >= listing + size, "the meter missed some of the fetches")
    node.wait_until_written()
    warm = meter.received

    compare_all_ways(rig, node, disk, "without digests", AS_USER)
    check_attributes(rig, disk)
    check_device(rig, disk)
    check_sparse(rig, Disk(guest, node, "sparse"), disk)
    disk.disconnect()

    disk = with_digests(rig, node, "--hdr-digest --data-digest", 0b11)
    compare_all_ways(rig, node, disk, "with both digests", "")
    for option, bits in [("--hdr-digest", 0b01), ("--data-digest", 0b10)]:
        disk.disconnect()
        disk = with_digests(rig, node, option, bits)
        with rig.check(f"files are equal with {option} alone"):
            guest.sh(f"diff -r {EXPECTED}/sizes {disk.directory}/sizes")

    with rig.check("no pass after the first fetched anything"):
        expect(meter.received, warm, "bytes from S3")


def with_digests(rig: Rig, node: Node, options: str, bits: int) -> Disk:
    """Mounts the tree. Sysfs does not show digests, so a relay looks at what was agreed."""
    relay = rig.meter(node.port)
    disk = Disk(rig.guest, node, "tree", options, via=relay)
    with rig.check(f"every queue agrees to {options}"):
        expect({reply[ICRESP_DIGESTS] for reply in relay.greetings}, {bits}, "DGST in ICResp")
    disk.mount()
    return disk


def compare_all_ways(rig: Rig, node: Node, disk: Disk, how: str, user: str) -> None:
    label = f"as {'an ordinary user' if user else 'root'}, {how}"
    sizes = rig.fixtures.sizes

    def uncached(program: str) -> str:
        before = reads_served(node)
        output = rig.guest.sh(f"{user} {program} {EXPECTED} {disk.remount()}")
        served = reads_served(node) - before
        require(served >= sum(size > 0 for size in sizes), f"the target saw only {served} reads")
        return output

    with rig.check(f"diff -r finds the tree equal {label}"):
        uncached("diff -r")
    for mode in ["direct", "mmap"]:
        with rig.check(f"{mode} reads are equal {label}"):
            expect(int(uncached(f"{COMPARE} {mode}")), len(sizes), "files compared")


def reads_served(node: Node) -> int:
    return node.cache_counter("ram_hits") + node.cache_counter("drive_hits")


def check_attributes(rig: Rig, disk: Disk) -> None:
    with rig.check("files are 0444 and directories 0555, all owned by root"):
        kinds = rig.guest.sh(f"find {disk.directory} -printf '%y %m %U:%G\\n' | sort -u")
        expect(kinds.splitlines(), ["d 555 0:0", "f 444 0:0"], "kinds of entry")


def check_device(rig: Rig, disk: Disk) -> None:
    guest = rig.guest
    with rig.check("fsck.erofs passes on the device"):
        guest.sh(f"fsck.erofs --extract {disk.device}")

    with rig.check("the device holds the same bytes in small and in large reads"):
        read = f"dd if={disk.device} iflag=direct status=none"
        guest.sh(f"{read} bs=68k | cmp - <({read} bs=4M)")

    fio = "fio --readonly --direct=1 --ioengine=libaio --output-format=json"
    with rig.check("fio reads the whole device, in order and at random"):
        size = int(guest.sh(f"blockdev --getsize64 {disk.device}"))
        jobs = guest.json(
            f"{fio} --filename={disk.device} --name=ordered --rw=read --bs=1m --iodepth=8"
            " --name=random --rw=randread --bs=4k --iodepth=128"
        )["jobs"]
        expect([job["error"] for job in jobs], [0, 0], "errors")
        expect([job["read"]["io_bytes"] for job in jobs], [size - size % tree.MIB, size], "bytes")

    with rig.check("fio verifies its own checksums in random reads of a file"):
        script = f"{fio} {tree.FIO_JOB} --rw=randread --iodepth=32 --filename={disk.directory}/fio"
        expect(guest.json(script)["jobs"][0]["read"]["io_bytes"], 4 * tree.MIB, "bytes verified")


def check_sparse(rig: Rig, disk: Disk, other: Disk) -> None:
    guest, source = rig.guest, rig.fixtures.sparse
    mounted = disk.mount()
    with rig.check("a file over 4 GiB has its size and time, and fsck.erofs passes"):
        stat = guest.sh(f"stat -c '%s %Y' {mounted}/huge").strip()
        expect(stat, f"{tree.SPARSE_SIZE} {tree.SPARSE_TIME}", "size and time")
        guest.sh(f"fsck.erofs {disk.device}")

    with rig.check("it is equal at both ends and across 4 GiB, while another dataset is read"):
        compare = [
            f"cmp --ignore-initial={offset} --bytes={length + tree.BLOCK} "
            f"{source}/huge {mounted}/huge"
            for offset, length in tree.SPARSE_RANGES
        ]
        guest.sh(f"""
            diff -r {EXPECTED}/sizes {other.remount()}/sizes &
            {"; ".join(compare)}
            cmp {source}/later {mounted}/later
            wait $!
        """)
    disk.disconnect()
