"""Thousands of pauses and forks neither lose data nor wear the host's kernel down.

Such churn has coincided with the loss of whole machines, so it runs only in the lab, where a crash is contained.
"""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import PATIENCE, host, images, kernel, leaks, seeded, wait_for

CYCLES = int(os.environ.get("AENV_TEST_CYCLES", "2000"))
THREADS = 3
DAY = 86400
FILES = ["/dev/shm/a", "/dev/shm/b", "/dev/shm/c", "/on-disk"]
# It takes and frees pages whenever the guest runs. Starting a process is slow in the lab, so it starts none.
CHURNER = """/busybox mkfifo /never; block=x; while [ ${#block} -lt 65536 ]; do block=$block$block; done
while :; do
    n=$((n + 1)); echo "$block$block$block$block" >/dev/shm/churn$((n % 4)); : >/dev/shm/churn$(((n + 2) % 4))
    echo $n >>/dev/shm/rounds; read -t 1 <>/never
done"""
# How much more the host may hold, with no sandbox left, than it did after the first cycles.
ALLOWANCE = {"slab": 16, "page tables": 2, "vmalloc": 8, "per-CPU": 4, "files": 64, "threads": 32}
ALLOWANCE_OF_AVAILABLE = 192


class Line:
    """One sandbox after another, each the last one resumed or its child, and the files that it must have."""

    def __init__(self, server, name):
        self.server = server
        self.dice = seeded(name)
        self.files = {}
        self.sandbox = server.api("POST", "/v2/sandboxes", 201, json={"templateID": "churn", "timeout": DAY}).json()

    def post(self, action, expect, **body):
        return self.server.api("POST", f"/sandboxes/{self.sandbox['sandboxID']}/{action}", expect, json=body)

    def file(self, method, path, **options):
        address = self.sandbox["sandboxID"], self.sandbox["envdAccessToken"]
        reply = self.server.agent(*address, method, "/files", params={"path": path}, **options)
        assert reply.status_code == 200, f"{method} {path} in {address[0]}: {reply.text}"
        return reply.content

    def check(self, path):
        is_intact = self.file("GET", path) == self.files[path]
        assert is_intact, f"{path} has changed in {self.sandbox['sandboxID']}"

    def delete(self, sandbox):
        self.server.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}", 204)

    def cycle(self, number):
        path = self.dice.choice(FILES)
        # The file is about to be replaced, so this is the longest that it has had to last.
        if path in self.files:
            self.check(path)
        self.files[path] = self.dice.randbytes(self.dice.choice([4096, 65536]))
        self.file("POST", path, content=self.files[path], headers={"Content-Type": "application/octet-stream"})
        if number % 2:
            parent = self.sandbox
            (result,) = self.post("fork", 201, count=1, timeout=DAY).json()
            assert "sandbox" in result, result
            self.sandbox = result["sandbox"]
            self.delete(parent)
        else:
            self.post("pause", 204)
            self.post("connect", 201, timeout=DAY)

    def finish(self):
        for path in self.files:
            self.check(path)
        rounds = self.file("GET", "/dev/shm/rounds").split()
        assert [int(number) for number in rounds] == list(range(1, len(rounds) + 1))
        wait_for(lambda: len(self.file("GET", "/dev/shm/rounds").split()) > len(rounds), "the churner to go on")
        self.delete(self.sandbox)


def churn(server, log, name, cycles):
    """Shares the cycles among the threads. The first failure stops them all."""
    lock = threading.Lock()
    has_failed = threading.Event()
    started = time.monotonic()
    finished = 0

    def count_cycle():
        nonlocal finished
        with lock:
            finished += 1
            assert log.complaints() == []
            if finished % 20 == 0 or finished == cycles:
                pace = (time.monotonic() - started) / finished
                print(f"{name}: {finished} of {cycles} cycles, {pace:.1f} s each, {kernel.readings()}", flush=True)

    def work(thread):
        try:
            line = Line(server, f"{name} {thread}")
            for number, _ in enumerate(range(thread, cycles, THREADS), thread):
                if has_failed.is_set():
                    return
                line.cycle(number)
                count_cycle()
            line.finish()
        except BaseException:
            has_failed.set()
            raise

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(work, range(THREADS)))


def at_rest(server):
    server.settle()
    kernel.drop_caches()
    return kernel.readings()


def growth(before, after):
    """The readings that have moved by more than they may."""
    grown = {name: after[name] - before[name] for name, most in ALLOWANCE.items() if after[name] - before[name] > most}
    if before["available"] - after["available"] > ALLOWANCE_OF_AVAILABLE:
        grown["available"] = after["available"] - before["available"]
    return grown


@pytest.fixture
def lab():
    # Only the lab's init makes this.
    if not Path("/run/lab/job").is_dir():
        pytest.fail("this could crash the machine that it runs on; run it in the lab, with scripts/test churn")


@pytest.mark.timeout(4 * PATIENCE + 60 * CYCLES)
def test_churn_loses_no_data_and_leaves_the_kernel_as_it_was(lab, new_server, tmp_path):
    layout = images.Layout(tmp_path / "image")
    host("umoci", "init", "--layout", layout.directory)
    (layout.directory / "index.json").write_text('{"schemaVersion": 2, "manifests": []}')
    busybox = Path("/bin/busybox").read_bytes()
    layout.add("churn", {"busybox": busybox, "bin": None, "bin/sh": busybox}, {})
    # With no pool, a server at rest has no machine, and each start makes one from nothing.
    server = new_server.start("--pool-size", "0")
    template = ["--name", "churn", "--cpu", "1", "--memory", "128", "--start-cmd", CHURNER]
    server.cli("pull", f"oci:{layout.directory}", *template, "--ready-cmd", "test -s /dev/shm/rounds")

    with contextlib.closing(kernel.Log()) as log:
        churn(server, log, "warming up", 2 * THREADS)
        wait_for(lambda: not os.listdir(server.home / "run/block/exports"), "the template's memory to be closed", 180)
        before = at_rest(server)
        held = leaks.holdings(server)
        print(f"at rest before: {before}", flush=True)
        churn(server, log, "churning", CYCLES)
        leaks.assert_released(server, held, 180)
        # The kernel frees namespaces and page tables a while after their last user has gone.
        with contextlib.suppress(AssertionError):
            wait_for(lambda: not growth(before, at_rest(server)), "all to go", 180)
        after = at_rest(server)
        print(f"at rest after: {after}", flush=True)
        assert growth(before, after) == {}
        assert log.complaints() == []
