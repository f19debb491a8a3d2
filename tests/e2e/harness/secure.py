"""An HTTPS host and a SOCKS5 server in the stand-in for the outside, for header rules and egress proxies.

They are threads of the test's own process, so a test reads what they saw directly, and no reply need hold a secret.
"""

import contextlib
import ctypes
import http.server
import os
import socket
import socketserver
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from . import PATIENCE, host, outside

API = f"api.{outside.SECURE_DOMAIN}"
OTHER = f"other.{outside.SECURE_DOMAIN}"
SOCKS_PORT = 1080
SOCKS_PASSWORD = "a-socks-password-7c1f09"
# An `egressProxy`, and `egress_proxy` for the SDK.
SOCKS = {"address": f"socks.{outside.SECURE_DOMAIN}:{SOCKS_PORT}", "username": "user", "password": SOCKS_PASSWORD}


def rules(value, domain=API, header="X-Key"):
    return {domain: [{"transform": {"headers": {header: value}}}]}


def certificates():
    """The directory with the host's `public.crt` and `private.key`, whose authority is alone in `trusted`."""
    directory = outside.current.directory / "secure"
    if not directory.exists():
        (directory / "trusted").mkdir(parents=True)
        request = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
        host(*request, "-subj", "/CN=outside", "-out", "trusted/ca.crt", "-keyout", "ca.key", cwd=directory)
        issuer = ("-CA", "trusted/ca.crt", "-CAkey", "ca.key")
        names = ("-addext", f"subjectAltName=DNS:*.{outside.SECURE_DOMAIN}", "-addext", "basicConstraints=CA:FALSE")
        files = ("-out", "public.crt", "-keyout", "private.key")
        host(*request, "-subj", "/CN=server", *issuer, *names, *files, cwd=directory)
    return directory


def trust():
    """The variables with which a server or a node trusts the HTTPS host. It needs them at each start."""
    return {"SSL_CERT_DIR": f"/etc/ssl/certs:{certificates() / 'trusted'}"}


class Https(http.server.BaseHTTPRequestHandler):
    """Answers `ok`. For `/held` it sends `first`, and then `last` once the test has set `release`."""

    protocol_version = "HTTP/1.1"

    def setup(self):
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def do_GET(self):
        self.server.seen[self.path] = self.headers.get_all("X-Key", [])
        is_held = self.path == "/held"
        self.send_response(200)
        self.send_header("Content-Length", "11" if is_held else "3")
        self.end_headers()
        self.wfile.write(b"first\n" if is_held else b"ok\n")
        if is_held and self.server.release.wait(PATIENCE):
            self.wfile.write(b"last\n")

    def finish(self):
        super().finish()
        self.request.close()

    def log_message(self, *_):
        pass


class Socks(socketserver.StreamRequestHandler):
    """Demands the login in `SOCKS`."""

    rbufsize = 0

    def take(self, length=None):
        """So many bytes, or else as many as the next byte says."""
        return self.request.recv(length or self.take(1)[0], socket.MSG_WAITALL)

    def handle(self):
        if self.take(1) != b"\5" or 2 not in self.take():
            return
        self.wfile.write(b"\5\2")
        if [self.take(1), self.take(), self.take()] != [b"\1", b"user", SOCKS_PASSWORD.encode()]:
            self.wfile.write(b"\1\1")
            return
        self.wfile.write(b"\1\0")
        name = socket.inet_ntoa(self.take(4)) if self.take(4) == b"\5\1\0\1" else self.take().decode()
        (port,) = struct.unpack("!H", self.take(2))
        self.server.targets.append(f"{name}:{port}")
        with socket.create_connection((outside.address_of(name) or name, port)) as target:
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=copy, args=(self.request, target), daemon=True).start()
            copy(target, self.request)


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


class Threaded(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients that refuse the certificate, and connections that are cut, are what tests bring about."""


def enter_outside():
    """Moves this thread, and those that it starts."""
    descriptor = os.open(outside.current.namespace, os.O_RDONLY)
    failed = ctypes.CDLL(None, use_errno=True).setns(descriptor, 0)
    os.close(descriptor)
    if failed:
        raise OSError(ctypes.get_errno(), "cannot enter the outside's namespace")


@contextlib.contextmanager
def serving(port, handler, **attributes):
    with ThreadPoolExecutor(1, initializer=enter_outside) as thread:
        server = thread.submit(Threaded, ("0.0.0.0", port), handler).result()
        vars(server).update(attributes)
        thread.submit(server.serve_forever, 0.05)
        try:
            yield server
        finally:
            server.shutdown()
            server.server_close()


def https_host():
    """Serves `Https`. Its `seen` has, by path, the values of `X-Key` in the latest request."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates() / "public.crt", certificates() / "private.key")
    return serving(443, Https, tls=tls, seen={}, release=threading.Event())


def socks_server():
    """Serves `Socks`. Its `targets` lists each `HOST:PORT` that it was asked for."""
    return serving(SOCKS_PORT, Socks, targets=[])
