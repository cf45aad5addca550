"""Divide a static module's tasks among recordings, and run each recording as one task."""

import threading
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import torch

from ...branches.branch_tasks import BranchTasks
from ...branches.execution.executor import execute
from ...branches.execution.history import HistoryByMode
from ...branches.execution.plan import Task, always
from ...branches.graph.functions import FunctionNode
from ...branches.layout import Layout
from ...branches.merge import Merge
from ...branches.task_graph import Common, TaskGraph
from ...core import fallback
from ...core.each import Call
from ...core.placement import plural_of
from ...core.reasons import FallbackReason
from ...core.runtime import streams
from ...core.runtime.streams import can_capture
from ...core.summary import StreamUse
from ..guards import keys
from .recording import ModuleReplayer

_SWITCHED = "branchpar: made before a switch of streams"


class _RecordedTasks(NamedTuple):
    """The indices of the tasks in one recording. A group's recording returns all their outputs."""

    members: tuple[int, ...]
    is_group: bool
    chunk: int = 0  # Each has its own recording, since all wait for their backwards at once.


def _run_group(graph: TaskGraph, layouts: list[Layout], /, *args: Any, **kwargs: Any) -> Any:
    return graph.run(layouts[streams.is_capturing()], None, *graph.split((args, kwargs)))


def _replay_or_run(replayer: ModuleReplayer, /, *args: Any, **kwargs: Any) -> Any:
    return (replayer.function if keys.must_run_eagerly() else replayer)(*args, **kwargs)


