"""Starting projects, so that episodes which begin together share one build, and if they ask, one start-up.

A snapshot serves only the process that took it. Tags move, and templates are built again, with no change to any file of
the project, so a snapshot that outlived its job could give the next job an old environment.
"""

import asyncio
import atexit
import contextlib
import hashlib
import json
import os
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from weakref import WeakValueDictionary

from ..api import logger
from ..client import Client
from ..errors import AenvError, NotFound, PlatformError, RequestError, Unavailable
from ..sandbox import Sandbox
from . import program
from .fingerprint import fingerprint
from .project import Project

# How many seconds a sandbox that is kept for a person to look at stays paused.
RETENTION = 24 * 3600
# The causes for which a snapshot that exists cannot be started.
UNUSABLE = ("snapshot_damaged", "snapshot_unloadable", "snapshot_not_stored", "sandbox_guest_crashed")
DELETIONS_AT_ONCE = 200
DELETION_TIMEOUT = 120

Labels = Mapping[str, str]
Policy = Mapping[str, Any]


@dataclass(frozen=True)
class SetUp:
    """What is done to a project that has just started, before its snapshot is taken."""

    run: Callable[[Sandbox], Awaitable[None]]
    # All that `run` depends on besides the project's files, as a value of JSON.
    inputs: object


@dataclass(frozen=True)
class _Snapshot:
    id: str
    # The URL and the key with which to delete it.
    login: tuple[tuple[str, str], ...]


# A lock lasts only while it is held or awaited, so none is ever used from a second event loop.
_locks: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()
_built: set[str] = set()
_snapshots: dict[str, _Snapshot] = {}
# A forked process would otherwise delete its parent's snapshots when it exits.
os.register_at_fork(after_in_child=_snapshots.clear)


def with_endpoints(policy: Policy, names: Sequence[str]) -> Policy:
    """The policy, with the operator's endpoints of these names open too."""
    if not names:
        return policy
    return {**policy, "allowOut": [*policy.get("allowOut", ()), *(f"endpoint:{name}" for name in names)]}


async def build(client: Client, project: Project) -> None:
    """Leaves the project's images in the server's cache, unless this process has done that."""
    key = _key(client, project, await project.read())
    async with _lock(key):
        if key in _built:
            return
        request = await project.prepare(client)
        for plan in request["builds"].values():
            plan["force"] |= project.rebuilds
        async with contextlib.aclosing(client.events("/compose/build", json=request)) as events:
            async for event in events:
                if event["event"] == "log":
                    logger.info("%s", event["message"])
                elif event["event"] == "failed":
                    raise _failure(event["error"])
                elif event["event"] == "done":
                    _built.add(key)
                    return
        raise Unavailable("the server's reply ended before the project was built")


async def start(client: Client, project: Project, *, metadata: Labels, network: Policy | None = None) -> Sandbox:
    """Returns once every service is healthy. The policy is in force before any of them runs."""
    await build(client, project)
    # The server goes through the steps again, so it runs any whose files have changed since the build.
    request = await project.prepare(client)
    for plan in request["builds"].values():
        plan["force"] = False
    request |= {"metadata": dict(metadata), "network": dict(network or {})}
    return await client.create_with("/sandboxes-compose", request)


async def start_from_snapshot(
    client: Client, project: Project, set_up: SetUp, *, metadata: Labels, network: Policy | None = None
) -> Sandbox:
    """Like `start` and then `set_up`, but only the first of all equal calls does that. The others copy its result."""
    document = await project.read()
    files = await asyncio.to_thread(fingerprint, project.directory, document)
    # The policy counts, since the services may have made use of it while they started.
    key = _key(client, project, document, files, dict(network or {}), set_up.inputs)
    while True:
        async with _lock(key):
            snapshot = _snapshots.get(key)
            if snapshot is None:
                sandbox = await start(client, project, metadata=metadata, network=network)
                try:
                    await set_up.run(sandbox)
                    _snapshots[key] = _Snapshot(await sandbox.snapshot(), tuple(program.login(client).items()))
                except BaseException:
                    await sandbox.__aexit__()
                    raise
                return sandbox
        try:
            return await client.create(snapshot.id, metadata=metadata, network=network)
        except AenvError as error:
            if not isinstance(error, NotFound) and error.code not in UNUSABLE:
                raise
            logger.warning("cannot use snapshot %s, so the project starts afresh: %s", snapshot.id, error)
            if _snapshots.get(key) is snapshot:
                del _snapshots[key]
                with contextlib.suppress(PlatformError):
                    await client.delete_snapshot(snapshot.id)


async def keep(client: Client, sandbox: Sandbox) -> None:
    """Pauses a sandbox that its episode is done with. The server deletes it after a day."""
    retention = {"pausedRetentionSeconds": RETENTION}
    await client.request("PUT", f"/sandboxes/{sandbox.id}/paused-retention", json=retention)
    await sandbox.pause()


def _failure(error: Mapping[str, Any]) -> AenvError:
    status = error["code"]
    is_the_projects = status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS
    return (RequestError if is_the_projects else PlatformError)(error["message"], status=status)


def _key(client: Client, project: Project, *parts: object) -> str:
    text = json.dumps([client.url, project.cpus, project.memory_mib, project.rebuilds, *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _lock(key: str) -> asyncio.Lock:
    return _locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock())


@atexit.register
def _delete_snapshots() -> None:
    """Uses the program, since the client needs threads to look names up, and Python starts none while it exits."""
    by_login = defaultdict(list)
    for snapshot in _snapshots.values():
        by_login[snapshot.login].append(snapshot.id)
    for login, ids in by_login.items():
        for first in range(0, len(ids), DELETIONS_AT_ONCE):
            command = [program.find(), "snapshot", "delete", *ids[first : first + DELETIONS_AT_ONCE]]
            variables = {**os.environ, **dict(login)}
            try:
                subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, timeout=DELETION_TIMEOUT, check=True)
            except subprocess.SubprocessError:
                logger.warning("some snapshots of environments are left; `aenv snapshot list` shows them")
