"""Volumes, through the command line, the E2B SDK and the routes."""

import asyncio
import contextlib
import errno
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import AsyncSandbox, AsyncVolume, NotFoundException, SandboxException, Volume, VolumeException

from harness import MIB, catalog, leaks, outside, s3, seeded, volumes, wait_for
from harness.cluster import CENTRE, KEY, Cluster, Member, Postgres, bridge
from harness.guest import background, create, run, succeeds
from harness.server import assert_refused
from harness.teams import published, team
from harness.volumes import add, content, flag
from test_density import EAGER, shrunk
from test_storage_faults import cramped, fill  # noqa: F401
from test_stuck import BRIEF, restarted, silence_agent

MS_REMOUNT, MS_BIND = 32, 4096


@pytest.fixture
def server(server):
    yield server
    if not server.is_running:
        server.start()
    server.kill_sandboxes()
    volumes.delete_all(server)


def mounts(server, sandbox_id):
    return server.info(sandbox_id)["volumeMounts"]


def mount(sandbox, source, target, flags):
    """Makes the system call as root, since the image lacks the program, and returns its error's number or 0."""
    call = f'ctypes.CDLL(None, use_errno=True).mount(b"{source}", b"{target}", None, {flags}, None)'
    return int(run(sandbox, f"python3 -c 'import ctypes; print({call} and ctypes.get_errno())'", user="root"))


def users(server, name):
    volume = server.json("volume", "inspect", name)
    return volume["writer"], volume["readers"]


def test_one_writes_many_read_and_what_was_written_outlives_the_writer(server):
    server.cli("volume", "create", "data")
    writer = server.start_sandbox(*flag("data"))
    assert add(server, writer, 1) == {1}
    assert_refused(server.cli("start", "-d", *flag("data"), check=False), writer, "one writer", "data:ro")
    server.cli("volume", "create", "copy", "--from-volume", "data")
    assert add(server, writer, 2) == {1, 2}

    reader = server.start_sandbox(*flag("data", read_only=True))
    assert mounts(server, reader) == [{"name": "data", "path": volumes.PATH, "readOnly": True}]
    assert users(server, "data") == (writer, 1)
    assert "Read-only" in server.cli(*volumes.command(reader, 9), check=False).stderr
    server.cli("delete", writer)
    assert add(server, reader) == {1}
    assert_refused(server.cli("volume", "delete", "data", check=False), reader)

    script = "cat /data/*.mark; echo; cat /copy/*.mark"
    both = server.cli("run", "--volume", "/data=data", "--volume", "/copy=copy", "base", "--", "sh", "-c", script)
    assert both.stdout == "1\n2\n\n1\n"


def test_the_sdk_reaches_the_files_whether_or_not_a_sandbox_has_them(server):
    volume = Volume.create("files")
    assert [(entry.volume_id, entry.name) for entry in Volume.list()] == [(volume.volume_id, "files")]
    name, noise = "/a/b/ü &?#%.bin", seeded("noise").randbytes(MIB)
    volume.make_dir("/a/b", force=True, uid=1000)
    written = volume.write_file(name, noise, uid=1000, gid=7, mode=0o660)
    assert (written.path, written.size, written.uid, written.gid, written.mode) == (name, MIB, 1000, 7, 0o660)
    assert [entry.path for entry in volume.list("/", depth=3)] == ["/a", "/a/b", name]
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file(name, "other", force=False)
    with pytest.raises(NotFoundException):
        volume.write_file("/missing/file", "")

    sandbox = create(volume_mounts={"/mnt/one": volume, "/mnt/two": "files"})
    assert [entry["path"] for entry in sandbox.get_info().volume_mounts] == ["/mnt/one", "/mnt/two"]
    assert sandbox.files.read(f"/mnt/two{name}", format="bytes") == noise
    run(sandbox, "echo inside >/mnt/one/note; ln -s /etc/passwd /mnt/one/link")
    volume.make_dir("/bound")
    assert mount(sandbox, "/etc", "/mnt/one/bound", MS_BIND) == 0
    assert volume.list("/bound") == []
    assert volume.read_file("../../note") == "inside\n"
    with pytest.raises(NotFoundException):
        volume.read_file("/link")
    assert volume.update_metadata("/note", mode=0o600).mode == 0o600
    volume.remove("/a")
    with pytest.raises(SandboxException, match="one writer"):
        create(volume_mounts={"/mnt": volume})

    # The calls above were saved as they were answered, so not even this loses them.
    os.kill(server.machine_of(sandbox.sandbox_id)[1], signal.SIGKILL)
    wait_for(lambda: users(server, "files") == (None, 0), "the crash")
    again = Volume.connect(volume.volume_id)
    assert [(entry.name, entry.mode) for entry in again.list("/")] == [
        ("bound", 0o755),
        ("link", 0o777),
        ("note", 0o600),
    ]
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


