"""Adam for a batch of independent problems, as ``torch.optim.Adam`` with its default settings."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...replay.optim.arithmetic import on_tensors
from ...replay.optim.rules import AdamRule, Form
from ..status import RUNNING, Status
from .method import Evaluate, Method, choose, per_row, unstarted, wall_of

_BETAS = 0.9, 0.999
# The rule gives the move for a rate of 1, since it takes a rate under 1e-30 for 0.
_GROUP = {"lr": 1, "betas": _BETAS, "eps": 1e-8, "weight_decay": 0, "maximize": False}
_SETTINGS = dict(zip(AdamRule.SETTINGS, AdamRule.settings(_GROUP), strict=True))


class AdamState(NamedTuple):
    """Adam's state, with a row for each problem.

    ``trial`` is where to evaluate next, and ``first`` the size of the first gradient.
    """

    x: Tensor
    cost: Tensor
    status: Tensor
    steps: Tensor
    lower: Tensor
    upper: Tensor
    trial: Tensor
    mean: Tensor
    square: Tensor
    first: Tensor


@dataclass(frozen=True)
class AdamMethod(Method):
    """Minimises each problem with Adam.

    With ``is_budget``, only tolerances that were given end a problem before ``max_steps``.
    """

    is_budget: bool
    lr: float

    @property
    def runs_in_step(self) -> bool:
        return self.is_budget

    def elements(self, unknowns: int, samples: int) -> int:
        return 16 * unknowns + 10

    def start(self, x: Tensor, lower: Tensor, upper: Tensor) -> AdamState:
        moments = {name: torch.zeros_like(x) for name in ("mean", "square")}
        return AdamState(**unstarted(x, lower, upper) | moments, first=per_row(x, 0))

    def step(self, state: AdamState, evaluate: Evaluate) -> AdamState:
        cost, gradient = evaluate(state.trial)
        is_finite = cost.isfinite() & gradient.abs().amax(1).isfinite()
        is_taken = is_finite & (state.status == RUNNING)
        x = choose(is_taken, state.trial, state.x)
        first, tests = self._tests(state, cost, gradient)
        limit = Status.BUDGET if self.is_budget else Status.MAX_STEPS
        ended = self.verdict(state, (~is_finite, wall_of(is_finite, cost, 0)), *tests, limit=limit)

        move, mean, square = _adam_step(state, gradient, ended["steps"] + 1)
        trial = x.add(move, alpha=self.lr)
        trial = self.inside(torch.where(trial.isfinite(), trial, x), state)
        cost = torch.where(is_taken, cost, state.cost)
        return state._replace(
            **ended, x=x, cost=cost, trial=trial, mean=mean, square=square, first=first
        )

    def _tests(
        self, state: AdamState, cost: Tensor, gradient: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, Status]]]:
        x, first, tests = state.trial, state.first, []
        if self.gtol is not None or not self.is_budget:
            if self.bounded:
                gradient = gradient * (x != torch.where(gradient > 0, state.lower, state.upper))
            size = gradient.abs().amax(1)
            first = torch.where(state.steps < 0, size, first)
            if self.gtol is not None:
                tests.append((size <= self.gtol, Status.GTOL))
            else:
                # A steep start is not enough. The cost must also be level, or about to reach 0.
                pull, level = (gradient.abs() * x.abs().clamp(min=self.lr)).sum(1), cost.abs()
                is_near = torch.minimum(pull, level) <= 1e-3 * torch.maximum(pull, level)
                tests.append((is_near & (size <= max(self.eps**0.5, 1e-6) * first), Status.GTOL))
        if self.ftol is not None:
            tests.append(((cost - state.cost).abs() <= self.ftol * cost.abs(), Status.FTOL))
        if self.xtol is not None:
            is_short = ((x - state.x).abs() <= self.xtol * x.abs()).all(1)
            tests.append((is_short & (state.steps >= 0), Status.XTOL))
        return first, tests


def _adam_step(state: AdamState, gradient: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return Adam's update for a learning rate of 1, and the new first and second moments."""
    move, mean, square = torch.zeros_like(state.x), state.mean.clone(), state.square.clone()
    roots = _SETTINGS["root_scale"], _SETTINGS["root_shift"]
    scale, shift = (x.to(move) for x in AdamRule.corrected(*roots, _BETAS, count.double()[:, None]))
    gain = move.new_full((), _SETTINGS["beta2-1"])
    settings = _SETTINGS | {"root_scale": scale, "root_shift": shift, "beta2-1": gain}
    moments = {"exp_avg": mean, "exp_avg_sq": square}
    AdamRule.step(on_tensors(), Form.of(_GROUP), move, gradient, moments, settings)
    return move, mean, square
