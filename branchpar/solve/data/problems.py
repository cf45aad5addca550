"""Sort a call's problems into groups that can share a batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ...core import trees
from ...core.each import Each
from ...core.placement import CPU
from .arrays import Data, data_of, is_number
from .labels import matched
from .module_params import ModuleParams

_AS_THEY_ARE = frozenset([NoneType, bool, int, float, str, FunctionType, torch.dtype])


class Parts(NamedTuple):
    """A solver's function, start, data, sigma and bounds, any of which may hold ``Each``.

    Attributes:
        name: What messages call the function.
        precision: The dtype to solve in, if not that of the data.
        omits_nan: Whether a NaN in the data leaves its sample out.
        is_curve: Whether a problem fails if it has fewer samples than unknowns.
    """

    function: Any
    x0: Any
    args: Any
    sigma: Any
    bounds: Any
    name: str
    precision: torch.dtype | None = None
    omits_nan: bool = False
    is_curve: bool = False


@dataclass
class Group:
    """Problems that share a function, and whose arguments can be stacked into one batch.

    Attributes:
        parts: The function and its arguments, with ``Data`` in place of arrays.
        members: The indices of its problems in the call, or None if it has them all.
    """

    parts: Parts
    count: int
    members: Tensor | None

    @cached_property
    def arrays(self) -> list[Data]:
        """The arrays in ``args``."""
        return [leaf for leaf in trees.leaves(self.parts.args) if isinstance(leaf, Data)]

    def place_of(self, row: int) -> int:
        return row if self.members is None else int(self.members[row])


class _Uneven:
    """The values of an ``Each`` that is not a single array, and so may differ in shape or type."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values


class Problems:
    """Reads a call's arguments, counts its problems, and sorts them into groups.

    Attributes:
        shape: The batch shape of the problems.
        names: The problems' names, if an ``Each`` was given a mapping.
        labelled: Each ``Each`` that came from pandas or xarray.
    """

    def __init__(self, arguments: Parts) -> None:
        parts = self._read(arguments)
        if self.labelled and len(self.labelled) + bool(self.names) > 1:
            parts = self._read(matched(arguments, arguments.args))
        self.shape = self._seen[1] if self._seen else (1,)
        self.count = prod(self.shape)
        self._broadcast(parts)
        self._parts = parts

    @cached_property
    def groups(self) -> list[Group]:
        if self._uneven and self.count:
            return self._sorted(self._parts)
        return [Group(self.filled(lambda _: Data(torch.empty(0, 0), 1)), self.count, None)]

    def filled(self, join: Callable[[list[Any]], Any]) -> Parts:
        """Return the arguments, with ``join(values)`` for each ``Each`` that is no array."""
        parts = self._parts
        return _filled(parts, lambda uneven: join(uneven.values)) if self._uneven else parts

    def _read(self, arguments: Parts) -> Parts:
        self.names: tuple[Any, ...] | None = None
        self.labelled: list[Each] = []
        self._seen: tuple[str, tuple[int, ...]] | None = None
        self._is_even = True
        self._uneven: list[_Uneven] = []
        self._omits_nan = arguments.omits_nan
        return Parts(*map(self._convert, arguments, (arguments.name, *Parts._fields[1:])))

    def _broadcast(self, parts: Parts) -> None:
        """Give an ``Each`` that has size 1 along some axis a value for every problem."""
        if self._is_even:
            return
        for data in trees.leaves(parts):
            if isinstance(data, Data) and data.axes:
                spread = data.like(data.live.expand(*self.shape, *data.shape), len(self.shape))
                vars(data).update(vars(spread))
        for uneven in self._uneven:
            uneven.values *= self.count // max(1, len(uneven.values))
        self.names = self.names if (len(self.names or ()),) == self.shape else None

    def _convert(self, value: Any, name: str, problem: int | None = None, depth: int = 0) -> Any:
        """Replace the arrays in an argument by ``Data``, and its modules by ``ModuleParams``.

        Inside an ``Each``, ``problem`` is the index of the problem that the value belongs to.
        """
        if type(value) in _AS_THEY_ARE:
            return value
        if name == "x0" and type(value) is tuple and all(map(is_number, value)):
            value = list(value)
        if isinstance(value, Each):
            if problem is None:
                return self._split(value, name)
            self._note(value, name)
            by_name = isinstance(value.values, dict) and self.names
            value = value[by_name[problem] if by_name else problem]
            return self._convert(value, name, problem)
        if name == "bounds" and hasattr(value, "lb") and hasattr(value, "ub"):
            value = value.lb, value.ub
        elif name == "bounds" and isinstance(value, list):
            raise TypeError(
                "bounds is a list, which could be (lower, upper) or a pair for each unknown.\n"
                "Pass the tuple (lower, upper), such as tuple(zip(*pairs)), or a dict of pairs."
            )
        elif name == "x0" and isinstance(value, nn.Module):
            return ModuleParams.of(value)
        elif (data := data_of(value, name)) is not None:
            return self._marked(data, name)
        if (opened := trees.unpack(value)) is None:
            return value.item() if isinstance(value, np.generic) else value
        children, context = opened
        labels = _labels(name, value, len(children))
        pairs, depth = zip(children, labels, strict=True), trees.deeper(depth)
        converted = [self._convert(*pair, problem, depth) for pair in pairs]
        return trees.repack(value, context, converted)

    def _marked(self, data: Data, name: str) -> Data:
        is_float = data.tensor.is_floating_point() or data.tensor.is_complex()
        if self._omits_nan and is_float and name.startswith(("args", "sigma")):
            data.has_gaps = any(bool(piece.isnan().any()) for piece in data.pieces())
        return data

    def _note(self, each: Each, name: str) -> None:
        if isinstance(each.values, dict):
            self.names = self.names or tuple(each.values)
            if set(each.values) != set(self.names):
                raise ValueError(
                    f"{name} has the names {list(each.values)}, but the problems are "
                    f"{list(self.names)}.\nGive every Each the same names."
                )
        first, shape = self._seen = self._seen or (name, each.shape)
        if each.labelled is not None:
            self.labelled.append(each)
        if each.shape == shape:
            return
        try:
            self._seen, self._is_even = (first, np.broadcast_shapes(shape, each.shape)), False
        except ValueError:
            raise ValueError(
                f"{name} has values for {_counted(each.shape)} problems, but {first} for "
                f"{_counted(shape)}.\nGive every Each one value for each problem, and check dim."
            ) from None

    def _split(self, each: Each, name: str) -> Any:
        self._note(each, name)
        values = each.values
        if isinstance(values, dict):
            values = [values[key] for key in self.names or ()]
        data = None if name == "bounds" else data_of(values, name, is_split=name.startswith("args"))
        if data is not None:
            front = tuple(range(len(each.dims)))
            moved = data.live if each.dims == front else data.live.movedim(each.dims, front)
            return self._marked(data.like(moved, len(front)), name)
        self._uneven.append(_Uneven([self._convert(v, name, i) for i, v in enumerate(values)]))
        return self._uneven[-1]

    def _sorted(self, parts: Parts) -> list[Group]:
        forms = zip(*(map(form_of, uneven.values) for uneven in self._uneven), strict=True)
        members: dict[Hashable, list[int]] = {}
        for problem, form in enumerate(forms):
            members.setdefault(form, []).append(problem)
        return [self._group(parts, indices) for indices in members.values()]

    def _group(self, parts: Parts, members: list[int]) -> Group:
        index = None if len(members) == self.count else torch.tensor(members, device=CPU)
        if index is not None:
            parts = trees.map_leaves(lambda v: v.subset(index) if isinstance(v, Data) else v, parts)
        parts = _filled(parts, lambda uneven: stacked([uneven.values[i] for i in members]))
        return Group(parts, len(members), index)


