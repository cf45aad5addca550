"""Reduce residuals and their Jacobian to a small triangular problem, under any loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from .losses import LOSSES
from .method import over
from .triangular import factorize

# An outlier has no curvature under a robust loss. Some is kept, or steps would be far too long.
LEAST_CURVATURE = 0.1


class Linear(NamedTuple):
    """A least-squares problem linearised at one point, as a small triangular system.

    A step p changes the cost by the factor |upper u + right|² + const, where u = norms * p / size.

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
    """Apply the robust loss to the Jacobian and residual stacked in ``rows``, and QR-factorise."""
    terms = LOSSES[loss]
    counted = rows[:, -1]
    if terms is not None:
        share, slope, curvature = terms((counted / f_scale).square())
        root = torch.maximum(curvature, least * slope).clamp(min=eps**2).sqrt()
        rows = torch.cat([rows[:, :-1] * root[:, None], (counted * slope / root)[:, None]], 1)
        counted = counted * share.sqrt()
    shrink = 1 / rows.abs().amax(2).clamp(min=torch.finfo(rows.dtype).tiny)
    factor = factorize(rows * shrink[..., None], eps)
    lengths = factor[..., :-1].square().sum(1).sqrt()
    size = (counted * shrink[:, -1:]).square().sum(1, keepdim=True).sqrt()
    upper, right = over(factor[..., :-1], lengths[:, None]), over(factor[..., -1], size)
    return Linear(size[:, 0] / shrink[:, -1], lengths / shrink[:, :-1], upper, right)
