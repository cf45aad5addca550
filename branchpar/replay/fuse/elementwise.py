"""Merge a tape's elementwise operations into generated CUDA kernels.

An operation whose result only one other reads is computed inside that one's kernel. So is the bias
of a linear layer. Each such kernel saves a launch, and a pass over memory.
"""

from collections import Counter
from collections.abc import Callable
from ctypes import c_uint64
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from string import Template
from typing import Any

import torch
from torch import Tensor

from ...codegen import text
from ...codegen.formulas import ARITHMETIC
from ...codegen.nvrtc import CudaKernel, kernel_from
from ...codegen.scalars import Scalar, ScalarGraph, needed_for
from ...core.dispatch.ops import OWN_NAMESPACE
from ...core.reasons import first_line
from ...core.switches import is_on, logger
from .tape import EMPTY, FusionTape, KernelCall, View, map_arguments

_THREADS, _EACH = 256, 4
_MOST_ROWS, _MOST_ELEMENTS, _MOST_OPERATIONS = 65_535, 2**30, 16
_MEAN = 1
# One reads matrices rather than elements, and the other only a shape.
_UNMERGED_READERS = "addmm", "ones_like"
_NAMES = frozenset(ARITHMETIC) - {"digamma"}

_SOURCE = Template("""$constants
struct Rows { $type *data; long long stride; };
struct Table { Rows rows[$count]; };

extern "C" __global__ void elementwise(const Table table) {
  #pragma unroll
  for (int n = 0; n < $each; ++n) {
    const unsigned i = (blockIdx.x * $each + n) * $threads + threadIdx.x;
    if (i >= $size) return;
    #define AT(k, offset) table.rows[k].data[blockIdx.y * table.rows[k].stride + (offset)]
    $body
  }
}
""")


@dataclass
class MergedCall(KernelCall):
    """A call of a generated kernel. Its argument ``operands`` lists the tensors that it reads."""

    source: str = ""


@dataclass
class _Tree:
    """Elementwise work that has not been put on the tape yet.

    Attributes:
        compute: Given a way to read an operand's element, returns that of the result.
        plain: The operations that do the same work one by one.
        before: A product that has to run ahead of the kernel.
    """

    compute: Callable[[Callable[[View], Scalar]], Scalar]
    plain: list[KernelCall]
    before: list[KernelCall]


def with_merged_kernels(tape: FusionTape, count: int) -> FusionTape:
    """Return the merged tape, or the tape as it is where its kernels cannot run."""
    is_possible = tape.device.type == "cuda" and not torch.version.hip and count <= _MOST_ROWS
    if not is_possible or not is_on("elementwise"):
        return tape
    merged = merge(tape)
    sources = [op.source for op in merged.operations if isinstance(op, MergedCall)]
    return (
        merged if all(_number_of(source, tape.device) is not None for source in sources) else tape
    )


def merge(tape: FusionTape) -> FusionTape:
    """Return the tape with a ``MergedCall`` for each tree of elementwise operations."""
    readers = Counter(view.buffer for op in tape.operations for view in set(op.operands()))
    readers.update(2 * [view.buffer for view in (*tape.outputs, *tape.gradients) if view])
    waiting: dict[int, _Tree] = {}
    operations: list[KernelCall] = []
    for operation in tape.operations:
        tree = _tree_of(operation, tape)
        for view in dict.fromkeys(operation.operands()):
            if (inner := waiting.pop(view.buffer, None)) is None:
                continue
            is_whole = view == tape.buffers[view.buffer]
            if (
                tree
                and operation.name not in _UNMERGED_READERS
                and is_whole
                and len(tree.plain + inner.plain) <= _MOST_OPERATIONS
            ):
                tree = _around(tree, view, inner)
            else:
                operations += _calls_for(inner)
        if tree is None:
            operations.append(operation)
        elif readers[(result := _result_of(operation)).buffer] == 1:
            waiting[result.buffer] = tree
        else:
            operations += _calls_for(tree)
    assert not waiting
    return replace(tape, operations=operations)


def _result_of(operation: KernelCall) -> View:
    assert operation.results[0] is not None
    return operation.results[0]


