"""Levenberg-Marquardt on all curves together, which share some of their parameters.

The joint Jacobian is a block for each curve and a few full columns. Each curve's QR factorisation,
with the shared columns last, ends in a small triangle that only those touch. One more factorisation
of all these triangles gives the Schur complement's root. So time and memory are linear in the
curves, and no normal equations are formed.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..methods.method import over
from ..methods.triangular import back_substitute, by_householder
from ..status import Status

EPS = torch.finfo(torch.float64).eps
_FIRST_DAMPING = 1e-3
_LEAST_DAMPING = EPS  # It keeps rounding in dependent columns from looking like a direction.
_MOST_DAMPING = EPS**-2
_LEAST_GROWTH_AFTER_A_THROW = 32
_MOST_STALE = 1000  # A column is damped by the greatest length that it has had, up to this factor.
_LEAST_PIVOT = 1e-7
_NUDGE = 0.1
_MOST_PROBES, _PROBE_LENGTH, _LEAST_BEND = 16, 1e-4, 0.02


class Blocks(NamedTuple):
    """The linearised cost of each curve. A step p changes it by |upper p + right|² / 2 + const."""

    cost: Tensor
    upper: Tensor
    right: Tensor

    @property
    def is_finite(self) -> Tensor:
        return (self.cost + self.upper.sum((1, 2)) + self.right.sum(1)).isfinite()

    def sizes_at(self, x: Tensor) -> Tensor:
        """Return the magnitude of x's contribution to each curve, which sets its rounding error."""
        return (self.upper * x[:, None]).abs().sum(2).norm(dim=1)

    def change_by(self, move: Tensor) -> Tensor:
        return (self.upper * move[:, None]).sum(2)


