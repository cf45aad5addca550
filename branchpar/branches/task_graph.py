"""What each front end states: its tasks, where they run, and how a call reaches them."""

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.cache import BoundedCache
from ..core.each import Call
from ..core.summary import Depth
from .execution.executor import execute
from .execution.plan import Plan
from .execution.side_effects import SideEffects, SideEffectsCache, leaves_of
from .layout import BranchPlacement, Layout
from .module_index import ModuleIndex
from .options import Options
from .replay_seam import FusionStatus

# The devices that a call's arguments are on.
Sources = tuple[torch.device | None, ...]
# The ids of the tensors that were given to all tasks. None if all arguments were.
Common = set[int] | None


class Shortcut(NamedTuple):
    """Runs a call without planning, for as long as it is valid."""

    is_valid: Callable[[], bool]
    run: Callable[[list[Call], Common], Any]


class TaskGraph(abc.ABC):
    """Plans and runs a module's calls eagerly.

    Attributes:
        inputs: The names of the arguments, if they have any.
        edges: For each task, the names of the inputs and tasks that it takes from, if any do.
        needs_check: Whether the next call has to run eagerly, to show what the tasks share.
    """

    noun = "branch"
    inputs: Sequence[str] = ()
    edges: Sequence[Sequence[str]] = ()
    needs_check = False

    def __init__(self, parts: dict[str, nn.Module], options: Options) -> None:
        self.parts, self.options = parts, options
        self.module_index = ModuleIndex(parts)
        self._placements: tuple[BranchPlacement, ...] = ()
        self._plans: BoundedCache[Plan] = BoundedCache()
        self._effects_cache = SideEffectsCache()
        self.fusion: dict[str, FusionStatus] = {}  # By name, on the latest call that could fuse.

    @abc.abstractmethod
    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        """Return where the tasks run and the inputs' devices.

        Without calls, tasks that follow their inputs have no device.
        """

    @abc.abstractmethod
    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        """Tell whether tasks may share a recording, whose outputs get their gradients at once."""

    def like_tasks(self, layout: Layout) -> list[int]:
        """Return the indices of the tasks that it would try to fuse."""
        return []

    def split(self, call: Call) -> tuple[list[Call], Common]:
        """Return the call once for each task if they take arguments of their own, or else once."""
        return [call], None

    def wire(self, calls: list[Call]) -> list[Call]:
        """Return the executor's arguments for each task of the plan."""
        return calls

    def join(self, outputs: Sequence[Any]) -> Any:
        """Return the call's result, given the plan's outputs."""
        return outputs[0]

    def plan(self, layout: Layout) -> Plan:
        return layout.plan(self.module_index.branches)

    def placements(self) -> tuple[BranchPlacement, ...]:
        """Return where each task is now, by its weights, since those can be moved directly."""
        if self.module_index.refresh() or not self._placements:
            self._placements = tuple(map(self._placement, range(len(self.parts))))
        return self._placements

    def _placement(self, index: int) -> BranchPlacement:
        known = self.module_index
        name = known.names[index]
        device = self.options.device_of(name) if known.weightless[index] else known.locations[index]
        stream = self.options.streams.get(name)
        stream = stream if stream is not None and stream.device == device else None
        how = known.traits[index], known.spreads[index]
        return BranchPlacement(name, device, device is not None, stream, *how)

    @property
    def depth(self) -> Depth | None:
        """Whether the tasks of calls like the latest one are deep, for reports."""
        return self._effects_cache.latest.depth

    def prepare(self, layout: Layout, calls: Sequence[Call]) -> tuple[Plan, SideEffects]:
        """Return the cached plan for a layout, and what is known of such calls' side effects."""
        mode = self.module_index.switches(), layout.placements
        plan = self._plans.get_or_make(layout, lambda: self.plan(layout))
        return plan, self._effects_cache.of(leaves_of(calls), mode)

    def run(
        self, layout: Layout, home: torch.device | None, calls: list[Call], common: Common
    ) -> Any:
        return self.execute(*self.prepare(layout, calls), home, calls, common)

    def execute(
        self,
        plan: Plan,
        effects: SideEffects,
        home: torch.device | None,
        calls: list[Call],
        common: Common,
    ) -> Any:
        return self.join(execute(plan, self.wire(calls), effects, home=home, common=common))

    def shortcut(
        self, layout: Layout, home: torch.device | None, calls: list[Call]
    ) -> Shortcut | None:
        """Return a way for calls like this one that does not look at each layer and weight again.

        What that look finds, such as ties and hooks, matters only to streams and threads.
        """
        plan, effects = self.prepare(layout, calls)
        if plan.has_lanes or plan.host != "listed" or self.needs_check:
            return None
        run = partial(self.execute, plan, effects, home)
        return Shortcut(lambda: not effects.considers_threads, run)
