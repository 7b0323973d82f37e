"""A Forebay node on loopback, driven only through its config file and command line."""

import http.client
import json
import signal
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.process import Failure, Server, free_port, pinned, run


@dataclass(frozen=True)
class Settings:
    memory: int
    ram: int
    drives: int
    drive_size: int
    datasets: Mapping[str, Mapping[str, str]]
    # Confines the whole process, housekeeping included, to one CPU.
    cpu: int | None = None
    # TOML for the end of the config, which is within the last dataset's table.
    tail: str = ""
    # Listens at every address, on the usual ports. For a network namespace of the caller's own.
    public: bool = False
    # Turns NFS on, and adds these tables to the config.
    nfs: str | None = None
    # For NVMe/TCP, where others must know it before the node starts.
    port: int | None = None


class Node:
    def __init__(
        self, binary: Path, home: Path, settings: Settings, env: Mapping[str, str] | None = None
    ) -> None:
        self.binary = binary
        self.port, self.admin_port = (4420, 9420) if settings.public else (free_port(), free_port())
        self.port = settings.port or self.port
        self.nfs_port = free_port()
        self._home = home
        self._config = home / "forebay.toml"
        self._env = {"AWS_EC2_METADATA_DISABLED": "true", **(env or {})}
        self._prefix = [] if settings.cpu is None else pinned(settings.cpu)
        home.mkdir()
        self.configure(settings)
        self.start()

    def configure(self, settings: Settings) -> None:
        draft = self._config.with_suffix(".new")
        draft.write_text(self._toml(settings))
        draft.replace(self._config)

    def drives(self, count: int) -> list[Path]:
        return [self._home / f"drive{n}" for n in range(count)]

    def _toml(self, settings: Settings) -> str:
        def text(value: object) -> str:
            return json.dumps(str(value), ensure_ascii=False)

        drives = ", ".join(
            f"{{ path = {text(path)}, size = {text(settings.drive_size)} }}"
            for path in self.drives(settings.drives)
        )
        address = "0.0.0.0" if settings.public else "127.0.0.1"
        lines = [
            f"state_dir = {text(self._home / 'state')}",
            f"memory = {text(settings.memory)}",
            "" if settings.cpu is None else f"cores = [{settings.cpu}]",
            "[cache]",
            f"ram = {text(settings.ram)}",
            f"drives = [{drives}]",
            "[listen]",
            f'tcp = ["{address}:{self.port}"]',
            f'admin = "{address}:{self.admin_port}"',
            "" if settings.nfs is None else f'nfs = ["{address}:{self.nfs_port}"]\n{settings.nfs}',
        ]
        for name, keys in settings.datasets.items():
            lines += [f"[dataset.{name}]", *(f"{key} = {text(keys[key])}" for key in keys)]
        return "\n".join([*lines, settings.tail]) + "\n"

    def start(self) -> None:
        command = [*self._prefix, str(self.binary), "serve", "--config", str(self._config)]
        self.server = Server(command, self._home / "forebay.log", self._env)
        self.server.wait_until("be ready", self._ready)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        return self.server.stop(how)

    def _ready(self) -> bool:
        admin = http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=10)
        try:
            admin.request("GET", "/readyz")
            return admin.getresponse().status == 200
        except OSError:
            return False
        finally:
            admin.close()

    def command(self, *words: str) -> str:
        """Runs a command that talks to the node and must succeed."""
        return run([self.binary, *words, "--config", self._config])

    def refused(self, *words: str) -> str:
        """Runs a command that must fail, and returns the complaint."""
        try:
            self.command(*words)
        except Failure as failure:
            return str(failure)
        raise Failure(f"`forebay {' '.join(words)}` was not refused")

    def status(self) -> Any:
        return json.loads(self.command("status", "--json"))

    def metric(self, name: str) -> float:
        """The sum over all its labels."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.admin_port, timeout=10)) as admin:
            admin.request("GET", "/metrics")
            lines = admin.getresponse().read().decode().splitlines()
        wanted = (line for line in lines if line.startswith((f"{name} ", f"{name}{{")))
        return sum(float(line.rpartition(" ")[2]) for line in wanted)

    def dataset(self, name: str) -> Any:
        return next(entry for entry in self.status()["datasets"] if entry["name"] == name)

    def cache_counter(self, name: str) -> int:
        return int(self.status()["cache"][name])

    def wait_until_written(self) -> None:
        """Waits until all that was fetched has reached the drives."""
        self.server.wait_until("write its cache", lambda: self.cache_counter("pending_bytes") == 0)
