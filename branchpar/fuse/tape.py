"""The operations of one model's call, as data that can be compared and run for many models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch

from ..internals import OpOverload

EMPTY = -1  # The buffer of a tensor without elements.


class View(NamedTuple):
    """A tensor, as a place in one of the tape's buffers. So views need no operations."""

    buffer: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Operation(NamedTuple):
    """One kernel. ``arguments`` has them all by name, with views in place of tensors."""

    operator: OpOverload
    arguments: dict[str, Any]
    results: tuple[View | None, ...]  # The buffers that it creates.
    line: str

    @property
    def name(self) -> str:
        return self.operator.overloadpacket.__name__

    def operands(self) -> Iterator[View]:
        for value in self.arguments.values():
            values = value if isinstance(value, list) else [value]
            yield from (item for item in values if isinstance(item, View))

    def views(self) -> list[View]:
        return [*self.operands(), *filter(None, self.results)]


@dataclass
class Tape:
    """Models with equal tapes differ only in the values of their inputs and externals.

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
    operations: list[Operation] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)
    gradients: list[View | None] = field(default_factory=list)
    draws: bool = False

    @cached_property
    def signature(self) -> tuple[str, ...]:
        # As text, NaN equals itself, and 1 differs from 1.0.
        ends = self.device, self.inputs, self.externals, self.outputs, self.gradients
        return *(repr(operation[:3]) for operation in self.operations), repr(ends)

    def difference_from(self, earlier: "Tape") -> str:
        """Name the first place where this call departs from an earlier one."""
        for index in range(max(len(self.operations), len(earlier.operations))):
            if self.signature[index] != earlier.signature[index]:
                now, before = (tape._name_at(index) for tape in (self, earlier))
                if now == before:
                    return f"{now} got other arguments than before"
                return f"it ran {now} where it used to run {before}"
        return "it uses or returns other tensors than before"

    def _name_at(self, index: int) -> str:
        found = self.operations[index : index + 1]
        return f"{found[0].name}{found[0].line}" if found else "nothing"

    @cached_property
    def last_uses(self) -> list[list[int]]:
        """For each operation, the buffers that nothing needs after it."""
        last = {view.buffer: i for i, op in enumerate(self.operations) for view in op.views()}
        for kept in (*self.outputs, *filter(None, self.gradients)):
            last.pop(kept.buffer, None)
        uses: list[list[int]] = [[] for _ in self.operations]
        for buffer, index in last.items():
            uses[index] += [buffer] if buffer != EMPTY else []
        return uses

    @cached_property
    def mean_size(self) -> float:
        """The elements of an operation's largest tensor, on average."""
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


def memory_order(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] != 1, -stride[dim]))


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Tell whether the elements fill one stretch of memory, in whatever order."""
    expected = 1
    for dim in reversed(memory_order(shape, stride)):
        if shape[dim] > 1 and stride[dim] != expected:
            return False
        expected *= shape[dim]
    return True
