"""The polled driver serves from unlike drives behind an IOMMU, and outlives their faults."""

from pathlib import Path

from harness.process import wait_until
from rig import pci, polled
from rig.context import Rig, expect, expect_in, require
from rig.kernel_log import RECONNECTING
from rig.polled_node import Served, serve, tables
from rig.rdma import SOFT_WARNINGS, rdma_address

LARGE_BLOCKS = "logical_block_size=4096,physical_block_size=4096"
SHAPES = ["", f",{LARGE_BLOCKS}", ",mdts=1,max_ioqpairs=2", f",{LARGE_BLOCKS},max_ioqpairs=1"]
# A block in the first extent that cannot be read, and one past 8 MiB that cannot be written.
BAD_BLOCKS = {"read": 400, "write": 2500}


def hardware(directory: Path) -> list[str]:
    rules = directory / "faults.conf"
    rules.write_text(
        "".join(
            f'[inject-error]\nevent = "{kind}_aio"\niotype = "{kind}"\nsector = "{block * 8}"\n'
            for kind, block in BAD_BLOCKS.items()
        )
    )
    drives = [f"{pci.image(directory, f'drive{n}')}{shape}" for n, shape in enumerate(SHAPES)]
    drives.append(f"blkdebug:{rules}:{pci.image(directory, 'faulty')}")
    return ["--iommu", *(word for drive in drives for word in ("--nvme", drive))]


def run(rig: Rig) -> None:
    rig.expected_warnings += RECONNECTING + SOFT_WARNINGS
    found = pci.find_drives(rig.guest, len(SHAPES) + 1)
    *addresses, faulty = (found[serial] for serial in sorted(found))
    polled.prepare(rig, addresses)
    # `rdma_faults` has the full number of cycles.
    polled.run(rig, addresses, rdma_address(rig.guest), cycles=5)

    drives, mixed = f"{rig.fixtures.forebay} drives", [faulty, *addresses[:2]]
    rig.guest.sh(f"{drives} bind --force {' '.join(mixed)}; {drives} format --force {faulty}")
    rig.guest.sh(f"{drives} format {' '.join(mixed[1:])}")
    with serve(rig, tables("pci", mixed)) as served:
        bad_blocks(rig, served)
        lost_dma(rig, served, mixed[1])
        vanishing(rig, served, mixed[2])


def bad_blocks(rig: Rig, served: Served) -> None:
    with rig.check("an unwritable and an unreadable block cost errors and refetches, no more"):
        served.compare()
        served.compare()
        expect_in("a write failed: ", served.node.log())
        expect_in("a read failed: unrecovered read error", served.node.log())
        expect(served.drives("state"), ["online"] * 3, "states")
        expect(served.drives("errors")[1:], [0, 0], "the other drives' errors")
        served.wait_until_asleep()


def lost_dma(rig: Rig, served: Served, address: str) -> None:
    with rig.check("a controller that stops answering under load is reset, and keeps its data"):
        held = served.holdings()
        with served.under_load():
            rig.guest.sh(f"setpci -s {address} COMMAND=0:4")
            wait_until("a reset", lambda: f'"{address}" works again' in served.node.log())
        expect(served.drives("state"), ["online"] * 3, "states")
        expect(served.drives("errors")[1], 0, "errors")
        expect(served.holdings(), held, "holdings")
        require(served.drives("used_bytes")[1], "the drive was emptied")


def vanishing(rig: Rig, served: Served, address: str) -> None:
    with rig.check("a drive that goes with no warning under load fails, and reads stay right"):
        held = served.holdings()
        with served.under_load():
            # Its registers and doorbells stop answering, and VFIO is not told.
            rig.guest.sh(f"setpci -s {address} COMMAND=0:6")
            wait_until("the failure", lambda: served.drives("state")[2] == "failed")
        expect_in("it has gone from the PCI bus", served.node.log())
        served.compare()
        expect(served.holdings(), tuple(n // 3 * 2 for n in held), "holdings")
        served.wait_until_asleep()
