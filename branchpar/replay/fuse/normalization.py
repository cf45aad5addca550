"""Normalisation layers for many models at once. Most apply the weights in a separate step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .layers import Arguments, aligned, split, spread
from .tape import KernelCall, map_arguments

_aten = torch.ops.aten


def batch_norm(
    operation: KernelCall, count: int, arguments: Arguments, operator: Any = None
) -> Any:
    """Run batch norm or its backward once for all models, with their channels side by side."""

    def as_channels(rows: Tensor) -> Tensor:
        flat = rows.flatten() if rows.dim() == 2 else rows.movedim(0, 1).flatten(1, 2)
        return flat.contiguous()

    joined = map_arguments(as_channels, Tensor, arguments)
    first, *by_channel = (operator or operation.operator)(**joined)
    for name in ("running_mean", "running_var"):
        if arguments.get("training") and arguments[name] is not None:
            arguments[name].copy_(split(joined[name], count))
    first = None if first is None else split(first, count, 1).movedim(1, 0)
    return first, *(None if rows is None else split(rows, count) for rows in by_channel)


def cudnn_batch_norm(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    """Run cuDNN's batch norm as the native one, which saves the same statistics but no reserve."""
    arguments["momentum"] = arguments.pop("exponential_average_factor")
    arguments["eps"] = arguments.pop("epsilon")
    made = batch_norm(operation, count, arguments, _aten.native_batch_norm)
    reserve = operation.results[3]
    return *made, reserve and made[0].new_empty(count, *reserve.shape, dtype=reserve.dtype)


def cudnn_batch_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    names = {"grad_output": "grad_out", "save_var": "save_invstd", "epsilon": "eps"}
    renamed = {
        names.get(name, name): value for name, value in arguments.items() if name != "reserveSpace"
    }
    renamed |= {"train": True, "output_mask": [True] * 3}
    return batch_norm(operation, count, renamed, _aten.native_batch_norm_backward)


def in_full_precision(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a batching rule to compute in at least float32, like the kernel that it replaces."""

    def widened(rows: Tensor) -> Tensor:
        return rows.to(torch.promote_types(rows.dtype, torch.float32))

    def run(operation: KernelCall, count: int, arguments: Arguments) -> Any:
        made = rule(operation, count, map_arguments(widened, Tensor, arguments))
        return [
            view and rows.to(view.dtype) for rows, view in zip(made, operation.results, strict=True)
        ]

    return run


def _affine(rows: Tensor, weight: Any, bias: Any, fitted: Callable[[Tensor], Tensor]) -> Tensor:
    if weight is not None and bias is not None:
        return torch.addcmul(fitted(bias), rows, fitted(weight))
    rows = rows if weight is None else rows * fitted(weight)
    return rows if bias is None else rows + fitted(bias)


@in_full_precision
def layer_norm(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    weight, bias = arguments["weight"], arguments["bias"]
    rows, mean, scale = operation.operator(**arguments | {"weight": None, "bias": None})
    return _affine(rows, weight, bias, lambda factor: aligned(factor, rows.dim())), mean, scale


@in_full_precision
def layer_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    """Run the backward of a layer norm, or of an RMS norm, which has no mean and no bias."""
    gradient, weight, wanted = (arguments[name] for name in ("grad_out", "weight", "output_mask"))
    scaled = gradient if weight is None else gradient * aligned(weight, gradient.dim())
    plain = {"grad_out": scaled, "weight": None, "output_mask": [True, False, False][: len(wanted)]}
    centered = arguments["input"]
    if "mean" in arguments:
        centered, plain["bias"] = centered - arguments["mean"], None
    terms = gradient * (centered * arguments["rstd"]), gradient
    shape = count, -1, *arguments["normalized_shape"]
    return (
        operation.operator(**arguments | plain)[0] if wanted[0] else None,
        *(x.reshape(shape).sum(1) if w else None for x, w in zip(terms, wanted[1:], strict=False)),
    )


@in_full_precision
def group_norm(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    flat = arguments["input"].flatten(0, 1).contiguous()
    plain = {"input": flat, "weight": None, "bias": None, "N": len(flat)}
    rows, mean, scale = (split(result, count) for result in operation.operator(**arguments | plain))
    weights = arguments["weight"], arguments["bias"]
    return _affine(rows, *weights, lambda factor: spread(factor[:, None], rows.dim())), mean, scale


@in_full_precision
def group_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    gradient, weight, wanted = (arguments[name] for name in ("grad_out", "weight", "output_mask"))
    rows, mean, scale = (arguments[name] for name in ("input", "mean", "rstd"))
    scaled = gradient if weight is None else gradient * spread(weight[:, None], rows.dim())
    tensors = {"grad_out": scaled, "input": rows, "mean": mean, "rstd": scale}
    plain: Any = {name: tensor.flatten(0, 1).contiguous() for name, tensor in tensors.items()}
    plain |= {"weight": None, "N": len(plain["input"]), "output_mask": [True, False, False]}
    normalized = (rows.reshape(*mean.shape, -1) - mean[..., None]) * scale[..., None]
    dims = [1, *range(3, rows.dim())]
    return (
        split(operation.operator(**arguments | plain)[0], count) if wanted[0] else None,
        (gradient * normalized.view(rows.shape)).sum(dims) if wanted[1] else None,
        gradient.sum(dims) if wanted[2] else None,
    )


def rms_norm(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    rows, scale = operation.operator(**arguments | {"weight": None})
    return _affine(
        rows, arguments["weight"], None, lambda factor: aligned(factor, rows.dim())
    ), scale
