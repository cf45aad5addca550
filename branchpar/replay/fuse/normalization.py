"""Batched forms of the normalisations. The models' weights apply in a step of their own."""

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
    """Forward and backward. Each model's channels are further channels."""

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
    """Torch's own kernels save the same statistics, and need no reserve."""
    arguments["momentum"] = arguments.pop("exponential_average_factor")
    arguments["eps"] = arguments.pop("epsilon")
    made, reserve = (
        batch_norm(operation, count, arguments, _aten.native_batch_norm),
        operation.results[3],
    )
    return *made, reserve and made[0].new_empty(count, *reserve.shape, dtype=reserve.dtype)


def cudnn_batch_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    names = {"grad_output": "grad_out", "save_var": "save_invstd", "epsilon": "eps"}
    own = {
        names.get(name, name): value for name, value in arguments.items() if name != "reserveSpace"
    }
    own |= {"train": True, "output_mask": [True] * 3}
    return batch_norm(operation, count, own, _aten.native_batch_norm_backward)


def in_full_precision(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For a rule that makes several kernels of one, which would round only its results."""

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
    return _affine(rows, weight, bias, lambda own: aligned(own, rows.dim())), mean, scale


@in_full_precision
def layer_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    gradient, weight, wanted = (arguments[name] for name in ("grad_out", "weight", "output_mask"))
    scaled = gradient if weight is None else gradient * aligned(weight, gradient.dim())
    plain = {"grad_out": scaled, "weight": None, "bias": None, "output_mask": [True, False, False]}
    normalized = (arguments["input"] - arguments["mean"]) * arguments["rstd"]

    def summed(rows: Tensor) -> Tensor:
        return rows.reshape(count, -1, *arguments["normalized_shape"]).sum(1)

    return (
        operation.operator(**arguments | plain)[0] if wanted[0] else None,
        summed(gradient * normalized) if wanted[1] else None,
        summed(gradient) if wanted[2] else None,
    )


@in_full_precision
def group_norm(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    flat = arguments["input"].flatten(0, 1).contiguous()
    plain = {"input": flat, "weight": None, "bias": None, "N": len(flat)}
    rows, mean, scale = (split(own, count) for own in operation.operator(**arguments | plain))
    weights = arguments["weight"], arguments["bias"]
    return _affine(rows, *weights, lambda own: spread(own[:, None], rows.dim())), mean, scale


@in_full_precision
def group_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    gradient, weight, wanted = (arguments[name] for name in ("grad_out", "weight", "output_mask"))
    rows, mean, scale = (arguments[name] for name in ("input", "mean", "rstd"))
    scaled = gradient if weight is None else gradient * spread(weight[:, None], rows.dim())
    tensors = {"grad_out": scaled, "input": rows, "mean": mean, "rstd": scale}
    plain: Any = {name: own.flatten(0, 1).contiguous() for name, own in tensors.items()}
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
    return _affine(rows, arguments["weight"], None, lambda own: aligned(own, rows.dim())), scale


@in_full_precision
def rms_norm_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    gradient, weight, wanted = (arguments[name] for name in ("grad_out", "weight", "output_mask"))
    scaled = gradient if weight is None else gradient * aligned(weight, gradient.dim())
    plain = {"grad_out": scaled, "weight": None, "output_mask": [True, False]}
    products = gradient * arguments["input"] * arguments["rstd"]
    return (
        operation.operator(**arguments | plain)[0] if wanted[0] else None,
        products.reshape(count, -1, *arguments["normalized_shape"]).sum(1) if wanted[1] else None,
    )
