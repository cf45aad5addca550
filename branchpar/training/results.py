"""Put what the models give back into their order."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .learner import Outcome


class Results:
    """The losses and the other values of one call, as they come in."""

    def __init__(self) -> None:
        self._parts: list[tuple[tuple[int, ...], Tensor]] = []
        self.extras: dict[int, Any] = {}

    def add_losses(self, indices: tuple[int, ...], losses: Tensor) -> None:
        """The tensor becomes the caller's."""
        self._parts.append((indices, losses))

    def add(self, outcomes: Mapping[int, Outcome]) -> None:
        by_device: dict[torch.device, dict[int, Tensor]] = {}
        for index, (loss, *extra) in outcomes.items():
            if loss is not None:
                by_device.setdefault(loss.device, {})[index] = loss
            if extra:
                self.extras[index] = extra[0]
        for losses in by_device.values():
            self.add_losses(tuple(losses), torch.stack(list(losses.values())))

    def losses(self, order: tuple[int, ...], home: torch.device) -> Tensor:
        """Return a loss for each model in ``order``, which is NaN for one that did not run."""
        if len(self._parts) == 1 and self._parts[0][0] == order:
            losses = self._parts[0][1]
            return losses if losses.device == home else losses.to(home)
        # A copy from the CPU's ordinary memory is safe without a wait.
        parts = [part.to(home, non_blocking=part.is_cpu) for _, part in self._parts]
        dtype = parts[0].dtype if parts else None
        parts.append(torch.full((1,), torch.nan, dtype=dtype, device=home))
        positions = _positions(tuple(indices for indices, _ in self._parts), len(order))
        return torch.cat(parts).index_select(0, positions.to(home, non_blocking=True))


@lru_cache(maxsize=16)
def _positions(parts: Sequence[tuple[int, ...]], count: int) -> Tensor:
    found = {index: at for at, index in enumerate(i for indices in parts for i in indices)}
    return torch.tensor([found.get(index, len(found)) for index in range(count)], device="cpu")
