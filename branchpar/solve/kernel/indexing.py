"""Lowering rules for operations that move elements, such as ``cat``, ``index`` and ``scatter``."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...codegen.complexes import by_part
from ...codegen.scalars import BOOL, INDEX, INT, Scalar, where
from ...core import trees
from ...core.dispatch.ops import is_mask, tensors_among
from .elements import ArgumentBuffer, Elements, Mixture, Places, Read, choose, simplest
from .rules import OpCall, fold

aten = torch.ops.aten
_INDICES = "index", "indices"
_MOVES = (
    "cat stack flip roll repeat constant_pad_nd diag_embed tril triu select_backward "
    "slice_backward diagonal_backward select_scatter slice_scatter diagonal_scatter "
    "diagonal_copy unfold_copy expand_copy"
)
# Each of these writes to the elements that the other reads.
_GATHER_FOR = {
    "index_put": "index",
    "_index_put_impl": "index",
    "scatter": "gather",
    "scatter_add": "gather",
    "index_add": "index_select",
    "index_copy": "index_select",
}


def _numbered(shape: Any, first: int = 0) -> Tensor:
    return torch.arange(first, first + math.prod(shape)).reshape(shape)


def _move(call: OpCall) -> Read:
    """Lower an operation that only moves elements, by running it on tensors of element numbers.

    Number 0 stands for what the operation fills in.
    """
    scope, named = call.scope, call.arguments
    filler = named.get("value") or 0
    if call.drops_zeros and not filler and not call.dtype.is_complex:
        filler = scope.graph.zero(call.dtype)
    sources: list[Read] = [lambda _: filler]
    firsts = [0, 1]

    def number(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        sources.append(elements := call.elements(value))
        firsts.append(firsts[-1] + elements.offsets.size)
        return _numbered(elements.offsets.shape, firsts[-2])

    def numbered(name: str, value: Any) -> Any:
        if name in _INDICES:
            return trees.substitute(value, call.literals)
        is_filler = name == "value" and not torch.is_tensor(value)
        return 0 if is_filler else trees.map_leaves(number, value)

    arguments = [numbered(name, value) for name, value in call.op.named.items() if name != "out"]
    numbers = getattr(aten, call.name)(*arguments).numpy().ravel()
    which = np.searchsorted(firsts, numbers, "right") - 1
    return Mixture(scope, call.dtype, sources, which, numbers - np.array(firsts)[which])


def _is_literal(call: OpCall) -> bool:
    indices = tensors_among([call.arguments.get(name) for name in _INDICES])
    return all(id(index) in call.literals for index in indices)


class _Indices:
    """Describes which elements of its first argument a gather or scatter operation addresses.

    Attributes:
        base: For each addressed element, its flat position if all indices were 0.
        axes: For each index, its axis, and its value for each picked element.
    """

    def __init__(self, call: OpCall, gather: str) -> None:
        arguments = call.arguments
        self.scope, self.shape = call.scope, call.shape_of(arguments["self"])
        self._wraps = gather == "index"
        if self._wraps:
            indices = {axis: t for axis, t in enumerate(arguments["indices"]) if t is not None}
        elif self.shape:
            indices = {arguments["dim"] % len(self.shape): arguments["index"]}
        if not self.shape or any(map(is_mask, indices.values())):
            raise NotImplementedError
        zeros = {axis: torch.zeros(call.shape_of(t), dtype=INT) for axis, t in indices.items()}

        def picked(source: Tensor, chosen: dict[int, Tensor]) -> np.ndarray:
            if self._wraps:
                return aten.index(source, list(map(chosen.get, range(max(chosen) + 1)))).numpy()
            return getattr(aten, gather)(source, *chosen, *chosen.values()).numpy()

        self.base, self.axes = picked(_numbered(self.shape), zeros), []
        for axis, index in indices.items():
            sizes = [index.numel() if i == axis else size for i, size in enumerate(self.shape)]
            turns = _numbered([size if i == axis else 1 for i, size in enumerate(sizes)])
            used = picked(turns.expand(sizes), zeros | {axis: _numbered(call.shape_of(index))})
            elements = call.elements(index)
            self.axes.append((axis, Elements(elements.read, np.array(elements.offsets.flat[used]))))

    def step(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def values(self, picked: Places) -> list[Scalar]:
        values = [read(picked).to(INT) for _, read in self.axes]
        if not self._wraps:
            return values
        pairs = zip(values, self.axes, strict=True)
        return [where(value < 0, value + self.shape[axis], value) for value, (axis, _) in pairs]

    def checked(self, value: Any, are_inside: Scalar) -> Any:
        """Return ``value``, or NaN for an index out of range. Torch would fail the whole batch."""
        return by_part(
            lambda part: where(are_inside, part, math.nan if part.dtype.is_floating_point else 0),
            value,
        )

    def are_inside(self, values: list[Scalar]) -> Scalar:
        pairs = zip(values, self.axes, strict=True)
        return reduce(and_, [(at >= 0) & (at < self.shape[axis]) for at, (axis, _) in pairs])


def _gather(call: OpCall) -> Read:
    if _is_literal(call):
        return _move(call)
    scope, indices = call.scope, _Indices(call, call.name)
    source = call.elements(call.arguments["self"])

    def follow(base: Places, rest: list[tuple[int, Scalar]]) -> Any:
        if not rest:
            return source(base)
        (axis, position), step = rest[0], indices.step(rest[0][0])
        if position.op == "constant":
            return follow(base + position.detail * step, rest[1:])
        if (length := indices.shape[axis]) <= scope.unrolled:
            return scope.pick([follow(base + k * step, rest[1:]) for k in range(length)], position)
        if not isinstance(base := simplest(base), int):
            raise NotImplementedError
        loop, turns = scope.loop_beside(0, length)
        values = follow(base + turns * step, rest[1:])
        return by_part(lambda part: scope.graph.at(part, loop, position), values)

    def read(places: Places) -> Any:
        base, values = indices.base.flat[places], indices.values(places)
        are_inside = indices.are_inside(values)
        pairs = zip(indices.axes, values, strict=True)
        safe = [(axis, where(are_inside, value, 0).to(INDEX)) for (axis, _), value in pairs]
        if not isinstance(source.read, ArgumentBuffer):
            return indices.checked(follow(base, safe), are_inside)
        offset, first = scope.index(source.offsets.flat[base]), source.offsets.flat[0]
        for axis, position in safe:
            if indices.shape[axis] > 1:
                offset = offset + position * int(source.offsets.flat[indices.step(axis)] - first)
        return indices.checked(source.read.load(offset), are_inside)

    return read


def _scatter(call: OpCall) -> Read:
    scope, arguments = call.scope, call.arguments
    adds = call.name.endswith("add") or bool(arguments.get("accumulate"))
    if "reduce" in arguments or arguments.get("alpha", 1) != 1:
        raise NotImplementedError
    if _is_literal(call) and not adds and "value" not in arguments:
        return _move(call)
    indices = _Indices(call, _GATHER_FOR[call.name])
    old = call.reader(arguments["self"], call.dtype)
    new = next(arguments[key] for key in ("values", "src", "source", "value") if key in arguments)
    is_scattered = call.name.startswith("scatter") and torch.is_tensor(new)
    if is_scattered and call.shape_of(new) != indices.base.shape:
        raise NotImplementedError
    read_new = call.reader(new, call.dtype, indices.base.shape)
    # Each row has the picked elements that differ only in their indices.
    bases, order = np.unique(indices.base), indices.base.argsort(None, "stable")
    reached = len(bases) * math.prod(indices.shape[axis] for axis, _ in indices.axes)
    if reached != math.prod(call.shape) or (call.dtype is BOOL and adds):
        raise NotImplementedError
    rows = order.reshape(len(bases), -1)

    def read(places: Places) -> Any:
        turns = [places // indices.step(axis) % indices.shape[axis] for axis, _ in indices.axes]
        steps = [indices.step(axis) for axis, _ in indices.axes]
        row = bases.searchsorted(places - sum(map(np.multiply, turns, steps)))

        def put(other: Any, k: Places) -> Any:
            values = indices.values(rows[row, k])
            hits = [index.eq(scope.index(turn)) for index, turn in zip(values, turns, strict=True)]
            value = choose(reduce(and_, hits), read_new(rows[row, k]), other)
            return value if call.drops_zeros else indices.checked(value, indices.are_inside(values))

        if adds:
            zero = scope.constant(0, call.dtype)
            return old(places) + fold(scope, "sum", places, rows.shape[1], partial(put, zero))
        if rows.shape[1] > scope.unrolled:
            raise NotImplementedError
        return reduce(put, range(rows.shape[1]), old(places))

    return read


INDEXING: dict[str, Callable[[OpCall], Read]] = {
    **dict.fromkeys(_MOVES.split(), _move),
    **dict.fromkeys(_GATHER_FOR.values(), _gather),
    **dict.fromkeys(_GATHER_FOR, _scatter),
}
