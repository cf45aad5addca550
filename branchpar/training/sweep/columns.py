"""Check what ``Batches`` is given: columns of data, and the rows that each model gets."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import arrays
from ...each import Each
from ...placement import CPU, is_plain

_SAMPLED_ROWS, _SAMPLED_VALUES = 64, 256


class Column:
    """One argument of the step, for all models or for each. Samples are on the first axis.

    Attributes:
        tensors: One for all models, or one for each. Several may be the same object.
        stack: The tensor that ``Each`` has split, with the models first.
        adapts: Whether it was no tensor, so that its floats take the models' precision.
    """

    def __init__(self, given: Any, name: str) -> None:
        self.name, self.is_shared = name, not isinstance(given, Each)
        self.stack: Tensor | None = None
        values = [given] if self.is_shared else given.values
        if isinstance(values, Tensor | np.ndarray):
            _refuse_several_axes(given, name)
            self.adapts = not isinstance(values, Tensor)
            self.stack = _tensor_of(values, name).movedim(given.dim, 0)
            self.tensors = list(self.stack.unbind())
        else:
            values = list(values.values() if isinstance(values, dict) else values)
            self.adapts = not any(isinstance(own, Tensor) for own in values)
            distinct = {id(own): own for own in values}
            known = {key: _tensor_of(own, name) for key, own in distinct.items()}
            self.tensors = [known[id(own)] for own in values]
        if any(own.dim() == 0 for own in self.tensors):
            raise ValueError(
                f"{name} is a single number, and has no samples.\nGive it a value for each sample, "
                "or bind it to the loss, as with functools.partial."
            )

    def of(self, model: int) -> Tensor:
        return self.tensors[0 if self.is_shared else model]

    def fingerprint(self) -> int:
        """Return a checksum of the shapes, and of some values."""
        found = 0
        for tensor in self.tensors:
            step = max(1, len(tensor) // _SAMPLED_ROWS)
            some = tensor[::step][:_SAMPLED_ROWS].flatten()
            some = some[:: max(1, len(some) // _SAMPLED_VALUES)].to(CPU, torch.complex128)
            found = zlib.crc32(f"{tuple(tensor.shape)}".encode() + some.numpy().tobytes(), found)
        return found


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
    # Losses and embeddings take no narrower labels, but images stay bytes.
    is_widened = array.dtype.kind in "iu" and array.dtype != np.uint8
    return arrays.tensor_of(array.astype(np.int64 if is_widened else array.dtype, order="C"))


def models_in(given: Sequence[tuple[str, Any]]) -> tuple[int | None, list[str] | None]:
    """Return how many models the ``Each`` among some named values are for, and any names."""
    marked = [(name, value) for name, value in given if isinstance(value, Each)]
    names = next((list(own.values) for _, own in marked if isinstance(own.values, dict)), None)
    for name, own in marked:
        if len(own) != len(marked[0][1]) or not len(own):
            raise ValueError(
                f"{marked[0][0]} is for {len(marked[0][1])} models, and {name} for {len(own)}.\n"
                "Give every Each one value for each model."
            )
        if names is not None and (not isinstance(own.values, dict) or list(own.values) != names):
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


def rows_for(given: Any, length: int, whose: str) -> np.ndarray:
    """Return positions from an index of any kind: a slice, a mask, or numbers."""
    if given is None or isinstance(given, slice):
        return np.arange(length)[slice(None) if given is None else given]
    given = given.detach().cpu() if isinstance(given, Tensor) else given
    rows = arrays.array_of(given, f"rows{whose}")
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
