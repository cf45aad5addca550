"""A graph of scalar expressions for kernels. Equal expressions are merged, and computed once."""

import ctypes
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from functools import partialmethod
from typing import Any

import torch

BOOL, INT, INDEX = torch.bool, torch.int64, torch.int32
REDUCTIONS = "sum", "prod", "amax", "amin"
_NO_LOOPS: frozenset["Scalar"] = frozenset()
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Scalar:
    """A node of a kernel's expression graph. Operands share its dtype, except to compare or cast.

    Attributes:
        op: A C operator or function, ``constant``, ``input``, ``cast``, ``where``, or one that a
            method of ``ScalarGraph`` makes.
        detail: A constant's value, or whatever tells one input from another.
        loops: The loop variables that it depends on.
        number: Its index in the graph, which is higher than those of its operands.
    """

    __slots__ = ("detail", "dtype", "graph", "loops", "number", "op", "operands")

    def __init__(
        self,
        graph: "ScalarGraph",
        op: str,
        operands: tuple["Scalar", ...],
        dtype: torch.dtype,
        detail: Any,
    ) -> None:
        self.graph, self.op, self.operands = graph, op, operands
        self.dtype, self.detail, self.number = dtype, detail, len(graph.values)
        self.loops = _NO_LOOPS
        for operand in operands:
            if not operand.loops <= self.loops:
                self.loops = self.loops | operand.loops if self.loops else operand.loops

    def __bool__(self) -> bool:
        raise TypeError("the value of a scalar is not known until its kernel runs")

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.detail == value

    def like(self, value: "Scalar | float") -> "Scalar":
        """Convert a number or another scalar to a ``Scalar`` of this scalar's dtype."""
        if isinstance(value, Scalar):
            return value.to(self.dtype)
        return self.graph.constant(value, self.dtype)

    def to(self, dtype: torch.dtype) -> "Scalar":
        if dtype is self.dtype:
            return self
        if self is self.graph.zero(self.dtype):
            return self.graph.zero(dtype)
        if self.op == "constant" and (dtype not in (INT, INDEX) or math.isfinite(self.detail)):
            return self.graph.constant(self.detail, dtype)
        return self.graph.add("cast", (self,), dtype)

    def call(self, function: str, *others: "Scalar | float") -> "Scalar":
        return self.graph.add(function, (self, *map(self.like, others)), self.dtype)

    def _apply(self, op: str, other: "Scalar | float", *, is_swapped: bool = False) -> "Scalar":
        left, right = (self.like(other), self) if is_swapped else (self, self.like(other))
        simpler = _simplified(op, left, right)
        if simpler is not None:
            return simpler
        if op in ("+", "*", "&", "|", "==", "!=") and right.number < left.number:
            left, right = right, left
        return self.graph.add(op, (left, right), BOOL if op in _COMPARISONS else self.dtype)

    __add__ = __radd__ = partialmethod(_apply, "+")
    __mul__ = __rmul__ = partialmethod(_apply, "*")
    __sub__, __rsub__ = partialmethod(_apply, "-"), partialmethod(_apply, "-", is_swapped=True)
    __truediv__ = partialmethod(_apply, "/")
    __rtruediv__ = partialmethod(_apply, "/", is_swapped=True)
    __mod__ = partialmethod(_apply, "%")
    __and__, __or__ = partialmethod(_apply, "&"), partialmethod(_apply, "|")
    __lt__, __gt__ = partialmethod(_apply, "<"), partialmethod(_apply, "<", is_swapped=True)
    __le__, __ge__ = partialmethod(_apply, "<="), partialmethod(_apply, "<=", is_swapped=True)
    eq, ne = partialmethod(_apply, "=="), partialmethod(_apply, "!=")

    def __neg__(self) -> "Scalar":
        if self.op == "neg":
            return self.operands[0]
        if self is self.graph.zero(self.dtype):
            return self
        return self.like(-self.detail) if self.op == "constant" else self.call("neg")

    def __invert__(self) -> "Scalar":
        if self.op == "!":
            return self.operands[0]
        return self.like(not self.detail) if self.op == "constant" else self.call("!")

    def isnan(self) -> "Scalar":
        return self.ne(self) if self.dtype.is_floating_point else self.graph.constant(0, BOOL)


def _simplified(op: str, left: Scalar, right: Scalar) -> Scalar | None:
    """Return a simpler scalar that is exactly ``left op right``, or None.

    An ordinary 0 times infinity is still NaN, and -0.0 + 0.0 is 0.0.
    """
    zero = left.graph.zero(left.dtype)
    if left.op == right.op == "constant":
        if op in _COMPARISONS:
            return left.graph.constant(_COMPARISONS[op](left.detail, right.detail), BOOL)
        # Python's doubles have enough digits for a result that is then rounded to float32.
        if op in _FOLDED and left.dtype is not BOOL and zero not in (left, right):
            return left.like(_FOLDED[op](left.detail, right.detail))
    for one, other in ((left, right), (right, left)):
        if (op == "*" and one is zero) or (op in "&|" and one.is_constant(op == "|")):
            return one if op == "*" or one.dtype is BOOL else None
        is_neutral = one.is_constant(op in "*&") and (op in "*+" or one.dtype is BOOL)
        if op in ("*", "&", "|") and is_neutral:
            return other
        if op == "+" and is_neutral and (one is zero or not _is_positive_zero(one)):
            return other
    if op == "/" and (left is zero or right.is_constant(1)):
        return left
    if op == "-" and right.is_constant(0) and math.copysign(1, right.detail) > 0:
        return left
    return -right if op == "-" and left is zero else None


