"""Walk through Python objects, to find all mutable state that some code can reach."""

import io
import logging
import operator
import os
import re
import sys
from collections import deque
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, EllipsisType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import internals
from .bytecode import LENGTH, accesses_of
from .kinds import WEIGHT_TABLES, dict_of, is_machinery, is_ours, is_users, target_of
from .reads import Names, Reads
from .tables import (
    ClassEntries,
    Entries,
    Items,
    Probe,
    Table,
    array_size,
    attribute_tables,
    contents_of,
    fixed_parts,
    is_iterator,
    variables_of,
)

ATOMS = frozenset(
    {NoneType, EllipsisType, bool, int, float, complex, str, bytes, range, CodeType, object}
    | {torch.dtype, torch.device, torch.Size}
)
# The limit of a walk, counted in list items. To check that many takes a fraction of a millisecond.
MOST_ITEMS = 20_000
MOST_ITEMS_ONCE = 200 * MOST_ITEMS  # For what is not checked on every call.
_ITEMS_A_MODULE, _ITEMS_A_TABLE, _ENTRIES_AN_ITEM, _BYTES_AN_ITEM = 128, 4, 16, 64
_OUTPUTS = io.IOBase, logging.Handler
# The attributes of modules and loggers that unwatched code reads.
_OF_MODULES = frozenset({"training", "forward", "__call__", "_compiled_call_impl"})
_OF_LOGGERS = frozenset({"level", "disabled", "parent"})
_SIZED = dict, list, tuple, set, np.ndarray
_FIXED = frozenset({"__builtins__", "__annotations__", "__dataclass_fields__"})
_WATCHED_APART = frozenset(vars(nn.Module()))  # A module's tables of weights and hooks.


class Place(NamedTuple):
    """The path at which an object was found, for messages. ``name`` is the path's last name."""

    branch: str | None
    path: str
    name: str = ""

    def inside(self, key: Any, *, is_name: bool = True) -> "Place":
        if key is None or type(key) not in (str, int):
            return self
        if not is_name or type(key) is int:
            return Place(self.branch, f"{self.path}[{key!r}]", self.name)
        name = self.name if key.startswith("__") else key
        return Place(self.branch, f"{self.path}.{key}" if self.path else key, name)


class Found(NamedTuple):
    """A table of state and its path. ``has_names`` is true for attributes, false for dict keys."""

    table: Table
    place: Place
    has_names: bool = True

    def place_of(self, key: Any) -> Place:
        return self.place.inside(key, is_name=self.has_names)

    def changed_place(self, key: Any, saved: dict[Any, Any]) -> Place:
        """Return the path of a changed entry, or of the whole list if its length has changed."""
        is_resized = isinstance(self.table, Items) and len(self.table.owner) != len(saved)
        return self.place if is_resized else self.place_of(key)


