"""The provider for Harbor: `harbor run --env aenv_sandbox.harbor:Environment`."""

from .environment import Environment, Options
from .faults import RuntimeRequestError, SandboxLikelyOutOfMemoryError

__all__ = ["Environment", "Options", "RuntimeRequestError", "SandboxLikelyOutOfMemoryError"]
