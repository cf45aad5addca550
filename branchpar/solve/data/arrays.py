"""Wrap a solver's input arrays as tensors, shared by all problems or with a row for each."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import arrays, trees
from ...core.placement import CPU, has_float64

NUMBERS = (int, float, np.integer, np.floating)
_PRECISIONS = torch.float32, torch.float64
_VALUES_AT_ONCE = 2**20


class Data:
    """An input array of a solver, as a tensor that all problems share or that has a row for each.

    It may share the caller's memory, and is never written to.

    Attributes:
        axes: How many leading axes count the problems. 0 if it is shared.
        is_weak: Whether it came from Python's numbers, which do not decide the precision.
        has_gaps: Whether a NaN in it stands for a sample that is left out.
        live: The tensor before it was detached, so still in the autograd graph.
        is_swapped: Whether ``tensor`` has its bytes in the other order, as a FITS file does. Only
            ``rows`` and ``pieces`` then give the values.
        table: The object of pandas or xarray that it came from.
    """

    table: Any = None
    is_swapped = False

    def __init__(
        self, tensor: Tensor, axes: int = 0, *, is_weak: bool = False, has_gaps: bool = False
    ) -> None:
        tensor = tensor if has_float64(tensor.device) else tensor.cpu()  # It is solved there.
        self.live, self.tensor = tensor, tensor.detach() if tensor.requires_grad else tensor
        self.axes, self.is_weak, self.has_gaps = axes, is_weak, has_gaps
        self.shape = tensor.shape[axes:]

    def like(self, tensor: Tensor, axes: int) -> "Data":
        other = Data(tensor, axes, is_weak=self.is_weak, has_gaps=self.has_gaps)
        other.is_swapped = self.is_swapped
        return other

    def rows(self, index: Tensor | slice, *, is_live: bool = False) -> Tensor:
        """Return the rows of the problems at ``index``, perhaps as a view. Shared data is whole."""
        rows = self._stored_rows(index, is_live=is_live)
        return torch.from_numpy(rows.numpy().byteswap()) if self.is_swapped else rows

    def pieces(self) -> Iterator[Tensor]:
        """Yield all values in native byte order, in pieces if that avoids copying the array."""
        if not self.is_swapped:
            yield self.tensor
            return
        count = self.tensor.shape[: self.axes].numel()
        step = max(1, _VALUES_AT_ONCE // max(1, self.shape.numel()))
        for first in range(0, count, step):
            yield self.rows(slice(first, min(first + step, count)))

    def _stored_rows(self, index: Tensor | slice, *, is_live: bool) -> Tensor:
        tensor, axes = self.live if is_live else self.tensor, self.axes
        if not axes:
            return tensor
        if isinstance(index, slice):
            if axes == 1:
                return tensor[index]
            index = torch.arange(index.start, index.stop, device=CPU)
        # Flattening the axes could copy all of a stack that hardly fits in memory.
        places = np.unravel_index(index.numpy(), tensor.shape[:axes])
        return arrays.indexed(tensor, itemgetter(tuple(map(torch.from_numpy, places))))

    def subset(self, index: Tensor) -> "Data":
        return self.like(self._stored_rows(index, is_live=True), 1) if self.axes else self


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool)


def data_of(value: Any, name: str, *, is_split: bool = False) -> Data | None:
    """Wrap a tensor, an array or a list of numbers as shared ``Data``, or else return None.

    With ``is_split``, the array will be read by rows, so any byte swap is put off until then.
    """
    if isinstance(value, Tensor):
        return Data(value)
    if np.ma.is_masked(value):  # A NaN that is not masked is no gap, and fails its problem.
        array = arrays.array_of(value, name)
        return Data(arrays.tensor_of(np.ma.where(np.isnan(array), np.inf, array)), has_gaps=True)
    if isinstance(value, np.ndarray):
        array = arrays.array_of(value, name)
        is_swapped = is_split and not array.dtype.isnative
        data = Data(
            arrays.tensor_of(array.view(array.dtype.newbyteorder()) if is_swapped else array)
        )
        data.is_swapped = is_swapped
        return data
    if arrays.is_array(value):
        with suppress(TypeError, ValueError):  # The function may know what to do with it.
            data = Data(arrays.tensor_of(arrays.array_of(value, name)))
            data.table = value
            return data
    if type(value) is list and _holds_numbers(value):
        try:
            return Data(torch.from_numpy(np.array(value)), is_weak=True)
        except (ValueError, TypeError):  # Its rows differ in length.
            return None
    return None


def precisions_that_round(data: Data, wanted: torch.dtype | None) -> tuple[torch.dtype, ...]:
    """Return the float types in which the data would lose needed digits, as timestamps do.

    An array of floats decides the precision itself, unless one is ``wanted``.
    """
    tensor, dtype = data.tensor, data.tensor.dtype
    if dtype.is_floating_point:
        may_round = dtype is torch.float64 and (data.is_weak or wanted is torch.float32)
        if not may_round or not tensor.numel():
            return ()
        ends = [end for piece in data.pieces() for end in _finite_range(piece)] or [0.0]
        least, greatest = min(ends), max(ends)
        size = max(-least, greatest)
        is_narrow = 0 < greatest - least < 1e4 * torch.finfo(torch.float32).eps * size
        return (torch.float32,) * is_narrow
    if dtype.is_complex or dtype.itemsize <= 2 or not tensor.numel():
        return ()
    limits = [int(end) for piece in data.pieces() for end in arrays.signed(piece).aminmax()]
    least, greatest = min(limits), max(limits)
    largest = max(-least, greatest) if dtype.is_signed or least >= 0 else torch.iinfo(dtype).max
    return tuple(precision for precision in _PRECISIONS if largest > 2 / torch.finfo(precision).eps)


def _finite_range(tensor: Tensor) -> list[float]:
    ends = list(map(float, tensor.aminmax()))
    if math.isfinite(sum(ends)):
        return ends
    return list(map(float, finite.aminmax())) if len(finite := tensor[tensor.isfinite()]) else []


def number_as_data(value: Any) -> Data:
    return Data(torch.tensor(float(value), dtype=torch.float64, device=CPU), is_weak=True)


def _holds_numbers(values: list[Any], depth: int = 0) -> bool:
    depth = trees.deeper(depth)
    return bool(values) and all(
        _holds_numbers(value, depth) if type(value) is list else is_number(value)
        for value in values
    )


def home_of(data: list[Data]) -> torch.device:
    """Return the device of the first array that differs between problems, or else of the first."""
    strong = [array for array in data if not array.is_weak]
    return min(strong, key=lambda array: not array.axes).tensor.device if strong else CPU


def precision_of(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    """Return the widest real float type, but at least float32. None if there is no float."""
    floats = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return reduce(torch.promote_types, floats, torch.float32) if floats else None


def widened(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Return a float or complex dtype at the given precision. Other dtypes are unchanged."""
    if dtype.is_complex:
        return precision.to_complex()
    return precision if dtype.is_floating_point else dtype
