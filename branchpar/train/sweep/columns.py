"""Check what ``Batches`` is given: columns of data, and the rows that each model gets."""

import zlib
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import arrays
from ...core.each import Each
from ...core.placement import CPU, is_plain

_SAMPLED_ROWS, _SAMPLED_VALUES = 64, 256


class Column:
    """One data argument of ``Batches``, shared or for each model. Samples are on the first axis.

    Attributes:
        data: What the user gave.
        tensors: One for all models, or one for each. Several may be the same object.
        adapts: Whether it was no tensor, so that its floats take the models' precision.
    """

    def __init__(self, data: Any, name: str) -> None:
        self.name, self.is_shared, self.data = name, not isinstance(data, Each), data
        values = [data] if self.is_shared else data.values
        if is_stack := isinstance(values, Tensor | np.ndarray):
            _refuse_several_axes(data, name)
        sources = [values] if is_stack else [data] if self.is_shared else list(data)
        self.adapts = not any(isinstance(source, Tensor) for source in sources)
        distinct = {id(source): source for source in sources}
        self._pairs = {key: (source, _tensor_of(source, name)) for key, source in distinct.items()}
        self.tensors = [self._pairs[id(source)][1] for source in sources]
        if is_stack:
            self.tensors = list(self.tensors[0].movedim(data.dim, 0).unbind())
        if any(tensor.dim() == 0 for tensor in self.tensors):
            raise ValueError(
                f"{name} is a single number, and has no samples.\nGive it a value for each sample, "
                "or bind it to the loss, as with functools.partial."
            )

    def reread(self) -> None:
        """Copy the present values of the user's arrays and tables into their tensors."""
        for source, tensor in self._pairs.values():
            if not isinstance(source, Tensor):
                new, old = _array_of(source, self.name), tensor.numpy()
                if new.shape != old.shape or _dtype_for(new) != old.dtype:
                    raise ValueError(
                        f"{self.name} has changed from {old.dtype} of shape {old.shape} to "
                        f"{new.dtype} of shape {new.shape}.\nBuild the Batches anew."
                    )
                old[...] = new

    def labels_of(self, model: int) -> Any:
        """Return the index that pandas or xarray has for a model's samples, or None."""
        data = self.data
        if self.is_shared:
            return sample_labels(data)
        if isinstance(data.values, list | dict):
            return sample_labels(data[model])
        return sample_labels(data.labelled, int(data.dim % data.values.ndim == 0))

    def of(self, model: int) -> Tensor:
        return self.tensors[0 if self.is_shared else model]

    def checksum(self) -> list[Any]:
        """Return the shape, the dtype and a checksum of all values of each model's data."""
        distinct = {id(tensor): tensor for tensor in self.tensors}
        sums = {key: arrays.checksum(tensor) for key, tensor in distinct.items()}
        return [(tuple(tensor.shape), tensor.dtype, sums[id(tensor)]) for tensor in self.tensors]

    def sampled_checksum(self) -> int:
        """Return a checksum of the shapes and of some values, as checkpoints of format 1 have."""
        checksum = 0
        for tensor in self.tensors:
            step = max(1, len(tensor) // _SAMPLED_ROWS)
            some = tensor[::step][:_SAMPLED_ROWS].flatten()
            some = some[:: max(1, len(some) // _SAMPLED_VALUES)].to(CPU, torch.complex128)
            sample = f"{tuple(tensor.shape)}".encode() + some.numpy().tobytes()
            checksum = zlib.crc32(sample, checksum)
        return checksum


def sample_labels(value: Any, axis: int = 0) -> Any:
    if hasattr(value, "indexes"):
        return value.indexes.get(value.dims[axis])
    return value.axes[axis] if hasattr(value, "axes") else None


def refuse_mispaired(columns: Sequence[Column], rows: Any, count: int) -> None:
    """Raise if two tables, or a table and a mask, have the same labels in another order."""
    is_apart = isinstance(rows, Each) or not all(column.is_shared for column in columns)
    for model in range(count if is_apart else 1):
        labels = [(column.name, column.labels_of(model)) for column in columns]
        mask = (
            rows[model] if isinstance(rows, Each) and isinstance(rows.values, list | dict) else rows
        )
        if hasattr(mask, "axes") and np.asarray(mask).dtype == bool:
            labels.append(("rows", sample_labels(mask)))
        indexed = [(name, index) for name, index in labels if index is not None]
        for (name, index), (other_name, other) in combinations(indexed, 2):
            if not index.equals(other):
                arrays.refuse_other_order(index, other, f"{name} and {other_name}")


def _refuse_several_axes(each: Each, name: str) -> None:
    if isinstance(each.dim, tuple):
        raise ValueError(
            f"{name} has dim={each.dim}, but models lie along one axis.\nFlatten those into one."
        )


def _tensor_of(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        if not is_plain(value := value.detach()):
            raise TypeError(f"{name} is a sparse, nested or subclassed tensor.\nPass a plain one.")
        return value
    array = _array_of(value, name)
    return arrays.tensor_of(array.astype(_dtype_for(array), order="C"))


def _dtype_for(array: np.ndarray) -> np.dtype:
    """Return the dtype for an array's tensor. Integers become int64, but images stay bytes.

    Losses and embeddings take no narrower labels.
    """
    is_widened = array.dtype.kind in "iu" and array.dtype != np.uint8
    return np.dtype(np.int64) if is_widened else array.dtype.newbyteorder("=")


def _array_of(value: Any, name: str) -> np.ndarray:
    if not (arrays.is_array(value) or isinstance(value, Sequence)) or isinstance(value, str):
        raise TypeError(
            f"{name} is a {type(value).__name__}.\nPass tensors, arrays or data frames with "
            "samples on the first axis, each as an argument of its own."
        )
    if isinstance(value, Sequence) and value and isinstance(value[0], Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__} of tensors.\nPass them as arguments of their own, "
            "stack them if they are samples, or wrap them in Each if they belong to the models."
        )
    array = arrays.array_of(value, name)
    if np.ma.is_masked(array):
        raise ValueError(
            f"{name} has masked values.\nFill them, or leave their samples out with rows=."
        )
    return array


def models_in(arguments: Sequence[tuple[str, Any]]) -> tuple[int | None, list[str] | None]:
    """Return the number and the names of the models that the ``Each`` among the arguments imply."""
    marked = [(name, value) for name, value in arguments if isinstance(value, Each)]
    names = next((list(each.values) for _, each in marked if isinstance(each.values, dict)), None)
    for name, each in marked:
        if len(each) != len(marked[0][1]) or not len(each):
            raise ValueError(
                f"{marked[0][0]} is for {len(marked[0][1])} models, and {name} for {len(each)}.\n"
                "Give every Each one value for each model."
            )
        if names is not None and (not isinstance(each.values, dict) or list(each.values) != names):
            raise ValueError(
                f"{name} does not have the names {names}, in that order.\n"
                "Give every Each the same names, or none."
            )
    return len(marked[0][1]) if marked else None, names


def common_length(columns: Sequence[Column], model: int, whose: str) -> int:
    first = columns[0]
    for column in columns:
        if len(column.of(model)) != len(first.of(model)):
            raise ValueError(
                f"{first.name} has {len(first.of(model))} samples{whose}, but {column.name} has "
                f"{len(column.of(model))}.\nGive all the same length on their first axis."
            )
    return len(first.of(model))


def rows_for(index: Any, length: int, whose: str) -> np.ndarray:
    """Return row numbers from an index of any kind: None, a slice, a mask, or integers."""
    if index is None or isinstance(index, slice):
        return np.arange(length)[slice(None) if index is None else index]
    index = index.detach().cpu() if isinstance(index, Tensor) else index
    rows = arrays.array_of(index, f"rows{whose}")
    if rows.ndim != 1 or np.ma.is_masked(rows):
        raise ValueError(
            f"rows{whose} has the shape {rows.shape}{', and a mask' * np.ma.is_masked(rows)}.\n"
            "Pass one index, or Each of indices with one for each model."
        )
    if rows.dtype == bool:
        if len(rows) != length:
            raise ValueError(
                f"rows{whose} is a mask of {len(rows)} samples, but there are {length}."
            )
        return np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"rows{whose} holds {rows.dtype}.\nPass integers, or a mask of booleans.")
    for row in rows[(rows >= length) | (rows < -length)][:1]:
        raise ValueError(f"rows{whose} has the row {row}, out of range for {length} samples.")
    return np.asarray(rows, np.int64) % max(1, length)
