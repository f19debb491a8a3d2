"""Creating, listing, pausing, resuming, expiring and killing, through the Python SDK."""

import time
from datetime import datetime, timezone

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
)

from harness import PATIENCE, wait_for
from harness.guest import ask_witness, create, run, start_witness


def listed(limit=None, **query):
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=limit), []
    while pages.has_next:
        page = pages.next_items()
        assert limit is None or len(page) <= limit
        ids += [info.sandbox_id for info in page]
    return ids


def test_create_and_kill(server, base):
    sandbox = create(metadata={"purpose": "test"})
    info = sandbox.get_info()
    assert (info.template_id, info.state, info.metadata) == (base["templateID"], "running", {"purpose": "test"})
    assert (info.cpu_count, info.memory_mb) == (1, 512)
    assert sandbox.is_running()
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_pause_and_resume_keep_memory_and_files(sandbox):
    secret = start_witness(sandbox)
    for generation in range(2, 6):
        run(sandbox, f"echo {generation} >>history")
        assert sandbox.pause()
        assert not sandbox.pause()
        assert sandbox.get_info().state == SandboxState.PAUSED
        assert not sandbox.is_running()
        # The old object keeps its token, and a new one is handed the same.
        resumed = sandbox.connect() if generation % 2 else Sandbox.connect(sandbox.sandbox_id)
        assert ask_witness(resumed) == (secret, generation)
    assert run(sandbox, "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; cat history") == "2\n3\n4\n5"


def test_a_paused_sandbox_can_be_killed(sandbox):
    sandbox.pause()
    assert sandbox.kill()
    assert listed() == []


def test_sandboxes_do_not_share_writes(server):
    first, second = create(), create()
    run(first, "echo first >mine; sync")
    assert not second.files.exists("mine")
    assert not create().files.exists("mine")


def test_list_filters_and_pages(server):
    label = {"a b": "c&d=é%20"}
    plain, labelled, paused = (create(metadata=metadata).sandbox_id for metadata in ({}, label, {"a b": "other"}))
    Sandbox.pause(paused)
    assert listed(limit=2) == [paused, labelled, plain]
    assert listed(metadata=label) == [labelled]
    assert listed(state=[SandboxState.PAUSED]) == [paused]
    assert listed(state=[SandboxState.RUNNING]) == [labelled, plain]


def test_timeouts_move_the_deadline(sandbox):
    def remaining():
        return (sandbox.get_info().end_at - datetime.now(timezone.utc)).total_seconds()

    sandbox.set_timeout(50_000)
    assert remaining() == pytest.approx(50_000, abs=PATIENCE)
    sandbox.connect(timeout=100)
    assert remaining() == pytest.approx(50_000, abs=PATIENCE)
    sandbox.set_timeout(5_000)
    assert remaining() == pytest.approx(5_000, abs=PATIENCE)


def test_expiry_kills(server):
    sandbox = create(timeout=1)
    wait_for(lambda: server.state(sandbox.sandbox_id) is None, "the sandbox to expire")
    assert not sandbox.is_running()


def test_expiry_pauses_when_asked(server):
    sandbox = create(lifecycle={"on_timeout": "pause"})
    secret = start_witness(sandbox)
    sandbox.set_timeout(1)
    wait_for(lambda: server.state(sandbox.sandbox_id) != "running", "the sandbox to expire")
    assert server.state(sandbox.sandbox_id) == "paused"
    assert ask_witness(sandbox.connect()) == (secret, 2)


def test_a_paused_sandbox_does_not_expire(sandbox):
    sandbox.set_timeout(8)
    sandbox.pause()
    time.sleep(9)
    assert run(sandbox.connect(), "echo alive") == "alive"


@pytest.mark.host_only
def test_bad_requests_become_the_right_exceptions(server):
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 40)
    with pytest.raises(SandboxException, match="no-such-template"):
        create("no-such-template")
    assert listed() == []
