"""Commands and terminals, through the Python SDK."""

import asyncio
import hashlib
import os

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    PtySize,
    SandboxException,
    TimeoutException,
)

from harness import PATIENCE, SLOWNESS, wait_for
from harness.guest import background, create, run, succeeds


def test_output_and_exit_code(sandbox):
    result = sandbox.commands.run("echo out; echo err >&2")
    assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 0)
    with pytest.raises(CommandExitException) as failure:
        run(sandbox, "printf partial; exit 42")
    assert (failure.value.exit_code, failure.value.stdout) == (42, "partial")
    with pytest.raises(CommandExitException) as failure:
        run(sandbox, "no-such-program")
    assert failure.value.exit_code == 127


def test_user_directory_and_variables(server):
    sandbox = create(envs={"KEPT": "sandbox", "REPLACED": "sandbox"})
    assert (
        run(sandbox, "echo $(whoami) $PWD $HOME $E2B_SANDBOX_ID") == f"user /home/user /home/user {sandbox.sandbox_id}"
    )
    assert run(sandbox, "echo $(whoami) $PWD $HOME", user="root", cwd="/etc") == "root /etc /root"
    assert run(sandbox, 'echo "$KEPT $REPLACED"', envs={"REPLACED": "it's $(text)"}) == "sandbox it's $(text)"
    assert run(sandbox, "sudo id -u") == "0"
    with pytest.raises(AuthenticationException, match="stranger"):
        run(sandbox, "true", user="stranger")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        run(sandbox, "true", cwd="/nowhere")


def test_an_emulated_kernel_avoids_cmpxchg16b_and_programs_keep_it(sandbox):
    # With it, QEMU 7.2 crashes a kernel now and then, which no test could wait for.
    assert "cx16" not in run(sandbox, "grep ^flags /proc/cpuinfo").split()
    if os.environ["AENV_HYPERVISOR"] == "emulated":
        assert "x86-64-v2 (supported" in run(sandbox, "/lib64/ld-linux-x86-64.so.2 --help")


def test_stdin(sandbox):
    data = bytes(range(256)) * 1024
    command = background(sandbox, "sha256sum", stdin=True)
    command.send_stdin(data)
    sandbox.commands.stream_input(command.pid, [b"one", b"two"], timeout=PATIENCE)
    command.close_stdin()
    assert command.wait().stdout.split()[0] == hashlib.sha256(data + b"onetwo").hexdigest()
    assert run(sandbox, "wc -c") == "0"


def test_large_output_is_complete_and_in_order(sandbox):
    lines = run(sandbox, "seq 1000000").split("\n")
    assert len(lines) == 1_000_000
    assert all(line == str(number) for number, line in enumerate(lines, 1))


def test_output_that_is_not_text(sandbox):
    assert run(sandbox, r"printf 'a\0b\377c\342\202'; sleep 0.1; printf '\254'") == "a\0b\ufffdc€"


def test_kill_ends_the_whole_tree(sandbox):
    command = background(sandbox, "sleep 7001 & setsid sleep 7002 & (sleep 7003 &); wait")
    wait_for(lambda: run(sandbox, "pgrep -cx sleep || true") == "3", "the children")
    assert command.pid in [process.pid for process in sandbox.commands.list()]
    assert command.kill()
    with pytest.raises(CommandExitException):
        command.wait()
    wait_for(lambda: not succeeds(sandbox, "pgrep -x sleep"), "the children to end")
    assert not sandbox.commands.kill(command.pid)


def test_a_timeout_kills_the_command(sandbox):
    def times_out_after_starting(seconds):
        with pytest.raises(TimeoutException):
            sandbox.commands.run("touch /tmp/started; sleep 7001; true", timeout=seconds * SLOWNESS)
        return sandbox.files.exists("/tmp/started")

    # On a busy machine the shell may not get that far in a short time.
    assert any(times_out_after_starting(seconds) for seconds in (2, 8, 32))
    wait_for(lambda: not succeeds(sandbox, "pgrep -x sleep"), "the command to end")


