"""How much a server logs."""

import json
import subprocess

import pytest

from harness import PATIENCE
from harness.server import assert_refused

pytestmark = pytest.mark.host_only


def test_a_filter_chooses_what_is_logged_and_a_request_names_its_key(new_server):
    server = new_server
    for role in ("serve", "gateway"):
        command = [server.program, role, "--home", server.home, "--log-level", "loud"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        assert_refused(result, 'log_level.*"loud" is not a level')

    (server.home / "config.toml").write_text('log_format = "json"\nlog_level = "error,aenv_gateway=debug"\n')
    made = server.start().json("key", "create")
    server.api("GET", "/sandboxes/absent", 404, headers={"X-API-Key": made["key"]})
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [(line["level"], line["message"], line["caller"]) for line in lines if "caller" in line] == [
        ("INFO", "made an API key", "key:server"),
        ("DEBUG", "POST /keys", "key:server"),
        ("DEBUG", "GET /sandboxes/{id}", f"key:{made['id']}"),
    ]
    assert not [line for line in lines if "listening" in line["message"]]
    assert made["key"] not in server.log.read_text()
