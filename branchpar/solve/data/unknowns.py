"""Flatten x0 and the bounds into vectors, and restore the shapes and names of x0 afterwards."""

import copy
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core import trees
from ...core.cache import BoundedCache
from ...core.placement import CPU
from .arrays import Data, data_of, is_number, number_as_data
from .module_params import ModuleParams
from .problems import Group

_MOST_KEPT = 32
_rows: BoundedCache[Tensor] = BoundedCache(_MOST_KEPT)


class _Broadcast(NamedTuple):
    """One piece of x0 or of a bound, with the shape that it is broadcast to."""

    data: Data
    shape: tuple[int, ...]


class UnknownsLayout(NamedTuple):
    """Says how a flat vector of unknowns splits into the tensors of x0.

    ``names`` is None if x0 is one tensor. ``kind`` is its class, if it is a named tuple.
    """

    names: tuple[Any, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    kind: Any = None

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes))

    def unflatten(self, flat: Tensor) -> Any:
        """Split the last axis into the shapes of x0. Named unknowns come as a dict."""
        if self.names is None:
            shape = *flat.shape[:-1], *self.shapes[0]
            return flat if flat.shape == shape else flat.reshape(shape)
        parts = flat.split(list(map(prod, self.shapes)), -1)
        shaped = [p.reshape((*p.shape[:-1], *s)) for p, s in zip(parts, self.shapes, strict=True)]
        return dict(zip(self.names, shaped, strict=True))

    def like_x0(self, flat: Tensor) -> Any:
        unknowns = self.unflatten(flat)
        return self.kind(**unknowns) if self.kind else unknowns

    def name_of(self, column: int) -> str:
        for position, shape in enumerate(self.shapes):
            if column < prod(shape):
                key = "" if self.names is None else f"[{self.names[position]!r}]"
                return f"x0{key}{f'[{column}]' if shape else ''}"
            column -= prod(shape)
        raise IndexError(column)


