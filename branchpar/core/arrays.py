"""Convert NumPy, pandas and xarray data to tensors, without importing pandas or xarray."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**22
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def is_array(value: Any) -> bool:
    """Tell whether a value has ``__array__``, and is neither a tensor nor a NumPy scalar."""
    return hasattr(type(value), "__array__") and not isinstance(value, Tensor | np.generic)


def array_of(value: Any, name: str) -> np.ndarray:
    """Convert to a numeric NumPy array, with NaN for a table's missing values. Masks are kept."""
    try:
        array = _with_masks(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length.\nPad them to one.") from None
    if array.dtype == object and hasattr(value, "to_numpy") and not _has_text(array):
        # A table's columns may differ in type, or allow missing values.
        with suppress(TypeError, ValueError):
            array = value.to_numpy(dtype=float, na_value=np.nan)
    if array.dtype.kind not in "biufc":
        kind = "text" if array.dtype.kind in "US" or _has_text(array) else array.dtype
        raise TypeError(f"{name} holds an array of {kind}, but only numbers can be used.")
    return array


def _with_masks(value: Any) -> np.ndarray:
    """Convert to an array, keeping the masks of a list's rows, which NumPy would drop."""
    return (
        np.ma.stack(list(map(_with_masks, value)))
        if _has_masked_rows(value)
        else np.asanyarray(value)
    )


def _has_masked_rows(value: Any) -> bool:
    has_rows = isinstance(value, list | tuple) and bool(value) and not np.isscalar(value[0])
    return has_rows and any(np.ma.is_masked(row) or _has_masked_rows(row) for row in value)


def _has_text(array: np.ndarray) -> bool:
    return array.dtype == object and any(isinstance(item, str | bytes) for item in array.flat)


def tensor_of(array: np.ndarray) -> Tensor:
    """Convert an array to a tensor, sharing its memory if possible. Masked values become NaN."""
    if np.ma.is_masked(array):
        array = np.where(array.mask, np.nan, array.data)  # type: ignore[attr-defined]
    array, size = np.asarray(array), array.itemsize
    if not array.dtype.isnative or any(step < 0 or step % size for step in array.strides):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    _, is_read_only = array.__array_interface__["data"]
    if is_read_only:  # Torch would warn, though nothing writes to it.
        form = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=form, owner=array))
    return torch.from_numpy(array)


def signed(tensor: Tensor) -> Tensor:
    """View a uint16, uint32 or uint64 tensor as signed. Return any other tensor unchanged.

    Cameras give these dtypes, which torch can index and reduce only through a signed view.
    """
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def indexed(tensor: Tensor, index: Callable[[Tensor], Tensor]) -> Tensor:
    """Return ``index(tensor)``, also for the unsigned dtypes that torch cannot index."""
    return index(signed(tensor)).view(tensor.dtype) if tensor.dtype in _SIGNED else index(tensor)


def refuse_other_order(first: Any, second: Any, subjects: str) -> None:
    """Raise if two axes have the same labels in different orders, as data match by position."""
    if len(first) != len(second) or np.array_equal(first, second):
        return
    if set(first.tolist()) == set(second.tolist()):
        raise ValueError(f"{subjects} have the same labels in another order.\nAlign them first.")


def checksum(value: Any) -> int:
    """Return the CRC-32 of all bytes of a dense tensor or an array, with little extra memory."""
    rows = value if value.shape else value[None]
    step, total = max(1, _VALUES_AT_ONCE // max(1, prod(rows.shape[1:]))), 0
    for start in range(0, rows.shape[0], step):
        part = rows[start : start + step]
        if isinstance(part, Tensor):
            part = bytes_of(part).cpu().numpy()
        elif (part := np.ascontiguousarray(np.ma.filled(part))).dtype.hasobject:
            part = np.frombuffer(repr(part.tolist()).encode(), np.uint8)
        total = zlib.crc32(part.reshape(-1).view(np.uint8).data, total)
    return total


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a dense tensor's values as a row of bytes, on its device."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def axis_of(value: Any, dim: Any) -> Any:
    """Return the axis number for an xarray dimension name. Any other ``dim`` is unchanged."""
    names = getattr(value, "dims", ())
    if isinstance(dim, str) and dim not in names:
        has = f"has the dimensions {list(names)}" if names else "has no named dimensions"
        raise ValueError(f"dim is {dim!r}, but the {type(value).__name__} {has}.")
    return names.index(dim) if dim in names else dim
