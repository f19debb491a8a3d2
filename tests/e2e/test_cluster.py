"""Two gateways and three nodes, on real PostgreSQL and S3 servers, driven by the E2B SDK."""

import contextlib
import json
import os
import random
import socket
import socketserver
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox, Template

from harness import LONG, MIB, PATIENCE, host, images, is_listening, s3, wait_for
from harness.cluster import CENTRE, KEY, LEASE, Cluster, Member, Postgres, bridge
from harness.guest import ask_witness, background, create, run, start_witness
from harness.server import assert_refused, binary
from harness.teams import published, team

pytestmark = pytest.mark.host_only

REGISTRY = f"{CENTRE}:5000"


class BridgedFront(images.Front):
    """Listens where the nodes can reach it."""

    def server_bind(self):
        self.server_address = (CENTRE, 5000)
        socketserver.TCPServer.server_bind(self)
        self.server_port = 5000


@pytest.fixture(scope="module")
def whole(supervise):
    """The first node starts as a single server, with a template and a running sandbox."""
    with contextlib.ExitStack() as stack:
        directories = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(next(directories)))
        store = stack.enter_context(s3.S3(Path(next(directories)), CENTRE)).environment
        common = {"AENV_DATABASE": database.url, "AENV_POOL_SIZE": "0", "AENV_MEMORY_LIMIT": "4GiB"}
        store = store | {"AENV_INSECURE_REGISTRIES": REGISTRY, "AENV_PULL_CONCURRENCY": "3"}
        gateways = [stack.enter_context(supervise(Member("gateway", number, common))) for number in (10, 11)]
        nodes = [stack.enter_context(supervise(Member("node", number, common | store))) for number in (20, 21, 22)]

        first = nodes[0]
        first.role = "serve"
        first.start(AENV_DATABASE="", AENV_API_KEY=KEY)
        first.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        cluster = Cluster(database, gateways, nodes)
        sandbox = create(**first.sdk())
        cluster.migrant = sandbox.sandbox_id, start_witness(sandbox)
        first.terminate()
        host(binary(), "migrate", "--home", first.home, "--database", database.url)
        first.role = "node"

        nodes[1].use_tls()
        for member in (*nodes, *gateways):
            member.start()
        yield cluster


@pytest.fixture
def cluster(whole):
    whole.wait_until_whole()
    yield whole
    for member in (*whole.nodes, *whole.gateways):
        if not member.is_running:
            member.start()
    whole.wait_until_whole()
    whole.gateways[0].kill_sandboxes()


def through(gateway, sandbox_id):
    return Sandbox.connect(sandbox_id, timeout=10 * PATIENCE, request_timeout=PATIENCE, **gateway.sdk())


def started(cluster):
    sandbox = create(**cluster.gateways[0].sdk())
    return sandbox, start_witness(sandbox), cluster.node_of(sandbox)


def wait_until_lost(gateway, sandbox):
    wait_for(lambda: gateway.state(sandbox.sandbox_id) is None, "the lease to expire")
    reply = gateway.api("GET", f"/sandboxes/{sandbox.sandbox_id}", 404).json()
    assert reply["error_code"] == "sandbox_node_lost"
    assert "aenv restore" in reply["message"]


def test_a_single_server_has_moved_in_with_its_key_and_its_running_sandbox(cluster):
    sandbox_id, secret = cluster.migrant
    sandbox = through(cluster.gateways[1], sandbox_id)
    assert (ask_witness(sandbox), cluster.node_of(sandbox)) == ((secret, 2), cluster.nodes[0])

    # Too large to be kept for a second attempt.
    contents = random.Random(1).randbytes(MIB)
    sandbox.files.write("data", contents)
    assert sandbox.files.read("data", format="bytes") == contents
    assert (
        cluster.gateways[0].request("GET", sandbox.download_url("data", use_signature_expiration=600)).content
        == contents
    )
    assert [entry["sandboxID"] for entry in cluster.gateways[0].json("top")["sandboxes"]] == [sandbox_id]
    latest = cluster.gateways[0].api("GET", f"/sandboxes/metrics?sandbox_ids={sandbox_id},unknown", 200)
    assert list(latest.json()["sandboxes"]) == [sandbox_id]


