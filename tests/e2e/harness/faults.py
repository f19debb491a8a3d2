"""A small cluster, and the killing of its parts at random while clients use it."""

import collections
import contextlib
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import SLOWNESS, s3, seeded
from .cluster import CENTRE, LEASE, Cluster, Member, Postgres, bridge

KILLS = ("hypervisor", "node", "gateway", "store")
# A loss of power takes a whole lease to be noticed, and a drain moves every sandbox of a node.
SLOW_FAULTS = ("power", "drain")
# For `expects_errors`. A start, a pause or a fork whose hypervisor is killed under it gets a 500, which is logged.
ERRORS = ("hypervisor",)


@contextlib.contextmanager
def small_cluster(supervise, **settings):
    """One gateway and two nodes, with the template `base`. `settings` are further variables for the nodes."""
    with contextlib.ExitStack() as stack:
        directories = (stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")) for _ in range(2))
        stack.enter_context(bridge())
        database = stack.enter_context(Postgres(next(directories)))
        store = stack.enter_context(s3.S3(Path(next(directories)), CENTRE))
        common = {"AENV_DATABASE": database.url, "AENV_API_KEY": Member.key}
        gateway = stack.enter_context(supervise(Member("gateway", 10, common)))
        # Without pools, every hypervisor that is killed is a sandbox's.
        own = {"AENV_POOL_SIZE": "0", "AENV_MEMORY_LIMIT": "4GiB", **store.environment, **settings}
        nodes = [stack.enter_context(supervise(Member("node", number, common | own))) for number in (20, 21)]
        for member in (gateway, *nodes):
            member.start()
        cluster = Cluster(database, [gateway], nodes)
        cluster.store = store
        cluster.wait_until_whole()
        gateway.cli("pull", f"docker-archive:{os.environ['AENV_TEST_IMAGE']}", "--name", "base", "--memory", "256")
        gateway.cli("store", "wait", "base")
        yield cluster
        gateway.kill_sandboxes()


class Faults:
    """While it is entered, one of `kinds` strikes about every `period` seconds. It leaves the cluster whole.

    The kinds are dealt like cards, so that a short run has each of them. The store fails on a schedule of its own, so
    its outages overlap the others. `counts` says how often each kind has struck.
    """

    def __init__(self, cluster, period, kinds=KILLS):
        self.cluster = cluster
        self.period = period * SLOWNESS
        self.kinds = kinds
        self.counts = collections.Counter()
        self._is_over = threading.Event()
        self._threads = ThreadPoolExecutor()

    def __enter__(self):
        machines = [kind for kind in self.kinds if kind != "store"]
        self._runs = [self._threads.submit(self._deal, machines, self.period)]
        if "store" in self.kinds:
            self._runs.append(self._threads.submit(self._deal, ["store"], 2 * self.period))
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._threads.shutdown()
        for run in self._runs:
            run.result()
        self.cluster.wait_until_whole()

    @property
    def has_dealt_all(self):
        """Whether each kind has struck. It raises the failure of the injector, so that nobody waits on in vain."""
        for run in self._runs:
            if run.done():
                run.result()
        return all(self.counts[kind] for kind in self.kinds)

    def _deal(self, kinds, period):
        dice = seeded(f"faults {kinds}")
        while kinds:
            for kind in dice.sample(kinds, len(kinds)):
                if self._is_over.wait(period * dice.uniform(0.5, 1.5)):
                    return
                getattr(self, f"_strike_{kind}")(dice)

    def _strike_hypervisor(self, dice):
        place = dice.random()
        while not (pids := sorted(pid for node in self.cluster.nodes for pid in node.hypervisors())):
            if self._is_over.wait(0.1):
                return
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[int(place * len(pids))], signal.SIGKILL)
            self.counts["hypervisor"] += 1

    def _strike_node(self, dice):
        """Kills only the node's server, and starts the next one, which takes its sandboxes over."""
        node = dice.choice(self.cluster.nodes)
        self._outage("node", node.crash, node.start, dice.uniform(0, 2))

    def _strike_power(self, dice):
        """Kills all that runs on a node, which returns before or after its lease has expired."""
        node = dice.choice(self.cluster.nodes)
        self._outage("power", node.lose_power, node.start, dice.uniform(0, 2 * LEASE))
        self.cluster.wait_until_whole()

    def _strike_gateway(self, dice):
        gateway = dice.choice(self.cluster.gateways)
        self._outage("gateway", gateway.crash, gateway.start, dice.uniform(0, 2))

    def _strike_store(self, dice):
        store = self.cluster.store
        self._outage("store", store.stop, store.start, dice.uniform(0.5, 2) * self.period)

    def _strike_drain(self, dice):
        self.cluster.wait_until_whole()
        with self.cluster.drained(dice.choice(self.cluster.nodes)):
            self.counts["drain"] += 1

    def _outage(self, kind, kill, start, seconds):
        kill()
        self.counts[kind] += 1
        self._is_over.wait(seconds)
        start()
