"""Batched convolutions on a GPU.

A batch of convolutions is a grouped one. But cuDNN may compute several groups as one product with
zeros between them, through which one model's NaN would reach another. So small convolutions become
products of their windows, and the others run for each model, with only the bias batched.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from .layers import Arguments
from .members import for_each
from .tape import KernelCall

_MOST_IN_WINDOWS = 2**23  # Elements. Past that, writing the windows costs more than the launches.


def _is_shared(rows: Tensor) -> bool:
    return rows.stride(0) == 0


def _is_product(arguments: Arguments) -> bool:
    rows, weight = arguments["input"], arguments["weight"]
    is_simple = arguments["groups"] == 1 and set(arguments["dilation"]) == {1}
    size = (rows[0] if _is_shared(rows) else rows).numel() * prod(weight.shape[3:])
    is_small = size <= _MOST_IN_WINDOWS * prod(arguments["stride"])
    return is_simple and is_small and not arguments["transposed"] and rows.dim() == weight.dim()


def _for_each_axis(arguments: Arguments, name: str) -> list[int]:
    values = list(arguments[name])
    return values * (arguments["weight"].dim() - 3) if len(values) == 1 else values


def _windows(arguments: Arguments) -> tuple[Tensor, torch.Size]:
    """Unfold the input (im2col) into a column for each window. Also return the windows' grid."""
    rows, sizes = arguments["input"], arguments["weight"].shape[3:]
    rows, axes = rows[:1] if _is_shared(rows) else rows, len(sizes)
    if any(padding := _for_each_axis(arguments, "padding")):
        rows = torch.constant_pad_nd(rows, [width for width in reversed(padding) for _ in "ab"])
    for axis, window in enumerate(zip(sizes, _for_each_axis(arguments, "stride"), strict=True)):
        rows = rows.unfold(3 + axis, *window)
    rows = rows.permute(0, 2, *range(3 + axes, 3 + 2 * axes), 1, *range(3, 3 + axes))
    return rows.reshape(len(rows), prod(rows.shape[1 : 2 + axes]), -1), rows.shape[2 + axes :]


def _times(left: Tensor, right: Tensor) -> Tensor:
    """Do a batched matmul, as a single ``mm`` if all models share the right matrix."""
    if len(right) > 1:
        return torch.bmm(left, right)
    return torch.mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])


def _by_channel(bias: Tensor, like: Tensor) -> Tensor:
    return bias[(slice(None), None, slice(None), *[None] * (like.dim() - 3))]


def forward(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    bias = arguments["bias"]
    if not _is_product(arguments):
        rows: Any = for_each(operation, count, arguments | {"bias": None})[0]
        return rows if bias is None else rows.add_(_by_channel(bias, rows))
    windows, shape = _windows(arguments)
    rows = _times(arguments["weight"].flatten(2), windows).unflatten(2, shape).transpose(1, 2)
    if bias is None:
        return rows
    return torch.add(rows, _by_channel(bias, rows), out=rows.new_empty(rows.shape))


def backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    gradient, weight, wanted = (
        arguments[name] for name in ("grad_output", "weight", "output_mask")
    )
    of_bias = gradient.sum([1, *range(3, gradient.dim())]) if wanted[2] else None
    if not any(wanted[:2]):
        return None, None, of_bias
    # Each model has a gradient of its own for a shared input, as large as its windows.
    if not _is_product(arguments) or (wanted[0] and _is_shared(arguments["input"])):
        without_bias = {"output_mask": [*wanted[:2], False]}
        return *for_each(operation, count, arguments | without_bias)[:2], of_bias
    flat = gradient.transpose(1, 2).flatten(2)
    of_weight = _times(flat, _windows(arguments)[0].mT).view(weight.shape) if wanted[1] else None
    if not wanted[0]:
        return None, of_weight, of_bias
    return _added_up(torch.bmm(weight.flatten(2).mT, flat), arguments), of_weight, of_bias


def _added_up(windows: Tensor, arguments: Arguments) -> Tensor:
    """Sum the gradients of the unfolded windows into the input's gradient (col2im)."""
    weight, shape = arguments["weight"], arguments["grad_output"].shape
    axes, lengths = weight.dim() - 3, arguments["input"].shape[3:]
    rows = windows.view(shape[0], *weight.shape[2:], shape[1], *shape[3:])
    rows = rows.permute(0, 2 + axes, 1, *range(3 + axes, 3 + 2 * axes), *range(2, 2 + axes))
    for axis in reversed(range(axes)):
        padding, stride = (_for_each_axis(arguments, name)[axis] for name in ("padding", "stride"))
        sizes = list(rows.shape[:-1])
        sizes[3 + axis] = lengths[axis] + 2 * padding
        rows = torch.ops.aten.unfold_backward(rows, sizes, 3 + axis, rows.shape[-1], stride)
        rows = rows.narrow(3 + axis, padding, lengths[axis])
    return rows.contiguous()
