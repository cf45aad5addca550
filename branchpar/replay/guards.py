"""Guards tell, in microseconds, whether modules are still as they were at a recording."""

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter, call
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .. import internals
from ..placement import is_plain
from ..reasons import Cause, FallbackReason
from ..references import (
    BUSY,
    INDIRECT,
    attributes_of,
    is_ours,
    is_users,
    names_in_call_of,
    names_used,
    own_dict,
    target_of,
)
from . import contents, headers
from .contents import Copies, Place, items_of

_TABLES = frozenset(vars(nn.Module())) - {"training"}
_ELSEWHERE = Place(None, "its modules or optimizers")
# What attributes may lead to, in items of lists. A check of that many takes a fraction of a ms.
_MOST_ITEMS, _ITEMS_A_MODULE, _ITEMS_A_TABLE, _BYTES_AN_ITEM = 20_000, 64, 4, 64
_requires_grad = attrgetter("requires_grad")


class Guards:
    """The state of some modules, and of whatever else is added to it, at one time.

    Each check is a single pass in C over a list that was made beforehand. Dicts are compared only
    after torch has seen a write to one.

    Args:
        callers: The functions that use the modules.
        is_selective: Whether to follow only those attributes whose names occur in the code. It is
            also done if all would be too many.

    Attributes:
        functions: The ids of the functions among the attributes, whose closures are not watched.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str | None, nn.Module]] = (),
        callers: Collection[Callable[..., Any]] = (),
        *,
        is_selective: bool = False,
    ) -> None:
        self._roots, self._callers = list(roots), callers
        excess = self._watch_roots(is_selective)
        if (excess or self.fallback_reasons) and not is_selective:  # The code may never get there.
            excess = self._watch_roots(True)
        if excess:
            self.fallback_reasons.append(Cause.TOO_MUCH_STATE(excess.path, branch=excess.branch))
        # Python can read these without any operation.
        self.has_cpu_tensors = any(tensor.is_cpu for tensor in self.tensors)

    def _watch_roots(self, is_selective: bool) -> Place | None:
        """Start anew. Return the place at which there is too much to watch, if there is one."""
        self.fallback_reasons: list[FallbackReason] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._addressed: list[Tensor] = []  # Tensors of which only the address is checked.
        self.hookless: list[Tensor] = []  # Tensors whose hooks count too.
        self._dicts, self._lists = Copies(), Copies()
        self._ordered: list[dict[Any, Any]] = []  # Those dicts whose order counts too.
        self._objects: list[Any] = []  # Those whose classes count.
        self._owners: list[Any] = []  # Those that must keep their ``__dict__``.
        self.functions: set[int] = set()
        # Containers that must hold the very same objects, by the place of each.
        self._tables: list[tuple[Any, dict[Any, Any], Place]] = []
        self._hook_tables: list[dict[int, Any]] = []
        self._probes: list[Callable[[], Any]] = []
        self._places: dict[int, Place] = {}  # Those of tensors and probes, by their ids.
        self._seen: set[int] = set()
        # Each with the names to follow from it, or None for all.
        self._pending: deque[tuple[Any, Place, frozenset[str] | None]] = deque()
        self._room, self._is_selective = _MOST_ITEMS, is_selective
        for branch, root in self._roots:
            self._watch_module(root, Place(branch, type(root).__name__))
        return self._watch_pending()

    @cached_property
    def _names(self) -> frozenset[str]:
        """Those in the code of all modules, since one may hand its attributes to another."""
        modules = [module for _, root in self._roots for module in root.modules()]
        held = [own for module in modules for own in attributes_of(module) if callable(own)]
        code = {id(type(own)): own for own in modules}.values()
        return frozenset().union(*map(names_in_call_of, (*self._callers, *code, *held))) - INDIRECT

    def include(self, other: "Guards") -> None:
        """Watch all that the other does, so that hundreds of models need only one check."""
        self.tensors += filter(self._is_new, other.tensors)
        self._addressed += other._addressed
        self.hookless += other.hookless
        self._tables += other._tables
        self._hook_tables += other._hook_tables
        self._probes += other._probes
        self._ordered += other._ordered
        self._objects += other._objects
        self._owners += other._owners
        self._dicts.extend(other._dicts, self._is_new)
        self._lists.extend(other._lists, self._is_new)

    def _is_new(self, value: Any) -> bool:
        known = id(value) in self._seen
        self._seen.add(id(value))
        return not known

    def _watch_module(self, module: nn.Module, place: Place) -> None:
        if not self._is_new(module):
            return
        if isinstance(module, torch.jit.ScriptModule):
            self.fallback_reasons.append(Cause.TORCHSCRIPT(place.path, branch=place.branch))
            return
        self.modules.append(module)
        self._objects.append(module)
        hooks = internals.module_hooks(module)
        self.watch_hooks(hooks)
        # A lazy module's hook removes itself on the first call.
        is_lazy = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        if any(hooks) and not is_lazy:
            self.fallback_reasons.append(Cause.MODULE_HOOK(place.path, branch=place.branch))
        self._room += _ITEMS_A_MODULE
        is_direct = self._is_selective and INDIRECT.isdisjoint(names_in_call_of(module))
        names = self._names if is_direct else None
        self._dicts.add(vars(module), place, _TABLES)
        for name, value in zip(vars(module), attributes_of(module), strict=True):
            is_held = isinstance(value, Tensor | nn.Module | FunctionType)
            if name not in _TABLES and (is_held or names is None or name in names):
                self._watch(value, place.inside(name), names)
        self._watch_classes(type(module), place, names)
        for table in (module._parameters, module._buffers, module._modules):
            self.watch_table(table, place)

    def watch_table(self, table: Any, place: Place = _ELSEWHERE) -> None:
        """Watch which tensors and modules a dict or a list holds, and those as well."""
        self.watch_entries(table, place)
        for key, value in items_of(table):
            if isinstance(value, Tensor | nn.Module):
                self._watch(value, place.inside(key), None)

    def watch_entries(self, table: Any, place: Place = _ELSEWHERE) -> None:
        """Watch which objects it holds, but not those objects."""
        self._tables.append((table, dict(items_of(table)), place))

    def watch_tensor(self, tensor: Tensor) -> None:
        self._watch(tensor, Place(None, "a tensor"), None)

    def watch_state(self, optimizer: torch.optim.Optimizer) -> None:
        """A state tensor has its parameter's shape, so only a square one can change its layout."""
        self.watch_entries(optimizer.state)
        for state in optimizer.state.values():
            self.watch_entries(state)
            for tensor in filter(torch.is_tensor, state.values()):
                sizes = [size for size in tensor.shape if size > 1]
                if len(set(sizes)) == len(sizes) and is_plain(tensor) and self._is_new(tensor):
                    self._addressed.append(tensor)
                else:
                    self.watch_tensor(tensor)

    def watch_hooks(self, tables: list[dict[int, Any]]) -> None:
        self._hook_tables += tables

    def watch_value(self, probe: Callable[[], Any], name: str = _ELSEWHERE.path) -> None:
        """The probe returns a copy of some state, which has to stay equal."""
        self._probes.append(probe)
        self._places[id(probe)] = Place(None, name)

    def _watch(self, value: Any, place: Place, names: frozenset[str] | None) -> None:
        value = target_of(value)
        if isinstance(value, nn.Module):
            self._watch_module(value, place)
        elif isinstance(value, Tensor):
            if self._is_new(value) and is_plain(value):
                self.tensors.append(value)
                self._places[id(value)] = place
                self._watch_named(value, place)
        elif isinstance(value, FunctionType):
            self.functions.add(id(value))
            if self._is_new(value):
                self._watch_named(value, place)
        elif not contents.is_value(value) and not is_ours(value) and self._is_new(value):
            self._pending.append((value, place, names))

    def _watch_named(self, value: Any, place: Place) -> None:
        """Tensors, arrays and functions may carry attributes, most of which are a library's."""
        for table in contents.named_attributes(value, self._names) if own_dict(value) else ():
            self._lists.add(table, place)
            for name, item in table.items():
                self._watch(item, place.inside(name), self._names)

    def _watch_pending(self) -> Place | None:
        """The nearest come first, so a chain of any length needs no recursion."""
        while self._pending:
            value, place, names = self._pending.popleft()
            if (size := contents.array_size(value)) is not None:
                self._room -= size // _BYTES_AN_ITEM
                if self._room >= 0:
                    self.watch_value(partial(contents.array_contents, value), place.path)
                    self._watch_named(value, place)
                    for item in contents.objects_in(value):
                        self._watch(item, place, names)
            else:
                self._watch_items(value, place, names)
                self._watch_attributes(value, place, names)
            if self._room < 0:
                return place
        return None

    def _watch_items(self, value: Any, place: Place, names: frozenset[str] | None) -> None:
        table = contents.items_table(value)
        if table is None and not isinstance(value, tuple | frozenset):
            return
        # A dict is compared only after a write.
        items = value if table is None else table
        self._room -= _ITEMS_A_TABLE + len(items) // (16 if isinstance(table, dict) else 1)
        if self._room < 0:
            return
        if table is not None:
            (self._dicts if isinstance(table, dict) else self._lists).add(table, place)
            self._ordered += [table] * isinstance(table, dict)
        for key, item in items_of(items):
            if not contents.is_value(item) or isinstance(item, FunctionType):
                self._watch(item, place.inside(key), names)

    def _watch_attributes(self, value: Any, place: Place, names: frozenset[str] | None) -> None:
        kind = value if isinstance(value, type) else type(value)
        is_wide = isinstance(value, (*BUSY, ModuleType))
        if is_wide:
            names = names_used(kind, self._names)
        elif names is not None:
            names = names_used(kind, names)
            names = names if INDIRECT.isdisjoint(names) else None
        for table in contents.attribute_tables(value, names):
            self._room -= _ITEMS_A_TABLE
            (self._dicts if isinstance(table, dict) else self._lists).add(table, place)
            if table is own_dict(value):
                self._owners.append(value)
            for name, item in list(items_of(table)):
                if kind is not value or _is_setting(name, item, names):
                    self._watch(item, place.inside(name), names)
        if not is_wide:
            self._objects += [value] * is_users(kind)
            self._watch_classes(kind, place, names)

    def _watch_classes(self, kind: type, place: Place, names: frozenset[str] | None) -> None:
        for base in filter(is_users, kind.__mro__):
            self._watch(base, Place(place.branch, base.__name__), names)

    def seal(self) -> "Guards":
        """Note the present state of all that is watched. Nothing may be added afterwards."""
        tables = [table for table, *_ in self._tables]
        dicts = [t for t in tables if isinstance(t, dict) and not isinstance(t, OrderedDict)]
        self._stamp = internals.dict_stamp(dicts + self._dicts.live)
        self._compared: Any = None  # The stamp at which the dicts were last found equal.
        self._in_dicts = [table.values() for table in dicts]
        self._in_lists: list[Any] = [table for table in tables if isinstance(table, list)]
        # To reorder one of these is no write to the dict underneath.
        self._in_lists += [table.values() for table in tables if isinstance(table, OrderedDict)]
        self._dict_ids, self._list_ids = _ids_in(self._in_dicts), _ids_in(self._in_lists)
        self._classes = list(map(type, self._objects))
        self._owned = list(map(id, map(vars, self._owners)))
        self._orders = list(map(list, self._ordered))
        self._needs_grad = list(map(_requires_grad, self.tensors))
        self._values = list(map(call, self._probes))
        self._hook_count, self._hooked = internals.hooks_registered(), self._find_hooks()
        self.follow_tensors()
        return self

    def follow_tensors(self) -> None:
        """Take the tensors' present memory as the right one."""
        # Holding the memory keeps a moved tensor from coming back at its old address.
        self._storages = [tensor.untyped_storage() for tensor in (*self.tensors, *self._addressed)]
        self._check_addresses = internals.address_check(self._addressed)
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        self._layouts = list(map(_layout_of, self.tensors))
        self._check_tensors: Callable[[], bool] = bool

    def _find_hooks(self) -> list[dict[int, Any]]:
        return list(filter(None, chain(self._hook_tables, internals.gradient_hooks(self.hookless))))

    def _hooks_hold(self) -> bool:
        """A hook can come only with a new handle, and go only from where one was."""
        if (count := internals.hooks_registered()) != self._hook_count:
            if _ids_in([self._find_hooks()]) != _ids_in([self._hooked]):
                return False
            self._hook_count = count
        return all(self._hooked)

    def _tensors_hold(self) -> bool:
        """The slow way, for when the quick one fails for another reason, such as autocast."""
        if self._needs_grad != list(map(_requires_grad, self.tensors)) or self._have_moved():
            return False
        self._check_tensors = headers.tensor_check(self.tensors, self._addressed)
        return True

    def _moved(self) -> Iterator[Place]:
        for tensor, *before in zip(self.tensors, self._addresses, self._layouts, strict=True):
            if [tensor.data_ptr(), _layout_of(tensor)] != before:
                yield self._places.get(id(tensor), _ELSEWHERE)

    def is_obsolete(self) -> bool:
        """Tell whether tensors were replaced or moved, which, unlike a mode, is seldom undone."""
        now = _ids_in(self._in_dicts), _ids_in(self._in_lists)
        return now != (self._dict_ids, self._list_ids) or self._have_moved()

    def _have_moved(self) -> bool:
        return any(self._moved()) or not self._check_addresses()

    def has_attributes(self) -> bool:
        """Tell whether all but the tables of weights and submodules is the same."""
        return self._dicts_hold() and self._lists.hold()

    def _dicts_hold(self) -> bool:
        return self._dicts.hold() and list(map(list, self._ordered)) == self._orders

    def holds(self) -> bool:
        if (stamp := self._stamp()) != self._compared:
            if not self._dicts_hold() or _ids_in(self._in_dicts) != self._dict_ids:
                return False
            self._compared = stamp
        return (
            (not self._lists.live or self._lists.hold())
            and (not self._in_lists or _ids_in(self._in_lists) == self._list_ids)
            and list(map(type, self._objects)) == self._classes
            and (not self._owners or list(map(id, map(vars, self._owners))) == self._owned)
            and self._hooks_hold()
            and list(map(call, self._probes)) == self._values
            and (self._check_tensors() or self._tensors_hold())
        )

    def changed_place(self) -> Place:
        return next(self._changes(), _ELSEWHERE)

    def change(self) -> FallbackReason:
        """Name what no longer holds, as something that the work does to itself."""
        place = self.changed_place()
        return Cause.CHANGES_ITSELF(place.path, branch=place.branch, lasting=True)

    def _changes(self) -> Iterator[Place]:
        yield from chain(self._dicts.changes(), self._lists.changes())
        for table, copy, place in self._tables:
            yield from (place.inside(k) for k, own in items_of(table) if copy.get(k) is not own)
        for probe, value in zip(self._probes, self._values, strict=True):
            if probe() != value:
                yield self._places.get(id(probe), _ELSEWHERE)
        yield from self._moved()


def _ids_in(tables: list[Any]) -> list[int]:
    return list(map(id, chain.from_iterable(tables)))


def _layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _is_setting(name: str, value: Any, names: frozenset[str] | None) -> bool:
    """Tell a class's data from its methods, and from what Python keeps there."""
    is_method = hasattr(type(value), "__get__")
    return not is_method and not name.startswith("__") and (names is None or name in names)
