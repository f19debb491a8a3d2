"""From a list of images to graded groups of rollouts. docs/guides/training.md explains each step.

Usage: python examples/groups.py LIST, where each line of LIST names an image. It prints a line of JSON for each.
"""

import asyncio
import json
import sys
from pathlib import Path

from aenv_sandbox import (
    OFFLINE,
    AenvError,
    CannotStart,
    Client,
    CommandTimeout,
    PlatformError,
    Sandbox,
    SandboxLost,
)

GROUPS_AT_ONCE = 2
TRIES = 3
STEP_SECONDS = 60

# The task is to repair this function.
BROKEN = "add() { echo $(($1 - $2)); }\n"
GRADER = '. /tmp/add.sh && [ "$(add 2 3)" = 5 ] && [ "$(add 2 2)" = 4 ]'
# A model would write these.
ACTIONS = [
    "sed -i 's/ - / + /' /tmp/add.sh",
    "sed -i 's/ - / * /' /tmp/add.sh",
    "rm /tmp/add.sh",
    "echo 'add() { expr $1 + $2; }' >/tmp/add.sh",
]


async def prepare(client: Client, image: str) -> str:
    """Sets the task up once, and gives the snapshot from which its rollouts start."""
    async with await client.create(image) as sandbox:
        await sandbox.write_file("/tmp/add.sh", BROKEN)
        return await sandbox.snapshot()


async def play(sandbox: Sandbox, action: str) -> int:
    """Gives the reward. What the policy can cause earns a zero, or it would learn to escape its grade that way."""
    try:
        await sandbox.run(action, timeout=STEP_SECONDS)
        verdict = await sandbox.run(GRADER, timeout=STEP_SECONDS)
    except (CommandTimeout, CannotStart):
        return 0
    except SandboxLost as loss:
        if loss.is_from_guest:
            return 0
        raise
    return int(verdict.exit_code == 0)


async def rollout(client: Client, snapshot: str, action: str) -> int | None:
    """Begins again after a failure of the platform. None means that there is no reward, which is not a zero."""
    for _ in range(TRIES):
        try:
            sandbox = await client.create(
                snapshot, network=OFFLINE, metadata={"job": "groups"}
            )
            async with sandbox:
                return await play(sandbox, action)
        except PlatformError as error:
            print(f"a rollout was lost: {error}", file=sys.stderr)
    return None


async def group(client: Client, image: str) -> list[int | None]:
    snapshot = await prepare(client, image)
    try:
        return await asyncio.gather(
            *(rollout(client, snapshot, action) for action in ACTIONS)
        )
    finally:
        await client.delete_snapshot(snapshot)


async def main(images: list[str]) -> None:
    turns = asyncio.Semaphore(GROUPS_AT_ONCE)

    async def report(client: Client, image: str) -> None:
        async with turns:
            try:
                print(
                    json.dumps({"image": image, "rewards": await group(client, image)})
                )
            except AenvError as error:
                print(json.dumps({"image": image, "error": str(error)}))

    async with Client() as client:
        await asyncio.gather(*(report(client, image) for image in images))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    lines = Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines()
    # A second word on a line is the name that its image was given.
    entries = (line.partition("#")[0].split() for line in lines)
    asyncio.run(main(list(dict.fromkeys(words[-1] for words in entries if words))))
