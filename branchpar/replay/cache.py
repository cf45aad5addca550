"""Decide, call by call, whether to run plainly, observe, record or replay."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..trace import Obstacle, Trace

MOST_RECORDINGS = 8
_MOST_CANDIDATES = 32
_OBSERVED_CALLS = 2
_IDLE_CALLS = 64  # How long a recording must have gone unused before another takes its place.

# An observed or recorded call costs several plain ones. They are paid from a budget that other
# calls refill, so that ever-changing shapes end up at the speed of the plain loop.
_BUDGET = float(MOST_RECORDINGS * (_OBSERVED_CALLS + 1))
_EARNED_BY_REPLAY = 1 / 10
_EARNED_BY_PLAIN_CALL = 1 / 200


class Action(enum.Enum):
    PLAIN = enum.auto()
    OBSERVE = enum.auto()
    RECORD = enum.auto()
    REPLAY = enum.auto()


@dataclass
class Entry:
    """What is known about one kind of call."""

    calls: int = 0
    last_call: int = 0
    observations: int = 0
    last_check: int = 0
    writes_inputs: bool = False
    draws: Any = None  # The generators' states before and after the latest observed call.
    trace: Trace | None = None
    recording: Any = None
    obstacles: tuple[Obstacle, ...] = ()


def _checks_until(call: int) -> int:
    """Count how many of the calls 16, 256, 4096 and so on have come."""
    return (call.bit_length() - 1) // 4


def is_checked(call: int) -> bool:
    return call > 1 and _checks_until(call) > _checks_until(call - 1)


class Cache:
    """A bounded set of recordings, and of the kinds of call that may become one."""

    def __init__(self) -> None:
        self.calls = 0
        self.recorded: dict[Hashable, Entry] = {}
        self._candidates: dict[Hashable, Entry] = {}
        self._budget = _BUDGET

    def decide(self, key: Hashable) -> tuple[Entry, Action]:
        self.calls += 1
        entry = self.recorded.get(key)
        if entry is not None:
            previous, entry.last_call = entry.last_call, self.calls
            entry.calls += 1
            # Checks follow the owner's calls, and the recording's own if it came much later.
            is_due = _checks_until(self.calls) > _checks_until(previous) or (
                _checks_until(entry.calls) > _checks_until(entry.calls - 1)
                and self.calls - entry.last_check > 8
            )
            if is_due:
                entry.last_check = self.calls
                return entry, Action.OBSERVE
            self.earn(_EARNED_BY_REPLAY)
            return entry, Action.REPLAY

        entry = self._candidates[key] = self._candidates.pop(key, Entry())
        if len(self._candidates) > _MOST_CANDIDATES:
            del self._candidates[next(iter(self._candidates))]
        entry.calls += 1
        entry.last_call = self.calls
        # A first call is plain: it may set things up, and its like may never come again.
        if entry.calls == 1 or entry.obstacles or self._budget < 1 or not self._has_room():
            self.earn(_EARNED_BY_PLAIN_CALL)
            return entry, Action.PLAIN
        self._budget -= 1
        return entry, Action.RECORD if entry.observations >= _OBSERVED_CALLS else Action.OBSERVE

    def earn(self, calls: float) -> None:
        self._budget = min(_BUDGET, self._budget + calls)

    def _least_recent(self) -> Hashable:
        return min(self.recorded, key=lambda key: self.recorded[key].last_call)

    def _has_room(self) -> bool:
        return (
            len(self.recorded) < MOST_RECORDINGS
            or self.calls - self.recorded[self._least_recent()].last_call >= _IDLE_CALLS
        )

    def keep(self, key: Hashable, recording: Any) -> None:
        if len(self.recorded) >= MOST_RECORDINGS:
            del self.recorded[self._least_recent()]
        self.recorded[key] = self._candidates.pop(key)
        self.recorded[key].recording = recording

    def block(self, key: Hashable, obstacles: list[Obstacle]) -> None:
        """Run this kind of call plainly from now on."""
        self.recorded.pop(key, None)
        self._candidates[key] = Entry(calls=1, obstacles=tuple(obstacles))

    def forget(self, unwanted: Callable[[Any], bool]) -> None:
        for table in (self.recorded, self._candidates):
            for key in list(filter(unwanted, table)):
                del table[key]
