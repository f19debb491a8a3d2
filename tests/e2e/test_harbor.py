"""Harbor, as published, on tasks of ours: through our provider, and through its own for E2B."""

import collections
import json

import pytest

from harness import PATIENCE, images, outside, wait_for
from harness.faults import ERRORS, Faults, small_cluster
from harness.frameworks import Frameworks

pytestmark = pytest.mark.host_only

PROVIDER = ("--env", "aenv_sandbox.harbor:Environment", "--ek", "sandbox_memory_mb=512")
RIGHT = {"name": "oracle"}
WRONG = {"name": "oracle", "env": {"MISTAKE": "1"}}
ENTRYPOINT = f"""#!/bin/bash
if {{ : >/dev/tcp/{outside.PUBLIC_ADDRESS}/80; }} 2>/dev/null; then network=online; else network=offline; fi
echo "$network, $LITERAL, $*" >/tmp/start-up
cat /proc/sys/kernel/random/uuid >/tmp/run-id
(sleep 1; echo $((2 * SEED)) >/tmp/secret) &
exec "$@"
"""


@pytest.fixture(scope="module")
def tasks_images(registry):
    registry.layout.add("entrypoint", {"entry": ENTRYPOINT.encode()}, {"Entrypoint": ["/entry"]}, "debian")
    registry.push("entrypoint")
    return registry.image("")


@pytest.fixture
def harbor(server, tmp_path):
    return Frameworks(server, tmp_path)


def job(harbor, name, tasks, agents, *options):
    """The command line of a job, in which each agent tries each task."""
    config = {"tasks": [{"path": str(task)} for task in tasks], "agents": agents}
    path = harbor.directory / f"{name}.json"
    path.write_text(json.dumps(config))
    return "harbor", "run", "--config", path, "--job-name", name, "--quiet", "--yes", *PROVIDER, *options


def trials(harbor, name):
    paths = sorted((harbor.directory / "jobs" / name).glob("*/result.json"))
    return [json.loads(path.read_text()) | {"directory": path.parent} for path in paths]


def reward(trial):
    """None if it does not count."""
    return trial["verifier_result"]["rewards"]["reward"] if trial["reward_valid"] else None


def error(trial):
    return trial["exception_info"] and trial["exception_info"]["exception_type"]


def deserved(trial):
    return 0 if "MISTAKE" in trial["config"]["agent"].get("env", {}) else 1


def verifier_log(trial, name):
    return (trial["directory"] / "verifier" / name).read_text()


def assert_all_right(finished, count):
    assert [trial["exception_info"] for trial in finished] == [None] * count
    assert [reward(trial) for trial in finished] == [deserved(trial) for trial in finished]


def test_a_prebuilt_images_entrypoint_runs_once_for_a_right_and_a_wrong_solution(harbor, server, tasks_images):
    snapshots = server.json("snapshot", "list")
    harbor.run(*job(harbor, "job", [harbor.copy("harbor-entrypoint", tasks_images)], [RIGHT, WRONG]))

    first, second = trials(harbor, "job")
    assert_all_right([first, second], 2)
    assert verifier_log(first, "start-up") == "offline, a $dollar, sh -c sleep infinity\n"
    assert verifier_log(first, "run-id") == verifier_log(second, "run-id")
    assert server.json("list") == []
    assert server.json("snapshot", "list") == snapshots


@pytest.mark.long
@pytest.mark.parametrize("name", ["harbor-task", "harbor-compose"], ids=["dockerfile", "compose"])
def test_the_oracle_scores_one_and_a_wrong_solution_zero(harbor, server, tasks_images, name):
    harbor.run(*job(harbor, "job", [harbor.copy(name, tasks_images)], [RIGHT, WRONG]))
    assert_all_right(trials(harbor, "job"), 2)
    assert server.json("list") == []


