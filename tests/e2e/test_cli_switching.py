"""The command line in the hands of those who come from AgentENV or from Docker."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

from harness import PATIENCE, SLOWNESS, host, wait_for
from harness.server import assert_refused, binary
from harness.terminal import Terminal

pytestmark = pytest.mark.host_only

THEIR_DEFAULTS = {"AENV_DEFAULTS": "agentenv"}
SHAPE = ("--cpu", "1", "--memory", "512")


@pytest.fixture
def stranger(tmp_path):
    """Changes to the environment that leave the command line knowing no server, and put it on the path."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/aenv").symlink_to(binary())
    unknown = {"AENV_URL": None, "AENV_API_KEY": None, "AENV_HOME": tmp_path / "home", "XDG_CONFIG_HOME": tmp_path}
    return unknown | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}


def test_a_script_for_agentenv_runs_unchanged(server, registry, stranger, tmp_path):
    registry.push("busybox", "shell:1.0")
    given = {"SERVER_URL": server.url, "SERVER_KEY": server.key, "IMAGE": registry.image("shell:1.0")}
    (tmp_path / "work").mkdir()
    script = Path(__file__).with_name("agentenv-script.sh")
    environment = server.environment(**stranger, **given, **THEIR_DEFAULTS)
    host("bash", script, cwd=tmp_path / "work", env=environment, stdin=subprocess.DEVNULL)


def test_agentenvs_login_is_the_last_resort(server, stranger, tmp_path):
    theirs = tmp_path / "aenv/credentials"
    theirs.parent.mkdir()
    theirs.write_text(f'url = "{server.url}"\napi_key = "{server.key}"\n')
    assert server.json("ls", env=stranger) == []
    assert_refused(server.cli("ls", "--url", "http://127.0.0.1:1", env=stranger, check=False), "no API key")

    theirs.write_text(f"key: {server.key}")
    refused = server.cli("ls", env=stranger, check=False)
    assert_refused(refused, "aenv/credentials is not a login", "aenv auth")
    assert server.key not in refused.stderr
    assert server.json("ls", "--url", server.url, env=stranger | {"AENV_HOME": server.home}) == []


def test_sandbox_ids_are_completed_by_state(server, static, stranger):
    def complete(*words, **changes):
        script = 'source <(aenv completion bash); COMP_WORDS=(aenv "$@") COMP_CWORD=$#; '
        script += '$(complete -p aenv | grep -o "_clap\\S*") aenv "${!#}"; echo "${COMPREPLY[@]}"'
        environment = server.environment(PATH=stranger["PATH"], **changes)
        result = subprocess.run(["bash", "-c", script, "-", *words], env=environment, capture_output=True, check=True)
        assert result.stderr == b""
        return {word for word in result.stdout.decode().split() if not word.startswith("-")}

    def assert_offers(words, expected):
        # On a busy machine an answer can come too late, which gives no candidates.
        assert wait_for(lambda: complete(*words), "candidates") == expected

    running, paused = server.start_sandbox(static), server.start_sandbox(static)
    server.cli("pause", paused)
    assert_offers(["pause", ""], {running})
    assert_offers(["resume", ""], {paused})
    assert_offers(["rm", ""], {running, paused})
    assert_offers(["exec", running[:8]], {running})
    assert_offers(["start", "stati"], {static})
    assert complete("snapshot", "cr") == {"create"}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert complete("rm", "", AENV_URL=f"http://127.0.0.1:{silent.getsockname()[1]}") == set()
    assert server.json("ls", env={"COMPLETE": "yes"}) != []


def test_bash_completes_a_file_after_a_colon(server, stranger, tmp_path):
    (tmp_path / "unmistakable.tar").touch()
    environment = server.environment(PATH=stranger["PATH"], TERM="dumb")
    with Terminal(environment, program=["bash", "--norc", "+o", "history"]) as terminal:
        terminal.type(f"cd {tmp_path}; source <(aenv completion bash); echo $((6 * 7))-loaded\r")
        terminal.expect("42-loaded")
        for line in ("aenv pull docker-archive:unmi", "aenv cp abc:/work unmi"):
            terminal.type(f"{line}\t")
            terminal.expect("stakable.tar")
            terminal.type("\x15")


