"""A real server in a home of its own, and the command line pointed at it."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx

from . import PATIENCE, catalog, free_port, host, logs, wait_for


def binary():
    return os.path.abspath(os.environ["AENV_TEST_BINARY"])


def assert_refused(result, *patterns):
    """Checks that a command failed in an orderly way, with a message that matches every pattern."""
    assert 0 < result.returncode < 128, result
    assert "panicked" not in result.stderr
    for pattern in patterns:
        assert re.search(pattern, result.stderr, re.IGNORECASE), result.stderr


class Server:
    """Making one prepares its home; `start` runs it; `close` removes every trace of it."""

    def __init__(self, address="127.0.0.1"):
        self.directory = Path(tempfile.mkdtemp(prefix="aenv-e2e-", dir="/var/tmp"))
        # Longer than the path of a Unix socket may be.
        self.home = self.directory / ("a-home-with-a-long-path-" * 5)
        self.home.mkdir()
        (self.home / "guest").symlink_to(os.path.abspath(os.environ["AENV_TEST_GUEST"]))
        self.log = self.directory / "server.log"
        self.log.touch()
        self._tails = {"server": logs.Tail(), "block server": logs.Tail(), "egress proxy": logs.Tail()}
        self.port = free_port()
        self.role, self.address, self.url = "serve", address, f"http://{address}:{self.port}"
        self.process = None
        # The variables of each start, and any PostgreSQL server that they name.
        self.settings, self.database = {}, None
        # The binaries of the server and of the command line, which differ around an upgrade.
        self.program = self.client = binary()
        # Linux ignores the limit on file locks, and every descendant inherits it however it detaches itself. So a
        # random value of it tells this server's processes from all others.
        self._mark = str(2**30 + secrets.randbelow(2**30))
        self._http = httpx.Client(base_url=self.url, timeout=PATIENCE, headers={"Connection": "close"})

    @property
    def key(self):
        return (self.home / "secrets/api-key").read_text().strip()

    @property
    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def _follow_logs(self):
        self._tails["server"].follow(self.log)
        self._tails["block server"].follow(self.home / "run/block/log")
        self._tails["egress proxy"].follow(self.home / "run/egress/log")

    def new_logs(self):
        """What its processes have logged since the last call, by the title of each log."""
        self._follow_logs()
        return {f"log of the {name} at {self.url}": tail.take() for name, tail in self._tails.items()}

    def serve_command(self):
        serve = [self.program, self.role, "--home", self.home, "--listen", f"{self.address}:{self.port}"]
        return [shutil.which("prlimit"), f"--locks={self._mark}", *serve]

    def start(self, *arguments, env=None, within=None):
        with self.log.open("ab") as log:
            command = [*(within.launcher() if within else ()), *self.serve_command(), *arguments]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | self.settings | (env or {})
            )
        wait_for(self._is_ready, "the server to be ready")
        self._follow_logs()
        return self

    def _is_ready(self):
        assert self.is_running, f"the server exited with {self.process.returncode}"
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/health").status_code == 204
        return False

    def terminate(self):
        """Ends the server's own process, which leaves its sandboxes running."""
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0

    def crash(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.terminate()
        self.start()

    def stop(self, *launcher):
        """Runs `aenv stop`, which pauses the sandboxes and ends everything."""
        self._follow_logs()
        command = [*launcher, self.program, "stop", "--home", self.home]
        with self.log.open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as stopping:
            try:
                # The server is our child, so its PID lingers until we collect it.
                wait_for(lambda: not self.is_running and stopping.poll() is not None, "`aenv stop`", 2 * PATIENCE)
            finally:
                stopping.kill()
        assert stopping.returncode == 0

    @contextlib.contextmanager
    def configured(self, within=None, **variables):
        """Runs it with other settings, and afterwards leaves it stopped and without sandboxes."""
        self.stop()
        self.start(env=variables, within=within)
        try:
            yield
        finally:
            if not self.is_running:
                self.start()
            self.kill_sandboxes()
            self.stop()

    def close(self):
        try:
            if self.processes():
                self.stop()
            assert self.processes() == {}
        finally:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._http.close()
            self._follow_logs()
            for tail in self._tails.values():
                tail.close()
            subprocess.run(["rm", "-rf", "--one-file-system", self.directory], check=False)

    def processes(self):
        """The command name, by PID, of each live process that descends from any run of this server."""
        found = {}
        for directory in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if re.search(rf"Max file locks +{self._mark} ", (directory / "limits").read_text()):
                    name, _, rest = (directory / "stat").read_text().partition("(")[2].rpartition(") ")
                    if rest[0] not in "ZX":
                        found[int(directory.name)] = name
        return found

    def hypervisors(self):
        """The PIDs of the sandboxes' machines, and of those that wait in pools."""
        return [pid for pid, name in self.processes().items() if name.startswith(("qemu", "firecracker"))]

    def block_server(self):
        """The PIDs of its keeper and then its worker."""
        return self.processes_of("block-server")

    def processes_of(self, subcommand):
        """Their PIDs, the one with the fewest arguments first."""
        arguments = {}
        for pid in self.processes():
            with contextlib.suppress(OSError):
                arguments[pid] = Path(f"/proc/{pid}/cmdline").read_text()
        return sorted((pid for pid in arguments if subcommand in arguments[pid]), key=lambda pid: len(arguments[pid]))

    def disconnect(self, sandbox_id, *handles):
        """Closes commands' streams, and waits until the agent is told. Until then it sends their output to nobody."""
        namespace = f"--net=/proc/{self.machine_of(sandbox_id)[1]}/ns/net"

        def connections():
            listing = host("nsenter", namespace, "ss", "-Hnt", "state", "established")
            return {line.split()[2] for line in listing.splitlines()}

        before = connections()
        for handle in handles:
            handle.disconnect()
        wait_for(lambda: len(before - connections()) >= len(handles), "the server to close the streams")

    def wait_until_capturing(self, sandbox_id):
        record = self.home / "run/records" / self.machine_of(sandbox_id)[0].name
        wait_for(lambda: '"coming":[]' not in record.read_text(), "a capture to begin")

    def machine_of(self, sandbox_id):
        """The root directory and the PID of a running sandbox's hypervisor."""
        root = (
            self.home
            / "run/machines"
            / catalog.query(self, "SELECT detail FROM sandboxes WHERE id = ?", sandbox_id)[0][0]
        )
        pids = self.hypervisors_in(root)
        assert pids, f"{sandbox_id} has no hypervisor"
        return root, pids[0]

    def hypervisors_in(self, *roots):
        """The PIDs of the hypervisors that have one of these root directories."""
        found = []
        for pid, root in itertools.product(self.hypervisors(), roots):
            with contextlib.suppress(OSError):
                if root.samefile(f"/proc/{pid}/root"):
                    found.append(pid)
        return found

    def machines_in_use(self):
        """How many hypervisors there are outside the pools, once the server is idle."""
        self.settle()
        return len(self.hypervisors()) - self.api("GET", "/nodes").json()[0]["pooledMachines"]

    def _stored(self):
        self.settle()
        return {blob: json.loads(location) for blob, location in catalog.query(self, "SELECT * FROM locations")}

    def blobs(self):
        """The bytes that each blob takes in the home's own store, by path, once all are there."""
        digests = {location["digest"].removeprefix("sha256:"): location["size"] for location in self._stored().values()}
        return {self.home / "store/blobs" / digest[:2] / digest: size for digest, size in digests.items()}

    def blob_size(self, blob_id):
        return self._stored()[blob_id]["size"]

    def base_blobs(self):
        """The IDs of the blobs that its base snapshots consist of, among which is the drive of kernel modules."""
        memories = [json.loads(path.read_text())["manifest"]["memory"] for path in self.home.glob("bases/*")]
        return {blob["id"] for memory in memories for blob in (*memory["layers"], memory["devices"], memory["modules"])}

    def snapshot_of(self, sandbox_id):
        return catalog.snapshot_of(self, sandbox_id)

    def settle(self):
        """Waits until the server has nothing to do in the background."""
        wait_for(lambda: self.api("GET", "/nodes").json()[0]["backgroundJobs"] == 0, "background jobs to end")

    def request(self, method, path, **options):
        """A request that carries no credentials but those in `options`."""
        return self._http.request(method, path, **options)

    def stream(self, method, path, **options):
        return self._http.stream(method, path, **options)

    def api(self, method, path, expect=None, headers=None, **options):
        """A request with the API key, whose status must be `expect` if that is given.

        The server logs each 500 as an error, so to expect one is to declare that error.
        """
        response = self.request(method, path, headers={"X-API-Key": self.key, **(headers or {})}, **options)
        assert expect in (None, response.status_code), f"{method} {path}: {response.status_code} {response.text}"
        if expect == 500:
            logs.journal.expected.append(re.escape(response.json()["message"].splitlines()[0]))
        return response

    def agent(self, sandbox_id, token, method, path, headers=None, **options):
        """A request through the proxy to a sandbox's agent."""
        routing = {"E2b-Sandbox-Id": sandbox_id, "E2b-Sandbox-Port": "49983"}
        access = {"X-Access-Token": token} if token else {}
        return self.request(method, path, headers={**routing, **access, **(headers or {})}, **options)

    def info(self, sandbox_id):
        return self.api("GET", f"/sandboxes/{sandbox_id}", 200).json()

    def console(self, sandbox_id):
        """The end of it, without the rest of the log, in which a command's own text could pass for its output."""
        entries = self.json("logs", sandbox_id)
        return "\n".join(entry["message"] for entry in entries if entry["fields"]["source"] == "console")

    def state(self, sandbox_id):
        """`running`, `paused`, or None if there is no such sandbox."""
        response = self.api("GET", f"/sandboxes/{sandbox_id}")
        return None if response.status_code == 404 else response.json()["state"]

    def kill_sandboxes(self):
        while listed := self.api("GET", "/v2/sandboxes", 200).json():
            for entry in listed:
                assert self.api("DELETE", f"/sandboxes/{entry['sandboxID']}").status_code in (204, 404)

    def environment(self, **changes):
        """The variables that point the command line here. A change to None removes one."""
        user = {"XDG_CONFIG_HOME": self.directory / "config", "DOCKER_CONFIG": self.directory / "docker"}
        variables = {**os.environ, **user, "AENV_URL": self.url, "AENV_API_KEY": self.key, **changes}
        return {name: str(value) for name, value in variables.items() if value is not None}

    def cli(self, *arguments, stdin="", check=True, env=None):
        """Runs `aenv`. Its output is text or bytes as `stdin` is."""
        result = subprocess.run(
            [self.client, *arguments],
            input=stdin,
            text=isinstance(stdin, str),
            capture_output=True,
            env=self.environment(**(env or {})),
            timeout=3 * PATIENCE,
            check=False,
        )
        assert not check or result.returncode == 0, f"aenv {arguments}: {result.returncode} {result.stderr}"
        return result

    def json(self, *arguments, **options):
        """Runs `aenv`, and parses what it prints."""
        return json.loads(self.cli(*arguments, **options).stdout)

    @contextlib.contextmanager
    def spawn(self, *arguments, env=None):
        """Runs `aenv` in the background, on pipes."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen(
            [self.client, *arguments], text=True, env=self.environment(**(env or {})), **pipes
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    def start_sandbox(self, *arguments):
        """Starts a sandbox with the command line, and returns its ID."""
        timeout = () if "--timeout" in arguments else ("--timeout", str(10 * PATIENCE))
        return self.json("start", "-d", *timeout, *arguments)["sandboxID"]
