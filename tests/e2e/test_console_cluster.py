"""The web console on the gateway of a real cluster, in headless Chromium."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

import pytest

from harness import s3, wait_for
from harness.cluster import CENTRE, KEY, Cluster, Member, Postgres, bridge
from harness.console import (
    HOUR,
    chromium,
    go,
    open_sandbox,
    open_terminal,
    plot,
    press,
    row_of,
    screenshot,
    seconds_left,
    see,
    signed_in,
    tile,
)
from harness.guest import create

pytestmark = [pytest.mark.host_only, pytest.mark.long]


@pytest.fixture(scope="module")
def cluster(supervise):
    with contextlib.ExitStack() as stack:
        directories = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(next(directories)))
        store = stack.enter_context(s3.S3(Path(next(directories)), CENTRE)).environment
        common = {"AENV_DATABASE": database.url, "AENV_POOL_SIZE": "0", "AENV_MEMORY_LIMIT": "2GiB"}
        gateway = stack.enter_context(supervise(Member("gateway", 10, common | {"AENV_API_KEY": KEY})))
        nodes = [stack.enter_context(supervise(Member("node", number, common | store))) for number in (20, 21)]
        for member in (gateway, *nodes):
            member.start()
        cluster = Cluster(database, [gateway], nodes)
        cluster.wait_until_whole()
        gateway.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        yield cluster
        gateway.kill_sandboxes()


@pytest.fixture
def page(cluster):
    with chromium(cluster.gateways[0]) as browser, signed_in(browser, cluster.gateways[0]) as page:
        yield page


def test_the_nodes_are_added_up_and_a_terminal_and_a_deadline_outlast_a_drain_and_a_lost_node(page, cluster):
    (gateway,) = cluster.gateways
    first, second = cluster.nodes
    with cluster.drained(second):
        moved = create(timeout=3 * HOUR, **gateway.sdk()).sandbox_id
    cluster.wait_until_whole()

    open_sandbox(page, moved)
    see(page, first.name)
    screen = open_terminal(page)
    page.keyboard.type("kept=4; echo before$kept\n")
    see(screen, "before4")
    with cluster.drained(first):
        see(page, second.name)
        page.keyboard.type("echo after$((++kept))\n")
        see(screen, "after5")
        create(**gateway.sdk())
    page.get_by_role("tab", name="Files").click()
    press(page, "/")
    see(page, "etc/")

    # Each node has made one start.
    go(page, "Overview")
    for title in ("Running", "Starts"):
        see(tile(page, title), re.compile("^2$"))
    see(tile(page, "Memory pressure"), "of 4 GiB left")
    see(plot(page, "Memory"), re.compile("^4 GiB$"))
    screenshot(page, "cluster-overview")
    page.get_by_role("link", name=second.name).click()
    see(page, f"Node {second.name}")
    see(tile(page, "Memory pressure"), "of 2 GiB left")
    see(tile(page, "Overcommit"), "0.25x")

    wait_for(lambda: cluster.listed()[second.name]["unstoredSnapshots"] == 0, "the snapshots to be stored")
    go(page, "Nodes")
    second.lose_power()
    see(row_of(page, second.name), "lost")
    see(tile(page, "Memory pressure"), "of 2 GiB left")
    screenshot(page, "cluster-nodes")
    open_sandbox(page, moved)
    see(page, re.compile("It ended: its node, .*, was lost"))
    press(page, "Restore")
    see(page, "Is deleted in 2 h")
    assert 2.5 * HOUR < seconds_left(gateway, moved) < 3 * HOUR
    second.start()
