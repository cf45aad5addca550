"""A snapshot of modules that tells, in microseconds, whether they are still the same."""

import argparse
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from operator import attrgetter
from types import NoneType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .. import internals
from ..observe import Obstacle
from ..placement import is_plain

_BY_VALUE = (NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_TABLES = frozenset(vars(nn.Module())) - {"training"}
_DEEPEST = 3
_requires_grad = attrgetter("requires_grad")


class _Same:
    """Equals one object only. Tensors would compare their values, on the GPU."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


class _Place:
    """Where a watched container is, for messages."""

    def __init__(self, branch: str | None, path: str) -> None:
        self.branch = branch
        self.path = path


class Snapshot:
    """The state of some modules, and of whatever else is added to it, at one time.

    Each check is a single pass in C over a list that was made beforehand.
    """

    def __init__(self, roots: Iterable[tuple[str | None, nn.Module]]) -> None:
        self.obstacles: list[Obstacle] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        # Containers that must equal their copies.
        self._live: list[Any] = []
        self._copies: list[Any] = []
        self._places: list[_Place] = []
        # Containers that must hold the very same objects.
        self._tables: list[Collection[Any]] = []
        self._table_copies: list[tuple[Any, Any, _Place]] = []
        self._hooks: list[Any] = []
        self._probes: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._tensor_places: list[_Place] = []
        for branch, root in roots:
            self._watch_module(root, _Place(branch, type(root).__name__))

    def _is_new(self, value: Any) -> bool:
        known = id(value) in self._seen
        self._seen.add(id(value))
        return not known

    def _watch_module(self, module: nn.Module, place: _Place) -> None:
        if not self._is_new(module):
            return
        self.modules.append(module)
        hooks = internals.module_hooks(module)
        self._hooks += hooks
        # A lazy module's hook removes itself on the first call.
        is_lazy = isinstance(module, LazyModuleMixin) and module.has_uninitialized_params()
        if any(hooks) and not is_lazy:
            reason = f"{place.path} has a hook, and a replay cannot fire hooks"
            self.obstacles.append(Obstacle(place.branch, reason))
        self._watch_container(vars(module), place, 0, skipped=_TABLES)
        for table in (module._parameters, module._buffers, module._modules):
            self.watch_table(table, place)

    def watch_table(
        self, table: Mapping[Any, Any] | list[Any], place: _Place | None = None
    ) -> None:
        """Watch which tensors and modules a container holds, and those as well."""
        place = place or _Place(None, "the optimizer's state")
        self._tables.append(table if isinstance(table, list) else table.values())
        self._table_copies.append((table, dict(items_of(table)), place))
        for key, value in items_of(table):
            if isinstance(value, Tensor | nn.Module):
                self._watch(value, _Place(place.branch, f"{place.path}.{key}"), 0)

    def watch_tensor(self, tensor: Tensor) -> None:
        self._watch(tensor, _Place(None, "a tensor"), 0)

    def watch_value(self, probe: Callable[[], Any]) -> None:
        self._probes.append(probe)

    def _watch(self, value: Any, place: _Place, depth: int) -> None:
        if isinstance(value, nn.Module):
            self._watch_module(value, place)
        elif isinstance(value, Tensor):
            if self._is_new(value) and is_plain(value):
                self.tensors.append(value)
                self._tensor_places.append(place)
        elif depth < _DEEPEST and self._is_new(value):
            is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
            if isinstance(value, dict | list | set):
                self._watch_container(value, place, depth + 1)
            elif isinstance(value, tuple):
                for item in value:
                    self._watch(item, place, depth + 1)
            elif is_record or isinstance(value, SimpleNamespace | argparse.Namespace):
                self._watch_container(getattr(value, "__dict__", {}), place, depth + 1)

    def _watch_container(
        self, container: Any, place: _Place, depth: int, skipped: Collection[str] = ()
    ) -> None:
        self._live.append(container)
        self._places.append(place)
        if isinstance(container, set):
            self._copies.append(set(container))
            return
        items = list(items_of(container))
        copy = {k: v if k in skipped or _is_value(v) else _Same(v) for k, v in items}
        self._copies.append(list(copy.values()) if isinstance(container, list) else copy)
        for key, value in items:
            if isinstance(copy[key], _Same):
                self._watch(value, _Place(place.branch, f"{place.path}.{key}"), depth)

    def seal(self) -> "Snapshot":
        """Note the present state of all that is watched."""
        # Holding the memory keeps a moved tensor from coming back at its old address.
        self._storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._structure = self._read_structure()
        self._settings = self._read_settings()
        return self

    def _read_structure(self) -> tuple[list[Any], ...]:
        return (
            list(map(id, chain.from_iterable(self._tables))),
            list(map(Tensor.data_ptr, self.tensors)),
            list(map(Tensor.numel, self.tensors)),
        )

    def _read_settings(self) -> tuple[list[Any], ...]:
        return (
            list(map(_requires_grad, self.tensors)),
            list(map(id, filter(None, self._hooks))),
            [probe() for probe in self._probes],
        )

    def is_obsolete(self) -> bool:
        """Tell whether tensors were replaced or moved, which, unlike a mode, is seldom undone."""
        return self._read_structure() != self._structure

    def holds(self) -> bool:
        return (
            _equal(self._copies, self._live)
            and self._read_settings() == self._settings
            and not self.is_obsolete()
        )

    def change(self) -> Obstacle:
        """Name what no longer holds, as something that the work does to itself."""
        place, key = next(self._changes(), (_Place(None, "its modules or optimizers"), None))
        what = place.path if key is None else f"{place.path}.{key}"
        reason = f"it changes {what} as it runs, and a replay would not"
        return Obstacle(place.branch, reason, lasting=True)

    def _changes(self) -> Any:
        for live, copy, place in zip(self._live, self._copies, self._places, strict=True):
            if not _equal(copy, live):
                keys = (
                    [k for k in live if k not in copy or not _equal([copy[k]], [live[k]])]
                    if isinstance(live, dict)
                    else []
                )
                yield place, next(iter(keys), None)
        for table, copy, place in self._table_copies:
            yield from (
                (place, key) for key, value in items_of(table) if copy.get(key) is not value
            )
        addresses = self._structure[1]
        for tensor, address, place in zip(
            self.tensors, addresses, self._tensor_places, strict=True
        ):
            if tensor.data_ptr() != address:
                yield place, None


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(container) if isinstance(container, list) else container.items()


def _is_value(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_value, value))
    return isinstance(value, _BY_VALUE)


def _equal(copy: Any, live: Any) -> bool:
    try:
        return bool(copy == live)
    except (RuntimeError, ValueError):  # A number has become a tensor or an array.
        return False
