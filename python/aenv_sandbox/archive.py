"""Tar archives on this machine. The guest decides what a downloaded one holds, so unpacking trusts none of it."""

import contextlib
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from .errors import PlatformError, RequestError, TooLarge

# What the guest is asked to call the file or the tree that it sends.
TOP = "top"
DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def pack(source: Path, name: str, archive: IO[bytes]) -> None:
    """Writes a tar of a file or a tree. Only `source` itself is followed if it is a link."""
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(source.resolve(strict=True), arcname=name)
    archive.flush()


def unpack(archive: IO[bytes], target: Path, max_bytes: int) -> list[str]:
    """Makes the archive's top entry the file `target`, or merges it into that directory. Gives what was left out."""
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            return _Unpacker(tar, target.resolve(), max_bytes).unpack()
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise PlatformError(f"the sandbox sent a damaged archive: {error}") from error


class _Unpacker:
    """It follows no link, and makes none that leads out of the target, so all that it leaves is safe to read."""

    def __init__(self, tar: tarfile.TarFile, target: Path, max_bytes: int) -> None:
        self._tar = tar
        self._target = target
        self._max_bytes = max_bytes
        self._size = 0
        self._files: set[tuple[str, ...]] = set()

    def unpack(self) -> list[str]:
        self._target.parent.mkdir(parents=True, exist_ok=True)
        left_out = []
        for member in self._tar:
            parts = _below_top(member.name)
            if not parts and not (member.isdir() or member.isreg()):
                raise RequestError("the path is neither a file nor a directory")
            if not self._extract(member, parts):
                left_out.append("/".join(parts))
        if not self._target.exists():
            raise ValueError("it is empty")
        return left_out

    def _extract(self, member: tarfile.TarInfo, parts: tuple[str, ...]) -> bool:
        name = parts[-1] if parts else self._target.name or "."
        with self._parent_of(parts) as parent:
            if member.isdir():
                _make_directory(name, parent, member.mode, may_replace=bool(parts))
            elif member.isreg():
                self._write_file(member, name, parent)
                self._files.add(parts)
            elif member.issym() and _stays_inside(member.linkname, depth=len(parts) - 1):
                _remove(name, parent)
                os.symlink(member.linkname, name, dir_fd=parent)
                self._files.discard(parts)
            elif member.islnk() and (original := _below_top(member.linkname)) in self._files and original != parts:
                _remove(name, parent)
                with self._parent_of(original) as source:
                    os.link(original[-1], name, src_dir_fd=source, dst_dir_fd=parent, follow_symlinks=False)
            else:
                return False
        return True

    def _write_file(self, member: tarfile.TarInfo, name: str, parent: int) -> None:
        # A sparse file takes far more room here than it did on the way.
        self._size += max(member.size, 0)
        if self._size > self._max_bytes:
            raise TooLarge(f"the files are over {self._max_bytes} bytes; raise max_bytes, or download less")
        content = self._tar.extractfile(member)
        assert content is not None
        _remove(name, parent)
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777 | 0o600, dir_fd=parent)
        with open(descriptor, "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            os.utime(descriptor, (member.mtime, member.mtime))

    @contextlib.contextmanager
    def _parent_of(self, parts: tuple[str, ...]) -> Iterator[int]:
        directory = os.open(self._target if parts else self._target.parent, DIRECTORY_FLAGS)
        try:
            for part in parts[:-1]:
                inner = os.open(part, DIRECTORY_FLAGS, dir_fd=directory)
                os.close(directory)
                directory = inner
            yield directory
        finally:
            os.close(directory)


def _below_top(name: str) -> tuple[str, ...]:
    parts = PurePosixPath(name).parts
    if parts[:1] != (TOP,) or ".." in parts:
        raise ValueError(f"{name!r} is outside the tree that was asked for")
    return parts[1:]


def _stays_inside(link: str, depth: int) -> bool:
    """A `..` after a name is refused, because that name may itself be a link to somewhere higher."""
    path = PurePosixPath(link)
    ups = path.parts.count("..")
    return bool(link) and not path.is_absolute() and ups <= depth and ".." not in path.parts[ups:]


def _make_directory(name: str, parent: int, mode: int, *, may_replace: bool) -> None:
    try:
        os.close(os.open(name, DIRECTORY_FLAGS, dir_fd=parent))
    except OSError:
        if may_replace:
            _remove(name, parent)
        os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)


def _remove(name: str, parent: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)
