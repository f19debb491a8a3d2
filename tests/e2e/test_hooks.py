"""Lifecycle hooks and `customExtensionParams`, against a real HTTP service."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, catalog, host, wait_for
from harness import extension as extensions
from harness.server import Server, assert_refused
from harness.teams import published, team

VPN = {"vpn": {"network": "a"}}
LONG_ENOUGH = str(1000 * PATIENCE)


@pytest.fixture(scope="module")
def hooked(pristine, supervise, registry):
    with extensions.serve() as extension, supervise(Server()) as server:
        server.settings = {"AENV_CUSTOM_EXTENSION_URL": extension.url, "AENV_CUSTOM_EXTENSION_TIMEOUT_MS": LONG_ENOUGH}
        server.settings["AENV_ON_TIMEOUT"] = "pause"
        server.start()
        server.cli("pull", registry.image("busybox"), "--name", "small", "--memory", "128")
        yield server, extension


@pytest.fixture
def both(hooked):
    server, extension = hooked
    extension.replies.clear()
    yield hooked
    extension.replies.clear()
    server.kill_sandboxes()


def create(server, template="small", **body):
    body = {"templateID": template, "timeout": 10 * PATIENCE} | body
    return server.api("POST", "/sandboxes", 201, json=body).json()["sandboxID"]


def params_of(server, sandbox_id):
    return server.api("GET", f"/sandboxes/{sandbox_id}/custom-extension-params", 200).json()


def test_each_guest_is_announced_and_stopped_once_and_its_parameters_follow_it(both):
    server, extension = both
    sandbox_id = create(server, customExtensionParams=VPN)
    path = f"/sandboxes/{sandbox_id}"
    [first] = extension.about(sandbox_id, "start-resume")
    assert first["customExtensionParams"] == params_of(server, sandbox_id) == VPN
    assert f" {first['hostInteractionIp']}/31" in first["addresses"]
    hypervisor = server.machine_of(sandbox_id)[1]
    namespaces = host("stat", "-Lc%i", first["networkNamespacePath"], f"/proc/{hypervisor}/ns/net").split()
    assert namespaces[0] == namespaces[1]

    patched = VPN | {"peers": [1]}
    extension.replies["patch-params"] = lambda request: (200, {"customExtensionParams": VPN | request["patch"]})
    assert server.api("PATCH", f"{path}/custom-extension-params", 200, json={"peers": [1]}).json() == patched
    snapshot = server.api("POST", f"{path}/snapshots", 201).json()["snapshotID"]
    child = server.api("POST", f"{path}/fork", 201).json()[0]["sandbox"]["sandboxID"]
    for other, expected in [
        (child, patched),
        (create(server, snapshot), patched),
        (create(server, snapshot, customExtensionParams={"own": True}), {"own": True}),
    ]:
        assert [call["customExtensionParams"] for call in extension.about(other, "start-resume")] == [expected]
        server.api("DELETE", f"/sandboxes/{other}", 204)
    assert "network" not in server.cli("exec", sandbox_id, "env").stdout

    # A guest that outlives its server is stopped by the next one.
    server.restart()
    assert extension.about(sandbox_id, "stop") == []
    server.api("POST", f"{path}/pause", 204)
    extension.wait_for_stop(first)
    assert "resume it" in server.api("PATCH", f"{path}/custom-extension-params", 409, json={"a": 1}).text
    server.api("POST", f"{path}/resume", 201, json={"timeout": 10 * PATIENCE})
    _, second = extension.about(sandbox_id, "start-resume")
    assert second["customExtensionParams"] == patched
    assert second["sandboxInstanceId"] != first["sandboxInstanceId"]

    extension.replies["stop"] = lambda _: (500, "a failed stop fails nothing")
    server.api("DELETE", path, 204)
    extension.wait_for_stop(second)
    server.api("GET", f"{path}/custom-extension-params", 404)


def test_a_hook_that_fails_fails_its_request_and_loses_nothing(both):
    server, extension = both
    sandbox_id = create(server, customExtensionParams=VPN)
    path = f"/sandboxes/{sandbox_id}"
    for status, body, expected, said in [
        (422, "no such peer", 400, "no such peer"),
        (500, "it broke", 503, "it broke"),
        (200, {"customExtensionParams": 7}, 503, "patch-params"),
        (200, {"customExtensionParams": {"a": "b" * 70_000}}, 503, "bytes"),
    ]:
        extension.replies["patch-params"] = lambda _, reply=(status, body): reply
        assert said in server.api("PATCH", f"{path}/custom-extension-params", expected, json={"a": 1}).text
    assert params_of(server, sandbox_id) == VPN

    server.cli("exec", sandbox_id, "sh", "-c", "echo kept >/file")
    server.api("POST", f"{path}/pause", 204)
    extension.replies["start-resume"] = lambda _: (502, "the VPN is down")
    assert "the VPN is down" in server.api("POST", f"{path}/resume", 503).text
    extension.wait_for_stop(extension.about(sandbox_id, "start-resume")[-1])
    assert "the VPN is down" in server.api("POST", "/sandboxes", 503, json={"templateID": "small"}).text
    assert [entry["state"] for entry in server.api("GET", "/v2/sandboxes", 200).json()] == ["paused"]
    extension.replies.clear()
    assert server.cli("exec", sandbox_id, "cat", "/file").stdout == "kept\n"

    for wrong, said in [([1], "JSON object"), ({"a": "b" * 70_000}, "bytes")]:
        body = {"templateID": "small", "customExtensionParams": wrong}
        assert said in server.api("POST", "/sandboxes", 400, json=body).text


def test_a_cold_start_boots_with_the_arguments_that_the_extension_adds(both, registry):
    server, extension = both
    body = {"image": registry.image("busybox"), "memoryMB": 128, "extraBootArgs": "own=1", "timeout": 10 * PATIENCE}
    extension.replies["start-fresh"] = lambda _: (200, {"extraBootArgs": "line\nbreak"})
    assert "extraBootArgs" in server.api("POST", "/sandboxes-cold", 503, json=body).text
    # Either part fits the kernel's command line, but not both.
    extension.replies["start-fresh"] = lambda _: (200, {"extraBootArgs": "added=" + "a" * 1000})
    crowded = body | {"extraBootArgs": "own=" + "a" * 1000}
    assert "extension adds" in server.api("POST", "/sandboxes-cold", 400, json=crowded).text
    extension.replies["start-fresh"] = lambda _: (200, {"extraBootArgs": "added=2"})
    sandbox_id = server.api("POST", "/sandboxes-cold", 201, json=body).json()["sandboxID"]
    assert "own=1 added=2" in server.cli("exec", sandbox_id, "cat", "/proc/cmdline").stdout
    assert extension.about(sandbox_id, "start-resume") == []
    [start] = extension.about(sandbox_id, "start-fresh")
    server.api("DELETE", f"/sandboxes/{sandbox_id}", 204)
    extension.wait_for_stop(start)


@pytest.mark.long
def test_a_published_snapshot_keeps_its_parameters_to_its_team(both):
    server, extension = both
    sandbox_id = create(server, customExtensionParams=VPN)
    server.api("POST", f"/sandboxes/{sandbox_id}/snapshots", 201, json={"name": "joined"})

    def inherited(client, template):
        started = create(client, template)
        [call] = extension.about(started, "start-resume")
        assert call["customExtensionParams"] == params_of(client, started)
        client.api("DELETE", f"/sandboxes/{started}", 204)
        return call["customExtensionParams"]

    def build_on_it(client):
        build = client.api("POST", "/v3/templates", 202, json={"name": "built", "memoryMB": 128}).json()["buildID"]
        client.api("POST", f"/v2/templates/built/builds/{build}", 202, json={"fromTemplate": "joined"})
        status = f"/templates/built/builds/{build}/status"
        wait_for(lambda: client.api("GET", status, 200).json()["status"] == "ready", "the build")
        return "built"

    with published(server, "joined"), team(server) as stranger:
        for client, expected in [(server, VPN), (stranger, {})]:
            assert inherited(client, "joined") == expected
            assert inherited(client, build_on_it(client)) == expected


@pytest.mark.long
@pytest.mark.parametrize("hook", ["start-fresh", "stop"])
def test_a_server_that_dies_during_a_call_leaves_the_stop_to_the_next(both, registry, hook):
    server, extension = both
    extension.calls.clear()
    released = threading.Event()
    extension.replies[hook] = lambda _: released.wait(PATIENCE) and (200, {})

    def start_and_delete():
        body = {"image": registry.image("busybox"), "memoryMB": 128}
        sandbox_id = server.api("POST", "/sandboxes-cold", 201, json=body).json()["sandboxID"]
        server.api("DELETE", f"/sandboxes/{sandbox_id}", 204)

    with ThreadPoolExecutor() as client:
        client.submit(start_and_delete)
        wait_for(lambda: hook in dict(extension.calls), "the call")
        server.crash()
    released.set()
    start = dict(extension.calls)["start-fresh"]
    # The call that was cut off is made again.
    extension.calls[:] = [call for call in extension.calls if call[0] != "stop"]
    server.start()
    extension.wait_for_stop(start)


@pytest.mark.long
def test_a_refusal_casts_no_doubt_on_the_base_snapshot(both, registry):
    server, extension = both
    server.terminate()
    try:
        server.start("--pool-size", "0")
        create(server, registry.image("busybox"), memoryMB=128)
        extension.replies["start-resume"] = lambda _: (403, "not for you")
        links = []
        for _ in range(2):
            server.api("POST", "/sandboxes", 400, json={"templateID": registry.image("busybox"), "memoryMB": 128})
            start = next(call for hook, call in reversed(extension.calls) if hook == "start-resume")
            links.append(int(re.search(r"host0@if(\d+)", start["addresses"])[1]))
        # The host numbers its links in order, so a machine that was launched to try the base would leave a gap.
        assert links[1] == links[0] + 1
    finally:
        server.restart()


@pytest.mark.long
def test_parameters_that_come_of_an_empty_patch_bar_the_first_release(new_server, registry):
    with extensions.serve() as extension:
        extension.replies["patch-params"] = lambda _: (200, {"customExtensionParams": VPN})
        server = new_server.start("--custom-extension-url", extension.url, "--custom-extension-timeout-ms", LONG_ENOUGH)
        sandbox_id = create(server, registry.image("static"), memoryMB=128)
        # That release, which would drop the parameters, does not start on a catalog that has such a version.
        barring = "FROM migrations WHERE version >= 3"
        catalog.query(server, f"DELETE {barring}")
        assert server.api("PATCH", f"/sandboxes/{sandbox_id}/custom-extension-params", 200, json={}).json() == VPN
        assert catalog.query(server, f"SELECT version {barring}") == [(3,)]
        server.kill_sandboxes()


def test_the_server_can_pause_at_the_deadline_unless_a_request_says_otherwise(both):
    server, _ = both
    assert server.info(create(server, autoPause=False))["lifecycle"]["onTimeout"] == "kill"
    sandbox_id = create(server, timeout=0)
    wait_for(lambda: server.state(sandbox_id) == "paused", "the pause at the deadline")


@pytest.mark.long
def test_a_silent_extension_times_out_and_parameters_are_never_dropped(both):
    server, extension = both
    sandbox_id = create(server, customExtensionParams=VPN)
    [start] = extension.about(sandbox_id, "start-resume")
    released = threading.Event()
    extension.replies["start-resume"] = lambda _: released.wait(PATIENCE) and (200, {})
    try:
        # `aenv stop` is not told of the extension.
        server.stop()
        extension.wait_for_stop(start)
        server.start(env={"AENV_CUSTOM_EXTENSION_TIMEOUT_MS": "200"})
        assert "timed out" in server.api("POST", f"/sandboxes/{sandbox_id}/resume", 503).text
        server.terminate()
        server.start(env={"AENV_CUSTOM_EXTENSION_URL": ""})
        assert_refused(server.cli("resume", sandbox_id, check=False), "custom_extension_url")
    finally:
        released.set()
        server.restart()
    server.cli("resume", sandbox_id)


@pytest.mark.host_only
def test_a_server_without_an_extension_refuses_parameters(server):
    assert "custom_extension_url" in server.api("POST", "/sandboxes", 400, json={"customExtensionParams": VPN}).text
    sandbox_id = create(server, "base", customExtensionParams={})
    assert params_of(server, sandbox_id) == {}
    reply = server.api("PATCH", f"/sandboxes/{sandbox_id}/custom-extension-params", 400, json={})
    assert "custom_extension_url" in reply.text
    assert server.info(sandbox_id)["lifecycle"]["onTimeout"] == "kill"
