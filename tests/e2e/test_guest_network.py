"""A task may do what it likes to its own network. That has its usual effect, and the agent stays in reach."""

import re
import shutil
from pathlib import Path

from e2b import Sandbox

from harness import PATIENCE, SLOWNESS, host, outside, wait_for
from harness.guest import background, create, run, succeeds

# What a firewall service loads, short of the exceptions that it would make for its own ports.
CLOSED = """
flush ruleset
table inet filter {
    chain input { type filter hook input priority 0; policy drop; }
    chain forward { type filter hook forward priority 0; policy drop; }
    chain output { type filter hook output priority 0; policy drop; }
}
"""
RECONNECT = (
    "ip link set eth0 up; ip address replace 169.254.68.2/30 dev eth0; ip route replace default via 169.254.68.1"
)


def install_nft(sandbox):
    """Copies the host's, since the image has none."""
    program = shutil.which("nft")
    libraries = re.findall(r"=> (\S+)", host("ldd", program))
    for path in map(Path, [program, *(library for library in libraries if "/libc.so" not in library)]):
        sandbox.files.write(f"/opt/nft/{path.name}", path.read_bytes())
    run(sandbox, "chmod +x /opt/nft/nft", user="root")
    return "LD_LIBRARY_PATH=/opt/nft /opt/nft/nft"


def is_online(sandbox):
    return succeeds(sandbox, f"curl -fs --connect-timeout {SLOWNESS} {outside.PUBLIC_ADDRESS}")


def test_the_agent_answers_and_resumes_whatever_the_guest_does_to_its_network(sandbox):
    nft = install_nft(sandbox)
    sandbox.files.write("/tmp/closed", CLOSED)
    for harm, cure in [
        ("ip link set eth0 down", RECONNECT),
        ("ip address flush dev eth0; ip route flush table all", RECONNECT),
        ("ip rule add blackhole priority 1", "ip rule delete priority 1"),
        ("ip link set eth0 down; ip link set eth0 name wan", f"ip link set wan name eth0; {RECONNECT}"),
        (f"{nft} -f /tmp/closed", f"{nft} flush ruleset"),
    ]:
        run(sandbox, f"set -e; {harm}", user="root")
        sandbox.pause()
        sandbox.connect()
        assert not is_online(sandbox), harm
        run(sandbox, f"set -e; {cure}", user="root")
        wait_for(lambda: is_online(sandbox), f"the network after {cure}")


def test_loopback_listeners_stay_in_reach_through_a_flush(server, sandbox):
    nft = install_nft(sandbox)
    background(sandbox, "python3 -m http.server --bind 127.0.0.1 8080")
    run(sandbox, f"set -e; {nft} flush ruleset; ip link set eth0 down; {RECONNECT}", user="root")
    sandbox.pause()
    sandbox.connect()
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8080"}
    wait_for(lambda: server.request("GET", "/", headers=routing).status_code == 200, "the listener")
    # The guest's own programs still find the agent where E2B's have it.
    assert run(sandbox, "curl -s -o /dev/null -w '%{http_code}' localhost:49983/health") == "204"


def test_a_guest_without_an_interface_makes_a_snapshot_that_starts(server):
    request = {"templateID": "base", "timeout": PATIENCE, "network": {"exposeLocalhostPorts": False}}
    sandbox = Sandbox.connect(server.api("POST", "/v2/sandboxes", 201, json=request).json()["sandboxID"])
    run(sandbox, "ip link delete eth0", user="root")
    snapshot = sandbox.create_snapshot().snapshot_id
    # This one wants its loopback listeners exposed, on an interface that is gone.
    assert run(create(snapshot), "ls /sys/class/net") == "lo"
    server.kill_sandboxes()
    server.cli("snapshot", "rm", snapshot)
