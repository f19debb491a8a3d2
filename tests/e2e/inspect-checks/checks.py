"""Inspect's own conformance checks, and then ours, for pytest in the environment that has Inspect."""

import subprocess
from pathlib import Path

import pytest
from aenv_sandbox.inspect_ai import Environment
from inspect_ai.util import SandboxTimeoutError, SandboxUserUnsupportedError, override_sandbox_output_limit
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

pytestmark = pytest.mark.anyio

CONFIG = str(Path(__file__).with_name("Dockerfile"))


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared():
    await Environment.task_init("checks", CONFIG)
    environments = await Environment.sample_init("checks", CONFIG, {})
    yield environments["default"]
    await Environment.sample_cleanup("checks", CONFIG, environments, interrupted=False)


@pytest.fixture
async def sandbox_env(shared):
    return shared


async def test_aenv_a_dockerfile_alone_gives_no_network(sandbox_env):
    assert (await sandbox_env.exec(["ls", "/sys/class/net"])).stdout == "lo\n"


async def test_aenv_a_path_is_never_an_option_or_code(sandbox_env):
    for name in ("-", "--help", "-d/$(false) 'a\"\nb*"):
        await sandbox_env.write_file(name, f"{name}\r\n")
        assert await sandbox_env.read_file(name) == f"{name}\r\n"


async def test_aenv_file_calls_say_why_they_fail(sandbox_env):
    await sandbox_env.exec(["mkfifo", "pipe"])
    with pytest.raises(OSError, match="Invalid argument"):
        await sandbox_env.read_file("pipe")
    with pytest.raises(OSError, match="Invalid argument"):
        await sandbox_env.write_file("pipe", "")
    with pytest.raises(PermissionError, match="/etc/new/file"):
        await sandbox_env.write_file("/etc/new/file", bytes(1 << 20))
    with pytest.raises(SandboxUserUnsupportedError, match="absent"):
        await sandbox_env.read_file("/etc/passwd", user="absent")
    with pytest.raises(UnicodeDecodeError):
        await sandbox_env.read_file("/bin/true")


async def test_aenv_commands_say_how_they_ended(sandbox_env):
    assert (await sandbox_env.exec(["absent"])).returncode == 127
    assert (await sandbox_env.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    assert "/absent" in (await sandbox_env.exec(["true"], cwd="/absent")).stderr
    with override_sandbox_output_limit(4):
        assert (await sandbox_env.exec(["echo", "beginning end"])).stdout == "end\n"
    with pytest.raises(SandboxTimeoutError) as timeout:
        await sandbox_env.exec(["sleep", "1000"], timeout=1)
    assert timeout.value.reason == "command"
    with pytest.raises(ValueError, match="embedded null byte"):
        await sandbox_env.exec(["echo", "\0"])


async def test_aenv_the_command_to_connect_opens_a_shell(sandbox_env):
    connection = await sandbox_env.connection(user="root")
    shell = subprocess.run(connection.command, shell=True, input=b"exit $((7 + $(id -u)))\n", check=False)
    assert shell.returncode == 7
