"""`aenv exec`, and the shells of `aenv start` and `aenv connect`."""

import random
import signal
import subprocess

import pytest
from e2b import CommandExitException

from harness import MIB, PATIENCE, SLOWNESS, wait_for
from harness.guest import run
from harness.relay import Relay
from harness.server import assert_refused, binary
from harness.terminal import Terminal

PROMPT = r"\$ "


@pytest.fixture
def sandbox_id(server):
    return server.start_sandbox()


def test_exec_passes_arguments_streams_and_the_exit_code(server, sandbox_id):
    def execute(*arguments):
        result = server.cli("exec", sandbox_id, *arguments, check=False)
        return result.returncode, result.stdout, result.stderr

    assert execute("printf", "[%s]", "a b", "$HOME;*", "", "-u", "--help") == (0, "[a b][$HOME;*][][-u][--help]", "")
    assert execute("sh", "-c", "echo out; echo err >&2; exit 7") == (7, "out\n", "err\n")
    assert execute("sh", "-c", "kill -TERM $$") == (128 + signal.SIGTERM, "", "")
    assert execute("no-such-program")[0] == 127
    options = ("-u", "root", "-w", "/etc", "-e", "NAME=a b")
    assert execute(*options, "sh", "-c", "echo $(whoami) $PWD $NAME") == (0, "root /etc a b\n", "")
    assert execute("-t", "tty")[1].startswith("/dev/pts/")


def test_exec_copies_binary_input_to_its_end(server, sandbox_id):
    data = random.Random(1).randbytes(3 * MIB)
    unchanged = server.cli("exec", sandbox_id, "cat", stdin=data).stdout == data
    assert unchanged
    assert server.cli("exec", sandbox_id, "head", "-c", "5", stdin=data).stdout == data[:5]


@pytest.mark.host_only
def test_exec_keeps_125_for_its_own_failures(server, sandbox_id):
    for arguments, cause in [
        (["0absent"], "0absent"),
        (["-u", "stranger", sandbox_id], "stranger"),
        (["-w", "/nowhere", sandbox_id], "/nowhere"),
    ]:
        result = server.cli("exec", *arguments, "true", check=False)
        assert_refused(result, cause)
        assert result.returncode == 125


@pytest.mark.host_only
def test_exec_names_a_kill_for_memory(server, sandbox):
    # Less memory for all commands together stands in for filling the guest.
    run(sandbox, "echo 16M >/sys/fs/cgroup/aenv/memory.max", user="root")
    hog = ("dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1")
    for command, code in [(hog, 128 + signal.SIGKILL), (("sh", "-c", '"$@" || exit 3', "sh", *hog), 3)]:
        result = server.cli("exec", sandbox.sandbox_id, *command, check=False)
        assert (result.returncode, result.stdout) == (code, "")
        assert "out of memory" in result.stderr
    with pytest.raises(CommandExitException) as killed:
        run(sandbox, " ".join(hog))
    assert "out of memory" in killed.value.error
    result = server.cli("exec", sandbox.sandbox_id, "sh", "-c", "kill -KILL $$", check=False)
    assert (result.returncode, result.stderr) == (128 + signal.SIGKILL, "")


@pytest.mark.host_only
def test_exec_forwards_an_interrupt(server, sandbox_id):
    script = "trap 'echo interrupted; exit 9' INT; echo ready; while :; do sleep 0.1; done"
    with server.spawn("exec", sandbox_id, "sh", "-c", script) as command:
        assert command.stdout.readline() == "ready\n"
        command.send_signal(signal.SIGINT)
        assert (command.stdout.read(), command.wait()) == ("interrupted\n", 9)


@pytest.mark.host_only
def test_exec_ends_quietly_when_its_reader_does(server, sandbox_id):
    with server.spawn("exec", sandbox_id, "yes") as command:
        assert command.stdout.readline() == "y\n"
        command.stdout.close()
        assert (command.stderr.read(), command.wait()) == ("", 128 + signal.SIGPIPE)
    wait_for(lambda: server.cli("exec", sandbox_id, "pgrep", "-x", "yes", check=False).returncode == 1, "it to end")


def test_exec_continues_at_the_byte_where_it_was_cut(server, sandbox_id):
    with Relay(server.port, limit=150_000, cuts=2) as relay:
        result = server.cli("exec", "--url", relay.url, sandbox_id, "sh", "-c", "seq 70000; exit 3", check=False)
    assert (result.returncode, result.stderr, relay.cuts_left) == (3, "", 0)
    assert result.stdout.split("\n") == [*map(str, range(1, 70_001)), ""]


@pytest.mark.parametrize(("action", "cause"), [("delete", "has ended"), ("pause", "was paused")])
def test_exec_invents_no_result(server, sandbox_id, action, cause):
    with server.spawn("exec", "--wait", str(2 * SLOWNESS), sandbox_id, "sh", "-c", "echo ready; sleep 7001") as command:
        assert command.stdout.readline() == "ready\n"
        server.cli(action, sandbox_id)
        assert command.wait(PATIENCE) == 125
        assert cause in command.stderr.read()


def test_a_shell_on_a_terminal(server):
    with Terminal(server.environment(), "start", rows=30, columns=100) as terminal:
        sandbox_id = terminal.expect(r"Started (\w+)\r")[1]
        terminal.expect(PROMPT)
        assert terminal.modes() != terminal.initial_modes
        terminal.type("echo $0 $(stty size) | tee note\r")
        terminal.expect("bash 30 100")

        terminal.resize(45, 120)
        terminal.type("until [ \"$(stty size)\" = '45 120' ]; do sleep 0.1; done; echo resized $((1 + 1))\r")
        terminal.expect("resized 2")

        terminal.type("sh -c 'echo sleeping $((1 + 2)); exec sleep 7001'\r")
        terminal.expect("sleeping 3")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        terminal.type("exit $?\r")
        assert terminal.wait() == 128 + signal.SIGINT
        assert terminal.modes() == terminal.initial_modes

    server.cli("pause", sandbox_id)
    with Terminal(server.environment(), "cn", sandbox_id[:5]) as terminal:
        terminal.expect(PROMPT)
        terminal.type("cat note\r")
        terminal.expect("bash 30 100")
        server.cli("delete", sandbox_id)
        assert terminal.wait() == 125
        assert terminal.modes() == terminal.initial_modes


@pytest.mark.host_only
def test_a_piped_shell_keeps_its_sandbox_alive(server):
    # The sandbox must last until the shell has begun to keep it alive.
    timeout = 6 * SLOWNESS
    script = f"sleep {timeout + 2}\necho alive\nexit 4\n"
    result = server.cli("start", "--timeout", str(timeout), stdin=script, check=False)
    assert (result.returncode, result.stdout) == (4, "alive\n")


@pytest.mark.host_only
def test_the_shell_is_sh_where_there_is_no_bash(server, sandbox_id):
    server.cli("exec", "-u", "root", sandbox_id, "rm", "-f", "/bin/bash", "/usr/bin/bash")
    assert server.cli("connect", sandbox_id, stdin="echo $0\n").stdout == "sh\n"


def test_a_signal_that_was_ignored_at_the_start_is_not_forwarded(server, sandbox):
    command = ["nohup", binary(), "exec", sandbox.sandbox_id, "sh", "-c", "echo ready; sleep 2; echo finished"]
    with subprocess.Popen(command, env=server.environment(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"ready\n"
        child.send_signal(signal.SIGHUP)
        assert (child.communicate(timeout=PATIENCE)[0], child.returncode) == (b"finished\n", 0)
