"""The routes as they are on the wire, and what they refuse."""

import re
import stat

import pytest

pytestmark = pytest.mark.host_only


def assert_error(response, status, pattern="."):
    """The Python SDK fails on an error of any other shape."""
    assert response.status_code == status, f"{response.request.url}: {response.text}"
    assert response.json()["code"] == status
    assert re.search(pattern, response.json()["message"], re.IGNORECASE), response.text


@pytest.mark.parametrize("prefix", ["", "/v2"])
def test_both_generations_of_routes(server, prefix):
    created = server.api("POST", f"{prefix}/sandboxes", 201, json={"templateID": "base", "secure": True}).json()
    sandbox_id, token = created["sandboxID"], created["envdAccessToken"]
    assert re.fullmatch("[a-z0-9]+", sandbox_id)
    assert created["envdVersion"] == "0.6.4"
    assert [entry["sandboxID"] for entry in server.api("GET", f"{prefix}/sandboxes", 200).json()] == [sandbox_id]

    connect = f"{prefix}/sandboxes/{sandbox_id}/connect"
    server.api("POST", connect, 200, json={"timeout": 600})
    server.api("POST", f"/sandboxes/{sandbox_id}/pause", 204, json={})
    assert server.api("POST", connect, 201, json={"timeout": 600}).json()["envdAccessToken"] == token
    assert server.agent(sandbox_id, token, "GET", "/envs").json()["E2B_SANDBOX_ID"] == sandbox_id
    server.api("DELETE", f"/sandboxes/{sandbox_id}", 204)
    assert_error(server.api("DELETE", f"/sandboxes/{sandbox_id}"), 404)


def test_the_oldest_pause_and_resume(server, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    assert_error(server.api("POST", f"{path}/resume", json={}), 409)
    server.api("POST", f"{path}/pause", 204)
    assert_error(server.api("POST", f"{path}/pause"), 409)
    server.api("POST", f"{path}/resume", 201, json={"timeout": 600, "autoPause": False})
    assert sandbox.is_running()


def test_the_generated_key(server):
    assert re.fullmatch("e2b_[0-9a-f]{40}", server.key)
    assert stat.S_IMODE((server.home / "secrets/api-key").stat().st_mode) == 0o600
    assert server.key not in server.log.read_text(errors="replace")


def test_malformed_requests(server):
    json = {"Content-Type": "application/json"}
    for body in ['{"templateID": ', "[1]", '{"templateID": 7}', '{"templateID": "base", "timeout": -1}', b"\xff"]:
        assert_error(server.api("POST", "/v2/sandboxes", headers=json, content=body), 400)
    assert_error(server.api("POST", "/v2/sandboxes", json={"templateID": "absent"}), 404, "absent")
    assert_error(server.api("GET", "/v2/sandboxes", params={"limit": "many"}), 400)
    assert_error(server.api("GET", "/sandboxes/absent"), 404, "absent")
    assert_error(server.api("GET", "/sandboxes/%ff"), 400, "UTF-8")
    assert_error(server.api("GET", "/templates/base/builds/a%2Fb/status"), 404, "'a/b' of 'base'")
    assert_error(server.api("GET", "/no/such/route"), 404)
    assert server.api("GET", "/v2/sandboxes", 200).json() == []


def test_null_fields_are_tolerated_even_unknown_ones(server):
    body = {"templateID": "base", "timeout": None, "metadata": None, "network": None, "fieldOfTheFuture": None}
    assert server.state(server.api("POST", "/v2/sandboxes", 201, json=body).json()["sandboxID"]) == "running"


def test_the_proxy_answers_502_for_a_sandbox_that_is_not_running(server, sandbox):
    assert_error(server.agent("absent", None, "GET", "/health"), 502, "was not found")
    assert server.agent(sandbox.sandbox_id, None, "GET", "/health").status_code == 204
    sandbox.pause()
    assert_error(server.agent(sandbox.sandbox_id, None, "GET", "/health"), 502, "was not found")
