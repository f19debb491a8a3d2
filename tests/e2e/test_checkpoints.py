"""Checkpoints on a single server. test_cluster.py has them across nodes."""

import os
import signal

import pytest

from harness import PATIENCE, catalog, marks, wait_for
from harness.server import assert_refused
from harness.steps import Steps
from test_api import assert_error


@pytest.fixture
def group(server):
    """Starts sandboxes of one run, each marked with 1."""

    def start(count, *arguments):
        ids = [server.start_sandbox("--metadata", "run=7", *arguments) for _ in range(count)]
        assert [marks.add(server, sandbox_id, 1) for sandbox_id in ids] == [{1}] * count
        return ids

    yield start
    for checkpoint in server.json("checkpoint", "list"):
        server.cli("checkpoint", "delete", checkpoint["name"])


def test_each_sandbox_comes_back_as_it_was_whatever_has_become_of_it(server, group):
    ids = moved_on, deleted, forgotten, crashed, paused, was_paused = group(6, "--no-internet")
    outsider = server.start_sandbox("--metadata", "run=8")
    tokens = [server.info(sandbox_id)["envdAccessToken"] for sandbox_id in ids]
    server.cli("pause", was_paused)
    saved = server.json("checkpoint", "create", "step-1", "--metadata", "run=7", "--wait")
    states = dict.fromkeys(ids, "running") | {was_paused: "paused"}
    assert {entry["sandboxID"]: entry["state"] for entry in saved["sandboxes"]} == states
    assert server.json("checkpoint", "list") == [{key: saved[key] for key in saved if key != "sandboxes"}]
    assert not any(entry["sandboxID"] in ids for entry in server.json("snapshot", "list"))

    for sandbox_id in (moved_on, paused, was_paused, outsider):
        assert 2 in marks.add(server, sandbox_id, 2)
    server.api("PUT", f"/sandboxes/{moved_on}/network", 204, json={})
    server.cli("pause", paused)
    server.cli("delete", deleted, forgotten)
    catalog.query(server, "DELETE FROM sandboxes WHERE id = ?", forgotten)
    os.kill(server.machine_of(crashed)[1], signal.SIGKILL)
    wait_for(lambda: server.state(crashed) is None, "the crash")
    # No other route deletes a checkpoint's snapshot.
    server.api("DELETE", f"/templates/{server.snapshot_of(crashed)}", 404)

    assert not any("error" in entry for entry in server.json("checkpoint", "restore", "step-1"))
    assert {sandbox_id: server.state(sandbox_id) for sandbox_id in ids} == states
    assert [server.info(sandbox_id)["envdAccessToken"] for sandbox_id in ids] == tokens
    assert server.info(moved_on)["allowInternetAccess"] is False
    server.cli("checkpoint", "delete", "step-1")
    assert [marks.add(server, sandbox_id, 3) for sandbox_id in ids] == [{1, 3}] * len(ids)
    assert marks.add(server, outsider) == {2}
    assert_refused(server.cli("checkpoint", "restore", "step-1", check=False), "not found")


@pytest.mark.host_only
@pytest.mark.expects_errors("injected fault")
def test_a_checkpoint_is_made_of_all_or_none_and_replaces_no_other(server, group):
    ids = group(2)
    request = {"name": "all", "metadata": {"run": "7"}}
    with catalog.failing(server, "checkpoint_members", f"NEW.sandbox_id = '{ids[1]}'"):
        assert_error(server.api("POST", "/checkpoints", json=request), 503, f"no checkpoint was made.*{ids[1]}")
    assert catalog.query(server, "SELECT id FROM checkpoints UNION SELECT sandbox_id FROM checkpoint_members") == []
    assert [marks.add(server, sandbox_id) for sandbox_id in ids] == [{1}, {1}]

    made = [server.api("POST", "/checkpoints", 201, {"Idempotency-Key": "a"}, json=request).json() for _ in range(2)]
    assert (made[0]["createdAt"], 2) == (made[1]["createdAt"], made[1]["sandboxCount"])
    for change, status, pattern in [
        ({}, 409, "exists"),
        ({"name": "other", "metadata": {"run": "9"}}, 409, "no running or paused sandbox"),
        ({"name": "other", "metadata": {}}, 400, "at least one pair"),
        ({"name": "a/b"}, 400, "cannot be a checkpoint's name"),
    ]:
        assert_error(server.api("POST", "/checkpoints", json=request | change), status, pattern)


@pytest.mark.long
@pytest.mark.host_only
@pytest.mark.timeout(20 * PATIENCE)
def test_a_crash_at_any_sync_leaves_a_whole_checkpoint_or_none(server, group):
    ids = group(2)
    # Each commit of the catalog is one of these.
    steps = Steps(server.program, calls=(74, 75), file="catalog")
    for step in range(100):
        server.terminate()
        server.start(within=steps)
        steps.crash_at(step)
        server.cli("checkpoint", "create", f"step-{step}", "--metadata", "run=7", check=False)
        if not steps.disarm():
            break
        server.crash()
        server.start()
        if server.api("GET", f"/checkpoints/step-{step}").status_code == 200:
            assert [marks.add(server, sandbox_id, 2) for sandbox_id in ids] == [{1, 2}] * 2
            assert len(server.json("checkpoint", "restore", f"step-{step}")) == 2
        assert [marks.add(server, sandbox_id) for sandbox_id in ids] == [{1}, {1}]
    # It is begun, each sandbox is added, and it is sealed.
    assert 3 <= step < 99
    assert server.json("checkpoint", "list")[0]["name"] == f"step-{step}"

    catalog.query(server, "UPDATE checkpoints SET expires_at = 1 WHERE expires_at IS NOT NULL")
    server.restart()
    wait_for(lambda: not catalog.query(server, "SELECT 1 FROM checkpoints WHERE expires_at = 1"), "the sweep")
