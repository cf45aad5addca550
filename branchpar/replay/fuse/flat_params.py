"""Store the matching tensors of many models side by side in one flat buffer."""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from .program import laid_out
from .tape import View


class Selection:
    """Reads and writes chosen rows of a tensor. Consecutive rows are read as a view."""

    def __init__(self, rows: Sequence[int], device: torch.device) -> None:
        self.rows = list(rows)
        self._index: Tensor | None = None
        if self.rows != list(range(rows[0], rows[0] + len(rows))):
            self._index = torch.tensor(self.rows, device="cpu").to(device, non_blocking=True)

    def take(self, block: Tensor) -> Tensor:
        if self._index is not None:
            return block.index_select(0, self._index)
        return block.narrow(0, self.rows[0], len(self.rows))

    def put(self, block: Tensor, part: Tensor) -> None:
        """Write rows from ``take`` back into the block, unless they are a view of it."""
        if self._index is not None:
            block.index_copy_(0, self._index, part)


class FlatParams:
    """Holds tensors in 2-D blocks, with a row for each model and a column for each parameter.

    A tensor is moved into its place. One that shares memory with another would lose that tie, so
    it stays where it is, and is copied in and out.

    Attributes:
        starts: Where each column begins in a row, and last the width of a row.
        unmoved: By row, pairs of a place in a block and the tensor that could not move there.
    """

    def __init__(self, like: Sequence[Tensor], count: int, alignment: int = 1) -> None:
        self._forms = [(tensor.shape, tensor.stride()) for tensor in like]
        self._options = {"dtype": like[0].dtype, "device": like[0].device}
        self.sizes = [tensor.numel() for tensor in like]
        self.starts = [0, *accumulate(-(-size // alignment) * alignment for size in self.sizes)]
        self.blocks: dict[str, Tensor] = {}
        self.unmoved: list[list[tuple[Tensor, Tensor]]] = [[] for _ in range(count)]
        self._watched: list[weakref.ref[torch.UntypedStorage]] = []
        self._lost: list[weakref.ref[torch.UntypedStorage]] = []

    @property
    def is_intact(self) -> bool:
        """Whether all moved tensors still use the blocks' memory. No tensor is inspected."""
        return not self._lost

    def holds(self, tensor: Tensor) -> bool:
        return any(
            block.device == tensor.device
            and 0 <= tensor.data_ptr() - block.data_ptr() < block.nbytes
            for block in self.blocks.values()
        )

    def add_block(self, name: str) -> None:
        self.blocks[name] = torch.zeros(len(self.unmoved), self.starts[-1], **self._options)  # type: ignore[call-overload]

    def column(self, block: Tensor, index: int) -> Tensor:
        shape, stride = self._forms[index]
        offset = block.storage_offset() + self.starts[index]
        return block.as_strided((len(block), *shape), (block.stride(0), *stride), offset)

    def flattened(self, rows: Tensor, index: int) -> Tensor:
        """Flatten each model's row in the memory order of the parameter in column ``index``."""
        shape, stride = self._forms[index]
        rows = laid_out(rows, View(0, tuple(shape), stride, 0, rows.dtype))
        return rows.as_strided((len(rows), self.sizes[index]), (rows.stride(0), 1))

    def place(self, name: str, row: int, index: int) -> Tensor:
        """Return one tensor of a block, with a storage that covers nothing else.

        A view would make ``torch.save`` write the whole block.
        """
        block, (shape, stride) = self.blocks[name], self._forms[index]
        start = (row * self.starts[-1] + self.starts[index]) * block.element_size()
        storage = block.untyped_storage()[start : start + self.sizes[index] * block.element_size()]
        self._watched.append(weakref.ref(storage, self._lost.append))
        return block.new_empty(0).set_(storage, 0, shape, stride)

    @torch.no_grad()
    def move_in(
        self,
        name: str,
        index: int,
        tensors: Sequence[Tensor],
        *,
        may_move: Callable[[Tensor], bool],
    ) -> None:
        """Fill a column with one tensor for each row."""
        self.column(self.blocks[name], index).copy_(torch.stack(list(tensors)))
        for row, tensor in enumerate(tensors):
            place = self.place(name, row, index)
            if may_move(tensor):
                tensor.data = place
            else:
                self.unmoved[row].append((place, tensor))
