"""The arrays of a call, as tensors that are either shared or have a row for each problem."""

from collections.abc import Iterable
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
    """

    def __init__(self, tensor: Tensor, axes: int = 0, *, is_weak: bool = False) -> None:
        self.tensor, self.axes, self.is_weak = tensor.detach(), axes, is_weak
        self.shape = tensor.shape[axes:]

    def rows(self, index: Tensor | slice) -> Tensor:
        """Return some problems' rows, perhaps as a view. A shared tensor comes as it is."""
        tensor, axes = self.tensor, self.axes
        if not axes:
            return tensor
        if isinstance(index, slice):
            if axes == 1:
                return tensor[index]
            index = torch.arange(index.start, index.stop, device=CPU)
        # Flattening the axes could copy all of a stack that hardly fits in memory.
        places = np.unravel_index(index.numpy(), tensor.shape[:axes])
        # Torch cannot index the unsigned types that cameras give.
        signed = tensor.view(_SIGNED.get(tensor.dtype, tensor.dtype))
        return signed[tuple(map(torch.from_numpy, places))].view(tensor.dtype)

    def subset(self, index: Tensor) -> "Data":
        return Data(self.rows(index), 1, is_weak=self.is_weak) if self.axes else self


_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool)


def data_of(value: Any, name: str) -> Data | None:
    """Return a tensor, an array or a list of numbers as shared data, and None for anything else."""
    if isinstance(value, Tensor):
        return Data(value)
    if isinstance(value, np.ndarray):
        return Data(arrays.tensor_of(arrays.array_of(value, name)))
    if type(value) is list and _holds_numbers(value):
        try:
            return Data(torch.from_numpy(np.array(value)), is_weak=True)
        except (ValueError, TypeError):  # Its rows differ in length.
            return None
    return None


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
