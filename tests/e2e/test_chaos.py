"""Several clients do everything at once, while the server, its block worker and hypervisors are killed at random."""

import collections
import contextlib
import itertools
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import httpx
import pytest

from harness import LONG, MIB, PATIENCE, SLOWNESS, catalog, leaks, marks, secure, seeded, volumes, wait_for
from harness.teams import published, team

# The lab has one CPU for all of the guests.
IS_FULL_SIZE = LONG and SLOWNESS == 1
CLIENTS = 8 if IS_FULL_SIZE else 4
# Dealt rather than drawn, so that a short run has each of them too.
DECK = ["write", "pause", "snapshot", "rollback", "fork"]
if IS_FULL_SIZE:
    DECK += ["write", "write", "pause", "create", "delete"]
# What must have been acknowledged at least once. A restore shows that a kill hit a sandbox, and not just a pool.
REQUIRED = {"write", "pause", "snapshot", "rollback", "fork", "restore"}
# The buffers of the block server's threads, and the catalog's page caches.
KEPT = 32 * MIB
DAY = 86400
CAN_REPLACE_WORKER = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9)
VICTIMS = ["hypervisor", "server", *["worker"] * CAN_REPLACE_WORKER]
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

    STEPS = 75 if IS_FULL_SIZE else 6
    # What a server's error may blame.
    CAUSES = ("hypervisor", "agent")

    def __init__(self, server, dice):
        self.server = server
        self.dice = dice
        self.deck = []
        # How often each kind of operation has succeeded.
        self.counts = collections.Counter()
        self.sandboxes, self.snapshots, self.numbers = [], {}, itertools.count()
        self.steps, self.is_finished = 0, False

    def request(self, method, path, headers=None, **body):
        deadline = time.monotonic() + 3 * PATIENCE
        while True:
            with contextlib.suppress(httpx.TransportError):
                reply = self.server.api(method, path, headers=headers, json=body)
                if reply.status_code == 404 and reply.json()["error_code"] in LOSSES:
                    raise Lost
                if reply.status_code < 500:
                    assert reply.is_success or reply.status_code == 409 or method == "DELETE", reply.text
                    return reply
                assert any(cause in reply.json()["message"] for cause in self.CAUSES), reply.text
                self.counts["failures with a cause"] += 1
            assert time.monotonic() < deadline, f"{method} {path} is never answered"
            time.sleep(0.1)

    def act(self, sandbox, action, **body):
        return self.request("POST", f"/sandboxes/{sandbox.id}/{action}", **body)

    def mark(self, sandbox, *new):
        return marks.parse(self.execute(sandbox, marks.command(sandbox.id, *new)))

    def execute(self, sandbox, arguments):
        while True:
            self.act(sandbox, "connect", timeout=DAY)
            result = self.server.cli(*arguments, check=False)
            if result.returncode == 0:
                return result.stdout
            assert (result.returncode, "error: " in result.stderr) == (125, True), result

    def rollback_targets(self, sandbox):
        """Only a snapshot that differs from the sandbox can show that a rollback took effect."""
        return [snapshot for snapshot, saved in self.snapshots.items() if saved != sandbox.marks]

    def has_snapshot_for(self, sandbox):
        return bool(self.snapshots)

    def choose(self, sandbox):
        """The next operation in the deck, or one that prepares for it."""
        self.deck = self.deck or self.dice.sample(DECK, len(DECK))
        if self.deck[-1] in ("create", "fork") and len(self.sandboxes) == 2:
            return "delete"
        if self.deck[-1] == "rollback" and not self.rollback_targets(sandbox):
            return "write" if self.has_snapshot_for(sandbox) else "snapshot"
        return self.deck.pop()

    def step(self):
        sandbox = self.dice.choice(self.sandboxes) if self.sandboxes else None
        operation = self.choose(sandbox) if sandbox else "create"
        if operation == "create":
            return self.create()
        snapshot = self.dice.choice(self.rollback_targets(sandbox)) if operation == "rollback" else None
        try:
            return getattr(self, operation)(sandbox, *filter(None, [snapshot]))
        except Lost:
            # The request may have taken effect just before.
            unanswered = {"pause": sandbox.marks, "snapshot": sandbox.marks, "rollback": self.snapshots.get(snapshot)}
            return self.restore(sandbox, {sandbox.saved, unanswered.get(operation)})

    def create(self):
        self.sandboxes.append(Model(self.request("POST", "/v2/sandboxes", timeout=DAY).json()["sandboxID"]))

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
            while self.steps < self.STEPS or (is_lacking() and self.steps < self.STEPS + 50):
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


