"""A custom extension, as an operator would write one, that also keeps what it was told."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from . import host, wait_for


class Extension:
    """`replies` gives, by hook, a function from the request to a status and a body."""

    def __init__(self, url):
        self.url, self.calls, self.replies = url, [], {}

    def answer(self, hook, request):
        if path := request.get("networkNamespacePath"):
            request["addresses"] = host("nsenter", f"--net={path}", "ip", "-brief", "address")
        if hook == "stop":
            start = next(
                call for _, call in self.calls if call.get("sandboxInstanceId") == request["sandboxInstanceId"]
            )
            request["had_namespace"] = Path(start["networkNamespacePath"]).exists()
        self.calls.append((hook, request))
        return self.replies.get(hook, lambda _: (200, {}))(request)

    def about(self, sandbox_id, hook):
        return [request for name, request in self.calls if (name, request["sandboxId"]) == (hook, sandbox_id)]

    def wait_for_stop(self, start):
        """Checks that the instance is stopped once, and that its namespace lasts until then and no longer."""

        def stops():
            found = self.about(start["sandboxId"], "stop")
            return [stop for stop in found if stop["sandboxInstanceId"] == start["sandboxInstanceId"]]

        wait_for(stops, "the stop hook")
        wait_for(lambda: not Path(start["networkNamespacePath"]).exists(), "the namespace to go")
        assert [stop["had_namespace"] for stop in stops()] == [True]


@contextlib.contextmanager
def serve():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = extension.answer(self.path.removeprefix("/under/sandbox-hook/"), request)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        extension = Extension(f"http://127.0.0.1:{listener.server_port}/under/")
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        try:
            yield extension
        finally:
            listener.shutdown()
