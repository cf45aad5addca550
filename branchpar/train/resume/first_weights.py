"""Tell whether two runs initialised their weights in the same way, even with different seeds."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.placement import CPU, is_plain

_FEWEST, _MOST = 32, 2**14  # Values from which a distribution is judged.
_SMALL = "small parameters"
# By a weight's name: its count of values, then the mean and the variance of those, and of their
# squares.
Moments = dict[str, list[float]]


def moments_of(weights: Mapping[str, Any]) -> Moments:
    """Return the moments of each of a model's weights, and of all its small ones together."""
    samples = {
        name: weight.detach().flatten()[:_MOST].to(CPU).real.double().numpy()
        for name, weight in weights.items()
        if isinstance(weight, Tensor) and is_plain(weight) and weight.numel()
        if not weight.is_meta and not weight.is_quantized
    }
    if small := [values for values in samples.values() if len(values) < _FEWEST]:
        samples[_SMALL] = np.concatenate(small)
    return {name: _moments(values) for name, values in samples.items()}


def _moments(values: np.ndarray) -> list[float]:
    powers = np.where(np.isfinite(values), (values, values * values), 0)
    (mean, square), (variance, of_squares) = powers.mean(1).tolist(), powers.var(1).tolist()
    return [len(values), mean, variance, square, of_squares]


def generator_mark() -> int:
    """Return a checksum of torch's generator, which is equal in two runs of a seeded program."""
    return zlib.crc32(torch.get_rng_state().numpy().tobytes())


def chosen_seed() -> int | None:
    """Return torch's seed if the program has set it. Left alone, torch draws one of 64 bits."""
    return seed if (seed := torch.initial_seed()) < 2**32 else None


def other_weights(before: Moments, now: Moments, *, is_seeded_alike: bool) -> Iterator[str]:
    """Yield the weights whose initial statistics differ too much to come from the same code."""
    pairs = {name: (before[name], now[name]) for name in now if name in before}
    pairs = {name: pair for name, pair in pairs.items() if pair[0][0] == pair[1][0]}
    # If one seed has drawn the same numbers again, chance explains no difference at all.
    is_exact = is_seeded_alike and any(a[2] and _are_close(a, b, 0) for a, b in pairs.values())
    for name, (a, b) in pairs.items():
        if (is_exact or a[0] >= _FEWEST) and not _are_close(a, b, 0 if is_exact else 8):
            yield name


def _are_close(first: list[float], second: list[float], errors: int) -> bool:
    """Tell whether two weights' means and mean squares agree within ``errors`` standard errors."""
    return all(
        abs(first[at] - second[at])
        <= errors * math.sqrt((first[at + 1] + second[at + 1]) / first[0])
        + 1e-4 * first[3] ** power
        for at, power in ((1, 0.5), (3, 1))
    )