class JointProblem(NamedTuple):
    """The least-squares problem of all curves together, and the steps that solve it.

    Its tensors have a row for each curve, which ends with the shared parameters.

    Attributes:
        private: How many of a curve's parameters are not shared.
        eps: The rounding error of the model's values.
    """

    evaluate: Callable[[Tensor], Blocks]
    lower: Tensor
    upper: Tensor
    private: int
    eps: float

    def descend(
        self, x: Tensor, blocks: Blocks, max_steps: int, ftol: float | None
    ) -> tuple[Tensor, Blocks, Status, int]:
        """Take damped steps from x. Return the best point, its blocks, a status and the steps."""
        damping, growth = _FIRST_DAMPING, 2.0
        scale, has_moved = torch.zeros_like(x), True
        tolerance = self.eps**0.85 if ftol is None else ftol
        for steps in range(max_steps):
            if has_moved:
                norms, total = self.norms(blocks), float(blocks.cost.sum())
                scale = scale.clamp(norms, _MOST_STALE * norms)
                gradient = self._pooled((blocks.upper * blocks.right[..., None]).sum(1))
                is_held = self._is_blocked(x, -gradient)
                blur = self.eps * blocks.sizes_at(x)
                noise = float((4 * blur * (2 * blocks.cost).sqrt() + 8 * blur**2).norm())
                noise += 4 * self.eps * total
            move = self._step(blocks, scale, is_held, damping)
            # As for single curves, only an undamped step can tell an optimum from a stall.
            promise, least = float(self._gains(blocks, move).sum()), max(tolerance * total, noise)
            if promise <= least or damping > _MOST_DAMPING:
                full = self._step(blocks, norms, is_held, _LEAST_DAMPING)
                promise = float(self._gains(blocks, full).sum())
            if promise <= least:
                return x, blocks, Status.FTOL, steps
            if damping > _MOST_DAMPING:
                is_optimum = promise <= self.eps**0.5 * total
                return x, blocks, Status.ROUNDING if is_optimum else Status.STALLED, steps
            if (is_pressing := self._is_blocked(x, move) & ~is_held).any():
                move = self._step(blocks, scale, is_held | is_pressing, damping)
            trial = self._inside(x + move)
            gains, new = self._gains(blocks, trial - x), self.evaluate(trial)
            gain, predicted = float((blocks.cost - new.cost).sum()), float(gains.sum())
            # The others' gains must not pay for throwing one curve far off.
            allowed = 2 * torch.maximum(blocks.cost, blocks.cost - gains) + total / len(x) + noise
            is_sound = bool((new.is_finite & (new.cost <= allowed)).all())
            if has_moved := is_sound and gain > 0:
                x, blocks = trial, new
                quality = min(1, gain / predicted) if predicted > 0 else 0
                damping *= max(0.1, 1 - (2 * quality - 1) ** 3)
                damping, growth = max(damping, _LEAST_DAMPING), 2.0
            else:
                growth = growth if is_sound else max(growth, _LEAST_GROWTH_AFTER_A_THROW)
                damping, growth = damping * growth, 2 * growth
        return x, blocks, Status.MAX_STEPS, max_steps

    def norms(self, blocks: Blocks) -> Tensor:
        """Return the lengths of the joint Jacobian's columns."""
        return self._pooled(blocks.upper.square().sum(1)).sqrt()

    def factor(self, blocks: Blocks, scale: Tensor, is_held: Tensor, damping: float) -> Tensor:
        """QR-factorise the damped joint Jacobian over ``scale``. Return each curve's R and Q'r."""
        private, (count, width) = self.private, scale.shape
        columns = over(blocks.upper, scale[:, None]) * ~is_held[:, None]
        columns = torch.cat([columns.mT, blocks.right[:, None]], 1)
        springs = damping**0.5 * torch.eye(width + 1, width, dtype=scale.dtype, device=scale.device)
        springs[private:] /= count**0.5  # Each curve has its part of a shared parameter's.
        factor = by_householder(torch.cat([columns, springs.expand(count, -1, -1)], 2))
        corners = factor[:, private:, private:]
        corners.copy_(by_householder(corners.flatten(0, 1).T[None]))
        return factor

    def way_on(self, x: Tensor, blocks: Blocks) -> Tensor | None:
        """Return a point to restart from if x may be a saddle, or None if x is a minimum."""
        is_held, norms = (x == self.lower) | (x == self.upper), self.norms(blocks)
        factor = self.factor(blocks, norms, is_held, _LEAST_DAMPING)
        places = (torch.arange(x.shape[1], device=x.device) - self.private + 1).clamp(min=0)
        mixture = ((-1) ** places * (places / places[-1]).sqrt()).expand_as(x).to(x) * ~is_held
        if ((factor[0].diagonal().abs() < _LEAST_PIVOT) & (mixture[0] != 0)).any():
            # Two equal lifetimes stay equal under any step.
            return self._inside(x + _NUDGE * mixture * torch.where(x == 0, 1, x.abs()))
        length = _PROBE_LENGTH * (2 * blocks.cost.sum()).sqrt()
        if length < 100 * self.eps * blocks.sizes_at(x).norm() or not mixture.any():
            return None  # Residuals that are all rounding bend nothing.
        # From beside a minimum, undamped steps lead back. From beside a saddle, they lead away.
        move, bend = self._solve(factor, mixture, norms, is_held), 1.0
        rest = self._solve(factor, -factor[..., -1], norms, is_held)
        for _ in range(_MOST_PROBES):
            sent = self._inside(x + move * (length / blocks.change_by(move).norm())) - x
            move = sent + self._step(self.evaluate(x + sent), norms, is_held, _LEAST_DAMPING) - rest
            before, after = blocks.change_by(sent), blocks.change_by(move)
            if (before * after).sum() > 1.01 * before.square().sum():
                return self._inside(x + sent * (_NUDGE / _PROBE_LENGTH))
            bend *= float(after.norm() / before.norm())
            if not bend > _LEAST_BEND:
                break
        return None

    def _inside(self, x: Tensor) -> Tensor:
        return x.clamp(self.lower, self.upper)

    def _step(self, blocks: Blocks, scale: Tensor, is_held: Tensor, damping: float) -> Tensor:
        factor = self.factor(blocks, scale, is_held, damping)
        return self._solve(factor, -factor[..., -1], scale, is_held)

    def _solve(self, factor: Tensor, right: Tensor, scale: Tensor, is_held: Tensor) -> Tensor:
        move = over(back_substitute(factor[..., :-1], right), scale) * ~is_held
        move[:, self.private :] = move[0, self.private :].clone()  # Equal to the last bit.
        return move

    def _gains(self, blocks: Blocks, move: Tensor) -> Tensor:
        change = blocks.change_by(move)
        return -(change * (blocks.right + change / 2)).sum(1)

    def _is_blocked(self, x: Tensor, direction: Tensor) -> Tensor:
        return ((x == self.lower) & (direction <= 0)) | ((x == self.upper) & (direction >= 0))

    def _pooled(self, values: Tensor) -> Tensor:
        """Replace each shared parameter's column by its sum over all curves."""
        shared = values[:, self.private :]
        return torch.cat([values[:, : self.private], shared.sum(0).expand_as(shared)], 1)
