"""Pulling a list of images, and then finding, sizing and deleting them."""

import json
import os
import threading
import time

import pytest

from harness import PATIENCE, catalog, images, wait_for
from harness.server import assert_refused

pytestmark = pytest.mark.host_only

TAGS = [f"task:{number}" for number in range(5)]
OWN_BYTES = 100_000


@pytest.fixture(scope="module")
def tasks(registry):
    """The tags of one repository, each of which adds a file of its own to BusyBox."""
    for tag in TAGS:
        files = {"tag": tag.encode(), "noise": os.urandom(OWN_BYTES)}
        registry.layout.add(tag.replace(":", "-"), files, {}, "busybox")
        registry.push(tag.replace(":", "-"), tag)
    return [registry.image(tag) for tag in TAGS]


def backdate_counts(server):
    catalog.query(server, "UPDATE facts SET value = '0' WHERE name = 'starts_counted_since'")


def listed(server, *selectors):
    return {entry["names"][0]: entry for entry in server.json("template", "list", *selectors)}


def test_a_list_is_pulled_labelled_sized_and_deleted(server, tasks, registry, tmp_path):
    missing, path = registry.image("task:missing"), tmp_path / "images.txt"
    lines = ["# a dataset", tasks[0], "", missing, "Not an#image", *tasks[:3], f"  {tasks[3]}\tfourth # named"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    pull = ("pull", "--from-file", path, "--label", "dataset=a & b", "--memory", "512")
    result = server.cli(*pull, check=False)
    assert_refused(result, f"{missing}: .*not found", "Not: .*not an image name")
    summary = json.loads(result.stdout)
    assert [entry["image"] for entry in summary if "error" not in entry] == tasks[:4]

    selected = ("--label", "dataset=a & b")
    wait_for(lambda: all(it["size"]["storage"] == "stored" for it in listed(server, *selected).values()), "the store")
    templates = listed(server, *selected)
    assert sorted(templates) == sorted(entry["name"] for entry in summary if "error" not in entry)
    for template in templates.values():
        assert OWN_BYTES < template["size"]["ownBytes"] < 2 * OWN_BYTES < template["size"]["sharedBytes"]
        assert (template["labels"], template["spawnCount"]) == ({"dataset": "a & b"}, 0)

    # A listed image starts by its own name, and one that was not listed is kept as an image.
    for number in (1, 1, 4):
        assert server.cli("run", "--memory", "512", tasks[number], "cat", "/tag").stdout == TAGS[number]
    wait_for(lambda: tasks[4] in listed(server), "the counts of starts")
    used, image = (server.json("template", "inspect", tasks[number]) for number in (1, 4))
    assert (used["kind"], used["spawnCount"], image["kind"], image["spawnCount"]) == ("template", 2, "image", 1)
    assert image["expiresAt"] > image["lastSpawnedAt"] >= used["lastSpawnedAt"] > used["createdAt"]

    # The same command retries only the failures.
    registry.push("task-4", "task:missing")
    assert_refused(server.cli(*pull, check=False), "Not: ")
    builds = {name: entry["buildID"] for name, entry in listed(server, *selected).items()}
    assert builds.items() > {name: entry["buildID"] for name, entry in templates.items()}.items()

    assert server.json("template", "label", "fourth", "split=test", "--remove", "dataset") == {"split": "test"}
    assert list(listed(server, "--label", "split=test")) == list(listed(server, "--prefix", "four")) == ["fourth"]
    assert listed(server, "--prefix", "f%") == listed(server, *selected, "--older-than", "1h") == {}
    day = 24 * 3600 * 10**6
    catalog.query(
        server,
        "UPDATE builds SET created_at = created_at - ? WHERE template_id IN (SELECT template_id FROM labels)",
        day,
    )
    backdate_counts(server)
    assert len(listed(server, *selected, "--older-than", "1h")) == 4

    server.settle()
    before = {entry["kind"]: entry for entry in server.json("store", "du")}
    assert before["images"]["count"] >= 1
    assert sum(entry["bytes"] for entry in before.values()) <= sum(it["size"] for it in server._stored().values())
    assert_refused(server.cli("template", "delete", check=False), "required")
    server.cli("template", "delete", *selected, "--unused-for", "1h")
    assert list(listed(server, *selected)) == used["names"]
    after = {entry["kind"]: entry for entry in server.json("store", "du")}
    assert before["templates"]["count"] - after["templates"]["count"] == 3
    assert before["templates"]["bytes"] - after["templates"]["bytes"] > 3 * OWN_BYTES

    server.cli("template", "delete", tasks[1], tasks[4], "fourth")
    assert not any("task" in name or name == "fourth" for name in listed(server))


def test_a_pull_keeps_to_its_limit_and_outlasts_its_client_and_its_server(server, tasks, registry, tmp_path):
    path, released = tmp_path / "images.txt", threading.Event()
    with images.Front(registry.address) as front, server.configured(AENV_PULL_CONCURRENCY="1"):
        path.write_text("\n".join(front.image(tag) for tag in TAGS[:3]))
        pull = ("pull", "--from-file", path, "--label", "dataset=held", "--memory", "512")
        front.set(lambda request: released.wait(PATIENCE) and None if "manifests/1" in request else None)
        server.cli(*pull, "--detach")
        wait_for(lambda: any("manifests/1" in request for request in front.requests), "the second image")
        time.sleep(1)
        assert not any("manifests/2" in request for request in front.requests)
        server.crash()
        released.set()

        front.set(lambda _: None)
        server.start()
        wait_for(lambda: len(listed(server, "--label", "dataset=held")) == 3, "the rest of the list")
        assert not any("manifests/0" in request for request in front.requests)

        # Only a refresh asks about an image that is ready.
        front.set(lambda _: None)
        built = listed(server, "--label", "dataset=held")
        server.cli(*pull)
        assert front.requests == []
        server.cli(*pull, "--refresh")
        assert (front.count("HEAD", "/manifests/"), front.pulls) == (3, 0)
        for name, entry in listed(server, "--label", "dataset=held").items():
            assert (entry["buildID"], True) == (built[name]["buildID"], entry["updatedAt"] > built[name]["updatedAt"])

        # A registry that asks for fewer requests is waited for, and fails nothing.
        front.set(lambda _: 429)
        path.write_text(front.image(TAGS[3]))
        with server.spawn(*pull) as client:
            assert any("asked for fewer requests" in line for line in client.stderr)
            server.cli(*pull, "--cancel")
            assert "cancelled" in client.stderr.read()
        server.cli("template", "delete", "--label", "dataset=held")


def test_snapshots_without_a_name_can_expire(server, sandbox):
    old, used, returned_to, named = (sandbox.create_snapshot(name).snapshot_id for name in (None, None, None, "kept"))
    backdate_counts(server)
    server.cli("rollback", sandbox.sandbox_id, returned_to)
    catalog.query(server, "UPDATE builds SET created_at = 0 WHERE sandbox_id = ?", sandbox.sandbox_id)
    server.start_sandbox(used)
    server.kill_sandboxes()

    def remaining():
        return {entry["snapshotID"] for entry in server.json("snapshot", "list")} & {old, used, returned_to, named}

    with server.configured(AENV_SNAPSHOT_RETENTION="1"):
        wait_for(lambda: old not in remaining(), "the sweep")
        assert remaining() == {used, returned_to, named}
        server.cli("snapshot", "delete", used, returned_to, named)
