"""Iterate over ``Batches`` in a training loop that the user writes."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.each import Each
from ..arguments import one_each
from .feed import EpochSchedule, Feed, Placement, Samples, Seat


class Ragged(Each):
    """An ``Each`` with None for the models whose batches have ended. ``step`` leaves those out."""


class ForAnyModels:
    """A lazy ``Each`` of one batch's column, for ``Batches`` that do not know the model count."""

    def __init__(self, feeds: Callable[[range], list[Feed]], step: int, column: int) -> None:
        self._feeds, self._step, self._column = feeds, step, column

    def of(self, positions: range) -> Each:
        feed = next(feed for feed in self._feeds(positions) if self._step in feed.steps)
        if feed.step != self._step:
            feed.move_to(self._step, self._step + 1)
        argument = feed.call()[0][self._column]
        return argument if isinstance(argument, Each) else Each([argument])

    def __getitem__(self, model: int) -> Tensor:
        """Return one model's batch."""
        if model < 0:
            raise IndexError("these batches do not know which model is the last")
        return self.of(range(model, model + 1))[0]

    def __iter__(self) -> Iterator[Tensor]:
        raise TypeError(
            'Batches with shuffle="each" do not know how many models there are.\n'
            "Pass this to step, index it, or give rows=Each(...)."
        )


def _feeds_for(samples: Samples, seed: int, positions: range) -> list[Feed]:
    device, dtype = samples.columns[0].tensors[0].device, torch.get_default_dtype()
    placement = Placement(samples, [Seat(position, device, dtype) for position in positions])
    return EpochSchedule(placement, np.ones(len(positions), bool)).begin(seed)


def steps_of(
    samples: Samples, count: int | None, names: list[str] | None, seed: int
) -> Iterator[tuple[Any, ...]]:
    feeds = partial(_feeds_for, samples, seed)
    if count is None and samples.shuffle == "each":
        known = lru_cache(maxsize=None)(feeds)
        for step in range(-(-int(samples.lengths()[0]) // samples.batch_size)):
            yield tuple(ForAnyModels(known, step, at) for at in range(len(samples.columns)))
        return
    has_own_rows = len(samples.rows) > 1 or samples.shuffle == "each"
    marked = [has_own_rows or not column.is_shared for column in samples.columns]
    for feed in feeds(range(count or 1)):
        for step in feed.steps:
            feed.move_to(step, step + 1)
            pairs = zip(feed.call()[0], marked, strict=True)
            yield tuple(_as_each(arg, feed, names) if is_each else arg for arg, is_each in pairs)


def _as_each(argument: Any, feed: Feed, names: list[str] | None) -> Each:
    if not isinstance(argument, Each):
        argument = Each([argument if has_batch else None for has_batch in feed.mask])
    values = dict(zip(names, argument, strict=True)) if names else argument.values
    return (Each if feed.mask.all() else Ragged)(values)


def resolved(
    args: tuple[Any, ...], names: Sequence[str], mask: np.ndarray
) -> tuple[tuple[Any, ...], np.ndarray]:
    """Replace ``Ragged`` and ``ForAnyModels`` by ``Each``. Also return the models with a batch."""
    plain = list(args)
    for position, argument in enumerate(args):
        if type(argument) is ForAnyModels:
            plain[position] = argument.of(range(len(names)))
        elif type(argument) is Ragged:
            values = one_each(argument, list(names), "Each")
            plain[position], mask = Each(values), mask & [x is not None for x in values]
    return tuple(plain), mask
