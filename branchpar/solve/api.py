"""``least_squares`` and ``minimize``: check their arguments, and run the solve."""

from collections.abc import Callable
from functools import partial
from typing import Any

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
from .methods.method import Method
from .options import MOST_STEPS_OF_A_FIT, MOST_STEPS_TO_MINIMIZE, SolveOptions, as_count, as_number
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
    """Solve many independent nonlinear least-squares problems at once, by Levenberg-Marquardt.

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
            4,000 problems on. With True, a warning says why if no kernel can be generated.
        progress: Whether to show a bar. By default for long runs, on a terminal or in a notebook.
        shard: A process group. Each rank is given all problems, solves its share, and gets all
            solutions.
        chunk_size: The most problems in a device's memory at once. By default, what fits.
        differentiable: By default, ``x`` and ``cost`` have gradients if an input needs one, worked
            out in backward. True prepares them at once, and False gives none.
    """
    warn_of_pairs(bounds)
    common = max_steps, xtol, ftol, gtol, devices, compile, progress, shard, chunk_size
    options = SolveOptions(*common, differentiable, absolute_sigma, loss, f_scale)
    parts = Parts(residual, x0, _tuple(args), sigma, bounds, "residual")
    return solve_padded(partial(fit_residuals, options), parts)


def fit_residuals(options: SolveOptions, problems: Parts | Problems) -> Solution:
    """Run ``least_squares`` with its options and arguments already packed into objects."""
    with (ranks := Ranks(options.shard)).together("least_squares") as collective:
        options = options.checked(MOST_STEPS_OF_A_FIT)
        loss, scale, x_scale = options.loss, options.f_scale, options.x_scale
        call = SolverCall("Least squares", problems, options)
        collective.result = call.fingerprint(ranks, loss, scale, x_scale)
    collective.check_agreement("problems or options", _GIVE_ALL, are_alike)

    def method_for(task: SolverTask) -> Method:
        if x_scale and len(x_scale) != task.size:
            raise ValueError(
                f"x_scale or diag has {len(x_scale)} entries, but there are {task.size} "
                "parameters.\nGive one for each."
            )
        common = *options.limits, task.function.eps, task.unknowns.is_bounded
        return Levenberg(*common, loss, scale, x_scale)

    return call.solve(Residuals, method_for, ranks)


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
    """Minimise many independent scalar functions at once, by L-BFGS or Adam.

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
        budget = MOST_STEPS_TO_MINIMIZE if steps is None else as_count("steps", steps)
        common = max_steps, xtol, ftol, gtol, devices, compile, progress, shard, chunk_size
        options = SolveOptions(*common, differentiable).checked(budget)
        rate = 1e-3 if lr is None else as_number("lr", lr)
        parts = Parts(objective, x0, _tuple(args), None, as_sides(bounds, x0), "objective")
        call = SolverCall("Adam" if method == "adam" else "L-BFGS", parts, options)
        collective.result = call.fingerprint(ranks, method, rate)
    collective.check_agreement("problems or options", _GIVE_ALL, are_alike)

    def method_for(task: SolverTask) -> Method:
        common = *options.limits, task.function.eps, task.unknowns.is_bounded, steps is not None
        return AdamMethod(*common, rate) if method == "adam" else Lbfgs(*common)

    return call.solve(Objective, method_for, ranks)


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
