"""Back up Python state before some calls, and undo their changes to it afterwards."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from .reads import Reads, UsersCode
from .snapshot import changed_keys
from .tables import Entries, Table
from .walker import MOST_ITEMS_ONCE, Place, Walk

_NOWHERE = Place(None, "")


class Backup:
    """Saves the Python state reachable from some objects, and restores what watched code used.

    The rest may belong to another thread, as a data loader's queue does.

    Args:
        whole: Classes whose instances have all their attributes restored, used or not.

    Attributes:
        is_whole: False once an iterator has been found, since its use cannot be undone.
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

    def assume(self, reads: Reads, reached: list[Any]) -> None:
        """Save these objects and these functions' globals, for code that will run unwatched."""
        self._copy([], reads)
        self._reads.update(reads)
        self.add(reached)

    def watching(self) -> AbstractContextManager[None]:
        """Record what the block's code uses, and save each function's globals before it runs."""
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
        """Undo all changes, in several passes, since a restored object may have changed too."""
        passed: set[Hashable] = set()
        while changes := list(self._changes(passed)):
            for table, saved in changes:
                table.restore(saved)
