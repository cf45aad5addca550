"""The names and coordinates of the axes that count problems, as pandas or xarray gave them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..arrays import refuse_other_order
from ..each import Each


class Labels(NamedTuple):
    """An axis without a name has None. A coordinate is its dimensions, values and attributes."""

    dims: tuple[Any, ...]
    coords: dict[Any, tuple[tuple[Any, ...], np.ndarray, dict[Any, Any]]]

    @classmethod
    def of(cls, labelled: Sequence[Each], shape: tuple[int, ...]) -> "Labels":
        dims: list[Any] = [None] * len(shape)
        coords: dict[Any, Any] = {}
        firsts: dict[int, np.ndarray] = {}
        for each in labelled:
            names, own = _read(each.labelled)
            places = range(len(shape) - len(each.dims), len(shape))
            kept = {}
            for axis, place, size in zip(each.dims, places, each.shape, strict=True):
                if size == shape[place] and names[axis] in own:
                    index = own[names[axis]][1]
                    refuse_other_order(firsts.setdefault(place, index), index, "two Each")
                if size == shape[place] and dims[place] in (None, names[axis]):
                    dims[place] = kept[names[axis]] = names[axis]
            coords = {name: c for name, c in own.items() if set(c[0]) <= kept.keys()} | coords
        # A start that was picked from the data has the sample's coordinate, which is not the fit's.
        others = {name for each in labelled for name in getattr(each.labelled, "dims", ())} - {
            *dims
        }
        return cls(tuple(dims), {name: c for name, c in coords.items() if name not in others})

    def named(self) -> tuple[Any, ...]:
        if self.dims == (None,):
            return ("problem",)
        return tuple(f"dim_{i}" if own is None else own for i, own in enumerate(self.dims))

    def without(self, axis: int) -> "Labels":
        gone, dims = self.dims[axis], list(self.dims)
        del dims[axis]
        return Labels(tuple(dims), {name: c for name, c in self.coords.items() if gone not in c[0]})


def _read(value: Any) -> tuple[Sequence[Any], dict[Any, Any]]:
    if hasattr(value, "coords"):
        coords = value.coords.items()
        return value.dims, {name: (c.dims, c.to_numpy(), dict(c.attrs)) for name, c in coords}
    indices = getattr(value, "axes", ())
    names = [own.name or usual for own, usual in zip(indices, ("index", "columns"), strict=False)]
    pairs = zip(names, indices, strict=True)
    return names or [None] * np.ndim(value), {n: ((n,), own.to_numpy(), {}) for n, own in pairs}
