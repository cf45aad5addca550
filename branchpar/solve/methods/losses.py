"""SciPy's robust losses. Each maps z = (residual / f_scale)² to rho / z, rho' and rho' + 2 z rho''.

The first is written so that it stays accurate for tiny z.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Terms = tuple[Tensor, Tensor, Tensor]


def _soft_l1(z: Tensor) -> Terms:
    root = (1 + z).sqrt()
    return 2 / (root + 1), 1 / root, root**-3


def _huber(z: Tensor) -> Terms:
    slope = z.clamp(min=1).rsqrt()
    return slope * (2 - slope), slope, (z <= 1).to(z.dtype)


def _cauchy(z: Tensor) -> Terms:
    slope = 1 / (1 + z)
    return torch.where(z == 0, 1, z.log1p() / z), slope, slope * (2 * slope - 1)


def _arctan(z: Tensor) -> Terms:
    slope = 1 / (1 + z * z)
    return torch.where(z == 0, 1, z.atan() / z), slope, slope * (4 * slope - 3)


# The losses themselves, in forms that can be differentiated twice.
RHO: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * z / ((1 + z).sqrt() + 1),
    "huber": lambda z: torch.where(z <= 1, z, 2 * z.clamp(min=1).sqrt() - 1),
    "cauchy": torch.log1p,
    "arctan": torch.atan,
}
LOSSES: dict[str, Callable[[Tensor], Terms] | None] = {
    "linear": None,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}
