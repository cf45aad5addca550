"""Move the tensors that plain objects hold, such as a distribution's, between devices.

Unlike a container, an object is passed on as it is, unless one of its tensors has to move. Then a
copy stands in for it, and for each object or container on the way to that tensor.
"""

import copy
import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from . import trees
from .trees import Call

MOST_PARTS = 1024  # Items in one container, and objects and containers in all. More is data.
_CONTAINERS = dict, list, tuple, deque
# Their tensors are placed by other means.
_CLOSED = nn.Module, torch.optim.Optimizer, Dataset, DataLoader, logging.Logger


@lru_cache(maxsize=1024)
def is_plain_class(kind: Any) -> bool:
    """Tell whether an instance is nothing but its attributes."""
    is_python = kind.__new__ in (object.__new__, SimpleNamespace.__new__)
    has_attributes = bool(kind.__dictoffset__ or _slots_of(kind))
    is_open = not issubclass(kind, _CLOSED) and not hasattr(kind, "__del__")
    is_ours = str(kind.__module__).startswith(f"{__package__}.")
    return is_python and has_attributes and is_open and not is_ours


@lru_cache(maxsize=1024)
def _slots_of(kind: Any) -> list[str]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for table in tables for name in table if type(table[name]) is MemberDescriptorType]


def attributes_by_name(value: Any) -> dict[str, Any]:
    """Return a plain object's attributes, from its dict and its slots."""
    kind: Any = type(value)
    slots = {name: getattr(value, name) for name in _slots_of(kind) if hasattr(value, name)}
    return {**(vars(value) if kind.__dictoffset__ else {}), **slots}


def set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    """Set a plain object's attributes, without running any code of its class."""
    kind: Any = type(value)
    for name, attribute in attributes.items():
        if name in _slots_of(kind):
            object.__setattr__(value, name, attribute)
        else:
            vars(value)[name] = attribute


def _is_plain(value: Any) -> bool:
    kind: Any = type(value)
    return is_plain_class(kind)


def _parts_of(holder: Any) -> dict[Any, Any]:
    """Return what a container or a plain object holds, by key, position or name."""
    if isinstance(holder, _CONTAINERS):
        return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))
    return attributes_by_name(holder)


class _Holders:
    """The objects and containers that lead from some objects to tensors away from a device."""

    def __init__(self, roots: Iterable[Any], device: torch.device) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._parents: dict[int, list[Any]] = {}
        pending, opened = deque(roots), set[int]()
        while pending and len(opened) < MOST_PARTS:
            if id(holder := pending.popleft()) in opened:
                continue
            opened.add(id(holder))
            for part in _parts_of(holder).values():
                if isinstance(part, Tensor) and part.device != device and not part.is_meta:
                    self.tensors[id(part)] = part
                elif len(part) <= MOST_PARTS if isinstance(part, _CONTAINERS) else _is_plain(part):
                    pending.append(part)
                else:
                    continue
                self._parents.setdefault(id(part), []).append(holder)

    def leading_to(self, ids: Iterable[int]) -> dict[int, Any]:
        holders: dict[int, Any] = {}
        pending = list(ids)
        while pending:
            for holder in self._parents.get(pending.pop(), ()):
                if id(holder) not in holders:
                    holders[id(holder)] = holder
                    pending.append(id(holder))
        return holders


