"""Solve problems of unequal length as one batch, if padding them changes none of their residuals.

The last sample of each short problem is repeated, with an infinite ``sigma``. That is exact for a
function that treats each sample by itself or looks only backwards, and not for one that takes a
mean. Unless all its operations are elementwise, each problem is checked without the padding.
"""

import copy
from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..core import arrays, trees
from ..core.dispatch.modes import FunctionTracer
from ..core.each import Each
from ..core.placement import CPU
from .data.arrays import Data, is_number, number_as_data
from .data.problems import Group, Parts, Problems, form_of, stacked
from .data.unknowns import Unknowns
from .function.batched import attempt
from .function.grad_check import select
from .function.pure import PureFunction
from .modes import solver_modes
from .solution import Solution, amended

_MOST_WASTE = 16  # Padding may multiply the samples by this, once they are many.
_FEW_SAMPLES = 2**22
_SAMPLES_CHECKED_AT_ONCE = 2**20
_FEW_FOR_VMAP = 4
# Torch has no tag that calls these pointwise, or has it under another name.
_ELEMENTWISE = (
    "get rdiv truediv rtruediv rpow and or invert to float double zeros_like ones_like "
    "resolve_conj view_as_real"
)


def solve_padded(solve: Callable[[Any], Solution], arguments: Parts) -> Solution:
    """Solve problems of unequal length as one padded batch if that is exact, or else unpadded."""
    leaves = trees.leaves(arguments.args, (Each,))
    padding = None
    if any(isinstance(leaf, Each) and isinstance(leaf.values, list | dict) for leaf in leaves):
        with solver_modes(), attempt():  # The solver says what is wrong with bad arguments.
            with torch.enable_grad():
                candidate = _Padding(Problems(arguments))
            padding = candidate if candidate.is_exact_near_start() else None
    if padding is None:
        return solve(arguments)
    fit = solve(padding.problems)
    is_exact = False
    with solver_modes(), attempt():
        is_exact = padding.is_elementwise() or padding.is_exact_for(fit)
    if not is_exact:
        return solve(arguments)
    return amended(fit, "Padded the problems to one length.", fun=lambda: padding.cut_off(fit.fun))


def _keeps_samples_apart(name: str, result: Any, length: int) -> bool:
    """Tell whether a torch call is elementwise over the samples, or only reads their metadata."""
    if not isinstance(result, Tensor):
        return name.startswith("is_") or isinstance(result, torch.dtype | torch.device)
    operator = getattr(torch.ops.aten, name, None)
    overloads = [getattr(operator, variant) for variant in operator.overloads()] if operator else []
    is_tagged = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return length in result.shape and (is_tagged or name in _ELEMENTWISE.split())


