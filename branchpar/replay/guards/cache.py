"""Cache the guards for the few states that modules keep returning to, such as train and eval."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from ...core.reasons import Cause, FallbackReason
from ...core.state.reads import Reads
from .guards import Guards

_MOST_KEPT = 4  # Enough for training and evaluation, each with a part frozen or not.
_MOST_CHANGES = 3  # The first calls may fill caches and create state.
MOST_MISSES = 8


class GuardsCache:
    """Finds cached guards that hold, or builds new ones. It detects code that alters its state.

    Args:
        drop: Removes what its owner knows under the keys that a function picks. Each key begins
            with its guards, and goes when they do.
        retry: When something changes on every call, only every so many calls build guards.

    Attributes:
        kept: The most recently used comes first.
        misses: How many calls in a row have found none.
        reads: What the watched calls have used, for all guards that are built.
        restless: Names the state that keeps changing, while few calls or none build guards.
    """

    def __init__(self, drop: Callable[[Callable[[Any], bool]], Any], retry: int) -> None:
        self.kept: list[Guards] = []
        self.misses = 0
        self._drop, self._retry = drop, retry
        self._self_changes = 0
        self._steady: WeakSet[Guards] = WeakSet()  # Those that their latest call has left holding.
        self._hooks: list[tuple[dict[int, Any], int]] = []
        self.reads = Reads()
        self.restless: FallbackReason | None = None

    def has_writing_hooks(self) -> bool:
        """Tell whether the hooks suspected of changing guarded state are all still registered."""
        if self._hooks and not all(key in table for table, key in self._hooks):
            self._hooks, self.restless = [], None
        return bool(self._hooks)

    def _holding(self) -> Guards | None:
        for position, guards in enumerate(self.kept):
            if guards.holds():
                if position:
                    self.kept.insert(0, self.kept.pop(position))
                return guards
        return None

    def find(self, build: Callable[[], Guards]) -> Guards | None:
        """Return guards that hold now, or None while the state changes too often to build any."""
        if self.has_writing_hooks():
            return None
        # No variable here may hold old guards: `build` lets go of them, to free replaced modules.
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
        self.keep_only([build().seal(), *self.kept[: _MOST_KEPT - 1]])
        return self.kept[0]

    def drop_obsolete(self) -> None:
        self.keep_only([guards for guards in self.kept if not guards.is_obsolete()])

    def keep_only(self, kept: list[Guards]) -> None:
        """Keep only these guards, and drop the cache entries of all others."""
        self.kept = kept
        self._drop(lambda key: key[0] not in kept)

    def changed_itself(
        self, guards: Guards, stop: Callable[[FallbackReason], None], *, fatal: bool = False
    ) -> bool:
        """Tell whether a call changed guarded state. Call ``stop`` if that keeps happening."""
        holds = guards.holds()
        self._self_changes = 0 if holds else self._self_changes + 1
        (self._steady.add if holds else self._steady.discard)(guards)
        keeps_changing = self._self_changes >= _MOST_CHANGES and not guards.fallback_reasons
        if keeps_changing or (fatal and not holds):
            if hooks := guards.hooks():  # One that collects something may soon be removed.
                self._hooks, self.restless = hooks, guards.change()._replace(lasting=False)
                self._self_changes = self.misses = 0
            else:
                stop(guards.change())
        return not holds
