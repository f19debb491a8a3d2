"""A command's output and exit code outlast whatever happens to the connection."""

import contextlib
import itertools
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException

from harness import MIB, PATIENCE, SLOWNESS, wait_for
from harness.guest import background

AWAIT_GO = "until [ -e /tmp/go ]; do sleep 0.1; done"
# More than the agent holds for one command.
FLOOD = 5 * MIB


def pause(server, sandbox):
    sandbox.pause()
    sandbox.connect()


def restart(server, sandbox):
    server.restart()


def crash(server, sandbox):
    server.process.kill()
    server.process.wait(PATIENCE)
    server.start()


DISRUPTIONS = [pause, *(pytest.param(it, marks=pytest.mark.host_only) for it in (restart, crash))]


def finish(sandbox):
    """Lets the commands that wait for it go on, and returns when all have ended."""
    sandbox.files.write("/tmp/go", "")
    wait_for(lambda: not sandbox.commands.list(), "the commands to end")


def collect(sandbox, pid):
    """The result of a command that failed, as a client gets it who attaches now."""
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.connect(pid, timeout=PATIENCE).wait()
    return failure.value


@pytest.mark.parametrize("disrupt", [pytest.param(None, id="drop", marks=pytest.mark.host_only), *DISRUPTIONS])
def test_the_sdk_gets_what_it_missed_and_nothing_twice(server, sandbox, disrupt):
    quiet = background(sandbox, f"echo before; {AWAIT_GO}; echo after; echo complaint >&2; exit 3")
    quiet_events = iter(quiet)
    assert next(quiet_events)[0] == "before\n"
    count = "until [ -e /tmp/go ]; do echo $((++n)); read -t 0.001 <>/tmp/silence; done"
    chatty = background(sandbox, f"mkfifo /tmp/silence; {count}; echo $((++n)); echo $n >&2; exit 4")
    events = iter(chatty)
    heard = [stdout for stdout, _, _ in itertools.islice(events, 50)]

    if disrupt:
        disrupt(server, sandbox)
        # Which error reports the cut varies with the SDK's release.
        with contextlib.suppress(Exception):
            heard.extend(stdout for stdout, _, _ in events)
    else:
        server.disconnect(sandbox.sandbox_id, quiet, chatty)
    for handle in (quiet, chatty):
        handle.disconnect()
    quiet_events.close()
    finish(sandbox)

    result = collect(sandbox, quiet.pid)
    assert (result.exit_code, result.stdout, result.stderr) == (3, "after\n", "complaint\n")
    result = collect(sandbox, chatty.pid)
    numbers = [int(line) for line in ("".join(heard) + result.stdout).split()]
    assert (result.exit_code, numbers[0], numbers[-1]) == (4, 1, int(result.stderr))
    # Only what was in flight at the cut may be missing.
    jumps = [(before, after) for before, after in itertools.pairwise(numbers) if after != before + 1]
    assert len(jumps) <= 1
    assert all(before < after for before, after in jumps)
    assert collect(sandbox, quiet.pid).stdout == ""


@pytest.mark.parametrize("disrupt", DISRUPTIONS)
def test_exec_loses_and_repeats_nothing_in_either_direction(server, sandbox, disrupt):
    enough = threading.Event()

    def feed(stdin):
        lines = []
        with stdin:
            while not enough.is_set():
                lines.append(f"{len(lines)}\n")
                print(end=lines[-1], file=stdin, flush=True)
                time.sleep(0.001 * SLOWNESS)
        return "".join(lines)

    script = "cat; echo complaint >&2; exit 7"
    arguments = ("exec", "--wait", str(PATIENCE), sandbox.sandbox_id, "sh", "-c", script)
    with ThreadPoolExecutor() as threads, server.spawn(*arguments) as command:
        fed = threads.submit(feed, command.stdin)
        try:
            early = "".join(command.stdout.readline() for _ in range(200))
            late = threads.submit(command.stdout.read)
            disrupt(server, sandbox)
        finally:
            enough.set()
        assert (command.stderr.read(), command.wait(PATIENCE)) == ("complaint\n", 7)
        assert (early + late.result()).split() == fed.result().split()


@pytest.mark.host_only
def test_overflow_is_reported(server, sandbox):
    script = f"echo ready; {AWAIT_GO}; head -c {FLOOD} /dev/zero; exit 3"
    handle = background(sandbox, script)
    assert next(iter(handle))[0] == "ready\n"
    # The command waits this long for its client, and then writes on.
    with server.spawn("exec", "--wait", "2", sandbox.sandbox_id, "sh", "-c", script) as command:
        assert command.stdout.readline() == "ready\n"
        command.send_signal(signal.SIGSTOP)
        server.restart()
        finish(sandbox)
        command.send_signal(signal.SIGCONT)
        kept, complaint = command.stdout.read(), command.stderr.read()
        assert command.wait(PATIENCE) == 125
    assert f"exited with 3, but {FLOOD - len(kept)} bytes of its output were lost" in complaint

    result = collect(sandbox, handle.pid)
    dropped = int(re.fullmatch(r"\[aenv: (\d+) bytes of output were dropped .*\]\n", result.stderr)[1])
    assert (result.exit_code, dropped + len(result.stdout)) == (3, FLOOD)


@pytest.mark.host_only
@pytest.mark.parametrize("cause", ["deleted", "timeout"])
def test_exec_names_why_its_sandbox_died(server, sandbox, cause):
    with server.spawn("exec", sandbox.sandbox_id, "sh", "-c", "echo ready; sleep 7001") as command:
        assert command.stdout.readline() == "ready\n"
        if cause == "deleted":
            sandbox.kill()
        else:
            sandbox.set_timeout(1)
        assert command.wait(PATIENCE) == 125
        assert cause in command.stderr.read()
    assert cause in server.cli("exec", sandbox.sandbox_id, "true", check=False).stderr
