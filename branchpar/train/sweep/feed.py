"""Put the data of ``Batches`` on the models' devices, and gather each step's rows there."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core import arrays, objects, trees
from ...core.each import Call, Each
from .columns import Column
from .row_order import RowOrder


class Samples(NamedTuple):
    """The data and options of a ``Batches``. ``rows`` has one index for all models, or one each."""

    columns: list[Column]
    rows: list[np.ndarray]
    batch_size: int
    shuffle: bool | Literal["each"]
    drop_last: bool

    def lengths(self) -> np.ndarray:
        """Return the number of samples in an epoch, for each array in ``rows``."""
        lengths = np.array(list(map(len, self.rows)))
        return lengths - lengths % self.batch_size if self.drop_last else lengths


class Seat(NamedTuple):
    """Where a model needs its data: its position in the ``Batches``, its device and its dtype."""

    position: int
    device: torch.device
    dtype: torch.dtype


class _Source:
    """Holds one column's tensors of equal sample shape on a device, concatenated by rows."""

    def __init__(self, parts: list[Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]
        self.starts = dict(zip(map(id, parts), self._starts, strict=False))
        self.versions: list[int | None] | None = None  # None if the copy is due in any case.
        whole = _as_one(parts)
        self._is_live = whole is not None and (whole.device, whole.dtype) == (device, dtype)
        if whole is not None and self._is_live:
            self.data = whole
        else:
            shape = self._starts[-1], *parts[0].shape[1:]
            self.data = torch.empty(shape, dtype=dtype, device=device)

    def refresh(self) -> None:
        """Copy the user's tensors to the device again if they have been written to."""
        if self._is_live:
            return
        versions = list(map(objects.writes_to, self._parts))
        if versions != self.versions:
            for part, (start, stop) in zip(self._parts, pairwise(self._starts), strict=True):
                # A copy from the CPU's ordinary memory is safe without a wait.
                is_staged = part.is_cpu and self.data.is_cuda and not part.is_pinned()
                self.data[start:stop].copy_(part, non_blocking=is_staged)
            self.versions = versions


def _as_one(parts: list[Tensor]) -> Tensor | None:
    """Return the tensors' concatenation as a view if they are adjacent in memory, or else None."""
    first = parts[0]
    if len(parts) == 1:
        return first
    storage, shape = first.untyped_storage(), (sum(map(len, parts)), *first.shape[1:])
    if not all(part.is_contiguous() and part.untyped_storage() is storage for part in parts):
        return None
    if any(a.storage_offset() + a.numel() != b.storage_offset() for a, b in pairwise(parts)):
        return None
    return first.as_strided(shape, torch.empty(shape, device="meta").stride())


class Placement:
    """Puts one copy of the data of ``Batches`` on each device that needs it.

    Attributes:
        seats: A ``Seat`` for each model, or None for a model of another rank.
        sources: By local model and column, the data on its device and the row where it starts.
    """

    @torch.inference_mode(False)
    def __init__(self, samples: Samples, seats: Sequence[Seat | None]) -> None:
        self.samples, self.seats = samples, seats
        here = {index: seat for index, seat in enumerate(seats) if seat is not None}
        self.sources: dict[int, list[tuple[_Source, int]]] = {index: [] for index in here}
        self._all: list[_Source] = []
        for column in samples.columns:
            alike: dict[tuple[Any, ...], dict[int, Tensor]] = {}
            for index, seat in here.items():
                data = column.of(seat.position)
                dtype = seat.dtype if column.adapts and data.is_floating_point() else data.dtype
                alike.setdefault((seat.device, dtype, data.shape[1:], data.dtype), {})[index] = data
            for (device, dtype, *_), tensors in alike.items():
                parts = list({id(data): data for data in tensors.values()}.values())
                self._all.append(source := _Source(parts, device, dtype))
                for index, data in tensors.items():
                    self.sources[index].append((source, source.starts[id(data)]))

    def refresh(self) -> None:
        for source in self._all:
            source.refresh()

    def expire(self) -> None:
        """Have the next epoch copy the data again, as a write through NumPy leaves no trace."""
        for source in self._all:
            source.versions = None


class _DeviceRows:
    """Keeps one device's order of rows, and a cursor at the next step's place in it."""

    def __init__(self, order: RowOrder, lines: dict[int, int], batch_size: int) -> None:
        self.order, self.lines = order, lines
        width = min(batch_size, order.table.shape[1])
        self._first = torch.arange(width, device=order.table.device)
        self.cursor = self._first.clone()

    def seek(self, start: int) -> None:
        torch.add(self._first, start, out=self.cursor)


class _Block:
    """Gathers the batches of the models that have one batch size and the same sources."""

    def __init__(
        self, models: list[int], size: int, placement: Placement, rows: _DeviceRows
    ) -> None:
        self.models, self._size, self._rows = models, size, rows
        self.device = device = rows.order.table.device
        lines = [rows.lines[index] for index in models]
        self._is_common = len(set(lines)) == 1
        lines = lines[:1] if self._is_common else lines
        self._lines: Any = slice(lines[0], lines[-1] + 1)
        if lines != list(range(lines[0], lines[-1] + 1)):
            self._lines = torch.tensor(lines, device=device)[:, None]
        self._columns: list[tuple[Tensor, Tensor | None]] = []
        for sources in zip(*map(placement.sources.__getitem__, models), strict=True):
            starts = [start for _, start in sources]
            offsets = torch.tensor(starts, device=device)[:, None] if any(starts) else None
            self._columns.append((sources[0][0].data, offsets))

    def gather(self, start: int | None) -> list[Tensor | tuple[Tensor]]:
        """Gather a batch of each column: stacked by model, or in a tuple if all models share it.

        Without a start, the device's cursor says which step it is.
        """
        table = self._rows.order.table
        columns: list[Tensor | tuple[Tensor]] = []
        if start is None:
            index = table[self._lines, self._rows.cursor[: self._size]]
        else:
            index = table[:, start : start + self._size][self._lines].flatten(0, -2)
        for data, offsets in self._columns:
            positions = index if offsets is None else index + offsets
            rows = _select(data, positions.flatten())
            is_shared = self._is_common and offsets is None
            columns.append((rows,) if is_shared else rows.unflatten(0, positions.shape))
        return columns

    def stand_ins(self) -> list[Tensor | tuple[Tensor]]:
        """Return meta tensors in the structure that ``gather`` returns, as placeholders."""
        made = (torch.empty(len(self.models), device="meta") for _ in self._columns)
        pairs = zip(made, self._columns, strict=True)
        return [(empty,) if self._is_common and at is None else empty for empty, (_, at) in pairs]


def _select(data: Tensor, index: Tensor) -> Tensor:
    return arrays.indexed(data, lambda tensor: tensor.index_select(0, index))


class Feed:
    """Gathers the batches for a run of an epoch's steps in which the shapes stay the same.

    Attributes:
        sizes: How many samples each model gets on a step. 0 if it has none left.
        width: How many arguments a step has.
        step: The present step of the epoch.
        stop: The step before which a recording has to stop repeating.
    """

    def __init__(
        self, steps: range, sizes: np.ndarray, placement: Placement, rows: dict[Any, _DeviceRows]
    ) -> None:
        self.steps, self.sizes, self.mask = steps, sizes, sizes > 0
        self.step, self.stop = steps.start, steps.start + 1
        self._rows, self._batch_size = rows, placement.samples.batch_size
        alike: dict[Hashable, list[int]] = {}
        for index in np.flatnonzero(sizes).tolist():
            sources = [source for source, _ in placement.sources[index]]
            alike.setdefault((sizes[index], *sources), []).append(index)
        self.devices = {i: sources[0][0].data.device for i, sources in placement.sources.items()}
        self._blocks = [
            _Block(models, int(sizes[models[0]]), placement, rows[self.devices[models[0]]])
            for models in alike.values()
        ]
        self.width = len(placement.samples.columns)
        self._is_whole = len(self._blocks) == 1 and bool(self.mask.all())
        self._gathered: Call | None = None

    def move_to(self, step: int, stop: int) -> None:
        self.step, self.stop, self._gathered = step, stop, None

    def call(self) -> Call:
        """Return the present step's arguments, gathered eagerly."""
        if self._gathered is None:
            start, blocks = self.step * self._batch_size, self._blocks
            gathered = [block.gather(start) for block in blocks]
            args = tuple(map(self._argument, zip(*gathered, strict=True)))
            self._gathered = args, {}
        return self._gathered

    def _argument(self, parts: Sequence[Tensor | tuple[Tensor]]) -> Any:
        """Join all blocks' batches of one column into a step's argument: a tensor or ``Each``."""
        if len(parts) == 1 and isinstance(parts[0], tuple):
            return parts[0][0]
        if self._is_whole:
            return Each(parts[0])
        values: list[Tensor | None] = [None] * len(self.sizes)
        for block, part in zip(self._blocks, parts, strict=True):
            tensors = part * len(block.models) if isinstance(part, tuple) else part.unbind()
            for index, tensor in zip(block.models, tensors, strict=True):
                values[index] = tensor
        return Each(values)

    def in_graph(self, device: torch.device) -> dict[int, Tensor]:
        """In a capture, gather the next batch and advance the cursor. Keys are tensor positions."""
        gathered = [
            block.gather(None) if block.device == device else block.stand_ins()
            for block in self._blocks
        ]
        self._rows[device].cursor.add_(self._batch_size)
        return dict(
            enumerate(trees.tensors_in(list(map(self._argument, zip(*gathered, strict=True)))))
        )

    def seek(self, device: torch.device) -> None:
        self._rows[device].seek(self.step * self._batch_size)


class EpochSchedule:
    """Splits an epoch into ``Feed``s, runs of steps with equal shapes, for the masked models."""

    @torch.inference_mode(False)
    def __init__(
        self, placement: Placement, mask: np.ndarray, *, is_in_order: bool = False
    ) -> None:
        samples = placement.samples
        if is_in_order:
            samples = samples._replace(shuffle=False, drop_last=False)
        self._placement, self._is_shuffled = placement, bool(samples.shuffle)
        by_device: dict[torch.device, dict[int, int]] = {}
        lengths, known = np.zeros(len(mask), np.int64), samples.lengths()
        for index in np.flatnonzero(mask).tolist():
            seat = placement.seats[index]
            assert seat is not None
            by_device.setdefault(seat.device, {})[index] = seat.position
            lengths[index] = known[seat.position if len(known) > 1 else 0]
        self._rows = {d: _rows_on(d, samples, positions) for d, positions in by_device.items()}
        self._feeds = [
            Feed(steps, sizes, placement, self._rows)
            for steps, sizes in _runs(lengths, samples.batch_size)
        ]

    def begin(self, seed: int) -> list[Feed]:
        self._placement.refresh()
        for rows in self._rows.values() if self._is_shuffled else ():
            rows.order.shuffle(seed)
        return self._feeds

    def prepare(self, seed: int) -> None:
        for rows in self._rows.values() if self._is_shuffled else ():
            rows.order.prepare(seed)


def _rows_on(device: torch.device, samples: Samples, positions: dict[int, int]) -> _DeviceRows:
    is_apart, has_own = samples.shuffle == "each", len(samples.rows) > 1
    if not is_apart and not has_own:
        order, lines = RowOrder(samples.rows, [0], device), dict.fromkeys(positions, 0)
    else:
        rows = [samples.rows[position * has_own] for position in positions.values()]
        order = RowOrder(rows, [position * is_apart for position in positions.values()], device)
        lines = {index: line for line, index in enumerate(positions)}
    return _DeviceRows(order, lines, samples.batch_size)


def _runs(lengths: np.ndarray, batch_size: int) -> Iterator[tuple[range, np.ndarray]]:
    """Split an epoch wherever some model's batch becomes short, or its batches end."""
    cuts = np.unique([0, *lengths // batch_size, *-(-lengths // batch_size)]).tolist()
    for start, stop in pairwise(cuts):
        yield range(start, stop), (lengths - start * batch_size).clip(0, batch_size)
