"""Eight clients do everything at once, while the server, its block worker and hypervisors are killed at random."""

import collections
import contextlib
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from harness import LONG, MIB, PATIENCE, isolation, marks, wait_for

pytestmark = pytest.mark.host_only

CLIENTS = 8
OPERATIONS = 1200 if LONG else 48
# The buffers of the block server's threads, and the catalog's page caches.
KEPT = 32 * MIB
LOSSES = {"sandbox_hypervisor_ended", "sandbox_node_lost", "sandbox_failed"}


@dataclass
class Model:
    id: str
    marks: frozenset = frozenset()
    saved: frozenset = frozenset()


class Lost(Exception):
    pass


class Client:
    """Repeats each request until it is answered, so its model is exact unless the sandbox is lost."""

    def __init__(self, server, seed):
        self.server, self.dice, self.counts = server, random.Random(seed), collections.Counter()
        self.sandboxes, self.snapshots, self.numbers = [], {}, itertools.count()
        self.steps, self.is_finished = 0, False

    def request(self, method, path, **body):
        deadline = time.monotonic() + 3 * PATIENCE
        while True:
            with contextlib.suppress(httpx.TransportError):
                reply = self.server.api(method, path, json={"timeout": 86400, **body})
                if reply.status_code == 404 and reply.json()["error_code"] in LOSSES:
                    raise Lost
                if reply.status_code < 500:
                    assert reply.is_success or reply.status_code == 409 or method == "DELETE", reply.text
                    return reply
                assert any(cause in reply.json()["message"] for cause in ("hypervisor", "agent")), reply.text
                self.counts["failures with a cause"] += 1
            assert time.monotonic() < deadline, f"{method} {path} is never answered"
            time.sleep(0.1)

    def act(self, sandbox, action, **body):
        return self.request("POST", f"/sandboxes/{sandbox.id}/{action}", **body)

    def mark(self, sandbox, *new):
        while True:
            self.act(sandbox, "connect")
            result = self.server.cli(*marks.command(sandbox.id, *new), check=False)
            if result.returncode == 0:
                return marks.parse(result.stdout)
            assert (result.returncode, "error: " in result.stderr) == (125, True), result

    def step(self):
        choices = ["write"] * 4 + ["pause", "pause", "snapshot", "rollback", "fork", "create", "delete"]
        operation = self.dice.choice(choices) if self.sandboxes else "create"
        if operation in ("create", "fork") and len(self.sandboxes) == 2:
            operation = "delete"
        if operation == "rollback" and not self.snapshots:
            operation = "snapshot"
        self.counts[operation] += 1
        if operation == "create":
            return self.sandboxes.append(Model(self.request("POST", "/v2/sandboxes").json()["sandboxID"]))
        sandbox = self.dice.choice(self.sandboxes)
        snapshot = self.dice.choice(list(self.snapshots)) if operation == "rollback" else None
        try:
            return getattr(self, operation)(sandbox, *filter(None, [snapshot]))
        except Lost:
            # The request may have taken effect just before.
            unanswered = {"pause": sandbox.marks, "snapshot": sandbox.marks, "rollback": self.snapshots.get(snapshot)}
            return self.restore(sandbox, {sandbox.saved, unanswered.get(operation)})

    def restore(self, sandbox, possible):
        self.counts["restored"] += 1
        while True:
            with contextlib.suppress(Lost):
                self.act(sandbox, "restore")
                sandbox.marks = sandbox.saved = self.mark(sandbox)
                assert sandbox.marks in possible
                return

    def write(self, sandbox):
        number = next(self.numbers)
        assert self.mark(sandbox, number) == sandbox.marks | {number}
        sandbox.marks |= {number}

    def pause(self, sandbox):
        self.act(sandbox, "pause")
        sandbox.saved = sandbox.marks

    def snapshot(self, sandbox):
        self.snapshots[self.act(sandbox, "snapshots").json()["snapshotID"]] = sandbox.saved = sandbox.marks
        if len(self.snapshots) > 2:
            self.snapshots.pop(oldest := next(iter(self.snapshots)))
            self.request("DELETE", f"/templates/{oldest}")

    def rollback(self, sandbox, snapshot):
        self.act(sandbox, "rollback", snapshotID=snapshot)
        sandbox.marks = sandbox.saved = self.snapshots[snapshot]

    def fork(self, sandbox):
        (result,) = self.act(sandbox, "fork").json()
        if "error" in result:
            assert result["error"]["message"]
        else:
            self.sandboxes.append(Model(result["sandbox"]["sandboxID"], sandbox.marks, sandbox.marks))

    def delete(self, sandbox):
        assert self.mark(sandbox) == sandbox.marks
        self.sandboxes.remove(sandbox)
        with contextlib.suppress(Lost):
            self.request("DELETE", f"/sandboxes/{sandbox.id}")

    def work(self, count):
        try:
            while self.steps < count:
                self.step()
                self.steps += 1
            while self.sandboxes:
                try:
                    self.delete(self.sandboxes[0])
                except Lost:
                    self.restore(self.sandboxes[0], {self.sandboxes[0].saved})
                self.steps += 1
        finally:
            self.is_finished = True
        return self.counts


