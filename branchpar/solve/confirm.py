"""Check in float64 that a solver's doubtful results are true minima.

Least squares is sure where its probes find no saddle. L-BFGS and Adam never are: they know the
curvature only in the directions that they have taken. A wide problem is screened cheaply. Otherwise
Newton's method confirms a point, or goes on from there. Where the Hessian is singular, missing or
too large, the method starts again beside the point, and has to come back to the same cost.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.placement import CPU
from .driver import GroupResult
from .function.batched import attempt
from .function.tasks import Curvature, Residuals, SolverTask
from .methods.lbfgs import Lbfgs
from .methods.levenberg import Levenberg
from .methods.method import Method, irregular
from .methods.newton import Newton
from .run import GroupSolver, SolveProgress
from .screen import screen
from .status import UNCONFIRMED, Status

# A Hessian takes a gradient's memory for each unknown. A small one is always worth that.
_SMALL_HESSIAN, _LARGEST_HESSIAN, _MOST_ELEMENTS = 32, 256, 2**24
# Least squares hands over only its few hard problems, which must not hold up all the others.
_MOST_STEPS, _MOST_STEPS_OF_A_FIT = 1000, 150
_MOST_RESTARTS = 4
_EPS_OF_DIFFERENCES = 1e-15  # In float32, differences of gradients are too rough.
_NUDGE, _FAR = 1e-2, 1e3
_LEFT = 1e-6  # The share of a nudge's cost that may be left by a restart which has come back.
_MOST_PUSHED, _RUNGS = 4, 10


def confirm(
    run: GroupSolver,
    outcome: GroupResult,
    in_float64: Callable[[], SolverTask],
    progress: SolveProgress,
) -> None:
    """Check whether a method's doubtful results are true minima. Update ``outcome`` in place."""
    task, status = run.task, outcome.status
    if isinstance(task, Residuals):
        if run.lowest_status > Status.STALLED and task.samples >= task.size:
            return
        if task.group.parts.is_curve:
            is_fitted = (status > 0) | (status == UNCONFIRMED) | (status == Status.STALLED)
            lacks_samples = task.degrees_of_freedom(run.rows, run.chunk_size) < 0
            status.masked_fill_(is_fitted & lacks_samples, Status.FEW_SAMPLES)
        is_doubtful = status == UNCONFIRMED
    else:
        is_doubtful = (status > 0) & (status != Status.BUDGET)
        is_costly = task.size > _SMALL_HESSIAN and task.function.eps < _EPS_OF_DIFFERENCES
        if is_costly and len(rows := is_doubtful.nonzero()[:, 0]):
            is_doubtful[rows] = ~screen(run, outcome, rows)
    rows = (is_doubtful | ((status == Status.STALLED) & (outcome.steps > 1))).nonzero()[:, 0]
    if not len(rows):
        return
    claimed = status[rows]
    status[rows] = torch.where(claimed > 0, UNCONFIRMED, claimed)
    with attempt():  # Opaque code, such as a custom Function, may run only in its own precision.
        task = in_float64()
    check = _Confirmation(run, outcome, task, progress.muted())
    if check.can_afford_hessian:
        check.polish(rows)
    if len(unsure := rows[status[rows] == UNCONFIRMED]):
        check.restart(unsure)
    if len(level := unsure[status[unsure] > 0]):
        check.find_runaways(level)
    # A point that only needed confirming keeps the reason for which its method stopped.
    is_as_claimed = (claimed > 0) & (status[rows] > 0) & ~check.has_moved[rows]
    status[rows] = torch.where(is_as_claimed, claimed, status[rows])


class _Restart(NamedTuple):
    """A restart's end point, and whether its cost fell, came back, or its steps ran out."""

    x: Tensor
    is_lower: Tensor
    is_back: Tensor
    is_cut: Tensor


