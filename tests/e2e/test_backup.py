"""The commands of docs/guides/backup-and-upgrade.md, read from that page and run on real servers."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import pytest

from harness import PATIENCE, free_port, host, marks, secure, volumes, wait_for
from harness.cluster import Postgres
from harness.server import Server
from harness.teams import Key

pytestmark = [pytest.mark.host_only, pytest.mark.long, pytest.mark.timeout(10 * PATIENCE)]

GUIDE = Path(__file__).parents[2] / "docs/guides/backup-and-upgrade.md"
SAVE_CATALOG, DUMP_DATABASE, SAVE_STORE, RESTORE_STORE, RESTORE_CATALOG, RESTORE_DATABASE = re.findall(
    r"<!-- run by tests/e2e/test_backup\.py::\w+ -->\n```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL
)


def follow(server, backup, *blocks):
    """Runs blocks of the guide, with this server's paths in place of the usual ones."""
    script = "".join(blocks).replace("sudo ", "")
    script = script.replace("/backup", str(backup)).replace("/var/lib/aenv", str(server.home))
    host("bash", "-ec", script, env=os.environ | server.settings)


def wait_until_stored(server, *names):
    """A cluster lists its nodes as they last reported, so the latest uploads are waited for by name."""
    for name in names:
        server.cli("store", "wait", name)
    wait_for(lambda: not any(node["unstoredSnapshots"] for node in server.json("node", "list")), "the uploads")


@pytest.fixture
def backup():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield Path(directory, "copy")


@pytest.fixture
def replacement(new_server_on_either, supervise):
    """A server that shares nothing with the first but its settings. In a cluster, it has an empty database."""
    with contextlib.ExitStack() as stack:
        settings = dict(new_server_on_either.settings)
        if new_server_on_either.database:
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))
            settings["AENV_DATABASE"] = stack.enter_context(Postgres(directory, "127.0.0.1", free_port())).url
        server = stack.enter_context(supervise(Server()))
        server.settings = settings
        yield server


def test_a_backup_brings_a_lost_host_back(new_server_on_either, replacement, registry, backup):
    old, new = new_server_on_either, replacement
    old.start()
    old.cli("pull", registry.image("debian"), "--name", "base", "--cpu", "1", "--memory", "256")
    old.cli("team", "create", "rl", "--max-sandboxes", "7")
    member_key = old.json("key", "create", "--team", "rl")
    old.cli("secret", "create", "key", stdin="a-secret-value")
    old.cli("volume", "create", "data")
    paused = old.start_sandbox("base", *volumes.flag("data"))
    marks.add(old, paused, 1)
    volumes.add(old, paused, 2)
    old.cli("pause", paused)
    running = old.start_sandbox("base")
    marks.add(old, running, 3)
    old.cli("snapshot", "create", running, "--name", "earlier")
    marks.add(old, running, 4)

    wait_until_stored(old, "base", paused, "earlier")
    follow(old, backup, DUMP_DATABASE if old.database else SAVE_CATALOG, SAVE_STORE)
    admin_key = old.key
    old.stop()
    host("rm", "-r", old.home / "store", old.home / "local")

    if old.database:
        follow(new, backup, RESTORE_STORE, RESTORE_DATABASE)
        # The cluster knows its key already. This is only where the harness looks for it.
        (new.home / "secrets").mkdir()
        (new.home / "secrets/api-key").write_text(admin_key)
    else:
        # Installing starts the service, which makes a catalog and a key of its own.
        new.start().stop()
        follow(new, backup, RESTORE_STORE, RESTORE_CATALOG)
    new.start(env=secure.trust())

    assert new.key == admin_key
    assert {team["name"]: team["maxSandboxes"] for team in new.json("team", "list")} == {"default": None, "rl": 7}
    assert Key(new, member_key).json("list") == []
    # In a cluster, that takes until the old node's lease has expired.
    wait_for(lambda: new.state(running) is None, "the running sandbox to count as lost")
    new.cli("store", "gc", "--grace", "0")
    new.cli("restore", running)
    assert marks.add(new, running) == {3}
    new.cli("resume", paused)
    assert marks.add(new, paused) == {1}
    assert volumes.add(new, paused) == {2}
    with secure.https_host() as site:
        fresh = new.start_sandbox("base", "--header", f"{secure.API}=X-Key: ${{e2b.secrets.key}}")
        new.cli("exec", fresh, "curl", "-fsS", f"https://{secure.API}/")
        assert site.seen == {"/": ["a-secret-value"]}
    new.kill_sandboxes()


def test_an_import_adds_what_was_stored_after_the_backup(new_server, registry, backup):
    server = new_server.start()
    server.cli("pull", registry.image("debian"), "--name", "base", "--cpu", "1", "--memory", "256")
    paused, running = server.start_sandbox("base"), server.start_sandbox("base")
    marks.add(server, paused, 1)
    server.cli("pause", paused)
    revoked = server.json("key", "create")
    wait_until_stored(server)
    follow(server, backup, SAVE_CATALOG)

    server.cli("key", "revoke", revoked["id"])
    server.cli("resume", paused)
    marks.add(server, paused, 2)
    server.cli("snapshot", "create", paused, "--name", "later")
    marks.add(server, running, 3)
    server.cli("snapshot", "create", running, "--name", "other")
    marks.add(server, running, 4)
    server.cli("pause", paused)
    server.cli("pause", running)
    wait_until_stored(server)
    server.stop()

    follow(server, backup, RESTORE_CATALOG)
    server.start()
    imported = server.json("store", "import")
    assert (imported["snapshots"], imported["errors"]) == (2, [])
    server.settle()
    server.cli("store", "gc", "--grace", "0")

    assert Key(server, revoked).api("GET", "/v2/sandboxes").status_code == 200
    assert marks.add(server, server.start_sandbox("later")) == {1, 2}
    assert marks.add(server, server.start_sandbox("other")) == {3}
    server.cli("resume", paused)
    assert marks.add(server, paused) == {1, 2}
    # The catalog's own row of a failed sandbox wins over the store's later pause of it.
    assert server.state(running) is None
    server.cli("restore", running)
    assert marks.add(server, running) == set()
