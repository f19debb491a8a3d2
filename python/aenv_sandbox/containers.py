"""Starting a sandbox for a caller that was written for `docker run`."""

from typing import Any

from .client import Client
from .errors import NotFound, RequestError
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
