"""What a pod may not have, and the code and reason that it gets."""

import select
import socket
from pathlib import Path

from harness.process import run as run_on_host
from harness.process import wait_until
from rig.context import expect, expect_in, require
from rig.guest import HOST
from rig.kernel_state import authentications
from suites.csi.machine import CRUN, KUBELET, NQN, PROPAGATION, PUBLISH, UNPUBLISH, Machine, Request

RED = "nqn.2026-12.org.example:red"
KEYED = "nqn.2026-12.org.example:keyed"
INVALID, UNFIT = "INVALID_ARGUMENT", "FAILED_PRECONDITION"


def run(machine: Machine, home: Path, silent: socket.socket) -> None:
    check_addresses(machine, silent)
    check_requests(machine)
    check_keys(machine, home)
    with machine.check("a second plugin, or one whose mounts would not propagate, does not start"):
        private = dict.fromkeys(PROPAGATION, "rprivate")
        for propagation, reason in [(PROPAGATION, "another `forebay"), (private, "Bidirectional")]:
            expect_in(reason, machine.guest.refused(f"{CRUN} run {machine.plugin(propagation)}"))
        machine.call("Identity/Probe", {})
    check_upgrade(machine, home)


def check_addresses(machine: Machine, silent: socket.socket) -> None:
    def was_called() -> bool:
        return bool(select.select([silent], [], [], 0)[0])

    with machine.check("no attribute makes it connect to an address, or to a forbidden server"):
        address = f"{HOST}:{silent.getsockname()[1]}"
        for attributes, code, part in [
            ({"address": address}, INVALID, "not an attribute"),
            ({"server": address}, INVALID, "must be a short name"),
            ({"server": HOST}, "NOT_FOUND", "has no server"),
            ({"dataset": f"{address}/live"}, INVALID, "must be a short name"),
            ({"dataset": f"live,trsvcid={silent.getsockname()[1]}"}, INVALID, "a short name"),
            ({"server": "silent"}, "PERMISSION_DENIED", "no rule"),
        ]:
            volume = machine.volume("live", "red")
            volume["volume_context"] |= attributes
            machine.refused(volume, code, part)
        require(not was_called(), "the plugin connected to the address")

    with machine.check("a server that hangs fails its own call, and a second one is aborted"):
        stuck, good = machine.volume("live", server="silent"), machine.volume("live")
        codes = [it[0] for it in machine.calls(*((PUBLISH, it) for it in [stuck, stuck, good]))]
        expect(sorted(codes[:2]) + codes[2:], ["ABORTED", "UNAVAILABLE", "OK"], "the codes")
        require(was_called(), "the plugin did not connect to a server that a rule allows")
        machine.unpublish(stuck, good)


def check_requests(machine: Machine) -> None:
    with machine.check("bad attributes, capabilities and paths are refused with their codes"):
        good = machine.volume("live")
        for attributes, code, part in [
            ({"hostNqn": RED}, INVALID, "not an attribute"),
            ({"version": "0" * 32}, "NOT_FOUND", "has no dataset live@000"),
            ({"csi.storage.k8s.io/pod.namespace": "other"}, "PERMISSION_DENIED", "no rule"),
            ({"dataset": "absent"}, "NOT_FOUND", "has no dataset absent"),
        ]:
            context = good["volume_context"] | attributes
            message = machine.refused(good | {"volume_context": context}, code, part)
            require("sizes" not in message, f"another dataset is named in {message!r}")

        mode = {"access_mode": {"mode": "MULTI_NODE_READER_ONLY"}}
        machine.guest.sh(f"mkdir /run/outside; ln -s /run/outside {KUBELET}/pods/link")
        cases: list[tuple[Request, str, str]] = [
            ({"volume_id": ""}, INVALID, "volume_id"),
            ({"target_path": ""}, INVALID, "target_path"),
            ({"target_path": "/run/outside"}, INVALID, "plain path"),
            ({"target_path": f"{KUBELET}/pods/link/mount"}, INVALID, "plain path"),
            ({"target_path": f"{KUBELET}/pods/absent/mount"}, UNFIT, "parent"),
            ({"volume_context": {"dataset": "live"}}, INVALID, "podInfoOnMount"),
            ({"readonly": False}, UNFIT, "readOnly: true"),
            ({"volume_capability": None}, INVALID, "volume_capability"),
            ({"volume_capability": mode | {"block": {}}}, UNFIT, "volumeMode"),
            ({"volume_capability": mode | {"mount": {"fs_type": "ext4"}}}, UNFIT, "fsType"),
            ({"volume_capability": mode | {"mount": {"mount_flags": ["suid"]}}}, INVALID, "nosuid"),
        ]
        for fields, code, part in cases:
            machine.refused(good | fields, code, part)

        machine.publish(good)
        context = good["volume_context"] | {"dataset": "sizes"}
        machine.refused(good | {"volume_context": context}, "ALREADY_EXISTS", "holds live@")
        other = {"volume_id": "other", "target_path": good["target_path"]}
        machine.refused(other, "NOT_FOUND", "another volume", UNPUBLISH)
        expect(machine.read(good), "second", "the file")
        machine.unpublish(good)


