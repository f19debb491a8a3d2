"""Asks every route with each role, and with another team's objects."""

import json
import re
import uuid

from .teams import team

ROLES = ["read-only", "member", "admin"]
READ, WRITE, ADMIN = ROLES
# What another team gets: the same 404 as for a thing that does not exist; a reply with nothing of the owner's; or, from
# a route that only makes things or is only for administrators, nothing that could be checked.
HIDDEN, FILTERED, UNNAMED = "hidden", "filtered", "unnamed"

# Each route's least role, what another team gets, and any body. A `{word}` stands for that thing of the owner's.
ROUTES = {
    "POST /sandboxes": (WRITE, HIDDEN, {"templateID": "{template}"}),
    "POST /v2/sandboxes": (WRITE, HIDDEN, {"templateID": "{snapshot}"}),
    "POST /sandboxes-cold": (WRITE, UNNAMED),
    "POST /sandboxes-compose": (WRITE, UNNAMED),
    "GET /sandboxes": (READ, FILTERED),
    "GET /v2/sandboxes": (READ, FILTERED),
    "GET /sandboxes-ended": (READ, FILTERED),
    "GET /sandboxes/metrics?sandbox_ids={sandbox}": (READ, FILTERED),
    "GET /sandboxes/{sandbox}": (READ, HIDDEN),
    "DELETE /sandboxes/{sandbox}": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/connect": (WRITE, HIDDEN),
    "POST /v2/sandboxes/{sandbox}/connect": (WRITE, HIDDEN),
    "POST /sandboxes/{paused}/resume": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/rollback": (WRITE, HIDDEN, {"snapshotID": "{snapshot}"}),
    "POST /sandboxes/{ended}/restore": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/fork": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/pause": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/snapshots": (WRITE, HIDDEN),
    "POST /sandboxes/{sandbox}/timeout": (WRITE, HIDDEN, {"timeout": 1}),
    "POST /sandboxes/{sandbox}/refreshes": (WRITE, HIDDEN),
    "PUT /sandboxes/{sandbox}/network": (WRITE, HIDDEN),
    "GET /sandboxes/{sandbox}/custom-extension-params": (WRITE, HIDDEN),
    "PATCH /sandboxes/{sandbox}/custom-extension-params": (WRITE, HIDDEN),
    "PUT /sandboxes/{paused}/paused-retention": (WRITE, HIDDEN, {"pausedRetentionSeconds": 1}),
    "GET /sandboxes/{sandbox}/ports/{port}": (WRITE, HIDDEN),
    "GET /sandboxes/{sandbox}/metrics": (READ, HIDDEN),
    "GET /sandboxes/{ended}/logs": (READ, HIDDEN),
    "GET /v2/sandboxes/{sandbox}/logs": (READ, HIDDEN),
    "GET /sandboxes/{ended}/record": (READ, HIDDEN),
    "GET /sandboxes/{sandbox}/services": (READ, HIDDEN),
    "POST /sandboxes/{sandbox}/services/{port}/stop": (WRITE, HIDDEN),
    "GET /sandboxes/{paused}/storage": (READ, HIDDEN),
    "GET /overview": (READ, FILTERED),
    "GET /sandbox-summaries": (READ, FILTERED),
    "GET /sandboxes/{ended}/summary": (READ, HIDDEN),
    "GET /builds-failed": (READ, FILTERED),
    "GET /node-history": (READ, FILTERED),
    "POST /checkpoints": (WRITE, FILTERED, {"name": "theirs", "metadata": {"of": "{label}"}}),
    "GET /checkpoints": (READ, FILTERED),
    "GET /checkpoints/{checkpoint}": (READ, HIDDEN),
    "POST /checkpoints/{checkpoint}/restore": (WRITE, HIDDEN),
    "DELETE /checkpoints/{checkpoint}": (WRITE, HIDDEN),
    "POST /volumes": (WRITE, HIDDEN, {"name": "theirs", "fromVolume": "{volume}"}),
    "GET /volumes": (READ, FILTERED),
    "GET /volumes/{volume}": (READ, HIDDEN),
    "DELETE /volumes/{volume}": (WRITE, HIDDEN),
    "POST /volumes/{volume}/save": (WRITE, HIDDEN),
    "POST /volumes/{volume}/revert": (WRITE, HIDDEN),
    "GET /volumes/{volume}/storage": (READ, HIDDEN),
    "GET /snapshots": (READ, FILTERED),
    "GET /snapshots/{snapshot}": (READ, HIDDEN),
    "DELETE /snapshots/{snapshot}": (WRITE, HIDDEN),
    "GET /templates": (READ, FILTERED),
    "GET /v2/templates": (READ, FILTERED),
    "GET /v2/templates/{template}": (READ, HIDDEN),
    "GET /templates/{template}": (READ, HIDDEN),
    "GET /templates/aliases/{name}": (READ, HIDDEN),
    "POST /templates/pull": (WRITE, UNNAMED),
    "POST /templates/import?name=-": (WRITE, UNNAMED),
    "DELETE /templates/{template}": (WRITE, HIDDEN),
    "PATCH /templates/{template}": (WRITE, HIDDEN, {"public": True}),
    "PATCH /v2/templates/{template}": (WRITE, HIDDEN, {"public": True}),
    "PUT /templates/{template}/labels": (WRITE, HIDDEN, {"labels": {"a": "b"}}),
    "GET /images": (READ, FILTERED),
    "PUT /pulls/{pull}": (WRITE, UNNAMED),
    "GET /pulls/{pull}": (READ, HIDDEN),
    "DELETE /pulls/{pull}": (WRITE, HIDDEN),
    "GET /templates/{template}/tags": (READ, HIDDEN),
    "POST /templates/tags": (WRITE, HIDDEN, {"target": "{template}", "tags": ["theirs"]}),
    "DELETE /templates/tags": (WRITE, HIDDEN, {"name": "{template}", "tags": ["default"]}),
    "GET /templates/{snapshot}/storage": (READ, HIDDEN),
    "POST /templates/{template}/push": (WRITE, HIDDEN, {"image": "127.0.0.1:1/theirs"}),
    "POST /v3/templates": (WRITE, UNNAMED),
    "POST /v2/templates": (WRITE, UNNAMED),
    "GET /templates/{template}/files/{hash}": (WRITE, HIDDEN),
    "GET /uploads/{hash}": (WRITE, FILTERED),
    "POST /v2/templates/{template}/builds/{build}": (WRITE, HIDDEN, {"fromImage": "scratch"}),
    "POST /images/config": (WRITE, HIDDEN, {"template": "{template}"}),
    "POST /compose/build": (WRITE, UNNAMED),
    "GET /builds": (READ, FILTERED),
    "GET /templates/{template}/builds": (READ, HIDDEN),
    "GET /templates/{template}/builds/{build}/status": (READ, HIDDEN),
    "GET /templates/{template}/builds/{build}/logs": (READ, HIDDEN),
    "DELETE /templates/{template}/builds/{build}/builder": (WRITE, HIDDEN),
    "POST /store/import": (ADMIN, UNNAMED, {"refused": 1}),
    "POST /store/gc": (ADMIN, UNNAMED, {"refused": 1}),
    "GET /store/usage": (ADMIN, UNNAMED),
    "GET /cache": (READ, FILTERED),
    "GET /usage": (READ, FILTERED),
    "GET /nodes": (READ, FILTERED),
    "GET /nodes/{live_node}": (READ, FILTERED),
    "POST /nodes/{node}/drain": (ADMIN, UNNAMED),
    "DELETE /nodes/{node}/drain": (ADMIN, UNNAMED),
    "POST /secrets": (WRITE, UNNAMED),
    "GET /secrets": (READ, FILTERED),
    "GET /secrets/{secret}": (READ, HIDDEN),
    "POST /secrets/{secret}": (WRITE, HIDDEN, {"value": "theirs"}),
    "DELETE /secrets/{secret}": (WRITE, HIDDEN),
    "GET /teams": (READ, FILTERED),
    "POST /teams": (ADMIN, UNNAMED),
    "PATCH /teams/{team}": (ADMIN, UNNAMED),
    "DELETE /teams/{team}": (ADMIN, UNNAMED),
    "GET /usage/report?by=of": (READ, FILTERED),
    "GET /audit": (READ, FILTERED),
    "GET /keys": (ADMIN, UNNAMED),
    "POST /keys": (ADMIN, UNNAMED, {"refused": 1}),
    "DELETE /keys/{key}": (ADMIN, UNNAMED),
    "GET /openapi.json": (READ, FILTERED),
    "GET /metrics": (READ, FILTERED),
}


