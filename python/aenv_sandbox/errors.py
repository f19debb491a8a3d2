"""Why a call failed. The class says whose fault it was: the platform's, the request's, or the command's."""

import re

# The causes of a sandbox's end that a program in it can bring about.
GUEST_CAUSES = frozenset({"sandbox_guest_panic", "sandbox_guest_shutdown", "sandbox_out_of_memory"})
# Why a provider does not trust a result that arrived whole.
NETWORK_IN_DOUBT = "a command met an outage, which may have cost the sandbox its network"


class AenvError(Exception):
    """`code` is the server's or the agent's name for the cause, and `status` that of its reply. Each may be None."""

    def __init__(self, message: str, *, code: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class PlatformError(AenvError):
    """The call has no result, and its request was not at fault. An episode that meets one must not be graded."""


class SandboxLost(PlatformError):
    """The sandbox has ended. `code` says why, such as `sandbox_node_lost`."""

    @property
    def is_from_guest(self) -> bool:
        """Whether its guest crashed or shut down, which a command that runs as root can cause on purpose."""
        return self.code in GUEST_CAUSES


class SandboxPaused(PlatformError):
    """The sandbox was paused, and nobody resumed it within the client's `wait`."""


class Unavailable(PlatformError):
    """The server or the sandbox stayed out of reach, or had no room. The request may have had its effect."""


class ResultUnknown(PlatformError):
    """The command may have run, once, but what came of it cannot be told."""


class OutputLost(ResultUnknown):
    """The client was away for so long that the sandbox dropped some of the command's output."""


class RequestError(AenvError):
    """The request was refused, and would be again."""

    @property
    def errno(self) -> int | None:
        """Linux's number for the error, if a system call in the guest failed."""
        found = re.search(r"\(os error (\d+)\)$", str(self))
        return int(found[1]) if found else None


class NotFound(RequestError):
    """There is no such template, snapshot, sandbox or file."""


class CannotStart(RequestError):
    """The guest refused to start the command, as for a missing directory. Its earlier commands may be the cause."""


class UnknownUser(CannotStart):
    """The image has no such user or group."""


class TooLarge(RequestError):
    """What the sandbox sent is over the call's `max_bytes`."""


class CommandTimeout(AenvError):
    """The command ran past its timeout, and was killed with all of its descendants. It has the output up to then."""

    def __init__(self, message: str, *, stdout: bytes = b"", stderr: bytes = b"") -> None:
        super().__init__(message)
        self.stdout = stdout
        self.stderr = stderr
