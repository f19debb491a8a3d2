"""Commands that read and write files. The agent's own file calls act as root, and Inspect's must act as the user."""

import errno
import os
import posixpath

from ..command import Result

# The image's PATH may lead to programs that the model has written, and its locale may translate their messages.
PROLOGUE = "export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C\n"
# A pipe or a device could keep the call waiting for ever.
READ = """
if [ -e "$1" ] && [ ! -f "$1" ] && [ ! -d "$1" ]; then echo ": Invalid argument" >&2; exit 1; fi
exec head -c "$2" "$1"
"""
WRITE = """
if [ -p "$1" ]; then echo ": Invalid argument" >&2; exit 1; fi
[ -d "$2" ] || mkdir -p "$2" || exit
exec tee "$1" >/dev/null
"""
# Room for a message that has the longest path in it, quoted.
LONGEST_MESSAGE = 64 << 10
CAUSES = (
    errno.EACCES,
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENOENT,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.EPERM,
    errno.EROFS,
)


def read_command(path: str, max_bytes: int) -> list[str]:
    return ["/bin/sh", "-c", PROLOGUE + READ, "read_file", _operand(path), str(max_bytes)]


def write_command(path: str) -> list[str]:
    operand = _operand(path)
    return ["/bin/sh", "-c", PROLOGUE + WRITE, "write_file", operand, posixpath.dirname(operand)]


def failure(result: Result, path: str) -> OSError:
    """The exception that Python's own call would raise, such as `FileNotFoundError`."""
    message = result.stderr.decode(errors="replace").strip()
    for number in CAUSES:
        if message.endswith(f": {os.strerror(number)}"):
            return OSError(number, os.strerror(number), path)
    return OSError(f"cannot use {path}, since a command for that exited with {result.exit_code}: {message}")


def _operand(path: str) -> str:
    """A form that no program takes for an option, or for its standard input."""
    return posixpath.join(".", path)
