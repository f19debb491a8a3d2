"""One sandbox: its commands, its files and its life."""

import asyncio
import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from . import files
from .agent import Agent, routing_headers
from .api import Api, logger
from .command import Command, OutputHandler, Result
from .errors import RequestError, SandboxLost, Unavailable
from .transport import segment

# The network policy that lets nothing out.
OFFLINE: Mapping[str, Any] = MappingProxyType({"denyOut": ("0.0.0.0/0",)})

MAX_OUTPUT = 64 << 20
MAX_READ = 1 << 30
MAX_DOWNLOAD = 16 << 30
# A year, which is as good as no limit and still fits every field that takes a time.
LONGEST_TIMEOUT = 365 * 24 * 3600


@dataclass(frozen=True)
class Endpoint:
    """Requests to `url`, with any path, reach a port of the guest if they carry `headers`."""

    url: str
    headers: dict[str, str]


def checked_timeout(seconds: float) -> float:
    if not 0 < seconds <= LONGEST_TIMEOUT:
        raise RequestError(f"a timeout of {seconds} s is out of range; give more than 0 and at most a year")
    return seconds


def lifetime(api: Api, timeout: float | None) -> int:
    """The seconds to ask the server for. Without a timeout that is one lease, which the client then renews."""
    return api.lease if timeout is None else math.ceil(checked_timeout(timeout))


