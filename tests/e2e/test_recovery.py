"""What survives a crash at any step, the death of a sandbox or of the block server, and a full disk."""

import contextlib
import itertools
import math
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from e2b import BuildException, Template

from harness import LONG, MIB, PATIENCE, SLOWNESS, host, marks, seeded, steps, wait_for
from harness.guest import ask_witness, background, create, run, start_witness
from harness.server import assert_refused, binary


class Trials:
    """Repeats an operation with a crash at each of its steps in turn, and checks all that was ever acknowledged."""

    def __init__(self, server, counter, settings):
        self.server, self.counter, self.settings = server, counter, settings
        self.id, self.marks, self.snapshots = server.start_sandbox("--timeout", "1d"), set(), {}

    def post(self, action):
        body = {"timeout": 86400} if action in ("connect", "fork") else {}
        return self.server.api("POST", f"/sandboxes/{self.id}/{action}", json=body)

    def crash(self, operation, step):
        """Returns whether the operation came as far as that step."""
        self.marks.add(mark := len(self.marks))
        assert marks.add(self.server, self.id, mark) == self.marks
        act = getattr(self, operation)()
        self.server.settle()
        self.counter.crash_at(step)
        with contextlib.suppress(httpx.TransportError):
            act()
            self.server.settle()
        was_reached = self.counter.disarm()
        print(
            f"{operation}: crashed at step {step}" if was_reached else f"{operation}: has {self.counter.passed} steps"
        )
        if not self.server_answers():
            self.server.crash()
            self.server.start(env=self.settings, within=self.counter)
        self.verify()
        return was_reached

    def server_answers(self):
        with contextlib.suppress(httpx.TransportError):
            return self.server.request("GET", "/health").status_code == 204
        return False

    def crash_at_each_step(self, operation):
        crashes = next(step for step in itertools.count() if not self.crash(operation, step))
        assert crashes > 0

    def crash_at_one_step(self, operation):
        """The first run only counts the steps. Their number varies a little, so a draw may have to be repeated."""
        dice = seeded(operation)
        step = math.inf
        while not self.crash(operation, step):
            assert self.counter.passed > 0, f"{operation} takes no step"
            step = dice.randrange(self.counter.passed)

    def verify(self):
        server = self.server
        assert server.machines_in_use() == len(server.api("GET", "/sandboxes", 200).json())
        for snapshot, expected in self.snapshots.items():
            started = server.start_sandbox(snapshot)
            assert marks.add(server, started) == expected
            server.cli("rm", started)
        self.snapshots = {}
        # Whatever a request made without acknowledging it is whole too.
        for other in {entry["sandboxID"] for entry in server.json("ls")} - {self.id}:
            assert marks.add(server, other) in (self.marks, set())
            server.cli("rm", other)
        for snapshot in server.json("snapshot", "ls"):
            server.cli("snapshot", "rm", snapshot["snapshotID"])
        server.settle()
        assert not list(server.home.glob("local/blobs/*.partial"))

    def create(self):
        return lambda: self.server.api("POST", "/v2/sandboxes", json={"templateID": "base"})

    def pause(self):
        """With the upload, and the removal of the local copies."""
        return lambda: self.post("pause")

    def resume(self):
        self.post("pause").raise_for_status()
        return lambda: self.post("connect")

    def snapshot(self):
        def act():
            if (reply := self.post("snapshots")).is_success:
                self.snapshots[reply.json()["snapshotID"]] = set(self.marks)

        return act

    def fork(self):
        return lambda: self.post("fork")

    def collection(self):
        self.post("pause").raise_for_status()
        return lambda: self.server.api("POST", "/store/gc", json={"grace": 0})

    def build(self):
        # The last command resumed the sandbox with the default timeout.
        self.post("connect")

        def act():
            name = f"crashed-{len(self.marks)}"
            with contextlib.suppress(BuildException, httpx.HTTPError, ConnectionError):
                Template.build(Template().from_template("base").set_envs({"A": name}), name, memory_mb=512, cpu_count=1)
                self.snapshots[name] = set()

        return act

    def eviction(self):
        self.post("pause").raise_for_status()
        # More than the cache holds, and none of it from the guest's own.
        read = "echo 3 >/proc/sys/vm/drop_caches; cat /usr/bin/git /usr/bin/perl /usr/bin/python3 | wc -c"
        return lambda: self.server.cli("exec", "-u", "root", self.id, "sh", "-c", read)


@contextlib.contextmanager
def tmpfs(directory, size):
    """Puts a small filesystem in a directory's place, with a copy of what it holds."""
    aside = directory.with_name("aside")
    aside.mkdir()
    host("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", aside)
    host("cp", "-a", f"{directory}/.", aside)
    host("mount", "--move", aside, directory)
    aside.rmdir()
    try:
        yield
    finally:
        host("umount", "--lazy", directory)


@pytest.mark.expects_errors("the worker ended with signal: 9")
@pytest.mark.timeout(60 * PATIENCE)
def test_a_crash_at_any_step_loses_nothing_that_was_acknowledged(server):
    operations = ["create", "pause", "resume", "snapshot", "fork", "collection"]
    counter, settings = steps.Steps(binary()), {"AENV_POOL_SIZE": "0"}
    with server.configured(within=counter, **settings):
        trials = Trials(server, counter, settings)
        if LONG:
            for operation in [*operations, "build"]:
                trials.crash_at_each_step(operation)
        else:
            for operation in operations:
                trials.crash_at_one_step(operation)
        trials.post("pause")
        assert marks.add(server, trials.id) == trials.marks