def test_a_daemon_outlives_its_command(sandbox):
    pid = run(sandbox, "sleep 7001 & echo $!")
    assert wait_for(lambda: run(sandbox, "pgrep -x sleep || true"), "the daemon") == pid


def test_output_that_a_filter_holds_at_the_exit_arrives(sandbox):
    assert run(sandbox, "exec > >(sleep 1; sort | tee sorted); echo b; echo a") == "a\nb"
    assert run(sandbox, "exec > >(cat); seq 100000").split() == [str(number + 1) for number in range(100000)]
    assert run(sandbox, "(echo | sleep 7002 &); echo left") == "left"

    # A real-time loop, which the shell and the agent outrank, keeps the filter from starting until after the exit.
    ranks = "chrt -f -p 3 1; chrt --reset-on-fork -f -p 2 $$; taskset -p 1 $$ >/dev/null"
    spin = "echo >go; end=$((${EPOCHREALTIME/./} + 500000)); until ((${EPOCHREALTIME/./} > end)); do :; done"
    starve = f"mkfifo go; chrt -f 1 bash -c '{spin}' &>/dev/null & read <go"
    assert run(sandbox, f"{ranks}; {starve}; exec > >(cat); echo late", user="root") == "late"


def test_reconnecting_yields_what_was_missed(server, sandbox):
    run(sandbox, "mkfifo /tmp/go")
    command = background(sandbox, "read </tmp/go; echo missed; touch /tmp/printed; read </tmp/go; echo heard; exit 3")
    server.disconnect(sandbox.sandbox_id, command)
    run(sandbox, "echo >/tmp/go")
    wait_for(lambda: sandbox.files.exists("/tmp/printed"), "the first line")
    again = sandbox.commands.connect(command.pid, timeout=PATIENCE)
    run(sandbox, "echo >/tmp/go")
    with pytest.raises(CommandExitException) as failure:
        again.wait()
    assert (failure.value.exit_code, failure.value.stdout) == (3, "missed\nheard\n")


def test_a_killed_sandbox_fails_its_commands(sandbox):
    command = background(sandbox, "sleep 7001")
    sandbox.kill()
    with pytest.raises(SandboxException) as failure:
        command.wait()
    assert not isinstance(failure.value, CommandExitException)


def test_terminal(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"MARK": "marked"}, timeout=PATIENCE)
    events, screen = iter(terminal), bytearray()

    def enter(line, expected):
        sandbox.pty.send_stdin(terminal.pid, line + b"\n")
        while expected not in screen:
            screen.extend(next(events)[2])

    enter(b"echo $MARK $TERM $(stty size)", b"marked xterm-256color 24 80")
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    enter(b"stty size", b"50 132")
    sandbox.pty.send_stdin(terminal.pid, b"exit 5\n")
    with pytest.raises(CommandExitException) as failure:
        terminal.wait()
    assert failure.value.exit_code == 5


def test_async_sdk(server):
    async def flow():
        sandbox = await AsyncSandbox.create(timeout=10 * PATIENCE, request_timeout=PATIENCE)
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}", timeout=PATIENCE) for n in range(8)))
        assert [result.stdout for result in results] == [f"{n}\n" for n in range(8)]

        events = asyncio.Queue()
        watch = await sandbox.files.watch_dir("/home/user", events.put_nowait, timeout=PATIENCE)
        await sandbox.files.write("note", "kept")
        event = await asyncio.wait_for(events.get(), PATIENCE)
        assert (event.name, event.type.value) == ("note", "create")
        await watch.stop()

        assert await sandbox.pause()
        await sandbox.connect()
        assert await sandbox.files.read("note") == "kept"
        assert await sandbox.kill()
        assert not await sandbox.is_running()

    asyncio.run(flow())
