"""Starting a sandbox and its commands for a caller that was written for Docker."""

from collections.abc import Sequence
from typing import Any

from .client import Client
from .command import Result
from .errors import NETWORK_IN_DOUBT, CommandTimeout, NotFound, RequestError, ResultUnknown
from .sandbox import Sandbox


def with_registry(image: str) -> str:
    """The image's whole name by Docker's rules, under which one that names no registry is Docker Hub's."""
    first, slash, _ = image.partition("/")
    if not slash:
        return f"docker.io/library/{image}"
    names_registry = "." in first or ":" in first or first == "localhost"
    return image if names_registry else f"docker.io/{image}"


async def create(client: Client, image: str, **options: Any) -> Sandbox:
    """Starts the template or snapshot of that name, or else the image. The options are those of `Client.create`."""
    try:
        return await client.create(image, **options)
    except NotFound:
        if with_registry(image) == image:
            raise
        return await client.create(with_registry(image), **options)


async def make_workdir(sandbox: Sandbox, path: str) -> None:
    """Makes the directory if it is missing, and as root, like Docker."""
    result = await sandbox.run(["mkdir", "-p", "--", path], user=0, cwd="/")
    if result.exit_code != 0:
        raise RequestError(f"cannot make the working directory: {result.stderr.decode(errors='replace').strip()}")


async def run(sandbox: Sandbox, command: str | Sequence[str], **options: Any) -> Result:
    """Like `Sandbox.run`, but an outage voids the result if the sandbox has a network."""
    earlier = sandbox.interruptions
    try:
        result = await sandbox.run(command, **options)
    except CommandTimeout:
        await _check_network(sandbox, earlier)
        raise
    await _check_network(sandbox, earlier)
    return result


async def _check_network(sandbox: Sandbox, earlier_interruptions: int) -> None:
    if sandbox.interruptions == earlier_interruptions:
        return
    policy = (await sandbox.info()).get("network") or {}
    if policy.get("allowOut") or "0.0.0.0/0" not in policy.get("denyOut", ()):
        raise ResultUnknown(NETWORK_IN_DOUBT)