def test_nodes_answer_only_gateways_and_gateways_share_their_keys(cluster):
    one, other = cluster.gateways
    for node in cluster.nodes:
        assert "gateway" in node.api("GET", "/v2/sandboxes", 401).json()["message"]
        node.api("GET", "/running", 401, headers={"aenv-peer": '{"token": ""}'})
        assert node.request("GET", "/ready").status_code == 204
        assert node.request("GET", "/metrics").status_code == 401
        assert "aenv_has_lease 1" in node.api("GET", "/metrics", 200).text
    assert 'aenv_nodes{status="ready"} 3' in one.api("GET", "/metrics", 200).text
    assert one.request("GET", "/usage", headers={"aenv-peer": "{}"}).status_code == 401
    created = one.json("key", "create")
    other.api("GET", "/usage", 200, headers={"X-API-Key": created["key"]})
    one.cli("key", "revoke", created["id"])
    wait_for(lambda: other.api("GET", "/usage", headers={"X-API-Key": created["key"]}).status_code == 401, "revocation")


def test_a_node_with_another_store_is_refused(cluster, supervise):
    with supervise(Member("node", 30, {"AENV_DATABASE": cluster.database.url})) as stranger:
        with pytest.raises(AssertionError, match="exited"):
            stranger.start()
        assert "not the store that this cluster uses" in stranger.log.read_text()


@pytest.mark.long
def test_a_server_that_joins_leaves_the_key_alone_and_keeps_no_sandbox_that_it_cannot_restore(cluster, supervise):
    gateway, (sandbox, secret, _) = cluster.gateways[0], started(cluster)
    sandbox.pause()
    gateway.cli("store", "wait", sandbox.sandbox_id)
    where = f"WHERE id = '{sandbox.sandbox_id}'"
    change = "UPDATE snapshots SET manifest = replace(manifest, '{}', '{}')"
    change += f" WHERE id IN (SELECT snapshot_id FROM sandboxes {where})"
    cluster.database.value(change.format('"emulated"', '"another"'))
    assert "cannot be restored" in gateway.api("POST", f"/sandboxes/{sandbox.sandbox_id}/connect", 400).text
    assert cluster.database.value(f"SELECT node FROM sandboxes {where}") == ""
    cluster.database.value(change.format('"another"', '"emulated"'))

    with supervise(Member("serve", 31, cluster.nodes[0].settings | {"AENV_NODE_NAME": "both"})) as both:
        both.start(AENV_DRAIN_ON_STOP="true")
        assert both.json("key", "list") == gateway.json("key", "list")
        assert not (both.home / "secrets/api-key").exists()
        wait_for(lambda: "both" in cluster.listed(both), "its node to join")
        assert cluster.listed(both)["both"]["url"] == f"http://{both.address}:{both.port + 1}"
        assert ask_witness(through(both, sandbox.sandbox_id)) == (secret, 2)
        both.terminate()


def test_a_template_built_on_one_node_starts_on_a_cold_one(cluster, tmp_path):
    gateway = cluster.gateways[1]
    (tmp_path / "input").write_text("uploaded")
    template = Template(file_context_path=tmp_path).from_template("base").copy("input", "/input")
    Template.build(template, "built", cpu_count=1, memory_mb=256, **gateway.sdk())
    with cluster.drained(builder := cluster.node(cluster.database.value("SELECT node FROM jobs"))):
        sandbox = create("built", **gateway.sdk())
        assert run(sandbox, "cat /input") == "uploaded"
        assert (node := cluster.node_of(sandbox)) != builder
        assert gateway.api("GET", f"/cache?node={node.name}", 200).json()["fetchedBytes"] > MIB


