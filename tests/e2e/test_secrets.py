"""Header rules and SOCKS servers, with real guests. `crates/egress/tests` has the details of the proxy."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from e2b import ALL_TRAFFIC, Sandbox, Secret

from harness import PATIENCE, host, outside, secure, wait_for
from harness.cluster import BRIDGE, CENTRE, KEY, Cluster, Member, Postgres, bridge
from harness.guest import background, create, run, succeeds
from harness.secure import API, OTHER, SOCKS, rules
from harness.server import assert_refused
from harness.teams import published, team

PYTHON = "python3 -c 'import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1]).read().decode())'"
# pip's copy of requests trusts a bundle of its own, as those from PyPI do.
REQUESTS = "python3 -c 'import sys; from pip._vendor import requests; print(requests.get(sys.argv[1]).text)'"
NODE = "node -e 'fetch(process.argv[1]).then(reply => reply.text()).then(console.log)'"


@pytest.fixture(scope="module")
def trusting(shared_server, base):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in secure.trust().items():
            patch.setenv(name, value)
        shared_server.restart()
        yield


@pytest.fixture
def site(trusting, server):
    with secure.https_host() as site:
        yield site


@pytest.fixture
def value(server):
    """That of the secret `key`."""
    value = secrets.token_hex(20)
    Secret.create("key", value)
    yield value
    Secret.destroy("key")


def ruled(template=None, **options):
    return create(template, network={"rules": rules(Secret.fill("key"))}, **options)


def seen(site, sandbox, client="curl -fsS", name=API):
    """The values of `X-Key` with which a request arrives."""
    path = f"/{secrets.token_hex(4)}"
    assert run(sandbox, f"{client} https://{name}{path}") == "ok"
    return site.seen[path]


def files_with(server, text):
    """Where the server keeps or has logged a text. The layers of a running guest's snapshots are not compressed."""
    places = [server.log, *(server.home / name for name in ("local", "store", "catalog", "run/egress", "run/records"))]
    found = subprocess.run(["grep", "-rlsF", "--devices=skip", "-e", text, *places], capture_output=True, check=False)
    return found.stdout.decode().splitlines()


def assert_never_held(server, sandbox, *texts):
    """Searches the guest's disk and memory, which must show a text that it does hold in each."""
    run(
        sandbox,
        "for place in /var/tmp /dev/shm; do yes $(cat /proc/sys/kernel/random/uuid) | head >$place/held; done; sync",
    )
    held = run(sandbox, "head -qn1 /var/tmp/held /dev/shm/held").split()
    snapshot = sandbox.create_snapshot()
    try:
        on_disk, in_memory = (set(files_with(server, text)) for text in held)
        assert in_memory
        assert on_disk - in_memory
        replies = json.dumps([server.info(sandbox.sandbox_id), server.json("logs", sandbox.sandbox_id)])
        for text in texts:
            assert files_with(server, text) == []
            assert text not in replies
    finally:
        Sandbox.delete_snapshot(snapshot.snapshot_id)


def proxies(server):
    return [pid for pid in server.processes() if "egress-proxy" in Path(f"/proc/{pid}/cmdline").read_text()]


def test_the_destination_sees_a_secret_that_the_guest_never_holds(server, site, value):
    sandbox = ruled()
    assert seen(site, sandbox, "curl -fsS -H 'x-key: its own'") == [value]
    assert server.info(sandbox.sandbox_id)["network"]["rules"] == rules("${e2b.secrets.key}")
    # The guest is shown the host's own certificate, whose authority it does not know.
    assert not succeeds(sandbox, f"curl -fsS https://{OTHER}/")
    assert seen(site, sandbox, "curl -fsSk", OTHER) == []
    assert_never_held(server, sandbox, value)

    Secret.update("key", "second")
    assert seen(site, sandbox) == ["second"]
    Secret.destroy("key")
    assert "secret named key" in run(sandbox, f"curl -sS https://{API}/unsent")
    assert "/unsent" not in site.seen
    wait_for(lambda: "secret named key" in server.cli("logs", sandbox.sandbox_id).stdout, "the record")


def test_a_reply_outlasts_a_restart_and_credentials_are_kept_sealed(server, site):
    value = secrets.token_hex(20)
    placeholder = Secret.fill(Secret.create("random", value, randomized_placeholder=True))
    sandbox = create()
    with secure.socks_server() as socks:
        network = {"rules": rules(placeholder), "allow_out": [API], "deny_out": [ALL_TRAFFIC], "egress_proxy": SOCKS}
        sandbox.update_network(network)
        echo = server.info(sandbox.sandbox_id)["network"]
        assert echo["rules"] == {API: [{"transform": {"headers": {}}}]}
        assert echo["egressProxy"] == {"address": SOCKS["address"], "username": "user"}
        background(sandbox, f"curl -NfsS -H 'X-Key: a guess' https://{API}/held >/tmp/reply").disconnect()
        wait_for(lambda: succeeds(sandbox, "grep first /tmp/reply"), "the start of the reply")
        assert site.seen["/held"] == []

        server.restart()
        site.release.set()
        wait_for(lambda: succeeds(sandbox, "grep last /tmp/reply"), "the end of the reply")
        for text in (value, secure.SOCKS_PASSWORD, placeholder.removeprefix("${e2b.secrets.v2.").removesuffix("}")):
            assert files_with(server, text) == []
        assert seen(site, sandbox, f"curl -fsS -H 'X-Key: {placeholder}'") == [value]
        assert socks.targets == [f"{API}:443"] * 2
    Secret.destroy("random")


