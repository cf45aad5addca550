"""What a ``ParallelBranches`` keeps between calls. None of it is saved or copied."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import trees
from ..each import Call, split_call
from ..placement import location_of
from ..replay import keys
from ..replay.graph import can_capture
from ..runtime import streams
from ..runtime.executor import execute
from ..runtime.habits import Habits, leaves_of
from ..runtime.plan import Plan
from .census import Census
from .layout import Layout, Seat
from .options import Options
from .static import Findings, StaticBranches

_MOST_LAYOUTS = 4


class Runner:
    """Plans once for each layout, and runs calls."""

    def __init__(self, branches: dict[str, Any], options: Options) -> None:
        self.census = Census(branches)
        self.options = options
        self.latest: tuple[Layout, torch.device | None, set[torch.device]] | None = None
        self.static: StaticBranches | None = None
        self._plans: dict[Layout, Plan] = {}
        self._habits = Habits()
        self._statics: dict[Hashable, StaticBranches] = {}
        self._seats: tuple[Any, tuple[Seat, ...]] = None, ()
        self._findings = Findings()
        self._lock = threading.RLock()  # A recording serves one thread at a time.

    def seats(self) -> tuple[Seat, ...]:
        """Return where each branch is. Its weights decide, since they can be moved directly."""
        census = self.census
        census.refresh()
        if self._seats[0] is not census.locations:
            seats = []
            for index, name in enumerate(census.names):
                device = census.locations[index]
                if census.weightless[index]:
                    device = self.options.device_of(name)
                stream = self.options.streams.get(name)
                stream = stream if stream is not None and stream.device == device else None
                seats.append(Seat(name, device, device is not None, stream))
            self._seats = census.locations, tuple(seats)
        return self._seats[1]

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
        census, options = self.census, self.options
        calls, common = split_call(args, kwargs, census.names)
        layout, leaves = self.layout(calls), leaves_of(calls)
        sources = [leaf.device for leaf in leaves if isinstance(leaf, Tensor)]
        home = options.current_home or (sources[0] if sources else layout.seats[0].device)
        self.latest = layout, home, set(sources)

        if (
            options.static
            and any(map(can_capture, layout.accelerators))
            and not keys.must_run_eagerly()
        ):
            grouped = options.merge.is_built_in and common is None
            with self._lock:
                key = layout, home, grouped
                self.static = self._statics.get(key) or _remember(
                    self._statics,
                    key,
                    StaticBranches(census, layout, options.merge, home, grouped, self._findings),
                )
                return self.static(calls, common, named=options.named)

        plan = self._plans.get(layout) or _remember(
            self._plans, layout, layout.plan(census.branches)
        )
        habit = self._habits.of(leaves, (census.switches(), layout.seats))
        outputs = execute(plan, calls, habit, home=home, common=common)
        return options.merge(outputs, census.names, named=options.named)


def _remember(table: dict[Any, Any], key: Hashable, value: Any) -> Any:
    if len(table) >= _MOST_LAYOUTS:
        table.pop(next(iter(table)), None)
    table[key] = value
    return value
