"""Differentiate a solution with respect to its data and bounds, by the implicit function theorem.

At a minimum the cost's gradient g by the free unknowns is 0 whatever the data, so they move by
-H⁻¹ dg, with the exact Hessian H. An unknown at a bound moves with that bound. The cost moves as it
would with the free unknowns held.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..core import internals
from ..core.placement import CPU
from . import plan
from .driver import GroupResult
from .function.batched import batch
from .function.grad_check import select
from .function.tasks import Curvature, SolverTask
from .methods.levenberg import Levenberg
from .methods.method import Method, choose, over
from .modes import solver_modes
from .status import Status


def with_gradients(
    task: SolverTask,
    method: Method,
    outcome: GroupResult,
    remake_task: Callable[[], SolverTask] | None,
) -> GroupResult:
    """Attach x and the cost to the autograd graph of the task's inputs and bounds.

    With ``remake_task``, the derivatives are not computed until backward, which then rebuilds the
    task to check that the function is still the same.
    """
    if not any(data.live.requires_grad for data in (*task.inputs, *task.unknowns.limits)):
        return outcome
    kept = outcome._replace(status=outcome.status.clone())  # The caller may write to the other.
    sensitivity = _Sensitivity(task, method, kept, remake_task)
    if remake_task is None:
        _ = sensitivity.linearized
    with torch.enable_grad():
        bounds = task.unknowns.live_bounds(task.count, outcome.x.device, outcome.x.dtype)
        x, cost = _Linked.apply(sensitivity, *bounds, *(data.live for data in task.inputs))
    return outcome._replace(x=x, cost=cost)


class _Linked(torch.autograd.Function):
    """The autograd node of a solution's x and cost. Its inputs are both bounds, then the data."""

    @staticmethod
    def forward(ctx: Any, sensitivity: "_Sensitivity", *inputs: Tensor) -> Any:
        ctx.sensitivity = sensitivity
        if sensitivity.remake_task:  # Autograd then notices a write to them.
            ctx.save_for_backward(*(tensor for tensor in inputs if not tensor.is_inference()))
        return sensitivity.outcome.x.clone(), sensitivity.outcome.cost.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_x: Tensor, by_cost: Tensor) -> Any:
        _ = ctx.saved_tensors
        with solver_modes():
            return None, *ctx.sensitivity.gradients(by_x, by_cost)


class _Linearized(NamedTuple):
    """The derivatives that backward needs, for the problems that ended at a minimum.

    Attributes:
        point: x and its bounds.
        hessian: Of all unknowns, those at a bound too.
        leaves: Stand-ins for the task's inputs, by which ``slopes`` and ``costs`` have a graph.
    """

    point: list[Tensor]
    hessian: Tensor
    leaves: list[Tensor]
    slopes: Tensor
    costs: Tensor


