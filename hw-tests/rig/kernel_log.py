"""Finds the errors in a guest's kernel log, and names those that several suites provoke."""

import re

WARNING = 4

# The NVMe host logs some failures at the level of information.
TROUBLE = re.compile(r"error|fail|timeout|invalid|corrupt|reconnecting", re.IGNORECASE)

# An admin command, such as a keep-alive, was not answered in time. Linux 6.1, and then 6.12.
ADMIN_TIMEOUT = re.compile(r"queue 0: timeout|QID 0 timeout")

HARMLESS = [
    # Emulation on a busy machine causes these.
    r"hrtimer: interrupt took",
    r"clocksource",
    r"sched: RT throttling",
    # More of a message that is in the log already, and is judged there.
    r"\d+ callbacks suppressed",
    # A disconnect or reset can cancel a keep-alive, which has then no start to be timed from. One
    # that the node leaves unanswered is a timeout, which is reported apart.
    r"failed nvme_keep_alive_end_io",
    r"long keepalive RTT",
    # The answer to --ctrl-loss-tmo=-1.
    r"will reconnect forever",
]

# What the host says while its target is away.
RECONNECTING = [
    r"starting error recovery",
    r"Reconnecting in \d+ seconds",
    r"Failed reconnect attempt",
    r"failed to connect",
    r"failed to (send request|receive icresp|initialize connection)",
    r"receive failed",
    r"no usable path - requeuing I/O",
    r"\(sct 0x3 / sc 0x7[01]\)",
]
# A disconnect finds the node gone.
DISCONNECTING = [r"Property Set error"]
# A connection may end while the kernel is still looking for partitions on its new disk.
NO_PARTITION_TABLE = [
    r"unable to read (RDB block|partition table)",
    r"ldm_validate_partition_table",
    r"partition table beyond EOD",
    r"attempt to access beyond end of device",
]
# The same, with the reads that failed. Readers of other disks report their own errors.
SCAN_CUT_SHORT = [
    r"no available path - failing I/O",
    r"Buffer I/O error on dev \S+, logical block \d, async page read",
    r"I/O error, dev \S+, sector \d\d? ",
    *NO_PARTITION_TABLE,
]


def errors(raw: str, expected: list[str]) -> list[str]:
    """The lines of `dmesg --raw` that report trouble and match no pattern in `expected`."""
    return [
        line
        for level, line in re.findall(r"^<(\d+)>(.*)", raw, re.MULTILINE)
        if int(level) % 8 <= WARNING or TROUBLE.search(line)
        if not any(re.search(pattern, line) for pattern in HARMLESS + expected)
    ]
