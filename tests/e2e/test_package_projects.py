"""The starting of Compose projects, which the providers for Harbor and Inspect AI share."""

import asyncio
import logging
import os

import pytest
from aenv_sandbox import Client, PlatformError, RequestError
from aenv_sandbox.projects import Project, SetUp, build, literal, start_from_snapshot, to_yaml
from aenv_sandbox.projects.fingerprint import fingerprint

from harness import seeded
from harness.server import binary
from test_dockerfile import write

pytestmark = pytest.mark.host_only


@pytest.fixture(autouse=True)
def program(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("bin")
    (directory / "aenv").symlink_to(binary())
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


def test_any_text_reaches_a_service_unchanged(tmp_path):
    dice = seeded("texts")
    letters = "$${}a:-#'\"\\ \t\r\n\x01\x7f\x85\xa0\u2028\ufeff\uffffé😀"
    texts = {f"V{number}": "".join(dice.choices(letters, k=dice.randrange(12))) for number in range(300)}
    inline = {name: literal(text) for name, text in texts.items()}
    interpolated = {name: f"${{{name}}}" for name in texts}
    services = {"inline": {"image": "a", "environment": inline}, "given": {"image": "a", "environment": interpolated}}

    document = asyncio.run(Project(tmp_path, [to_yaml({"services": services})], texts).read())
    assert document["services"]["inline"]["environment"] == inline
    assert document["services"]["given"]["environment"] == inline


def test_a_missing_program_and_a_faulty_file_are_named(tmp_path, monkeypatch):
    write(tmp_path, {"mine.yaml": "services: {a: {image: b, gpus: all}}"})
    project = Project(tmp_path, [tmp_path / "mine.yaml"])
    with pytest.raises(RequestError, match=r"mine\.yaml: services\.a\.gpus"):
        asyncio.run(project.read())
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RequestError, match=r"`aenv`.* is not on PATH"):
        asyncio.run(project.read())


def test_all_that_a_project_is_made_from_is_in_the_key_of_its_snapshot(tmp_path):
    text = """
        services:
          main:
            build: {context: ../con$$text, dockerfile: ../Recipe}
            volumes: [../bound:/bound]
            env_file: ../variables
            secrets: [key]
        secrets: {key: {file: ../secret}}
    """
    used = ["project/loose", "con$text/deep/file", "Recipe", "Recipe.dockerignore", "bound/file", "variables", "secret"]
    write(tmp_path, dict.fromkeys([*used, "unused"], "A=1"))
    project = Project(tmp_path / "project", [text])

    def key():
        document = asyncio.run(project.read())
        return repr(document), fingerprint(project.directory, document)

    keys = [key()]
    (tmp_path / "unused").write_text("A=2")
    os.utime(tmp_path / "project/loose", (0, 0))
    assert key() == keys[0]

    for name in used:
        (tmp_path / name).write_text("A=2")
        keys.append(key())
    (tmp_path / "project/loose").chmod(0o700)
    keys.append(key())
    for target in ("one", "."):
        (tmp_path / "project/link").unlink(missing_ok=True)
        (tmp_path / "project/link").symlink_to(target)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def one_service(directory, registry, step, **settings):
    write(directory, {"Dockerfile": f"FROM {registry.image('busybox')}\nRUN {step}"})
    service = {"build": ".", "command": ["sh", "-c", "cat /proc/sys/kernel/random/uuid >/run-id; sleep 1000"]}
    return Project(directory, [to_yaml({"services": {"main": service}})], memory_mib=512, **settings)


@pytest.mark.long
def test_equal_starts_share_a_build_and_a_snapshot_for_as_long_as_that_is_right(server, registry, tmp_path):
    project = one_service(tmp_path, registry, "cat /proc/sys/kernel/random/uuid >/build-id", rebuilds=True)
    before = server.json("snapshot", "list")

    async def wait(sandbox):
        await sandbox.run("until [ -s /run-id ]; do sleep 0.1; done")

    async def play():
        async with Client(server.url, server.key) as client:

            async def ids(**settings):
                starting = start_from_snapshot(client, project, SetUp(wait, None), metadata={}, **settings)
                async with await starting as sandbox:
                    return tuple((await sandbox.run(["cat", "/build-id", "/run-id"])).stdout.split())

            async def delete_snapshots():
                for snapshot in server.json("snapshot", "list"):
                    if snapshot not in before:
                        await client.delete_snapshot(snapshot["snapshotID"])

            [first] = set(await asyncio.gather(ids(), ids(), ids()))
            seen = [first, await ids(network={"denyOut": ["0.0.0.0/0"]})]
            await delete_snapshots()
            seen.append(await ids())
            assert await ids() == seen[-1]
            write(tmp_path, {"new": ""})
            seen.append(await ids())
            await delete_snapshots()
            return seen

    builds, runs = zip(*asyncio.run(play()), strict=True)
    assert (len(set(builds)), len(set(runs))) == (1, 4)


@pytest.mark.long
def test_a_build_that_loses_its_server_is_the_platforms_failure(server, registry, tmp_path, caplog):
    project = one_service(tmp_path, registry, "echo step $((6 * 7)); sleep 1000")
    caplog.set_level(logging.INFO, "aenv_sandbox")

    async def play():
        async with Client(server.url, server.key) as client:
            building = asyncio.create_task(build(client, project))
            while "step 42" not in caplog.text and not building.done():
                await asyncio.sleep(0.05)
            server.crash()
            await building

    with pytest.raises(PlatformError, match="cut short"):
        asyncio.run(play())
