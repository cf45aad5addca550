"""Convert ``curve_fit``'s data to solver arguments, with ``Each`` around what differs by curve."""

import datetime
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import arrays, trees
from ...core.arrays import refuse_other_order
from ...core.each import Each
from ..data.arrays import is_number
from ..data.unknowns import broadcasts

_VALUES_AT_ONCE = 2**20


def _is_named(value: Any) -> bool:
    return hasattr(value, "coords") and hasattr(value, "dims")


def as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return arrays.tensor_of(arrays.array_of(value, name))


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else np.shape(value)


def of_one(value: Any, place: int = 0) -> Any:
    """Return one problem's value of an ``Each``, or any other value as it is."""
    if not isinstance(value, Each):
        return value
    is_named = isinstance(value.values, dict)
    return of_one(value[list(value.values)[place] if is_named else place], place)


def shape_for_one(value: Any) -> tuple[int | None, ...]:
    """Return the shape of one problem's value, or ``(None,)`` for an empty ``Each``."""
    return (None,) if isinstance(value, Each) and not len(value) else shape_of(of_one(value))


def _axis_along(xdata: Any, ydata: Any) -> int | None:
    """Find the sample axis of ``ydata`` from pandas or xarray labels of ``xdata``, or None."""
    if _is_named(ydata):
        xdata = ydata.coords.get(xdata) if isinstance(xdata, str) else xdata
        dims = [dim for dim in getattr(xdata, "dims", ()) if dim in ydata.dims]
        return ydata.dims.index(dims[0]) if len(dims) == 1 else None
    if len(axes := getattr(ydata, "axes", ())) != 2 or getattr(xdata, "ndim", 0) != 1:
        return None
    index = xdata.axes[0] if hasattr(xdata, "axes") else xdata
    values = index.cpu().detach() if isinstance(index, Tensor) else index
    # Where the rows and the columns have equal labels, only the object itself tells them apart.
    same = [axis for axis in (0, 1) if axes[axis].is_(index)]
    equal = [axis for axis in (0, 1) if np.array_equal(axes[axis], values)]
    return next((fitting[0] for fitting in (same, equal) if len(fitting) == 1), None)


def _refuse_dates(xdata: Any) -> None:
    if isinstance(xdata, Each) and not len(xdata):
        return
    values = of_one(xdata)
    first = values[0] if isinstance(values, list) and values else values
    if arrays.is_array(values) and np.size(values):
        first = np.asarray(values).flat[0]
    if isinstance(first, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta):
        raise TypeError(
            "xdata holds dates or durations, which have no unit for the parameters.\nPass numbers, "
            'such as (t - t.min()) / np.timedelta64(1, "D") for days.'
        )


