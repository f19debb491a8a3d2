"""Trees into and out of a sandbox, and forwarded ports."""

import gzip
import io
import json
import os
import random
import socket
import tarfile

import httpx
import pytest

from harness import MIB, PATIENCE, host
from harness.guest import background, run
from harness.relay import Relay
from harness.server import assert_refused

LISTING = "find . -printf '%p %y %m %n %Ts %l\\n' | LC_ALL=C sort; find . -type f -exec md5sum {} + | LC_ALL=C sort"

# Each listener answers, once the request has ended, with its own address and the request.
ECHO = """
import select, socket
listeners = [socket.create_server(place) for place in [("0.0.0.0", 7001), ("127.0.0.1", 7002)]]
listeners.append(socket.create_server(("::1", 7003), family=socket.AF_INET6))
print("ready", flush=True)
while True:
    listener = select.select(listeners, [], [])[0][0]
    with listener.accept()[0] as peer:
        peer.sendall(listener.getsockname()[0].encode() + peer.makefile("rb").read())
"""


def tar_of(*entries):
    """A tar of entries that are each a name, contents or None for a directory, and other attributes."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, contents, attributes in entries:
            entry = tarfile.TarInfo(name).replace(**attributes)
            entry.type, entry.size = (tarfile.DIRTYPE, 0) if contents is None else (tarfile.REGTYPE, len(contents))
            tar.addfile(entry, io.BytesIO(contents or b""))
    return archive.getvalue()


def archive(server, sandbox, method, content=None, **query):
    token = server.info(sandbox.sandbox_id)["envdAccessToken"]
    return server.agent(sandbox.sandbox_id, token, method, "/archive", params=query, content=content)


def test_a_tree_goes_there_and_back(server, sandbox, tmp_path):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(parents=True)
    (tree / "large").write_bytes(random.Random(1).randbytes(3 * MIB))
    (tree / ("a b&é" * 30)).write_text("a long name")
    script = "ln large again; ln -s ../missing link; chmod 751 large; chmod 700 empty; touch -hd @1500000000 * ."
    expected = host("sh", "-ec", f"{script}; {LISTING}", cwd=tree)

    server.cli("upload", sandbox.sandbox_id, tree, "a &b/copy")
    assert run(sandbox, f"cd ~/'a &b/copy'; {LISTING}") == expected.strip()
    assert run(sandbox, "find ~/'a &b' -printf '%u\\n' | sort -u") == "user"
    sandbox.pause()
    server.cli("download", sandbox.sandbox_id, "a &b/copy", tmp_path)
    assert host("sh", "-c", LISTING, cwd=tmp_path / "copy") == expected


@pytest.mark.host_only
def test_destinations_follow_cp_in_an_image_without_tools(server, static, tmp_path):
    sandbox_id = server.start_sandbox(static)
    source, back = tmp_path / "source", tmp_path / "back"
    source.mkdir()
    (source / "file").write_text("text")
    for local, remote in [("", "/new"), ("", "/new"), ("/.", "/new/source/"), ("/file", "/new/renamed")]:
        server.cli("upload", sandbox_id, f"{source}{local}", remote)
    server.cli("download", sandbox_id, "/new", back)
    server.cli("download", sandbox_id, "/new/source/file", f"{back}/made/")
    found = {str(path.relative_to(back)): path.read_text() for path in back.rglob("*") if path.is_file()}
    assert found == dict.fromkeys(["file", "source/file", "renamed", "made/file"], "text")

    for arguments, cause in [
        (["upload", sandbox_id, tmp_path / "absent", "/"], "absent"),
        (["upload", sandbox_id, source, "/cat"], "not a directory"),
        (["upload", "-u", "stranger", sandbox_id, source, "/"], "stranger"),
        (["download", sandbox_id, "/absent", tmp_path / "a/b"], "has no .*absent"),
        (["download", sandbox_id, "/new", source / "file"], "not a directory"),
    ]:
        assert_refused(server.cli(*arguments, check=False), cause)
    assert sorted(os.listdir(tmp_path)) == ["back", "source"]


@pytest.mark.host_only
def test_a_download_stays_inside_its_destination(server, sandbox, tmp_path):
    outside, copy = tmp_path / "outside", tmp_path / "copy"
    outside.mkdir()
    (outside / "file").write_text("mine")
    run(
        sandbox,
        f"mkdir tree; cd tree; ln -s {outside} a; ln -s {outside}/file b; mkfifo pipe; install -m 4755 /dev/null c",
    )
    assert "left out" in server.cli("download", sandbox.sandbox_id, "tree", copy).stderr
    assert (sorted(os.listdir(copy)), (copy / "c").stat().st_mode & 0o7777) == (["a", "b", "c"], 0o755)

    run(sandbox, "cd tree; rm a b; mkdir a; echo theirs | tee a/file b")
    assert_refused(server.cli("download", sandbox.sandbox_id, "tree/.", copy, check=False), "not a directory")
    run(sandbox, "rm -r tree/a")
    server.cli("download", sandbox.sandbox_id, "tree/.", copy)
    assert ((copy / "b").read_text(), (outside / "file").read_text()) == ("theirs\n", "mine")


@pytest.mark.host_only
def test_an_interrupted_transfer_is_a_failure(server, sandbox, tmp_path):
    run(sandbox, f"head -c {2 * MIB} /dev/zero >large; mkdir into; echo old >into/file")
    (tmp_path / "large").write_text("old")
    with Relay(server.port, limit=MIB, cuts=1) as relay:
        result = server.cli("download", "--url", relay.url, sandbox.sandbox_id, "large", tmp_path, check=False)
    assert_refused(result, "incomplete")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"large": "old"}

    tar = tar_of(("file", random.Random(1).randbytes(4096), {}))
    for cut in [b"", tar[:2000], gzip.compress(tar)[:2000], b"not a tar" * 100]:
        assert archive(server, sandbox, "PUT", cut, path="into").status_code == 400
    assert run(sandbox, "ls -A into; cat into/file") == "file\nold"
    assert archive(server, sandbox, "PUT", tar[: 512 + 4096], path="into").status_code == 400

    # The kernel overstates the length of this file, so packing fails there, after the reply has begun.
    run(sandbox, "cp large into/file; cp large into/other")
    last = run(sandbox, "ls -U into | tail -n 1")
    bind = f"mount(b'/sys/devices/system/cpu/online', b'/home/user/into/{last}', None, 4096, None)"
    run(sandbox, f'python3 -c "import ctypes; exit(ctypes.CDLL(None).{bind})"', user="root")
    with pytest.raises(httpx.TransportError):
        archive(server, sandbox, "GET", path="into")


@pytest.mark.host_only
def test_owners_are_the_users_or_the_archives(server, sandbox):
    tar = tar_of(
        (".", None, {"mode": 0o750}),
        ("implied/named", b"", {"uname": "daemon", "gname": "tty", "uid": 77, "gid": 77, "mode": 0o4755}),
        ("numbered", b"", {"uname": "stranger", "gname": "strangers", "uid": 77, "gid": 78}),
    )
    run(sandbox, "mkdir -m 711 /tmp/old")
    for path, query in [("/tmp/new", {"username": "2:3"}), ("/tmp/old", {"username": "root", "owners": "keep"})]:
        assert archive(server, sandbox, "PUT", gzip.compress(tar), path=path, **query).status_code == 204
    owners = "stat -c '%u:%g %a' . implied implied/named numbered"
    assert run(sandbox, owners, cwd="/tmp/new", user="root") == "2:3 750\n2:3 755\n2:3 4755\n2:3 644"
    assert run(sandbox, owners, cwd="/tmp/old") == "1000:1000 711\n0:0 755\n1:5 4755\n77:78 644"
    with tarfile.open(fileobj=io.BytesIO(archive(server, sandbox, "GET", path="/tmp/old/numbered").content)) as back:
        assert [(entry.name, entry.uid, entry.gid) for entry in back] == [("numbered", 77, 78)]


def test_forwarded_ports_reach_loopback_listeners(server, sandbox):
    sandbox.files.write("echo.py", ECHO)
    assert next(iter(background(sandbox, "python3 echo.py")))[0].startswith("ready")

    def exchange(port, request=b""):
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    with server.spawn("port-forward", sandbox.sandbox_id, "0:7001", "0:7002", "0:7003", "0:7004") as command:
        printed = json.loads("".join(iter(command.stdout.readline, "]\n")) + "]")
        *ports, closed = (int(entry["local"].split(":")[1]) for entry in printed)
        assert [exchange(port) for port in ports] == [b"0.0.0.0", b"127.0.0.1", b"::1"]
        assert_refused(server.cli("port-forward", sandbox.sandbox_id, f"{closed}:1", check=False), "in use")
        with pytest.raises(ConnectionError):
            exchange(closed)
        assert "7004" in command.stderr.readline()

        sandbox.pause()
        sandbox.connect()
        data = random.Random(1).randbytes(MIB)
        unchanged = exchange(ports[1], data) == b"127.0.0.1" + data
        assert unchanged

        sandbox.kill()
        socket.create_connection(("127.0.0.1", closed), PATIENCE).close()
        assert command.wait(PATIENCE) == 1
        assert "deleted" in command.stderr.read()


@pytest.mark.host_only
def test_loopback_listeners_can_be_kept_private(server):
    request = {"templateID": "base", "timeout": PATIENCE, "network": {"exposeLocalhostPorts": False}}
    sandbox_id = server.api("POST", "/v2/sandboxes", 201, json=request).json()["sandboxID"]
    with server.spawn("exec", sandbox_id, "python3", "-c", ECHO) as command:
        assert command.stdout.readline() == "ready\n"
        upgrade = {"Connection": "upgrade", "Upgrade": "tcp"}
        replies = [
            server.api("GET", f"/sandboxes/{sandbox_id}/ports/{port}", headers=upgrade) for port in (7002, 7003, 7001)
        ]
    assert [reply.status_code for reply in replies] == [502, 502, 101]


def test_an_upload_leaves_existing_directories_and_links_as_they_are(server, sandbox, tmp_path):
    (tmp_path / "etc").mkdir(0o700)
    (tmp_path / "etc/new").write_text("new")
    run(sandbox, "echo old >file; ln -s file link")
    server.cli("upload", sandbox.sandbox_id, f"{tmp_path}/.", "/")
    server.cli("upload", sandbox.sandbox_id, tmp_path / "etc/new", "link")
    assert run(sandbox, "stat -c '%U %a' /etc; readlink link; cat /etc/new file") == "root 755\nfile\nnewnew"
    assert_refused(server.cli("download", sandbox.sandbox_id, "/proc/meminfo", tmp_path, check=False), "cat")
