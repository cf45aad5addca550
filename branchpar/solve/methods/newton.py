"""Damped Newton steps on the exact Hessian, to confirm a minimum or continue to one.

It works in units in which the Hessian's diagonal is 1, and judges by the gradient and the Hessian.
So neither the units, nor an offset in the cost, nor the way to the point make a difference.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..status import RUNNING, UNCONFIRMED, Status
from .method import Evaluate, Method, choose, over, per_row, unstarted, wall_of
from .triangular import back_substitute, decompose

_LEAST_DAMPING = 500  # In units of the rounding error.
_MOST_DAMPING = 1000  # With more, a step that only the slopes speak for is no progress.
_MOST_IDLE = 6
_LEAST_PIVOT = 100  # In units of the damping, which alone makes a pivot a few times its size.


class NewtonState(NamedTuple):
    """The state of Newton's method, with a row for each problem.

    Attributes:
        reach: The largest magnitude that each unknown has had.
        predicted: What the trial should save.
        stiffness: The damped curvature along the step to the trial. 0 if that follows negative
            curvature, for a share ``radius`` of the size of x.
        idle: The steps since the last real gain that were too small to judge.
        closing: The status that the problem gets once x is rounded, or RUNNING.
    """

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor
    lower: Tensor
    upper: Tensor
    gradient: Tensor
    hessian: Tensor
    reach: Tensor
    trial: Tensor
    predicted: Tensor
    stiffness: Tensor
    radius: Tensor
    damping: Tensor
    growth: Tensor
    idle: Tensor
    was_short: Tensor
    closing: Tensor

    @property
    def span(self) -> Tensor:
        """The length of x, in units in which the Hessian's diagonal is 1."""
        return (self.hessian.diagonal(dim1=1, dim2=2).abs() * self.x.square()).sum(1).sqrt()


