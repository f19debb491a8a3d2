"""Run by test_nemo_gym.py. All goes through NeMo Gym's own classes, which find the provider by its entry point."""

import asyncio
import json
import os
import subprocess
import sys

import aiohttp
import pytest
from aenv_sandbox import Client
from nemo_gym.sandbox import AsyncSandbox, Sandbox, SandboxSpec, SandboxStatus
from nemo_gym.sandbox.providers.base import SandboxCreateError, SandboxExecResult
from omegaconf import OmegaConf

pytestmark = pytest.mark.anyio

PROVIDER = {"aenv": {}}
BUSYBOX = os.environ["REGISTRY"] + "busybox"
SMALL = {"memory_mib": 512}
GRADER = """
import asyncio, json, sys
from nemo_gym.sandbox import AsyncSandbox
from nemo_gym.sandbox.providers import create_provider

async def main():
    sandbox = await AsyncSandbox.connect(json.loads(sys.argv[1]), provider=create_provider({"aenv": {}}))
    print((await sandbox.status()).value)
    await sandbox.resume()
    print((await sandbox.exec("cat answer")).stdout)
    await sandbox.disconnect()

asyncio.run(main())
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    async with Client() as client:
        yield client


async def test_a_spec_is_honoured(client, tmp_path):
    spec = SandboxSpec(
        image=BUSYBOX,
        workdir="/new/work",
        env={"A": "spec", "B": "spec"},
        files={"/new/work/index.html": "served é"},
        metadata={"task": "one"},
        resources={"cpu": 0.5, "disk_gib": 10, **SMALL},
        entrypoint=["httpd", "-f", "-p", "8080"],
        ports=[8080],
        ttl_s=1000,
    )
    provider = OmegaConf.create({"aenv": {"wait": 60, "network": {"denyOut": ["0.0.0.0/0"]}}})
    async with await AsyncSandbox(provider).start(spec) as sandbox:
        result = await sandbox.exec('echo $A $B $PWD $(id -u); printf "\\377" >&2; exit 3', env={"B": "call"}, user=7)
        assert result == SandboxExecResult("spec call /new/work 7\n", "\ufffd", 3, None)
        [entry] = await client.list({"task": "one"})
        info = await client.request("GET", f"/sandboxes/{entry['sandboxID']}")
        assert (info["cpuCount"], info["memoryMB"], info["network"]["denyOut"]) == (1, 512, ["0.0.0.0/0"])

        await sandbox.exec("until netstat -ltn | grep -q 8080; do sleep 0.1; done")
        endpoint = await sandbox.endpoint(8080)
        async with aiohttp.request("GET", f"{endpoint.endpoint}/index.html", headers=endpoint.headers) as reply:
            assert await reply.read() == "served é".encode()

        await sandbox.download("index.html", tmp_path / "new/copy")
        assert (tmp_path / "new/copy").read_text() == "served é"

        await sandbox.exec("sleep 7004 >/dev/null 2>&1 &", preserve_background_services=True)
        assert (await sandbox.exec("ps | grep 'sleep 700[4]'")).return_code == 0


async def test_only_the_platforms_failures_and_timeouts_have_an_error_type(client):
    async with await AsyncSandbox(PROVIDER).start(SandboxSpec(image="base")) as sandbox:
        results = [await sandbox.exec("exit 125"), await sandbox.exec("true", cwd="/absent")]
        results.append(await sandbox.exec("echo begun; sleep 7004", timeout_s=5))
        assert [(each.return_code, each.error_type) for each in results] == [(125, None), (126, None), (125, "timeout")]
        assert (results[-1].stdout, await sandbox.status()) == ("begun\n", SandboxStatus.RUNNING)

        crash = await sandbox.exec("echo c >/proc/sysrq-trigger", user="root")
        assert (crash.error_type, await sandbox.status()) == ("sandbox", SandboxStatus.ERROR)

    async with await AsyncSandbox(PROVIDER).start(SandboxSpec(image="base", ttl_s=2)) as sandbox:
        result = await sandbox.exec("sleep 7004")
        assert (result.error_type, await sandbox.status()) == ("sandbox", SandboxStatus.STOPPED)


async def test_another_process_resumes_and_reads_a_sandbox():
    spec = SandboxSpec(image="base", workdir="/tmp", files={"answer": "42"})
    async with await AsyncSandbox(PROVIDER).start(spec) as sandbox:
        await sandbox.pause()
        descriptor = json.dumps(await sandbox.serialize())
        output = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", GRADER, descriptor])
        assert (output, await sandbox.status()) == (b"paused\n42\n", SandboxStatus.RUNNING)


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (SandboxSpec(), "no image"),
        (SandboxSpec(image=os.environ["REGISTRY"] + "absent"), "absent"),
        (SandboxSpec(image="base", resources={"gpu": 1}), "GPU"),
        (SandboxSpec(image="base", resources={"disk_gib": 65}), "64 GiB"),
        (SandboxSpec(image="base", provider_options={"volumes": []}), "volumes"),
        (SandboxSpec(image="base", entrypoint=["absent"]), "no program absent"),
        (SandboxSpec(image="base", workdir="/etc/passwd"), "working directory"),
        (SandboxSpec(image="base", workdir="/work", ready_timeout_s=0.01), "not ready"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_and_leaves_nothing(client, spec, cause):
    async with AsyncSandbox(PROVIDER) as sandbox:
        with pytest.raises(SandboxCreateError, match=cause):
            await sandbox.start(spec)
    assert await client.list() == []


def test_the_synchronous_class_works_too():
    with Sandbox(PROVIDER) as sandbox:
        sandbox.start(SandboxSpec(image="base"))
        assert sandbox.exec("echo ${BASH_VERSION:+bash}").stdout == "bash\n"
