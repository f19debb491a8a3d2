"""Runs checks of NeMo Gym and mini-swe-agent, which have a large environment of their own that only long runs make."""

import os
import subprocess
from pathlib import Path

import pytest

PREFIX = Path(os.environ.get("AENV_TEST_IMAGE", "base.tar")).with_name("agents").absolute()
CHECKS = Path(__file__).parent.parent / "agent-checks"


def run_checks(name, server, directory, **variables):
    """Runs pytest on a file of `agent-checks`, as a user whose variables are set for `server`."""
    if not (PREFIX / "bin/pytest").exists():
        report = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        report(f"{PREFIX} is missing; scripts/test --long makes it")
    path = f"{PREFIX / 'bin'}:{os.environ['PATH']}"
    environment = server.environment(HOME=directory, PATH=path, PYTHONDONTWRITEBYTECODE="1", **variables)
    options = ("-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "--rootdir", directory, "--verbose")
    subprocess.run([PREFIX / "bin/pytest", *options, CHECKS / name], cwd=directory, env=environment, check=True)
