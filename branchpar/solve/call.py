"""One call of a solver: check every group, solve each, and only then touch the caller's modules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..placement import CPU
from ..progress import Bar
from . import plan
from .aftermath import Aftermath
from .data import Data, precision_of
from .driver import Outcome
from .function import Function
from .gather import Gather
from .guesses import WrongGuess
from .held import Held, check_apart
from .methods.method import Method
from .problems import Group, Parts, Problems
from .run import Options, Run, Tally
from .solution import Solution
from .tasks import Task
from .unknowns import Unknowns

_ON_DEMAND = ("fun", "stderr", "covariance")
_QUIET_SECONDS = 0.5
# More groups than this, with fewer problems than this in each, cost more to set up than to solve.
_FEW = 8


class Call:
    def __init__(self, title: str, function_name: str, given: Parts) -> None:
        self._title, self._name = title, function_name
        self._problems = Problems(given, function_name)
        groups = self._problems.groups
        self._unknowns = list(map(Unknowns, groups))
        check_apart([unknowns.held for unknowns in self._unknowns if unknowns.held])
        self._home = _home_of(groups[0])
        layouts = [unknowns.layout for unknowns in self._unknowns]
        self._gather = Gather(self._problems.shape, [group.members for group in groups], layouts)

    def place(self, devices: Any, compiles: bool, chunk_size: int | None) -> None:
        chosen = plan.chosen_devices(devices, self._home)
        self._options = Options(chosen, not isinstance(devices, str), compiles, chunk_size)

    def solve(
        self,
        kind: Callable[[Group, Function], Task],
        method_for: Callable[[Task], Method],
        progress: bool | None,
        absolute_sigma: bool | None,
    ) -> Solution:
        """``absolute_sigma`` is None if there are no error bars."""
        problems = self._problems
        bar = Bar(self._title, problems.count, progress, _QUIET_SECONDS)
        if not problems.count:
            return self._empty(has_errors=absolute_sigma is not None)
        tally = Tally(bar)
        if len(problems.groups) > _FEW and problems.count < _FEW * len(problems.groups):
            tally.warn(
                f"{problems.count} problems make {len(problems.groups)} batches, which is slow. "
                "Only those with the same function and shapes share one. Pass what differs as "
                "Each in args, and pad short data with an infinite sigma."
            )
        with _own_modes(), bar:
            try:
                may_guess = self._options.compiles and len(problems.groups) == 1
                runs, outcomes = self._run(kind, method_for, tally, may_guess=may_guess)
            except WrongGuess:
                runs, outcomes = self._run(kind, method_for, tally, may_guess=False)
            on_demand = {}
            if absolute_sigma is not None:
                after = [
                    Aftermath(run, outcome, absolute_sigma=absolute_sigma)
                    for run, outcome in zip(runs, outcomes, strict=True)
                ]
                on_demand = {
                    name: partial(_demand, self._gather, after, name) for name in _ON_DEMAND
                }
            solution = self._solution(outcomes, tuple(tally.notes), on_demand)
        with torch.no_grad():
            for unknowns, outcome in zip(self._unknowns, outcomes, strict=True):
                # One module for several problems is their common start.
                if unknowns.held and len(unknowns.held.modules) == len(outcome.x):
                    unknowns.held.write_back(unknowns.layout.unflatten(outcome.x))
        return solution

    def _run(
        self,
        kind: Callable[[Group, Function], Task],
        method_for: Callable[[Task], Method],
        tally: Tally,
        *,
        may_guess: bool,
    ) -> tuple[list[Run], list[Outcome]]:
        tasks = [
            kind(group, Function(group, own, self._home, self._name, may_guess=may_guess))
            for group, own in zip(self._problems.groups, self._unknowns, strict=True)
        ]
        runs = [Run(task, method_for, self._options) for task in tasks]
        outcomes = [run(tally) for run in runs]
        tasks[0].function.remember()
        return runs, outcomes

    def _solution(
        self, outcomes: Sequence[Outcome], notes: tuple[str, ...], on_demand: Any
    ) -> Solution:
        x, *others = zip(*outcomes, strict=True)
        cost, status, steps = map(self._gather.rows, others)
        found = self._gather.unknowns(x), cost, status, steps
        return Solution(*found, self._title, self._problems.names, notes, on_demand)

    def _empty(self, *, has_errors: bool) -> Solution:
        data = _data_in(self._problems.groups[0].parts[1:3])
        dtype = precision_of(own.tensor.dtype for own in data if not own.is_weak) or torch.float64
        size, gather = self._unknowns[0].layout.size, self._gather
        outcome = Outcome.empty(0, size, dtype, self._home)
        on_demand = {
            "fun": partial(gather.rows, [outcome.x[:, :0]]),
            "stderr": partial(gather.unknowns, [outcome.x]),
            "covariance": partial(gather.rows, [outcome.x.new_empty(0, size, size)]),
        }
        return self._solution([outcome], (), on_demand if has_errors else {})


def _demand(gather: Gather, groups: Sequence[Aftermath], name: str) -> Any:
    with _own_modes():
        parts: list[Tensor] = [getattr(group, name)() for group in groups]
        return gather.unknowns(parts) if name == "stderr" else gather.rows(parts)


@contextmanager
def _own_modes() -> Iterator[None]:
    """The caller's modes are for the caller's networks. A fit in half precision would be wrong."""
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.no_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def _data_in(tree: Any) -> list[Data]:
    leaves = [leaf.trained if isinstance(leaf, Held) else leaf for leaf in trees.leaves(tree)]
    return [leaf for leaf in trees.leaves(leaves) if isinstance(leaf, Data)]


def _home_of(group: Group) -> torch.device:
    """Return the device of the first array that differs between problems, or else of the first."""
    data = [own for own in _data_in((group.parts.args, group.parts.x0)) if not own.is_weak]
    return min(data, key=lambda own: not own.axes).tensor.device if data else CPU
