"""Rewrite indexing by a boolean mask as indexing by the mask's ``nonzero`` positions.

Then only the search for those positions waits for the GPU: once for each mask, and not in backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch.ops import Op, is_mask

aten = torch.ops.aten


def fits_its_masks(op: Op) -> bool:
    """Tell whether each mask has the shape of the axes that it indexes. If not, torch raises."""
    shape, axis = op.args[0].shape, 0
    for index in op.named["indices"]:
        count = index.dim() if is_mask(index) else 1
        if is_mask(index) and (not count or index.shape != shape[axis : axis + count]):
            return False
        axis += count
    return True


def run_without_masks(op: Op, run: Callable[[Op], Any], nonzero: Callable[[Tensor], Tensor]) -> Any:
    target, indices, *rest = op.args
    present = [index for index in indices if index is not None]
    is_fill = bool(rest) and rest[0].numel() == 1 and not op.named.get("accumulate")
    if is_fill and len(present) == 1 and present[0].dtype is torch.bool and not present[0].is_cpu:
        # One value for all positions needs no count of them.
        start = next(axis for axis, index in enumerate(indices) if index is not None)
        mask = present[0][(..., *[None] * (target.dim() - start - present[0].dim()))]
        filled = run(Op(aten.where.self, (mask, rest[0].reshape(()), target)))
        if op.name == "index_put":
            target = run(Op(aten.empty_like.default, (target,)))
        return run(Op(aten.copy_.default, (target, filled)))
    parts = (nonzero(index).unbind(1) if is_mask(index) else [index] for index in indices)
    positions = [part for axes in parts for part in axes]
    return run(Op(op.operator, (target, positions, *rest), op.kwargs))
