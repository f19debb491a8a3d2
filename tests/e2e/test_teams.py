"""Teams on one server: what each may see and do, their quotas, their usage and the audit log."""

import collections
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import RateLimitException, Sandbox, Secret

from harness import catalog, images, route_walk, wait_for
from harness.guest import create, run
from harness.server import assert_refused
from harness.teams import published, team

pytestmark = pytest.mark.host_only


def test_every_route_with_each_role_and_with_another_teams_objects(server, registry):
    route_walk.walk(server, registry.image("static"))


def test_a_team_starts_what_is_published_and_its_sandboxes_stay_its_own(server):
    with team(server) as member:
        assert_refused(member.cli("start", "base", "-d", check=False), "not found")
        with published(server, "base"):
            (listed,) = member.json("template", "list", "--public")
            assert (listed["names"], listed["public"]) == (["default/base"], True)
            sandbox = create(envs={"GIVEN": "yes"}, **member.sdk())
            assert_refused(member.cli("template", "delete", "default/base", check=False), "not found")
        assert run(sandbox, "env | grep -e GIVEN -e aenv.ext") == "GIVEN=yes"

        (child,) = member.json("fork", sandbox.sandbox_id)
        sandbox.pause()
        server.restart()
        ids = {sandbox.sandbox_id, child["sandbox"]["sandboxID"]}
        assert {entry["sandboxID"] for entry in member.json("list")} == ids
        assert server.json("list") == []
        assert {entry["sandboxID"] for entry in server.json("list", "--team", member.team)} == ids
        assert_refused(server.cli("team", "delete", member.team, check=False), "still has sandboxes")
        assert_refused(server.cli("list", "--team", "absent", check=False), "absent", "team list")
        assert_refused(member.cli("key", "list", check=False), "member", "admin")
    assert_refused(member.cli("list", check=False), "revoked")


def test_a_quota_holds_for_creates_forks_and_resumes_at_once(server, static):
    with published(server, static), team(server, "--max-sandboxes", "2", "--max-memory", "1GiB") as member:
        with ThreadPoolExecutor(8) as threads:
            replies = list(threads.map(lambda _: member.create(static, expect=None), range(8)))
        assert collections.Counter(reply.status_code for reply in replies) == {201: 2, 429: 6}
        assert server.machines_in_use() == 2
        # Harbor waits on these words.
        with pytest.raises(RateLimitException, match="maximum number of concurrent"):
            Sandbox.create(static, retries=0, **member.sdk())
        assert "1024 in all" in member.create(static, 400, memoryMB=2048).text
        server.start_sandbox(static)

        first, second = (reply.json()["sandboxID"] for reply in replies if reply.is_success)
        member.cli("pause", first)
        children = member.api("POST", f"/sandboxes/{second}/fork", 201, json={"count": 2}).json()
        assert sorted(child.get("error", {}).get("code", 201) for child in children) == [201, 429]
        assert member.api("POST", f"/sandboxes/{first}/resume", 429).json()["error_code"] == "quota_exceeded"
        (used,) = member.json("team", "list")
        assert (used["sandboxes"], used["memoryMB"], used["maxSandboxes"]) == (2, 512, 2)

        assert server.json("team", "update", member.team, "--max-sandboxes", "none")["maxMemoryMB"] == 1024
        with catalog.failing(server, "sandboxes"):
            member.api("POST", f"/sandboxes/{first}/resume", 500)
        assert member.json("team", "list")[0]["sandboxes"] == 2
        member.api("POST", f"/sandboxes/{first}/resume", 201)


def test_a_team_at_its_storage_quota_can_only_go_on_and_clear_up(server, static):
    with published(server, static), team(server) as member:
        sandbox_id = member.create(static).json()["sandboxID"]
        snapshot = member.json("snapshot", "create", sandbox_id)["snapshotID"]
        member.cli("store", "wait", snapshot)
        taken = member.json("usage")[0]["storageBytes"]
        server.api("PATCH", f"/teams/{member.team}", 200, json={"maxStorageBytes": taken})

        assert member.create(static, 429).json()["error_code"] == "storage_quota_exceeded"
        member.api("POST", f"/sandboxes/{sandbox_id}/snapshots", 429)
        member.api("POST", "/v3/templates", 429, json={"name": "more"})
        for command in ("pause", sandbox_id), ("resume", sandbox_id), ("rm", sandbox_id), ("snapshot", "rm", snapshot):
            member.cli(*command)
        wait_for(lambda: member.create(static, None).is_success, "the next measurement")