def pattern(route):
    return re.sub(r"{\w+}", "{}", route.partition("?")[0])


def make_things(owner, image):
    """Gives the owner one thing of each kind. Returns their names, and the tokens that only writers may have."""
    things = {"name": "owned-name", "label": "owned-label", "checkpoint": "owned-checkpoint", "pull": "owned-pull"}
    things |= {"team": owner.team, "key": owner.id}
    things["template"] = owner.json("pull", image, "--name", things["name"], "--memory", "128")["templateID"]
    body = {"metadata": {"of": things["label"]}, "network": {"allowPublicTraffic": False}}
    sandbox = owner.create(things["name"], **body).json()
    things["sandbox"] = sandbox["sandboxID"]
    things["snapshot"] = owner.api("POST", f"/sandboxes/{things['sandbox']}/snapshots", 201).json()["snapshotID"]
    for kind, template, method, action in ("paused", things["name"], "POST", "/pause"), ("ended", image, "DELETE", ""):
        things[kind] = owner.create(template, memoryMB=128).json()["sandboxID"]
        owner.api(method, f"/sandboxes/{things[kind]}{action}", 204)
    owner.api("POST", "/checkpoints", 201, json={"name": things["checkpoint"], "metadata": body["metadata"]})
    things["build"] = owner.api("POST", "/v3/templates", 202, json={"name": things["name"]}).json()["buildID"]
    owner.api("PUT", f"/pulls/{things['pull']}", 200, json={"images": [{"image": "not an image"}]})
    upload = owner.api("GET", "/uploads/abc", 201).json()["url"]
    assert owner.request("PUT", upload, content=b"files").status_code == 200
    secret = {"name": "owned-secret", "value": "owned-value", "randomizedPlaceholder": True}
    secret = owner.api("POST", "/secrets", 201, json=secret).json()
    things["secret"] = secret["secretID"]
    volume = owner.api("POST", "/volumes", 201, json={"name": "owned-volume"}).json()
    things["volume"] = volume["volumeID"]
    return things, [sandbox["envdAccessToken"], sandbox["trafficAccessToken"], secret["placeholder"], volume["token"]]


