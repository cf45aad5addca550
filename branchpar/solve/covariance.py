"""Residuals and error bars of a least-squares fit, worked out when they are asked for."""

from collections.abc import Callable, Iterator
from itertools import starmap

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

    def __init__(self, run: GroupSolver, outcome: GroupResult, *, absolute_sigma: bool) -> None:
        assert isinstance(run.task, Residuals) and isinstance(run.method, Levenberg)
        self._task, self._method, self._evaluate = run.task, run.method, run.batched.evaluate
        self._device, self._chunk_size = run.devices[0], run.chunk_size
        self._x, self._cost, self._is_absolute = outcome.x, outcome.cost, absolute_sigma

    def _chunks(self) -> Iterator[tuple[slice, list[Tensor], Tensor, Linear]]:
        """Yield each chunk with its inputs, its Jacobian and residual, and their factorisation."""
        task, method, device = self._task, self._method, self._device
        shared = task.load(None, device)
        for chunk in plan.cut(len(self._x), self._chunk_size):
            x, inputs = self._x[chunk].to(device), task.merge(task.load(chunk, device), shared)
            _, lower, upper = task.unknowns.load(chunk, device, x.dtype)
            rows = method.rows_at(x, lower, upper, lambda x, data=inputs: self._evaluate(x, *data))  # type: ignore[misc]
            linear = linearize(rows, method.loss, method.f_scale, method.eps, 0)
            size, tiny = (2 * self._cost[chunk].to(device)).sqrt(), torch.finfo(x.dtype).tiny
            noise = 64 * method.eps * (linear.norms * x.abs()).sum(1) + tiny**0.5
            is_same = (linear.size - size).abs() <= method.eps**0.5 * size + noise
            if not (is_same | ~size.isfinite()).all():
                raise RuntimeError(CHANGED)
            yield chunk, inputs, rows, linear

    def _joined(self, parts: Callable[[], Iterator[Tensor]]) -> Tensor:
        """Join the chunks' results. They need more memory than the solve, so chunks may shrink."""
        while True:
            try:
                return torch.cat([part.to(self._x, copy=True) for part in parts()])
            except torch.OutOfMemoryError:
                if (size := min(self._chunk_size, len(self._x))) == 1:
                    raise
            self._chunk_size = max(1, size // 4)

    def fun(self) -> Tensor:
        return self._joined(lambda: (rows[:, -1] for *_, rows, _ in self._chunks()))

    def dof(self) -> Tensor:
        return self._task.degrees_of_freedom(range(len(self._x)), self._chunk_size)

    def stderr(self) -> Tensor:
        return self._where_fitted(self._joined(lambda: starmap(stderr_of, self._roots())))

    def covariance(self) -> Tensor:
        return self._where_fitted(self._joined(lambda: starmap(covariance_of, self._roots())))

    def _where_fitted(self, values: Tensor) -> Tensor:
        return choose(self._cost.isnan(), values.new_full((), torch.nan), values)

    def _roots(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield a square root of each covariance, and which unknowns the data do not determine."""
        task, eps = self._task, self._method.eps
        for chunk, inputs, _, linear in self._chunks():
            is_fixed = torch.zeros_like(linear.norms, dtype=torch.bool)
            if task.unknowns.is_bounded:
                _, lower, upper = task.unknowns.load(chunk, self._device, self._x.dtype)
                is_fixed = lower == upper
            root, is_unknown, rank = inverse_root(linear.upper, linear.norms, is_fixed, eps)
            if not self._is_absolute:
                freedom = task.counted(inputs) - rank
                spread = linear.size.double() / freedom.clamp(min=1).double().sqrt()
                root = root * spread[:, None, None]
                is_unknown = is_unknown | (freedom <= 0)[:, None]
            yield root, is_unknown & ~is_fixed


def inverse_root(
    upper: Tensor, norms: Tensor, is_fixed: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a root of (J'J)⁻¹, which unknowns J does not determine, and its rank.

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