@dataclass(frozen=True)
class Newton(Method):
    """Newton's method with damping, which follows negative curvature away from a saddle.

    Attributes:
        wanted: The rounding error of the precision in which x is returned.
        is_fit: Whether the cost is of residuals, so that a plateau above 0 is no minimum.
        is_rounded: Whether x is returned in float32.
    """

    wanted: float
    is_fit: bool
    is_rounded: bool

    def elements(self, unknowns: int, samples: int) -> int:
        return 12 * unknowns * (unknowns + 2) + 20

    def start(self, x: Tensor, lower: Tensor, upper: Tensor) -> NewtonState:
        return NewtonState(
            **unstarted(x, lower, upper),
            gradient=torch.zeros_like(x),
            hessian=x.new_zeros(*x.shape, x.shape[1]),
            reach=x.abs(),
            predicted=per_row(x, 0),
            stiffness=per_row(x, 0),
            radius=per_row(x, 0.1),
            damping=per_row(x, 0),
            growth=per_row(x, 2),
            idle=per_row(x, 0, torch.int64),
            was_short=per_row(x, False, torch.bool),
            closing=per_row(x, RUNNING, torch.int64),
        )

    def step(self, state: NewtonState, evaluate: Evaluate) -> NewtonState:
        cost, gradient, hessian = evaluate(state.trial)
        is_finite = (cost + gradient.sum(1) + hessian.sum((1, 2))).isfinite()
        moved, has_gained, is_blind = self._moved(state, cost, gradient, hessian, is_finite)
        x, gradient, hessian = moved.x, moved.gradient, moved.hessian
        span = moved.span
        free = torch.ones_like(x, dtype=torch.bool)
        if self.bounded:
            matters = self.eps * moved.cost.abs()[:, None] / gradient.abs()
            free = self.free(x, gradient, moved, matters.nan_to_num(0))
        gradient, hessian = gradient * free, hessian * (free[:, None] & free[..., None])
        size = span + moved.cost.abs().sqrt()  # Rounding changes the slope by a share of this.
        unit = _units(x, gradient, hessian, self.eps**0.5 * size) * free
        slope = (gradient * unit).abs().amax(1)
        # Where the curvature is negative, entries may exceed the diagonal.
        unit = unit * ((hessian.abs() * unit[:, None]).amax(2) * unit).clamp(min=1).rsqrt()
        is_level = slope <= self.eps**0.75 * size

        # On level ground, only little damping can show whether the curvature is negative.
        damping = torch.where(is_level, moved.damping.clamp(max=self.eps**0.5), moved.damping)
        moved = moved._replace(damping=damping.clamp(min=_LEAST_DAMPING * self.eps))
        is_undamped = moved.damping <= _LEAST_DAMPING * self.eps
        moved, move, promise, pivots = self._with_trial(moved, gradient, hessian, unit, size)
        is_convex = (moved.stiffness > 0) & (damping <= self.eps**0.5)

        slack = 4 * self.eps * span[:, None] * unit
        xtol = self.wanted**0.85 if self.xtol is None else self.xtol
        is_short = is_convex & is_undamped & (move.abs() <= xtol * x.abs() + slack).all(1)
        is_idle = is_level | ((moved.trial - x).abs() <= self.eps * x.abs()).all(1)
        is_idle = is_idle | (damping > torch.where(is_blind, _MOST_DAMPING, 1 / self.eps))
        idle = torch.where(has_gained, 0, state.idle + is_idle)
        has_effect = ((moved.gradient != 0) | (moved.hessian != 0).any(2)).any(1)
        needs_effect = state.steps < 0
        if self.is_fit:
            needs_effect = needs_effect | (moved.cost > 0)
        asked = []
        if self.ftol is not None:
            is_flat = promise <= self.ftol * moved.cost.abs()
            asked.append((is_convex & is_undamped & is_flat, Status.FTOL))
        if self.gtol is not None:
            asked.append((is_convex & (gradient.abs().amax(1) <= self.gtol), Status.GTOL))
        ended = self.verdict(
            state,
            (moved.cost.isnan(), wall_of(is_finite, cost, 0)),
            (~has_effect & needs_effect, Status.STALLED),
            (size.isinf(), Status.RUNAWAY),
            *asked,
            # Beside the floor of a curved valley, a first step is short too.
            (is_short & state.was_short, Status.XTOL),
            (is_convex & (slope <= 16 * self.eps * size), Status.ROUNDING),
            (idle >= _MOST_IDLE, torch.where(is_level, int(Status.ROUNDING), int(Status.STALLED))),
            limit=Status.MAX_STEPS,
        )
        # Without curvature in some direction, this may yet be a shoulder, or a slope that fades.
        curvatures = hessian.diagonal(dim1=1, dim2=2) * torch.where(x == 0, 1, x).square()
        is_weak = curvatures <= self.eps * size.square()[:, None]
        is_weak = is_weak | (pivots <= _LEAST_PIVOT * moved.damping[:, None])
        is_unsure = (ended["status"] > 0) & (is_weak & free).any(1) & (state.status == RUNNING)
        ended["status"] = torch.where(is_unsure, UNCONFIRMED, ended["status"])
        moved = self.towards_zero(moved)._replace(**ended, idle=idle, was_short=is_short)
        return self._rounded(state, moved, cost) if self.is_rounded else moved

    def _rounded(self, state: NewtonState, moved: NewtonState, cost: Tensor) -> NewtonState:
        """Delay finishing by one evaluation, so that the cost is that of x rounded to float32."""
        is_running = state.status == RUNNING
        is_last = is_running & (state.closing != RUNNING)
        closes = is_running & ~is_last & (moved.status != RUNNING)
        return moved._replace(
            x=choose(is_last, state.trial, moved.x),
            cost=torch.where(is_last, cost, moved.cost),
            status=torch.where(is_last, state.closing, torch.where(closes, RUNNING, moved.status)),
            steps=torch.where(is_last, state.steps, moved.steps),
            trial=choose(closes, moved.x.float().double(), moved.trial),
            closing=torch.where(closes, moved.status, state.closing),
        )

    def _moved(
        self, state: NewtonState, cost: Tensor, gradient: Tensor, hessian: Tensor, is_finite: Tensor
    ) -> tuple[NewtonState, Tensor, Tensor]:
        """Accept or reject the trial. Also flag a clear gain in cost, and a change within noise."""
        is_first, move = state.cost.isnan(), state.trial - state.x
        span, level = state.span, state.cost.abs()
        noise = self.eps**0.75 * (level + span * (level.sqrt() + self.eps**0.5 * span))
        is_seen = (state.cost - cost).abs() > noise
        # Where rounding or an offset hides the change of the cost, the slopes still show it.
        bend = ((hessian - state.hessian) * move[:, None] * move[..., None]).sum((1, 2))
        by_slopes = bend / 12 - ((gradient + state.gradient) * move).sum(1) / 2
        gain = torch.where(is_seen, state.cost - cost, by_slopes)
        is_taken = is_finite & (is_first | (gain > 0)) & (state.status == RUNNING)

        is_good = gain > 0.5 * state.predicted
        eased = state.damping * torch.where(is_good, 0.1, 1)
        raised = state.damping + (state.growth - 1) * state.stiffness
        was_convex, x = state.stiffness > 0, choose(is_taken, state.trial, state.x)
        damping = torch.where(was_convex, torch.where(is_taken, eased, raised), 30 * state.damping)
        radius = (state.radius * torch.where(is_taken, 2, 0.1)).clamp(max=1)
        moved = state._replace(
            x=x,
            cost=torch.where(is_taken, cost, state.cost),
            gradient=choose(is_taken, gradient, state.gradient),
            hessian=choose(is_taken, hessian, state.hessian),
            reach=torch.maximum(state.reach, x.abs()),
            damping=damping,
            growth=torch.where(is_taken, 2, (2 * state.growth).clamp(max=1024)),
            radius=torch.where(was_convex | is_first, state.radius, radius),
        )
        return moved, is_taken & is_seen, ~is_seen

    def _with_trial(
        self, state: NewtonState, gradient: Tensor, hessian: Tensor, unit: Tensor, size: Tensor
    ) -> tuple[NewtonState, Tensor, Tensor, Tensor]:
        """Choose the next trial. Return the state, the unclamped step, its gain and the pivots."""
        slopes, damping = gradient * unit, state.damping[:, None].expand_as(unit)
        damped = hessian * unit[:, None] * unit[..., None] + damping.diag_embed()
        upper, pivots, right = decompose(damped, -slopes)
        is_bad = ~(pivots > 0)
        is_convex, is_first_bad = ~is_bad.any(1), is_bad & (is_bad.cumsum(1) == 1)
        # The first pivot that is not positive gives a direction of negative curvature.
        target = choose(is_convex, right / pivots, is_first_bad.to(right.dtype))
        step = back_substitute(upper, target)
        length, descent = step.square().sum(1), -(slopes * step).sum(1)
        wanted = state.radius * torch.where(size > 0, size, 1) * length.rsqrt()
        stretch = torch.where(is_convex, 1, torch.where(descent < 0, -wanted, wanted))
        move = step * unit * stretch[:, None]
        trial = self.inside(state.x + move, state)
        trial = torch.where(trial.isfinite(), trial, state.x)
        taken = trial - state.x
        predicted = -(taken * (gradient + (hessian * taken[:, None]).sum(2) / 2)).sum(1)
        stiffness = torch.where(is_convex, torch.maximum(over(descent, length), state.damping), 0)
        aimed = state._replace(trial=trial, predicted=predicted, stiffness=stiffness)
        return aimed, move, descent / 2, pivots


def _units(x: Tensor, gradient: Tensor, hessian: Tensor, least: Tensor) -> Tensor:
    """Return each unknown's scale, such that the Hessian's diagonal is 1 in the scaled unknowns.

    An unknown with hardly any curvature is measured by its own size, as if that had ``least``.
    """
    sizes, magnitudes = hessian.abs(), torch.where(x == 0, 1, x.abs())
    diagonal = sizes.diagonal(dim1=1, dim2=2)
    reach = torch.maximum(x.abs(), over(gradient.abs(), diagonal))
    roots = torch.maximum(diagonal.sqrt(), over(least[:, None], reach))
    linear = ((gradient.abs() + (sizes * magnitudes[:, None]).sum(2)) / magnitudes).sqrt()
    return over(torch.ones_like(x), torch.where(roots > 0, roots, linear))
