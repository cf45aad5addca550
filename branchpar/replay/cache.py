"""Decide for each call whether to run it eagerly, observe it, record it or replay it."""

import enum
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from ..core.cache import BoundedCache
from ..core.dispatch.ops import HostWait
from ..core.reasons import FallbackReason
from .static.session import FusionSession
from .trace.signature import Read, Trace

_Recording = TypeVar("_Recording")

MOST_RECORDINGS = 32
FEW_KINDS = 8
_USUAL_KINDS = 5  # Training and evaluation, a short last batch for each, and the very first call.
_MOST_CANDIDATES = 128
_MOST_THREADS = 8
OBSERVED_CALLS = 2
_RECENT_CALLS = 64
# For each recording that fits, how many calls one must go unused before another takes its place.
_IDLE_CALLS = 8

# An observed or recorded call costs several plain ones. They are paid from a budget that other
# calls refill, so that ever-changing shapes end up at the speed of the plain loop.
_BUDGET = float(FEW_KINDS * (OBSERVED_CALLS + 1))
_EARNED_BY_REPLAY = 1 / 10
_EARNED_BY_PLAIN_CALL = 1 / 200
# Among many kinds of call, only one that has come this often is recorded. It may overdraw.
_OFTEN = 8
_OVERDRAFT = float(MOST_RECORDINGS * (OBSERVED_CALLS + 1))

# A replay adds one to a kind's credit, up to a limit. Each guard miss takes some away.
_FIRST_CREDIT = 6
_MOST_CREDIT = 24


class Action(enum.Enum):
    """What to do with a call: run it eagerly, observe it, record it or replay it."""

    PLAIN = enum.auto()
    OBSERVE = enum.auto()
    RECORD = enum.auto()
    REPLAY = enum.auto()


class WarmUpPolicy(NamedTuple):
    """How many eager calls, first unobserved and then observed, precede a recording.

    Attributes:
        is_cheap: Whether recording costs so little that any replay refills the budget, and the
            least recently used recording always makes room.
    """

    plain: int = 1  # A first call may set things up, and its kind may never come again.
    observed: int = OBSERVED_CALLS
    is_cheap: bool = False


@dataclass
class Entry(Generic[_Recording]):
    """The cache's state for one kind of call: its counts, trace, recording and fallbacks.

    Attributes:
        is_proven: Whether a call has been seen to leave all state that its code uses unchanged.
        has_pretended: Whether an eager call since the last capture has taken a capture's path.
        shows_capture: Whether a capture has failed that was hidden from the code.
        threads: Some of the threads that have made such a call eagerly.
    """

    calls: int = 0
    first_call: int = 0
    last_call: int = 0
    observations: int = 0
    is_proven: bool = False
    has_pretended: bool = False
    shows_capture: bool = False
    writes_inputs: bool = False
    trace: Trace | None = None
    recording: _Recording | None = None
    fallback_reasons: tuple[FallbackReason, ...] = ()
    credit: int = _FIRST_CREDIT
    fusion: FusionSession = field(default_factory=FusionSession)
    threads: set[threading.Thread] = field(default_factory=set)

    def is_new_thread(self) -> bool:
        """Note the calling thread, and tell whether it may lack its cuBLAS and cuDNN handles.

        After many threads, a new one takes over the handles of those that have ended.
        """
        count = len(self.threads)
        if count < _MOST_THREADS:
            self.threads.add(threading.current_thread())
        return len(self.threads) > count

    def count_hit(self) -> None:
        self.credit = min(_MOST_CREDIT, self.credit + 1)

    def count_miss(self, read: Read, *, is_new: bool) -> bool:
        """Count a replay that took an unrecorded path, and tell whether replays still pay."""
        # A size has many values, so a new one may never come back.
        self.credit -= 3 if is_new and read.wait is HostWait.SIZE else 1
        return self.credit > 0


