"""The command line on a real terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

from . import PATIENCE
from .server import binary


class Terminal:
    """Runs `aenv`, or the command `program`, as a person would, for the length of a `with` block."""

    def __init__(self, environment, *arguments, rows=24, columns=80, program=None):
        self._master, self._slave = pty.openpty()
        self.resize(rows, columns)
        self.initial_modes = self.modes()
        self.screen = ""
        self._position = 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._slave)
        command = [*(program or [binary()]), *arguments]
        self.process = subprocess.Popen(["setsid", "--ctty", *command], env=environment, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def modes(self):
        return termios.tcgetattr(self._master)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """Waits for output that matches, after that of the previous match."""
        deadline = time.monotonic() + PATIENCE
        while not (match := re.compile(pattern).search(self.screen, self._position)):
            exited = self.process.poll() is not None
            alive = self._read() or not exited
            assert alive, f"it exited without showing {pattern!r}:\n{self.screen}"
            assert time.monotonic() < deadline, f"it never showed {pattern!r}:\n{self.screen}"
        self._position = match.end()
        return match

    def wait(self):
        """Reads the rest of the output, and returns the exit code."""
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"it did not exit:\n{self.screen}"
            self._read()
        while self._read():
            pass
        return self.process.returncode

    def _read(self):
        ready = select.select([self._master], [], [], 0.1)[0]
        if ready:
            self.screen += os.read(self._master, 65536).decode(errors="replace")
        return bool(ready)
