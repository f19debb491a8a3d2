"""One guest that does not answer holds up nothing else, and its sandbox can always be ended."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, SLOWNESS, outside, wait_for
from harness.guest import ask_witness, background, create, run, start_witness

# Under this, a call that waits for a silent agent outlasts the test, so only one that is cut short can pass.
ENDLESS = str(100 * PATIENCE)
BRIEF = "10" if SLOWNESS == 1 else "60"
UNRESPONSIVE = "sandbox_guest_unresponsive"


@contextlib.contextmanager
def restarted(server, meanwhile=lambda: None, **variables):
    """Runs the server with other settings. Its sandboxes run on."""
    server.terminate()
    meanwhile()
    server.start(env=variables)
    try:
        yield
    finally:
        server.kill_sandboxes()
        server.restart()


def silence_agent(server, sandbox):
    """Freezes the agent's process, which nothing short of a boot undoes."""
    freeze = (
        "sleep 1; mkdir /sys/fs/cgroup/frozen; cd /sys/fs/cgroup/frozen; echo 1 >cgroup.procs; echo 1 >cgroup.freeze;"
        "echo '<0>silenced' >/dev/kmsg"
    )
    background(sandbox, freeze, user="root").disconnect()
    wait_for(lambda: "silenced" in server.console(sandbox.sandbox_id), "the agent to be frozen")


def cause_of_end(server, sandbox):
    return server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()["message"]


def test_a_stopped_hypervisor_holds_up_neither_a_restart_nor_other_sandboxes(server):
    healthy, stopped, doomed = create(), create(), create()
    secret, route = start_witness(stopped), f"/sandboxes/{stopped.sandbox_id}"
    processes = [server.machine_of(each.sandbox_id)[1] for each in (stopped, doomed)]

    def stop():
        for process in processes:
            os.kill(process, signal.SIGSTOP)

    # The kernel sends SIGHUP and SIGCONT to the stopped children of a process that exits. They must outlive that.
    stop()
    with restarted(server, meanwhile=stop, AENV_AGENT_TIMEOUT=BRIEF):
        assert run(healthy, "echo well") == "well"
        server.api("POST", f"{route}/timeout", 204, json={"timeout": 10 * PATIENCE})
        refusal = server.api("POST", f"{route}/pause", 503, json={}).json()
        assert refusal["error_code"] == UNRESPONSIVE
        assert server.state(stopped.sandbox_id) == "running"

        assert doomed.kill()
        wait_for(lambda: processes[1] not in server.hypervisors(), "the deleted guest to go")
        os.kill(processes[0], signal.SIGCONT)
        wait_for(lambda: server.agent(stopped.sandbox_id, None, "GET", "/health").is_success, "the adoption")
        assert ask_witness(stopped) == (secret, 2)


def test_busy_clients_do_not_keep_a_sandbox_past_its_timeout(server, sandbox):
    route, taken = f"/sandboxes/{sandbox.sandbox_id}", []
    is_busy = threading.Event()

    def keep_busy():
        # Far more requests than could be served before the deadline.
        for _ in range(200):
            response = server.api("PUT", f"{route}/network", json={})
            if response.status_code == 204:
                response = server.api("POST", f"{route}/snapshots", json={"name": "busy"})
            if response.status_code != 201:
                return response.status_code
            taken.append(response)
            is_busy.set()
        return None

    with ThreadPoolExecutor(32) as threads:
        clients = [threads.submit(keep_busy) for _ in range(32)]
        assert is_busy.wait(PATIENCE)
        sandbox.set_timeout(1)
        assert {client.result() for client in clients} <= {404, 409}
    assert len(taken) < 32 * 100
    assert "timeout" in cause_of_end(server, sandbox)
    Sandbox.delete_snapshot("busy")


def test_a_delete_and_a_deadline_cut_short_what_waits_for_a_wedged_guest(server):
    with restarted(server, AENV_AGENT_TIMEOUT=ENDLESS), ThreadPoolExecutor() as threads:
        deleted, expiring, stopped = create(), create(), create()
        list(threads.map(lambda each: silence_agent(server, each), (deleted, expiring)))
        os.kill(server.machine_of(stopped.sandbox_id)[1], signal.SIGSTOP)

        def save(sandbox, route, **body):
            saving = threads.submit(server.api, "POST", f"/sandboxes/{sandbox.sandbox_id}/{route}", json=body)
            server.wait_until_capturing(sandbox.sandbox_id)
            return saving

        expiring.set_timeout(8 * SLOWNESS)
        # A pause could avert the deadline, which would therefore wait for it.
        saves = [
            save(expiring, "snapshots", memory=False),
            save(deleted, "pause", memory=False),
            save(stopped, "pause"),
        ]
        assert list(threads.map(lambda each: each.kill(), (deleted, stopped))) == [True, True]
        for saving, cause in zip(saves, ("timeout", "deleted", "deleted"), strict=True):
            assert saving.result().status_code == 409
            assert cause in saving.result().json()["message"]
        wait_for(lambda: server.state(expiring.sandbox_id) is None, "the deadline")
        assert "timeout" in cause_of_end(server, expiring)
        assert "deleted" in cause_of_end(server, stopped)
        assert server.machines_in_use() == 0


