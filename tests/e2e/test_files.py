"""Files and watches, through the Python SDK."""

import hashlib
import io
import random

import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException

from harness import MIB, PATIENCE, wait_for
from harness.guest import run


def test_write_and_read(sandbox):
    written = sandbox.files.write("new/dir/a b+ü%.txt", "first, and longer")
    assert written.path == "/home/user/new/dir/a b+ü%.txt"
    sandbox.files.write(written.path, "second")
    assert sandbox.files.read("~/new/dir/a b+ü%.txt") == "second"
    assert run(sandbox, "stat -c '%U %a' new new/dir/*").split("\n") == ["user 755", "user 644"]

    sandbox.files.write("/root/empty", "", user="root")
    assert run(sandbox, "stat -c '%U %s' /root/empty", user="root") == "root 0"

    sandbox.files.write_files([{"path": "/tmp/many/one", "data": "1"}, {"path": "/tmp/many/in/two", "data": b"2"}])
    assert run(sandbox, "cat /tmp/many/one /tmp/many/in/two") == "12"


@pytest.mark.parametrize("form", ["multipart", "stream", "gzip"])
def test_large_binary_file(sandbox, form):
    data = random.Random(form).randbytes(8 * MIB + 1)
    digest = hashlib.sha256(data).hexdigest()
    body = io.BytesIO(data) if form == "stream" else data
    sandbox.files.write("/tmp/blob", body, gzip=form == "gzip", request_timeout=PATIENCE)
    assert run(sandbox, "sha256sum /tmp/blob").split()[0] == digest
    assert hashlib.sha256(sandbox.files.read("/tmp/blob", "bytes", request_timeout=PATIENCE)).hexdigest() == digest


def test_directories(sandbox):
    files = sandbox.files
    assert files.make_dir("/tmp/tree/branch")
    assert not files.make_dir("/tmp/tree/branch")
    files.write("/tmp/tree/leaf", "12345")
    files.rename("/tmp/tree/leaf", "/tmp/tree/branch/leaf")
    assert [entry.name for entry in files.list("/tmp/tree")] == ["branch"]
    listed = {entry.path: entry.type for entry in files.list("/tmp/tree", depth=2)}
    assert listed == {"/tmp/tree/branch": FileType.DIR, "/tmp/tree/branch/leaf": FileType.FILE}
    info = files.get_info("/tmp/tree/branch/leaf")
    assert (info.size, info.owner, info.mode, info.permissions) == (5, "user", 0o644, "-rw-r--r--")
    files.remove("/tmp/tree")
    assert not files.exists("/tmp/tree")


def test_bad_paths(sandbox):
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("/tmp/absent")
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("/tmp/absent")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.read("/tmp")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.list("/etc/passwd")


def test_watch(sandbox):
    sandbox.files.make_dir("/tmp/watched/below")
    watch = sandbox.files.watch_dir("/tmp/watched", recursive=True)
    run(sandbox, "cd /tmp/watched; echo text >below/file; rm below/file")
    seen = []

    def removed():
        seen.extend((event.name, event.type.value) for event in watch.get_new_events())
        return ("below/file", "remove") in seen

    wait_for(removed, "the events")
    assert list(dict.fromkeys(seen)) == [("below/file", kind) for kind in ("create", "write", "remove")]
    watch.stop()
