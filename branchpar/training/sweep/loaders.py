"""Turn ``Batches``, one loader, or one for each model into the calls of an epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ... import trees
from ...each import Args, Call, Each, check_fit
from ..arguments import one_each
from ..handle import TrainerHandle
from .batches import Batches, epoch_of, is_state_of, positions_in
from .feed import Feed, Seat
from .own_loop import resolved

_END = object()
_MOST_STEPS = 64  # In one turn, between two looks at the guards and the progress bar.


class Turn(NamedTuple):
    """One call or a few like ones, the models that take part, and how many samples each gets."""

    given: Call | Feed
    mask: np.ndarray
    samples: np.ndarray


class Loaders:
    """With ``is_stepwise``, each turn is one step. Predictions take all rows, in their order."""

    def __init__(
        self,
        what: str,
        given: Any,
        trainer: TrainerHandle,
        prepare: Callable[..., Any] | None = None,
        *,
        is_stepwise: bool = False,
        is_for_predictions: bool = False,
    ) -> None:
        self._names = names = [learner.name for learner in trainer.learners]
        self._what, self._trainer, self._prepare = what, trainer, prepare
        self._seated: Any = None
        self._most_steps = 1 if is_stepwise else _MOST_STEPS
        self._is_shared, self._is_in_order = not isinstance(given, Each), is_for_predictions
        self._loaders = [given] if self._is_shared else one_each(given, names, what)
        if isinstance(given, Batches):
            self._positions = positions_in(given, names, what)
        for loader in self._loaders:
            parts = loader if isinstance(loader, tuple) else ()
            is_batch = any(isinstance(part, Tensor | Each) for part in parts)
            is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
            if is_batch or not is_iterable or isinstance(loader, str | Mapping):
                raise TypeError(
                    f"{what} must be an iterable of batches, but is "
                    f"{'a single batch' if is_batch else f'a {type(loader).__name__}'}.\n"
                    "Pass a loader, or a list such as [(x, y)]."
                )

    def check_reusable(self, epochs: int) -> None:
        iterators = [loader for loader in self._loaders if isinstance(loader, Iterator)]
        if iterators and epochs > 1:
            raise ValueError(
                f"{self._what} is a {type(iterators[0]).__name__}, which would be empty after the "
                f"first of {epochs} epochs.\nPass a list or a DataLoader."
            )
        if len(set(map(id, iterators))) < len(iterators):
            raise ValueError(
                f"{self._what} gives several models the same iterator, which would split its "
                "batches between them.\nPass it without Each."
            )

    def length(self) -> int | None:
        try:
            return max(map(len, self._loaders))
        except TypeError:
            return None

    def epoch(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        """``active`` is read anew for each call. ``here`` are the models of this rank."""
        if isinstance(self._loaders[0], Batches) and self._is_shared:
            return self._fed(self._loaders[0], active, here)
        return self._shared(active, here) if self._is_shared else self._own(active, here)

    def _seats(self, here: np.ndarray) -> list[Seat | None]:
        """They are made anew only if a model has moved, since the GPU waits for this."""
        home, learners = self._trainer.home(), self._trainer.learners
        places = [(own.device, own.dtype) for own in learners]
        if self._seated != (seated := (home, places, here.tolist())):
            self._seated = seated
            self._known_seats = [
                Seat(position, device or home, dtype) if is_here else None
                for (device, dtype), position, is_here in zip(
                    places, self._positions, here, strict=True
                )
            ]
        return self._known_seats

    def _fed(self, batches: Batches, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        feeds = epoch_of(batches, self._seats(here), active & here, is_in_order=self._is_in_order)
        is_gathered = self._prepare is not None or self._is_in_order
        for feed in feeds:
            for start in feed.steps[:: 1 if is_gathered else self._most_steps]:
                feed.move_to(start, min(start + self._most_steps, feed.steps.stop))
                if (mask := active & feed.mask).any():
                    given: Any = (self._arguments(feed.call()[0]), {}) if is_gathered else feed
                    yield Turn(given, mask, feed.sizes)

    def _iterator(self, index: int) -> Iterator[Any]:
        """Go through a model's own loader."""
        loader = self._loaders[index]
        if not isinstance(loader, Batches):
            yield from loader
            return
        positions_in(loader, self._names[index : index + 1], self._what)
        learner, everyone = self._trainer.learners[index], np.ones(1, bool)
        seat = Seat(0, learner.device or self._trainer.home(), learner.dtype)
        for feed in epoch_of(loader, [seat], everyone, is_in_order=self._is_in_order):
            for step in feed.steps:
                feed.move_to(step, step + 1)
                yield feed.call()[0]

    def _shared(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        is_empty = True
        for batch in self._loaders[0]:
            args, mask = resolved(self._arguments(batch), self._names, active & here)
            is_empty = False
            yield Turn((args, {}), mask, self._samples_in(args) * mask)
        if is_empty:
            raise ValueError(f"{self._what} gave no batch.\nIt must give some in every epoch.")

    def _own(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        running = {i: self._iterator(i) for i in np.flatnonzero(active & here).tolist()}
        is_first = True
        while True:
            calls: list[Args | None] = [None] * len(active)
            samples = np.zeros(len(active))
            for index, iterator in list(running.items()):
                if active[index] and (batch := next(iterator, _END)) is not _END:
                    args = self._arguments(batch)
                    calls[index], samples[index] = Args(*args), self._samples_in(args)
                elif is_first:
                    raise ValueError(
                        f"{self._what} gave no batch for model {self._names[index]!r}.\n"
                        "It must give some in every epoch."
                    )
                else:
                    del running[index]
            if not running:
                return
            is_first = False
            mask = np.array([call is not None for call in calls])
            yield Turn(((Each(calls),), {}), mask, samples)

    def state_dict(self) -> list[Any]:
        """Return for each loader its own state, or else those of its generators."""
        return [
            own.state_dict() if _has_state(own) else [g.get_state() for g in _generators_of(own)]
            for own in self._loaders
        ]

    def fits(self, states: list[Any]) -> bool:
        return len(states) == len(self._loaders) and all(map(_fits, self._loaders, states))

    def load_state_dict(self, states: list[Any]) -> None:
        for loader, state in zip(self._loaders, states, strict=True):
            if _has_state(loader):
                loader.load_state_dict(state)
            else:
                for generator, own in zip(_generators_of(loader), state, strict=True):
                    generator.set_state(own)

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        args = _as_tuple(batch)
        return args if self._prepare is None else _as_tuple(self._prepare(*args))

    def _samples_in(self, tree: Any) -> Any:
        """Return the length of the first tensor, for all or for each model, or 1 without any."""
        found = self._first_length(tree)
        return 1 if found is None else found

    def _first_length(self, tree: Any) -> Any:
        for leaf in trees.leaves(tree, (Each, PackedSequence)):
            if isinstance(leaf, PackedSequence):
                return int(leaf.batch_sizes[0])
            if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
                return len(leaf)
            if isinstance(leaf, Each):
                check_fit(leaf, self._names, "model")
                is_split = isinstance(leaf.values, Tensor | np.ndarray)
                own = [leaf[0]] if is_split else one_each(leaf, self._names, "Each")
                lengths = list(map(self._first_length, own))
                if any(length is not None for length in lengths):
                    return np.array([1 if length is None else length for length in lengths])
        return None


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _generators_of(loader: Any) -> list[torch.Generator]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = loader, *(getattr(own, "sampler", None) for own in (loader, batch_sampler))
    found = (getattr(own, "generator", None) for own in (*owners, batch_sampler))
    return [own for own in found if isinstance(own, torch.Generator)]


def _fits(loader: Any, state: Any) -> bool:
    if isinstance(loader, Batches):
        return is_state_of(loader, state)
    if _has_state(loader):
        return not isinstance(state, list)
    return isinstance(state, list) and len(state) == len(_generators_of(loader))


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    is_several = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return tuple(batch) if is_several else (batch,)
