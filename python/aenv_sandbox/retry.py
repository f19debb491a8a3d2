"""When a request is made again, and when the client gives up."""

import asyncio
import random
import time

from .errors import Unavailable
from .transport import Interrupted

FIRST_DELAY = 0.05
LONGEST_DELAY = 2.0
# What the server asks for with a 429.
ROOM_DELAY = 5.0
# One attempt, such as a large transfer, can take longer than the whole wait.
FEWEST_ATTEMPTS = 3


class Backoff:
    """Paces the attempts at one call. It allows `wait` seconds of failures, and `room_wait` of having no room."""

    def __init__(self, wait: float, room_wait: float) -> None:
        self._wait = wait
        self._room_wait = room_wait
        self._full_since: float | None = None
        self.reset()

    def reset(self) -> None:
        """Ends an outage, so that the next one gets the whole wait."""
        self._failing_since: float | None = None
        self._failures = 0
        self._delay = FIRST_DELAY

    async def after(self, error: Interrupted) -> None:
        """Sleeps until the next attempt is due, or raises `Unavailable` if there is to be none."""
        now = time.monotonic()
        if error.status == 429:
            self.reset()
            self._full_since = self._full_since or now
            left = self._full_since + self._room_wait - now
            if left <= 0:
                raise giving_up(error, f"there was no room for {self._room_wait:g} s")
            await asyncio.sleep(min(left, ROOM_DELAY * random.uniform(1, 1.5)))
            return
        self._failing_since = self._failing_since or now
        self._failures += 1
        if now - self._failing_since >= self._wait and self._failures >= FEWEST_ATTEMPTS:
            raise giving_up(error, f"gave up after {self._wait:g} s")
        await self.sleep()

    async def sleep(self) -> None:
        # Hundreds of calls fail at the same instant, and should not all come back at one.
        await asyncio.sleep(self._delay * random.uniform(0.5, 1))
        self._delay = min(2 * self._delay, LONGEST_DELAY)


def giving_up(error: Interrupted, reason: str) -> Unavailable:
    return Unavailable(f"{reason}: {error}", code=error.code, status=error.status)
