"""A job that can be killed, and goes on from its last checkpoint when it is run again.

Usage: python examples/preempted.py
"""

import asyncio
import uuid

from aenv_sandbox import Client, Sandbox

JOB = {"job": "preempted"}
EPISODES = 2
STEPS = 3


async def checkpoints(client: Client) -> list[str]:
    """The job's checkpoints, the newest first. Each name begins with its step."""
    return [
        entry["name"]
        for entry in await client.checkpoints.list()
        if entry["metadata"] == JOB
    ]


async def begin(client: Client) -> tuple[list[Sandbox], int]:
    """Gives the job's sandboxes, and how many steps they have taken."""
    saved = await checkpoints(client)
    restored = await client.checkpoints.restore(saved[0]) if saved else {}
    # Any others were started after that checkpoint, and the next one must not take them in.
    for entry in await client.list(JOB):
        if entry["sandboxID"] not in restored:
            await (await client.connect(entry["sandboxID"])).delete()
    if saved:
        return list(restored.values()), int(saved[0].partition("-")[0])
    return [await client.create("base", metadata=JOB) for _ in range(EPISODES)], 0


async def main() -> None:
    async with Client() as client:
        sandboxes, steps_taken = await begin(client)
        for step in range(steps_taken + 1, STEPS + 1):
            await asyncio.gather(
                *(sandbox.run(f"echo {step} >>steps") for sandbox in sandboxes)
            )
            print(f"took step {step}", flush=True)
            # The server finishes a checkpoint whose client was killed, so the step's number alone may be taken.
            name = f"{step}-{uuid.uuid4()}"
            await client.checkpoints.create(name, JOB)
            await client.checkpoints.wait_until_stored(name)

        for sandbox in sandboxes:
            print("steps:", *(await sandbox.read_file("steps")).decode().split())
            await sandbox.delete()
        for name in await checkpoints(client):
            await client.checkpoints.delete(name)


if __name__ == "__main__":
    asyncio.run(main())
