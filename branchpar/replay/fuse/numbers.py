"""Fuse models that differ only in some numbers, such as a dropout rate or a penalty's weight."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .tape import FusionTape, KernelCall, View

_ARITHMETIC = ("add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_")
# By operation, the argument that may differ, and the overload that takes a tensor for it.
_ARGUMENTS = {
    **dict.fromkeys(_ARITHMETIC, ("other", "Tensor")),
    "bernoulli_": ("p", "Tensor"),
    "native_dropout": ("p", "default"),
    "native_dropout_backward": ("scale", "default"),
}


def _slots(tape: FusionTape) -> Iterator[tuple[int, KernelCall, str]]:
    """Yield (position, operation, argument name) for each scalar that fused models may vary."""
    for position, operation in enumerate(tape.operations):
        name = _ARGUMENTS.get(operation.name, ("",))[0]
        first = next(iter(operation.arguments.values()), None)
        if (
            operation.operator.namespace == "aten"
            and type(operation.arguments.get(name)) in (int, float)
            and isinstance(first, View)
            and first.dtype in (torch.float32, torch.float64)
            and "rounding_mode" not in operation.arguments
        ):
            yield position, operation, name


def numbers_of(tape: FusionTape) -> tuple[float, ...]:
    return tuple(operation.arguments[name] for _, operation, name in _slots(tape))


def _with_argument(operation: KernelCall, name: str, value: Any, **more: Any) -> KernelCall:
    changed = replace(operation, arguments=operation.arguments | {name: value}, **more)
    changed.details = repr((changed.operator, changed.arguments, changed.results))
    return changed


def signature_without_numbers(tape: FusionTape) -> tuple[str, ...]:
    signature = list(tape.signature)
    for position, operation, name in _slots(tape):
        signature[position] = _with_argument(operation, name, ...).details
    return tuple(signature)


def with_numbers(
    tape: FusionTape, numbers: Sequence[Sequence[float]]
) -> tuple[FusionTape, list[Tensor]]:
    """Put the models' scalars into the tape. Those that differ become tensors, returned too."""
    operations, buffers, externals = tape.operations[:], tape.buffers[:], tape.externals[:]
    rows = []
    for (position, operation, name), values in zip(
        _slots(tape), zip(*numbers, strict=True), strict=True
    ):
        if len(set(map(repr, values))) == 1:
            operations[position] = _with_argument(operation, name, values[0])
            continue
        view = View(len(buffers), (), (), 0, next(operation.operands()).dtype)
        buffers.append(view)
        externals.append(view)
        rows.append(torch.tensor(values, dtype=view.dtype, device="cpu").to(tape.device))
        operator = getattr(operation.operator.overloadpacket, _ARGUMENTS[operation.name][1])
        operations[position] = _with_argument(operation, name, view, operator=operator)
    return replace(tape, operations=operations, buffers=buffers, externals=externals), rows
