"""Keeps a trial that the platform has failed from being counted.

Harbor decides by the name of the first exception that it records, and counts the reward after a name that it does not
know. Its agents catch and wrap exceptions, and it ignores those that come while it collects artifacts, so raising once
is not enough. The first fault therefore stays with the trial: all later calls raise it again, also those that start a
separate verifier, and so no verifier can produce a reward.
"""

from typing import NoReturn
from uuid import UUID
from weakref import WeakValueDictionary

from ..errors import AenvError


class RuntimeRequestError(Exception):
    """The platform failed. After an exception of this name, Harbor neither grades a trial nor counts it."""


class SandboxLikelyOutOfMemoryError(Exception):
    """The guest's kernel crashed for lack of memory. Harbor treats this name likewise."""


class Faults:
    """The first failure of the platform in any of a trial's environments."""

    def __init__(self) -> None:
        self._first: AenvError | None = None

    def note(self, error: AenvError) -> None:
        self._first = self._first or error

    def fail(self, error: AenvError) -> NoReturn:
        first = self._first = self._first or error
        kind = SandboxLikelyOutOfMemoryError if first.code == "sandbox_out_of_memory" else RuntimeRequestError
        raise kind(f"aenv failed this trial ({cause_of(first)}): {first}") from first

    def check(self) -> None:
        if self._first:
            self.fail(self._first)


def cause_of(error: AenvError) -> str:
    return error.code or type(error).__name__


_by_trial: WeakValueDictionary[UUID, Faults] = WeakValueDictionary()


def faults_of(trial_id: UUID | None) -> Faults:
    """The same object for each environment of a trial, for as long as one of them holds it."""
    return Faults() if trial_id is None else _by_trial.setdefault(trial_id, Faults())
