"""Batched L-BFGS with a projected, backtracking line search that each problem runs at its own pace.

L-BFGS can take badly scaled unknowns for converged, since it hardly moves them. So a problem runs
in *phases*, which take turns to measure steps as they are, and relative to each unknown's size.
If some unknowns started at 0, and so have no size, a third moves only those. A problem ends
when the other phases find nothing to gain, which usually takes one evaluation each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..status import RUNNING, Status
from .history import PAIRS, SLOTS, LbfgsMemory
from .method import Evaluate, Method, choose, halted, over, per_row, unstarted, wall_of

_DECREASE, _CURVATURE = 1e-4, 0.9  # Wolfe's constants.
_QUIET_STEPS = 2
_MOST_PHASES = 12
_WORTH_A_PHASE = 30  # In tolerances.


class LbfgsState(NamedTuple):
    """The state of L-BFGS, with a row for each problem.

    Gradients are in units of the first one's size, so that their products cannot overflow.

    Attributes:
        steepest: The largest gradient that any trial has had.
        reach: The largest magnitude that each unknown has had.
        metric: The phase's scale for each unknown.
        inverse: The inverse curvature in that metric, or before the first pair a guess.
        length: The share of the full step that the trial takes.
        quiet: How many points in a row have met a tolerance.
        origin, origin_cost: Where the phase began.
        outcome: The status that the phase before would have ended with.
        barren: How many phases in a row have gained nothing.
        wall: The status for a trial that was not finite, until a full step is taken. Else 0.
        is_fresh: Whether the trial is the first of a phase that checks the phase before.
    """

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor
    lower: Tensor
    upper: Tensor
    gradient: Tensor
    unit: Tensor
    steepest: Tensor
    reach: Tensor
    moves: Tensor
    changes: Tensor
    products: Tensor
    kept: Tensor
    held: Tensor
    metric: Tensor
    inverse: Tensor
    trial: Tensor
    length: Tensor
    quiet: Tensor
    phase: Tensor
    origin: Tensor
    origin_cost: Tensor
    outcome: Tensor
    barren: Tensor
    wall: Tensor
    began_at_zero: Tensor
    is_fresh: Tensor

    @property
    def history(self) -> LbfgsMemory:
        return LbfgsMemory(self.moves, self.changes, self.products, self.kept, self.held)


class _LineSearchPoint(NamedTuple):
    """The outcome of a line-search trial. ``is_spent`` means that no shorter step could help."""

    is_taken: Tensor
    has_turned: Tensor
    is_spent: Tensor


def _kinds_of_phase(state: LbfgsState) -> Tensor:
    return 2 + (state.began_at_zero.any(1) & ~state.began_at_zero.all(1))


@dataclass(frozen=True)
class Lbfgs(Method):
    """L-BFGS within bounds. With ``is_budget``, reaching ``max_steps`` is a success."""

    is_budget: bool

    def elements(self, unknowns: int, samples: int) -> int:
        return (5 * SLOTS + 30) * unknowns + 6 * SLOTS**2

    def start(self, x: Tensor, lower: Tensor, upper: Tensor) -> LbfgsState:
        rings = {name: x.new_zeros(len(x), SLOTS, x.shape[1]) for name in ("moves", "changes")}
        names = "kept", "held", "quiet", "phase", "barren", "wall"
        counts = {name: per_row(x, 0, torch.int64) for name in names}
        ones = {name: per_row(x, 1) for name in ("unit", "inverse", "length")}
        return LbfgsState(
            **unstarted(x, lower, upper) | rings | counts | ones,
            gradient=torch.zeros_like(x),
            products=x.new_zeros(len(x), *[0 if self.bounded else PAIRS] * 2),
            steepest=per_row(x, 0),
            reach=x.abs(),
            metric=torch.ones_like(x),
            origin=x.clone(),
            origin_cost=per_row(x, torch.inf),
            outcome=per_row(x, Status.STALLED, torch.int64),
            began_at_zero=x == 0,
            is_fresh=per_row(x, False, torch.bool),
        )

    def step(self, state: LbfgsState, evaluate: Evaluate) -> LbfgsState:
        moved, seen = self._searched(state, *evaluate(state.trial))
        has_start, gradient = ~moved.cost.isnan(), moved.gradient
        if self.bounded:
            gradient = gradient * self.free(moved.x, gradient, moved)
        size = gradient.abs().amax(1)
        direction = self._direction(moved, gradient)
        moved, outcome = self._judged(moved, seen, direction, size)

        has_ended = has_start & ((outcome != RUNNING) | (state.is_fresh & seen.has_turned))
        is_fruitless = has_ended & (moved.phase > 0) & self._is_fruitless(moved)
        is_fruitless = is_fruitless | (state.is_fresh & seen.has_turned)
        outcome = torch.where(is_fruitless & (moved.outcome > 0), moved.outcome, outcome)
        outcome = torch.where(outcome == RUNNING, moved.outcome, outcome)
        barren = torch.where(has_ended, 0, moved.barren)
        barren = torch.where(is_fruitless, moved.barren + 1, barren)
        moved = moved._replace(barren=barren)
        moved, direction = self._with_phase(moved, has_ended, outcome, gradient, direction)

        trial = self.inside(moved.x + moved.length[:, None] * direction, moved)
        trial = choose(has_start, torch.where(trial.isfinite(), trial, moved.x), self.nudged(state))
        # A start without any slope may be a minimum or a plateau. A step to the side tells which.
        is_flat = torch.zeros_like(has_start)
        if self.gtol is None:
            is_flat = has_start & (moved.steepest == 0)
        may_retry = state.steps < min(0, self.max_steps - 1)
        trial = choose(is_flat, self._beside(moved), trial)
        ended = self.verdict(
            state,
            self.bad_start(state, has_start, trial, moved.wall),
            (is_flat, torch.where(may_retry, RUNNING, int(Status.STALLED))),
            (size * moved.unit <= (self.gtol or 0), Status.GTOL),
            ((barren >= _kinds_of_phase(state) - 1) | (moved.phase >= _MOST_PHASES), outcome),
            limit=Status.BUDGET if self.is_budget else Status.MAX_STEPS,
        )
        return moved._replace(**ended, trial=trial)

    def _beside(self, state: LbfgsState) -> Tensor:
        """Return x slightly perturbed within its bounds, by a different share for each unknown."""
        shares = (torch.arange(state.x.shape[1], device=state.x.device) + 1).to(state.x).rsqrt()
        move = 1e-3 * shares * torch.where(state.x == 0, 1, state.x.abs())
        if self.bounded:
            move = torch.where(state.x + move <= state.upper, move, -move)
        return self.inside(state.x + move, state)

    def _searched(
        self, state: LbfgsState, cost: Tensor, raw: Tensor
    ) -> tuple[LbfgsState, _LineSearchPoint]:
        """Accept or reject the line search's trial point, and choose the next step length."""
        is_first, peak = state.cost.isnan(), raw.abs().amax(1)
        is_finite = cost.isfinite() & peak.isfinite()
        unit = torch.where(is_first & is_finite & (peak > 0), peak, state.unit)
        gradient, move = raw / unit[:, None], state.trial - state.x
        before, after = (state.gradient * move).sum(1), (gradient * move).sum(1)
        change, noise = (cost - state.cost) / unit, 4 * self.eps * state.cost.abs() / unit
        is_flatter = after >= _CURVATURE * before
        # Where rounding hides the cost's change, the slopes still show it (Hager and Zhang, 2005).
        is_hidden = (change <= noise) & is_flatter & (after <= -0.8 * before)
        is_good = (before < 0) & ((change <= _DECREASE * before) | is_hidden)
        is_taken = is_finite & (is_first | is_good) & (state.status == RUNNING)

        difference, bend = gradient - state.gradient, after - before
        is_kept = is_taken & ~is_first & (bend > -8 * self.eps * before)
        history = state.history.with_pair(move, difference, is_kept)
        inverse = over(bend, (difference * state.metric).square().sum(1))
        span = state.trial.abs().amax(1)
        inverse = torch.where(is_kept & (inverse > 0), inverse, state.inverse)
        inverse = torch.where(is_first, torch.where(span > 0, span / 10, 1), inverse)

        # The minimum of a parabola through both costs. Without curvature, go further each time.
        shorter = (-before / (2 * (change - before))).nan_to_num(0.1).clamp(0.1, 0.5)
        onward = torch.where(is_kept | is_first, 1, 4 * state.length)
        is_short = (move.abs() <= self.eps * state.x.abs() + self.eps**2 * state.reach).all(1)
        is_spent = is_short | (state.length < self.eps**2)
        x = choose(is_taken, state.trial, state.x)
        is_full = is_kept & (state.length == 1)
        moved = state._replace(
            x=x,
            cost=torch.where(is_taken, cost, state.cost),
            gradient=choose(is_taken, gradient, state.gradient),
            unit=unit,
            steepest=torch.maximum(state.steepest, torch.where(is_finite, peak / unit, 0)),
            reach=torch.maximum(state.reach, x.abs()),
            products=history.products,
            kept=history.kept,
            held=history.held,
            inverse=inverse,
            wall=wall_of(is_finite, cost, torch.where(is_full | is_first, 0, state.wall)),
            length=torch.where(is_taken, onward, state.length * shorter),
        )
        return moved, _LineSearchPoint(is_taken, is_finite & (after >= 0), is_spent & ~is_taken)

    def _direction(self, state: LbfgsState, gradient: Tensor) -> Tensor:
        diagonal = state.inverse[:, None] * state.metric.square()
        if not self.bounded:
            return -state.history.solve(gradient, diagonal, None)
        # An unknown that the gradient alone takes to its bound goes there (Bertsekas, 1982).
        plain = state.x - diagonal * state.gradient
        free = (plain > state.lower) & (plain < state.upper)
        free = free & self.free(state.x, state.gradient, state)
        solved = state.history.solve(gradient, diagonal, free)
        return torch.where(free, -solved, self.inside(plain, state) - state.x)

    def _slack(self, state: LbfgsState) -> Tensor:
        return self.tolerance(self.xtol) * state.x.abs() + self.eps**2 * state.reach

    def _judged(
        self, state: LbfgsState, seen: _LineSearchPoint, direction: Tensor, size: Tensor
    ) -> tuple[LbfgsState, Tensor]:
        """Test for convergence. Return the state, and each phase's final status or RUNNING."""
        ftol, xtol = self.tolerance(self.ftol), self.tolerance(self.xtol)
        # At a kink the steps shrink too, but the gradient does not.
        is_level = size <= max(self.eps, ftol, xtol**2) ** 0.25 * state.steepest
        is_level = is_level & (state.wall == 0)
        promise = -(state.gradient * direction).sum(1) * state.unit
        is_flat = promise.abs() <= ftol * state.cost.abs()
        is_short = (direction.abs() <= self._slack(state)).all(1)
        is_quiet = (is_flat | is_short) & is_level & (state.held > 0)
        quiet = torch.where(is_quiet, state.quiet + (seen.is_taken | is_flat), 0)
        halt = halted(is_level, state.wall)
        met = torch.where(is_flat, int(Status.FTOL), int(Status.XTOL))
        outcome = torch.where(quiet >= _QUIET_STEPS, met, torch.where(seen.is_spent, halt, RUNNING))
        return state._replace(quiet=quiet), outcome

    def _least_gain(self, state: LbfgsState) -> Tensor:
        return _WORTH_A_PHASE * max(self.tolerance(self.ftol), self.eps) * state.cost.abs()

    def _is_fruitless(self, state: LbfgsState) -> Tensor:
        is_near = ((state.x - state.origin).abs() <= _WORTH_A_PHASE * self._slack(state)).all(1)
        return is_near | (state.origin_cost - state.cost <= self._least_gain(state))

    def _with_phase(
        self,
        state: LbfgsState,
        begins: Tensor,
        outcome: Tensor,
        gradient: Tensor,
        direction: Tensor,
    ) -> tuple[LbfgsState, Tensor]:
        """Switch to the next scaling phase where ``begins``, with the shortest worthwhile step."""
        magnitudes = state.x.abs()
        kind = (state.phase + 1) % _kinds_of_phase(state)
        may_move = (kind == 0)[:, None] | state.began_at_zero
        metric = choose(kind == 1, magnitudes, may_move.to(magnitudes.dtype))
        descent = gradient * metric.square()
        for_gain = over(self._least_gain(state) / state.unit, (gradient * descent).sum(1))
        slack = _WORTH_A_PHASE * (self._slack(state) + self.eps * magnitudes)
        for_move = over(torch.ones_like(for_gain), over(descent.abs(), slack).amax(1))
        inverse = torch.maximum(for_gain, for_move)
        return state._replace(
            metric=choose(begins, metric, state.metric),
            inverse=torch.where(begins, inverse, state.inverse),
            held=torch.where(begins, 0, state.held),
            length=torch.where(begins, 1, state.length),
            quiet=torch.where(begins, 0, state.quiet),
            phase=state.phase + begins,
            origin=choose(begins, state.x, state.origin),
            origin_cost=torch.where(begins, state.cost, state.origin_cost),
            outcome=torch.where(begins, outcome, state.outcome),
            is_fresh=begins,
        ), choose(begins, -inverse[:, None] * descent, direction)
