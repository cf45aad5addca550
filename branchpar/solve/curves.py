"""``curve_fit``: a model with named parameters, fitted along one axis of the data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import trees
from ..each import Each
from ..pickles import public
from . import counts
from .api import fit_residuals
from .curve_data import CurveData, refuse_nan, refuse_negative
from .curve_parameters import by_label, limits_by_name, parameters_of, start_by_name
from .data import data_of
from .export import Curve, as_array
from .problems import Parts
from .solution import Solution, by_parameter

_POLICIES, _NOISES = ("propagate", "omit", "raise"), ("gaussian", "poisson")
_PLACEMENT = "devices", "compile", "shard", "chunk_size"


@public
def curve_fit(
    f: Callable[..., Tensor],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    *,
    dim: int | str = -1,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    nan_policy: str = "propagate",
    noise: str = "gaussian",
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Solution:
    """Fit ``f(x, *parameters)`` to each curve of an array, as SciPy does to one.

    >>> t = torch.linspace(0, 9, 20)
    >>> stack = torch.stack([2 * torch.exp(-t / 3), torch.exp(-t)])
    >>> fit = curve_fit(lambda t, height, tau: height * torch.exp(-t / tau), t, stack, {"tau": 2})
    >>> fit["tau"].round(decimals=3).tolist()
    [3.0, 1.0]

    Args:
        f: The model for ONE curve, in torch and pure. Its signature names the parameters. One with
            a default keeps that, unless ``p0`` gives it a start.
        xdata: An array, a tuple of them, ``Each``, or the name of a coordinate of ``ydata``.
        ydata: A tensor, an array, a table, or ``Each`` of curves that differ in length.
        p0: Starts, by position or by name. They may be ``Each``. By default 1, within the bounds.
        dim: The axis of ``ydata`` that has the samples, by number or xarray's name.
        sigma: As for ``least_squares``, or in the shape of ``ydata``.
        bounds: ``(lower, upper)``, or a dict of pairs by name.
        nan_policy: Whether a NaN fails its problem, is left out (``"omit"``), or raises.
        noise: ``"poisson"`` maximises the likelihood of counts, with errors from that alone.
        dtype: ``torch.float32`` or ``torch.float64``. By default, that of the data.
        options: Those of ``least_squares``.

    Returns:
        A ``Solution`` whose ``x`` and ``stderr`` have the parameters on their last axis.
    """
    _check_choices(nan_policy, noise, dtype, sigma, options)
    p0 = by_label(p0)
    names, positional = parameters_of(f, p0)
    data = CurveData(ydata, dim, (p0, bounds))
    x, y, sigma = data.x(xdata), data.y(), data.sigma(sigma)
    if nan_policy == "raise":
        refuse_nan(xdata=x, ydata=y, sigma=sigma)
    if noise == "poisson":
        refuse_negative(y)
    p0, bounds = trees.map_leaves(partial(data.by_name, name="p0 or bounds"), (p0, bounds))
    limits = limits_by_name(bounds, names)
    start = start_by_name(p0, names, limits)

    def solve(compare: Any, start: Any, **options: Any) -> Solution:
        residual = partial(_residual, f, positional, compare)
        given = Parts(residual, start, (x, y), sigma, limits, omits_nan=nan_policy == "omit")
        return fit_residuals(given._replace(is_curve=True), "f", dtype, **options)

    compare = counts.deviance if noise == "poisson" else torch.sub
    fit = errors = solve(compare, start, absolute_sigma=absolute_sigma, **options)
    if noise == "poisson" and fit.status.numel():
        axes = tuple(range(fit.status.dim()))
        found = {name: Each(own.detach(), axes) for name, own in fit.x.items()}
        placement = {name: options[name] for name in _PLACEMENT if name in options}
        with torch.no_grad():
            errors = solve(counts.stabilized, found, absolute_sigma=True, max_steps=0, **placement)
    is_single = not any(
        isinstance(own, Each) for own in trees.leaves((x, y, sigma, start, limits), (Each,))
    )
    return by_parameter(
        fit, errors, partial(_curve, f, positional, names, x, y), is_single=is_single
    )


def _residual(
    f: Any, positional: int, compare: Any, p: dict[str, Tensor], x: Any, y: Tensor
) -> Tensor:
    model = _model(f, positional, p, x)
    if not isinstance(model, Tensor):
        raise TypeError(
            f"f must return a tensor, but returns {type(model).__name__}.\nWrite it in torch, as "
            "torch.exp for np.exp."
        )
    if model.shape != y.shape and model.numel() != 1:
        raise ValueError(
            f"f returns shape {tuple(model.shape)}, but a curve of ydata has shape "
            f"{tuple(y.shape)}.\nGive xdata one value for each sample, and check dim."
        )
    return compare(model, y)


def _model(f: Any, positional: int, p: dict[str, Tensor], x: Any) -> Any:
    named = list(p.items())
    return f(x, *[value for _, value in named[:positional]], **dict(named[positional:]))


def _curve(
    f: Any, positional: int, names: Sequence[str], x: Any, y: Any, index: Any, p: Tensor
) -> Curve:
    def one(value: Any) -> Tensor:
        if isinstance(value, Each):
            own = [
                at % size
                for at, size in zip(
                    index[len(index) - len(value.shape) :], value.shape, strict=True
                )
            ]
            value = value[int(np.ravel_multi_index(own, value.shape))]
        tensor = data.tensor if (data := data_of(value, "the data")) else torch.as_tensor(value)
        return tensor.to(p.device, torch.promote_types(tensor.dtype, p.dtype))

    x, seen = tuple(map(one, x)) if isinstance(x, tuple) else one(x), one(y)
    with torch.no_grad():
        model = _model(f, positional, dict(zip(names, p, strict=True)), x).expand(seen.shape)
    places = x if isinstance(x, Tensor) and x.shape == seen.shape else torch.arange(seen.numel())
    return Curve(*(as_array(own).ravel() for own in (places, seen - model, seen, model)))


def _check_choices(
    nan_policy: Any, noise: Any, dtype: Any, sigma: Any, options: dict[str, Any]
) -> None:
    for name, value, choices in (
        ("nan_policy", nan_policy, _POLICIES),
        ("noise", noise, _NOISES),
        ("dtype", dtype, (None, torch.float32, torch.float64)),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {list(choices)}, not {value!r}.")
    if unknown := options.keys() - (known := fit_residuals.__kwdefaults__ or {}).keys():
        raise TypeError(
            f"curve_fit has no option {min(unknown)!r}. It passes on {list(known)[1:]}."
        )
    if noise == "poisson" and (sigma is not None or options.get("loss", "linear") != "linear"):
        raise ValueError('noise="poisson" says how much counts vary, so it takes no sigma or loss.')
