"""Single HTTP requests, with every failure sorted into those that may pass and those that are final."""

import asyncio
import contextlib
import json
import re
import urllib.request
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from yarl import URL

from .errors import AenvError, NotFound, PlatformError, RequestError, SandboxLost, Unavailable, UnknownUser
from .login import is_loopback

# After this many seconds without a byte, a connection counts as lost.
SILENCE = 90
CONNECT_TIMEOUT = 10.0
# A guest writes the replies of its agent, so none is taken into memory without a bound.
MAX_ERROR_SIZE = 1 << 20
# With these, a later attempt may succeed.
PASSING_STATUSES = (408, 429, 502, 503, 504)

Body = bytes | AsyncIterable[bytes]
Params = Mapping[str, str | int | None]


class Interrupted(Exception):
    """A failure on the way to the server or the guest, after which another attempt may get through."""

    def __init__(
        self, message: str, *, code: str | None = None, status: int | None = None, may_have_arrived: bool = True
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.may_have_arrived = may_have_arrived


class Reply:
    """A successful reply whose body has yet to be read."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.headers: Mapping[str, str] = response.headers

    async def next_chunk(self, patience: float | None = SILENCE) -> bytes:
        """The next piece of the body, which is empty after the last. A body that is cut short is an error."""
        async with _interruptions(patience):
            return await self._response.content.readany()

    async def lines(self) -> AsyncIterator[Any]:
        """Each line of the body, parsed. The work that they report may be silent for any time."""
        unread = b""
        while chunk := await self.next_chunk(patience=None):
            *lines, unread = (unread + chunk).split(b"\n")
            for line in filter(bytes.strip, lines):
                yield _parse(line)

    async def read(self, limit: int | None = None) -> bytes:
        """The body, or its beginning once that is over `limit`."""
        body = bytearray()
        while (limit is None or len(body) <= limit) and (chunk := await self.next_chunk()):
            body += chunk
        return bytes(body)

    async def json(self) -> Any:
        """The parsed body, or None if it is empty."""
        body = await self.read()
        return _parse(body) if body else None


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise PlatformError("the reply is not JSON; check that the URL names an aenv server") from None


class Transport:
    """The connections to one server. They belong to the event loop that makes the first request."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._base = URL(url)
        is_direct = is_loopback(url) or urllib.request.proxy_bypass(self._base.host or "")
        self._proxy = None if is_direct else urllib.request.getproxies().get(self._base.scheme)
        self._session: aiohttp.ClientSession | None = None
        self._is_closed = False

    async def aclose(self) -> None:
        self._is_closed = True
        if self._session:
            await self._session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        if self._is_closed:
            raise RequestError("the client is closed; make a new one")
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Each running command holds a connection, so with a limit its input or its kill could wait for ever.
                connector=aiohttp.TCPConnector(limit=0),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=["Accept-Encoding"],
                auto_decompress=False,
                proxy=self._proxy,
            )
        return self._session

    @contextlib.asynccontextmanager
    async def send(
        self,
        method: str,
        path: str,
        *,
        headers: Mapping[str, str],
        params: Params | None = None,
        body: Body | None = None,
        patience: float = SILENCE,
    ) -> AsyncIterator[Reply]:
        """Makes one attempt. The reply must begin within `patience` seconds of the last piece of the request."""
        if not re.fullmatch(r"/[!-~]*", path):
            raise RequestError(f"{path!r} is not a route; begin it with a slash, and percent-encode it")
        session = self._open_session()
        query = urlencode({name: value for name, value in (params or {}).items() if value is not None})
        url = URL(f"{str(self._base).rstrip('/')}{path}{'?' if query else ''}{query}", encoded=True)
        watchdog = _Watchdog(patience)
        data = watchdog.fed_by(body) if isinstance(body, AsyncIterable) else body
        async with _interruptions(patience) as watchdog.timeout:
            try:
                # A redirect would carry the key to wherever it points.
                response = await session.request(method, url, headers=headers, data=data, allow_redirects=False)
            finally:
                watchdog.timeout = None
        try:
            reply = Reply(response)
            if not 200 <= response.status < 300:
                raise _refusal(response.status, response.headers, await reply.read(MAX_ERROR_SIZE))
            yield reply
        finally:
            response.release()


class _Watchdog:
    """Puts a timeout off for as long as a request's body is being taken."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.timeout: asyncio.Timeout | None = None

    async def fed_by(self, body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        async for chunk in body:
            if self.timeout and not self.timeout.expired():
                self.timeout.reschedule(asyncio.get_running_loop().time() + self._patience)
            yield chunk


@contextlib.asynccontextmanager
async def _interruptions(patience: float | None) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(patience) as timeout:
            yield timeout
    except aiohttp.ClientSSLError as error:
        raise Unavailable(f"{error}; check the URL, or name the authority's certificate in SSL_CERT_FILE") from error
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        advice = "start the server with `aenv serve`, or name another in AENV_URL"
        raise Interrupted(f"{error}; {advice}", may_have_arrived=False) from error
    except TimeoutError as error:
        raise Interrupted(f"nothing arrived from the server for {patience} s") from error
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise Interrupted(f"the connection to the server was lost: {error}") from error


def segment(name: str) -> str:
    """A name or an ID as one segment of a path, whatever it contains."""
    if name in ("", ".", ".."):
        raise RequestError(f"{name!r} is not an ID or a name")
    return quote(name, safe="")


def _refusal(status: int, headers: Mapping[str, str], body: bytes) -> Exception:
    try:
        details = json.loads(body)
        message = str(details["message"])
    except (ValueError, TypeError, KeyError, RecursionError):
        details = {}
        message = f"the server answered {status}; check that the URL names an aenv server"
        # It may be a proxy's page, which says nothing about the request or the sandbox.
        if status not in PASSING_STATUSES:
            return PlatformError(message, status=status)
    # Connect RPC's errors have a name as their code, and all others repeat the status there.
    if isinstance(details.get("code"), str):
        return agent_error(details["code"], message)
    code = str(details["error_code"]) if details.get("error_code") else None
    if status in PASSING_STATUSES:
        had_no_effect = status == 429 or headers.get("Should-Retry") == "true"
        return Interrupted(message, code=code, status=status, may_have_arrived=not had_no_effect)
    if status == 404 and code and code.startswith("sandbox_"):
        return SandboxLost(message, code=code, status=status)
    return _final_error(message, code, status)


# The statuses that the agent's plain routes give for the same causes.
_AGENT_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "unimplemented": 501,
    "resource_exhausted": 507,
}


# ENXIO and ELOOP, which the agent calls internal. They mean that a command has left a socket, or a loop of links.
_ERRNOS_OF_THE_GUEST = (6, 40)


def agent_error(code: str, message: str) -> Exception:
    """The exception for an error of Connect RPC."""
    if code == "unavailable":
        return Interrupted(message, code=code)
    return _final_error(message, code, _AGENT_STATUSES.get(code, 500))


def _final_error(message: str, code: str | None, status: int) -> AenvError:
    if status == 404:
        return NotFound(message, code=code, status=status)
    if status == 401 and ("/etc/passwd" in message or "/etc/group" in message):
        return UnknownUser(message, code=code, status=status)
    # With 507 the guest's own disk or memory is full, as its commands have left it.
    refusal = RequestError(message, code=code, status=status)
    if status < 500 or status in (501, 507) or refusal.errno in _ERRNOS_OF_THE_GUEST:
        return refusal
    return PlatformError(message, code=code, status=status)
