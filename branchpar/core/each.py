"""``Each``, ``Args`` and ``NoChunk``: marks on arguments, which say who gets what."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from . import arrays, trees
from .pickles import public
from .placement import plural_of
from .trees import Call


@public
@dataclass(init=False, repr=False, eq=False)
class Args:
    """Several arguments for one branch or model. Inside ``Each``, they are unpacked into its call.

    >>> Each({"image": Args(1, scale=2), "text": Args(mask=None)})["image"]
    Args(1, scale=2)
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        keywords = (f"{name}={value!r}" for name, value in self.kwargs.items())
        return f"Args({', '.join([*map(repr, self.args), *keywords])})"


@public
@dataclass(init=False, repr=False, eq=False)
class Each:
    """One value for each branch, model or problem. Any other argument goes to all of them.

    >>> import torch
    >>> list(Each(torch.tensor([[1, 2], [3, 4]]), dim=1))
    [tensor([1, 3]), tensor([2, 4])]

    Args:
        values: A sequence, a mapping by name, a ``groupby``, or a tensor, array or table to split.
        dim: The axis to split along, by number or xarray's name. The solvers also take several.
    """

    values: Any
    dim: Any

    labelled = None  # An object of pandas or xarray that the values came from.

    def __init__(self, values: Any, dim: int | str | tuple[int | str, ...] = 0) -> None:
        if hasattr(type(values), "ngroups"):
            values, self.labelled = _groups_of(values)
        elif arrays.is_array(values) and not isinstance(values, np.ndarray | Mapping | Sequence):
            self.labelled, values = values, arrays.array_of(values, "Each")
            dims = dim if isinstance(dim, tuple) else (dim,)
            dim = tuple(arrays.axis_of(self.labelled, axis) for axis in dims)
        if isinstance(values, (Tensor, np.ndarray)):
            dims = dim if isinstance(dim, tuple) else (dim,)
            dim = dims[0] if len(dims) == 1 else dim
            rank = values.ndim
            valid = {axis % rank for axis in dims if isinstance(axis, int) and -rank <= axis < rank}
            if not dims or len(valid) < len(dims):
                raise ValueError(
                    f"Each cannot split shape {tuple(values.shape)} along dim={dim!r}.\n"
                    "Name the axis that has one entry for each branch, model or problem."
                )
        elif isinstance(values, (Mapping, nn.ModuleDict)):
            values = dict(values.items())
        elif isinstance(values, (Sequence, nn.ModuleList)) and not isinstance(values, (str, bytes)):
            values = list(values)
        else:
            raise TypeError(
                f"Each takes a sequence, a mapping, a tensor or an array, not "
                f"{type(values).__name__}.\nTo give all the same value, pass it as it is."
            )
        if dim != 0 and isinstance(values, (list, dict)):
            raise ValueError(f"dim={dim!r} applies only when Each splits a tensor or an array.")
        self.values = values
        self.dim = dim

    @property
    def dims(self) -> tuple[int, ...]:
        return self.dim if isinstance(self.dim, tuple) else (self.dim,)

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes that the values are split along."""
        if isinstance(self.values, (list, dict)):
            return (len(self.values),)
        return tuple([int(self.values.shape[axis]) for axis in self.dims])

    def __len__(self) -> int:
        return prod(self.shape)

    def __getitem__(self, key: int | str) -> Any:
        values: Any = self.values
        if isinstance(values, dict):
            by_position = isinstance(key, int) and key not in values
            return values[list(values)[int(key)] if by_position else key]
        if isinstance(values, list):
            return values[key]  # type: ignore[index]
        if isinstance(self.dim, tuple):
            index: list[Any] = [slice(None)] * values.ndim
            places = np.unravel_index(range(len(self))[int(key)], self.shape)
            for axis, place in zip(self.dim, places, strict=True):
                index[axis] = int(place)
            return values[tuple(index)]
        return values[(slice(None),) * (self.dim % values.ndim) + (key,)]

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.values, dict):
            return iter(self.values.values())
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Each({self.values!r}{f', dim={self.dim}' if self.dim else ''})"


@public
@dataclass(eq=False)
class NoChunk:
    """An argument that every chunk of a batch gets whole, such as a mask that all samples share."""

    value: Any

    _is_used = False  # Until one is made, no call has to be searched for it.

    def __post_init__(self) -> None:
        NoChunk._is_used = True

    def __reduce__(self) -> tuple[Any, ...]:
        return NoChunk, (self.value,)  # One from a loader's worker has to count too.


def unchunked(call: Call) -> Call:
    """Return the call with each ``NoChunk`` replaced by its value."""
    if not NoChunk._is_used or trees.is_flat(call):
        return call
    return trees.map_leaves(lambda x: x.value if isinstance(x, NoChunk) else x, call, (NoChunk,))


def _groups_of(groupby: Any) -> tuple[dict[Any, Any], Any]:
    """Return a pandas ``groupby``'s groups by key, and a series indexed by those keys, or None."""
    groups, sizes = dict(iter(groupby)), groupby.size()
    if sizes.ndim != 1 or len(sizes) != len(groups):
        return groups, None
    return dict(zip(sizes.index, groups.values(), strict=True)), sizes


