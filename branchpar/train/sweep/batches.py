"""``Batches``: batches of in-memory data, where each model may have its own rows and order."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch

from ...core.cache import BoundedCache
from ...core.each import Each, check_fit
from ...core.pickles import public
from ...core.placement import CPU
from ...core.summary import plural
from ..arguments import checked_count
from .columns import Column, common_length, models_in, refuse_mispaired, rows_for
from .feed import EpochSchedule, Feed, Placement, Samples, Seat
from .own_loop import steps_of

FORMAT = 1


@public
class Batches:
    """Splits data that fits in memory into batches, for ``fit`` or for a loop of your own.

    >>> x, y = torch.randn(10, 4), torch.randn(10, 1)
    >>> folds = Batches(x, y, batch_size=4, rows=Each([range(7), range(3, 10)]), shuffle="each")
    >>> [batch[0][1].shape for batch in folds]
    [torch.Size([4, 4]), torch.Size([3, 4])]

    The data is put once on each device that needs it, and the rows are gathered there.

    Args:
        tensors: Tensors, arrays or data frames with samples on the first axis, or ``Each`` of them.
            A tensor keeps its dtype. Other floats take the models', or in your loop the default.
        rows: The samples to use, as an index, or ``Each`` of indices of any lengths.
        shuffle: ``True`` for a new order on each epoch, and ``"each"`` for one for each model.
        drop_last: Whether to leave out a short last batch.
        generator: Gives one seed for each shuffled epoch. By default, torch's own does.
    """

    def __init__(
        self,
        *tensors: Any,
        batch_size: int,
        rows: Any = None,
        shuffle: bool | Literal["each"] = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        if not tensors:
            raise ValueError("there is no data.\nPass at least one tensor, array or data frame.")
        if not (isinstance(shuffle, bool) or (isinstance(shuffle, str) and shuffle == "each")):
            raise ValueError(f'shuffle must be False, True or "each", not {shuffle!r}.')
        if not isinstance(drop_last, bool):
            raise TypeError(f"drop_last must be True or False, not {drop_last!r}.")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator or None, not {generator!r}.")
        batch_size, self.generator = checked_count("batch_size", batch_size, 1), generator
        named = [(f"argument {number}", data) for number, data in enumerate(tensors)]
        self._count, self._names = models_in([*named, ("rows", rows)])
        columns = [Column(data, name) for name, data in named]
        indices = self._rows_of(columns, rows, batch_size if drop_last else 1)
        self._samples = Samples(columns, indices, batch_size, shuffle, drop_last)
        self._schedules: BoundedCache[EpochSchedule] = BoundedCache(4)
        self._placement: Placement | None = None
        self._rows = rows
        refuse_mispaired(columns, rows, self._count or 1)

    def _rows_of(self, columns: list[Column], rows: Any, fewest: int) -> list[np.ndarray]:
        """Return the row indices: one array if that serves all models, or else one for each."""
        count = self._count or 1
        whose = [f" of model {name!r}" for name in self._names or range(count)]
        whose = whose if self._count else [""]
        lengths = [common_length(columns, model, whose[model]) for model in range(count)]
        if isinstance(rows, Each):
            selections = list(rows)
        else:
            selections = [rows] * (count if len(set(lengths)) > 1 else 1)
        indices = list(map(rows_for, selections, lengths, whose))
        for index, subject in zip(indices, whose, strict=False):
            if len(index) < fewest:
                why = f"{plural(len(index), 'row')}, and drop_last leaves no batch of {fewest}"
                raise ValueError(f"the data{subject} has {why if len(index) else 'no rows'}.")
        return indices

    def _checksum(self, of_column: Callable[[Column], Any]) -> int:
        samples = self._samples
        form = list(map(of_column, samples.columns)), *samples[2:]
        total = zlib.crc32(repr(form).encode())
        for rows in samples.rows:
            total = zlib.crc32(rows.tobytes() + b",", total)
        return total

    @property
    def batch_size(self) -> int:
        return self._samples.batch_size

    def __len__(self) -> int:
        """Return the number of batches of the model that has most."""
        return -(-int(self._samples.lengths().max()) // self.batch_size)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        reread(self)
        return steps_of(self._samples, self._count, self._names, self._seed())

    def _seed(self, *, is_peek: bool = False) -> int:
        if not self._samples.shuffle:
            return 0
        generator = self.generator or torch.default_generator
        generator = generator.clone_state() if is_peek else generator
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))

    def __repr__(self) -> str:
        lengths = sorted(set(map(len, self._samples.rows)))
        rows = " to ".join(map(str, dict.fromkeys((lengths[0], lengths[-1]))))
        whose = f" for each of {plural(self._count, 'model')}" if self._count else ""
        return f"<Batches: {len(self)} of {self.batch_size}, from {rows} rows{whose}>"

    def state_dict(self) -> dict[str, Any]:
        """Return the generator's state, and a checksum of the data, the rows and the options."""
        state = None if self.generator is None else self.generator.get_state()
        reread(self)
        return {"data": self._checksum(Column.checksum), "generator": state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not is_state_of(self, state):
            raise ValueError("this is the state of Batches with other data, rows or options.")
        if self.generator is not None:
            self.generator.set_state(state["generator"])

    def __getstate__(self) -> dict[str, Any]:
        reread(self)
        samples = self._samples

        def marked(values: list[Any], is_shared: bool) -> Any:
            if is_shared:
                return values[0]
            return Each(dict(zip(self._names, values, strict=True)) if self._names else values)

        return {
            "format": FORMAT,
            "tensors": [marked(column.tensors, column.is_shared) for column in samples.columns],
            "adapts": [column.adapts for column in samples.columns],
            "rows": marked(list(map(torch.from_numpy, samples.rows)), len(samples.rows) == 1),
            "count": self._count,
            "names": self._names,
            "options": {
                "batch_size": samples.batch_size,
                "shuffle": samples.shuffle,
                "drop_last": samples.drop_last,
                "generator": self.generator,
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise ValueError(
                f"these Batches have the format {state['format']}.\nUpgrade branchpar."
            )
        Batches.__init__(self, *state["tensors"], rows=state["rows"], **state["options"])
        self._count, self._names = state["count"], state["names"]
        for column, adapts in zip(self._samples.columns, state["adapts"], strict=True):
            column.adapts = adapts


def reread(batches: Batches) -> None:
    """Copy the user's arrays and tables again, in case they have been written to."""
    refuse_mispaired(batches._samples.columns, batches._rows, batches._count or 1)
    for column in batches._samples.columns:
        column.reread()
    if batches._placement is not None:
        batches._placement.expire()


def settings_of(batches: Batches) -> dict[str, Any]:
    """Return the user's data, the rows and the options, by name."""
    settings: dict[str, Any] = batches._samples._asdict() | {"names": batches._names}
    return {column.name: column.data for column in settings.pop("columns")} | settings


def tensors_of(batches: Batches) -> list[tuple[str, torch.Tensor]]:
    return [(column.name, t) for column in batches._samples.columns for t in column.tensors]


def is_state_of(batches: Batches, state: Any) -> bool:
    if not isinstance(state, Mapping):
        return False
    reread(batches)
    if "data" in state:
        is_same = state["data"] == batches._checksum(Column.checksum)
    else:
        is_same = state.get("checksum") == batches._checksum(Column.sampled_checksum)
    return is_same and (state.get("generator") is None) == (batches.generator is None)


def positions_in(batches: Batches, names: Sequence[str], what: str) -> list[int]:
    """Return each named model's position in the batches' ``Each``, or raise if they do not fit."""
    if batches._count is not None:
        models = dict.fromkeys(batches._names) if batches._names else range(batches._count)
        check_fit(Each(models), names, "model", what)
    places = {name: place for place, name in enumerate(batches._names or names)}
    return [places[name] for name in names]


def epoch_of(
    batches: Batches, seats: Sequence[Seat | None], mask: np.ndarray, *, is_in_order: bool
) -> Iterator[Feed]:
    """Yield an epoch's ``Feed``s for the masked models. ``is_in_order`` takes rows as given."""
    placement = batches._placement
    if placement is None or placement.seats != seats:
        batches._schedules.clear()
        placement = batches._placement = Placement(batches._samples, seats)
    key = mask.tobytes(), is_in_order
    # An epoch that overlaps this one needs an order of its own.
    schedule = batches._schedules.take(key) or EpochSchedule(
        placement, mask, is_in_order=is_in_order
    )
    yield from schedule.begin(0 if is_in_order else batches._seed())
    if batches._placement is placement:
        batches._schedules.put(key, schedule)
        if batches.generator is None or batches.generator.device == CPU:
            schedule.prepare(batches._seed(is_peek=True))
