"""Inspect AI, as published, with our provider."""

import json
from xml.etree import ElementTree

import pytest

from harness import outside
from harness.frameworks import Frameworks

pytestmark = pytest.mark.host_only

# Two of Inspect's checks move 50 MiB, which takes an emulated guest a while.
LARGE = "test_read_and_write_large_file_binary or test_exec_input_large"


@pytest.fixture
def inspect(server, tmp_path):
    return Frameworks(server, tmp_path)


@pytest.fixture
def tasks(inspect, registry):
    return inspect.copy("inspect-tasks", registry.image("")).relative_to(inspect.directory) / "tasks.py"


def evaluation(task, *options):
    return "inspect", "eval", task, "--log-dir", "logs", "--log-format", "json", "--display", "plain", *options


def read_log(inspect):
    [path] = (inspect.directory / "logs").glob("*.json")
    return json.loads(path.read_text())


def assert_all_right(inspect, count):
    log = read_log(inspect)
    assert log["status"] == "success", log["error"]["traceback"]
    answers = [sample["scores"]["tool_output"]["answer"] for sample in log["samples"]]
    assert answers == [sample["target"] for sample in log["samples"]]
    assert len(answers) == count


@pytest.mark.parametrize(
    ("selection", "count"),
    [(f"not ({LARGE})", 48), pytest.param(LARGE, 2, marks=pytest.mark.long)],
    ids=["small", "large"],
)
def test_inspects_fifty_conformance_checks_pass(inspect, server, registry, selection, count):
    checks = inspect.copy("inspect-checks", registry.image("")) / "checks.py"
    inspect.run("pytest", checks, "-k", selection, "--junit-xml=report.xml", "--quiet", "--durations=8")

    cases = list(ElementTree.parse(inspect.directory / "report.xml").iter("testcase"))
    passed = [case.get("name") for case in cases if len(case) == 0]
    assert len(passed) == len(cases)
    assert sum(not name.startswith("test_aenv_") for name in passed) == count
    assert server.json("list") == []


@pytest.mark.long
def test_a_task_for_docker_runs_with_its_services_on_an_internal_network(inspect, server, tasks):
    inspect.run(*evaluation(f"{tasks}@services", "--sandbox", "aenv"))
    assert_all_right(inspect, 2)
    assert server.json("list") == []


@pytest.mark.long
def test_only_a_compose_project_has_a_network_and_sandboxes_can_be_kept(inspect, server, tasks):
    bystander = server.start_sandbox()
    inspect.run(*evaluation(f"{tasks}@defaults", "--no-sandbox-cleanup"))
    assert_all_right(inspect, 2)

    kept = server.json("list", "--metadata", "task=defaults")
    assert [entry["state"] for entry in kept] == ["paused", "paused"]
    inspect.run("inspect", "sandbox", "cleanup", "aenv", kept[0]["sandboxID"])
    assert [server.state(entry["sandboxID"]) for entry in kept] == [None, "paused"]
    inspect.run("inspect", "sandbox", "cleanup", "aenv")
    assert [entry["sandboxID"] for entry in server.json("list")] == [bystander]


@pytest.mark.long
def test_a_named_endpoint_can_be_opened(inspect, server, tasks):
    address = outside.PRIVATE_ADDRESSES[0]
    with server.configured(AENV_NAMED_ENDPOINTS=f"model={address}:80"):
        inspect.run(*evaluation(f"{tasks}@private_server", "-T", f"address={address}"), AENV_INSPECT_ENDPOINTS="model")
    assert_all_right(inspect, 1)


@pytest.mark.long
def test_inspect_can_install_its_helper_and_stream_a_command(inspect, tasks):
    inspect.run(*evaluation(f"{tasks}@injected_tools"))
    assert_all_right(inspect, 1)


@pytest.mark.long
def test_a_sample_whose_sandbox_is_lost_is_an_error_and_not_a_score(inspect, tasks):
    inspect.run_and_kill_victims("sample", *evaluation(f"{tasks}@losses", "--no-fail-on-error"))

    log = read_log(inspect)
    samples = {sample["id"]: sample for sample in log["samples"]}
    for name in ("lost", "swallowed"):
        assert "sandbox_hypervisor_ended" in samples[name]["error"]["message"]
    [score] = log["results"]["scores"]
    assert (score["scored_samples"], score["metrics"]["accuracy"]["value"]) == (2, 0.5)
    # The model is told of a service that has exited, and its sample counts.
    assert samples["stopped"]["messages"][-2]["error"]["type"] == "sandbox_unavailable"
    assert [samples[name]["scores"]["tool_output"]["value"] for name in ("spared", "stopped")] == [1, 0]
