"""A tape whose tensors are places in buffers, so that it can be run for many models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from ...core.internals import OpOverload
from ..trace.tape import Operation, Tape, last_uses

EMPTY = -1  # The buffer of a tensor without elements.


class View(NamedTuple):
    """A tensor described by its buffer on the tape and its layout, so view ops need no taping."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


@dataclass
class KernelCall(Operation):
    """One ATen operation. ``arguments`` has all of them by name, with views for tensors."""

    operator: OpOverload
    arguments: dict[str, Any]
    results: tuple[View | None, ...]  # The buffers that it creates.

    def operands(self) -> Iterator[View]:
        for value in self.arguments.values():
            values = value if isinstance(value, list) else [value]
            yield from (item for item in values if isinstance(item, View))

    def views(self) -> list[View]:
        return [*self.operands(), *filter(None, self.results)]


@dataclass
class FusionTape(Tape[KernelCall]):
    """The operations of one call. Calls with equal tapes differ only in their tensors' values.

    Attributes:
        buffers: For each buffer, the dense view that covers it.
        externals: The buffers that outlast the call, such as weights.
        outputs: The tensors that the call returns.
        gradients: For each parameter of the optimizer, its gradient if it got one.
    """

    device: torch.device
    buffers: list[View] = field(default_factory=list)
    inputs: list[View] = field(default_factory=list)
    externals: list[View] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    outputs: list[View] = field(default_factory=list)
    gradients: list[View | None] = field(default_factory=list)
    draws: bool = False

    @cached_property
    def signature(self) -> tuple[str, ...]:
        ends = self.device, self.inputs, self.externals, self.outputs, self.gradients
        return *(operation.details for operation in self.operations), repr(ends)

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """For each operation, the buffers that can be freed after it."""
        kept = [EMPTY, *(view.buffer for view in (*self.outputs, *filter(None, self.gradients)))]
        return last_uses(([view.buffer for view in op.views()] for op in self.operations), kept)

    @cached_property
    def mean_size(self) -> float:
        """The mean, over all operations, of the element count of each one's largest tensor."""
        sizes = [max((prod(v.shape) for v in op.views()), default=0) for op in self.operations]
        return sum(sizes) / max(1, len(sizes))


def map_arguments(function: Callable[[Any], Any], kind: type, arguments: dict[str, Any]) -> Any:
    """Apply the function to the arguments of one type, also inside lists."""
    mapped = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, kind):
            mapped[name] = function(value)
        elif isinstance(value, list):
            mapped[name] = [function(item) if isinstance(item, kind) else item for item in value]
    return mapped
