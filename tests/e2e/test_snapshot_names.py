"""Snapshots and templates share their names, and deleting the one spares the other."""

import pytest
from e2b import Sandbox

from harness.server import assert_refused

pytestmark = pytest.mark.host_only


def test_deleting_a_snapshot_spares_the_template_of_its_name(server, sandbox, static):
    def template():
        (found,) = server.api("GET", f"/v2/templates?name={static}", 200).json()
        return found["buildID"], found["tags"], found["buildCount"]

    before = template()
    for name in (static, f"{static}:default", before[0]):
        assert_refused(server.cli("snapshot", "delete", name, check=False), "was not found", "aenv template delete")
    assert template() == before

    said = server.cli("snapshot", "create", sandbox.sandbox_id, "--name", static).stderr
    assert f"'{static}' is a template" in said
    assert f"{static}:default.before-snapshot" in said
    assert template()[0] != before[0]
    server.cli("snapshot", "delete", static)
    assert template() == before
    assert server.api("GET", f"/snapshots?name={static}", 200).json() == []

    assert Sandbox.delete_snapshot(sandbox.create_snapshot(name=static).snapshot_id)
    assert template() == before


def test_a_name_that_is_also_a_route_can_be_deleted(server, sandbox):
    for name in ("pull", "import", "tags"):
        assert server.cli("snapshot", "create", sandbox.sandbox_id, "--name", name).stderr == ""
        assert Sandbox.delete_snapshot(name)
        assert not Sandbox.delete_snapshot(name)
