"""One call of a solver: check every group, solve each, and only then touch the caller's modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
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
from .data.gather import Gather
from .data.labels import Labels
from .data.module_params import check_apart
from .data.problems import Group, Parts, Problems
from .data.unknowns import Unknowns
from .driver import GroupResult
from .function.pure import PureFunction
from .function.tasks import SolverTask
from .implicit import with_gradients
from .methods.method import Method
from .modes import own_modes
from .run import GroupSolver, SolveOptions, SolveProgress
from .solution import Solution

_ON_DEMAND = ("fun", "stderr", "covariance", "dof")
_QUIET_SECONDS = 0.5
# More groups than this, with fewer problems than this in each, cost more to set up than to solve.
_FEW = 8

# Each group's outcome, the notes, and a function for the runs that error bars need.
_Solved = tuple[list[GroupResult], tuple[str, ...], Callable[[], list[GroupSolver]]]


class SolverCall:
    """``precision`` is that of the solve, if the data are not to decide."""

    def __init__(
        self,
        title: str,
        function_name: str,
        given: Parts | Problems,
        precision: torch.dtype | None,
        *,
        is_differentiable: bool | None,
    ) -> None:
        self._title, self._name, self._precision = title, function_name, precision
        self._problems = given if isinstance(given, Problems) else Problems(given, function_name)
        groups = self._problems.groups
        self._unknowns = list(map(Unknowns, groups))
        # One module for several problems is their common start.
        is_common = isinstance(given, Parts) and isinstance(given.x0, nn.Module)
        self._writes_back = self._problems.count == 1 or not is_common
        check_apart([own.held for own in self._unknowns if own.held and self._writes_back])
        self._is_differentiable = torch.is_grad_enabled() and is_differentiable
        self._labels = Labels.of(self._problems.labelled, self._problems.shape)
        self._home = home_of([*groups[0].given, *self._unknowns[0].data])
        layouts = [unknowns.layout for unknowns in self._unknowns]
        self._gather = Gather(self._problems.shape, [group.members for group in groups], layouts)

    def place(self, devices: Any, compiles: bool | None, chunk_size: int | None) -> None:
        chosen = plan.chosen_devices(devices, self._home)
        self._options = SolveOptions(
            chosen, not isinstance(devices, str), compiles, chunk_size, bool(compiles)
        )

    def fingerprint(self, ranks: Ranks, *options: Any) -> tuple[Any, list[Tensor]]:
        """Return what has to be the same on all ranks, for ``shares.are_alike``."""
        problems, groups = self._problems, self._problems.groups
        if ranks.size == 1:
            return None, []
        members = [None if own.members is None else own.members.tolist() for own in groups]
        layouts = [unknowns.layout for unknowns in self._unknowns]
        # Modules are left out, since each rank may have drawn their weights for itself.
        samples = [
            shares.samples_of(data, group.count)
            for group in groups
            for data in group.given
            if data.axes and group.count
        ]
        return (problems.shape, problems.names, members, layouts, options), samples

    def solve(
        self,
        kind: Callable[[Group, PureFunction], SolverTask],
        method_for: Callable[[SolverTask], Method],
        progress: bool | None,
        absolute_sigma: bool | None,
        ranks: Ranks,
    ) -> Solution:
        """``absolute_sigma`` is None if there are no error bars."""
        self._kind, self._method_for = kind, method_for
        if not self._problems.count:
            Bar(self._title, 0, progress)  # It checks the argument.
            return self._empty(has_errors=absolute_sigma is not None)
        with own_modes():
            solve = self._solve_share if ranks.size > 1 else self._solve_all
            outcomes, notes, runs = solve(progress, ranks)
            on_demand = {"at_bound": partial(_at_bound, self._gather, self._unknowns, outcomes)}
            if absolute_sigma is not None:
                error_bars = _ErrorBars(self._gather, runs, outcomes, absolute_sigma)
                on_demand |= {own: partial(error_bars.demand, own) for own in _ON_DEMAND}
            linked = (
                outcomes if self._is_differentiable is False else self._linked(runs(), outcomes)
            )
            with torch.set_grad_enabled(self._is_differentiable is not False):
                solution = self._solution(linked, notes, on_demand)
        for unknowns, outcome in zip(self._unknowns, outcomes, strict=True):
            if unknowns.held and self._writes_back:
                unknowns.held.write_back(unknowns.layout.unflatten(outcome.x))
        return solution

    def _linked(self, runs: list[GroupSolver], outcomes: list[GroupResult]) -> list[GroupResult]:
        """Give x and the cost their gradients. Unless those were asked for, the work is put off."""
        linked = []
        for index, (run, outcome) in enumerate(zip(runs, outcomes, strict=True)):
            anew = None if self._is_differentiable else partial(self._task, index, self._precision)
            linked.append(with_gradients(run.task, run.method, outcome, anew))
        return linked

    def _solve_all(self, progress: bool | None, ranks: Ranks) -> _Solved:
        rows = {i: range(group.count) for i, group in enumerate(self._problems.groups)}
        runs, outcomes, notes = self._solve(rows, progress, lambda: None)
        return outcomes, notes, lambda: runs

    def _solve_share(self, progress: bool | None, ranks: Ranks) -> _Solved:
        counts = [group.count for group in self._problems.groups]
        with ranks.together(self._title) as collective:
            every = shares.own_rows(counts, ranks.rank, ranks.size)
            rows = {index: own for index, own in enumerate(every) if own}
            shows = False if ranks.rank else progress
            runs, outcomes, notes = self._solve(rows, shows, collective.pulse)
            outcomes = [shares.joined([own], CPU) for own in outcomes]
            found = zip(outcomes, (run.method for run in runs), strict=True)
            collective.result = dict(zip(rows, found, strict=True)), notes
        groups = range(len(counts))
        by_group = [[own[i] for own, _ in collective.results if i in own] for i in groups]
        notes = tuple(dict.fromkeys(note for _, own in collective.results for note in own))

        def all_runs() -> list[GroupSolver]:
            """One rank alone may ask for error bars, so it works out all of them."""
            found = self._runs(dict(enumerate(map(range, counts))))
            for run, own in zip(found, by_group, strict=True):
                run.method = next((method for _, method in own if method != run.method), run.method)
            return found

        outcomes = [shares.joined([part for part, _ in own], self._home) for own in by_group]
        return outcomes, (*notes, f"Shared between {ranks.size} ranks."), all_runs

    def _solve(
        self, rows: dict[int, range], progress: bool | None, pulse: Callable[[], None]
    ) -> tuple[list[GroupSolver], list[GroupResult], tuple[str, ...]]:
        """``rows`` are by the number of a group."""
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
        return runs, outcomes, tuple(solve_progress.notes)

    def _task(self, index: int, precision: torch.dtype | None) -> SolverTask:
        group, unknowns = self._problems.groups[index], self._unknowns[index]
        return self._kind(group, PureFunction(group, unknowns, self._home, self._name, precision))

    def _runs(self, rows: dict[int, range]) -> list[GroupSolver]:
        pairs = zip(
            [self._task(index, self._precision) for index in rows], rows.values(), strict=True
        )
        return [GroupSolver(task, self._method_for, self._options, own) for task, own in pairs]

    def _solution(
        self, outcomes: Sequence[GroupResult], notes: tuple[str, ...], on_demand: Any
    ) -> Solution:
        x, cost, status, steps = zip(*outcomes, strict=True)
        # Error bars read x and the cost again, and the caller may have written to its own by then.
        counts = [self._gather.rows(own, may_share=True) for own in (status, steps)]
        found = self._gather.unknowns(x), self._gather.rows(cost), counts[0], counts[1]
        return Solution(*found, self._title, self._problems.names, notes, on_demand, self._labels)

    def _empty(self, *, has_errors: bool) -> Solution:
        data = [*self._problems.groups[0].given, *self._unknowns[0].data]
        dtype = precision_of(own.tensor.dtype for own in data if not own.is_weak) or torch.float64
        size, gather = self._unknowns[0].layout.size, self._gather
        outcome = GroupResult.empty(0, size, dtype, self._home)
        on_demand = {
            "fun": partial(gather.rows, [outcome.x[:, :0]]),
            "stderr": partial(gather.unknowns, [outcome.x]),
            "covariance": partial(gather.rows, [outcome.x.new_empty(0, size, size)]),
            "dof": partial(gather.rows, [outcome.steps]),
        }
        at_bound = {"at_bound": partial(gather.unknowns, [outcome.x.bool()])}
        return self._solution([outcome], (), at_bound | (on_demand if has_errors else {}))


def _at_bound(gather: Gather, unknowns: Sequence[Unknowns], outcomes: Sequence[GroupResult]) -> Any:
    """An unknown that equal bounds have fixed does not count."""
    parts = []
    for own, (x, *_) in zip(unknowns, outcomes, strict=True):
        parts.append(torch.zeros_like(x, dtype=torch.bool))
        if own.is_bounded:
            _, lower, upper = own.load(slice(0, len(x)), x.device, x.dtype)
            parts[-1] = (x == lower) ^ (x == upper)
    return gather.unknowns(parts)


@dataclass
class _ErrorBars:
    """Nothing is worked out until it is asked for."""

    gather: Gather
    runs: Callable[[], list[GroupSolver]]
    outcomes: Sequence[GroupResult]
    is_absolute: bool

    @cached_property
    def _groups(self) -> list[Covariance]:
        pairs = zip(self.runs(), self.outcomes, strict=True)
        return [Covariance(run, outcome, absolute_sigma=self.is_absolute) for run, outcome in pairs]

    def demand(self, name: str) -> Any:
        with own_modes():
            parts: list[Tensor] = [getattr(group, name)() for group in self._groups]
            return self.gather.unknowns(parts) if name == "stderr" else self.gather.rows(parts)