@pytest.mark.long
def test_without_snapshots_each_trial_runs_the_entrypoint_and_can_be_kept(harbor, server, tasks_images):
    task = harbor.copy("harbor-entrypoint", tasks_images)
    config = task / "task.toml"
    config.write_text(config.read_text().replace("no-network", "public"))
    harbor.run(*job(harbor, "job", [task], [RIGHT, WRONG], "--ek", "snapshot=false", "--no-delete"))

    first, second = trials(harbor, "job")
    assert_all_right([first, second], 2)
    assert verifier_log(first, "start-up").startswith("online,")
    assert verifier_log(first, "run-id") != verifier_log(second, "run-id")
    kept = server.json("list", "--metadata", "task=harbor-entrypoint")
    assert [entry["state"] for entry in kept] == ["paused", "paused"]
    assert server.cli("exec", kept[0]["sandboxID"], "cat", "/tmp/secret").stdout == "14\n"


@pytest.mark.long
def test_a_named_endpoint_is_open_only_when_it_is_asked_for(harbor, server, tasks_images):
    address = outside.PRIVATE_ADDRESSES[0]
    task = harbor.copy("harbor-task", tasks_images)
    # The verifier runs after a change of policy, to one with no network.
    script = f"curl -fsm 60 -o /dev/null {address} && reward=1; echo ${{reward:-0}} >/logs/verifier/reward.txt"
    (task / "tests/test.sh").write_text(f"#!/bin/sh\n{script}\n")
    with server.configured(AENV_NAMED_ENDPOINTS=f"model={address}:80"):
        harbor.run(*job(harbor, "closed", [task], [RIGHT]))
        harbor.run(*job(harbor, "open", [task], [RIGHT], "--ek", 'endpoints=["model"]'))
    assert [reward(trial) for name in ("closed", "open") for trial in trials(harbor, name)] == [0, 1]


@pytest.mark.long
def test_commands_and_files_are_as_on_docker(harbor, tasks_images, tmp_path):
    task = harbor.copy("harbor-compose", tasks_images)
    config = task / "task.toml"
    config.write_text(config.read_text().replace('PRICE = "21"', 'PRICE = "21", ODD = "${ODD}"'))
    # The prebuilt image must win over this, which cannot be built.
    (tmp_path / "extra.yaml").write_text("services: {main: {build: ./absent}}")
    (tmp_path / "given").mkdir()
    (tmp_path / "given/file").write_text("sent")
    mounts = [{"type": "bind", "source": str(tmp_path / "given"), "target": "/given", "read_only": True}]
    options = ("--mounts", json.dumps(mounts), "--extra-docker-compose", tmp_path / "extra.yaml")
    harbor.run(*job(harbor, "job", [task], [{"import_path": "agents:Prober"}], *options), ODD="${A} '\" \x85\x7f é😀")

    [trial] = trials(harbor, "job")
    assert trial["exception_info"] is None
    assert reward(trial) == 0


@pytest.mark.long
def test_a_task_that_cannot_start_says_why_and_does_not_count(harbor, server, tasks_images, tmp_path):
    sleeper = f"FROM {tasks_images}debian\n"
    cases = {
        "step": ({"Dockerfile": sleeper + "RUN echo the cause; false"}, "the cause"),
        "syntax": ({"Dockerfile": "FORM debian"}, "FORM"),
        "image": ({"Dockerfile": f"FROM {tasks_images}absent"}, "absent"),
        "entrypoint": ({"Dockerfile": sleeper + 'ENTRYPOINT ["sh", "-c", "echo the cause; exit 3"]'}, "the cause"),
        "gpu": ({"Dockerfile": sleeper, "docker-compose.yaml": "services: {main: {gpus: all}}"}, "no GPU"),
    }
    tasks = []
    for name, (files, _) in cases.items():
        task = harbor.copy("harbor-task", tasks_images).rename(tmp_path / name)
        for file, text in files.items():
            (task / "environment" / file).write_text(text)
        tasks.append(task)
    harbor.run(*job(harbor, "job", tasks, [RIGHT]))

    finished = trials(harbor, "job")
    assert len(finished) == len(cases)
    for trial in finished:
        assert (error(trial), reward(trial)) == ("SandboxBuildFailedError", None)
        assert cases[trial["task_name"]][1] in trial["exception_info"]["exception_message"]
    assert server.json("list") == []


