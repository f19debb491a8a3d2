"""A cluster in which one node's hypervisor refuses the others' snapshots, as under another kernel or on another CPU."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import wait_for
from harness.cluster import KEY, Cluster, Member, Postgres, bridge
from harness.guest import ask_witness, create, start_witness

pytestmark = [pytest.mark.host_only, pytest.mark.long, pytest.mark.expects_errors("cannot load the snapshot")]

QEMU = "qemu-system-x86_64"
# The saved state of the balloon then has no device to go into.
WITHOUT_BALLOON = f'#!/usr/bin/bash\nexec {shutil.which(QEMU)} "${{@/virtio-balloon-device*/virtio-rng-device}}"\n'


@pytest.fixture
def cluster(supervise):
    """The node that cannot load has the most room, so it is asked first."""
    with contextlib.ExitStack() as stack:
        data, store, tools = (Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp"))) for _ in range(3))
        (tools / "bin").mkdir()
        (tools / "bin" / QEMU).write_text(WITHOUT_BALLOON)
        for path in (tools, tools / "bin", tools / "bin" / QEMU):
            path.chmod(0o755)
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(data))
        common = {"AENV_DATABASE": database.url, "AENV_POOL_SIZE": "0", "AENV_STORE": str(store)}

        def member(role, number, **settings):
            return stack.enter_context(supervise(Member(role, number, common | settings)))

        gateway = member("gateway", 10, AENV_API_KEY=KEY).start()
        first = member("node", 20, AENV_MEMORY_LIMIT="1GiB", AENV_WARM_AFTER="0").start()
        Cluster(database, [gateway], [first]).wait_until_whole()
        gateway.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        second = member("node", 21, AENV_MEMORY_LIMIT="1GiB").start()
        odd = member("node", 22, AENV_MEMORY_LIMIT="16GiB", PATH=f"{tools}/bin:{os.environ['PATH']}").start()
        cluster = Cluster(database, [gateway], [first, second, odd])
        cluster.wait_until_whole()
        yield cluster
        gateway.kill_sandboxes()


def test_a_snapshot_that_does_not_load_on_one_node_starts_on_another(cluster):
    (gateway,), (first, second, odd) = cluster.gateways, cluster.nodes

    def failures():
        return odd.log.read_text().count("cannot load the snapshot")

    with cluster.drained(first):
        sandbox = create(**gateway.sdk())
        assert (cluster.node_of(sandbox), failures()) == (second, 1)
    cluster.wait_until_whole()

    secret = start_witness(sandbox)
    sandbox.pause()
    with cluster.drained(second):
        with cluster.drained(first):
            path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
            assert gateway.api("POST", path, 500, json={}).json()["error_code"] == "snapshot_unloadable"
        wait_for(lambda: cluster.listed()[first.name]["status"] == "ready", "the first node")
        assert ask_witness(sandbox.connect()) == (secret, 2)
        assert cluster.node_of(sandbox) is first
