"""Average each model's loss and metrics over batches, with few waits for the GPU."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..results import Results

_MOST_UNREAD = 512
Means = dict[str | None, np.ndarray]  # The loss is under None.


class Averager:
    """Averages each model's loss and metrics over batches, weighted by their samples."""

    def __init__(self, count: int) -> None:
        self._sums: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros((2, count)))
        self._sums[None][:] = 0
        self._unread: list[tuple[str | None, tuple[int, ...], Tensor, np.ndarray, int]] = []

    def add(self, results: Results, samples: np.ndarray) -> None:
        """Add the results of some steps. ``samples`` is the size of each model's batch."""
        self._unread += [(*part, samples, results.steps) for part in results.scalars()]
        if len(self._unread) >= _MOST_UNREAD:
            self._read()

    def _read(self) -> None:
        for device in dict.fromkeys(part[2].device for part in self._unread):
            parts = [part for part in self._unread if part[2].device == device]
            values = torch.cat([part[2] for part in parts]).cpu().double().numpy()
            ends = np.cumsum([len(part[1]) for part in parts])
            for (name, indices, _, samples, steps), end in zip(parts, ends, strict=True):
                sums, at = self._sums[name], np.array(indices)
                sums[0, at] += values[end - len(at) : end] * samples[at]
                sums[1, at] += steps * samples[at]
        self._unread.clear()

    def means(self) -> Means:
        with np.errstate(invalid="ignore"):
            self._read()
            return {name: totals / samples for name, (totals, samples) in self._sums.items()}
