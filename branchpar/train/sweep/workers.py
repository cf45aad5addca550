"""Restore the random state of a ``DataLoader``'s persistent workers when a run is resumed."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch


class PersistentWorkers:
    """Iterates over a loader with persistent workers, and records each pass for a resumed run.

    Such workers are seeded once, and nothing outside them can read or set their generators. So a
    resumed run takes new ones through the same passes.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._generators = loader, [torch.default_generator, *generators_of(loader)]
        self.passes: list[dict[str, Any]] = []

    def _begin(self) -> Iterator[Any]:
        if not self.passes:
            vars(self._loader)["_iterator"] = None  # Workers that are running have drawn already.
        states = [generator.get_state() for generator in self._generators]
        self.passes.append({"generators": states, "batches": 0})
        return iter(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._begin():
            self.passes[-1]["batches"] += 1
            yield batch

    def repeat(self, passes: list[dict[str, Any]]) -> None:
        for earlier in passes:
            for generator, state in zip(self._generators, earlier["generators"], strict=True):
                generator.set_state(state)
            deque(islice(self, earlier["batches"]), 0)


def are_persistent(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) is True


def generators_of(loader: Any) -> list[torch.Generator]:
    """Return the generators of a loader and of its samplers."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(owner, "sampler", None) for owner in (loader, batch_sampler))
    values = (getattr(owner, "generator", None) for owner in (loader, *samplers, batch_sampler))
    return [value for value in values if isinstance(value, torch.Generator)]
