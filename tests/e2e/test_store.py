"""Sandboxes whose data is in a real S3 server, behind a small cache."""

import json
import shutil
import subprocess
import threading

import pytest
from e2b import Sandbox

from harness import MIB, PATIENCE, host, images, s3, seeded, wait_for
from harness.guest import ask_witness, run, start_witness
from harness.server import assert_refused, binary


@pytest.fixture
def bucket(new_server):
    with s3.S3(new_server.directory / "s3") as bucket:
        yield bucket
        if new_server.processes():
            new_server.stop()


def options(server):
    return {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key, "request_timeout": PATIENCE}


def attach(server, sandbox_id):
    return Sandbox.connect(sandbox_id, timeout=10 * PATIENCE, **options(server))


def forget_home(server):
    """Stops the server, and deletes all that it has but the guest kernel."""
    server.stop()
    for entry in server.home.iterdir():
        if entry.name != "guest":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def stored_bytes(server):
    server.settle()
    return server.json("store", "gc", "--grace", "0")["keptBytes"]


@pytest.mark.long
@pytest.mark.host_only
@pytest.mark.timeout(10 * PATIENCE)
def test_the_block_server_takes_new_credentials_from_a_profile_while_it_runs(new_server, registry, bucket):
    server, printed, config = new_server, new_server.directory / "printed", new_server.directory / "aws-config"

    def issue(block_servers_secret):
        # They expire soon, so the command is run again soon. Only the server itself has AENV_STORE.
        keys = json.dumps({"Version": 1, "AccessKeyId": s3.KEY, "SecretAccessKey": "%s", "Expiration": "%s"})
        secret = f'$([ -n "$AENV_STORE" ] && echo {s3.SECRET} || echo {block_servers_secret})'
        printed.write_text(f"printf '{keys}' {secret} $(date -Is -d '4 seconds')")

    issue("revoked")
    endpoint = bucket.environment["AWS_ENDPOINT_URL"]
    config.write_text(f"[profile store]\nendpoint_url = {endpoint}\ncredential_process = sh {printed}\n")
    profile = {"AWS_CONFIG_FILE": str(config), "AWS_PROFILE": "store", "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9"}
    server.start(env={"AENV_STORE": bucket.environment["AENV_STORE"], **profile})
    server.cli("pull", registry.image("debian"), "--name", "base", "--memory", "256")
    status = "/templates/base/storage"
    error = wait_for(lambda: server.api("GET", status, 200, params={"wait": 1}).json().get("error"), "the refusal")
    assert "denied access" in error
    block_server = server.block_server()

    issue(s3.SECRET)
    assert server.json("store", "wait", "base") == {"storage": "stored"}
    assert server.block_server() == block_server