@dataclass
class _Sensitivity:
    """Computes the gradients of one group's solution with respect to its inputs and bounds.

    Failed problems take no part, so that their NaN cannot reach a shared tensor's gradient.
    """

    task: SolverTask
    method: Method
    outcome: GroupResult
    remake_task: Callable[[], SolverTask] | None

    @cached_property
    def _rows(self) -> Tensor:
        status = self.outcome.status
        return ((status > 0) & (status != Status.BUDGET)).nonzero()[:, 0]

    @cached_property
    def linearized(self) -> _Linearized | None:
        task, method, x = self.task, self.method, self.outcome.x[self._rows]
        if not len(rows := self._rows.to(CPU)):
            return None
        if self.remake_task is not None and not _is_same(task, self.remake_task()):
            raise self._changed()
        point = [x, *task.unknowns.load(rows, x.device, x.dtype)[1:]]
        hessian, is_batched = _hessians(task, method, rows, point)
        leaves = [
            data.tensor.detach().requires_grad_(data.live.requires_grad) for data in task.inputs
        ]
        with torch.enable_grad():
            inputs = [
                data.like(leaf, data.axes).rows(rows, is_live=True).to(x.device, dtype)
                for data, leaf, dtype in zip(task.inputs, leaves, task.dtypes, strict=True)
            ]
            slopes, costs = _slopes_and_costs(task, method, x, inputs, is_batched=is_batched)
        if self.remake_task:  # Autograd does not see a write to a NumPy array.
            cost, eps = self.outcome.cost[self._rows], task.function.eps
            extent = (hessian.diagonal(dim1=1, dim2=2).abs() * x.double().square()).sum(1)
            if ((costs - cost).abs() > eps**0.5 * cost.abs() + 64 * eps * extent).any():
                raise self._changed()
        return _Linearized(point, hessian, leaves, slopes, costs)

    def _changed(self) -> RuntimeError:
        return RuntimeError(
            f"{self.task.function.name} or its data has changed between the fit and backward.\n"
            "Pass differentiable=True, which works out what backward needs at once."
        )

    def gradients(self, by_x: Tensor, by_cost: Tensor) -> list[Tensor | None]:
        """Return the gradients of the lower bounds, the upper bounds, and each input."""
        is_reached = (by_x != 0).any(1) | (by_cost != 0)
        self._require_minima(is_reached)
        task, rows = self.task, self._rows
        columns = task.size if task.unknowns.is_bounded else 0
        by_bounds = [torch.zeros_like(by_x[:, :columns]) for _ in ("lower", "upper")]
        if (linearized := self.linearized) is None:
            lives = [data.live for data in task.inputs]
            return [*by_bounds, *(torch.zeros_like(t) if t.requires_grad else None for t in lives)]
        (x, lower, upper), hessian, leaves, slopes, costs = linearized
        by_x, by_cost = by_x[rows], by_cost[rows]
        free = (lower < x) & (x < upper) if task.unknowns.is_bounded else x == x
        hessian = choose(is_reached[rows], hessian, torch.zeros_like(hessian))
        free_hessian = torch.where(free[:, None] & free[..., None], hessian, 0)
        by_slopes = -self._solved(free_hessian, by_x * free)
        if task.unknowns.is_bounded:
            pull = (torch.where(free[:, None], hessian, 0) @ by_slopes[..., None])[..., 0]
            by_held = (by_x + pull + by_cost[:, None] * slopes).to(x)
            # Of two equal bounds, the one that the cost presses on holds the unknown.
            is_below = (x == lower) & ((x < upper) | (slopes >= 0))
            by_bounds[0][rows] = torch.where(is_below, by_held, 0)
            by_bounds[1][rows] = torch.where(free | is_below, 0, by_held)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        with torch.enable_grad():
            total = (slopes * by_slopes.to(x)).sum() + (costs * by_cost).sum()
        if total.requires_grad:
            by_leaf = torch.autograd.grad(total, wanted, retain_graph=True, materialize_grads=True)
        else:
            by_leaf = tuple(map(torch.zeros_like, wanted))
        limits = by_bounds * any(data.live.requires_grad for data in task.unknowns.limits)
        is_finite = all(gradient.isfinite().all() for gradient in (*limits, *by_leaf))
        if not is_finite and (by_x.sum() + by_cost.sum()).isfinite():
            raise self._not_finite()
        remaining = iter(by_leaf)
        return [*by_bounds, *(next(remaining) if leaf.requires_grad else None for leaf in leaves)]

    def _require_minima(self, is_reached: Tensor) -> None:
        """Raise if a gradient reaches a failed problem, unless that was not finite at its start."""
        is_wrong = is_reached & ~self.outcome.cost.isnan()
        is_wrong[self._rows] = False
        if is_wrong.any():
            row = int(is_wrong.nonzero()[0])
            status = Status(int(self.outcome.status[row]))
            remedy = "Index the results with fit.success first"
            if status is Status.BUDGET:
                remedy = "Leave out steps=, so that it runs to the minimum"
            raise RuntimeError(
                f"backward has reached problem {self.task.group.place_of(row)}, which ended with "
                f"{status.name}. A solution has a gradient only at a minimum.\n{remedy}, or pass "
                "differentiable=False to treat the solution as a constant."
            )

    def _not_finite(self) -> RuntimeError:
        return RuntimeError(
            f"{self.task.function.name} has second derivatives that are not finite, as x ** 1.5 "
            "has at 0, so the solution has no gradient.\nKeep roots and powers away from 0 with "
            "clamp, and fill any NaN in the data."
        )

    def _solved(self, hessian: Tensor, right: Tensor) -> Tensor:
        """Return H⁻¹ ``right``, with 0 for any unknown that has no effect."""
        if not hessian.isfinite().all():
            raise self._not_finite()
        eps, roots = self.task.function.eps, hessian.diagonal(dim1=1, dim2=2).abs().sqrt()
        units = over(torch.ones_like(roots), roots)
        scaled, right = hessian * units[:, None] * units[..., None], (right * units)[..., None]
        solved = torch.linalg.pinv(scaled, rtol=4 * eps, hermitian=True) @ right
        is_lost = (scaled @ solved - right).norm(dim=(1, 2)) > eps**0.25 * right.norm(dim=(1, 2))
        if is_lost.any():
            problem = self.task.group.place_of(int(self._rows[is_lost][0]))
            raise RuntimeError(
                f"backward has reached unknowns of problem {problem} that the data do not "
                "determine, so they have no gradient.\nFix one of them with equal bounds, or use "
                "float64."
            )
        return solved[..., 0] * units


