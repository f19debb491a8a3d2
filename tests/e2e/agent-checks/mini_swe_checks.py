"""Run by test_docker_stand_in.py, with MSWEA_DOCKER_EXECUTABLE set. All goes through mini-swe-agent's own classes."""

import os
import signal
import subprocess
import time

import pytest
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output


@pytest.fixture
def environment():
    image = os.environ["REGISTRY"] + "debian"
    run_args = ["--rm", "--network", "none", "--memory", "512m"]
    environment = DockerEnvironment(
        image=image, cwd="/testbed", env={"A": "a=b c"}, forward_env=["REGISTRY"], run_args=run_args, timeout=120
    )
    yield environment
    # Its own cleanup runs `stop` in the background.
    environment.cleanup()
    probe = ["aenv-docker", "exec", environment.container_id, "true"]
    environment.container_id = None
    while subprocess.run(probe, capture_output=True, check=False).returncode == 0:
        time.sleep(0.2)


def execute(environment, command, **options):
    result = environment.execute({"command": command}, **options)
    return result["returncode"], result["output"]


def test_an_agent_works_and_submits(environment):
    commands = ['echo "$A $PWD $REGISTRY" >~/a', "exit 3", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat ~/a"]
    model = DeterministicModel(outputs=[make_output("", [{"command": command}]) for command in commands])
    agent = DefaultAgent(model, environment, system_template="", instance_template="{{task}}", cost_limit=0)
    outcome = agent.run("a task")
    assert (outcome["exit_status"], outcome["submission"]) == (
        "Submitted",
        f"a=b c /testbed {os.environ['REGISTRY']}\n",
    )


def test_only_a_failure_of_the_platform_has_the_code_of_its_signal(environment):
    assert execute(environment, "echo complaint >&2; exit 125") == (125, "complaint\n")
    assert execute(environment, "kill -USR1 $$")[0] == 128 + signal.SIGUSR1
    assert execute(environment, "true", cwd="/absent")[0] == 126
    assert execute(environment, "echo begun; sleep 7005", timeout=10) == (-1, "begun\n")

    subprocess.run(["aenv-docker", "rm", "-f", environment.container_id], check=True)
    code, output = execute(environment, "true")
    assert (code, "was deleted" in output) == (-signal.SIGUSR1, True)
