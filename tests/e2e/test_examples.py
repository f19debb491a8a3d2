"""The examples run as written."""

import asyncio
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from aenv_sandbox import Client

from harness import host, wait_for

pytestmark = pytest.mark.host_only

CHECKOUT = Path(__file__).parents[2]
GROUPS = CHECKOUT / "examples/groups.py"


def test_the_rollout_loop_grades_each_child(server):
    assert host(sys.executable, CHECKOUT / "examples/rollout.py") == "rewards: [1, 0, 0, 1]\n"
    assert server.json("list") == []


def test_a_list_of_images_becomes_graded_groups(server, registry, tmp_path):
    debian, absent, busybox = map(registry.image, ("debian", "absent", "busybox"))
    images = tmp_path / "images.txt"
    images.write_bytes(f"\ufeff{debian}\r\n# a comment\r\n\r\n{absent}\r\n{busybox} # small\r\n{debian}".encode())
    pulled = server.cli("pull", "--from-file", images, "--label", "dataset=demo", "--memory", "512", check=False)
    assert (pulled.returncode, absent in pulled.stdout + pulled.stderr) == (1, True)
    snapshots = server.json("snapshot", "list")
    output = host(sys.executable, "-B", GROUPS, images, env=server.environment(PYTHONPATH=CHECKOUT / "python"))
    outcomes = [(line["image"], line.get("rewards", "error")) for line in map(json.loads, output.splitlines())]
    assert sorted(outcomes) == [(absent, "error"), (busybox, [1, 0, 0, 1]), (debian, [1, 0, 0, 1])]
    assert (server.json("list"), server.json("snapshot", "list")) == ([], snapshots)

    ended = server.json("list", "--ended", "--metadata", "job=groups")
    assert len(ended) == 8
    assert "add 2 3" in server.cli("logs", ended[0]["sandboxID"]).stdout
    assert len(server.json("template", "list", "--label", "dataset=demo")) == 2
    server.cli("template", "delete", "--label", "dataset=demo")


@pytest.mark.long
def test_a_job_that_is_killed_takes_each_step_once(server):
    command = [sys.executable, "-B", CHECKOUT / "examples/preempted.py"]
    environment = server.environment(PYTHONPATH=CHECKOUT / "python")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as first:
        lines = [first.stdout.readline() for _ in range(2)]
        first.kill()
    assert lines == ["took step 1\n", "took step 2\n"]
    output = host(*command, env=environment)
    assert ("took step 1" in output, output.count("steps: 1 2 3\n")) == (False, 2)
    assert (server.json("list"), server.json("checkpoint", "list")) == ([], [])


@pytest.mark.long
def test_a_rollout_is_played_again_after_our_fault_and_not_after_its_own(server, registry, capsys):
    example = runpy.run_path(str(GROUPS))
    repair = example["ACTIONS"][0]

    def kill_the_first_and_let_the_second_go():
        def playing():
            return [entry["sandboxID"] for entry in server.json("list", "--metadata", "job=groups")]

        [first] = wait_for(playing, "the first try")
        # A sandbox is listed before its start has ended.
        server.cli("exec", first, "sh", "-c", "until [ -e /tmp/playing ]; do sleep 0.1; done")
        os.kill(server.machine_of(first)[1], signal.SIGKILL)
        [second] = wait_for(lambda: set(playing()) - {first}, "the second try")
        server.cli("exec", second, "touch", "/tmp/go", check=False)

    async def main():
        async with Client(server.url, server.key) as client:
            snapshot = await example["prepare"](client, registry.image("busybox"))
            action = f"touch /tmp/playing; until [ -e /tmp/go ]; do sleep 0.1; done; {repair}"
            held = example["rollout"](client, snapshot, action)
            ours, _ = await asyncio.gather(held, asyncio.to_thread(kill_the_first_and_let_the_second_go))
            its_own = await example["rollout"](client, snapshot, f"{repair}; echo c >/proc/sysrq-trigger")
            await client.delete_snapshot(snapshot)
            return ours, its_own

    assert asyncio.run(main()) == (1, 0)
    assert capsys.readouterr().err.count("a rollout was lost") == 1
