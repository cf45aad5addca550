"""Divide the problems among distributed ranks, and join the ranks' results again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..driver import GroupResult
from .arrays import Data

_SAMPLES = 16


def own_rows(counts: Sequence[int], rank: int, size: int) -> list[range]:
    """Return the range of each group's rows that a rank solves. Remainders go round-robin.

    >>> [list(map(list, own_rows([3, 1], rank, 2))) for rank in range(2)]
    [[[0, 1], []], [[2], [0]]]
    """
    rows, first = [], 0
    for count in counts:
        sizes = [count // size + ((other - first) % size < count % size) for other in range(size)]
        rows.append(range(sum(sizes[:rank]), sum(sizes[: rank + 1])))
        first += count
    return rows


def joined(parts: Sequence[GroupResult], device: torch.device) -> GroupResult:
    return GroupResult(*(torch.cat(column).to(device) for column in zip(*parts, strict=True)))


def samples_of(data: Data, count: int) -> Tensor:
    """Return a few values of the first and the last problem, to compare between ranks."""
    rows = [data.rows(slice(row, row + 1)).flatten() for row in (0, count - 1)]
    few = [values[:: len(values) // _SAMPLES + 1].cpu() for values in rows]
    return torch.cat(few).to(torch.complex128)


def are_alike(first: tuple[Any, list[Tensor]], second: tuple[Any, list[Tensor]]) -> bool:
    """Tell whether two ranks' fingerprints agree, up to rounding in their samples of the data."""
    if first[0] != second[0] or [s.shape for s in first[1]] != [s.shape for s in second[1]]:
        return False
    for a, b in zip(first[1], second[1], strict=True):
        size = float(a.abs().nan_to_num(0, 0).sum()) / max(1, len(a))
        if not torch.allclose(a, b, 1e-3, 1e-3 * size, equal_nan=True):
            return False
    return True
