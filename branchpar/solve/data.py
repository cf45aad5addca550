"""The arrays of a call, as tensors that are either shared or have a row for each problem."""

from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import arrays
from ..placement import CPU

NUMBERS = (int, float, np.integer, np.floating)


class Data:
    """Some of the caller's memory. It is only read.

    Attributes:
        axes: How many leading axes count the problems. 0 if it is shared.
        is_weak: Whether it came from Python's numbers, which do not decide the precision.
        has_gaps: Whether a NaN in it stands for a sample that is left out.
        live: The same tensor, with its place in autograd's graph.
        table: The object of pandas or xarray that it came from.
    """

    table: Any = None

    def __init__(
        self, tensor: Tensor, axes: int = 0, *, is_weak: bool = False, has_gaps: bool = False
    ) -> None:
        self.live, self.tensor = tensor, tensor.detach() if tensor.requires_grad else tensor
        self.axes, self.is_weak, self.has_gaps = axes, is_weak, has_gaps
        self.shape = tensor.shape[axes:]

    def like(self, tensor: Tensor, axes: int) -> "Data":
        return Data(tensor, axes, is_weak=self.is_weak, has_gaps=self.has_gaps)

    def rows(self, index: Tensor | slice, *, is_live: bool = False) -> Tensor:
        """Return some problems' rows, perhaps as a view. A shared tensor comes as it is."""
        tensor, axes = self.live if is_live else self.tensor, self.axes
        if not axes:
            return tensor
        if isinstance(index, slice):
            if axes == 1:
                return tensor[index]
            index = torch.arange(index.start, index.stop, device=CPU)
        # Flattening the axes could copy all of a stack that hardly fits in memory.
        places = np.unravel_index(index.numpy(), tensor.shape[:axes])
        chosen = tuple(map(torch.from_numpy, places))
        if tensor.dtype in _SIGNED:  # Torch cannot index the unsigned types that cameras give.
            return tensor.view(_SIGNED[tensor.dtype])[chosen].view(tensor.dtype)
        return tensor[chosen]

    def subset(self, index: Tensor) -> "Data":
        return self.like(self.rows(index, is_live=True), 1) if self.axes else self


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool)


def data_of(value: Any, name: str) -> Data | None:
    """Return a tensor, an array or a list of numbers as shared data, and None for anything else."""
    if isinstance(value, Tensor):
        return Data(value)
    if np.ma.is_masked(value):  # A NaN that is not masked is no gap, and fails its problem.
        array = arrays.array_of(value, name)
        return Data(arrays.tensor_of(np.ma.where(np.isnan(array), np.inf, array)), has_gaps=True)
    if isinstance(value, np.ndarray):
        return Data(arrays.tensor_of(arrays.array_of(value, name)))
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


def is_rounded_by(data: Data, precision: torch.dtype) -> bool:
    """Tell whether integers or Python's floats, such as times of day, would lose needed digits."""
    tensor, eps = data.tensor, torch.finfo(precision).eps
    if not tensor.numel() or tensor.is_complex() or tensor.dtype is torch.bool:
        return False
    if tensor.is_floating_point():
        if not data.is_weak or precision is torch.float64:
            return False
        least, most = map(float, tensor.aminmax())
        return 0 < most - least < 1e4 * eps * max(-least, most)
    if torch.iinfo(tensor.dtype).max <= 2 / eps:
        return False
    least, most = map(int, tensor.view(_SIGNED.get(tensor.dtype, tensor.dtype)).aminmax())
    return max(-least, most) > 2 / eps or (least < 0 and not tensor.dtype.is_signed)


def number_as_data(value: Any) -> Data:
    return Data(torch.tensor(float(value), dtype=torch.float64, device=CPU), is_weak=True)


def _holds_numbers(values: list[Any]) -> bool:
    return bool(values) and all(
        _holds_numbers(value) if type(value) is list else is_number(value) for value in values
    )


def precision_of(dtypes: Iterable[torch.dtype]) -> torch.dtype | None:
    """Return the widest real float type, but at least float32. None if there is no float."""
    floats = [dtype.to_real() for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
    return reduce(torch.promote_types, floats, torch.float32) if floats else None


def widened(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Return the type that a float or complex type has at a precision. Others stay."""
    if dtype.is_complex:
        return precision.to_complex()
    return precision if dtype.is_floating_point else dtype
