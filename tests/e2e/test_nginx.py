"""The settings that docs/guides/cluster.md gives for NGINX, in a real one."""

import hashlib
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from harness import MIB, PATIENCE, free_port, is_listening, wait_for
from harness.containers import require
from harness.guest import create, run

pytestmark = [pytest.mark.host_only, pytest.mark.long]

CHECKOUT = Path(__file__).parents[2]
# NGINX's timeouts are 60 seconds by default.
SILENCE = 65
EVENTS = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
UPGRADED = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
# Answers one request with what the test writes to its input, and prints the head of that request.
PUPPET = """
import os, socket
listener = socket.create_server(("", 8080))
print("listening", flush=True)
connection, _ = listener.accept()
head = b""
while b"\\r\\n\\r\\n" not in head:
    head += connection.recv(4096)
print(head.decode().lower(), flush=True)
while data := os.read(0, 4096):
    connection.sendall(data)
"""


@pytest.fixture
def port(server, tmp_path):
    """The port of an NGINX in front of the server."""
    nginx = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target") / "tools/usr/sbin/nginx"
    require(nginx)
    port = free_port()
    (settings,) = re.findall(r"```nginx\n(.*?)```", (CHECKOUT / "docs/guides/cluster.md").read_text(), re.DOTALL)
    settings = settings.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    settings = settings.replace("listen 80;", f"listen 127.0.0.1:{port};")
    places = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    process_settings = "daemon off; master_process off; pid pid; error_log stderr; events {}"
    (tmp_path / "nginx.conf").write_text(f"{process_settings} http {{ access_log off; {places}\n{settings} }}")
    with subprocess.Popen([nginx, "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]) as process:
        try:
            wait_for(lambda: process.poll() is not None or is_listening(port), "NGINX")
            assert process.poll() is None, "NGINX did not start"
            yield port
        finally:
            process.kill()


@pytest.fixture
def sandbox(port):
    return create(api_url=f"http://127.0.0.1:{port}", sandbox_url=f"http://127.0.0.1:{port}")


def start_puppet(sandbox):
    """Its handle, and its output."""
    sandbox.files.write("/tmp/puppet.py", PUPPET)
    puppet = sandbox.commands.run("python3 /tmp/puppet.py", background=True, stdin=True, timeout=PATIENCE)
    output = (stdout for stdout, _, _ in puppet)
    assert next(output).startswith("listening")
    return puppet, output


def test_a_large_file_goes_up_and_down(sandbox):
    content = os.urandom(64 * MIB)
    sandbox.files.write("/var/tmp/large", content, request_timeout=PATIENCE)
    assert run(sandbox, "sha256sum /var/tmp/large").split()[0] == hashlib.sha256(content).hexdigest()
    assert bytes(sandbox.files.read("/var/tmp/large", format="bytes", request_timeout=PATIENCE)) == content


def test_a_stream_is_neither_held_back_nor_cut_while_it_is_silent(port, sandbox):
    puppet, _output = start_puppet(sandbox)
    sandbox.commands.send_stdin(puppet.pid, (EVENTS + b"data: first\n").decode())
    headers = {"Host": sandbox.get_host(8080)}
    with httpx.stream("GET", f"http://127.0.0.1:{port}", headers=headers, timeout=PATIENCE) as response:
        lines = response.iter_lines()
        assert next(lines) == "data: first"
        time.sleep(SILENCE)
        sandbox.commands.send_stdin(puppet.pid, "data: second\n")
        assert next(lines) == "data: second"


@pytest.mark.parametrize("protocol", ["websocket", "tcp"])
def test_a_connection_is_upgraded(server, port, sandbox, protocol):
    puppet, output = start_puppet(sandbox)
    starts = {
        "websocket": f"GET / HTTP/1.1\r\nHost: {sandbox.get_host(8080)}",
        "tcp": f"GET /sandboxes/{sandbox.sandbox_id}/ports/8080 HTTP/1.1\r\nHost: aenv\r\nX-API-Key: {server.key}",
    }
    # The guest answers a WebSocket's upgrade, and the server that of a raw connection.
    reply = UPGRADED.decode() if protocol == "websocket" else ""
    sandbox.commands.send_stdin(puppet.pid, f"{reply}from the guest\n")
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as stream, stream.makefile("rb") as reader:
        stream.sendall(f"{starts[protocol]}\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\n".encode())
        assert reader.readline().split()[1] == b"101"
        while reader.readline().strip():
            pass
        stream.sendall(b"from the client\r\n\r\n")
        assert reader.readline() == b"from the guest\n"
        assert ("upgrade: websocket" if protocol == "websocket" else "from the client") in next(output)


def test_a_builds_upload_is_sent_through_the_proxy(server, port):
    headers = {"X-API-Key": server.key}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=PATIENCE) as client:
        template = client.post("/v3/templates", json={"name": "behind-nginx"}).raise_for_status().json()["templateID"]
        upload = client.get(f"/templates/{template}/files/{'0' * 64}").raise_for_status().json()
        client.delete(f"/templates/{template}").raise_for_status()
    assert upload["url"].startswith(f"http://127.0.0.1:{port}/")
