"""A cluster whose every gateway and node has a network namespace of its own, on a bridge with PostgreSQL and S3."""

import contextlib
import json
import os
import signal
import ssl
import subprocess
import tempfile
from pathlib import Path

import httpx

from . import PATIENCE, host, wait_for
from .server import Server

BRIDGE = "cluster0"
# The bridge's own address, at which the database and the store are.
CENTRE = "198.51.100.1"
KEY = "e2b_" + "c1" * 20
LEASE = 10


@contextlib.contextmanager
def bridge():
    host("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    try:
        host("ip", "address", "add", f"{CENTRE}/24", "dev", BRIDGE)
        host("ip", "link", "set", BRIDGE, "up")
        yield
    finally:
        host("ip", "link", "delete", BRIDGE)


class Postgres:
    def __init__(self, directory, address=CENTRE, port=5432, primary=None):
        """Given a `primary`, it is that one's standby."""
        self.directory, self.address, self.port, self.primary = directory, address, port, primary
        self.url = f"postgres://aenv@{address}:{port}/postgres"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        script = Path(__file__).parents[3] / "scripts/postgres"
        role = ("--standby-of", self.primary.url) if self.primary else ()
        settings = ("-c", f"listen_addresses={self.address}", "-p", str(self.port))
        self.process = subprocess.Popen([script, *role, self.directory, *settings])
        wait_for(self._is_ready, "PostgreSQL")

    def _is_ready(self):
        assert self.process.poll() is None, "PostgreSQL did not start"
        return subprocess.run(["pg_isready", "-q", "-d", self.url], check=False).returncode == 0

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)

    def value(self, query):
        return host("psql", "-XAtc", query, self.url).strip()

    def rows(self, statement, *values):
        """Each `?` stands for the next of `values`. All that it returns is text."""
        variables = []
        for number, value in enumerate(values):
            statement = statement.replace("?", f":'v{number}'", 1)
            variables.append(f"--set=v{number}={value}")
        output = host("psql", "-XAtz", "--set=ON_ERROR_STOP=1", *variables, self.url, input=statement)
        return [tuple(line.split("\0")) for line in output.splitlines()]

    def configure(self, name, value):
        self.value(f"ALTER SYSTEM SET {name} = '{value}'")
        self.value("SELECT pg_reload_conf()")

    def catch_up(self):
        """Waits until this standby has all that its primary has written so far."""
        end = self.primary.value("SELECT pg_current_wal_lsn()")
        wait_for(lambda: self.value(f"SELECT pg_last_wal_replay_lsn() >= '{end}'") == "t", "the standby")

    def promote(self):
        assert self.value("SELECT pg_promote()") == "t"
        self.primary = None


class Member(Server):
    """A gateway or a node."""

    key = KEY

    def __init__(self, role, number, settings):
        super().__init__(f"{CENTRE[:-1]}{number}")
        self.role, self.name, self.link = role, f"{role}{number}", f"member{number}"
        self.settings = {"AENV_NODE_NAME": self.name, "AENV_LEASE": str(LEASE), **settings}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._namespace = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read -r _"], **pipes)
        self._namespace.stdout.readline()
        peer = ("peer", "name", "eth0", "netns", str(self._namespace.pid))
        host("ip", "link", "add", self.link, "up", "master", BRIDGE, "type", "veth", *peer)
        script = f"link set lo up\naddress add {self.address}/24 dev eth0\nlink set eth0 up\n"
        host(*self.launcher(), "ip", "-batch", "-", input=script)

    def launcher(self):
        return ["nsenter", f"--net=/proc/{self._namespace.pid}/ns/net"]

    def use_tls(self):
        self.renew_certificate()
        certificate, key = self.directory / "tls/certificate.pem", self.directory / "tls/key.pem"
        self.settings |= {"AENV_TLS_CERTIFICATE": str(certificate), "AENV_TLS_KEY": str(key)}
        self.url = self.url.replace("http:", "https:")
        self._http = httpx.Client(base_url=self.url, timeout=PATIENCE, verify=False)

    def renew_certificate(self, is_sound=True):
        """Swaps a link to the directory of the pair, as the kubelet does for a Secret. Returns the certificate."""
        new = Path(tempfile.mkdtemp(dir=self.directory))
        request = ("req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=any")
        host("openssl", *request, "-out", new / "certificate.pem", "-keyout", new / "key.pem")
        if not is_sound:
            host("openssl", "genpkey", "-algorithm", "ed25519", "-out", new / "key.pem")
        (self.directory / "tls.new").symlink_to(new)
        (self.directory / "tls.new").rename(self.directory / "tls")
        return (new / "certificate.pem").read_text()

    def served_certificate(self):
        return ssl.get_server_certificate((self.address, self.port), timeout=PATIENCE)

    def start(self, **changes):
        return super().start(env=changes, within=self)

    def stop(self):
        super().stop(*self.launcher())

    def lose_power(self):
        self.crash()
        while pids := self.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def partitioned(self, match=""):
        """Drops all that it sends to the database and the store, or what matches. Gateways still reach it."""
        chain = f"chain out {{ type filter hook output priority 0; ip daddr {CENTRE} {match} drop; }}"
        host(*self.launcher(), "nft", f"table ip partition {{ {chain}; }}")
        try:
            yield
        finally:
            host(*self.launcher(), "nft", "delete", "table", "ip", "partition")

    def sdk(self):
        """The options that point the E2B SDK at this gateway."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": KEY}

    def close(self):
        try:
            if self.role == "gateway" and self.is_running:
                self.terminate()
            super().close()
        finally:
            host("ip", "link", "delete", self.link)
            self._namespace.communicate()


class Cluster:
    def __init__(self, database, gateways, nodes):
        self.database, self.gateways, self.nodes = database, gateways, nodes

    def listed(self, gateway=None):
        return {entry["name"]: entry for entry in (gateway or self.gateways[0]).api("GET", "/nodes", 200).json()}

    def node(self, node_id):
        return next(node for node in self.nodes if (node.home / "node-id").read_text().strip() == node_id)

    def node_of(self, sandbox):
        return self.node(self.gateways[0].info(sandbox.sandbox_id)["nodeID"])

    def wait_until_whole(self):
        """Waits until each gateway has work for all of the nodes."""

        def is_whole():
            entries = [entry for gateway in self.gateways for entry in self.listed(gateway).values()]
            ready = [entry for entry in entries if entry["status"] == "ready" and entry["limitBytes"] > 0]
            return len(ready) == len(self.gateways) * len(self.nodes)

        wait_for(is_whole, "all nodes to be ready")

    def wait_until_ready(self, node):
        wait_for(lambda: node.request("GET", "/ready").status_code == 204, "the node to join")
        # Gateways read the catalog now and then, so only the catalog is sure to have the node's whole report by now.
        node_id = (node.home / "node-id").read_text().strip()
        report = json.loads(self.database.value(f"SELECT report FROM nodes WHERE id = '{node_id}'"))
        assert report["info"]["limitBytes"] > 0
        self.wait_until_whole()

    @contextlib.contextmanager
    def drained(self, node):
        assert self.gateways[0].json("node", "drain", node.name)["status"] == "drained"
        try:
            yield
        finally:
            self.gateways[0].cli("node", "drain", "--cancel", node.name)
