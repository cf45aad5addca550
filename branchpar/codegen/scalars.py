"""Expressions on single numbers. Equal ones are one object, so each is computed once."""

import ctypes
import math
import operator
from collections.abc import Hashable, Iterable
from functools import partialmethod
from typing import Any

import torch

BOOL, INT = torch.bool, torch.int64
_COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
_ON_INTEGERS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Scalar:
    """One value of a kernel. Its operands have its dtype, except in comparisons and casts.

    Attributes:
        op: A C operator or function, or ``constant``, ``input``, ``cast`` or ``where``.
        detail: A constant's value, or whatever tells one input from another.
        number: Its place among the graph's values, which follows those of its operands.
    """

    __slots__ = ("detail", "dtype", "graph", "number", "op", "operands")

    def __init__(
        self,
        graph: "Graph",
        op: str,
        operands: tuple["Scalar", ...],
        dtype: torch.dtype,
        detail: Any,
    ) -> None:
        self.graph, self.op, self.operands = graph, op, operands
        self.dtype, self.detail, self.number = dtype, detail, len(graph.values)

    def __bool__(self) -> bool:
        raise TypeError("the value of a scalar is not known until its kernel runs")

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.detail == value

    def like(self, value: "Scalar | float") -> "Scalar":
        """Return a number or another scalar in this one's dtype."""
        if isinstance(value, Scalar):
            return value.to(self.dtype)
        return self.graph.constant(value, self.dtype)

    def to(self, dtype: torch.dtype) -> "Scalar":
        if dtype is self.dtype:
            return self
        if self is self.graph.zero(self.dtype):
            return self.graph.zero(dtype)
        if self.op == "constant" and (dtype is not INT or math.isfinite(self.detail)):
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
    """Only what is exact: an ordinary 0 times infinity is still NaN."""
    zero = left.graph.zero(left.dtype)
    if left.op == right.op == "constant":
        if op in _COMPARISONS:
            return left.graph.constant(_COMPARISONS[op](left.detail, right.detail), BOOL)
        if op in _ON_INTEGERS and left.dtype is INT and zero is not left and zero is not right:
            return left.like(_ON_INTEGERS[op](left.detail, right.detail))
    for one, other in ((left, right), (right, left)):
        if (op == "*" and one is zero) or (op in "&|" and one.is_constant(op == "|")):
            return one if op == "*" or one.dtype is BOOL else None
        is_neutral = one.is_constant(op in "*&") and (op in "*+" or one.dtype is BOOL)
        if op in ("*", "+", "&", "|") and is_neutral:
            return other
    if (op == "/" and (left is zero or right.is_constant(1))) or (
        op == "-" and right.is_constant(0)
    ):
        return left
    return -right if op == "-" and left is zero else None


def where(condition: Scalar, chosen: Scalar | float, other: Scalar | float) -> Scalar:
    """One of the two has to be a scalar, and gives the dtype."""
    model: Any = chosen if isinstance(chosen, Scalar) else other
    first, second = model.like(chosen), model.like(other)
    if condition.op == "constant" or first is second:
        return first if first is second or condition.detail else second
    return condition.graph.add("where", (condition, first, second), first.dtype)


class Graph:
    """The values of one kernel."""

    def __init__(self) -> None:
        self.values: list[Scalar] = []
        self._known: dict[Hashable, Scalar] = {}

    def add(
        self,
        op: str,
        operands: tuple[Scalar, ...],
        dtype: torch.dtype,
        detail: Any = None,
        key: Hashable = None,
    ) -> Scalar:
        key = op, operands, dtype, key or detail
        if (found := self._known.get(key)) is None:
            found = self._known[key] = Scalar(self, op, operands, dtype, detail)
            self.values.append(found)
        return found

    def input(self, name: Hashable, dtype: torch.dtype) -> Scalar:
        return self.add("input", (), dtype, name)

    def constant(self, value: float, dtype: torch.dtype) -> Scalar:
        value = (
            float(value)
            if dtype.is_floating_point
            else int(bool(value) if dtype is BOOL else value)
        )
        if dtype is torch.float32:
            value = _to_float32(value)
        return self.add("constant", (), dtype, value, repr(value))  # As text, NaN equals itself.

    def zero(self, dtype: torch.dtype) -> Scalar:
        """Return the derivative of what does not depend on an unknown. Any product with it is 0."""
        return self.add("constant", (), dtype, 0, "zero")


def _to_float32(value: float) -> float:
    return ctypes.c_float(value).value


def needed_for(results: Iterable[Scalar]) -> list[Scalar]:
    """Return the results and all that they are computed from, operands first."""
    found, pending = set(), list(results)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.operands
    return sorted(found, key=operator.attrgetter("number"))
