"""The provider for Inspect AI, which importing this module registers: `inspect eval --sandbox aenv`."""

from .environment import Environment
from .sample import SandboxFailedError

__all__ = ["Environment", "SandboxFailedError"]
