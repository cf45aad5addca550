"""Find where a call's tasks are and run them, with a shortcut for calls like an earlier one."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..core import internals, switches
from ..core.cache import BoundedCache
from ..core.each import Call
from ..core.runtime import generators, streams
from .execution import executor_hook
from .execution.side_effects import leaves_of, mode_of
from .layout import Layout
from .replay_seam import Recordings, fusion_session
from .task_graph import Common, Shortcut, Sources, TaskGraph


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


class Runner:
    """Runs a module's calls eagerly, and keeps shortcuts for them. It is never saved or copied."""

    fuses_on_cpu = False

    def __init__(self, graph: TaskGraph) -> None:
        self.graph = graph
        self.latest: RunInfo | None = None
        self.takes_shortcuts = switches.is_on("shortcuts")
        self.shortcuts: BoundedCache[tuple[Shortcut, RunInfo]] = BoundedCache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls, common = self.graph.split((args, kwargs))
        is_watched = internals.under_dispatch_mode() or streams.is_capturing()
        if is_watched or executor_hook.current() or fusion_session.value:
            return self.run(self.locate(calls), calls, common, None)
        key = mode_of(leaves_of(calls)), self.graph.module_index.sample(), common is None
        if (known := self.shortcuts.get(key)) is None or not known[0].is_valid():
            return self.run(self.locate(calls), calls, common, key)
        shortcut, self.latest = known
        generators.separate(self.latest.accelerators)
        return shortcut.run(calls, common)

    def locate(self, calls: list[Call]) -> RunInfo:
        """Find each task's device and the home device, and give those different seeds."""
        layout, sources = self.graph.locate(calls)
        home = self.graph.options.current_home or next(filter(None, sources), None)
        if streams.is_capturing():
            layout = replace(layout, capturing=True)
        info = RunInfo(layout, home or layout.placements[0].device, sources)
        generators.separate(info.accelerators)
        return info

    def run(self, info: RunInfo, calls: list[Call], common: Common, key: Hashable) -> Any:
        """Run a call eagerly. If its like can skip the planning, leave a shortcut under the key."""
        if executor_hook.is_how_it_usually_runs():
            self.latest = info
        if key and (shortcut := self.graph.shortcut(info.layout, info.home, calls)):
            self.keep_shortcut(key, shortcut, info)
        return self.graph.run(info.layout, info.home, calls, common)

    def keep_shortcut(self, key: Hashable, shortcut: Shortcut, info: RunInfo) -> None:
        """Let later calls with this key skip the planning, unless that is switched off."""
        if self.takes_shortcuts:
            if self.shortcuts.get(key) is None:
                switches.logger.debug("later calls like this one may skip their planning")
            self.shortcuts.put(key, (shortcut, info))
