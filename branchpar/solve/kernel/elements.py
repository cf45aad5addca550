"""Symbolic tensors for kernel generation, whose elements are lazily built scalar expressions.

Elements are indexed by *places*: one index, or an array with an index for each iteration of a loop.
An array of two axes stands for a loop inside another. So NumPy does all arithmetic on indices, a
view is just other offsets, and a long axis costs one expression.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...codegen.complexes import Complex, Value, by_part
from ...codegen.scalars import BOOL, INDEX, Scalar, ScalarGraph, where

Places = Any
Read = Callable[[Places], Any]
_DEEPEST = 40


class _TooDeep(Exception):
    """Raised on deep recursion, so that ``Scope.evaluate`` builds these elements first."""


def simplest(places: Places) -> Places:
    """Drop the axes along which an index array is constant. A single index becomes an int."""
    if not isinstance(places, np.ndarray) or not places.ndim:
        return int(places)
    if places.ndim == 2:
        if (places == places[:1]).all():
            places = places[0]
        else:
            return places[:, :1] if (places == places[:, :1]).all() else places
    return int(places[0]) if (places == places[0]).all() else places


class Scope:
    """Holds one kernel's expression graph, and turns index arrays into loops and index expressions.

    An axis of up to ``unrolled`` elements gets no loop.

    Attributes:
        has_arrays: Whether every iteration can read all of a loop's arrays. An element that
            several iterations need is then computed once, in a separate loop.
        most_nested: The most iterations of two nested loops. Beyond, torch's products are quicker.
    """

    def __init__(
        self, unrolled: int, *, has_arrays: bool = False, most_nested: int = 2**14
    ) -> None:
        self.graph, self.unrolled, self.depth = ScalarGraph(), unrolled, 0
        self.has_arrays, self.most_nested = has_arrays, most_nested

    def through_array(self, read: Read, needed: np.ndarray, places: Places) -> Any:
        """Compute the sorted ``needed`` elements once into an array, and index it at ``places``."""
        loop, position = self.graph.loop(len(needed), 0), self.index(needed.searchsorted(places))
        return by_part(lambda part: self.graph.at(part, loop, position), read(needed))

    def evaluate(self, read: Read, places: Places) -> Any:
        """Return ``read(places)``, even for a chain of operations deeper than Python's stack."""
        pending = [(read, places)]
        while pending:
            self.depth = 0
            try:
                value = pending[-1][0](pending[-1][1])
                pending.pop()
            except _TooDeep as deferred:
                pending.append(deferred.args)
        return value

    def loop_beside(self, places: Places, length: int) -> tuple[Scalar, np.ndarray]:
        """Return a loop variable that ``places`` do not depend on, and the array of its values."""
        shape = np.shape(places)
        if len(shape) == 2 and shape[1] > 1:
            raise NotImplementedError
        level, turns = int(len(shape) == 1), np.arange(length)
        return self.graph.loop(length, level), turns[:, None] if level else turns

    def index(self, places: Places) -> Scalar:
        """Convert an index, or an array of indices, to an expression in the loop variables."""
        if isinstance(places := simplest(places), int):
            return self.graph.constant(places, INDEX)
        first = places.flat[0]
        affine, flat = self.index(first), self.index(0)
        expected, grids = first, np.indices(places.shape, sparse=True)
        for axis, length in enumerate(places.shape):
            if length > 1:
                variable = self.graph.loop(length, places.ndim - 1 - axis)
                step = int(places.take(1, axis).flat[0] - first)
                affine, flat = affine + variable * step, flat * length + variable
                expected = expected + grids[axis] * step
        if (places == expected).all():
            return affine
        return self.graph.look_up(places.ravel().tolist(), flat, INDEX)

    def pick(self, values: Sequence[Any], position: Scalar) -> Any:
        return by_part(lambda *parts: self.graph.pick(parts, position), *values)

    def constant(self, number: Any, dtype: torch.dtype) -> Any:
        if not dtype.is_complex:
            return self.graph.constant(number, dtype)
        real = self.graph.constant(number.real, dtype.to_real())
        return Complex(real, real.like(number.imag))

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Scalar | Complex):
            return self.constant(value, dtype)
        if dtype.is_complex:
            return self.constant(0, dtype).like(value)
        if isinstance(value, Complex):
            return value.real.to(dtype) | value.imag if dtype is BOOL else value.real.to(dtype)
        return value.to(dtype)


