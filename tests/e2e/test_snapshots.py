"""Snapshots, forks and rollbacks hold exactly what they should."""

import json
import time

import pytest
from e2b import Sandbox

from harness import LONG, MIB, PATIENCE, catalog, wait_for
from harness.guest import ask_witness, background, create, run, start_witness, succeeds
from harness.server import assert_refused


def snapshot(server, sandbox, **body):
    return server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", 201, json=body).json()["snapshotID"]


def test_a_snapshot_leaves_commands_and_streams_running(server, sandbox):
    secret = start_witness(sandbox)
    run(sandbox, "mkfifo /tmp/go")
    command = background(sandbox, "echo before; read -r </tmp/go; echo after")
    taken = sandbox.create_snapshot()
    assert ask_witness(sandbox) == (secret, 2)
    run(sandbox, "echo >/tmp/go; touch later")
    assert command.wait().stdout == "before\nafter\n"

    clone = create(taken.snapshot_id)
    assert ask_witness(clone) == (secret, 2)
    assert not succeeds(clone, "test -e later")
    assert [item.snapshot_id for item in sandbox.list_snapshots().next_items()] == [taken.snapshot_id]
    assert Sandbox.delete_snapshot(taken.snapshot_id)
    assert not Sandbox.delete_snapshot(taken.snapshot_id)
    sandbox.kill()
    clone.pause()
    assert ask_witness(clone.connect()) == (secret, 3)


@pytest.mark.host_only
def test_the_command_line_snapshots_forks_and_rolls_back(server):
    sandbox = server.start_sandbox("base")

    def note(sandbox, *text):
        script = 'echo "$1" >note' if text else "cat note"
        return server.cli("exec", sandbox, "sh", "-c", script, "-", *text).stdout.strip()

    note(sandbox, "first")
    first = server.json("snapshot", "create", sandbox, "--name", "prepared")["snapshotID"]
    note(sandbox, "second")
    second = server.json("snapshot", "create", sandbox, "--name", "prepared")["snapshotID"]
    listed = [
        (item["snapshotID"], item["names"]) for item in server.json("snapshot", "list") if item["sandboxID"] == sandbox
    ]
    assert listed == [(second, ["prepared:default"]), (first, [])]
    assert note(server.start_sandbox("prepared")) == "second"

    server.cli("rollback", sandbox, first)
    assert [note(child["sandbox"]["sandboxID"]) for child in server.json("fork", sandbox, "-n", "2")] == ["first"] * 2
    server.cli("snapshot", "delete", first, second)
    assert_refused(server.cli("rollback", sandbox, first, check=False), first, "not found")
    assert_refused(server.cli("start", "-d", "prepared", check=False), "not found")
    assert note(sandbox) == "first"


@pytest.mark.parametrize("parent_is", ["running", "paused"])
def test_children_share_a_past_and_nothing_else(server, parent_is):
    parent = create(envs={"KEPT": "yes"}, metadata={"group": "7"})
    secret = start_witness(parent)
    if parent_is == "paused":
        parent.pause()
        server.settle()
    before = server.info(parent.sandbox_id)
    count = 100 if LONG and parent_is == "running" else 3
    results = server.api("POST", f"/sandboxes/{parent.sandbox_id}/fork", 201, json={"count": count, "timeout": 3600})
    assert server.info(parent.sandbox_id) == before
    children = [Sandbox.connect(result["sandbox"]["sandboxID"]) for result in results.json()]

    draws = [
        run(child, "head -c 16 /dev/urandom | base64; echo $KEPT $E2B_SANDBOX_ID | tee own").split()
        for child in children
    ]
    assert [draw[1:] for draw in draws] == [["yes", child.sandbox_id] for child in children]
    assert len({draw[0] for draw in draws}) == count
    assert len({server.info(child.sandbox_id)["envdAccessToken"] for child in children}) == count
    for child in children[:3]:
        assert server.agent(child.sandbox_id, before["envdAccessToken"], "GET", "/envs").status_code == 401
        assert server.info(child.sandbox_id)["metadata"] == {"group": "7"}
        assert (ask_witness(child), run(child, "cat own")) == ((secret, 2), f"yes {child.sandbox_id}")
    assert ask_witness(parent.connect()) == (secret, 2)
    assert not succeeds(parent, "test -e own")


