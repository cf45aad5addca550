"""The few states of some modules that calls keep coming back to."""

from collections.abc import Callable
from weakref import WeakSet

from ...core.reasons import Cause, FallbackReason
from ...core.state.reads import Reads
from .guards import Guards

_MOST_KEPT = 4  # Enough for training and evaluation, each with a part frozen or not.
_MOST_CHANGES = 3  # The first calls may fill caches and create state.
MOST_MISSES = 8


class GuardsCache:
    """Finds the guards that hold, or builds new ones.

    Args:
        retry: When something changes on every call, only every so many calls build guards.

    Attributes:
        kept: The most recently used comes first.
        misses: How many calls in a row have found none.
        reads: What the watched calls have used, for all guards that are built.
        restless: Names what changes, once so many calls have missed that few still build guards.
    """

    def __init__(self, retry: int) -> None:
        self.kept: list[Guards] = []
        self.misses = 0
        self._retry = retry
        self._self_changes = 0
        self._steady: WeakSet[Guards] = WeakSet()  # Those that their latest call has left holding.
        self.reads = Reads()
        self.restless: FallbackReason | None = None

    def _holding(self) -> Guards | None:
        for position, guards in enumerate(self.kept):
            if guards.holds():
                if position:
                    self.kept.insert(0, self.kept.pop(position))
                return guards
        return None

    def find(self, take: Callable[[], Guards]) -> Guards | None:
        if (guards := self._holding()) is not None:
            self.misses, self.restless = 0, None
            if self._self_changes and guards in self._steady:
                self._self_changes = 0
            return guards
        self.misses += 1
        if self.misses == MOST_MISSES + 1 and self.kept:
            self.restless = Cause.RESTLESS(self.kept[0].changed_place().path, general=True)
        if self.misses > MOST_MISSES and self.misses % self._retry:
            return None
        self.drop_obsolete()
        self.kept = [take().seal(), *self.kept[: _MOST_KEPT - 1]]
        return self.kept[0]

    def drop_obsolete(self) -> None:
        self.kept = [guards for guards in self.kept if not guards.is_obsolete()]

    def survived(self, guards: Guards) -> bool:
        """After a call, tell whether it left the modules as they were."""
        holds = guards.holds()
        self._self_changes = 0 if holds else self._self_changes + 1
        (self._steady.add if holds else self._steady.discard)(guards)
        return holds

    @property
    def keep_changing(self) -> bool:
        return self._self_changes >= _MOST_CHANGES