def _filled(parts: Parts, value_for: Any) -> Parts:
    return trees.map_leaves(lambda v: value_for(v) if isinstance(v, _Uneven) else v, parts)


def _labels(name: str, container: Any, count: int) -> list[str]:
    keys = container if isinstance(container, dict) else range(count)
    return [f"{name}[{key!r}]" for key in keys]


def _counted(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def form_of(value: Any) -> Any:
    """Return a key, such as shape and dtype, that is equal for values that can be stacked."""
    if isinstance(value, Data):
        return value.shape, value.tensor.dtype, value.tensor.device, value.is_weak, value.has_gaps
    if isinstance(value, ModuleParams):
        return value.form, form_of(value.trained), form_of(value.fixed)
    if is_number(value):
        return type(value)
    if (opened := trees.unpack(value)) is not None:
        return type(value), repr(opened[1]), *map(form_of, opened[0])
    # A method is a new object each time that it is looked up, but the objects are equal.
    return (type(value), value) if isinstance(value, Hashable) else id(value)


def stacked(values: list[Any]) -> Any:
    """Stack the problems' values of one argument. What is the same for all stays shared."""
    first = values[0]
    if isinstance(first, Data):
        tensors = [value.tensor for value in values]
        if all(tensor.is_set_to(first.tensor) for tensor in tensors):
            return first
        return first.like(torch.stack([value.live for value in values]), 1)
    if isinstance(first, ModuleParams):
        trained, fixed = (stacked([getattr(v, n) for v in values]) for n in ("trained", "fixed"))
        return ModuleParams([value.modules[0] for value in values], first.form, trained, fixed)
    if is_number(first) and any(value != first for value in values):
        return Data(torch.from_numpy(np.array(values)), 1, is_weak=True)
    if (opened := trees.unpack(first)) is None:
        return first
    columns = zip(*((trees.unpack(value) or ((),))[0] for value in values), strict=True)
    return trees.repack(first, opened[1], [stacked(list(column)) for column in columns])
