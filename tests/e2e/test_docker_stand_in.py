"""`aenv-docker`, alone and under mini-swe-agent as published."""

import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from aenv_sandbox import docker

from harness import PATIENCE
from harness.agents import run_checks

pytestmark = pytest.mark.host_only


def stand_in(server, *arguments):
    command = [sys.executable, "-B", "-c", "import sys, aenv_sandbox.docker as d; sys.exit(d.main())", *arguments]
    environment = server.environment(PYTHONPATH=Path(__file__).parents[2] / "python", PASSED="on")
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE, check=False)
    return result.returncode, result.stdout, result.stderr


def test_it_starts_runs_and_stops_and_its_own_failure_is_no_exit_code(server):
    options = ("-d", "--name", "one", "-w", "/new", "--rm", "--network=none", "-e", "PASSED")
    code, output, errors = stand_in(server, "run", *options, "base", "sleep", "2h")
    assert (code, errors) == (0, "")
    info = server.info(sandbox_id := output.strip())
    lifetime = datetime.fromisoformat(info["endAt"]) - datetime.fromisoformat(info["startedAt"])
    assert (round(lifetime.total_seconds() / 3600), info["network"]["denyOut"]) == (2, ["0.0.0.0/0"])

    script = 'echo "$PWD $PASSED $A" "$@"; echo complaint >&2; exit 125'
    result = stand_in(server, "exec", "-e", "A=b=c", sandbox_id, "sh", "-c", script, "sh", "-w", "--", "--help")
    assert result == (125, "/new on b=c -w -- --help\n", "complaint\n")

    assert stand_in(server, "stop", sandbox_id)[0] == 0
    code, _, errors = stand_in(server, "exec", sandbox_id, "true")
    assert (code, "was deleted" in errors) == (-signal.SIGUSR1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run -d --privileged base sleep 1", "--privileged"),
        ("run -d --network host base sleep 1", "host"),
        ("run -d --memory lots base sleep 1", "512m"),
        ("run -d base bash", "sleep 2h"),
        ("run base sleep 1", "--detach"),
        ("build .", "build"),
    ],
)
def test_it_refuses_what_it_cannot_honour(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["aenv-docker", *arguments.split()])
    monkeypatch.setenv("AENV_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AENV_API_KEY", "key")
    assert (docker.main(), cause in capsys.readouterr().err) == (125, True)


@pytest.mark.long
def test_mini_swe_agent_takes_it_for_docker(server, registry, tmp_path):
    variables = {"REGISTRY": registry.image(""), "MSWEA_DOCKER_EXECUTABLE": "aenv-docker"}
    run_checks("mini_swe_checks.py", server, tmp_path, **variables)
    assert server.json("list") == []
