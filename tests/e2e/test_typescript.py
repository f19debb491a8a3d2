"""The TypeScript SDK's flow, which is in typescript/flow.test.ts."""

import os
import re
from pathlib import Path

import pytest

from harness import host

PROJECT = Path(__file__).parent / "typescript"


@pytest.mark.host_only
def test_typescript_sdk(server):
    node = PROJECT / "node_modules/.bin/node"
    assert node.exists(), f"run `npm ci` in {PROJECT}"
    names = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "E2B_API_KEY")
    variables = {name: os.environ[name] for name in names}
    report = host(node, "--test-reporter=tap", "flow.test.ts", cwd=PROJECT, env=variables)
    assert re.search(r"^# pass [1-9]\d*\n# fail 0$", report, re.MULTILINE), report
