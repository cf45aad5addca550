"""Copy the gradients of a replayed backward out of its graph's memory, with few launches."""

import torch
from torch import Tensor

from ...core import internals
from ..graphs.graph import copy_into
from ..graphs.workspace import BACKENDS, Pool

_ALIGNMENT = 16  # In elements. Optimizers' kernels are slower on memory that is not aligned.
_LARGE = 2**18  # Bytes. To pack a larger gradient would cost more memory than it saves time.


def _stays_apart(gradient: Tensor) -> bool:
    return gradient.nbytes > _LARGE and not (gradient.is_conj() or gradient.is_neg())


class GradientOutlet:
    """Packs small gradients into one flat buffer for each dtype, so that one clone copies them."""

    def __init__(self, gradients: list[Tensor | None]) -> None:
        present = {index: x for index, x in enumerate(gradients) if x is not None}
        self._count = len(gradients)
        self._large = {index: x for index, x in present.items() if _stays_apart(x)}
        small = {index: x for index, x in present.items() if index not in self._large}
        self._places, ends = {}, dict.fromkeys((x.dtype for x in small.values()), 0)
        for index, gradient in small.items():
            kind, strides = gradient.dtype, torch.empty_like(gradient, device="meta").stride()
            self._places[index] = kind, (gradient.shape, strides, ends[kind])
            ends[kind] += -(-gradient.numel() // _ALIGNMENT) * _ALIGNMENT
        device = next((gradient.device for gradient in small.values()), None)
        self._buffers = {x: torch.empty(end, dtype=x, device=device) for x, end in ends.items()}
        views = [self._buffers[kind].as_strided(*at) for kind, at in self._places.values()]
        copy_into(views, list(small.values()))

    def release(self, pool: Pool, device: torch.device) -> None:
        """Let other graphs of the pool use this memory, since it is copied out at once."""
        borrow = BACKENDS[device.type].borrow
        self._buffers = {kind: borrow(pool.handle, old) for kind, old in self._buffers.items()}
        self._large = {index: borrow(pool.handle, old) for index, old in self._large.items()}

    def copy_out(self) -> list[Tensor | None]:
        buffers = {kind: buffer.clone() for kind, buffer in self._buffers.items()}
        with internals.without_view_tracking():
            copies = {i: buffers[kind].as_strided(*at) for i, (kind, at) in self._places.items()}
        if self._large:
            large = list(map(torch.empty_like, self._large.values()))
            copy_into(large, list(self._large.values()))
            copies.update(zip(self._large, large, strict=True))
        return list(map(copies.get, range(self._count)))
