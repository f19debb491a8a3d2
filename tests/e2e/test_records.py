"""What a sandbox's record says it ran, was refused and used, while it lives and afterwards."""

import pytest
from e2b import ALL_TRAFFIC, CommandExitException

from harness import MIB, PATIENCE, catalog, outside, wait_for
from harness.guest import background, create, run, succeeds


def record(server, sandbox_id):
    return server.api("GET", f"/sandboxes/{sandbox_id}/record", 200).json()


def commands(server, sandbox_id):
    """Each command's last argument, user and exit code."""
    entries = record(server, sandbox_id)["commands"]
    return [(entry["argv"][-1], entry["user"], (entry["exit"] or {}).get("code")) for entry in entries]


def test_the_record_of_an_episode_outlives_it(server):
    closed, denied = outside.PRIVATE_ADDRESSES[0], outside.RESOLVER
    sandbox = create(metadata={"episode": "a & b"}, network={"deny_out": [denied]})
    sandbox_id = sandbox.sandbox_id
    create(metadata={"episode": "other"}).kill()

    fetch = f"curl -s -o /tmp/download {outside.PUBLIC_NAME}/download; curl -s {closed}:81; curl -s {denied}; sleep 1"
    with pytest.raises(CommandExitException):
        sandbox.commands.run(f"{fetch}; exit 3", user="root", timeout=PATIENCE)
    sandbox.pause()
    sandbox.connect().update_network({"deny_out": [ALL_TRAFFIC]})
    lookup = f"getent hosts {outside.PUBLIC_NAME}"
    assert server.cli("exec", sandbox_id, "sh", "-c", lookup, check=False).returncode == 2
    limited = "echo 20M >/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max; exec tail /dev/zero"
    assert server.cli("exec", "-u", "root", sandbox_id, "sh", "-c", limited, check=False).returncode == 137
    background(sandbox, "sleep infinity")
    sandbox.kill()

    assert commands(server, sandbox_id) == [
        (f"{fetch}; exit 3", "root", 3),
        (lookup, "user", 2),
        (limited, "root", 137),
        ("sleep infinity", "user", None),
    ]
    kept = record(server, sandbox_id)
    assert kept["commands"][0]["exit"]["durationMs"] >= 1000
    assert [entry["exit"]["outOfMemory"] for entry in kept["commands"][:3]] == [False, False, True]
    assert {(it["protocol"], it["destination"], it["byPolicy"]) for it in kept["refusals"]} == {
        ("tcp", f"{closed}:81", False),
        ("tcp", f"{denied}:80", True),
        ("dns", outside.PUBLIC_NAME, True),
    }
    assert [kill["name"] for kill in kept["memoryKills"]] == ["tail"]
    usage = kept["usage"]
    assert 0 < usage["sentBytes"] < len(outside.DOWNLOAD) < usage["receivedBytes"] < 2 * len(outside.DOWNLOAD)
    assert usage["cpuMs"] > 0
    assert 512 * MIB > usage["memoryBytes"] > MIB < usage["diskBytes"]

    log = server.cli("logs", "-o", "table", sandbox_id).stdout
    for text in ["(as root, exit 3 after", f"{closed}:81 (tcp) was refused", "killed tail", "s of CPU", "no exit seen"]:
        assert text in log
    [ended] = server.json("list", "--ended", "--metadata", "episode=a & b")
    assert (ended["sandboxID"], ended["code"]) == (sandbox_id, "sandbox_deleted")

    catalog.query(server, "UPDATE sandboxes SET end_at = 0 WHERE id = ?", sandbox_id)
    server.restart()
    wait_for(lambda: server.api("GET", f"/sandboxes/{sandbox_id}/record").status_code == 404, "the record to expire")
    assert catalog.query(server, "SELECT 1 FROM activity WHERE sandbox_id = ?", sandbox_id) == []


def test_a_record_is_one_sandboxs_through_forks_rollbacks_restarts_and_a_crash(server, sandbox):
    sandbox_id = sandbox.sandbox_id
    run(sandbox, "echo 1")
    snapshot = server.json("snapshot", "create", sandbox_id)["snapshotID"]
    [child] = sandbox.fork()
    run(child, "echo child")
    run(sandbox, "echo 2")
    server.cli("rollback", sandbox_id, snapshot)
    run(sandbox, "echo 3")
    server.restart()
    assert commands(server, child.sandbox_id) == [("echo child", "user", 0)]
    earlier = [(f"echo {number}", "user", 0) for number in (1, 2, 3)]
    assert commands(server, sandbox_id) == earlier

    # The guest does not live to report its last command, so only the server can have recorded it.
    other = b'{"process": {"cmd": "other"}}'
    server.agent(sandbox_id, "wrong", "POST", "/process.Process/Start", content=len(other).to_bytes(5) + other)
    fatal = "echo c >/proc/sysrq-trigger"
    assert server.cli("exec", "-u", "root", sandbox_id, "sh", "-c", fatal, check=False).returncode == 125
    wait_for(lambda: len(commands(server, sandbox_id)) > 3, "its record")
    assert commands(server, sandbox_id) == [*earlier, (fatal, "root", None)]
    server.cli("snapshot", "delete", snapshot)


@pytest.mark.long
def test_a_record_is_bounded(server, sandbox):
    ports = f"for port in $(seq 300); do echo >/dev/tcp/{outside.PRIVATE_ADDRESSES[0]}/$port; done 2>/dev/null"
    assert not succeeds(sandbox, ports)
    for number in range(510):
        server.cli("exec", sandbox.sandbox_id, "true", str(number), "x" * 2000)
    sandbox.kill()
    kept = record(server, sandbox.sandbox_id)
    assert (len(kept["commands"]), len(kept["refusals"]), kept["isTruncated"]) == (500, 100, True)
    assert [entry["argv"][1] for entry in kept["commands"]] == [str(number) for number in range(10, 510)]
    assert max(len(" ".join(entry["argv"])) for entry in kept["commands"]) <= 501