@pytest.mark.timeout(20 * PATIENCE)
def test_a_sandbox_resumes_where_it_was_paused_or_else_elsewhere(cluster):
    sandbox, secret, node = started(cluster)
    sandbox.pause()
    assert (ask_witness(sandbox.connect()), cluster.node_of(sandbox)) == ((secret, 2), node)
    for cycle in range(50 if LONG else 1):
        node = cluster.node_of(sandbox)
        run(sandbox, f"echo {cycle} >>log")
        sandbox.pause()
        with cluster.drained(node), ThreadPoolExecutor() as threads:
            both = list(threads.map(through, cluster.gateways, [sandbox.sandbox_id] * 2))
            assert [ask_witness(each) for each in both] == [(secret, 3 + 2 * cycle), (secret, 4 + 2 * cycle)]
            assert cluster.node_of(sandbox) != node
        assert run(sandbox, "cat log").split() == [str(number) for number in range(cycle + 1)]


@pytest.mark.long
def test_a_compose_project_moves_with_its_services(cluster):
    gateway = cluster.gateways[0]
    services = {
        "main": {
            "image": "template://base",
            "command": "sleep 1d",
            "depends_on": {"web": {"condition": "service_healthy"}},
        },
        "web": {
            "image": "template://base",
            "command": ["sh", "-c", "cat /proc/sys/kernel/random/uuid >/dev/shm/id; exec python3 -m http.server -d /"],
            "healthcheck": {"test": "curl -f localhost:8000", "interval": "1s", "retries": 100_000, "timeout": "1h"},
        },
    }
    request = {"compose": json.dumps({"services": services}), "memoryMB": 256, "timeout": 10 * PATIENCE}
    sandbox = through(gateway, gateway.api("POST", "/sandboxes-compose", 201, json=request).json()["sandboxID"])
    identity = run(sandbox, "curl -sf web:8000/dev/shm/id")
    with cluster.drained(node := cluster.node_of(sandbox)):
        assert run(sandbox, "curl -sf web:8000/dev/shm/id") == identity
        assert cluster.node_of(sandbox) != node


@pytest.mark.long
def test_a_full_node_refuses_and_another_is_asked(cluster):
    sandbox, secret, node = started(cluster)
    (paused,) = sandbox.fork()
    paused.pause()
    run(sandbox, "yes | head -c 80M >/dev/shm/ballast; yes | head -c 60M >ballast")
    node.terminate()
    node.start(AENV_MEMORY_LIMIT="256MiB", AENV_RECLAIM="false")
    try:
        assert cluster.node_of(paused) == node
        assert ask_witness(paused.connect()) == (secret, 2)
        assert cluster.node_of(paused) != node
    finally:
        node.terminate()


def test_a_drain_moves_running_sandboxes_with_their_memory_commands_and_deadlines(cluster):
    gateway, (sandbox, secret, node) = cluster.gateways[1], started(cluster)
    before = gateway.info(sandbox.sandbox_id)
    with gateway.spawn(
        "exec", sandbox.sandbox_id, "sh", "-c", "echo waiting; read line; echo $line; exit 7"
    ) as command:
        assert command.stdout.readline() == "waiting\n"
        with cluster.drained(node):
            assert ask_witness(sandbox) == (secret, 2)
            second = cluster.node_of(sandbox)
            assert second != node
            assert node.hypervisors() == []

        second.terminate()
        second.start(AENV_DRAIN_ON_STOP="true").terminate()
        assert second.processes() == {}
        # No request is needed to start it again.
        wait_for(lambda: cluster.database.value("SELECT COUNT(*) FROM sandboxes WHERE state = 'running'") == "1", "it")
        assert (command.communicate("finished\n", PATIENCE)[0], command.returncode) == ("finished\n", 7)
    after = gateway.info(sandbox.sandbox_id)
    assert (after | {"nodeID": None}, ask_witness(sandbox)) == (before | {"nodeID": None}, (secret, 3))


