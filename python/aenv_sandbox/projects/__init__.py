"""Environments that are described for Docker. Each runs as a Compose project, even if it has only one service."""

from .project import Project, literal, to_yaml
from .starting import SetUp, build, keep, start, start_from_snapshot, with_endpoints

__all__ = ["Project", "SetUp", "build", "keep", "literal", "start", "start_from_snapshot", "to_yaml", "with_endpoints"]