def test_a_rule_names_only_its_own_teams_secrets(server, site, value):
    random = Secret.fill(Secret.create("random", value, randomized_placeholder=True))
    with published(server, "base"), team(server) as member:
        sandbox = create(
            "default/base", network={"rules": rules(Secret.fill("key")) | rules(random, OTHER)}, **member.sdk()
        )
        refusals = run(sandbox, f"curl -sS -H 'X-Key: {random}' https://{API}/ https://{OTHER}/")
        assert refusals.count("and there is none") == 2
        Secret.create("key", "its own", **member.sdk())
        assert seen(site, sandbox) == ["its own"]
    Secret.destroy("random")


@pytest.mark.long
def test_curl_python_and_node_work_in_the_stock_base_image(server, site, value):
    image = Path(os.environ["AENV_TEST_IMAGE"]).with_name("images") / "base.tar"
    server.cli("pull", f"docker-archive:{image}", "--name", "stock", "--cpu", "1", "--memory", "512")
    sandbox = ruled("stock")
    for client in ("curl -fsS", "sudo curl -fsS", "wget -qO-", PYTHON, REQUESTS, NODE):
        assert seen(site, sandbox, client) == [value], client
    assert_never_held(server, sandbox, value)
    run(sandbox, "sudo update-ca-certificates --fresh")
    assert seen(site, sandbox) == [value]

    later = create("stock")
    later.update_network({"rules": rules(Secret.fill("key"))})
    assert seen(site, later, NODE) == [value]
    server.kill_sandboxes()
    server.cli("template", "delete", "stock")


@pytest.mark.long
def test_rules_stay_through_a_pause_a_fork_and_a_rollback(server, site, value):
    sandbox = create()
    before = sandbox.create_snapshot().snapshot_id
    with secure.socks_server() as socks:
        sandbox.pause()
        network = {"rules": rules(Secret.fill("key"), "*.test"), "egressProxy": SOCKS}
        server.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", 204, json=network)
        sandbox.connect()
        # As a program does that remembers the address.
        assert seen(site, sandbox, f"curl -fsS --resolve {API}:443:{outside.SECURE_ADDRESS}") == [value]
        (child,) = sandbox.fork(timeout=10 * PATIENCE)
        assert seen(site, child) == [value]
        server.cli("rollback", sandbox.sandbox_id, before)
        assert seen(site, sandbox) == [value]
        assert socks.targets == [f"{outside.SECURE_ADDRESS}:443"] * 3

        sandbox.update_network({})
        assert seen(site, sandbox, "curl -fsSk") == []
        assert len(socks.targets) == 3
        assert "network" not in server.info(sandbox.sandbox_id)
    snapshot = child.create_snapshot().snapshot_id
    assert seen(site, create(snapshot), "curl -fsSk") == []
    for each in (before, snapshot):
        Sandbox.delete_snapshot(each)


@pytest.mark.long
@pytest.mark.expects_errors("the egress proxy ended")
def test_the_proxy_runs_only_when_needed_and_is_replaced_if_it_dies(server, site, value):
    server.stop()
    server.start()
    create()
    assert proxies(server) == []
    sandbox, lost = ruled(), ruled()
    (first,) = proxies(server)
    os.kill(first, signal.SIGKILL)
    assert seen(site, sandbox) == [value]
    wait_for(lambda: "the egress proxy" in server.cli("logs", sandbox.sandbox_id).stdout, "the record")

    (second,) = proxies(server)
    hypervisor = server.machine_of(lost.sandbox_id)[1]
    namespace = os.readlink(f"/proc/{hypervisor}/ns/net")

    def holds_namespace():
        listing = subprocess.run(["ls", "-l", f"/proc/{second}/fd"], capture_output=True, text=True, check=False)
        return namespace in listing.stdout

    wait_for(holds_namespace, "the new proxy to serve every sandbox")
    server.crash()
    os.kill(hypervisor, signal.SIGKILL)
    server.start()
    assert seen(site, sandbox) == [value]
    wait_for(lambda: not holds_namespace(), "the proxy to let go of the lost sandbox")
    assert proxies(server) == [second]


