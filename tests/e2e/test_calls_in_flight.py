"""A call that is under way when its sandbox fails or times out is failed too, with the cause."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from e2b import SandboxNotRunningException

from harness import PATIENCE, wait_for
from harness.guest import background, run

pytestmark = pytest.mark.host_only

CAUSE = "killed by signal 9"
OLD_PYTHON = """
import sys
from e2b import Sandbox

command = Sandbox.connect(sys.argv[1]).commands.run("sleep 7001", background=True, timeout=0)
print("ready", flush=True)
try:
    print(command.wait())
except Exception as error:
    print(type(error).__name__, error)
"""
TYPESCRIPT = """
import { Sandbox } from 'e2b'

const sandbox = await Sandbox.connect(process.argv[1])
const command = await sandbox.commands.run('sleep 7001', { background: true, timeoutMs: 0 })
console.log('ready')
console.log(await command.wait().catch((error) => `${error.name} ${error.message}`))
"""


@contextlib.contextmanager
def client(*command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_every_client_hears_the_cause_and_none_gets_a_result(server, sandbox):
    sandbox_id, token = sandbox.sandbox_id, server.info(sandbox.sandbox_id)["envdAccessToken"]
    routing = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "49983", "X-Access-Token": token}
    project = Path(__file__).parent / "typescript"
    node = (project / "node_modules/.bin/node", "--input-type=module", "--eval")
    old_sdk = os.environ | {"PYTHONPATH": os.environ["AENV_TEST_OLD_SDK"]}
    run(sandbox, "truncate --size 10G /tmp/long")
    command = background(sandbox, "sleep 7001")
    with (
        client(sys.executable, "-S", "-c", OLD_PYTHON, sandbox_id, env=old_sdk) as old_python,
        client(*node, TYPESCRIPT, sandbox_id, cwd=project) as typescript,
        server.spawn("exec", sandbox_id, "sh", "-c", "echo ready; sleep 7001") as cli,
        socket.create_connection((server.address, server.port), PATIENCE) as upload,
    ):
        for process in (old_python, typescript, cli):
            assert process.stdout.readline() == "ready\n"
        # This one has no reply yet, since its body is unfinished.
        headers = {**routing, "Host": "server", "Content-Type": "application/octet-stream", "Content-Length": 1 << 20}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        upload.sendall(f"POST /files?path=/tmp/upload HTTP/1.1\r\n{head}\r\nbegun".encode())
        wait_for(lambda: sandbox.files.exists("/tmp/upload"), "the upload to reach the guest")

        with server.stream("GET", "/files?path=/tmp/long", headers=routing) as download:
            assert download.status_code == 200
            os.kill(server.machine_of(sandbox_id)[1], signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                download.read()
        with pytest.raises(SandboxNotRunningException, match=CAUSE):
            command.wait()
        assert cli.wait(PATIENCE) == 125
        assert CAUSE in cli.stderr.read()
        for process, kind in [(old_python, "TimeoutException"), (typescript, "SandboxNotRunningError")]:
            said = process.stdout.read()
            assert said.startswith(kind), said
            assert CAUSE in said
        reply = upload.makefile().read()
        assert reply.startswith("HTTP/1.1 502")
        assert CAUSE in reply
        assert '"error_code":"sandbox_hypervisor_ended"' in reply


def test_a_command_that_outlasts_its_sandbox_is_told_so(server, sandbox):
    command = background(sandbox, "sleep 7001")
    sandbox.set_timeout(1)
    with pytest.raises(SandboxNotRunningException) as raised:
        command.wait()
    ended = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()
    assert ended["error_code"] == "sandbox_timeout"
    assert ended["message"] in str(raised.value)


def test_an_old_sdk_hears_that_its_sandbox_was_deleted(sandbox):
    old_sdk = os.environ | {"PYTHONPATH": os.environ["AENV_TEST_OLD_SDK"]}
    command = background(sandbox, "sleep 7001")
    with client(sys.executable, "-S", "-c", OLD_PYTHON, sandbox.sandbox_id, env=old_sdk) as old_python:
        assert old_python.stdout.readline() == "ready\n"
        sandbox.kill()
        said = old_python.stdout.read()
    assert re.match("TimeoutException .*it was deleted.*sandbox was killed or reached its end of life", said), said
    with pytest.raises(SandboxNotRunningException, match="it was deleted"):
        command.wait()


def test_a_stream_that_a_pause_cuts_can_be_attached_again(server, sandbox):
    command = background(sandbox, "read -r line; echo $line; exit 0", stdin=True)
    sandbox.pause()
    with pytest.raises(SandboxNotRunningException):
        command.wait()
    again = sandbox.connect().commands.connect(command.pid, timeout=PATIENCE)
    sandbox.commands.send_stdin(command.pid, "woken\n")
    assert again.wait().stdout == "woken\n"
