"""Keep a recording for each path that a kind of call often takes through its ``if``s on tensors."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, Protocol, Self

from torch import Tensor

from ..core.each import Call
from .graphs.host import GuardMiss
from .trace.signature import Read, Trace

_MOST_PATHS = 4
# Another path is recorded once it has been taken this often, and by this share of the calls.
_FEWEST_MISSES = 3
_SMALLEST_SHARE = 1 / 16
_MOST_COUNTED = 64
_MOST_TRIES = 4


class Outdated(Exception):
    """Raised when a recording can no longer be used, but a new capture may work."""


class Replayable(Protocol):
    """One captured path of a call: a module's forward, or a whole step."""

    trace: Trace

    def is_ready(self) -> bool:
        """Tell whether a replay is possible now. May raise ``Outdated`` or ``Unreplayable``."""

    def check_against(self, held: Self) -> None:
        """Have this capture's only run checked against ``held`` in what traces omit: backward."""

    def __call__(self, call: Call, tensors: list[Tensor]) -> Any:
        """Replay the call. It may raise ``GuardMiss``, except the first time."""


class NoPath(Exception):
    """Raised when no recording matches the call's path. The call has had no effect then.

    Attributes:
        read: The guard that missed. None if the recordings were busy.
        is_new: Whether no earlier call has missed in the same way.
        is_common: Whether this path has come often enough to be recorded too.
    """

    def __init__(self, read: Read | None, is_new: bool, is_common: bool) -> None:
        super().__init__(read, is_new, is_common)
        self.read, self.is_new, self.is_common = read, is_new, is_common


def _outcomes(trace: Trace, count: int) -> tuple[Hashable, ...]:
    return tuple(read.outcome for read in trace.reads[:count])


class Paths:
    """Holds one kind of call's recordings, one for each path, and tries the most used first.

    Attributes:
        recordings: Those that two calls have agreed on. Only they are replayed.
        candidates: Those that wait for a second capture of the same path.
    """

    def __init__(self) -> None:
        self.recordings: list[Replayable] = []
        self.candidates: list[Replayable] = []
        self._calls = 0
        self._misses: Counter[Hashable] = Counter()
        self._tries: Counter[Hashable] = Counter()

    def propose(self, recording: Replayable) -> None:
        self.candidates = [*self.candidates[1 - _MOST_PATHS :], recording]

    def confirm(self, recording: Replayable) -> None:
        self.candidates = [other for other in self.candidates if other is not recording]
        if len(self.recordings) < _MOST_PATHS:
            self.recordings.append(recording)

    def replay(self, call: Call, tensors: list[Tensor]) -> Any:
        self._calls += 1
        read: Read | None = None
        path: tuple[Hashable, ...] = ()  # The outcomes up to the latest miss.
        for recording in self.recordings[:]:
            if path and _leaves_path(recording.trace, path):
                continue
            try:
                if not recording.is_ready():
                    continue
                result = recording(call, tensors)
            except Outdated:
                self.recordings.remove(recording)
                if not self.recordings:
                    raise
            except GuardMiss as miss:
                if miss.read is not None:
                    read = recording.trace.reads[miss.read]
                    path = (*_outcomes(recording.trace, miss.read), miss.outcome)
            else:
                if position := self.recordings.index(recording):
                    self.recordings.insert(position - 1, self.recordings.pop(position))
                return result
        if len(self._misses) >= _MOST_COUNTED:
            self._misses, self._tries = Counter(), Counter()
        self._misses[path] += 1
        is_common = self._misses[path] >= max(_FEWEST_MISSES, _SMALLEST_SHARE * self._calls)
        self._tries[path] += is_common
        may_record = self._tries[path] <= _MOST_TRIES and len(self.recordings) < _MOST_PATHS
        raise NoPath(read, self._misses[path] == 1, is_common and may_record)


def _leaves_path(trace: Trace, path: tuple[Hashable, ...]) -> bool:
    """Tell whether a recording contradicts ``path``, the values that this call has read so far."""
    recorded = _outcomes(trace, len(path))
    return recorded[:-1] == path[:-1] and recorded != path
