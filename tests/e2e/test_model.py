"""A seeded random life of many sandboxes, against a model of their memory and files."""

import hashlib
from dataclasses import dataclass, field

import pytest
from e2b import Sandbox

from harness import LONG, PATIENCE, SLOWNESS, seeded
from harness.guest import background, create, run

# A round leaves one more sandbox running, and the lab's one CPU has to keep them all going.
ROUNDS = (15 if SLOWNESS == 1 else 4) if LONG else 2
MOVES = ["write"] * 4 + ["pause", "resume", "snapshot", "fork", "rollback", "start", "delete", "forget"]
FILES = [f"{directory}/model-{number}" for directory in ("/dev/shm", "/var/tmp") for number in range(3)]
# Each file reaches the disk before its checksum is noted in memory, so a disk older than the memory shows.
WRITER = """mkdir /var/tmp/heavy && cd /var/tmp/heavy && head -c 2M /dev/urandom >/dev/shm/source
until [ -e /dev/shm/enough ]; do
    ((++n)); cat - /dev/shm/source <<<$n | tee $n | md5sum >/dev/shm/sum; sync $n
    sed s/-/$n/ /dev/shm/sum >>/dev/shm/sums
done; touch /dev/shm/stopped"""
FORGET_CACHES = "sync; echo 3 >/proc/sys/vm/drop_caches"


@dataclass
class Modelled:
    sandbox: Sandbox
    digests: dict = field(default_factory=dict)
    paused: bool = False

    def wake(self):
        if self.paused:
            self.sandbox.connect(timeout=20 * PATIENCE)
            self.paused = False

    def write(self, dice):
        self.wake()
        path = dice.choice(FILES)
        size = dice.choice([1, 5000, 300_000])
        data = bytes(size) if dice.random() < 0.2 else dice.randbytes(size)
        self.sandbox.files.write(path, data)
        self.digests[path] = hashlib.md5(data).hexdigest()

    def check(self):
        self.wake()
        listing = run(self.sandbox, f"{FORGET_CACHES}; md5sum {' '.join(FILES)} 2>/dev/null; true", user="root")
        assert {path: digest for digest, path in map(str.split, listing.splitlines())} == self.digests


def deal(dice, is_possible):
    """Yields all of the moves in each round. One that is not yet possible waits for the others."""
    for _ in range(ROUNDS):
        deck = dice.sample(MOVES, len(MOVES))
        while deck:
            move = next(filter(is_possible, deck))
            deck.remove(move)
            yield move


@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.parametrize("life", range(3 if LONG else 1))
def test_a_random_life_matches_the_model(server, life):
    dice = seeded(f"life {life}")
    living = [Modelled(create())]
    snapshots = {living[0].sandbox.create_snapshot().snapshot_id: {}}
    # So that a rollback has something to undo from the start.
    living[0].write(dice)

    def is_possible(move):
        return {"delete": len(living) > 1, "forget": len(snapshots) > 1}.get(move, True)

    for move in deal(dice, is_possible):
        print(move)
        one = dice.choice(living)
        route = f"/sandboxes/{one.sandbox.sandbox_id}"
        earlier = dice.choice(list(snapshots))
        if move == "write":
            one.write(dice)
        elif move == "pause":
            server.api("POST", f"{route}/pause", 409 if one.paused else 204)
            one.paused = True
        elif move == "resume":
            one.check()
        elif move == "snapshot":
            snapshots[server.api("POST", f"{route}/snapshots", 201).json()["snapshotID"]] = dict(one.digests)
        elif move == "fork":
            children = server.api("POST", f"{route}/fork", 201, json={"count": 1, "timeout": 20 * PATIENCE}).json()
            living += [
                Modelled(Sandbox.connect(child["sandbox"]["sandboxID"]), dict(one.digests)) for child in children
            ]
        elif move == "rollback":
            server.api("POST", f"{route}/rollback", 200, json={"snapshotID": earlier})
            one.sandbox.set_timeout(20 * PATIENCE)
            one.digests, one.paused = dict(snapshots[earlier]), False
            one.check()
        elif move == "start":
            living.append(Modelled(create(earlier), dict(snapshots[earlier])))
        elif move == "delete":
            living.remove(one)
            assert one.sandbox.kill()
        elif move == "forget":
            del snapshots[earlier]
            server.api("DELETE", f"/templates/{earlier}", 204)
        assert one not in living or server.state(one.sandbox.sandbox_id) == ("paused" if one.paused else "running")

    for one in living:
        one.check()
    for taken, digests in snapshots.items():
        Modelled(create(taken), digests).check()
        server.api("DELETE", f"/templates/{taken}", 204)


@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.long
def test_a_snapshot_under_heavy_writing_has_disk_and_memory_of_one_moment(server, sandbox):
    background(sandbox, WRITER, user="root").disconnect()
    for _ in range(2):
        run(
            sandbox,
            "n=$(cat /dev/shm/sums | wc -l); until (($(cat /dev/shm/sums | wc -l) > n + 1)); do sleep 0.1; done",
        )
        taken = sandbox.create_snapshot().snapshot_id
    clone = create(taken)
    for writing in (sandbox, clone):
        run(writing, "touch /dev/shm/enough; until [ -e /dev/shm/stopped ]; do sleep 0.1; done")
        run(writing, f"{FORGET_CACHES}; cd /var/tmp/heavy && md5sum --quiet -c /dev/shm/sums", user="root")
    # Nothing may write while the filesystem is frozen, and e2fsck would try to, to learn how it is mounted.
    check = "EXT2FS_PRETEND_RO_MOUNT=1 BLKID_FILE=/dev/null e2fsck -fn $(findmnt -no SOURCE /)"
    fsck = f"e2fsck -V; fsfreeze -f /; {check}; status=$?; fsfreeze -u /; exit $status"
    run(clone, fsck, user="root")
