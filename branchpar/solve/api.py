"""``least_squares`` and ``minimize``: check their arguments, and run the solve."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch

from ..core.distributed.ranks import Ranks
from ..core.each import Each
from ..core.pickles import public
from .call import SolverCall
from .data.bounds import as_sides, warn_of_pairs
from .data.problems import Parts, Problems
from .data.shares import are_alike
from .function.tasks import Objective, Residuals, SolverTask
from .methods.adam import AdamMethod
from .methods.lbfgs import Lbfgs
from .methods.levenberg import Levenberg
from .methods.losses import LOSSES
from .methods.method import Method
from .padding import solve_padded
from .solution import Solution

_GIVE_ALL = "Give every rank all problems, in one order. Each takes its own share."


@public
def least_squares(
    residual: Callable[..., Any] | Each,
    x0: Any,
    args: Any = (),
    *,
    bounds: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    max_steps: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    gtol: float | None = None,
    devices: Any = "auto",
    compile: bool | None = None,
    progress: bool | None = None,
    shard: Any = None,
    chunk_size: int | None = None,
    differentiable: bool | None = None,
) -> Solution:
    """Fit many problems by Levenberg-Marquardt, each as if it were alone.

    >>> import torch
    >>> t = torch.linspace(0, 1, 20)
    >>> curves = torch.stack([2 * torch.exp(-3 * t), torch.exp(-t)])
    >>> fit = least_squares(lambda p, y: p[0] * torch.exp(-p[1] * t) - y, [1, 2], (Each(curves),))
    >>> fit.x.round(decimals=3).tolist()
    [[2.0, 3.0], [1.0, 1.0]]

    Args:
        residual: ``residual(x, *args)`` for ONE problem, in torch and pure. It, ``x0``, ``args``,
            ``bounds`` and ``sigma`` may hold ``Each``.
        x0: An array, a list of numbers, a dict of these, or ``Each`` of modules. For modules the
            function gets a module, and the results are written back.
        bounds: The tuple ``(lower, upper)``, an object with ``lb`` and ``ub``, or a dict of pairs.
        sigma: The samples' standard deviations, or their covariance. Infinity leaves one out.
        absolute_sigma: Whether error bars take ``sigma`` as it is, and not scaled to the misfit.
        loss: ``"linear"``, ``"soft_l1"``, ``"huber"``, ``"cauchy"`` or ``"arctan"``, as in SciPy.
        f_scale: The size of residual at which a robust loss begins to give way.
        max_steps: The most evaluations after the start. By default 1000.
        xtol: Stop when a full step changes each unknown by less than this share.
        ftol: Stop when a full step promises less than this share of the cost.
        gtol: Stop when the residual's cosine with each column of the Jacobian is less.
        devices: ``"auto"``, one device, several, or None for the data's.
        compile: Whether to solve in one generated kernel, which is cached on disk. By default from
            4,000 problems on. With True, a warning says why if there can be none.
        progress: Whether to show a bar. By default for long runs, on a terminal or in a notebook.
        shard: A process group. Each rank is given all problems, solves its share, and gets all
            solutions.
        chunk_size: The most problems in a device's memory at once. By default, what fits.
        differentiable: By default, ``x`` and ``cost`` have gradients if an input needs one, worked
            out in backward. True prepares them at once, and False gives none.
    """
    warn_of_pairs(bounds)
    solve = partial(
        fit_residuals,
        absolute_sigma=absolute_sigma,
        loss=loss,
        f_scale=f_scale,
        max_steps=max_steps,
        xtol=xtol,
        ftol=ftol,
        gtol=gtol,
        devices=devices,
        compile=compile,
        progress=progress,
        shard=shard,
        chunk_size=chunk_size,
        differentiable=differentiable,
    )
    return solve_padded(solve, Parts(residual, x0, _tuple(args), sigma, bounds), "residual", None)


def fit_residuals(
    problems: Parts | Problems,
    name: str = "residual",
    precision: torch.dtype | None = None,
    /,
    *,
    absolute_sigma: bool = False,
    x_scale: tuple[float, ...] | None = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    max_steps: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    gtol: float | None = None,
    devices: Any = "auto",
    compile: bool | None = None,
    progress: bool | None = None,
    shard: Any = None,
    chunk_size: int | None = None,
    differentiable: bool | None = None,
) -> Solution:
    """Run ``least_squares`` on collected arguments. ``name`` is the function's, for messages."""
    with (ranks := Ranks(shard)).together("least_squares") as collective:
        if not isinstance(loss, str) or loss not in LOSSES:
            raise ValueError(f"loss must be one of {list(LOSSES)}, not {loss!r}.")
        scale = _number("f_scale", f_scale, may_be_zero=False)
        step_limit = 1000 if max_steps is None else _count("max_steps", max_steps)
        limits = _limits(step_limit, xtol, ftol, gtol)
        is_absolute = _flag("absolute_sigma", absolute_sigma)
        is_differentiable = _choice(differentiable, "differentiable")
        call = SolverCall(
            "Least squares", name, problems, precision, is_differentiable=is_differentiable
        )
        call.place(devices, _choice(compile), _chunk(chunk_size))
        collective.result = call.fingerprint(ranks, limits, loss, scale, x_scale)
    collective.check_agreement("problems or options", _GIVE_ALL, are_alike)

    def method_for(task: SolverTask) -> Method:
        if x_scale and len(x_scale) != task.size:
            raise ValueError(
                f"x_scale or diag has {len(x_scale)} entries, but there are {task.size} "
                "parameters.\nGive one for each."
            )
        return Levenberg(*limits, task.function.eps, task.unknowns.is_bounded, loss, scale, x_scale)

    return call.solve(Residuals, method_for, progress, is_absolute, ranks)


