"""Merge the results of separately solved groups into the problems' original order and shape."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor

from .unknowns import UnknownsLayout


def lined_up(tensor: Tensor, rank: int) -> Tensor:
    """Append axes of size 1 until the tensor has ``rank`` dimensions."""
    return tensor[(..., *[None] * (rank - tensor.dim()))]


class GroupMerger:
    """Merges the results of all groups into tensors with the problems' original order and shape.

    Where groups differ in a shape, the smaller ones are padded with NaN.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        members: Sequence[Tensor | None],
        layouts: Sequence[UnknownsLayout],
    ) -> None:
        self._shape, self._members, self._layouts = shape, members, layouts
        if len({layout.names is None for layout in layouts}) > 1:
            raise ValueError("x0 is a dict for some problems and not for others.\nUse one form.")

    def rows(self, parts: Sequence[Tensor | None], *, may_share: bool = False) -> Tensor:
        """Merge one tensor per group into a new tensor. A group that gives None is padded.

        With ``may_share``, the tensor is not copied if there is only one group.
        """
        pairs = zip(self._members, parts, strict=True)
        present = [(members, part) for members, part in pairs if part is not None]
        first = present[0][1]
        if present[0][0] is None:
            whole = first if len(self._shape) == 1 else first.unflatten(0, self._shape)
            return whole if may_share else whole.clone()
        rank = max(part.dim() for _, part in present)
        present = [(rows, lined_up(part, rank)) for rows, part in present]
        sizes = [max(part.shape[axis] for _, part in present) for axis in range(1, rank)]
        dtype = reduce(torch.promote_types, [part.dtype for _, part in present])
        padding = torch.nan if dtype.is_floating_point else 0
        whole = first.new_full((prod(self._shape), *sizes), padding, dtype=dtype)
        for members, part in present:
            whole[(members, *map(slice, part.shape[1:]))] = part.to(dtype)  # type: ignore[index]
        return whole.reshape((*self._shape, *sizes))

    def unknowns(self, parts: Sequence[Tensor]) -> Any:
        """Merge each group's flat unknowns, and restore the shapes and names of x0."""
        shaped = [layout.unflatten(part) for layout, part in zip(self._layouts, parts, strict=True)]
        if self._layouts[0].names is None:
            return self.rows(shaped)
        names = dict.fromkeys(name for group in shaped for name in group)
        joined = {name: self.rows([group.get(name) for group in shaped]) for name in names}
        kind = self._layouts[0].kind
        return kind(**joined) if kind and tuple(joined) == kind._fields else joined
