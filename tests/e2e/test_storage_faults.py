"""What a client is told when stored data is damaged, the store or the block server is away, or the disk is full."""

import contextlib
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, catalog, host, logs, wait_for
from harness.guest import background, create, run


def pause_into_store(server, sandbox):
    """Pauses it, and waits until its own blobs are only in the store. Returns its manifest."""
    sandbox.pause()
    server.cli("store", "wait", sandbox.sandbox_id)
    # The pool would keep a machine for it, and so its local files, for some minutes.
    server.restart()
    manifest = catalog.manifest(server, server.snapshot_of(sandbox.sandbox_id))
    own = [manifest[part]["layers"][-1]["id"] for part in ("disk", "memory")]
    wait_for(lambda: not any((server.home / "local/blobs" / blob).exists() for blob in own), "local copies to go")
    return manifest


def top_layer(server, manifest, part):
    """The file in the store of the latest layer of `disk` or `memory`."""
    blob = manifest[part]["layers"][-1]["id"]
    [(location,)] = catalog.query(server, "SELECT location FROM locations WHERE blob_id = ?", blob)
    digest = json.loads(location)["digest"].removeprefix("sha256:")
    return server.home / "store/blobs" / digest[:2] / digest


def resume(server, sandbox):
    return server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", json={"timeout": 10 * PATIENCE})


def assert_invites_a_retry(response, cause):
    assert response.status_code == 503, response.text
    assert response.headers.get("should-retry") != "false"
    assert cause in response.json()["message"]
    assert "damaged" not in response.json()["message"]


@pytest.mark.parametrize(("part", "file"), [("disk", "copy"), ("memory", "/dev/shm/noise")])
def test_a_flipped_bit_fails_the_call_and_not_the_command(server, sandbox, part, file):
    run(sandbox, "head -c 1M /dev/urandom >/dev/shm/noise")
    if part == "disk":
        # Direct, so that the guest keeps no copy of what is on its disk.
        run(sandbox, "dd if=/dev/shm/noise of=copy bs=1M oflag=direct; sync")
    # Two samples of one page. Only in the page itself, and in no program's buffer, do they lie at this distance.
    first, second = (
        bytes.fromhex(run(sandbox, f"dd if=/dev/shm/noise bs=32 skip={skip} count=1 | od -An -v -tx1"))
        for skip in (16_400, 16_432)
    )
    bystander = create()
    layer = top_layer(server, pause_into_store(server, sandbox), part)
    stored = bytearray(layer.read_bytes())
    position = stored.index(first)
    while not stored.startswith(second, position + 1024):
        position = stored.index(first, position + 1)
    stored[position] ^= 1
    layer.write_bytes(stored)

    resumed = resume(server, sandbox)
    if part == "memory" and not resumed.is_success:
        # The guest woke up on a page beside the damaged one, and that was read ahead.
        assert "fails its checksum" in resumed.json()["message"]
        logs.journal.expected.append("fails its checksum")
        return
    assert resumed.is_success, resumed.text
    result = server.cli("exec", sandbox.sandbox_id, "md5sum", file, check=False)
    assert (result.returncode, result.stdout) == (125, ""), result.stderr
    assert "fails its checksum" in result.stderr
    assert "Input/output error" not in result.stderr
    assert "fails its checksum" in server.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()["message"]
    assert run(bystander, "echo well") == "well"
    server.api("DELETE", f"/sandboxes/{sandbox.sandbox_id}")
    assert server.machines_in_use() == 1


@pytest.mark.host_only
@pytest.mark.expects_errors("is missing from the store")
def test_a_store_that_is_away_invites_a_retry_and_only_missing_data_is_damage(server, sandbox):
    run(sandbox, "echo kept >file; sync")
    memory = top_layer(server, pause_into_store(server, sandbox), "memory")
    snapshot = server.json("snapshot", "create", sandbox.sandbox_id)["snapshotID"]
    server.settle()

    # What an unmounted store leaves behind.
    empty = server.directory / "mount-point"
    empty.mkdir()
    host("mount", "--bind", empty, server.home / "store")
    try:
        assert_invites_a_retry(resume(server, sandbox), "the store")
        assert_invites_a_retry(server.api("POST", "/v2/sandboxes", json={"templateID": snapshot}), "the store")
    finally:
        host("umount", "--lazy", server.home / "store")
        empty.rmdir()

    aside = memory.rename(server.directory / "aside")
    try:
        response = resume(server, sandbox)
    finally:
        aside.rename(memory)
    assert (response.status_code, response.json()["error_code"]) == (500, "snapshot_damaged")
    assert run(sandbox.connect(), "cat file") == "kept"
    server.cli("snapshot", "delete", snapshot)