class _Padding:
    """Pads problems to one length. Raises a ValueError if they differ in anything else.

    Attributes:
        problems: The same problems as one group.
    """

    def __init__(self, problems: Problems) -> None:
        self._lengths: list[int] = []
        self._padded: list[Data] = []
        parts = problems.filled(self._joined)
        others = trees.leaves((parts.x0, parts.bounds))
        if not self._lengths or any(leaf is data for leaf in others for data in self._padded):
            raise ValueError("the samples are not all that differs")
        self._counts = torch.tensor(self._lengths, device=CPU)
        self._is_padding = torch.arange(max(self._lengths), device=CPU) >= self._counts[:, None]
        group = Group(parts._replace(sigma=self._sigma(parts.sigma)), problems.count, None)
        self.problems = copy.copy(problems)
        self.problems.groups = [group]
        unknowns = Unknowns(group)
        if unknowns.module_params:  # The solve would write to the modules before the last check.
            raise ValueError("the unknowns are modules")
        self._function = function = PureFunction(unknowns, CPU)
        if function.shape != (max(self._lengths), *[2] * function.is_complex):
            raise ValueError("the residuals are not one for each sample")
        self._are_own = [bool(data.axes) for data in function.inputs]

    def _joined(self, values: list[Any]) -> Any:
        """Stack the problems' values of one argument, and pad them if their lengths differ."""
        first = values[0]
        if not isinstance(first, Data) or all(value.shape == first.shape for value in values):
            opened: list[Any] = list(map(trees.unpack, values))
            forms = {
                (type(value), repr(tree and tree[1]))
                for value, tree in zip(values, opened, strict=True)
            }
            if opened[0] is not None and len(forms) == 1:
                columns = zip(*(parts for parts, _ in opened), strict=True)
                return trees.repack(first, opened[0][1], [self._joined([*c]) for c in columns])
            if len(set(map(form_of, values))) > 1:
                raise ValueError("the problems differ in form")
            return stacked(values)
        lengths = [value.shape[-1] for value in values]
        self._lengths = self._lengths or lengths
        size = max(lengths) * len(lengths)
        is_wasteful = size > max(_FEW_SAMPLES, _MOST_WASTE * sum(lengths))
        kinds = {(value.tensor.dtype, value.is_weak) for value in values}
        if lengths != self._lengths or not min(lengths) or is_wasteful or len(kinds) > 1:
            raise ValueError("the lengths do not suit padding")
        samples = torch.cat([value.live for value in values], -1)
        counts = torch.tensor(lengths, device=samples.device)[:, None]
        places = torch.arange(max(lengths), device=samples.device).minimum(counts - 1)
        places = places + counts.cumsum(0) - counts
        padded = arrays.indexed(samples, lambda tensor: tensor[..., places]).movedim(-2, 0)
        self._padded.append(data := first.like(padded, 1))
        data.has_gaps = any(value.has_gaps for value in values)
        return data

    def _sigma(self, sigma: Any) -> Data:
        """Return ``sigma`` for each sample, infinite in the padding."""
        if sigma is None or (is_number(sigma) and sigma > 0):
            sigma = number_as_data(sigma or 1)
        if not any(sigma is data for data in self._padded):
            if sigma.shape.numel() != 1 or not (sigma.axes or sigma.tensor.item() > 0):
                raise ValueError("sigma is neither a number nor one for each sample")
            sigma = sigma.like(sigma.live.reshape(-1, 1), 1)
        if len(sigma.shape) != 1:
            raise ValueError("sigma is a matrix")
        is_padding = self._is_padding.to(sigma.live.device)
        return sigma.like(torch.where(is_padding, torch.inf, sigma.live.double()), 1)

    def _inputs(self, rows: Tensor) -> list[Tensor]:
        pairs = zip(self._function.inputs, self._function.dtypes, strict=True)
        return [data.rows(rows).to(CPU, dtype) for data, dtype in pairs]

    def is_elementwise(self) -> bool:
        """Tell whether the function treats each sample by itself, and never asks for the length."""
        function, length, verdicts = self._function, max(self._lengths), []

        def watch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = func(*args, **kwargs)
            if any(length in tensor.shape for tensor in trees.tensors_in((args, kwargs))):
                verdicts.append(_keeps_samples_apart(func.__name__.strip("_"), result, length))
            return result

        if function.reads:  # Another problem may take another branch.
            return False
        x = function.unknowns.start(slice(0, 1), CPU, function.precision)[0]
        inputs = select(self._inputs(torch.tensor([0], device=CPU)), self._are_own, 0)
        with attempt(), FunctionTracer(watch):
            function.unguarded(x, *inputs)
            return all(verdicts)
        return False

    def is_exact_near_start(self) -> bool:
        """Tell whether padding keeps the residuals of the shortest problem, near its start.

        At the start itself, terms are often 0.
        """
        function, row = self._function, self._lengths.index(min(self._lengths))
        x, lower, upper = function.unknowns.load(slice(row, row + 1), CPU, function.precision)
        x = x + 0.01 * torch.where(x == 0, 1, x.abs())
        x = x.clamp(lower, upper) if function.unknowns.is_bounded else x
        return self._is_exact(torch.tensor([row], device=CPU), x)

    def is_exact_for(self, fit: Solution) -> bool:
        """Tell whether padding keeps the residuals of every problem, at its solution.

        A term may act in only one of them.
        """
        count = len(self._lengths)
        x = torch.cat([part.detach().reshape(count, -1) for part in trees.leaves(fit.x)], 1)
        x, order = x.to(CPU, self._function.precision), self._counts.argsort()
        chunks = order.split(1 + _SAMPLES_CHECKED_AT_ONCE // max(self._lengths))
        return all(self._is_exact(rows, x[rows]) for rows in chunks)

    def _is_exact(self, rows: Tensor, x: Tensor) -> bool:
        """Compare the residuals with and without padding, for problems sorted by length."""
        function, inputs = self._function, self._inputs(rows)
        are_padded = [any(data is other for other in self._padded) for data in function.inputs]
        padded = self._evaluate(function, x, inputs)
        # The residuals of a perfect fit are rounding, of the size that x's last digits make.
        blur = (self._evaluate(function, x * (1 - 64 * function.eps), inputs) - padded).abs()
        blur += 1024 * function.eps * padded.abs()
        tolerance = blur.nan_to_num(0, 0).flatten(1).amax(1).view(-1, *[1] * (padded.dim() - 1))
        short, lengths = copy.copy(function), [self._lengths[row] for row in rows.tolist()]

        def agrees(call: Callable[..., Tensor]) -> bool:
            expected, stop = padded.clone(), 0
            for length, alike in groupby(lengths):
                some = slice(stop, stop := stop + len([*alike]))
                pairs = zip(select(inputs, self._are_own, some), are_padded, strict=True)
                cut = [tensor[..., :length] if is_padded else tensor for tensor, is_padded in pairs]
                short.shape = torch.Size([length, *function.shape[1:]])
                residuals = self._evaluate(call, x[some], cut)
                if residuals.shape[1:] != short.shape:
                    return False
                expected[some, :length] = residuals
            is_same = ((padded - expected).abs() <= tolerance) | (padded == expected)
            return bool((is_same | (padded.isnan() & expected.isnan())).all())

        with attempt():  # It is several times as quick, and enough for most functions.
            if agrees(short.unguarded):
                return True
        return agrees(short)

    def _evaluate(self, call: Callable[..., Tensor], x: Tensor, inputs: list[Tensor]) -> Tensor:
        if len(x) > _FEW_FOR_VMAP:
            dims = 0, *(0 if is_own else None for is_own in self._are_own)
            with attempt():
                return torch.vmap(call, dims)(x, *inputs)
        return torch.stack([call(x[i], *select(inputs, self._are_own, i)) for i in range(len(x))])

    def cut_off(self, residuals: Tensor) -> Tensor:
        """Return the residuals with NaN past each problem's end."""
        is_padding = self._is_padding.repeat_interleave(1 + self._function.is_complex, 1)
        return residuals.masked_fill(is_padding.to(residuals.device).view_as(residuals), torch.nan)