def test_dockers_verbs(server, static, tmp_path):
    first = server.cli("start", static, "-dq", "-m", "0.25G", "-l", "a=b", "--timeout", "1h").stdout.strip()
    second = server.start_sandbox(static, "--on-timeout", "pause")
    assert (server.info(first)["memoryMB"], server.info(first)["metadata"]) == (256, {"a": "b"})
    assert [server.info(it)["lifecycle"]["onTimeout"] for it in (first, second)] == ["kill", "pause"]
    server.cli("pause", second)
    assert_refused(server.cli("start", second, check=False), f"aenv resume {second}")
    assert sorted(server.cli("ps", "-aq").stdout.split()) == sorted([first, second])
    assert [entry["sandboxID"] for entry in server.json("ps", "--state", "paused")] == [second]
    assert server.cli("ps", "-q", "--state", "running").stdout == f"{first}\n"
    assert server.cli("images", "-q").stdout.split() == [it["templateID"] for it in server.json("template", "ls")]

    (tmp_path / "a:b").write_text("copied")
    server.cli("cp", tmp_path / "a:b", f"{first[:8]}:there")
    assert server.cli("exec", "-i", first, "/cat", "/there").stdout == "copied"
    server.cli("cp", f"{first}:/there", tmp_path)
    assert (tmp_path / "there").read_text() == "copied"
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/leaf").write_text("green")
    server.cli("cp", tmp_path / "tree", f"{first}:/new/", env=THEIR_DEFAULTS)
    server.cli("cp", f"{first}:/new/leaf", tmp_path / "there", env=THEIR_DEFAULTS)
    assert (tmp_path / "there").read_text() == "green"
    assert_refused(server.cli("cp", "a", "b", check=False), "ID:PATH")

    assert_refused(server.cli("stop", first, check=False), "aenv pause")
    server.cli("kill", first)
    assert_refused(server.cli("rm", first, check=False), first)
    server.cli("rm", "-f", first, second)
    assert server.cli("ps", "-q").stdout == ""


def test_run_with_a_terminal_and_no_program_gives_a_shell(server):
    with Terminal(server.environment(), "run", "--rm", "-it", "-e", "A=b", "-w", "/tmp", "base") as terminal:
        terminal.type("echo $A$PWD; exit 3\r")
        terminal.expect("b/tmp")
        assert terminal.wait() == 3
    assert server.json("ps") == []


def test_no_table_shows_an_access_token(server, static):
    request = {"templateID": static, "timeout": PATIENCE, "network": {"allowPublicTraffic": False}}
    sandbox = server.api("POST", "/v2/sandboxes", 201, json=request).json()
    sandbox_id = sandbox["sandboxID"]
    volume = server.json("volume", "create", "tabled")
    tokens = [sandbox["envdAccessToken"], sandbox["trafficAccessToken"], volume["token"]]
    commands = [(verb, sandbox_id) for verb in ("inspect", "logs", "pause", "resume")]
    commands += [
        ("timeout", sandbox_id, "1h"),
        ("ls",),
        ("top", "--once"),
        ("volume", "ls"),
        ("volume", "inspect", "tabled"),
    ]
    for command in commands:
        shown = server.cli(*command, "-o", "table")
        assert shown.stdout
        assert not any(token in shown.stdout + shown.stderr for token in tokens), command
    server.cli("volume", "rm", "tabled")


def test_a_download_that_may_not_replace_changes_nothing(server, static, tmp_path):
    sandbox_id = server.start_sandbox(static)
    theirs, ours = tmp_path / "theirs/tree", tmp_path / "ours/tree"
    for tree, names in ((theirs, ["a", "sub/z"]), (ours, ["mine", "sub/z"])):
        (tree / "sub").mkdir(parents=True)
        for name in names:
            (tree / name).write_text(tree.parent.name)
    server.cli("upload", sandbox_id, theirs, "/")

    def contents():
        return {str(path.relative_to(ours)): path.read_text() for path in ours.rglob("*") if path.is_file()}

    download = ("download", sandbox_id, "/tree", ours.parent)
    assert_refused(server.cli(*download, "--no-clobber", check=False), "sub/z", "--force")
    assert contents() == {"mine": "ours", "sub/z": "ours"}
    (ours / "sub/z").unlink()
    server.cli(*download, "--no-clobber")
    assert contents() == {"mine": "ours", "a": "theirs", "sub/z": "theirs"}
    assert_refused(server.cli(*download, env={"AENV_DEFAULTS": "docker"}, check=False), "AENV_DEFAULTS")


@pytest.mark.long
def test_exec_holds_off_the_timeout_only_when_asked(server):
    held, left = server.start_sandbox(), server.start_sandbox()
    timeout = 6 * SLOWNESS
    with (
        server.spawn("exec", "--keep-alive", held, "sh", "-c", "echo begun; cat") as holding,
        server.spawn("exec", left, "sh", "-c", "echo begun; cat") as leaving,
    ):
        assert holding.stdout.readline() == leaving.stdout.readline() == "begun\n"
        # The lease is renewed every 15 seconds.
        server.cli("timeout", held, str(15 + timeout))
        server.cli("timeout", left, str(15 + 2 * timeout))
        assert leaving.wait(PATIENCE) == 125
        assert holding.communicate("alive", PATIENCE)[0] == "alive"