@pytest.mark.expects_errors("the worker ended with signal: 9")
@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.long
def test_a_crash_while_the_cache_evicts_gives_no_wrong_byte(server):
    counter, settings = steps.Steps(binary(), steps.PWRITE, "/cache/"), {"AENV_CACHE_SIZE": "8MiB"}
    # Layers that are not stored yet would be read from their local files, past the cache.
    server.settle()
    server.stop()
    shutil.rmtree(server.home / "cache", ignore_errors=True)
    (server.home / "cache").mkdir()
    # On a filesystem of its own, the cache is used for a store that is a directory.
    with tmpfs(server.home / "cache", "16M"), server.configured(within=counter, **settings):
        trials = Trials(server, counter, settings)
        digest = server.cli("exec", trials.id, "md5sum", "/usr/bin/git").stdout
        assert all(trials.crash("eviction", step) for step in range(16))
        reread = "echo 3 >/proc/sys/vm/drop_caches; md5sum /usr/bin/git"
        assert server.cli("exec", "-u", "root", trials.id, "sh", "-c", reread).stdout == digest


def test_a_failed_sandbox_is_restored_from_its_last_snapshot_until_it_is_deleted(server, sandbox):
    sandbox_id, secret = sandbox.sandbox_id, start_witness(sandbox)

    def fail():
        os.kill(server.machine_of(sandbox_id)[1], signal.SIGKILL)
        wait_for(lambda: server.state(sandbox_id) is None, "the end to show")

    assert_refused(server.cli("restore", sandbox_id, check=False), "has not failed")
    marks.add(server, sandbox_id, 1)
    sandbox.pause()
    marks.add(server, sandbox_id, 2)
    fail()
    assert f"aenv restore {sandbox_id}" in server.api("POST", f"/sandboxes/{sandbox_id}/connect", 404).json()["message"]
    server.cli("restore", sandbox_id)
    assert (marks.add(server, sandbox_id, 3), ask_witness(sandbox)) == ({1, 3}, (secret, 2))

    server.cli("snapshot", "rm", sandbox.create_snapshot().snapshot_id)
    marks.add(server, sandbox_id, 4)
    fail()
    server.restart()
    server.cli("restore", sandbox_id)
    assert marks.add(server, sandbox_id) == {1, 3}
    fail()
    assert not sandbox.kill()
    assert_refused(server.cli("restore", sandbox_id, check=False), "hypervisor")


def test_killing_the_whole_block_server_fails_sandboxes_with_the_cause(server, sandbox):
    marks.add(server, sandbox.sandbox_id, 1)
    sandbox.pause()
    marks.add(server, sandbox.sandbox_id, 2)
    server.settle()
    for pid in server.block_server():
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: server.state(sandbox.sandbox_id) is None, "the end to show")
    assert "block server" in server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()["message"]
    server.cli("restore", sandbox.sandbox_id)
    assert marks.add(server, sandbox.sandbox_id) == {1}
    assert run(create(), "echo new") == "new"


def test_a_full_disk_holds_writes_back_refuses_clearly_and_loses_nothing(server):
    server.settle()
    server.stop()
    with (
        ThreadPoolExecutor() as threads,
        tmpfs(server.home / "local", "400M"),
        server.configured(AENV_QUEUE_TIMEOUT="1", AENV_POOL_SIZE="0"),
    ):
        sandbox, doomed = create(), create()
        route, ballast = f"/sandboxes/{sandbox.sandbox_id}", server.home / "local/ballast"
        disk = Path(f"/proc/{server.machine_of(sandbox.sandbox_id)[1]}/root/disk")
        for each in (sandbox, doomed):
            run(each, "head -c 4M /dev/urandom >/dev/shm/data; dd --version")
        write = "read -r; dd if=/dev/shm/data of=copy bs=1M oflag=direct status=none"
        writer = background(sandbox, write, stdin=True)
        doomed_writer = background(doomed, write, stdin=True)
        with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
            while file.write(bytes(MIB)):
                pass
        # On Firecracker a guest's network waits with its writes, so even these requests may not be answered.
        for each in (writer, doomed_writer):
            threads.submit(each.send_stdin, "\n")
        written = threads.submit(writer.wait)
        wait_for(lambda: server.json("top")["diskFreeBytes"] == 0, "the disk to be seen full")
        time.sleep(SLOWNESS)
        for action in ("pause", "snapshots"):
            assert server.api("POST", f"{route}/{action}", 503).json()["error_code"] == "disk_full"
        assert server.api("POST", f"{route}/snapshots", 503, json={"memory": False}).json()["error_code"] == "disk_full"
        assert "its disk" in server.api("POST", "/v2/sandboxes", 429, json={}).json()["message"]
        # The host's cache of a ublk device takes so small a write, and must then keep it.
        assert disk.is_block_device() or not written.done()
        if os.environ["AENV_HYPERVISOR"] != "firecracker":
            assert [each.pid for each in sandbox.commands.list()] == [writer.pid]
        assert doomed.kill()
        assert server.machines_in_use() == 1

        ballast.unlink()
        written.result()
        sandbox.pause()
        run(sandbox.connect(), "dd if=copy iflag=direct bs=1M status=none | cmp - /dev/shm/data")
        sandbox.kill()
        server.settle()
