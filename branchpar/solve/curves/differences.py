"""Finite-difference derivatives of a NumPy function, wrapped as a torch operator.

The operation has rules for ``vmap`` and for both modes of differentiation, and its derivative is
the same operation of the next order. So the solvers treat it as any other function.
"""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ...core.dispatch.ops import OWN_NAMESPACE
from ...core.placement import CPU

_MOST_RETRIES = 3
_MOST_RESCALING = 1e3
_MOST_BEND = 0.1
_MOST_NOISE = 1e-5  # As a share of the values.
_LONGEST_STEP = 0.01  # As a share of the parameter, or of 1 if that is more.
_Rows = Sequence[np.ndarray]  # The parameters, their two bounds and any data, for each problem.
_boxes: "WeakValueDictionary[int, BlackBox]" = WeakValueDictionary()  # By id.


class BlackBox:
    """Evaluates a NumPy ``function(p, *data)`` and its finite differences for many problems.

    Each value comes from a call for that problem alone. Differences come from calls for all
    problems at once, as long as such a call reproduces the values of the single calls.

    Args:
        eps: The rounding error of the values.
        step: The relative length of steps. By default, it is adapted to each parameter.
    """

    def __init__(self, function: Callable[..., np.ndarray], eps: float, step: Any) -> None:
        self._function, self._eps, self._step = function, eps, step
        self.broadcasts: bool | None = None
        _boxes[id(self)] = self

    def derivative(self, order: int, rows: _Rows, below: np.ndarray | None = None) -> np.ndarray:
        """Return the derivative of this order. ``below`` is that of ``order - 1``, if known.

        Each order adds an axis over the parameters.
        """
        if not order:
            return self._one_by_one(rows)
        below = self.derivative(order - 1, rows) if below is None else below
        is_batched = order == 1 and self._check_broadcast(rows, below)

        def evaluate(moved: _Rows) -> np.ndarray:
            values = self._at_once(moved, below.shape[1:]) if is_batched else None
            return self.derivative(order - 1, moved) if values is None else values

        eps = self._eps ** ((2 / 3) ** (order - 1))
        columns = range(rows[0].shape[1])
        return np.stack([self._slope(evaluate, rows, below, axis, eps) for axis in columns], 1)

    def _one_by_one(self, rows: _Rows) -> np.ndarray:
        calls = zip(rows[0].copy(), *rows[3:], strict=True)
        values = np.array([self._function(*call) for call in calls])
        return values.astype(np.result_type(values, float), copy=False)

    def _at_once(self, rows: _Rows, shape: tuple[int, ...]) -> np.ndarray | None:
        """Evaluate all problems in one broadcast call, or return None if the function cannot."""
        data = [np.moveaxis(part, 0, -2) if part.ndim > 1 else part[:, None] for part in rows[3:]]
        try:
            values = self._function(rows[0].T[..., None].copy(), *data)
        except Exception:  # It has run for single problems, so it only lacks this form.
            return None
        return values if values.shape == (len(rows[0]), *shape) else None

    def _check_broadcast(self, rows: _Rows, expected: np.ndarray) -> bool:
        """Tell whether one call for all problems gives the values of the single calls.

        A mean or an ``if`` may mix problems for some values only, so each batch is checked.
        """
        if self.broadcasts is False or len(expected) == 1 or expected.ndim != 2:
            return False
        values = self._at_once(rows, expected.shape[1:])
        self.broadcasts = False
        if values is not None:
            others = np.flatnonzero((values != expected).any(1))
            values, expected = values[others], expected[others]
            tolerance = 16 * self._eps * np.fmax.reduce(np.abs(expected), 1, keepdims=True)
            is_same = (np.abs(values - expected) <= tolerance) | (values == expected)
            self.broadcasts = bool((is_same | (np.isnan(values) & np.isnan(expected))).all())
        return self.broadcasts

    def _slope(
        self,
        evaluate: Callable[[_Rows], np.ndarray],
        rows: _Rows,
        values: np.ndarray,
        axis: int,
        eps: float,
    ) -> np.ndarray:
        """Return the finite difference by one parameter, retrying other steps if it is inexact.

        A parameter's size is a poor guide to its step if it is near 0, or is an origin like a date.
        """
        size = np.abs(rows[0][:, axis])
        share = eps ** (1 / 3) if self._step is None else self._step
        share = np.broadcast_to(share, rows[0].shape)[:, axis]
        step = share * np.where(size == 0, 1, size)
        slope, rounding, bend = _difference(evaluate, rows, values, axis, step, eps)
        is_open = np.full(len(size), self._step is None) & (rows[1][:, axis] < rows[2][:, axis])
        for _ in range(_MOST_RETRIES):
            # Values that have changed much, and not along a line, are no mere noise.
            error, is_far = rounding + bend, (bend > _MOST_BEND) & (rounding * _MOST_NOISE < eps)
            factor = np.where(is_far, 0, (rounding / bend) ** (1 / 3))
            wanted = step * np.clip(factor, 1 / _MOST_RESCALING, _MOST_RESCALING)
            # A step without any effect is tried again as if the parameter were of size 1.
            wanted = np.where(np.isinf(rounding), share * np.maximum(size, 1), wanted)
            wanted = np.minimum(wanted, _LONGEST_STEP * np.maximum(size, 1))
            is_open &= (error > eps**0.55) & (np.abs(np.log2(wanted / step)) > 1)
            if not len(index := np.flatnonzero(is_open)):
                break
            some = [part[index] for part in rows]
            tried = _difference(evaluate, some, values[index], axis, wanted[index], eps)
            # A step that jumps over a peak hides its error, so any shorter one is better.
            limit = np.where(wanted < step, np.minimum(error, _MOST_BEND), error)
            is_better = tried[1] + tried[2] < np.where(is_far, np.inf, limit)[index]
            is_open[index], best = is_better, (slope, rounding, bend, step)
            for old, new in zip(best, (*tried, wanted[index]), strict=True):
                old[index[is_better]] = new[is_better]
        return slope


