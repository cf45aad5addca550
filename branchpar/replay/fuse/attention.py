"""Attention kernels for many models at once, which fold the models into the batch dimension."""

from typing import Any

import torch
from torch import Tensor

from ...core import internals
from .layers import Arguments, aligned, split
from .tape import KernelCall, map_arguments

_ALIGNMENT = 16
# The kernel for float32 has tiles of 64 x 64 scores, which a short sequence leaves nearly empty.
_MOST_SCORES = 24 * 24


def folded(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    """Run an attention kernel or its backward once for all models, with one dropout seed."""
    for name in ("attn_mask", "attn_bias"):
        if arguments.get(name) is not None:
            arguments[name] = _mask_for_all(operation, arguments[name], arguments["query"])
    flat = map_arguments(
        lambda rows: rows.flatten(0, 1) if rows.dim() > 3 else rows[0], Tensor, arguments
    )
    return [
        view and (split(rows, count) if rows.dim() > 2 else rows.expand(count, *rows.shape))
        for rows, view in zip(operation.operator(**flat), operation.results, strict=True)
    ]


def _mask_for_all(operation: KernelCall, mask: Tensor, query: Tensor) -> Tensor:
    """Expand the mask to each sample, with aligned rows if the kernel needs that."""
    mask = aligned(mask, 5)
    if "efficient" not in operation.name:
        return mask.expand(*query.shape[:2], -1, -1, -1).contiguous()
    distinct = mask[:, :, :1] if mask.stride(2) == 0 else mask
    width = distinct.shape[4]
    padded = distinct.new_zeros(*query.shape[:2], *distinct.shape[2:4], width + -width % _ALIGNMENT)
    return padded[..., :width].copy_(distinct).expand(-1, -1, mask.shape[2], -1, -1)


def by_shape(operation: KernelCall, count: int, arguments: Arguments) -> Any:
    """Run attention or its backward as matmuls on short sequences, or else through ``folded``."""
    query, key = arguments["query"], arguments["key"]
    has_mask = any(arguments.get(name) is not None for name in ("attn_mask", "attn_bias"))
    is_short = query.shape[3] * key.shape[3] <= _MOST_SCORES and query.shape[2] == key.shape[2]
    is_exact = query.dtype is torch.float32 and not internals.multiplies_in_tf32()
    if has_mask or arguments["dropout_p"] or not is_short or not is_exact:
        return folded(operation, count, arguments)
    queries, keys, values = (arguments[name].flatten(0, 2) for name in ("query", "key", "value"))
    scale = query.shape[4] ** -0.5 if arguments["scale"] is None else arguments["scale"]
    scores = torch.bmm(queries, keys.mT).mul_(scale)
    if arguments["is_causal"]:
        scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(1)
    if "backward" not in operation.name:
        return _forward(operation, scores, values, query.shape[:3])
    incoming = arguments.get("grad_out", arguments.get("grad_out_")).flatten(0, 2)  # type: ignore[union-attr]
    weights, of_weights = scores.softmax(2), torch.bmm(incoming, values.mT)
    slopes = internals.softmax_backward(of_weights, weights, 2, weights.dtype).mul_(scale)
    made = slopes.bmm(keys), slopes.mT.bmm(queries), weights.mT.bmm(incoming)
    return [rows.unflatten(0, query.shape[:3]) for rows in made]


def _forward(operation: KernelCall, scores: Tensor, values: Tensor, shape: torch.Size) -> Any:
    """Return attention's output, and the logsumexp and unused seed that its backward takes."""
    logarithms = scores.log_softmax(2)
    rest: list[Any] = [
        view and scores.new_zeros((shape[0], *view.shape), dtype=view.dtype)
        for view in operation.results[1:]
    ]
    if rest[0] is not None and rest[0].numel():
        sums = (scores[..., 0] - logarithms[..., 0]).unflatten(0, shape)
        rest[0][..., : scores.shape[1]].copy_(sums)
    return logarithms.exp_().bmm(values).unflatten(0, shape), *rest
