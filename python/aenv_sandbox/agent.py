"""Calls to the agent in one sandbox's guest, and waiting while it is out of reach."""

import base64
import json
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeVar

from .api import Api
from .errors import AenvError, RequestError, SandboxLost, SandboxPaused
from .retry import Backoff
from .transport import MAX_ERROR_SIZE, SILENCE, Body, Interrupted, Params, Reply, segment

AGENT_PORT = 49983

T = TypeVar("T")


def routing_headers(sandbox_id: str, port: int) -> dict[str, str]:
    return {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": str(port)}


@dataclass(frozen=True)
class Agent:
    """The agent, as one user of one Compose service sees it. None stands for the default of each."""

    api: Api
    sandbox_id: str
    token: str
    user: str | None
    service: str | None
    # Called whenever a command finds the agent out of reach.
    note_interruption: Callable[[], None]

    def send(
        self,
        method: str,
        route: str,
        *,
        headers: Mapping[str, str] | None = None,
        params: Params | None = None,
        body: Body | None = None,
    ) -> AbstractAsyncContextManager[Reply]:
        all_headers = {**routing_headers(self.sandbox_id, AGENT_PORT), "X-Access-Token": self.token, **(headers or {})}
        if self.user is not None:
            all_headers["Authorization"] = "Basic " + base64.b64encode(f"{self.user}:".encode()).decode()
        if self.service is not None:
            if not (self.service and self.service.isascii() and self.service.isprintable()):
                raise RequestError(f"{self.service!r} is not the name of a service")
            all_headers["Aenv-Service"] = self.service
        return self.api.transport.send(method, route, headers=all_headers, params=params, body=body)

    async def call(self, method: str, message: object) -> None:
        """One attempt at a method of the process service that has nothing to answer."""
        headers = {"Content-Type": "application/json"}
        body = json.dumps(message).encode()
        async with self.send("POST", f"/process.Process/{method}", headers=headers, body=body) as reply:
            await reply.read(MAX_ERROR_SIZE)

    async def reserve(self) -> dict[str, str]:
        """Gives the headers with which one call has its effect once, however often it is sent."""
        call_id = uuid.uuid4().hex
        # A command must wait for its client for longer than the client may take to notice an outage and sit it out.
        message = {"id": call_id, "waitSeconds": math.ceil(min(2 * (self.api.wait + SILENCE), 2**31))}

        async def attempt() -> None:
            try:
                await self.call("Reserve", message)
            except Interrupted:
                self.note_interruption()
                raise

        try:
            await self.repeat(attempt)
        except RequestError as error:
            if error.code != "unimplemented":
                raise
            advice = "make its template again to get a newer one"
            problem = f"the agent of sandbox {self.sandbox_id} is too old to make a call exactly once; {advice}"
            raise RequestError(problem, code=error.code) from None
        return {"Aenv-Call-Id": call_id, "Aenv-Call-Reserved": "true"}

    async def repeat(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Makes a call that is safe to repeat, until it is answered."""
        backoff = self.api.backoff()
        while True:
            try:
                return await attempt()
            except Interrupted as error:
                await self.recover(error, backoff, longest_pause=self.api.wait)

    async def recover(self, error: Interrupted, backoff: Backoff, *, longest_pause: float) -> None:
        """Returns when another attempt is due, or raises the reason why there is to be none."""
        deadline = time.monotonic() + longest_pause
        was_paused = False
        while await self._is_paused():
            was_paused = True
            if time.monotonic() >= deadline:
                message = f"sandbox {self.sandbox_id} is paused; resume it first"
                raise SandboxPaused(message, code="sandbox_paused")
            await backoff.sleep()
        if was_paused:
            backoff.reset()
        await backoff.after(error)

    async def _is_paused(self) -> bool:
        """Raises `SandboxLost` if it has ended. Only the server is asked, since a call to the agent might wake it."""
        try:
            info, _ = await self.api.attempt("GET", f"/sandboxes/{segment(self.sandbox_id)}")
        except SandboxLost:
            raise
        except (Interrupted, AenvError):
            return False
        return bool(info["state"] == "paused")
