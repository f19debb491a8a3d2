"""Checkpoints: many sandboxes that are saved all or none, and brought back under their own IDs."""

import asyncio
import builtins
import contextlib
import uuid
from collections.abc import Mapping
from typing import Any

from .api import CHANGE_TIMEOUT, Api
from .errors import NotFound, PlatformError, RequestError
from .sandbox import Sandbox, lifetime, new_sandbox
from .transport import PASSING_STATUSES, Interrupted, segment

LOOKUPS_AT_ONCE = 32


class Checkpoints:
    """A client's `checkpoints`. Each checkpoint is given as the API describes it."""

    def __init__(self, api: Api) -> None:
        self._api = api

    async def create(self, name: str, metadata: Mapping[str, str]) -> dict[str, Any]:
        """Saves every sandbox whose metadata has all of these pairs, while they run on. `sandboxes` lists them."""
        request = {"name": name, "metadata": dict(metadata)}
        headers = {"Idempotency-Key": str(uuid.uuid4())}
        try:
            made, _ = await self._api.repeat(
                lambda: self._api.attempt("POST", "/checkpoints", request, headers=headers)
            )
        except RequestError as error:
            if error.code != "checkpoint_incomplete":
                raise
            # One of the sandboxes failed meanwhile.
            raise PlatformError(str(error), code=error.code, status=error.status) from None
        return dict(made)

    async def get(self, name: str) -> dict[str, Any]:
        return dict(await self._api.call("GET", f"/checkpoints/{segment(name)}"))

    async def wait_until_stored(self, name: str) -> None:
        """Returns once it would outlast the loss of a node, however long that takes. Raises if a node is lost first."""
        backoff = self._api.backoff()
        while (checkpoint := await self.get(name))["storage"] != "stored":
            if error := checkpoint.get("error"):
                raise PlatformError(f"checkpoint {name} is not in the store: {error}", code="checkpoint_not_stored")
            await backoff.sleep()

    async def list(self) -> builtins.list[dict[str, Any]]:
        """The newest comes first."""
        return await self._api.pages("/checkpoints", {})

    async def restore(self, name: str, *, timeout: float | None = None) -> dict[str, Sandbox]:
        """Brings each of its sandboxes back as it was, running or paused, and gives them by ID.

        `timeout` is as for `Client.create`. After an error some may be back, and the call can be made again.
        """
        # Renewals begin only when all are back, and the first must last until then.
        seconds = lifetime(self._api, timeout) + (CHANGE_TIMEOUT if timeout is None else 0)
        turns = asyncio.Semaphore(LOOKUPS_AT_ONCE)

        async def attempt() -> builtins.list[str]:
            entries, _ = await self._api.attempt("POST", f"/checkpoints/{segment(name)}/restore", {"timeout": seconds})
            _raise_failures(entries)
            return [entry["sandboxID"] for entry in entries]

        async def describe(sandbox_id: str) -> Any:
            async with turns:
                return await self._api.call("GET", f"/sandboxes/{segment(sandbox_id)}")

        descriptions = await asyncio.gather(*map(describe, await self._api.repeat(attempt)))
        return {each["sandboxID"]: new_sandbox(self._api, each, timeout) for each in descriptions}

    async def delete(self, name: str) -> None:
        """Deletes it, if it exists. Its sandboxes go on."""
        with contextlib.suppress(NotFound):
            await self._api.call("DELETE", f"/checkpoints/{segment(name)}")


def _raise_failures(entries: list[dict[str, Any]]) -> None:
    failed = [entry for entry in entries if "error" in entry]
    if not failed:
        return
    final = [entry for entry in failed if entry["error"]["code"] not in PASSING_STATUSES]
    example = (final or failed)[0]
    message = (
        f"{len(failed)} of {len(entries)} sandboxes were not restored, "
        f"such as {example['sandboxID']}: {example['error']['message']}"
    )
    kind = PlatformError if final else Interrupted
    raise kind(message, code="checkpoint_not_restored", status=example["error"]["code"])
