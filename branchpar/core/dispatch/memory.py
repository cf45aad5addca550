"""Inspect a tensor's memory: its address, extent, stride order and overlap with others."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from ..placement import is_plain

Address = tuple[torch.device, int]


def address_of(tensor: Tensor) -> Address:
    return tensor.device, tensor.untyped_storage().data_ptr()


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """Return where the tensor starts and stops in its storage, in elements."""
    start = int(tensor.storage_offset())
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + 1 + sum((size - 1) * stride for size, stride in pairs)


def span_of(tensor: Tensor) -> tuple[int, int]:
    """Return the addresses at which the tensor starts and stops."""
    (start, stop), address = extent_of(tensor), tensor.data_ptr()
    return address, address + (stop - start) * tensor.element_size()


def overlapping(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Return the indices of tensors, grouped by storage, for each storage where some overlap."""
    by_memory = defaultdict(list)
    for index, tensor in enumerate(tensors if len(tensors) > 1 else ()):
        if is_plain(tensor) and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            by_memory[address_of(tensor), tensor.dtype].append(index)
    groups = [group for group in by_memory.values() if len(group) > 1]
    return [group for group in groups if _overlap(*(_place_of(tensors[i]) for i in group))]


def _place_of(tensor: Tensor) -> tuple[Any, ...]:
    return *extent_of(tensor), tensor.shape, tensor.stride()


@lru_cache(maxsize=256)
def _overlap(*places: tuple[Any, ...]) -> bool:
    first = min(place[0] for place in places)
    is_taken = np.zeros(max(place[1] for place in places) - first, bool)
    for start, _, shape, strides in places:
        elements = as_strided(is_taken[start - first :], shape, strides)
        if elements.any():
            return True
        elements[...] = True
    return False


def layout_of(tensor: Tensor) -> tuple[object, ...]:
    """Return a key that is equal for views with the same storage, offset, shape and strides."""
    return address_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def bytes_of(tensor: Tensor) -> Tensor:
    """View the tensor's whole storage as bytes, with a version counter separate from its own."""
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage())


def memory_order(shape: Sequence[int], stride: Sequence[int]) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(shape)), key=lambda dim: (shape[dim] != 1, -stride[dim]))


def is_dense(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Tell whether the elements fill one stretch of memory, in whatever order."""
    expected = 1
    for dim in reversed(memory_order(shape, stride)):
        if shape[dim] > 1 and stride[dim] != expected:
            return False
        expected *= shape[dim]
    return True


def lie_alike(first: Tensor, second: Tensor) -> bool:
    """Tell whether tensors of one shape have their elements in the same order in memory."""
    dims = zip(first.shape, first.stride(), second.stride(), strict=True)
    return all(size == 1 or stride == other for size, stride, other in dims)
