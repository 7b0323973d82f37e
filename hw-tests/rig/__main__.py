"""Runs each file in `suites/` on each kernel, with the kernels side by side.

A suite defines `run(rig)`. Suites share one boot, except those that also define
`hardware(directory)`, which returns options for `hw-tests/guest` and gets a boot of its own.
One that tests the node more than the kernel may define `KERNEL`, and runs on others only if asked.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType

import suites
from harness.process import Failure, unwind_on_sigterm
from rig.context import Rig, Tally
from rig.fixtures import Fixtures
from rig.guest import Guest, emulator_crashed, panicked_booting

KERNELS = ["6.1", "6.12"]
BOOTS = 3
SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="hw-tests/run", description="Test against real kernels.")
    add = parser.add_argument
    add("--forebay", type=Path, required=True, help="the binary to test")
    server = parser.add_mutually_exclusive_group(required=True)
    server.add_argument("--minio", type=Path, help="the S3 server: a minio binary")
    server.add_argument("--s3s-fs", type=Path, help="the S3 server: an s3s-fs binary")
    add("--kernel", action="append", choices=KERNELS, help="repeatable (default: all)")
    add("--suite", action="append", choices=SUITES, help="repeatable (default: all)")
    add("--keep", action="store_true", help="keep the working directory, with all logs")
    return parser.parse_args()


def boot(kernel: str, modules: list[ModuleType], fixtures: Fixtures, tally: Tally) -> Path:
    home = Path(tempfile.mkdtemp(prefix=f"{kernel}-", dir=fixtures.home))
    options = modules[0].hardware(home) if hasattr(modules[0], "hardware") else []
    with tally.guard(f"{kernel} guest"), closing(Guest(kernel, home, options)) as guest:
        fixtures.install(guest)
        for module in modules:
            name = module.__name__.rpartition(".")[2]
            Rig(name, guest, fixtures, home / name, tally).run(module.run)
    return home


def run(kernel: str, modules: list[ModuleType], fixtures: Fixtures, tally: Tally) -> None:
    """A boot is made again if it or the emulator crashed, and once if it may have stood still."""
    for left in reversed(range(BOOTS)):
        attempt = Tally()
        home = boot(kernel, modules, fixtures, attempt)
        if left and attempt.failed and emulator_crashed(home):
            why = "QEMU crashed"
        elif left and attempt.failed and panicked_booting(home):
            why = "the kernel panicked as it booted"
        elif left == BOOTS - 1 and 0 < attempt.after_stalls == len(attempt.failed):
            why = "a keep-alive timed out"
        else:
            break
        print(f"AGAIN {attempt.failed[0]}: {why}, so this boot runs again", flush=True)
    tally.passed += attempt.passed
    tally.failed += attempt.failed


def boots(kernel: str, modules: list[ModuleType], is_asked_for: bool) -> list[list[ModuleType]]:
    modules = [it for it in modules if is_asked_for or getattr(it, "KERNEL", kernel) == kernel]
    shared = [module for module in modules if not hasattr(module, "hardware")]
    groups = [shared, *([module] for module in modules if module not in shared)]
    return [group for group in groups if group]


def on_kernel(kernel: str, groups: list[list[ModuleType]], arguments: argparse.Namespace) -> None:
    """Runs in a process of its own, with its own S3 server, and exits with the verdict."""
    # Not /tmp, which may be a tmpfs: drives need direct I/O.
    home = Path(tempfile.mkdtemp(prefix="forebay-hw-", dir="/var/tmp"))
    tally = Tally()
    try:
        with closing(Fixtures(home, arguments.forebay, arguments.minio, arguments.s3s_fs)) as data:
            for group in groups:
                run(kernel, group, data, tally)
    except Failure as failure:
        tally.fail("set-up", str(failure))
    finally:
        if arguments.keep:
            print(f"Kept {home}")
        else:
            shutil.rmtree(home)
    sys.exit(tally.finish())


def main() -> int:
    arguments = parse_arguments()
    unwind_on_sigterm()
    modules = [importlib.import_module(f"suites.{name}") for name in arguments.suite or SUITES]
    is_asked_for = bool(arguments.kernel)
    plans = [(it, boots(it, modules, is_asked_for)) for it in arguments.kernel or KERNELS]
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=on_kernel, args=(kernel, groups, arguments))
        for kernel, groups in plans
        if groups
    ]
    with ExitStack() as cleanup:
        for process in processes:
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.terminate)
        for process in processes:
            process.join()
    return int(any(process.exitcode for process in processes))


sys.exit(main())