def _difference(
    evaluate: Callable[[_Rows], np.ndarray],
    rows: _Rows,
    values: np.ndarray,
    axis: int,
    step: np.ndarray,
    eps: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a three-point finite difference, and its errors from rounding and from curvature.

    The points lie on both sides, or next to a bound on the side with more room.
    """
    p, lower, upper = (part[:, axis] for part in rows[:3])
    above, below = upper - p, p - lower
    inwards = np.minimum(step, np.maximum(above, below) / 2) * np.where(above >= below, 1, -1)
    is_central = np.minimum(above, below) >= step
    lengths, changes = [], []
    for move in (np.where(is_central, step, inwards), np.where(is_central, -step, 2 * inwards)):
        moved = rows[0].copy()
        moved[:, axis] = np.clip(p + move, lower, upper)
        lengths.append(moved[:, axis] - p)
        changes.append((evaluate([moved, *rows[1:]]) - values).reshape(len(p), -1))
    (a, b), (first, second) = lengths, changes
    slope = first * (b / (b - a) / a)[:, None]
    slope += second * (a / (a - b) / b)[:, None]
    level = values.reshape(len(p), -1)
    if not np.isfinite(slope.sum()):  # The function ends on one side, or the bounds leave no room.
        one_sided = np.where(np.isfinite(first), first / a[:, None], second / b[:, None])
        is_known = np.isfinite(slope)
        slope = np.where(is_known, slope, one_sided)
        slope[lower == upper] = 0
        first, second, level = (np.where(is_known, part, 0) for part in (first, second, level))
    squares = _dot(first, first) / a**2 + _dot(second, second) / b**2
    bend = np.abs(1 - 2 * _dot(first, second) / (a * b) / squares)
    rounding = eps * np.sqrt(_dot(level, level) / squares) / step
    is_flat = squares == 0
    rounding, bend = np.where(is_flat, np.inf, rounding), np.where(is_flat, 0, bend)
    return slope.reshape(values.shape), rounding, bend


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first.conj(), second).real


def _on_tensors(
    box: int, order: int, below: Tensor | None, p: Tensor, bounds: Tensor | None, data: list[Tensor]
) -> Tensor:
    if bounds is None:
        bounds = p.new_tensor([-torch.inf, torch.inf]).expand(*p.shape, 2)

    def as_rows(tensor: Tensor) -> np.ndarray:
        rows = tensor.detach().reshape(-1, *tensor.shape[p.dim() - 1 :])
        wide = torch.promote_types(rows.dtype, torch.float64)
        return rows.to(CPU, wide, copy=tensor is not below).resolve_conj().numpy()

    # Values that were rounded to float32 cannot be subtracted from the function's own.
    exact = None if below is None or p.dtype is not torch.float64 else as_rows(below)
    rows = list(map(as_rows, (p, *bounds.unbind(-1), *data)))
    with np.errstate(all="ignore"):  # A trial may overflow, and is then refused.
        array = _boxes[box].derivative(order, rows, exact)
    result = torch.from_numpy(array).reshape(p.shape[:-1] + array.shape[1:])
    return result.to(p.device, p.dtype.to_complex() if result.is_complex() else p.dtype)


def _with_batch_in_front(size: int, value: Any, dim: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_with_batch_in_front(size, *pair) for pair in zip(value, dim, strict=True)]
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)


def _under_vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
    return _numpy_call(*_with_batch_in_front(info.batch_size, inputs, dims)), 0


# As an operation, it can be traced. The tag keeps it out of CUDA graphs.
_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define(
    "numpy_call(int box, int order, Tensor? below, Tensor p, Tensor? bounds, Tensor[] data) "
    "-> Tensor",
    tags=[torch.Tag.data_dependent_output],
)
_library.impl("numpy_call", _on_tensors, "CompositeExplicitAutograd")
_numpy_call = getattr(torch.ops, OWN_NAMESPACE).numpy_call.default
torch.library.register_vmap(_numpy_call, _under_vmap, lib=_library)


class Derivative(torch.autograd.Function):
    """A ``BlackBox``'s derivative of some order, as a function that torch can differentiate.

    Call ``apply(box, order, below, p, bounds, *data)``, with a pair of bounds for each parameter,
    or None.

    All tensors have the same leading axes, which count the problems.
    """

    @staticmethod
    def forward(box: BlackBox, order: int, below: Tensor | None, *tensors: Any) -> Tensor:
        return _numpy_call(id(box), order, below, *tensors[:2], [*tensors[2:]])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.box, ctx.order = inputs[:2]
        ctx.save_for_backward(output, *inputs[3:])
        ctx.save_for_forward(output, *inputs[3:])

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return Derivative.apply(*_with_batch_in_front(info.batch_size, inputs, dims)), 0

    @staticmethod
    def _next(ctx: Any) -> Tensor:
        """Return the derivative of the output, shaped (..., parameters, values)."""
        output, *tensors = ctx.saved_tensors
        slopes = Derivative.apply(ctx.box, ctx.order + 1, output.detach(), *tensors)
        return slopes.reshape(*tensors[0].shape, -1)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        slopes = Derivative._next(ctx)
        change = tangents[3][..., None, :].to(slopes.dtype) @ slopes
        return change.reshape(ctx.saved_tensors[0].shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[5:]):
            raise RuntimeError(
                "f is not written in torch, so there is no gradient by xdata.\nDetach xdata, or "
                "write f in torch."
            )
        slopes = Derivative._next(ctx)
        by_p = (slopes.conj() * gradients[0].reshape(*slopes.shape[:-2], 1, -1)).sum(-1).real
        return None, None, None, by_p, *[None] * (len(ctx.needs_input_grad) - 4)
