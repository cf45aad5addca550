"""Lowering rules for QR, triangular solves, convolutions and sorted searches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ...codegen.scalars import INDEX, INT, Scalar, where
from .elements import ArgumentBuffer, Elements, Places, Read, choose
from .rules import OpCall, fold


def _as_function(call: OpCall, name: str) -> Scalar:
    elements, graph = call.elements(call.arguments[name]), call.scope.graph
    (matrix,) = elements.offsets
    height, width = matrix.shape
    return graph.function(elements.read(matrix), graph.loop(height, 1), graph.loop(width, 0))


def _triangular_factor(call: OpCall) -> Read:
    (_, height, width), scope = call.shape_of(call.arguments["A"]), call.scope
    sizes = width * width, height, width
    factor = scope.graph.add("householder", (_as_function(call, "A"),), call.dtype, sizes)
    return lambda places: scope.graph.add("pick", (factor, scope.index(places)), call.dtype)


def _back_substitution(call: OpCall) -> Read:
    (_, width, _), scope = call.shape, call.scope
    functions = _as_function(call, "self"), _as_function(call, "B")
    unknowns = scope.graph.add("substitute", functions, call.dtype, (width, width))
    return lambda places: scope.graph.add("pick", (unknowns, scope.index(places)), call.dtype)


def _convolution(call: OpCall) -> Read:
    """Lower a 1-D convolution to a sum over its input channels and taps."""
    arguments, scope = call.arguments, call.scope
    if arguments["transposed"] or len(call.shape) != 3:
        raise NotImplementedError
    signal, weight = (call.elements(arguments[name]) for name in ("input", "weight"))
    stride, padding, dilation = (arguments[name][0] for name in ("stride", "padding", "dilation"))
    outputs, channels, taps = weight.offsets.shape
    length, zero = signal.offsets.shape[-1], scope.constant(0, call.dtype)

    def term(places: Places, k: Places) -> Any:
        sample, output, position = np.unravel_index(places, call.shape)
        channel = output // (outputs // arguments["groups"]) * channels + k // taps
        source = position * stride - padding + k % taps * dilation
        value = _fetch(call, signal, sample, channel, np.clip(source, 0, length - 1))
        if not np.all(is_inside := (source >= 0) & (source < length)):
            value = choose(scope.index(np.asarray(is_inside, int)).ne(0), value, zero)
        return value * weight.read(weight.offsets[output, k // taps, k % taps])

    def read(places: Places) -> Any:
        total = fold(scope, "sum", places, channels * taps, partial(term, places))
        if arguments["bias"] is None:
            return total
        return total + call.elements(arguments["bias"])(np.unravel_index(places, call.shape)[1])

    return read


def _fetch(call: OpCall, source: Elements, *position: Places) -> Any:
    """Read elements that many loop iterations share, computing each once into an array."""
    scope, offsets = call.scope, source.offsets
    places = np.ravel_multi_index(np.broadcast_arrays(*position), offsets.shape)
    if isinstance(source.read, ArgumentBuffer) or offsets.size <= scope.unrolled:
        return source(places)
    return scope.through_array(source, np.arange(offsets.size), places)


def _search(call: OpCall) -> Read:
    """Lower ``searchsorted`` or ``bucketize`` on a 1-D table to a binary search."""
    arguments, scope = call.arguments, call.scope
    table = arguments["sorted_sequence" if "sorted_sequence" in arguments else "boundaries"]
    if len(shape := call.shape_of(table)) != 1 or arguments.get("sorter") is not None:
        raise NotImplementedError
    (length,), entries = shape, call.elements(table)
    is_right = arguments["right"] or arguments.get("side") == "right"
    dtype = torch.result_type(table, arguments["self"])
    wanted = call.reader(arguments["self"], dtype)

    def entry_at(position: Scalar) -> Scalar:
        if length <= scope.unrolled:
            return scope.pick(list(map(entries, range(length))), position)  # type: ignore[no-any-return]
        if isinstance(entries.read, ArgumentBuffer):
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


# Only for ``methods.triangular``, which calls each in one way, and takes any signs for R's rows.
FACTORISATIONS = {"linalg_qr": _triangular_factor, "linalg_solve_triangular": _back_substitution}
MATRICES: dict[str, Callable[[OpCall], Read]] = {
    "convolution": _convolution,
    **dict.fromkeys(["searchsorted", "bucketize"], _search),
}
