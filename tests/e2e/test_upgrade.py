"""The present code takes over all that the last release left, and that release's client goes on working."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from e2b import Sandbox

from harness import PATIENCE, marks, outside, secure, volumes, wait_for
from harness.cluster import KEY, Cluster, Member, Postgres, bridge
from harness.guest import ask_witness, run, start_witness, succeeds
from harness.server import assert_refused, binary
from harness.teams import published, team

DAY = 86400
CAPTURED = {"capture_output": True, "text": True, "timeout": PATIENCE}
FILES = "/var/tmp/noise /dev/shm/noise"


@dataclass
class Known:
    """A sandbox, and what it must hold: marks and random files, on disk and in memory, and a live process."""

    id: str
    marks: frozenset
    digests: str
    secret: str
    times_asked: int


def attach(server, sandbox_id):
    options = {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key, "request_timeout": PATIENCE}
    return Sandbox.connect(sandbox_id, timeout=DAY, **options)


def start(server, *arguments):
    return server.start_sandbox(*arguments, "--timeout", str(DAY))


def prepare(server, *arguments):
    sandbox = attach(server, start(server, *arguments))
    digests = run(sandbox, f"for file in {FILES}; do head -c 1M /dev/urandom >$file; done; md5sum {FILES}")
    return Known(sandbox.sandbox_id, marks.add(server, sandbox.sandbox_id, 0), digests, start_witness(sandbox), 1)


def check(server, known):
    """Compares a running sandbox with what is known of it, and then changes it, so that no two checks are alike."""
    assert server.state(known.id) == "running"
    known.marks |= {len(known.marks)}
    known.times_asked += 1
    assert marks.add(server, known.id, len(known.marks) - 1) == known.marks
    reread = f"sync; echo 1 >/proc/sys/vm/drop_caches; md5sum {FILES}"
    assert server.cli("exec", "-u", "root", known.id, "sh", "-c", reread).stdout.strip() == known.digests
    assert ask_witness(attach(server, known.id)) == (known.secret, known.times_asked)


def snapshot(server, known, *arguments):
    return replace(known, id=server.json("snapshot", "create", known.id, *arguments)["snapshotID"])


def check_start_from(server, saved):
    started = replace(saved, id=start(server, saved.id))
    check(server, started)
    server.cli("delete", started.id)


def check_fork(server, known):
    (child,) = server.json("fork", known.id)
    check(server, replace(known, id=child["sandbox"]["sandboxID"]))
    server.cli("delete", child["sandbox"]["sandboxID"])


def resume(server, known):
    server.cli("resume", known.id, "--timeout", str(DAY))
    check(server, known)


def kill_and_restore(server, known, saved):
    """Returns what is known of it afterwards, given what it was last saved as."""
    os.kill(server.machine_of(known.id)[1], signal.SIGKILL)
    wait_for(lambda: server.state(known.id) is None, "the end to show")
    server.cli("restore", known.id)
    restored = replace(saved, id=known.id)
    check(server, restored)
    return restored


def listings(server):
    server.settle()
    return [
        server.json(*command) for command in (["list"], ["snapshot", "list"], ["template", "list"], ["key", "list"])
    ]


def install(source, path):
    """Replaces a binary as a package manager does, under whatever still runs it."""
    shutil.copy(source, path.with_name("incoming"))
    path.with_name("incoming").replace(path)


def runs(pid, path):
    return os.path.samefile(f"/proc/{pid}/exe", path)


def check_teams_and_secrets(server, earlier_key, earlier_sandbox):
    """All that the last release left is the default team's, and its guests can use secrets."""
    keys = server.json("key", "list", env={"AENV_API_KEY": earlier_key})
    assert [(key["team"], key["role"]) for key in keys] == [("default", "admin")] * 2
    assert server.json("team", "list")[0]["sandboxes"] == len(server.json("list"))
    assert server.json("usage")[0]["sandboxSeconds"] > 0

    with team(server) as member:
        assert [member.json(*command) for command in (["list"], ["snapshot", "list"], ["template", "list"])] == [[]] * 3
        member.api("GET", f"/sandboxes/{earlier_sandbox.id}", 404)
        with published(server, "built"):
            assert member.cli("run", "built", "/cat", "/note").stdout == "built before"

    server.cli("secret", "create", "key", stdin="made after")
    sandbox = attach(server, earlier_sandbox.id)
    sandbox.update_network({"rules": secure.rules("${e2b.secrets.key}")})
    with secure.https_host() as site:
        run(sandbox, f"curl -fsS https://{secure.API}/upgraded")
        assert site.seen["/upgraded"] == ["made after"]


def check_volumes(server, earlier_disk, earlier_memory):
    """What the last release stored can have a volume, unless that is a guest's memory."""
    server.cli("volume", "create", "new")
    writer = start(server, earlier_disk.id, *volumes.flag("new"))
    volumes.add(server, writer, 1)
    server.cli("delete", writer)
    assert volumes.read(server, "new") == {1}
    assert_refused(server.cli("start", "-d", earlier_memory.id, *volumes.flag("new"), check=False), "volume", "memory")


