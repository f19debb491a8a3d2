"""Harbor, as published, on a task of ours."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import host

pytestmark = pytest.mark.host_only


@pytest.fixture
def harbor():
    program = os.environ.get("AENV_TEST_HARBOR")
    if not program:
        report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        report("AENV_TEST_HARBOR does not name Harbor, which needs Python 3.12 or micromamba to be installed")
    return program


@pytest.mark.long
def test_the_oracle_scores_one_and_a_wrong_solution_zero(harbor, server, registry, tmp_path):
    task = shutil.copytree(Path(__file__).parent / "harbor-task", tmp_path / "task")
    dockerfile, solution = task / "environment/Dockerfile", task / "solution/solve.sh"
    dockerfile.write_text(dockerfile.read_text().replace("e2bdev/base", registry.image("debian")))

    def reward(trial):
        options = ["--agent", "oracle", "--env", "e2b", "--trials-dir", tmp_path, "--trial-name", trial]
        variables = {**os.environ, "HARBOR_TELEMETRY": "off", "HOME": str(tmp_path)}
        host(harbor, "trials", "start", "--path", task, *options, env=variables, cwd=tmp_path)
        result = json.loads((tmp_path / trial / "result.json").read_text())
        assert result["exception_info"] is None
        return result["verifier_result"]["rewards"]

    assert reward("right") == {"reward": 1}
    solution.write_text(solution.read_text().replace("sum += $1", "sum = $1"))
    assert reward("wrong") == {"reward": 0}

    assert server.api("GET", "/v2/sandboxes", 200).json() == []
    [template] = [entry for entry in server.json("template", "list") if entry["names"][0].startswith("harbor-")]
    assert template["buildCount"] == 1
    server.cli("template", "delete", template["templateID"])
