"""Run a module's calls as tasks: find their devices, build and cache a plan, and execute it."""

import abc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from ..core import internals, switches
from ..core.cache import BoundedCache
from ..core.each import Call
from ..core.each import Common as Common
from ..core.placement import stages_of
from ..core.runtime import generators, streams
from .execution import executor_hook
from .execution.executor import execute
from .execution.history import CallHistory, HistoryByMode, Pace, mode_of
from .execution.plan import Plan
from .layout import BranchPlacement, Layout
from .module_index import ModuleIndex
from .options import Options
from .replay_seam import FusionStatus, Recordings, fusion_session
from .sharded import for_fsdp

if TYPE_CHECKING:
    from .chunks import Chunks

# The devices that a call's arguments are on.
Sources = tuple[torch.device | None, ...]


@dataclass(frozen=True)
class RunInfo:
    """Records where and how a call ran.

    Attributes:
        has_given_up: Whether a static module ran as it would without ``static``.
    """

    layout: Layout
    home: torch.device | None
    sources: Sources
    static: Recordings | None = None
    has_given_up: bool = False

    @cached_property
    def accelerators(self) -> list[torch.device]:
        return generators.in_order([*self.layout.all_devices, self.home])


class Shortcut(NamedTuple):
    """A cached function that runs a call without planning, and a check that it is still valid."""

    is_valid: Callable[[], bool]
    run: Callable[[list[Call], Common], Any]


class Runner:
    """Runs a module's calls eagerly, and caches their plans. It is never saved or copied."""

    fuses_on_cpu = False

    def __init__(self, graph: "TaskGraph") -> None:
        self.graph = graph
        self.latest: RunInfo | None = None
        self.takes_shortcuts = switches.is_on("shortcuts")
        self.shortcuts: BoundedCache[tuple[Shortcut, RunInfo]] = BoundedCache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls, common = self.graph.split((args, kwargs))
        is_watched = internals.under_dispatch_mode() or streams.is_capturing()
        if is_watched or executor_hook.current() or fusion_session.value:
            return self.run(self.locate(calls), calls, common, None)
        key = mode_of(calls), self.graph.module_index.sample(), common == "all"
        if (known := self.shortcuts.get(key)) is None or not known[0].is_valid():
            result = self.run(info := self.locate(calls), calls, common, key)
        else:
            shortcut, info = known
            self.latest = info
            generators.separate(info.accelerators)
            result = shortcut.run(calls, common)
        if not self.graph.options.static:
            self.graph.pace.after_call(info.accelerators)
        return result

    def stop_recording(self) -> None:
        """Make no further recordings. An eager runner makes none in any case."""

    def locate(self, calls: list[Call]) -> RunInfo:
        """Find each task's device and the home device, and give those different seeds."""
        layout, sources = self.graph.locate(calls)
        home = self.graph.options.current_home
        if any(traits.is_sharded for traits in self.graph.module_index.traits):
            layout, home = for_fsdp(layout, self.graph.options), self.graph.options.home
        home = home or next(filter(None, sources), None)
        if streams.is_capturing():
            layout = replace(layout, capturing=True)
        info = RunInfo(layout, home or layout.placements[0].device, sources)
        generators.separate(info.accelerators)
        return info

    def run(self, info: RunInfo, calls: list[Call], common: Common, key: Hashable) -> Any:
        """Plan and run a call. If later ones can reuse the plan, keep a shortcut under the key."""
        if executor_hook.is_how_it_usually_runs():
            self.latest = info
        if key is None or self.graph.needs_check:
            return self.graph.run(info.layout, info.home, calls, common)
        plan, history = self.graph.prepare(info.layout, calls)
        run = partial(self.graph.execute, plan, history, info.home)
        # Planning finds new ties and hooks, but those matter only to streams and threads.
        if not plan.has_lanes and plan.host == "listed":
            self.keep_shortcut(key, Shortcut(lambda: not history.considers_threads, run), info)
        return run(calls, common)

    def keep_shortcut(self, key: Hashable, shortcut: Shortcut, info: RunInfo) -> None:
        """Let later calls with this key skip the planning, unless that is switched off."""
        if self.takes_shortcuts:
            if self.shortcuts.get(key) is None:
                switches.logger.debug("later calls like this one may skip their planning")
            self.shortcuts.put(key, (shortcut, info))


