"""Lists, metrics, logs, idempotency, retention, and why a sandbox ended."""

import concurrent.futures
import contextlib
import datetime
import json
import os
import signal
import time

import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, SandboxState

from harness import MIB, wait_for
from harness.guest import background, create
from test_api import assert_error

pytestmark = pytest.mark.host_only


def listed(limit=None, **filters):
    pages = Sandbox.list(SandboxQuery(**filters), limit=limit)
    found = []
    while pages.has_next:
        found.append([info.sandbox_id for info in pages.next_items()])
    return found


def log(server, sandbox, **query):
    entries = server.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs", 200, params=query).json()["logs"]
    return [entry["message"] for entry in entries]


def ending(server, sandbox):
    """Waits for a sandbox to end, and returns the error that the API and the proxy agree on."""
    wait_for(lambda: server.state(sandbox.sandbox_id) is None, "the sandbox to end")
    error = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()
    assert server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 404).json() == error
    proxied = server.agent(sandbox.sandbox_id, None, "GET", "/health").json()
    assert (proxied["code"], proxied["error_code"]) == (502, error["error_code"])
    return error["error_code"], error["message"]


def hypervisor_of(server, sandbox):
    return server.machine_of(sandbox.sandbox_id)[1]


def test_lists_are_filtered_and_paged(server):
    awkward = {"a b": "c&d=e+f%20/é", "run": "1"}
    sandboxes = [create(metadata=awkward), create(metadata={"run": "1"}), create(metadata={"run": "11"})]
    first, second, third = (sandbox.sandbox_id for sandbox in sandboxes)
    sandboxes[1].pause()
    assert listed(limit=2) == [[third, second], [first]]
    assert listed(metadata=awkward) == [[first]]
    assert listed(limit=1, metadata={"run": "1"}) == [[second], [first]]
    assert listed(state=[SandboxState.PAUSED]) == [[second]]
    assert listed(state=[SandboxState.RUNNING], metadata={"run": "1"}) == [[first]]
    assert (listed(template="base"), listed(template="other")) == ([[third, second, first]], [[]])
    assert listed(started_after=sandboxes[1].get_info().started_at) == [[third, second]]
    assert [info.sandbox_id for info in Sandbox.list(order="asc").next_items()] == [first, second, third]
    assert server.info(f"{first}-aenv")["sandboxID"] == first


def test_metrics_follow_a_busy_guest_and_leave_an_idle_one_alone(server):
    idle, busy = create(), create()
    [first] = busy.get_metrics()
    assert 256 * MIB < first.mem_total < 512 * MIB
    background(busy, "head -c 32M /dev/zero >/dev/shm/filler; while :; do :; done")
    # Nothing asks meanwhile, so these samples are the server's own.
    time.sleep(21)
    samples = busy.get_metrics()
    assert len(samples) >= 4
    assert samples[-1].cpu_used_pct > 5
    assert samples[-1].mem_used > first.mem_used + 16 * MIB
    assert len(idle.get_metrics()) < len(samples)
    assert busy.get_metrics(end=first.timestamp + datetime.timedelta(seconds=1)) == [first]
    assert first not in busy.get_metrics(start=samples[2].timestamp)

    idle.pause()
    assert idle.get_metrics() == []
    ids = {"sandbox_ids": f"{busy.sandbox_id},{idle.sandbox_id},absent"}
    latest = server.api("GET", "/sandboxes/metrics", 200, params=ids).json()["sandboxes"]
    assert {name: sample["cpuCount"] for name, sample in latest.items()} == {busy.sandbox_id: 1}


def test_the_log_has_events_and_the_console(server, sandbox):
    sandbox.pause()
    sandbox.connect().commands.run("echo '<0>from the guest' >/dev/kmsg", user="root")
    wait_for(lambda: "from the guest" in server.console(sandbox.sandbox_id), "the console's line")
    sandbox.kill()
    events = log(server, sandbox, level="info")
    *life, command, usage, end = events
    assert [*life, end] == ["it started", "it was paused", "it was resumed", "it ended: it was deleted"]
    assert log(server, sandbox, level="info", search="from the guest") == [command]
    assert usage.startswith("it used ")
    assert log(server, sandbox, direction="backward", limit=1) == events[-1:]
    assert log(server, sandbox, cursor=int(time.time() + 60) * 1000) == []
    old = server.api("GET", f"/sandboxes/{sandbox.sandbox_id}/logs", 200).json()
    assert [json.loads(entry["line"])["message"] for entry in old["logs"]] == events
    assert [entry["message"] for entry in old["logEntries"]] == events


