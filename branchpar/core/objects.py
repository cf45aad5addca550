"""Find and replace the tensors that plain objects hold, such as a distribution's.

Unlike a container, an object is passed on as it is, unless one of its tensors has to be replaced.
Then it is copied, with each object or container on the way to that tensor.
"""

import copy
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from . import internals, trees
from .state.kinds import slots_of

MOST_PARTS = 1024  # Limit on a container's items, and on objects searched. More counts as data.
_CONTAINERS = dict, list, tuple, deque
# Their tensors are placed by other means.
_CLOSED = nn.Module, torch.optim.Optimizer, Dataset, DataLoader, logging.Logger


@lru_cache(maxsize=1024)
def is_plain_class(kind: Any) -> bool:
    """Tell whether the class's instances can be copied by copying their attributes."""
    is_python = kind.__new__ in (object.__new__, SimpleNamespace.__new__)
    has_attributes = bool(kind.__dictoffset__ or slots_of(kind))
    is_open = not issubclass(kind, _CLOSED) and not hasattr(kind, "__del__")
    is_ours = str(kind.__module__).startswith("branchpar.")
    return is_python and has_attributes and is_open and not is_ours


def is_plain_object(value: Any) -> bool:
    return is_plain_class(type(value))  # type: ignore[arg-type]


def attributes_by_name(value: Any) -> dict[str, Any]:
    """Return a plain object's attributes, from its dict and its slots."""
    kind: Any = type(value)
    slots = {name: getattr(value, name) for name in slots_of(kind) if hasattr(value, name)}
    return {**(vars(value) if kind.__dictoffset__ else {}), **slots}


def set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    """Set a plain object's attributes, without running any code of its class."""
    kind: Any = type(value)
    for name, attribute in attributes.items():
        if name in slots_of(kind):
            object.__setattr__(value, name, attribute)
        else:
            vars(value)[name] = attribute


def parts_of(holder: Any) -> dict[Any, Any]:
    """Return what a container or a plain object holds, by key, position or name."""
    if isinstance(holder, tuple):  # Some hold more than their children, as a PackedSequence does.
        return dict(enumerate((trees.unpack(holder) or ((),))[0]))
    if isinstance(holder, _CONTAINERS):
        return dict(holder.items() if isinstance(holder, dict) else enumerate(holder))
    return attributes_by_name(holder)


def fill(holder: Any, parts: dict[Any, Any], before: dict[Any, Any]) -> None:
    """Replace the contents of a container or object, which were ``before``, with ``parts``."""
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


class Holders:
    """Finds the tensors inside plain objects, and the objects and containers that hold each."""

    def __init__(self, leaves: Iterable[Any]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._parents: dict[int, list[Any]] = {}
        pending, opened = deque(filter(is_plain_object, leaves)), set[int]()
        while pending and len(opened) < MOST_PARTS:
            if id(holder := pending.popleft()) in opened:
                continue
            opened.add(id(holder))
            for part in parts_of(holder).values():
                is_container = isinstance(part, _CONTAINERS)
                if isinstance(part, Tensor):
                    self.tensors[id(part)] = part
                elif len(part) <= MOST_PARTS if is_container else is_plain_object(part):
                    pending.append(part)
                else:
                    continue
                self._parents.setdefault(id(part), []).append(holder)

    def copies_with(self, by_id: Mapping[int, Tensor]) -> list[tuple[Any, Any]]:
        """Copy the objects that hold tensors in ``by_id``. Return (original, new copy) pairs."""
        new: dict[int, Any] = {key: by_id[key] for key in self.tensors if key in by_id}
        changed: dict[int, Any] = {}
        pending = list(new)
        while pending:
            for holder in self._parents.get(pending.pop(), ()):
                if id(holder) not in changed:
                    changed[id(holder)] = holder
                    pending.append(id(holder))
        # Create empty copies first, since objects may refer to one another.
        mutable = [holder for holder in changed.values() if not isinstance(holder, tuple)]
        new |= {id(holder): _blank(holder) for holder in mutable}

        def copy_of(part: Any) -> Any:
            if id(part) in changed and id(part) not in new:
                children, context = trees.unpack(part) or ((), None)
                new[id(part)] = trees.repack(part, context, list(map(copy_of, children)))
            return new.get(id(part), part)

        for holder in mutable:
            parts = {key: copy_of(part) for key, part in parts_of(holder).items()}
            fill(new[id(holder)], parts, {})
        return [(holder, new[key]) for key, holder in changed.items() if key in new]


def _blank(holder: Any) -> Any:
    kind: Any = type(holder)
    return copy.copy(holder) if isinstance(holder, _CONTAINERS) else kind.__new__(kind)


def tensors_away(leaves: Iterable[Any], device: torch.device) -> dict[int, Tensor]:
    """Return, by id, the tensors inside objects that have to move to be used on a device.

    An object's tensors on the CPU stay if they are all scalars, which any device can use, or if
    others are on a GPU, since they are then there on purpose, as the lengths of sequences are.
    """
    away: dict[int, Tensor] = {}
    for leaf in filter(is_plain_object, leaves):
        tensors = [tensor for tensor in Holders([leaf]).tensors.values() if not tensor.is_meta]
        moves_cpu = all(t.is_cpu for t in tensors) and any(t.dim() for t in tensors)
        away |= {id(t): t for t in tensors if t.device != device and (moves_cpu or not t.is_cpu)}
    return away


def writes_to(tensor: Tensor) -> int | None:
    """Return a tensor's version counter, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else internals.version(tensor)


def tensors_inside(tree: Any) -> list[Tensor]:
    """Return the tensors that the plain objects among a tree's leaves hold."""
    return list(Holders(trees.leaves(tree)).tensors.values())


def all_tensors(tree: Any) -> list[Tensor]:
    """Return a tree's tensors, including those inside its plain objects."""
    return [tree] if type(tree) is Tensor else trees.tensors_in(tree) + tensors_inside(tree)


def substitute(tree: Any, by_id: Mapping[int, Tensor]) -> Any:
    """Replace the tensors whose ``id`` is in the mapping, also inside plain objects."""
    copies = Holders(trees.leaves(tree)).copies_with(by_id)
    return trees.substitute(tree, {**by_id, **{id(holder): new for holder, new in copies}})
