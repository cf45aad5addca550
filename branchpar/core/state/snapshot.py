"""Check, in microseconds, whether Python state has changed since a snapshot."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from itertools import chain, repeat
from operator import is_
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
import torch

from .. import internals
from .kinds import MISSING
from .tables import Entries, Probe, Table
from .walker import Found, Place

_BY_EQUALITY = int, str, bytes, range, torch.device, MethodType, BuiltinMethodType
_BY_TEXT = float, complex, np.generic  # NaN equals itself, and -0.0 differs from 0.0.

_Saved = tuple[Found, dict[Any, Any]]


def is_same(first: Any, second: Any) -> bool:
    """Tell whether two values are the same object, or equal values of one immutable type."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    if isinstance(first, _BY_TEXT):
        return repr(first) == repr(second)
    return isinstance(first, _BY_EQUALITY) and bool(first == second)


def changed_keys(table: Table, saved: dict[Any, Any]) -> list[Any]:
    """Return the keys whose values differ from ``saved``, or ``[None]`` if only the order does."""
    now = table.read()
    changed = [
        k for k in {**now, **saved} if not is_same(now.get(k, MISSING), saved.get(k, MISSING))
    ]
    is_ordered = isinstance(table, Entries) and table.names is None
    return changed or [None] * (is_ordered and not all(map(is_same, now, saved)))


class Snapshot:
    """A saved copy of some Python state, with a quick check that the state is unchanged.

    Dicts that seldom change are compared only after torch has seen a write to one.
    """

    def __init__(self, tables: Iterable[Found]) -> None:
        distinct = {located.table.part: located for located in tables}
        self._saved = [(located, located.table.read()) for located in distinct.values()]
        quiet = [saved for saved in self._saved if _is_quiet(saved[0].table)]
        self._quiet = _Comparison(quiet)
        self._others = _Comparison([pair for pair in self._saved if not _is_quiet(pair[0].table)])
        dicts = list(
            {id(located.table.owner): located.table.owner for located, _ in quiet}.values()
        )
        self._stamp = internals.dict_stamp(dicts) if dicts else int
        self._compared: Any = None  # The stamp at which those dicts were last found unchanged.
        # From Python 3.12 on, torch overlooks an update of an empty dict.
        self._empty = [table for table in dicts if not dict.__len__(table)]

    def holds(self) -> bool:
        if (stamp := self._stamp()) != self._compared or any(self._empty):
            if not self._quiet.holds():
                return False
            self._compared, self._empty = stamp, [t for t in self._empty if not dict.__len__(t)]
        return self._others.holds()

    def slots(self) -> set[Hashable]:
        """Return an identifier for each saved table, and for each entry in those tables."""
        return {
            (located.table.key, key) for located, saved in self._saved for key in (None, *saved)
        }

    def change(self) -> Place | None:
        """Return where the state first differs from the snapshot, or None."""
        for located, saved in self._saved:
            for key in changed_keys(located.table, saved):
                return located.changed_place(key, saved)
        return None


def _is_quiet(table: Table) -> bool:
    """Tell whether every change to a table is a write to a dict, which torch can watch for.

    Reordering an ``OrderedDict`` is not a write to the dict underneath.
    """
    return isinstance(table, Entries) and table.is_quiet and table.base is not OrderedDict


class _Comparison:
    """Compares tables with saved copies: quickly by identity, and by value if that fails."""

    def __init__(self, saved: list[_Saved]) -> None:
        self._saved = saved
        self._suspect = 0  # The table that differed last.
        self._passes: list[Callable[[], bool]] = [bool] if saved else []

    def holds(self) -> bool:
        try:
            for is_identical in self._passes:
                if not is_identical():
                    break
            else:
                return True
        except (AttributeError, ValueError, RuntimeError):  # It is empty, or being resized.
            pass
        passes = (
            _passes_for([located.table for located, _ in self._saved]) if self._is_equal() else None
        )
        self._passes = passes or self._passes
        return passes is not None

    def _is_equal(self) -> bool:
        for index in chain([self._suspect], range(len(self._saved))):
            located, saved = self._saved[index]
            if changed_keys(located.table, saved):
                self._suspect = index
                return False
        return True


def _passes_for(tables: list[Table]) -> list[Callable[[], bool]]:
    """Return tests that the tables hold the very same objects as now."""
    slots: dict[Any, tuple[Any, Any]] = {}
    views: dict[Any, Any] = {}
    probes: dict[tuple[Any, bool], list[Any]] = {}
    for table in tables:
        owner = table.owner
        if isinstance(table, Probe):
            get = table.get if table.read() else _is_filled(table)
            probes.setdefault((get, table.is_copy), []).append(owner)
        elif not isinstance(table, Entries):
            views[id(owner)] = owner
        elif table.names is None:
            views[id(owner)], views[id(owner), 1] = table.base.keys(owner), table.base.values(owner)
        else:
            # With many names, to check that no key was added is quicker than to look up each.
            if has_many := 4 * len(table.names) > dict.__len__(owner) + 4 * len(table.read()):
                views[id(owner)] = dict.keys(owner)
            names = table.read() if has_many else table.names
            slots.update({(id(owner), name): (owner, name) for name in names})
    passes = [_calls(get, owners, is_copy) for (get, is_copy), owners in probes.items()]
    if slots:
        passes.append(_lookups(*map(list, zip(*slots.values(), strict=True))))
    return passes + [_iteration(list(views.values()))] * bool(views)


def _is_filled(probe: Probe) -> Callable[[Any], bool]:
    return lambda _: bool(probe.read())


def _calls(get: Callable[[Any], Any], owners: list[Any], is_copy: bool) -> Callable[[], bool]:
    values, compare = list(map(get, owners)), is_same if is_copy else is_
    return lambda: all(map(compare, map(get, owners), values))


def _lookups(dicts: list[Any], keys: list[Any]) -> Callable[[], bool]:
    values = list(map(dict.get, dicts, keys, missing := repeat(MISSING)))
    return lambda: all(map(is_, map(dict.get, dicts, keys, missing), values))


def _iteration(views: list[Any]) -> Callable[[], bool]:
    lengths, items = list(map(len, views)), list(chain.from_iterable(views))
    return lambda: (
        list(map(len, views)) == lengths and all(map(is_, chain.from_iterable(views), items))
    )
