"""Track frozen parameters, which a run has to copy or to save only once."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...core import arrays, internals
from ...core.placement import CPU, is_plain

_FEWEST_COMPARED, _MOST_COMPARED = 2**10, 2**20
_MOST_SUMMED = 2**22  # At once, since the sum widens them to 64 bits first.


class FrozenWeights:
    """Tracks the parameters that needed no gradient at the start, and still have their values."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        frozen = (p for module in modules for p in module.parameters() if not p.requires_grad)
        self.tensors: dict[int, Tensor] = {id(p): p for p in frozen if is_plain(p)}
        self._marks = {key: _mark_of(weight) for key, weight in self.tensors.items()}

    def __contains__(self, value: object) -> bool:
        return id(value) in self.tensors

    def refresh(self) -> bool:
        """Forget the weights that were unfrozen or written to, and tell whether there were any."""
        count = len(self.tensors)
        self.tensors = {
            key: weight
            for key, weight in self.tensors.items()
            if not weight.requires_grad and _mark_of(weight) == self._marks[key]
        }
        return len(self.tensors) < count


def _mark_of(tensor: Tensor) -> tuple[int, int]:
    """Return a tensor's version and a checksum, since a write through ``.data`` has no version."""
    return internals.version(tensor), sum_of_bits(tensor)


def sum_of_bits(tensor: Tensor) -> int:
    """Return a checksum of a tensor's raw bits, computed on its device."""
    data = arrays.bytes_of(tensor)
    are_words = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    words = data.view(torch.int32) if are_words else data
    return int(sum(part.sum() for part in words.split(_MOST_SUMMED)))


def may_be_drawn_alike(first: Tensor, second: Tensor) -> bool:
    """Tell whether two weights could be independent draws of one random initialisation.

    Those have the same mean and spread, and no correlation. Two pretrained weights do not.
    """
    if first.shape != second.shape or first.numel() < _FEWEST_COMPARED:
        return True
    a, b = (t.detach().flatten()[:_MOST_COMPARED].to(CPU).real.double() for t in (first, second))
    differences = a - b, a * a - b * b, (a - a.mean()) * (b - b.mean())
    return all(d.mean().abs() <= 6 * d.std() / len(d) ** 0.5 for d in differences)