class TaskReplayers:
    """Records and replays a module's tasks, for one layout.

    If ``grouped``, a device's tasks make one recording, in which they are forked. A task that
    cannot be replayed leaves its group, and a group with edges then falls apart. Any other task has
    a recording and a stream of its own.
    """

    def __init__(
        self,
        graph: TaskGraph,
        layout: Layout,
        home: torch.device | None,
        grouped: bool,
        fallbacks: "TaskFallbacks",
    ) -> None:
        self._graph, self._home, self.grouped, self._fallbacks = graph, home, grouped, fallbacks
        # Replays launch fast enough for streams to pay on one device too.
        is_crowded = len(layout.teams) > len(layout.accelerators)
        forks = layout.strategy == "auto" and not grouped and is_crowded
        self.layout = replace(layout, strategy="streams") if forks else layout
        self._names = graph.module_index.names
        self._apart = {i for i, name in enumerate(self._names) if name in fallbacks.broken}
        self._blocking: set[int] = set()
        self.replayers: dict[_RecordedTasks, ModuleReplayer] = {}
        self._may_be_tied = False
        self._arrange()

    def _find_parts(self) -> list[_RecordedTasks]:
        places, groups = self.layout.placements, dict[Hashable, list[int]]()
        may_group = self.grouped and not (self._graph.edges and self._apart)
        for team in self.layout.teams:
            is_free = all(can_capture(places[i].device) and places[i].stream is None for i in team)
            joins = may_group and is_free and self._apart.isdisjoint(team)
            for index in team:
                groups.setdefault(places[index].device if joins else index, []).append(index)
        return sorted(
            _RecordedTasks(tuple(sorted(m)), type(key) is not int) for key, m in groups.items()
        )

    def _arrange(self) -> None:
        layout, graph = self.layout, self._graph
        self._parts = parts = self._find_parts()
        # Independent branches are merged at home, so only there can their recording do it.
        is_joined = bool(graph.edges) or layout.placements[0].device == self._home
        self.is_whole = len(parts) == 1 and parts[0].is_group and is_joined
        if any(part.is_group for part in parts):
            firsts = [graph.module_index.branches[part.members[0]] for part in parts]
            plan = layout.merged([part.members for part in parts]).plan(firsts)
        else:
            plan = graph.plan(layout)
        tasks, previous, self.replayers = list(plan.tasks), self.replayers, {}
        lanes = list(dict.fromkeys((task.device, task.lane) for task in tasks[: len(parts)]))
        chunks = range(graph.chunks.count_for(tasks) if graph.chunks else 1)
        for chunk, (index, first_chunk) in product(chunks, enumerate(parts)):
            position, part = (
                chunk * len(tasks) // len(chunks) + index,
                first_chunk._replace(chunk=chunk),
            )
            task = tasks[position]
            # A function is a few operations, which cost less than a replay's copies.
            is_function = isinstance(task.run, FunctionNode) and not part.is_group
            if is_function or task.stages or task.device is None or not can_capture(task.device):
                continue
            first = lanes.index((task.device, task.lane)) * max(1, streams.RING_SIZE // len(lanes))
            self.replayers[part] = previous.get(part) or self._replayer(part, task.device, first)
            team = next(team for team in layout.teams if part.members[0] in team)
            tasks[position] = replace(
                task,
                run=partial(_replay_or_run, self.replayers[part]),
                name=None if part.is_group else task.name,
                may_share=always if part.is_group else task.may_share,  # A group makes its copies.
                leads=layout.strategy == "threads" and self._blocking.isdisjoint(team),
            )
        self.plan = replace(plan, tasks=tuple(tasks), may_thread=False)  # A replay is one launch.
        self._histories = HistoryByMode()
        is_in_place = self.is_whole and tasks[0].destination in (None, self._home)
        self._only = self.replayers[parts[0]] if is_in_place and tasks[0].lane is None else None

    def _replayer(
        self, part: _RecordedTasks, device: torch.device, first_stream: int
    ) -> ModuleReplayer:
        graph, names = self._graph, [self._names[index] for index in part.members]
        modules = {name: graph.parts[name] for name in names}
        function: Any = modules[names[0]]
        if part.is_group:
            if not self.is_whole:
                options = replace(graph.options, merge=Merge(None, None), named=False)
                graph = BranchTasks(modules, options)
                graph.fusion = self._graph.fusion
            layout = self.layout.only(part.members)
            function = partial(_run_group, graph, [layout, replace(layout, capturing=True)])
        here = sum(place.device == device for place in self.layout.placements)
        beside = here > len(names) and not self._graph.edges
        replayer = ModuleReplayer(function, modules, device, first_stream, has_neighbours=beside)
        replayer.cache.is_closed = self._fallbacks.is_closed
        if part.chunk:
            replayer.share_workspace(self.replayers[part._replace(chunk=0)])
        if not part.is_group and (broken := self._fallbacks.broken.get(names[0])):
            replayer.stop([broken])
        return replayer

    def __call__(self, calls: list[Call], common: Common) -> Any:
        if self._only is not None and not self.plan.tasks[0].moves_inputs:
            return self.replay(calls, common)
        with self._fallbacks.lock:
            graph, parts, is_whole = self._graph, self._parts, self.is_whole
            has_groups = any(part.is_group for part in parts)
            is_plain = self.plan.host == "listed" and graph.chunks is None
            switches = None if is_plain else graph.module_index.switches()
            history = self._histories.of(calls, switches)
            if has_groups:
                calls = [calls[part.members[0]] for part in parts]
                results = execute(self.plan, calls, history, home=self._home, common=common)
            else:
                results = graph.outputs_of(self.plan, history, self._home, calls, common)
            self._handle_fallbacks()
        if is_whole or not has_groups:
            return results[0] if is_whole else graph.result_of(results)
        outputs: dict[int, Any] = {}
        for part, result in zip(parts, results, strict=True):
            outputs.update(zip(part.members, result if part.is_group else [result], strict=True))
        return graph.result_of([outputs[index] for index in range(len(outputs))])

    def is_one_replay(self) -> bool:
        """Tell whether the latest call replayed a single recording, as the next likely will."""
        return self._only is not None and self._only.replaying and not keys.must_run_eagerly()

    def is_all_replay(self) -> bool:
        """Tell whether every task was replayed last time, so that guards can replace planning."""
        replaying = [replayer.replaying for replayer in self.replayers.values()]
        is_all = len(replaying) == len(self._parts) and all(replaying)
        return is_all and not self._may_be_tied and not keys.must_run_eagerly()

    def replay(self, calls: list[Call], common: Common) -> Any:
        """Call the only recording directly, with arguments that need no move."""
        with self._fallbacks.lock:
            if (replayer := self._only) is None:  # Another thread has just found a fallback.
                return self(calls, common)
            result = replayer(*calls[0][0], **calls[0][1])
            if replayer.fallback_reasons:
                self._handle_fallbacks()
            return result

    def is_scattered(self) -> bool:
        return any(replayer.is_scattered for replayer in self.replayers.values())

    def is_futile(self) -> bool:
        """Tell whether calls like the latest would be faster without ``static``."""
        # A few small recordings gain less than a scattered neighbour loses on this path.
        is_scattered = self.is_scattered()
        return all(r.is_futile or (is_scattered and r.is_small) for r in self.replayers.values())

    def try_again(self) -> None:
        for replayer in self.replayers.values():
            replayer.cache.forget_variety()  # The shapes may have settled meanwhile.
        self.note_switch()

    def note_switch(self) -> None:
        """Mark the weights' gradient nodes, when calls change from eager to static or back."""
        for node in self._gradient_nodes() if self.plan.has_lanes else ():
            node.metadata[_SWITCHED] = self._may_be_tied = True

    def may_have_tied_streams(self) -> bool:
        """Tell whether a weight's gradient may still be tied to a stream from before a switch.

        It is for as long as an old loss is alive.
        """
        if self._may_be_tied and torch.is_grad_enabled():
            self._may_be_tied = any(_SWITCHED in node.metadata for node in self._gradient_nodes())
        return self._may_be_tied and torch.is_grad_enabled()

    def _gradient_nodes(self) -> Iterator[Any]:
        for branch in () if torch.is_inference_mode_enabled() else self._graph.parts.values():
            for weight in islice((p for p in branch.parameters() if p.requires_grad), 1):
                yield torch.autograd.graph.get_gradient_edge(weight).node

    def _handle_fallbacks(self) -> None:
        names, before = self._names, (len(self._apart), len(self._blocking))
        warnings: list[tuple[str | None, FallbackReason]] = []
        for part, replayer in self.replayers.items():
            for reason in replayer.fallback_reasons:
                if reason.general:
                    warnings.append((None, reason))
                    continue
                culprits = [i for i in part.members if names[i] == reason.branch] or part.members
                self._apart.update(culprits)
                # Without a name, each task is left to find out on its own whether it is the one.
                if len(culprits) == 1 or reason.lasting:
                    self._blocking.update(culprits)
                    warnings.append((names[culprits[0]] if len(culprits) == 1 else None, reason))
                if reason.lasting:
                    self._fallbacks.broken.update({names[i]: reason for i in culprits})
        if before != (len(self._apart), len(self._blocking)):
            self._arrange()
        for name, reason in warnings:
            self._fallbacks.warn(name, reason)

    def stream_use(self) -> StreamUse:
        replayers = (replayer for replayer in self.replayers.values() if replayer.replaying)
        workspaces = dict.fromkeys(replayer.workspace for replayer in replayers)
        uses = [workspace.stream_use for workspace in workspaces if workspace]
        return StreamUse.of_all(uses)

    def state_of(self, index: int) -> tuple[str, FallbackReason | None, Task]:
        """Return a task's status for reports, any fallback reason, and the ``Task`` running it."""
        position = next(i for i, part in enumerate(self._parts) if index in part.members)
        replayer, task = self.replayers.get(self._parts[position]), self.plan.tasks[position]
        if replayer is None:
            return "eager", None, task
        if index in self._blocking and not replayer.cache.calls and not replayer.fallback_reasons:
            return "eager", self._fallbacks.latest.get(self._names[index]), task
        return *replayer.state(), task


class TaskFallbacks:
    """Remembers why each task is not replayed, and warns once. It outlasts a change of layout."""

    def __init__(self, noun: str) -> None:
        self.noun = noun
        self.lock = threading.RLock()  # The recordings serve one thread at a time.
        self.is_closed = False  # Whether the user wants no further recordings.
        self.broken: dict[str, FallbackReason] = {}
        self.latest: dict[str | None, FallbackReason] = {}
        self._warn = fallback.WarnOnce()

    def warn(self, name: str | None, reason: FallbackReason) -> None:
        self.latest[name] = reason
        # A finding about a whole group comes back from each of its tasks.
        if self._warn.is_new((None if reason.lasting else name, str(reason))):
            who = f"{self.noun} {name!r} runs" if name else f"the {plural_of(self.noun)} run"
            fallback.warn(f"{who} eagerly: {reason}.")