@pytest.mark.long
def test_the_async_sdk_shares_files_with_a_sandbox(server):
    async def flow():
        volume = await AsyncVolume.create("files")
        await volume.write_file("/question", "6 * 7")
        sandbox = await AsyncSandbox.create(volume_mounts={"/data": volume})
        await sandbox.commands.run("echo $(($(</data/question))) >/data/answer")
        await sandbox.kill()
        return [entry.name for entry in await volume.list("/")], await volume.read_file("/answer")

    assert asyncio.run(flow()) == (["answer", "question"], "42\n")


def test_a_volume_follows_a_pause_a_fork_and_a_rollback(server):
    server.cli("volume", "create", "data")
    writer = server.start_sandbox(*flag("data"))
    add(server, writer, 1)
    snapshot = server.json("snapshot", "create", writer)["snapshotID"]
    add(server, writer, 2)
    child = server.json("fork", writer)[0]["sandbox"]["sandboxID"]
    assert mounts(server, child) == [{"name": "data", "path": volumes.PATH, "privateCopy": True}]
    assert add(server, child, 3) == {1, 2, 3}
    server.cli("delete", child)

    server.cli("rollback", writer, snapshot)
    assert add(server, writer, 4) == {1, 4}
    server.cli("pause", writer)
    assert users(server, "data") == (writer, 0)
    server.cli("delete", writer)
    # The snapshot's own copy is covered.
    assert add(server, server.start_sandbox(snapshot, *flag("data"))) == {1, 4}
    server.cli("snapshot", "delete", snapshot)


def test_bad_requests_are_refused_and_change_nothing(server):
    volume = server.api("POST", "/volumes", 201, json={"name": "data", "mode": "ro"}).json()
    other = server.api("POST", "/volumes", 201, json={"name": "other"}).json()
    for status, cause, body in [
        (400, "already", {"name": "data"}),
        (400, "letters", {"name": "a b"}),
        (400, "size", {"name": "a", "sizeMB": 0}),
        (400, "sizeMB", {"name": "a", "sizeMb": 1}),
        (400, "one of the two", {"name": "a", "image": "base", "fromVolume": "data"}),
        (404, "absent", {"name": "a", "fromVolume": "absent"}),
    ]:
        assert cause in server.api("POST", "/volumes", status, json=body).json()["message"]
    listed = server.api("GET", "/volumes", 200).json()
    assert [(entry["name"], "token" in entry) for entry in listed] == [("data", False), ("other", False)]

    entries = [
        ("data", "/a"),
        ("absent", "/b"),
        ("other", "c"),
        ("other", "/a/d"),
        ("data:rw", "/e"),
        ("other", "/sys"),
    ]
    body = {"volumeMounts": [{"name": name, "path": path} for name, path in entries]}
    message = server.api("POST", "/v2/sandboxes", 400, json=body).json()["message"]
    assert [index for index in range(len(entries)) if f"[{index}]" in message] == [1, 2, 3, 4, 5]
    for value in (
        "data",
        [{"name": "data"}],
        [{"name": "data", "path": "/a", "subPath": "b"}],
        body["volumeMounts"] * 2,
    ):
        server.api("POST", "/v2/sandboxes", 400, json={"volumeMounts": value})
    assert server.json("list") == []

    assert (
        content(server, volume | {"token": volume["token"] + "0"}, "GET", "dir", "/", 401).json()["code"]
        == "unauthorized"
    )
    content(server, volume | {"token": other["token"]}, "GET", "dir", "/", 403)
    server.api("GET", f"/volumecontent/{volume['volumeID']}/dir?path=/", 401)
    for path, params in [("", {}), ("/a\0", {}), ("/a", {"mode": 0o10000}), ("/a", {"uid": -1}), ("/a", {"depth": 1})]:
        assert content(server, volume, "PUT", "file", path, 400, params).json()["code"] == "bad_request"


