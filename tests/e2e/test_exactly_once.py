"""A command or a transfer happens once and in full, wherever a pause or a lost connection falls."""

import base64
import contextlib
import json
import random
import select
import signal
import socket
import threading
import time

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, SLOWNESS, host, wait_for
from harness.guest import create, run
from harness.relay import Relay

START = b"POST /process.Process/Start"
RESERVE = b"POST /process.Process/Reserve"
COUNTED = "echo ran >>runs; cat; echo complaint >&2; exit 7"
LISTING = "find . -printf '%p %y %m %Ts\\n' | LC_ALL=C sort; find . -type f | LC_ALL=C sort | xargs cksum"


class Cutter(Relay):
    """Calls `action` once, at a chosen point of the first request that begins with `request`, and cuts its connection.

    That is when `sent` bytes of the request, or else `received` bytes of its reply, have come. The last piece is lost.
    With `old_agent`, the agent seems not to know reservations, like those in snapshots of the first release.
    """

    def __init__(self, server, request, action, sent=None, received=None, old_agent=False):
        super().__init__(server.port, limit=None, cuts=1)
        self.request, self.action, self.old_agent = request, action, old_agent
        self.limits = {"sent": sent, "received": received}
        self.has_cut = threading.Event()

    def finish_request(self, client, _client_address):
        counts = None
        with socket.create_connection(("127.0.0.1", self.port)) as server, contextlib.suppress(ConnectionError):
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if self.cuts_left and data.startswith(self.request):
                    self.cuts_left, counts = 0, {"sent": 0, "received": 0}
                way = "sent" if source is client else "received"
                if counts and self.limits[way]:
                    counts[way] += len(data)
                    if counts[way] >= self.limits[way]:
                        self.action()
                        self.has_cut.set()
                        return
                if self.old_agent:
                    data = data.replace(RESERVE, b"POST /process.Process/Unknown")
                (server if source is client else client).sendall(data)


def cli_through(cutter, server, verb, *arguments, then=lambda: None, stdin=""):
    """Runs `aenv` through a `Cutter`, calls `then` after that, and gives the exit code and both outputs."""
    with cutter, server.spawn(verb, "--url", cutter.url, "--wait", str(PATIENCE), *arguments) as command:
        wait_for(lambda: cutter.has_cut.is_set() or command.poll() is not None, "the cut")
        then()
        stdout, stderr = command.communicate(stdin, PATIENCE)
    assert cutter.has_cut.is_set(), stderr
    return command.returncode, stdout, stderr


def take_runs(sandbox):
    return int(run(sandbox, "touch runs; wc -l <runs; rm runs"))


def test_exec_runs_once_wherever_its_start_is_cut(server, sandbox):
    arguments = ("exec", sandbox.sandbox_id, "sh", "-c", COUNTED)
    for request, point in [(RESERVE, "sent"), (RESERVE, "received"), (START, "sent"), (START, "received")]:
        cutter = Cutter(server, request, sandbox.pause, **{point: 1})
        result = cli_through(cutter, server, *arguments, then=sandbox.connect, stdin="input")
        assert (result, take_runs(sandbox)) == ((7, "input", "complaint\n"), 1), (request, point)

    def await_end():
        wait_for(lambda: not sandbox.commands.list(), "the command to end")

    cutter = Cutter(server, START, await_end, received=1)
    result = cli_through(cutter, server, "exec", "-t", sandbox.sandbox_id, "sh", "-c", "echo ran | tee -a runs; exit 7")
    assert (result, take_runs(sandbox)) == ((7, "ran\n", ""), 1)

    cutter = Cutter(server, START, server.restart, received=1)
    assert (cli_through(cutter, server, *arguments, stdin="input"), take_runs(sandbox)) == (
        (7, "input", "complaint\n"),
        1,
    )


def test_exec_runs_once_when_a_pause_races_its_start(server, sandbox):
    for milliseconds in (10, 25, 50, 100):
        with server.spawn("exec", "--wait", str(PATIENCE), sandbox.sandbox_id, "sh", "-c", COUNTED) as command:
            time.sleep(milliseconds / 1000 * SLOWNESS)
            sandbox.pause()
            sandbox.connect()
            assert (*command.communicate("input", PATIENCE), command.returncode) == ("input", "complaint\n", 7)
        assert take_runs(sandbox) == 1


