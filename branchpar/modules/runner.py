"""What a ``ParallelBranches`` keeps between calls. None of it is saved or copied."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals, trees
from ..each import Call, split_call
from ..placement import location_of
from ..replay import keys
from ..replay.graph import can_capture
from ..runtime import streams, tap
from ..runtime.direct import can_run_directly, run_directly
from ..runtime.executor import execute
from ..runtime.habits import Habits, leaves_of, mode_of
from ..runtime.plan import Plan
from .census import Census
from .layout import Layout, Seat
from .options import Options
from .seating import Seating
from .static import Findings, StaticBranches

_MOST_REMEMBERED = 8


class Visit(NamedTuple):
    """How a call ran, for reports."""

    layout: Layout
    home: torch.device | None
    sources: set[torch.device]
    static: StaticBranches | None = None


class _Shortcut(NamedTuple):
    is_open: Callable[[], bool]
    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    visit: Visit


class Runner:
    """Plans once for each layout, and runs calls."""

    def __init__(self, branches: dict[str, Any], options: Options) -> None:
        self.census = Census(branches)
        self.options = options
        self.latest: Visit | None = None
        self._shortcuts: dict[Hashable, _Shortcut] = {}
        self._plans: dict[Layout, Plan] = {}
        self._habits = Habits()
        self._statics: dict[Hashable, StaticBranches] = {}
        self._seating = Seating(self.census, options)
        self._findings = Findings()

    def seats(self) -> tuple[Seat, ...]:
        return self._seating()

    def layout(self, calls: Sequence[Call] = ()) -> Layout:
        seats = self.seats()
        if calls and any(seat.device is None for seat in seats):
            seats = tuple(
                seat._replace(device=location_of(trees.tensors_in(call)))
                if seat.device is None and weightless
                else seat
                for seat, call, weightless in zip(seats, calls, self.census.weightless, strict=True)
            )
        return Layout(seats, self.census.teams, self.options.strategy, streams.is_capturing())

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.under_dispatch_mode() or streams.is_capturing() or tap.current():
            return self._run(args, kwargs, None)
        key = mode_of((*args, *kwargs.values())), self.census.sample_devices()
        shortcut = self._shortcuts.get(key)
        if shortcut is None or not shortcut.is_open():
            return self._run(args, kwargs, key)
        self.latest = shortcut.visit
        return shortcut.run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable | None) -> Any:
        """Plan and run a call. If it turns out simple, leave a shortcut for its like."""
        census, options = self.census, self.options
        calls, common = split_call(args, kwargs, census.names)
        layout, leaves = self.layout(calls), leaves_of(calls)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        home = options.current_home or (tensors[0].device if tensors else layout.seats[0].device)
        visit = Visit(layout, home, {tensor.device for tensor in tensors})
        if keys.is_how_it_usually_runs():
            self.latest = visit
        is_simple = key is not None and calls[0][1] is kwargs and visit.sources == {home}

        replays = options.static and any(map(can_capture, layout.accelerators))
        if replays and not keys.must_run_eagerly():
            grouped = options.merge.is_built_in and common is None
            static = self._statics.get((layout, home, grouped)) or remember(
                self._statics,
                (layout, home, grouped),
                StaticBranches(census, layout, options.merge, home, grouped, self._findings),
            )
            visit = self.latest = visit._replace(static=static)
            if is_simple and static.is_one_replay():
                remember(
                    self._shortcuts, key, _Shortcut(static.is_one_replay, static.replay, visit)
                )
            return static(calls, common, named=options.named)

        plan = self._plans.get(layout) or remember(
            self._plans, layout, layout.plan(census.branches)
        )
        switches = census.switches()
        habit = self._habits.of(leaves, (switches, layout.seats))
        merge = partial(options.merge, names=census.names, named=options.named)
        if is_simple and home and not replays and can_run_directly(plan, habit, tensors, home):
            run = partial(run_directly, plan, habit, home)
            shortcut = _Shortcut(
                lambda: habit.writers == set() and census.switches() == switches,
                lambda *call: merge(run(*call)),
                visit,
            )
            remember(self._shortcuts, key, shortcut)
        return merge(execute(plan, calls, habit, home=home, common=common))


def remember(table: dict[Any, Any], key: Hashable, value: Any) -> Any:
    if key not in table and len(table) >= _MOST_REMEMBERED:
        table.pop(next(iter(table)), None)
    table[key] = value
    return value
