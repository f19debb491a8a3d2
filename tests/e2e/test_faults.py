"""Failed, concurrent and interrupted requests end in a state that the API reports truthfully."""

import contextlib
import json
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import PATIENCE, SLOWNESS, catalog, host, seeded, wait_for
from harness.guest import ask_witness, background, create, run, start_witness


@contextlib.contextmanager
def immutable(directory):
    host("chattr", "+i", directory)
    try:
        yield
    finally:
        host("chattr", "-i", directory)


@contextlib.contextmanager
def occupied(path):
    path.unlink(missing_ok=True)
    path.mkdir()
    try:
        yield
    finally:
        path.rmdir()


@contextlib.contextmanager
def unwritable(path):
    path.chmod(0o644)
    try:
        yield
    finally:
        path.chmod(0o666)


def assert_truthful(server, sandbox):
    """A sandbox that is said to run answers, and no other does."""
    state = server.state(sandbox.sandbox_id)
    assert server.agent(sandbox.sandbox_id, None, "GET", "/health").status_code == (204 if state == "running" else 502)
    return state


def send_only(server, path, body):
    """Sends a request, and returns the connection without reading the reply."""
    connection, body = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-API-Key: {server.key}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def test_a_failure_at_any_step_of_saving_leaves_the_sandbox_running_and_loses_nothing(server, sandbox):
    secret, route = start_witness(sandbox), f"/sandboxes/{sandbox.sandbox_id}"
    root, _ = server.machine_of(sandbox.sandbox_id)
    faults = [
        ({}, lambda: occupied(server.home / "run/records" / f"{root.name}.partial")),
        ({}, lambda: unwritable(root / "devices")),
        ({}, lambda: immutable(server.home / "local/writable")),
        ({}, lambda: immutable(server.home / "local/blobs")),
        ({}, lambda: catalog.failing(server, "snapshots")),
        ({"memory": False}, lambda: immutable(server.home / "local/blobs")),
        ({"memory": False}, lambda: catalog.failing(server, "snapshots")),
    ]
    for number, (body, fault) in enumerate(faults):
        write = f"head -c 1M /dev/urandom | tee /dev/shm/{number} >{number}"
        run(sandbox, f"{write}; md5sum {number} /dev/shm/{number} >>sums; sync")
        server.settle()
        with fault():
            assert "still running" in server.api("POST", f"{route}/pause", 500, json=body).json()["message"]
            run(sandbox, "touch thawed; sync")
            server.api("POST", f"{route}/snapshots", 500, json=body)
        assert assert_truthful(server, sandbox) == "running"
    sandbox.pause()
    assert ask_witness(sandbox.connect()) == (secret, 2)
    run(sandbox, "echo 3 | sudo tee /proc/sys/vm/drop_caches; md5sum --quiet -c sums")


def test_a_failed_resume_or_rollback_changes_nothing(server, sandbox):
    route, earlier = f"/sandboxes/{sandbox.sandbox_id}", sandbox.create_snapshot().snapshot_id
    secret = start_witness(sandbox)
    with catalog.failing(server, "sandboxes"):
        server.api("POST", f"{route}/rollback", 500, json={"snapshotID": earlier})
    assert ask_witness(sandbox) == (secret, 2)
    sandbox.pause()
    with catalog.failing(server, "sandboxes"):
        server.api("POST", f"{route}/connect", 500)
    assert (assert_truthful(server, sandbox), server.machines_in_use()) == ("paused", 0)
    assert ask_witness(sandbox.connect()) == (secret, 3)


@pytest.mark.expects_errors("injected fault")
def test_children_that_fail_leave_nothing(server, sandbox):
    with catalog.failing(server, "sandboxes", "(SELECT COUNT(*) FROM sandboxes WHERE state = 'running') >= 3"):
        results = server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/fork", 201, json={"count": 4}).json()
    assert sorted(key for result in results for key in result) == ["error", "error", "sandbox", "sandbox"]
    listed = [Sandbox.connect(entry["sandboxID"]) for entry in server.api("GET", "/v2/sandboxes").json()]
    assert [run(each, "echo well") for each in listed] == ["well"] * 3
    assert server.machines_in_use() == 3


@pytest.mark.expects_errors("signal 9")
def test_a_child_that_dies_as_it_wakes_is_listed_by_the_time_of_its_end(server, sandbox):
    # With its agent frozen, a child cannot finish waking. The agent's answer to the upload may be frozen with it.
    freeze = """until [ -e /tmp/go ]; do sleep 0.1; done; cd /sys/fs/cgroup; mkdir ice
        echo 1 >ice/cgroup.procs; echo 1 >ice/cgroup.freeze
        until grep -q 'frozen 1' ice/cgroup.events; do sleep 0.1; done; echo '<0>agent on ice' >/dev/kmsg"""
    background(sandbox, freeze, user="root").disconnect()
    with ThreadPoolExecutor() as threads:
        threads.submit(sandbox.files.write, "/tmp/go", "")
        wait_for(lambda: "agent on ice" in server.console(sandbox.sandbox_id), "the agent to freeze")
        fork = threads.submit(server.api, "POST", f"/sandboxes/{sandbox.sandbox_id}/fork", 201, json={"count": 1})
        others = "SELECT id FROM sandboxes WHERE state = 'running' AND id <> ?"
        ((child,),) = wait_for(lambda: catalog.query(server, others, sandbox.sandbox_id), "the child")
        os.kill(server.machine_of(child)[1], signal.SIGKILL)
        assert "error" in fork.result().json()[0]
        sandbox.kill()
    parent, ended = server.api("GET", "/sandboxes-ended?limit=2", 200).json()
    assert (parent["sandboxID"], ended["sandboxID"]) == (sandbox.sandbox_id, child)
    assert ended["code"] == "sandbox_start_failed"
    assert "signal 9" in ended["cause"]


