"""Files and trees on their way into and out of a guest. A transfer that is cut begins again."""

import asyncio
import io
import os
import posixpath
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from . import archive
from .agent import Agent
from .errors import NotFound, RequestError, ResultUnknown, TooLarge
from .retry import giving_up
from .transport import MAX_ERROR_SIZE, Interrupted, Params

CHUNK_SIZE = 1 << 20
# The agent also cuts a reply when a file vanishes under it, which no wait may cure.
MOST_CUT_REPLIES = 5


async def read_file(agent: Agent, path: str, max_bytes: int) -> bytes:
    content = io.BytesIO()
    await _receive(agent, "/files", {"path": path}, content, max_bytes)
    return content.getvalue()


async def write_file(agent: Agent, path: str, content: bytes) -> None:
    async def attempt(content: bytes) -> None:
        params = {"path": path, "username": agent.user}
        body = content if len(content) <= CHUNK_SIZE else _slices(content)
        async with agent.send("POST", "/files", params=params, body=body) as reply:
            await reply.read(MAX_ERROR_SIZE)

    # An attempt that is cut removes the file if it made it, and may learn of the cut only after the next attempt has
    # succeeded. So the file is made by a request that has no body to be cut.
    await agent.repeat(lambda: attempt(b""))
    if content:
        await agent.repeat(lambda: attempt(content))


async def upload(agent: Agent, source: Path, target: str) -> None:
    directory, name = (target, ".") if source.is_dir() else posixpath.split(target)
    if not target or (name in ("", ".", "..") and not source.is_dir()):
        raise RequestError(f"{target!r} does not name the copy; give its whole path")
    params = {"path": directory or ".", "username": agent.user, "directories": "keep"}
    with tempfile.TemporaryFile() as tar:
        await asyncio.to_thread(archive.pack, source, name, tar)
        headers = {"Content-Type": "application/x-tar", **await agent.reserve()}

        async def attempt() -> None:
            async with agent.send("PUT", "/archive", headers=headers, params=params, body=_chunks(tar)):
                pass

        try:
            await agent.repeat(attempt)
        except NotFound as error:
            if error.errno is not None:
                raise
            raise ResultUnknown(f"the upload is incomplete: {error}") from error


async def download(agent: Agent, source: str, target: Path, max_bytes: int) -> list[str]:
    if not source:
        raise RequestError("the download names no path")
    with tempfile.TemporaryFile() as tar:
        await _receive(agent, "/archive", {"path": source, "name": archive.TOP}, tar, max_bytes)
        tar.seek(0)
        return await asyncio.to_thread(archive.unpack, tar, target, max_bytes)


async def _receive(agent: Agent, route: str, params: Params, file: IO[bytes], max_bytes: int) -> None:
    cut_replies = 0

    async def attempt() -> None:
        nonlocal cut_replies
        file.seek(0)
        file.truncate()
        async with agent.send("GET", route, params={**params, "username": agent.user}) as reply:
            try:
                while chunk := await reply.next_chunk():
                    if file.tell() + len(chunk) > max_bytes:
                        raise TooLarge(f"{params['path']} is over {max_bytes} bytes; raise max_bytes")
                    # Only a file on disk can block.
                    if isinstance(file, io.BytesIO):
                        file.write(chunk)
                    else:
                        await asyncio.to_thread(file.write, chunk)
            except Interrupted as error:
                cut_replies += 1
                if cut_replies < MOST_CUT_REPLIES:
                    raise
                reason = f"the transfer was cut {cut_replies} times, as it is when files shrink or vanish meanwhile"
                raise giving_up(error, reason) from error

    await agent.repeat(attempt)


async def _slices(content: bytes) -> AsyncIterator[bytes]:
    for offset in range(0, len(content), CHUNK_SIZE):
        yield content[offset : offset + CHUNK_SIZE]


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    """Reads by position, since an attempt that was cut may still be reading when the next begins."""
    offset = 0
    while chunk := await asyncio.to_thread(os.pread, file.fileno(), CHUNK_SIZE, offset):
        offset += len(chunk)
        yield chunk
