"""Teams on a server or a cluster's gateway, and their keys."""

import contextlib
import secrets

from . import PATIENCE


class Key:
    """Has the same means to make requests as the server that it is for."""

    def __init__(self, server, made):
        self.server, self.id, self.key, self.team = server, made["id"], made["key"], made["team"]
        self.request = server.request

    def through(self, gateway):
        return Key(gateway, vars(self))

    def api(self, method, path, expect=None, headers=None, **options):
        return self.server.api(method, path, expect, {"X-API-Key": self.key, **(headers or {})}, **options)

    def cli(self, *arguments, env=None, **options):
        return self.server.cli(*arguments, env={"AENV_API_KEY": self.key, **(env or {})}, **options)

    def json(self, *arguments, **options):
        return self.server.json(*arguments, env={"AENV_API_KEY": self.key}, **options)

    def sdk(self):
        return {"api_url": self.server.url, "sandbox_url": self.server.url, "api_key": self.key}

    def create(self, template, expect=201, **body):
        return self.api(
            "POST", "/v2/sandboxes", expect, json={"templateID": template, "timeout": 10 * PATIENCE, **body}
        )

    def another(self, role):
        """A key of the same team."""
        return Key(self.server, self.server.json("key", "create", "--team", self.team, "--role", role))

    def delete_everything(self):
        for listing, field, path in [
            ("/v2/sandboxes", "sandboxID", "/sandboxes"),
            ("/checkpoints", "name", "/checkpoints"),
            ("/snapshots", "snapshotID", "/snapshots"),
            ("/v2/templates", "templateID", "/templates"),
            ("/secrets", "secretID", "/secrets"),
            ("/volumes", "volumeID", "/volumes"),
        ]:
            while entries := self.api("GET", listing, 200).json():
                for entry in entries:
                    assert self.api("DELETE", f"{path}/{entry[field]}").status_code in (204, 404)


@contextlib.contextmanager
def team(server, *quota):
    """Makes a team, and gives a member's key of it."""
    name = f"team-{secrets.token_hex(4)}"
    server.cli("team", "create", name, *quota)
    member = Key(server, server.json("key", "create", "--team", name))
    try:
        yield member
    finally:
        member.delete_everything()
        server.cli("team", "delete", name)


@contextlib.contextmanager
def published(server, template):
    server.cli("template", "publish", template)
    try:
        yield
    finally:
        server.cli("template", "unpublish", template)
