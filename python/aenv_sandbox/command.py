"""One command, from its reservation to its result.

Three things make it run exactly once, with all of its input and output:

- Its start carries an ID that the agent has reserved. Sent again, the start attaches to the first one's process. A
  rollback or a reboot ends the reservation, so the agent then refuses the start rather than run the command again.
- Output is numbered by the byte, and each new stream asks for the byte after the last one that arrived.
- Input is numbered likewise, and the agent skips what the process has had.

A result is only ever taken from the event that ends the process, never from the end of a stream.
"""

import asyncio
import base64
import contextlib
import inspect
import math
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal

from . import frames
from .agent import Agent
from .errors import (
    AenvError,
    CannotStart,
    CommandTimeout,
    NotFound,
    OutputLost,
    RequestError,
    ResultUnknown,
    SandboxLost,
)
from .transport import MAX_ERROR_SIZE, Interrupted, Reply, agent_error

Stream = Literal["stdout", "stderr"]
OutputHandler = Callable[[Stream, bytes], Awaitable[None] | None]

STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
STREAM_HEADERS = {"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "20"}
INPUT_CHUNK_SIZE = 512 << 10
# The agent lets a command get 256 KiB ahead of its client, so one that wrote less than this was never held back.
UNHINDERED_OUTPUT = 128 << 10


@dataclass(frozen=True)
class Result:
    # As in a shell: 128 plus the number of a signal, 127 for a missing program, and 126 for one that cannot be run.
    exit_code: int
    stdout: bytes
    stderr: bytes
    # Whether a stream was over `max_output`, so that only its end is here.
    is_truncated: bool = False
    # Whether it failed after the guest's kernel killed one of its processes for lack of memory.
    ran_out_of_memory: bool = False
    # Whether its stream was lost on the way. What cut it may have cut the command's own connections too.
    was_interrupted: bool = False


@dataclass(frozen=True)
class Started:
    pass


@dataclass(frozen=True)
class Output:
    stream: Stream
    data: bytes
    offset: int
    # How many bytes the agent has dropped at this place.
    lost: int


@dataclass(frozen=True)
class Ended:
    exit_code: int
    timed_out: bool = False
    ran_out_of_memory: bool = False


def parse_event(frame: frames.Frame) -> Started | Output | Ended | None:
    """What a frame of a process's stream says, which is None for a keepalive. Raises the error that ends a stream."""
    try:
        if frame.is_end:
            error = frame.message.get("error") or {"code": "unavailable"}
            if error["code"] == "deadline_exceeded":
                return Ended(exit_code=137, timed_out=True)
            raise agent_error(str(error["code"]), str(error.get("message", "the stream ended before the command")))
        event = frame.message["event"]
        if "start" in event:
            return Started()
        if "data" in event:
            data = event["data"]
            stream: Stream = "stdout" if "stdout" in data else "stderr"
            return Output(stream, base64.b64decode(data[stream]), int(data["offset"]), int(data.get("lost", 0)))
        if "end" in event:
            end = event["end"]
            was_signalled = "signal" in end
            # Only these words tell a stream that was attached later why the process was killed.
            reason = str(end.get("error", ""))
            return Ended(
                exit_code=128 + int(end["signal"]) if was_signalled else int(end["exitCode"]),
                timed_out=was_signalled and "ran past its timeout" in reason,
                ran_out_of_memory="out of memory" in reason,
            )
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise frames.nonsense("an event that makes no sense") from None
    return None


class Command:
    def __init__(
        self,
        agent: Agent,
        process: Mapping[str, Any],
        *,
        stdin: bytes,
        timeout: float | None,
        on_output: OutputHandler | None,
        max_output: int | None,
    ) -> None:
        self._agent = agent
        self._stdin = stdin
        self._timeout = timeout
        self._on_output = on_output
        self._max_output = max_output
        # A tag never names another process, as a PID could after a rollback.
        self._selector = {"tag": f"aenv-{uuid.uuid4().hex}"}
        self._start = frames.encode({"process": process, "stdin": bool(stdin), **self._selector})
        self._reservation: dict[str, str] = {}
        self._backoff = agent.api.backoff()

        self._has_started = asyncio.Event()
        self._offset = 0
        self._output = {stream: bytearray() for stream in STREAMS}
        self._is_truncated = False
        # The offset at which a stream was first lost.
        self._interrupted_at: int | None = None
        self._has_all_input = not stdin
        self._was_input_delayed = False
        # Once the agent has refused the stream there is no process, or one that a rollback has put in its place.
        self._is_disowned = False

    async def run(self) -> Result:
        if len(self._start) > frames.MAX_MESSAGE_SIZE:
            raise RequestError("the command and its variables are over 32 MiB; pass data as input or in a file")
        self._reservation = await self._agent.reserve()
        try:
            end = await (self._follow_and_feed() if self._stdin else self._follow())
        except BaseException as error:
            if not self._is_disowned and not isinstance(error, SandboxLost | GeneratorExit):
                await self._agent.api.clean_up(self._kill(), f"stop a command in sandbox {self._agent.sandbox_id}")
            raise
        return self._conclude(end)

    def _conclude(self, end: Ended) -> Result:
        stdout = bytes(self._output["stdout"])
        stderr = bytes(self._output["stderr"])
        was_interrupted = self._interrupted_at is not None
        if not end.timed_out:
            return Result(end.exit_code, stdout, stderr, self._is_truncated, end.ran_out_of_memory, was_interrupted)
        was_output_delayed = (
            self._interrupted_at is not None and self._offset - self._interrupted_at > UNHINDERED_OUTPUT
        )
        if was_output_delayed or self._was_input_delayed:
            raise ResultUnknown("the command ran past its timeout, but a lost connection may have held it up")
        message = f"the command ran past its timeout of {self._timeout} s, and was killed"
        raise CommandTimeout(message, stdout=stdout, stderr=stderr)

    async def _follow_and_feed(self) -> Ended:
        following = asyncio.create_task(self._follow())
        feeding = asyncio.create_task(self._feed())
        try:
            await asyncio.wait([following, feeding], return_when=asyncio.FIRST_COMPLETED)
            if not following.done():
                feeding.result()
            return await following
        finally:
            for task in (following, feeding):
                task.cancel()
                # Whichever failure is not raised here has the same cause as the one that is.
                task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _follow(self) -> Ended:
        """Takes the command's output up to its end, over as many streams as that needs."""
        while True:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    return await self._read_stream(await self._attach(stack))
            except Interrupted as error:
                self._agent.note_interruption()
                if self._interrupted_at is None:
                    self._interrupted_at = self._offset
                self._was_input_delayed |= not self._has_all_input
                # A pause is somebody's decision, and the command loses nothing by it, so it may last any time.
                await self._agent.recover(error, self._backoff, longest_pause=math.inf)

    async def _attach(self, stack: contextlib.AsyncExitStack) -> Reply:
        try:
            return await stack.enter_async_context(self._open_stream())
        except RequestError as error:
            if self._interrupted_at is None:
                raise
            message = f"the command may have run, and cannot be followed: {error}"
            raise ResultUnknown(message, code=error.code, status=error.status) from error

    def _open_stream(self) -> AbstractAsyncContextManager[Reply]:
        if self._has_started.is_set():
            request = frames.encode({"process": self._selector, "offset": self._offset})
            return self._agent.send("POST", "/process.Process/Connect", headers=STREAM_HEADERS, body=request)
        headers = STREAM_HEADERS | self._reservation
        if self._timeout is not None:
            headers["Connect-Timeout-Ms"] = str(math.ceil(self._timeout * 1000))
        return self._agent.send("POST", "/process.Process/Start", headers=headers, body=self._start)

    async def _read_stream(self, reply: Reply) -> Ended:
        decoder = frames.Decoder()
        while True:
            frame = await _next_frame(reply, decoder)
            try:
                event = parse_event(frame)
            except RequestError as error:
                self._is_disowned = True
                raise self._explain(error) from None
            if isinstance(event, Started):
                self._has_started.set()
                self._backoff.reset()
            elif isinstance(event, Output):
                await self._take(event)
            elif isinstance(event, Ended):
                # Reading to the end frees the connection for the next call. A failure costs only the connection.
                with contextlib.suppress(Interrupted):
                    await reply.read(MAX_ERROR_SIZE)
                return event

    def _explain(self, refusal: RequestError) -> AenvError:
        """Tells the refusal of a bad request from that of a command which may have run."""
        is_forgotten = refusal.code == "not_found" and refusal.errno is None
        is_spent = refusal.code == "failed_precondition" and self._interrupted_at is not None
        if self._has_started.is_set() or is_forgotten or is_spent:
            message = f"sandbox {self._agent.sandbox_id} has lost track of the command, which may have run: {refusal}"
            return ResultUnknown(message, code=refusal.code)
        if isinstance(refusal, CannotStart):
            return refusal
        return CannotStart(str(refusal), code=refusal.code, status=refusal.status)

    async def _take(self, output: Output) -> None:
        if output.lost or output.offset != self._offset:
            raise OutputLost(f"the command's output from byte {self._offset} on was lost with the connection")
        self._offset += len(output.data)
        kept = self._output[output.stream]
        kept += output.data
        if self._max_output is not None and len(kept) > self._max_output:
            del kept[: len(kept) - self._max_output]
            self._is_truncated = True
        if self._on_output:
            handling = self._on_output(output.stream, output.data)
            if inspect.isawaitable(handling):
                await handling

    async def _feed(self) -> None:
        await self._has_started.wait()
        try:
            for offset in range(0, len(self._stdin), INPUT_CHUNK_SIZE):
                chunk = base64.b64encode(self._stdin[offset : offset + INPUT_CHUNK_SIZE]).decode()
                await self._insist("SendInput", {"input": {"stdin": chunk}, "offset": offset})
            await self._insist("CloseStdin", {})
        except RequestError as error:
            # With these it has ended or closed its input, as it is free to.
            if error.code not in ("not_found", "failed_precondition"):
                raise ResultUnknown(f"some of the command's input may not have arrived: {error}") from error
        self._has_all_input = True

    async def _insist(self, method: str, message: Mapping[str, object]) -> None:
        """Repeats a call without a limit. The stream of output meets the same outages, and decides when to give up."""
        backoff = self._agent.api.backoff()
        while True:
            try:
                return await self._agent.call(method, {"process": self._selector, **message})
            except Interrupted as error:
                # Silence only means that the command is not reading.
                self._was_input_delayed |= not isinstance(error.__cause__, TimeoutError)
                await backoff.sleep()

    async def _kill(self) -> None:
        with contextlib.suppress(NotFound, SandboxLost):
            if not self._has_started.is_set():
                await self._agent.repeat(self._spend_reservation)
            signal = {"process": self._selector, "signal": "SIGNAL_SIGKILL"}
            await self._agent.repeat(lambda: self._agent.call("SendSignal", signal))

    async def _spend_reservation(self) -> None:
        """Uses the command's ID for one that does nothing, so that a start which is still on its way is refused."""
        request = frames.encode({"process": {"cmd": "true"}, "stdin": False})
        headers = STREAM_HEADERS | self._reservation
        async with self._agent.send("POST", "/process.Process/Start", headers=headers, body=request) as reply:
            await _next_frame(reply, frames.Decoder())


async def _next_frame(reply: Reply, decoder: frames.Decoder) -> frames.Frame:
    while (frame := decoder.next_frame()) is None:
        chunk = await reply.next_chunk()
        if not chunk:
            raise Interrupted("the stream ended before the command")
        decoder.push(chunk)
    return frame
