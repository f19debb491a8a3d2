"""Fixtures. Most tests share one server, because making its template takes far longer than starting a sandbox."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import LONG, PATIENCE, SEED, free_port, guest, images, isolation, outside, parts  # noqa: E402
from harness.cluster import Postgres  # noqa: E402
from harness.logs import journal  # noqa: E402
from harness.server import Server  # noqa: E402

# Each is a stage of its own in scripts/test, which names its file.
collect_ignore = ["test_churn.py", "test_upgrade.py"]

REPLAY = f"AENV_TEST_SEED={SEED} makes the same random choices again"


def pytest_configure(config):
    if config.option.collectonly or config.option.help:
        return
    if objection := isolation.objection():
        raise pytest.UsageError(f"{objection}; run the suite with scripts/test")
    isolation.enter()
    isolation.set_up_firewall()
    # Otherwise a shared template would gain memory in the middle of whichever test started it once too often.
    os.environ.setdefault("AENV_WARM_AFTER", "1000000")


def pytest_report_header():
    return REPLAY


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long") and not LONG:
            item.add_marker(pytest.mark.skip(reason="slow; run scripts/test --long"))
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(4 * PATIENCE))


def pytest_runtestloop(session):
    """Leaves the run to pytest, unless it is one of several parts."""
    claims = os.environ.get("AENV_TEST_CLAIMS")
    if not claims or session.testsfailed or session.config.option.collectonly:
        return None
    parts.run(session, Path(claims))
    return True


def check_logs():
    if found := journal.take_unexpected():
        advice = "A server logged a panic, or an error that the test does not declare with `expects_errors`:"
        pytest.fail("\n".join([advice, *found[:20]]), pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    journal.begin(pattern for marker in item.iter_markers("expects_errors") for pattern in marker.args)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    yield
    check_logs()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    yield
    check_logs()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        journal.read_all()
        report.sections += [(name, text[-20_000:]) for name, text in journal.texts.items()]
        report.sections.append(("seed", REPLAY))
    return report


@contextlib.contextmanager
def opened(server):
    journal.servers.append(server)
    try:
        yield server
    finally:
        try:
            server.close()
        finally:
            journal.read(server)
            journal.servers.remove(server)


@pytest.fixture(scope="session")
def supervise():
    """Gives a context that closes a server, and has its logs checked, and shown with failures."""
    return opened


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
def shared_server(pristine):
    with opened(Server()) as server:
        server.start()
        os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_VOLUME_API_URL=server.url)
        os.environ.update(E2B_API_KEY=server.key)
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
def new_server(pristine):
    """Another server with an empty home, not yet started."""
    with opened(Server()) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.host_only)])
def new_server_on_either(request, pristine):
    """Like `new_server`. With PostgreSQL it is a cluster's one gateway and one node."""
    with contextlib.ExitStack() as stack:
        database = None
        if request.param == "postgresql":
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
            database = stack.enter_context(Postgres(directory, "127.0.0.1", free_port()))
        server = stack.enter_context(opened(Server()))
        if database:
            server.database = database
            server.settings = {"AENV_DATABASE": database.url, "AENV_SECRETS_KEY": "k" * 32}
        yield server