@pytest.mark.host_only
def test_a_command_waits_for_its_client_rather_than_lose_output(server, sandbox):
    size = 5 * MIB

    def await_stall():
        blocked = "grep -s pipe_write /proc/$(pgrep -x head)/wchan || true"
        wait_for(lambda: run(sandbox, f"sleep 1; {blocked}") or not sandbox.commands.list(), "the command to stall")

    cutter = Cutter(server, START, lambda: (sandbox.pause(), sandbox.connect(), await_stall()), received=1)
    code, stdout, stderr = cli_through(cutter, server, "exec", sandbox.sandbox_id, "head", "-c", str(size), "/dev/zero")
    assert (code, len(stdout), stderr) == (0, size, "")


@pytest.mark.host_only
def test_exec_does_not_repeat_a_command_that_a_rollback_made_the_sandbox_forget(server, sandbox):
    snapshot = sandbox.create_snapshot().snapshot_id
    cutter = Cutter(server, START, lambda: server.cli("rollback", sandbox.sandbox_id, snapshot), received=1)
    code, stdout, stderr = cli_through(cutter, server, "exec", sandbox.sandbox_id, "sh", "-c", COUNTED)
    assert (code, stdout, take_runs(sandbox)) == (125, "", 0)
    assert "result is unknown" in stderr
    assert "rollback" in stderr
    server.cli("snapshot", "rm", snapshot)


@pytest.mark.host_only
def test_exec_joins_no_output_from_before_a_rollback_to_output_from_after_it(server, sandbox):
    script = "echo ready; until [ -e go ]; do sleep 0.1; done; cat go; touch written; sleep 7001"
    with server.spawn("exec", sandbox.sandbox_id, "sh", "-c", script) as command:
        assert command.stdout.readline() == "ready\n"
        snapshot = sandbox.create_snapshot().snapshot_id
        run(sandbox, "echo first >new; mv new go")
        assert command.stdout.readline() == "first\n"
        command.send_signal(signal.SIGSTOP)
        server.cli("rollback", sandbox.sandbox_id, snapshot)
        run(sandbox, "echo another history >new; mv new go; until [ -e written ]; do sleep 0.1; done")
        command.send_signal(signal.SIGCONT)
        assert (command.wait(PATIENCE), command.stdout.read()) == (125, "")
        assert "rollback" in command.stderr.read()
    server.cli("snapshot", "rm", snapshot)


def test_a_fork_holds_no_command_for_the_parents_client_and_a_rollback_is_noticed_without_output(server, sandbox):
    script = "touch ready; until [ -e go ]; do sleep 0.1; done; head -c 1M /dev/zero; touch written"
    with server.spawn("exec", "--wait", "24h", sandbox.sandbox_id, "sh", "-c", script) as command:
        run(sandbox, "until [ -e ready ]; do sleep 0.1; done")
        snapshot = sandbox.create_snapshot().snapshot_id
        run(create(snapshot), "touch go; until [ -e written ]; do sleep 0.1; done")

        server.cli("rollback", sandbox.sandbox_id, snapshot)
        assert command.wait(PATIENCE) == 125
        assert "rollback" in command.stderr.read()
    server.cli("snapshot", "rm", snapshot)


@pytest.mark.host_only
def test_exec_asks_an_old_agent_only_once(server, sandbox):
    arguments = ("exec", sandbox.sandbox_id, "sh", "-c", COUNTED)
    cutter = Cutter(server, START, lambda: None, received=1, old_agent=True)
    assert (cli_through(cutter, server, *arguments, stdin="input"), take_runs(sandbox)) == (
        (7, "input", "complaint\n"),
        1,
    )

    cutter = Cutter(server, START, lambda: None, sent=1, old_agent=True)
    code, _, stderr = cli_through(cutter, server, *arguments)
    assert (code, take_runs(sandbox)) == (125, 0)
    assert "too old" in stderr


