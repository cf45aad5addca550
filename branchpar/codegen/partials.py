"""Derive expressions for all partial derivatives from that of one directional derivative.

That expression is linear in its direction. Inside a loop it is transposed, as in reverse mode, so
that an iteration costs about as much for all unknowns as for one. Outside loops, and wherever
iterations are combined, the partial derivatives are propagated in forward mode.
"""

from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush

from .scalars import Scalar, needed_for, where

Slopes = dict[int, Scalar]  # By the number of an unknown. Any other is 0.
_Factor = Callable[[Scalar], Scalar]
# In reverse mode, a ``where`` would multiply 0 by the NaN of the side that was not chosen.
_FORWARD = "where", "sum", "pick"


class Partials:
    """Splits a directional derivative along ``direction`` into a partial for each unknown."""

    def __init__(self, direction: Sequence[Scalar]) -> None:
        self._slopes = {part: {number: part.like(1)} for number, part in enumerate(direction)}
        self._linear, self._seen = set(direction), set(direction)

    def __call__(self, value: Scalar) -> Slopes:
        for part in () if value in self._seen else needed_for([value]):
            if part not in self._seen and not self._linear.isdisjoint(part.operands):
                self._linear.add(part)
                if part.op in _FORWARD or not (part.loops or part.op in ("table", "array")):
                    self._slopes[part] = self._forward(part)
            self._seen.add(part)
        return self._of(value)

    def _of(self, value: Scalar) -> Slopes:
        if value not in self._slopes:
            self._slopes[value] = self._reverse(value) if value in self._linear else {}
        return self._slopes[value]

    def _reverse(self, value: Scalar) -> Slopes:
        slopes: Slopes = {}
        adjoints, pending = {value: value.like(1)}, [(-value.number, value)]
        while pending:
            part = heappop(pending)[1]
            if part.op in _FORWARD or not part.loops:
                for number, slope in self._slopes[part].items():
                    _add(slopes, number, adjoints[part] * slope)
                continue
            for operand, factor in self._factors(part):
                if operand not in adjoints:
                    heappush(pending, (-operand.number, operand))
                _add(adjoints, operand, factor(adjoints[part]).to(operand.dtype))
        return {number: slope.to(value.dtype) for number, slope in slopes.items()}

    def _forward(self, value: Scalar) -> Slopes:
        graph, (first, *others) = value.graph, value.operands
        if value.op == "where":
            return self._joined(others, lambda *sides: where(first, *sides))
        if value.op == "sum":
            return self._joined([first], lambda slope: graph.reduce("sum", slope, *others))
        if value.op == "pick" and first.op == "table":
            return self._joined(first.operands, lambda *slopes: graph.pick(slopes, *others))
        if value.op == "pick" and first.op == "array" and first.detail in (None, "sum"):
            (element, loop), (position,) = first.operands, others
            return self._joined([element], lambda s: graph.at(s, loop, position, first.detail))
        slopes: Slopes = {}
        for operand, factor in self._factors(value):
            for number, slope in self._of(operand).items():
                _add(slopes, number, factor(slope).to(value.dtype))
        return slopes

    def _joined(self, operands: Sequence[Scalar], join: Callable[..., Scalar]) -> Slopes:
        by_operand, zero = list(map(self._of, operands)), operands[0].graph.zero(operands[0].dtype)
        numbers = sorted(set().union(*by_operand))
        return {n: join(*(slopes.get(n, zero) for slopes in by_operand)) for n in numbers}

    def _factors(self, value: Scalar) -> Iterator[tuple[Scalar, _Factor]]:
        """Yield each operand that depends on the direction, with the linear map applied to it."""
        op, operands = value.op, value.operands
        for place, operand in enumerate(operands):
            if operand not in self._linear:
                continue
            if op in ("+", "cast") or (op, place) in (("-", 0), ("fma", 2)):
                yield operand, lambda x: x
            elif op in ("neg", "-"):
                yield operand, Scalar.__neg__
            elif op in ("*", "fma") and operands[1 - place] not in self._linear:
                yield operand, operands[1 - place].__mul__
            elif (op, place) == ("/", 0):
                yield operand, operands[1].__rtruediv__
            else:
                raise NotImplementedError


def _add(sums: dict, key: object, term: Scalar) -> None:  # type: ignore[type-arg]
    sums[key] = sums[key] + term if key in sums else term
