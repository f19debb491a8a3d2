"""One environment of a Harbor trial, as one sandbox."""

import codecs
import contextlib
import dataclasses
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult, OutputCallback, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from ..client import Client
from ..command import STREAMS, Stream
from ..errors import NETWORK_IN_DOUBT, AenvError, CommandTimeout, PlatformError, RequestError, ResultUnknown
from ..projects import Project, SetUp, keep, program, start, start_from_snapshot, with_endpoints
from ..sandbox import OFFLINE, Sandbox
from ..transport import segment
from . import compose
from .faults import Faults, cause_of, faults_of

DISK_MIB = 64 << 10
# What `docker exec` gives when it cannot start a command.
CANNOT_START = 126
# Harbor passes over an artifact that it cannot fetch, and the verifier would then blame the agent for its absence.
FAULTS_OF_THIS_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO)


class Options(EnvironmentOptions):
    snapshot: bool = Field(
        default=True, description="Start a task's later trials from a snapshot of its first healthy environment."
    )
    count_interrupted: bool = Field(
        default=False, description="Count a trial whose command had a network, and ran while the server was away."
    )
    endpoints: list[str] = Field(
        default_factory=list, description="The operator's named endpoints that a trial may reach under any policy."
    )
    sandbox_cpus: int | None = Field(default=None, ge=1, description="The CPUs that all of a task's services share.")
    sandbox_memory_mb: int | None = Field(default=None, ge=128, description="The memory that they share.")
    lease_sec: int = Field(default=900, ge=10, description="How long a sandbox outlives a Harbor that was killed.")


