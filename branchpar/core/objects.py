"""Move the tensors that plain objects hold, such as a distribution's, between devices.

Unlike a container, an object is passed on as it is, unless one of its tensors has to move. Then a
copy stands in for it, and for each object or container on the way to that tensor. What is done to
those copies is then done to the originals.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from . import internals, trees
from .trees import Call

MOST_PARTS = 1024  # Items in one container, and objects and containers in all. More is data.
_CONTAINERS = dict, list, tuple, deque
# Their tensors are placed by other means.
_CLOSED = nn.Module, torch.optim.Optimizer, Dataset, DataLoader, logging.Logger
# By id, the tensors of objects that were copied ahead, with their counts of writes then. It keeps
# them alive, or a new tensor might take the id that a copy goes by.
Copied = dict[int, tuple[Tensor, int | None]]


@lru_cache(maxsize=1024)
def is_plain_class(kind: Any) -> bool:
    """Tell whether an instance is nothing but its attributes."""
    is_python = kind.__new__ in (object.__new__, SimpleNamespace.__new__)
    has_attributes = bool(kind.__dictoffset__ or _slots_of(kind))
    is_open = not issubclass(kind, _CLOSED) and not hasattr(kind, "__del__")
    is_ours = str(kind.__module__).startswith("branchpar.")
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
    if isinstance(holder, tuple):  # Some hold more than their children, as a PackedSequence does.
        return dict(enumerate((trees.unpack(holder) or ((),))[0]))
    if isinstance(holder, _CONTAINERS):
        return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))
    return attributes_by_name(holder)


class _Holders:
    """The tensors that some objects hold, and the objects and containers on the way to them."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._parents: dict[int, list[Any]] = {}
        pending, opened = deque(roots), set[int]()
        while pending and len(opened) < MOST_PARTS:
            if id(holder := pending.popleft()) in opened:
                continue
            opened.add(id(holder))
            for part in _parts_of(holder).values():
                if isinstance(part, Tensor):
                    self.tensors[id(part)] = part
                elif len(part) <= MOST_PARTS if isinstance(part, _CONTAINERS) else _is_plain(part):
                    pending.append(part)
                else:
                    continue
                self._parents.setdefault(id(part), []).append(holder)

    def away_from(self, device: torch.device) -> dict[int, Tensor]:
        """Return, by id, the tensors that have to move to be used on a device.

        Tensors on the CPU stay if they are all scalars, which any device can use, or if others are
        on a GPU, since they are then there on purpose, as the lengths of sequences are.
        """
        tensors = {key: tensor for key, tensor in self.tensors.items() if not tensor.is_meta}
        all_on_cpu = all(tensor.is_cpu for tensor in tensors.values())
        moves_cpu = all_on_cpu and any(tensor.dim() for tensor in tensors.values())
        movable = {key: t for key, t in tensors.items() if moves_cpu or not t.is_cpu}
        return {key: tensor for key, tensor in movable.items() if tensor.device != device}

    def leading_to(self, ids: Iterable[int]) -> dict[int, Any]:
        holders: dict[int, Any] = {}
        pending = list(ids)
        while pending:
            for holder in self._parents.get(pending.pop(), ()):
                if id(holder) not in holders:
                    holders[id(holder)] = holder
                    pending.append(id(holder))
        return holders


def writes_to(tensor: Tensor) -> int | None:
    """Return a tensor's count of in-place writes. One from inference mode has none."""
    return None if tensor.is_inference() else internals.version(tensor)


def _holders_among(leaves: Iterable[Any]) -> list[_Holders]:
    return [_Holders([leaf]) for leaf in leaves if _is_plain(leaf)]


def tensors_inside(tree: Any) -> list[Tensor]:
    """Return the tensors that the plain objects among a tree's leaves hold."""
    return list(_Holders(filter(_is_plain, trees.leaves(tree))).tensors.values())


def all_tensors(tree: Any) -> list[Tensor]:
    """Return a tree's tensors, including those inside its plain objects."""
    return [tree] if type(tree) is Tensor else trees.tensors_in(tree) + tensors_inside(tree)


def tensors_for(leaves: Sequence[Any], device: torch.device | None, copied: Copied) -> list[Tensor]:
    """Return the distinct tensors among leaves, and those that objects there hold elsewhere."""
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    if device is not None:
        for holders in _holders_among(leaves):
            tensors |= (away := holders.away_from(device))
            copied.update({key: (t, writes_to(t)) for key, t in away.items() if key not in copied})
    return list(tensors.values())


def tensors_by_task(
    calls: Mapping[int, Call], devices: Any, copied: Copied
) -> dict[int, list[Tensor]]:
    """Return the tensors that each task needs on its device. Many may have the very same call."""
    wanted: dict[int, list[Tensor]] = {}
    flat: tuple[Any, list[Tensor]] = None, []  # The latest call that had nothing to look into.
    for index, call in calls.items():
        if call is not flat[0] and trees.is_flat(call):
            values = (*call[0], *call[1].values())
            flat = call, list({id(t): t for t in values if isinstance(t, Tensor)}.values())
        if call is flat[0]:
            wanted[index] = flat[1]
        else:
            wanted[index] = tensors_for(trees.leaves(call), devices[index], copied)
    return wanted


