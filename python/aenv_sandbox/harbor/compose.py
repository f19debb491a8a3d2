"""The Compose files that go below and above a task's own, as they do when Harbor runs the task on Docker."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.models.trial.config import ServiceVolumeConfig

from ..projects import literal, to_yaml

# Older tasks mount these directories themselves, by variables, sometimes to share one with a sidecar.
LOG_DIRECTORIES = {"AGENT_LOGS": "/logs/agent", "ARTIFACTS": "/logs/artifacts", "VERIFIER_LOGS": "/logs/verifier"}
WITHOUT_BUILD = f"services: {{{MAIN_SERVICE_NAME}: {{build: !reset null}}}}"


def base(*, image: str | None, has_dockerfile: bool, cpus: float | None, memory_mib: int | None) -> str:
    """The image's entrypoint is left alone, and so gets the command as its arguments."""
    main: dict[str, Any] = {"command": ["sh", "-c", "sleep infinity"]}
    if image:
        main["image"] = literal(image)
    elif has_dockerfile:
        main["build"] = {"context": "."}
    if cpus:
        main["cpus"] = cpus
    if memory_mib:
        main["mem_limit"] = f"{memory_mib}m"
    volumes = dict.fromkeys(_volume(name) for name in LOG_DIRECTORIES)
    return to_yaml({"services": {MAIN_SERVICE_NAME: main}, "volumes": volumes})


def overlay(variables: Mapping[str, str], mounts: Iterable[ServiceVolumeConfig], directory: Path) -> str:
    environment = {name: literal(value) for name, value in variables.items()}
    volumes = []
    for mount in mounts:
        source = mount["source"]
        if mount["type"] == "bind":
            # Only a relative path may lead out of the project's directory.
            source = "./" + os.path.relpath(directory / Path(source).expanduser(), directory)
        volumes.append({**mount, "source": literal(source), "target": literal(mount["target"])})
    return to_yaml({"services": {MAIN_SERVICE_NAME: {"environment": environment, "volumes": volumes}}})


def harbor_variables(
    *, directory: Path, image: str | None, cpus: float | None, memory_mib: int | None
) -> dict[str, str]:
    """Those that Harbor promises to a task's file. A volume takes the place of each log directory on the host."""
    variables = {"CONTEXT_DIR": str(directory), "MAIN_IMAGE_NAME": "harbor-main"}
    if image:
        variables["PREBUILT_IMAGE_NAME"] = image
    if cpus:
        variables["CPUS"] = str(cpus)
    if memory_mib:
        variables["MEMORY"] = f"{memory_mib}M"
    for name, path in LOG_DIRECTORIES.items():
        variables[f"HOST_{name}_PATH"] = _volume(name)
        variables[f"ENV_{name}_PATH"] = path
    return variables


def _volume(name: str) -> str:
    return f"harbor_{name.lower()}"
