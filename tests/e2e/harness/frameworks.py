"""Runs Harbor and Inspect AI, which need a newer Python than the tests and so have an environment of their own."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from . import PATIENCE, wait_for

PREFIX = Path(os.environ.get("AENV_TEST_IMAGE", "base.tar")).with_name("frameworks").absolute()
TESTS = Path(__file__).parent.parent
# What the tasks' files have in place of the registry, whose port differs in each run.
REGISTRY = "registry.test/"


class Frameworks:
    """Runs their programs in `directory`, as a user who has `aenv` on PATH and its variables set for `server`."""

    def __init__(self, server, directory):
        if not (PREFIX / "bin/harbor").exists():
            report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            report(f"{PREFIX} is missing; scripts/test makes it if there is Python 3.12 or micromamba")
        self.server = server
        self.directory = directory
        (directory / "bin").mkdir()
        (directory / "bin/aenv").symlink_to(server.client)

    def copy(self, name, images):
        """Copies a directory of the tests. `images` goes before each image's name in it."""
        copy = shutil.copytree(TESTS / name, self.directory / name)
        for path in copy.rglob("*"):
            if path.is_file():
                path.write_bytes(path.read_bytes().replace(REGISTRY.encode(), images.encode()))
        return copy

    def spawn(self, program, *arguments, **variables):
        """What it prints goes to the test's own output."""
        own = {
            "AENV_INSPECT_MEMORY_MIB": "512",
            "HARBOR_TELEMETRY": "off",
            "HOME": self.directory,
            "PATH": f"{self.directory / 'bin'}:{os.environ['PATH']}",
            # Caches that root wrote would be in the user's way.
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONPATH": TESTS / "harbor-agents",
        }
        environment = self.server.environment(**own | variables)
        return Running([PREFIX / "bin" / program, *arguments], cwd=self.directory, env=environment)

    def run(self, program, *arguments, **variables):
        with self.spawn(program, *arguments, **variables) as process:
            process.finish()

    def run_and_kill_victims(self, label, *command):
        """For each file that appears in `victims`, kills the hypervisor whose sandbox has that name as its `label`."""
        requests = self.directory / "victims"
        requests.mkdir()

        def has_exited():
            for request in requests.iterdir():
                [entry] = self.server.json("list", "--metadata", f"{label}={request.name}")
                os.kill(self.server.machine_of(entry["sandboxID"])[1], signal.SIGKILL)
                request.unlink()
            return process.poll() is not None

        with self.spawn(*command) as process:
            wait_for(has_exited, f"{command[0]} to exit", 3 * PATIENCE)
            process.finish()


class Running(subprocess.Popen):
    """A process that is killed at the end of its block."""

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)

    def finish(self, patience=4 * PATIENCE):
        assert self.wait(patience) == 0, f"{self.args} exited with {self.returncode}"
