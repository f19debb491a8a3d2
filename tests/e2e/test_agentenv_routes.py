"""The routes, fields and headers that AgentENV's clients expect. E2B's generated models read those that it has too."""

import os
import uuid

import pytest
from e2b.api.client.models import TemplateBuildLogsResponse, TemplateWithBuilds

from harness import PATIENCE, wait_for
from harness.teams import team

pytestmark = pytest.mark.host_only


def start_build(server, name, command):
    build = server.api("POST", "/v3/templates", 202, json={"name": name, "memoryMB": 512}).json()["buildID"]
    plan = {"fromTemplate": "base", "steps": [{"type": "RUN", "args": [command]}]}
    server.api("POST", f"/v2/templates/{name}/builds/{build}", 202, json=plan)
    return f"/templates/{name}/builds/{build}"


def test_a_build_has_a_log_by_time_and_can_be_cancelled(server, base):
    # The name is also a route's.
    path = start_build(server, "tags", "echo one; sleep 0.1; echo two; sleep 100000")

    def log(**query):
        reply = server.api("GET", f"{path}/logs", 200, params=query).json()
        return TemplateBuildLogsResponse.from_dict(reply).logs

    def messages(**query):
        return [entry.message for entry in log(**query)]

    wait_for(lambda: "two" in messages(), "the step's output")
    assert messages(direction="backward", limit=2, source="persistent") == ["two", "one"]
    last = int(log()[-1].timestamp.timestamp() * 1000)
    assert "two" in messages(cursor=last - 1)
    assert messages(cursor=last + 2) == messages(level="error") == messages(cursor=1, direction="backward") == []

    assert "BuildKit" in server.api("PUT", f"{path}/builder", 400, json={"any": 1}).text
    for _ in range(2):
        server.api("DELETE", f"{path}/builder", 204)
    status = server.api("GET", f"{path}/status", 200).json()
    assert (status["status"], status["reason"]["message"]) == ("error", "the build was cancelled")
    wait_for(lambda: server.machines_in_use() == 0, "the build's guest to end")

    waiting = server.api("POST", "/v3/templates", 202, json={"name": "tags"}).json()["buildID"]
    first = server.api("GET", "/templates/tags?limit=1", 200)
    second = server.api("GET", "/templates/tags", 200, params={"nextToken": first.headers["x-next-token"]})
    pages = [TemplateWithBuilds.from_dict(page.json()) for page in (first, second)]
    assert [[build.status for build in page.builds] for page in pages] == [["waiting"], ["error"]]
    assert (pages[0].build_id, pages[0].aliases) == (waiting, ["tags"])
    server.api("DELETE", "/templates/tags", 204)

    ready = TemplateWithBuilds.from_dict(server.api("GET", f"/templates/{base['templateID']}", 200).json())
    assert (ready.build_id, ready.memory_mb, ready.disk_size_mb) == (base["buildID"], 512, base["diskSizeMB"])
    assert "has finished" in server.api("DELETE", f"/templates/base/builds/{base['buildID']}/builder", 409).text


def test_a_snapshot_is_found_by_id_or_name_and_knows_its_image(server, static, registry):
    sandbox_id = server.start_sandbox(static)
    taken = server.api("POST", f"/sandboxes/{sandbox_id}/snapshots", 201, json={"name": "found:v1"}).json()
    assert (taken["updatedAt"], "imageRef" in taken) == (taken["createdAt"], False)
    for name in (taken["snapshotID"], "found:v1", "found"):
        assert server.api("GET", f"/snapshots/{name}", 200).json()["snapshotID"] == taken["snapshotID"]
    for name in (static, "found:v2", uuid.uuid4()):
        server.api("GET", f"/snapshots/{name}", 404)

    image = server.api("POST", "/templates/found:v1/push", 200, json={"image": registry.image("found")}).json()
    [listed] = server.api("GET", "/snapshots", 200, params={"sandboxID": sandbox_id}).json()
    assert listed["imageRef"] == image["imageRef"]
    assert listed["updatedAt"] != listed["createdAt"]
    server.api("DELETE", "/snapshots/found", 204)


def test_volumes_have_a_status_and_come_in_pages_when_asked(server):
    with team(server) as member:
        for name in "bca":
            assert member.api("POST", "/volumes", 201, json={"name": name}).json()["status"] == "ready"

        def page(**query):
            reply = member.api("GET", "/volumes", 200, params=query)
            return [volume["name"] for volume in reply.json()], reply.headers.get("x-next-token")

        assert page() == page(limit=3) == (["a", "b", "c"], None)
        names, token = page(limit=2)
        assert (names, page(nextToken=token)) == (["a", "b"], (["c"], None))


def test_replies_count_the_running_and_nodes_have_the_usual_shape(new_server_on_either, registry):
    server = new_server_on_either.start()
    build = server.json("pull", registry.image("static"), "--memory", "128")["buildID"]
    ids = []
    for job in "aab":
        body = {"templateID": "static", "metadata": {"job": job}, "timeout": 10 * PATIENCE}
        reply = server.api("POST", "/sandboxes", 201, json=body)
        ids.append(reply.json()["sandboxID"])
        assert reply.headers["x-agentenv-sandbox-id"] == ids[-1]
    server.api("POST", "/sandboxes", 404, json={"templateID": "absent"})
    server.api("POST", f"/sandboxes/{ids[0]}/pause", 204)
    for query, total in [("", "2"), ("limit=1", "2"), ("limit=1&metadata=job%3Da", "1"), ("state=paused", None)]:
        assert server.api("GET", f"/v2/sandboxes?{query}", 200).headers.get("x-total-running") == total, query

    def counted():
        [node] = server.api("GET", "/nodes", 200).json()
        return node["sandboxCount"] == 2 and node["serviceInstanceID"] and node

    node = wait_for(counted, "the node's report")
    counts = ("sandboxPausedCount", "sandboxStartingCount", "createSuccesses", "createFails")
    assert [node[name] for name in counts] == [1, 0, 3, 1]
    metrics = node["metrics"]
    assert (metrics["allocatedCPU"], metrics["allocatedMemoryBytes"]) == (2, 256 << 20)
    assert (metrics["pausedAllocatedCPU"], metrics["pausedAllocatedMemoryBytes"]) == (1, 128 << 20)
    assert 0 < metrics["memoryUsedBytes"] < metrics["memoryTotalBytes"]
    assert (metrics["cpuCount"], node["machineInfo"]["cpuArchitecture"]) == (os.cpu_count(), "x86_64")
    space = os.statvfs(server.home)
    assert [disk["totalBytes"] for disk in metrics["disks"]] == [space.f_blocks * space.f_frsize]

    assert len(server.api("GET", "/nodes", 200, params={"clusterID": node["clusterID"]}).json()) == 1
    assert server.api("GET", "/nodes", 200, params={"clusterID": str(uuid.uuid4())}).json() == []
    server.api("GET", f"/nodes/{node['id']}", 404, params={"clusterID": str(uuid.uuid4())})
    server.api("GET", "/nodes/absent", 404)
    assert build in server.api("GET", f"/nodes/{node['id']}", 200).json()["cachedBuilds"]
    with team(server) as stranger:
        assert stranger.api("GET", f"/nodes/{node['name']}", 200).json()["cachedBuilds"] == []

    server.restart()
    again = server.api("GET", f"/nodes/{node['id']}", 200).json()
    assert again["clusterID"] == str(uuid.UUID(node["clusterID"]))
    assert again["serviceInstanceID"] != node["serviceInstanceID"]
