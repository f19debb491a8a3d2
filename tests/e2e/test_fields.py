"""A field of a body, or a parameter of a query, is honoured or refused. None is dropped."""

import re

import pytest

from harness.guest import create

pytestmark = pytest.mark.host_only

EVERYWHERE = ["0.0.0.0/0"]


def refusal(server, method, path, status=400, **options):
    return server.api(method, path, status, **options).json()["message"]


def test_a_misspelt_rule_leaves_no_network_open(server):
    for path, body in [("/v2/sandboxes", {}), ("/sandboxes", {}), ("/sandboxes-cold", {"image": "absent"})]:
        message = refusal(server, "POST", path, json=body | {"network": {"deny_out": EVERYWHERE}})
        assert re.search("`network.deny_out`.*`network.denyOut`", message)
    assert server.api("GET", "/v2/sandboxes", 200).json() == []

    sandbox_id = create(network={"deny_out": EVERYWHERE}).sandbox_id
    message = refusal(server, "PUT", f"/sandboxes/{sandbox_id}/network", json={"deny_out": EVERYWHERE})
    assert re.search("`deny_out`.*`denyOut`", message)
    assert server.info(sandbox_id)["network"] == {"denyOut": EVERYWHERE}


def test_the_older_words_for_auto_resume_are_honoured(server):
    body = {"autoPause": True, "autoResume": {"policy": "any"}, "secure": True}
    sandbox_id = server.api("POST", "/sandboxes", 201, json=body).json()["sandboxID"]
    assert server.info(sandbox_id)["lifecycle"] == {"autoResume": True, "onTimeout": "pause"}
    assert "autoResume" in refusal(server, "POST", "/sandboxes", json={"autoResume": {"policy": "sometimes"}})


def test_every_route_refuses_a_name_that_it_does_not_read(server, sandbox):
    paths = server.api("GET", "/openapi.json", 200).json()["paths"]
    routes = [(method.upper(), path) for path, item in paths.items() for method in item if method != "parameters"]
    assert len(routes) > 50
    for method, route in routes:
        # A single server refuses draining as such.
        if route.endswith("/drain"):
            continue
        # A sandbox that is not the caller's team's gets 404 before the request is read.
        path = re.sub("(?<=/sandboxes/){.*?}", sandbox.sandbox_id, route)
        path = re.sub("{.*?}", "1", path)
        assert "`surprise` is not a query parameter" in refusal(server, method, f"{path}?surprise=1"), route
        # The bodies of these two are not the server's to read.
        if route != "/templates/import" and (method, route) != ("PATCH", "/sandboxes/{id}/custom-extension-params"):
            query = {"sandbox_ids": "1"} if route == "/sandboxes/metrics" else {}
            assert "`surprise` is not a field" in refusal(server, method, path, params=query, json={"surprise": 1})


def test_a_field_of_one_route_is_not_dropped_by_another(server, sandbox, registry):
    path = f"/sandboxes/{sandbox.sandbox_id}"
    drive = {"driveID": "a", "source": {"image": "absent"}}
    for route, body, advice in [
        ("/v2/sandboxes", {"attachedDrives": [drive]}, "`attachedDrives`.*/sandboxes-cold"),
        ("/v2/sandboxes", {"diskSizeMB": 100}, "`diskSizeMB`.*/sandboxes-cold"),
        ("/sandboxes-cold", {"image": "absent", "templateID": "base"}, "leave out `templateID`"),
        ("/sandboxes-cold", {"image": "absent", "attachedDrives": [drive | {"diskSizeMB": 1}]}, "readOnly"),
        (f"{path}/restore", {"memory": False}, "`memory` is not a field"),
        ("/v3/templates", {"name": "a", "alias": "b"}, "`alias`"),
        ("/v3/templates", {"name": "a", "minFreeDiskMb": 1 << 20}, "`minFreeDiskMb`"),
    ]:
        assert re.search(advice, refusal(server, "POST", route, json=body))
    # The command line sends the image as the template too, and gets as far as the registry.
    image = registry.image("absent")
    assert "absent" in refusal(server, "POST", "/sandboxes-cold", 404, json={"image": image, "templateID": image})
    server.api("POST", f"{path}/connect", 200, json={"autoPause": True})
    assert server.info(sandbox.sandbox_id)["lifecycle"]["onTimeout"] == "pause"
    assert "`sandboxID`" in refusal(server, "GET", "/v2/templates?sandboxID=a")
    server.api("GET", "/v2/templates?teamID=a", 200)

    (node,) = server.api("GET", "/nodes", 200).json()
    for route in ("/usage", "/cache"):
        server.api("GET", route, 200, params={"node": node["id"]})
        assert "absent" in refusal(server, "GET", f"{route}?node=absent", 404)

    newer = create()
    first = server.api("GET", "/sandboxes?limit=1", 200)
    second = server.api("GET", "/sandboxes", 200, params={"nextToken": first.headers["x-next-token"]})
    assert [[entry["sandboxID"] for entry in page.json()] for page in (first, second)] == [
        [newer.sandbox_id],
        [sandbox.sandbox_id],
    ]
    assert server.api("GET", "/sandboxes?state=paused", 200).json() == []
