"""The guides' commands work, and the manual's links lead somewhere. docs/testing.md says how to mark a block."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE, host, manual
from harness.frameworks import PREFIX, Frameworks
from harness.manual import CHECKOUT

pytestmark = pytest.mark.host_only

GUIDES = sorted((CHECKOUT / "docs/guides").glob("*.md"))
# This guide needs tasks to evaluate, so it has a test of its own.
EVALUATIONS = CHECKOUT / "docs/guides/evaluations.md"
RUNNABLE = [
    pytest.param(page, id=page.stem, marks=() if page.stem == "first-sandbox" else pytest.mark.long)
    for page in [*GUIDES, CHECKOUT / "docs/reference/api.md"]
    if page != EVALUATIONS and any(block.is_plain for block in manual.blocks(page))
]
HUB_IMAGES = ["debian:12", "python:3.13", "ubuntu:22.04"]


@pytest.fixture(scope="module")
def hub(registry):
    """A mirror of Docker Hub, where each image is the tests' Debian, with root as its user like the real ones."""
    registry.layout.add("hub", {}, {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]}, "debian")
    for name in HUB_IMAGES:
        registry.push("hub", f"library/{name}")
    return f"{registry.address}/e2e"


@pytest.fixture
def own_server(new_server, registry, hub):
    """A guide leaves templates, teams and keys behind, so it cannot use the shared server."""
    new_server.settings = {"AENV_REGISTRY_MIRROR": hub}
    new_server.start()
    new_server.cli("pull", registry.image("debian"), "--name", "base", "--memory", "512")
    return new_server


def follow(page, server, directory, programs=None):
    """Runs a page's plain blocks, and checks that they print what their comments promise."""
    (directory / "bin").mkdir(exist_ok=True)
    if not (directory / "bin/aenv").exists():
        (directory / "bin/aenv").symlink_to(server.client)
    (directory / "examples").symlink_to(CHECKOUT / "examples")
    (directory / "guide.sh").write_text(manual.script(page))
    environment = server.environment(
        E2B_API_KEY=server.key,
        E2B_API_URL=server.url,
        E2B_SANDBOX_URL=server.url,
        E2B_VOLUME_API_URL=server.url,
        HARBOR_TELEMETRY="off",
        HOME=directory,
        PATH=f"{directory / 'bin'}:{programs or Path(sys.executable).parent}:{os.environ['PATH']}",
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONPATH=CHECKOUT / "python",
    )
    with (directory / "output").open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-e", "guide.sh"],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            start_new_session=True,
        )
    try:
        status = shell.wait(8 * PATIENCE)
    finally:
        # This also ends whatever the guide has left in the background.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
        printed = (directory / "output").read_text(errors="replace")
        print(printed)
    assert status == 0
    for text in manual.promised_output(page):
        _, found, printed = printed.partition(text)
        assert found, f"{page.name} did not print {text!r} where it says so"


@pytest.mark.timeout(10 * PATIENCE)
@pytest.mark.parametrize("page", RUNNABLE)
def test_a_guide_runs_as_written(page, own_server, tmp_path):
    follow(page, own_server, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(10 * PATIENCE)
def test_the_guide_to_evaluations_scores_a_task_of_each_framework(own_server, registry, tmp_path):
    frameworks = Frameworks(own_server, tmp_path)
    (tmp_path / "tasks").mkdir()
    frameworks.copy("harbor-task", registry.image("")).rename(tmp_path / "tasks/sum")
    for path in frameworks.copy("inspect-tasks", registry.image("")).iterdir():
        path.rename(tmp_path / path.name)
    # Inspect runs every task in a file, and this one is written for Docker.
    (tmp_path / "task.py").write_text(
        "import tasks\nfrom inspect_ai import task\n\n@task\ndef for_docker():\n    return tasks.services()\n"
    )

    follow(EVALUATIONS, own_server, tmp_path, PREFIX / "bin")

    [trial] = tmp_path.glob("jobs/*/*/result.json")
    assert json.loads(trial.read_text())["verifier_result"]["rewards"] == {"reward": 1}
    [log] = tmp_path.glob("logs/*.eval")
    results = json.loads(host(PREFIX / "bin/inspect", "log", "dump", "--header-only", log))["results"]
    assert results["scores"][0]["metrics"]["accuracy"]["value"] == 1


def exists(runner):
    """Whether a `run by` comment names a file or directory, and in it any test that it names."""
    path, _, test = runner.partition("::")
    if not test:
        return (CHECKOUT / path).exists()
    return (CHECKOUT / path).is_file() and f"def {test}(" in (CHECKOUT / path).read_text()


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_each_block_is_run_here_or_by_a_test_that_exists_or_says_that_it_is_untested(page):
    blocks = list(manual.blocks(page))
    assert [block.line for block in blocks if block.language in ("", "bash", "shell", "console", "py")] == []
    runners = [block.run_by for block in blocks if block.run_by]
    assert runners == manual.RUN_BY.findall(page.read_text()), "a `run by` comment must be right above its block"
    assert [runner for runner in runners if not exists(runner)] == []


@pytest.fixture(scope="module")
def files():
    # The tests run as root, and Git would distrust a checkout that belongs to someone else.
    listing = host("git", "-c", "safe.directory=*", "ls-files", "-z", cwd=CHECKOUT)
    return [CHECKOUT / name for name in listing.split("\0") if (CHECKOUT / name).is_file()]


def is_page(path):
    return path.suffix == ".md" or path.name == "llms.txt"


def test_every_link_and_anchor_resolves(files):
    links = [(page, target) for page in filter(is_page, files) for target in manual.links(page)]
    assert links
    broken = [f"{page.relative_to(CHECKOUT)}: {target}" for page, target in links if not manual.resolves(page, target)]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_code_names_exists(files):
    mention = re.compile(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?")
    code = [path for path in files if not is_page(path)]
    named = [(path, target) for path in code for target in mention.findall(path.read_text(errors="replace"))]
    assert named
    root = CHECKOUT / "README.md"
    broken = [f"{path.relative_to(CHECKOUT)}: {target}" for path, target in named if not manual.resolves(root, target)]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize("index", ["README.md", "llms.txt"])
def test_the_index_lists_every_page(index):
    pages = {str(page.relative_to(CHECKOUT)) for page in CHECKOUT.glob("docs/**/*.md")}
    assert pages - set(manual.links(CHECKOUT / index)) == set()


def test_a_missing_page_or_heading_does_not_resolve(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A guest's `RUN`\n\n```sh\n# Comment\n```\n\n## Limits\n\n## Limits\n")
    targets = ["#a-guests-run", "page.md#limits-1", "#comment", "#limits-2", "other.md"]
    assert [manual.resolves(page, target) for target in targets] == [True, True, False, False, False]


@pytest.mark.parametrize(("language", "failure"), [("sh", "false"), ("python", "raise SystemExit(1)")])
def test_a_failing_block_stops_its_guide_and_is_named(language, failure, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n```sh\necho before\n```\n\n```{language}\n{failure}\n```\n\n```sh\necho after\n```\n")
    command = ["bash", "-e", "-c", manual.script(page)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "before\n")
    assert re.fullmatch(r"page\.md:[789] failed\n", result.stderr)
