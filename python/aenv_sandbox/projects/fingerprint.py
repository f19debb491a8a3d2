"""A digest of the files that a project is made from, which tells whether a snapshot of it is still right."""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def fingerprint(directory: Path, document: Mapping[str, Any]) -> str:
    """Covers the names, modes and contents in the project's directory, and in all that it names outside that."""
    roots = {path.resolve() for path in (directory, *_named_paths(document))}
    digest = hashlib.sha256()
    for root in sorted(roots):
        if roots.isdisjoint(root.parents):
            for entry in _entries(root):
                digest.update(repr(entry).encode())
    return digest.hexdigest()


def _named_paths(document: Mapping[str, Any]) -> Iterator[Path]:
    def path(text: str) -> Path:
        # The document is itself a Compose file, so its dollar signs are doubled.
        return Path(text.replace("$$", "$"))

    for service in document["services"].values():
        if build := service.get("build"):
            context = path(build["context"])
            dockerfile = context / path(build.get("dockerfile", "Dockerfile"))
            yield from (context, dockerfile, Path(f"{dockerfile}.dockerignore"))
        yield from (path(mount["source"]) for mount in service.get("volumes", ()) if mount["type"] == "bind")
    for kind in ("configs", "secrets"):
        yield from (path(each["file"]) for each in document.get(kind, {}).values() if each and "file" in each)


def _entries(path: Path) -> Iterator[tuple[Path, int, str]]:
    """The mode and the content of a path, and of all below it."""
    try:
        mode = path.lstat().st_mode
        if stat.S_ISREG(mode):
            with path.open("rb") as file:
                yield path, mode, hashlib.file_digest(file, "sha256").hexdigest()
            return
        yield path, mode, os.readlink(path) if stat.S_ISLNK(mode) else ""
        children = sorted(path.iterdir()) if stat.S_ISDIR(mode) else []
    except (FileNotFoundError, PermissionError):
        # The build either has no need of such a file, or fails and names it.
        return
    for child in children:
        yield from _entries(child)
