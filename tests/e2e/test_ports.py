"""Traffic into a guest's ports."""

import concurrent.futures
import contextlib
import hashlib
import os
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, host, is_listening, wait_for
from harness.guest import background, create, run
from harness.server import assert_refused
from test_api import assert_error

pytestmark = pytest.mark.host_only
DOMAIN = "sandboxes.test"


@pytest.fixture(scope="module")
def identity(workspace):
    """The files of a self-signed certificate and its key."""
    certificate, key = workspace / "certificate.pem", workspace / "key.pem"
    names = ["-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,DNS:*.{DOMAIN}"]
    kind = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    kind += ["-addext", "basicConstraints=CA:FALSE"]
    host("openssl", "req", "-x509", *kind, *names, "-out", certificate, "-keyout", key)
    return certificate, key


@pytest.fixture(scope="module")
def serving(shared_server, base, identity):
    """A snapshot in which `guest_server.py` is listening."""
    sandbox = create()
    sandbox.files.write("/tmp/identity.pem", "".join(path.read_text() for path in identity))
    sandbox.files.write("/tmp/server.py", (Path(__file__).parent / "harness/guest_server.py").read_text())
    assert next(iter(background(sandbox, "python3 /tmp/server.py")))[0].startswith("serving")
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    yield snapshot
    Sandbox.delete_snapshot(snapshot)


def to(sandbox, port, token=None):
    return {"Host": sandbox.get_host(port), **({"E2B-Traffic-Access-Token": token} if token else {})}


@contextlib.contextmanager
def upgraded(server, path, headers):
    """A connection that has been answered with 101, and a reader of what follows."""
    lines = "".join(f"{name}: {value}\r\n" for name, value in {"Connection": "upgrade", **headers}.items())
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as stream, stream.makefile("rb") as reader:
        stream.sendall(f"GET {path} HTTP/1.1\r\n{lines}\r\n".encode())
        assert reader.readline().split()[1] == b"101"
        while reader.readline().strip():
            pass
        yield stream, reader


def test_every_way_of_naming_a_port(server, serving):
    sandbox = create(serving)
    e2b = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    agentenv = {"x-agentenv-sandbox-id": sandbox.sandbox_id, "x-agentenv-target-port": "8080"}
    for headers, path, seen in [
        (e2b, "/health?a=%2F", "/health?a=%2F"),
        (agentenv, "/sandboxes", "/sandboxes"),
        (agentenv, "/proxy/a%2Fb?c", "/a%2Fb?c"),
        (e2b, "/proxy?c", "/?c"),
        (e2b, "/proxying", "/proxying"),
        (to(sandbox, 8080), "/proxy/a", "/proxy/a"),
        (to(sandbox, 8081), "/on-loopback", "/on-loopback"),
        ({"Host": f"8080-{sandbox.sandbox_id}-aenv.{DOMAIN}:8000"}, "/", "/"),
    ]:
        assert server.request("GET", path, headers=headers).json()["path"] == seen
    assert_error(server.request("GET", "/proxy/a"), 400, "E2b-Sandbox-Id")
    assert_error(server.request("GET", "/", headers={**e2b, "E2b-Sandbox-Port": "65536"}), 400, "port")
    assert_error(server.request("GET", "/", headers=to(sandbox, 8082)), 502, "port is not open")

    seen = server.api("GET", "/", headers={**e2b, "aenv-control": "1"}).json()["headers"]
    assert not {"x-api-key", "aenv-control"} & set(seen)
    for token, arrives in ((server.key, False), ("its own", True)):
        seen = server.request("GET", "/", headers={**e2b, "Authorization": f"Bearer {token}"}).json()["headers"]
        assert ("authorization" in seen) == arrives
    assert server.api("GET", "/", headers={**e2b, "X-API-Key": "its own"}).json()["headers"]["x-api-key"] == "its own"


def test_streams_pass_as_they_are_written(server, serving):
    sandbox = create(serving, network={"https_ports": [8443]})
    for port in (8080, 8443):
        with httpx.stream("GET", f"{server.url}/events", headers=to(sandbox, port), timeout=PATIENCE) as response:
            events = filter(None, response.iter_lines())
            assert next(events) == "data: first"
            server.request("GET", "/release", headers=to(sandbox, port))
            assert next(events) == "data: second"
        handshake = {"Upgrade": "websocket", "Sec-WebSocket-Key": "A" * 22 + "==", "Sec-WebSocket-Version": 13}
        with upgraded(server, "/", {**to(sandbox, port), **handshake}) as (stream, reader):
            assert reader.read(7) == b"\x81\x05hello"
            stream.sendall(b"\x81\x82\1\1\1\1ih")
            assert reader.read(4) == b"\x81\x02hi"


def test_a_tunnel_carries_bytes_and_half_closes(server, serving):
    sandbox = create(serving, network={"allow_public_traffic": False})
    path, headers = f"/sandboxes/{sandbox.sandbox_id}/ports", {"Host": "api", "X-API-Key": server.key, "Upgrade": "tcp"}
    data = os.urandom(MIB)
    with upgraded(server, f"{path}/7000", headers) as (stream, reader):
        assert reader.readline() == b"hello\n"
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        assert reader.read() == hashlib.sha256(data).digest()
    assert_error(server.api("GET", f"{path}/49983", headers=headers), 400, "agent")
    assert_error(server.api("GET", f"{path}/7001", headers=headers), 502, "port is not open")
    assert_error(server.api("GET", f"{path}/7000"), 400, "upgrade")
    with upgraded(server, f"{path}/7000", headers) as (_, reader):
        assert reader.readline() == b"hello\n"
        sandbox.kill()
        assert reader.read() == b""