@pytest.mark.long
def test_what_cannot_be_honoured_is_refused(harbor, server, tasks_images, tmp_path, capfd):
    task = harbor.copy("harbor-entrypoint", tasks_images)
    mounts = json.dumps([{"type": "bind", "source": str(tmp_path), "target": "/out"}])
    cases = [
        ((), {"PATH": "/usr/bin:/bin"}, "is not on PATH"),
        (("--ek", "snapshots=false"), {}, "Unknown option 'snapshots'"),
        (("--mounts", mounts), {}, "make the mount read_only"),
        (("--override-storage-mb", "70000"), {}, "lower storage_mb"),
    ]
    for number, (options, variables, expected) in enumerate(cases):
        with harbor.spawn(
            *job(harbor, f"job-{number}", [task], [RIGHT], *options), COLUMNS=1000, **variables
        ) as process:
            process.wait(PATIENCE)
        assert expected in "".join(capfd.readouterr())
        assert not any(trial["reward_valid"] for trial in trials(harbor, f"job-{number}"))
    assert server.json("list") == []


@pytest.mark.long
def test_a_start_that_harbor_gives_up_does_not_count(harbor, server, tasks_images):
    task = harbor.copy("harbor-entrypoint", tasks_images)
    config = task / "task.toml"
    text = config.read_text().replace("test -s factor", "false")
    config.write_text(text.replace("memory_mb = 256", "memory_mb = 256\nbuild_timeout_sec = 15"))
    harbor.run(*job(harbor, "job", [task], [RIGHT], "--ek", "lease_sec=30"))

    [trial] = trials(harbor, "job")
    assert (error(trial), reward(trial)) == ("EnvironmentStartTimeoutError", None)
    wait_for(lambda: server.json("list") == [], "the sandbox to end")


@pytest.mark.long
@pytest.mark.parametrize("name", ["harbor-entrypoint", "harbor-compose"])
def test_a_lost_sandbox_never_counts_whatever_the_agent_does_with_the_error(harbor, tasks_images, name):
    # Harbor keeps a trial's first exception. With a separate verifier, it ignores failures to collect the artifacts.
    errors = {
        "pass on": "RuntimeRequestError",
        "swallow": "RuntimeRequestError",
        "not notice": "RuntimeRequestError",
        "wrap": "ValueError",
        "time out": "AgentTimeoutError",
    }
    agents = [{"import_path": "agents:Victim", "env": {"REACTION": reaction}} for reaction in errors]
    harbor.run_and_kill_victims("session", *job(harbor, "job", [harbor.copy(name, tasks_images)], agents))

    finished = trials(harbor, "job")
    assert {trial["config"]["agent"]["env"]["REACTION"]: error(trial) for trial in finished} == errors
    for trial in finished:
        assert trial["reward_valid"] is False
        assert trial["verifier_result"] is None
        assert "sandbox_hypervisor_ended" in (trial["directory"] / "trial.log").read_text()


@pytest.mark.long
def test_the_loss_of_a_later_step_spoils_the_reward_of_an_earlier_one(harbor, tasks_images):
    task = harbor.copy("harbor-entrypoint", tasks_images)
    with (task / "task.toml").open("a") as config:
        for step in ("first", "second"):
            config.write(f'\n[[steps]]\nname = "{step}"\n')
            (task / "steps" / step).mkdir(parents=True)
            (task / "steps" / step / "instruction.md").write_text("Stay alive." if step == "first" else "Go.")
    agent = {"import_path": "agents:Victim", "env": {"REACTION": "wrap"}}
    harbor.run_and_kill_victims("session", *job(harbor, "job", [task], [agent]))

    [trial] = trials(harbor, "job")
    assert trial["step_results"][0]["verifier_result"] == {"rewards": {"reward": 0}}
    assert (error(trial), reward(trial)) == ("RuntimeRequestError", None)


@pytest.mark.long
@pytest.mark.parametrize(("name", "expected"), [("harbor-entrypoint", 0), ("harbor-task", None)])
def test_a_restart_of_the_server_spoils_only_a_trial_that_has_a_network(harbor, server, tasks_images, name, expected):
    with harbor.spawn(
        *job(harbor, "job", [harbor.copy(name, tasks_images)], [{"import_path": "agents:Waiter"}])
    ) as process:
        wait_for((harbor.directory / "waiting").exists, "the agent's command")
        server.crash()
        server.start()
        [entry] = server.json("list")
        server.cli("exec", entry["sandboxID"], "touch", "/tmp/go")
        process.finish()

    [trial] = trials(harbor, "job")
    assert reward(trial) == expected


