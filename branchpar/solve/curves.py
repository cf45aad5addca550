"""``curve_fit``: a model with named parameters, fitted along one axis of the data."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import trees
from ..each import Each
from ..pickles import public
from . import counts
from .api import fit_residuals, warn_of_pairs
from .curve_data import CurveData, as_tensor, refuse_nan, refuse_negative, shape_of
from .data import data_of, is_number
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
    names, positional = _parameters_of(f, p0)
    data = CurveData(ydata, dim, (p0, bounds))
    x, y, sigma = data.x(xdata), data.y(), data.sigma(sigma)
    if nan_policy == "raise":
        refuse_nan(xdata=x, ydata=y, sigma=sigma)
    if noise == "poisson":
        refuse_negative(y)
    p0, bounds = trees.map_leaves(partial(data.by_name, name="p0 or bounds"), (p0, bounds))
    limits = _limits_by_name(bounds, names)
    start = _start_by_name(p0, names, limits)

    def solve(compare: Any, start: Any, **options: Any) -> Solution:
        residual = partial(_residual, f, positional, compare)
        given = Parts(residual, start, (x, y), sigma, limits, omits_nan=nan_policy == "omit")
        return fit_residuals(given, "f", dtype, **options)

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


def _parameters_of(f: Any, p0: Any) -> tuple[tuple[str, ...], int]:
    """Return the names of those that are fitted, and how many of them go by position."""
    if not callable(f):
        raise TypeError(f"f must be a function, not {type(f).__name__}.")
    every = list(inspect.signature(f).parameters.values())
    rest = next((own.name for own in every if own.kind is own.VAR_POSITIONAL), None)
    named = [own for own in every[1:] if own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]
    in_order = [own.name for own in named if own.kind is not own.KEYWORD_ONLY]
    names = [own.name for own in named if own.default is own.empty]
    if isinstance(p0, Mapping):
        _refuse_unknown("p0", p0, [own.name for own in named])
        names = [own.name for own in named if own.name in names or own.name in p0]
    elif p0 is not None:
        count = len(_by_position(p0))
        in_order += [f"{rest}{i}" for i in range(count - len(in_order)) if rest]
        if not set(names) <= set(in_order[:count]) or count > len(in_order):
            raise ValueError(
                f"p0 has {count} values, but f has the parameters {[own.name for own in named]}."
            )
        names = in_order[:count]
    if not names:
        raise ValueError("f has no named parameter after x.\nName them, or give p0 by position.")
    pairs = zip(names, in_order, strict=False)
    return tuple(names), sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _refuse_unknown(what: str, given: Mapping[Any, Any], names: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{what} names {unknown}, but f has the parameters {list(names)}.")


def _by_position(values: Any) -> list[Any]:
    """``Each`` of rows gives an ``Each`` for each column."""
    if not isinstance(values, Each):
        return [values] if is_number(values) else list(values)
    if isinstance(values.values, list | dict):
        return [Each(list(column)) for column in zip(*values, strict=True)]
    dims = values.dims
    array = as_tensor(values.values, "p0 or bounds").movedim(dims, tuple(range(len(dims))))
    if array.ndim == len(dims):
        return [values]
    return [Each(array[..., i], tuple(range(len(dims)))) for i in range(array.shape[-1])]


def _limits_by_name(bounds: Any, names: Sequence[str]) -> Any:
    if bounds is None or isinstance(bounds, Mapping):
        _refuse_unknown("bounds", bounds or {}, names)
        return bounds or None
    sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError("bounds must be (lower, upper), or a dict of such pairs by name.")
    warn_of_pairs(sides)
    columns = []
    for side in sides:
        if isinstance(side, Mapping):
            _refuse_unknown("bounds", side, names)
            side = list(map(side.get, names))
        own = [None] if side is None else _by_position(side)
        if len(own) not in (1, len(names)):
            raise ValueError(
                f"bounds has {len(own)} values on a side, but f has the parameters {list(names)}."
            )
        columns.append(own * (len(names) // len(own)))
    return dict(zip(names, zip(*columns, strict=True), strict=True))


def _start_by_name(p0: Any, names: Sequence[str], limits: Any) -> dict[str, Any]:
    if p0 is not None and not isinstance(p0, Mapping):
        p0 = dict(zip(names, _by_position(p0), strict=True))
    start = {name: (p0 or {}).get(name) for name in names}
    for name, value in start.items():
        one = value[0] if isinstance(value, Each) and len(value) else value
        if value is None:
            start[name] = _usual_start(name, *(limits or {}).get(name, (None, None)))
        elif not isinstance(one, Each) and (shape := shape_of(one)):
            raise ValueError(
                f"p0 for {name!r} has shape {shape}, but a parameter is one number.\nWrap a start "
                "for each problem in Each."
            )
    return start


def _usual_start(name: str, low: Any, high: Any) -> float:
    """As in SciPy: 1, or the middle of two bounds, or 1 inside a single bound."""
    if isinstance(low, Each) or isinstance(high, Each):
        raise ValueError(f"the bounds of {name!r} differ between problems, so p0 has to start it.")
    low, high = float(-np.inf if low is None else low), float(np.inf if high is None else high)
    if np.isfinite(low) and np.isfinite(high):
        return (low + high) / 2
    return low + 1 if np.isfinite(low) else high - 1 if np.isfinite(high) else 1.0
