"""An unreliable network between a client and the server."""

import contextlib
import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to `port`, and cuts the first `cuts` of them that bring `limit` bytes from there."""

    daemon_threads = True

    def __init__(self, port, limit, cuts, address="127.0.0.1"):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.limit, self.cuts_left = port, limit, cuts
        self.address = address
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, _client_address):
        received = 0
        with contextlib.suppress(ConnectionError), socket.create_connection((self.address, self.port)) as server:
            while True:
                source = select.select([request, server], [], [])[0][0]
                if not (data := source.recv(4096)):
                    return
                (request if source is server else server).sendall(data)
                received += len(data) if source is server else 0
                if received >= self.limit and self.cuts_left > 0:
                    self.cuts_left -= 1
                    return