@pytest.mark.host_only
@pytest.mark.timeout(10 * PATIENCE)
def test_a_new_server_carries_on_from_the_store_alone(new_server, registry, bucket):
    server, dice = new_server, seeded("damaged replies")
    with s3.Proxy(bucket) as proxy:
        server.start(env=proxy.environment)
        server.cli("pull", registry.image("debian"), "--name", "base", "--memory", "256")
        sandbox = attach(server, server.start_sandbox("base", "--metadata", "run=7"))
        secret = start_witness(sandbox)
        digests = run(
            sandbox, "head -c 4M /dev/urandom | tee noise >/dev/shm/noise; md5sum noise /dev/shm/noise /bin/bash"
        )
        taken = server.json("snapshot", "create", sandbox.sandbox_id, "--name", "kept")["snapshotID"]
        deleted = server.json("snapshot", "create", sandbox.sandbox_id)["snapshotID"]
        server.cli("store", "wait", deleted)
        server.cli("snapshot", "delete", deleted)

        server.cli("template", "label", "base", "kept=too")
        server.cli("checkpoint", "create", "saved", "--metadata", "run=7", "--wait")

        # An outage delays the upload, and nothing else. One that cut a writer short would leave its pin for 15 minutes.
        server.settle()
        proxy.fault = lambda _method, _path: 403
        assert server.json("pause", sandbox.sandbox_id)["storage"] == "local"
        status = f"/sandboxes/{sandbox.sandbox_id}/storage"
        wait_for(lambda: "error" in server.api("GET", status, 200, params={"wait": 1}).json(), "the failure to show")
        proxy.fault = lambda _method, _path: None
        assert server.json("store", "wait", sandbox.sandbox_id) == {"storage": "stored"}
        assert [entry["storage"] for entry in server.json("list") + server.json("snapshot", "list")] == ["stored"] * 2
        stored_bytes(server)
        before = server.json("list"), server.json("snapshot", "list"), server.json("template", "list")[0]["templateID"]

        forget_home(server)
        server.start(env=proxy.environment)
        added = {"templates": 1, "snapshots": 1, "pausedSandboxes": 1, "errors": []}
        assert server.json("store", "import") == added
        assert server.json("store", "import") == dict.fromkeys(added, 0) | {"errors": []}
        assert (
            server.json("list"),
            server.json("snapshot", "list"),
            server.json("template", "list")[0]["templateID"],
        ) == before

        assert server.json("template", "inspect", "base")["labels"] == {"kept": "too"}
        assert [entry["sandboxID"] for entry in server.json("checkpoint", "restore", "saved")] == [sandbox.sandbox_id]
        server.cli("checkpoint", "delete", "saved")

        # A tenth of the replies are damaged on the way, and one stalls.
        faults = ["stall"]
        proxy.fault = lambda method, path: (
            (faults.pop() if faults else dice.choice(["cut", "corrupt", 503] + [None] * 37))
            if method == "GET" and "/blobs/" in path
            else None
        )
        check = "echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null; md5sum noise /dev/shm/noise /bin/bash"
        for restored in (attach(server, sandbox.sandbox_id), attach(server, server.start_sandbox(taken))):
            assert (ask_witness(restored), run(restored, check)) == ((secret, 2), digests)
        proxy.fault = lambda _method, _path: None
        cache = server.json("cache", "status")
        assert 0 < cache["fetchedBytes"] < stored_bytes(server) / 2
        assert 0 < cache["hitRate"] < 1

        # The base layer is known again, so it is neither converted nor stored twice.
        server.kill_sandboxes()
        with_one_image = stored_bytes(server)
        pulled = server.cli("pull", registry.image("derived"), "--memory", "256")
        assert "already here" in pulled.stderr
        assert stored_bytes(server) - with_one_image < MIB

        server.cli("template", "delete", "base", "kept", "derived")
        dry_run = ["store", "gc", "--grace", "0", "--dry-run"]
        wait_for(lambda: server.json(*dry_run)["keptBytes"] < 32 * MIB, "the roots to be withdrawn")
        assert server.json(*dry_run)["removedBytes"] > 64 * MIB
        # What is left is the drive of kernel modules, which a server always holds.
        assert stored_bytes(server) < 32 * MIB


