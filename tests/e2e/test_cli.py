"""The commands that manage sandboxes, and how they find their server."""

import os
import stat
import subprocess
from datetime import datetime, timezone

import pytest

from harness import PATIENCE, free_port, host
from harness.server import assert_refused, binary
from harness.terminal import Terminal

pytestmark = pytest.mark.host_only

WRONG_KEY = "e2b_" + "0" * 40


@pytest.fixture
def stranger(tmp_path):
    """Changes to the environment that leave the command line knowing no server."""
    return {"AENV_URL": None, "AENV_API_KEY": None, "AENV_HOME": tmp_path / "home", "XDG_CONFIG_HOME": tmp_path}


def test_a_sandbox_from_start_to_delete(server):
    started = server.json("start", "-d", "-e", "GREETING=a=b c", "--metadata", "owner=me")
    sandbox_id = started["sandboxID"]
    assert started["envdAccessToken"] == server.info(sandbox_id)["envdAccessToken"]
    assert server.json("ls") == server.api("GET", "/v2/sandboxes").json()
    assert [(entry["sandboxID"], entry["metadata"]) for entry in server.json("list")] == [(sandbox_id, {"owner": "me"})]

    prefix = sandbox_id[:4]
    assert server.json("pause", prefix)["state"] == "paused"
    assert server.json("pause", prefix)["state"] == "paused"
    assert server.json("resume", prefix)["sandboxID"] == sandbox_id
    assert server.state(sandbox_id) == "running"
    assert server.cli("exec", prefix, "printenv", "GREETING").stdout == "a=b c\n"

    end = datetime.strptime(server.json("timeout", prefix, "2h")["endAt"][:19] + "Z", "%Y-%m-%dT%H:%M:%S%z")
    assert (end - datetime.now(timezone.utc)).total_seconds() == pytest.approx(7200, abs=PATIENCE)

    server.cli("rm", prefix)
    assert server.json("list") == []


def test_a_quiet_start_prints_the_bare_id(server, static):
    assert server.cli("start", static, "-d", "-q").stdout == server.json("ls")[0]["sandboxID"] + "\n"
    assert_refused(server.cli("start", static, "-q", check=False), "--detach")


def test_delete_goes_on_after_a_failure(server):
    first, second, kept = (server.start_sandbox() for _ in range(3))
    assert_refused(server.cli("delete", first, "0absent", second, check=False), "0absent", "aenv list")
    assert_refused(server.cli("delete", "", check=False), "empty")
    assert [entry["sandboxID"] for entry in server.json("list")] == [kept]


def test_labels_select_what_is_listed_and_deleted(server, static):
    chosen, kept = (server.start_sandbox(static, "--metadata", f"a b={value}") for value in ("50% & +", "50"))
    assert [entry["sandboxID"] for entry in server.json("ls", "--metadata", "a b=50% & +")] == [chosen]
    server.cli("rm", "--metadata", "a b=50% & +")
    assert [entry["sandboxID"] for entry in server.json("ls")] == [kept]

    assert server.json("inspect", kept[:6]) == server.info(kept)
    assert server.info(kept)["envdAccessToken"] not in server.cli("inspect", kept, "-o", "table").stdout
    assert "deleted" in server.json("logs", chosen)[-1]["message"]
    assert server.api("GET", "/sandboxes-ended?limit=1", 200).json()[0]["sandboxID"] == chosen


def test_run_leaves_no_sandbox(server):
    result = server.cli("run", "base", "-e", "A=b", "--", "sh", "-c", "cat; echo $A; exit 3", stdin="in\n", check=False)
    assert (result.returncode, result.stdout) == (3, "in\nb\n")
    assert server.cli("run", "base", "--", "absent", check=False).returncode == 127
    assert server.json("ls") == []


def test_run_boots_an_image_of_docker_hub_from_the_mirror(new_server, registry):
    server = new_server.start("--registry-mirror", registry.address)
    assert server.cli("run", "--memory", "256", "e2e/static", "--", "/cat", stdin="mirrored").stdout == "mirrored"
    assert_refused(server.cli("run", "e2e/absent", "--", "true", check=False), "trying a registry", "absent")