@pytest.mark.long
def test_images_with_other_bundles_or_none_and_files_that_cannot_be_written(server, site, value, static):
    header = f"{API}=X-Key: ${{e2b.secrets.key}}"
    bare = server.start_sandbox(static, "--header", header)
    bundle = server.cli("exec", bare, "/cat", "/etc/ssl/certs/ca-certificates.crt").stdout
    assert bundle.count("BEGIN CERTIFICATE") > 2
    assert_refused(server.cli("start", static, "--header", "X-Key: 1", check=False), "DOMAIN=NAME: VALUE")

    sandbox = create(envs={"CURL_CA_BUNDLE": "/opt/own.pem"})
    red_hat = "/etc/pki/tls/certs/ca-bundle.crt"
    move = (
        f"mkdir -p /etc/pki/tls/certs; mv /etc/ssl/certs/ca-certificates.crt /etc/pki/all; ln -s /etc/pki/all {red_hat}"
    )
    run(sandbox, f"{move}; touch /opt/own.pem; chattr +i /etc/pki/all", user="root")
    network = {"rules": rules(Secret.fill("key"))}
    refusal = server.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", 400, json=network).json()["message"]
    assert f"make {red_hat} writable" in refusal
    assert "network" not in server.info(sandbox.sandbox_id)

    sandbox.pause()
    server.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", 204, json=network)
    sandbox.connect()
    sandbox.update_network(network | {"deny_out": [outside.RESOLVER]})
    assert server.info(sandbox.sandbox_id)["network"]["denyOut"] == [outside.RESOLVER]
    assert server.cli("logs", sandbox.sandbox_id).stdout.count("cannot make the guest trust") == 2
    run(sandbox, "chattr -i /etc/pki/all", user="root")
    sandbox.update_network(network)
    for client in ("curl -fsS", "curl -fsS --cacert /etc/pki/all", PYTHON):
        assert seen(site, sandbox, client) == [value], client


@pytest.mark.long
def test_services_trust_the_proxy_from_their_first_request(server, site, value, registry):
    def service(name, **settings):
        command = ["sh", "-c", f"curl -fsS https://{API}/{name} && exec sleep infinity"]
        return {"image": registry.image("debian"), "command": command, **settings}

    services = {"main": service("main"), "side": service("side", read_only=True)}
    network = {"rules": rules(Secret.fill("key"))}
    request = {"compose": json.dumps({"services": services}), "memoryMB": 512, "timeout": PATIENCE, "network": network}
    project = server.api("POST", "/sandboxes-compose", 201, json=request).json()["sandboxID"]
    wait_for(lambda: len(site.seen) == 2, "both services' requests")
    assert site.seen == {"/main": [value], "/side": [value]}
    assert seen(site, Sandbox.connect(project), "env -i curl -fsS") == [value]

    registry.layout.add("calls-out", {}, {"Entrypoint": service("entrypoint")["command"]}, "debian")
    registry.push("calls-out")
    server.start_sandbox(registry.image("calls-out"), "--run-entrypoint", "--header", f"{API}=X-Key: plain")
    wait_for(lambda: "/entrypoint" in site.seen, "the entrypoint's request")
    assert site.seen["/entrypoint"] == ["plain"]


@pytest.fixture
def cluster(pristine, supervise):
    """A gateway and two nodes that share a directory as their store, and reach the outside."""
    with contextlib.ExitStack() as stack:
        data, store = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(data))
        common = {"AENV_DATABASE": database.url, "AENV_POOL_SIZE": "0", "AENV_MEMORY_LIMIT": "2GiB"}
        gateway = stack.enter_context(supervise(Member("gateway", 10, common | {"AENV_API_KEY": KEY})))
        settings = common | secure.trust() | {"AENV_STORE": store, "AENV_SECRETS_KEY": secrets.token_hex(32)}
        nodes = [stack.enter_context(supervise(Member("node", number, settings))) for number in (20, 21)]

        in_outside = ("nsenter", f"--net={outside.current.namespace}")
        host(*in_outside, "ip", "route", "replace", f"{CENTRE[:-1]}0/24", "via", outside.HOST_ADDRESS)
        for link in (BRIDGE, outside.LINK):
            forwarding = Path(f"/proc/sys/net/ipv4/conf/{link}/forwarding")
            stack.callback(forwarding.write_text, forwarding.read_text())
            forwarding.write_text("1")
        for node in nodes:
            host(*node.launcher(), "ip", "route", "add", "default", "via", CENTRE)
        for member in (gateway, *nodes):
            member.start()
        cluster = Cluster(database, [gateway], nodes)
        cluster.wait_until_whole()
        yield cluster


@pytest.mark.long
@pytest.mark.host_only
def test_rules_move_with_their_sandbox(cluster):
    gateway = cluster.gateways[0]
    gateway.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
    value = secrets.token_hex(20)
    Secret.create("key", value, **gateway.sdk())
    with secure.https_host() as site, secure.socks_server() as socks:
        sandbox = create(network={"rules": rules(Secret.fill("key")), "egress_proxy": SOCKS}, **gateway.sdk())
        assert seen(site, sandbox) == [value]
        anchor = "cat /usr/local/share/ca-certificates/aenv-egress.crt"
        authority, first = run(sandbox, anchor), cluster.node_of(sandbox)
        with cluster.drained(first):
            assert seen(site, sandbox) == [value]
            assert cluster.node_of(sandbox) != first
        assert run(sandbox, anchor) == authority
        assert len(socks.targets) == 2
    dump = host("pg_dump", cluster.database.url)
    assert API in dump
    assert value not in dump
    assert secure.SOCKS_PASSWORD not in dump
    gateway.kill_sandboxes()
