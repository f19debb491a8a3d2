"""A context: a kernel process that runs one piece of code at a time, and is replaced when it dies."""

import asyncio
import contextlib
import os
import queue
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import zmq
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.connect import write_connection_file
from outputs import Event, Message, failure, stream, translate

# How often a wait for the kernel looks up to see whether it or the client has gone.
POLL_SECONDS = 0.2


class KernelError(Exception):
    """The kernel's process has ended."""


class Kernel:
    """One process, and the sockets to it."""

    def __init__(self, process: asyncio.subprocess.Process, connection_file: str, cleanup: contextlib.ExitStack):
        self.process = process
        self.cleanup = cleanup
        self.client = AsyncKernelClient(connection_file=connection_file)
        self.client.load_connection_file()
        # With a limit, the kernel would drop output while a client reads slowly.
        self.client.context.setsockopt(zmq.RCVHWM, 0)
        self.client.start_channels(stdin=False, hb=False, control=False)
        cleanup.callback(self.client.context.destroy, linger=0)

    @classmethod
    async def start(cls, directory: str, preload: bool) -> "Kernel":
        with contextlib.ExitStack() as cleanup:
            sockets = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kernel-"))
            key = os.urandom(16).hex().encode()
            connection_file, _ = write_connection_file(f"{sockets}/json", transport="ipc", ip=f"{sockets}/ipc", key=key)
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                Path(__file__).with_name("kernel.py"),
                connection_file,
                *(["--preload"] if preload else []),
                cwd=directory,
                env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},
                stdin=asyncio.subprocess.DEVNULL,
                # The kernel copies its children's output here as well as to the client.
                stdout=asyncio.subprocess.DEVNULL,
                start_new_session=True,
            )
            kernel = cls(process, connection_file, cleanup.pop_all())
        try:
            await kernel.wait_until_heard()
        except KernelError:
            kernel.cleanup.close()
            raise
        return kernel

    async def wait_until_heard(self) -> None:
        """Output is broadcast, and lost until our subscription has arrived; the first message shows that it has."""
        is_heard = False
        while not is_heard:
            # One request at a time, or a slow start would leave a backlog in the template.
            self.client.kernel_info()
            while not await self.client.shell_channel.msg_ready():
                is_heard |= await self.receive() is not None
            await self.client.get_shell_msg()
            is_heard |= await self.receive() is not None

    async def send(self, code: str, metadata: Message) -> str:
        """Returns the ID by which the answers refer to the request."""
        # Replies repeat what has been broadcast.
        while await self.client.shell_channel.msg_ready():
            await self.client.get_shell_msg()
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self.client.shell_channel.send(request)
        return str(request["header"]["msg_id"])

    async def receive(self) -> Message | None:
        try:
            return await self.client.get_iopub_msg(timeout=POLL_SECONDS)
        except queue.Empty:
            code = self.process.returncode
        if code is None:
            return None
        if code == -signal.SIGKILL:
            raise KernelError("the kernel was killed, by a restart or for lack of memory")
        raise KernelError(f"the kernel exited with {code}" if code >= 0 else f"the kernel ended on signal {-code}")

    def signal(self, number: int) -> None:
        """Signals the kernel and the programs that it started, as a terminal would."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


class Context:
    def __init__(self, context_id: str, directory: str):
        self.id = context_id
        self.directory = directory
        self.kernel: Kernel | None = None
        self.is_closed = False
        self.turn = asyncio.Lock()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": "python", "cwd": self.directory}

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

    async def restart(self, preload: bool = False) -> None:
        await self.stop()
        async with self.turn:
            await self.running(preload)

    async def running(self, preload: bool = False) -> Kernel:
        if self.kernel is None and not self.is_closed:
            self.kernel = await Kernel.start(self.directory, preload)
        if self.kernel is None or self.is_closed:
            self.discard()
            raise KernelError("the context was removed")
        return self.kernel

    def discard(self) -> None:
        if self.kernel:
            self.kernel.signal(signal.SIGKILL)
            self.kernel.cleanup.close()
            self.kernel = None

    async def execute(
        self, code: str, sandbox_variables: dict[str, str], variables: dict[str, str], abandoned: asyncio.Event
    ) -> AsyncIterator[Event]:
        """Runs code after that which came before it, and interrupts it once `abandoned` is set."""
        async with self.turn:
            if abandoned.is_set():
                return
            if self.kernel and self.kernel.process.returncode is not None:
                self.discard()
                yield stream("stderr", "The kernel had ended, so this code runs in a new one with no variables.\n")
            try:
                kernel = await self.running()
                request = await kernel.send(code, {"sandbox_variables": sandbox_variables, "variables": variables})
                async for event in answers(kernel, request, abandoned):
                    yield event
            except (KernelError, OSError) as error:
                self.discard()
                yield failure("KernelError", f"{error}; its variables are lost", "")


async def answers(kernel: Kernel, request: str, abandoned: asyncio.Event) -> AsyncIterator[Event]:
    # The kernel ignores an interrupt until it has begun on the request.
    has_begun = is_interrupted = False
    while True:
        if has_begun and abandoned.is_set() and not is_interrupted:
            is_interrupted = True
            kernel.signal(signal.SIGINT)
        message = await kernel.receive()
        if message is None or message["parent_header"].get("msg_id") != request:
            continue
        if message["msg_type"] == "status" and message["content"]["execution_state"] == "idle":
            return
        has_begun |= message["msg_type"] == "execute_input"
        if event := translate(message):
            yield event
        # While messages are waiting, nothing above lets other requests run.
        await asyncio.sleep(0)
