"""Flatten and map over trees (nested containers of arguments or results), keeping their types."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from operator import is_
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from . import internals

ATOMS = frozenset({Tensor, nn.Parameter, type(None), bool, int, float, str, torch.Size})
Call = tuple[tuple[Any, ...], dict[str, Any]]
_MOST_LEVELS = 200  # Each takes two or three of the interpreter's thousand frames.


def deeper(depth: int) -> int:
    """Return ``depth + 1``, or raise if containers are nested too deeply or contain themselves."""
    if depth >= _MOST_LEVELS:
        raise ValueError(
            f"an argument or a result is nested more than {_MOST_LEVELS} containers deep, or "
            "contains itself.\nFlatten it, for example into one list."
        )
    return depth + 1


def unpack(value: Any) -> tuple[Sequence[Any], Any] | None:
    """Return a container's children and the context that ``repack`` needs, or None for a leaf."""
    kind = type(value)
    if kind in ATOMS:
        return None
    if kind is tuple or kind is list:
        return value, None
    if kind is dict:
        return list(value.values()), tuple(value)
    if isinstance(value, PackedSequence):
        # batch_sizes is not a child, since it has to stay on the CPU.
        return (value.data, value.sorted_indices, value.unsorted_indices), value.batch_sizes
    if isinstance(value, (Tensor, nn.Module, type)):
        return None
    if isinstance(value, Mapping):
        return list(value.values()), tuple(value)
    if node := internals.registered_pytree(kind):
        return node.flatten_fn(value)
    if isinstance(value, (tuple, list)):
        return value, None
    if dataclasses.is_dataclass(value):
        names = tuple(f.name for f in dataclasses.fields(value) if hasattr(value, f.name))
        # __post_init__ may have put tensors beside the fields.
        others = getattr(value, "__dict__", {}).items()
        names += tuple(k for k, entry in others if k not in names and isinstance(entry, Tensor))
        return [getattr(value, name) for name in names], names
    return None


def repack(original: Any, context: Any, children: list[Any]) -> Any:
    """Return a container like ``original`` with other children. The original is not touched."""
    kind = type(original)
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(context, children, strict=True))
    if isinstance(original, PackedSequence):
        return tuple.__new__(kind, (children[0], context, *children[1:]))
    if isinstance(original, Mapping):
        return _repack_mapping(original, dict(zip(context, children, strict=True)))
    if node := internals.registered_pytree(kind):
        return node.unflatten_fn(children, context)
    if isinstance(original, tuple):
        return tuple.__new__(kind, children)
    duplicate = copy.copy(original)
    if isinstance(original, list):
        duplicate[:] = children
    else:
        for name, child in zip(context, children, strict=True):
            object.__setattr__(duplicate, name, child)  # Also for frozen dataclasses.
    return duplicate


