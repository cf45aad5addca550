"""Align a solver's inputs by their pandas, xarray or dict labels, and keep those for the result."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core import trees
from ...core.arrays import refuse_other_order
from ...core.each import Each


class Labels(NamedTuple):
    """The names and coordinates of the problems' axes, as in xarray.

    An axis without a name has None. A coordinate is its dimensions, values and attributes.
    """

    dims: tuple[Any, ...]
    coords: dict[Any, tuple[tuple[Any, ...], np.ndarray, dict[Any, Any]]]

    @classmethod
    def of(cls, labelled: Sequence[Each], shape: tuple[int, ...]) -> "Labels":
        dims: list[Any] = [None] * len(shape)
        coords: dict[Any, Any] = {}
        firsts: dict[int, np.ndarray] = {}
        for each in labelled:
            names, coordinates = _read(each.labelled)
            places = range(len(shape) - len(each.dims), len(shape))
            kept = {}
            for axis, place, size in zip(each.dims, places, each.shape, strict=True):
                if size == shape[place] and names[axis] in coordinates:
                    index = coordinates[names[axis]][1]
                    refuse_other_order(firsts.setdefault(place, index), index, "two Each")
                if size == shape[place] and dims[place] in (None, names[axis]):
                    dims[place] = kept[names[axis]] = names[axis]
            coords = {n: c for n, c in coordinates.items() if set(c[0]) <= kept.keys()} | coords
        # A start that was picked from the data has the sample's coordinate, which is not the fit's.
        others = {dim for each in labelled for dim in getattr(each.labelled, "dims", ())} - {*dims}
        return cls(tuple(dims), {name: c for name, c in coords.items() if name not in others})

    def named(self) -> tuple[Any, ...]:
        if self.dims == (None,):
            return ("problem",)
        return tuple(f"dim_{i}" if name is None else name for i, name in enumerate(self.dims))

    def without(self, axis: int) -> "Labels":
        gone, dims = self.dims[axis], list(self.dims)
        del dims[axis]
        return Labels(tuple(dims), {name: c for name, c in self.coords.items() if gone not in c[0]})


def matched(arguments: Any, data: Any) -> Any:
    """Reorder all labelled ``Each`` in the arguments to match the first one in ``data``.

    Dicts come in the order of the first dict.
    """
    labelled, leading = (
        [leaf for leaf in trees.leaves(tree, (Each,)) if isinstance(leaf, Each) and _keys_of(leaf)]
        for tree in (arguments, data)
    )
    if leading and isinstance(leading[0].values, dict):
        leading = [each for each in labelled if isinstance(each.values, dict)][:1]
    orders: dict[tuple[int, int], list[list[Any]]] = {}
    reordered = {}
    for each in {id(each): each for each in (*leading, *labelled)}.values():
        moved = each
        for place, keys in _keys_of(each).items():
            earlier = orders.setdefault((place, len(keys)), [])
            wanted = _order_for(keys, earlier)
            earlier.append(wanted)
            moved = moved if wanted is keys else _reordered(moved, each.dims[place], keys, wanted)
        reordered[id(each)] = moved
    return trees.map_leaves(lambda leaf: reordered.get(id(leaf), leaf), arguments, (Each,))


def _keys_of(each: Each) -> dict[int, list[Any]]:
    """Return the labels of each axis of an ``Each``, by the axis's position from the right."""
    if isinstance(each.values, dict):
        keys = {-1: list(each.values)}
    elif each.labelled is not None:
        names, coords = _read(each.labelled)
        axes = enumerate(each.dims, -len(each.dims))
        keys = {
            place: list(coords[names[axis]][1]) for place, axis in axes if names[axis] in coords
        }
    else:
        return {}
    # NaN is a label like any other, but does not equal itself.
    return {
        place: [None if isinstance(key, float) and np.isnan(key) else key for key in labels]
        for place, labels in keys.items()
        if len(labels) > 1
    }


def _order_for(keys: list[Any], earlier: list[list[Any]]) -> list[Any]:
    """Return an earlier order of the same labels, or else ``keys``. Raise if they conflict.

    The labels 0, 1, 2, ... may be mere positions, and conflict with none.
    """
    places = list(range(len(keys)))
    for order in earlier:
        if order == keys:
            return keys
        if set(order) == set(keys):
            if len(set(keys)) == len(keys):
                return order
            raise ValueError("two Each have repeated labels in another order.\nAlign them first.")
        if places not in (order, keys):
            only = [sorted(map(str, {*a} - {*b}))[:5] for a, b in ((order, keys), (keys, order))]
            raise ValueError(
                f"two Each differ in their labels: one has {only[0]}, and the other {only[1]}.\n"
                "Give every Each the same names, or pass .to_numpy() to match by position."
            )
    return keys


def _reordered(each: Each, axis: int, keys: list[Any], wanted: list[Any]) -> Each:
    places = {key: place for place, key in enumerate(keys)}
    order, other = [places[key] for key in wanted], copy.copy(each)
    if isinstance(each.values, dict):
        items = list(each.values.items())
        other.values = dict(items[place] for place in order)
    else:
        other.values = each.values.take(order, axis)
    if each.labelled is not None:
        other.labelled = taken(each.labelled, axis, order)
    return other


def taken(table: Any, axis: int, index: int | list[int]) -> Any:
    """Index one axis of a pandas or xarray object by position."""
    by_position = getattr(table, "iloc", table)
    before = (slice(None),) * (axis % table.ndim)
    return by_position[(*before, index) if before else index]


def _read(value: Any) -> tuple[Sequence[Any], dict[Any, Any]]:
    """Return the dimension names and the coordinates of a pandas or xarray object."""
    if hasattr(value, "coords"):
        coords = value.coords.items()
        return value.dims, {name: (c.dims, c.to_numpy(), dict(c.attrs)) for name, c in coords}
    indices = getattr(value, "axes", ())
    names = [axis.name or usual for axis, usual in zip(indices, ("index", "columns"), strict=False)]
    pairs = zip(names, indices, strict=True)
    return names or [None] * np.ndim(value), {n: ((n,), index.to_numpy(), {}) for n, index in pairs}
