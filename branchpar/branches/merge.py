"""Combine the outputs of several branches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core import internals, trees

_DEFAULT_DIMS = {"cat": 1, "stack": 0, "sum": None, "mean": None}


@dataclass(frozen=True)
class Merge:
    """Combines branch outputs with "cat", "stack", "sum", "mean" or a function, if one is given."""

    how: str | Callable[[Any], Any] | None = None
    dim: int | None = None

    @classmethod
    def checked(cls, how: Any, dim: Any) -> "Merge":
        if not (how is None or callable(how) or (isinstance(how, str) and how in _DEFAULT_DIMS)):
            raise ValueError(
                f"merge={how!r} is unknown.\n"
                f"Choose one of {', '.join(map(repr, _DEFAULT_DIMS))}, a function, or None."
            )
        if isinstance(how, nn.Module) and (names := list(how.state_dict())):
            raise ValueError(
                f"merge is a {type(how).__name__} with parameters or buffers ({names[0]}, ...), "
                "which would be neither trained nor saved.\nMake it the next layer of the model."
            )
        default = _DEFAULT_DIMS[how] if isinstance(how, str) else None
        if dim is not None and (default is None or not isinstance(dim, int)):
            raise ValueError(
                f"dim={dim!r} does not fit merge={how!r}.\n"
                'Give an integer dim with merge="cat" or "stack", and none otherwise.'
            )
        return cls(how, default if dim is None else dim)

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.how, str)

    def __call__(self, outputs: Sequence[Any], names: Sequence[str], *, named: bool) -> Any:
        if isinstance(self.how, str):
            return self._leaf_by_leaf(outputs, names)
        gathered = dict(zip(names, outputs, strict=True)) if named else tuple(outputs)
        return gathered if self.how is None else self.how(gathered)

    def _leaf_by_leaf(self, values: Sequence[Any], names: Sequence[str]) -> Any:
        if all(isinstance(value, Tensor) for value in values):
            try:
                return self._tensors(values)
            except (RuntimeError, IndexError) as error:
                shapes = _by_name(names, [tuple(value.shape) for value in values])
                error.add_note(f"Raised by merge={self.how!r}, on the branches' outputs {shapes}.")
                raise
        if all(value is None for value in values):
            return None
        first = values[0]
        if all(isinstance(value, PackedSequence) for value in values):
            if not all(torch.equal(value.batch_sizes, first.batch_sizes) for value in values):
                raise ValueError(f"merge={self.how!r} needs packed sequences of the same lengths.")
            return first._replace(data=self._leaf_by_leaf([value.data for value in values], names))
        if all(isinstance(value, Mapping) and set(value) == set(first) for value in values):
            merged = [self._leaf_by_leaf([value[key] for value in values], names) for key in first]
            return trees.repack(first, tuple(first), merged)
        opened = [parts for parts in map(trees.unpack, values) if parts is not None]
        forms = {(len(children), repr(context)) for children, context in opened}
        if len(opened) < len(values) or len(forms) > 1:
            kinds = _by_name(names, [type(value).__name__ for value in values])
            raise TypeError(
                f"merge={self.how!r} needs tensors, or containers of the same form, but the "
                f"branches returned {kinds}.\nPass a function as merge."
            )
        columns = zip(*(children for children, _ in opened), strict=True)
        return trees.repack(first, opened[0][1], [self._leaf_by_leaf(c, names) for c in columns])

    def of_rows(self, rows: Tensor) -> Tensor:
        """Merge floating-point outputs that are stacked along dim 0, into a new tensor."""
        if self.dim is None:
            return rows.sum(0, dtype=rows.dtype) if self.how == "sum" else rows.mean(0)
        dim = self.dim % (rows.dim() - (self.how == "cat"))
        moved = rows.movedim(0, dim).clone(memory_format=torch.contiguous_format)
        if self.how == "stack":
            return moved
        shape = *moved.shape[:dim], moved.shape[dim] * moved.shape[dim + 1], *moved.shape[dim + 2 :]
        return internals.view_without_base(moved, shape)

    def _tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.dim is not None:
            return (torch.cat if self.how == "cat" else torch.stack)(list(tensors), self.dim)
        total = reduce(add, tensors)
        return total if self.how == "sum" else total / len(tensors)


def _by_name(names: Sequence[str], values: Sequence[object]) -> str:
    return ", ".join(f"{name!r}: {value}" for name, value in zip(names, values, strict=True))
