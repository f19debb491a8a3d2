"""The real parts that the tests run against, and the means to drive them."""

import os
import random
import socket
import subprocess
import time

import pytest

# In the lab everything is emulated twice over. Time limits only turn hangs into failures, so they are generous.
SLOWNESS = 15 if os.environ.get("AENV_TEST_LAB") == "1" else 1
PATIENCE = max(180, 60 * SLOWNESS)
MIB = 1 << 20
LONG = os.environ.get("AENV_TEST_LONG") == "1"
# scripts/test sets it to the commit, so that each commit tries other cases.
SEED = os.environ.get("AENV_TEST_SEED", "0")

needs_firecracker = pytest.mark.skipif(
    os.environ.get("AENV_HYPERVISOR") != "firecracker", reason="needs a Firecracker binary"
)


def seeded(purpose):
    """A source of random choices that depends only on the run's seed and on `purpose`."""
    return random.Random(f"{SEED} {purpose}")


def wait_for(condition, what, patience=PATIENCE):
    """Polls until `condition` gives a true value, and returns that."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {patience} s for {what}"
        time.sleep(0.05 * SLOWNESS)
    return value


def host(*command, **options):
    """Runs a program on the host, which must succeed, and returns its output."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, check=False, **options)
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port, address="127.0.0.1"):
    try:
        socket.create_connection((address, port), PATIENCE).close()
    except OSError:
        return False
    return True