def test_the_sdk_forks(sandbox):
    secret = start_witness(sandbox)
    assert [ask_witness(child) for child in sandbox.fork(count=2)] == [(secret, 2)] * 2


def test_a_rollback_keeps_the_id_token_and_deadline(server, sandbox):
    secret = start_witness(sandbox)
    earlier = snapshot(server, sandbox)
    before = server.info(sandbox.sandbox_id)
    for paused in (False, True):
        assert ask_witness(sandbox) == (secret, 2)
        run(sandbox, "test ! -e later && touch later && sync")
        if paused:
            sandbox.pause()
        server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/rollback", 200, json={"snapshotID": earlier})
        assert paused or server.info(sandbox.sandbox_id) == before
    assert (ask_witness(sandbox), run(sandbox, "ls")) == ((secret, 2), "")
    assert server.machines_in_use() == 1


def rebooted_with(sandbox):
    """The lines of its file `cached`. It must have lost its memory since it was last asked."""
    assert not succeeds(sandbox, "test -e /dev/shm/memory")
    return run(sandbox, "cat cached; touch /dev/shm/memory").split()


def test_a_snapshot_of_the_disk_alone_has_files_that_were_only_cached(server, sandbox):
    run(sandbox, "touch /dev/shm/memory; echo one >>cached")
    disk = snapshot(server, sandbox, memory=False)
    run(sandbox, "test -e /dev/shm/memory && echo two >>cached && sync")
    assert rebooted_with(create(disk)) == ["one"]


@pytest.mark.long
def test_a_pause_or_resume_of_the_disk_alone_has_files_that_were_only_cached(server, sandbox):
    run(sandbox, "touch /dev/shm/memory; echo one >>cached")
    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, json={"memory": False})
    assert rebooted_with(sandbox.connect()) == ["one"]

    run(sandbox, "echo two >>cached")
    sandbox.pause()
    connect = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    server.api("POST", connect, 400, json={"memoryMB": 256})
    assert server.api("POST", connect, 201, json={"memory": False, "memoryMB": 256}).json()["memoryMB"] == 256
    assert rebooted_with(sandbox) == ["one", "two"]


def test_each_snapshot_of_a_running_source_holds_only_its_changes(server, sandbox):
    def stored_by_snapshot():
        taken = snapshot(server, sandbox)
        manifest = catalog.manifest(server, taken)
        layers = {layer["id"] for layer in manifest["disk"]["layers"] + manifest["memory"]["layers"]}
        return taken, layers

    def size(layers):
        return sum(server.blob_size(layer) for layer in layers)

    run(sandbox, "head -c 24M /dev/urandom >/dev/shm/noise; head -c 8M /dev/urandom >noise; sync")
    _, first = stored_by_snapshot()
    # Zeros written over data are data.
    run(sandbox, "for file in /dev/shm/noise noise; do dd if=/dev/zero of=$file bs=1M count=2 conv=notrunc,fsync; done")
    digests = run(sandbox, "md5sum /dev/shm/noise noise")
    taken, second = stored_by_snapshot()
    assert first < second
    assert 0 < size(second - first) < 6 * MIB
    clone = create(taken)
    assert run(clone, "echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; md5sum /dev/shm/noise noise") == digests


@pytest.mark.timeout(20 * PATIENCE)
def test_a_long_line_of_pauses_and_snapshots_loses_nothing_and_stays_shallow(server, sandbox):
    secret, cycles = start_witness(sandbox), 500 if LONG else 36
    for cycle in range(cycles):
        step = f"echo {cycle} >>log; sync log; echo >/tmp/question; cat /tmp/answer"
        assert run(sandbox, step).split() == [secret, str(cycle + 2)]
        # Stretches of each, since a source that keeps running swaps merged layers in under its open disk.
        if cycle % 50 < 20:
            Sandbox.delete_snapshot(snapshot(server, sandbox))
        else:
            sandbox.pause()
            manifest = catalog.manifest(server, catalog.snapshot_of(server, sandbox.sandbox_id))
            assert len(manifest["disk"]["layers"]) - manifest["disk"]["image_layers"] <= 32
            assert len(manifest["memory"]["layers"]) <= 32 + manifest["memory"]["template_layers"]
            sandbox.connect()
    log = run(sandbox, "echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; cat log")
    assert log.split() == [str(cycle) for cycle in range(cycles)]


