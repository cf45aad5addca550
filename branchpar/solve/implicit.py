"""Gradients of a solution by its data, from the implicit function theorem.

At a minimum the cost's gradient g is 0 whatever the data, so x moves by -H⁻¹ dg, with the exact
Hessian H. The cost moves as it would with x held.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .. import fallback, internals
from ..placement import CPU
from . import plan
from .batched import batch
from .driver import GroupResult
from .grad_check import select
from .methods.levenberg import Levenberg
from .methods.method import Method, over
from .tasks import Curvature, SolverTask


class _Linked(torch.autograd.Function):
    """Give x and the cost the gradients of -``inverse`` @ ``slopes`` and of ``costs``."""

    @staticmethod
    def forward(
        ctx: Any, slopes: Tensor, costs: Tensor, inverse: Tensor, rows: Tensor, outcome: GroupResult
    ) -> Any:
        ctx.save_for_backward(inverse, rows)
        return outcome.x.clone(), outcome.cost.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_x: Tensor, by_cost: Tensor) -> Any:
        inverse, rows = ctx.saved_tensors
        by_slopes = -(inverse @ by_x[rows, :, None].double())[..., 0]
        return by_slopes.to(by_x.dtype), by_cost[rows], None, None, None


def with_gradients(task: SolverTask, method: Method, outcome: GroupResult) -> GroupResult:
    """Failed problems take no part, so that their NaN cannot reach a shared tensor's gradient."""
    live = [data.live for data in task.inputs if data.live.requires_grad]
    if not live:
        return outcome
    rows = (outcome.status > 0).nonzero()[:, 0]
    x, chosen = outcome.x[rows], rows.to(CPU)
    found: tuple[Tensor, ...]
    if not len(rows):
        with torch.enable_grad():
            costs = sum(own.flatten()[:0].real.to(x) for own in live).to(x)  # type: ignore[union-attr]
            found = costs[:, None] * x, costs, x.double().diag_embed()
    else:
        point = [x, *task.unknowns.load(chosen, x.device, x.dtype)[1:]]
        inverse, is_batched = _inverses(task, method, chosen, point)
        with torch.enable_grad():
            found = *_slopes_and_costs(task, method, x, chosen, is_batched=is_batched), inverse
    with torch.enable_grad():
        x, cost = _Linked.apply(*found, rows, outcome)
    return outcome._replace(x=x, cost=cost)


def _inverses(
    given: SolverTask, method: Method, rows: Tensor, point: list[Tensor]
) -> tuple[Tensor, bool]:
    """Return those of the Hessians of the unknowns that are at no bound, and whether to batch."""
    task = Curvature(given, method).restricted(rows, point)
    device, dtype, found = task.function.home, task.function.precision, []
    batched, shared = batch(task, device), task.load(None, device)
    is_batched, warn = batched.untuned is None, fallback.WarnOnce()
    for chunk in plan.cut(
        task.count, plan.largest_chunk([device], batched.elements * dtype.itemsize)
    ):
        x, lower, upper = task.unknowns.load(chunk, device, dtype)
        inputs = task.merge(task.load(chunk, device), shared)
        hessian = batched.evaluate(x, *inputs)[2].double()
        is_lost = ~hessian.isfinite().flatten(1).all(1)
        if is_batched and isinstance(method, Levenberg) and is_lost.any():
            lost = select([x, *inputs], task.are_own, is_lost)
            mended, is_exact = _by_samples(given, method, lost)
            hessian[is_lost] = mended.double()
            if not is_exact:
                warn(
                    f"{task.function.name} has second derivatives that are not finite, as x ** 1.5 "
                    "has at 0. They count as 0 there, so gradients through the fit are less exact."
                )
        if task.unknowns.is_bounded:
            free = (lower < x) & (x < upper)
            hessian = torch.where(free[:, None] & free[..., None], hessian, 0)
        roots = hessian.diagonal(dim1=1, dim2=2).abs().sqrt()
        units = over(torch.ones_like(hessian), roots[:, None] * roots[..., None])
        is_finite = hessian.isfinite().all(2, keepdim=True).all(1, keepdim=True)
        if not is_finite.all():
            warn("the Hessian of some problems is not finite, so their gradients will be NaN.")
        # What the data do not determine does not move.
        scaled = torch.where(is_finite, hessian * units, 0)
        inverse = torch.linalg.pinv(scaled, rtol=4 * task.function.eps, hermitian=True)
        found.append(torch.where(is_finite, inverse * units, torch.nan))
    return torch.cat(found), is_batched


def _by_samples(task: SolverTask, method: Levenberg, rows: list[Tensor]) -> tuple[Tensor, bool]:
    """Return Hessians from each residual's own, and whether all of those were finite.

    In reverse mode, one NaN spoils the whole Hessian, even that of a sample that is left out.
    """

    def for_one(x: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        def values(x: Tensor) -> Tensor:
            return task.values(x, *inputs)

        level, slopes = values(x), (jacobian := torch.func.jacfwd(values))(x)
        bends = torch.func.jacfwd(jacobian)(x)

        def cost(move: Tensor) -> Tensor:
            return method.cost_of(level + (slopes + bends.nan_to_num(0, 0, 0) @ move / 2) @ move)

        return torch.func.jacrev(torch.func.grad(cost))(torch.zeros_like(x)), bends.isfinite().all()

    size = 16 * task.samples * task.size**2 * rows[0].element_size()
    chunk_size = plan.largest_chunk([rows[0].device], size)
    with internals.forward_mode_turn():
        hessians, are_finite = torch.vmap(for_one, task.dims, chunk_size=chunk_size)(*rows)
    return hessians, bool(are_finite.all())


def _slopes_and_costs(
    task: SolverTask, method: Method, x: Tensor, rows: Tensor, *, is_batched: bool
) -> tuple[Tensor, ...]:
    pairs = zip(task.inputs, task.dtypes, strict=True)
    inputs = [data.rows(rows, is_live=True).to(x.device, dtype) for data, dtype in pairs]
    if is_batched:
        both = torch.func.grad_and_value(lambda *tensors: task.cost(method, *tensors))
        return tuple(torch.vmap(both, task.dims)(x, *inputs))
    found, are_own = [], task.are_own
    for row in range(len(x)):
        point, *own = select([x, *inputs], are_own, row)
        cost = task.cost(method, point := point.clone().requires_grad_(), *own)
        found.append((torch.autograd.grad(cost, point, create_graph=True)[0], cost))
    return tuple(map(torch.stack, zip(*found, strict=True)))