@pytest.mark.expects_errors("the worker ended with signal: 9")
@pytest.mark.timeout(40 * PATIENCE)
def test_the_present_code_takes_over_from_the_last_release(new_server_on_either, registry, tmp_path):
    server = new_server_on_either
    server.settings |= secure.trust()
    old = server.client = os.environ["AENV_TEST_LAST_RELEASE"]
    server.program = server.directory / "aenv"
    install(old, server.program)
    server.start()

    server.cli("pull", registry.image("debian"), "--name", "base", "--cpu", "1", "--memory", "256")
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.image('static')}\nCOPY note /note\n")
    (tmp_path / "note").write_text("built before")
    server.cli("build", tmp_path, "--name", "built", "--cpu", "1", "--memory", "128")
    key = server.json("key", "create")["key"]

    running = prepare(server, "base", "--metadata", "kept=yes", "--env", "GIVEN=before")
    attach(server, running.id).update_network({"deny_out": [outside.RESOLVER]})
    named = snapshot(server, running, "--name", "named")
    disk = snapshot(server, running, "--disk-only")
    # From here on it has changes that are in no snapshot, but only in its hypervisor and the block server.
    check(server, running)
    doomed = replace(named, id=start(server, "named"))
    check(server, doomed)
    paused = prepare(server, "base")
    server.cli("pause", paused.id)
    before = listings(server)
    hypervisor = server.machine_of(running.id)[1]
    block_server = server.block_server()

    with server.spawn("exec", "--wait", str(PATIENCE), running.id, "sh", "-c", "echo ready; cat; exit 7") as command:
        assert command.stdout.readline() == "ready\n"
        server.terminate()
        install(binary(), server.program)
        server.start()
        assert (command.communicate("across\n", PATIENCE)[0], command.returncode) == ("across\n", 7)

    assert runs(server.process.pid, server.program)
    assert not runs(block_server[0], server.program)
    assert server.block_server()[0] == block_server[0]
    assert server.machine_of(running.id)[1] == hypervisor
    assert listings(server) == before
    server.cli("list", env={"AENV_API_KEY": key})

    # The sandbox that never stopped.
    check(server, running)
    check_fork(server, running)
    server.cli("pause", running.id)
    resume(server, running)
    sandbox = attach(server, running.id)
    assert run(sandbox, f"echo $GIVEN; curl -fsS {outside.PUBLIC_NAME}").split() == ["before", outside.HOST_ADDRESS]
    assert not succeeds(sandbox, f"curl -fs {outside.RESOLVER}")
    server.cli("rollback", running.id, named.id)
    running = replace(named, id=running.id)
    check(server, running)

    # What was stored.
    kill_and_restore(server, doomed, named)
    server.cli("delete", doomed.id)
    check_fork(server, paused)
    resume(server, paused)
    check_start_from(server, replace(named, id="named"))
    booted = start(server, disk.id)
    assert server.cli("exec", booted, "md5sum", "/var/tmp/noise").stdout.strip() == disk.digests.splitlines()[0]
    server.cli("delete", booted)
    assert server.cli("run", "built", "/cat", "/note").stdout == "built before"

    # The old keeper starts the new binary when its worker ends, and that takes over the old worker's open disks.
    if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 9):
        os.kill(server.block_server()[1], signal.SIGKILL)
        check(server, paused)
        assert runs(server.block_server()[1], server.program)

    # The present client, with the old agent that lives on in the template.
    server.client = binary()
    fresh = prepare(server, "base")
    saved = snapshot(server, fresh)
    check(server, fresh)
    fresh = kill_and_restore(server, fresh, saved)

    check_teams_and_secrets(server, key, running)

    # No old process is left after a stop, and a collection must have spared all that the old release stored.
    server.client = old
    server.settle()
    server.cli("store", "gc", "--grace", "0")
    server.stop()
    assert server.processes() == {}
    server.start()
    for known in (running, paused, fresh):
        resume(server, known)
    check_start_from(server, named)

    server.client = binary()
    check_volumes(server, disk, named)
    server.stop()
    refusal = subprocess.run(
        [old, "serve", "--home", server.home], check=False, env=os.environ | server.settings, **CAPTURED
    )
    assert_refused(refusal, "newer")


@pytest.mark.host_only
@pytest.mark.timeout(20 * PATIENCE)
def test_a_cluster_is_upgraded_one_process_at_a_time(supervise):
    with contextlib.ExitStack() as stack:
        data, store = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(data))
        settings = {"AENV_DATABASE": database.url, "AENV_API_KEY": KEY, "AENV_STORE": store, "AENV_POOL_SIZE": "0"}
        roles = [("gateway", 10), ("gateway", 11), ("node", 20)]
        old_gateway, gateway, node = (stack.enter_context(supervise(Member(*role, settings))) for role in roles)
        for member in (old_gateway, node):
            member.program = member.client = os.environ["AENV_TEST_LAST_RELEASE"]
            member.start()
        Cluster(database, [old_gateway], [node]).wait_until_whole()
        old_gateway.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        known = prepare(old_gateway, "base")

        def use_every_connection(through):
            """The node's connections to the database keep the statements that they have prepared."""
            with ThreadPoolExecutor(16) as threads:
                path = f"/sandboxes/{known.id}/timeout"
                list(threads.map(lambda _: through.api("POST", path, 204, json={"timeout": DAY}), range(64)))
            through.cli("pause", known.id)
            resume(through, known)
            through.cli("template", "list")

        use_every_connection(old_gateway)
        gateway.start()
        for through in (gateway, old_gateway):
            use_every_connection(through)
        for command in (["team", "create", "early"], ["key", "create", "--role", "read-only"]):
            assert_refused(gateway.cli(*command, check=False), node.name, "upgrade it")

        node.terminate()
        node.program = binary()
        node.start()
        Cluster(database, [gateway, old_gateway], [node]).wait_until_ready(node)
        with published(gateway, "base"), team(gateway) as member:
            member.create("base")
            member.through(old_gateway).api("GET", "/v2/sandboxes", 401)
            check(old_gateway, known)
        gateway.kill_sandboxes()