def tensors_for(leaves: Sequence[Any], device: torch.device | None) -> list[Tensor]:
    """Return the distinct tensors among leaves, and those that objects there hold elsewhere."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    if device and len(tensors) < len(leaves) and (roots := list(filter(_is_plain, leaves))):
        tensors |= _Holders(roots, device).tensors
    return list(tensors.values())


def tensors_by_task(calls: Mapping[int, Call], devices: Any) -> dict[int, list[Tensor]]:
    """Return the tensors that each task needs on its device. Many may have the very same call."""
    wanted: dict[int, list[Tensor]] = {}
    flat: tuple[Any, list[Tensor]] = None, []  # The latest call that had nothing to look into.
    for index, call in calls.items():
        if call is not flat[0] and trees.is_flat(call):
            values = (*call[0], *call[1].values())
            flat = call, list({id(t): t for t in values if isinstance(t, Tensor)}.values())
        is_flat = call is flat[0]
        wanted[index] = flat[1] if is_flat else tensors_for(trees.leaves(call), devices[index])
    return wanted


class Arguments:
    """A call with other tensors in it, for a function that may change its containers and objects.

    Args:
        by_id: By the id of a tensor, the one to put in its place.
        device: Where those are. With None, objects are left as they are.
    """

    __slots__ = ("_containers", "_copies", "_originals", "_origins", "call")

    def __init__(self, call: Call, by_id: Mapping[int, Any], device: torch.device | None) -> None:
        self._containers: trees.Substitution | None = None
        if not by_id or trees.is_flat(call):
            self.call = trees.substitute_arguments(call, by_id)
            return
        self._copies: list[tuple[Any, Any, dict[Any, Any]]] = []
        if device and (roots := list(filter(_is_plain, trees.leaves_of_call(call)))):
            by_id = {**by_id, **self._copy_holders(_Holders(roots, device), by_id)}
        self._containers = trees.Substitution(call, by_id)
        self.call = self._containers.tree

    def _copy_holders(self, holders: _Holders, by_id: Mapping[int, Any]) -> dict[int, Any]:
        new = {key: by_id[key] for key in holders.tensors if key in by_id}
        self._origins = {holders.tensors[key].device for key in new}
        changed = holders.leading_to(new)
        # Blank ones first, since objects may refer to one another.
        mutable = [holder for holder in changed.values() if not isinstance(holder, tuple)]
        new |= {id(holder): _blank(holder) for holder in mutable}

        def copy_of(part: Any) -> Any:
            if id(part) in changed and id(part) not in new:
                new[id(part)] = tuple.__new__(type(part), map(copy_of, part))
            return new.get(id(part), part)

        for holder in mutable:
            parts = {key: copy_of(part) for key, part in _parts_of(holder).items()}
            _fill(new[id(holder)], parts, {})
            self._copies.append((holder, new[id(holder)], parts))
        originals = holders.tensors | changed
        self._originals = {id(duplicate): originals[key] for key, duplicate in new.items()}
        return new

    def write_back(self) -> None:
        """Make the function's changes to the originals too."""
        if self._containers is None:
            return
        self._containers.write_back()
        for holder, duplicate, before in self._copies:
            after = _parts_of(duplicate)
            if after.keys() != before.keys() or any(after[k] is not before[k] for k in after):
                known = {id(part): part for part in before.values()} | self._originals
                parts = {
                    key: known[id(part)] if id(part) in known else self._for_caller(part)
                    for key, part in after.items()
                }
                _fill(holder, parts, before)

    def _for_caller(self, part: Any) -> Any:
        """New tensors join the object's others, so that the caller can go on using it."""

        def moved(leaf: Any) -> Any:
            if id(leaf) in self._originals:
                return self._originals[id(leaf)]
            is_due = isinstance(leaf, Tensor) and len(self._origins) == 1
            return leaf.to(*self._origins) if is_due else leaf

        return trees.map_leaves(moved, part)


def arguments_on(device: torch.device | None, call: Call) -> Arguments:
    """Return a call with all its tensors on a device."""
    tensors = tensors_for(trees.leaves_of_call(call), device) if device else []
    away = {id(tensor): tensor.to(device) for tensor in tensors if tensor.device != device}
    return Arguments(call, away, device)


def _blank(holder: Any) -> Any:
    kind: Any = type(holder)
    return copy.copy(holder) if isinstance(holder, _CONTAINERS) else kind.__new__(kind)


def _fill(holder: Any, parts: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Give a container or an object these parts, in place of those that it had before."""
    if isinstance(holder, list | deque):
        holder.clear()
        holder.extend(parts.values())
    elif isinstance(holder, dict):
        for key in before.keys() - parts.keys():
            del holder[key]
        for key, part in parts.items():
            holder[key] = part
    else:
        for name in before.keys() - parts.keys():
            object.__delattr__(holder, name)
        set_attributes(holder, parts)
