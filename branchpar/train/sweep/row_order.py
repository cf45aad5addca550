"""Shuffle each model's rows for an epoch, in an order that one seed gives on any device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MOST_SORTED = 2**24  # At once, since a sort needs several times its input's memory.
# The constants of the SplitMix64 generator. Torch shifts only signed integers, which mix as well.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def _hashed(keys: Tensor) -> Tensor:
    """Hash integers into random sort keys, since torch's generators differ between devices."""
    for shift, factor in _ROUNDS:
        keys = keys.bitwise_xor_(keys >> shift).mul_(factor)
    return keys


class RowOrder:
    """Holds and shuffles the row indices of some models, on one device.

    Attributes:
        table: A line of row indices for each model, padded at the end. It is shuffled in place.
    """

    def __init__(
        self, rows: Sequence[np.ndarray], streams: Sequence[int], device: torch.device
    ) -> None:
        """Take each model's rows. Equal ``streams`` numbers and lengths give the same shuffle."""
        lengths, most = list(map(len, rows)), max(int(line_rows.max()) for line_rows in rows)
        distinct = rows[:1] if all(index is rows[0] for index in rows) else rows
        padded = np.zeros((len(distinct), max(lengths)), np.int32 if most < 2**31 else np.int64)
        for line, index in zip(padded, distinct, strict=True):
            line[: len(index)] = index
        self._unshuffled = torch.from_numpy(padded).to(device).expand(len(rows), -1)
        self.table = self._unshuffled.clone(memory_format=torch.contiguous_format)
        self._starts = (torch.tensor(streams, device=device)[:, None] << 40) * _STRIDE
        self._places = torch.arange(self.table.shape[1], device=device)
        self._steps = self._places * _STRIDE
        is_ragged = len(set(lengths)) > 1
        self._lengths = torch.tensor(lengths, device=device)[:, None] if is_ragged else None
        self._ahead: tuple[int, Tensor] | None = None

    def shuffle(self, seed: int) -> None:
        if self._ahead is not None and self._ahead[0] == seed:
            self.table.copy_(self._ahead[1])
        else:
            self._fill(self.table, seed)
        self._ahead = None

    def prepare(self, seed: int) -> None:
        """Shuffle ahead for the likely next seed, while the GPU is busy with this epoch's steps."""
        if not self.table.is_cpu and self.table.numel() <= _MOST_SORTED:
            self._ahead = seed, self._fill(torch.empty_like(self.table), seed)

    def _fill(self, table: Tensor, seed: int) -> Tensor:
        lines, width = self.table.shape
        places, step = self._places, _MOST_SORTED // width or 1
        for part in (slice(start, start + step) for start in range(0, lines, step)):
            keys = _hashed((self._starts[part] + self._steps).add_(seed))
            if self._lengths is not None:
                keys.masked_fill_(places >= self._lengths[part], torch.iinfo(torch.int64).max)
            order = keys.argsort(dim=1, stable=True)
            torch.gather(self._unshuffled[part], 1, order, out=table[part])
        return table
