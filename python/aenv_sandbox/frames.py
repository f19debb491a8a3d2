"""The framing of Connect RPC's streams: a flag, a length and a JSON message."""

import json
import struct
from dataclasses import dataclass
from typing import Any

from .errors import PlatformError

MAX_MESSAGE_SIZE = 32 << 20
END_FLAG = 2
HEADER = struct.Struct(">BI")


@dataclass(frozen=True)
class Frame:
    message: dict[str, Any]
    # The last frame of a stream has the call's outcome.
    is_end: bool


def encode(message: object) -> bytes:
    content = json.dumps(message).encode()
    return HEADER.pack(0, len(content)) + content


def nonsense(what: str) -> PlatformError:
    return PlatformError(f"the sandbox's agent sent {what}; check that the URL names an aenv server")


class Decoder:
    """Cuts a byte stream into frames, however it was split on the way."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def push(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> Frame | None:
        """Takes the next frame, or gives None until more bytes are pushed."""
        if len(self._buffer) < HEADER.size:
            return None
        flag, length = HEADER.unpack_from(self._buffer)
        if flag not in (0, END_FLAG) or length > MAX_MESSAGE_SIZE:
            raise nonsense("something other than a frame")
        end = HEADER.size + length
        if len(self._buffer) < end:
            return None
        try:
            message = json.loads(self._buffer[HEADER.size : end])
        except (ValueError, RecursionError):
            raise nonsense("a frame that is not JSON") from None
        if not isinstance(message, dict):
            raise nonsense("a frame that is not a message")
        del self._buffer[:end]
        return Frame(message, is_end=flag == END_FLAG)