def test_usage_and_the_audit_log_say_who_did_what(server, static):
    with published(server, static), team(server) as member:
        reader = member.another("read-only")
        sandbox_id = member.create(static, metadata={"job": "swe"}).json()["sandboxID"]
        reader.api("DELETE", f"/sandboxes/{sandbox_id}", 403)
        member.cli("delete", sandbox_id)

        (entry,) = reader.json("usage", "--by", "job", "--since", "1h")
        assert (entry["team"], entry["value"]) == (member.team, "swe")
        assert entry["cpuSeconds"] == entry["sandboxSeconds"] == 4 * entry["memoryGiBSeconds"] > 0
        assert reader.json("usage", "--until", "1h") == []
        assert member.team in server.cli("usage", "-o", "table").stdout

        server.restart()
        entries = reader.json("audit", "--subject", sandbox_id)
        assert [(entry["key"], entry["action"], entry["status"]) for entry in entries] == [
            (member.id, "DELETE /sandboxes/{id}", 204),
            (reader.id, "DELETE /sandboxes/{id}", 403),
            (member.id, "POST /v2/sandboxes", 201),
        ]
        assert [entry["key"] for entry in server.json("audit", "--subject", reader.id)] == ["server"]
        assert len(reader.json("audit", "-n", "2")) == 2
        assert reader.json("audit", "--subject", reader.id) == []
        member.api("DELETE", f"/templates/{static}", 403, {"aenv-team": "default"})
        assert [entry["status"] for entry in reader.json("audit", "--subject", static)] == [403]


def test_an_image_that_needed_one_teams_login_is_not_served_to_another(server, registry):
    files = {"cat": b"", "private": b"for one team"}
    layer = registry.layout.add("private", files, {})
    registry.push("private")
    login = dict(zip(["username", "password"], images.LOGIN.split(":", 1), strict=True))

    def pull(key, image, **more):
        events = key.api("POST", "/templates/pull", 200, json={"image": image, "name": "a", "memoryMB": 128, **more})
        return json.loads(events.text.splitlines()[-1])

    with team(server) as owner, team(server) as other, images.serve(registry.directory, private=True) as address:
        assert "template" in pull(owner, f"{address}/e2e/private", credentials=login)
        assert "error" in pull(other, f"{address}/e2e/private")
        assert other.create(f"{address}/e2e/private", None).is_client_error

        # This image has the same layer by its digest, and cannot deliver it.
        registry.blob(layer).unlink()
        assert "template" in pull(owner, registry.image("private"))
        assert "error" in pull(other, registry.image("private"))


def test_teams_share_no_cached_step(server, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nRUN touch /tmp/made\n")

    def is_cached(key):
        return "Cached" in key.cli("build", tmp_path, "--name", "built", "--memory", "512").stderr

    with published(server, "base"), team(server) as first, team(server) as second:
        assert [is_cached(key) for key in (first, first, second)] == [False, True, False]


def test_secrets_are_written_and_never_read(server):
    value = "a-value-that-nobody-may-read"
    with team(server) as member:
        options = member.sdk()
        made = [Secret.create(name, value, **options) for name in ("One", "two", "three")]
        assert (made[0].name, made[0].version, Secret.fill(made[0])) == ("one", 1, "${e2b.secrets.one}")
        updated = Secret.update("ONE", f"{value}-2", metadata={"a": "b"}, **options)
        assert (updated.secret_id, updated.version, updated.metadata) == (made[0].secret_id, 2, {"a": "b"})
        pages = Secret.list(limit=2, **options)
        assert [len(pages.next_items()), len(pages.next_items()), pages.has_next] == [2, 1, False]
        assert [Secret.destroy("two", **options), Secret.exists("two", **options)] == [True, False]

        random = member.json("secret", "create", "random", "--random-placeholder", stdin=f"\ufeff{value}\r\n")
        assert member.json("secret", "inspect", "random") == random
        assert_refused(member.cli("secret", "create", "random", stdin=value, check=False), "exists", "secret update")
        assert_refused(member.cli("secret", "create", "sec_a", stdin=value, check=False), "sec_")
        assert_refused(member.cli("secret", "update", "one", stdin="two\nlines", check=False), "line break")
        once = {"Idempotency-Key": "once"}
        replies = [member.api("POST", "/secrets", 201, once, json={"name": "a", "value": text}) for text in "xy"]
        assert replies[0].json() == replies[1].json()
        member.api("POST", "/secrets", 409, once, json={"name": "b", "value": "x"})

        wait_for(lambda: member.json("audit", "--subject", "random"), "the audit log")
        for path in [server.log, *server.home.glob("catalog/catalog.sqlite*")]:
            stored = path.read_bytes() if path.is_file() else b""
            assert value.encode() not in stored, path
            assert random["placeholder"][-20:-1].encode() not in stored, path
