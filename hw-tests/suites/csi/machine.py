"""The guest as a Kubernetes machine: crun runs the containers, and this plays the kubelet."""

import json
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import kubernetes
from harness.process import Failure, run, tail, wait_until
from rig import kernel_state
from rig.context import Rig, expect, expect_in, require
from rig.fixtures import EXPECTED
from rig.guest import HW_TESTS

# Not the default, so that the chart must pass it on.
KUBELET = "/run/kubelet"
NAME = "gpu-1"
NQN = f"nqn.2026-12.org.example:{NAME}"
HOME = "/run/csi"
SETTINGS = f"{HOME}/settings"
READY = "ready socket="
CRUN = "crun --cgroup-manager=disabled"
PRIVILEGES = [f"CAP_{it}" for it in ["SYS_ADMIN", "SYS_MODULE", "SYS_PTRACE", "DAC_OVERRIDE"]]
PROPAGATION = {"None": "rprivate", "Bidirectional": "rshared"}
PUBLISH, UNPUBLISH = "Node/NodePublishVolume", "Node/NodeUnpublishVolume"

Request = dict[str, Any]


def unpack_image(forebay: Path, home: Path) -> Path:
    """Builds the image, and has umoci check it and make it a bundle for a runtime."""
    build = HW_TESTS.parent / "tools/build-container"
    cache = Path.home() / ".cache/forebay-test/debian"
    archive = run([build, "--fast", "--binary", forebay, "--cache", cache, "--output", home])
    (home / "layout").mkdir()
    run(["tar", "--extract", "--file", archive.strip(), "--directory", home / "layout"])
    tag = run(["umoci", "list", "--layout", home / "layout"]).strip()
    run(["umoci", "unpack", "--rootless", "--image", f"{home}/layout:{tag}", home / "bundle"])
    return home / "bundle"


def bind(source: str, destination: str, *options: str) -> Any:
    return {"type": "bind", "source": source, "destination": destination, "options": options}


def tmpfs(destination: str) -> Any:
    return {"type": "tmpfs", "source": "tmpfs", "destination": destination, "options": []}


