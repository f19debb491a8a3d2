"""The Python SDK that OpenAI Agents pins, which uses the first generation of routes."""

import os
import sys

import pytest

from harness import host

PROGRAM = """
from importlib.metadata import version
from e2b import PtySize, Sandbox

assert version("e2b").startswith("2.31.")
sandbox = Sandbox.create(secure=True, metadata={"a b": "c&d"}, lifecycle={"on_timeout": "pause", "auto_resume": True})
sandbox.files.write("note", "kept")
waiting = sandbox.commands.run("read -r line; echo $line $(cat note)", background=True, stdin=True, timeout=0)
waiting.disconnect()
snapshot = sandbox.create_snapshot()
sandbox.pause()
assert [entry.metadata for entry in Sandbox.list().next_items()] == [{"a b": "c&d"}]

for each in (sandbox, Sandbox.create(snapshot.snapshot_id)):
    each.commands.send_stdin(waiting.pid, "woken\\n")
    print(each.commands.connect(waiting.pid).wait().stdout, end="")
terminal = sandbox.connect().pty.create(PtySize(rows=30, cols=100))
sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\\n")
shown = []
terminal.wait(on_pty=shown.append)
assert b"30 100" in b"".join(shown)
assert sandbox.kill() and not sandbox.is_running() and Sandbox.delete_snapshot(snapshot.snapshot_id)
"""


@pytest.mark.host_only
def test_e2b_2_31(server):
    environment = os.environ | {"PYTHONPATH": os.environ["AENV_TEST_OLD_SDK"]}
    assert host(sys.executable, "-S", "-c", PROGRAM, env=environment) == "woken kept\n" * 2
