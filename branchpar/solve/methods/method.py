"""``Method``, the base class of the optimisation algorithms, and the helpers that they share."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..status import RUNNING, Status

Evaluate = Callable[[Tensor], tuple[Tensor, ...]]
# A named tuple of tensors with a row for each problem. It has the fields of ``unstarted``.
State = Any


@dataclass(frozen=True)
class Method(abc.ABC):
    """Base class of the optimisation algorithms: an initial state and a step, for a whole batch.

    No row of a state ever depends on another, and a row that has ended stays as it is.

    Attributes:
        max_steps: How often to evaluate, after the start.
        eps: The rounding error of the function's values.
        bounded: If false, ``start`` gets bounds without columns.
    """

    max_steps: int
    xtol: float | None
    ftol: float | None
    gtol: float | None
    eps: float
    bounded: bool

    @abc.abstractmethod
    def start(self, x: Tensor, lower: Tensor, upper: Tensor) -> State: ...

    @abc.abstractmethod
    def step(self, state: State, evaluate: Evaluate) -> State:
        """Evaluate each problem once, and return the new state. The old one may be overwritten."""

    @abc.abstractmethod
    def elements(self, unknowns: int, samples: int) -> int:
        """Return the tensor elements that a step needs per problem, not counting the function's."""

    @property
    def runs_in_step(self) -> bool:
        """Whether nearly all problems will take ``max_steps``."""
        return False

    def cost_of(self, values: Tensor) -> Tensor:
        """Return one problem's cost as a differentiable function of the function's values."""
        return values[0]

    def tolerance(self, requested: float | None) -> float:
        return self.eps**0.85 if requested is None else requested

    def inside(self, x: Tensor, state: State) -> Tensor:
        return x.clamp(state.lower, state.upper) if self.bounded else x

    def room(self, x: Tensor, gradient: Tensor, state: State) -> Tensor:
        """Return each unknown's distance to its bound in the downhill direction."""
        return torch.where(gradient > 0, x - state.lower, state.upper - x)

    def free(
        self, x: Tensor, gradient: Tensor, state: State, matters: Tensor | None = None
    ) -> Tensor:
        """Return a mask of the unknowns that are not held at a bound.

        Steps cannot land on a bound where the slope is infinite, so very near counts as there.
        But the answer itself may be that small: a gap larger than ``matters`` is still room.
        """
        least = self.eps**2 * state.reach
        least = least if matters is None else torch.minimum(least, matters)
        has_room = self.room(x, gradient, state) > least
        return has_room | ((gradient == 0) & (state.lower < state.upper))

    def towards_zero(self, state: State) -> State:
        """Make 0 the next trial point where x has shrunk to a rounding error of its former size.

        Steps to a singular minimum at 0 only halve x, and so never get short beside it. But being
        small proves nothing, since the data may be smaller still.
        """
        sizes = state.x.abs()
        has_shrunk = (sizes <= 16 * self.eps * state.reach).all(1) & (sizes > 0).any(1)
        return state._replace(
            trial=choose(has_shrunk, self.inside(torch.zeros_like(sizes), state), state.trial),
            reach=choose(has_shrunk, sizes, state.reach),
        )

    def nudged(self, state: State) -> Tensor:
        """Return the start, moved off any bound. A function such as sqrt has no slope there."""
        if not self.bounded:
            return state.x
        x, lower, upper = state.x, state.lower, state.upper
        gap = self.eps**0.5 * torch.where(x == 0, (upper - lower).clamp(max=1), x.abs())
        gap = torch.minimum(gap, (upper - lower) / 2)
        return torch.where(x == lower, x + gap, torch.where(x == upper, x - gap, x))

    def bad_start(
        self, state: State, has_start: Tensor, trial: Tensor, wall: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return which problems have no finite point yet, and their status. Each retries once."""
        may_retry = (state.steps < min(0, self.max_steps - 1)) & (trial != state.trial).any(1)
        return ~has_start, torch.where(may_retry, RUNNING, wall)

    def verdict(self, state: State, *cases: tuple[Tensor, Any], limit: int) -> dict[str, Tensor]:
        """Return the new step counts and statuses, from the first (mask, status) that applies."""
        running = state.status == RUNNING
        steps = state.steps + running
        status = torch.where(steps >= self.max_steps, int(limit), state.status)
        for applies, code in reversed(cases):
            status = torch.where(applies, int(code) if isinstance(code, Status) else code, status)
        return {"steps": steps, "status": torch.where(running, status, state.status)}


def wall_of(is_finite: Tensor, value: Tensor, otherwise: Tensor | int) -> Tensor:
    """Return NOT_FINITE or NO_SLOPE where an evaluation is not finite, and else ``otherwise``."""
    failure = torch.where(value.isfinite(), int(Status.NO_SLOPE), int(Status.NOT_FINITE))
    return torch.where(is_finite, otherwise, failure)


def halted(is_optimum: Tensor, wall: Tensor) -> Tensor:
    """Return the status of problems that no step improves: ROUNDING, NO_SLOPE or STALLED."""
    failure = torch.where(wall == int(Status.NO_SLOPE), wall, int(Status.STALLED))
    return torch.where(is_optimum, int(Status.ROUNDING), failure)


def unstarted(x: Tensor, lower: Tensor, upper: Tensor) -> dict[str, Tensor]:
    """Return the initial values of the fields that every method's state has."""
    return {
        "x": x,
        "cost": per_row(x, torch.nan),
        "status": per_row(x, RUNNING, torch.int64),
        "steps": per_row(x, -1, torch.int64),
        "lower": lower,
        "upper": upper,
        "trial": x.clone(),
    }


def irregular(x: Tensor) -> Tensor:
    """Return a fixed pseudo-random number of magnitude 0.5 to 1 per unknown, to break symmetry."""
    places = torch.arange(1, x.shape[1] + 1, device=x.device).double()
    waves = (places * places).sin()
    return ((waves + waves.sign()) / 2).to(x.dtype)


def per_row(x: Tensor, value: float, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_full(x.shape[:1], value, dtype=dtype)


def choose(rows: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return torch.where(rows[(..., *[None] * (old.dim() - 1))], new, old)


def over(top: Tensor, bottom: Tensor) -> Tensor:
    """Return ``top / bottom``, with 0 wherever ``bottom`` is 0."""
    return torch.where(bottom == 0, 0, top / bottom)
