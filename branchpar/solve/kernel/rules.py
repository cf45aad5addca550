"""Lowering rules that give the scalar expression of an elementwise op, a reduction or a product."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...codegen.complexes import COMPLEX, Complex, by_part
from ...codegen.formulas import ARITHMETIC, PREDICATES, maximum, minimum
from ...codegen.scalars import BOOL, Scalar, where
from ...core import internals
from ...core.dispatch.ops import Op
from .elements import Elements, Places, Read, Scope, choose

_MOST_SIDE_BY_SIDE = 65
_FOLDS: dict[str, Any] = {"sum": add, "prod": ARITHMETIC["mul"], "amax": maximum, "amin": minimum}


class OpCall(NamedTuple):
    """A traced operation as passed to a lowering rule: its arguments, and result shape and dtype.

    Attributes:
        position: The index of the result to lower, if the operation has several.
        operands: By a tensor's id, its symbolic elements at the time of the call.
        literals: By a tensor's id, its values, if they depend on no input.
    """

    scope: Scope
    op: Op
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    position: int
    operands: dict[int, Elements]
    literals: dict[int, Tensor]
    drops_zeros: bool

    @property
    def arguments(self) -> dict[str, Any]:
        named = internals.default_arguments(self.op.operator) | self.op.named
        return {name: value for name, value in named.items() if name not in ("out", "grad_input")}

    def elements(self, tensor: Tensor) -> Elements:
        return self.operands[id(tensor)]

    def shape_of(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the shape that an argument had at the call. It may have changed in place since."""
        return self.elements(tensor).offsets.shape

    def reader(self, value: Any, dtype: torch.dtype, shape: Any = None) -> Read:
        """Return a function that reads an argument's elements, cast and broadcast to the result."""
        if not isinstance(value, Tensor):
            return lambda _: self.scope.cast(value, dtype)
        elements = self.elements(value).expand(self.shape if shape is None else shape)
        return lambda places: self.scope.cast(elements(places), dtype)


def _elementwise(call: OpCall) -> Read:
    arguments = list(call.arguments.values())
    dtypes = [argument.dtype for argument in arguments if isinstance(argument, Tensor)]
    dtype = call.dtype
    if call.name in PREDICATES:
        dtype = torch.result_type(*arguments[:2]) if len(arguments) > 1 else dtypes[0]
    elif any(operand.is_complex for operand in dtypes):
        dtype = dtype.to_complex()
    formula: Any = (COMPLEX if dtype.is_complex else _REAL).get(call.name)
    if formula is None:
        raise NotImplementedError
    # Formulas take numbers as they are, except in the first place.
    readers = [
        call.reader(argument, dtype)
        if isinstance(argument, Tensor) or (not i and call.name != "pow")
        else None
        for i, argument in enumerate(arguments)
    ]
    pairs = list(zip(readers, arguments, strict=True))
    return lambda places: formula(*[read(places) if read else argument for read, argument in pairs])


def _selection(call: OpCall, *names: str) -> Read:
    condition, chosen, other = map(call.arguments.__getitem__, names)
    readers = [call.reader(condition, BOOL), *(call.reader(v, call.dtype) for v in (chosen, other))]
    return lambda places: choose(*[read(places) for read in readers])


def _copy(call: OpCall, name: str) -> Read:
    return call.reader(call.arguments.get(name, 0), call.dtype)


def fold(scope: Scope, op: str, places: Places, length: int, term: Read) -> Any:
    """Reduce ``term(k)`` over ``range(length)`` with ``op``, for the result's ``places``."""
    if length <= scope.unrolled:
        terms = [term(k) for k in range(length)]
        return reduce(partial(by_part, _FOLDS[op]), terms)
    if np.ndim(places) and np.size(places) * length > scope.most_nested:
        raise NotImplementedError
    loop, turns = scope.loop_beside(places, length)
    return by_part(lambda part: scope.graph.reduce(op, part, loop), term(turns))


def _rows_of(elements: Elements, dims: Any) -> np.ndarray:
    """Return a reduction's input offsets as a matrix, with a row for each element of its result."""
    offsets = np.atleast_1d(elements.offsets)
    dims = [dims] if isinstance(dims, int) else dims or range(offsets.ndim)
    moved = np.moveaxis(offsets, sorted(dim % offsets.ndim for dim in dims), range(-len(dims), 0))
    return moved.reshape(math.prod(moved.shape[: -len(dims)]), math.prod(moved.shape[-len(dims) :]))


def _reduction(call: OpCall, op: str, before: Callable[..., Any] | None = None) -> Read:
    """Lower a reduction along ``dim``, and return the function that reads its result's elements.

    ``before`` transforms each element, given the element, its result's places and its index.
    """
    scope, elements = call.scope, call.elements(call.arguments["self"])
    rows = _rows_of(elements, call.arguments.get("dim"))
    if call.dtype.is_complex and op != "sum":
        raise NotImplementedError

    def term(places: Places, k: Places) -> Any:
        value = elements.read(rows[places, k])
        return before(value, places, k) if before else scope.cast(value, call.dtype)

    if not rows.size:
        return lambda _: int(op != "sum" and call.name != "any")
    count, length = rows.shape

    def total(places: Places) -> Any:
        return fold(scope, op, places, length, partial(term, places))

    def side_by_side(places: Places) -> Any:
        return scope.pick(list(map(total, range(count))), scope.index(places))

    if not scope.has_arrays or min(count, length) <= scope.unrolled:
        return total
    # A few long rows share one loop, whose lanes then read neighbouring elements.
    is_flat = count <= _MOST_SIDE_BY_SIDE and 2 * count < length
    return partial(scope.through_array, side_by_side if is_flat else total, np.arange(count))


