"""What must hold after every restore, and what restoring costs."""

import contextlib
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

from harness import MIB
from harness.guest import create, run


def test_the_clock_is_right_before_the_first_command(sandbox):
    def check():
        before = time.time()
        assert before - 1 < float(run(sandbox, "date +%s.%N")) < time.time() + 1

    check()
    sandbox.pause()
    time.sleep(4)
    sandbox.connect()
    check()


def test_clones_draw_different_random_numbers(server):
    assert len({run(create(), "head -c 16 /dev/urandom | base64") for _ in range(5)}) == 5


def test_each_sandbox_takes_only_its_own_token(server):
    own, other = create(), create()
    token, other_token = (server.info(sandbox.sandbox_id)["envdAccessToken"] for sandbox in (own, other))

    def statuses():
        replies = (server.agent(own.sandbox_id, offer, "GET", "/envs") for offer in (token, other_token, None))
        return [reply.status_code for reply in replies]

    assert statuses() == [200, 401, 401]
    own.pause()
    own.connect()
    assert statuses() == [200, 401, 401]


def test_control_calls_do_not_pass_the_proxy(server, sandbox):
    sandbox_id = sandbox.sandbox_id
    token = server.info(sandbox_id)["envdAccessToken"]
    clock = {"unixNanos": 10**18}
    identity = {"sandboxId": "other", "templateId": "other", "accessToken": "chosen"}
    init = {"clock": clock, "entropy": [0] * 32, "defaults": {}, "mtu": 1500, **identity}
    for path, body in {"/aenv/init": init, "/aenv/clock": clock, "/aenv/sync": {}, "/aenv/freeze": {}}.items():
        response = server.agent(sandbox_id, token, "POST", path, {"Aenv-Control": "1"}, json=body)
        assert response.status_code in (401, 403, 404), path
    assert server.agent(sandbox_id, "chosen", "GET", "/envs").status_code == 401
    assert int(run(sandbox, "touch written && date +%s")) > 1.5 * 10**9


def test_pause_stores_only_what_changed(server, sandbox):
    def stored_by_pause():
        server.settle()
        before = server.blobs()
        sandbox.pause()
        server.settle()
        stored = sum(size for path, size in server.blobs().items() if path not in before)
        sandbox.connect()
        return stored

    # These bytes can be neither compressed nor left out: 24 MiB in memory and 8 MiB on disk.
    run(sandbox, "head -c 24M /dev/urandom >/dev/shm/noise; head -c 8M /dev/urandom >noise; sync")
    digests = run(sandbox, "md5sum /dev/shm/noise noise")
    assert 32 * MIB <= stored_by_pause() < 96 * MIB
    run(sandbox, "true")
    assert 0 < stored_by_pause() < 20 * MIB
    assert run(sandbox, "md5sum /dev/shm/noise noise") == digests


def mapped_files(pid):
    """The sizes in /proc/PID/smaps, in bytes, summed for each file."""
    files = defaultdict(Counter)
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if mapping := re.match(r"\w+-\w+ \S+ \w+ (\S+) (\d+)", line):
                file = mapping.groups()
            elif (size := re.fullmatch(r"(\w+): +(\d+) kB", line)) and file[1] != "0":
                files[file][size[1]] += int(size[2]) * 1024
    return files


def test_sandboxes_of_one_template_share_pages(server):
    sandboxes = [create() for _ in range(3)]
    for sandbox in sandboxes:
        run(sandbox, "true")
    files, sharers = set(), []
    for sandbox in sandboxes:
        _, pid = server.machine_of(sandbox.sandbox_id)
        # Firecracker maps the pages that a guest has freed anew, but its memory is still the largest file.
        file, sizes = max(mapped_files(pid).items(), key=lambda item: item[1]["Size"])
        files.add(file)
        sharers.append(sizes)
    assert len(files) == 1
    assert all(sizes["Shared_Clean"] > 2 * MIB for sizes in sharers), sharers
    assert all(sizes["Anonymous"] < 64 * MIB for sizes in sharers), sharers
