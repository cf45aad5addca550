"""The operations that have a batched form.

tests/fuse/test_fusion.py compares each with the plain loop, and fails if one is left out.
A rule gets the operation, the number of models, and the arguments with a row for each model.
An operation that has none runs for each model.
"""

from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from . import attention, convolution, layers, normalization
from .members import for_each
from .tape import KernelCall, map_arguments

Rule = Callable[[KernelCall, int, dict[str, Any]], Any]


def _pointwise(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    out = arguments.pop("out", None)
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if "memory_format" in arguments:
        arguments["memory_format"] = None  # The result is laid out afterwards.
    rank = max(tensor.dim() for tensor in tensors.values())
    narrow = None
    for name, tensor in tensors.items():
        if tensor.dim() == 1 < rank and tensor.dtype is not torch.bool:
            dtype = _type_beside(tensor, list(tensors.values()))
            # The CPU's kernels scale half precision by a number that keeps its own.
            scales = name == "other" and operation.name.rstrip("_") in ("mul", "div")
            if scales and tensor.is_cpu and dtype in (torch.float16, torch.bfloat16):
                narrow, dtype = dtype, torch.float32
            tensor = tensor.to(dtype)
        arguments[name] = layers.aligned(tensor, rank)
    if out is None:
        made = operation.operator(**arguments)
        return made.to(narrow) if narrow else made
    if operation.name == "relu":
        return torch.clamp_min(arguments["self"], 0, out=out)
    variant: Any = internals.cpu_out_variant(operation.operator)
    return variant[0](**arguments, **{variant[1]: out})


def _type_beside(scalar: Tensor, operands: list[Tensor]) -> torch.dtype:
    """Return the dtype that a 0-d tensor takes beside the others. Its rows would widen them."""
    widest = reduce(torch.promote_types, [rows.dtype for rows in operands if rows.dim() > 1])
    stand_ins = torch.empty(1, dtype=widest, device="meta"), scalar.new_empty((), device="meta")
    return torch.result_type(*stand_ins)


def _dropout(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    """Run dropout or its backward, with one rate for all models or one for each."""
    names = ("grad_output", "scale") if "mask" in arguments else ("input", "p")
    rows, number = map(arguments.__getitem__, names)
    if not isinstance(number, Tensor):
        return _pointwise(operation, count, arguments)
    number = layers.spread(number, rows.dim())
    if "mask" in arguments:
        return rows * arguments["mask"] * number
    kept = torch.rand_like(rows) >= (number if arguments["train"] is not False else 0)
    scale = torch.where(number < 1, 1 / (1 - number), 0) if arguments["train"] is not False else 1
    return rows * kept * scale, kept


def _fill(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    rows, value = arguments["self"], arguments["src" if operation.name == "copy_" else "value"]
    is_tensor = isinstance(value, Tensor)
    return rows.copy_(layers.aligned(value, rows.dim())) if is_tensor else rows.fill_(value)


def _mask(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    rows, value = arguments["self"], arguments["value"]
    if not isinstance(value, Tensor):
        return _pointwise(operation, count, arguments)
    rank = max(rows.dim(), arguments["mask"].dim())
    operands = arguments["mask"], value.to(rows.dtype), rows
    filled = torch.where(*(layers.aligned(operand, rank) for operand in operands))
    return rows.copy_(filled) if operation.name.endswith("_") else filled


def _sized(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    """Run an operation that makes a tensor of a given size, with a first dimension added."""
    size = arguments["size"]
    arguments["size"] = [count, *size]
    if "stride" in arguments:
        arguments["stride"] = [torch.Size(size).numel(), *arguments["stride"]]
    if "memory_format" in arguments:
        arguments["memory_format"] = None
    return operation.operator(**arguments)


def _same_for_all(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Tensor:
    if operation.name == "lift_fresh":
        one = torch.tensor(**arguments, device="cpu")
    else:
        one = operation.operator(**arguments)
    return one.repeat(count, *[1] * one.dim())


def _mapped(operation: KernelCall, count: int, arguments: dict[str, Any]) -> Any:
    """Run the operation under ``vmap``, which has a batching rule for it."""
    tensors: list[Tensor] = []
    map_arguments(tensors.append, Tensor, arguments)
    present: list[bool] = []

    def for_one(*operands: Tensor) -> list[Tensor]:
        remaining = iter(operands)
        made = operation.operator(**map_arguments(lambda _: next(remaining), Tensor, arguments))
        results = made if isinstance(made, tuple) else [made]
        present.extend(result is not None for result in results)
        return [result for result in results if result is not None]

    rows = iter(torch.vmap(for_one)(*tensors))
    return [next(rows) if is_present else None for is_present in present]


def _table(*entries: tuple[Rule, str]) -> dict[str, Rule]:
    return {name: rule for rule, names in entries for name in names.split()}


ANYWHERE = _table(
    (_pointwise, "add add_ sub sub_ rsub mul mul_ div div_ neg pow reciprocal addcmul lerp"),
    (_pointwise, "abs sgn sqrt rsqrt exp expm1 log log1p sin cos erf floor nan_to_num"),
    (_pointwise, "eq ne lt le gt ge isnan logical_and logical_and_ logical_not logical_or_"),
    (_pointwise, "bitwise_and bitwise_or bitwise_not where clamp clamp_min maximum minimum"),
    (_pointwise, "relu relu_ threshold_backward sigmoid sigmoid_ sigmoid_backward"),
    (_pointwise, "tanh tanh_ tanh_backward gelu gelu_backward silu silu_ silu_backward"),
    (_pointwise, "elu elu_ elu_backward leaky_relu leaky_relu_ leaky_relu_backward"),
    (_pointwise, "softplus softplus_backward hardtanh hardtanh_backward mish mish_backward"),
    (_pointwise, "hardtanh_ hardswish hardswish_backward hardsigmoid hardsigmoid_backward"),
    (_pointwise, "log_sigmoid_forward log_sigmoid_backward"),
    (_pointwise, "clone _to_copy zero_ empty_like zeros_like ones_like full_like"),
    (_pointwise, "bernoulli_ normal_ uniform_ rand_like randn_like"),
    (_dropout, "native_dropout native_dropout_backward"),
    (_fill, "fill_ copy_"),
    (_mask, "masked_fill masked_fill_"),
    (_sized, "empty zeros ones full rand randn new_empty new_empty_strided new_zeros new_ones"),
    (_same_for_all, "arange scalar_tensor"),
    (layers.total, "sum mean"),
    (_mapped, "var std amax max min argmax logsumexp linalg_vector_norm cumsum"),
    (_mapped, "_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data"),
    (_mapped, "cat stack flip repeat tril triu constant_pad_nd slice_backward select_backward"),
    (_mapped, "diagonal_backward gather scatter scatter_add index index_put"),
    (_mapped, "index_select index_add"),
    (layers.along_dim, "_safe_softmax"),
    (layers.product, "mm addmm bmm baddbmm mv dot"),
    (layers.loss, "mse_loss smooth_l1_loss huber_loss"),
    (layers.loss, "binary_cross_entropy binary_cross_entropy_with_logits"),
    (layers.loss_backward, "mse_loss_backward smooth_l1_loss_backward huber_loss_backward"),
    (layers.loss_backward, "binary_cross_entropy_backward"),
    (layers.nll_loss, "nll_loss_forward"),
    (layers.nll_loss_backward, "nll_loss_backward"),
    (layers.embedding, "embedding"),
    (layers.embedding_backward, "embedding_dense_backward"),
    (normalization.batch_norm, "native_batch_norm native_batch_norm_backward"),
    (normalization.layer_norm, "native_layer_norm"),
    (normalization.layer_norm_backward, "native_layer_norm_backward"),
    (normalization.group_norm, "native_group_norm"),
    (normalization.group_norm_backward, "native_group_norm_backward"),
    (convolution.forward, "convolution"),
    (convolution.backward, "convolution_backward"),
    (layers.folded, "avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward"),
    (layers.folded, "max_pool2d_with_indices max_pool2d_with_indices_backward"),
    (layers.folded, "max_pool3d_with_indices max_pool3d_with_indices_backward"),
    (layers.folded, "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward"),
    (layers.folded, "adaptive_max_pool2d adaptive_max_pool2d_backward"),
)

ON_THE_CPU = _table(
    (_same_for_all, "lift_fresh"),
    (_mapped, "convolution convolution_backward"),
    (attention.folded, "_scaled_dot_product_flash_attention_for_cpu"),
    (attention.folded, "_scaled_dot_product_flash_attention_for_cpu_backward"),
)

ON_CUDA = _table(
    (normalization.cudnn_batch_norm, "cudnn_batch_norm"),
    (normalization.cudnn_batch_norm_backward, "cudnn_batch_norm_backward"),
    (normalization.rms_norm, "_fused_rms_norm"),
    (normalization.layer_norm_backward, "_fused_rms_norm_backward"),
    *(
        (
            attention.by_shape if kind == "efficient" else attention.folded,
            f"_scaled_dot_product_{kind}_attention{phase}",
        )
        for kind in ("efficient", "flash", "cudnn")
        for phase in ("", "_backward")
    ),
    (layers.cell, "_thnn_fused_gru_cell _thnn_fused_lstm_cell"),
    (layers.cell_backward, "_thnn_fused_gru_cell_backward _thnn_fused_lstm_cell_backward_impl"),
)


def takes_out(operation: KernelCall, device: torch.device) -> bool:
    """Tell whether the rule can fill the tensor that it finds as the argument ``out``."""
    rule, result = rule_for(operation.operator, device), operation.results[0]
    if device.type != "cpu" or len(operation.results) > 1 or result is None:
        return False
    if rule is _pointwise:
        return operation.name == "relu" or internals.cpu_out_variant(operation.operator) is not None
    return operation.name in ("mm", "addmm")


@cache
def rule_for(operator: internals.OpOverload, device: torch.device) -> Rule | None:
    """Return how the operator runs for many models, or None if it cannot."""
    name = operator.overloadpacket.__name__
    if internals.has_out_argument(operator) or name.startswith(("resize", "_cudnn_rnn")):
        return None
    table = {"cpu": ON_THE_CPU, "cuda": ON_CUDA}.get(device.type, {})
    rule = table.get(name) or ANYWHERE.get(name) if operator.namespace == "aten" else None
    return rule or (None if name == "lift_fresh" else for_each)