def test_bash_completes_commands():
    script = 'source <("$0" completions bash); COMP_WORDS=(aenv snapshot cr) COMP_CWORD=2; '
    script += "_aenv aenv cr snapshot; echo $COMPREPLY"
    assert host("bash", "-c", script, binary()) == "create\n"


def test_an_ambiguous_prefix_lists_its_matches(server, static):
    # IDs have 32 first letters, so two meet after 8 sandboxes on average and 33 at most.
    by_letter = {}
    while (sandbox_id := server.start_sandbox(static))[0] not in by_letter:
        by_letter[sandbox_id[0]] = sandbox_id
        server.cli("pause", sandbox_id)
    assert_refused(server.cli("rm", sandbox_id[0], check=False), sandbox_id, by_letter[sandbox_id[0]])
    assert len(server.json("list")) == len(by_letter) + 1


def test_tables_on_a_terminal_and_json_in_a_pipe(server, base):
    sandbox_id = server.start_sandbox()
    with Terminal(server.environment(), "list") as terminal:
        terminal.expect(rf"ID +TEMPLATE +STATE.*\n{sandbox_id} +base +running +1 +512 MiB")
    with Terminal(server.environment(), "list", "--output", "json") as terminal:
        terminal.expect(f'"sandboxID": "{sandbox_id}"')
    assert server.cli("template", "list", "--output", "table").stdout.split()[:2] == ["ID", "NAME"]
    assert base["templateID"] in [template["templateID"] for template in server.json("template", "list")]


def test_a_closed_pipe_ends_quietly(server):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        command = [binary(), "template", "list"]
        result = subprocess.run(command, env=server.environment(), stdout=closed, stderr=subprocess.PIPE, check=False)
    assert (result.returncode, result.stderr) == (0, b"")


def test_auth_checks_and_then_stores(server, stranger, tmp_path):
    stored = tmp_path / "aenv/credentials.toml"
    assert_refused(server.cli("list", "--url", server.url, env=stranger, check=False), "no API key", "aenv auth")
    assert_refused(server.cli("auth", "--url", server.url, stdin=WRONG_KEY, env=stranger, check=False), "key")
    assert not stored.exists()

    server.cli("auth", "--url", server.url, stdin=f"{server.key}\n", env=stranger)
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600
    assert server.json("list", env=stranger) == []
    assert_refused(server.cli("list", "--api-key", WRONG_KEY, env=stranger, check=False), "key", "aenv auth")
    elsewhere = f"http://127.0.0.1:{free_port()}"
    assert_refused(server.cli("list", "--url", elsewhere, env=stranger, check=False), "no API key")


def test_auth_asks_without_showing_the_key(server, stranger):
    with Terminal(server.environment(**stranger), "auth") as terminal:
        terminal.expect("URL")
        terminal.type(f"{server.url}\r")
        terminal.expect("API key: ")
        terminal.type(f"{server.key}\r")
        assert terminal.wait() == 0
        assert server.key not in terminal.screen
    assert server.json("list", env=stranger) == []


def test_the_key_of_a_local_server_is_found_in_its_home(server, stranger):
    assert server.json("list", "--url", server.url, env={**stranger, "AENV_HOME": server.home}) == []


def test_loopback_ignores_proxies(server):
    proxy = f"http://127.0.0.1:{free_port()}"
    assert server.json("list", env={"http_proxy": proxy, "ALL_PROXY": proxy}) == []


def test_mistakes_name_the_cause_and_the_next_step(server):
    nobody = f"http://127.0.0.1:{free_port()}"
    assert_refused(server.cli("list", "--url", nobody, check=False), nobody, "aenv serve")
    assert_refused(server.cli("list", "--url", "localhost", check=False), "http://")
    assert_refused(server.cli("start", "-d", "absent", check=False), "absent", "aenv (pull|template)")
    assert_refused(server.cli("start", "-d", "--timeout", "soon", check=False), "soon", "10m")
    assert_refused(server.cli("start", "-d", "-e", "NAME", check=False), "KEY=VALUE")
    assert server.json("list") == []
