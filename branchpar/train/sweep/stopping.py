"""Follow each model's best epoch, and tell when it has stopped improving."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..arguments import checked_count, is_number


class Stopping:
    """Tracks each model's best monitored value, for early stopping."""

    def __init__(self, count: int, patience: Any, min_delta: Any, mode: Any) -> None:
        if not (is_number(min_delta) and min_delta >= 0):
            raise ValueError(f"min_delta must be a number of at least 0, not {min_delta!r}.")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
        self._patience = np.inf if patience is None else checked_count("patience", patience, 0)
        self._min_delta, self._sign = min_delta, 1 if mode == "min" else -1
        self._best = np.full(count, np.inf)  # Negated if the highest is best.
        self.best_epoch = np.full(count, -1)

    def improved(self, values: np.ndarray, active: np.ndarray) -> np.ndarray:
        return active & (self._sign * values < self._best - self._min_delta)

    def after(self, epoch: int, values: np.ndarray, active: np.ndarray) -> np.ndarray:
        """Take in an epoch's monitored values, and return the mask of the models that stop now."""
        improved = self.improved(values, active)
        self._best[improved], self.best_epoch[improved] = self._sign * values[improved], epoch
        return active & ~improved & (epoch - self.best_epoch >= self._patience)

    @property
    def best_value(self) -> float | None:
        return self._sign * self._best.min() if (self.best_epoch >= 0).any() else None

    def state_dict(self) -> dict[str, Any]:
        return {"best": torch.from_numpy(self._best), "epoch": torch.from_numpy(self.best_epoch)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best[:], self.best_epoch[:] = state["best"].numpy(), state["epoch"].numpy()