@pytest.mark.long
@pytest.mark.host_only
def test_a_deep_image_is_neither_rewritten_nor_merged_by_pauses(server, registry):
    parent = "debian"
    for depth in range(100):
        registry.layout.add(tag := f"deep{depth}", {f"layer{depth}": b"%d\n" % depth}, {}, parent)
        parent = tag
    registry.push(parent)
    template = server.json("pull", registry.image(parent), "--name", "deep", "--memory", "256")
    image = catalog.manifest(server, template["buildID"])["disk"]
    assert image["image_layers"] > 100
    sandbox = create("deep")
    for cycle in range(20):
        run(sandbox, f"echo {cycle} >>/log; sync")
        sandbox.pause()
        layers = catalog.manifest(server, server.snapshot_of(sandbox.sandbox_id))["disk"]["layers"]
        shared, own = layers[: image["image_layers"]], layers[image["image_layers"] :]
        assert shared == image["layers"][: image["image_layers"]]
        assert len(own) <= 16
        assert server.blob_size(own[-1]["id"]) < MIB
        sandbox.connect()
    assert run(sandbox, "cat /layer* /log | wc -l") == "120"
    server.cli("template", "rm", "deep")


def create_with_two_memory_regions(server):
    # Both engines put what exceeds 3 GiB above the address 4 GiB, and the guest's kernel hands that out first.
    size = {"memoryMB": 4096, "cpuCount": 2} if LONG else {"memoryMB": 3072 + 192}
    body = {"templateID": "base", "timeout": 10 * PATIENCE, **size}
    return Sandbox.connect(server.api("POST", "/v2/sandboxes", 201, json=body).json()["sandboxID"])


def test_a_guest_above_3_gib_keeps_both_of_its_memory_regions(server):
    sandbox = create_with_two_memory_regions(server)
    # It takes memory, with a mark on every page, until it has at least 8 MiB in each region.
    holder = """
import ctypes, mmap, os, struct
memory, marks, above = mmap.mmap(-1, 1200 << 20, mmap.MAP_PRIVATE), b"", []
memory.madvise(mmap.MADV_HUGEPAGE)
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
for offset in range(0, len(memory), 1 << 20):
    marks += os.urandom(256)
    memory[offset : offset + (1 << 20) : 4096] = marks[-256:]
    (entry,) = struct.unpack("Q", os.pread(pagemap, 8, (start + offset) // 4096 * 8))
    above.append(entry % 2**55 >= 2**20)
    if has_both := min(above.count(True), above.count(False)) >= 8:
        break
while True:
    open("/tmp/question").read()
    open("/tmp/answer", "w").write(f"{has_both} {memory[: len(marks) * 4096 : 4096] == marks}")
"""
    run(sandbox, "mkfifo /tmp/question /tmp/answer", user="root")
    background(sandbox, 'python3 -c "$HOLDER"', envs={"HOLDER": holder}, user="root").disconnect()
    # The second pause saves a guest that has its own memory in both regions to begin with.
    for _ in range(2):
        assert run(sandbox, "echo >/tmp/question; cat /tmp/answer", user="root") == "True True"
        sandbox.pause()
        sandbox.connect(timeout=10 * PATIENCE)
    assert run(sandbox, "echo >/tmp/question; cat /tmp/answer", user="root") == "True True"


