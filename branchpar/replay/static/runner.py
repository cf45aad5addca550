"""Choose for each call of a static module between its recordings and the eager plan."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...branches.execution import executor_hook
from ...branches.execution.transfer import quietly
from ...branches.layout import Layout
from ...branches.replay_seam import fusion_session
from ...branches.task_graph import Common, RunInfo, Runner, Shortcut, TaskGraph
from ...core.cache import BoundedCache
from ...core.each import Call
from ...core.reasons import Cause
from ...core.runtime.streams import can_capture
from ...core.switches import logger
from ..guards import keys
from .cpu_fusion import CpuFusion
from .task_replayers import TaskFallbacks, TaskReplayers

_RETRY_CALLS = 512  # How often static tasks that gave up get another try.


class StaticRunner(Runner):
    """Runs a module's calls from recordings, and eagerly where those fail or do not pay."""

    def __init__(self, graph: TaskGraph) -> None:
        super().__init__(graph)
        self.fallbacks = TaskFallbacks(graph.noun)
        self._calls = 0
        self._on_cpu = CpuFusion(graph)
        self._statics: BoundedCache[TaskReplayers] = BoundedCache()
        self._given_up: BoundedCache[TaskReplayers] = BoundedCache()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        if not self._calls % _RETRY_CALLS:
            self._try_again()
        return super().__call__(args, kwargs)

    def stop_recording(self) -> None:
        self.fallbacks.is_closed = self._on_cpu.cache.is_closed = True
        for static in self._statics.values():
            for replayer in static.replayers.values():
                replayer.cache.is_closed = True

    def _try_again(self) -> None:
        for key, static in list(self._given_up.items()):
            if static.is_scattered():
                del self._given_up[key]
                self.shortcuts.clear()
                static.try_again()

    def run(self, info: RunInfo, calls: list[Call], common: Common, key: Hashable) -> Any:
        layout = info.layout
        if self._may_fuse_on_cpu(layout):
            return self._run_on_cpu(info, calls, common, key)
        if layout.capturing or not any(map(can_capture, layout.accelerators)):
            return super().run(info, calls, common, None if self._will_fuse(layout) else key)
        static = self._given_up.get((key, layout))
        is_tied = static is not None and static.may_have_tied_streams()
        # Leaving the streams that gradients are tied to costs waits. Few shapes never repay it.
        if static is None or (is_tied and not static.is_scattered()):
            return self._run_static(info, calls, common, key)
        info = replace(info, static=static, has_given_up=True)
        if is_tied:
            return quietly(super().run(info, calls, common, None))
        return super().run(info, calls, common, key)

    @property
    def fuses_on_cpu(self) -> bool:  # type: ignore[override]
        """Whether the latest call on the CPU was fused, or had no branches that can be fused."""
        is_blocked = any(reason.cause is Cause.ALONE for reason in self._on_cpu.fallback_reasons)
        return self._on_cpu.replaying or is_blocked

    def _will_fuse(self, layout: Layout) -> bool:
        is_free = not layout.accelerators and not self._on_cpu.is_stopped
        return is_free and bool(self.graph.like_tasks(layout))

    def _may_fuse_on_cpu(self, layout: Layout) -> bool:
        is_outermost = fusion_session.value is None
        return self._will_fuse(layout) and is_outermost and not keys.must_run_eagerly()

    def _is_fused_on_cpu(self) -> bool:
        return self._on_cpu.replaying and not keys.must_run_eagerly()

    def _run_on_cpu(self, info: RunInfo, calls: list[Call], common: Common, key: Hashable) -> Any:
        run = partial(self._fuse, info.layout, info.home)
        self.latest = info
        if key:
            self.keep_shortcut(key, Shortcut(self._is_fused_on_cpu, run), info)
        return run(calls, common)

    def _fuse(
        self, layout: Layout, home: torch.device | None, calls: list[Call], common: Common
    ) -> Any:
        def run() -> Any:  # While the guards hold, so does the layout.
            current = layout if self._on_cpu.replaying else self.graph.locate(calls)[0]
            return self.graph.run(current, home, calls, common)

        with self.fallbacks.lock:
            return self._on_cpu.run((run, calls))

    def _run_static(self, info: RunInfo, calls: list[Call], common: Common, key: Hashable) -> Any:
        graph, layout, home = self.graph, info.layout, info.home
        form = layout, home, graph.can_group(layout, calls, common)
        static = self._statics.get_or_make(
            form, lambda: TaskReplayers(graph, *form, self.fallbacks)
        )
        if graph.needs_check or keys.must_run_eagerly():
            # Autograd ties a weight's gradient to one stream, so this call takes the replays'.
            if executor_hook.is_how_it_usually_runs():
                self.latest = replace(info, layout=static.layout)
            return graph.run(static.layout, home, calls, common)
        info = self.latest = replace(info, layout=static.layout, static=static)
        if key and static.is_one_replay() and set(filter(None, info.sources)) == {home}:
            self.keep_shortcut(key, Shortcut(static.is_one_replay, static.replay), info)
        elif key and static.grouped and static.is_all_replay():
            self.keep_shortcut(key, Shortcut(static.is_all_replay, static), info)
        result = static(calls, common)
        if key is not None and static.is_futile():
            logger.debug("calls like this one run without static, since replay does not pay")
            static.note_switch()
            self._given_up.put((key, layout), static)
        elif static.may_have_tied_streams():
            quietly(result)
        return result
