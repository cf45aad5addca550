"""``curve_fit(shared=...)``: one value of some parameters for all curves, and the errors.

Joint steps find the shared values. With those fixed, the usual solver then confirms each curve.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...core.placement import CPU
from ...core.summary import plural
from .. import plan
from ..covariance import CHANGED, covariance_of, inverse_root, stderr_of
from ..data.arrays import Data, home_of
from ..data.gather import GroupMerger
from ..data.problems import Group, Parts, Problems
from ..data.unknowns import Unknowns, UnknownsLayout
from ..function.batched import batch
from ..function.pure import PureFunction
from ..function.tasks import Residuals
from ..methods.levenberg import Levenberg
from ..methods.linear import LEAST_CURVATURE, linearize
from ..modes import solver_modes
from ..solution import Solution, amended
from ..status import Status
from .joint import EPS, Blocks, JointProblem

_STEPS_IN_A_ROW = 40  # A curve that is still far off then gets on faster alone.
_MOST_ESCAPES = 2


def fit_shared(
    solve: Callable[..., Solution],
    shared: Sequence[str],
    options: dict[str, Any],
    arguments: Parts | Problems,
) -> Solution:
    """Fit all curves together. ``solve(problems, **options)`` fits each by itself."""
    problems = arguments if isinstance(arguments, Problems) else Problems(arguments, "f")
    options = dict(options)
    wanted = options.pop("differentiable", None)
    if not problems.count:
        return solve(problems, **options)
    with solver_modes():
        curves = _Curves(problems, shared, options)
    if torch.is_grad_enabled() and (wanted or (wanted is None and curves.needs_gradient)):
        raise ValueError(
            "a fit with shared parameters has no gradients.\nPass differentiable=False, or detach "
            "the tensors that it uses."
        )
    with torch.no_grad():
        return curves.solve(lambda pinned: solve(pinned, **options))


class _GroupBlocks:
    """Evaluates the curves of one group, in float64 and in chunks."""

    def __init__(self, group: Group, options: dict[str, Any]) -> None:
        self.unknowns = unknowns = Unknowns(group)
        self.rows = (
            torch.arange(group.count, device=CPU) if group.members is None else group.members
        )
        home = home_of([*group.arrays, *unknowns.data])
        self.device = plan.chosen_devices(options.get("devices", "auto"), home)[0]
        function = PureFunction(group, unknowns, self.device, "f", torch.float64)
        self.task = task = Residuals(group, function)
        self._batched, self._shared = batch(task, self.device), task.load(None, self.device)
        robust = options.get("loss", "linear"), options.get("f_scale", 1.0)
        self.method = Levenberg(0, None, None, None, function.eps, True, *robust)
        size = 8 * (self._batched.elements + self.method.elements(task.size, task.samples))
        most = options.get("chunk_size") or plan.largest_chunk([self.device], size)
        self._chunks = plan.cut(group.count, most)

    def _evaluate(self, inputs: list[Tensor], x: Tensor) -> tuple[Tensor, ...]:
        return self._batched.evaluate(x, *inputs)

    def blocks(self, point: Sequence[Tensor], order: Tensor, least: float) -> Blocks:
        """Linearise each curve at ``point``, x with its bounds, in this order of parameters."""
        task, method, parts = self.task, self.method, []
        for chunk in self._chunks:
            x, lower, upper = (values[chunk].to(self.device) for values in point)
            inputs = task.merge(task.load(chunk, self.device), self._shared)
            rows = method.rows_at(x, lower, upper, partial(self._evaluate, inputs))
            linear = linearize(rows, method.loss, method.f_scale, method.eps, least)
            factor, size = (linear.upper * linear.norms[:, None])[..., order.tolist()], linear.size
            parts.append((size.square() / 2, factor, linear.right * size[:, None]))
        return Blocks(*(torch.cat(column).to(CPU) for column in zip(*parts, strict=True)))


class _Curves:
    """Fits the curves of all groups together, except those that are not finite at the start."""

    def __init__(self, problems: Problems, shared: Sequence[str], options: dict[str, Any]) -> None:
        self._problems, self._options = problems, options
        self._groups = groups = [_GroupBlocks(group, options) for group in problems.groups]
        self.needs_gradient = any(d.live.requires_grad for g in groups for d in g.task.inputs)
        self._layout = layout = groups[0].unknowns.layout
        if any(group.unknowns.layout != layout for group in groups):
            raise ValueError("with shared, p0 needs one shape for all curves.\nPad its vectors.")
        is_shared = _is_among(layout, shared)
        self._order, self._private = is_shared.int().argsort(stable=True), int((~is_shared).sum())
        self._places = torch.cat([group.rows for group in groups]).argsort()

        loads = [g.unknowns.load(slice(0, len(g.rows)), CPU, torch.float64) for g in groups]
        if not groups[0].unknowns.is_bounded:
            loads = [[x, *(torch.full_like(x, s * torch.inf) for s in (-1, 1))] for x, *_ in loads]
        x, lower, upper = (torch.cat(column)[self._places] for column in zip(*loads, strict=True))
        self._lower = torch.where(is_shared, lower.amax(0), lower)
        self._upper = torch.where(is_shared, upper.amin(0), upper)
        if (self._lower > self._upper).any():
            raise ValueError("the curves' bounds leave a shared parameter no value.\nWiden them.")
        x = torch.where(is_shared, x.nanmedian(0).values, x)
        self._start, self._is_shared = x.clamp(self._lower, self._upper), is_shared

    def _blocks(self, x: Tensor, least: float) -> Blocks:
        point = x, self._lower, self._upper
        parts = [g.blocks([v[g.rows] for v in point], self._order, least) for g in self._groups]
        return Blocks(*(torch.cat(column)[self._places] for column in zip(*parts, strict=True)))

    def _choose_curves(self) -> Blocks:
        """Find the curves that take part, and return their blocks at the start."""
        blocks = self._blocks(self._start, LEAST_CURVATURE)
        if not blocks.is_finite.all():
            for group in self._groups:  # Only a slope may be NaN, as that of a power is at 0.
                group.method = replace(group.method, patches=True)
            patched = self._blocks(self._start, LEAST_CURVATURE)
            needs_patches = not torch.equal(patched.is_finite, blocks.is_finite)
            for group in self._groups:
                group.method = replace(group.method, patches=needs_patches)
            blocks = patched
        self._is_used = blocks.is_finite
        return Blocks(*(values[self._is_used] for values in blocks))

    def _reduced(self, values: Tensor) -> Tensor:
        """Keep the curves that take part, and put the shared parameters last."""
        return values[self._is_used][:, self._order]

    def _restored(self, x: Tensor) -> Tensor:
        """Undo ``_reduced``. Curves that take no part get their start."""
        x = x[:, self._order.argsort()]
        whole = torch.where(self._is_shared, x[0], self._start)
        return whole.index_put((self._is_used,), x)

    def _joint(self, least: float) -> JointProblem:
        def evaluate(x: Tensor) -> Blocks:
            blocks = self._blocks(self._restored(x), least)
            return Blocks(*(values[self._is_used] for values in blocks))

        bounds = self._reduced(self._lower), self._reduced(self._upper)
        return JointProblem(evaluate, *bounds, self._private, self._groups[0].method.eps)

    def _pinned(self, x: Tensor) -> Problems:
        """Return the problems with this start, and with the shared parameters fixed there."""
        sides = [torch.where(self._is_shared, x, side) for side in (self._lower, self._upper)]
        problems = copy.copy(self._problems)
        problems.groups = []
        for group, blocks in zip(self._problems.groups, self._groups, strict=True):
            start, lower, upper = (
                {
                    n: Data(v, 1, is_weak=True)
                    for n, v in self._layout.unflatten(t[blocks.rows]).items()
                }
                for t in (x, *sides)
            )
            parts = group.parts._replace(x0=start, bounds=(lower, upper))
            problems.groups.append(replace(group, parts=parts))
        return problems

    def solve(self, solve_each: Callable[..., Solution]) -> Solution:
        with solver_modes():
            blocks = self._choose_curves()
        if not self._is_used.any():
            return solve_each(self._pinned(self._start))
        joint, start = self._joint(LEAST_CURVATURE), self._reduced(self._start)
        most = 1000 if self._options.get("max_steps") is None else self._options["max_steps"]
        fit, status, steps = self._search(joint, start, blocks, most, solve_each)
        if status == Status.STALLED:
            # A start of the wrong size can throw the shared parameters onto a plateau.
            start = self._improved(joint, start, solve_each(self._pinned(self._start)))
            other, verdict, more = self._search(joint, start, None, most - steps, solve_each)
            fit, status = (other, verdict) if verdict > 0 else (fit, status)
            steps += more
        return self._completed(fit, status, steps)

    def _search(
        self,
        joint: JointProblem,
        x: Tensor,
        blocks: Blocks | None,
        max_steps: int,
        solve_each: Callable[..., Solution],
    ) -> tuple[Solution, Status, int]:
        """Alternate between joint steps and single curves, until neither improves on the other."""
        steps = escapes = 0
        while True:
            with solver_modes():
                limits = min(_STEPS_IN_A_ROW, max_steps - steps), self._options.get("ftol")
                x, blocks, status, taken = joint.descend(x, blocks or joint.evaluate(x), *limits)
                steps += taken
                if status > 0 and (other := joint.way_on(x, blocks)) is not None:
                    status, escapes = Status.STALLED, escapes + 1
                    if escapes <= _MOST_ESCAPES and joint.evaluate(other).is_finite.all():
                        x, blocks = other, None
                        continue
            fit = solve_each(self._pinned(self._restored(x)))
            total, eps = float(blocks.cost.sum()), torch.finfo(fit.cost.dtype).eps
            blur = 16 * eps * float(blocks.sizes_at(x).norm())
            gain = total - float(self._reduced_costs(fit).sum())
            if gain > eps**0.5 * total + blur * total**0.5 + blur**2:
                status = Status.MAX_STEPS
            if status != Status.MAX_STEPS or steps >= max_steps:
                return fit, status, steps
            x, blocks, steps = self._improved(joint, x, fit), None, steps + 1

    def _improved(self, joint: JointProblem, x: Tensor, fit: Solution) -> Tensor:
        """Return x with each curve's unshared parameters taken from a fit of single curves."""
        whole = torch.where(self._is_shared, self._restored(x), self._flat(fit.x))
        return self._reduced(whole).clamp(joint.lower, joint.upper)

    def _flat(self, named: dict[str, Tensor]) -> Tensor:
        count = self._problems.count
        return torch.cat([v.to(CPU).reshape(count, -1) for v in named.values()], 1).double()

    def _completed(self, fit: Solution, status: Status, steps: int) -> Solution:
        """Give the single curves' solution the joint status and errors."""
        x, shape, like = self._flat(fit.x), self._problems.shape, fit.cost
        is_used = self._is_used.to(like.device).view(shape)
        if status <= 0:
            fit.status = torch.where(is_used, int(status), fit.status)
        fit.steps = fit.steps + steps * is_used
        gather, cost = GroupMerger(shape, [None], [self._layout]), self._reduced_costs(fit)

        @cache
        def roots() -> tuple[Tensor, Tensor]:
            with solver_modes():
                freedom = int(fit.dof.to(CPU).flatten()[self._is_used].sum())
                return self._roots(self._reduced(x), cost, freedom, torch.finfo(like.dtype).eps)

        def spread(values: Tensor) -> Tensor:
            whole = values.new_full((len(x), *values.shape[1:]), torch.nan)
            return whole.index_put((self._is_used,), values).to(like)

        lower, upper = (side.to(like.dtype) for side in (self._lower, self._upper))
        at_bound = ((x == lower) ^ (x == upper)).to(like.device)
        return amended(
            fit,
            f"Fitted the shared parameters to {plural(len(cost), 'curve')} together.",
            stderr=lambda: gather.unknowns([spread(stderr_of(*roots()))]),
            covariance=lambda: gather.rows([spread(covariance_of(*roots()))]),
            at_bound=lambda: gather.unknowns([at_bound]),
        )

    def _reduced_costs(self, fit: Solution) -> Tensor:
        return fit.cost.to(CPU).flatten()[self._is_used].double()

    def _roots(self, x: Tensor, cost: Tensor, freedom: int, eps: float) -> tuple[Tensor, Tensor]:
        """Return a root of each curve's part of the joint covariance, and what is undetermined."""
        joint = self._joint(0)
        blocks, is_fixed = joint.evaluate(x), joint.lower == joint.upper
        total, norms = float(cost.sum()), joint.norms(blocks)
        blur = 64 * eps * float(blocks.sizes_at(x).norm())
        if abs(float(blocks.cost.sum()) ** 0.5 - total**0.5) > (eps * total) ** 0.5 + blur:
            raise RuntimeError(CHANGED)
        factor = joint.factor(blocks, norms, is_fixed, EPS**2)[..., :-1]
        root, is_unknown, _ = inverse_root(factor, norms, is_fixed, joint.eps)
        if not self._options.get("absolute_sigma"):
            freedom -= int((~is_fixed[0, self._private :]).sum())
            root, is_unknown = (
                root * (2 * total / max(1, freedom)) ** 0.5,
                is_unknown | (freedom < 1),
            )
        back = self._order.argsort()
        return root[:, back], (is_unknown & ~is_fixed)[:, back]


def _is_among(layout: UnknownsLayout, names: Sequence[str]) -> Tensor:
    pairs = zip(layout.names or (), layout.shapes, strict=True)
    flags = [name in names for name, shape in pairs for _ in range(prod(shape))]
    return torch.tensor(flags, device=CPU)
