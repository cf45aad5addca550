"""Rules for factorisations, convolutions and searches, which read a whole axis for each element."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ...codegen.scalars import INDEX, INT, Scalar, where
from .elements import Elements, Memory, Places, Read, choose
from .rules import Call, fold


def _one_matrix(elements: Elements) -> np.ndarray:
    if elements.offsets.size != np.prod(elements.offsets.shape[-2:]):
        raise NotImplementedError
    return elements.offsets.reshape(elements.offsets.shape[-2:])


def _triangular_factor(call: Call) -> Read:
    """Return R of a QR factorisation. As straight code, a wide one would be slow to compile."""
    if call.given["mode"] != "r" or call.dtype.is_complex:
        raise NotImplementedError
    scope, elements = call.scope, call.elements(call.given["A"])
    matrix, graph = _one_matrix(elements), call.scope.graph
    loop, _ = scope.loop_beside(0, len(matrix))
    columns = [graph.array(elements.read(column), loop) for column in matrix.T]
    factor = graph.add("qr", tuple(columns), call.dtype, len(matrix))

    def read(places: Places) -> Scalar:
        if np.all(places // len(columns) > places % len(columns)):
            return graph.zero(call.dtype)
        return graph.add("pick", (factor, scope.index(places)), call.dtype)

    return read


def _back_substitution(call: Call) -> Read:
    given, scope = call.given, call.scope
    upper, right = call.elements(given["self"]), call.elements(given["B"])
    matrix, width = _one_matrix(upper), right.offsets.size
    is_supported = given["upper"] and given["left"] and given["unitriangular"]
    if not is_supported or width != len(matrix) or width > scope.unrolled:
        raise NotImplementedError
    unknowns = list(map(right, range(width)))
    for column in reversed(range(width)):
        for row in range(column):
            unknowns[row] -= upper.read(matrix[row, column]) * unknowns[column]
    return lambda places: scope.pick(unknowns, scope.index(places))


def _convolution(call: Call) -> Read:
    """Sum over the input channels and the taps of a convolution along one axis."""
    given, scope = call.given, call.scope
    if given["transposed"] or len(call.shape) != 3:
        raise NotImplementedError
    signal, weight = (call.elements(given[name]) for name in ("input", "weight"))
    (stride,), (padding,), (dilation,) = given["stride"], given["padding"], given["dilation"]
    outputs, channels, taps = weight.offsets.shape
    length, zero = signal.offsets.shape[-1], scope.constant(0, call.dtype)

    def term(places: Places, k: Places) -> Any:
        sample, output, position = np.unravel_index(places, call.shape)
        channel = output // (outputs // given["groups"]) * channels + k // taps
        source = position * stride - padding + k % taps * dilation
        value = _fetch(call, signal, sample, channel, np.clip(source, 0, length - 1))
        if not np.all(is_inside := (source >= 0) & (source < length)):
            value = choose(scope.index(np.asarray(is_inside, int)).ne(0), value, zero)
        return value * weight.read(weight.offsets[output, k // taps, k % taps])

    def read(places: Places) -> Any:
        total = fold(scope, "sum", places, channels * taps, partial(term, places))
        if given["bias"] is None:
            return total
        return total + call.elements(given["bias"])(np.unravel_index(places, call.shape)[1])

    return read


def _fetch(call: Call, source: Elements, *position: Places) -> Any:
    """Read elements that many turns share. They are computed once, and kept in an array."""
    scope, offsets = call.scope, source.offsets
    places = np.ravel_multi_index(np.broadcast_arrays(*position), offsets.shape)
    if isinstance(source.read, Memory) or offsets.size <= scope.unrolled:
        return source(places)
    return scope.through_array(source, np.arange(offsets.size), places)


def _search(call: Call) -> Read:
    """Find each value's place in one sorted table, by bisection."""
    given, scope = call.given, call.scope
    table = given["sorted_sequence" if "sorted_sequence" in given else "boundaries"]
    if len(shape := call.shape_of(table)) != 1 or given.get("sorter") is not None:
        raise NotImplementedError
    (length,), entries = shape, call.elements(table)
    is_right = given["right"] or given.get("side") == "right"
    dtype = torch.result_type(table, given["self"])
    wanted = call.reader(given["self"], dtype)

    def entry_at(position: Scalar) -> Scalar:
        if length <= scope.unrolled:
            return scope.pick(list(map(entries, range(length))), position)  # type: ignore[no-any-return]
        if isinstance(entries.read, Memory):
            first, step = int(entries.offsets[0]), int(entries.offsets[1] - entries.offsets[0])
            return entries.read.load(position * step + first)  # type: ignore[return-value]
        loop, turns = scope.loop_beside(0, length)
        return scope.graph.at(entries(turns), loop, position)

    def read(places: Places) -> Scalar:
        value, count = wanted(places), scope.graph.constant(0, INDEX)
        for step in (1 << bit for bit in reversed(range(length.bit_length()))):
            fits = count + step <= length
            entry = entry_at(where(fits, count + step, length) - 1).to(dtype)
            # Torch sorts NaN last.
            is_before = ~(entry > value) if is_right else ~(entry >= value)
            count = where(fits & is_before, count + step, count)
        return count.to(INT)

    return read


MATRICES: dict[str, Callable[[Call], Read]] = {
    "linalg_qr": _triangular_factor,
    "linalg_solve_triangular": _back_substitution,
    "convolution": _convolution,
    **dict.fromkeys(["searchsorted", "bucketize"], _search),
}
