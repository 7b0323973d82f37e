"""A node that lets in one host, which must prove its key for discovery too."""

import tempfile
from pathlib import Path

from harness.node import Node, Settings
from harness.process import run as run_on_host
from harness.process import wait_until
from rig.context import expect, expect_in, require
from rig.guest import HOST
from rig.kernel_state import authentications
from rig.tree import MIB
from suites.mount.client import Client

NQN = "nqn.2026-12.org.example:keyed"
TABLES = f"""
    hosts = ["keyed"]
    [auth]
    discovery = true
    [host.keyed]
    nqn = "{NQN}"
    key_file = "../host"
    node_key_file = "../node"
"""
OPTIONS = f"host-nqn={NQN},key-file=/run/host.key,node-key-file=/run/node.key"


def run(client: Client) -> None:
    guest, fixtures = client.guest, client.rig.fixtures
    home = Path(tempfile.mkdtemp(dir=fixtures.home))

    def new_key(name: str) -> None:
        run_on_host([fixtures.forebay, "key", "--force", home / name])
        guest.sh(f"echo {(home / name).read_text().strip()} >/run/{name}.key")

    for name in ["host", "node", "wrong"]:
        new_key(name)
    datasets = {"live": {"source": str(client.source)}}
    node = Node(fixtures.forebay, home / "run", Settings(160 * MIB, 0, 0, 0, datasets, tail=TABLES))
    source = f"{HOST}:{node.port}/live /mnt/keyed"
    mount = f"mkdir -p /mnt/keyed; FOREBAY_LOG=trace mount -v -t forebay {source} -o"

    def expect_no_key(output: str) -> None:
        require("DHHC-1" not in output + guest.sh("dmesg; cat /run/mount/utab"), "a key was shown")

    try:
        with client.check("a wrong key, a wrong node or an unlisted host does not mount"):
            for options, why in [
                (OPTIONS.replace("host.key", "wrong.key"), "refused this host"),
                (OPTIONS.replace("node.key", "wrong.key"), "did not prove"),
                ("ro", guest.sh("cat /etc/nvme/hostnqn").strip()),
            ]:
                expect_in(why, guest.refused(f"{mount} {options}", 32))

        if guest.kernel == "6.1":
            with client.check("a kernel without authentication says so, and logs no key"):
                client.rig.expected_warnings += ["authentication setup failed", "connect queue"]
                output = guest.refused(f"{mount} {OPTIONS}", 32)
                expect_in("CONFIG_NVME_HOST_AUTH", output)
                expect_no_key(output)
            return

        with client.check("the right keys mount, and a repeat takes a new key"):
            output = guest.sh(f"{mount} {OPTIONS} 2>&1")
            expect(client.read("/mnt/keyed"), client.text, "the file")
            hosts = [(it["host_nqn"], it["authenticated"]) for it in node.status()["hosts"]]
            expect(hosts, [(NQN, True)], "the node's hosts")
            proofs = authentications(guest)
            new_key("host")
            output += guest.sh(f"{mount} {OPTIONS} 2>&1")
            wait_until("the kernel to authenticate again", lambda: authentications(guest) != proofs)
            expect(
                client.connections("dhchap_secret"), guest.sh("cat /run/host.key").split(), "key"
            )
            expect(client.read("/mnt/keyed"), client.text, "the file")
            expect_no_key(output)
            guest.sh("umount /mnt/keyed")

        with client.check("a path that comes later gets the keys too"):
            late = client.rig.meter(node.port)
            late.is_down = True
            both = mount.replace(source, f"{HOST}:{late.port},{source}")
            output = guest.sh(f"{both} {OPTIONS},keep-alive=120 2>&1")
            late.is_down = False
            client.wait_for_connections(2)
            key = guest.sh("cat /run/node.key").strip()
            expect(client.connections("dhchap_ctrl_secret"), [key] * 2, "the node's key")
            expect_no_key(output + guest.sh("cd /run/forebay-mount/1; cat tend.log tended/*"))
            guest.sh("umount /mnt/keyed")
    finally:
        expect(node.stop(), 0, "exit status")
