"""The check that fails a test on a server's errors does find them."""

import os
import signal

import pytest

from harness import catalog, logs, wait_for

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_errors_of_the_server_and_of_a_stopped_block_server_are_found(new_server, log_format):
    server = new_server.start(env={"AENV_LOG_FORMAT": log_format})
    assert logs.journal.take_unexpected() == []
    with catalog.failing(server, "api_keys"):
        assert server.cli("key", "create", check=False).returncode != 0
    (error,) = logs.journal.take_unexpected()
    assert "injected fault" in error

    worker = server.block_server()[1]
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: "ERROR" in (server.home / "run/block/log").read_text(), "the keeper to notice")
    server.stop()
    assert any("the worker ended" in error for error in logs.journal.take_unexpected())


def test_an_error_can_be_declared_and_a_panic_cannot():
    error = "2026-01-02T03:04:05.678901Z ERROR request{sandbox=a}: cannot write"
    panic = "thread 'tokio-runtime-worker' (12) panicked at src/lib.rs:1:1:\nout of range"
    warning = "2026-01-02T03:04:05.678901Z  WARN failed: the guest's kernel panicked: ERROR in a driver"
    log = "\n".join([error, panic, warning])
    assert logs.unexpected(log, ["cannot read"]) == [error, panic]
    assert logs.unexpected(log, ["cannot write", "panicked"]) == [panic]
