"""Cheaply confirm minima of large, well-conditioned problems by a few Hessian-vector products.

Conjugate gradients solve H p = b, for a b that has some of every direction. They shrink only the
directions in which H curves up, and the faster the more it does. So if all of b fades, the point is
no saddle, and the least curvature limits what a step could still gain.
"""

import torch
from torch import Tensor

from ..core.placement import CPU
from .driver import GroupResult
from .methods.method import Evaluate, Method, irregular
from .run import GroupSolver

_MOST_PRODUCTS, _BETWEEN_LOOKS = 32, 4
# A saddle is missed only if b has less than this of its fair share of that direction.
_LEAST_SHARE = 1e-3
_SLACK = 100  # The limit on the gain is about the condition number times the gain itself.


def screen(run: GroupSolver, outcome: GroupResult, rows: Tensor) -> Tensor:
    """Return a mask of the ``rows`` whose results conjugate gradients show to be true minima."""
    x, places = outcome.x[rows], rows.to(CPU) + run.rows.start
    task = run.task.at([x, *run.task.unknowns.load(places, x.device, x.dtype)[1:]], places)
    verdicts = [
        _is_minimum(run.method, run.batched.given(inputs), *point)
        for point, inputs in task.chunks(run.chunk_size, run.devices[0])
    ]
    return torch.cat(verdicts).to(rows.device)


def _is_minimum(
    method: Method, evaluate: Evaluate, x: Tensor, lower: Tensor, upper: Tensor
) -> Tensor:
    cost, gradient = evaluate(x)
    reach = method.eps**0.5 * x.square().mean(1, keepdim=True).sqrt()
    is_free, is_sound = torch.ones_like(x, dtype=torch.bool), cost.isfinite()
    if method.bounded:
        is_free = ~(((x == lower) & (gradient > 0)) | ((x == upper) & (gradient < 0)))
        has_room = (x - 8 * reach > lower) & (x + 8 * reach < upper)
        is_sound &= (has_room | ~is_free).all(1)
        is_free &= has_room

    def product(direction: Tensor, factor: float = 1) -> Tensor:
        length = factor * reach / direction.abs().amax(1, keepdim=True)
        moved = x + (length * direction).nan_to_num(0)  # A problem that has ended may have no way.
        return (evaluate(moved)[1] - gradient) * is_free / length

    residual = direction = irregular(x) * is_free
    bent, square = product(direction), residual.square().sum(1)
    # Differences serve only where the gradient is straight, which a longer step shows.
    is_sound &= (product(direction, 8) - bent).norm(dim=1) <= 1e-4 * bent.norm(dim=1)
    goal = square * (_LEAST_SHARE / 2) ** 2 / x.shape[1]
    # The sum of the inverses of the curvatures that were met, and its growth by a unit step.
    softness, rate = torch.zeros_like(cost), torch.ones_like(cost)
    has_faded = torch.zeros_like(is_sound)
    for count in range(1, _MOST_PRODUCTS + 1):
        curvature = (direction * bent).sum(1)
        is_sound &= has_faded | (curvature > 0)
        step = square / curvature
        softness = torch.where(has_faded, softness, softness + step * rate)
        residual = residual - step[:, None] * bent
        ratio = (new_square := residual.square().sum(1)) / square
        direction = residual + ratio[:, None] * direction
        rate, square = 1 + ratio * rate, new_square
        has_faded |= square <= goal
        if not count % _BETWEEN_LOOKS and (has_faded | ~is_sound).all():
            break
        bent = product(direction)
    gain = (gradient * is_free).square().sum(1) * softness
    return is_sound & has_faded & (gain <= _SLACK * method.tolerance(method.ftol) * cost.abs())
