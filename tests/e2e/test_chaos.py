"""Several clients do everything at once, while the server, its block worker and hypervisors are killed at random."""

import collections
import contextlib
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import httpx
import pytest

from harness import LONG, MIB, PATIENCE, SLOWNESS, catalog, leaks, marks, seeded, wait_for

# The lab has one CPU for all of the guests.
IS_FULL_SIZE = LONG and SLOWNESS == 1
CLIENTS = 8 if IS_FULL_SIZE else 4
STEPS = 75 if IS_FULL_SIZE else 6
# Dealt rather than drawn, so that a short run has each of them too.
DECK = ["write", "pause", "snapshot", "rollback", "fork"]
if IS_FULL_SIZE:
    DECK += ["write", "write", "pause", "create", "delete"]
# What must have been acknowledged at least once. A restore shows that a kill hit a sandbox, and not just a pool.
REQUIRED = {"write", "pause", "snapshot", "rollback", "fork", "restore"}
# The buffers of the block server's threads, and the catalog's page caches.
KEPT = 32 * MIB
DAY = 86400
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

    def __init__(self, server, dice):
        self.server = server
        self.dice = dice
        self.deck = []
        # How often each kind of operation has succeeded.
        self.counts = collections.Counter()
        self.sandboxes, self.snapshots, self.numbers = [], {}, itertools.count()
        self.steps, self.is_finished = 0, False

    def request(self, method, path, **body):
        deadline = time.monotonic() + 3 * PATIENCE
        while True:
            with contextlib.suppress(httpx.TransportError):
                reply = self.server.api(method, path, json=body)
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
            self.act(sandbox, "connect", timeout=DAY)
            result = self.server.cli(*marks.command(sandbox.id, *new), check=False)
            if result.returncode == 0:
                return marks.parse(result.stdout)
            assert (result.returncode, "error: " in result.stderr) == (125, True), result

    def rollback_targets(self, sandbox):
        """Only a snapshot that differs from the sandbox can show that a rollback took effect."""
        return [snapshot for snapshot, saved in self.snapshots.items() if saved != sandbox.marks]

    def choose(self, sandbox):
        """The next operation in the deck, or one that prepares for it."""
        self.deck = self.deck or self.dice.sample(DECK, len(DECK))
        if self.deck[-1] in ("create", "fork") and len(self.sandboxes) == 2:
            return "delete"
        if self.deck[-1] == "rollback" and not self.rollback_targets(sandbox):
            return "write" if self.snapshots else "snapshot"
        return self.deck.pop()

    def step(self):
        sandbox = self.dice.choice(self.sandboxes) if self.sandboxes else None
        operation = self.choose(sandbox) if sandbox else "create"
        if operation == "create":
            return self.sandboxes.append(Model(self.request("POST", "/v2/sandboxes", timeout=DAY).json()["sandboxID"]))
        snapshot = self.dice.choice(self.rollback_targets(sandbox)) if operation == "rollback" else None
        try:
            return getattr(self, operation)(sandbox, *filter(None, [snapshot]))
        except Lost:
            # The request may have taken effect just before.
            unanswered = {"pause": sandbox.marks, "snapshot": sandbox.marks, "rollback": self.snapshots.get(snapshot)}
            return self.restore(sandbox, {sandbox.saved, unanswered.get(operation)})

    def restore(self, sandbox, possible):
        while True:
            with contextlib.suppress(Lost):
                self.act(sandbox, "restore", timeout=DAY)
                sandbox.marks = sandbox.saved = self.mark(sandbox)
                assert sandbox.marks in possible
                self.counts["restore"] += 1
                return

    def write(self, sandbox):
        number = next(self.numbers)
        assert self.mark(sandbox, number) == sandbox.marks | {number}
        sandbox.marks |= {number}
        self.counts["write"] += 1

    def pause(self, sandbox):
        self.counts["pause"] += self.act(sandbox, "pause").is_success
        sandbox.saved = sandbox.marks

    def snapshot(self, sandbox):
        self.snapshots[self.act(sandbox, "snapshots").json()["snapshotID"]] = sandbox.saved = sandbox.marks
        self.counts["snapshot"] += 1
        if len(self.snapshots) > 2:
            self.snapshots.pop(oldest := next(iter(self.snapshots)))
            self.request("DELETE", f"/templates/{oldest}")

    def rollback(self, sandbox, snapshot):
        self.counts["rollback"] += self.act(sandbox, "rollback", snapshotID=snapshot).is_success
        sandbox.marks = sandbox.saved = self.snapshots[snapshot]

    def fork(self, sandbox):
        (result,) = self.act(sandbox, "fork", timeout=DAY).json()
        if "error" in result:
            assert result["error"]["message"]
        else:
            self.sandboxes.append(Model(result["sandbox"]["sandboxID"], sandbox.marks, sandbox.marks))
            self.counts["fork"] += 1

    def delete(self, sandbox):
        assert self.mark(sandbox) == sandbox.marks
        self.sandboxes.remove(sandbox)
        with contextlib.suppress(Lost):
            self.request("DELETE", f"/sandboxes/{sandbox.id}")

    def work(self, is_lacking):
        """Takes its steps, and then a bounded number more for as long as `is_lacking` says that the run needs them."""
        try:
            while self.steps < STEPS or (is_lacking() and self.steps < STEPS + 50):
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


