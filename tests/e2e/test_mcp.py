"""The SDKs' option `mcp`, for which they run the template's own `mcp-gateway`."""

import pytest
from e2b import Sandbox, SandboxException

from harness.guest import create

pytestmark = pytest.mark.host_only

SERVERS = {"github/someone/tools": {"runCmd": "echo 'a b'"}}
# A stand-in, which serves the configuration that it was given on the gateway's port, to whoever has the token.
GATEWAY = """#!/usr/bin/python3
import http.server, os, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_allowed = self.headers["Authorization"] == "Bearer " + os.environ["GATEWAY_ACCESS_TOKEN"]
        self.send_response(200 if is_allowed else 401)
        self.end_headers()
        self.wfile.write(sys.argv[2].encode() if is_allowed else b"")

    def log_message(self, *_):
        pass

server = http.server.HTTPServer(("", 50005), Handler)
if os.fork() == 0:
    server.serve_forever()
"""


@pytest.mark.long
def test_the_templates_gateway_is_started_and_reached(server, sandbox):
    sandbox.files.write("/usr/local/bin/mcp-gateway", GATEWAY, user="root")
    sandbox.commands.run("chmod +x /usr/local/bin/mcp-gateway", user="root")
    sandbox.create_snapshot(name="mcp-gateway")
    try:
        # With `mcp` and no template, the SDK asks for the one of this name.
        started = create(mcp=SERVERS)
        address = {"Host": started.get_mcp_url().split("/")[2]}
        login = {"Authorization": f"Bearer {started.get_mcp_token()}"}
        assert server.request("GET", "/mcp", headers=address | login).json() == SERVERS
        assert server.request("GET", "/mcp", headers=address).status_code == 401
    finally:
        server.api("DELETE", "/templates/mcp-gateway", 204)


def test_a_missing_gateway_is_named_and_leaves_no_sandbox(server):
    with pytest.raises(SandboxException, match="name a template of your own that has the program `mcp-gateway`"):
        create(mcp=SERVERS)
    with pytest.raises(SandboxException, match=r"Failed to start MCP gateway: .*mcp-gateway: command not found"):
        create("base", mcp=SERVERS)
    assert Sandbox.list().next_items() == []
    # No SDK would start the gateway in a sandbox of this route.
    assert "`mcp`" in server.api("POST", "/sandboxes-cold", 400, json={"image": "any", "mcp": SERVERS}).text
