"""Levenberg-Marquardt, on a QR factorisation of the Jacobian.

The method works in units in which the residual and each column of the Jacobian have length 1. So
the units of the data and of the parameters make no difference, and no square can overflow.

Convergence is judged by what an *undamped* step promises. Damping makes steps small, and a test of
the step that was taken would mistake a stall for an optimum.

The Jacobian alone cannot tell a minimum from a saddle. So a problem ends with *probes*: evaluations
beside x, which give products with the part of the Hessian that Gauss-Newton leaves out. Each probe
goes along the last product. If the products die away, that part is too small to make a saddle.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..status import RUNNING, UNCONFIRMED, Status
from .linear import LEAST_CURVATURE, Linear, linearize
from .losses import RHO
from .method import Evaluate, Method, choose, halted, irregular, over, per_row, unstarted, wall_of
from .triangular import damped_solve, factorize, suits_lapack

_FIRST_DAMPING = 1e-3
# A scale from far away would slow a long run down. Every so often, it is cut back to this factor.
_SCALE_STEPS, _MOST_STALE = 200, 1000
_MOST_IDLE = 3
_COLLAPSE = 1e-4
_MOST_RASH = 6
_MOST_DOMINANT = 100
_LEAST_PIVOT = 64  # In units of the rounding error.
_TOWARDS_BOUND = 0.9
_MOST_PROBES = 40
# A saddle is missed only if the first probe has less than this of its fair share of that direction.
_LEAST_BEND = 0.02


class LevenbergState(NamedTuple):
    """The state of Levenberg-Marquardt, with a row for each problem.

    ``size``, ``norms``, ``factor`` and ``right`` are the fields of ``Linear`` at x.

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
        probes: How many probes for a saddle have been made, the trial included.
        bend: The factor by which the products with the Hessian have grown over the probes.
        anchor: ``right`` at x, for the unknowns that are free.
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
    probes: Tensor
    bend: Tensor
    anchor: Tensor