@pytest.mark.long
def test_a_pull_or_a_build_can_be_given_a_deadline(server, registry, tmp_path):
    slow = ("--start-cmd", "touch /tmp/started", "--ready-cmd", "sleep 5")
    pull = ("pull", registry.image("debian"), "--name", "patient", *SHAPE, *slow)
    assert_refused(server.cli(*pull, "--timeout", "1", check=False), "within 1 s", "again")
    wait_for(lambda: server.json("images", "--prefix", "patient"), "the server to finish the pull")
    server.cli("run", "--rm", "patient", "test", "-e", "/tmp/started")

    build = ("build", tmp_path, "-f", "-", "-t", "patient:late", *SHAPE, "--timeout", "2")
    assert_refused(server.cli(*build, stdin="FROM template://base\nRUN sleep 3600\n", check=False), "--timeout of 2 s")
    assert server.api("GET", "/templates/patient/builds", 200).json()[0]["status"] == "error"
    server.cli("rmi", "patient")


@pytest.mark.long
def test_a_detached_pull_makes_the_same_template(server, registry, tmp_path):
    assert_refused(server.cli("pull", "-d", registry.image("absent"), check=False), "absent")
    assert_refused(server.cli("pull", "-d", "oci:here", check=False), "--detach")
    registry.push("derived", "detached:2")
    begun = server.cli("pull", "-d", registry.image("detached:2"), *SHAPE, "--label", "a=b", "-o", "table")
    assert "`aenv template watch detached:2`" in begun.stdout
    template = server.json("template", "watch", "detached:2")
    assert template["tags"] == ["2"]
    assert template["imageRef"].startswith(registry.image("detached"))
    assert server.json("template", "inspect", "detached")["labels"] == {"a": "b"}
    shown = server.cli("run", "detached:2", "sh", "-c", "greet; whoami; pwd").stdout
    assert shown.splitlines() == ["hello from the image", "daemon", "/srv/work"]

    (tmp_path / "Dockerfile").write_text("FROM template://base\nRUN exit 7\n")
    assert_refused(server.cli("build", tmp_path, "-t", "detached:3", *SHAPE, check=False), "exit 7")
    assert_refused(server.cli("template", "watch", "detached", check=False), "exit 7")
    assert server.json("template", "watch", "detached:2")["tags"] == ["2"]
    assert_refused(server.cli("template", "watch", "detached:4", check=False), "detached:4 has no builds")
    server.cli("rmi", "detached")


@pytest.mark.long
def test_the_list_of_snapshots_shows_where_one_was_pushed(server, static, registry):
    sandbox_id = server.start_sandbox(static)
    server.cli("snap", "create", sandbox_id, "--name", "listed")
    image = server.json("push", "listed", registry.image("listed"))["imageRef"]
    listing = ("snap", "ls", "--sandbox-id", sandbox_id[:8])
    assert [snapshot["imageRef"] for snapshot in server.json(*listing)] == [image]
    assert image in server.cli(*listing, "-o", "table").stdout
    server.cli("snap", "rm", "listed")


@pytest.mark.long
def test_a_server_that_pauses_on_timeout_is_overruled_only_on_purpose(new_server, registry):
    server = new_server.start("--on-timeout", "pause")
    server.cli("pull", registry.image("static"), "--memory", "256")

    def action(sandbox_id):
        return server.info(sandbox_id)["lifecycle"]["onTimeout"]

    with server.spawn("run", "static", "/cat"):
        [temporary] = wait_for(lambda: server.cli("ps", "-q").stdout.split(), "the sandbox of `run`")
        assert action(temporary) == "kill"
    assert action(server.start_sandbox("static")) == "pause"
    assert action(server.start_sandbox("static", "--on-timeout", "delete")) == "kill"


@pytest.mark.long
def test_a_build_replaces_only_the_targets_base_and_only_the_start_command(server, tmp_path):
    dockerfile = """
FROM scratch AS files
COPY note /
FROM scratch AS bottom
FROM bottom
COPY --from=files / /copied/
HEALTHCHECK CMD test -e "/tmp/own start" && touch /tmp/checked
CMD touch /tmp/cmd
"""
    (tmp_path / "Dockerfile").write_text(dockerfile)
    (tmp_path / "note").touch()
    options = ("--user-image", "template://base", "--start-cmd", "touch '/tmp/own start'", *SHAPE)
    server.cli("build", tmp_path / "Dockerfile", "--name", "rebased", *options, env=THEIR_DEFAULTS)
    assert server.cli("run", "rebased", "ls", "/copied").stdout == "note\n"
    assert server.cli("run", "rebased", "ls", "/tmp").stdout == "checked\nown start\n"
    server.cli("rmi", "rebased")
