"""One call of a solver: check all groups of problems, solve each, and build the ``Solution``."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.distributed.ranks import Ranks
from ..core.placement import CPU
from ..core.progress import Bar
from . import plan
from .confirm import confirm
from .covariance import Covariance
from .data import shares
from .data.arrays import home_of, precision_of
from .data.gather import GroupMerger
from .data.labels import Labels
from .data.module_params import check_apart
from .data.problems import Parts, Problems
from .data.unknowns import Unknowns
from .driver import GroupResult
from .function.pure import PureFunction
from .function.tasks import Residuals, SolverTask
from .implicit import with_gradients
from .methods.method import Method
from .modes import solver_modes
from .options import SolveOptions
from .run import GroupSolver, SolveProgress
from .solution import Solution

_ON_DEMAND = ("fun", "stderr", "covariance", "dof")
_QUIET_SECONDS = 0.5
# More groups than this, with fewer problems than this in each, cost more to set up than to solve.
_FEW = 8

_Runs = Callable[[], list[GroupSolver]]  # Returns each group's solver, for all of its rows.
# Those solvers, which gradients and error bars need, each group's outcome, and the notes.
_Solved = tuple[_Runs, list[GroupResult], tuple[str, ...]]


class SolverCall:
    """Runs one call of a solver: groups the problems, solves them, and builds the ``Solution``.

    The caller's modules are written to only after all groups are solved.
    """

    def __init__(self, title: str, problems: Parts | Problems, options: SolveOptions) -> None:
        self._title, self._options = title, options
        self._problems = problems if isinstance(problems, Problems) else Problems(problems)
        groups = self._problems.groups
        self._unknowns = list(map(Unknowns, groups))
        # One module for several problems is their common start.
        is_common = isinstance(problems, Parts) and isinstance(problems.x0, nn.Module)
        self._writes_back = self._problems.count == 1 or not is_common
        if self._writes_back:
            check_apart([each.module_params for each in self._unknowns if each.module_params])
        self._is_differentiable = torch.is_grad_enabled() and options.differentiable
        self._labels = Labels.of(self._problems.labelled, self._problems.shape)
        self._home = home_of([*groups[0].arrays, *self._unknowns[0].data])
        layouts = [unknowns.layout for unknowns in self._unknowns]
        members = [group.members for group in groups]
        self._gather = GroupMerger(self._problems.shape, members, layouts)
        self._devices = plan.chosen_devices(options.devices, self._home)

    def fingerprint(self, ranks: Ranks, *options: Any) -> tuple[Any, list[Tensor]]:
        """Return the shapes, options and data samples that must agree between ranks."""
        problems, groups, limits = self._problems, self._problems.groups, self._options.limits
        if ranks.size == 1:
            return None, []
        members = [None if group.members is None else group.members.tolist() for group in groups]
        layouts = [unknowns.layout for unknowns in self._unknowns]
        # Modules are left out, since each rank may have drawn their weights for itself.
        samples = [
            shares.samples_of(data, group.count)
            for group in groups
            for data in group.arrays
            if data.axes and group.count
        ]
        return (problems.shape, problems.names, members, layouts, limits, options), samples

    def solve(
        self, make_task: type[SolverTask], method_for: Callable[[SolverTask], Method], ranks: Ranks
    ) -> Solution:
        """Solve all problems. A solution of least squares also gets residuals and error bars."""
        self._make_task, self._method_for = make_task, method_for
        lazy = _ON_DEMAND if make_task is Residuals else ()
        if not self._problems.count:
            Bar(self._title, 0, self._options.progress)  # It checks the argument.
            return self._empty(("at_bound", *lazy))
        with solver_modes():
            if ranks.size > 1:
                runs, outcomes, notes = self._solve_share(ranks)
            else:
                rows = {i: range(group.count) for i, group in enumerate(self._problems.groups)}
                runs, outcomes, notes = self._solve(rows, self._options.progress, lambda: None)
            on_demand = {"at_bound": partial(_at_bound, self._gather, self._unknowns, outcomes)}
            on_demand |= {n: partial(_error_bars, n, self._gather, runs, outcomes) for n in lazy}
            is_linked = self._is_differentiable is not False
            linked = self._linked(runs(), outcomes) if is_linked else outcomes
            with torch.set_grad_enabled(is_linked):
                solution = self._solution(linked, notes, on_demand)
        for unknowns, outcome in zip(self._unknowns, outcomes, strict=True):
            if unknowns.module_params and self._writes_back:
                unknowns.module_params.write_back(unknowns.layout.unflatten(outcome.x))
        return solution

    def _linked(self, runs: list[GroupSolver], outcomes: list[GroupResult]) -> list[GroupResult]:
        """Attach x and the cost to autograd. By default, the derivatives are computed lazily."""
        linked = []
        for index, (run, outcome) in enumerate(zip(runs, outcomes, strict=True)):
            anew = None if self._is_differentiable else partial(self._task, index)
            linked.append(with_gradients(run.task, run.method, outcome, anew))
        return linked

    def _solve_share(self, ranks: Ranks) -> _Solved:
        """Solve this rank's share of the problems, and collect the results of all ranks."""
        counts = [group.count for group in self._problems.groups]
        with ranks.together(self._title) as collective:
            local_rows = shares.own_rows(counts, ranks.rank, ranks.size)
            rows = {index: share for index, share in enumerate(local_rows) if share}
            shows = False if ranks.rank else self._options.progress
            runs, outcomes, notes = self._solve(rows, shows, collective.pulse)
            outcomes = [shares.joined([outcome], CPU) for outcome in outcomes]
            pairs = zip(outcomes, (run.method for run in runs()), strict=True)
            collective.result = dict(zip(rows, pairs, strict=True)), notes
        groups = range(len(counts))
        by_rank, notes_by_rank = zip(*collective.results, strict=True)
        by_group = [[solved[i] for solved in by_rank if i in solved] for i in groups]
        notes = tuple(dict.fromkeys(note for rank_notes in notes_by_rank for note in rank_notes))

        @cache
        def all_runs() -> list[GroupSolver]:
            """Build solvers for all rows, since one rank alone may ask for error bars."""
            solvers = self._runs(dict(enumerate(map(range, counts))))
            for run, parts in zip(solvers, by_group, strict=True):
                changed = (method for _, method in parts if method != run.method)
                run.method = next(changed, run.method)
            return solvers

        outcomes = [shares.joined([part for part, _ in parts], self._home) for parts in by_group]
        return all_runs, outcomes, (*notes, f"Shared between {ranks.size} ranks.")

    def _solve(
        self, rows: dict[int, range], progress: bool | None, pulse: Callable[[], None]
    ) -> _Solved:
        """Solve some rows of each group, given by the group's index, and confirm the minima."""
        count = sum(map(len, rows.values()))
        bar = Bar(self._title, count, progress, _QUIET_SECONDS)
        solve_progress = SolveProgress(bar, pulse)
        if len(rows) > _FEW and count < _FEW * len(rows):
            solve_progress.warn(
                f"{count} problems make {len(rows)} batches, which is slow. "
                "Only those with the same function and shapes share one. Pass what differs as "
                "Each in args. Short data are padded if that changes no residual."
            )
        with bar:
            runs = self._runs(rows)
            outcomes = [run(solve_progress) for run in runs]
            for index, run, outcome in zip(rows, runs, outcomes, strict=True):
                confirm(run, outcome, partial(self._task, index, torch.float64), solve_progress)
        return lambda: runs, outcomes, tuple(solve_progress.notes)

    def _task(self, index: int, precision: torch.dtype | None = None) -> SolverTask:
        return self._make_task(PureFunction(self._unknowns[index], self._home, precision))

    def _runs(self, rows: dict[int, range]) -> list[GroupSolver]:
        tasks = list(map(self._task, rows))
        return [
            GroupSolver(task, self._method_for(task), self._options, self._devices, share)
            for task, share in zip(tasks, rows.values(), strict=True)
        ]

    def _solution(
        self, outcomes: Sequence[GroupResult], notes: tuple[str, ...], on_demand: Any
    ) -> Solution:
        x, cost, status, steps = zip(*outcomes, strict=True)
        # Error bars read x and the cost again, and the caller may have written to its own by then.
        counts = [self._gather.rows(parts, may_share=True) for parts in (status, steps)]
        fields = self._gather.unknowns(x), self._gather.rows(cost), counts[0], counts[1]
        return Solution(*fields, self._title, self._problems.names, notes, on_demand, self._labels)

    def _empty(self, lazy: Sequence[str]) -> Solution:
        """Return the solution of a call that has no problems, with these lazy attributes."""
        data = [*self._problems.groups[0].arrays, *self._unknowns[0].data]
        dtypes = [array.tensor.dtype for array in data if not array.is_weak]
        dtype = precision_of(dtypes) or torch.float64
        size, gather = self._unknowns[0].layout.size, self._gather
        outcome = GroupResult.empty(0, size, dtype, self._home)
        on_demand = {
            "fun": partial(gather.rows, [outcome.x[:, :0]]),
            "stderr": partial(gather.unknowns, [outcome.x]),
            "covariance": partial(gather.rows, [outcome.x.new_empty(0, size, size)]),
            "dof": partial(gather.rows, [outcome.steps]),
            "at_bound": partial(gather.unknowns, [outcome.x.bool()]),
        }
        return self._solution([outcome], (), {name: on_demand[name] for name in lazy})


def _at_bound(
    gather: GroupMerger, unknowns: Sequence[Unknowns], outcomes: Sequence[GroupResult]
) -> Any:
    """Mark the unknowns that ended at a bound, except those that equal bounds have fixed."""
    parts = []
    for group, (x, *_) in zip(unknowns, outcomes, strict=True):
        parts.append(torch.zeros_like(x, dtype=torch.bool))
        if group.is_bounded:
            _, lower, upper = group.load(slice(0, len(x)), x.device, x.dtype)
            parts[-1] = (x == lower) ^ (x == upper)
    return gather.unknowns(parts)


def _error_bars(name: str, gather: GroupMerger, runs: _Runs, outcomes: list[GroupResult]) -> Any:
    """Compute ``fun``, ``dof``, ``stderr`` or ``covariance``, by ``name``, for all groups."""
    with solver_modes():
        parts = [getattr(group, name)() for group in map(Covariance, runs(), outcomes)]
        return gather.unknowns(parts) if name == "stderr" else gather.rows(parts)
