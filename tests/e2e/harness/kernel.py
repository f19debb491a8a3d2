"""What the kernel says of itself: its complaints, and what it holds."""

import os
import re
from pathlib import Path

from . import MIB

LEVEL_OF_ERRORS = 3
# The kernel prints these at the level of mere warnings.
TROUBLE = re.compile(r"WARNING:|BUG:|Call Trace|invoked oom-killer|page allocation failure")
# Each restore sets the debug control register to zero, and the lab's emulated CPU has none for guests.
HARMLESS = re.compile(r"Unhandled WRMSR\(0x1d9\) = 0x0$", re.MULTILINE)


class Log:
    """The kernel's messages from the moment at which this is made."""

    def __init__(self):
        self._descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._descriptor, 0, os.SEEK_END)

    def close(self):
        os.close(self._descriptor)

    def complaints(self):
        """The errors and the signs of bugs since the last call."""
        found = []
        while True:
            try:
                record = os.read(self._descriptor, 8192).decode(errors="replace")
            except BlockingIOError:
                return found
            except BrokenPipeError:
                found.append("the log overflowed, so messages were lost")
                continue
            header, _, message = record.partition(";")
            is_error = int(header.split(",")[0]) % 8 <= LEVEL_OF_ERRORS and not HARMLESS.search(message)
            if is_error or TROUBLE.search(message):
                found.append(message.splitlines()[0])


def readings():
    """Kinds of memory in MiB, and counts of open files and of threads, for the whole host."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    memory = {name.rstrip(":"): int(value) * 1024 / MIB for name, value, *_ in map(str.split, lines)}
    return {
        "available": round(memory["MemAvailable"]),
        "slab": round(memory["SUnreclaim"], 1),
        # KVM's tables are counted apart from those of processes.
        "page tables": round(memory["PageTables"] + memory["SecPageTables"], 1),
        "vmalloc": round(memory["VmallocUsed"], 1),
        "per-CPU": round(memory["Percpu"], 1),
        "files": int(Path("/proc/sys/fs/file-nr").read_text().split()[0]),
        "threads": int(Path("/proc/loadavg").read_text().split()[3].split("/")[1]),
    }


def drop_caches():
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("3")
