"""Fixtures. Most tests share one server, because making its template takes far longer than starting a sandbox."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import LONG, PATIENCE, guest, images, isolation, outside  # noqa: E402
from harness.server import Server  # noqa: E402

# For each open server, how much of its log was written before the current test.
LOGS = pytest.StashKey[dict]()


def pytest_configure(config):
    config.stash[LOGS] = {}
    if config.option.collectonly or config.option.help:
        return
    if objection := isolation.objection():
        raise pytest.UsageError(f"{objection}; run the suite with scripts/test")
    isolation.enter()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long") and not LONG:
            item.add_marker(pytest.mark.skip(reason="slow; run scripts/test --long"))
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(4 * PATIENCE))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    logs = item.config.stash[LOGS]
    for server, start in logs.items():
        if report.failed:
            text = server.log.read_bytes()[start:][-20_000:].decode(errors="replace")
            report.sections.append((f"log of the server at {server.url}", text))
        if call.when == "teardown":
            logs[server] = server.log.stat().st_size
    return report


@contextlib.contextmanager
def opened(config, server):
    config.stash[LOGS][server] = 0
    try:
        yield server
    finally:
        # The log goes with the home. Printed, it is shown if closing fails.
        start = config.stash[LOGS].pop(server)
        with server.log.open(errors="replace") as log:
            try:
                server.close()
            finally:
                print(log.read()[start:][-20_000:])


@pytest.fixture(scope="session")
def supervise(pytestconfig):
    """Gives a context that closes a server, and has its log shown with failures."""
    return lambda server: opened(pytestconfig, server)


@pytest.fixture(scope="session")
def workspace():
    with tempfile.TemporaryDirectory(prefix="aenv-e2e-", dir="/var/tmp") as directory:
        yield Path(directory)


@pytest.fixture(scope="session")
def pristine(workspace):
    """The host's footprint with the outside connected, before any server has run."""
    with outside.connected(workspace):
        before = isolation.footprint()
        yield before
        assert isolation.footprint() == before


@pytest.fixture(scope="session")
def registry(workspace):
    with images.serve(workspace) as address:
        registry = images.Registry(workspace, address)
        registry.fill()
        yield registry


@pytest.fixture(scope="session")
def shared_server(pytestconfig, pristine):
    with opened(pytestconfig, Server()) as server:
        server.start()
        os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY=server.key)
        yield server


@pytest.fixture(scope="session")
def base(shared_server, registry):
    """The Debian template, which SDKs get by default."""
    return shared_server.json("pull", registry.image("debian"), "--name", "base", "--cpu", "1", "--memory", "512")


@pytest.fixture(scope="session")
def static(shared_server, registry):
    """The name of the template that holds only `/cat`."""
    shared_server.cli("pull", registry.image("static"), "--memory", "256")
    return "static"


@pytest.fixture
def server(shared_server, base):
    """The server that the SDK's variables name: running, with the `base` template and no sandboxes."""
    yield shared_server
    if not shared_server.is_running:
        shared_server.start()
    shared_server.kill_sandboxes()


@pytest.fixture
def sandbox(server):
    return guest.create()


@pytest.fixture
def new_server(pytestconfig, pristine):
    """Another server with an empty home, not yet started."""
    with opened(pytestconfig, Server()) as server:
        yield server