def test_a_capture_leaves_out_what_the_guest_has_freed_and_nothing_else(server):
    sandbox = create_with_two_memory_regions(server)
    # It checks, frees and replaces blocks without a rest, so each capture finds the kernel somewhere in that.
    # On request it fills 160 MiB and frees all but each 16th page, which leaves blocks too small to be handed back.
    churner = """
import mmap, os, random
PAGE, STRIDE = 4096, 16 * 4096
# Layers are stored compressed, so pages that lie near each other must differ.
noise = os.urandom(4 << 20)
def page(place):
    start = place % (len(noise) - PAGE)
    return noise[start : start + PAGE]
def take(size):
    block, salt = mmap.mmap(-1, size, mmap.MAP_PRIVATE), random.randrange(1 << 20)
    block.madvise(mmap.MADV_NOHUGEPAGE)
    for start in range(0, size, PAGE):
        block[start : start + PAGE] = page(start + salt)
    return block, salt
def is_whole(block, salt, stride=PAGE):
    return all(block[start : start + PAGE] == page(start + salt) for start in range(0, len(block), stride))
blocks, sieves = [take(PAGE) for _ in range(50)], []
while not os.path.exists("/tmp/stop"):
    assert is_whole(*blocks.pop(random.randrange(len(blocks))))
    blocks.append(take(random.randrange(1, 100) * PAGE))
    if os.path.exists("/tmp/sift"):
        sieves.append(take(160 << 20))
        for start in range(0, 160 << 20, STRIDE):
            sieves[-1][0].madvise(mmap.MADV_DONTNEED, start + PAGE, STRIDE - PAGE)
        os.remove("/tmp/sift")
print(all(is_whole(*each) for each in blocks), [is_whole(*each, STRIDE) for each in sieves])
"""
    command = background(sandbox, 'python3 -c "$CHURNER"', envs={"CHURNER": churner})
    command.disconnect()
    use_and_free = "touch /tmp/sift; while [ -e /tmp/sift ]; do sleep 0.5; done"

    def saved_mib(snapshot_id):
        top = catalog.manifest(server, snapshot_id)["memory"]["layers"][-1]
        return server.blob_size(top["id"]) / MIB

    run(sandbox, use_and_free)
    sandbox.pause()
    assert 10 < saved_mib(server.snapshot_of(sandbox.sandbox_id)) < 80
    sandbox.connect(timeout=10 * PATIENCE)

    # Firecracker saves a guest that goes on in another way.
    run(sandbox, use_and_free)
    clone = create(snapshot(server, sandbox))
    assert 10 < saved_mib(server.snapshot_of(clone.sandbox_id)) < 80

    def assert_whole(guest):
        followed = guest.commands.connect(command.pid, timeout=0)
        run(guest, "touch /tmp/stop")
        assert followed.wait().stdout == "True [True, True]\n"
        assert not succeeds(guest, "dmesg | grep -E 'BUG|Bad page|corrupt'", user="root")

    assert_whole(clone)
    for _ in range(20 if LONG else 1):
        Sandbox.delete_snapshot(snapshot(server, sandbox))
        sandbox.pause()
        sandbox.connect(timeout=10 * PATIENCE)
    assert_whole(sandbox)


def test_memory_that_was_freed_or_never_touched_restores_correctly(server, sandbox):
    mib = 350 if LONG else 128
    _, pid = server.machine_of(sandbox.sandbox_id)

    def private_mib():
        with open(f"/proc/{pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) >> 10

    digest = run(sandbox, "head -c 2M /dev/urandom >/dev/shm/kept; md5sum /dev/shm/kept")
    fill = f'python3 -c \'block = b"x" * ({mib} << 20); print(block.count(b"x") / 2**20, flush=True); input()\''
    filler = background(sandbox, fill, stdin=True)
    assert float(next(iter(filler))[0]) == mib
    filled = private_mib()
    filler.kill()
    wait_for(lambda: private_mib() < filled - mib // 2, "the balloon to hand the freed memory back")
    # The second clone descends from one that touched almost nothing.
    clone = create(snapshot(server, create(snapshot(server, sandbox))))
    assert float(run(clone, f"echo | {fill}")) == mib
    assert run(clone, "md5sum /dev/shm/kept") == digest
    assert run(create(), "echo the template is intact") == "the template is intact"


def test_a_sleep_begun_before_a_pause_finishes(sandbox):
    pid = background(sandbox, "sleep 3; read -r; echo woke", stdin=True).pid
    sandbox.pause()
    time.sleep(1)
    command = sandbox.connect().commands.connect(pid, timeout=0)
    sandbox.commands.send_stdin(pid, "\n")
    assert command.wait().stdout == "woke\n"


@pytest.mark.host_only
def test_memory_from_another_kind_of_host_is_refused_and_the_disk_still_boots(server, sandbox):
    run(sandbox, "echo kept >file; sync")
    sandbox.pause()
    paused_as = catalog.snapshot_of(server, sandbox.sandbox_id)
    manifest = catalog.manifest(server, paused_as)
    manifest["memory"]["host"]["cpu_features"].append("avx1024")
    catalog.query(server, "UPDATE snapshots SET manifest = ? WHERE id = ?", json.dumps(manifest), paused_as)

    assert_refused(server.cli("resume", sandbox.sandbox_id, check=False), "avx1024", "memory: false")
    server.api("POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect", 201, json={"memory": False})
    assert run(sandbox, "cat file") == "kept"