def start(server, sandbox, script, headers):
    """Starts a command as an SDK does. Gives its output and exit code, or the code of the call's error."""
    message = json.dumps({"process": {"cmd": "/bin/sh", "args": ["-c", script]}, "stdin": False}).encode()
    token = server.info(sandbox.sandbox_id)["envdAccessToken"]
    headers = {"Content-Type": "application/connect+json", **headers}
    content = b"\0" + len(message).to_bytes(4) + message
    rest = server.agent(sandbox.sandbox_id, token, "POST", "/process.Process/Start", headers, content=content).content
    output = b""
    while True:
        length = int.from_bytes(rest[1:5])
        frame, rest = json.loads(rest[5 : 5 + length]), rest[5 + length :]
        if "error" in frame:
            return frame["error"]["code"]
        if "end" in frame["event"]:
            return output.decode(), frame["event"]["end"]["exitCode"]
        output += base64.b64decode(frame["event"].get("data", {}).get("stdout", ""))


@pytest.mark.host_only
def test_a_start_with_a_known_id_gives_the_first_result(server, sandbox):
    script = "echo ran >>runs; wc -l <runs; exit 3"
    first = {"Aenv-Call-Id": "first"}
    assert [start(server, sandbox, script, first) for _ in range(2)] == [("1\n", 3)] * 2
    assert start(server, sandbox, script, {"Aenv-Call-Id": "second"}) == ("2\n", 3)
    assert start(server, sandbox, script, {}) == ("3\n", 3)

    for headers, code in [
        (first, "already_exists"),
        ({"Aenv-Call-Id": "unheard-of", "Aenv-Call-Reserved": "true"}, "not_found"),
        ({"Aenv-Call-Id": "two words"}, "invalid_argument"),
        ({"Aenv-Call-Id": "x" * 129}, "invalid_argument"),
        ({"Aenv-Call-Id": "third", "Aenv-Call-Reserved": "yes"}, "invalid_argument"),
        ({"Aenv-Call-Reserved": "true"}, "invalid_argument"),
    ]:
        assert start(server, sandbox, "echo ran >>runs", headers) == code, headers

    child = Sandbox.connect(server.json("fork", sandbox.sandbox_id)[0]["sandbox"]["sandboxID"])
    assert start(server, child, script, first) == ("1\n", 3)
    assert take_runs(child) == take_runs(sandbox) == 3


@pytest.mark.host_only
def test_transfers_outlast_a_pause(server, sandbox, tmp_path):
    tree = tmp_path / "tree"
    (tree / "inner").mkdir(parents=True)
    for name in "ab":
        (tree / "inner" / name).write_bytes(random.Random(name).randbytes(MIB))
    host("sh", "-c", "chmod 751 inner; find . -exec touch -d @1500000000 {} +", cwd=tree)
    expected = host("sh", "-c", LISTING, cwd=tree)

    def pause_in_the_second_file():
        # Until an upload ends, its directories are closed to their future owner.
        count = "ls /home/user/copy/inner 2>/dev/null | wc -l"
        wait_for(lambda: run(sandbox, count, user="root") == "2", "the upload to begin")
        sandbox.pause()

    cutter = Cutter(server, b"PUT /archive", pause_in_the_second_file, sent=7 * MIB // 4)
    code, _, stderr = cli_through(cutter, server, "upload", sandbox.sandbox_id, tree, "copy", then=sandbox.connect)
    assert code == 0, stderr
    assert run(sandbox, f"cd copy; {LISTING}") == expected.strip()
    assert run(sandbox, "find copy -printf '%u\\n' | sort -u") == "user"

    # This pause is over before the client hears of it.
    cutter = Cutter(server, b"GET /archive", lambda: (sandbox.pause(), sandbox.connect()), received=3 * MIB // 2)
    code, _, stderr = cli_through(cutter, server, "download", sandbox.sandbox_id, "copy", tmp_path / "back")
    assert code == 0, stderr
    assert host("sh", "-c", LISTING, cwd=tmp_path / "back") == expected

    cutter = Cutter(server, b"PUT /archive", lambda: (sandbox.pause(), sandbox.connect()), sent=MIB, old_agent=True)
    code, _, stderr = cli_through(cutter, server, "upload", sandbox.sandbox_id, tree, "other")
    assert (code, "incomplete" in stderr) == (1, True)
