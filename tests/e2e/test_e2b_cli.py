"""E2B's own command line, `@e2b/cli`."""

import contextlib
import json
import os
import subprocess
import urllib.parse
from pathlib import Path

import pytest

from harness import PATIENCE, catalog, free_port, wait_for
from harness.guest import run
from harness.terminal import Terminal

pytestmark = pytest.mark.host_only

NODE_MODULES = Path(__file__).parent / "typescript/node_modules"
STRAYED = 99
# Loaded before the CLI. It ends the process ahead of any connection, or any look-up of a name, but to the server.
GUARD = f"""
import net from 'node:net'
const connect = net.Socket.prototype.connect
net.Socket.prototype.connect = function (...given) {{
  const {{ host, port }} = given.flat()[0]
  if (`http://${{host}}:${{port}}` !== process.env.ONLY_SERVER) process.exit({STRAYED})
  return connect.apply(this, given)
}}
"""


class Cli:
    def __init__(self, server, directory):
        guard = f"--import=data:text/javascript,{urllib.parse.quote(GUARD)}"
        self.command = [NODE_MODULES / ".bin/node", guard, NODE_MODULES / ".bin/e2b"]
        self.directory = directory
        self.variables = {name: os.environ[name] for name in ("PATH", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY")}
        # On a terminal it would ask npm's registry for a newer version.
        self.variables |= {"NO_UPDATE_NOTIFIER": "1", "HOME": str(directory), "ONLY_SERVER": server.url}

    def __call__(self, *arguments, expect=0, stdin="", **variables):
        result = subprocess.run(
            [*self.command, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            cwd=self.directory,
            env=self.variables | variables,
            timeout=3 * PATIENCE,
            check=False,
        )
        assert result.returncode == expect, result.stdout + result.stderr
        return result.stdout + (result.stderr if expect else "")

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json"))

    def json_lines(self, *arguments):
        return [json.loads(line) for line in self(*arguments, "--format", "json").splitlines() if line]


@pytest.fixture
def e2b(server, tmp_path):
    return Cli(server, tmp_path)


@contextlib.contextmanager
def copies_of(server, template, count):
    """Adds rows to the catalog, since so many builds would take minutes."""
    copies = f"""
        WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}),
        copies AS (SELECT printf('%08x-0000-4000-8000-000000000000', n) AS build, 'copy' || n AS name FROM numbers)
    """
    manifest = json.dumps(catalog.manifest(server, template["buildID"]))
    catalog.query(server, f"{copies} INSERT INTO snapshots (id, manifest) SELECT build, ? FROM copies", manifest)
    catalog.query(server, f"{copies} INSERT INTO templates (id, name, created_at) SELECT name, name, 1 FROM copies")
    columns = "snapshot_id, template_id, created_at"
    catalog.query(server, f"{copies} INSERT INTO builds ({columns}) SELECT build, name, 1 FROM copies")
    try:
        yield
    finally:
        catalog.query(server, f"{copies} DELETE FROM builds WHERE snapshot_id IN (SELECT build FROM copies)")
        catalog.query(server, f"{copies} DELETE FROM templates WHERE id IN (SELECT name FROM copies)")
        catalog.query(server, f"{copies} DELETE FROM snapshots WHERE id IN (SELECT build FROM copies)")


def test_the_guard_stops_a_connection_to_elsewhere(e2b):
    e2b("template", "list", expect=STRAYED, E2B_API_URL=f"http://127.0.0.1:{free_port()}")


def test_logs_are_shown_and_filtered(e2b, sandbox):
    run(sandbox, 'echo "é"')
    logs = ("sandbox", "logs", sandbox.sandbox_id)
    assert 'echo "é"' in e2b(*logs)
    (event,) = e2b.json_lines(*logs, "--loggers", "lifecycle")
    assert (event["level"], event["logger"]) == ("info", "lifecycle")
    assert event["message"] == "it started"
    assert e2b.json_lines(*logs, "--level", "error") == []


def test_all_templates_are_listed(e2b, server, base):
    before = e2b.json("template", "list")
    # More than the longest page.
    with copies_of(server, base, 1001):
        listed = e2b.json("template", "list")
        assert len({template["templateID"] for template in listed}) == len(listed) == len(before) + 1001
        page = server.api("GET", "/templates?limit=2", 200)
        rest = server.api("GET", "/templates", 200, params={"nextToken": page.headers["X-Next-Token"]})
        assert [entry["templateID"] for entry in page.json() + rest.json()] == [t["templateID"] for t in listed[:102]]


@pytest.mark.long
def test_a_sandboxs_life(e2b, server):
    sandbox_id = e2b("sandbox", "create", "--detach", "--timeout", str(10 * PATIENCE)).strip()
    assert sandbox_id in e2b("sandbox", "list", "--template", "base")
    assert "State: running" in e2b("sandbox", "info", sandbox_id)
    options = ("--user", "root", "--cwd", "/tmp", "--env", "A=b")
    script = ("sh", "-c", "echo $A $(id -un) $PWD $(tee note); exit 3")
    assert e2b("sandbox", "exec", *options, sandbox_id, *script, stdin="piped", expect=3).startswith(
        "b root /tmp piped\n"
    )
    assert "Memory" in wait_for(lambda: e2b("sandbox", "metrics", sandbox_id).partition("CPU")[2], "a sample")

    e2b("sandbox", "pause", sandbox_id)
    assert [entry["sandboxId"] for entry in e2b.json("sandbox", "list", "--state", "paused")] == [sandbox_id]
    assert "paused" in e2b("sandbox", "logs", sandbox_id)
    e2b("sandbox", "resume", sandbox_id)
    assert server.state(sandbox_id) == "running"

    e2b("sandbox", "snapshot", "create", sandbox_id, "--name", "saved")
    (snapshot,) = e2b.json("sandbox", "snapshot", "list", sandbox_id)
    child = e2b("sandbox", "create", "--detach", "saved").strip()
    assert e2b("sandbox", "exec", child, "cat", "/tmp/note") == "piped"
    assert "has been killed" in e2b("sandbox", "kill", child)
    assert "has been deleted" in e2b("sandbox", "snapshot", "delete", snapshot["snapshotId"])
    assert "Killed 1 " in e2b("sandbox", "kill", "--all")
    assert "wasn't found" in e2b("sandbox", "info", sandbox_id, expect=1)


@pytest.mark.long
def test_a_terminal(e2b, sandbox):
    with Terminal(e2b.variables, "sandbox", "connect", sandbox.sandbox_id, program=e2b.command) as terminal:
        terminal.expect(r"\$ ")
        terminal.type("stty size; exit\r")
        terminal.expect("24 80")
        assert terminal.wait() == 0


@pytest.mark.long
def test_a_templates_life(e2b, registry, tmp_path):
    (tmp_path / "greeting").write_text("hello")
    (tmp_path / "Dockerfile").write_text(f"FROM {registry.image('debian')}\nCOPY greeting /opt/greeting\n")
    e2b("template", "create", "greeter", "--cpu-count", "1", "--memory-mb", "512")
    sandbox_id = e2b("sandbox", "create", "--detach", "greeter").strip()
    assert e2b("sandbox", "exec", sandbox_id, "cat", "/opt/greeting") == "hello"

    def access():
        return [line.split()[0] for line in e2b("template", "list").splitlines() if "greeter" in line]

    assert "Published as" in e2b("template", "publish", "--yes", "greeter")
    assert access() == ["Public"]
    e2b("template", "unpublish", "--yes", "greeter")
    assert access() == ["Private"]
    e2b("template", "delete", "--yes", "greeter")
    assert access() == []
    assert "'greeter' was not found" in e2b("template", "delete", "--yes", "greeter", expect=1)
