"""Agents that run inside Harbor, where they check the provider or wait for a fault."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
from harbor.agents.nop import NopAgent


class Victim(NopAgent):
    """Has the test kill its sandbox, and then treats the error in one of the ways in which Harbor's agents do."""

    async def run(self, instruction, environment, context):
        if instruction == "Stay alive.":
            return
        reaction = self.extra_env["REACTION"]
        await environment.exec("true")
        request = Path("victims", environment.session_id)
        request.touch()
        while request.exists():
            await asyncio.sleep(0.05)
        if reaction == "time out":
            raise TimeoutError
        if reaction == "not notice":
            return
        try:
            await environment.exec("true")
        except Exception as error:
            if reaction == "pass on":
                raise
            if reaction == "wrap":
                raise ValueError("the agent's own error") from error


class Waiter(NopAgent):
    """Runs a command that ends when the test makes /tmp/go."""

    async def run(self, instruction, environment, context):
        async def announce(text, stream):
            Path("waiting").touch()

        with environment.scoped_output_callback(announce):
            await environment.exec("echo waiting; until [ -e /tmp/go ]; do sleep 0.1; done")


class Prober(NopAgent):
    """Checks what Harbor expects of commands and files. It needs the Compose task, with a read-only mount at /given."""

    async def run(self, instruction, environment, context):
        await self.check_commands(environment)
        await self.check_streaming(environment)
        with tempfile.TemporaryDirectory() as directory:
            await self.check_files(environment, Path(directory))
        await self.check_services(environment)

    async def check_commands(self, environment):
        script = 'echo "$0 $(whoami) $PWD $PRICE $CALL $(cat /given/file)"; printf "\\377" >&2; exit 3'
        result = await environment.exec(script, env={"CALL": "a $b"})
        assert (result.stdout, result.stderr, result.return_code) == (
            "bash user /home/user 21 a $b sent\n",
            "\ufffd",
            3,
        )
        with environment.with_default_user(0), environment.scoped_exec_env({"CALL": "phase"}):
            result = await environment.exec('echo "$(whoami) $PWD $CALL"', cwd="/etc", env={"CALL": "call"})
        assert result.stdout == "root /etc phase\n"
        assert (await environment.exec('printf %s "$ODD"')).stdout == os.environ["ODD"]
        result = await environment.exec('tr "\\0" "\\n" </proc/1/environ | grep ^ODD=')
        assert result.stdout == f"ODD={os.environ['ODD']}\n"

        for mistake in ({"user": "absent"}, {"cwd": "/absent"}):
            result = await environment.exec("true", **mistake)
            assert result.return_code == 126
            assert "absent" in result.stderr
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 1000", timeout_sec=1)
        pid = (await environment.exec("sleep 1000 >/dev/null 2>&1 & echo $!")).stdout
        assert (await environment.exec(f"kill {pid}")).return_code == 0

    async def check_streaming(self, environment):
        texts = {"stdout": "", "stderr": ""}

        async def take(text, stream):
            texts[stream] += text

        with environment.scoped_output_callback(take):
            await environment.exec("printf '\\303'; sleep 0.2; printf '\\251'; printf 'cut \\303' >&2")
        assert texts == {"stdout": "é", "stderr": "cut \ufffd"}

    async def check_files(self, environment, directory):
        (directory / "up").mkdir()
        (directory / "up/same").write_text("new")
        await environment.exec("mkdir /tmp/tree; echo -n old | tee /tmp/tree/same >/tmp/tree/other")
        await environment.upload_dir(directory / "up", "/tmp/tree")
        await environment.upload_file(directory / "up/same", "/tmp/tree/deep/renamed")
        await environment.download_dir("/tmp/tree", directory / "down")
        found = {path.name: path.read_text() for path in (directory / "down").rglob("*") if path.is_file()}
        assert found == {"same": "new", "other": "old", "renamed": "new"}
        await environment.download_dir_filtered(source_dir="/tmp/tree", target_dir=directory / "few", include=["other"])
        assert os.listdir(directory / "few") == ["other"]

    async def check_services(self, environment):
        with environment.with_default_user("user"):
            result = await environment.service_exec('echo "$0 $(id -u) $PWD [$PRICE$ODD]"', service="ledger")
        assert result.stdout == "sh 0 / []\n"
        assert (await environment.service_exec("true", service="absent")).return_code == 126
