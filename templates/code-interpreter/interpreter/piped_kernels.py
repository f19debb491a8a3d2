"""The kernels of Bash, JavaScript and TypeScript, which are plain processes behind pipes.

A kernel takes cells on its standard input, and its standard output and error are the cell's. It reports to a named
pipe, one JSON object to a line, each with the number of its `cell`: first `begun`, then any `result` or `error`, and
last `ended`. A cell has written its output before it ends, so whoever reads the reports first and the output second
misses none.
"""

import abc
import asyncio
import codecs
import contextlib
import json
import os
import re
import shlex
import signal
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from kernels import POLL_SECONDS, Cell, Kernel, KernelError
from outputs import Event, failure, stream

# No pipe holds more, so one read empties it.
PIPE_CAPACITY = 1 << 20
# An interrupt is repeated, since a shell goes on if its child handles one, and Node can miss one as it begins to wait.
INTERRUPT_SECONDS = 1
BASH_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Pipe:
    """The reading end of a pipe of text, which never blocks."""

    def __init__(self, descriptor: int, cleanup: contextlib.ExitStack):
        self.descriptor = descriptor
        self.decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        os.set_blocking(descriptor, False)
        cleanup.callback(os.close, descriptor)
        cleanup.callback(asyncio.get_running_loop().remove_reader, descriptor)

    def read(self) -> str:
        try:
            return self.decoder.decode(os.read(self.descriptor, PIPE_CAPACITY))
        except BlockingIOError:
            return ""


class PipedKernel(Kernel):
    def __init__(
        self, process: asyncio.subprocess.Process, cleanup: contextlib.ExitStack, files: Path, pipes: dict[str, Pipe]
    ):
        super().__init__(process, cleanup)
        self.files = files
        self.pipes = pipes
        self.count = 0
        self.unfinished_report = ""
        self.sandbox_variables: dict[str, str] = {}

    @classmethod
    @abc.abstractmethod
    def command(cls) -> list[str | Path]:
        """The program, which finds the path of the named pipe in AENV_KERNEL_REPORTS."""

    @abc.abstractmethod
    def request(self, cell: Cell, changed_variables: dict[str, str]) -> str:
        """What makes the process take on the sandbox's changed variables, and run the cell."""

    @classmethod
    async def start(cls, directory: str) -> "PipedKernel":
        with contextlib.ExitStack() as cleanup:
            files = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kernel-")))
            os.mkfifo(files / "reports")
            # Each pipe keeps a writer here, since one without any would count as readable for ever.
            pipes = {"reports": Pipe(os.open(files / "reports", os.O_RDWR), cleanup)}
            writers = {}
            for name in ("stdout", "stderr"):
                reader, writers[name] = os.pipe()
                pipes[name] = Pipe(reader, cleanup)
                cleanup.callback(os.close, writers[name])
            process = await asyncio.create_subprocess_exec(
                *cls.command(),
                cwd=directory,
                env={**os.environ, "AENV_KERNEL_REPORTS": str(files / "reports")},
                stdin=asyncio.subprocess.PIPE,
                stdout=writers["stdout"],
                stderr=writers["stderr"],
                start_new_session=True,
            )
            kernel = cls(process, cleanup.pop_all(), files, pipes)
        printed = ""
        try:
            # An empty cell shows that it works, and takes up what it prints as it starts.
            async for event in kernel.events(Cell("", {}, {}, asyncio.Event())):
                printed += event.get("text", "")
        except KernelError as error:
            kernel.cleanup.close()
            raise KernelError(f"{error} as it started: {printed.strip()}") from None
        return kernel

    async def run(self, cell: Cell) -> AsyncIterator[Event]:
        self.count += 1
        yield {"type": "number_of_executions", "execution_count": self.count}
        async for event in self.events(cell):
            yield event

    async def events(self, cell: Cell) -> AsyncIterator[Event]:
        changed_variables = dict(cell.sandbox_variables.items() - self.sandbox_variables.items())
        self.send(self.request(cell, changed_variables))
        self.sandbox_variables = cell.sandbox_variables
        has_begun = False
        next_interrupt = time.monotonic()
        while True:
            if has_begun and cell.abandoned.is_set() and time.monotonic() >= next_interrupt:
                next_interrupt = time.monotonic() + INTERRUPT_SECONDS
                self.interrupt()
            await self.wait_for_data()
            has_exited = self.process.returncode is not None
            reports = self.read_reports()
            for name in ("stdout", "stderr"):
                if text := self.pipes[name].read():
                    yield stream(name, text)
            for report in reports:
                if report["type"] == "begun":
                    has_begun = True
                elif report["type"] == "ended":
                    self.discard_output()
                    return
                else:
                    yield report
            if has_exited:
                self.check_alive()

    def send(self, text: str) -> None:
        assert self.process.stdin is not None
        self.process.stdin.write(text.encode(errors="replace"))

    def interrupt(self) -> None:
        self.signal(signal.SIGINT)

    async def wait_for_data(self) -> None:
        loop = asyncio.get_running_loop()
        is_over = asyncio.Event()
        timer = loop.call_later(POLL_SECONDS, is_over.set)
        for pipe in self.pipes.values():
            loop.add_reader(pipe.descriptor, is_over.set)
        try:
            await is_over.wait()
        finally:
            timer.cancel()
            for pipe in self.pipes.values():
                loop.remove_reader(pipe.descriptor)

    def read_reports(self) -> list[Event]:
        *lines, self.unfinished_report = (self.unfinished_report + self.pipes["reports"].read()).split("\n")
        return [report for report in map(json.loads, lines) if report.pop("cell") == self.count]

    def discard_output(self) -> None:
        """Until the next cell. A program in the background would otherwise stop once it had filled a pipe."""
        for name in ("stdout", "stderr"):
            asyncio.get_running_loop().add_reader(self.pipes[name].descriptor, self.pipes[name].read)


