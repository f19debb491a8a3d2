"""The console's files, and the routes that were made for it. These need no browser."""

import re
import time

import pytest

from harness import PATIENCE, catalog
from harness.console import HOUR
from harness.guest import create

pytestmark = pytest.mark.host_only


def test_the_libraries_and_their_licences_are_built_in(shared_server):
    for name in ("xterm.js", "xterm-fit.js", "xterm.css", "uplot.js", "uplot.css", "anser.js", "licenses.txt"):
        reply = shared_server.request("GET", f"/console/{name}")
        assert reply.status_code == 200, reply.text
    assert len(re.findall("Permission is hereby granted", reply.text)) == 4
    assert "script-src 'self';" in shared_server.request("GET", "/console/").headers["content-security-policy"]


def test_a_summary_has_the_time_left_and_the_parents_in_every_state(server):
    def summary(sandbox_id):
        return server.api("GET", f"/sandboxes/{sandbox_id}/summary", 200).json()

    def starts():
        return sum(sum(sample["starts"].values()) for sample in server.api("GET", history, 200).json()["samples"])

    history = f"/node-history?since={server.api('GET', '/node-history', 200).json()['samples'][-1]['time']}"
    starts_before = starts()
    sandbox = create(timeout=3 * HOUR, metadata={"test": "summary"})
    parent = sandbox.sandbox_id
    sandbox.pause()
    assert 3 * HOUR - PATIENCE < summary(parent)["secondsLeft"] < 3 * HOUR
    # A node of the first release would take anything in this column for the sandbox's own variables.
    assert catalog.query(server, "SELECT env FROM sandboxes WHERE id = ?", parent) == [("{}",)]

    snapshot = server.api("POST", f"/sandboxes/{parent}/snapshots", 201).json()["snapshotID"]
    child = create(snapshot).sandbox_id
    assert (summary(child)["startedFrom"], summary(parent)["startedFrom"]) == (snapshot, None)
    assert starts() == starts_before + 2
    counts = server.api("GET", "/overview", 200).json()
    assert (counts["running"], counts["paused"], counts["role"]) == (1, 1, "admin")

    sandbox.kill()
    server.api("DELETE", f"/snapshots/{snapshot}", 204)
    ended = f"/sandbox-summaries?state=ended&prefix={parent[:12]}"
    assert server.api("GET", f"{ended}&code=sandbox_deleted", 200).json() == [summary(parent)]
    assert server.api("GET", f"{ended}&code=sandbox_timeout", 200).json() == []
    assert (summary(parent)["state"], summary(parent)["canBeRestored"]) == ("ended", False)
    for query in ("code=sandbox_deleted", "state=ended&code=bored", "state=asleep"):
        server.api("GET", f"/sandbox-summaries?{query}", 400)


def test_a_pause_notes_the_time_left_and_neither_a_checkpoint_nor_an_end_uses_it_up(server):
    def seconds_left():
        return server.api("GET", f"/sandboxes/{sandbox.sandbox_id}/summary", 200).json()["secondsLeft"]

    sandbox = create(timeout=3 * HOUR, metadata={"test": "clock"})
    # This is the row of a sandbox that the first release started.
    server.terminate()
    forget = "UPDATE sandboxes SET options = json_remove(options, '$.annotations') WHERE id = ?"
    catalog.query(server, forget, sandbox.sandbox_id)
    server.start()
    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204)
    at_pause = seconds_left()
    assert at_pause == pytest.approx(3 * HOUR, abs=3 * PATIENCE)

    server.api("POST", "/checkpoints", 201, json={"name": "clock", "metadata": {"test": "clock"}})
    # The figure is in whole seconds, so a loss shows only after one.
    time.sleep(1)
    server.api("POST", "/checkpoints/clock/restore", 200, json={})
    server.api("DELETE", "/checkpoints/clock", 204)
    assert seconds_left() == at_pause
    time.sleep(1)
    server.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}", 204)
    assert seconds_left() == at_pause