class RecordingCache(Generic[_Recording]):
    """Keeps a bounded number of recordings, and decides which kinds of call are worth one.

    Attributes:
        takes_many: Whether a replay saves enough to make many kinds of call worth recording. None
            until a call has been observed.
        is_closed: Whether the user wants no further recordings.
    """

    def __init__(self, most: int = MOST_RECORDINGS, policy: WarmUpPolicy | None = None) -> None:
        self.calls, self._policy = 0, policy or WarmUpPolicy()
        self.takes_many: bool | None = True
        self.is_closed = False
        self._recent: deque[int] = deque(maxlen=_RECENT_CALLS)
        self.recorded: BoundedCache[Entry[_Recording]] = BoundedCache(most)
        self._candidates: BoundedCache[Entry[_Recording]] = BoundedCache(_MOST_CANDIDATES)
        self._budget = _BUDGET

    def decide(self, key: Hashable) -> tuple[Entry[_Recording], Action]:
        """Count a call of the kind ``key``, and return that kind's entry and the next action."""
        self.calls += 1
        entry = self.recorded.use(key)
        if entry is not None:
            entry.last_call = self.calls
            entry.calls += 1
            self._recent.append(entry.first_call)
            self.earn(_BUDGET if self._policy.is_cheap else _EARNED_BY_REPLAY)
            return entry, Action.REPLAY

        entry = self._candidates.get_or_make(key, lambda: Entry(first_call=self.calls))
        entry.calls += 1
        entry.last_call = self.calls
        self._recent.append(entry.first_call)
        is_sizing = self.takes_many is None and self.sees_many_kinds
        is_early = entry.calls <= self._policy.plain and not is_sizing
        if is_early or entry.fallback_reasons or self.is_closed or not self._may_watch(entry):
            self.earn(_EARNED_BY_PLAIN_CALL)
            return entry, Action.PLAIN
        self._budget -= 1
        is_known = entry.observations >= self._policy.observed
        return entry, Action.RECORD if is_known else Action.OBSERVE

    def count_repeats(self, entry: Entry[_Recording], count: int) -> None:
        """Add ``count`` further replays to the call counts of the cache and the entry."""
        self.calls += count
        entry.calls += count

    @property
    def sees_many_kinds(self) -> bool:
        return len(set(self._recent)) > FEW_KINDS

    @property
    def has_varied_shapes(self) -> bool:
        """Whether recent calls had more kinds than a usual training loop. This shows early."""
        return len(set(self._recent)) > _USUAL_KINDS

    def _may_watch(self, entry: Entry[_Recording]) -> bool:
        if self._policy.is_cheap:
            return self._budget >= 1
        if not self.sees_many_kinds:
            return self._budget >= 1 and self._has_room()
        if self.takes_many is None:
            return self._budget >= 1
        if not self.takes_many or (entry.calls < _OFTEN and not entry.observations):
            return False
        # What kept the first kinds from being recorded is likely to keep the others too.
        is_blocked = any(other.fallback_reasons for other in self._candidates.values())
        is_hopeful = self.recorded or not is_blocked
        return bool(is_hopeful) and self._budget >= 1 - _OVERDRAFT and self._has_room()

    def forget_variety(self) -> None:
        self._recent.clear()

    def spend(self) -> bool:
        """Charge one more recorded call to the budget, and tell whether that was allowed."""
        is_affordable = self._budget >= 1 and not self.is_closed
        self._budget -= is_affordable
        return is_affordable

    def earn(self, calls: float) -> None:
        self._budget = min(_BUDGET, self._budget + calls)

    def _has_room(self) -> bool:
        limit = self.recorded.limit
        if len(self.recorded) < limit:
            return True
        return self.calls - next(iter(self.recorded.values())).last_call >= _IDLE_CALLS * limit

    def keep(self, key: Hashable, recording: _Recording) -> None:
        entry = self._candidates.pop(key)
        entry.recording = recording
        self.recorded.put(key, entry)

    def block(self, key: Hashable, fallback_reasons: list[FallbackReason]) -> None:
        """Drop this kind of call's recording, and run such calls eagerly from now on."""
        self.recorded.pop(key, None)
        reasons = tuple(fallback_reasons)
        self._candidates.put(key, Entry(calls=1, first_call=self.calls, fallback_reasons=reasons))

    def forget(self, unwanted: Callable[[Any], bool]) -> None:
        dropped = self.recorded.drop(unwanted) + self._candidates.drop(unwanted)
        gone = {entry.first_call for entry in dropped}
        self._recent = deque((n for n in self._recent if n not in gone), _RECENT_CALLS)
