"""Pods get their datasets, share them, and keep them whatever becomes of the plugin."""

from pathlib import Path

from harness.node import Node
from harness.process import wait_until
from rig.context import expect, expect_in, require
from rig.fixtures import EXPECTED
from rig.guest import HOST
from rig.guest_node import GuestNode
from rig.reader import FileReader
from rig.tree import EXTENT
from suites.csi.machine import HOME, NAME, NQN, PUBLISH, Machine, Request

COMPARE = "diff -r /data /right/sizes"
LINGER = "sleep 999 &>/dev/null & echo $!"
SECOND = "198.51.100.1"


def run(machine: Machine, node: Node, home: Path) -> None:
    check_identity(machine)
    check_pods(machine)
    check_neighbours(machine, node)
    check_restarts(machine, node)
    check_versions(machine, node, home)
    check_new_paths(machine)


def persistent(machine: Machine, dataset: str, *options: str) -> Request:
    """A pod's use of a PersistentVolume. All its pods have one volume ID."""
    volume = machine.volume(dataset)
    mode = {"mode": "MULTI_NODE_READER_ONLY"}
    volume["volume_capability"] = {"mount": {"mount_flags": options}, "access_mode": mode}
    volume["volume_context"]["csi.storage.k8s.io/ephemeral"] = "false"
    volume |= {"volume_id": dataset, "readonly": False}
    return volume


def check_identity(machine: Machine) -> None:
    with machine.check("it says who it is, to root alone"):
        info = machine.call("Identity/GetPluginInfo", {})
        expect(info["name"], machine.driver, "the driver's name")
        version = machine.guest.sh(f"{machine.rig.fixtures.forebay} --version")
        expect(f"forebay {info['vendor_version']}\n", version, "the version")
        expect(machine.call("Node/NodeGetInfo", {}), {"node_id": NAME}, "the machine")
        for method in ["Identity/GetPluginCapabilities", "Node/NodeGetCapabilities"]:
            expect(machine.call(method, {}), {}, method)
        for method in ["Controller/CreateVolume", "Node/NodeStageVolume"]:
            machine.refused({}, "UNIMPLEMENTED", "only publishes", method)
        expect(machine.guest.sh(f"stat -c '%a %u' {machine.socket}"), "600 0\n", "the socket")
        expect_in(f"the host {NQN}", machine.log())


def check_pods(machine: Machine) -> None:
    guest = machine.guest

    def column(volume: Request, name: str) -> str:
        return guest.sh(f"findmnt -no {name} {volume['target_path']}").strip()

    with machine.check("it loads the modules, and an unprivileged pod reads and cannot write"):
        guest.refused("[[ -e /sys/module/nvme_tcp || -e /sys/module/erofs ]]")
        volume = machine.publish(machine.volume("sizes"))
        script = f"{COMPARE}; id -u; grep CapEff /proc/self/status"
        user = guest.sh(machine.pod(volume, script)).split()
        expect(user, ["65534", "CapEff:", "0" * 16], "the user")
        for writer in [machine.pod(volume, "touch /data/1"), f"touch {volume['target_path']}/new"]:
            expect_in("Read-only file system", guest.refused(writer))
        expect_in("ro,nosuid,nodev", column(volume, "VFS-OPTIONS"))
        expect(guest.sh(f"blockdev --getra {column(volume, 'SOURCE')}"), "4096\n", "readahead")
        expect(machine.connections("hostnqn"), [NQN], "the host")
        expect(machine.connections("ctrl_loss_tmo"), ["off"], "how long reads wait")
        expect(machine.connections("kato"), ["120"], "the keep-alive")
        machine.unpublish(volume)
        expect(machine.remains(), [], "what is left as the call returns")
        machine.unpublish(volume)

    with machine.check("pods that start at once share one connection and one page cache"):
        inline = machine.volume("live")
        claims = [persistent(machine, "live", "noexec") for _ in range(2)]
        pods = [inline, *claims]
        expect(machine.calls(*((PUBLISH, it) for it in pods)), [["OK", {}]] * 3, "the answers")
        expect(machine.connections(), ["live"], "the connections")
        # A file system has one number, and its files one page cache.
        expect(len({column(it, "MAJ:MIN") for it in pods}), 1, "the file systems")
        expect(["noexec" in column(it, "VFS-OPTIONS") for it in pods], [0, 1, 1], "noexec")
        machine.unpublish(inline, claims[0])
        expect(machine.read(claims[1]), "first", "the last pod's file")
        machine.unpublish(claims[1])

    with machine.check("a sharded dataset has the right bytes, in a second pod too"):
        pods = [machine.publish(machine.volume("sharded")) for _ in range(2)]
        disks = guest.sh("echo /sys/block/nvme+([0-9])n+([0-9])").split()
        expect(len(disks), 5, "the disks")
        machine.unpublish(pods[0])
        guest.sh(machine.pod(pods[1], COMPARE))
        machine.unpublish(pods[1])