class Environment(BaseEnvironment):
    options_model = Options
    options: Options

    _client: Client | None = None
    _sandbox: Sandbox | None = None

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            program.find()
            Client()
        except AenvError as error:
            raise SystemExit(str(error)) from None

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def _task_files(self) -> list[Path]:
        own = self.environment_dir / COMPOSE_FILE_NAME
        return ([own] if own.exists() else []) + self.extra_docker_compose_paths

    @property
    def _uses_compose(self) -> bool:
        return bool(self._task_files)

    @cached_property
    def _faults(self) -> Faults:
        # Harbor gives the trial's ID only after the constructor has run.
        return faults_of(self.context_id)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if (self._effective_storage_mb or 0) > DISK_MIB:
            raise ValueError(f"a sandbox's disk has {DISK_MIB} MB; lower storage_mb, or use --override-storage-mb")
        for mount in self._host_mounts:
            if mount["type"] == "bind" and not mount.get("read_only"):
                problem = f"what a sandbox writes to {mount['target']} cannot reach {mount['source']}"
                raise ValueError(f"{problem}; make the mount read_only to send a copy, or collect it as an artifact")

    async def start(self, force_build: bool) -> None:
        self._faults.check()
        try:
            self._client = Client(lease=self.options.lease_sec)
            self._sandbox = await self._start(self._client, await self._project(force_build))
        except PlatformError as error:
            self._fail(error)
        except AenvError as error:
            raise SandboxBuildFailedError(str(error)) from error
        self.logger.debug("%s is sandbox %s", self.session_id, self._sandbox.id)

    async def _project(self, force_build: bool) -> Project:
        directory = self.environment_dir.resolve()
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(directory, docker_image=image, force_build=force_build):
            image = None
        cpus = self._effective_cpus
        memory_mib = self._effective_memory_mb
        has_dockerfile = (directory / DOCKERFILE_NAME).exists()
        files: list[Path | str] = [
            compose.base(image=image, has_dockerfile=has_dockerfile, cpus=cpus, memory_mib=memory_mib),
            *self._task_files,
            compose.overlay(self._startup_env(), self._host_mounts, directory),
        ]
        variables = compose.harbor_variables(directory=directory, image=image, cpus=cpus, memory_mib=memory_mib)
        project = Project(
            # A task with a prebuilt image need not have the directory.
            directory if directory.is_dir() else directory.parent,
            files,
            variables=self._startup_env() | variables if self._uses_compose else {},
            cpus=self.options.sandbox_cpus,
            memory_mib=self.options.sandbox_memory_mb,
            rebuilds=force_build,
        )
        if image and self._uses_compose:
            main = (await project.read())["services"][MAIN_SERVICE_NAME]
            # The prebuilt image also wins over a `build` in the task's file.
            if main.get("image") == image:
                return dataclasses.replace(project, files=[*files, compose.WITHOUT_BUILD])
        return project

    async def _start(self, client: Client, project: Project) -> Sandbox:
        metadata = {"framework": "harbor", "task": self.environment_name, "session": self.session_id}
        network = with_endpoints(_egress(self.network_policy), self.options.endpoints)
        if not self.options.snapshot:
            sandbox = await start(client, project, metadata=metadata, network=network)
            await self._furnish(sandbox)
            return sandbox

        directories = self._mount_targets(writable_only=True)
        # Harbor checks the health of the agent's environment only. A verifier's may have inherited a check that fails.
        check = self.task_env_config.healthcheck if compose.LOG_DIRECTORIES["AGENT_LOGS"] in directories else None

        async def set_up(sandbox: Sandbox) -> None:
            await self._furnish(sandbox)
            if check:
                await self.run_healthcheck(check)

        inputs = {
            "check": check and check.model_dump(mode="json"),
            "directories": directories,
            "uploads": self._enable_environment_dir_upload and str(self.environment_dir.resolve()),
            "workdir": self.task_env_config.workdir,
        }
        return await start_from_snapshot(client, project, SetUp(set_up, inputs), metadata=metadata, network=network)

    async def _furnish(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        await self._upload_environment_dir_after_start()
        result = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if result and result.return_code != 0:
            raise SandboxBuildFailedError(f"cannot make the log directories: {result.stderr}")

    async def stop(self, delete: bool) -> None:
        client, self._client = self._client, None
        sandbox, self._sandbox = self._sandbox, None
        if client is None:
            return
        async with client:
            try:
                if sandbox and delete:
                    await sandbox.delete()
                elif sandbox:
                    await keep(client, sandbox)
                    self.logger.info("Sandbox %s is paused for a day; `aenv cn %s` opens it", sandbox.id, sandbox.id)
            except AenvError as error:
                # The trial has all that it needs of the sandbox by now, so this does not spoil it.
                self.logger.warning("%s is left to its timeout: %s", sandbox, error)
        # Harbor records this one even if it has ignored all the others.
        self._faults.check()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        return await self._run(
            ["bash", "-c", command],
            service=MAIN_SERVICE_NAME,
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            timeout_sec=timeout_sec,
            user=self._resolve_user(user),
        )

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if service is None or self.is_main_service(service):
            return await self.exec(command, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)
        words = ["sh", "-c", command]
        return await self._run(words, service=service, cwd=cwd, env=env, timeout_sec=timeout_sec, user=user)

    async def _run(
        self,
        words: Sequence[str],
        *,
        service: str,
        cwd: str | None,
        env: Mapping[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        callback = self._output_callback()
        relay = _Relay(callback) if callback else None
        try:
            with self._minding_outages(), self._running() as sandbox:
                result = await sandbox.run(
                    words,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout_sec or None,
                    service=service,
                    on_output=relay.take if relay else None,
                )
        except CommandTimeout as error:
            self._faults.check()
            # Harbor would take a TimeoutError for the end of the agent's own time.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from error
        except RequestError as error:
            return ExecResult(stdout="", stderr=f"{error}\n", return_code=CANNOT_START)
        self._faults.check()
        if relay:
            await relay.finish()
        if result.is_truncated:
            self.logger.warning("A command wrote so much that its result has only the end of its output")
        return ExecResult(
            stdout=result.stdout.decode(errors="replace"),
            stderr=result.stderr.decode(errors="replace"),
            return_code=result.exit_code,
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        with self._running() as sandbox:
            await sandbox.upload(source_path, _absolute(target_path), user=0, service=MAIN_SERVICE_NAME)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_file(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        with self._running() as sandbox:
            service = service or MAIN_SERVICE_NAME
            left_out = await sandbox.download(_absolute(source_path), target_path, user=0, service=service)
        if left_out:
            self.logger.warning("%d links or devices in %s were left out: %s", len(left_out), source_path, left_out[:5])

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(source_dir, target_dir, service=service)

    async def stop_service(self, service: str) -> None:
        with self._running() as sandbox:
            assert self._client
            path = f"/sandboxes/{sandbox.id}/services/{segment(service)}/stop"
            await self._client.request("POST", path, is_repeatable=True)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._running() as sandbox:
            try:
                await sandbox.set_network(with_endpoints(_egress(network_policy), self.options.endpoints))
            except RequestError as error:
                # Harbor would skip the agent, and then count the reward for the work that it never began.
                self._fail(error)

    async def attach(self) -> None:
        with self._running() as sandbox:
            assert self._client
            os.execve(program.find(), ["aenv", "connect", sandbox.id], os.environ | program.login(self._client))

    @contextlib.contextmanager
    def _running(self) -> Iterator[Sandbox]:
        """Every use of the sandbox goes through here, so that no failure of the platform is forgotten."""
        self._faults.check()
        if self._sandbox is None:
            raise RuntimeError("the environment is not running")
        try:
            yield self._sandbox
        except PlatformError as error:
            self._fail(error)
        except OSError as error:
            if error.errno not in FAULTS_OF_THIS_MACHINE:
                raise
            self._fail(PlatformError(f"the machine that runs Harbor cannot keep a file: {error}"))

    @contextlib.contextmanager
    def _minding_outages(self) -> Iterator[None]:
        """Fails the trial if a command meets an outage, even if the command then times out or is cancelled."""
        sandbox = self._sandbox
        earlier = sandbox.interruptions if sandbox else 0
        has_network = not self._network_disabled or bool(self.options.endpoints)
        try:
            yield
        finally:
            if sandbox and sandbox.interruptions > earlier and has_network and not self.options.count_interrupted:
                self._note(ResultUnknown(f"{NETWORK_IN_DOUBT}; the option count_interrupted accepts that"))

    def _note(self, error: AenvError) -> None:
        self.logger.warning("aenv failed %s, which will not count (%s): %s", self.session_id, cause_of(error), error)
        self._faults.note(error)

    def _fail(self, error: AenvError) -> NoReturn:
        self._note(error)
        self._faults.fail(error)


class _Relay:
    """Hands a command's output on as text. A character may be split between two pieces."""

    def __init__(self, callback: OutputCallback) -> None:
        self._callback = callback
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in STREAMS}

    async def take(self, stream: Stream, data: bytes, *, is_last: bool = False) -> None:
        if text := self._decoders[stream].decode(data, is_last):
            await self._callback(text, stream)

    async def finish(self) -> None:
        for stream in STREAMS:
            await self.take(stream, b"", is_last=True)


def _absolute(path: str) -> str:
    """As with `docker cp`, a relative path starts at the root."""
    return path if path.startswith("/") else f"/{path}"


def _egress(policy: NetworkPolicy) -> Mapping[str, Any]:
    if policy.network_mode == NetworkMode.PUBLIC:
        return {}
    if policy.network_mode == NetworkMode.ALLOWLIST:
        return {**OFFLINE, "allowOut": policy.allowed_hosts}
    return OFFLINE
