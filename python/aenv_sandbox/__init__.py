"""An asynchronous client of aenv. A command runs exactly once, and the platform's failures are never an exit code."""

from .client import Client
from .command import OutputHandler, Result, Stream
from .errors import (
    AenvError,
    CannotStart,
    CommandTimeout,
    NotFound,
    OutputLost,
    PlatformError,
    RequestError,
    ResultUnknown,
    SandboxLost,
    SandboxPaused,
    TooLarge,
    Unavailable,
    UnknownUser,
)
from .sandbox import OFFLINE, Endpoint, Sandbox

__all__ = [
    "OFFLINE",
    "AenvError",
    "CannotStart",
    "Client",
    "CommandTimeout",
    "Endpoint",
    "NotFound",
    "OutputHandler",
    "OutputLost",
    "PlatformError",
    "RequestError",
    "Result",
    "ResultUnknown",
    "Sandbox",
    "SandboxLost",
    "SandboxPaused",
    "Stream",
    "TooLarge",
    "Unavailable",
    "UnknownUser",
]