def check_neighbours(machine: Machine, node: Node) -> None:
    guest, forebay = machine.guest, machine.rig.fixtures.forebay

    with machine.check("a process in a mount or on a disk delays the disconnect, and not the call"):
        live, sizes = (machine.publish(machine.volume(it)) for it in ["live", "sizes"])
        disk = f"$(findmnt -no SOURCE {sizes['target_path']})"
        job = guest.sh(f"cd {live['target_path']}; exec 6<{disk}; {LINGER}").strip()
        try:
            machine.unpublish(live, sizes)
            expect(machine.connections(), ["live"] * 2, "the connections")
            expect(machine.read({"target_path": f"/proc/{job}/cwd"}), "first", "the file")
        finally:
            guest.sh(f"kill {job}")

    with machine.check("another container's private copy of a mount does not keep it connected"):
        volume = machine.publish(machine.volume("live"))
        job = guest.sh(f"unshare --mount --propagation private bash -c '{LINGER}'").strip()
        try:
            expect_in(volume["target_path"], guest.sh(f"cat /proc/{job}/mountinfo"))
            machine.unpublish(volume)
            wait_until("the disconnect", lambda: not machine.connections())
        finally:
            guest.sh(f"kill {job}")

    with machine.check("`forebay mount` on the machine shares a pod's connection, and can end it"):
        volume = machine.publish(machine.volume("live"))
        guest.sh(f"{forebay} mount {HOST}:{node.port}/live /mnt/own")
        try:
            machine.unpublish(volume)
            expect(machine.connections("kato"), ["120"], "the connection's keep-alive")
            expect(machine.read({"target_path": "/mnt/own"}), "first", "the file")
        finally:
            guest.sh(f"{forebay} umount /mnt/own")
        expect(machine.connections(), [], "the connections")


def check_restarts(machine: Machine, node: Node) -> None:
    with machine.check("a reader outlives SIGKILL and SIGTERM of the plugin, which then goes on"):
        first = machine.publish(machine.volume("sizes"))
        file = str(EXTENT + 1)
        reader = FileReader(
            machine.guest, f"{first['target_path']}/{file}", f"{EXPECTED}/sizes/{file}"
        )
        try:
            for signal, status in [("KILL", 137), ("TERM", 0)]:
                expect(machine.stop(signal), status, "exit status")
                reader.wait_for_a_whole_pass()
                machine.start()
        finally:
            errors = reader.stop()
        expect(errors, "", "the reader's errors")
        # A repeat asks no server, and a conflict is still known for one.
        node.server.pause()
        try:
            machine.publish(first)
        finally:
            node.server.resume()
        machine.refused(first | {"volume_id": "other"}, "ALREADY_EXISTS", "another volume")
        second = machine.publish(machine.volume("sizes"))
        expect(len(machine.connections()), 1, "the connections")
        machine.unpublish(first, second)

    with machine.check("without its records it still repeats and unpublishes"):
        pods = [machine.publish(machine.volume("live")) for _ in range(2)]
        machine.guest.sh("rm /run/forebay-csi/1/*")
        machine.publish(pods[0])
        machine.unpublish(*pods)


def check_versions(machine: Machine, node: Node, home: Path) -> None:
    with machine.check("a pod keeps its version, a new pod gets the newest, and one can be pinned"):
        old = machine.publish(machine.volume("live"))
        version = node.dataset("live")["nqn"].rpartition(":")[2]
        (home / "live/file").write_text("second")
        node.command("dataset", "refresh", "live")
        pods = [old, machine.volume("live"), machine.volume("live", version=version)]
        texts = [machine.read(machine.publish(it)) for it in pods]
        expect(texts, ["first", "second", "first"], "the files")
        machine.unpublish(*pods)


def check_new_paths(machine: Machine) -> None:
    guest = machine.guest
    with machine.check("a mount that an earlier plugin made gets the address that a server adds"):
        guest.sh(f"""
            ip address add {SECOND}/32 dev lo
            mkdir {HOME}/small; printf small >{HOME}/small/file
        """)
        with GuestNode(machine.rig, {"small": f"{HOME}/small"}) as node:
            volume = machine.publish(machine.volume("small", server="local"))
            expect(len(machine.connections()), 1, "the connections")
            machine.stop("KILL")
            node.stop()
            node.add_tcp_address(SECOND)
            node.start()
            machine.start()
            wait_until("both paths", lambda: machine.connections() == ["live"] * 2, 300)
            require(SECOND in str(machine.connections("address")), "no path has the new address")
            expect(machine.read(volume), "small", "the file")
            machine.unpublish(volume)
            wait_until("the paths to end", lambda: not machine.connections())
