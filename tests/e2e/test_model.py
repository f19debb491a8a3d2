"""A seeded random life of many sandboxes, against a model of their memory and files."""

import hashlib
import random
from dataclasses import dataclass, field

import pytest
from e2b import Sandbox

from harness import PATIENCE, SLOWNESS
from harness.guest import background, create, run

# A round leaves one more sandbox running, and the lab's one CPU has to keep them all going.
ROUNDS = 15 if SLOWNESS == 1 else 4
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

    def check(self):
        self.wake()
        listing = run(self.sandbox, f"{FORGET_CACHES}; md5sum {' '.join(FILES)} 2>/dev/null; true", user="root")
        assert {path: digest for digest, path in map(str.split, listing.splitlines())} == self.digests


@pytest.mark.timeout(20 * PATIENCE)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_a_random_life_matches_the_model(server, seed):
    dice, living, snapshots = random.Random(seed), [Modelled(create())], {}
    moves = ["write"] * 4 + ["pause", "resume", "snapshot", "fork", "rollback", "start", "delete", "forget"]
    # Dealt rather than drawn, so that every move is made.
    for move in (move for _ in range(ROUNDS) for move in dice.sample(moves, len(moves))):
        one = dice.choice(living)
        route = f"/sandboxes/{one.sandbox.sandbox_id}"
        earlier = dice.choice(list(snapshots)) if snapshots else None
        if move == "write":
            one.wake()
            path, size = dice.choice(FILES), dice.choice([1, 5000, 300_000])
            data = bytes(size) if dice.random() < 0.2 else dice.randbytes(size)
            one.sandbox.files.write(path, data)
            one.digests[path] = hashlib.md5(data).hexdigest()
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
        elif move == "rollback" and earlier:
            server.api("POST", f"{route}/rollback", 200, json={"snapshotID": earlier})
            one.sandbox.set_timeout(20 * PATIENCE)
            one.digests, one.paused = dict(snapshots[earlier]), False
            one.check()
        elif move == "start" and earlier:
            living.append(Modelled(create(earlier), dict(snapshots[earlier])))
        elif move == "delete" and len(living) > 1:
            living.remove(one)
            assert one.sandbox.kill()
        elif move == "forget" and len(snapshots) > 1:
            del snapshots[earlier]
            server.api("DELETE", f"/templates/{earlier}", 204)
        assert one not in living or server.state(one.sandbox.sandbox_id) == ("paused" if one.paused else "running")

    one = living[0]
    one.wake()
    background(one.sandbox, WRITER, user="root").disconnect()
    for _ in range(2):
        run(
            one.sandbox,
            "n=$(cat /dev/shm/sums | wc -l); until (($(cat /dev/shm/sums | wc -l) > n + 1)); do sleep 0.1; done",
        )
        taken = one.sandbox.create_snapshot().snapshot_id
        snapshots[taken] = dict(one.digests)
    living.append(Modelled(create(taken), dict(one.digests)))
    for writing in (one.sandbox, living[-1].sandbox):
        run(writing, "touch /dev/shm/enough; until [ -e /dev/shm/stopped ]; do sleep 0.1; done")
        run(writing, f"{FORGET_CACHES}; cd /var/tmp/heavy && md5sum --quiet -c /dev/shm/sums", user="root")
    # Nothing may write while the filesystem is frozen, and e2fsck would try to, to learn how it is mounted.
    check = "EXT2FS_PRETEND_RO_MOUNT=1 BLKID_FILE=/dev/null e2fsck -fn $(findmnt -no SOURCE /)"
    fsck = f"e2fsck -V; fsfreeze -f /; {check}; status=$?; fsfreeze -u /; exit $status"
    run(living[-1].sandbox, fsck, user="root")

    for one in living:
        one.check()
    for taken, digests in snapshots.items():
        Modelled(create(taken), digests).check()
        server.api("DELETE", f"/templates/{taken}", 204)
