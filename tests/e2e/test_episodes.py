"""Episodes through the package while a cluster's parts are killed: each is right, or marked as the platform's."""

import asyncio
import collections
import hashlib
import itertools

import pytest
from aenv_sandbox import Client, CommandTimeout, OutputLost, PlatformError, SandboxLost, SandboxPaused

from harness import PATIENCE, seeded, wait_for
from harness.faults import ERRORS, KILLS, SLOW_FAULTS, Faults, small_cluster

pytestmark = [pytest.mark.host_only, pytest.mark.expects_errors(*ERRORS)]

# Each step leaves a line in `steps`, so the grader sees one that ran twice or not at all. The output comes in bursts
# with gaps between them, in which a fault finds the command running.
WORK = """
echo work >>steps
cat >input
for burst in 1 2 3; do cat input; echo $burst >&2; sleep 0.4; done
exit 3
"""
HANG = "echo hang >>steps; echo begun; sleep 7002"
GRADER = """#!/bin/sh
echo grade >>steps
mkdir verdict
cp steps verdict/
[ "$(cat answer)" = "$(sha256sum <input)" ] && echo 1 >verdict/reward || echo 0 >verdict/reward
"""
# What a fault may make of a sandbox. Its guest is never blamed.
LOSSES = {"sandbox_hypervisor_ended", "sandbox_node_lost", "sandbox_failed", "sandbox_start_failed"}


@pytest.fixture(scope="module")
def cluster(supervise):
    with small_cluster(supervise) as cluster:
        yield cluster


async def episode(client, number, directory):
    """Plays one episode, checks all that it sees on the way, and gives the reward and whether a stream was cut."""
    dice = seeded(f"episode {number}")
    is_right = dice.random() < 0.5
    data = dice.randbytes(dice.choice([100, 50_000, 600_000]))
    twist = dice.choice(["none", "pause", "fork", "hang"])
    steps = ["work", "answer", "grade"]

    async with await client.create("base", metadata={"episode": str(number)}) as sandbox:
        work = await sandbox.run(WORK, stdin=data)
        assert (work.exit_code, work.stderr, work.stdout == 3 * data) == (3, b"1\n2\n3\n", True)

        if twist == "pause":
            await sandbox.pause()
            await sandbox.resume()
        elif twist == "fork":
            [sandbox] = await sandbox.fork()
        elif twist == "hang":
            with pytest.raises(CommandTimeout) as timeout:
                await sandbox.run(HANG, timeout=2)
            # A guest that waits for the store can use up the time before its first line.
            assert b"begun\n".startswith(timeout.value.stdout)

        async with sandbox:
            digest = hashlib.sha256(work.stdout[: len(data) - (not is_right)]).hexdigest()
            await sandbox.write_file("draft", f"{digest}  -\n")
            assert (await sandbox.run("echo answer >>steps; mv draft answer")).exit_code == 0
            await sandbox.upload(directory / "tests", "tests")
            assert (await sandbox.run(["sh", "tests/grade"])).exit_code == 0
            await sandbox.download("verdict", verdict := directory / str(number))

    taken = (verdict / "steps").read_text().split()
    if twist == "hang" and (timeout.value.stdout or "hang" in taken):
        steps.insert(1, "hang")
    reward = int((verdict / "reward").read_text())
    assert (reward, taken) == (is_right, steps)
    return reward, work.was_interrupted


def is_excused(error):
    """Each outage is far shorter than the client's wait, so none may make it give up or lose output."""
    if isinstance(error, SandboxLost):
        return error.code in LOSSES
    return not isinstance(error, OutputLost | SandboxPaused) and "gave up after" not in str(error)


async def play(cluster, faults, count, at_once, directory):
    """Plays `count` episodes, and more until every kind of fault has struck and one is graded. Counts them."""
    (directory / "tests").mkdir()
    (directory / "tests/grade").write_text(GRADER)
    outcomes = collections.Counter()

    def is_needed(number):
        return number < count or not faults.has_dealt_all or not outcomes["graded"]

    numbers = itertools.takewhile(is_needed, itertools.count())

    async def worker(client):
        for number in numbers:
            outcomes["episodes"] += 1
            try:
                reward, was_interrupted = await episode(client, number, directory)
            except PlatformError as error:
                print(f"episode {number}: {error!r}")
                outcomes[f"{type(error).__name__} {error.code}"] += 1
                if not is_excused(error):
                    raise
            else:
                outcomes.update({"graded": 1, f"reward {reward}": 1, "graded after a cut stream": was_interrupted})

    def leftovers():
        # A sandbox that a repeated start had made twice would stay. Only a fork whose reply was lost may leave one.
        return [entry for entry in gateway.json("list") if "parentID" not in entry]

    gateway = cluster.gateways[0]
    # With this lease no leftover goes unnoticed by reaching its deadline.
    async with Client(gateway.url, gateway.key, wait=PATIENCE, lease=86400) as client:
        with faults:
            async with asyncio.TaskGroup() as workers:
                for _ in range(at_once):
                    workers.create_task(worker(client))
        print(f"faults: {dict(faults.counts)}\noutcomes: {dict(outcomes)}")
        await asyncio.to_thread(wait_for, lambda: not leftovers(), "the deletes that an outage has held up")
    gateway.kill_sandboxes()
    return outcomes


def test_every_reward_is_right_or_marked_as_the_platforms(cluster, tmp_path):
    """Each episode makes the checks itself."""
    asyncio.run(play(cluster, Faults(cluster, period=1.2), 6, 3, tmp_path))


@pytest.mark.long
@pytest.mark.timeout(20 * PATIENCE)
def test_300_episodes(cluster, tmp_path):
    faults = Faults(cluster, period=4, kinds=KILLS + SLOW_FAULTS)
    outcomes = asyncio.run(play(cluster, faults, 300, 5, tmp_path))
    # To give up on every episode that meets a fault would pass the other checks.
    assert outcomes["graded after a cut stream"] >= 10
    assert outcomes["SandboxLost sandbox_hypervisor_ended"] > 0
    assert outcomes["SandboxLost sandbox_node_lost"] > 0
