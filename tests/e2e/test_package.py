"""The Python package's client, on real guests."""

import asyncio
import errno
import hashlib
import os
import shutil
import signal
import sys
from datetime import datetime, timezone
from pathlib import Path

import httpx
import pytest
from aenv_sandbox import (
    OFFLINE,
    CannotStart,
    Client,
    CommandTimeout,
    NotFound,
    OutputLost,
    RequestError,
    Result,
    ResultUnknown,
    SandboxLost,
    SandboxPaused,
    TooLarge,
    Unavailable,
    UnknownUser,
    command,
)

from harness import LONG, MIB, PATIENCE, SLOWNESS, host, seeded, wait_for
from harness.relay import Relay
from test_exactly_once import COUNTED, LISTING, RESERVE, START, Cutter

pytestmark = [pytest.mark.anyio, pytest.mark.host_only]

# Prints the processes whose arguments have the number that marks them in these tests.
SURVIVORS = "pgrep -af 'sleep 700[3]'"
TREE = "setsid sleep 7003 & (sleep 7003 &); echo begun; sleep 7003"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(server):
    async with Client(server.url, server.key, wait=PATIENCE) as client:
        yield client


@pytest.fixture
async def sandbox(client):
    return await client.create("base")


async def shell(sandbox, script, **options):
    result = await sandbox.run(script, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode().strip()


async def take_runs(sandbox):
    return int(await shell(sandbox, "touch runs; wc -l <runs; rm runs"))


async def through(relay, server, sandbox, call):
    """Gives `call` the sandbox as a client sees it from behind a relay, which must make all of its cuts."""
    with relay:
        async with Client(relay.url, server.key, wait=PATIENCE) as client:
            outcome = await call(await client.connect(sandbox.id))
    assert relay.cuts_left == 0
    return outcome


async def begun(sandbox, script, **options):
    """Starts a command, and gives its task once it has written something."""
    has_written = asyncio.Event()
    task = asyncio.create_task(sandbox.run(script, on_output=lambda *_: has_written.set(), **options))
    await has_written.wait()
    return task


def nap(server, sandbox):
    server.cli("pause", sandbox.id)
    server.cli("resume", sandbox.id)


async def test_a_command_gets_what_it_is_given_and_its_failure_is_a_result(client):
    sandbox = await client.create("base", env={"A": "sandbox", "B": "sandbox"})
    script = 'echo "$A $B $PWD $(id -un)"; cat; printf "\\377" >&2; exit 3'
    result = await sandbox.run(script, env={"B": "é $x"}, cwd="/tmp", user=0, stdin=b"\0\xff")
    assert result == Result(3, "sandbox é $x /tmp root\n".encode() + b"\0\xff", b"\xff")
    assert (await sandbox.run(["printf", "[%s]", "a b", "", "$A"])).stdout == b"[a b][][$A]"
    assert await sandbox.run(["cat"]) == Result(0, b"", b"")
    commands = ["kill -TERM $$", "kill -KILL $$", "exit 124", ["absent"], ["/etc/passwd"]]
    assert [(await sandbox.run(each, timeout=PATIENCE)).exit_code for each in commands] == [143, 137, 124, 127, 126]

    with pytest.raises(UnknownUser, match="nobody-here"):
        await sandbox.run("id", user="nobody-here")
    with pytest.raises(CannotStart, match="/absent") as refusal:
        await sandbox.run("id", cwd="/absent")
    assert refusal.value.errno == errno.ENOENT
    with pytest.raises(CannotStart, match="NUL"):
        await sandbox.run("echo \0")
    for options in [{"service": "absent"}, {"service": "a\nb"}, {"timeout": 0}, {"max_output": -1}]:
        with pytest.raises(RequestError):
            await sandbox.run("id", **options)
    with pytest.raises(NotFound, match="aenv pull"):
        await client.create("team/absent:1")
    with pytest.raises(NotFound):
        await client.connect("../nodes")


async def test_large_arguments_input_and_output_arrive_whole_over_cut_connections(server, sandbox):
    words = ["x" * 65535] * 16
    assert await shell(sandbox, ["sh", "-c", 'printf %s "$@" | wc -c', "sh", *words]) == str(16 * 65535)

    data = seeded("input").randbytes(50 * MIB if LONG else 2 * MIB)
    relay = Relay(server.port, limit=len(data) // 5, cuts=4)
    result = await through(relay, server, sandbox, lambda far: far.run("echo ran >>runs; cat", stdin=data))
    assert (result.exit_code, result.stdout == data, result.was_interrupted) == (0, True, True)
    assert await take_runs(sandbox) == 1

    # The command has had this input, and the client cannot know.
    cutter = Cutter(server, b"POST /process.Process/SendInput", lambda: None, received=1)
    result = await through(cutter, server, sandbox, lambda far: far.run(["md5sum"], stdin=data[:MIB]))
    assert result.stdout.split()[0].decode() == hashlib.md5(data[:MIB]).hexdigest()

    assert await sandbox.run(["head", "-c", "1"], stdin=b"x" * MIB) == Result(0, b"x", b"")
    pieces = []
    result = await sandbox.run("seq 30000; echo e >&2", max_output=6, on_output=lambda *piece: pieces.append(piece))
    assert result == Result(0, b"30000\n", b"e\n", is_truncated=True)
    assert b"".join(data for stream, data in pieces if stream == "stdout").decode() == host("seq", "30000")


async def test_a_command_runs_once_wherever_its_start_is_cut(server, sandbox):
    points = [(request, point) for request in (RESERVE, START) for point in ("sent", "received")]
    cases = [(request, point, lambda: nap(server, sandbox)) for request, point in points]
    for request, point, action in [*cases, (START, "received", server.restart)]:
        cutter = Cutter(server, request, action, **{point: 1})
        result = await through(cutter, server, sandbox, lambda far: far.run(COUNTED, stdin=b"input"))
        assert (result.exit_code, result.stdout, result.stderr) == (7, b"input", b"complaint\n"), (request, point)
        assert await take_runs(sandbox) == 1, (request, point)


async def test_a_command_that_cannot_be_followed_has_no_result(server, client, sandbox, monkeypatch):
    snapshot = await sandbox.snapshot()
    cutter = Cutter(server, START, lambda: server.cli("rollback", sandbox.id, snapshot), received=1)
    with pytest.raises(ResultUnknown, match="rollback"):
        await through(cutter, server, sandbox, lambda far: far.run(COUNTED))
    assert await take_runs(sandbox) == 0
    await client.delete_snapshot(snapshot)

    with pytest.raises(RequestError, match="too old"):
        await through(Cutter(server, START, None, old_agent=True), server, sandbox, lambda far: far.run(COUNTED))
    assert await take_runs(sandbox) == 0

    # Without a reservation the command does not wait for its client, as if that had been away for too long.
    async def no_reservation(_agent):
        return {"Aenv-Call-Id": "unreserved"}

    def await_end():
        server.cli("exec", sandbox.id, "sh", "-c", "until [ -e written ]; do sleep 0.1; done")

    monkeypatch.setattr(command.Agent, "reserve", no_reservation)
    monkeypatch.setattr(command.Agent, "recover", lambda *_, **__: asyncio.to_thread(await_end))
    relay = Relay(server.port, limit=50_000, cuts=1)
    with pytest.raises(OutputLost):
        await through(relay, server, sandbox, lambda far: far.run("head -c 12M /dev/zero; touch written"))


async def test_a_timeout_or_a_cancellation_kills_the_tree_and_an_exit_does_not(server, sandbox):
    # A busy guest can use up a short timeout before the tree has grown.
    for seconds in (0.5, 4, PATIENCE / 2):
        with pytest.raises(CommandTimeout) as timeout:
            await sandbox.run(TREE, timeout=seconds)
        if timeout.value.stdout:
            break
    assert timeout.value.stdout == b"begun\n"
    assert (await sandbox.run(SURVIVORS)).stdout == b""

    task = await begun(sandbox, TREE)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await sandbox.run(SURVIVORS)).stdout == b""

    with pytest.raises(ZeroDivisionError):
        await sandbox.run(TREE, on_output=lambda *_: 1 / 0)
    assert (await sandbox.run(SURVIVORS)).stdout == b""

    await shell(sandbox, "sleep 7003 &")
    assert len((await sandbox.run(SURVIVORS)).stdout.splitlines()) == 1


async def test_a_timeout_counts_after_a_cut_unless_the_cut_may_have_caused_it(server, sandbox):
    # With the start's own stream cut, the timeout is learnt from one that was attached later.
    relay = Relay(server.port, limit=20_000, cuts=1)
    with pytest.raises(CommandTimeout) as timeout:
        await through(relay, server, sandbox, lambda far: far.run("seq 9000; sleep 7003", timeout=SLOWNESS * 1.5))
    assert host("seq", "9000").encode().startswith(timeout.value.stdout)

    def await_end():
        wait_for(lambda: server.cli("exec", sandbox.id, "pgrep", "-x", "cat", check=False).returncode, "the timeout")

    # It would have ended at once, had its input come.
    cutter = Cutter(server, START, await_end, received=1)
    with pytest.raises(ResultUnknown, match="held it up"):
        await through(cutter, server, sandbox, lambda far: far.run(["cat"], stdin=b"input", timeout=0.5))


async def test_a_start_that_arrives_after_its_cancellation_is_refused(server, sandbox, monkeypatch):
    held = asyncio.Queue()
    send = command.Agent.send

    def hold_the_start(agent, method, route, **options):
        if route.endswith("Start") and b"runs" in options["body"]:
            held.put_nowait(send(agent, method, route, **options))
            raise asyncio.CancelledError
        return send(agent, method, route, **options)

    monkeypatch.setattr(command.Agent, "send", hold_the_start)
    with pytest.raises(asyncio.CancelledError):
        await sandbox.run(COUNTED)
    monkeypatch.undo()
    async with held.get_nowait() as reply:
        assert b"already_exists" in await reply.read()
    assert await take_runs(sandbox) == 0


async def test_a_command_waits_out_a_pause_and_a_new_call_does_not(server, sandbox):
    async with Client(server.url, server.key, wait=0.2) as hasty:
        far = await hasty.connect(sandbox.id)
        task = await begun(far, "echo before; until [ -e go ]; do sleep 0.1; done; echo after")
        await sandbox.pause()
        await sandbox.pause()
        with pytest.raises(SandboxPaused):
            await far.run("true")
        await asyncio.sleep(0.5)
        await sandbox.resume()
        await sandbox.write_file("go", "")
        assert await task == Result(0, b"before\nafter\n", b"", was_interrupted=True)


async def test_the_end_of_a_sandbox_is_an_error_with_its_cause(server, client):
    async def kill_hypervisor(sandbox):
        os.kill(server.machine_of(sandbox.id)[1], signal.SIGKILL)

    async def crash_guest(sandbox):
        with pytest.raises(SandboxLost):
            await sandbox.run("echo c >/proc/sysrq-trigger", user="root")

    for end, code, is_from_guest in [
        (lambda sandbox: sandbox.set_timeout(0.5), "sandbox_timeout", False),
        (lambda sandbox: sandbox.delete(), "sandbox_deleted", False),
        (kill_hypervisor, "sandbox_hypervisor_ended", False),
        (crash_guest, "sandbox_guest_panic", True),
    ]:
        async with await client.create("base") as sandbox:
            task = await begun(sandbox, TREE)
            await end(sandbox)
            for call in (task, sandbox.read_file("/etc/passwd"), sandbox.pause()):
                with pytest.raises(SandboxLost) as loss:
                    await call
                assert (loss.value.code, loss.value.is_from_guest) == (code, is_from_guest)


async def test_a_sandbox_without_a_timeout_lives_as_long_as_its_client(server):
    async with Client(server.url, server.key, lease=20 * SLOWNESS) as client:
        sandbox = await client.create("base")
        # The renewals that are refused during a pause are not the last.
        await sandbox.pause()
        await asyncio.sleep(2.5 * SLOWNESS)
        server.cli("resume", sandbox.id, "--timeout", str(19 * SLOWNESS))
        first_deadline = server.info(sandbox.id)["endAt"]
        await asyncio.to_thread(wait_for, lambda: server.info(sandbox.id)["endAt"] != first_deadline, "a renewal")
    left = datetime.fromisoformat(server.info(sandbox.id)["endAt"]) - datetime.now(timezone.utc)
    assert left.total_seconds() <= 20 * SLOWNESS
    assert [task for task in asyncio.all_tasks() if "renew" in repr(task)] == []


async def test_a_start_makes_one_sandbox_and_a_cancelled_one_leaves_none(server, client):
    labels = {"a b&": "100% = é+"}
    with Cutter(server, b"POST /v2/sandboxes", lambda: None, received=1) as cutter:
        async with Client(cutter.url, server.key) as far:
            sandbox = await far.create("base", metadata=labels)
    assert cutter.has_cut.is_set()
    assert [entry["sandboxID"] for entry in await client.list(labels)] == [sandbox.id]
    assert await client.list({"a b&": "other"}) == []

    task = asyncio.create_task(client.create("base", metadata={"is": "cancelled"}))
    await asyncio.sleep(0.01)
    task.cancel()
    outcome = await asyncio.gather(task, return_exceptions=True)
    # On a busy machine the start can win the race.
    assert len(await client.list({"is": "cancelled"})) == (not isinstance(outcome[0], asyncio.CancelledError))


async def test_forks_snapshots_policies_and_ports(server, client):
    sandbox = await client.create("base", network={**OFFLINE, "allowPublicTraffic": False})
    await sandbox.write_file("state", "saved")
    snapshot = await sandbox.snapshot()
    copies = [*await sandbox.fork(2), await client.create(snapshot)]
    assert await asyncio.gather(*(copy.read_file("state") for copy in copies)) == [b"saved"] * 3
    await client.delete_snapshot(snapshot)
    assert await client.request("GET", "/snapshots", params={"sandboxID": sandbox.id}) == []

    assert (await sandbox.info())["network"]["denyOut"] == ["0.0.0.0/0"]
    await sandbox.set_network({"denyOut": ["203.0.113.0/24"]})
    assert (await sandbox.info())["network"]["denyOut"] == ["203.0.113.0/24"]
    with pytest.raises(RequestError, match="denyOut"):
        await sandbox.set_network({"deny_out": ["0.0.0.0/0"]})

    endpoint = sandbox.endpoint(8080)
    assert "port is not open" in httpx.get(endpoint.url, headers=endpoint.headers, timeout=PATIENCE).text

    cutter = Cutter(server, f"POST /sandboxes/{sandbox.id}/fork".encode(), lambda: None, received=1)
    with pytest.raises(Unavailable, match="not repeated"):
        await through(cutter, server, sandbox, lambda far: far.fork())
    assert len(await client.list()) == 5


async def test_a_checkpoint_brings_sandboxes_back_and_voids_the_commands_that_it_undoes(server, client):
    job = {"job": "saved"}
    running, paused, deleted = [await client.create("base", metadata=job) for _ in range(3)]
    await asyncio.gather(*(each.write_file("state", each.id) for each in (running, paused, deleted)))
    await paused.pause()
    begun_before = await begun(running, TREE)
    with Cutter(server, b"POST /checkpoints", lambda: None, received=1) as cutter:
        async with Client(cutter.url, server.key) as far:
            made = await far.checkpoints.create("step-1", job)
    assert (cutter.has_cut.is_set(), made["sandboxCount"]) == (True, 3)
    await client.checkpoints.wait_until_stored("step-1")
    assert [(entry["name"], entry["storage"]) for entry in await client.checkpoints.list()] == [("step-1", "stored")]
    with pytest.raises(RequestError, match="exists"):
        await client.checkpoints.create("step-1", job)

    begun_after = await begun(running, f"rm state; {TREE}")
    await deleted.delete()
    restored = await client.checkpoints.restore("step-1")
    for task in (begun_before, begun_after):
        with pytest.raises(ResultUnknown):
            await task
    assert (await paused.info())["state"] == "paused"
    await paused.resume()
    for sandbox in (running, paused, deleted):
        assert await sandbox.read_file("state") == await restored[sandbox.id].read_file("state") == sandbox.id.encode()
    # The older command is a part of the restored state, which its failed call must leave alone.
    assert len((await running.run(SURVIVORS)).stdout.splitlines()) >= 3

    await client.checkpoints.delete("step-1")
    with pytest.raises(NotFound):
        await client.checkpoints.restore("step-1")


async def test_a_record_outlives_its_sandbox(client):
    async with await client.create("base", metadata={"kept": "a record"}) as sandbox:
        await sandbox.run(["sh", "-c", "exit 3"], user="root")
    [entry] = await client.list({"kept": "a record"}, ended=True)
    assert (entry["sandboxID"], entry["code"]) == (sandbox.id, "sandbox_deleted")
    [ran] = (await sandbox.record())["commands"]
    assert (ran["argv"], ran["user"], ran["exit"]["code"]) == (["sh", "-c", "exit 3"], "root", 3)


async def test_files_and_trees_arrive_whole_over_cut_connections(server, sandbox, tmp_path):
    data = seeded("file").randbytes(3 * MIB // 2)
    name = "new/a b&c#d%2F+é"
    cutter = Cutter(server, b"POST /files", lambda: None, sent=MIB)
    await through(cutter, server, sandbox, lambda far: far.write_file(name, data))
    cutter = Cutter(server, b"GET /files", lambda: None, received=MIB)
    assert await through(cutter, server, sandbox, lambda far: far.read_file(name)) == data

    tree = tmp_path / "tree"
    (tree / "inner/empty").mkdir(parents=True)
    (tree / "inner" / ("long-é" * 30)).write_bytes(data)
    host("sh", "-c", "echo x >tool; chmod 751 tool; ln tool same; ln -s ../tool inner/link", cwd=tree)
    # Only files keep their times through a download.
    listing = LISTING.replace(" %Ts", " %l") + "; find . -type f -printf '%Ts\\n' | sort"
    expected = host("sh", "-c", listing, cwd=tree)
    cutter = Cutter(server, b"PUT /archive", lambda: nap(server, sandbox), sent=MIB)
    await through(cutter, server, sandbox, lambda far: far.upload(tree, "copy"))
    assert await shell(sandbox, listing, cwd="copy") == expected.strip()

    await shell(sandbox, "ln -s /etc/passwd copy/reward; mkfifo copy/pipe")
    cutter = Cutter(server, b"GET /archive", lambda: None, received=MIB)
    left_out = await through(cutter, server, sandbox, lambda far: far.download("copy", tmp_path / "back"))
    assert (sorted(left_out), host("sh", "-c", listing, cwd=tmp_path / "back")) == (["pipe", "reward"], expected)

    await sandbox.upload(tree / "inner/link", "/opt/made/renamed", user="root")
    assert await shell(sandbox, "stat -c '%U %a %F' /opt/made/renamed") == "root 751 regular file"
    await sandbox.download("/opt/made/renamed", tmp_path / "made/again")
    assert (tmp_path / "made/again").read_text() == "x\n"

    await shell(sandbox, "ln -s loop loop")
    for call, error in [
        (sandbox.read_file("loop"), RequestError),
        (sandbox.download("loop", tmp_path / "loop"), RequestError),
        (sandbox.run("true", cwd="loop"), CannotStart),
        (sandbox.read_file("copy/pipe"), RequestError),
        (sandbox.write_file("copy/pipe", "x"), RequestError),
        (sandbox.download("copy/pipe", tmp_path / "pipe"), RequestError),
        (sandbox.read_file("absent"), NotFound),
        (sandbox.download("absent", tmp_path / "absent"), NotFound),
        (sandbox.read_file(name, max_bytes=len(data) - 1), TooLarge),
        (sandbox.download("copy", tmp_path / "large", max_bytes=MIB), TooLarge),
        (sandbox.write_file("copy", "x"), RequestError),
        (sandbox.upload(tree / "tool", "copy/"), RequestError),
        (sandbox.upload(tree / "absent", "absent"), FileNotFoundError),
    ]:
        with pytest.raises(error):
            await call


@pytest.mark.long
async def test_more_commands_than_a_usual_pool_has_connections_can_wait_for_one_another(sandbox):
    count = 300
    await shell(sandbox, "mkfifo gate")
    # Each blocks until the gate opens, which takes one more connection.
    tasks = await asyncio.gather(*(begun(sandbox, ["sh", "-c", f"echo {n}; : <gate"]) for n in range(count)))
    await shell(sandbox, "sleep 7003 >gate &")
    assert [result.stdout for result in await asyncio.gather(*tasks)] == [b"%d\n" % n for n in range(count)]


def test_pip_installs_a_package_that_works_as_its_readme_says(server, tmp_path):
    source = shutil.copytree(Path(__file__).parents[2] / "python", tmp_path / "python")
    installed = tmp_path / "installed"
    options = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", installed)
    host(sys.executable, "-m", "pip", "install", *options, source)
    assert (installed / "aenv_sandbox/py.typed").exists()

    example = (source / "README.md").read_text().split("```python\n")[1].split("```")[0]
    environment = server.environment(PYTHONPATH=installed)
    assert host(sys.executable, "-c", example, env=environment, cwd=tmp_path).startswith("0 6.")
    assert "exec" in host(installed / "bin/aenv-docker", "--help", env=environment)
    assert server.json("list") == []