def test_an_end_has_a_stated_cause(server):
    deleted, late, panicked, starved, off = create(), create(timeout=1), create(), create(), create()
    deleted.kill()
    # Left alone the kernel would kill the command, and the sandbox would live. A small limit saves filling the guest.
    limit = "echo 1M >/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max"
    starve = f"echo 2 >/proc/sys/vm/panic_on_oom; {limit}; tail /dev/zero"
    trigger = "echo {} >/proc/sysrq-trigger".format
    for sandbox, command in [(panicked, trigger("c")), (off, trigger("o")), (starved, starve)]:
        with contextlib.suppress(SandboxException):
            background(sandbox, command, user="root")
    assert ending(server, deleted)[0] == "sandbox_deleted"
    assert ending(server, late)[0] == "sandbox_timeout"
    assert ending(server, starved)[0] == "sandbox_out_of_memory"
    assert ending(server, off)[0] == "sandbox_guest_shutdown"
    code, message = ending(server, panicked)
    assert (code, "panicked" in message) == ("sandbox_guest_panic", True)
    assert log(server, panicked, search="Kernel panic")
    assert server.api("GET", "/sandboxes/absent", 404).json()["error_code"] == "sandbox_not_found"

    killed = create()
    os.kill(hypervisor_of(server, killed), signal.SIGKILL)
    assert ending(server, killed)[0] == "sandbox_hypervisor_ended"
    lost = create()
    hypervisor = hypervisor_of(server, lost)
    server.terminate()
    os.kill(hypervisor, signal.SIGKILL)
    wait_for(lambda: hypervisor not in server.processes(), "the hypervisor to end")
    assert ending(server.start(), lost)[0] == "sandbox_node_lost"


def test_a_key_makes_one_sandbox(server):
    def request(key="a-key", **body):
        return server.api("POST", "/v2/sandboxes", headers={"Idempotency-Key": key}, json={"timeout": 600, **body})

    assert_error(request(templateID="absent"), 404)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        [(status, reply)] = {(reply.status_code, reply.text) for reply in threads.map(request, ["a-key"] * 8)}
    assert status == 201
    server.restart()
    assert request().text == reply
    assert request(timeout=601).json()["error_code"] == "idempotency_request_mismatch"
    assert_error(request("Not A Key"), 400, "Idempotency-Key")
    assert create(idempotency_key="another").sandbox_id == create(idempotency_key="another").sandbox_id
    assert len(listed()[0]) == 2


def test_a_start_that_the_server_fails_is_not_to_be_retried(server, sandbox):
    server.settle()
    before = set(server.blobs())
    snapshot = sandbox.create_snapshot().snapshot_id
    sandbox.kill()
    server.settle()
    for blob in set(server.blobs()) - before:
        blob.write_bytes(b"damaged")
    response = server.api("POST", "/v2/sandboxes", 500, json={"templateID": snapshot})
    assert response.headers["Should-Retry"] == "false"
    assert listed() == [[]]
    Sandbox.delete_snapshot(snapshot)


def test_a_paused_sandbox_expires(server):
    def start(seconds):
        body = {"timeout": 600, "pausedRetentionSeconds": seconds}
        return Sandbox.connect(server.api("POST", "/v2/sandboxes", 201, json=body).json()["sandboxID"])

    running, brief, kept = start(1), start(1), start(3600)
    kept.pause()
    brief.pause()
    assert ending(server, brief)[0] == "sandbox_expired"
    info = server.info(kept.sandbox_id)
    left = datetime.datetime.fromisoformat(info["expiresAt"]) - kept.get_info().end_at
    assert (left.total_seconds(), info["pausedRetentionSeconds"], info["pauseMode"]) == (3600, 3600, "full")
    assert server.info(running.sandbox_id)["expiresAt"] is None

    path = f"/sandboxes/{kept.sandbox_id}/paused-retention"
    for body in ({}, {"pausedRetentionSeconds": 0}, {"pausedRetentionSeconds": 2**63}):
        assert_error(server.api("PUT", path, json=body), 400, "pausedRetentionSeconds")
    server.api("PUT", path, 204, json={"pausedRetentionSeconds": None})
    assert server.info(kept.sandbox_id)["expiresAt"] is None
    server.api("PUT", path, 204, json={"pausedRetentionSeconds": 1})
    assert ending(server, kept)[0] == "sandbox_expired"
    assert running.is_running()


def test_refreshes_and_the_health_check_before_a_pause(server):
    sandbox = create(timeout=100)
    path, deadline = f"/sandboxes/{sandbox.sandbox_id}", sandbox.get_info().end_at
    server.api("POST", f"{path}/refreshes", 204)
    assert sandbox.get_info().end_at == deadline
    server.api("POST", f"{path}/refreshes", 204, json={"duration": 900})
    assert (sandbox.get_info().end_at - deadline).total_seconds() >= 800

    pause, hypervisor = {"requireHealthyGuest": True, "memory": False}, hypervisor_of(server, sandbox)
    os.kill(hypervisor, signal.SIGSTOP)
    try:
        assert_error(server.api("POST", f"{path}/pause", json=pause), 503, "does not answer")
    finally:
        os.kill(hypervisor, signal.SIGCONT)
    server.api("POST", f"{path}/pause", 204, json=pause)
    assert server.info(sandbox.sandbox_id)["pauseMode"] == "filesystem"


def test_missing_features_are_refused(server):
    assert_error(server.api("POST", "/v2/sandboxes", json={"iam": {"tokens": {"a": 1}}}), 400, "not support.*iam")
    assert listed() == [[]]
