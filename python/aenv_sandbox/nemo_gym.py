"""The sandbox provider `aenv` for NeMo Gym."""

import asyncio
import contextlib
import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_gym.sandbox.providers.base import (
    SandboxCreateError,
    SandboxEndpoint,
    SandboxExecResult,
    SandboxHandle,
    SandboxResources,
    SandboxSpec,
    SandboxStatus,
)

from . import containers
from .client import Client
from .errors import AenvError, CannotStart, CommandTimeout, PlatformError, RequestError, SandboxLost
from .sandbox import Sandbox

DISK_GIB = 64
# NeMo Gym's own providers give this code with an `error_type`.
NO_EXIT_CODE = 125
CANNOT_RUN = 126
ORDERLY_ENDS = ("sandbox_deleted", "sandbox_timeout", "sandbox_expired")
START_ENTRYPOINT = """
command -v -- "$1" >/dev/null || { echo "there is no program $1" >&2; exit 127; }
"$@" >/tmp/entrypoint.log 2>&1 &
"""


@dataclass(frozen=True)
class State:
    """What a handle's `raw` holds."""

    sandbox: Sandbox
    workdir: str | None
    ttl_s: float | None


class Provider:
    """Its options are those of `Client`, and the `network` of sandboxes whose `provider_options` have none."""

    name = "aenv"

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        network: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._client = Client(url, api_key, **options)
        self._network = network

    async def create(self, spec: SandboxSpec) -> SandboxHandle:
        try:
            async with asyncio.timeout(spec.ready_timeout_s), contextlib.AsyncExitStack() as on_failure:
                sandbox = await on_failure.enter_async_context(await self._start(spec))
                if spec.workdir:
                    await containers.make_workdir(sandbox, spec.workdir)
                if spec.entrypoint:
                    await _start_entrypoint(sandbox, spec.entrypoint, spec.workdir)
                on_failure.pop_all()
        except TimeoutError as error:
            raise SandboxCreateError(f"{spec.image} was not ready within {spec.ready_timeout_s} s") from error
        except AenvError as error:
            raise SandboxCreateError(f"cannot start {spec.image}: {error}") from error
        return SandboxHandle(sandbox.id, self.name, State(sandbox, spec.workdir, spec.ttl_s))

    async def _start(self, spec: SandboxSpec) -> Sandbox:
        resources = spec.resources
        assert isinstance(resources, SandboxResources)
        if not spec.image:
            raise RequestError("the spec has no image; name an image, a template or a snapshot")
        if resources.gpu or resources.gpu_type:
            raise RequestError("sandboxes have no GPUs")
        if (resources.disk_gib or 0) > DISK_GIB:
            raise RequestError(f"a sandbox's disk has {DISK_GIB} GiB; ask for no more")
        if unknown := sorted(set(spec.provider_options) - {"network"}):
            raise RequestError(f"provider_options has {', '.join(unknown)}, but only network is known")
        return await containers.create(
            self._client,
            spec.image,
            env=spec.env,
            metadata=spec.metadata,
            timeout=spec.ttl_s,
            cpus=None if resources.cpu is None else math.ceil(resources.cpu),
            memory_mib=resources.memory_mib,
            network=_plain(spec.provider_options.get("network", self._network)),
            run_entrypoint=False,
        )

    async def exec(
        self,
        handle: SandboxHandle,
        command: str,
        *,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_s: float | None = None,
        user: str | int | None = None,
    ) -> SandboxExecResult:
        state = _state(handle)
        cwd = cwd or state.workdir
        try:
            result = await containers.run(state.sandbox, command, cwd=cwd, env=env, user=user, timeout=timeout_s)
        except CommandTimeout as error:
            return SandboxExecResult(_text(error.stdout), _text(error.stderr), NO_EXIT_CODE, "timeout")
        except PlatformError as error:
            return SandboxExecResult(None, str(error), NO_EXIT_CODE, "sandbox")
        except CannotStart as error:
            # The policy may have removed the directory or the user, and must not escape its grade by that.
            return SandboxExecResult("", str(error), CANNOT_RUN)
        return SandboxExecResult(_text(result.stdout), _text(result.stderr), result.exit_code)

    async def exec_with_background_services(
        self, handle: SandboxHandle, command: str, *, cwd: str | None = None, timeout_s: float | None = None
    ) -> SandboxExecResult:
        """The same as `exec`, since every command's daemons live on."""
        return await self.exec(handle, command, cwd=cwd, timeout_s=timeout_s)

    async def upload_file(self, handle: SandboxHandle, source_path: Path, target_path: str) -> None:
        await _state(handle).sandbox.upload(source_path, _resolve(handle, target_path))

    async def download_file(self, handle: SandboxHandle, source_path: str, target_path: Path) -> None:
        await _state(handle).sandbox.download(_resolve(handle, source_path), target_path)

    async def status(self, handle: SandboxHandle) -> SandboxStatus:
        try:
            return SandboxStatus((await _state(handle).sandbox.info())["state"])
        except SandboxLost as error:
            return SandboxStatus.STOPPED if error.code in ORDERLY_ENDS else SandboxStatus.ERROR
        except PlatformError:
            return SandboxStatus.UNKNOWN

    async def endpoint(self, handle: SandboxHandle, port: int) -> SandboxEndpoint:
        endpoint = _state(handle).sandbox.endpoint(port)
        return SandboxEndpoint(endpoint.url, endpoint.headers)

    async def pause(self, handle: SandboxHandle) -> None:
        await _state(handle).sandbox.pause()

    async def resume(self, handle: SandboxHandle) -> None:
        state = _state(handle)
        await state.sandbox.resume()
        await state.sandbox.set_timeout(state.ttl_s)

    async def serialize_handle(self, handle: SandboxHandle, *, scope: str | None = None) -> dict[str, Any]:
        """It holds no secret, so it grants nothing that a `scope` could narrow. The other process needs its own key."""
        state = _state(handle)
        return {"sandbox_id": handle.sandbox_id, "workdir": state.workdir, "ttl_s": state.ttl_s}

    async def connect(self, descriptor: Mapping[str, Any]) -> SandboxHandle:
        sandbox = await self._client.connect(descriptor["sandbox_id"])
        state = State(sandbox, descriptor.get("workdir"), descriptor.get("ttl_s"))
        if state.ttl_s is None:
            # The process that made it may end before this one is done.
            sandbox.keep_alive()
        return SandboxHandle(sandbox.id, self.name, state)

    async def close(self, handle: SandboxHandle) -> None:
        await _state(handle).sandbox.delete()

    async def aclose(self) -> None:
        await self._client.aclose()


async def _start_entrypoint(sandbox: Sandbox, entrypoint: list[str], workdir: str | None) -> None:
    result = await sandbox.run(["/bin/sh", "-c", START_ENTRYPOINT, "entrypoint", *entrypoint], cwd=workdir)
    if result.exit_code != 0:
        raise RequestError(f"its entrypoint did not start: {_text(result.stderr).strip()}")


def _state(handle: SandboxHandle) -> State:
    state: State = handle.raw
    return state


def _resolve(handle: SandboxHandle, path: str) -> str:
    """A relative path starts where commands do."""
    return posixpath.join(_state(handle).workdir or "", path)


def _plain(network: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """NeMo Gym's configuration has lists of OmegaConf's own type, which JSON cannot take."""
    if network is None:
        return None
    return {name: value if isinstance(value, str | bool | None) else list(value) for name, value in network.items()}


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