_MARKS = (Each, Args)
# The ids of the tensors that a call gives to every branch. Without an Each, that is all of them.
Common = set[int] | Literal["all"]


def split_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]
) -> tuple[list[Call], Common]:
    """Split a call into each branch's arguments. Also return the ids of the shared tensors."""
    if not any(map(trees.unpack, (*args, *kwargs.values()))):
        return [(args, kwargs)] * len(names), "all"
    if not kwargs and (rows := split_tensors(args, names)) is not None:
        return [(row, {}) for row in rows], {id(arg) for arg in args if type(arg) is Tensor}
    common: set[int] = set()

    def note(tensor: Tensor) -> Tensor:
        common.add(id(tensor))
        return tensor

    calls = [call_for(args, kwargs, names, index, note) for index in range(len(names))]
    is_marked = any(isinstance(leaf, _MARKS) for leaf in trees.leaves((args, kwargs), _MARKS))
    return calls, common if is_marked else "all"


def split_tensors(args: tuple[Any, ...], names: Sequence[str]) -> list[tuple[Any, ...]] | None:
    """Quickly split a call of only tensors or ``Each`` of tensors by branch. Else return None."""
    columns: list[Sequence[Tensor]] = []
    for arg in args:
        if type(arg) is Tensor:
            columns.append([arg] * len(names))
        elif type(arg) is not Each or type(arg.dim) is not int or len(arg) != len(names):
            return None
        elif type(arg.values) is list and all(type(value) is Tensor for value in arg.values):
            columns.append(arg.values)
        elif type(arg.values) is Tensor and not arg.values.requires_grad:
            columns.append([arg.values.select(arg.dim, index) for index in range(len(names))])
        else:
            return None
    return list(zip(*columns, strict=True)) if columns else None


def call_for(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    names: Sequence[str],
    index: int,
    share: Callable[[Tensor], Tensor],
) -> Call:
    """Return one branch's arguments. The tensors that are given to all pass through ``share``."""
    select = partial(_select, names, index, share)
    if not kwargs and all(type(v.values if type(v) is Each else v) is Tensor for v in args):
        return tuple(map(select, args)), {}  # Just tensors, whole or split, need no walk.
    return splice(*trees.map_leaves(select, (args, kwargs), _MARKS, always_copy=True))


def _select(
    names: Sequence[str], index: int, share: Callable[[Tensor], Tensor] | None, leaf: Any
) -> Any:
    if isinstance(leaf, Each):
        check_fit(leaf, names)
        chosen = leaf[names[index] if isinstance(leaf.values, dict) else index]
        if not any(isinstance(inner, _MARKS) for inner in trees.leaves(chosen, _MARKS)):
            return chosen
        return trees.map_leaves(
            partial(_select, names, index, None), chosen, _MARKS, always_copy=True
        )
    if isinstance(leaf, Args):
        select = partial(_select, names, index, share)
        parts = leaf.args, leaf.kwargs
        args, kwargs = trees.map_leaves(
            select, parts, _MARKS, always_copy=share is not None or torch.compiler.is_compiling()
        )
        return Args(*args, **kwargs)
    return share(leaf) if share is not None and isinstance(leaf, Tensor) else leaf


def check_fit(each: Each, names: Sequence[str], noun: str = "branch", what: str = "Each") -> None:
    """Raise unless the ``Each`` has exactly one value for each of the named branches or models."""
    if isinstance(each.dim, tuple):
        raise ValueError(
            f"{what} has dim={each.dim}, but {plural_of(noun)} lie along one axis.\n"
            "Flatten those axes into one."
        )
    if isinstance(each.values, dict):
        if set(each.values) != set(names):
            raise ValueError(
                f"{what} has the names {list(each.values)}, but the {plural_of(noun)} are "
                f"{list(names)}.\nGive one value under each {noun}'s name, or a sequence in their "
                "order."
            )
    elif len(each) != len(names):
        source = ""
        if not isinstance(each.values, list):
            source = f" (shape {tuple(each.values.shape)}, dim={each.dim})"
        raise ValueError(
            f"{what} holds {len(each)} values{source}, but there are {len(names)} "
            f"{plural_of(noun)}.\nGive one value for each {noun}."
        )


def splice(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Unpack each positional ``Args`` into the call's positional and keyword arguments."""
    positional: list[Any] = []
    for value in args:
        if not isinstance(value, Args):
            positional.append(value)
            continue
        if repeated := [name for name in value.kwargs if name in kwargs]:
            raise TypeError(f"the keywords {repeated} are given twice, once inside Args.")
        positional += value.args
        kwargs = {**kwargs, **value.kwargs}
    if any(isinstance(leaf, Args) for leaf in trees.leaves((positional, kwargs), _MARKS)):
        raise TypeError(
            "Args stands for whole arguments, so it cannot be a keyword or sit in a container.\n"
            "Pass it by position: module(Each([Args(...), Args(...)]))."
        )
    return tuple(positional), kwargs