@dataclass(frozen=True)
class Levenberg(Method):
    """The Levenberg-Marquardt method: damped Gauss-Newton steps, under one of SciPy's losses.

    Attributes:
        x_scale: The unknowns' typical sizes, which then damp the steps in place of the columns.
        patches: Whether differences stand in for derivatives that are not finite.
    """

    loss: str
    f_scale: float
    x_scale: tuple[float, ...] | None = None
    patches: bool = False

    def cost_of(self, values: Tensor) -> Tensor:
        return RHO[self.loss]((values / self.f_scale).square()).sum() * (self.f_scale**2 / 2)

    def rows_at(self, x: Tensor, lower: Tensor, upper: Tensor, evaluate: Evaluate) -> Tensor:
        """Evaluate the Jacobian and the residual. With ``patches``, differences replace NaN."""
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
            **unstarted(x, lower, upper),
            size=per_row(x, torch.inf),
            norms=torch.zeros_like(x),
            factor=x.new_zeros(*x.shape, x.shape[1]),
            right=torch.zeros_like(x),
            reach=x.abs(),
            longest=torch.zeros_like(x),
            scale=torch.zeros_like(x),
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
            probes=per_row(x, 0, torch.int64),
            bend=per_row(x, 1),
            anchor=torch.zeros_like(x),
        )

    def step(self, state: LevenbergState, evaluate: Evaluate) -> LevenbergState:
        rows = self.rows_at(state.trial, state.lower, state.upper, evaluate)
        new = linearize(rows, self.loss, self.f_scale, self.eps, LEAST_CURVATURE)
        is_first, is_finite = state.size.isinf(), new.is_finite
        ratio = new.size / state.size
        actual, noise = (1 - ratio) * (1 + ratio), self._excused(state)
        # A change that rounding hides is taken on trust. That gives the last few digits.
        is_blind = (state.predicted.abs() <= noise) & (actual.abs() <= noise) & ~is_first
        is_running, was_probe = state.status == RUNNING, state.probes > 0
        is_taken = is_finite & ((actual > 0) | is_blind) & is_running & ~was_probe
        # A long step may save cost and yet leave a parameter on a plateau, with no way back.
        is_lost = (new.norms < _COLLAPSE * ratio[:, None] * state.norms).any(1)
        if self.bounded:
            is_lost = is_lost & ~state.is_pressing.any(1)
        is_rash = is_taken & is_lost & (state.rash < _MOST_RASH)
        is_taken = is_taken & ~is_rash
        wall = wall_of(is_finite, new.size, torch.where(is_taken & ~is_blind, 0, state.wall))
        moved = self._moved(state, new, is_taken)._replace(rash=state.rash + is_rash, wall=wall)

        gradient = (moved.factor * moved.right[..., None]).sum(1)
        factor, free = moved.factor, torch.ones_like(gradient, dtype=torch.bool)
        upper = choose(was_probe, new.upper, factor)
        right = choose(was_probe, new.right, moved.right)
        if self.bounded:
            matters = self.eps * moved.size[:, None] / moved.norms
            free = self.free(moved.x, gradient, moved, matters.nan_to_num(0))
            gradient, factor = gradient * free, factor * free[:, None]
            upper, right = self._reduced(upper, right, free)
        promise = right.square().sum(1)
        is_slight = self._is_slight(moved, promise)
        is_near = is_slight & (promise <= self.eps**0.5)

        moved = self._adapted(moved, actual, promise, is_taken & ~is_blind, is_taken & is_blind)
        moved = moved._replace(damping=torch.where(is_first, _FIRST_DAMPING, moved.damping))
        has_start = ~moved.size.isinf()

        # Where no parameter has any effect, a gradient of 0 proves nothing.
        has_effect = moved.norms > 0
        if self.bounded:
            has_effect = has_effect | (state.lower == state.upper).all(1, keepdim=True)
        level: Tensor | Status = Status.GTOL
        if self.gtol is None:
            level = torch.where(is_near, int(level), UNCONFIRMED)
        ended = self.verdict(
            state,
            self.bad_start(state, has_start, self.nudged(state), moved.wall),
            (moved.size == 0, Status.FTOL),
            (~has_effect.any(1), Status.STALLED),
            (state.closing != RUNNING, state.closing),
            (gradient.abs().amax(1) <= self.tolerance(self.gtol), level),
            (moved.idle >= _MOST_IDLE, self._judge_halt(moved, gradient, promise, is_near)),
            limit=Status.MAX_STEPS,
        )
        pivots = upper.diagonal(dim1=1, dim2=2)
        weakest = torch.where(free, pivots.abs(), 1).amin(1)
        # A factorisation may choose the sign of each row.
        signs = torch.where(pivots < 0, -1, 1)
        upper, right = upper * signs[..., None], right * signs
        moved, status, probe = self._probed(moved, ended["status"], upper, right, ratio, weakest)
        is_probe = (moved.probes > 0) & is_running
        # The residual's size may be finite where its square is not.
        has_overflowed = moved.cost.isinf() & (status != RUNNING)
        status = torch.where(has_overflowed, int(Status.NOT_FINITE), status)

        # A probe is the undamped step of a problem whose residual is the opposite of the probe.
        aim = moved._replace(
            right=choose(is_probe, -probe, moved.right),
            damping=torch.where(is_probe, self.eps**4, moved.damping),
        )
        aim = self._with_trial(aim, choose(is_probe, upper, factor))
        closing = torch.where(is_probe, moved.closing, self._closing(aim, promise, is_slight))
        moved = self.towards_zero(aim._replace(right=moved.right, damping=moved.damping))
        return moved._replace(
            steps=torch.where(was_probe, state.steps, ended["steps"]),
            status=torch.where(is_running, status, state.status),
            trial=choose(has_start, choose(is_probe, aim.trial, moved.trial), self.nudged(state)),
            closing=closing,
        )

    def _reduced(self, upper: Tensor, right: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Redo the QR factorisation ``upper``, ``right`` without the unknowns that bounds hold."""
        columns = torch.cat([(upper * free[:, None]).mT, right[:, None]], 1)
        if suits_lapack(columns, free.shape[1]):
            # Householder's method would give a column of zeros a direction that the others need.
            held = pad((~free).to(upper.dtype).diag_embed(), (0, 0, 0, 1))
            columns = torch.cat([columns, held], 2)
        reduced = factorize(columns, self.eps)
        return reduced[..., :-1] * free[:, None], reduced[..., -1]

    def _probed(
        self,
        state: LevenbergState,
        status: Tensor,
        upper: Tensor,
        right: Tensor,
        ratio: Tensor,
        weakest: Tensor,
    ) -> tuple[LevenbergState, Tensor, Tensor]:
        """Delay a success until probes rule out a saddle. Return state, status and next probe.

        Probes are in units in which Gauss-Newton's Hessian is the identity. So at a saddle, the
        rest of the Hessian lengthens some direction.
        """
        was_probe, noise = state.probes > 0, self._noise(state, state.x.abs())
        # A residual that is all rounding bends nothing.
        is_exact = (state.size == 0) | (noise >= 0.5)
        # Where the Jacobian has lost rank, only the whole Hessian tells a minimum from a saddle.
        is_singular = weakest < torch.where(is_exact, 4 * self.eps**0.5, _LEAST_PIVOT * self.eps)
        # An unknown that has lost its effect on the way out may be running away.
        parts = state.norms * state.x.abs()
        is_faint = parts <= self.eps**0.5 * parts.sum(1, keepdim=True)
        is_fading = is_faint & (state.x.abs() == state.reach)
        is_fading = (is_fading & (state.norms < state.scale / _MOST_DOMINANT)).any(1)
        status = torch.where((status > 0) & (is_singular | is_fading), UNCONFIRMED, status)
        # One sum over both axes would be a loop in a kernel, and take the factor out of registers.
        is_held = upper.abs().sum(2).sum(1) == 0
        begins = (status > 0) & ~is_exact & ~is_held & ~was_probe

        move = over((state.trial - state.x) * state.norms, state.size[:, None])
        sent = (upper * move[:, None]).sum(2)
        product = right * ratio[:, None] - state.anchor - sent
        bend = state.bend * (product.square().sum(1) / sent.square().sum(1)).sqrt()
        has_faded = bend <= _LEAST_BEND / right.shape[1] ** 0.5
        goes_on = (state.probes < _MOST_PROBES) & (bend < 1 / _LEAST_BEND)
        after = torch.where(has_faded, state.closing, torch.where(goes_on, RUNNING, UNCONFIRMED))

        direction = choose(was_probe, product, irregular(right).expand_as(right))
        length = (300 * noise).clamp(min=self.eps ** (1 / 3))
        probe = direction * over(length, direction.square().sum(1).sqrt())[:, None]
        state = state._replace(
            probes=state.probes + (begins | was_probe),
            bend=torch.where(was_probe, bend, state.bend),
            anchor=choose(was_probe, state.anchor, right),
            closing=torch.where(begins, status, state.closing),
        )
        return state, torch.where(was_probe, after, torch.where(begins, RUNNING, status)), probe

    def _noise(self, state: LevenbergState, magnitudes: Tensor) -> Tensor:
        """Return the share of the cost that rounding may change."""
        return 2 * self.eps * (2 + over((state.norms * magnitudes).sum(1), state.size))

    def _excused(self, state: LevenbergState) -> Tensor:
        """Return the share of the cost within which a change counts as rounding.

        The rounding of a large unknown, such as a date, must not excuse errors in the others. Below
        float64, Newton's method can tell more.
        """
        noise = self._noise(state, state.x.abs())
        if self.eps <= torch.finfo(torch.float64).eps:
            return noise
        parts = state.norms * state.x.abs()
        least = over(torch.where(parts > 0, parts, torch.inf).amin(1), state.size)
        return torch.minimum(noise, (self.eps**0.5 * least).clamp(min=self.eps**0.25 / 2))

    def _moved(self, state: LevenbergState, new: Linear, is_taken: Tensor) -> LevenbergState:
        """Accept the trial point where ``is_taken``, and update the damping's column scales."""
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
        """Solve the damped system for the next trial point. Held unknowns are 0 in ``factor``."""
        unit, scale = over(state.size[:, None], state.norms), state.scale
        if self.x_scale:
            sizes = torch.stack([per_row(scale, size) for size in self.x_scale], 1)
            scale = (scale * sizes).amax(1, keepdim=True) / sizes
        stiffness = over(scale, state.norms).clamp(1, 1 / self.eps)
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

    def _is_slight(self, state: LevenbergState, promise: Tensor) -> Tensor:
        """Tell whether an undamped step's predicted gain is negligible beside x's contribution.

        By the cost alone, a residual that no unknown can change would make any point look good.
        One unknown that dwarfs the others is an origin, such as a date, and accounts for nothing.
        """
        parts = state.norms * state.x.abs()
        others = torch.where(parts < parts.amax(1, keepdim=True), parts, 0).sum(1)
        most_counted = torch.where(others > 0, _MOST_DOMINANT * others, torch.inf)
        share = over(torch.minimum(parts.sum(1), most_counted), state.size)
        return promise <= self.tolerance(None) * share.square() + self.eps**2

    def _closing(self, state: LevenbergState, promise: Tensor, is_slight: Tensor) -> Tensor:
        """Return the status that each problem gets after its next trial, or RUNNING.

        A step that is small enough to end the solve is still taken.
        """
        length = (state.trial - state.x).abs()
        is_short = (length <= self.tolerance(self.xtol) * state.x.abs()).all(1)
        is_full = state.predicted >= promise / 2
        status = torch.where(is_short & is_full, int(Status.XTOL), RUNNING)
        is_flat = promise <= self.tolerance(self.ftol)
        if self.ftol is None:
            is_flat = is_flat & is_slight
        status = torch.where(is_flat, int(Status.FTOL), status)
        return torch.where(state.size.isinf(), RUNNING, status)

    def _judge_halt(
        self, state: LevenbergState, gradient: Tensor, promise: Tensor, is_near: Tensor
    ) -> Tensor:
        """Return the status of problems that no step improves: optimum, doubtful or stalled."""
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
