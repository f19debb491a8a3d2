"""Reads the servers' logs for panics and errors, which fail the test during which they were written."""

import json
import os
import re

# A guest's kernel may panic whenever its workload wants, and the server only reports that.
PANIC = re.compile(r"(?<!kernel )\bpanicked\b|has overflowed its stack|fatal runtime error")
ERROR = re.compile(r"\d{4}-\S+ +ERROR (.*)")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Tail:
    """Follows the file at a path. It holds the file open, since the block server's log is unmounted by `aenv stop`."""

    def __init__(self):
        self._file = None
        self._unread = b""
        self._is_closed = False

    def follow(self, path):
        """Takes in what was written so far, and moves on if `path` now names another file."""
        if self._file:
            is_same = path.exists() and os.path.samestat(path.stat(), os.fstat(self._file.fileno()))
            self._unread += self._file.read()
            if is_same:
                return
            self._release()
        if path.exists() and not self._is_closed:
            self._file = path.open("rb")
            self._unread += self._file.read()

    def take(self):
        """The whole lines that were taken in since the last call."""
        lines, newline, self._unread = self._unread.rpartition(b"\n")
        return COLOUR.sub("", (lines + newline).decode(errors="replace"))

    def close(self):
        self._is_closed = True
        self._release()

    def _release(self):
        if self._file:
            self._unread += self._file.read()
            self._file.close()
            self._file = None


def error_in(line):
    """What a line says if its level is ERROR, in either of the log's formats."""
    if not line.startswith("{"):
        match = ERROR.match(line)
        return match and match[1]
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry.get("message", line) if entry.get("level") == "ERROR" else None


def unexpected(text, expected):
    """The panics in a log, and the errors that match none of the patterns in `expected`."""
    found = []
    lines = text.splitlines()
    for number, line in enumerate(lines):
        if PANIC.search(line):
            # Rust puts a panic's message on the next line.
            found.append("\n".join(lines[number : number + 2]))
        elif (error := error_in(line)) and not any(re.search(pattern, error) for pattern in expected):
            found.append(line)
    return found


class Journal:
    """What all servers have logged during one test."""

    def __init__(self):
        self.servers = []
        self.begin([])

    def begin(self, expected):
        self.expected = list(expected)
        self.texts = {}
        self._unchecked = ""

    def read(self, server):
        for name, text in server.new_logs().items():
            if text:
                self.texts[name] = self.texts.get(name, "") + text
                self._unchecked += text

    def read_all(self):
        for server in self.servers:
            self.read(server)

    def take_unexpected(self):
        self.read_all()
        found = unexpected(self._unchecked, self.expected)
        self._unchecked = ""
        return found


journal = Journal()