def test_a_fork_spreads_and_a_repeated_request_makes_one_sandbox(cluster):
    sandbox, secret, node = started(cluster)
    # Its node cannot upload the snapshot, so the child that goes elsewhere must get it from there.
    with node.partitioned("tcp dport != 5432 meta length > 1400"):
        children = sandbox.fork(count=5)
        assert [cluster.node_of(child) == node for child in children] == [True] * 4 + [False]
        assert ask_witness(children[4]) == (secret, 2)
    assert ask_witness(children[3]) == (secret, 2)

    def repeat(gateway):
        return gateway.api("POST", "/v2/sandboxes", 201, {"Idempotency-Key": "once"}, json={}).json()["sandboxID"]

    with ThreadPoolExecutor() as threads:
        assert len(set(threads.map(repeat, cluster.gateways * 2))) == 1
    assert len(cluster.gateways[1].json("ls")) == 7


def test_a_checkpoint_spans_nodes_and_comes_back_on_others(cluster):
    one, other = cluster.gateways
    first = create(metadata={"run": "7"}, **one.sdk())
    secret = start_witness(first)
    ids = [sandbox.sandbox_id for sandbox in (first, *first.fork(count=5, timeout=10 * PATIENCE))]
    homes = {sandbox_id: one.info(sandbox_id)["nodeID"] for sandbox_id in ids}
    assert len(set(homes.values())) > 1
    assert one.json("checkpoint", "create", "step-1", "--metadata", "run=7", "--wait")["sandboxCount"] == 6
    assert ask_witness(first) == (secret, 2)

    gone = [sandbox_id for sandbox_id in ids if homes[sandbox_id] == homes[first.sandbox_id]]
    one.cli("delete", *gone)
    cluster.database.value(f"DELETE FROM sandboxes WHERE id = '{gone[-1]}'")
    with cluster.drained(cluster.node(homes[first.sandbox_id])):
        other.cli("checkpoint", "restore", "step-1")
        assert homes[first.sandbox_id] not in {one.info(sandbox_id)["nodeID"] for sandbox_id in ids}
    other.cli("checkpoint", "delete", "step-1")
    # The first is reached with the token that it has had all along.
    sandboxes = [first, *(through(other, sandbox_id) for sandbox_id in ids[1:])]
    assert [ask_witness(sandbox) for sandbox in sandboxes] == [(secret, 2)] * 6
    assert len(other.api("GET", f"/sandboxes/{first.sandbox_id}/record", 200).json()["commands"]) == 5


def test_a_list_of_images_is_spread_over_the_nodes(cluster, registry, tmp_path):
    gateway, names = cluster.gateways[0], [f"listed-{number}" for number in range(6)]
    everyone = threading.Event()
    callers = set()

    def gather(*_):
        """Holds every request until each node has made one."""
        callers.update(cluster.database.value("SELECT node FROM pull_images WHERE status = 'running'").split())
        if len(callers) == len(cluster.nodes):
            everyone.set()
        everyone.wait(PATIENCE)

    with BridgedFront(registry.address) as front:
        front.set(gather)
        (tmp_path / "list").write_text("".join(f"{REGISTRY}/e2e/static {name}\n" for name in names))
        gateway.cli("pull", "--from-file", tmp_path / "list", "--label", "dataset=a", "--memory", "256")
    assert everyone.is_set()
    assert [entry["names"][0] for entry in gateway.json("template", "list", "--label", "dataset=a")] == names
    assert gateway.json("store", "du")[0]["count"] >= len(names)
    assert gateway.cli("run", names[0], "/cat", stdin="hello").stdout == "hello"
    gateway.cli("template", "delete", "--prefix", "listed-")


def test_a_killed_gateway_loses_nothing(cluster):
    sandbox = create(**cluster.gateways[0].sdk())
    command = background(sandbox, "until [ -e /tmp/go ]; do sleep 0.2; done; echo done")
    cluster.gateways[0].crash()
    sandbox = through(cluster.gateways[1], sandbox.sandbox_id)
    run(sandbox, "touch /tmp/go")
    assert sandbox.commands.connect(command.pid, timeout=PATIENCE).wait().stdout == "done\n"


