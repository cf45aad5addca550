"""``curve_fit``: a model with named parameters, fitted along one axis of the data."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core import internals, trees
from ...core.each import Each
from ...core.pickles import public
from ..api import fit_residuals
from ..data.labels import matched
from ..data.problems import Parts
from ..data.unknowns import UnknownsLayout
from ..options import SolveOptions
from ..padding import solve_padded
from ..solution import Solution, by_parameter
from . import counts
from .data import CurveData, as_tensor, refuse_infinity, refuse_nan, refuse_negative, shape_for_one
from .global_fit import fit_shared
from .model import by_position, foreign_model, in_torch
from .one_curve import curve_at, refuse_coupled_samples
from .options import check_choices, translated
from .parameters import by_label, limits_by_name, parameters_of, shared_of, start_by_name

_PLACEMENT = "devices", "compile", "shard", "chunk_size"
# Each call of a model in NumPy has a cost that only long chunks repay.
_DIFFERENCES_AT_ONCE = 2**19


@public
def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = None,
    method: str | None = None,
    jac: Any = None,
    *,
    dim: int | str | None = None,
    shared: Sequence[str] = (),
    nan_policy: str | None = "propagate",
    noise: str = "gaussian",
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Solution:
    """Fit ``f(x, *parameters)`` to every curve of an array, like a batched SciPy ``curve_fit``.

    >>> t = torch.linspace(0, 9, 20)
    >>> stack = torch.stack([2 * torch.exp(-t / 3), torch.exp(-t)])
    >>> fit = curve_fit(lambda t, height, tau: height * torch.exp(-t / tau), t, stack, {"tau": 2})
    >>> fit["tau"].round(decimals=3).tolist()
    [3.0, 1.0]

    Args:
        f: The model for ONE curve, in torch or, more slowly, in NumPy. It must be pure. Its
            signature names the parameters.
        xdata: What ``f`` gets first: an array, a tuple or dict of them, ``Each``, or any object.
            Or the name of a coordinate of ``ydata``.
        ydata: A tensor, an array, a table, or ``Each`` of curves that differ in length.
        p0: Starts, by position or by name. Each is a number, a vector or ``Each``. By default 1,
            within the bounds. A parameter with a default keeps it if ``p0`` leaves it out.
        sigma: As for ``least_squares``, or in the shape of ``ydata``.
        check_finite: Whether a NaN or an infinity in the data is an error.
        bounds: ``(lower, upper)``, or a dict of pairs by name.
        method, jac: SciPy's values are accepted, and make no difference.
        dim: The axis of ``ydata`` that has the samples, by number or xarray's name. By default,
            the one that the labels of ``xdata`` belong to, or else the last.
        shared: The names of parameters that have one value for all curves.
        nan_policy: Whether a NaN fails its problem, is left out (``"omit"``), or raises.
        noise: ``"poisson"`` maximises the likelihood of counts, with errors from that alone.
        dtype: ``torch.float32`` or ``torch.float64``. By default, that of the data.
        options: Those of ``least_squares``, and SciPy's, such as ``maxfev``.

    Returns:
        A ``Solution`` whose ``x`` and ``stderr`` have the parameters on their last axis.
    """
    loss = options.get("loss", "linear")
    check_choices(nan_policy=nan_policy, noise=noise, dtype=dtype, method=method, loss=loss)
    options, step = translated(options)
    if noise == "poisson" and (sigma is not None or loss != "linear"):
        raise ValueError('noise="poisson" says how much counts vary, so it takes no sigma or loss.')
    p0 = by_label(p0)
    names, positional = parameters_of(f, p0)
    data = CurveData(xdata, ydata, dim, (p0, bounds))
    if nan_policy == "omit" and isinstance(xdata, np.ndarray | Tensor):
        is_stacked = xdata.shape[1:] == (data.samples,)
        # A NaN in any one predictor leaves its sample out.
        xdata = tuple(xdata) if is_stacked and as_tensor(xdata, "xdata").isnan().any() else xdata
    x, y, sigma = data.x(xdata), data.y(), data.sigma(sigma)
    if nan_policy == "raise" or check_finite:
        refuse_nan(xdata=x, ydata=y, sigma=sigma)
    if check_finite:
        refuse_infinity(xdata=x, ydata=y)
    if noise == "poisson":
        refuse_negative(y)
    p0, bounds = trees.map_leaves(partial(data.by_name, name="p0 or bounds"), (p0, bounds))
    limits = limits_by_name(bounds, names)
    start = start_by_name(p0, names, limits)
    omits_nan = nan_policy == "omit"
    arguments = Parts(None, start, (x, y), sigma, limits, "f", dtype, omits_nan, is_curve=True)
    if shared := shared_of(shared, names):
        _refuse_repeats(arguments)

    f = by_position(f, names, positional)
    model: Any = partial(in_torch, f)
    if foreign := foreign_model(f, x, start, step):
        model = foreign
        options = {"devices": "cpu", "compile": False} | options
        if data.samples and options.get("chunk_size") is None:
            options["chunk_size"] = 1 + _DIFFERENCES_AT_ONCE // (data.samples * foreign.layout.size)
        arguments = arguments._replace(args=(x, y, limits), precision=dtype or foreign.dtype)

    def solve(compare: Any, start: Any, **keywords: Any) -> Solution:
        solve_all = partial(fit_residuals, chosen := SolveOptions(**keywords))
        if shared:
            solve_all = partial(fit_shared, solve_all, shared, chosen)
        parts = arguments._replace(function=partial(_residual, model, compare), x0=start)
        return solve_padded(solve_all, parts)

    compare = counts.deviance if noise == "poisson" else torch.sub
    try:
        fit = errors = solve(compare, start, absolute_sigma=absolute_sigma, **options)
    except (RuntimeError, ValueError) as error:
        if vectors := [name for name, value in start.items() if shape_for_one(value)]:
            error.add_note(f"p0 makes vectors of {vectors}. Wrap a start for each problem in Each.")
        raise
    if foreign:
        fit.notes += (foreign.note,)
    if omits_nan and fit.cost.isfinite().any():
        refuse_coupled_samples(f, arguments, fit)
    if noise == "poisson" and fit.status.numel():
        axes = tuple(range(fit.status.dim()))
        fitted = {name: Each(values.detach(), axes) for name, values in fit.x.items()}
        placement = {name: options[name] for name in _PLACEMENT if name in options}
        with torch.no_grad():
            arguments = matched(arguments, arguments.args)  # The order that the solution has.
            errors = solve(counts.stabilized, fitted, absolute_sigma=True, max_steps=0, **placement)
    shapes = tuple(tuple(values.shape[fit.status.dim() :]) for values in fit.x.values())
    curve = partial(curve_at, model, UnknownsLayout(names, shapes), arguments)
    return by_parameter(fit, errors, curve, is_single=not _shapes_in(arguments))


def _shapes_in(arguments: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in trees.leaves(arguments, (Each,)) if isinstance(leaf, Each)]


def _refuse_repeats(arguments: Parts) -> None:
    """Raise if ``Each`` makes several problems of one curve in a fit with shared parameters.

    A curve that took part several times would make the shared parameters' errors too small.
    """
    shapes, curves = _shapes_in(arguments), _shapes_in(arguments.args[1]) or [(1,)]
    problems = prod(map(max, zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)))
    if problems > prod(curves[0]) > 0:
        raise ValueError(
            f"shared fits each curve once, but Each makes {problems} problems of "
            f"{prod(curves[0])}.\nGive one start for each curve, and try others in a loop."
        )


def _residual(
    model: Any, compare: Any, p: dict[str, Tensor], x: Any, y: Tensor, *more: Any
) -> Tensor:
    values = model(p, x, *more)
    if not isinstance(values, Tensor):
        raise TypeError(f"f must return a tensor or an array, but returns {type(values).__name__}.")
    with internals.without_function_modes():  # Or padding would think that f reads the length.
        has_wrong_shape = values.shape != y.shape and values.numel() != 1
    if has_wrong_shape:
        advice = "Give xdata one value for each sample, and check dim."
        if values.dim() > 1:
            advice = "For an image, ravel both what f returns and ydata. Or else check dim."
        raise ValueError(
            f"f returns shape {tuple(values.shape)}, but a curve of ydata has shape "
            f"{tuple(y.shape)}.\n{advice}"
        )
    return compare(values, y)
