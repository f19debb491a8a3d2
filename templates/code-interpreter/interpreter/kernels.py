"""What the kernels of all languages have in common: one process, which runs one cell at a time."""

import abc
import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass

from outputs import Event

# How often a wait for the kernel looks up to see whether it or the client has gone.
POLL_SECONDS = 0.2


class KernelError(Exception):
    """The kernel's process has ended."""


@dataclass(frozen=True)
class Cell:
    code: str
    sandbox_variables: dict[str, str]
    # These last only while the cell runs.
    variables: dict[str, str]
    # Set when the client has left, upon which the cell is interrupted.
    abandoned: asyncio.Event


class Kernel(abc.ABC):
    def __init__(self, process: asyncio.subprocess.Process, cleanup: contextlib.ExitStack):
        self.process = process
        self.cleanup = cleanup

    @abc.abstractmethod
    def run(self, cell: Cell) -> AsyncIterator[Event]:
        """Yields what the cell produces until it has ended. Raises `KernelError` if the process ends first."""

    def check_alive(self) -> None:
        code = self.process.returncode
        if code is None:
            return
        if code == -signal.SIGKILL:
            raise KernelError("the kernel was killed, by a restart or for lack of memory")
        raise KernelError(f"the kernel exited with {code}" if code >= 0 else f"the kernel ended on signal {-code}")

    def signal(self, number: int) -> None:
        """Signals the kernel and the programs that it started, as a terminal would."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)
