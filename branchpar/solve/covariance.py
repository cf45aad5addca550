"""Residuals and error bars of a least-squares fit, worked out when they are asked for."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from . import plan
from .driver import GroupResult
from .function.tasks import Residuals
from .methods.levenberg import Levenberg
from .methods.linear import Linear, linearize
from .methods.method import choose, over
from .run import GroupSolver

CHANGED = (
    "the data or the function has changed since the fit.\nRead fun, stderr and covariance before "
    "you overwrite the arrays."
)


class Covariance:
    """Computes one group's residuals, degrees of freedom and error bars after its fit.

    It reads the caller's data again, and raises if that no longer gives the fit's costs.
    """

    def __init__(self, run: GroupSolver, outcome: GroupResult) -> None:
        assert isinstance(run.task, Residuals) and isinstance(run.method, Levenberg)
        self._run, self._task, self._method, self._outcome = run, run.task, run.method, outcome

    def fun(self) -> Tensor:
        return self._by_chunks(lambda rows, *_: rows[:, -1])

    def dof(self) -> Tensor:
        return self._task.degrees_of_freedom(self._run.rows, self._run.chunk_size)

    def stderr(self) -> Tensor:
        return self._errors(stderr_of)

    def covariance(self) -> Tensor:
        return self._errors(covariance_of)

    def _errors(self, from_root: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return ``from_root(root of the covariance, mask of undetermined unknowns)`` by chunk."""

        def of_chunk(_: Tensor, linear: Linear, is_fixed: Tensor, inputs: list[Tensor]) -> Tensor:
            eps = self._method.eps
            root, is_unknown, rank = inverse_root(linear.upper, linear.norms, is_fixed, eps)
            if not self._run.options.absolute_sigma:
                freedom = self._task.counted(inputs) - rank
                spread = linear.size.double() / freedom.clamp(min=1).double().sqrt()
                root = root * spread[:, None, None]
                is_unknown = is_unknown | (freedom <= 0)[:, None]
            return from_root(root, is_unknown & ~is_fixed)

        values = self._by_chunks(of_chunk)
        return choose(self._outcome.cost.isnan(), values.new_full((), torch.nan), values)

    def _by_chunks(self, function: Callable[..., Tensor]) -> Tensor:
        """Map a function over ``_linearized`` in chunks, which shrink if memory runs out."""

        def joined(size: int) -> Tensor:  # This needs more memory than the solve did.
            parts = (function(*chunk) for chunk in self._linearized(size))
            return torch.cat([part.to(self._outcome.x, copy=True) for part in parts])

        return plan.shrinking_chunks(joined, self._run.chunk_size)

    def _linearized(self, chunk_size: int) -> Iterator[tuple[Tensor, Linear, Tensor, list[Tensor]]]:
        """Yield each chunk's Jacobian and residual, their factors, fixed unknowns and inputs."""
        method, device, first = self._method, self._run.devices[0], 0
        for (_, lower, upper), inputs in self._task.chunks(chunk_size, device):
            chunk = slice(first, first := first + len(lower))
            x, cost = self._outcome.x[chunk].to(device), self._outcome.cost[chunk].to(device)
            rows = method.rows_at(x, lower, upper, self._run.batched.given(inputs))
            linear = linearize(rows, method.loss, method.f_scale, method.eps, 0)
            size, tiny = (2 * cost).sqrt(), torch.finfo(x.dtype).tiny
            noise = 64 * method.eps * (linear.norms * x.abs()).sum(1) + tiny**0.5
            is_same = (linear.size - size).abs() <= method.eps**0.5 * size + noise
            if not (is_same | ~size.isfinite()).all():
                raise RuntimeError(CHANGED)
            is_fixed = lower == upper if method.bounded else torch.zeros_like(x, dtype=torch.bool)
            yield rows, linear, is_fixed, inputs


def inverse_root(
    upper: Tensor, norms: Tensor, is_fixed: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a square root of (J'J)⁻¹ for a Jacobian J, the undetermined unknowns, and J's rank.

    ``upper`` is the triangular factor of J, with its columns divided by their ``norms``.
    """
    factor = (upper.nan_to_num(0, 0, 0) * ~is_fixed[:, None]).double()
    _, values, directions = torch.linalg.svd(factor)
    is_seen = values > 16 * eps * norms.shape[1] ** 0.5
    hidden = (directions.square() * ~is_seen[..., None]).sum(1)
    unit = over(torch.ones_like(values), norms.double()) * ~is_fixed
    root = directions.mT * torch.where(is_seen, 1 / values, 0)[:, None] * unit[..., None]
    return root, hidden > eps, is_seen.sum(1)


def stderr_of(root: Tensor, is_unknown: Tensor) -> Tensor:
    return torch.where(is_unknown, torch.inf, torch.linalg.vector_norm(root, dim=2))


def covariance_of(root: Tensor, is_unknown: Tensor) -> Tensor:
    return torch.where(is_unknown[:, None] | is_unknown[..., None], torch.inf, root @ root.mT)
