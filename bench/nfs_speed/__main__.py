"""Measures warm NFS reads for each second of a server's CPU, and how fast a checkpoint returns."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from harness.process import Failure, unwind_on_sigterm
from nfs_speed.checkpoint import checkpoint
from nfs_speed.reads import reads


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/nfs", description=__doc__)
    add = parser.add_argument
    add("--forebay", type=Path, default=Path("target/release/forebay"))
    add("--ganesha", type=Path, help="the peer: a ganesha.nfsd binary. It needs root")
    add("--ganesha-plugins", type=Path, help="where its VFS plug-in is, if not in the usual place")
    add("--read-mib", type=int, default=1024, help="the file to read; 0 for none (default: 1024)")
    add("--write-mib", type=int, default=4096, help="the checkpoint; 0 for none (default: 4096)")
    add("--write-files", type=int, default=8, help="the files in it (default: %(default)s)")
    add("--origin-mib", type=float, default=50, help="its origin's MiB/s (default: %(default)s)")
    add("--seconds", type=float, default=3, help="for each turn of reads (default: %(default)s)")
    add("--rounds", type=int, default=5, help="(default: %(default)s)")
    add("--directory", type=Path, default=Path("/var/tmp"), help="for the files and the drives")
    options = parser.parse_args()
    if options.origin_mib <= 0:
        parser.error("--origin-mib must be above 0")
    if options.write_mib and not 0 < options.write_files <= options.write_mib:
        parser.error("--write-files must be from 1 to --write-mib")
    return options


def main() -> None:
    options = parse_arguments()
    unwind_on_sigterm()
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[-1]})
    parts = [reads] if options.read_mib else []
    for part in parts + [checkpoint] * (options.rounds if options.write_mib else 0):
        with ExitStack() as cleanup:
            home = cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.directory))
            part(options, Path(home), cpus[0], cleanup)


try:
    main()
except Failure as failure:
    sys.exit(f"bench/nfs: {failure}")
