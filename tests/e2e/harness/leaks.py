"""What a server holds on its host, to be compared before and after a test's work.

An idle server still runs `nft` and opens files now and then. So whatever is listed may be gone when it is read, and
only what stays is a leak.
"""

import contextlib
import os
import time
from collections import Counter
from pathlib import Path

from . import PATIENCE, SLOWNESS, isolation

DIRECTORIES = ("run/machines", "run/block/exports", "local/writable")
# Connections to the catalog and the block server are kept for reuse, up to a few.
SPARE_SOCKETS = 40


def unless_gone():
    return contextlib.suppress(FileNotFoundError, ProcessLookupError)


def descriptors(pid):
    targets = []
    with unless_gone():
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with unless_gone():
                targets.append(os.readlink(descriptor))
    return targets


def heap(pids):
    """The bytes of anonymous memory that these processes have."""
    kibibytes = 0
    for pid in pids:
        with unless_gone():
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            kibibytes += sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
    return kibibytes << 10


def holdings(server):
    """Counts its processes, descriptors and files, and what it has changed on the host."""
    server.settle()
    processes = server.processes()
    targets = [target for pid in processes for target in descriptors(pid)]
    reused = ("socket:", "pipe:", "catalog")
    held = Counter(f"process {pid} ({name})" for pid, name in processes.items())
    held.update(f"descriptor {target}" for target in targets if not any(kind in target for kind in reused))
    held.update(f"file {each}/{name}" for each in DIRECTORIES for name in os.listdir(server.home / each))
    held.update(f"{kind}: {value}" for kind, value in isolation.footprint().items())
    held["surplus socket"] = max(0, sum("socket:" in target for target in targets) - SPARE_SOCKETS)
    return held


def assert_released(server, before, patience=PATIENCE):
    """Waits until the server holds nothing beyond `before`, and otherwise names what it kept."""
    deadline = time.monotonic() + patience
    while kept := holdings(server) - before:
        assert time.monotonic() < deadline, f"after {patience} s the server still holds {dict(kept)}"
        time.sleep(0.2 * SLOWNESS)
