"""From a task's sandbox configuration to a Compose project, with the meaning that it has on Docker."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, SandboxEnvironmentConfigType, is_dockerfile

from ..errors import RequestError
from ..projects import Project, literal, to_yaml

CONFIG_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile")
DEFAULT_IMAGE = "python:3.12-bookworm"
METADATA_PREFIX = "SAMPLE_METADATA_"


def project_of(config: SandboxEnvironmentConfigType | None, metadata: Mapping[str, object]) -> Project:
    directory, file = _source(config)
    text = _text(file)
    variables = {METADATA_PREFIX + key.replace(" ", "_").upper(): value for key, value in metadata.items()}
    # Metadata can be large, and holds the answers.
    used = {name: str(value) for name, value in variables.items() if name in text}
    return Project(directory, [file], used, cpus=setting("CPUS"), memory_mib=setting("MEMORY_MIB"))


def depends_on_sample(config: SandboxEnvironmentConfigType | None) -> bool:
    _, file = _source(config)
    return METADATA_PREFIX in _text(file)


def default_service(document: Mapping[str, Any]) -> str:
    for name, service in document["services"].items():
        if service.get("x-default", "").lower() == "true":
            return str(name)
    if "default" not in document["services"]:
        raise RequestError("the Compose file has no default service; name one `default`, or give one `x-default: true`")
    return "default"


def is_offline(document: Mapping[str, Any]) -> bool:
    """Whether the file keeps every service from the world outside the sandbox."""
    networks = document.get("networks", {})

    def is_internal(name: str) -> bool:
        return str((networks.get(name) or {}).get("internal")).lower() == "true"

    def is_shut_in(service: Mapping[str, Any]) -> bool:
        if mode := service.get("network_mode"):
            # One that shares another's network is judged with that one.
            return bool(mode == "none" or mode.startswith("service:"))
        return all(is_internal(name) for name in service.get("networks") or ["default"])

    return all(is_shut_in(service) for service in document["services"].values())


def setting(name: str) -> int | None:
    variable = f"AENV_INSPECT_{name}"
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise RequestError(f"{variable} is {text!r}; give a whole number above 0, or unset it")
    return int(text)


def endpoints() -> list[str]:
    return os.environ.get("AENV_INSPECT_ENDPOINTS", "").replace(",", " ").split()


def _source(config: SandboxEnvironmentConfigType | None) -> tuple[Path, Path | str]:
    """The project's directory, and the path or the text of its file."""
    if config is None:
        config = next((name for name in CONFIG_FILES if Path(name).is_file()), None)
    if config is None:
        return Path.cwd(), _idle_service({"image": DEFAULT_IMAGE})
    if isinstance(config, ComposeConfig):
        return Path.cwd(), to_yaml(config.model_dump(mode="json", by_alias=True, exclude_none=True))
    if not isinstance(config, str):
        raise RequestError(f"a {type(config).__name__} cannot configure aenv; give a Compose file or a Dockerfile")
    path = Path(config).resolve()
    if not path.is_file():
        raise RequestError(f"there is no file {path}; give a Compose file or a Dockerfile")
    if is_dockerfile(path.name):
        return path.parent, _idle_service({"build": {"context": ".", "dockerfile": literal(path.name)}})
    return path.parent, path


def _idle_service(image: Mapping[str, Any]) -> str:
    service = {**image, "command": ["tail", "-f", "/dev/null"], "init": True, "network_mode": "none"}
    return to_yaml({"services": {"default": service}})


def _text(file: Path | str) -> str:
    """Enough of it to find the names of variables in. Those are ASCII, which UTF-16 pads with zeros."""
    return file if isinstance(file, str) else file.read_bytes().replace(b"\0", b"").decode("latin-1")
