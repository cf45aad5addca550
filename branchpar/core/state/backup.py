"""Undo what some calls do to Python state."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from .reads import Reads, UsersCode
from .snapshot import changed_keys
from .tables import Entries, Table
from .walker import MOST_ITEMS_ONCE, Place, Walk

_NOWHERE = Place(None, "")


class Backup:
    """Copies all that some objects lead to, and puts back the part that the watched code uses.

    The rest may belong to another thread, as a data loader's queue does.

    Args:
        whole: The classes of whose objects every attribute is put back.

    Attributes:
        is_whole: Whether it has met no iterator, whose use could not be undone.
    """

    def __init__(self, whole: tuple[type, ...] = ()) -> None:
        self._reads = Reads(whole)
        self.is_whole = True
        self._roots: list[tuple[Any, Place]] = []
        self._copied: dict[int, Any] = {}
        self._saved: dict[Hashable, tuple[Table, dict[Any, Any]]] = {}

    def add(self, roots: Iterable[Any]) -> None:
        self._roots += (placed := [(root, _NOWHERE) for root in roots])
        self._copy(placed, Reads((object,)))

    def watching(self) -> AbstractContextManager[None]:
        """Watch the code inside, and copy each function's globals just before it first runs."""
        return self._reads.watching(before_first_run=self._copy_globals)

    def _copy_globals(self, function: UsersCode) -> None:
        reads = Reads((object,))
        reads.users_code[function.code, id(function.scope)] = function
        reads.loose_names.update(function.code.co_names)  # Of Python modules, only these count.
        self._copy([], reads)

    def _copy(self, roots: list[tuple[Any, Place]], reads: Reads) -> None:
        walk = Walk(roots, reads, MOST_ITEMS_ONCE, skipped=self._copied)
        self._copied |= walk.objects
        self.is_whole &= not walk.iterators
        for table, *_ in (*walk.state, *walk.weights):
            if table.key not in self._saved:
                whole = Entries(table.owner) if isinstance(table, Entries) else table
                self._saved[table.key] = table, whole.read()

    def has_changed(self) -> bool:
        return any(self._changes(set()))

    def _changes(self, passed: set[Hashable]) -> Iterator[tuple[Table, dict[Any, Any]]]:
        walk = Walk(self._roots, self._reads, MOST_ITEMS_ONCE)
        for table, *_ in (*walk.state, *walk.weights):
            if table.key in self._saved and table.part not in passed:
                passed.add(table.part)
                saved = {k: v for k, v in self._saved[table.key][1].items() if table.covers(k)}
                if changed_keys(table, saved):
                    yield table, saved

    def restore(self) -> None:
        """Put it all back. An object that returns to its place may lead to further changes."""
        passed: set[Hashable] = set()
        while changes := list(self._changes(passed)):
            for table, saved in changes:
                table.restore(saved)
