"""Evaluate the model on one curve of a finished fit: for its plot, or for a check."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import trees
from ...core.each import Each
from ...core.placement import CPU
from ..data.labels import matched
from ..data.problems import Parts
from ..data.unknowns import UnknownsLayout
from ..export import Curve, as_array
from ..function.batched import attempt
from ..function.probe import DeviceAndDtypeMode
from ..solution import Solution
from .data import of_one
from .model import as_tensors, foreign_model, in_torch


def _data_at(arguments: Parts, index: Any, like: Tensor) -> list[Any]:
    """Return one problem's x, y and sigma as tensors."""

    def at_index(value: Any) -> Any:
        if not isinstance(value, Each):
            return value
        place = np.ravel_multi_index(index[len(index) - len(value.shape) :], value.shape, "wrap")
        return of_one(value, int(place))

    arguments = matched(arguments, arguments.args)
    data = trees.map_leaves(at_index, (*arguments.args[:2], arguments.sigma), (Each,))
    return list(as_tensors(data, like.device, like.dtype))


def refuse_coupled_samples(f: Any, arguments: Parts, fit: Solution) -> None:
    """Raise if deleting the NaN samples, as SciPy does, would change the model's other values."""
    counted = torch.where(fit.cost.isfinite(), fit.dof, fit.dof.max() + 1)
    index = np.unravel_index(int(counted.argmin()), counted.shape)
    p = {name: values[index].detach().cpu().double() for name, values in fit.x.items()}
    x, y, sigma = _data_at(arguments, index, next(iter(p.values())))
    is_kept = ~y.isnan()
    if isinstance(sigma, Tensor) and sigma.shape == y.shape:
        is_kept &= ~sigma.isnan()
    if is_kept.all():
        return

    def shortened(leaf: Any) -> Any:
        has_samples = isinstance(leaf, Tensor) and leaf.shape[-1:] == is_kept.shape
        return leaf[..., is_kept] if has_samples else leaf

    def values_at(x: Any) -> Tensor:
        model = foreign_model(f, x, p, None) or partial(in_torch, f)
        with torch.no_grad(), DeviceAndDtypeMode(CPU, torch.float64, {}, {}):
            return model(p, x)

    differs = False
    with attempt():  # If it needs all samples, SciPy has no answer to differ from.
        whole, short = values_at(x)[is_kept], values_at(trees.map_leaves(shortened, x))
        differs = bool(((whole - short).abs() > 1e-6 * whole.abs().nan_to_num(0).max()).any())
    if differs:
        raise ValueError(
            'nan_policy="omit" is ambiguous, since f gives other values without the omitted '
            "samples.\nFor f to see all of xdata, pass np.ma.masked_invalid(ydata) and no "
            "nan_policy. For SciPy's meaning, delete the samples, and pass Each of the curves."
        )


def curve_at(model: Any, layout: UnknownsLayout, arguments: Parts, index: Any, p: Tensor) -> Curve:
    """Return the ``Curve`` to plot for one problem: its x, residuals, data and fitted values."""
    x, seen, _ = _data_at(arguments, index, p)
    with torch.no_grad():
        values = model(layout.unflatten(p), x).expand(seen.shape)
    places = x if isinstance(x, Tensor) and x.shape == seen.shape else torch.arange(seen.numel())
    return Curve(*(as_array(part).ravel() for part in (places, seen - values, seen, values)))