def test_a_gateway_that_stops_finishes_its_streams_and_takes_nothing_new(cluster):
    stopping, other = cluster.gateways
    stopping.terminate()
    stopping.start(AENV_SHUTDOWN_GRACE=str(10 * PATIENCE))
    sandbox = create(**stopping.sdk())
    command = background(sandbox, "until [ -e /tmp/go ]; do sleep 0.2; done; echo done")
    with socket.create_connection((stopping.address, stopping.port), PATIENCE) as idle:
        idle.sendall(b"GET /health HTTP/1.1\r\nhost: gateway\r\n\r\n")
        assert b"204" in idle.recv(4096)
        stopping.process.terminate()
        assert idle.recv(4096) == b""
    wait_for(lambda: not is_listening(stopping.port, stopping.address), "it to refuse connections")
    # Longer than the usual grace.
    time.sleep(2)
    run(through(other, sandbox.sandbox_id), "touch /tmp/go")
    assert command.wait().stdout == "done\n"
    assert stopping.process.wait(PATIENCE) == 0


def test_a_gateway_follows_its_certificate_and_keeps_it_if_the_new_one_is_bad(cluster, supervise):
    with supervise(Member("gateway", 32, cluster.gateways[0].settings)) as gateway:
        gateway.use_tls()
        gateway.start()
        first = gateway.served_certificate()
        gateway.renew_certificate(is_sound=False)
        wait_for(lambda: "is not a certificate for the key" in gateway.log.read_text(), "the warning")
        assert gateway.served_certificate() == first
        renewed = gateway.renew_certificate()
        wait_for(lambda: gateway.served_certificate() == renewed, "the new certificate")


def test_a_node_follows_its_certificate_and_gateways_still_reach_it(cluster):
    gateway, node = cluster.gateways[1], cluster.nodes[1]
    renewed = node.renew_certificate()
    wait_for(lambda: node.served_certificate() == renewed, "the new certificate")
    # Its connections are all new then.
    gateway.restart()
    gateway.api("GET", f"/cache?node={node.name}", 200)

    node.restart()
    cluster.wait_until_ready(node)
    wait_for(lambda: gateway.api("GET", f"/cache?node={node.name}").status_code == 200, "the new fingerprint")


@pytest.mark.long
@pytest.mark.parametrize("store_is", ["away", "stuck in an upload"])
def test_a_drain_that_runs_out_of_time_ends_builds_and_pauses_locally(cluster, store_is):
    gateway, (node, *others) = cluster.gateways[0], cluster.nodes
    node.terminate()
    node.start(AENV_DRAIN_ON_STOP="true", AENV_DRAIN_TIMEOUT="5")
    cluster.wait_until_ready(node)
    with cluster.drained(others[0]), cluster.drained(others[1]):
        sandbox, secret, _ = started(cluster)
        endless = Template().from_template("base").run_cmd("sleep 100000")
        build = Template.build_in_background(endless, "endless", cpu_count=1, memory_mb=256, **gateway.sdk())
    # Small packets get through, so the node finds the store in order and begins to move the sandbox.
    match = "tcp dport != 5432" + ("" if store_is == "away" else " meta length > 1400")
    with node.partitioned(match):
        node.terminate()
    assert node.processes() == {}
    state = cluster.database.value(f"SELECT state FROM sandboxes WHERE id = '{sandbox.sandbox_id}'")
    assert state == ("paused" if store_is == "away" else "moving")
    assert "server stopped" in cluster.database.value(f"SELECT failure FROM jobs WHERE id = '{build.build_id}'")

    node.start()
    cluster.wait_until_whole()
    assert ask_witness(sandbox.connect(request_timeout=PATIENCE)) == (secret, 2)


