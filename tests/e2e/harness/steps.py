"""Kills whichever of a server's processes is about to take a chosen step, with no hook in the product.

A step is a system call that makes something durable, visible or gone. A seccomp filter, which all of the server's
descendants inherit, holds each such call until this module has counted it.
"""

import contextlib
import ctypes
import fcntl
import os
import secrets
import select
import signal
import socket
import struct
import sys
import threading

# fsync, fdatasync, rename, link, unlink, pivot_root, unlinkat, renameat, linkat, renameat2 and pidfd_send_signal.
CHANGES = (74, 75, 82, 86, 87, 155, 263, 264, 265, 316, 424)
PWRITE = (18,)
PIVOT_ROOT = (155,)
FADVISE = (221,)
RECEIVE, SEND = 0xC0502100, 0xC0182101


class Steps:
    def __init__(self, binary, calls=CHANGES, file=""):
        """With `file`, only calls on a descriptor whose path has that in it count."""
        self._binary, self._calls, self._file = os.path.realpath(binary), calls, file
        self._left, self._lock = None, threading.Lock()
        # How many steps were let through since `crash_at`.
        self.passed = 0
        self._address = f"aenv-steps-{secrets.token_hex(8)}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self._address}")
        threading.Thread(target=self._serve, daemon=True).start()

    def launcher(self):
        """What to put before a command, for its steps to be counted."""
        return [sys.executable, "-I", __file__, self._address, ",".join(map(str, self._calls))]

    def crash_at(self, step):
        with self._lock:
            self._left = step
            self.passed = 0

    def disarm(self):
        """Returns whether the step was reached."""
        with self._lock:
            was_reached, self._left = self._left is None, None
            return was_reached

    def _serve(self):
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while True:
            for descriptor, events in poll.poll():
                if descriptor == self._socket.fileno():
                    poll.register(socket.recv_fds(self._socket, 1, 1)[1][0], select.POLLIN)
                elif events & select.POLLIN:
                    # Its process may have been killed meanwhile.
                    with contextlib.suppress(OSError):
                        self._answer(descriptor)
                else:
                    poll.unregister(descriptor)
                    os.close(descriptor)

    def _answer(self, listener):
        request, thread, _, _, _, _, first = struct.unpack_from("QIIiIQQ", fcntl.ioctl(listener, RECEIVE, bytes(80)))
        with self._lock, contextlib.suppress(OSError):
            is_ours = self._left is not None and os.readlink(f"/proc/{thread}/exe") == self._binary
            if is_ours and (not self._file or self._file in os.readlink(f"/proc/{thread}/fd/{first}")):
                self._left = self._left - 1 if self._left else None
                if self._left is None:
                    os.kill(thread, signal.SIGKILL)
                    return
                self.passed += 1
        fcntl.ioctl(listener, SEND, struct.pack("QqiI", request, 0, 0, 1))


def launch(address, calls, *command):
    calls = [int(call) for call in calls.split(",")]
    # Load the call's number, jump to the end for each one that counts, and allow the rest.
    program = [(0x20, 0, 0, 0), *((0x15, len(calls) - index, 0, call) for index, call in enumerate(calls))]
    program += [(0x06, 0, 0, 0x7FFF0000), (0x06, 0, 0, 0x7FC00000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    listener = ctypes.CDLL(None).syscall(317, 1, 8, struct.pack("HP", len(program), ctypes.addressof(code)))
    assert listener >= 0, "the kernel refused the seccomp filter"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as test:
        test.connect(f"\0{address}")
        socket.send_fds(test, [b"."], [listener])
    os.close(listener)
    os.execv(command[0], command)


if __name__ == "__main__":
    launch(*sys.argv[1:])