def _repack_mapping(original: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(original, MappingProxyType):
        return MappingProxyType(items)
    if isinstance(original, UserDict):
        duplicate = copy.copy(original)
        duplicate.data = items
        return duplicate
    # Nothing says where another mapping keeps its values, and a shallow copy might share that
    # place with the original. So deep-copy it, with a memo that maps the old values to the new.
    with suppress(TypeError, AttributeError, KeyError, copy.Error):
        rebuilt = copy.deepcopy(original, {id(original[key]): new for key, new in items.items()})
        if all(rebuilt[key] is new for key, new in items.items()):
            return rebuilt
    return type(original)(items)  # type: ignore[call-arg]


def leaves(tree: Any, stop: tuple[type, ...] = (), depth: int = 0) -> list[Any]:
    """Return the leaves in order. Containers of the ``stop`` types count as leaves."""
    opened = None if isinstance(tree, stop) else unpack(tree)
    if opened is None:
        return [tree]
    depth = deeper(depth)
    return [leaf for child in opened[0] for leaf in leaves(child, stop, depth)]


def is_flat(call: Call) -> bool:
    """Tell whether all of a call's arguments are tensors, numbers or the like."""
    args, kwargs = call
    return ATOMS.issuperset(map(type, (*args, *kwargs.values()) if kwargs else args))


def leaves_of_call(call: Call) -> Sequence[Any]:
    """Return the leaves of a call's arguments, quickly if none of those is a container."""
    values = (*call[0], *call[1].values()) if call[1] else call[0]
    return values if ATOMS.issuperset(map(type, values)) else leaves(values)


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the distinct tensors in the tree, in order."""
    if type(tree) is Tensor:
        return [tree]
    return list({id(leaf): leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)}.values())


def map_leaves(
    function: Callable[[Any], Any],
    tree: Any,
    stop: tuple[type, ...] = (),
    *,
    always_copy: bool = False,
    copies: list[tuple[Any, Any, list[Any]]] | None = None,
    depth: int = 0,
) -> Any:
    """Apply a function to each leaf. A container in which nothing changes is kept as it is."""
    opened = None if isinstance(tree, stop) else unpack(tree)
    if opened is None:
        return function(tree)
    children, context = opened
    depth = deeper(depth)
    mapped = [
        map_leaves(function, child, stop, always_copy=always_copy, copies=copies, depth=depth)
        for child in children
    ]
    if not always_copy and all(map(is_, mapped, children)):
        return tree
    result = repack(tree, context, mapped)
    if copies is not None and not isinstance(tree, tuple):
        copies.append((tree, result, mapped))
    return result


def map_parts(tree: Any, function: Callable[[Any], Any], depth: int = 0) -> Any:
    """Apply a function to containers as well as leaves, top down. Replacements are not entered."""
    if (other := function(tree)) is not tree or (opened := unpack(tree)) is None:
        return other
    children = [map_parts(child, function, deeper(depth)) for child in opened[0]]
    return tree if all(map(is_, children, opened[0])) else repack(tree, opened[1], children)


def substitute(tree: Any, by_id: Mapping[int, Any], *, always_copy: bool = False) -> Any:
    """Replace the leaves whose ``id`` is in the mapping."""
    return map_leaves(lambda leaf: by_id.get(id(leaf), leaf), tree, always_copy=always_copy)


def substitute_arguments(call: Call, by_id: Mapping[int, Any]) -> Call:
    """Replace the whole arguments whose ``id`` is in the mapping, without a look inside them."""
    args, kwargs = call
    if kwargs:
        kwargs = {name: by_id.get(id(value), value) for name, value in kwargs.items()}
    return tuple([by_id.get(id(value), value) for value in args]), kwargs


def copy_of(tree: Any) -> Any:
    """Copy a tree's containers, but not its leaves."""
    return tree if type(tree) in ATOMS else substitute(tree, {}, always_copy=True)


class Slots:
    """Remembers where a tree's dicts and lists hold tensors, to see which ones a call replaces."""

    def __init__(self, tree: Any) -> None:
        self._slots: list[tuple[Any, Any, Tensor]] = []
        self._visit(tree)

    def _visit(self, tree: Any, depth: int = 0) -> None:
        children, context = unpack(tree) or ((), None)
        keys: Any = context if isinstance(tree, MutableMapping) else range(len(children))
        for key, child in zip(keys, children, strict=True):
            if not isinstance(child, Tensor):
                self._visit(child, deeper(depth))
            elif isinstance(tree, MutableMapping | list):
                self._slots.append((tree, key, child))

    def take_replaced(self) -> dict[int, Tensor]:
        """Return the tensors that replaced the originals, by slot, and restore the originals."""
        replaced = {}
        for index, (container, key, old) in enumerate(self._slots):
            with suppress(LookupError):
                if isinstance(new := container[key], Tensor) and new is not old:
                    replaced[index], container[key] = new, old
        return replaced

    def assign(self, replaced: Mapping[int, Tensor]) -> None:
        for index, tensor in replaced.items():
            container, key, _ = self._slots[index]
            container[key] = tensor


class Substitution:
    """Replaces leaves in a copy of a tree, and can write changes to its containers back."""

    def __init__(self, tree: Any, by_id: Mapping[int, Any]) -> None:
        self._copies: list[tuple[Any, Any, list[Any]]] = []
        self.tree = map_leaves(lambda leaf: by_id.get(id(leaf), leaf), tree, copies=self._copies)

    def with_originals(self, result: Any) -> Any:
        """Return ``result`` with each copied container in it replaced by the original."""
        originals = {id(duplicate): original for original, duplicate, _ in self._copies}
        return map_parts(result, lambda part: originals.get(id(part), part))

    def write_back(self) -> bool:
        """Apply changes in the copied containers to the originals. Tell whether there were any."""
        changed = False
        for original, duplicate, passed in self._copies:
            before, context = unpack(original) or ((), ())
            after, keys = unpack(duplicate) or ((), ())
            if len(after) == len(passed) and all(map(is_, after, passed)) and keys == context:
                continue
            changed, originals = True, dict(zip(map(id, passed), before, strict=False))
            values = [originals.get(id(child), child) for child in after]
            if isinstance(original, MutableMapping):
                original.clear()
                original.update(zip(keys, values, strict=True))
            elif isinstance(original, MutableSequence):
                original.clear()
                original.extend(values)
            elif dataclasses.is_dataclass(original):
                for name, value in zip(keys, values, strict=True):
                    object.__setattr__(original, name, value)
        return changed