def test_a_silent_agent_is_reported_and_its_synced_files_can_be_had(server, sandbox):
    route = f"/sandboxes/{sandbox.sandbox_id}"
    run(sandbox, "echo kept >file; sync")
    with restarted(server, AENV_AGENT_TIMEOUT=BRIEF), ThreadPoolExecutor() as threads:
        silence_agent(server, sandbox)
        saving = threads.submit(server.api, "POST", f"{route}/snapshots", 503, json={"memory": False})
        call = server.agent(sandbox.sandbox_id, None, "GET", "/health")
        assert (call.status_code, call.json()["error_code"]) == (502, UNRESPONSIVE)
        refusal = saving.result().json()
        assert refusal["error_code"] == UNRESPONSIVE
        assert "aenv resume --disk-only" in refusal["message"]

        sandbox.pause()
        assert "aenv resume --disk-only" in server.api("POST", f"{route}/connect", 503, json={}).json()["message"]
        assert server.state(sandbox.sandbox_id) == "paused"
        server.cli("resume", "--disk-only", sandbox.sandbox_id)
        assert "only cached are lost" in server.cli("logs", sandbox.sandbox_id).stdout
        assert run(sandbox, "cat file") == "kept"


def test_the_guest_behind_a_disk_only_snapshot_needs_room_and_has_no_network(server):
    endpoints = {"AENV_ALLOW_ENDPOINTS": outside.RESOLVER, "AENV_POOL_SIZE": "0"}
    with restarted(server, **endpoints), outside.datagram_counter() as count:
        sandbox, hog = create(allow_internet_access=False), create()
        route = f"/sandboxes/{sandbox.sandbox_id}/snapshots"
        loop = f"while :; do echo >/dev/udp/{outside.RESOLVER}/{outside.COUNTED_PORT}; done 2>/dev/null"
        background(sandbox, loop).disconnect()
        wait_for(count, "a datagram")
        sandbox.pause()
        count()
        Sandbox.delete_snapshot(server.api("POST", route, 201, json={"memory": False}).json()["snapshotID"])
        assert count() == 0

        run(hog, "dd if=/dev/zero of=/dev/shm/hog bs=1M count=200 status=none")
        server.terminate()
        server.start(
            env={**endpoints, "AENV_MEMORY_LIMIT": "256MiB", "AENV_RECLAIM": "false", "AENV_QUEUE_TIMEOUT": "0"}
        )
        assert server.api("POST", route, 429, json={"memory": False}).json()["error_code"] == "node_full"
        assert server.machines_in_use() == 1


@pytest.mark.host_only
def test_a_resume_reads_ahead_while_a_template_is_made(server, registry, static):
    size, machines = 32 * MIB, server.home / "run/machines"
    with restarted(server, AENV_POOL_SIZE="0", AENV_WARM_AFTER="0"), ThreadPoolExecutor() as threads:
        sandbox = create()
        run(sandbox, f"yes | head -c {size} >/dev/shm/data")
        sandbox.pause()
        server.settle()
        device = os.minor((server.home / "run/block/files").stat().st_dev)
        setting, seen, settings = Path(f"/sys/class/bdi/0:{device}/read_ahead_kb"), set(), set()
        pull = threads.submit(server.cli, "pull", registry.image(static), "--name", "traced", "--memory", "256")
        # A template's first machine is saved, and its second is the one that is traced.
        while len(seen) < 2:
            assert not pull.done(), pull.result()
            seen.update(machines.iterdir())
            settings.add(setting.read_text().strip())
            time.sleep(0.002)
        sandbox.connect()
        pull.result()
        run(sandbox, "cksum /dev/shm/data")
        statistics = Path(f"/proc/{server.machine_of(sandbox.sandbox_id)[1]}/stat").read_text()
        major_faults = int(statistics.rpartition(") ")[2].split()[9])
        assert "0" not in settings
        assert major_faults < size / 4096 / 2
        server.cli("template", "delete", "traced")
