"""Rebuild what a captured call returned, with the tensors of each replay in it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor

from ..core import objects, trees
from ..core.each import Call
from ..core.reasons import Unreplayable
from .guards import keys
from .trace.observer import Observer


@dataclass
class _Attributes:
    """The class and attributes of a plain object in a result, such as a distribution."""

    kind: Any
    values: dict[str, Any]


@dataclass(frozen=True)
class _Argument:
    """Marks where a result holds a container from the call's arguments, by its position."""

    position: int


def _containers_in(tree: Any) -> list[Any]:
    children = (trees.unpack(tree) or [None])[0]
    return [] if children is None else [tree, *chain(*map(_containers_in, children))]


def _mutable_in(call: Call) -> list[Any]:
    containers = _containers_in([*call[0], *call[1].values()])[1:]
    return [container for container in containers if not isinstance(container, tuple)]


def without_arguments(result: Any, call: Call) -> Any:
    """Return the result, with a marker in place of each mutable container from the arguments."""
    marks = {id(container): _Argument(i) for i, container in enumerate(_mutable_in(call))}
    return trees.map_parts(result, lambda part: marks.get(id(part), part)) if marks else result


def with_arguments(result: Any, call: Call) -> Any:
    """Replace the marks of ``without_arguments`` by the containers of this call."""
    containers = _mutable_in(call)
    return trees.map_parts(
        result, lambda part: containers[part.position] if type(part) is _Argument else part
    )


def _rebuilt(leaf: Any) -> Any:
    if not isinstance(leaf, _Attributes):
        return leaf
    value: Any = leaf.kind.__new__(leaf.kind)
    objects.set_attributes(value, trees.map_leaves(_rebuilt, leaf.values, (_Attributes,)))
    return value


class Template:
    """Holds the structure of a call's result, to rebuild that result around other tensors.

    Attributes:
        tensors: The distinct tensors in it, in order.
        objects: Weak references to the objects in it.
    """

    def __init__(self, result: Any) -> None:
        self.objects: list[weakref.ref[Any]] = []
        self._opened: set[int] = set()
        self.tree = trees.map_leaves(self._open, result)
        self.tensors = trees.tensors_in(self.tree)

    def _open(self, leaf: Any) -> Any:
        is_new = id(leaf) not in self._opened and len(self._opened) < objects.MOST_PARTS
        # Only a weak reference can tell whether the object outlasts the call.
        kind: Any = type(leaf)
        if not (is_new and objects.is_plain_class(kind) and kind.__weakrefoffset__):
            return leaf
        self._opened.add(id(leaf))
        self.objects.append(weakref.ref(leaf))
        return _Attributes(kind, trees.map_leaves(self._open, objects.attributes_by_name(leaf)))

    def hold(self, tensors: list[Tensor]) -> None:
        """Swap these tensors into the template, so that the original result's can be freed."""
        self.tree, self.tensors = with_tensors(self.tree, self.tensors, tensors), tensors

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        tree = with_tensors(self.tree, self.tensors, tensors)
        return trees.map_leaves(_rebuilt, tree, (_Attributes,)) if self.objects else tree


def with_tensors(tree: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """Return a copy of the tree with other tensors in it."""
    if len(old) == 1 and tree is old[0]:
        return new[0]
    by_id = {id(tensor): other for tensor, other in zip(old, new, strict=True)}
    return trees.substitute(tree, by_id, always_copy=True)


def sign_result(observer: Observer, result: Any) -> list[Tensor]:
    """Add a result's structure to the observer's trace, and return the result's tensors."""
    template = Template(result)
    try:
        key, tensors = keys.describe_result(template.tree)
    except Unreplayable as error:
        observer.refuse(error.fallback_reason)
        return []
    observer.trace.result_objects = template.objects
    observer.trace.sign("its result", (key, observer.describe(tensors)))
    return tensors