def check_keys(machine: Machine, home: Path) -> None:
    def secret(host: str = "host", node: str = "node") -> dict[str, dict[str, str]]:
        files = {"host.key": f"{host}.key", "node.key": f"{node}.key"}
        return {"secrets": {key: (home / file).read_text() for key, file in files.items()}}

    with machine.check("a namespace's keys connect, and no other pod borrows the connection"):
        red = machine.publish(machine.volume("private", "red") | secret())
        expect(machine.read(red), "first", "the file")
        expect(machine.connections("hostnqn"), [RED], "the host")
        second, stranger = machine.volume("private", "red"), machine.volume("private")
        machine.refused(second, "UNAUTHENTICATED", "nodePublishSecretRef")
        machine.refused(second | secret(host="wrong"), "UNAUTHENTICATED", "refused")
        machine.refused(second | secret(node="wrong"), "UNAUTHENTICATED", "did not prove")
        machine.refused(stranger, "NOT_FOUND", "none for this host")
        machine.refused(stranger | secret(), INVALID, "no host NQN")
        version = machine.connections("subsysnqn")[0].rpartition(":")[2]
        pinned = machine.volume("private", version=version)
        machine.refused(pinned, "PERMISSION_DENIED", "does not let in")
        state = machine.guest.sh("cat /run/forebay-csi/1/*.json /run/forebay-mount/1/tended/*")
        require("DHHC" not in state, "a record has a key")

        # The kubelet's repeats bring what the Secret holds by then.
        key = machine.connections("dhchap_secret")
        machine.refused(red | secret(host="wrong"), "UNAUTHENTICATED", "refused")
        expect(machine.connections("dhchap_secret"), key, "the connection's key")
        run_on_host([machine.rig.fixtures.forebay, "key", "--force", home / "host.key"])
        proofs = authentications(machine.guest)
        machine.publish(red | secret())
        wait_until(
            "the kernel to authenticate again", lambda: authentications(machine.guest) != proofs
        )
        key = secret()["secrets"]["host.key"].split()
        expect(machine.connections("dhchap_secret"), key, "the connection's key")
        expect(machine.read(red), "first", "the file")
        machine.unpublish(red)

    with machine.check("two hosts' connections to a version last until its last pod has gone"):
        red = machine.publish(machine.volume("live", "red") | secret())
        other = machine.publish(machine.volume("live"))
        machine.unpublish(red)
        expect(machine.connections("hostnqn"), sorted([NQN, RED]), "the hosts")
        expect(machine.read(other), "second", "the file")
        machine.unpublish(other)


def check_upgrade(machine: Machine, home: Path) -> None:
    with machine.check("new rules and the machine's keys apply to new pods, and an old one stays"):
        old = machine.publish(machine.volume("live"))
        machine.guest.sh(f"""
            echo {KEYED} >/etc/nvme/hostnqn
            install -D -m 600 {home}/machine.key /etc/forebay/host.key
        """)
        machine.refused(machine.volume("private"), "UNAUTHENTICATED", "for its key")
        rules = [{"namespaces": ["team-b"], "datasets": ["private"]}]
        machine.configure({"default": machine.servers["default"] | {"allow": rules}}, keys=True)
        expect(machine.stop("TERM"), 0, "exit status")
        machine.start()
        expect(machine.read(machine.publish(old)), "second", "the old pod's file")
        machine.refused(machine.volume("live"), "PERMISSION_DENIED", "no rule")
        new = machine.publish(machine.volume("private", "team-b"))
        expect(machine.read(new), "first", "the new pod's file")
        machine.unpublish(old, new)
