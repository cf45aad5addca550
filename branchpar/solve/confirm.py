"""Confirm the minima that a method could not be sure of, by Newton's method in float64.

Least squares is sure where a Gauss-Newton step promises nothing. L-BFGS never is: it knows the
curvature only in the directions that it has taken. Where Newton's method cannot confirm a point it
goes on from there, and its status is the problem's.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..placement import CPU
from ..reasons import first_line
from ..summary import plural
from .driver import GroupResult
from .methods.lbfgs import Lbfgs
from .methods.levenberg import Levenberg
from .methods.method import Method
from .methods.newton import Newton
from .run import GroupSolver, SolveProgress
from .status import UNCONFIRMED, Status
from .tasks import Curvature, SolverTask

MOST_CONFIRMED = 32
# Least squares hands over only its few hard problems, which must not hold up all the others.
_MOST_STEPS = {Lbfgs: 1000, Levenberg: 150}


def confirm(
    run: GroupSolver,
    outcome: GroupResult,
    in_float64: Callable[[], SolverTask],
    progress: SolveProgress,
) -> None:
    """Update the outcome in place."""
    method, status = run.method, outcome.status
    if isinstance(method, Lbfgs) and method.gtol is None:
        is_doubtful = (status > 0) & (status != Status.BUDGET)
    elif isinstance(method, Levenberg) and run.lowest_status <= Status.STALLED:
        is_doubtful = status == UNCONFIRMED
        status.masked_fill_(is_doubtful, Status.ROUNDING)
    else:
        return
    rows = (is_doubtful | ((status == Status.STALLED) & (outcome.steps > 1))).nonzero()[:, 0]
    if not len(rows):
        return
    if run.task.size > MOST_CONFIRMED:
        progress.note(f"With over {MOST_CONFIRMED} unknowns, no Hessian confirms the minima.")
        return
    try:
        found = _polished(run, outcome.x[rows], rows.to(CPU), in_float64(), progress)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        progress.note(f"No Hessian confirms the minima: {first_line(error)}")
        return
    if unknown := int(found.cost.isnan().sum()):
        progress.note(f"No Hessian confirms {plural(unknown, 'problem')}: it is not finite.")
    # Where the Hessian is 0 or not finite, it has nothing to add.
    has_run = (found.steps > 0) | (found.status > 0)
    rows, (x, cost, verdict, steps) = rows[has_run], (own[has_run] for own in found)
    is_as_found = (status[rows] > 0) & (verdict > 0) & (steps <= 1)
    outcome.x[rows], outcome.cost[rows] = x.to(outcome.x), cost.to(outcome.cost)
    status[rows] = torch.where(is_as_found, status[rows], verdict)
    outcome.steps[rows] += steps


def _polished(
    run: GroupSolver, x: Tensor, rows: Tensor, precise: SolverTask, progress: SolveProgress
) -> GroupResult:
    first, rows = run.method, rows + run.rows.start
    bounds = run.task.unknowns.load(rows, x.device, x.dtype)[1:]
    task = Curvature(precise, first).restricted(rows, [x, *bounds])

    def method_for(task: SolverTask) -> Method:
        limits = min(first.max_steps, _MOST_STEPS[type(first)]), first.xtol, first.ftol, None
        eps, is_fit = task.function.eps, isinstance(first, Levenberg)
        return Newton(*limits, eps, first.bounded, max(first.eps, eps), is_fit)

    options = replace(run.options, warns_without_kernel=False, has_kernel=run.has_kernel)
    return GroupSolver(task, method_for, options, range(len(rows)))(progress.muted())