@pytest.mark.host_only
@pytest.mark.long
@pytest.mark.timeout(20 * PATIENCE)
def test_sandboxes_run_over_a_hundred_times_the_cache(new_server, registry, bucket):
    server, dice = new_server, seeded("heavy images")
    bound = 32 * MIB
    server.start("--cache-size", str(bound), "--pool-size", "0", env=bucket.environment)
    contents = {}
    for name in "abcd":
        files = {f"data/{number}": dice.randbytes(MIB // 4) for number in range(100 * bound // MIB)}
        contents[name] = {path: files[path] for path in dice.sample(sorted(files), 96)}
        registry.layout.add(f"heavy-{name}", {"data": None, **files}, {}, "static")
        server.cli("pull", f"oci:{registry.layout.only(f'heavy-{name}')}", "--name", name, "--memory", "128")
    assert stored_bytes(server) > 100 * bound
    assert {path.name for path in (server.home / "local/blobs").iterdir()} == server.base_blobs()

    largest, done = [0], threading.Event()

    def watch():
        while not done.wait(0.05):
            largest[0] = max(largest[0], int(host("du", "-sB1", server.home / "cache").split()[0]))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for name, files in contents.items():
            sandbox = attach(server, server.start_sandbox(name))
            files["note"] = dice.randbytes(1000)
            sandbox.files.write("/note", files["note"])
            sandbox.pause()
            server.cli("store", "wait", sandbox.sandbox_id)
            server.settle()
            sandbox.connect()
            assert all(sandbox.files.read(f"/{path}", format="bytes") == data for path, data in files.items())
            sandbox.kill()
    finally:
        done.set()
        watcher.join()
    assert bound / 2 < largest[0] <= bound
    assert server.json("cache", "status")["fetchedBytes"] > 4 * bound


@pytest.mark.long
def test_an_image_starts_cold_with_drives_that_outlast_a_pause(server, registry):
    registry.layout.add("data", {"set": None, "set/one": b"1\n", "other": b"2\n"}, {})
    registry.push("data")
    source = {"image": registry.image("data")}
    drives = [
        {"driveID": "reference", "source": source, "subPath": "set"},
        {"driveID": "scratch", "source": source, "readOnly": False, "mountPath": "/scratch", "diskSizeMB": 16},
    ]
    body = {"image": registry.image("debian"), "memoryMB": 256, "diskSizeMB": 70 << 10, "timeout": 10 * PATIENCE}
    body |= {"attachedDrives": drives, "extraBootArgs": "mine=1", "envVars": {"GIVEN": "yes"}}
    sandbox = Sandbox.connect(server.api("POST", "/sandboxes-cold", 201, json=body).json()["sandboxID"])

    def root(command):
        return run(sandbox, command, user="root")

    assert root("cat /mnt/reference/one /scratch/other; echo $GIVEN; grep -o mine=1 /proc/cmdline").split() == [
        "1",
        "2",
        "yes",
        "mine=1",
    ]
    assert 66 << 10 < int(root("df -m --output=size / | tail -1")) <= 70 << 10
    assert "Read-only" in root("touch /mnt/reference/new 2>&1; echo kept >/scratch/new")
    assert "No space left" in root("head -c 20M /dev/zero 2>&1 >/scratch/large; rm /scratch/large")
    sandbox.pause()
    sandbox.connect()
    server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/pause", 204, json={"memory": False})
    sandbox.connect()
    assert root("cat /scratch/new /mnt/reference/one").split() == ["kept", "1"]

    for bad in ({"diskSizeMB": 0}, {"attachedDrives": [{**drives[0], "mountPath": "/proc"}]}, {"extraBootArgs": "\n"}):
        server.api("POST", "/sandboxes-cold", 400, json=body | bad)
    assert_refused(server.cli("start", "-d", "--cold", registry.image("absent"), check=False), "absent")


@pytest.mark.host_only
def test_an_image_serves_as_a_template_and_is_prepared_once(server, registry):
    registry.layout.add("once", {"marker": b"once"}, {}, "static")
    registry.push("once")
    start = [binary(), "start", "-d", registry.image("once"), "--memory", "128"]
    starting = [subprocess.Popen(start, env=server.environment(), stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait(3 * PATIENCE) for process in starting] == [0] * 3
    started = [entry["sandboxID"] for entry in server.json("list")]
    assert len({server.snapshot_of(sandbox) for sandbox in started}) == 1
    assert [Sandbox.connect(sandbox).files.read("/marker") for sandbox in started] == ["once"] * 3
    assert Sandbox.create(registry.image("once")).files.read("/marker") == "once"


@pytest.mark.host_only
@pytest.mark.long
def test_a_pushed_snapshot_is_read_in_place_from_its_registry(server, sandbox, registry, new_server):
    run(sandbox, "echo only cached so far >note")
    taken = sandbox.create_snapshot().snapshot_id
    pushed = server.json("push", taken, registry.image("published:1"))["imageRef"]
    assert "@sha256:" in pushed

    with images.serve(registry.directory, private=True) as private:
        new_server.start("--image-metadata-key", "image")
        image = f"{private}/e2e/published:1"
        assert_refused(new_server.cli("start", "-d", "--cold", image, check=False), "login|credentials|auth")
        login = dict(zip(("username", "password"), images.LOGIN.split(":", 1), strict=True))
        created = new_server.api("POST", "/sandboxes-cold", 201, json={"image": image, "credentials": login})
        cold = attach(new_server, created.json()["sandboxID"])
        assert run(cold, "cat note; whoami").split("\n") == ["only cached so far", "user"]
        assert new_server.json("cache", "status")["fetchedBytes"] < 32 * MIB
        assert stored_bytes(new_server) < MIB
        cold.pause()
        new_server.stop()
        shutil.rmtree(new_server.home / "cache")
        new_server.start("--image-metadata-key", "image")
        assert run(cold.connect(), "git --version").startswith("git version")
        cold.kill()

    named = Sandbox.create(metadata={"image": registry.image("static")}, **options(new_server))
    assert named.files.exists("/cat")