def ask(key, route, things):
    names = things | {"port": "80", "hash": "abc", "node": "absent"}
    if "{live_node}" in route:
        names["live_node"] = key.api("GET", "/nodes", 200).json()[0]["id"]

    def fill(text):
        return re.sub(r"{(\w+)}", lambda match: names[match[1]], text)

    method, path = route.split()
    _, _, *body = ROUTES[route]
    return key.api(method, fill(path), content=fill(json.dumps(body[0])) if body else None)


def holdings(owner, things):
    """All that the owner can read of its things, less what changes by itself."""
    routes = ["GET /v2/sandboxes", "GET /sandboxes/{sandbox}", "GET /checkpoints", "GET /snapshots", "GET /secrets"]
    routes += ["GET /volumes", "GET /templates/{template}/builds", "GET /templates/aliases/{name}"]
    return [re.sub(r'"storage":"\w+"', "", ask(owner, route, things).text) for route in routes]


def walk(server, image):
    document = server.api("GET", "/openapi.json", 200).json()["paths"]
    offered = {f"{method.upper()} {path}" for path in document for method in document[path] if method != "parameters"}
    assert {pattern(route) for route in offered} == {pattern(route) for route in ROUTES}

    with team(server) as owner, team(server) as stranger:
        things, tokens = make_things(owner, image)
        absent = {kind: str(uuid.uuid4()) if len(name) == 36 else f"absent{kind}" for kind, name in things.items()}
        keys = {READ: owner.another(READ), WRITE: owner, ADMIN: owner.another(ADMIN)}
        before = holdings(owner, things)

        for route, (least, effect, *_) in ROUTES.items():
            for role, key in keys.items():
                status = ask(key, route, absent).status_code
                assert status < 500, (route, role)
                assert (status == 403) == (ROLES.index(role) < ROLES.index(least)), (route, role, status)
            if least == READ:
                reply = ask(keys[READ], route, things)
                assert reply.is_success, route
                assert not any(token in reply.text for token in [*tokens, "owned-value"]), route

            reply = ask(stranger, route, things)
            if effect == HIDDEN:
                expected = ask(stranger, route, absent).text
                for kind, name in absent.items():
                    expected = expected.replace(name, things[kind])
                assert (reply.status_code, reply.text) == (404, expected), route
            elif effect == FILTERED and route != "GET /audit":
                assert not any(name in reply.text for name in [*things.values(), image, '"present":true']), route
            elif effect == FILTERED:
                assert {entry["team"] for entry in reply.json()} == {stranger.team}

        stranger.api("POST", "/v2/sandboxes", 400, json={"volumeMounts": [{"name": "owned-volume", "path": "/v"}]})
        assert holdings(owner, things) == before
        assert ask(owner, "GET /uploads/{hash}", things).json()["present"]
        # An administrator sees no more than a member of its own team does, until it names another.
        server.api("GET", f"/sandboxes/{things['sandbox']}", 404)
        server.api("GET", f"/sandboxes/{things['sandbox']}", 200, {"aenv-team": owner.team})
        stranger.api("GET", f"/sandboxes/{things['sandbox']}", 403, {"aenv-team": owner.team})
