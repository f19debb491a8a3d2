"""No image is booted, and the pool has machines ready for starts, resumes and forks."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, catalog, needs_firecracker, s3, wait_for
from harness.guest import ask_witness, run, start_witness

LASTING = {"timeout": 10 * PATIENCE}


def phases(reply):
    return {entry.partition(";")[0] for entry in reply.headers["server-timing"].split(", ")}


def start(server, template):
    """A sandbox, and the phases of its start."""
    reply = server.api("POST", "/v2/sandboxes", 201, json={"templateID": template, **LASTING})
    return Sandbox.connect(reply.json()["sandboxID"], request_timeout=PATIENCE), phases(reply)


def memory_of(server, sandbox):
    """That of the snapshot which it started from, or is paused as."""
    return catalog.manifest(server, server.snapshot_of(sandbox.sandbox_id))["memory"]


def pooled(server):
    server.settle()
    return server.api("GET", "/nodes").json()[0]["pooledMachines"]


def test_images_cold_starts_and_disks_all_start_from_one_base(server, registry):
    registry.derive("unbooted")
    template = server.json("pull", registry.image("unbooted"), "--memory", "512")
    assert catalog.manifest(server, template["buildID"])["memory"] is None
    server.settle()
    first, seen = start(server, "unbooted")
    assert "disk" in seen
    assert not seen & {"boot", "launch"}
    assert server.cli("exec", first.sandbox_id, "greet").stdout == "hello from the image\n"
    # Mounting wrote to the disk. Loading the state of all block groups for that would take 2 MiB here alone.
    assert int(run(first, "grep Buffers /proc/meminfo").split()[1]) < 1536

    cold = server.api("POST", "/sandboxes-cold", 201, json={"image": registry.image("debian"), "memoryMB": 512})
    assert "boot" not in phases(cold)
    second = Sandbox.connect(cold.json()["sandboxID"], **LASTING)
    identity = "cat /proc/sys/kernel/random/boot_id; ls /opt; echo kept >/var/tmp/file"
    before = run(second, identity)
    assert "tools" not in before

    server.api("POST", f"/sandboxes/{second.sandbox_id}/pause", 204, json={"memory": False})
    assert "boot" not in phases(server.api("POST", f"/v2/sandboxes/{second.sandbox_id}/connect", 201, json=LASTING))
    assert run(second, "cat /var/tmp/file") == "kept"
    assert run(second, identity) != before

    shared = []
    for sandbox in (first, second):
        sandbox.pause()
        memory = memory_of(server, sandbox)
        shared.append(memory["layers"][: memory["template_layers"]])
    assert shared[0] == shared[1] != []
    server.cli("template", "delete", "unbooted")


@needs_firecracker
def test_a_new_guest_reads_its_programs_in_large_pieces(server, sandbox):
    counts = run(sandbox, "cat /sys/block/vda/stat").split()
    requests, sectors = int(counts[0]), int(counts[2])
    assert sectors * 512 / requests > 12 << 10


def test_a_resume_finds_its_own_machine_and_a_delete_frees_that(server, sandbox):
    secret = start_witness(sandbox)
    sandbox.pause()
    first_trace = memory_of(server, sandbox)["wake_trace"]
    server.settle()
    resumed = server.api("POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect", 201, json=LASTING)
    assert not phases(resumed) & {"launch", "attach"}
    assert ask_witness(sandbox) == (secret, 2)

    server.settle()
    before = set(server.hypervisors())
    sandbox.pause()
    assert memory_of(server, sandbox)["wake_trace"] not in (None, first_trace)
    server.settle()
    made = set(server.hypervisors()) - before
    sandbox.kill()
    server.settle()
    assert made - set(server.hypervisors())


@pytest.mark.host_only
def test_a_burst_grows_the_pool_and_a_much_used_template_earns_memory(server, registry):
    server.cli("pull", registry.image("debian"), "--name", "popular", "--memory", "512")
    with server.configured(AENV_POOL_SIZE="1", AENV_POOL_LIMIT="3", AENV_WARM_AFTER="6"):
        first, seen = start(server, "popular")
        assert "boot" not in seen, "the base did not outlast the server"
        assert pooled(server) == 1
        together = threading.Barrier(4)

        def start_together(_):
            together.wait()
            return start(server, "popular")

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(start_together, range(4)))
        assert pooled(server) == 3

        sixth, _ = start(server, "popular")
        server.settle()
        seventh, seen = start(server, "popular")
        assert [memory_of(server, sandbox) is None for sandbox in (first, sixth, seventh)] == [True, True, False]
        assert "disk" not in seen
        assert run(seventh, "echo $E2B_SANDBOX_ID") == seventh.sandbox_id
        server.cli("template", "delete", "popular")


@pytest.mark.long
@pytest.mark.expects_errors("guest|hypervisor")
@pytest.mark.parametrize("fault", ["missing", "cut short", "overwritten"])
def test_a_base_that_is_damaged_is_made_again(server, fault):
    body = {"templateID": "base", "memoryMB": 200, **LASTING}
    server.api("POST", "/v2/sandboxes", 201, json=body)
    server.kill_sandboxes()
    server.stop()
    memory = json.loads((server.home / "bases/1-cpus-200-mib.json").read_text())["manifest"]["memory"]
    layer = server.home / "local/blobs" / memory["layers"][-1]["id"]
    contents = layer.read_bytes()
    layer.unlink()
    if fault == "cut short":
        layer.write_bytes(contents[:100_000])
    elif fault == "overwritten":
        layer.write_bytes(contents[:4096] + bytes(len(contents) - 4096 - MIB) + contents[-MIB:])

    server.start()
    if fault == "overwritten":
        # It loads, so only a start can find out.
        assert server.api("POST", "/v2/sandboxes", json=body).is_server_error
    reply = server.api("POST", "/v2/sandboxes", 201, json=body)
    assert "boot" in phases(reply)
    assert run(Sandbox.connect(reply.json()["sandboxID"]), "echo well") == "well"


def test_a_guest_with_boot_arguments_of_its_own_boots_and_can_be_paused(server, registry):
    body = {"image": registry.image("debian"), "memoryMB": 256, "extraBootArgs": "ours=1", **LASTING}
    reply = server.api("POST", "/sandboxes-cold", 201, json=body)
    assert "boot" in phases(reply)
    sandbox = Sandbox.connect(reply.json()["sandboxID"], request_timeout=PATIENCE)
    run(sandbox, "cp /proc/cmdline /dev/shm/")
    sandbox.pause()
    assert "ours=1" in run(sandbox.connect(), "cat /dev/shm/cmdline")


def mapped_memory_files(server, sandbox):
    maps = Path(f"/proc/{server.machine_of(sandbox.sandbox_id)[1]}/maps").read_text()
    return {line.split()[4] for line in maps.splitlines() if line.endswith("/memory")}


@needs_firecracker
def test_a_forks_children_come_from_the_pool_and_share_one_memory_file(server, sandbox):
    secret = start_witness(sandbox)
    sandbox.fork()
    server.settle()
    waiting = set(server.hypervisors())
    children = sandbox.fork(count=2)
    assert {server.machine_of(child.sandbox_id)[1] for child in children} <= waiting
    [first], [second] = (mapped_memory_files(server, child) for child in children)
    assert first == second
    assert [ask_witness(child) for child in children] == [(secret, 2)] * 2


@needs_firecracker
def test_a_pause_dumps_nothing_and_keeps_what_was_written_where_memory_had_been_freed(server, sandbox):
    _, pid = server.machine_of(sandbox.sandbox_id)

    def private_mib():
        status = Path(f"/proc/{pid}/status").read_text()
        return next(int(line.split()[1]) for line in status.splitlines() if line.startswith("RssAnon")) >> 10

    run(sandbox, "fallocate -l 200M /dev/shm/freed; dd if=/dev/zero of=/dev/shm/freed bs=1M count=200 conv=notrunc")
    filled = private_mib()
    run(sandbox, "rm /dev/shm/freed")
    wait_for(lambda: private_mib() < filled - 150, "the balloon to hand the freed memory back")
    digest = run(sandbox, "seq 4000000 >/dev/shm/kept; md5sum /dev/shm/kept")

    assert "dump" not in phases(server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204))
    assert run(sandbox.connect(), "md5sum /dev/shm/kept") == digest


@needs_firecracker
@pytest.mark.timeout(10 * PATIENCE)
def test_with_asynchronous_disks_a_guest_answers_while_a_read_waits(new_server, registry):
    server, is_waiting, may_answer = new_server, threading.Event(), threading.Event()
    may_answer.set()

    def hold_back(method, path):
        if method == "GET" and "/blobs/" in path and not may_answer.is_set():
            is_waiting.set()
            may_answer.wait(PATIENCE)

    with s3.S3(server.directory / "s3") as bucket, s3.Proxy(bucket, fault=hold_back) as proxy:
        settings = {"AENV_ASYNC_DISKS": "true", "AENV_POOL_SIZE": "0", **proxy.environment}
        server.start(env=settings)
        try:
            server.cli("pull", registry.image("static"), "--memory", "256")
            sandbox_id = server.start_sandbox("static")
            options = {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key}
            sandbox = Sandbox.connect(sandbox_id, request_timeout=PATIENCE, **LASTING, **options)
            noise = random.Random(1).randbytes(4 * MIB)
            sandbox.files.write("/noise", noise)
            server.cli("pause", sandbox_id, "--disk-only")
            server.cli("store", "wait", sandbox_id)
            server.settle()
            server.stop()
            shutil.rmtree(server.home / "cache")
            server.start(env=settings)
            sandbox.connect(**LASTING)
            sandbox.files.write("/dev/shm/note", "in memory")
            assert sandbox.files.exists("/noise")

            may_answer.clear()
            with ThreadPoolExecutor() as threads:
                read = threads.submit(sandbox.files.read, "/noise", format="bytes", request_timeout=2 * PATIENCE)
                assert is_waiting.wait(PATIENCE)
                assert sandbox.files.read("/dev/shm/note") == "in memory"
                assert not read.done()
                may_answer.set()
                assert read.result() == noise
            sandbox.pause()
            assert sandbox.connect().files.read("/dev/shm/note") == "in memory"
        finally:
            may_answer.set()
            server.stop()