def test_private_ports_masked_hosts_and_closed_loopback(server, serving):
    network = {"allow_public_traffic": False, "mask_request_host": "inner:${PORT}", "expose_localhost_ports": False}
    sandbox = create(serving, network=network)
    [child] = sandbox.fork()
    sandbox.pause()
    token = Sandbox.connect(sandbox.sandbox_id).traffic_access_token
    assert token == sandbox.traffic_access_token != child.traffic_access_token
    for own, other in [(sandbox, child), (child, sandbox)]:
        assert run(own, "echo the agent is exempt") == "the agent is exempt"
        for wrong in (None, other.traffic_access_token):
            assert_error(server.request("GET", "/", headers=to(own, 8080, wrong)), 403, "traffic")
        reply = server.request("GET", "/", headers=to(own, 8080, own.traffic_access_token)).json()
        assert "X-Forwarded-Host" in reply["names"]
        seen = reply["headers"]
        assert (seen["host"], seen["x-forwarded-host"]) == ("inner:8080", own.get_host(8080))
        assert "e2b-traffic-access-token" not in seen
        assert_error(server.request("GET", "/", headers=to(own, 8081, own.traffic_access_token)), 502, "not open")
    assert token not in server.api("GET", "/v2/sandboxes", 200).text
    for network in ({"maskRequestHost": "a b"}, {"maskRequestHost": "${HOST}"}, {"httpsPorts": [49983]}):
        assert_error(server.api("POST", "/v2/sandboxes", json={"network": network}), 400, next(iter(network)))


def test_traffic_wakes_a_sandbox_once(server, serving):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = create(serving, lifecycle=lifecycle, network={"allow_public_traffic": False})
    sandbox.pause()
    assert_error(server.request("GET", "/", headers=to(sandbox, 8080)), 403)
    assert server.state(sandbox.sandbox_id) == "paused"

    headers = to(sandbox, 8080, sandbox.traffic_access_token)
    with concurrent.futures.ThreadPoolExecutor(100) as threads:
        statuses = threads.map(lambda _: server.request("GET", "/", headers=headers).status_code, range(100))
        assert list(statuses) == [200] * 100
    resumes = server.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs", 200, params={"search": "resumed"})
    assert len(resumes.json()["logs"]) == 1

    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, json={"memory": False})
    assert server.request("GET", "/", headers=headers).json()["error_code"] == "sandbox_paused"


def test_signed_urls_find_their_sandbox(server):
    first, second = create(), create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    path = "/tmp/a file+é"
    for sandbox in (first, second):
        url = sandbox.upload_url(path, use_signature_expiration=600)
        assert url.startswith(f"{server.url}/files?")
        assert httpx.post(url, files={"file": sandbox.sandbox_id}, timeout=PATIENCE).status_code == 200
    second.pause()
    for sandbox in (first, second):
        assert server.request("GET", sandbox.download_url(path, user="root")).text == sandbox.sandbox_id
    assert_error(server.request("GET", first.download_url(path).replace("tmp", "etc")), 401, "signature")
    assert_error(server.request("GET", first.upload_url(path)), 401, "signature")
    assert_error(server.request("GET", first.download_url(path, use_signature_expiration=-5)), 401, "already expired")


def test_tls_and_the_domain(server, serving, identity, tmp_path):
    certificate, key = identity
    domain = f"{DOMAIN}:{server.port}"
    server.terminate()
    for arguments, pattern in [
        (["--tls-key", key], "tls_certificate"),
        (["--tls-certificate", key, "--tls-key", key], "not a certificate"),
        (["--domain", f"https://{DOMAIN}"], "domain"),
    ]:
        command = [*server.serve_command(), *arguments]
        assert_refused(subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False), pattern)

    command = [*server.serve_command(), "--tls-certificate", certificate, "--tls-key", key, "--domain", domain]
    with server.log.open("ab") as log:
        server.process = subprocess.Popen(command, stdout=log, stderr=log)
    trust = ssl.create_default_context(cafile=certificate)
    try:
        wait_for(lambda: is_listening(server.port), "the server to listen")
        # A client that never shakes hands holds up no other.
        with (
            socket.create_connection(("127.0.0.1", server.port)),
            httpx.Client(base_url=f"https://127.0.0.1:{server.port}", verify=trust, timeout=PATIENCE) as client,
        ):
            created = client.post("/v2/sandboxes", json={"templateID": serving}, headers={"X-API-Key": server.key})
            assert created.json()["domain"] == domain
            name = f"8080-{created.json()['sandboxID']}.{DOMAIN}"
            seen = client.get("/", headers={"Host": name}, extensions={"sni_hostname": name}).json()["headers"]
            assert (seen["host"], seen["x-forwarded-proto"]) == (name, "https")

        # The SDK with no URLs: it finds the API and the agent by their names.
        sandbox_id = created.json()["sandboxID"]
        (tmp_path / "hosts").write_text(f"127.0.0.1 api.{DOMAIN} 49983-{sandbox_id}.{DOMAIN}\n")
        program = f"import e2b; print(e2b.Sandbox.connect('{sandbox_id}').commands.run('echo over TLS').stdout)"
        with_hosts = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && "$@"', tmp_path / "hosts"]
        variables = {"E2B_DOMAIN": domain, "E2B_API_KEY": server.key, "SSL_CERT_FILE": certificate}
        output = host(*with_hosts, sys.executable, "-c", program, env={"PATH": os.environ["PATH"], **variables})
        assert output.strip() == "over TLS"
    finally:
        server.restart()