class Buffer:
    """A tensor storage's symbolic contents. Call it with offsets to get their scalar expressions.

    Attributes:
        is_literal: Whether it depends on no input, so that the traced tensor has its values.
    """

    is_literal = False

    def __init__(self, scope: Scope, dtype: torch.dtype, compute: Read) -> None:
        self.scope, self.dtype, self._compute = scope, dtype, compute
        self._known: dict[Hashable, Value] = {}

    def __call__(self, places: Places) -> Any:
        places, scope = simplest(places), self.scope
        key = places if isinstance(places, int) else (places.shape, places.tobytes())
        if (value := self._known.get(key)) is None:
            if scope.depth > _DEEPEST:
                raise _TooDeep(self, places)
            scope.depth += 1
            value = self._known[key] = self._find(places)
            scope.depth -= 1
        return value

    def _find(self, places: Places) -> Any:
        if isinstance(places, int):
            return self._compute(places)
        scope, few = self.scope, np.unique(places)
        if len(few) <= scope.unrolled:  # They are worked out once, outside the loop.
            return scope.pick(list(map(self, few)), scope.index(few.searchsorted(places)))
        if scope.has_arrays and len(few) < places.size:
            return scope.through_array(self, few, places)
        return self._compute(places)


class ArgumentBuffer(Buffer):
    """A buffer whose elements are loaded from an argument of the kernel."""

    def __init__(self, scope: Scope, dtype: torch.dtype, number: int) -> None:
        super().__init__(scope, dtype, lambda places: self.load(scope.index(places)))
        self._number = number

    def _find(self, places: Places) -> Any:
        return self._compute(places)

    def load(self, offset: Scalar) -> Value:
        load, number = self.scope.graph.load, self._number
        if not self.dtype.is_complex:
            return load(number, offset, self.dtype)
        return Complex(*(load(number, 2 * offset + part, self.dtype.to_real()) for part in (0, 1)))


class Literal(Buffer):
    """A buffer of compile-time constants. With ``drops_zeros``, products with its zeros are 0."""

    def __init__(
        self, scope: Scope, dtype: torch.dtype, numbers: np.ndarray, *, drops_zeros: bool = False
    ) -> None:
        super().__init__(scope, dtype, self._find)
        self._numbers, self._drops_zeros, self.is_literal = numbers, drops_zeros, not drops_zeros

    def _find(self, places: Places) -> Any:
        if not self.dtype.is_complex:
            return self._part(self._numbers, places)
        return Complex(
            *(self._part(part, places) for part in (self._numbers.real, self._numbers.imag))
        )

    def _part(self, numbers: np.ndarray, places: Places) -> Scalar:
        graph, dtype, chosen = self.scope.graph, self.dtype.to_real(), numbers[places]
        if self._drops_zeros and not chosen.any():
            return graph.zero(dtype)
        if chosen.tobytes() == chosen.flat[0].tobytes() * chosen.size:
            return graph.constant(chosen.flat[0].item(), dtype)
        return graph.look_up(numbers.tolist(), self.scope.index(places), dtype)


class Mixture(Buffer):
    """A buffer whose elements come from several sources, as after ``cat`` or a write to a slice.

    For each element, ``which`` has the number of its source, and ``places`` its place there.
    """

    def __init__(
        self,
        scope: Scope,
        dtype: torch.dtype,
        sources: Sequence[Read],
        which: np.ndarray,
        places: np.ndarray,
    ) -> None:
        super().__init__(scope, dtype, self._mix)
        self.sources, self.which, self.places = sources, which, places

    def _read(self, source: int, places: Places) -> Any:
        return self.scope.cast(self.sources[source](places), self.dtype)

    def _mix(self, offsets: Places) -> Any:
        scope, which, places = self.scope, self.which[offsets], self.places[offsets]
        if isinstance(offsets, int):
            return self._read(which, places)
        singles: list[Value] = []
        position, long = np.zeros_like(places), []
        for source in np.unique(which):
            is_from_source = which == source
            if len(few := np.unique(places[is_from_source])) > scope.unrolled:
                value = self._read(source, np.where(is_from_source, places, few[0]))
                long.append((is_from_source, value))
            else:
                position[is_from_source] = len(singles) + few.searchsorted(places[is_from_source])
                singles += [self._read(source, place) for place in few]
        mixed = scope.pick(singles, scope.index(position)) if singles else long.pop()[1]
        for is_from_source, value in long:
            mixed = choose(scope.index(is_from_source.astype(int)).ne(0), value, mixed)
        return mixed


def choose(condition: Scalar, chosen: Any, other: Any) -> Any:
    return by_part(lambda first, second: where(condition, first, second), chosen, other)


@dataclass
class Elements:
    """A symbolic tensor, as a view of a buffer. Call it with flat indices to get expressions.

    ``offsets`` has the tensor's shape, and each element's place in the buffer.
    """

    read: Read
    offsets: np.ndarray

    def __call__(self, places: Places) -> Any:
        return self.read(self.offsets.flat[places])

    def expand(self, shape: Sequence[int]) -> "Elements":
        if self.offsets.shape == tuple(shape):
            return self
        return Elements(self.read, np.broadcast_to(self.offsets, shape))