@pytest.mark.host_only
def test_a_home_of_the_first_release_does_not_take_a_bare_mount_point_for_its_store(server, sandbox):
    pause_into_store(server, sandbox)
    server.terminate()
    (server.home / "local/last-store").unlink()
    catalog.query(server, "DELETE FROM facts WHERE name = 'store_remembered'")
    empty = server.directory / "mount-point"
    empty.mkdir()
    host("mount", "--bind", empty, server.home / "store")
    try:
        server.start()
        assert "mount it" in server.cli("store", "gc", check=False).stderr
    finally:
        host("umount", "--lazy", server.home / "store")
    empty.rmdir()
    server.cli("store", "gc")


@pytest.mark.host_only
def test_a_stopped_block_server_invites_a_retry_and_is_not_ready(server, sandbox):
    run(sandbox, "echo kept >file")
    pause_into_store(server, sandbox)
    # Unlike the template, it has no machine in the pool, which could start without the block server.
    snapshot = sandbox.create_snapshot().snapshot_id
    server.settle()
    server.api("GET", "/ready", 204)
    _keeper, worker = server.block_server()
    os.kill(worker, signal.SIGSTOP)
    try:
        wait_for(lambda: server.api("GET", "/ready").status_code == 503, "the server not to be ready")
        with ThreadPoolExecutor() as threads:
            resumed = threads.submit(resume, server, sandbox)
            created = threads.submit(server.api, "POST", "/v2/sandboxes", json={"templateID": snapshot})
            assert "block server" in server.api("GET", "/ready", 503).text
    finally:
        os.kill(worker, signal.SIGCONT)
    assert_invites_a_retry(resumed.result(), "block server")
    assert_invites_a_retry(created.result(), "block server")

    wait_for(lambda: server.api("GET", "/ready").status_code == 204, "the server to be ready")
    assert run(sandbox.connect(), "cat file") == "kept"
    assert server.machines_in_use() == 1
    server.cli("snapshot", "delete", snapshot)


@pytest.fixture
def cramped(server, new_server):
    """Another server, with the shared one's templates, whose whole home is a filesystem of its own."""
    server.settle()
    home, store = new_server.home, new_server.directory / "store"
    shutil.copytree(server.home / "store", store, copy_function=os.link)
    guest = (home / "guest").readlink()
    host("mount", "-t", "tmpfs", "-o", "size=1G", "tmpfs", home)
    try:
        (home / "guest").symlink_to(guest)
        settings = {"AENV_STORE": str(store), "AENV_POOL_SIZE": "0"}
        new_server.start(env=settings).cli("store", "import")
        yield new_server, settings
    finally:
        try:
            host("mount", "-o", "remount,size=2G", home)
            new_server.stop()
        finally:
            host("umount", "--lazy", home)


def fill(home):
    """Takes every free byte, as a program beside the server might."""
    with contextlib.suppress(OSError), (home / "filler").open("ab", buffering=0) as file:
        while file.write(bytes(MIB)):
            pass
    assert shutil.disk_usage(home).free == 0


def test_a_full_home_still_deletes_keeps_deadlines_and_restarts(cramped):
    server, settings = cramped
    home = server.home
    options = {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key}
    writer, expiring = create(**options), create(**options)
    host("mount", "-o", f"remount,size={shutil.disk_usage(home).used + 40 * MIB}", home)
    background(writer, "dd if=/dev/zero of=big bs=1M count=200 oflag=direct").disconnect()
    wait_for(lambda: "No space left" in (home / "run/block/log").read_text(), "the guest's writes to wait")
    assert MIB < shutil.disk_usage(home).free < 20 * MIB

    for _ in range(20):
        fill(home)
        server.api("POST", f"/sandboxes/{expiring.sandbox_id}/timeout", 204, json={"timeout": 10 * PATIENCE})
    fill(home)
    server.api("POST", f"/sandboxes/{expiring.sandbox_id}/timeout", 204, json={"timeout": 1})
    wait_for(lambda: server.state(expiring.sandbox_id) is None, "the deadline to end it")

    server.terminate()
    fill(home)
    server.start(env=settings)
    assert server.state(writer.sandbox_id) == "running"
    fill(home)
    assert Sandbox.kill(writer.sandbox_id, **options)
    wait_for(lambda: not any((home / "local/writable").iterdir()), "its disk to be freed")

    server.stop()
    fill(home)
    server.start(env=settings)
    fill(home)
    server.cli("template", "delete", "base")