class TaskGraph(abc.ABC):
    """Describes a module's branches or nodes as tasks: their devices, arguments and plan.

    Attributes:
        inputs: The names of the arguments, if they have any.
        edges: For each task, the names of the inputs and tasks that feed it. Empty for branches.
        needs_check: Whether the next call has to run eagerly, to show what the tasks share.
    """

    noun = "branch"
    inputs: Sequence[str] = ()
    edges: Sequence[Sequence[str]] = ()
    needs_check = False

    def __init__(self, parts: dict[str, nn.Module], options: Options) -> None:
        self.parts, self.options = parts, options
        self.module_index = ModuleIndex(parts)
        self.histories, self.pace = HistoryByMode(), Pace()
        self.fusion: dict[str, FusionStatus] = {}  # By name, on the latest call that could fuse.
        self._placements: tuple[BranchPlacement, ...] = ()
        self.chunks: Chunks | None = None
        if options.chunks > 1:
            from . import chunks  # Loaded late, since most modules have none.

            titles = {f"{self.noun} {name!r}": part for name, part in parts.items()}
            self.chunks = chunks.Chunks(options.chunks, titles)
        self._plans: BoundedCache[Plan] = BoundedCache()

    @abc.abstractmethod
    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        """Return where the tasks run and the inputs' devices.

        Without calls, tasks that follow their inputs have no device.
        """

    @abc.abstractmethod
    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        """Tell whether tasks may share a recording, whose outputs get their gradients at once."""

    def like_tasks(self, layout: Layout) -> list[int]:
        """Return the indices of the tasks that are similar enough to try fusing them."""
        return []

    def split(self, call: Call) -> tuple[list[Call], Common]:
        """Return the tasks' arguments and their shared tensors. By default, the call is unsplit."""
        return [call], "all"

    def wire(self, calls: list[Call]) -> list[Call]:
        """Return the executor's arguments for each task of the plan."""
        return calls

    def result_of(self, outputs: Sequence[Any]) -> Any:
        """Return the call's result, given the plan's outputs."""
        return outputs[0]

    def plan_one_chunk(self, layout: Layout) -> Plan:
        return layout.plan(self.module_index.branches)

    def plan(self, layout: Layout) -> Plan:
        plan = self.plan_one_chunk(layout)
        return plan if self.chunks is None else self.chunks.pipeline(plan)

    def placements(self) -> tuple[BranchPlacement, ...]:
        """Return each task's placement, read from its weights, which the user may have moved."""
        if self.module_index.refresh() or not self._placements:
            self._placements = tuple(map(self._placement, range(len(self.parts))))
        return self._placements

    def _placement(self, index: int) -> BranchPlacement:
        known = self.module_index
        name = known.names[index]
        device = self.options.device_of(name) if known.weightless[index] else known.locations[index]
        stream = self.options.streams.get(name)
        stream = stream if stream is not None and stream.device == device else None
        stages = stages_of(known.branches[index]) if name in self.options.cuts else ()
        how = known.traits[index], known.spreads[index], stages
        return BranchPlacement(name, device, device is not None, stream, *how)

    def prepare(self, layout: Layout, calls: Sequence[Call]) -> tuple[Plan, CallHistory]:
        """Return the cached plan for a layout, and what earlier calls like this one have shown."""
        settings = self.module_index.switches(), layout.placements
        plan = self._plans.get_or_make(layout, lambda: self.plan(layout))
        return plan, self.histories.of(calls, settings)

    def execute(
        self,
        plan: Plan,
        history: CallHistory,
        home: torch.device | None,
        calls: list[Call],
        common: Common,
    ) -> Any:
        return self.result_of(self.outputs_of(plan, history, home, calls, common))

    def outputs_of(
        self,
        plan: Plan,
        history: CallHistory,
        home: torch.device | None,
        calls: list[Call],
        common: Common,
    ) -> list[Any]:
        if self.chunks is not None:
            return self.chunks.run(plan, history, home, calls, common, self.wire)
        return execute(plan, self.wire(calls), history, home=home, common=common)

    def run(
        self, layout: Layout, home: torch.device | None, calls: list[Call], common: Common
    ) -> Any:
        """Plan and execute a call with no shortcut. While recording, similar tasks may be fused."""
        if (session := fusion_session.value) is not None:
            return session.run(self, layout, home, calls, common)
        return self.execute(*self.prepare(layout, calls), home, calls, common)
