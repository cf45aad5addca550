"""``curve_fit(shared=...)``: a global fit, in which all curves share some parameters.

Joint steps find the shared values. With those fixed, the usual solver then confirms each curve.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from ...core import trees
from ...core.placement import CPU
from ...core.summary import plural
from .. import plan
from ..covariance import CHANGED, covariance_of, inverse_root, stderr_of
from ..data.arrays import Data, home_of
from ..data.gather import GroupMerger
from ..data.problems import Group, Parts, Problems
from ..data.unknowns import Unknowns, UnknownsLayout
from ..function.pure import PureFunction
from ..function.tasks import Residuals
from ..methods.levenberg import Levenberg
from ..methods.linear import LEAST_CURVATURE, linearize
from ..modes import solver_modes
from ..options import MOST_STEPS_OF_A_FIT, SolveOptions
from ..run import GroupSolver
from ..solution import Solution, amended
from ..status import Status
from .joint import EPS, Blocks, JointProblem

_STEPS_IN_A_ROW = 40  # A curve that is still far off then gets on faster alone.
_MOST_ESCAPES = 2


def fit_shared(
    solve_each: Callable[[Problems], Solution],
    shared: Sequence[str],
    options: SolveOptions,
    arguments: Parts | Problems,
) -> Solution:
    """Fit all curves jointly, with ``shared`` parameters in common. ``solve_each`` fits singly."""
    problems = arguments if isinstance(arguments, Problems) else Problems(arguments)
    if not problems.count:
        return solve_each(problems)
    options = options.checked(MOST_STEPS_OF_A_FIT)
    with solver_modes():
        curves = _Curves(problems, shared, options, solve_each)
    wanted = curves.needs_gradient if options.differentiable is None else options.differentiable
    if torch.is_grad_enabled() and wanted:
        raise ValueError(
            "a fit with shared parameters has no gradients.\nPass differentiable=False, or detach "
            "the tensors that it uses."
        )
    with torch.no_grad():
        return curves.solve()


def _evaluator(group: Group, options: SolveOptions) -> GroupSolver:
    """Return a float64 solver for one group of curves, used only to evaluate them in chunks."""
    unknowns = Unknowns(group)
    devices = plan.chosen_devices(options.devices, home_of([*group.arrays, *unknowns.data]))[:1]
    task = Residuals(PureFunction(unknowns, devices[0], torch.float64))
    method = Levenberg(*options.limits, task.function.eps, True, options.loss, options.f_scale)
    return GroupSolver(task, method, options._replace(compile=False), devices, range(group.count))


class _Curves:
    """Fits the curves of all groups together, except those that are not finite at the start."""

    def __init__(
        self,
        problems: Problems,
        shared: Sequence[str],
        options: SolveOptions,
        solve_each: Callable[[Problems], Solution],
    ) -> None:
        self._problems, self._options, self._solve_each = problems, options, solve_each
        self._runs = [_evaluator(group, options) for group in problems.groups]
        tasks = [run.task for run in self._runs]
        self.needs_gradient = any(data.live.requires_grad for t in tasks for data in t.inputs)
        self._layout = layout = tasks[0].unknowns.layout
        if any(task.unknowns.layout != layout for task in tasks):
            raise ValueError("with shared, p0 needs one shape for all curves.\nPad its vectors.")
        is_shared = _is_among(layout, shared)
        self._order, self._private = is_shared.int().argsort(stable=True), int((~is_shared).sum())
        every_row = torch.arange(problems.count, device=CPU)
        self._rows = [every_row if g.members is None else g.members for g in problems.groups]
        self._places, self._patches = torch.cat(self._rows).argsort(), False

        loads = [task.unknowns.load(slice(0, task.count), CPU, torch.float64) for task in tasks]
        if not tasks[0].unknowns.is_bounded:
            loads = [[x, *(torch.full_like(x, s * torch.inf) for s in (-1, 1))] for x, *_ in loads]
        x, lower, upper = (torch.cat(column)[self._places] for column in zip(*loads, strict=True))
        self._lower = torch.where(is_shared, lower.amax(0), lower)
        self._upper = torch.where(is_shared, upper.amin(0), upper)
        if (self._lower > self._upper).any():
            raise ValueError("the curves' bounds leave a shared parameter no value.\nWiden them.")
        x = torch.where(is_shared, x.nanmedian(0).values, x)
        self._start, self._is_shared = x.clamp(self._lower, self._upper), is_shared

    def _blocks(self, x: Tensor, least: float) -> Blocks:
        """Linearise each curve at x, with the shared parameters last."""
        parts, order = [], self._order.tolist()
        for run, rows in zip(self._runs, self._rows, strict=True):
            method: Any = replace(run.method, patches=self._patches)  # type: ignore[call-arg]
            task = run.task.at([values[rows] for values in (x, self._lower, self._upper)])
            for point, inputs in task.chunks(run.chunk_size, run.devices[0]):
                slopes = method.rows_at(*point, run.batched.given(inputs))
                linear = linearize(slopes, method.loss, method.f_scale, method.eps, least)
                factor, size = (linear.upper * linear.norms[:, None])[..., order], linear.size
                blocks = size.square() / 2, factor, linear.right * size[:, None]
                parts.append([values.to(CPU) for values in blocks])
        return Blocks(*(torch.cat(column)[self._places] for column in zip(*parts, strict=True)))

    def _choose_curves(self) -> Blocks:
        """Select the curves that are finite at the start, and return their linearisation there."""
        blocks = self._blocks(self._start, LEAST_CURVATURE)
        if not (is_finite := blocks.is_finite).all():
            self._patches = True  # Only a slope may be NaN, as that of a power is at 0.
            blocks = self._blocks(self._start, LEAST_CURVATURE)
            self._patches = not torch.equal(blocks.is_finite, is_finite)
        self._is_used = blocks.is_finite
        return Blocks(*(values[self._is_used] for values in blocks))

    def _reduced(self, values: Tensor) -> Tensor:
        """Keep the rows of the curves in the joint fit, and move the shared columns last."""
        return values[self._is_used][:, self._order]

    def _restored(self, x: Tensor) -> Tensor:
        """Undo ``_reduced``. Curves outside the joint fit get their starting values."""
        x = x[:, self._order.argsort()]
        whole = torch.where(self._is_shared, x[0], self._start)
        return whole.index_put((self._is_used,), x)

    def _joint(self, least: float) -> JointProblem:
        def evaluate(x: Tensor) -> Blocks:
            blocks = self._blocks(self._restored(x), least)
            return Blocks(*(values[self._is_used] for values in blocks))

        bounds = self._reduced(self._lower), self._reduced(self._upper)
        return JointProblem(evaluate, *bounds, self._private, self._runs[0].method.eps)

    def _fit_singly(self, x: Tensor) -> Solution:
        """Fit each curve by itself from this start, with the shared parameters fixed there."""
        sides = [torch.where(self._is_shared, x, side) for side in (self._lower, self._upper)]
        problems = copy.copy(self._problems)
        problems.groups = []
        for group, rows in zip(self._problems.groups, self._rows, strict=True):
            named = [self._layout.unflatten(values[rows]) for values in (x, *sides)]
            start, lower, upper = trees.map_leaves(lambda t: Data(t, 1, is_weak=True), named)
            parts = group.parts._replace(x0=start, bounds=(lower, upper))
            problems.groups.append(replace(group, parts=parts))
        return self._solve_each(problems)

    def solve(self) -> Solution:
        with solver_modes():
            blocks = self._choose_curves()
        if not self._is_used.any():
            return self._fit_singly(self._start)
        joint, start = self._joint(LEAST_CURVATURE), self._reduced(self._start)
        fit, status, steps = self._search(joint, start, blocks, self._options.max_steps)
        if status == Status.STALLED:
            # A start of the wrong size can throw the shared parameters onto a plateau.
            start = self._improved(joint, start, self._fit_singly(self._start))
            other, verdict, more = self._search(joint, start, None, self._options.max_steps - steps)
            fit, status = (other, verdict) if verdict > 0 else (fit, status)
            steps += more
        return self._completed(fit, status, steps)

    def _search(
        self, joint: JointProblem, x: Tensor, blocks: Blocks | None, max_steps: int
    ) -> tuple[Solution, Status, int]:
        """Alternate joint steps with separate fits of each curve, until neither lowers the cost."""
        steps = escapes = 0
        while True:
            with solver_modes():
                limits = min(_STEPS_IN_A_ROW, max_steps - steps), self._options.ftol
                x, blocks, status, taken = joint.descend(x, blocks or joint.evaluate(x), *limits)
                steps += taken
                if status > 0 and (other := joint.way_on(x, blocks)) is not None:
                    status, escapes = Status.STALLED, escapes + 1
                    if escapes <= _MOST_ESCAPES and joint.evaluate(other).is_finite.all():
                        x, blocks = other, None
                        continue
            fit = self._fit_singly(self._restored(x))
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
        """Add the joint fit's status, steps and error bars to the solution of the separate fits."""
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
        """Return a square root of each curve's joint covariance, and the undetermined unknowns."""
        joint = self._joint(0)
        blocks, is_fixed = joint.evaluate(x), joint.lower == joint.upper
        total, norms = float(cost.sum()), joint.norms(blocks)
        blur = 64 * eps * float(blocks.sizes_at(x).norm())
        if abs(float(blocks.cost.sum()) ** 0.5 - total**0.5) > (eps * total) ** 0.5 + blur:
            raise RuntimeError(CHANGED)
        factor = joint.factor(blocks, norms, is_fixed, EPS**2)[..., :-1]
        root, is_unknown, _ = inverse_root(factor, norms, is_fixed, joint.eps)
        if not self._options.absolute_sigma:
            freedom -= int((~is_fixed[0, self._private :]).sum())
            root = root * (2 * total / max(1, freedom)) ** 0.5
            is_unknown = is_unknown | (freedom < 1)
        back = self._order.argsort()
        return root[:, back], (is_unknown & ~is_fixed)[:, back]


def _is_among(layout: UnknownsLayout, names: Sequence[str]) -> Tensor:
    pairs = zip(layout.names or (), layout.shapes, strict=True)
    flags = [name in names for name, shape in pairs for _ in range(prod(shape))]
    return torch.tensor(flags, device=CPU)
