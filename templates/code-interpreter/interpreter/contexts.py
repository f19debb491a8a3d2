"""A context: a kernel process that runs one piece of code at a time, and is replaced when it dies."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable

from kernels import Cell, Kernel, KernelError
from outputs import Event, failure, stream
from piped_kernels import BashKernel, JavaScriptKernel, TypeScriptKernel
from python_kernel import PythonKernel

# How each language's kernel is started in a directory.
LANGUAGES: dict[str, Callable[[str], Awaitable[Kernel]]] = {
    "python": PythonKernel.start,
    "javascript": JavaScriptKernel.start,
    "typescript": TypeScriptKernel.start,
    "bash": BashKernel.start,
}


class Context:
    def __init__(self, context_id: str, language: str, directory: str):
        self.id = context_id
        self.language = language
        self.directory = directory
        self.kernel: Kernel | None = None
        self.is_closed = False
        self.turn = asyncio.Lock()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.directory}

    async def stop(self) -> None:
        """Ends the kernel, without waiting for its code to finish."""
        if kernel := self.kernel:
            self.kernel = None
            kernel.signal(signal.SIGKILL)
            await kernel.process.wait()
            async with self.turn:
                kernel.cleanup.close()

    async def close(self) -> None:
        self.is_closed = True
        await self.stop()

    async def restart(self) -> None:
        await self.stop()
        async with self.turn:
            await self.running()

    async def running(self) -> Kernel:
        if self.kernel is None and not self.is_closed:
            self.kernel = await LANGUAGES[self.language](self.directory)
        if self.kernel is None or self.is_closed:
            self.discard()
            raise KernelError("the context was removed")
        return self.kernel

    def discard(self) -> None:
        if self.kernel:
            self.kernel.signal(signal.SIGKILL)
            self.kernel.cleanup.close()
            self.kernel = None

    async def execute(self, cell: Cell) -> AsyncIterator[Event]:
        """Runs a cell after those that came before it."""
        async with self.turn:
            if cell.abandoned.is_set():
                return
            if self.kernel and self.kernel.process.returncode is not None:
                self.discard()
                yield stream("stderr", "The kernel had ended, so this code runs in a new one with no variables.\n")
            try:
                kernel = await self.running()
                async for event in kernel.run(cell):
                    yield event
            except (KernelError, OSError) as error:
                self.discard()
                yield failure("KernelError", f"{error}; its variables are lost", "")
