"""Turn ``Batches``, one loader, or one for each model into the calls of an epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import TensorDataset

from ...core import trees
from ...core.each import Args, Call, Each
from ...core.placement import is_plain
from ..arguments import one_each
from ..handle import TrainerHandle
from .batches import Batches, epoch_of, is_state_of, positions_in, reread, settings_of, tensors_of
from .feed import Feed, Seat
from .own_loop import resolved
from .samples import SampleCounter
from .workers import PersistentWorkers, are_persistent, generators_of

_MOST_STEPS = 64  # In one turn, between two looks at the guards and the progress bar.


class Turn(NamedTuple):
    """The inputs of one step or of several with equal shapes, with their models and batch sizes."""

    inputs: Call | Feed
    mask: np.ndarray
    samples: np.ndarray

    @property
    def call(self) -> Call:
        return self.inputs.call() if isinstance(self.inputs, Feed) else self.inputs


class Loaders:
    """Wraps the training, validation or prediction data of all models, and yields ``Turn``s.

    With ``is_stepwise``, each turn is one step. Predictions take all rows, in their order.

    Attributes:
        is_stale: Whether the user's code may have written to the data since it was read.
        workers: By a loader's id, the ``PersistentWorkers`` that iterates over it.
    """

    def __init__(
        self,
        what: str,
        data: Any,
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
        self._is_shared, self._is_in_order = not isinstance(data, Each), is_for_predictions
        self._loaders = [data] if self._is_shared else one_each(data, names, what)
        self._distinct = list({id(loader): loader for loader in self._loaders}.values())
        self.is_stale = True
        self.workers: dict[int, PersistentWorkers] = {}
        if isinstance(data, Batches):
            self._positions = positions_in(data, names, what)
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
        # A loader with persistent workers has one iterator for all who go through it.
        single = [x for x in self._loaders if isinstance(x, Iterator) or are_persistent(x)]
        if len(set(map(id, single))) < len(single):
            raise ValueError(
                f"{what} gives several models the same iterator, or the same persistent workers, "
                "which would split its batches between them.\nPass it without Each."
            )

    def check(self, epochs: int) -> None:
        """Raise for mistakes that show without iterating over a loader."""
        for loader in self._distinct:
            if isinstance(loader, Iterator) and epochs > 1:
                raise ValueError(
                    f"{self._what} is a {type(loader).__name__}, which would be empty after the "
                    f"first of {epochs} epochs.\nPass a list or a DataLoader."
                )
            if isinstance(loader, list | tuple) and self._prepare is None:
                counter = SampleCounter(loader, self._names, self._what)
                for batch in loader:
                    counter.count(_as_tuple(batch))
                counter.refuse_other_axis()

    def first_not_finite(self) -> str | None:
        """Say where the data holds a NaN or an infinity, as far as it is in memory."""
        self._reread()
        tensors = {id(t): (name, t) for loader in self._distinct for name, t in _tensors_of(loader)}
        for name, tensor in tensors.values():
            is_float = is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
            if is_float and not tensor.detach().sum().isfinite():
                for index in (~tensor.isfinite()).nonzero()[:1].tolist():
                    return f"{name} of {self._what} holds {tensor[tuple(index)].item()} at {index}"
        return None

    def _reread(self) -> None:
        for loader in self._distinct if self.is_stale else ():
            if isinstance(loader, Batches):
                reread(loader)
        self.is_stale = False

    def length(self) -> int | None:
        try:
            return max(map(len, self._loaders))
        except TypeError:
            return None

    def epoch(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        """Return an iterator over one epoch's steps, as ``Turn``s.

        ``here`` marks the models of this rank. ``active`` is read anew for each turn.
        """
        self._reread()
        if isinstance(self._loaders[0], Batches) and self._is_shared:
            return self._fed(self._loaders[0], active, here)
        return self._shared(active, here) if self._is_shared else self._separate(active, here)

    def _seats(self, here: np.ndarray) -> list[Seat | None]:
        """Return where each model of this rank needs its data, and None for the others.

        The list is made anew only if a model has moved, since the GPU waits meanwhile.
        """
        home, learners = self._trainer.home(), self._trainer.learners
        places = [(learner.device, learner.dtype) for learner in learners]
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
                    inputs: Any = (self._arguments(feed.call()[0]), {}) if is_gathered else feed
                    yield Turn(inputs, mask, feed.sizes)

    def _batches_of(self, loader: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Yield each batch's arguments, and how many samples it has."""
        counter = SampleCounter(loader, self._names, self._what)
        for batch in self.workers.get(id(loader), loader):
            args = self._arguments(batch)
            yield args, counter.count(resolved(args, self._names, self._trainer.active)[0])
        if not self._is_in_order:
            counter.refuse_other_axis()

    def _iterator(self, index: int) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Yield the arguments and the sample count of each batch in one model's loader."""
        loader = self._loaders[index]
        if not isinstance(loader, Batches):
            yield from self._batches_of(loader)
            return
        positions_in(loader, self._names[index : index + 1], self._what)
        learner, everyone = self._trainer.learners[index], np.ones(1, bool)
        seat = Seat(0, learner.device or self._trainer.home(), learner.dtype)
        for feed in epoch_of(loader, [seat], everyone, is_in_order=self._is_in_order):
            for step in feed.steps:
                feed.move_to(step, step + 1)
                yield self._arguments(feed.call()[0]), feed.sizes[0]

    def _shared(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        is_empty = True
        for args, samples in self._batches_of(self._loaders[0]):
            args, mask = resolved(args, self._names, active & here)
            is_empty = False
            yield Turn((args, {}), mask, samples * mask)
        if is_empty:
            raise ValueError(f"{self._what} gave no batch.\nIt must give some in every epoch.")

    def _separate(self, active: np.ndarray, here: np.ndarray) -> Iterator[Turn]:
        running = {i: self._iterator(i) for i in np.flatnonzero(active & here).tolist()}
        is_first = True
        while True:
            calls: list[Args | None] = [None] * len(active)
            samples = np.zeros(len(active))
            for index, iterator in list(running.items()):
                if active[index] and (batch := next(iterator, None)) is not None:
                    calls[index], samples[index] = Args(*batch[0]), batch[1]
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

    def settings(self) -> dict[str, Any]:
        """Return the loaders by name, and ``Batches`` as their parts."""
        settings: dict[str, Any] = {}
        for name, loader in zip(self._names, self._loaders, strict=False):
            what = self._what if self._is_shared else f"{self._what}[{name!r}]"
            parts = settings_of(loader) if isinstance(loader, Batches) else {}
            settings |= {what: loader} | {f"{key} of {what}": part for key, part in parts.items()}
        return settings

    def with_persistent_workers(self) -> list[Any]:
        return [x for x in self._distinct if are_persistent(x) and not _has_state(x)]

    def state_dict(self) -> list[Any]:
        """Return for each loader its own state, or else those of its generators."""
        return [
            loader.state_dict()
            if _has_state(loader)
            else [g.get_state() for g in generators_of(loader)]
            for loader in self._loaders
        ]

    def fits(self, states: list[Any]) -> bool:
        return len(states) == len(self._loaders) and all(map(_fits, self._loaders, states))

    def load_state_dict(self, states: list[Any]) -> None:
        for loader, state in zip(self._loaders, states, strict=True):
            if not isinstance(state, list) or _has_state(loader):
                loader.load_state_dict(state)
            else:
                for generator, saved in zip(generators_of(loader), state, strict=True):
                    generator.set_state(saved)

    def _arguments(self, batch: Any) -> tuple[Any, ...]:
        args = _as_tuple(batch)
        return args if self._prepare is None else _as_tuple(self._prepare(*args))


def _has_state(loader: Any) -> bool:
    """Tell whether a loader saves its own state.

    ``Batches`` do not count, since their checksum would read all data after each epoch.
    """
    has_both = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_both and not isinstance(loader, Batches)


def _tensors_of(loader: Any) -> list[tuple[str, Tensor]]:
    """Return the data that a loader has in memory, with a name for each tensor."""
    if isinstance(loader, Batches):
        return tensors_of(loader)
    if isinstance(dataset := getattr(loader, "dataset", None), TensorDataset):
        return [(f"tensor {number}", tensor) for number, tensor in enumerate(dataset.tensors)]
    batches = enumerate(loader if isinstance(loader, list | tuple) else ())
    return [(f"batch {number}", t) for number, batch in batches for t in trees.tensors_in(batch)]


def _fits(loader: Any, state: Any) -> bool:
    if isinstance(loader, Batches) and not isinstance(state, list):  # As in the first format.
        return is_state_of(loader, state)
    if _has_state(loader):
        return not isinstance(state, list)
    return isinstance(state, list) and len(state) == len(generators_of(loader))


def _as_tuple(batch: Any) -> tuple[Any, ...]:
    is_several = isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)
    return tuple(batch) if is_several else (batch,)
