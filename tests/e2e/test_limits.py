"""Past a limit comes a clear refusal, and below it the memory of server and agent stays flat."""

import contextlib
import hashlib
import os
import selectors
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException

from harness import LONG, MIB, PATIENCE, leaks, wait_for
from harness.guest import background, create, run
from harness.server import assert_refused

pytestmark = pytest.mark.host_only


def test_oversized_input_is_refused_with_its_limit(server, tmp_path):
    def refusal(status, **body):
        return server.api("POST", "/v2/sandboxes", status, **body).json()["message"]

    assert "1 MiB" in refusal(413, content=b" " * (MIB + 1))
    assert "65536" in refusal(400, json={"metadata": {"key": "x" * 65534}})
    assert "recursion" in refusal(400, content='{"network": {"rules": ' + "[" * 10_000)
    server.api("POST", "/v2/sandboxes", 201, json={"metadata": {"key": "x" * 65533}})
    for text, cause in [("#" * (MIB + 1), "over 1 MiB"), ("FROM a\nENV A=" + "${B:-" * 999 + "}" * 999, "nest")]:
        (tmp_path / "Dockerfile").write_text(text)
        assert_refused(server.cli("build", tmp_path, "--name", "large", check=False), cause)


def test_open_streams_are_bounded_for_each_sandbox(server, sandbox):
    listener = (
        "import socket, time; s = socket.create_server(('', 9000), backlog=2000); print(flush=True); time.sleep(999)"
    )
    next(iter(background(sandbox, f'python3 -c "{listener}"')))
    head = f"GET /sandboxes/{sandbox.sandbox_id}/ports/9000 HTTP/1.1\r\nHost: x\r\nX-API-Key: {server.key}\r\n"
    with contextlib.ExitStack() as connections:
        statuses = []
        while b"429" not in statuses[-1:] and len(statuses) < 1100:
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
            connection.sendall(f"{head}Connection: upgrade\r\nUpgrade: tcp\r\n\r\n".encode())
            statuses.append(connection.recv(4096).split()[1])
        assert statuses[-1] == b"429"
        assert 1020 <= statuses.count(b"101") <= 1024
        assert "1024" in server.agent(sandbox.sandbox_id, None, "GET", "/health").json()["message"]
        sandbox.pause()
    assert run(sandbox.connect(), "pkill python3; echo served") == "served"


@pytest.mark.timeout(40 * PATIENCE)
def test_a_huge_file_and_endless_output_pass_in_flat_memory(server, sandbox):
    mebibytes, seconds = (5 << 10, 60) if LONG else (96, 3)
    token, route = server.info(sandbox.sandbox_id)["envdAccessToken"], "/files?path=/var/tmp/huge"
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token}

    def heap():
        return leaks.heap([server.process.pid, *server.block_server()]) >> 10

    def transfer():
        sent, received = hashlib.sha256(), hashlib.sha256()

        def pieces():
            for number in range(mebibytes):
                sent.update(piece := number.to_bytes(4) * (MIB // 4))
                yield piece

        headers = {**routing, "Content-Type": "application/octet-stream"}
        server.request("POST", route, headers=headers, content=pieces()).raise_for_status()
        with server.stream("GET", route, headers=routing) as reply:
            for piece in reply.iter_raw():
                received.update(piece)
        assert received.digest() == sent.digest()

        with server.spawn("exec", sandbox.sandbox_id, "yes") as yes:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                assert yes.stdout.read(4096) == "y\n" * 2048
        run(sandbox, "pkill yes || true")

    before, most = heap(), 0
    with ThreadPoolExecutor(1) as threads:
        done = threads.submit(transfer)
        while not done.done():
            most = max(most, heap())
            time.sleep(0.05)
        done.result()
    agent = int(run(sandbox, "grep VmHWM /proc/1/status").split()[1])
    print(f"the server grew by {most - before} KiB, and the agent peaked at {agent} KiB")
    assert most - before < 32 << 10
    assert agent < 32 << 10


def test_a_sandboxes_queue_is_bounded_and_a_delete_still_gets_in(server, sandbox):
    _, pid = server.machine_of(sandbox.sandbox_id)
    request = f"POST /sandboxes/{sandbox.sandbox_id}/{{}} HTTP/1.1\r\nHost: x\r\nX-API-Key: {server.key}\r\n\r\n"
    with contextlib.ExitStack() as connections, ThreadPoolExecutor(1) as threads:

        def send(action):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", server.port), PATIENCE))
            connection.sendall(request.format(action).encode())
            return connection

        # A stopped hypervisor holds up the first request, and the rest behind it.
        os.kill(pid, signal.SIGSTOP)
        try:
            send("snapshots")
            server.wait_until_capturing(sandbox.sandbox_id)
            # They reach the queue in any order, so any of them may be among those refused.
            waiting = connections.enter_context(selectors.DefaultSelector())
            for _ in range(1100):
                waiting.register(send("refreshes"), selectors.EVENT_READ)
            (answered, _), *_ = waiting.select(PATIENCE)
            assert b"1024 requests waiting" in answered.fileobj.recv(4096)
            killed = threads.submit(sandbox.kill)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert killed.result()
    for snapshot in server.json("snapshot", "ls"):
        server.cli("snapshot", "rm", snapshot["snapshotID"])


def test_the_agent_outlives_a_workload_that_exhausts_memory_or_processes(server, sandbox):
    with pytest.raises(CommandExitException) as killed:
        run(sandbox, "exec perl -e 'push @held, 1 x 2**24 while 1'")
    assert "memory" in killed.value.error
    # Fewer process IDs for all commands together stand in for a bomb that would take minutes to reach the real bound.
    run(sandbox, "echo 40 >/sys/fs/cgroup/aenv/pids.max", user="root")
    forks = "while (defined($child = fork)) { sleep 999 unless $child }"
    bomb = background(sandbox, f"exec perl -e '$| = 1; {forks} print 1; sleep 999'")
    next(iter(bomb))
    assert bomb.kill()
    wait_for(lambda: run(sandbox, "pgrep -c perl || true") == "0", "the orphans to be reaped")


def test_a_flood_on_the_console_is_bounded_and_spares_a_neighbour(server, sandbox):
    neighbour, route = create(), f"/v2/sandboxes/{sandbox.sandbox_id}/logs?limit=100000"
    background(sandbox, "yes $(seq -s- 100) >/dev/ttyS0", user="root")
    wait_for(lambda: server.api("GET", route, 200).text.count("99-100") > 50, "the console to fill")
    assert run(neighbour, "echo well") == run(sandbox, "echo well") == "well"
    lines = [entry["message"] for entry in server.api("GET", route).json()["logs"]]
    assert sum(map(len, lines)) < 17 << 10
