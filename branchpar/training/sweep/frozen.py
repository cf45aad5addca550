"""The parameters that a run leaves as they are, and so has no need to copy or to save."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ... import internals
from ...placement import is_plain


class FrozenWeights:
    """Those that needed no gradient at the start, for as long as they keep their values.

    Attributes:
        changed: The ids of those that were written to all the same, as a moving average is.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = {id(p): p for module in modules for p in module.parameters() if not p.requires_grad}
        self.tensors: dict[int, Tensor] = {k: p for k, p in found.items() if is_plain(p)}
        self._marks = {key: _mark_of(own) for key, own in self.tensors.items()}
        self.changed: set[int] = set()

    def __contains__(self, value: object) -> bool:
        return id(value) in self.tensors

    def refresh(self) -> bool:
        """Tell whether any has stopped being frozen, with its values as they were."""
        self.changed |= {k for k, own in self.tensors.items() if _mark_of(own) != self._marks[k]}
        kept = {key: own for key, own in self.tensors.items() if key not in self.changed}
        self.tensors = {key: own for key, own in kept.items() if not own.requires_grad}
        return len(self.tensors) < len(kept)


def _mark_of(tensor: Tensor) -> tuple[int, str]:
    """A write through ``.data`` shows only in the values."""
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
    is_summed = is_narrow or tensor.dtype in (torch.float32, torch.float64)
    total = tensor.detach().sum(dtype=torch.float32 if is_narrow else None) if is_summed else None
    return internals.version(tensor), repr(total if total is None else total.item())
