"""Schedule scalar expressions into the loops that they depend on, and write them as C++.

A sum over a loop is known only after that loop, so loops come in *stages*, and all sums of one
stage and length share a loop. What a later stage needs again is kept in an array, unless it is
cheap to compute twice. The macros are those of ``targets``.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from . import text
from .scalars import REDUCTIONS, Scalar, needed_for
from .text import TYPES, name_of

_FREE = "constant", "loop", "load", "pick"
_NESTING = (*REDUCTIONS, "function")  # Their operands after the first are inner loop variables.
# These take functions, and fill an array. ``detail`` has its length, and their template's sizes.
_FACTORISATIONS = "householder", "substitute"
_ALIGNMENT = 16
_CHEAP, _MOST_CHEAP = ("where", "cast", "*", "+", "-", "neg", "<", "<=", "==", "!="), 2


class Store(NamedTuple):
    memory: int
    offset: Scalar
    value: Scalar


@dataclass
class _Loop:
    """A generated loop, with its reductions (``totals``) and what it saves in arrays (``kept``)."""

    variable: Scalar
    totals: list[Scalar] = field(default_factory=list)
    kept: list[Scalar] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    body: list[Scalar] = field(default_factory=list)
    fetched: list[Scalar] = field(default_factory=list)
    outside: list[Scalar] = field(default_factory=list)


class CodeBlock:
    """Generates the C++ for a list of stores to memory, with their values scheduled into loops.

    The code does all its reads of memory before any write.

    Attributes:
        counts: How often each operation appears in the code, not counting iterations.
        work: How many values the code computes, over all iterations.
        longest: The most iterations of any loop.
        arrays: The length and type of each temporary array.
        is_serial: Whether an iteration of a loop needs the values of other iterations.
    """

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = [store for store in stores if not _is_held(store, store.value)]
        values = needed_for(part for store in self._stores for part in store[1:])
        self._stages: dict[Scalar, int] = {}
        self._costs: dict[Scalar, int] = {}
        self._loops: dict[tuple[int, Scalar], _Loop] = {}
        self.is_serial = False
        for value in values:
            self._schedule(value)
        last = 1 + max(self._stages.values(), default=0)
        for store in self._stores:
            for variable in store.offset.loops:
                self._loop(last, variable).stores.append(store)
        self._order = [self._loops[key] for key in sorted(self._loops, key=lambda key: key[0])]
        self._slots: dict[Scalar, int] = {}
        self.arrays: list[tuple[int, torch.dtype]] = []
        self._fill_loops()
        for value in (value for value in values if value.op in _FACTORISATIONS):
            self._slots[value] = len(self.arrays)
            self.arrays.append((value.detail[0], value.dtype))
        self.counts = Counter(value.op for value in values if value.op != "constant")
        self.work = sum(map(_turns, values))
        self.longest = max((loop.variable.detail[0] for loop in self._order), default=1)

    def _loop(self, stage: int, variable: Scalar) -> _Loop:
        return self._loops.setdefault((stage, variable), _Loop(variable))

    def _schedule(self, value: Scalar) -> None:
        """Assign a value its stage, and add it to the loop that reduces it or saves it."""
        stage = max(map(self._stages.__getitem__, value.operands), default=0)
        cost = sum(self._costs[operand] for operand in value.operands if operand.loops)
        is_cheap = value.op in _FREE or (value.op in _CHEAP and not value.dtype.is_floating_point)
        self._costs[value] = cost + (0 if is_cheap else 1 if value.op in _CHEAP else 100)
        if value.op == "array":
            self.is_serial = True
            self._loop(stage, value.operands[1]).kept.append(value)
            stage += 1
        elif value.op in REDUCTIONS and not value.loops:
            self._loop(stage, value.operands[1]).totals.append(value)
            stage += 1
        elif value.op in _NESTING:
            for fetched in self._fetched(value):  # An earlier loop has to leave it in an array.
                self.is_serial = True
                self._loop(self._stages[fetched], *fetched.loops).kept.append(fetched)
                stage = max(stage, self._stages[fetched] + 1)
        self._stages[value] = stage

    def _nested(self, nesting: Scalar) -> tuple[list[Scalar], list[Scalar]]:
        """Return the values that an inner loop or function computes, and its outside operands."""
        result, *variables = nesting.operands

        def is_inside(value: Scalar) -> bool:
            is_new = len(value.loops) > 1 or not self._costs[value]
            return is_new and not value.loops.isdisjoint(variables)

        inside, outside, pending = set(), set(), [result]
        while pending:
            if not is_inside(value := pending.pop()):
                outside.add(value)
            elif value not in inside:
                inside.add(value)
                pending += value.operands
        return _in_order(inside), _in_order(outside)

    def _fetched(self, nesting: Scalar) -> list[Scalar]:
        variables = nesting.operands[1:]
        return [value for value in self._nested(nesting)[1] if value.loops.intersection(variables)]

    def _operands(self, value: Scalar) -> Sequence[Scalar]:
        if value.op in _NESTING:
            return _in_order({*self._nested(value)[1]}.difference(self._fetched(value)))
        return value.operands

    def _fill_loops(self) -> None:
        """Collect each loop's body, then allocate arrays for the values that later loops read."""
        homes: dict[Scalar, _Loop] = {}
        last_use: dict[Scalar, int] = {}
        for index, loop in enumerate(self._order):
            pending = [kept.operands[0] if kept.op == "array" else kept for kept in loop.kept]
            pending += [total.operands[0] for total in loop.totals]
            pending += [part for store in loop.stores for part in _parts(store)]
            last_use.update(dict.fromkeys(loop.kept, len(self._order)))
            seen: set[Scalar] = set()
            while pending:
                if (value := pending.pop()) in seen:
                    continue
                seen.add(value)
                if not value.loops:
                    loop.outside.append(value)
                elif value in homes and self._costs[value] > _MOST_CHEAP:
                    homes[value].kept.append(value)
                    last_use[value] = max(index, last_use.get(value, 0))
                    loop.fetched.append(value)
                else:
                    homes[value] = loop
                    loop.body.append(value)
                    pending += self._operands(value)
        free: dict[tuple[int, torch.dtype], list[int]] = defaultdict(list)
        for index, loop in enumerate(self._order):
            # An iteration reads its elements before it writes any.
            for value in loop.fetched:
                if last_use[value] == index:
                    free[self.arrays[self._slots[value]]].append(self._slots[value])
            loop.kept = _in_order(set(loop.kept))
            for value in loop.kept:
                form = loop.variable.detail[0], value.dtype
                self._slots[value] = free[form].pop() if free[form] else len(self.arrays)
                self.arrays += [form] * (self._slots[value] == len(self.arrays))

    def _offsets(self) -> tuple[dict[int, int], int]:
        """Lay out the arrays, shortest first. Return each one's byte offset, and the total."""
        offsets, end = {}, 0
        for slot, (length, dtype) in sorted(enumerate(self.arrays), key=lambda item: item[1][0]):
            offsets[slot], end = end, end + -(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        return offsets, end

    @property
    def bytes(self) -> int:
        """The total size of the block's temporary arrays, in bytes."""
        return self._offsets()[1]

    def lines(self) -> list[str]:
        self._done: set[Scalar] = set()
        offsets = self._offsets()[0]
        lines = [
            f"ARRAY({TYPES[dtype]}, a{slot}, {length}, {offsets[slot]})"
            for slot, (length, dtype) in enumerate(self.arrays)
        ]
        single = [store for store in self._stores if not store.offset.loops]
        wanted = [part for store in single for part in store[1:]]
        wanted += [value for loop in self._order if loop.stores for value in loop.outside]
        for loop in self._order:
            if not loop.stores:
                lines += self._outside(loop.outside) + self._loop_lines(loop)
        lines += [*self._outside(wanted), "SYNC", *map(_store_line, single)]
        return lines + [
            line for loop in self._order if loop.stores for line in self._loop_lines(loop)
        ]

    def _outside(self, wanted: Iterable[Scalar]) -> list[str]:
        """Return the lines that compute these values outside loops, unless earlier lines did.

        Computing a value as late as possible saves registers.
        """
        missing, pending = [], list(wanted)
        while pending:
            if (value := pending.pop()) not in self._done:
                self._done.add(value)
                missing.append(value)
                pending += self._operands(value)
        return self._statements(_in_order(missing))

    def _statements(self, values: Iterable[Scalar]) -> list[str]:
        lines = []
        for value in values:
            kind, name = TYPES[value.dtype], name_of(value)
            if value.op == "constants":
                entries = ", ".join(text.literal(number, value.dtype) for number in value.detail)
                lines.append(f"static const {kind} {name}[] = {{{entries}}};")
            elif value.op == "table":
                lines.append(f"const {kind} {name}[] = {{{_operand_list(value)}}};")
            elif value.op in _FACTORISATIONS:
                sizes, slot = ", ".join(map(str, value.detail[1:])), self._slots[value]
                lines.append(f"{value.op}<{sizes}>({_operand_list(value)}, a{slot}, lane);")
                lines.append(f"const {kind} *{name} = a{slot};")
            elif value.op == "function":
                result, row, column = map(name_of, value.operands)
                lines.append(f"const auto {name} = [&](int {row}, int {column}) {{")
                lines += [*self._inner_lines(value), f"return {result};", "};"]
            elif value.op in REDUCTIONS:
                lines += self._nested_lines(value)
            elif value.op not in ("constant", "loop"):
                lines.append(text.statement(value, text.expression(value)))
        return lines

    def _inner_lines(self, nesting: Scalar) -> list[str]:
        lines = [
            text.statement(value, f"a{self._slots[value]}[{name_of(*value.loops)}]")
            for value in self._fetched(nesting)
        ]
        return lines + self._statements(self._nested(nesting)[0])

    def _nested_lines(self, total: Scalar) -> list[str]:
        (value, variable), name, op = total.operands, name_of(total), total.op.title()
        turn = name_of(variable)
        return [
            f"{TYPES[total.dtype]} {name} = {_start_of(total)};",
            f"for (int {turn} = 0; {turn} < {variable.detail[0]}; ++{turn}) {{",
            *self._inner_lines(total),
            f"{name} = {op}()({name}, {name_of(value)});",
            "}",
        ]

    def _loop_lines(self, loop: _Loop) -> list[str]:
        length, turn = loop.variable.detail[0], name_of(loop.variable)
        lines = [f"PARTIAL({TYPES[v.dtype]}, r{v.number}, {_start_of(v)})" for v in loop.totals]
        lines.append(f"EACH({turn}, {length})")
        lines += [text.statement(v, f"a{self._slots[v]}[OWN({turn})]") for v in loop.fetched]
        lines += self._statements(_in_order(loop.body))
        for value in loop.kept:
            element = value.operands[0] if value.op == "array" else value
            lines.append(f"a{self._slots[value]}[OWN({turn})] = {name_of(element)};")
        for total in loop.totals:
            value = total.operands[0]
            is_product = value.op == "*" and value.dtype.is_floating_point and value in loop.body
            if total.op == "sum" and is_product:
                lines.append(f"ADD_PRODUCT(r{total.number}, {_operand_list(value)})")
            else:
                lines.append(f"ADD({total.op.title()}, r{total.number}, {name_of(value)})")
        lines += [*map(_store_line, loop.stores), "END"]
        lines += [text.statement(v, f"total({v.op.title()}(), r{v.number})") for v in loop.totals]
        arrays = [value for value in loop.kept if value.op == "array"]
        for value in arrays:
            if value.detail:
                lines.append(f"SCAN({value.detail.title()}, a{self._slots[value]}, {length})")
            lines.append(f"const {TYPES[value.dtype]} *{name_of(value)} = a{self._slots[value]};")
        self._done.update(loop.totals, arrays)
        return lines


def _in_order(values: Iterable[Scalar]) -> list[Scalar]:
    return sorted(values, key=lambda value: value.number)


def _operand_list(value: Scalar) -> str:
    return ", ".join(map(name_of, value.operands))


def _turns(value: Scalar) -> int:
    if value.op in _FACTORISATIONS:
        return int(2 * value.detail[0] * value.detail[1])
    turns = int(value.op != "constant")
    for variable in {*value.loops, *value.operands[1 : 1 + (value.op in REDUCTIONS)]}:
        turns *= variable.detail[0]
    return turns


def _start_of(total: Scalar) -> str:
    if total.op in ("sum", "prod") or total.dtype is torch.bool:
        return text.literal(total.op in ("prod", "amin"), total.dtype)
    most = torch.inf if total.dtype.is_floating_point else torch.iinfo(total.dtype).max
    return text.literal(most if total.op == "amin" else -most, total.dtype)


def _is_held(store: Store, value: Scalar) -> bool:
    """Tell whether ``value`` is loaded from the address that ``store`` writes to."""
    return value.op == "load" and (value.detail, value.operands[0]) == store[:2]


def _parts(store: Store) -> Sequence[Scalar]:
    """Return a store's offset, any condition, and value. In a loop, no-op writes are skipped."""
    value = store.value
    if store.offset.loops and value.op == "where" and _is_held(store, value.operands[2]):
        return store.offset, *value.operands[:2]
    return store[1:]


def _store_line(store: Store) -> str:
    offset, *conditions, value = map(name_of, _parts(store))
    guards = "".join(f"if ({condition}) " for condition in conditions)
    return f"{guards}m{store.memory}[{offset}] = {value};"