def _tree_of(operation: KernelCall, tape: FusionTape) -> _Tree | None:
    """Return the operation as a tree, if a kernel can compute it.

    Nothing may write to what it reads or gives, since it may run later than it was taped.
    """
    if operation.operator.namespace != "aten" or len(operation.results) != 1:
        return None
    result, views, arguments = operation.results[0], operation.views(), operation.arguments
    if result is None or result.dtype not in (torch.float32, torch.float64):
        return None
    is_odd = (
        v.dtype != result.dtype or v.buffer == EMPTY or v.buffer in tape.written for v in views
    )
    if any(is_odd) or max(prod(tape.buffers[v.buffer].shape) for v in views) > _MOST_ELEMENTS:
        return None
    name, before = operation.name, []
    formula: Any = ARITHMETIC.get(name) if name in _NAMES else None
    if name == "ones_like":
        return _Tree(lambda read: read(result._replace(buffer=EMPTY)), [operation], [])
    if name == "mse_loss_backward":
        scale = 2 / prod(result.shape) if arguments["reduction"] == _MEAN else 2
        formula = lambda gradient, x, target, _: scale * (x - target) * gradient  # noqa: E731
    elif name == "mm" and arguments["self"].shape[1] == 1:
        formula = ARITHMETIC["mul"]  # An outer product broadcasts like any other.
    elif name == "addmm" and arguments["beta"] == arguments["alpha"] == 1:
        factors = {"self": arguments["mat1"], "mat2": arguments["mat2"]}
        before = [
            replace(operation, name="mm", operator=torch.ops.aten.mm.default, arguments=factors)
        ]
        formula, arguments = ARITHMETIC["add"], {"product": result, "bias": arguments["self"]}

    def compute(read: Callable[[View], Scalar]) -> Scalar:
        return formula(*map_arguments(read, View, arguments).values())

    try:
        graph = ScalarGraph()
        compute(lambda view: graph.input(view, view.dtype))
    except (AttributeError, TypeError, NotImplementedError):  # No formula takes these arguments.
        return None
    return _Tree(compute, [operation], before)


def _around(outer: _Tree, view: View, inner: _Tree) -> _Tree:
    def compute(read: Callable[[View], Scalar]) -> Scalar:
        return outer.compute(
            lambda operand: inner.compute(read) if operand == view else read(operand)
        )

    return _Tree(compute, inner.plain + outer.plain, inner.before + outer.before)


def _calls_for(tree: _Tree) -> list[KernelCall]:
    if len(tree.plain) == 1:
        return tree.plain
    graph, last = ScalarGraph(), tree.plain[-1]
    result = _result_of(last)

    def read(view: View) -> Scalar:
        is_one = view.buffer == EMPTY
        return graph.constant(1, view.dtype) if is_one else graph.input(view, view.dtype)

    value = tree.compute(read)
    operands, lines = [], []
    for scalar in needed_for([value]):
        if scalar.op == "input":
            operands.append(scalar.detail)
            lines.append(
                text.statement(scalar, f"AT({len(operands)}, {_offset(scalar.detail, result)})")
            )
        elif scalar.op != "constant":
            lines.append(text.statement(scalar, text.expression(scalar)))
    source = _SOURCE.substitute(
        constants=text.CUDA_CONSTANTS,
        type=text.TYPES[result.dtype],
        count=len(operands) + 1,
        each=_EACH,
        threads=_THREADS,
        size=prod(result.shape),
        body="\n    ".join([*lines, f"AT(0, i) = {text.name_of(value)};"]),
    )
    arguments = {"operands": operands}
    return [
        *tree.before,
        MergedCall("elementwise", source, _operator, arguments, (result,), source),
    ]


def _offset(view: View, result: View) -> str:
    """Return where an operand has the element for the one at ``i`` in the result's memory."""
    axes = list(zip(*map(reversed, (view.shape, view.stride, result.stride)), strict=False))
    if view.shape == result.shape and all(size == 1 or a == b for size, a, b in axes):
        return "i"
    terms = [
        f"i / {step}u % {size}u * {stride}u" for size, stride, step in axes if size > 1 and stride
    ]
    return " + ".join(terms) or "0"


_kernels: list[CudaKernel] = []


@cache
def _number_of(source: str, device: torch.device) -> int | None:
    try:
        _kernels.append(kernel := kernel_from(source, "elementwise", device))
    except (OSError, RuntimeError) as error:  # The compiler is missing, or older than this GPU.
        logger.debug("elementwise operations get no kernel: %s", first_line(error))
        return None
    return _kernels.index(kernel)


def run(device: torch.device, operation: Any, count: int, arguments: dict[str, Any]) -> Tensor:
    """Launch a ``MergedCall`` for all models, and return its result."""
    view = _result_of(operation)
    form = (count, *view.shape), (prod(view.shape), *view.stride)
    result = torch.empty_strided(*form, dtype=view.dtype, device=device)
    _operator(_number_of(operation.source, device), result, arguments["operands"])
    return result


def _launch(number: int, result: Tensor, operands: list[Tensor]) -> None:
    words = [word for rows in (result, *operands) for word in (rows.data_ptr(), rows.stride(0))]
    blocks = -(-result.stride(0) // (_THREADS * _EACH))
    _kernels[number].launch((blocks, len(result)), _THREADS, (c_uint64 * len(words))(*words))


# As an operator of torch, the launch tells a capture what it reads and writes.
_library = torch.library.Library(OWN_NAMESPACE, "FRAGMENT")
_library.define("elementwise(int kernel, Tensor(a!) result, Tensor[] operands) -> ()")
_library.impl("elementwise", _launch, "CUDA")
_operator = getattr(torch.ops, OWN_NAMESPACE).elementwise.default
