"""Collect the models' losses and other outputs, and put them into the models' order."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core import trees
from ..replay.results import with_tensors
from .learner import Outcome, metrics_in

Scalars = tuple[str | None, tuple[int, ...], Tensor]  # A metric's name or None, models, values.


class Results:
    """Collects the losses and other outputs of one call, in whatever order they come.

    Attributes:
        steps: How many steps the call made. With several, losses and metrics are their sums.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[tuple[int, ...], Tensor]] = []
        self._metrics: list[Scalars] = []
        self._extras: dict[int, Any] = {}
        self._groups: list[tuple[tuple[int, ...], Any, list[Tensor]]] = []
        self.steps = 1

    def add_scalars(self, name: str | None, indices: tuple[int, ...], values: Tensor) -> None:
        """Add some models' metric, or losses if ``name`` is None. The user gets it uncopied."""
        if name is None:
            self._parts.append((indices, values))
        else:
            self._metrics.append((name, indices, values))

    def add_extra(self, index: int, extra: Any) -> None:
        self._extras[index] = extra

    def add_group(self, indices: tuple[int, ...], template: Any, rows: list[Tensor]) -> None:
        """Add fused models' extra outputs, as one model's structure and the stacked tensors."""
        self._groups.append((indices, template, rows))

    def add(self, outcomes: Mapping[int, Outcome]) -> None:
        losses = {
            index: outcome[0] for index, outcome in outcomes.items() if outcome[0] is not None
        }
        self._parts += _stacked_by_device(losses)
        self._extras |= {index: outcome[1] for index, outcome in outcomes.items() if outcome[1:]}

    @property
    def extras(self) -> dict[int, Any]:
        extras = dict(self._extras)
        for indices, template, rows in self._groups:
            old, columns = trees.tensors_in(template), [stacked.unbind() for stacked in rows]
            for row, index in enumerate(indices):
                extras[index] = with_tensors(template, old, [column[row] for column in columns])
        return extras

    def scalars(self) -> Iterator[Scalars]:
        """Yield (name, model indices, values) for losses and metrics. Fused groups stay stacked."""
        yield from ((None, *part) for part in self._parts)
        yield from self._metrics
        for indices, template, rows in self._groups:
            by_id = dict(zip(map(id, trees.tensors_in(template)), rows, strict=True))
            for name, value in metrics_in(template).items():
                if isinstance(value, Tensor):
                    yield name, indices, by_id[id(value)]
                else:
                    yield name, indices, _as_tensor(value).expand(len(indices))
        by_name: dict[str, dict[int, Tensor]] = {}
        for index, extra in self._extras.items():
            for name, value in metrics_in(extra).items():
                by_name.setdefault(name, {})[index] = _as_tensor(value)
        for name, values in by_name.items():
            yield from ((name, *part) for part in _stacked_by_device(values))

    def losses(self, order: tuple[int, ...], home: torch.device) -> Tensor:
        """Return a loss for each model in ``order``, which is NaN for one that did not run."""
        if len(self._parts) == 1 and self._parts[0][0] == order:
            losses = self._parts[0][1]
            return losses if losses.device == home else losses.to(home)
        # A copy from the CPU's ordinary memory is safe without a wait.
        parts = [part.to(home, non_blocking=part.is_cpu) for _, part in self._parts]
        if sum((indices for indices, _ in self._parts), ()) == order and parts:
            return torch.cat(parts)
        dtype = parts[0].dtype if parts else None
        parts.append(torch.full((1,), torch.nan, dtype=dtype, device=home))
        positions = _positions(tuple(indices for indices, _ in self._parts), len(order))
        return torch.cat(parts).index_select(0, positions.to(home, non_blocking=True))


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def _stacked_by_device(values: Mapping[int, Tensor]) -> list[tuple[tuple[int, ...], Tensor]]:
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for index, value in values.items():
        by_device.setdefault(value.device, {})[index] = value
    return [(tuple(here), torch.stack(list(here.values()))) for here in by_device.values()]


@lru_cache(maxsize=16)
def _positions(parts: Sequence[tuple[int, ...]], count: int) -> Tensor:
    places = {index: at for at, index in enumerate(i for indices in parts for i in indices)}
    return torch.tensor([places.get(index, len(places)) for index in range(count)], device="cpu")
