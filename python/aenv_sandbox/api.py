"""Calls to the server's own routes, and the work that goes on behind the caller's back."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from .errors import AenvError, SandboxLost
from .login import Login
from .retry import Backoff, giving_up
from .transport import SILENCE, Interrupted, Params, Reply, Transport

# How many seconds a change may take, such as converting a large image or saving a large guest's memory.
CHANGE_TIMEOUT = 900
# How many seconds a cancelled call, or a client that is closing, waits for its cleaning up.
CLEANUP_PATIENCE = 10.0
PAGE_SIZE = 1000

T = TypeVar("T")
logger = logging.getLogger("aenv_sandbox")


class Api:
    def __init__(self, login: Login, *, wait: float, room_wait: float, lease: int) -> None:
        self.transport = Transport(login.url)
        self.wait = wait
        self.lease = lease
        self._room_wait = room_wait
        self._headers = {"X-API-Key": login.api_key}
        self._cleanups: set[asyncio.Task[None]] = set()
        self._renewals: dict[str, asyncio.Task[None]] = {}

    async def aclose(self) -> None:
        if self._cleanups:
            await asyncio.wait(self._cleanups, timeout=CLEANUP_PATIENCE)
        tasks = [*self._cleanups, *self._renewals.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.transport.aclose()

    def backoff(self) -> Backoff:
        return Backoff(self.wait, self._room_wait)

    def send(
        self, method: str, path: str, body: object, params: Params | None, headers: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[Reply]:
        content = None if body is None else json.dumps(body).encode()
        all_headers = {**self._headers, "Content-Type": "application/json", **(headers or {})}
        patience = SILENCE if method == "GET" else CHANGE_TIMEOUT
        return self.transport.send(method, path, headers=all_headers, params=params, body=content, patience=patience)

    async def attempt(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Params | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> tuple[Any, Mapping[str, str]]:
        """Sends a request once, and gives the reply's parsed body and its headers."""
        async with self.send(method, path, body, params, headers) as reply:
            return await reply.json(), reply.headers

    async def repeat(self, attempt: Callable[[], Awaitable[T]], *, is_repeatable: bool = True) -> T:
        """Makes attempts until one is answered. Unless it is repeatable, only while none can have had an effect."""
        backoff = self.backoff()
        while True:
            try:
                return await attempt()
            except Interrupted as error:
                if error.may_have_arrived and not is_repeatable:
                    raise giving_up(error, "the request may have had its effect, so it was not repeated") from error
                await backoff.after(error)

    async def call(
        self, method: str, path: str, body: object = None, *, params: Params | None = None, is_repeatable: bool = True
    ) -> Any:
        reply, _ = await self.repeat(
            lambda: self.attempt(method, path, body, params=params), is_repeatable=is_repeatable
        )
        return reply

    async def pages(self, path: str, params: Params) -> list[dict[str, Any]]:
        """Every entry of a list."""
        query = {**params, "limit": PAGE_SIZE}
        entries = []
        while True:
            page, headers = await self.repeat(lambda: self.attempt("GET", path, params=query))
            entries += page
            query["nextToken"] = headers.get("X-Next-Token")
            if not query["nextToken"]:
                return entries

    async def clean_up(self, work: Coroutine[None, None, object], what: str) -> None:
        """Undoes what a failed or cancelled call began. The work goes on if it is slow, or the caller is cancelled."""

        async def run() -> None:
            try:
                await work
            except (AenvError, Interrupted) as error:
                logger.warning("cannot %s: %s", what, error)

        task = asyncio.create_task(run())
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)
        await asyncio.wait([task], timeout=CLEANUP_PATIENCE)

    def start_renewing(self, path: str) -> None:
        """Keeps the deadline of the sandbox at `path` a lease ahead, until it ends or the client is closed."""
        if path not in self._renewals:
            self._renewals[path] = asyncio.create_task(self._renew(path))

    def stop_renewing(self, path: str) -> None:
        if task := self._renewals.pop(path, None):
            task.cancel()

    async def _renew(self, path: str) -> None:
        period = self.lease / 10
        while True:
            await asyncio.sleep(period)
            try:
                # One request that hangs must not use up the lease.
                async with asyncio.timeout(2 * period):
                    await self.attempt("POST", f"{path}/refreshes", {"duration": self.lease})
            except (AenvError, Interrupted, TimeoutError) as error:
                # A paused sandbox refuses too, and needs its renewals again once somebody resumes it.
                if isinstance(error, SandboxLost):
                    del self._renewals[path]
                    return
