"""Run an operation in a loop over the models, where no batched form is as good."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch.memory import memory_order
from .tape import KernelCall, map_arguments


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack the tensors, keeping the first one's memory layout in each row if it is dense."""
    first = tensors[0]
    if first.is_contiguous():
        return torch.stack(list(tensors))
    order = memory_order(first.shape, first.stride())
    rows = torch.stack([tensor.permute(order) for tensor in tensors])
    return rows.permute(0, *(order.index(dim) + 1 for dim in range(first.dim())))


def for_each(operation: KernelCall, count: int, arguments: dict[str, Any]) -> list[Tensor | None]:
    """Run the operation on each model's row, in place if it writes, and stack the results."""
    calls = (map_arguments(itemgetter(row), Tensor, arguments) for row in range(count))
    made = [operation.operator(**call) for call in calls]
    columns = zip(
        *(result if isinstance(result, tuple | list) else [result] for result in made), strict=True
    )
    return [
        None if view is None or column[0] is None else stacked(column)
        for column, view in zip(columns, operation.results, strict=True)
    ]
