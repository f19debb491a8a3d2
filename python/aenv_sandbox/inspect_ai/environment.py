"""Inspect's life cycle of sandboxes, and each service of a sample as one of its sandbox objects."""

import asyncio
import errno
import math
import os
import posixpath
import shlex
from collections.abc import Mapping, Sequence
from typing import Literal, overload

import anyio
from inspect_ai.event import ScoreEvent
from inspect_ai.log import transcript
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from ..api import logger
from ..client import Client
from ..command import Result
from ..errors import CannotStart, CommandTimeout, RequestError, UnknownUser
from ..projects import build, start, with_endpoints
from . import files
from .config import CONFIG_FILES, default_service, depends_on_sample, endpoints, is_offline, project_of, setting
from .sample import Sample

LABELS = {"framework": "inspect"}
DEFAULT_LEASE = 900
DEFAULT_CONCURRENCY = 32
# What a shell gives when it cannot start a program.
CANNOT_START = 126

# The samples that have not been cleaned up.
_live: set[Sample] = set()


@sandboxenv(name="aenv")
class Environment(SandboxEnvironment):
    @classmethod
    def config_files(cls) -> list[str]:
        return list(CONFIG_FILES)

    @classmethod
    def default_concurrency(cls) -> int | None:
        return DEFAULT_CONCURRENCY

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        async with Client() as client:
            if not depends_on_sample(config):
                project = project_of(config, {})
                default_service(await project.read())
                await build(client, project)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        project = project_of(config, metadata)
        document = await project.read()
        default = default_service(document)
        labels = LABELS | {"task": task_name, "sample": str(metadata.get("__sample_id__", ""))}
        client = Client(lease=setting("LEASE_SEC") or DEFAULT_LEASE)
        sample = None
        try:
            sandbox = await start(client, project, metadata=labels, network=with_endpoints({}, endpoints()))
            sample = Sample(client, sandbox, has_network=not is_offline(document))
            services = await client.request("GET", f"/sandboxes/{sandbox.id}/services")
        except BaseException:
            with anyio.CancelScope(shield=True):
                await (sample.end() if sample else client.aclose())
            raise
        _live.add(sample)
        others = [each["name"] for each in services if each["state"] != "exited" and each["name"] != default]
        return {name: cls(sample, name) for name in (default, *others)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        sample = next(iter(environments.values())).as_type(cls)._sample
        _live.discard(sample)
        with anyio.CancelScope(shield=True):
            await sample.end()
        if sample.has_failed and not interrupted:
            # The solver and the scorer may have caught every exception, and so have come to a score.
            _withdraw_scores()
            sample.check()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        samples = list(_live)
        _live.clear()
        await asyncio.gather(*(sample.end(keeps_sandbox=not cleanup) for sample in samples))
        for sample in samples:
            if sample.has_failed and not cleanup:
                logger.warning("aenv failed the sample of sandbox %s; discard any score that it has", sample.sandbox.id)
        if samples and not cleanup:
            print("\nThese sandboxes are paused, and are kept for a day. `aenv cn ID` opens one.")
            print(*(f"  {sample.sandbox.id}" for sample in samples), sep="\n")
            print("Remove them with `inspect sandbox cleanup aenv [ID]`.")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with Client() as client:
            for sandbox_id in [id] if id else [entry["sandboxID"] for entry in await client.list(LABELS)]:
                sandbox = await client.connect(sandbox_id)
                await sandbox.delete()
                print(f"Deleted {sandbox_id}")

    def __init__(self, sample: Sample, service: str) -> None:
        super().__init__()
        self._sample = sample
        self._service = service
        self._working_directory: str | None = None

    def default_polling_interval(self) -> float:
        return 0.5

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            if cwd and not posixpath.isabs(cwd):
                cwd = posixpath.join(await self._find_working_directory(), cwd)
            result = await self._run(cmd, user=user, stdin=input, max_output=limit, cwd=cwd, env=env, timeout=timeout)
        except CommandTimeout as error:
            self._sample.check()
            output = (error.stdout + error.stderr).decode(errors="replace")
            raise SandboxTimeoutError(str(error), output or None, reason="command") from error
        except (RequestError, FileNotFoundError) as error:
            return ExecResult(success=False, returncode=CANNOT_START, stdout="", stderr=f"{error}\n")
        stderr = result.stderr.decode(errors="replace")
        # These words are the agent's, which has no other way to say that the program never ran.
        if result.exit_code == CANNOT_START and stderr == f"{cmd[0]}: Permission denied (os error 13)\n":
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout.decode(errors="replace"), stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self._use_file(file, files.write_command(file), user=user, stdin=contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await self._use_file(file, files.read_command(file, limit + 1), user=user, size=limit + 1)
        if len(content) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        options = ["--url", self._sample.client.url, "--service", self._service, *(["--user", user] if user else [])]
        command = ["aenv", "exec", "-t", *options, self._sample.sandbox.id, "bash", "-l"]
        return SandboxConnection(type="aenv", command=shlex.join(command))

    async def _use_file(
        self, path: str, command: Sequence[str], *, user: str | None, stdin: str | bytes = b"", size: int = 0
    ) -> bytes:
        """Gives up to `size` bytes of the command's output."""
        if user == "":
            raise SandboxUserUnsupportedError("the user's name is empty; give None for the default user")
        # The model may have removed the working directory, which only a relative path needs.
        cwd = "/" if posixpath.isabs(path) else None
        try:
            result = await self._run(command, user=user, stdin=stdin, max_output=size + files.LONGEST_MESSAGE, cwd=cwd)
        except UnknownUser as error:
            raise SandboxUserUnsupportedError(str(error)) from error
        except CannotStart as error:
            raise FileNotFoundError(errno.ENOENT, str(error), path) from error
        if result.exit_code != 0:
            raise files.failure(result, path)
        return result.stdout

    async def _find_working_directory(self) -> str:
        if self._working_directory is None:
            output = await self._use_file(".", ["/bin/sh", "-c", "pwd"], user=None)
            self._working_directory = output.decode().removesuffix("\n")
        return self._working_directory

    async def _run(
        self,
        words: Sequence[str],
        *,
        user: str | None,
        stdin: str | bytes | None,
        max_output: int,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: int | None = None,
    ) -> Result:
        if any("\0" in word for word in words):
            # Inspect knows these words from Python's subprocesses, and passes them on to the model.
            raise ValueError("embedded null byte")
        try:
            return await self._sample.run(
                words,
                service=self._service,
                user=user or None,
                stdin=stdin.encode() if isinstance(stdin, str) else stdin or b"",
                max_output=max_output,
                cwd=cwd,
                env=env,
                timeout=timeout or None,
            )
        except RequestError as error:
            # The service has exited while its sandbox lives on. As on Docker, that is taken for the model's doing.
            if error.code == "failed_precondition":
                raise SandboxUnavailableError(str(error)) from error
            raise


def _withdraw_scores() -> None:
    """Inspect counts a score even if its sample then fails, but its metrics pass over one that is not a number."""
    # A bounded transcript's `events` are copies.
    for event in transcript().history.resident_events:
        if isinstance(event, ScoreEvent):
            event.score.value = math.nan
