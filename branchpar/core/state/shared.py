"""Find out whether tasks share Python state that would make it wrong to run them on threads."""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from .. import internals
from .reads import Reads
from .snapshot import changed_keys
from .tables import Probe, Table, is_generator, is_iterator
from .walker import MOST_ITEMS_ONCE, Found, Place, Walk, name_of


class SharedState:
    """Detects changes to Python state that several threads would share, in a one-thread call.

    Args:
        groups: For each thread, the modules, functions and arguments of its tasks, and what
            their code used on an earlier call.

    Attributes:
        conflict: Why the tasks must stay on one thread, in words, or None.
    """

    def __init__(self, groups: Sequence[tuple[list[Any], Reads]]) -> None:
        walks = [
            Walk([(root, Place(None, name_of(root))) for root in roots], reads, MOST_ITEMS_ONCE)
            for roots, reads in groups
        ]
        self.conflict: str | None = None
        # By the key of a table, the parts of it that each thread reaches.
        self._parts: dict[Hashable, dict[int, list[Table]]] = defaultdict(dict)
        tables, reachers = list[Found](), Counter(key for walk in walks for key in walk.objects)
        for thread, walk in enumerate(walks):
            for located in (*walk.state, *walk.weights, *_writes_to_tensors(walk)):
                self._parts[located.table.key].setdefault(thread, []).append(located.table)
                tables.append(located)
            for value, _ in walk.objects.values():
                is_sequence = is_generator(value) or is_iterator(value)
                if is_sequence and reachers[id(value)] > 1:
                    self.conflict = f"they draw from one {type(value).__name__}"
                elif thread and isinstance(value, threading.local) and vars(value):
                    self.conflict = "they can read a threading.local"
        shared = [located for located in tables if len(self._parts[located.table.key]) > 1]
        # Each thread has a context variable's value for itself.
        self._watched = [
            (f, f.table.read()) for f in shared if type(f.table.owner) is not ContextVar
        ]

    def look(self) -> None:
        for located, saved in () if self.conflict else self._watched:
            threads = self._parts[located.table.key].values()
            for key in changed_keys(located.table, saved):
                if sum(any(table.covers(key) for table in tables) for tables in threads) > 1:
                    name = located.changed_place(key, saved).path
                    self.conflict = f"they share {name}, which changes during a call"
                    return


def _writes_to_tensors(walk: Walk) -> list[Found]:
    return [
        Found(Probe(value, internals.version, is_copy=True), place)
        for value, place in walk.objects.values()
        if isinstance(value, Tensor) and not value.is_inference()
    ]