@pytest.mark.parametrize(
    ("death", "cause"),
    [(None, "killed by signal 9"), ("echo c >/proc/sysrq-trigger", "panic"), ("echo b >/proc/sysrq-trigger", "reboot")],
)
def test_a_dead_guest_is_reported_with_its_cause_and_released(server, sandbox, death, cause):
    if death:
        run(sandbox, "mkfifo /tmp/go")
        background(sandbox, f"read -r </tmp/go; sleep 1; {death}", user="root").disconnect()
        run(sandbox, "echo >/tmp/go")
    else:
        os.kill(server.machine_of(sandbox.sandbox_id)[1], signal.SIGKILL)
    wait_for(lambda: server.state(sandbox.sandbox_id) is None, "the end to show")
    assert cause in server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()["message"]
    assert (assert_truthful(server, sandbox), server.machines_in_use()) == (None, 0)


def test_concurrent_requests_take_turns(server, sandbox):
    secret, route = start_witness(sandbox), f"/sandboxes/{sandbox.sandbox_id}"
    earlier = sandbox.create_snapshot().snapshot_id

    timeout = {"timeout": 10 * PATIENCE}
    bodies = {"connect": timeout, "timeout": timeout, "rollback": {"snapshotID": earlier}}

    def post(action):
        return server.api("POST", f"{route}/{action}", json=bodies.get(action, {})).status_code

    def together(actions):
        with ThreadPoolExecutor(len(actions)) as threads:
            return list(threads.map(post, actions))

    assert sorted(together(["pause"] * 4)) == [204, 409, 409, 409]
    assert sorted(together(["connect"] * 4)) == [200, 200, 200, 201]
    dice = seeded("concurrent requests")
    for _ in range(3):
        assert set(together(dice.sample(["pause", "connect", "snapshots", "timeout", "rollback"] * 2, 6))) <= {
            200,
            201,
            204,
            409,
        }
        assert server.machines_in_use() == (assert_truthful(server, sandbox) == "running")
    assert ask_witness(sandbox.connect()) == (secret, 2)

    with send_only(server, f"{route}/pause", {}), send_only(server, f"{route}/connect", {}):
        assert sandbox.kill()
    assert (assert_truthful(server, sandbox), server.machines_in_use()) == (None, 0)


def test_a_client_that_hangs_up_leaves_whole_sandboxes(server, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}"
    for path, body in [
        ("/v2/sandboxes", {"templateID": "base"}),
        (f"{route}/fork", {"count": 2}),
        (f"{route}/pause", {}),
    ]:
        with send_only(server, path, body):
            time.sleep(0.01 * SLOWNESS)

    def running():
        return server.api("GET", "/sandboxes").json()

    sandbox.connect()
    wait_for(lambda: server.api("GET", "/nodes").json()[0]["runningSandboxes"] == len(running()), "the requests to end")
    assert len(running()) in (1, 2, 3, 4)
    assert {run(Sandbox.connect(entry["sandboxID"]), "echo whole") for entry in running()} == {"whole"}
    assert server.machines_in_use() == len(running())


@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.long
def test_killing_the_server_during_a_request_loses_nothing(server):
    sandbox, dice = create(), seeded("kills during requests")
    secret, rounds = start_witness(sandbox), 60
    for number, action in zip(range(rounds), ["pause", "snapshots", "connect"] * rounds, strict=False):
        run(sandbox, f"head -c 2M /dev/urandom | tee /dev/shm/noise >{number}; md5sum {number} >>sums; sync")
        if action == "connect":
            sandbox.pause()
        with send_only(server, f"/sandboxes/{sandbox.sandbox_id}/{action}", {}):
            time.sleep(dice.uniform(0, 0.04) * SLOWNESS)
            server.crash()
        server.start()
        assert server.machines_in_use() == (assert_truthful(server, sandbox) == "running")
        assert ask_witness(sandbox.connect(timeout=10 * PATIENCE)) == (secret, number + 2)
        sandbox.pause()
        run(sandbox.connect(timeout=10 * PATIENCE), f"cmp {number} /dev/shm/noise")
    run(sandbox, "echo 3 | sudo tee /proc/sys/vm/drop_caches; md5sum --quiet -c sums")


@pytest.mark.expects_errors("the worker ended with signal: 9")
def test_the_block_server_is_replaced_without_an_error_in_the_guest(server, sandbox):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 9):
        pytest.skip("the kernel cannot resend FUSE requests before Linux 6.9")
    loop = "until [ -e /tmp/enough ]; do dd if=/dev/shm/noise of=$((++n)) bs=64K oflag=direct status=none || exit; done"
    writer = background(sandbox, f"head -c 2M /dev/urandom >/dev/shm/noise; {loop}")
    for _ in range(3):
        run(sandbox, "n=$(ls | wc -l); until (($(ls | wc -l) > n + 1)); do sleep 0.05; done")
        os.kill(wait_for(lambda: server.block_server()[1:], "a worker")[0], signal.SIGKILL)
    run(sandbox, "touch /tmp/enough")
    writer.wait()
    sandbox.pause()
    run(sandbox.connect(), "for file in *; do cmp $file /dev/shm/noise || exit; done")


def test_deleting_everything_frees_what_it_stored(server):
    server.settle()
    before = server.blobs().keys()
    sandbox = create()
    taken = sandbox.create_snapshot().snapshot_id
    sandbox.fork(count=1)[0].pause()
    sandbox.pause()
    assert server.blobs().keys() - before
    server.kill_sandboxes()
    Sandbox.delete_snapshot(taken)
    wait_for(lambda: server.settle() or server.blobs().keys() <= before, "the blobs to go")