class Sandbox:
    """Made by a `Client`, and usable while that is open. As a context manager, it deletes the sandbox at the end."""

    def __init__(self, api: Api, description: Mapping[str, Any], timeout: float | None) -> None:
        self.id: str = description["sandboxID"]
        self._api = api
        self._path = f"/sandboxes/{segment(self.id)}"
        self._token: str = description["envdAccessToken"]
        self._traffic_token: str | None = description.get("trafficAccessToken")
        self._timeout = timeout
        # How often its commands have found it out of reach, also those that then timed out or were cancelled.
        self.interruptions = 0

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        # The episode has its result by now, which a failure to tidy up must not replace.
        await self._api.clean_up(self.delete(), f"delete sandbox {self.id}, which is left to its timeout")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        stdin: bytes | str = b"",
        timeout: float | None = None,
        service: str | None = None,
        on_output: OutputHandler | None = None,
        max_output: int | None = MAX_OUTPUT,
    ) -> Result:
        """Runs text with `bash -c`, or a list as a program and its arguments. A non-zero exit is an ordinary result.

        The timeout, or cancelling the call, kills all of the command's processes. Otherwise those that it leaves in the
        background live on. The result has the last `max_output` bytes of each stream, and `on_output` gets every byte.
        """
        # In an image without bash, the agent runs /bin/sh for this path.
        words = ["/bin/bash", "-c", command] if isinstance(command, str) else list(command)
        if not words:
            raise RequestError("the command names no program")
        if max_output is not None and max_output < 0:
            raise RequestError("max_output cannot be negative; give None for no limit")
        process = {"cmd": words[0], "args": words[1:], "envs": dict(env or {}), "cwd": cwd}
        return await Command(
            self._agent(user, service),
            process,
            stdin=stdin.encode() if isinstance(stdin, str) else stdin,
            timeout=None if timeout is None else checked_timeout(timeout),
            on_output=on_output,
            max_output=max_output,
        ).run()

    async def read_file(
        self, path: str, *, user: str | int | None = None, service: str | None = None, max_bytes: int = MAX_READ
    ) -> bytes:
        """Like all file calls it acts as root. `user` only says where a relative path starts."""
        return await files.read_file(self._agent(user, service), path, max_bytes)

    async def write_file(
        self, path: str, content: bytes | str, *, user: str | int | None = None, service: str | None = None
    ) -> None:
        """Writes in place, makes missing parents, and gives the file to `user`. Text is written as UTF-8."""
        data = content.encode() if isinstance(content, str) else content
        await files.write_file(self._agent(user, service), path, data)

    async def upload(
        self, source: str | os.PathLike[str], target: str, *, user: str | int | None = None, service: str | None = None
    ) -> None:
        """Copies a file to exactly `target`, or merges a directory's contents into it. The copies belong to `user`."""
        await files.upload(self._agent(user, service), Path(source), target)

    async def download(
        self,
        source: str,
        target: str | os.PathLike[str],
        *,
        user: str | int | None = None,
        service: str | None = None,
        max_bytes: int = MAX_DOWNLOAD,
    ) -> list[str]:
        """Copies a file to exactly `target`, or merges a directory's contents into it.

        Devices, pipes and links that could lead out of the tree are left out, and their paths are returned.
        """
        return await files.download(self._agent(user, service), source, Path(target), max_bytes)

    def endpoint(self, port: int) -> Endpoint:
        if not 0 < port < 65536:
            raise RequestError(f"{port} is not a port; give a number from 1 to 65535")
        headers = routing_headers(self.id, port)
        if self._traffic_token:
            headers["E2B-Traffic-Access-Token"] = self._traffic_token
        return Endpoint(self._api.transport.url, headers)

    async def info(self) -> dict[str, Any]:
        """What `GET /sandboxes/{id}` answers, such as `state` and `metadata`."""
        return dict(await self._api.call("GET", self._path))

    async def record(self) -> dict[str, Any]:
        """Its `commands`, `refusals`, `memoryKills` and `usage`, also after it has ended."""
        return dict(await self._api.call("GET", f"{self._path}/record"))

    async def pause(self) -> None:
        """Saves it and frees its memory, unless it is paused already. Running commands wait for it."""
        try:
            await self._api.call("POST", f"{self._path}/pause", {})
        except RequestError as error:
            if error.status != 409 or (await self.info())["state"] != "paused":
                raise

    async def resume(self) -> None:
        """Has it running. Its timeout begins anew."""
        await self._api.call("POST", f"/v2{self._path}/connect", {"timeout": lifetime(self._api, self._timeout)})

    async def fork(self, count: int = 1, *, timeout: float | None = None) -> "list[Sandbox]":
        """Makes up to 100 copies of it as it is now, with its running programs. Gives all of them or none."""
        request = {"count": count, "timeout": lifetime(self._api, timeout)}
        outcomes = await self._api.call("POST", f"{self._path}/fork", request, is_repeatable=False)
        children = [new_sandbox(self._api, each["sandbox"], timeout) for each in outcomes if "sandbox" in each]
        failures = [each["error"] for each in outcomes if "sandbox" not in each]
        if failures:
            await asyncio.gather(*(child.__aexit__() for child in children))
            message = f"{len(failures)} of {count} forks did not start: {failures[0]['message']}"
            raise Unavailable(message, status=failures[0]["code"])
        return children

    async def snapshot(self, name: str | None = None, *, memory: bool = True) -> str:
        """Saves it while it runs on, and gives the snapshot's ID, which `Client.create` takes like a template."""
        request = {"name": name, "memory": memory}
        taken = await self._api.call("POST", f"{self._path}/snapshots", request, is_repeatable=False)
        if notice := taken.get("notice"):
            logger.warning("%s", notice)
        return str(taken["snapshotID"])

    async def set_network(self, policy: Mapping[str, Any]) -> None:
        """Replaces the whole egress policy, which has the API's fields: `allowOut`, `denyOut` and `dnsServers`."""
        await self._api.call("PUT", f"{self._path}/network", dict(policy))

    async def set_timeout(self, seconds: float | None) -> None:
        """Ends it that long from now. With None it lives for as long as the client is open."""
        request = {"timeout": lifetime(self._api, seconds)}
        # A renewal after the request would undo it.
        self._api.stop_renewing(self._path)
        self._timeout = seconds
        if seconds is None:
            self.keep_alive()
        await self._api.call("POST", f"{self._path}/timeout", request)

    def keep_alive(self) -> None:
        """Renews its lease in the background for as long as the client is open, as for one made without a timeout."""
        self._timeout = None
        self._api.start_renewing(self._path)

    async def delete(self) -> None:
        """Ends it, unless it has ended."""
        self._api.stop_renewing(self._path)
        with contextlib.suppress(SandboxLost):
            await self._api.call("DELETE", self._path)

    def _agent(self, user: str | int | None, service: str | None) -> Agent:
        name = None if user is None else str(user)
        return Agent(self._api, self.id, self._token, name, service, self._note_interruption)

    def _note_interruption(self) -> None:
        self.interruptions += 1


def new_sandbox(api: Api, description: Mapping[str, Any], timeout: float | None) -> Sandbox:
    """A sandbox that this client has just made or restored, and so keeps alive unless it has a timeout."""
    sandbox = Sandbox(api, description, timeout)
    if timeout is None:
        sandbox.keep_alive()
    else:
        # A checkpoint can bring back one that this client was renewing.
        api.stop_renewing(sandbox._path)
    return sandbox
