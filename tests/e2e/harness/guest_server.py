"""Runs in a guest: a web server on 8080, on loopback's 8081 and with TLS on 8443, and a raw server on 7000."""

import base64
import hashlib
import http.server
import json
import socketserver
import ssl
import threading

released = threading.Event()


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            return self.web_socket(key)
        if self.path == "/events":
            return self.events()
        if self.path == "/release":
            released.set()
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = json.dumps({"path": self.path, "headers": headers, "names": self.headers.keys()}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        return None

    def events(self):
        """The second event comes only once the client, having seen the first, asks for `/release`."""
        released.clear()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
        released.wait()
        self.wfile.write(b"data: second\n\n")
        self.close_connection = True

    def web_socket(self, key):
        """Speaks first, then echoes one short text frame."""
        proof = base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest())
        head = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        self.wfile.write(head + b"Sec-WebSocket-Accept: " + proof + b"\r\n\r\n\x81\x05hello")
        length, mask = self.rfile.read(2)[1] & 0x7F, self.rfile.read(4)
        self.wfile.write(bytes([0x81, length, *(byte ^ mask[i % 4] for i, byte in enumerate(self.rfile.read(length)))]))
        self.close_connection = True

    def log_message(self, *_):
        pass


class Raw(socketserver.StreamRequestHandler):
    def handle(self):
        """Speaks first, and answers only once the client has closed its half."""
        self.wfile.write(b"hello\n")
        self.wfile.write(hashlib.sha256(self.rfile.read()).digest())


class Server(socketserver.ThreadingTCPServer):
    request_queue_size = 256


servers = [Server(("", 8443), Web), Server(("", 8080), Web), Server(("127.0.0.1", 8081), Web), Server(("", 7000), Raw)]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/tmp/identity.pem")
servers[0].socket = context.wrap_socket(servers[0].socket, server_side=True)
for server in servers:
    threading.Thread(target=server.serve_forever).start()
print("serving", flush=True)
threading.Event().wait()
