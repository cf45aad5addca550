"""Compare a batched evaluation with plain autograd on a few problems, before it is trusted.

Some rules of ``vmap`` give wrong numbers without an error, as that for ``cdist`` does in backward.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from ...core.placement import CPU
from .pure import spread
from .tasks import ForOne, SolverTask

_ROWS = 7
_MOST_COMPARED = 3
_JITTER = 0.01


def select(tensors: Sequence[Tensor], are_own: Sequence[bool], index: Any) -> list[Tensor]:
    """Index the tensors that differ between problems, and leave the shared ones whole."""
    return [t[index] if is_own else t for t, is_own in zip(tensors, are_own, strict=True)]


class BatchedGradCheck:
    """Checks batched evaluations against autograd, on a few problems.

    ``rows`` are those problems' x and inputs. Each x is jittered, as starts are often degenerate.
    """

    def __init__(self, task: SolverTask, device: torch.device, problems: Sequence[int]) -> None:
        self._task, function = task, task.function
        self.problems = problems = problems or [task.sample, *spread(task.count, _ROWS)[1:]]
        loads = [
            [*task.unknowns.load(row, device, function.precision), *task.load(row, device)]
            for row in (slice(problem, problem + 1) for problem in islice(cycle(problems), _ROWS))
        ]
        x, lower, upper, *own = map(torch.cat, zip(*loads, strict=True))

        generator = torch.Generator(CPU).manual_seed(0)  # The caller's random stream stays.
        noise = torch.rand(*x.shape, generator=generator, device=CPU).to(x)
        self._weights = torch.rand(task.samples, generator=generator, device=CPU).to(x) + 0.5
        self._sizes = torch.where(x == 0, 1, x.abs())
        x = x + _JITTER * self._sizes * noise
        x = x.clamp(lower, upper) if task.unknowns.is_bounded else x
        self.bounds = lower, upper
        self.rows = [x, *task.merge(own, task.load(None, device))]

    @cached_property
    def _expected(self) -> dict[int, tuple[Tensor, Tensor]]:
        """Autograd's values and the gradient of their weighted sum, for rows that are finite."""
        expected = {}
        for row in range(_ROWS):
            x, *inputs = map(Tensor.clone, select(self.rows, self._task.are_own, row))
            with suppress(RuntimeError, TypeError, IndexError), torch.enable_grad():
                values = self._task.values(x.requires_grad_(), *inputs)
                (gradient,) = torch.autograd.grad((values * self._weights).sum(), x)
                if values.isfinite().all():
                    expected[row] = values.detach(), gradient
            if len(expected) == _MOST_COMPARED:
                break
        return expected

    @property
    def is_telling(self) -> bool:
        return bool(self._expected)

    def confirm(self, evaluate: ForOne) -> None:
        if not self.agrees(evaluate):
            raise RuntimeError("its batched derivative differs from autograd's")

    def agrees(self, evaluate: ForOne) -> bool:
        """Tell whether an evaluation gives autograd's values and derivatives.

        Derivatives that are not finite are left out, since they depend on the mode.
        """
        results, tolerance = evaluate(*self.rows), self._task.function.eps ** (1 / 3)
        for row, (values, gradient) in self._expected.items():
            slopes, actual = self._task.slopes_and_values(tuple(rows[row] for rows in results))
            error = ((slopes * self._weights).sum(1) - gradient).abs() * self._sizes[row]
            scale = (slopes.abs().sum(1) * self._sizes[row]).nan_to_num(0, 0).max()
            is_near = (actual - values).abs().max() <= tolerance * (values.abs().max() + scale)
            if not is_near or error.nan_to_num(0, 0).max() > tolerance * scale:
                return False
        return True
