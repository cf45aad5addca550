"""Levenberg-Marquardt, on a QR factorisation of the Jacobian.

All of it works in units in which the residual and each column of the Jacobian have length 1. So
the units of the data and of the parameters make no difference, and no square can overflow.

Convergence is judged by what an *undamped* step promises. Damping makes steps small, and a test of
the step that was taken would mistake a stall for an optimum.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..status import RUNNING, UNCONFIRMED, Status
from .losses import LOSSES, RHO
from .method import Evaluate, Method, choose, halted, over, per_row, unstarted, wall_of
from .triangular import damped_solve, factorize

_FIRST_DAMPING = 1e-3
# A scale from far away would slow a long run down. Every so often, it is cut back to this factor.
_SCALE_STEPS, _MOST_STALE = 200, 1000
_MOST_IDLE = 3
_COLLAPSE = 1e-4
_MOST_RASH = 6
_MOST_DOMINANT = 100
_LEAST_PIVOT = 64  # In units of the rounding error.
# An outlier has no curvature under a robust loss. Some is kept, or steps would be far too long.
_LEAST_CURVATURE = 0.1
_TOWARDS_BOUND = 0.9


class Linear(NamedTuple):
    """A problem near one point. A step p changes the cost by the factor |upper u + right|² + const,
    where u = norms * p / size.

    Attributes:
        size: The root of twice the cost.
        norms: The lengths of the Jacobian's columns.
    """

    size: Tensor
    norms: Tensor
    upper: Tensor
    right: Tensor

    @property
    def is_finite(self) -> Tensor:
        return (self.size + self.norms.sum(1) + self.right.sum(1)).isfinite()


def linearize(rows: Tensor, loss: str, f_scale: float, eps: float, least: float) -> Linear:
    """``rows`` are the derivatives by each unknown, and then the residual."""
    terms = LOSSES[loss]
    counted = rows[:, -1]
    if terms is not None:
        share, slope, curvature = terms((counted / f_scale).square())
        root = torch.maximum(curvature, least * slope).clamp(min=eps**2).sqrt()
        rows = torch.cat([rows[:, :-1] * root[:, None], (counted * slope / root)[:, None]], 1)
        counted = counted * share.sqrt()
    shrink = 1 / rows.abs().amax(2).clamp(min=torch.finfo(rows.dtype).tiny)
    found = factorize(rows * shrink[..., None], eps)
    lengths = found[..., :-1].square().sum(1).sqrt()
    size = (counted * shrink[:, -1:]).square().sum(1, keepdim=True).sqrt()
    upper, right = over(found[..., :-1], lengths[:, None]), over(found[..., -1], size)
    return Linear(size[:, 0] / shrink[:, -1], lengths / shrink[:, :-1], upper, right)


class LevenbergState(NamedTuple):
    """The fields of ``Linear`` are those at x.

    Attributes:
        reach: The largest magnitude that each unknown has had.
        scale: What each column is damped by: the greatest length that it has had of late.
        longest: The same, relative to the residual's size at the time.
        trial: Where to evaluate next.
        predicted: The share of the cost that the trial should save.
        best: The lowest share that an undamped step has promised since the last real gain.
        idle: The steps since then that were too small to judge.
        wall: The status for a trial since then that was not finite, or 0.
        has_failed: Whether a trial was refused since then.
        rash: How many steps were refused because a column of the Jacobian collapsed.
        closing: The status that the problem gets after the trial, or RUNNING.
        is_pressing: Which unknowns the last step would have taken across a bound.
    """

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor
    lower: Tensor
    upper: Tensor
    size: Tensor
    norms: Tensor
    factor: Tensor
    right: Tensor
    reach: Tensor
    longest: Tensor
    scale: Tensor
    trial: Tensor
    predicted: Tensor
    damping: Tensor
    growth: Tensor
    best: Tensor
    idle: Tensor
    rash: Tensor
    wall: Tensor
    has_failed: Tensor
    closing: Tensor
    is_pressing: Tensor


@dataclass(frozen=True)
class Levenberg(Method):
    """With ``patches``, differences stand in for derivatives that are not finite."""

    loss: str
    f_scale: float
    patches: bool = False

    def cost_of(self, residuals: Tensor) -> Tensor:
        """Return one problem's, in a way that can be differentiated."""
        return RHO[self.loss]((residuals / self.f_scale).square()).sum() * (self.f_scale**2 / 2)

    def rows_at(self, x: Tensor, lower: Tensor, upper: Tensor, evaluate: Evaluate) -> Tensor:
        (rows,) = evaluate(x)
        if not self.patches:
            return rows
        other = x + (move := self.eps**0.5 * torch.where(x == 0, 1, x.abs()))
        if self.bounded:
            other = torch.where(other <= upper, other, torch.maximum(x - move, lower))
        axes, columns = torch.arange(x.shape[1], device=x.device), []
        for axis in range(x.shape[1]):
            change = evaluate(torch.where(axes == axis, other, x))[0][:, -1] - rows[:, -1]
            slope = over(change, (other - x)[:, axis, None])
            columns.append(torch.where(rows[:, axis].isfinite(), rows[:, axis], slope))
        return torch.stack([*columns, rows[:, -1]], 1)

    def elements(self, unknowns: int, samples: int) -> int:
        return (unknowns + 1) * (4 * samples + 12 * unknowns) + 30

    def start(self, x: Tensor, lower: Tensor, upper: Tensor) -> LevenbergState:
        return LevenbergState(
            **unstarted(x),
            lower=lower,
            upper=upper,
            size=per_row(x, torch.inf),
            norms=torch.zeros_like(x),
            factor=x.new_zeros(*x.shape, x.shape[1]),
            right=torch.zeros_like(x),
            reach=x.abs(),
            longest=torch.zeros_like(x),
            scale=torch.zeros_like(x),
            trial=x.clone(),
            predicted=per_row(x, 1),
            damping=per_row(x, _FIRST_DAMPING),
            growth=per_row(x, 2),
            best=per_row(x, torch.inf),
            idle=per_row(x, 0, torch.int64),
            rash=per_row(x, 0, torch.int64),
            wall=per_row(x, 0, torch.int64),
            has_failed=per_row(x, False, torch.bool),
            closing=per_row(x, RUNNING, torch.int64),
            is_pressing=torch.zeros_like(lower, dtype=torch.bool),
        )

    def step(self, state: LevenbergState, evaluate: Evaluate) -> LevenbergState:
        rows = self.rows_at(state.trial, state.lower, state.upper, evaluate)
        new = linearize(rows, self.loss, self.f_scale, self.eps, _LEAST_CURVATURE)
        is_first, is_finite = state.size.isinf(), new.is_finite
        ratio = new.size / state.size
        actual, noise = (1 - ratio) * (1 + ratio), self._excused(state)
        # A change that rounding hides is taken on trust. That gives the last few digits.
        is_blind = (state.predicted.abs() <= noise) & (actual.abs() <= noise) & ~is_first
        is_taken = is_finite & ((actual > 0) | is_blind) & (state.status == RUNNING)
        # A long step may save cost and yet leave a parameter on a plateau, with no way back.
        is_lost = (new.norms < _COLLAPSE * ratio[:, None] * state.norms).any(1)
        if self.bounded:
            is_lost = is_lost & ~state.is_pressing.any(1)
        is_rash = is_taken & is_lost & (state.rash < _MOST_RASH)
        is_taken = is_taken & ~is_rash
        wall = wall_of(is_finite, new.size, torch.where(is_taken & ~is_blind, 0, state.wall))
        moved = self._moved(state, new, is_taken)._replace(rash=state.rash + is_rash, wall=wall)

        gradient = (moved.factor * moved.right[..., None]).sum(1)
        factor, promise = moved.factor, moved.right.square().sum(1)
        if self.bounded:
            free = self.free(moved.x, gradient, moved)
            gradient, factor = gradient * free, factor * free[:, None]
            reduced = factorize(torch.cat([factor.mT, moved.right[:, None]], 1), self.eps)
            promise = reduced[..., -1].square().sum(1)
            is_dependent = self._is_dependent(reduced) & free
        else:
            is_dependent = self._is_dependent(factor)
        is_slight = self._is_slight(moved, promise)
        is_near = is_slight & (promise <= self.eps**0.5)

        moved = self._adapted(moved, actual, promise, is_taken & ~is_blind, is_taken & is_blind)
        moved = moved._replace(damping=torch.where(is_first, _FIRST_DAMPING, moved.damping))
        moved = self._with_trial(moved, factor)
        has_start = ~moved.size.isinf()
        trial = choose(has_start, moved.trial, self.nudged(state))

        # Where no parameter has any effect, a gradient of 0 proves nothing.
        has_effect = moved.norms > 0
        if self.bounded:
            has_effect = has_effect | (state.lower == state.upper).all(1, keepdim=True)
        level: Tensor | Status = Status.GTOL
        if self.gtol is None:
            level = torch.where(is_near, int(level), UNCONFIRMED)
        ended = self.verdict(
            state,
            self.unborn(state, has_start, trial, moved.wall),
            (moved.size == 0, Status.FTOL),
            (~has_effect.any(1), Status.STALLED),
            (state.closing != RUNNING, state.closing),
            (gradient.abs().amax(1) <= self.tolerance(self.gtol), level),
            (moved.idle >= _MOST_IDLE, self._judge_halt(moved, gradient, promise, is_near)),
            limit=Status.MAX_STEPS,
        )
        if self.ftol is self.gtol is None:
            # Where the Jacobian has lost rank, only the Hessian tells a minimum from a saddle.
            is_unsure = (ended["status"] > 0) & (state.status == RUNNING) & is_dependent.any(1)
            is_unsure = is_unsure & (moved.size > 0) & (self._noise(moved, moved.x.abs()) < 0.5)
            ended["status"] = torch.where(is_unsure, UNCONFIRMED, ended["status"])
        # The residual's size may be finite where its square is not.
        has_overflowed = moved.cost.isinf() & (ended["status"] != RUNNING)
        ended["status"] = torch.where(has_overflowed, int(Status.NOT_FINITE), ended["status"])
        closing = self._closing(moved, promise, is_slight)
        return moved._replace(**ended, trial=trial, closing=closing)

    def _noise(self, state: LevenbergState, magnitudes: Tensor) -> Tensor:
        """Return the share of the cost that rounding may change."""
        return 2 * self.eps * (2 + over((state.norms * magnitudes).sum(1), state.size))

    def _excused(self, state: LevenbergState) -> Tensor:
        """Return the share of the cost that is put down to rounding.

        That of a large unknown, such as a date, must not excuse errors in the others. Below
        float64, Newton's method can tell more.
        """
        noise = self._noise(state, state.x.abs())
        if self.eps <= torch.finfo(torch.float64).eps:
            return noise
        parts = state.norms * state.x.abs()
        least = over(torch.where(parts > 0, parts, torch.inf).amin(1), state.size)
        return torch.minimum(noise, (self.eps**0.5 * least).clamp(min=self.eps**0.25 / 2))

    def _moved(self, state: LevenbergState, new: Linear, is_taken: Tensor) -> LevenbergState:
        x, size = choose(is_taken, state.trial, state.x), choose(is_taken, new.size, state.size)
        norms = choose(is_taken, new.norms, state.norms)
        scale = torch.maximum(state.scale, norms)
        is_due = state.steps % _SCALE_STEPS == _SCALE_STEPS - 1
        return state._replace(
            x=x,
            cost=torch.where(is_taken, size.square() / 2, state.cost),
            size=size,
            norms=norms,
            factor=choose(is_taken, new.upper, state.factor),
            right=choose(is_taken, new.right, state.right),
            reach=torch.maximum(state.reach, x.abs()),
            longest=torch.maximum(state.longest, over(norms, size[:, None])),
            scale=choose(is_due, torch.minimum(scale, _MOST_STALE * norms), scale),
        )

    def _adapted(
        self,
        state: LevenbergState,
        actual: Tensor,
        promise: Tensor,
        has_gained: Tensor,
        is_blind: Tensor,
    ) -> LevenbergState:
        """Change the damping by Nielsen's rule, and count the steps that lead nowhere."""
        is_refused = ~has_gained & ~is_blind
        has_progress = has_gained | (is_blind & (promise < 0.9 * state.best))
        # Damping alone can make a step too small to judge.
        is_timid = is_blind & ~state.has_failed & (state.predicted < 0.1 * promise)
        is_timid = is_timid & (state.damping > self.eps**4)
        quality = over(actual, state.predicted).clamp(0, 1)
        change = (1 - (2 * quality - 1) ** 3).clamp(min=1 / 3)
        change = torch.where(is_blind, torch.where(is_timid, 0.01, 1 / 3), change)
        damping = state.damping * torch.where(is_refused, state.growth, change)
        is_idle = (is_blind & ~is_timid) | (is_refused & (state.damping >= self.eps**-2))
        return state._replace(
            damping=damping.clamp(self.eps**4, self.eps**-2),
            growth=torch.where(is_refused, (2 * state.growth).clamp(max=1024), 2),
            best=torch.where(has_progress, promise, state.best),
            idle=torch.where(has_progress, 0, state.idle + is_idle),
            has_failed=is_refused | (state.has_failed & ~has_gained),
        )

    def _with_trial(self, state: LevenbergState, factor: Tensor) -> LevenbergState:
        """``factor`` has zeros for the unknowns that are held."""
        unit = over(state.size[:, None], state.norms)
        stiffness = over(state.scale, state.norms).clamp(1, 1 / self.eps)
        damping = state.damping.sqrt()[:, None] * stiffness
        move = damped_solve(factor, state.right, damping, self.eps) * unit
        if self.bounded:
            wanted = state.x + move
            allowed = self.inside(wanted, state)
            is_cut = allowed != wanted
            # A bound is often degenerate, as an amplitude of 0 is. So it takes two steps to land.
            lands = state.is_pressing & ~state.has_failed[:, None]
            short = torch.lerp(state.x, allowed, _TOWARDS_BOUND)
            target = torch.where(lands, allowed, short)
            cut = torch.where(is_cut, over(target - state.x, unit), 0)
            right = state.right + (factor * cut[:, None]).sum(2)
            move = damped_solve(factor * ~is_cut[:, None], right, damping, self.eps) * unit
            trial = self.inside(torch.where(is_cut, target, state.x + move), state)
            state = state._replace(is_pressing=is_cut)
        else:
            trial = state.x + move
        trial = torch.where(trial.isfinite(), trial, state.x)
        change = (state.factor * over(trial - state.x, unit)[:, None]).sum(2)
        predicted = -(change * (2 * state.right + change)).sum(1)
        return state._replace(trial=trial, predicted=predicted)

    def _is_dependent(self, factor: Tensor) -> Tensor:
        """Tell which columns of the Jacobian add nothing to those before them."""
        return factor.diagonal(dim1=1, dim2=2).abs() < _LEAST_PIVOT * self.eps

    def _is_slight(self, state: LevenbergState, promise: Tensor) -> Tensor:
        """Tell whether a full step promises little, beside what x accounts for.

        By the cost alone, a residual that no unknown can change would make any point look good.
        One unknown that dwarfs the others is an origin, such as a date, and accounts for nothing.
        """
        parts = state.norms * state.x.abs()
        others = torch.where(parts < parts.amax(1, keepdim=True), parts, 0).sum(1)
        most_counted = torch.where(others > 0, _MOST_DOMINANT * others, torch.inf)
        share = over(torch.minimum(parts.sum(1), most_counted), state.size)
        return promise <= self.tolerance(None) * share.square() + self.eps**2

    def _closing(self, state: LevenbergState, promise: Tensor, is_slight: Tensor) -> Tensor:
        """The step that is found to be small enough is still taken."""
        length = (state.trial - state.x).abs()
        is_short = (length <= self.tolerance(self.xtol) * state.x.abs()).all(1)
        is_full = state.predicted >= promise / 2
        # Steps to a singular minimum at 0 only halve x, and so never get short beside it.
        is_zero = (state.x.abs() <= 16 * self.eps * state.reach).all(1)
        is_zero = is_zero & (state.size <= self.eps**1.5 * (state.scale * state.reach).sum(1))
        status = torch.where((is_short & is_full) | is_zero, int(Status.XTOL), RUNNING)
        is_flat = promise <= self.tolerance(self.ftol)
        if self.ftol is None:
            is_flat = is_flat & is_slight
        status = torch.where(is_flat, int(Status.FTOL), status)
        return torch.where(state.size.isinf(), RUNNING, status)

    def _judge_halt(
        self, state: LevenbergState, gradient: Tensor, promise: Tensor, is_near: Tensor
    ) -> Tensor:
        """No step improves. Tell whether that is because this is an optimum."""
        noise = self._excused(state)
        is_optimum = (promise.sqrt() <= 2 * noise) | is_near
        if self.bounded:  # Steps cannot land on a bound where the slope is infinite.
            room = self.room(state.x, gradient, state) * state.norms / state.size[:, None]
            gain = torch.where(gradient == 0, 0, gradient.abs() * room).sum(1)
            is_optimum = is_optimum | (gain <= 8 * noise)
        # A Jacobian that is singular at the optimum promises gains that no step can have.
        slopes = gradient * over(state.norms / state.size[:, None], state.longest)
        is_likely = (slopes.abs().amax(1) <= self.eps ** (1 / 3)) & (state.wall == 0)
        is_likely = is_likely | (promise.sqrt() <= 8 * self._noise(state, state.reach))
        is_likely = is_likely | (promise <= self.eps**0.5)
        return torch.where(is_likely & ~is_optimum, UNCONFIRMED, halted(is_optimum, state.wall))
