"""``torch.sinc`` with derivatives that are right at 0 and beside it."""

import math

import torch
from torch import Tensor

_NEAR, _TERMS = 0.1, 7


def sinc(x: Tensor) -> Tensor:
    """Return sin(pi x) / (pi x). Torch's second derivative is NaN at 0, and cancels near it.

    >>> torch.func.grad(torch.func.grad(sinc))(torch.tensor(0.0)).round(decimals=2)
    tensor(-3.2900)
    """
    is_near = x.abs() < _NEAR
    # Each branch gets harmless values where it is not taken, or its derivative would be NaN.
    near, far = math.pi * torch.where(is_near, x, 0), math.pi * torch.where(is_near, 1, x)
    square, series = near * near, torch.ones_like(near)
    for power in range(2 * _TERMS, 0, -2):
        series = 1 - square * series * (1 / (power * (power + 1)))
    return torch.where(is_near, series, far.sin() / far)