class _Confirmation:
    """Checks whether some of a group's results are minima, and corrects ``outcome`` in place."""

    def __init__(
        self, run: GroupSolver, outcome: GroupResult, precise: SolverTask, progress: SolveProgress
    ) -> None:
        self._run, self._outcome, self._precise, self._progress = run, outcome, precise, progress
        self._is_fit, self._eps = isinstance(run.method, Levenberg), precise.function.eps
        self.has_moved = torch.zeros_like(outcome.status, dtype=torch.bool)
        self._is_loose = torch.zeros_like(outcome.x, dtype=torch.bool)

    @property
    def can_afford_hessian(self) -> bool:
        size = self._precise.size
        is_cheap = size <= _LARGEST_HESSIAN and size * self._run.batched.elements <= _MOST_ELEMENTS
        # A Jacobian has cost as much already.
        return self._is_fit or size <= _SMALL_HESSIAN or is_cheap

    def _start_and_bounds(self, rows: Tensor) -> list[Tensor]:
        x, places = self._outcome.x, rows.to(CPU) + self._run.rows.start
        return [part.double() for part in self._run.task.unknowns.load(places, x.device, x.dtype)]

    def _solver(self, task: SolverTask, method: Method, rows: Tensor, x: Tensor) -> GroupSolver:
        """Return a solver that starts these problems from x, clamped to their bounds."""
        run, (_, lower, upper) = self._run, self._start_and_bounds(rows)
        x = x.double().clamp(lower, upper) if method.bounded else x.double()
        task = task.at([x, lower, upper], rows.to(CPU) + run.rows.start)
        options = run.options._replace(compile=bool(run.kernels) and isinstance(method, Newton))
        return GroupSolver(task, method, options, run.all_devices, range(len(rows)))

    def polish(self, rows: Tensor) -> None:
        """Refine these problems by Newton's method, skipping any without a finite Hessian."""
        method, outcome, eps = self._run.method, self._outcome, self._eps
        max_steps = min(method.max_steps, _MOST_STEPS_OF_A_FIT if self._is_fit else _MOST_STEPS)
        limits = max_steps, method.xtol, method.ftol, None if self._is_fit else method.gtol
        is_rounded = outcome.x.dtype is torch.float32
        wanted = max(method.eps, eps)
        newton = Newton(*limits, eps, method.bounded, wanted, self._is_fit, is_rounded)
        task = Curvature(self._precise, method)
        try:
            result = self._solver(task, newton, rows, outcome.x[rows])(self._progress)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError):  # The function has no second derivative.
            return
        has_run = (result.steps > 0) | (result.status > 0) | (result.status == UNCONFIRMED)
        self._adopt(rows[has_run], GroupResult(*(part[has_run] for part in result)))
        outcome.steps[rows] += result.steps
        self.has_moved[rows] = result.steps > 1

    def _adopt(self, rows: Tensor, result: GroupResult) -> None:
        """Copy results into the outcome. A row that overflows its dtype gets RUNAWAY instead."""
        outcome = self._outcome
        x, cost = result.x.to(outcome.x), result.cost.to(outcome.cost)
        is_finite = x.isfinite().all(1) & cost.isfinite()
        outcome.x[rows[is_finite]], outcome.cost[rows[is_finite]] = x[is_finite], cost[is_finite]
        outcome.status[rows] = torch.where(is_finite, result.status, int(Status.RUNAWAY))

    def _method(self, max_steps: int) -> Method:
        method = self._run.method
        if isinstance(method, Levenberg):
            return replace(method, max_steps=max_steps, eps=self._eps, gtol=None, x_scale=None)
        return Lbfgs(max_steps, method.xtol, method.ftol, None, self._eps, method.bounded, False)

    def restart(self, rows: Tensor) -> None:
        """Solve again from perturbed copies of each result, until the cost no longer falls.

        The perturbation has no symmetry, so it has a part in every direction. The gradients there
        are products with the Hessian, so any downhill part grows from step to step.
        """
        outcome = self._outcome
        if self._is_fit:  # No cost is below 0, so that can only be wrong by underflow, far out.
            x = outcome.x[rows].double()
            is_perfect = (x.abs() <= self._start_and_bounds(rows)[0].abs()).all(1)
            is_perfect &= self._evaluated(rows, x)[0] == 0
            outcome.status[rows[is_perfect]] = Status.FTOL
            if not len(rows := rows[~is_perfect]):
                return
        shares = torch.full_like(outcome.cost, _NUDGE, dtype=torch.float64)
        for _ in range(_MOST_RESTARTS):
            x = outcome.x[rows].double()
            nudge = shares[rows, None] * self._nudge(rows, x)
            outcome.status[rows] = Status.ROUNDING
            # A shoulder falls on one side only.
            above, below = self._descend(rows, x + nudge), self._descend(rows, x - nudge)
            has_gained = above.is_lower | below.is_lower
            is_back = (above.is_back | below.is_back) & ~has_gained
            is_loose = ((above.x - below.x).abs() > nudge.abs() / 16) & is_back[:, None]
            self._is_loose[rows] = is_loose
            # Unknowns that do not come back may be far out in a valley, too flat there to follow.
            if (has_loose := is_loose.any(1)).any():
                inward = torch.where(is_loose, x / _FAR, x)[has_loose]
                has_gained[has_loose] = self._descend(rows[has_loose], inward).is_lower
            # A restart that ends higher up may have been nudged over a ridge.
            is_astray = ~is_back & ~has_gained
            shares[rows[is_astray]] /= _FAR
            outcome.status[rows[is_astray & above.is_cut & below.is_cut]] = Status.MAX_STEPS
            if not len(rows := rows[(has_gained | is_astray) & (outcome.status[rows] > 0)]):
                return
        outcome.status[rows] = Status.STALLED

    def _descend(self, rows: Tensor, start: Tensor) -> _Restart:
        """Solve again from ``start``, and keep the results that have a lower cost."""
        outcome, original = self._outcome, self._run.method
        method = self._method(max(original.max_steps, _MOST_STEPS_OF_A_FIT))
        result = self._solver(self._precise, method, rows, start)(self._progress)
        outcome.steps[rows] += result.steps + 1
        x = result.x.to(outcome.x).double()
        cost, blur = self._level(rows, outcome.x[rows].double())
        end_cost, end_blur = self._level(rows, x)
        # Unknowns that cancel blur the cost at one point. That must not hide a better point.
        ftol = max(original.tolerance(original.ftol), original.eps)
        noise = blur.fmin(end_blur) + ftol * cost.abs()
        rise = (self._evaluated(rows, start)[0] - cost).abs()
        is_lower, is_back = result.cost < cost - noise, result.cost <= cost + noise + _LEFT * rise
        if is_lower.any():
            status = torch.where(result.status == UNCONFIRMED, int(Status.ROUNDING), result.status)
            lower = x, end_cost, status, result.steps
            self._adopt(rows[is_lower], GroupResult(*(part[is_lower] for part in lower)))
            self.has_moved[rows[is_lower]] = True
        return _Restart(result.x, is_lower, is_back, result.status == Status.MAX_STEPS)

    def _nudge(self, rows: Tensor, x: Tensor) -> Tensor:
        """Return a perturbation about as large as x. Unknowns near 0 get a typical size."""
        start, sizes = self._start_and_bounds(rows)[0].abs(), x.abs()
        largest = sizes.amax(1, keepdim=True)
        typical = torch.where(start > 0, start, torch.where(largest > 0, largest, 1))
        return irregular(x) * torch.where(sizes > _NUDGE**2 * typical, sizes, typical)

    def _evaluated(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost at x, and the function's largest absolute slope by each unknown."""
        method = self._method(0)
        solver = self._solver(self._precise, method, rows, x)
        task, costs, slopes = solver.task, [], []
        for (point, _, _), inputs in task.chunks(solver.chunk_size, solver.devices[0]):
            results = solver.batched.evaluate(point, *inputs)
            jacobian, values = torch.vmap(task.slopes_and_values)(results)
            costs.append(torch.vmap(method.cost_of)(values))
            slopes.append(jacobian.nan_to_num(0, 0, 0).abs().amax(2))
        return torch.cat(costs).to(x), torch.cat(slopes).to(x)

    def _level(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost at x and its noise: the change from perturbing x's last few digits."""
        cost = self._evaluated(rows, x)[0]
        blurred = self._evaluated(rows, x * (1 + 16 * self._run.method.eps * irregular(x)))[0]
        return cost, (blurred - cost).abs().nan_to_num(0, 0) + 64 * self._eps * cost.abs()

    def find_runaways(self, rows: Tensor) -> None:
        """Mark as RUNAWAY the problems whose cost levels off as an unknown goes to infinity."""
        x, eps = self._outcome.x[rows].double(), self._eps
        start, lower, upper = self._start_and_bounds(rows)
        is_out = x.abs() > start.abs()
        if self._run.method.bounded:
            is_out &= torch.where(x > 0, upper, lower).isinf()
        growth = torch.where(is_out, x.abs() / torch.where(start == 0, 1, start.abs()), 0)
        is_loose = self._is_loose[rows] & is_out
        if not (has_out := is_loose.any(1) | ((growth > _FAR).sum(1) > 1)).any():
            return
        rows, x, start, is_loose, growth = (
            part[has_out] for part in (rows, x, start, is_loose, growth)
        )
        cost, noise = self._level(rows, x)
        # Both sides of a ratio run away together, and a nudge may have gone across their ray.
        least = torch.where(growth > _FAR, growth, torch.inf).amin(1, keepdim=True)
        ray = torch.where(growth > _FAR, x - x / least, 0)
        back, far = (self._evaluated(rows, x + share * ray)[0] for share in (-1, _FAR))
        is_runaway = (far <= cost + noise) & (back > cost + noise)
        for column in (growth * is_loose).topk(min(_MOST_PUSHED, int(is_loose.sum(1).max())))[1].T:
            is_pushed = is_loose & (torch.arange(x.shape[1], device=x.device) == column[:, None])
            way = torch.where(is_pushed, x - start, 0)
            back, far, farther = (
                self._evaluated(rows, x + share * way)[0] for share in (-1, _FAR, _FAR**2)
            )
            # A redundant factor is loose too, but the cost grows with it for ever.
            levels_off = (farther - far).abs() <= (far - cost).abs() / 8 + noise
            matters = ~((back - cost).abs() <= noise)
            # A floor that is truly flat, as beyond a hinge, has no faint slope on the way to it.
            fades = (growth * is_pushed).sum(1) > _FAR
            slopes = [
                (self._evaluated(rows, x - (1 - share) * way)[1] * is_pushed).sum(1)
                for share in (0, *(0.5**rung for rung in range(_RUNGS)))
            ]
            ladder = torch.stack(slopes)
            is_faint = (ladder > 0) & (ladder <= eps**0.5 * ladder.amax(0))
            fades |= is_faint.any(0) & (far <= cost + noise)
            is_runaway |= levels_off & matters & fades
        self._outcome.status[rows[is_runaway]] = Status.RUNAWAY