class JavaScriptKernel(PipedKernel):
    @classmethod
    def command(cls) -> list[str | Path]:
        return ["node", Path(__file__).with_name("kernel.cjs")]

    def request(self, cell: Cell, changed_variables: dict[str, str]) -> str:
        request = {"cell": self.count, "code": cell.code, "lasting": changed_variables, "passing": cell.variables}
        return json.dumps(request) + "\n"


class TypeScriptKernel(JavaScriptKernel):
    @classmethod
    def command(cls) -> list[str | Path]:
        return [*super().command(), "--typescript"]


class BashKernel(PipedKernel):
    @classmethod
    def command(cls) -> list[str | Path]:
        # Only an interactive shell outlives an interrupt or an error such as that of `${unset:?}`.
        return ["bash", "--noediting", "--rcfile", Path(__file__).with_name("kernel.bash"), "-i"]

    async def run(self, cell: Cell) -> AsyncIterator[Event]:
        if odd := [name for name in cell.variables if not BASH_NAME.fullmatch(name)]:
            yield failure("ValueError", f"Bash cannot have a variable called {odd[0]!r}; leave it out of envs", "")
            return
        async for event in super().run(cell):
            yield event

    def request(self, cell: Cell, changed_variables: dict[str, str]) -> str:
        # An earlier cell may have emptied /tmp.
        self.files.mkdir(mode=0o700, exist_ok=True)
        script = self.files / "cell"
        script.write_bytes(cell.code.encode(errors="replace"))
        exports = "".join(f"export -- {shlex.quote(f'{name}={value}')}; " for name, value in changed_variables.items())
        assignments = "".join(f"{name}={shlex.quote(value)} " for name, value in cell.variables.items())
        source = f"{assignments}source {shlex.quote(str(script))} </dev/null"
        begin = f"{{ _aenv_begin {self.count}; }} 2>/dev/null"
        return f"{exports}{begin}; {source}; {{ _aenv_leave; }} 2>/dev/null\n{self.ending()}"

    def ending(self) -> str:
        """This is a line of its own, since an interrupt makes the shell drop the rest of the line that it is on."""
        return f"{{ _aenv_end {self.count}; }} 2>/dev/null\n"

    def interrupt(self) -> None:
        super().interrupt()
        # If the cell has just finished, the line that is dropped may be the ending.
        self.send(self.ending())