class Machine:
    def __init__(self, rig: Rig, programs: Path, home: Path, servers: Any) -> None:
        self.rig, self.guest, self.servers = rig, rig.guest, servers
        self._programs, self._home = programs, home
        self._published: list[Request] = []
        self._count = 0
        (home / "csi.pb").write_bytes(kubernetes.csi_descriptor(programs))
        self.guest.sh(f"""
            modprobe -r -a nvme-tcp erofs
            [[ -s /etc/machine-id ]] || echo {"1" * 32} >/etc/machine-id
            mkdir -p /etc/nvme; echo {NQN} >/etc/nvme/hostnqn
            mount --mkdir --make-shared -t tmpfs kubelet {KUBELET}
            mkdir {KUBELET}/pods {HOME} {SETTINGS}; cd {HOME}; mkfifo questions answers; : >log
        """)
        self.configure(servers)
        self.guest.sh(f"""
            cd {HOME}
            {sys.executable} {HW_TESTS}/in-guest/csi_client.py {home}/csi.pb {self.socket} \\
              questions answers &>client.log &
            echo $! >client.pid
        """)
        bundle = unpack_image(rig.fixtures.forebay, home)
        self._root = bundle / "rootfs"
        self._image = json.loads((bundle / "config.json").read_text())["process"]

    def configure(self, servers: Any, **host: object) -> None:
        """Renders the chart for the plugin's next start."""
        values = {"servers": servers, "host": {"kubeletDirectory": KUBELET, **host}}
        objects = kubernetes.render(self._programs, self._home, values)
        self._pod = objects["DaemonSet"]["spec"]["template"]["spec"]
        self._containers = {it["name"]: it for it in self._pod["containers"]}
        # Where the registrar tells the kubelet to call.
        flags = dict(it.split("=", 1) for it in self._containers["registrar"]["args"])
        self.socket = flags["--kubelet-registration-path"]
        self.driver = objects["CSIDriver"]["metadata"]["name"]
        for name, text in objects["ConfigMap"]["data"].items():
            self.guest.sh(f"echo {shlex.quote(text)} >{SETTINGS}/{name}")

    def _bundle(self, process: Any, namespaces: list[str], mounts: list[Any]) -> str:
        """Returns crun's arguments for a new container of the image."""
        self._count += 1
        is_shared = any("rshared" in it["options"] for it in mounts)
        config = {
            "ociVersion": "1.0.2",
            "root": {"path": str(self._root)},
            "process": {"cwd": "/", "env": self._image["env"]} | process,
            "mounts": [{"type": "proc", "source": "proc", "destination": "/proc"}, *mounts],
            "linux": {
                "namespaces": [{"type": it} for it in ["mount", "ipc", *namespaces]],
                "rootfsPropagation": "rshared" if is_shared else "rprivate",
            },
        }
        file = f"{HOME}/{self._count}.json"
        self.guest.sh(f"echo {shlex.quote(json.dumps(config))} >{file}")
        return f"--bundle {HOME} --config {file} container{self._count}"

    def plugin(self, propagation: Mapping[str, str] = PROPAGATION) -> str:
        """The plugin's container, with what the DaemonSet gives it and no more."""
        # All containers here have one root, through which no plugin may leave state to the next.
        container, mounts = self._containers["plugin"], [tmpfs("/run")]
        volumes = {it["name"]: it for it in self._pod["volumes"]}
        for mount in container["volumeMounts"]:
            source = volumes[mount["name"]].get("hostPath", {"path": SETTINGS})
            if source.get("type") == "DirectoryOrCreate":
                self.guest.sh(f"[[ -d {source['path']} ]] || mkdir -p {source['path']}")
            access = "ro" if mount.get("readOnly") else "rw"
            sharing = propagation[mount.get("mountPropagation", "None")]
            mounts.append(bind(source["path"], mount["mountPath"], "rbind", access, sharing))
        arguments = [it.replace("$(NODE_NAME)", NAME) for it in container["args"]]
        variables = [f"{it['name']}={it.get('value', NAME)}" for it in container["env"]]
        privileges = PRIVILEGES if container["securityContext"]["privileged"] else []
        process = {
            "args": self._image["args"] + arguments,
            "env": self._image["env"] + variables,
            "capabilities": dict.fromkeys(["bounding", "effective", "permitted"], privileges),
        }
        own = {"network": "hostNetwork", "pid": "hostPID"}
        return self._bundle(process, [it for it in own if not self._pod.get(own[it])], mounts)

    def start(self) -> None:
        command = f"{CRUN} run --pid-file {HOME}/pid {self.plugin()}"
        earlier = self.log().count(READY)
        self.guest.sh(f"""
            cd {HOME}; rm -f pid status
            {{ set +e; {command}; echo $? >status; }} &>>log &
        """)

        def is_ready() -> bool:
            require(not self._has_ended(), "the plugin ended")
            return self.log().count(READY) > earlier

        try:
            wait_until("the plugin", is_ready)
            expect(self.call("Identity/Probe", {}), {"ready": True}, "the probe")
        except Failure as failure:
            raise Failure(f"{failure}\nThe plugin's log:\n{tail(self.log())}") from failure

    def stop(self, signal: str) -> int:
        self.guest.sh(f"kill -{signal} $(<{HOME}/pid)")
        wait_until("the plugin's end", self._has_ended)
        return int(self.guest.sh(f"echo $(<{HOME}/status)"))

    def _has_ended(self) -> bool:
        return self.guest.succeeds(f"[[ -s {HOME}/status ]]")

    def log(self) -> str:
        return self.guest.sh(f"cat {HOME}/log")

    def calls(self, *calls: tuple[str, Request]) -> Any:
        """Makes them all at once. Returns a code, and a response or a message, for each."""
        return self.guest.json(f"""
            cd {HOME}; exec 4<>questions 5<>answers
            echo {shlex.quote(json.dumps(calls))} >&4
            # The client has a deadline of its own. A read that times out keeps what it has got.
            until IFS= read -r -t 1 -u 5 part; do
              line+=$part
              kill -0 $(<client.pid) || {{ echo 'The client ended:'; cat client.log; false; }}
            done
            echo "$line$part"
        """)

    def call(self, method: str, request: Request) -> Any:
        [[code, answer]] = self.calls((method, request))
        expect(code, "OK", f"{method}, which answered {answer!r}")
        return answer

    def refused(self, request: Request, code: str, part: str, method: str = PUBLISH) -> str:
        [[actual, message]] = self.calls((method, request))
        expect(actual, code, f"the code of {message!r}")
        expect_in(part, message)
        return str(message)

    def volume(self, dataset: str, namespace: str = "team-a", **attributes: str) -> Request:
        """What the kubelet sends for a new pod's inline volume."""
        self._count += 1
        parent = f"{KUBELET}/pods/{self._count}/volumes/kubernetes.io~csi/data"
        self.guest.sh(f"mkdir -p {parent}")
        pod = {"pod.namespace": namespace, "pod.name": "job", "pod.uid": str(self._count)}
        pod |= {"serviceAccount.name": "default", "ephemeral": "true"}
        attributes |= {f"csi.storage.k8s.io/{key}": value for key, value in pod.items()}
        self._published.append(
            {
                "volume_id": f"csi-{self._count}",
                "target_path": f"{parent}/mount",
                "volume_capability": {"mount": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}},
                "readonly": True,
                "volume_context": {"dataset": dataset, **attributes},
            }
        )
        return self._published[-1]

    def publish(self, volume: Request) -> Request:
        self.call(PUBLISH, volume)
        return volume

    def unpublish(self, *volumes: Request) -> None:
        fields = ["volume_id", "target_path"]
        calls = [(UNPUBLISH, {key: volume[key] for key in fields}) for volume in volumes]
        expect(self.calls(*calls), [["OK", {}]] * len(calls), "unpublishing")

    def pod(self, volume: Request, script: str) -> str:
        """A command that runs a script as nobody, with no capability and no network."""
        user = {"uid": 65534, "gid": 65534}
        process = {"args": ["sh", "-ec", script], "user": user, "noNewPrivileges": True}
        # Not `ro`: the plugin's own mount must be.
        mounts = [bind(volume["target_path"], "/data", "rbind"), bind(EXPECTED, "/right", "rbind")]
        mounts.append(tmpfs("/dev"))
        return f"{CRUN} run {self._bundle(process, ['network', 'pid'], mounts)}"

    def read(self, volume: Request) -> str:
        """The file of a small dataset, past the page cache, so that it takes a connection."""
        return self.guest.sh(f"dd if={volume['target_path']}/file iflag=direct bs=4k status=none")

    def connections(self, attribute: str = "state") -> list[str]:
        return kernel_state.controllers(self.guest, attribute)

    def remains(self) -> list[str]:
        """Mounts, their directories, records and connections."""
        mounts = kernel_state.mounts(self.guest, KUBELET)
        files = self.guest.sh(f"""
            shopt -s nullglob dotglob
            echo {KUBELET}/pods/*/volumes/*/data/* /run/forebay-csi/1/*
        """)
        return mounts + files.split() + self.connections("subsysnqn")

    @contextmanager
    def check(self, behaviour: str) -> Iterator[None]:
        """A check that must itself leave nothing behind, since every later one would then fail."""
        has_passed = False
        with self.rig.check(behaviour):
            self._published.clear()
            try:
                yield
                wait_until("nothing to be left", lambda: not self.remains())
                has_passed = True
            except Failure as failure:
                report = f"{failure}\nThere were {self.remains()}. The log:\n{tail(self.log())}"
                raise Failure(report) from failure
        if not has_passed:
            self.unpublish(*self._published)
            wait_until("what the failed check left to go", lambda: not self.remains(), 30)