def churn(server, victims, settings):
    done = threading.Event()
    dice = seeded(f"kills of {victims}")
    kills = collections.Counter()
    clients = [Client(server, seeded(f"client {number} among {victims}")) for number in range(CLIENTS)]

    def lacking():
        missed = {name for name in REQUIRED if not any(client.counts[name] for client in clients)}
        return missed | {f"a kill of a {victim}" for victim in victims if not kills[victim]}

    def progress():
        return {client: client.steps for client in clients}

    def have_moved_on(since):
        return all(client.is_finished or client.steps > steps for client, steps in since.items())

    def targets(victim):
        if victim == "worker":
            return server.block_server()[1:]
        if "restore" not in lacking():
            return server.hypervisors()
        # Until a sandbox has been hit, the pools' machines are spared.
        machines = catalog.query(server, "SELECT detail FROM sandboxes WHERE state = 'running'")
        return server.hypervisors_in(*(server.home / "run/machines" / name for (name,) in machines))

    def kill():
        at_last_crash = {}
        for victim in itertools.cycle(victims):
            # A slow host would otherwise lose its server again before any repeated request was through.
            if victim == "server":
                wait_for(partial(have_moved_on, at_last_crash), "every client to finish a step", 3 * PATIENCE)
            if done.wait(SLOWNESS * (dice.uniform(1, 6) if IS_FULL_SIZE else dice.uniform(0.5, 3))):
                return
            if victim == "server":
                server.crash()
                kills[victim] += 1
                at_last_crash = progress()
                server.start(env=settings)
            elif pids := targets(victim):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(dice.choice(pids), signal.SIGKILL)
                    kills[victim] += 1
                # Likewise it would lose guests faster than it could restore them.
                before = progress()
                wait_for(lambda before=before: progress() != before or done.is_set(), "a step", 3 * PATIENCE)

    with ThreadPoolExecutor(CLIENTS + 1) as threads:
        killer = threads.submit(kill)
        try:
            list(threads.map(lambda client: client.work(lacking), clients))
        finally:
            done.set()
        killer.result()
    print("succeeded:", dict(sum((client.counts for client in clients), collections.Counter())), "killed:", dict(kills))
    assert not lacking()
    # What was made by requests whose replies were lost.
    server.kill_sandboxes()
    for snapshot in server.json("snapshot", "ls"):
        server.cli("snapshot", "rm", snapshot["snapshotID"])
    assert server.machines_in_use() == 0


@pytest.mark.expects_errors("hypervisor", "agent", "the worker ended with signal: 9")
@pytest.mark.timeout((200 if IS_FULL_SIZE else 8) * PATIENCE)
def test_nothing_acknowledged_is_lost_and_nothing_leaks(server):
    can_replace_worker = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9)
    with server.configured(AENV_IDLE_AFTER="2"):
        churn(server, ["hypervisor", "server", *["worker"] * can_replace_worker], {"AENV_IDLE_AFTER": "2"})
    # A killed server would take its leaks with it, so this half spares it.
    with server.configured(AENV_POOL_SIZE="0"):
        before, first = leaks.holdings(server), leaks.heap(server.processes())
        churn(server, ["hypervisor"], {})
        leaks.assert_released(server, before, 60 * SLOWNESS)
        wait_for(lambda: leaks.heap(server.processes()) < first + KEPT, "the heap to shrink", 60 * SLOWNESS)
