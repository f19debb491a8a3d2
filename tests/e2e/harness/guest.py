"""Short ways to use a sandbox through the E2B SDK."""

import contextlib

from e2b import CommandExitException, Sandbox

from . import PATIENCE


def create(template=None, **options):
    """A sandbox that outlasts any test, unless `timeout` says otherwise."""
    return Sandbox.create(template, **{"timeout": 10 * PATIENCE, "request_timeout": PATIENCE, **options})


def run(sandbox, command, **options):
    """Runs a shell command, which must succeed, and returns its output without the surrounding space."""
    try:
        return sandbox.commands.run(command, timeout=PATIENCE, **options).stdout.strip()
    except CommandExitException as failure:
        failure.add_note(f"the agent said: {failure.error}")
        if failure.exit_code < 0:
            with contextlib.suppress(Exception):
                failure.add_note(sandbox.commands.run("dmesg | tail -n 30", user="root", timeout=PATIENCE).stdout)
        raise


def succeeds(sandbox, command, **options):
    return run(sandbox, f"if {{ {command}; }} >/dev/null; then echo yes; fi", **options) == "yes"


def background(sandbox, command, **options):
    """Starts a shell command that has no time limit."""
    return sandbox.commands.run(command, background=True, timeout=0, **options)


def start_witness(sandbox):
    """Leaves a process running with a secret and a counter that exist only in its memory, and returns the secret."""
    run(sandbox, "mkfifo /tmp/question /tmp/answer")
    loop = 'while read -r </tmp/question; do echo "$secret $((++count))" >/tmp/answer; done'
    background(sandbox, f"read -r secret </proc/sys/kernel/random/uuid; {loop}").disconnect()
    secret, count = ask_witness(sandbox)
    assert (len(secret), count) == (36, 1)
    return secret


def ask_witness(sandbox):
    """The witness's secret, and how many times it has been asked, counting once for `start_witness`."""
    secret, count = run(sandbox, "echo >/tmp/question; cat /tmp/answer").split()
    return secret, int(count)