def _extreme(call: OpCall) -> Read:
    if "other" in call.arguments:
        raise NotImplementedError
    best = _reduction(call, f"a{call.name[-3:]}", lambda value, *_: value)
    if not call.position and not call.name.startswith("arg"):
        return best

    def turn_if_best(value: Scalar, places: Places, k: Places) -> Scalar:
        return where(value.eq(best(places)) | value.isnan(), call.scope.index(k), 2**30)

    return _reduction(call, "amin", turn_if_best)


def _variance(call: OpCall) -> Read:
    if call.arguments["self"].is_complex():
        raise NotImplementedError
    count, correction = _count(call), call.arguments["correction"]
    total = _reduction(call, "sum")
    freedom = max(0, count - (1 if correction is None else correction))

    def square(value: Scalar, places: Places, _: Places) -> Scalar:
        return (gap := value - total(places) / count) * gap

    squares, power = _reduction(call, "sum", square), 1 if call.name == "var" else 0.5
    return lambda places: ARITHMETIC["pow"](squares(places) / freedom, power)


def _count(call: OpCall) -> int:
    return math.prod(call.shape_of(call.arguments["self"])) // math.prod(call.shape)


def _mean(call: OpCall) -> Read:
    total, count = _reduction(call, "sum"), _count(call)
    return lambda places: call.scope.cast(total(places), call.dtype) / count


def _norm(call: OpCall) -> Read:
    order, power = call.arguments["ord"], ARITHMETIC["pow"]

    def size(value: Any, *_: Any) -> Any:
        return (COMPLEX if isinstance(value, Complex) else ARITHMETIC)["abs"](value)

    if order == 0 or not call.arguments["self"].numel():
        raise NotImplementedError
    if math.isinf(order):
        return _reduction(call, "amax" if order > 0 else "amin", size)
    total = _reduction(call, "sum", lambda value, *_: power(size(value), order))
    return lambda places: power(total(places), 1 / order)


def _product(call: OpCall) -> Read:
    left, right = (call.elements(operand) for operand in call.arguments.values())
    length = left.offsets.shape[-1]
    rows, columns = left.offsets, right.offsets
    if columns.ndim > 1:
        rows, columns = rows[..., None, :], columns.swapaxes(-1, -2)[..., None, :, :]
    rows, columns = (np.broadcast_to(offsets, (*call.shape, length)) for offsets in (rows, columns))

    def term(places: Places, k: Places) -> Any:
        first = left.read(rows.flat[places * length + k])
        first = first.conj() if call.name == "vdot" and isinstance(first, Complex) else first
        return first * right.read(columns.flat[places * length + k])

    return lambda at: fold(call.scope, "sum", at, length, partial(term, at)) if length else 0


def _scan(call: OpCall, op: str) -> Read:
    scope, read = call.scope, call.reader(call.arguments["self"], call.dtype)
    shape, dim = call.shape or (1,), call.arguments["dim"]
    length, step = shape[dim], math.prod(shape[dim:][1:])
    if call.dtype.is_complex and op != "sum":
        raise NotImplementedError

    def total(places: Places) -> Any:
        turn = places // step % length
        first = places - turn * step
        if length <= scope.unrolled:
            sums = [read(first)]
            for k in range(1, int(np.max(turn)) + 1):
                sums.append(_FOLDS[op](sums[-1], read(first + k * step)))
            return scope.pick(sums, scope.index(turn))
        loop, turns = scope.loop_beside(0, length)
        starts = np.unique(first)
        at = partial(scope.graph.at, loop=loop, position=scope.index(turn), op=op)
        if len(starts) > scope.unrolled:
            raise NotImplementedError
        sums = [by_part(at, read(start + turns * step)) for start in starts]
        return scope.pick(sums, scope.index(starts.searchsorted(first)))

    return total


def _truth(value: Any, *_: Any) -> Scalar:
    if isinstance(value, Complex):
        raise NotImplementedError
    return value.to(BOOL)


def _addcmul(x: Scalar, first: Scalar, second: Scalar, value: float) -> Scalar:
    """Return ``x + value * first * second``, rounded once, as torch's ``addcmul`` is.

    Other products must not be fused so: ``a * b - a * b`` has to be 0.
    """
    first = -first if value == -1 else first * value
    product = first * second
    if product.op != "*" or x.op == "constant" or not x.dtype.is_floating_point:
        return x + product
    return first.call("fma", second, x)


_REAL = ARITHMETIC | PREDICATES | {"addcmul": _addcmul}
RULES: dict[str, Callable[[OpCall], Read]] = {
    **dict.fromkeys([*_REAL, *COMPLEX], _elementwise),
    **dict.fromkeys(["clone", "_to_copy", "lift_fresh_copy"], lambda call: _copy(call, "self")),
    "copy": lambda call: _copy(call, "src"),
    **dict.fromkeys(["fill", "zero"], lambda call: _copy(call, "value")),
    "where": lambda call: _selection(call, "condition", "self", "other"),
    "masked_fill": lambda call: _selection(call, "mask", "value", "self"),
    **{name: partial(_reduction, op=name) for name in _FOLDS},
    **dict.fromkeys(["max", "min", "argmax", "argmin"], _extreme),
    **dict.fromkeys(["var", "std"], _variance),
    "any": partial(_reduction, op="amax", before=_truth),
    "all": partial(_reduction, op="amin", before=_truth),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot"], _product),
    **{f"cum{name}": partial(_scan, op=name) for name in ("sum", "prod")},
}