def test_a_volume_is_its_teams_and_counts_toward_its_quota(server, static):
    theirs = server.json("volume", "create", "data")
    with published(server, static), team(server) as member:
        member.api("GET", f"/volumes/{theirs['volumeID']}", 404)
        member.api("POST", "/volumes", 404, json={"name": "copy", "fromVolume": theirs["volumeID"]})
        member.create(static, 400, volumeMounts=[{"name": theirs["volumeID"], "path": "/data"}])
        own = member.json("volume", "create", "data")
        assert [volume["volumeID"] for volume in member.json("volume", "list")] == [own["volumeID"]]
        assert "token" not in member.another("read-only").json("volume", "inspect", "data")
        assert_refused(server.cli("team", "delete", member.team, check=False), "volumes")

        member.cli("volume", "save", "data", "--wait")
        taken = member.json("usage")[0]["storageBytes"]
        assert taken > 0
        server.api("PATCH", f"/teams/{member.team}", 200, json={"maxStorageBytes": taken})
        member.api("POST", "/volumes", 429, json={"name": "more"})
        assert content(server, own, "PUT", "file", "/more", 429).json()["code"] == "storage_quota_exceeded"
        member.cli("volume", "delete", "data")


@pytest.mark.long
def test_a_volume_begins_as_a_directory_or_an_image_and_keeps_to_its_size(server, registry, tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/tool").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "inner/tool").chmod(0o755)
    (tmp_path / "link").symlink_to("inner/tool")
    server.cli("volume", "create", "local", "--from-dir", tmp_path, "--mode", "ro")
    server.cli("volume", "create", "template", "--image", "base")
    server.cli("volume", "create", "image", "--image", registry.image("static"))
    server.cli("volume", "create", "small", "--size-mb", "10")
    assert server.json("volume", "create", "large", "--from-volume", "small", "--size-mb", "102400")["sizeMB"] == 102400
    names = ("local", "template", "image", "small", "large")
    sandbox = create(volume_mounts={f"/{name}": name for name in names})
    assert run(sandbox, "/local/link; cmp /template/bin/bash /bin/bash; /image/cat /dev/null") == "ran"
    assert mount(sandbox, "", "/local", MS_REMOUNT) == errno.EACCES
    assert succeeds(sandbox, "head -c 8M /dev/zero >/small/first")
    assert not succeeds(sandbox, "head -c 4M /dev/zero >/small/second")
    assert int(run(sandbox, "df -BG --output=avail /large | tr -dc 0-9")) > 90
    sandbox.kill()

    small = server.json("volume", "inspect", "small")
    assert content(server, small, "PUT", "file", "/third", 409, content=bytes(4 * MIB)).json()["code"] == "volume_full"
    content(server, small, "GET", "path", "/third", 404)
    (tmp_path / "big").write_bytes(bytes(4 * MIB))
    too_small = server.cli("volume", "create", "tiny", "--from-dir", tmp_path, "--size-mb", "1", check=False)
    assert_refused(too_small, "was not made", "No space")
    assert_refused(server.cli("start", "-d", "--volume", "/etc/passwd=small", check=False), "/etc/passwd", "directory")
    linked = ("--volume", "/lib/here=small", "--volume", "/usr/lib/here=large")
    assert_refused(server.cli("start", "-d", *linked, check=False), "link", "/lib/here")
    assert {volume["name"]: volume["writer"] for volume in server.json("volume", "list")} == dict.fromkeys(names)


@pytest.mark.long
@pytest.mark.expects_errors("the worker ended with signal: 9")
def test_a_killed_server_loses_nothing_even_if_a_deadline_passes_meanwhile(server):
    for name in ("kept", "timed"):
        server.cli("volume", "create", name)
    kept, timed = (server.start_sandbox(*flag(name)) for name in ("kept", "timed"))
    assert add(server, kept, 1) == add(server, timed, 1) == {1}
    server.cli("volume", "save", "kept")
    add(server, kept, 2)
    server.crash()
    catalog.query(server, "UPDATE sandboxes SET end_at = 0 WHERE id = ?", timed)
    server.start()
    wait_for(lambda: server.state(timed) is None, "the deadline")
    assert volumes.read(server, "timed") == {1}

    os.kill(server.block_server()[1], signal.SIGKILL)
    assert add(server, kept, 3) == {1, 2, 3}
    server.cli("pause", kept)
    content(server, server.json("volume", "inspect", "kept"), "PUT", "file", "/new", 409)
    assert volumes.read(server, "kept") == {1, 2, 3}
    server.cli("resume", kept, "--disk-only")
    assert add(server, kept, 4) == {1, 2, 3, 4}
    server.cli("rollback", kept, "base")
    assert add(server, kept, 5) == {1, 2, 3, 4, 5}
    server.cli("timeout", kept, "0")
    wait_for(lambda: server.state(kept) is None, "the deadline")
    assert volumes.read(server, "kept") == {1, 2, 3, 4, 5}


@pytest.mark.long
@pytest.mark.expects_errors("its volumes have only what its guest had synced")
def test_a_guest_that_crashes_or_falls_silent_leaves_what_it_had_synced(server):
    server.cli("volume", "create", "data")
    crashing = create(volume_mounts={volumes.PATH: "data"})
    add(server, crashing.sandbox_id, 1)
    background(crashing, "sync; sleep 1; echo c >/proc/sysrq-trigger", user="root").disconnect()
    wait_for(lambda: server.state(crashing.sandbox_id) is None, "the panic")
    assert "what it had synced" in server.api("GET", f"/sandboxes/{crashing.sandbox_id}", 404).json()["message"]
    # A reader has to replay the journal.
    assert add(server, server.start_sandbox(*flag("data", read_only=True))) == {1}

    server.cli("restore", crashing.sandbox_id)
    assert add(server, crashing.sandbox_id, 2) == {1, 2}
    run(crashing, "sync")
    with restarted(server, AENV_AGENT_TIMEOUT=BRIEF):
        silence_agent(server, crashing)
        assert server.api("DELETE", f"/sandboxes/{crashing.sandbox_id}", 500).json()["error_code"] == "volume_not_saved"
        assert (server.state(crashing.sandbox_id), volumes.read(server, "data")) == (None, {1, 2})


@pytest.mark.long
def test_a_sandbox_that_has_shrunk_still_writes_its_volume(server):
    with server.configured(**EAGER):
        server.cli("volume", "create", "data")
        sandbox = create(volume_mounts={volumes.PATH: "data"})
        add(server, sandbox.sandbox_id, 1)
        # A guest that holds little memory is left alone.
        run(sandbox, "head -c 96M /dev/zero | tr '\\0' x >/dev/shm/ballast")
        shrunk(server, sandbox)
        assert add(server, sandbox.sandbox_id, 2) == {1, 2}
        sandbox.kill()
        assert volumes.read(server, "data") == {1, 2}


@pytest.mark.long
def test_a_pause_or_a_delete_that_fails_leaves_the_volume_writable(server):
    server.cli("volume", "create", "data")
    writer = server.start_sandbox(*flag("data"))
    for mark, (method, path, state) in enumerate([("POST", "/pause", "paused"), ("DELETE", "", "ended")]):
        with catalog.failing(server, "sandboxes", f"NEW.state = '{state}'"):
            server.api(method, f"/sandboxes/{writer}{path}", 500)
        assert mark in add(server, writer, mark)


@pytest.mark.long
@pytest.mark.expects_errors("its volumes lack the changes")
def test_a_full_disk_puts_a_writers_delete_off_for_a_while(cramped):  # noqa: F811
    server, settings = cramped
    for name in ("kept", "lost"):
        server.cli("volume", "create", name)
    kept, lost = (server.start_sandbox(*flag(name)) for name in ("kept", "lost"))
    assert add(server, kept, 1) == add(server, lost, 1) == {1}
    server.terminate()
    server.start(env=settings | {"AENV_AGENT_TIMEOUT": BRIEF})
    server.cli("volume", "save", "lost")
    add(server, lost, 2)
    fill(server.home)
    assert server.api("DELETE", f"/sandboxes/{kept}", 503).json()["error_code"] == "disk_full"
    wait_for(lambda: server.api("DELETE", f"/sandboxes/{lost}").status_code == 500, "the save to be given up")
    (server.home / "filler").unlink()
    server.cli("delete", kept)
    assert (volumes.read(server, "kept"), volumes.read(server, "lost")) == ({1}, {1})


@pytest.mark.long
def test_a_checkpoint_takes_a_volume_back_unless_another_has_written_it(server):
    server.cli("volume", "create", "data")
    writer = server.start_sandbox("--metadata", "run=7", *flag("data"))
    add(server, writer, 1)
    server.cli("checkpoint", "create", "first", "--metadata", "run=7")
    add(server, writer, 2)
    server.cli("delete", writer)
    server.cli("checkpoint", "restore", "first")
    assert (add(server, writer, 3), users(server, "data")) == ({1, 3}, (writer, 0))
    server.cli("delete", writer)

    other = server.start_sandbox(*flag("data"))
    assert add(server, other, 4) == {1, 3, 4}
    server.cli("delete", other)
    server.cli("checkpoint", "restore", "first")
    assert (add(server, writer, 5), users(server, "data")) == ({1, 5}, (None, 0))
    assert any("copy of its own" in entry["message"] for entry in server.json("logs", writer))
    server.cli("delete", writer)
    assert volumes.read(server, "data") == {1, 3, 4}
    server.cli("checkpoint", "delete", "first")


@pytest.mark.long
def test_a_rollback_never_undoes_what_another_wrote_in_between(server):
    server.cli("volume", "create", "data")
    first = server.start_sandbox(*flag("data"))
    add(server, first, 1)
    snapshot = server.json("snapshot", "create", first)["snapshotID"]
    server.cli("rollback", first, "base")
    os.kill(server.machine_of(first)[1], signal.SIGKILL)
    wait_for(lambda: server.state(first) is None, "the crash")
    server.cli("run", *flag("data"), "base", "--", "sh", "-c", f"echo 2 >{volumes.PATH}/2.mark")
    server.cli("restore", first)
    server.cli("rollback", first, snapshot)
    assert add(server, first, 3) == {1, 2, 3}
    server.cli("delete", first)
    assert volumes.read(server, "data") == {1, 2, 3}
    server.cli("snapshot", "delete", snapshot)


@pytest.mark.long
@pytest.mark.parametrize("ending", [["delete"], ["pause", "delete"]])
def test_every_write_that_a_program_was_told_of_is_in_the_volume(server, ending):
    volume = server.json("volume", "create", "data")
    with restarted(server, AENV_ALLOW_ENDPOINTS=outside.RESOLVER), outside.datagram_counter() as count:
        sandbox = create(volume_mounts={"/data": "data"})
        tell = f"echo >/dev/udp/{outside.RESOLVER}/{outside.COUNTED_PORT}"
        background(sandbox, f"while printf x >>/data/tally; do {tell}; sleep 0.01; done").disconnect()
        told = wait_for(count, "a write")
        for command in ending:
            server.cli(command, sandbox.sandbox_id)
        told += count()
    assert content(server, volume, "GET", "path", "/tally", 200).json()["size"] >= told


@pytest.mark.long
def test_racing_writers_take_turns_and_leave_nothing_behind(server):
    create().kill()
    volume = server.json("volume", "create", "data")
    body = {"volumeMounts": [{"name": "data", "path": volumes.PATH}], "timeout": 3600}
    with ThreadPoolExecutor(4) as pool:
        starts = list(pool.map(lambda _: server.api("POST", "/v2/sandboxes", json=body), range(4)))
        assert sorted(start.status_code for start in starts) == [201, 409, 409, 409]
        server.kill_sandboxes()
        # More saves than a chain may have layers.
        write = lambda mark: content(server, volume, "PUT", "file", f"/{mark}.mark", 201, content=str(mark))  # noqa: E731
        list(pool.map(write, range(48)))
    assert volumes.read(server, "data") == set(range(48))
    ((snapshot,),) = catalog.query(server, "SELECT snapshot_id FROM volumes")
    assert len(catalog.manifest(server, snapshot)["disk"]["layers"]) <= 33

    # A file that is open at a pause is still the volume's afterwards.
    sandbox = create(volume_mounts={volumes.PATH: "data"})
    run(sandbox, "mkfifo /tmp/go /tmp/done")
    background(sandbox, f"exec >{volumes.PATH}/48.mark; read </tmp/go; echo 48; echo >/tmp/done").disconnect()
    sandbox.pause()
    sandbox.connect()
    run(sandbox, "echo >/tmp/go; cat /tmp/done")
    sandbox.kill()
    assert volumes.read(server, "data") == set(range(49))
    wait_for(lambda: server.machines_in_use() == 0, "the guest of the content calls to end")


@pytest.mark.long
def test_the_store_keeps_volumes_through_collection_and_into_a_new_catalog(new_server, registry, tmp_path):
    server, settings = new_server, {"AENV_STORE": str(tmp_path / "store"), "AENV_POOL_SIZE": "0"}
    server.start(env=settings).cli("pull", registry.image("debian"), "--name", "base", "--memory", "256")
    server.cli("run", "base", "true")
    before = leaks.holdings(server)
    for name in ("free", "held"):
        server.cli("volume", "create", name)
        sandbox_id = server.start_sandbox(*flag(name))
        add(server, sandbox_id, 1)
        server.cli("volume", "save", name, "--wait")
        add(server, sandbox_id, 2)
        server.cli("pause" if name == "held" else "delete", sandbox_id)
    server.settle()
    server.cli("store", "gc", "--grace", "0")
    listed = [server.json("volume", "inspect", name) for name in ("free", "held")]
    assert [(volume["storage"], volume["writer"]) for volume in listed] == [("stored", None), ("stored", sandbox_id)]
    assert catalog.query(server, "SELECT fallback_id FROM volumes") == [(None,), (None,)]
    leaks.assert_released(server, before)

    server.stop()
    for directory in ("catalog", "local", "cache", "bases"):
        server.home.joinpath(directory).rename(tmp_path / directory)
    server.start(env=settings).cli("store", "import")
    assert [server.json("volume", "inspect", name) for name in ("free", "held")] == listed
    assert add(server, sandbox_id, 3) == {1, 2, 3}
    server.cli("delete", sandbox_id)
    assert (volumes.read(server, "free"), volumes.read(server, "held")) == ({1, 2}, {1, 2, 3})


@pytest.fixture
def cluster(supervise, pristine):
    """Its first node begins as a single server, whose catalog is then copied with a volume in it."""
    with contextlib.ExitStack() as stack:
        directories = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(next(directories)))
        store = stack.enter_context(s3.S3(Path(next(directories)), CENTRE))
        common = {"AENV_DATABASE": database.url, "AENV_POOL_SIZE": "0", "AENV_MEMORY_LIMIT": "4GiB"}
        gateway = stack.enter_context(supervise(Member("gateway", 10, common)))
        nodes = [stack.enter_context(supervise(Member("node", it, common | store.environment))) for it in (20, 21)]

        first = nodes[0]
        first.role = "serve"
        first.start(AENV_DATABASE="", AENV_API_KEY=KEY)
        first.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        first.cli("volume", "create", "data")
        cluster = Cluster(database, [gateway], nodes)
        cluster.writer = first.start_sandbox(*flag("data"))
        add(first, cluster.writer, 1)
        first.terminate()
        first.cli("migrate", "--home", first.home, "--database", database.url)
        first.role = "node"
        for member in (*nodes, gateway):
            member.start()
        cluster.wait_until_whole()
        cluster.store_port = store.environment["AWS_ENDPOINT_URL"].rpartition(":")[2]
        yield cluster
        gateway.kill_sandboxes()