class Tenant(Client):
    """A member of a team whose quota is just enough. Each sandbox has a volume, and a rule that names a secret."""

    STEPS = 25 if IS_FULL_SIZE else 6
    CAUSES = (*Client.CAUSES, "no node can take", "egress proxy", "volume")

    def __init__(self, key, dice, site):
        super().__init__(key, dice)
        self.site = site
        # The volume that each sandbox writes, which a fork's child does not; and the sandbox of each snapshot.
        self.volumes, self.origins = {}, {}
        # For the volume of each deleted sandbox, the marks that it must have, and those that it may.
        self.left = {}
        self.request("POST", "/secrets", name="key", value="first")

    def clear_strays(self):
        """A fork whose reply was lost has left a child, which takes room in the quota."""
        listed = {entry["sandboxID"] for entry in self.request("GET", "/v2/sandboxes").json()}
        for stray in listed - {sandbox.id for sandbox in self.sandboxes}:
            with contextlib.suppress(Lost):
                self.request("DELETE", f"/sandboxes/{stray}")

    def create(self):
        self.clear_strays()
        name = uuid.uuid4().hex
        while not any(volume["name"] == name for volume in self.request("GET", "/volumes").json()):
            with contextlib.suppress(httpx.TransportError):
                self.server.api("POST", "/volumes", json={"name": name})
        body = {"volumeMounts": [{"name": name, "path": volumes.PATH}], "timeout": DAY}
        body["network"] = {"rules": secure.rules("${e2b.secrets.key}")}
        reply = self.request("POST", "/v2/sandboxes", {"Idempotency-Key": name}, **body)
        assert reply.is_success, reply.text
        self.sandboxes.append(Model(reply.json()["sandboxID"]))
        self.volumes[self.sandboxes[-1].id] = name

    def mark(self, sandbox, *new):
        """The volume follows its sandbox through all that happens to it, so the two have the same marks."""
        in_volume = volumes.parse(self.execute(sandbox, volumes.command(sandbox.id, *new)))
        assert super().mark(sandbox, *new) == in_volume
        return in_volume

    def write(self, sandbox):
        super().write(sandbox)
        value, path = uuid.uuid4().hex, f"/{uuid.uuid4().hex}"
        self.request("POST", "/secrets/key", value=value)
        curl = ("curl", "-fsS", "--retry", "100", "--retry-delay", "1", "--retry-all-errors")
        self.execute(sandbox, ("exec", sandbox.id, "--", *curl, f"https://{secure.API}{path}"))
        assert self.site.seen[path] == [value]

    def has_snapshot_for(self, sandbox):
        return any(self.origins[snapshot] == sandbox.id for snapshot in self.snapshots)

    def rollback_targets(self, sandbox):
        return [snapshot for snapshot in super().rollback_targets(sandbox) if self.origins[snapshot] == sandbox.id]

    def snapshot(self, sandbox):
        super().snapshot(sandbox)
        self.origins[list(self.snapshots)[-1]] = sandbox.id

    def fork(self, sandbox):
        self.clear_strays()
        super().fork(sandbox)
        (used,) = self.request("GET", "/teams").json()
        assert used["sandboxes"] <= used["maxSandboxes"]
        self.clear_strays()

    def delete(self, sandbox):
        """A sandbox that is lost before its delete leaves what it had synced, which is at least its last snapshot."""
        assert self.mark(sandbox) == sandbox.marks
        self.sandboxes.remove(sandbox)
        is_lost = False
        try:
            self.request("DELETE", f"/sandboxes/{sandbox.id}")
        except Lost:
            is_lost = True
        if name := self.volumes.pop(sandbox.id, None):
            self.left[name] = (sandbox.saved if is_lost else sandbox.marks, sandbox.marks)

    def check_what_is_left(self):
        assert self.left
        for name, (least, most) in self.left.items():
            assert least <= volumes.read(self.server, name) <= most
        self.clear_strays()
        assert self.server.json("team", "list")[0]["sandboxes"] == 0


@contextlib.contextmanager
def tenants(server, count):
    with contextlib.ExitStack() as stack:
        stack.enter_context(published(server, "base"))
        site = stack.enter_context(secure.https_host())
        keys = [stack.enter_context(team(server, "--max-sandboxes", "2")) for _ in range(count)]
        made = [Tenant(key, seeded(f"tenant {number}"), site) for number, key in enumerate(keys)]
        yield made
        for tenant in made:
            tenant.check_what_is_left()


def churn(server, victims, settings, clients=None):
    done = threading.Event()
    dice = seeded(f"kills of {victims}")
    kills = collections.Counter()
    clients = clients or [Client(server, seeded(f"client {number} among {victims}")) for number in range(CLIENTS)]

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
        if victim == "proxy":
            return server.processes_of("egress-proxy")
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


def clear_up(server):
    """Removes what was made by requests whose replies were lost."""
    server.kill_sandboxes()
    for snapshot in server.json("snapshot", "ls"):
        server.cli("snapshot", "rm", snapshot["snapshotID"])
    wait_for(lambda: server.machines_in_use() == 0, "the last guest to end")


@pytest.mark.expects_errors("hypervisor", "agent", "the worker ended with signal: 9")
@pytest.mark.timeout((200 if IS_FULL_SIZE else 8) * PATIENCE)
def test_nothing_acknowledged_is_lost_and_nothing_leaks(server):
    with server.configured(AENV_IDLE_AFTER="2"):
        churn(server, VICTIMS, {"AENV_IDLE_AFTER": "2"})
        clear_up(server)
    # A killed server would take its leaks with it, so this half spares it.
    with server.configured(AENV_POOL_SIZE="0"):
        before, first = leaks.holdings(server), leaks.heap(server.processes())
        churn(server, ["hypervisor"], {})
        clear_up(server)
        leaks.assert_released(server, before, 60 * SLOWNESS)
        wait_for(lambda: leaks.heap(server.processes()) < first + KEPT, "the heap to shrink", 60 * SLOWNESS)


@pytest.mark.long
@pytest.mark.expects_errors("hypervisor", "agent", "the worker ended with signal: 9", "the egress proxy ended")
@pytest.mark.timeout(200 * PATIENCE)
def test_teams_keep_their_quotas_volumes_and_secrets(new_server_on_either, registry):
    server = new_server_on_either
    server.settings |= secure.trust() | {"AENV_IDLE_AFTER": "2"}
    server.start()
    server.cli("pull", registry.image("debian"), "--name", "base", "--memory", "256")
    with tenants(server, 3) as clients:
        churn(server, [*VICTIMS, "proxy"], {}, clients)
    clear_up(server)
