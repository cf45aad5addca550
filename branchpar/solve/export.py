"""Export a solution as a pandas data frame, an xarray dataset or a matplotlib figure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..core.summary import printable
from .data.labels import Labels
from .summary import one_by_one


class Curve(NamedTuple):
    """What a plot shows of one problem: x and residuals, and the data and model values if known."""

    x: np.ndarray
    residuals: np.ndarray
    data: np.ndarray | None = None
    model: np.ndarray | None = None


def as_array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().resolve_conj().numpy().copy()


def data_frame(columns: Mapping[str, Tensor], labels: Labels, shape: Sequence[int]) -> Any:
    import pandas as pd  # type: ignore[import-untyped]

    dims, index = labels.named(), None
    levels = [
        labels.coords[d][1] if d in labels.coords else range(n)
        for d, n in zip(dims, shape, strict=True)
    ]
    if len(levels) == 1:
        index = pd.Index(levels[0], name=dims[0])
    elif levels:
        index = pd.MultiIndex.from_product(levels, names=dims)
    single = one_by_one(columns, len(shape))
    return pd.DataFrame({name: as_array(values).ravel() for name, values in single.items()}, index)


def dataset(variables: Mapping[str, tuple[Sequence[str], Tensor]], labels: Labels) -> Any:
    """Build an xarray dataset. Each variable is its dims beyond the problems', and a tensor."""
    import xarray as xr

    dims = labels.named()
    taken = {*dims, *labels.coords}
    data_vars = {
        f"fit_{name}" if name in taken else name: ((*dims, *axes), as_array(values))
        for name, (axes, values) in variables.items()
    }
    return xr.Dataset(data_vars, labels.coords)


def figure(curve: Curve, title: str) -> Any:
    from matplotlib import pyplot

    ratios, order = [3, 1] if curve.data is not None else [1], curve.x.argsort()
    drawing, grid = pyplot.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)
    top, bottom = grid[0, 0], grid[-1, 0]
    for part in (np.real, np.imag) if np.iscomplexobj(curve.residuals) else (np.real,):
        if curve.data is not None and curve.model is not None:
            (points,) = top.plot(curve.x, part(curve.data), ".")
            (line,) = top.plot(curve.x[order], part(curve.model)[order])
            top.legend([points, line], ["data", "fit"])
        bottom.plot(curve.x, part(curve.residuals), ".")
    bottom.axhline(0, color="0.6", linewidth=0.8)
    bottom.set_ylabel("residual")
    top.set_title(printable(title), parse_math=False)
    return drawing