@pytest.mark.long
@pytest.mark.host_only
def test_a_volume_moves_between_nodes_and_outlasts_the_loss_of_one(cluster):
    (gateway,), (first, second), writer = cluster.gateways, cluster.nodes, cluster.writer
    volume = gateway.json("volume", "inspect", "data")
    content(gateway, volume, "PUT", "file", "/2.mark", 201, content="2")
    with cluster.drained(first):
        assert cluster.node(gateway.info(writer)["nodeID"]) is second
        assert add(gateway, writer, 3) == volumes.read(gateway, "data") == {1, 2, 3}
    gateway.cli("volume", "save", "data", "--wait")

    with second.partitioned(f"tcp dport {cluster.store_port}"):
        add(gateway, writer, 4)
        assert gateway.json("volume", "save", "data")["storage"] == "local"
        second.lose_power()
    wait_for(lambda: users(gateway, "data") == (None, 0), "the node to be given up")
    assert_refused(gateway.cli("start", "-d", *flag("data"), check=False), "lost", "aenv volume revert data")
    gateway.cli("volume", "revert", "data")
    heir = gateway.start_sandbox(*flag("data"))
    assert add(gateway, heir, 5) == {1, 2, 3, 5}

    # The node that comes back must not bring its own contents with it.
    second.start()
    cluster.wait_until_whole()
    gateway.cli("delete", heir)
    with cluster.drained(first):
        assert volumes.read(gateway, "data") == {1, 2, 3, 5}