@public
def minimize(
    objective: Callable[..., Any] | Each,
    x0: Any,
    args: Any = (),
    *,
    method: str = "lbfgs",
    lr: float | None = None,
    steps: int | None = None,
    bounds: Any = None,
    max_steps: int | None = None,
    xtol: float | None = None,
    ftol: float | None = None,
    gtol: float | None = None,
    devices: Any = "auto",
    compile: bool | None = None,
    progress: bool | None = None,
    shard: Any = None,
    chunk_size: int | None = None,
    differentiable: bool | None = None,
) -> Solution:
    """Minimise many scalar functions, each as if it were alone.

    >>> fit = minimize(lambda x, c: ((x - c) ** 2).sum(), [0.0], (Each([1.0, -2.0]),))
    >>> fit.x.round(decimals=3).tolist()
    [[1.0], [-2.0]]

    Args:
        objective: ``objective(x, *args)`` for ONE problem, in torch and pure.
        method: ``"lbfgs"``, or ``"adam"``, which is ``torch.optim.Adam`` step for step.
        lr: Adam's learning rate. By default 0.001.
        steps: A fixed budget, whose end is a success. It takes the place of ``max_steps``.
        max_steps: The most evaluations after the start. By default 10,000.
        bounds: As for ``least_squares``, or a list with a pair for each unknown, as in SciPy.
        gtol: Stop when no entry of the gradient is larger.

    The other arguments are those of ``least_squares``.
    """
    with (ranks := Ranks(shard)).together("minimize") as collective:
        _check_method(method, lr, steps, max_steps)
        step_limit = 10_000 if max_steps is None else _count("max_steps", max_steps)
        limits = _limits(step_limit if steps is None else _count("steps", steps), xtol, ftol, gtol)
        rate = 1e-3 if lr is None else _number("lr", lr)
        title = "Adam" if method == "adam" else "L-BFGS"
        parts = Parts(objective, x0, _tuple(args), None, as_sides(bounds, x0))
        is_differentiable = _choice(differentiable, "differentiable")
        call = SolverCall(title, "objective", parts, None, is_differentiable=is_differentiable)
        call.place(devices, _choice(compile), _chunk(chunk_size))
        collective.result = call.fingerprint(ranks, limits, method, rate)
    collective.check_agreement("problems or options", _GIVE_ALL, are_alike)

    def method_for(task: SolverTask) -> Method:
        common = *limits, task.function.eps, task.unknowns.is_bounded, steps is not None
        return AdamMethod(*common, rate) if method == "adam" else Lbfgs(*common)

    return call.solve(Objective, method_for, progress, None, ranks)


def _check_method(method: Any, lr: Any, steps: Any, max_steps: Any) -> None:
    if method not in ("lbfgs", "adam"):
        raise ValueError(f'method must be "lbfgs" or "adam", not {method!r}.')
    if lr is not None and method != "adam":
        raise ValueError('lr is for method="adam". L-BFGS finds the lengths of its steps itself.')
    if steps is not None and max_steps is not None:
        raise ValueError(
            "steps and max_steps are both given.\nKeep steps for a fixed budget, or max_steps "
            "for a limit on the way to convergence."
        )


def _tuple(args: Any) -> tuple[Any, ...]:
    return tuple(args) if type(args) in (tuple, list) else (args,)


def _limits(
    max_steps: int, *tolerances: Any
) -> tuple[int, float | None, float | None, float | None]:
    named = zip(("xtol", "ftol", "gtol"), tolerances, strict=True)
    xtol, ftol, gtol = (None if value is None else _number(name, value) for name, value in named)
    return max_steps, xtol, ftol, gtol


def _number(name: str, value: Any, *, may_be_zero: bool = True) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if not 0 <= float(value) < math.inf or not (value or may_be_zero):
        least = "0 or more" if may_be_zero else "positive"
        raise ValueError(f"{name} must be finite and {least}, not {value!r}.")
    return float(value)


def _count(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def _chunk(size: Any) -> int | None:
    return None if size is None else _count("chunk_size", size, 1)


def _choice(value: Any, name: str = "compile") -> bool | None:
    return None if value is None else _flag(name, value)


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