def churn(server, seed, victims, settings):
    done, dice, kills = threading.Event(), random.Random(seed), collections.Counter()
    clients = [Client(server, seed + number) for number in range(CLIENTS)]
    interrupted = {}

    def have_moved_on():
        return all(client.is_finished or client.steps > steps for client, steps in interrupted.items())

    def kill():
        for victim in itertools.cycle(victims):
            # A slow host would otherwise lose its server again before any repeated request was through.
            if victim == "server":
                wait_for(have_moved_on, "every client to finish a step", 3 * PATIENCE)
            if done.wait(dice.uniform(1, 6) if LONG else dice.uniform(0.5, 3)):
                return
            kills[f"kills of {victim}"] += 1
            if victim == "server":
                server.crash()
                interrupted.update({client: client.steps for client in clients})
                server.start(env=settings)
            elif pids := server.hypervisors() if victim == "hypervisor" else server.block_server()[1:]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(dice.choice(pids), signal.SIGKILL)

    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        killer = threads.submit(kill)
        try:
            work = threads.map(lambda client: client.work(OPERATIONS // CLIENTS // 2), clients)
            counts = sum(work, collections.Counter())
        finally:
            done.set()
        killer.result()
    print(dict(counts + kills))
    # What was made by requests whose replies were lost.
    server.kill_sandboxes()
    for snapshot in server.json("snapshot", "ls"):
        server.cli("snapshot", "rm", snapshot["snapshotID"])
    assert server.machines_in_use() == 0


def holdings(server):
    server.settle()
    processes = [Path(f"/proc/{pid}") for pid in server.processes()]
    links = [os.readlink(each) for process in processes for each in (process / "fd").iterdir()]
    return {
        "processes": len(processes),
        "host": isolation.footprint(),
        "files": [os.listdir(server.home / each) for each in ("run/machines", "run/block/exports", "local/writable")],
        # Connections to the catalog and the block server are kept for reuse, up to a few.
        "descriptors": sorted(
            link for link in links if "socket:" not in link and "catalog" not in link and "pipe:" not in link
        ),
        "few sockets": sum("socket:" in link for link in links) < 40,
    }


def heap(server):
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in server.processes())
    return sum(int(status.split("RssAnon:")[1].split()[0]) for status in statuses) << 10


@pytest.mark.timeout(OPERATIONS * 30)
def test_nothing_acknowledged_is_lost_and_nothing_leaks(server):
    can_replace_worker = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9)
    with server.configured(AENV_IDLE_AFTER="2"):
        churn(server, 100, ["hypervisor", "server", *["worker"] * can_replace_worker], {"AENV_IDLE_AFTER": "2"})
    # A killed server would take its leaks with it, so this half spares it.
    with server.configured(AENV_POOL_SIZE="0"):
        before, first = holdings(server), heap(server)
        churn(server, 200, ["hypervisor"], {})
        with contextlib.suppress(AssertionError):
            wait_for(lambda: holdings(server) == before and heap(server) < first + KEPT, "everything to go", 15)
        assert holdings(server) == before
        print(f"heap: {first // MIB} MiB before, {heap(server) // MIB} after")
        assert heap(server) < first + KEPT