class CurveData:
    """Splits the data of ``curve_fit`` into problems.

    ``ydata`` has the samples along one axis, and each other axis counts problems.

    Attributes:
        axes: The axes of ``ydata`` that count problems.
        dims: The names of all axes of problems, if ``ydata`` has names. Those that only other
            arguments have, as for several starts, come first.
        samples: The number of samples in each curve, or None if ``ydata`` is an ``Each``.
    """

    def __init__(self, xdata: Any, ydata: Any, dim: Any, others: Any) -> None:
        if hasattr(ydata, "data_vars"):
            raise TypeError(
                f"ydata is a Dataset.\nPick one of its variables: {list(ydata.data_vars)}."
            )
        self.axes: tuple[int, ...] = ()
        self.ydata, self.samples, self.dims = ydata, None, None
        if isinstance(ydata, Each):
            return
        if not isinstance(ydata, Tensor) and not arrays.is_array(ydata):
            self.ydata = ydata = arrays.array_of(ydata, "ydata")
        if dim is None:
            dim = -1 if (axis := _axis_along(xdata, ydata)) is None else axis
        self.shape, axis = tuple(ydata.shape), arrays.axis_of(ydata, dim)
        if not isinstance(axis, int | np.integer) or not -len(self.shape) <= axis < len(self.shape):
            raise ValueError(f"dim is {dim!r}, but ydata has shape {self.shape}.")
        self._axis = int(axis) % len(self.shape)
        self.samples = self.shape[self._axis]
        self.axes = tuple(other for other in range(len(self.shape)) if other != self._axis)
        if _is_named(ydata):
            named = [value for value in trees.leaves(others) if _is_named(value)]
            extra = dict.fromkeys(d for value in named for d in value.dims if d not in ydata.dims)
            self.dims = (*extra, *(ydata.dims[other] for other in self.axes))

    def y(self) -> Any:
        return Each(self.ydata, self.axes) if self.axes else self.ydata

    def x(self, xdata: Any) -> Any:
        predictors = self._predictor(xdata)
        parts = trees.leaves(predictors, (Each, list))
        are_single = [not shape_for_one(part) for part in parts]
        if (self.samples or 0) > 1 and all(are_single) and any(isinstance(p, Each) for p in parts):
            axis = repr(self.ydata.dims[self._axis]) if self.dims else f"axis {self._axis}"
            raise ValueError(
                f"xdata does not vary along {axis}, where ydata has its samples.\nSay with dim "
                "which axis has the samples."
            )
        return predictors

    def _predictor(self, xdata: Any) -> Any:
        if isinstance(xdata, str):
            if xdata not in (coords := getattr(self.ydata, "coords", {})):
                raise ValueError(f"xdata is {xdata!r}, but ydata's coordinates are {list(coords)}.")
            xdata = coords[xdata]
        if isinstance(xdata, tuple) and not all(map(is_number, xdata)):
            return tuple(map(self._predictor, xdata))
        if isinstance(xdata, Mapping):
            return {
                name: value if isinstance(value, str) else self._predictor(value)
                for name, value in xdata.items()
            }
        if isinstance(xdata, range | tuple):
            xdata = list(xdata)
        _refuse_dates(xdata)
        self._check_order(xdata, "xdata")
        if isinstance(xdata, list) and not all(map(is_number, xdata)):
            are_tensors = all(isinstance(row, Tensor) for row in xdata)
            xdata = torch.stack(xdata) if are_tensors else arrays.array_of(xdata, "xdata")
        return self.by_name(xdata, "xdata")

    def _check_order(self, value: Any, name: str) -> None:
        """Raise if a pandas object has the sample labels of ``ydata`` in another order."""
        ours, theirs = getattr(self.ydata, "axes", ()), getattr(value, "axes", ())
        if ours and theirs:
            index = theirs[self._axis if len(theirs) == len(ours) else 0]
            refuse_other_order(ours[self._axis], index, f"{name} and ydata")

    def sigma(self, sigma: Any) -> Any:
        """Return ``sigma``, split into problems if it has the shape of ``ydata``."""
        self._check_order(sigma, "sigma")
        if self.axes and not _is_named(sigma) and not isinstance(sigma, Each) and sigma is not None:
            shape = shape_of(sigma)
            if shape == self.shape == (self.samples,) * 2:
                raise ValueError(
                    f"sigma has shape {shape}, which could be ydata's or a covariance's.\nPass "
                    "Each(sigma) for a row for each problem, or Each(sigma[None]) for a covariance."
                )
            if len(shape) == len(self.shape) and broadcasts(shape, self.shape):
                is_list = isinstance(sigma, list)
                return Each(arrays.array_of(sigma, "sigma") if is_list else sigma, self.axes)
        return self.by_name(sigma, "sigma")

    def by_name(self, value: Any, name: str) -> Any:
        """Wrap an xarray object in ``Each`` over the problems' dimensions, if it has any."""
        if self.dims is None or not _is_named(value):
            return value
        for dim in set(value.dims) & set(self.ydata.dims):
            ours, theirs = self.ydata.indexes.get(dim), value.indexes.get(dim)
            is_matched = dim in self.dims or ours is None or theirs is None or ours.equals(theirs)
            if value.sizes[dim] != self.ydata.sizes[dim] or not is_matched:
                raise ValueError(f"{name} and ydata differ along {dim!r}.\nAlign them first.")
        if not set(value.dims) & set(self.dims):
            return value
        spread = value.expand_dims([dim for dim in self.dims if dim not in value.dims])
        return Each(spread, self.dims)


def _numbers_in(value: Any, name: str) -> Iterator[Tensor]:
    """Yield an argument's values as a series of tensors, leaving out masked entries."""
    if isinstance(value, Each):
        value = tuple(value) if isinstance(value.values, list | dict) else value.values
    if isinstance(value, tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers_in(part, name)
    elif isinstance(value, np.ndarray) and value.ndim:
        step = max(1, _VALUES_AT_ONCE * len(value) // max(1, value.size))
        for first in range(0, len(value), step):
            yield as_tensor(np.ma.compressed(value[first : first + step]), name)
    elif isinstance(value, Tensor | list) or is_number(value) or arrays.is_array(value):
        yield as_tensor(value, name).detach()


def refuse_negative(ydata: Any) -> None:
    for values in _numbers_in(ydata, "ydata"):
        if values.is_complex() or (values.dtype.is_signed and (values < 0).any()):
            raise ValueError(
                'noise="poisson" needs counts, but ydata has negative or complex values.\nFit the '
                "raw counts, with any background as part of the model."
            )


def refuse_nan(**arguments: Any) -> None:
    for name, value in arguments.items():
        if any(values.isnan().any() for values in _numbers_in(value, name)):
            raise ValueError(f'{name} has NaN.\nPass nan_policy="omit" to leave those samples out.')


def refuse_infinity(**arguments: Any) -> None:
    for name, value in arguments.items():
        if any(values.isinf().any() for values in _numbers_in(value, name)):
            raise ValueError(
                f"{name} has infinite values.\nMask them, as np.ma.masked_invalid does."
            )