def test_a_killed_node_loses_only_what_ran_on_it(cluster):
    gateway, (running, secret, node) = cluster.gateways[0], started(cluster)
    (paused,) = running.fork()
    paused.pause()
    gateway.cli("store", "wait", running.create_snapshot().snapshot_id)
    gateway.cli("store", "wait", paused.sandbox_id)
    assert (ask_witness(running), cluster.node_of(paused)) == ((secret, 2), node)
    node.lose_power()

    assert gateway.api("POST", f"/sandboxes/{running.sandbox_id}/pause").status_code in (502, 503)
    assert cluster.node_of(create(**gateway.sdk())) != node
    wait_until_lost(gateway, running)
    assert cluster.listed()[node.name]["status"] == "lost"
    assert_refused(gateway.cli("node", "drain", "nobody", check=False), "not found")
    assert ask_witness(paused.connect()) == (secret, 2)
    gateway.cli("restore", running.sandbox_id)
    assert ask_witness(running) == (secret, 2)


def test_a_node_that_returns_from_a_partition_neither_serves_nor_overwrites(cluster):
    gateway, (sandbox, secret, node) = cluster.gateways[0], started(cluster)
    gateway.cli("store", "wait", sandbox.create_snapshot().snapshot_id)
    other = through(cluster.gateways[1], sandbox.sandbox_id)
    with node.partitioned():
        assert ask_witness(other) == (secret, 2)
        wait_until_lost(gateway, sandbox)
        gateway.cli("restore", sandbox.sandbox_id)
        assert [ask_witness(other), ask_witness(sandbox)] == [(secret, 2), (secret, 3)]
        assert len(node.hypervisors()) == 1
    wait_for(lambda: node.hypervisors() == [], "the stale guest to end")
    cluster.wait_until_whole()
    assert ask_witness(other) == (secret, 4)
    assert cluster.node_of(sandbox) != node


def test_sandboxes_and_their_traffic_outlast_the_database(cluster):
    (sandbox, secret, node), unaware = started(cluster), cluster.gateways[1]
    token = cluster.gateways[0].info(sandbox.sandbox_id)["envdAccessToken"]
    cluster.database.stop()
    try:
        until = time.monotonic() + LEASE + 3
        assert unaware.agent(sandbox.sandbox_id, token, "GET", "/health").status_code == 204
        assert "database" in unaware.api("POST", "/v2/sandboxes", 503, json={}).json()["message"]
        time.sleep(max(0, until - time.monotonic()))
        assert ask_witness(sandbox) == (secret, 2)
        assert "aenv_has_lease 0" in node.api("GET", "/metrics", 200).text
        assert [each.request("GET", "/ready").status_code for each in cluster.nodes] == [204] * 3
    finally:
        cluster.database.start()
    wait_for(lambda: "aenv_has_lease 1" in node.api("GET", "/metrics", 200).text, "the node to renew its lease")
    sandbox.pause()
    assert (ask_witness(sandbox.connect()), cluster.node_of(sandbox)) == ((secret, 3), node)


def test_a_quota_holds_across_gateways_and_teams_stay_apart(cluster):
    first = cluster.gateways[0]
    with published(first, "base"), team(first, "--max-sandboxes", "2") as member:
        keys = [member.through(gateway) for gateway in cluster.gateways]
        with ThreadPoolExecutor(12) as threads:
            replies = list(threads.map(lambda key: key.create("base", expect=None), keys * 6))
        assert sorted(reply.status_code for reply in replies) == [201] * 2 + [429] * 10
        sandbox_id = next(reply.json()["sandboxID"] for reply in replies if reply.is_success)

        for gateway in cluster.gateways:
            gateway.api("DELETE", f"/sandboxes/{sandbox_id}", 404)
        keys[1].api("DELETE", f"/sandboxes/{sandbox_id}", 204)

        def changes():
            return [(it["key"], it["status"]) for it in first.json("audit", "--subject", sandbox_id)]

        expected = [(member.id, 204), ("server", 404), ("server", 404), (member.id, 201)]
        wait_for(lambda: changes() == expected, "both gateways' entries in the audit log")
        assert "secrets_key" in member.api("POST", "/secrets", 400, json={"name": "a", "value": "b"}).text
