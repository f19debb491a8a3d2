"""The way in: a server, and the sandboxes that it makes and lists."""

import asyncio
import builtins
import contextlib
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self
from urllib.parse import quote, urlencode

from .api import Api, logger
from .checkpoints import Checkpoints
from .errors import AenvError, NotFound, RequestError, SandboxLost
from .login import find_login
from .retry import giving_up
from .sandbox import Sandbox, lifetime, new_sandbox
from .transport import Interrupted, Params, Reply, segment


class Client:
    """One client serves any number of sandboxes in one event loop.

    A call waits `wait` seconds for a server or a sandbox that is out of reach, and `room_wait` for a server that is
    full. A sandbox without a timeout ends at most `lease` seconds after its client is closed or killed.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        wait: float = 120,
        room_wait: float = 900,
        lease: int = 300,
    ) -> None:
        if not (wait >= 0 and room_wait >= 0 and lease >= 1):
            raise RequestError("wait and room_wait cannot be negative, and lease must be at least 1")
        login = find_login(url, api_key)
        self.url = login.url
        self.api_key = login.api_key
        self._api = Api(login, wait=wait, room_wait=room_wait, lease=lease)
        self.checkpoints = Checkpoints(self._api)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Closes the connections. The sandboxes are left to their timeouts."""
        await self._api.aclose()

    async def create(
        self,
        template: str = "base",
        *,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        cpus: int | None = None,
        memory_mib: int | None = None,
        network: Mapping[str, Any] | None = None,
        run_entrypoint: bool | None = None,
    ) -> Sandbox:
        """Starts a sandbox from a template, a snapshot or an image.

        It ends after `timeout` seconds, whatever runs in it. With None it lives for as long as the client is open.
        `network` has the API's fields, such as `allowOut` and `denyOut`.
        """
        request = {
            "templateID": template,
            "envVars": None if env is None else dict(env),
            "metadata": None if metadata is None else dict(metadata),
            "cpuCount": cpus,
            "memoryMB": memory_mib,
            "network": None if network is None else dict(network),
            "runEntrypoint": run_entrypoint,
        }
        return await self.create_with("/v2/sandboxes", request, timeout=timeout)

    async def create_with(self, path: str, request: Mapping[str, Any], *, timeout: float | None = None) -> Sandbox:
        """Like `create`, with the API's own request to `/v2/sandboxes`, `/sandboxes-cold` or `/sandboxes-compose`."""
        if "timeout" in request:
            raise RequestError("give the timeout as an argument, not in the request")
        body = {name: value for name, value in request.items() if value is not None}
        body["timeout"] = lifetime(self._api, timeout)
        headers = {"Idempotency-Key": str(uuid.uuid4())}

        async def attempt() -> Any:
            sending = asyncio.create_task(self._api.attempt("POST", path, body, headers=headers))
            try:
                description, _ = await asyncio.shield(sending)
            except asyncio.CancelledError:
                # The server goes on with a start whose client has left.
                await self._api.clean_up(self._delete_when_started(sending), "delete a sandbox that was given up")
                raise
            return description

        description = await self._api.repeat(attempt)
        if notice := description.get("notice"):
            logger.info("%s", notice)
        return new_sandbox(self._api, description, timeout)

    async def _delete_when_started(self, sending: asyncio.Task[tuple[Any, Mapping[str, str]]]) -> None:
        try:
            description, _ = await sending
        except (AenvError, Interrupted):
            return
        await Sandbox(self._api, description, None).delete()

    async def connect(self, sandbox_id: str) -> Sandbox:
        """Reaches a sandbox that exists, and changes nothing: it stays paused if it is, and keeps its deadline."""
        try:
            description = await self._api.call("GET", f"/sandboxes/{segment(sandbox_id)}")
        except SandboxLost as error:
            if error.code != "sandbox_not_found":
                raise
            raise NotFound(str(error), code=error.code, status=error.status) from None
        return Sandbox(self._api, description, self._api.lease)

    async def list(
        self, metadata: Mapping[str, str] | None = None, *, ended: bool = False
    ) -> builtins.list[dict[str, Any]]:
        """The API's entry for each live sandbox, or each ended one, whose metadata has all of these pairs."""
        # Each side is percent-encoded once more than a form needs.
        pairs = {quote(key, safe=""): quote(value, safe="") for key, value in (metadata or {}).items()}
        path = "/sandboxes-ended" if ended else "/v2/sandboxes"
        return await self._api.pages(path, {"metadata": urlencode(pairs) or None})

    async def delete_snapshot(self, name: str) -> None:
        """Deletes a snapshot by its ID, or all that have a name, if there are any. Their sandboxes go on."""
        with contextlib.suppress(NotFound):
            await self._api.call("DELETE", f"/snapshots/{segment(name)}")

    async def request(
        self,
        method: str,
        path: str,
        *,
        json: object = None,
        params: Params | None = None,
        is_repeatable: bool | None = None,
    ) -> Any:
        """Calls any route of the API, and gives its parsed reply or None. `path` must be percent-encoded.

        A request that may have had its effect is sent again only if it is repeatable, as by default all but a POST are.
        """
        method = method.upper()
        if is_repeatable is None:
            is_repeatable = method != "POST"
        return await self._api.call(method, path, json, params=params, is_repeatable=is_repeatable)

    async def events(self, path: str, *, json: object) -> AsyncGenerator[Any, None]:
        """Posts to a route that answers with a line of JSON for each event, such as `/templates/pull`, and yields them.

        Once the request may have arrived it is not sent again, and a lost connection raises `Unavailable`.
        """
        async with contextlib.AsyncExitStack() as stack:

            async def attempt() -> Reply:
                return await stack.enter_async_context(self._api.send("POST", path, json, None))

            reply = await self._api.repeat(attempt, is_repeatable=False)
            try:
                async for event in reply.lines():
                    yield event
            except Interrupted as error:
                raise giving_up(error, "the events were cut short") from error