@pytest.mark.long
def test_a_restart_of_the_server_spoils_a_trial_whose_agent_then_times_out(harbor, server, tasks_images):
    agent = {"import_path": "agents:Waiter", "override_timeout_sec": 20}
    with harbor.spawn(*job(harbor, "job", [harbor.copy("harbor-task", tasks_images)], [agent])) as process:
        wait_for((harbor.directory / "waiting").exists, "the agent's command")
        server.crash()
        server.start()
        process.finish()

    [trial] = trials(harbor, "job")
    assert (error(trial), reward(trial)) == ("AgentTimeoutError", None)


@pytest.mark.long
def test_a_sandbox_outlasts_its_lease_until_harbor_is_killed(harbor, server, tasks_images):
    task = harbor.copy("harbor-entrypoint", tasks_images)
    options = ("--ek", "lease_sec=30", "--ek", "snapshot=false")
    with harbor.spawn(*job(harbor, "job", [task], [{"import_path": "agents:Waiter"}], *options)):
        wait_for((harbor.directory / "waiting").exists, "the agent's command")
        [entry] = server.json("list")
        wait_for(lambda: server.info(entry["sandboxID"])["endAt"] > entry["endAt"], "a renewal")
    wait_for(lambda: server.state(entry["sandboxID"]) is None, "the lease to end")


@pytest.mark.long
@pytest.mark.timeout(10 * PATIENCE)
@pytest.mark.expects_errors(*ERRORS)
def test_among_random_faults_every_reward_that_counts_is_right(pristine, supervise, registry, tasks_images, tmp_path):
    with small_cluster(supervise) as cluster:
        [gateway] = cluster.gateways
        # The nodes reach neither the registry nor the web.
        for name in ("debian", "busybox", "entrypoint"):
            images.skopeo_copy(f"oci:{registry.layout.directory}:{name}", f"oci-archive:{tmp_path / name}.tar")
            gateway.cli("pull", f"oci-archive:{tmp_path / name}.tar", "--memory", "512")
        harbor = Frameworks(gateway, tmp_path)
        tasks = [harbor.copy(name, "template://") for name in ("harbor-entrypoint", "harbor-compose")]
        script = tasks[1] / "tests/test.sh"
        script.write_text(script.read_text().replace("curl", ": curl"))

        harbor.run(*job(harbor, "calm", tasks, [RIGHT]))
        assert_all_right(trials(harbor, "calm"), 2)
        stormy = job(harbor, "stormy", tasks, [RIGHT, WRONG], "--n-attempts", "5", "--n-concurrent", "2")
        with Faults(cluster, period=6) as faults, harbor.spawn(*stormy) as process:
            process.finish(7 * PATIENCE)

    finished = trials(harbor, "stormy")
    print(dict(faults.counts), collections.Counter((deserved(each), reward(each), error(each)) for each in finished))
    assert len(finished) == 20
    assert faults.counts
    for trial in finished:
        if trial["reward_valid"]:
            assert (reward(trial), error(trial)) == (deserved(trial), None)
        else:
            # Harbor wraps ours in the last two, whose rewards it does not count either.
            assert error(trial) in ("RuntimeRequestError", "AddTestsDirError", "DownloadVerifierDirError")
            assert "aenv failed" in (trial["directory"] / "trial.log").read_text()


@pytest.mark.long
def test_harbors_own_provider_for_e2b_works_too(harbor, server, tasks_images, tmp_path):
    task = harbor.copy("harbor-task", tasks_images)

    def run_trial(name, *options):
        places = ("--path", task, "--trials-dir", tmp_path, "--trial-name", name)
        harbor.run("harbor", "trials", "start", "--agent", "oracle", "--env", "e2b", *places, *options)
        return json.loads((tmp_path / name / "result.json").read_text())

    assert_all_right([run_trial("right"), run_trial("wrong", "--ae", "MISTAKE=1")], 2)
    assert server.json("list") == []
    [template] = [entry for entry in server.json("template", "list") if entry["names"][0].startswith("harbor-")]
    assert template["buildCount"] == 1
    server.cli("template", "delete", template["templateID"])
