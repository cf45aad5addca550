"""Batched forms of layers and losses. Most fold the models into an existing dimension."""

from typing import Any

import torch
from torch import Tensor

from .tape import KernelCall, map_arguments

_NONE, _MEAN = 0, 1  # Reductions, as torch numbers them.
_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "addmm": ("self", "mat1", "mat2"),
    "baddbmm": ("self", "batch1", "batch2"),
}
Arguments = dict[str, Any]


def aligned(rows: Tensor, rank: int) -> Tensor:
    """Insert size-1 dimensions after the model dimension, so that each row broadcasts as usual."""
    return rows if rows.dim() == rank else rows[(slice(None), *[None] * (rank - rows.dim()))]


def spread(rows: Tensor, rank: int) -> Tensor:
    """Append size-1 dimensions up to ``rank``, so that the tensor broadcasts over whole rows."""
    return rows.reshape(*rows.shape, *[1] * (rank - rows.dim()))


def split(rows: Tensor, count: int, dim: int = 0) -> Tensor:
    return rows.unflatten(dim, (count, rows.shape[dim] // count))


def product(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    out = arguments.pop("out", None)
    *added, left, right = (arguments[name] for name in _FACTORS[operation.name])
    if "out_dtype" in arguments:
        raise RuntimeError("a product with out_dtype has no batched form")
    if left.dim() == right.dim() == 3:
        return _matrices(arguments, added, left, right, out)
    shape = (*left.shape[:-1], *(right.shape[-1:] if right.dim() > 2 else ()))
    added = [aligned(rows, 4).expand(shape).flatten(0, 1) for rows in added]
    left = left.flatten(0, 1) if left.dim() == 4 else aligned(left, 3)
    right = right.flatten(0, 1) if right.dim() == 4 else spread(right, 3)
    return _matrices(arguments, added, left, right, None).view(shape)


def _matrices(
    arguments: Arguments, added: list[Tensor], left: Tensor, right: Tensor, out: Tensor | None
) -> Tensor:
    if added:
        factors = {"beta": arguments["beta"], "alpha": arguments["alpha"]}
        return torch.baddbmm(aligned(added[0], 3), left, right, **factors, out=out)
    # Matrix kernels are slow at an outer product.
    return (torch.mul if left.shape[2] == 1 else torch.bmm)(left, right, out=out)


def total(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    rows, dims = arguments["self"], arguments.get("dim")
    if rows.dim() == 1:
        rows, dims, arguments["keepdim"] = rows[:, None], None, False
    dims = [dim % (rows.dim() - 1) + 1 for dim in dims or range(rows.dim() - 1)]
    keeps = arguments.get("keepdim", False)
    return getattr(rows, operation.name)(dims, keeps, dtype=arguments["dtype"])


def folded(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    """Run an operation without weights once, with the models folded into the batch dimension."""
    made = operation.operator(**map_arguments(lambda rows: rows.flatten(0, 1), Tensor, arguments))
    return [split(rows, count) for rows in (made if isinstance(made, tuple) else [made])]


def along_dim(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    dim = arguments["dim"]
    return operation.operator(**arguments | {"dim": dim + 1 if dim >= 0 else dim})


# Losses


def _reduced(losses: Tensor, how: int) -> Tensor:
    if how == _NONE:
        return losses
    rows = losses.reshape(len(losses), -1)
    return rows.mean(1) if how == _MEAN else rows.sum(1)


def _unreduced(arguments: Arguments) -> Arguments:
    rank = max(value.dim() for value in arguments.values() if isinstance(value, Tensor))
    return map_arguments(lambda rows: aligned(rows, rank), Tensor, arguments) | {"reduction": _NONE}


def loss(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    return _reduced(operation.operator(**_unreduced(arguments)), arguments["reduction"])


def loss_backward(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    gradient, rows = arguments["grad_output"], arguments["self"]
    if arguments["reduction"] == _MEAN:
        gradient = gradient / (rows.numel() // count)
    arguments["grad_output"] = aligned(gradient, rows.dim()).expand_as(rows)
    return operation.operator(**_unreduced(arguments))


def _class_weights(arguments: Arguments) -> Tensor | None:
    """Return each sample's class weight, or None without class weights. Ignored samples get 0."""
    target, weight = arguments["target"], arguments["weight"]
    if weight is None:
        return None
    counted = target != arguments["ignore_index"]
    weights = weight.gather(1, (target * counted).long().reshape(len(target), -1))
    return weights.view(target.shape).masked_fill(~counted, 0)


def _by_sample(arguments: Arguments) -> Arguments:
    flat = {"self": arguments["self"].flatten(0, -2), "target": arguments["target"].flatten()}
    return arguments | flat | {"weight": None, "reduction": _NONE}


def nll_loss(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    target, reduction = arguments["target"], arguments["reduction"]
    losses = operation.operator(**_by_sample(arguments))[0].view(target.shape)
    if (weights := _class_weights(arguments)) is None:
        weights = torch.ne(target, arguments["ignore_index"], out=torch.empty_like(losses))
    else:
        losses = losses * weights
    weight = weights.reshape(count, -1).sum(1)
    if reduction == _NONE:
        return losses, weight
    summed = losses.reshape(count, -1).sum(1)
    return summed / weight if reduction == _MEAN else summed, weight


def nll_loss_backward(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    target, weight = arguments["target"], arguments["total_weight"]
    gradient = spread(arguments["grad_output"], target.dim()).expand_as(target)
    if arguments["reduction"] == _MEAN:
        gradient = gradient / spread(weight, target.dim())
    if (weights := _class_weights(arguments)) is not None:
        gradient = gradient * weights
    flat = {"grad_output": gradient.flatten(), "total_weight": weight[0]}
    return operation.operator(**_by_sample(arguments) | flat).view(arguments["self"].shape)


# Embeddings


def embedding(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    # In one long table, an index past the end would find the next model's row. This checks it.
    weight, indices = arguments["weight"], arguments["indices"]
    wanted = indices.long().reshape(count, -1, 1).expand(-1, -1, weight.shape[-1])
    return weight.gather(1, wanted).view(*indices.shape, -1)


def embedding_backward(operation: KernelCall, count: int, arguments: Arguments) -> Tensor:
    size, padding, indices = (arguments[name] for name in ("num_weights", "padding_idx", "indices"))
    starts = torch.arange(0, count * size, size, device=indices.device)
    joined = {"indices": indices + spread(starts, indices.dim()), "num_weights": count * size}
    gradient = split(operation.operator(**arguments | joined | {"padding_idx": -1}), count)
    if padding >= 0:
        gradient[:, padding].zero_()
    return gradient


# The gates of GRUCell and LSTMCell on CUDA


def cell(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    for side in ("input", "hidden"):
        if (bias := arguments[f"{side}_bias"]) is not None:
            arguments[f"{side}_gates"] = arguments[f"{side}_gates"] + bias[:, None]
    return folded(operation, count, arguments | {"input_bias": None, "hidden_bias": None})


def cell_backward(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    flat = map_arguments(lambda rows: rows.flatten(0, 1), Tensor, arguments)
    made = operation.operator(**flat | {"has_bias": False})
    # The results are the gates' gradients, the state's, and one for each bias.
    gates = len(made) // 2
    gradients = [split(rows, count) for rows in made[: gates + 1]]
    return *gradients, *(
        rows.sum(1) if arguments["has_bias"] else None for rows in gradients[:gates]
    )