def _is_same(task: SolverTask, anew: SolverTask) -> bool:
    """Tell whether two tasks run the same operations, on the same tensors and numbers."""
    old, new = task.function, anew.function
    if old.signature != new.signature or len(old.inputs) != len(new.inputs):
        return False
    return all(
        a.live is b.live
        or (
            not a.live.requires_grad
            and a.shape == b.shape
            and a.tensor.allclose(b.tensor.to(a.tensor), 0, 0, True)
        )
        for a, b in zip(old.inputs, new.inputs, strict=True)
    )


def _hessians(
    whole: SolverTask, method: Method, rows: Tensor, point: list[Tensor]
) -> tuple[Tensor, bool]:
    """Return the costs' Hessians at these points, and whether the function can be batched."""
    task, device, hessians = Curvature(whole, method).at(point, rows), whole.function.home, []
    batched = batch(task, device)
    is_batched, size = batched.untuned is None, batched.elements * task.function.precision.itemsize
    for (x, *bounds), inputs in task.chunks(plan.largest_chunk([device], size), device):
        hessians.append(hessian := batched.evaluate(x, *inputs)[2].to(torch.float64, copy=True))
        is_lost = ~hessian.isfinite().flatten(1).all(1)
        if is_batched and isinstance(method, Levenberg) and is_lost.any():
            lost = select([*bounds, x, *inputs], [True, True, *task.are_own], is_lost)
            hessian[is_lost] = _by_samples(whole, method, lost[:2], lost[2:]).double()
    return torch.cat(hessians), is_batched


def _by_samples(
    task: SolverTask, method: Levenberg, bounds: list[Tensor], rows: list[Tensor]
) -> Tensor:
    """Return the costs' Hessians, built sample by sample, with differences where NaN arises.

    In reverse mode, one NaN spoils the whole Hessian, even that of a sample that is left out.
    """

    def for_one(below: Tensor, above: Tensor, x: Tensor, *inputs: Tensor) -> Tensor:
        def values(x: Tensor) -> Tensor:
            return task.values(x, *inputs)

        level, slopes = values(x), (jacobian := torch.func.jacfwd(values))(x)
        bends = torch.func.jacfwd(jacobian)(x)
        axes = torch.eye(len(x), dtype=torch.bool, device=x.device)
        high, low = (
            torch.vmap(jacobian, out_dims=2)(torch.where(axes, side, x)) for side in (above, below)
        )
        bends = torch.where(bends.isfinite(), bends, over(high - low, above - below))

        def cost(move: Tensor) -> Tensor:
            return method.cost_of(level + (slopes + bends @ move / 2) @ move)

        return torch.func.jacrev(torch.func.grad(cost))(torch.zeros_like(x))

    x = rows[0]
    gap = method.eps ** (1 / 3) * torch.where(x == 0, 1, x.abs())
    sides = [side.clamp(*bounds) if method.bounded else side for side in (x - gap, x + gap)]
    size = 32 * task.samples * task.size**2 * x.element_size()
    with internals.forward_mode_turn():
        chunk_size = plan.largest_chunk([x.device], size)
        return torch.vmap(for_one, (0, 0, *task.dims), chunk_size=chunk_size)(*sides, *rows)


def _slopes_and_costs(
    task: SolverTask, method: Method, x: Tensor, inputs: list[Tensor], *, is_batched: bool
) -> tuple[Tensor, ...]:
    if is_batched:
        both = torch.func.grad_and_value(lambda *tensors: task.cost(method, *tensors))
        return tuple(torch.vmap(both, task.dims)(x, *inputs))
    pairs, are_own = [], task.are_own
    for row in range(len(x)):
        point, *arguments = select([x, *inputs], are_own, row)
        cost = task.cost(method, point := point.clone().requires_grad_(), *arguments)
        pairs.append((torch.autograd.grad(cost, point, create_graph=True)[0], cost))
    return tuple(map(torch.stack, zip(*pairs, strict=True)))