def _copies_with(holders: _Holders, tensors: Mapping[int, Tensor]) -> dict[int, tuple[Any, Any]]:
    """Copy all that leads to some tensors, with these in their places. Return it in pairs."""
    changed = holders.leading_to(tensors)
    # Blank ones first, since objects may refer to one another.
    mutable = [holder for holder in changed.values() if not isinstance(holder, tuple)]
    new = {**tensors, **{id(holder): _blank(holder) for holder in mutable}}

    def copy_of(part: Any) -> Any:
        if id(part) in changed and id(part) not in new:
            children, context = trees.unpack(part) or ((), None)
            new[id(part)] = trees.repack(part, context, list(map(copy_of, children)))
        return new.get(id(part), part)

    for holder in mutable:
        _fill(new[id(holder)], {key: copy_of(part) for key, part in _parts_of(holder).items()}, {})
    return {key: (holder, new[key]) for key, holder in changed.items() if key in new}


def substitute(tree: Any, by_id: Mapping[int, Tensor]) -> Any:
    """Replace the tensors whose ``id`` is in the mapping, also inside plain objects."""
    holders = _Holders(filter(_is_plain, trees.leaves(tree)))
    copies = _copies_with(holders, {key: by_id[key] for key in holders.tensors if key in by_id})
    return trees.substitute(tree, {**by_id, **{key: pair[1] for key, pair in copies.items()}})


class _StandIns:
    """Copies of the objects among some arguments, with their tensors on a device.

    Args:
        moved: By the id of a tensor, a copy on that device that was made beforehand.
    """

    def __init__(self, leaves: Sequence[Any], device: torch.device, moved: Mapping[int, Any]):
        roots = list(filter(_is_plain, leaves))
        away: dict[int, Tensor] = {}
        for holders in _holders_among(roots):
            away |= holders.away_from(device)
        tensors = {k: _counting(moved[k] if k in moved else t.to(device)) for k, t in away.items()}
        self._origins = {tensor.device for tensor in away.values()}
        self._tensors = [(away[key], new, internals.version(new)) for key, new in tensors.items()]
        pairs = _copies_with(_Holders(roots), tensors) if tensors else {}
        self.by_id = {key: duplicate for key, (_, duplicate) in pairs.items()}
        self.originals = {id(duplicate): holder for holder, duplicate in pairs.values()}
        self._parts = [(old, new, _parts_of(new)) for old, new in pairs.values()]

    def write_back(self) -> None:
        originals = self.originals | {id(new): old for old, new, _ in self._tensors}

        def for_caller(leaf: Any) -> Any:
            """Return a copy's original, or a new tensor on the device of the object's others."""
            is_due = isinstance(leaf, Tensor) and len(self._origins) == 1
            if id(leaf) in originals or not is_due:
                return originals.get(id(leaf), leaf)
            return leaf.to(*self._origins)

        for old, new, version in self._tensors:
            if internals.version(new) != version:
                (old.detach() if old.is_leaf and old.requires_grad else old).copy_(new)
        for holder, duplicate, before in self._parts:
            after = _parts_of(duplicate)
            if after.keys() != before.keys() or any(after[k] is not before[k] for k in after):
                known = {id(part): part for part in before.values()} | originals
                parts = {
                    key: known[id(part)]
                    if id(part) in known
                    else trees.map_leaves(for_caller, part)
                    for key, part in after.items()
                }
                _fill(holder, parts, before)


def _counting(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if it does not count writes, as one from inference mode."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def call_with(
    function: Callable[..., Any],
    call: Call,
    by_id: Mapping[int, Any],
    device: torch.device | None,
    copied: Copied,
) -> Any:
    """Call a function with other tensors, and pass on its changes to containers and objects.

    Args:
        by_id: By the id of a tensor, the one to put in its place.
        device: Where the tensors of objects go. With None, objects are passed as they are.
    """
    if trees.is_flat(call):
        args, kwargs = trees.substitute_arguments(call, by_id)
        return function(*args, **kwargs)
    leaves, stand_ins = trees.leaves(call), None
    if device is not None and any(map(_is_plain, leaves)):
        # An earlier task may have written to one since. And if it is an argument too, its copy
        # takes writes that nobody is to see.
        fresh = {key for key, (t, n) in list(copied.items()) if n is not None and writes_to(t) == n}
        usable = fresh.intersection(by_id).difference(map(id, leaves))
        stand_ins = _StandIns(leaves, device, {key: by_id[key] for key in usable})
    containers = trees.Substitution(call, {**by_id, **stand_ins.by_id} if stand_ins else by_id)
    try:
        result = function(*containers.tree[0], **containers.tree[1])
    finally:
        containers.write_back()
        if stand_ins:
            stand_ins.write_back()
    return trees.substitute(result, stand_ins.originals) if stand_ins else result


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
