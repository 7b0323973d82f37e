"""`forebay csi`, from its image and as its chart runs it, called by another gRPC library."""

import os
import socket
import tempfile
from pathlib import Path

from harness import kubernetes, process
from harness.node import Node, Settings
from rig.context import Rig, expect, require
from rig.guest import HOST
from rig.kernel_log import DISCONNECTING, RECONNECTING, SCAN_CUT_SHORT
from rig.tree import MIB
from suites.csi import refusals, volumes
from suites.csi.machine import Machine

KERNEL = "6.12"
TABLES = """
    [dataset.sharded]
    source = "{sizes}"
    shards = 4
    [dataset.private]
    source = "{home}/live"
    hosts = ["red", "machine"]
    [host.machine]
    nqn = "{keyed}"
    key_file = "{home}/machine.key"
    [host.red]
    nqn = "{red}"
    key_file = "{home}/host.key"
    node_key_file = "{home}/node.key"
"""


def hardware(_: Path) -> list[str]:
    """A boot of its own, since the plugin must load the kernel's modules."""
    return []


def run(rig: Rig) -> None:
    if not (programs := os.environ.get(kubernetes.VARIABLE)):
        print(f"SKIPPED: the CSI plugin. {kubernetes.VARIABLE} names no helm and kubelet.")
        return
    rig.expected_warnings += RECONNECTING + DISCONNECTING + SCAN_CUT_SHORT
    forebay, home = rig.fixtures.forebay, Path(tempfile.mkdtemp(dir=rig.fixtures.home))
    (home / "live").mkdir()
    (home / "live/file").write_text("first")
    for name in ["host", "node", "machine", "wrong"]:
        process.run([forebay, "key", home / f"{name}.key"])
    sources = {"sizes": rig.fixtures.tree / "sizes", "live": home / "live"}
    datasets = {name: {"source": str(source)} for name, source in sources.items()}
    tables = TABLES.format(
        home=home, sizes=sources["sizes"], red=refusals.RED, keyed=refusals.KEYED
    )
    node = Node(forebay, home / "node", Settings(256 * MIB, 32 * MIB, 0, 0, datasets, tail=tables))
    # The kernel completes connections to it, and nothing reads them.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        teams = [{"namespaces": ["team-*"], "datasets": ["*"]}]
        rules = [{"namespaces": ["red"], "datasets": ["*"], "hostNqn": refusals.RED}, *teams]
        servers: dict[str, dict[str, object]] = {
            "default": {"addresses": [f"{HOST}:{node.port}"], "allow": rules, "readahead": "2MiB"},
            "silent": {"addresses": [f"{HOST}:{silent.getsockname()[1]}"], "allow": teams},
            "local": {"addresses": ["127.0.0.1"], "allow": teams},
        }
        # A busy host can keep the guest from running for longer than the usual 5 s.
        patient = {name: server | {"keepAlive": "120s"} for name, server in servers.items()}
        try:
            machine = Machine(rig, Path(programs), home, patient)
            machine.start()
            volumes.run(machine, node, home)
            refusals.run(machine, home, silent)
            with rig.check("the plugin stops with status 0, and has logged no key"):
                expect(machine.stop("TERM"), 0, "exit status")
                require("DHHC-1" not in machine.log(), "the log has a key")
        finally:
            expect(node.stop(), 0, "the node's exit status")
