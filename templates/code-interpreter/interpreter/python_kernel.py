"""Python's kernel: a process of kernel.py, and Jupyter's sockets to it."""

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
from kernels import POLL_SECONDS, Cell, Kernel, KernelError
from outputs import Event, Message, translate


class PythonKernel(Kernel):
    def __init__(self, process: asyncio.subprocess.Process, connection_file: str, cleanup: contextlib.ExitStack):
        super().__init__(process, cleanup)
        self.client = AsyncKernelClient(connection_file=connection_file)
        self.client.load_connection_file()
        # With a limit, the kernel would drop output while a client reads slowly.
        self.client.context.setsockopt(zmq.RCVHWM, 0)
        self.client.start_channels(stdin=False, hb=False, control=False)
        cleanup.callback(self.client.context.destroy, linger=0)

    @classmethod
    async def start(cls, directory: str, preload: bool = False) -> "PythonKernel":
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
            self.check_alive()
            return None

    async def run(self, cell: Cell) -> AsyncIterator[Event]:
        request = await self.send(cell.code, {"sandbox_variables": cell.sandbox_variables, "variables": cell.variables})
        # The kernel ignores an interrupt until it has begun on the request.
        has_begun = is_interrupted = False
        while True:
            if has_begun and cell.abandoned.is_set() and not is_interrupted:
                is_interrupted = True
                self.signal(signal.SIGINT)
            message = await self.receive()
            if message is None or message["parent_header"].get("msg_id") != request:
                continue
            if message["msg_type"] == "status" and message["content"]["execution_state"] == "idle":
                return
            has_begun |= message["msg_type"] == "execute_input"
            if event := translate(message):
                yield event
            # While messages are waiting, nothing above lets other requests run.
            await asyncio.sleep(0)
