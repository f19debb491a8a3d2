"""The `aenv` program, which is the only reader of Dockerfiles and Compose files."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence

from ..api import logger
from ..client import Client
from ..errors import PlatformError, RequestError, Unavailable

# Its exit codes for a fault in what it was given, for wrong usage, and for a server that is out of reach.
REFUSED = 1
MISUSED = 2
UNREACHABLE = 125


def find() -> str:
    path = shutil.which("aenv")
    if path is None:
        raise RequestError("the program `aenv`, which reads Dockerfiles and Compose files, is not on PATH; install it")
    return path


def login(client: Client) -> dict[str, str]:
    """The variables that point it at the client's server."""
    return {"AENV_URL": client.url, "AENV_API_KEY": client.api_key}


async def run(arguments: Sequence[str], variables: Mapping[str, str]) -> bytes:
    """Gives its output. Cancelling the call kills it."""
    process = await asyncio.create_subprocess_exec(
        find(),
        *arguments,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env={**os.environ, **variables},
    )
    try:
        stdout, stderr = await process.communicate()
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        raise
    message = stderr.decode(errors="replace").strip()
    if process.returncode == 0:
        if message:
            logger.info("%s", message)
        return stdout
    if process.returncode == REFUSED:
        raise RequestError(message.removeprefix("error: "))
    if process.returncode == MISUSED:
        raise RequestError(f"{find()} is too old for this package, so upgrade it. It said: {message}")
    if process.returncode == UNREACHABLE:
        raise Unavailable(message.removeprefix("error: "))
    raise PlatformError(f"`aenv` ended with status {process.returncode}: {message}")
