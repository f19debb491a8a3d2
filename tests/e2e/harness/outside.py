"""A stand-in for the world outside the host: a namespace with a resolver and a web server, and no route onward."""

import contextlib
import http.server
import socket
import struct
import subprocess
import sys
import threading
import types
from pathlib import Path

from . import MIB, PATIENCE, host

HOST_ADDRESS = "203.0.113.1"
RESOLVER = "203.0.113.53"
PUBLIC_ADDRESS = "203.0.113.80"
PUBLIC_NAME = "web.example.test"
# `secure.py` serves every name under this domain, and `other` at an address of its own.
SECURE_DOMAIN = "secure.test"
SECURE_ADDRESS = "203.0.113.43"
OTHER_SECURE_ADDRESS = "203.0.113.44"
# The same web server, as a neighbour on the host's private networks.
PRIVATE_ADDRESSES = ("10.213.77.2", "172.29.77.2", "192.168.77.2")
DOWNLOAD = bytes(range(256)) * (MIB // 128)
# Datagrams to this port are counted.
COUNTED_PORT = 9
LINK = "outside0"
# What `connected` has set up: the file of the stand-in's `namespace`, and a `directory` that lasts as long.
current = types.SimpleNamespace()


class Web(http.server.BaseHTTPRequestHandler):
    """Answers `/download` with `DOWNLOAD`, and anything else with the address that the request came from."""

    def do_GET(self):
        body = DOWNLOAD if self.path == "/download" else self.client_address[0].encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class WebServer(http.server.ThreadingHTTPServer):
    def server_bind(self):
        # The inherited method would also look up this host's name.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()


@contextlib.contextmanager
def web_server(port=0):
    """Serves `Web` on every address of the current namespace, and gives the port."""
    with WebServer(("0.0.0.0", port), Web) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def datagram_counter():
    """Gives a function that says how many datagrams have left for `COUNTED_PORT` since it was last called."""
    chain = f"chain out {{ type filter hook postrouting priority 0; udp dport {COUNTED_PORT} counter name sent; }}"
    host("nft", f"table ip counted {{ counter sent {{ }}; {chain}; }}")
    try:
        yield lambda: int(host("nft", "reset", "counter", "ip", "counted", "sent").split("packets")[1].split()[0])
    finally:
        host("nft", "delete", "table", "ip", "counted")


def address_of(name):
    if name.endswith(f".{SECURE_DOMAIN}"):
        return OTHER_SECURE_ADDRESS if name.startswith("other.") else SECURE_ADDRESS
    return PUBLIC_ADDRESS if name == PUBLIC_NAME else None


def answer(query):
    """The DNS reply of a resolver that knows only what `address_of` does."""
    labels, position = [], 12
    while length := query[position]:
        labels.append(query[position + 1 : position + 1 + length].decode("latin-1").lower())
        position += 1 + length
    name_end = position + 1
    address = address_of(".".join(labels))
    found = bool(address) and query[name_end : name_end + 2] == b"\0\1"
    header = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, found, 0, 0)
    record = struct.pack("!3HIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(address or "0.0.0.0")
    return header + query[12 : name_end + 4] + (record if found else b"")


def serve():
    """Runs inside the namespace, until standard input ends."""
    print("in the namespace", flush=True)
    sys.stdin.readline()
    for address in (RESOLVER, PUBLIC_ADDRESS, SECURE_ADDRESS, OTHER_SECURE_ADDRESS, *PRIVATE_ADDRESSES):
        host("ip", "address", "add", f"{address}/24", "dev", "uplink")
    for link in ("lo", "uplink"):
        host("ip", "link", "set", link, "up")
    resolver = socket.socket(type=socket.SOCK_DGRAM)
    resolver.bind((RESOLVER, 53))

    def resolve():
        while True:
            query, client = resolver.recvfrom(4096)
            resolver.sendto(answer(query), client)

    threading.Thread(target=resolve, daemon=True).start()
    with web_server(80):
        print("serving", flush=True)
        sys.stdin.read()


@contextlib.contextmanager
def connected(directory):
    """Links this namespace to the stand-in, and makes its resolver the host's."""
    command = ["unshare", "--net", sys.executable, "-c", "from harness import outside; outside.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, text=True, **pipes) as process:
        assert process.stdout.readline() == "in the namespace\n"
        host("ip", "link", "add", LINK, "type", "veth", "peer", "name", "uplink", "netns", str(process.pid))
        for address in (HOST_ADDRESS, *(address.removesuffix(".2") + ".1" for address in PRIVATE_ADDRESSES)):
            host("ip", "address", "add", f"{address}/24", "dev", LINK)
        host("ip", "link", "set", LINK, "up")
        print(file=process.stdin, flush=True)
        assert process.stdout.readline() == "serving\n"
        (directory / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        host("mount", "--bind", directory / "resolv.conf", "/etc/resolv.conf")
        current.namespace, current.directory = f"/proc/{process.pid}/ns/net", directory
        try:
            yield
        finally:
            host("umount", "--lazy", "/etc/resolv.conf")
            process.stdin.close()
            process.wait(PATIENCE)
