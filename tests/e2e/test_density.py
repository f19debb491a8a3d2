"""Memory comes back by itself, a full node refuses clearly, and nothing in a sandbox is lost to either."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, SLOWNESS, isolation, leaks, outside, steps, wait_for
from harness.guest import ask_witness, background, create, run, start_witness
from harness.server import binary
from harness.terminal import Terminal

# In the lab, even a guest that only counts seconds takes a good part of a CPU.
EAGER = {"AENV_IDLE_AFTER": "1", "AENV_IDLE_CPU": "10" if SLOWNESS == 1 else "40"}
FILL = "head -c 8M /dev/urandom >/dev/shm/seed; for n in $(seq {}); do cat /dev/shm/seed >/dev/shm/$n; done"
CHECK = "for n in $(seq {}); do cmp /dev/shm/seed /dev/shm/$n || exit; done; md5sum </dev/shm/seed"


def usage(server, sandbox=None):
    node = server.api("GET", "/usage", 200).json()
    return next(each for each in node["sandboxes"] if each["sandboxID"] == sandbox.sandbox_id) if sandbox else node


def fill(sandbox, pieces):
    """Puts 8 MiB into memory for each piece, and returns what `check` must."""
    return run(sandbox, f"{FILL.format(pieces)}; md5sum </dev/shm/seed")


def check(sandbox, pieces):
    return run(sandbox, CHECK.format(pieces))


def shrunk(server, sandbox, times=1):
    wait_for(lambda: usage(server, sandbox)["shrinks"] >= times, "the sandbox to be shrunk")


def test_an_idle_sandbox_shrinks_and_keeps_its_memory_timers_and_connections(server):
    with server.configured(**EAGER):
        sandbox = create()
        secret, digest = start_witness(sandbox), fill(sandbox, 12)
        held = usage(server, sandbox)["privateBytes"]
        request = "printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; head -n 1 <&3"
        # Bash drops a line that comes as a `read` times out, so the one that ticks gets none.
        ticks = "mkfifo never; until read -r -t 1 <>never; do echo tick; done & read -r; kill $!"
        caller = background(sandbox, f"exec 3<>/dev/tcp/{outside.PUBLIC_ADDRESS}/80; {ticks}; {request}", stdin=True)
        shrunk(server, sandbox)
        assert usage(server, sandbox)["privateBytes"] < held - 80 * MIB
        assert server.state(sandbox.sandbox_id) == "running"
        time.sleep(2)
        caller.send_stdin("\n")
        assert "tick\nHTTP/1.0 200 OK" in caller.wait().stdout
        asked = time.time()
        assert asked - 2 * SLOWNESS < float(run(sandbox, "date +%s.%N")) < time.time() + 2 * SLOWNESS
        assert (ask_witness(sandbox), check(sandbox, 12)) == ((secret, 2), digest)

        digest = fill(sandbox, 10)
        shrunk(server, sandbox, 2)
        server.crash()
        server.start(env=EAGER)
        (child,) = sandbox.fork(count=1, timeout=10 * PATIENCE)
        sandbox.pause()
        for each in (child, sandbox.connect(timeout=10 * PATIENCE)):
            assert (ask_witness(each), check(each, 10)) == ((secret, 3), digest)


@pytest.mark.long
def test_a_shrunk_guest_has_its_working_set_read_ahead_only_once_a_client_is_back(server):
    read_ahead = steps.Steps(binary(), steps.FADVISE, "/files/")
    with server.configured(within=read_ahead, AENV_POOL_SIZE="0", **EAGER):
        sandbox = create()
        # The loop keeps it from being shrunk too soon.
        busy = background(sandbox, "while :; do :; done")
        digest = fill(sandbox, 10)
        read_ahead.crash_at(math.inf)
        busy.kill()
        shrunk(server, sandbox)
        server.settle()
        assert read_ahead.passed == 0
        assert check(sandbox, 10) == digest
        wait_for(lambda: read_ahead.passed > 0, "the working set to be read ahead")


@pytest.mark.long
def test_freed_memory_and_cold_files_go_back_to_the_host_and_can_be_used_again(server):
    with server.configured(**EAGER):
        sandbox = create()
        before = usage(server, sandbox)["privateBytes"]
        # The loop keeps it from counting as idle, so that only the balloon can return anything.
        busy = background(sandbox, "while :; do :; done")
        run(sandbox, "dd if=/dev/zero of=/dev/shm/used bs=1M count=160 status=none")
        assert usage(server, sandbox)["privateBytes"] > before + 150 * MIB
        run(sandbox, "rm /dev/shm/used")
        wait_for(lambda: usage(server, sandbox)["privateBytes"] < before + 60 * MIB, "freed memory to come back")
        assert usage(server, sandbox)["shrinks"] == 0
        run(sandbox, "dd if=/dev/zero of=cold bs=1M count=120 status=none")
        busy.kill()
        wait_for(lambda: usage(server, sandbox)["privateBytes"] < before + 60 * MIB, "the cache to come back")
        assert int(run(sandbox, "fincore -nbo RES cold")) < 32 * MIB
        assert fill(sandbox, 20) == check(sandbox, 20)


@pytest.mark.long
def test_a_balloon_presses_on_a_busy_guest_and_gives_everything_back(server):
    # With the guest's cache full, this leaves the node short of memory but not critical.
    with server.configured(AENV_MEMORY_LIMIT="512MiB"):
        sandbox = create()
        busy = background(sandbox, "while :; do :; done")
        for number in range(100):
            run(sandbox, f"dd if=/dev/zero of=cached{number} bs=1M count={300 if number == 0 else 8} status=none")
            if usage(server)["pressure"] in ("short", "critical") or usage(server, sandbox)["balloonBytes"]:
                break
        wait_for(lambda: usage(server, sandbox)["balloonBytes"], "the balloon to inflate")
        wait_for(lambda: int(run(sandbox, "grep balloon_inflate /proc/vmstat").split()[1]), "the guest to follow")
        sandbox.pause()
        busy = sandbox.connect(timeout=10 * PATIENCE).commands.connect(busy.pid)
        digest = fill(sandbox, 26)
        run(sandbox, "python3 -c 'b\"x\" * (150 << 20)'")
        assert check(sandbox, 26) == digest
        busy.kill()
        wait_for(lambda: usage(server, sandbox)["balloonBytes"] == 0, "the balloon to deflate")


@pytest.mark.host_only
@pytest.mark.timeout(8 * PATIENCE)
def test_guests_that_outgrow_their_cgroup_together_lose_nothing(server):
    with isolation.memory_cgroup(640 * MIB) as group, server.configured(within=group):
        assert usage(server)["limitBytes"] == 640 * MIB
        sandboxes = [create() for _ in range(4)]
        with ThreadPoolExecutor(4) as threads:
            digests = list(threads.map(lambda sandbox: fill(sandbox, 24), sandboxes))
            assert list(threads.map(lambda sandbox: check(sandbox, 24), sandboxes)) == digests
        node = server.json("top")
        assert node["overcommit"] == 4 * 512 / 640
        assert sum(each["shrinks"] for each in node["sandboxes"]) >= 2
        assert group.kills() == 0


@pytest.mark.host_only
def test_a_burst_gets_working_sandboxes_or_429_and_the_node_stays_in_service(server):
    with server.configured(AENV_MEMORY_LIMIT="448MiB", AENV_QUEUE_TIMEOUT="6"):
        paused = create()
        paused.pause()
        body = {"templateID": "base", "timeout": 10 * PATIENCE}
        with ThreadPoolExecutor(24) as threads:
            pending = threads.map(lambda _: server.api("POST", "/v2/sandboxes", json=body), range(24))
            wait_for(lambda: usage(server)["queuedStarts"] > 0, "starts to queue")
            server.request("GET", "/health").raise_for_status()
            replies = list(pending)
        refused = [reply for reply in replies if reply.status_code == 429]
        made = [Sandbox.connect(reply.json()["sandboxID"]) for reply in replies if reply.status_code == 201]
        assert len(made) >= 4
        assert len(refused) == 24 - len(made) >= 12
        assert {(reply.headers["retry-after"], reply.json()["error_code"]) for reply in refused} == {("5", "node_full")}
        assert {run(sandbox, "echo working") for sandbox in made} == {"working"}

        # A start that waits gets the room that a pause and a kill make, however long those take.
        server.terminate()
        server.start(env={"AENV_MEMORY_LIMIT": "448MiB", "AENV_QUEUE_TIMEOUT": "50"})
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(paused.connect)
            made.pop().pause()
            assert all(made.pop().kill() for _ in range(2))
            assert run(waiting.result(), "echo resumed") == "resumed"
        server.kill_sandboxes()
        assert server.machines_in_use() == 0


@pytest.mark.long
def test_a_server_that_dies_between_two_hypervisors_loses_no_sandbox(server):
    # With no pool, the only hypervisor that is given a root from here on is the one that finishes the shrink.
    counter = steps.Steps(binary(), steps.PIVOT_ROOT)
    with server.configured(within=counter, AENV_POOL_SIZE="0", **EAGER):
        sandbox = create()
        # The loop keeps it from being shrunk too soon.
        busy = background(sandbox, "while :; do :; done")
        secret = start_witness(sandbox)
        digest = fill(sandbox, 10)
        root, _ = server.machine_of(sandbox.sandbox_id)
        counter.crash_at(0)
        busy.kill()
        wait_for(lambda: not server.is_running, "the shrink to start a hypervisor")
        assert counter.disarm()
        assert server.hypervisors() == []
        assert json.loads((server.home / "run/records" / root.name).read_text())["is_reloading"]
        server.start()
        assert (ask_witness(sandbox.connect()), check(sandbox, 10)) == ((secret, 2), digest)
        assert server.machine_of(sandbox.sandbox_id)[0] != root
        assert server.machines_in_use() == 1


@pytest.mark.long
def test_a_sandbox_is_bounded_in_cpu_threads_disk_and_network(server):
    with server.configured(AENV_DISK_RATE="4MiB", AENV_NETWORK_RATE="1MiB"):
        sandbox = create()
        _, pid = server.machine_of(sandbox.sandbox_id)
        groups = {name: isolation.cgroup_of(pid, name) for name in ("cpu", "pids")}
        quota = next(path for path in (groups["cpu"] / "cpu.max", groups["cpu"] / "cpu.cfs_quota_us") if path.exists())
        assert (quota.read_text().split()[0], (groups["pids"] / "pids.max").read_text()) == ("150000", "256\n")

        def seconds(command):
            started = time.monotonic()
            run(sandbox, command)
            return time.monotonic() - started

        # Lower bounds, which a slow host only exceeds. Each bucket starts with a second's worth.
        assert seconds("dd if=/dev/zero of=written bs=1M count=16 oflag=direct status=none") > 2.5
        assert seconds(f"curl -sSf {outside.PUBLIC_ADDRESS}/download{{,}} -o a -o b") > 2.5
        sandbox.kill()
        server.settle()
        assert not any(group.exists() for group in groups.values())


@pytest.mark.host_only
def test_a_paused_sandbox_holds_no_process_thread_descriptor_or_link(server):
    with server.configured(AENV_POOL_SIZE="0"):
        before = leaks.holdings(server)
        started = time.monotonic()
        sandbox = create()
        _, hypervisor = server.machine_of(sandbox.sandbox_id)
        assert any(each.startswith(f"process {hypervisor} ") for each in leaks.holdings(server) - before)
        sandbox.pause()
        # The template's memory stays open for a while, for the next start.
        exports = [each for each in leaks.holdings(server) - before if each.startswith("file run/block/exports/")]
        assert len(exports) == 1 or time.monotonic() > started + 15
        leaks.assert_released(server, before)


@pytest.mark.host_only
def test_top_shows_each_sandbox_live(server, sandbox):
    (row,) = server.json("top")["sandboxes"]
    assert (row["sandboxID"], row["template"], row["configuredBytes"]) == (sandbox.sandbox_id, "base", 512 * MIB)
    assert 0 < row["privateBytes"] < row["proportionalBytes"] < row["privateBytes"] + row["sharedBytes"]
    with Terminal(server.environment(), "top") as terminal:
        terminal.expect("overcommit")
        background(sandbox, "while :; do :; done")
        terminal.expect(f"{sandbox.sandbox_id} +busy +[1-9][0-9]+%")
