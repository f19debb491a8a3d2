"""The sandbox of one sample, which all of its services share."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..api import logger
from ..client import Client
from ..command import Result
from ..errors import NETWORK_IN_DOUBT, AenvError, PlatformError, ResultUnknown
from ..projects import keep
from ..sandbox import Sandbox


class SandboxFailedError(RuntimeError):
    """The platform failed the sample, which must therefore not be scored.

    This is no `SandboxUnavailableError`, since Inspect tells the model of those and lets the sample go on.
    """


class Sample:
    def __init__(self, client: Client, sandbox: Sandbox, *, has_network: bool) -> None:
        self.client = client
        self.sandbox = sandbox
        self._has_network = has_network
        self._fault: AenvError | None = None

    @property
    def has_failed(self) -> bool:
        return self._fault is not None

    async def run(
        self,
        words: Sequence[str],
        *,
        service: str,
        user: str | None,
        stdin: bytes,
        max_output: int,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: int | None = None,
    ) -> Result:
        """After one failure of the platform every call fails, since a solver may have caught the first."""
        self.check()
        try:
            result = await self.sandbox.run(
                words, cwd=cwd, env=env, user=user, stdin=stdin, timeout=timeout, service=service, max_output=max_output
            )
        except PlatformError as error:
            self._fail(error)
        finally:
            # Also if the command has timed out or was cancelled, since the outage may be why.
            if self.sandbox.interruptions and self._has_network:
                self._fault = self._fault or ResultUnknown(NETWORK_IN_DOUBT)
        self.check()
        return result

    def check(self) -> None:
        if self._fault:
            self._fail(self._fault)

    async def end(self, *, keeps_sandbox: bool = False) -> None:
        async with self.client:
            try:
                await (keep(self.client, self.sandbox) if keeps_sandbox else self.sandbox.delete())
            except AenvError as error:
                # The sample has all that it needs of the sandbox by now, so this does not spoil it.
                logger.warning("sandbox %s is left to its timeout: %s", self.sandbox.id, error)

    def _fail(self, error: AenvError) -> NoReturn:
        self._fault = self._fault or error
        cause = self._fault.code or type(self._fault).__name__
        raise SandboxFailedError(f"aenv failed this sample ({cause}): {self._fault}") from self._fault