class Walk:
    """Collects the mutable state that watched code can reach from some roots and its globals.

    The walk is breadth-first. It follows containers, closures, defaults and classes, and the
    attributes that the code can read.

    Args:
        most: How many items may be reached, beside an allowance for each module.
        others: The modules and arguments to start from too. By default, all that were ever used.
        skipped: The ids of objects that an earlier walk has gone through.
        left_out: By class, the attributes that do not count, even if the code reads them.

    Attributes:
        state: The tables of all mutable state, except for ``weights``.
        weights: The tables of the parameters, buffers and submodules of ``modules``.
        modules: The modules used as a whole. Of other modules, only what the code names counts.
        objects: By id, everything that was reached.
        iterators: Where C iterators were found. Their position cannot be inspected.
        excess: Where ``most`` was first exceeded. Of such a container, only the length counts.
    """

    def __init__(
        self,
        roots: Iterable[tuple[Any, Place]],
        reads: Reads,
        most: int = MOST_ITEMS,
        skipped: Container[int] = (),
        others: Iterable[Any] | None = None,
        left_out: Mapping[Any, frozenset[str]] | None = None,
    ) -> None:
        self._skipped, self._left_out = skipped, left_out or {}
        self.state: list[Found] = []
        self.weights: list[Found] = []
        self.modules: list[tuple[nn.Module, Place]] = []
        self.objects: dict[int, tuple[Any, Place]] = {}
        self.iterators: list[Place] = []
        self.excess: Place | None = None
        self._reads, self._room, self._seen = reads, most, set[Hashable]()
        self._names: dict[int, Names] = {}
        self._pending: deque[tuple[Any, Place, Names]] = deque()
        roots, called = list(roots), list(reads.modules)
        others = [*called, *reads.arguments] if others is None else others
        self._whole = _parts_of([root for root, _ in roots] + called)
        self._go_through(roots)
        self._go_through(self._globals())
        # An argument, or an object that the call makes, may get at the attributes of its class.
        others = *others, *filter(is_users, reads.owners)
        self._go_through((value, Place(None, name_of(value))) for value in others)

    def _globals(self) -> Iterator[tuple[Any, Place]]:
        for code, scope, branch, _ in list(self._reads.users_code.values()):
            accesses, place = accesses_of(code), Place(branch, "")
            names = None if "globals" in accesses.globals else frozenset(accesses.globals)
            if names is None or names:
                self._add(Entries(scope, names), place)
            yield from ((sys.modules.get(name), place.inside(name)) for name in accesses.imports)
        if type(os.environ) in self._reads.owners:
            yield os.environ, Place(None, "os.environ", "environ")

    def _go_through(self, roots: Iterable[tuple[Any, Place]]) -> None:
        self._pending += [(root, place, None) for root, place in roots]
        while self._pending:
            value, place, keys = self._pending.popleft()
            value = target_of(value)
            if id(value) in self._skipped and type(value) is not ModuleType:
                continue
            if keys == {LENGTH} and type(value) in _SIZED:
                self._add(Probe(value, len, is_copy=True), place)
            elif type(value) is dict and keys is not None and LENGTH not in keys:
                self._add(Entries(value, keys), place, has_names=False)
            elif type(value) not in ATOMS and id(value) not in self.objects:
                self.objects[id(value)] = value, place
                self._visit(value, place)

    def _visit(self, value: Any, place: Place) -> None:
        kind: Any = type(value)
        if issubclass(kind, _OUTPUTS):
            return
        if is_machinery(kind):  # The library's own objects name their relevant state themselves.
            if state_of := getattr(kind, "_users_state", None):
                self._add(Probe(value, state_of, is_copy=True), place)
            return
        if callable(value) and (wrapped := (dict_of(value) or {}).get("__wrapped__")):
            self._pending.append((wrapped, place, None))
        if issubclass(kind, type):
            self._visit_classes(value, self._names_for(value), place)
        elif issubclass(kind, ModuleType):
            if is_users(value):
                self._add(Entries(vars(value), self._names_for(value)), place)
            elif names := self._reads.names_for(value, is_sure=True):  # They may be patched.
                self._add(Entries(vars(value), names, is_quiet=True), place, ends=names)
        elif issubclass(kind, nn.Module):
            self._visit_module(value, place)
        elif issubclass(kind, Tensor | FunctionType):
            self._visit_leaf(value, place)
        elif issubclass(kind, torch.optim.Optimizer):
            self._visit_optimizer(value, place)
        else:
            self._visit_contents(value, place)
            self._visit_attributes(value, self._names_for(kind), place)

    def _names_for(self, owner: Any) -> Names:
        if id(owner) not in self._names:
            names = self._reads.names_for(owner)
            kind = owner if isinstance(owner, type) else ModuleType
            if issubclass(kind, logging.Logger):
                names = _OF_LOGGERS
            elif issubclass(kind, nn.Module) and names is not None:
                names |= _OF_MODULES
            self._names[id(owner)] = None if is_ours(kind) else names
        return self._names[id(owner)]

    def _add(
        self, table: Table, place: Place, *, has_names: bool = True, ends: Container[Any] = _FIXED
    ) -> None:
        """Record a table, and queue its values for the walk, except those named in ``ends``."""
        names = table.names if isinstance(table, Entries) else None
        if table.part in self._seen or not self._take_room(_ITEMS_A_TABLE, place):
            return
        self._seen.add(table.part)
        self.state.append(located := Found(table, place, has_names))
        is_named = has_names and (names is not None or isinstance(table, Probe))
        for key, value in table.read().items():
            if type(value) not in ATOMS and not (has_names and key in ends):
                keys = self._reads.keys_for(key) if is_named and type(value) in _SIZED else None
                self._pending.append((value, located.place_of(key), keys))
            if not has_names and type(key) not in ATOMS:
                self._pending.append((key, place, None))

    def _take_room(self, items: int, place: Place) -> bool:
        if items > self._room:
            self.excess = self.excess or place
            return False
        self._room -= items
        return True

    def _visit_contents(self, value: Any, place: Place) -> None:
        table = contents_of(value)
        if isinstance(table, Entries | Items) or isinstance(value, tuple | frozenset):
            # A dict is compared only after a write, and a tuple never.
            size = len(value) // (1 if isinstance(table, Items) else _ENTRIES_AN_ITEM)
        else:
            size = ((table and array_size(value)) or 0) // _BYTES_AN_ITEM
        if not self._take_room(size, place):
            if isinstance(table, Entries | Items):
                self.state.append(Found(Probe(value, len, is_copy=True), place))
            return
        if table is not None:
            self._add(table, place, has_names=False)
        self._pending += [(p, place, None) for p in fixed_parts(value) if type(p) not in ATOMS]
        if isinstance(value, operator.attrgetter | operator.methodcaller):
            self._reads.loose_names.update(re.findall(r"\w+", repr(value)))
        elif isinstance(value, partial) and value.func in (getattr, setattr):
            self._reads.loose_names.update(name for name in value.args[1:2] if type(name) is str)
        elif is_iterator(value):
            self.iterators.append(place)

    def _visit_attributes(self, value: Any, names: Names, place: Place) -> None:
        kind = type(value)
        if issubclass(kind, partial | staticmethod | classmethod):  # Its dict is a fixed part.
            return
        own_names = names
        if names is not None and (attributes := dict_of(value)):
            called = self._reads.only_called(kind).intersection(attributes)
            own_names = names - {name for name in called if not callable(attributes[name])}
        for base in filter(self._left_out.__contains__, kind.__mro__):
            own_names = frozenset(vars(value) if own_names is None else own_names)
            own_names -= self._left_out[base]
        for table in attribute_tables(value, own_names):
            self._add(table, place, ends=_WATCHED_APART if isinstance(value, nn.Module) else _FIXED)
            if isinstance(table, Entries):
                table.is_quiet |= isinstance(value, nn.Module)
                if not isinstance(value, nn.Module):
                    self.state.append(Found(Probe(value, vars), place))
        if is_users(kind) or isinstance(value, nn.Module):
            self.state.append(Found(Probe(value, type, "__class__"), place))
            self._visit_classes(kind, names, place)

    def _visit_classes(self, kind: type, names: Names, place: Place) -> None:
        """Follow the attributes of a class and its bases.

        Methods that have run count whether or not any code names them, as ``__call__`` does.
        """
        if ("class", id(kind)) in self._seen:
            return
        self._seen.add(("class", id(kind)))
        if "__subclasses__" in (names or ()):
            self._add(Probe(kind, _subclasses_of, is_copy=True), place)
        for base in filter(is_users, (*kind.__mro__, *type.mro(type(kind)))):
            ran = [name for name, value in vars(base).items() if self._has_run(value)]
            table = ClassEntries(base, None if names is None else names.union(ran))
            self._add(table, Place(place.branch, base.__name__))

    def _has_run(self, method: Any) -> bool:
        is_wrapper = isinstance(method, property | staticmethod | classmethod)
        functions = fixed_parts(method) if is_wrapper else [method]
        return any(type(f) is FunctionType and self._reads.has_run(f) for f in functions)

    def _visit_leaf(self, value: Any, place: Place) -> None:
        """Follow the attributes of a tensor or a function, most of which are a library's."""
        kind, reads, attributes = type(value), self._reads, dict_of(value)
        if (names := reads.names_for(kind, is_sure=True)) is not None:
            may_come = (name for name in names | reads.optional if not hasattr(kind, name))
            names = (names | reads.loose_names).intersection(attributes).union(may_come)
        if names is None or names:
            self._add(Entries(attributes, names, is_quiet=True), place)
        if isinstance(value, Tensor):
            self._visit_hooks([internals.tensor_hooks(value)], place)
        elif self._reads.has_run(value):
            for table in variables_of(value):  # A variable goes by its own name.
                is_cell = table.owner is not value
                self._add(table, Place(place.branch, "") if is_cell else place)

    def _visit_module(self, module: nn.Module, place: Place) -> None:
        is_whole, names = id(module) in self._whole, self._names_for(type(module))
        if is_whole:
            self.modules.append((module, place))
            self._room += _ITEMS_A_MODULE
        if isinstance(module, torch.jit.ScriptModule):
            return
        self._visit_attributes(module, names, place)
        self._visit_hooks(internals.module_hooks(module) if is_whole else (), place)
        for name in WEIGHT_TABLES:
            table = vars(module).get(name, {})
            if is_whole:
                self.weights.append(Found(Entries(table), place))
                self._pending += [(part, place.inside(key), None) for key, part in table.items()]
            elif names is None or name in names:
                self._add(Entries(table), place)
            elif module in self._reads.touched:
                self._add(Entries(table, names), place)

    def _visit_hooks(self, tables: Iterable[dict[int, Any] | None], place: Place) -> None:
        """Queue hooks like other functions. ``hooks_registered`` covers the empty hook dicts."""
        self._pending += [(table, place.inside("hooks"), None) for table in tables if table]

    def _visit_optimizer(self, optimizer: Any, place: Place) -> None:
        """Record only the optimizer settings that user code names, as rates change all the time."""
        kind, reads = type(optimizer), self._reads
        settings: Any = frozenset(reads.settings)
        names, sure = self._names_for(kind), reads.names_for(kind, is_sure=True)
        if sure is not None:
            names = sure | reads.loose_names if names is None else names
            names -= {"state"} - sure  # Too many objects have one.
            groups = vars(optimizer).get("param_groups", ()) if "param_groups" in names else ()
            for index, group in enumerate(groups):
                self.objects[id(group)] = group, (inner := place.inside("param_groups"))
                table = Entries(group, None if None in settings else settings)
                self._add(table, inner.inside(index), has_names=False)
        self._visit_attributes(optimizer, names, place)


def _parts_of(roots: Iterable[Any]) -> set[int]:
    """Return the ids of the modules among some objects, and of their submodules."""
    ids, pending = set[int](), [root for root in roots if isinstance(root, nn.Module)]
    while pending:
        if id(module := pending.pop()) not in ids:
            ids.add(id(module))
            if not isinstance(module, torch.jit.ScriptModule):
                children = vars(module).get("_modules", {}).values()
                pending += [child for child in children if child is not None]
    return ids


def _subclasses_of(kind: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(kind))


def name_of(value: Any) -> str:
    """Return a name for an object in messages, for when no variable refers to it."""
    if isinstance(value, MethodType):
        return "self"
    is_named = isinstance(value, type | FunctionType | ModuleType)
    return str((value if is_named else type(value)).__name__)
