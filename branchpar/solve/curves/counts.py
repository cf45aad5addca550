"""Residuals for counts. Minimising their squares maximises the Poisson likelihood."""

import torch
from torch import Tensor

_NEAR = 0.1
_TERMS = {torch.float32: 7, torch.float64: 15}


def deviance(model: Tensor, counts: Tensor) -> Tensor:
    """Return each sample's signed Poisson deviance residual, or NaN where the model is negative.

    >>> deviance(torch.tensor([2.0, 3.0]), torch.tensor([0.0, 3.0])).tolist()
    [2.0, 0.0]
    """
    # Each branch gets harmless values where it is not taken, or its derivative would be NaN.
    mean, has_counts = _positive(model), counts > 0
    seen = torch.where(has_counts, counts, 1)
    excess = (mean - seen) / seen
    is_near = excess.abs() < _NEAR
    near, ratio = torch.where(is_near, excess, 0), torch.where(is_near, 2, mean / seen)
    # The logarithm would cancel there, and the root would have no slope.
    series = torch.zeros_like(near)
    for power in reversed(range(_TERMS.get(model.dtype, 15))):
        series = 2 / (power + 2) - near * series
    far = (2 * (ratio - 1 - ratio.log())).sqrt() * torch.where(excess < 0, -1, 1)
    root = torch.where(is_near, near * series.sqrt(), far) * seen.sqrt()
    root = torch.where(has_counts, root, (2 * mean).sqrt())
    return torch.where((model < 0) | counts.isnan(), torch.nan, root)


def stabilized(model: Tensor, counts: Tensor) -> Tensor:
    """Return a variance-stabilised Poisson residual, for which J'J is the Fisher information."""
    return 2 * (_positive(model).sqrt() - counts.sqrt())


def _positive(model: Tensor) -> Tensor:
    return model.clamp(min=torch.finfo(model.dtype).tiny ** 0.5)