class Unknowns:
    """Holds one group's starting values and bounds, and loads them as a flat row per problem."""

    def __init__(self, group: Group) -> None:
        x0, self.group = group.parts.x0, group
        self.module_params = x0 if isinstance(x0, ModuleParams) else None
        x0 = x0.trained if isinstance(x0, ModuleParams) else x0
        kind: Any = type(x0) if hasattr(x0, "_asdict") else None
        x0 = kind._asdict(x0) if kind else x0
        names = tuple(x0) if isinstance(x0, Mapping) else None
        labelled = [(x0, "x0")] if names is None else [(x0[n], f"x0[{n!r}]") for n in names]
        entries = [_start(*pair) for pair in labelled]
        self._start = [piece for pieces, _ in entries for piece in pieces]
        self.layout = UnknownsLayout(names, tuple(shape for _, shape in entries), kind)
        if not self.layout.size and group.count:
            what = "no parameter that requires a gradient" if self.module_params else "no unknowns"
            raise ValueError(f"x0 has {what}, so there is nothing to solve for.")
        self.is_bounded = group.parts.bounds is not None and group.count > 0
        self._sides = [self._side(side) for side in (0, 1)] if self.is_bounded else [[], []]

    @property
    def data(self) -> list[Data]:
        return [piece.data for piece in self._start]

    @property
    def limits(self) -> list[Data]:
        return [piece.data for pieces in self._sides for piece in pieces]

    def live_bounds(self, count: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        """Return the lower and upper bounds of all problems, still attached to autograd."""
        sides = [
            [_Broadcast(copy.copy(data), shape) for data, shape in side] for side in self._sides
        ]
        for data, _ in (*sides[0], *sides[1]):
            data.tensor = data.live
        return [_joined(pieces, slice(0, count), device, dtype) for pieces in sides]

    def _side(self, side: int) -> list[_Broadcast]:
        bounds, (names, shapes, _) = self.group.parts.bounds, self.layout
        label = f"bounds' {('lower', 'upper')[side]} side"
        if isinstance(bounds, Mapping):
            limits: Any = {n: _pair(pair, f"bounds[{n!r}]")[side] for n, pair in bounds.items()}
        else:
            limits = _pair(bounds, "bounds")[side]
        if isinstance(limits, Mapping) and (unknown := set(limits) - set(names or ())):
            known = f"has the names {list(names)}" if names else "has no names"
            raise ValueError(f"bounds names {sorted(map(str, unknown))}, but x0 {known}.")
        if not isinstance(limits, Mapping) and names and not (limits is None or is_number(limits)):
            shapes, names = ((self.layout.size,),), None  # They follow the order of x0's entries.
        each = [limits.get(n) if isinstance(limits, Mapping) else limits for n in names or [0]]
        missing = (-torch.inf, torch.inf)[side]
        pairs = zip(each, shapes, strict=True)
        return [piece for limit, shape in pairs for piece in _limit(limit, shape, missing, label)]

    def at(self, point: Sequence[Tensor]) -> "Unknowns":
        """Return a copy whose start, lower bounds and upper bounds are the tensors of ``point``."""
        other = copy.copy(self)
        pieces = [[_Broadcast(Data(t, 1), t.shape[1:])] * bool(t.shape[1]) for t in point]
        other._start, *other._sides = pieces
        return other

    def start(self, index: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
        return _joined(self._start, index, device, dtype)

    def load(
        self,
        index: slice | Tensor,
        device: torch.device,
        dtype: torch.dtype,
        start: Tensor | None = None,
    ) -> list[Tensor]:
        """Return some problems' start, lower bounds and upper bounds, as new tensors.

        If ``start`` is given, the starting values are written into it.
        """
        bounds = [_joined(pieces, index, device, dtype) for pieces in self._sides]
        return [_joined(self._start, index, device, dtype, start), *bounds]

    def check_bounds(self, device: torch.device, dtype: torch.dtype) -> None:
        if not self.is_bounded:
            return
        pieces = *self._start, *self._sides[0], *self._sides[1]
        count = self.group.count if any(piece.data.axes for piece in pieces) else 1
        device = CPU if all(piece.data.tensor.is_cpu for piece in pieces) else device
        size = max(1, 2**22 // self.layout.size)
        for first in range(0, count, size):
            x, lower, upper = self.load(slice(first, min(first + size, count)), device, dtype)
            is_wrong = ~(lower <= upper) | (x < lower) | (x > upper)
            if is_wrong.any():
                row, column = is_wrong.nonzero()[0].tolist()
                start, low, high = (values[row, column].item() for values in (x, lower, upper))
                name = self.layout.name_of(column)
                name += f" of problem {self.group.place_of(first + row)}" if count > 1 else ""
                if not low <= high:
                    raise ValueError(
                        f"bounds for {name} are {low:g} to {high:g}, which leaves no value.\n"
                        "They are the tuple (lower, upper), with None or infinity for no limit."
                    )
                raise ValueError(
                    f"{name} is {start:g}, outside its bounds of {low:g} to {high:g}.\n"
                    "Clamp the start, or widen the bounds."
                )


def _joined(
    pieces: list[_Broadcast],
    index: slice | Tensor,
    device: torch.device,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    count, parts = index.stop - index.start if isinstance(index, slice) else len(index), []
    if not pieces:
        return torch.empty(count, 0, dtype=dtype, device=device)
    if device != CPU and all(data.tensor.is_cpu and not data.axes for data, _ in pieces):
        row = _common_row(pieces, device, dtype)
        return row.expand(count, -1).clone() if out is None else out.copy_(row)
    for data, shape in pieces:
        data_shape = data.shape if data.shape.numel() != 1 else ()
        padded = count if data.axes else 1, *[1] * (len(shape) - len(data_shape)), *data_shape
        rows = moved(data.rows(index), device, dtype).reshape(padded)
        parts.append(rows.expand(count, *shape).reshape(count, prod(shape)))
    return torch.cat(parts, 1, out=out)


def _common_row(pieces: list[_Broadcast], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Upload a start or bound that all problems share. A row of a few Python numbers is cached."""

    def upload() -> Tensor:
        return _joined(pieces, slice(0, 1), CPU, dtype).to(device)

    if not all(data.is_weak and data.shape.numel() <= _MOST_KEPT for data, _ in pieces):
        return upload()
    values = [(repr(data.tensor.tolist()), shape) for data, shape in pieces]
    return _rows.get_or_make((device, dtype, *values), upload)


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Convert a tensor to a device and a dtype, sending it in the narrower of the two types."""
    if tensor.dtype is dtype and tensor.device == device:
        return tensor
    tensor = tensor.to(dtype) if dtype.itemsize < tensor.element_size() else tensor
    # From the CPU no wait is needed: the solver reads the statuses before it returns.
    return tensor.to(device, non_blocking=tensor.is_cpu).to(dtype)


def _start(value: Any, name: str) -> tuple[list[_Broadcast], tuple[int, ...]]:
    if isinstance(value, tuple):
        value = data_of(list(value), name) or value
    if isinstance(value, list | tuple) and value:
        entries = [_start(entry, f"{name}[{i}]") for i, entry in enumerate(value)]
        if len(shapes := {shape for _, shape in entries}) > 1:
            raise ValueError(
                f"{name} has entries of the shapes {sorted(shapes)}, which make no array.\n"
                "Use a dict for unknowns of several shapes, and Each for a start per problem."
            )
        return [piece for pieces, _ in entries for piece in pieces], (len(value), *shapes.pop())
    data = number_as_data(value) if is_number(value) else value
    if not isinstance(data, Data) or data.tensor.is_complex():
        seen = "complex" if isinstance(data, Data) else f"a {type(value).__name__}"
        seen = "empty" if trees.leaves(value) == [] else seen
        raise TypeError(
            f"{name} is {seen}.\nPass real numbers as a tensor, an array, a list or a dict of "
            "these, or Each of modules."
        )
    return [_Broadcast(data, tuple(data.shape))], tuple(data.shape)


def _pair(value: Any, name: str) -> Any:
    if isinstance(value, Data) and name != "bounds" and value.shape == (2,):
        sides = value.live.unbind(-1)
        return [Data(side, value.axes) for side in sides]
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise TypeError(
            f"{name} must be the tuple (lower, upper).\nEither may be None, a number, an array "
            "like x0, or Each. bounds may also have lb and ub, or be a dict of such pairs."
        )
    return value


def _limit(value: Any, shape: tuple[int, ...], missing: float, name: str) -> list[_Broadcast]:
    if value is None or is_number(value):
        return [_Broadcast(number_as_data(missing if value is None else value), shape)]
    if isinstance(value, list | tuple) and shape[:1] == (len(value),):
        return [piece for entry in value for piece in _limit(entry, shape[1:], missing, name)]
    if isinstance(value, Data) and (value.shape.numel() == 1 or broadcasts(value.shape, shape)):
        return [_Broadcast(value, shape)]
    seen = f"is a {type(value).__name__}"
    if isinstance(value, Data | list | tuple):
        seen = f"has shape {tuple(value.shape) if isinstance(value, Data) else (len(value),)}"
    raise ValueError(f"{name} {seen}, but x0 has shape {shape}.\nGive one limit for each unknown.")


def broadcasts(source: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(source[::-1], shape[::-1], strict=False)
    return len(source) <= len(shape) and all(size in (1, wanted) for size, wanted in pairs)
