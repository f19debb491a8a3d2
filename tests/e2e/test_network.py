"""What a guest can reach. Every address here belongs to a stand-in of this suite, or to its own sandboxes."""

import hashlib
import json

import httpx

from harness import PATIENCE, SLOWNESS, host, outside, wait_for
from harness.guest import background, create, run, succeeds


def fetch(sandbox, url):
    return run(sandbox, f"curl -fsS {url}")


def reachable(sandbox, urls):
    """Those of `urls` to which a connection is made. They are tried at once, since a refusal may be silent."""
    attempt = f"curl -s -o /dev/null --connect-timeout {3 * SLOWNESS} -w '%{{num_connects}} %{{url}}\\n'"
    lines = run(sandbox, f"{attempt} --parallel --parallel-immediate {' -o /dev/null '.join(urls)} || true").split("\n")
    assert len(lines) == len(urls), lines
    return [url for connections, url in map(str.split, lines) if connections != "0"]


def addresses(*prefix):
    """The IPv4 addresses, other than loopback's, in the namespace that the command `prefix` enters."""
    links = json.loads(host(*prefix, "ip", "-4", "-json", "address"))
    return {entry["local"] for link in links if link.get("ifname") != "lo" for entry in link.get("addr_info", [])}


def test_names_resolve_and_traffic_leaves_with_the_hosts_address(sandbox):
    for _ in ("started", "resumed"):
        assert fetch(sandbox, outside.PUBLIC_NAME) == outside.HOST_ADDRESS
        sandbox.pause()
        sandbox.connect()
    assert not succeeds(sandbox, "getent hosts absent.example.test")
    assert succeeds(sandbox, "getent hosts localhost && getent hosts $(cat /proc/sys/kernel/hostname)")
    digest = fetch(sandbox, f"{outside.PUBLIC_ADDRESS}/download | sha256sum").split()[0]
    assert digest == hashlib.sha256(outside.DOWNLOAD).hexdigest()


def test_private_networks_and_the_host_are_out_of_reach(sandbox):
    public = f"http://{outside.PUBLIC_ADDRESS}/"
    with outside.web_server() as port:
        denied = [f"http://{address}/" for address in outside.PRIVATE_ADDRESSES]
        denied += [f"http://{address}:{port}/" for address in sorted(addresses())]
        for url in denied:
            assert httpx.get(url, timeout=PATIENCE).status_code == 200
        gateway = run(sandbox, "ip route show default").split()[2]
        assert reachable(sandbox, [public, *denied, f"http://{gateway}:{port}/"]) == [public]


def test_sandboxes_cannot_reach_each_other(server):
    listener, caller = create(), create()
    background(listener, "python3 -m http.server 8080")
    wait_for(lambda: succeeds(listener, "curl -fs 127.0.0.1:8080"), "the listener")
    # Guests all have the same address, so only those of their namespaces could lead from one to another.
    hypervisors = [server.machine_of(each.sandbox_id)[1] for each in (listener, caller)]
    targets = set().union(*(addresses("nsenter", f"--net=/proc/{pid}/ns/net") for pid in hypervisors))
    assert len(targets) >= 2
    public = f"http://{outside.PUBLIC_ADDRESS}/"
    denied = [f"http://{address}:{port}/" for address in sorted(targets) for port in (8080, 49983)]
    assert reachable(caller, [public, *denied]) == [public]
