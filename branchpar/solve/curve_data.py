"""Turn the data of ``curve_fit`` into arguments, with ``Each`` where problems differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import arrays, trees
from ..arrays import refuse_other_order
from ..each import Each
from .data import data_of, is_number


def _is_named(value: Any) -> bool:
    return hasattr(value, "coords") and hasattr(value, "dims")


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return arrays.tensor_of(arrays.array_of(value, name))


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else np.shape(value)


def shape_for_one(value: Any) -> tuple[int | None, ...]:
    """None stands for the sizes of an ``Each`` that has no values, or ``Each`` as its values."""
    if not isinstance(value, Each):
        return shape_of(value)
    return shape_of(value[0]) if len(value) and not isinstance(value[0], Each) else (None,)


class CurveData:
    """``ydata`` has the samples along one axis, and each other axis counts problems.

    Attributes:
        axes: Those other axes.
        dims: The names of all axes of problems, if ``ydata`` has names. Those that only other
            arguments have, as for several starts, come first.
        samples: How many each problem has, or None if they differ.
    """

    def __init__(self, ydata: Any, dim: Any, others: Any) -> None:
        if hasattr(ydata, "data_vars"):
            raise TypeError(
                f"ydata is a Dataset.\nPick one of its variables: {list(ydata.data_vars)}."
            )
        self.axes: tuple[int, ...] = ()
        self.given, self.samples, self.dims = ydata, None, None
        if isinstance(ydata, Each):
            return
        if not isinstance(ydata, Tensor) and not arrays.is_array(ydata):
            self.given = ydata = arrays.array_of(ydata, "ydata")
        self.shape, axis = tuple(ydata.shape), arrays.axis_of(ydata, dim)
        if not isinstance(axis, int | np.integer) or not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"dim is {dim!r}, but ydata has shape {self.shape}.")
        self._axis = int(axis) % len(self.shape)
        self.samples = self.shape[self._axis]
        self.axes = tuple(own for own in range(len(self.shape)) if own != self._axis)
        if _is_named(ydata):
            named = [own for own in trees.leaves(others) if _is_named(own)]
            extra = dict.fromkeys(d for own in named for d in own.dims if d not in ydata.dims)
            self.dims = (*extra, *(ydata.dims[own] for own in self.axes))

    def y(self) -> Any:
        return Each(self.given, self.axes) if self.axes else self.given

    def x(self, xdata: Any) -> Any:
        found = self._predictor(xdata)
        parts = trees.leaves(found, (Each, list))
        are_single = [not shape_for_one(own) for own in parts]
        if (self.samples or 0) > 1 and all(are_single) and any(isinstance(p, Each) for p in parts):
            axis = repr(self.given.dims[self._axis]) if self.dims else f"axis {self._axis}"
            raise ValueError(
                f"xdata does not vary along {axis}, where ydata has its samples.\nSay with dim "
                "which axis has the samples."
            )
        return found

    def _predictor(self, xdata: Any) -> Any:
        if isinstance(xdata, str):
            if xdata not in (coords := getattr(self.given, "coords", {})):
                raise ValueError(f"xdata is {xdata!r}, but ydata's coordinates are {list(coords)}.")
            xdata = coords[xdata]
        if isinstance(xdata, tuple) and not all(map(is_number, xdata)):
            return tuple(map(self._predictor, xdata))
        if isinstance(xdata, range | tuple):
            xdata = list(xdata)
        self._check_order(xdata, "xdata")
        xdata = self.by_name(xdata, "xdata")
        if not isinstance(xdata, Each) and data_of(xdata, "xdata") is None:
            arrays.array_of(xdata, "xdata")  # It says why these are no numbers.
        shape = shape_for_one(xdata)
        if self.samples is not None and shape and None not in shape and self.samples not in shape:
            raise ValueError(
                f"xdata has shape {shape}, but ydata has {self.samples} samples along axis "
                f"{self._axis} of {self.shape}.\nSay with dim which axis has the samples."
            )
        return xdata

    def _check_order(self, value: Any, name: str) -> None:
        """A series of pandas runs along the samples, and a data frame is like ``ydata``."""
        ours, theirs = getattr(self.given, "axes", ()), getattr(value, "axes", ())
        ours = [ours[self._axis]] if len(theirs) < len(ours) else ours
        for first, second in zip(ours, theirs, strict=False):
            refuse_other_order(first, second, f"{name} and ydata")

    def sigma(self, sigma: Any) -> Any:
        """One of ``ydata``'s shape has a value for each problem and sample."""
        self._check_order(sigma, "sigma")
        if self.axes and not _is_named(sigma) and not isinstance(sigma, Each) and sigma is not None:
            shape = shape_of(sigma)
            if shape == self.shape == (self.samples,) * 2:
                raise ValueError(
                    f"sigma has shape {shape}, which could be ydata's or a covariance's.\nPass "
                    "Each(sigma) for a row for each problem, or Each(sigma[None]) for a covariance."
                )
            if len(shape) == len(self.shape) and all(
                a in (1, b) for a, b in zip(shape, self.shape, strict=True)
            ):
                is_list = isinstance(sigma, list)
                return Each(arrays.array_of(sigma, "sigma") if is_list else sigma, self.axes)
        return self.by_name(sigma, "sigma")

    def by_name(self, value: Any, name: str) -> Any:
        """Split an object of xarray along the dimensions that count problems."""
        if self.dims is None or not _is_named(value):
            return value
        for dim in set(value.dims) & set(self.given.dims):
            ours, theirs = self.given.indexes.get(dim), value.indexes.get(dim)
            if value.sizes[dim] != self.given.sizes[dim] or not (
                ours is None or theirs is None or ours.equals(theirs)
            ):
                raise ValueError(f"{name} and ydata differ along {dim!r}.\nAlign them first.")
        if not set(value.dims) & set(self.dims):
            return value
        spread = value.expand_dims([dim for dim in self.dims if dim not in value.dims])
        return Each(spread, self.dims)


def arrays_in(value: Any, name: str) -> list[Tensor]:
    """Return all numbers of an argument, without those that are masked."""
    if isinstance(value, Each):
        parts = value.values.values() if isinstance(value.values, Mapping) else value.values
        return arrays_in(tuple(parts) if isinstance(value.values, list | Mapping) else parts, name)
    if isinstance(value, tuple):
        return [own for part in value for own in arrays_in(part, name)]
    if value is None:
        return []
    return [as_tensor(value.compressed() if np.ma.isMaskedArray(value) else value, name).detach()]


def refuse_negative(ydata: Any) -> None:
    for values in arrays_in(ydata, "ydata"):
        if values.is_complex() or (values.dtype.is_signed and (values < 0).any()):
            raise ValueError(
                'noise="poisson" needs counts, but ydata has negative or complex values.\nFit the '
                "raw counts, with any background as part of the model."
            )


def refuse_nan(**given: Any) -> None:
    for name, value in given.items():
        if any(torch.isnan(own).any() for own in arrays_in(value, name)):
            raise ValueError(f'{name} has NaN.\nPass nan_policy="omit" to leave those samples out.')
