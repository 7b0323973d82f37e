"""Datasets on several devices, and raw images."""

from contextlib import closing

from harness.process import run as run_on_host
from rig import s3, synthetic
from rig.context import expect_in
from rig.fixtures import EXPECTED
from suites.layouts import HUGE_FILES, compare
from suites.mount.client import Client

# A device for each, and enough that names do not sort as numbers do.
SIZES = dict(list(HUGE_FILES.items())[:12])


def run(client: Client) -> None:
    node = client.node
    with closing(synthetic.Synthetic(SIZES)) as origin:
        store = ["--endpoint", origin.url, "--region", s3.REGION]
        node.command("dataset", "add", "huge", synthetic.SOURCE, *store)
        with client.check("every device of a large dataset has its own bytes"):
            client.mount(f"{client.address}/huge /mnt/huge")
            compare(client.rig, [(key, size - 100, size) for key, size in SIZES.items()])
            client.umount("/mnt/huge")

    image, blank = client.source / "image", client.source / "blank"
    run_on_host(["mksquashfs", client.rig.fixtures.tree / "sizes", image, "-quiet"])
    blank.write_bytes(bytes(1 << 20))
    for path in [image, blank]:
        node.command("dataset", "add", path.name, f"file://{path}", "--format", "raw")
    with client.check("a raw image mounts, and one with no file system leaves nothing behind"):
        client.mount(f"{client.address}/image /mnt/image")
        client.guest.sh(f"diff -r {EXPECTED}/sizes /mnt/image")
        client.umount("/mnt/image")
        client.rig.expected_warnings += ["cannot find valid erofs superblock"]
        expect_in("raw image", client.refused(f"mount {client.address}/blank /mnt/blank"))
        client.guest.sh("test ! -e /mnt/blank")