def _is_positive_zero(value: Scalar) -> bool:
    return value.dtype.is_floating_point and math.copysign(1, value.detail) > 0


def where(condition: Scalar, chosen: Scalar | float, other: Scalar | float) -> Scalar:
    """Return ``condition ? chosen : other``. One of them must be a scalar, and gives the dtype."""
    model: Any = chosen if isinstance(chosen, Scalar) else other
    first, second = model.like(chosen), model.like(other)
    if condition.op == "constant" or first is second:
        return first if first is second or condition.detail else second
    return condition.graph.add("where", (condition, first, second), first.dtype)


class ScalarGraph:
    """Builds the scalar expressions of one kernel, and returns the same node for equal ones."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Scalar] = {}

    def add(
        self,
        op: str,
        operands: tuple[Scalar, ...],
        dtype: torch.dtype,
        detail: Any = None,
        key: Hashable = None,
    ) -> Scalar:
        key = op, operands, dtype, key or detail
        if (value := self.values.get(key)) is None:
            value = self.values[key] = Scalar(self, op, operands, dtype, detail)
        return value

    def input(self, name: Hashable, dtype: torch.dtype) -> Scalar:
        return self.add("input", (), dtype, name)

    def constant(self, value: float, dtype: torch.dtype) -> Scalar:
        value = bool(value) if dtype is BOOL else value
        value = float(value) if dtype.is_floating_point else int(value)
        if dtype is torch.float32:
            value = ctypes.c_float(value).value
        return self.add("constant", (), dtype, value, repr(value))  # As text, NaN equals itself.

    def zero(self, dtype: torch.dtype) -> Scalar:
        """Return the symbolic zero of derivatives. Any product with it is 0, even with NaN."""
        return self.add("constant", (), dtype, 0, "zero")

    def loop(self, length: int, level: int) -> Scalar:
        """Return the index variable of a loop. Nested loops must have different levels."""
        variable = self.add("loop", (), INDEX, (length, level))
        variable.loops = frozenset([variable])
        return variable

    def load(self, memory: int, offset: Scalar, dtype: torch.dtype) -> Scalar:
        return self.add("load", (offset,), dtype, memory)

    def reduce(self, op: str, value: Scalar, loop: Scalar) -> Scalar:
        if op == "sum" and value is self.zero(value.dtype):
            return value
        total = self.add(op, (value, loop), value.dtype)
        total.loops = value.loops - {loop}
        if len(total.loops) > 1:
            raise NotImplementedError
        return total

    def at(self, value: Scalar, loop: Scalar, position: Scalar, op: str | None = None) -> Scalar:
        """Return ``value`` at iteration ``position``, or with ``op`` its cumulative reduction."""
        if value is self.zero(value.dtype):
            return value
        if not value.loops <= {loop}:
            raise NotImplementedError
        array = self.add("array", (value, loop), value.dtype, op)
        array.loops = _NO_LOOPS
        return self.add("pick", (array, position), value.dtype)

    def function(self, value: Scalar, row: Scalar, column: Scalar) -> Scalar:
        """Wrap a matrix element as a C++ lambda of row and column, for a factorisation to call."""
        function = self.add("function", (value, row, column), value.dtype)
        function.loops = _NO_LOOPS
        return function

    def look_up(self, numbers: Sequence[float], position: Scalar, dtype: torch.dtype) -> Scalar:
        table = self.add("constants", (), dtype, numbers, repr(numbers))
        return self.add("pick", (table, position), dtype)

    def pick(self, values: Sequence[Scalar], position: Scalar) -> Scalar:
        """Return ``values[position]``. The position has to be in range."""
        if position.op == "constant":
            return values[position.detail]
        if len(set(values)) > 3 and not any(value.loops for value in values):
            table = self.add("table", tuple(values), values[0].dtype)
            return self.add("pick", (table, position), table.dtype)
        picked = values[0]
        for index, value in enumerate(values[1:], 1):
            picked = where(position.eq(index), value, picked)
        return picked


def needed_for(results: Iterable[Scalar]) -> list[Scalar]:
    """Return the results and all scalars that they depend on, in topological order."""
    needed, pending = set(), list(results)
    while pending:
        if (value := pending.pop()) not in needed:
            needed.add(value)
            pending += value.operands
    return sorted(needed, key=operator.attrgetter("number"))
