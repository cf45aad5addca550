"""Turn the nodes of a ``BranchGraph`` into tasks, and choose their devices."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ...core import trees
from ...core.cache import BoundedCache
from ...core.each import Call, Common
from ...core.placement import (
    connected,
    tied_groups,
    weights_of,
)
from ..execution.lanes import assign_lanes
from ..execution.plan import Plan, Result, Task, always, in_turn
from ..layout import Layout
from ..options import Options
from ..task_graph import Sources, TaskGraph
from .functions import FunctionNode, WeightUseCheck
from .wiring import Wire, Wiring


def _ordered_needs(wiring: Wiring, teams: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Return each node's dependencies, with extra ones that order the nodes which share state."""
    needs = list(wiring.needs)
    for team in teams:
        for first, second in pairwise(team):
            needs[second] = tuple(dict.fromkeys((*needs[second], first)))
    return needs


def chains_of(wiring: Wiring, parts: Sequence[nn.Module]) -> list[list[int]]:
    """Return the nodes in groups whose members cannot overlap, and so may share a device."""
    teams, chains = tied_groups(parts), dict[int, list[int]]()
    lanes = assign_lanes(_ordered_needs(wiring, teams), [None] * len(parts), teams)
    for index, lane in enumerate(lanes):
        chains.setdefault(lane, []).append(index)
    return list(chains.values())


class NodeTasks(TaskGraph):
    """The task graph of a ``BranchGraph``: a task for each node. Inputs are passed by position."""

    noun = "node"

    def __init__(self, wiring: Wiring, parts: dict[str, nn.Module], options: Options) -> None:
        super().__init__(parts, options)
        self._wiring, self.inputs = wiring, wiring.inputs
        self.edges = [wiring.sources[name] for name in wiring.names]
        self.needs_check = any(isinstance(part, FunctionNode) for part in parts.values())
        self._shared_weights: list[tuple[int, int]] = []
        self._layouts: BoundedCache[Layout] = BoundedCache()
        # Each task's arguments. Wires from the graph's inputs stay, for each call to fill in.
        self._wired: list[Call] = []
        self._from_inputs: dict[int, list[Wire]] = {}
        for args, kwargs in (*wiring.calls, (wiring.outputs, {})):
            keywords = {name: self._argument(wire) for name, wire in kwargs.items()}
            self._wired.append((tuple(map(self._argument, args)), keywords))

    def _argument(self, wire: Wire) -> Any:
        if wire.source in self._wiring.position:
            return Result(self._wiring.position[wire.source], wire.select)
        self._from_inputs.setdefault(len(self._wired), []).append(wire)
        return wire

    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        """Return the layout for a call, and the devices of its inputs.

        A node without weights or an assigned device goes where its first input is.
        """
        values = calls[0][0] if calls else [None] * len(self.inputs)
        sources = tuple(
            tensors[0].device if tensors else None for tensors in map(trees.tensors_in, values)
        )
        key = self.placements(), self.module_index.teams, sources
        return self._layouts.get_or_make(key, lambda: self._layout(sources)), sources

    def _layout(self, sources: Sources) -> Layout:
        places, placements = dict(zip(self.inputs, sources, strict=True)), list(self.placements())
        for index, node in enumerate(placements):
            if node.device is None and self.module_index.weightless[index]:
                device = next(filter(None, map(places.get, self.edges[index])), None)
                placements[index] = node._replace(device=device, moves_inputs=device is not None)
            places[node.name] = node.stages[-1] if node.stages else placements[index].device
        pairs = [(team[0], member) for team in self.module_index.teams for member in team[1:]]
        teams = connected(len(placements), pairs + self._shared_weights)
        layout = Layout(tuple(placements), tuple(map(tuple, teams)), self.options.strategy)
        return replace(layout, copies_midway=layout.spans_accelerators)

    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        """Tell whether all nodes may be captured in one recording.

        A backward through one output must not reach the history of another's inputs.
        """
        histories = sum(tensor.grad_fn is not None for tensor in trees.tensors_in(calls))
        ends = len({wire.source for wire in self._wiring.outputs})
        places = {(placement.device, placement.stream) for placement in layout.placements}
        is_one = places == {(layout.accelerators[0], None)} and self.chunks is None
        return is_one and (histories < 2 or ends < 2)

    def plan_one_chunk(self, layout: Layout) -> Plan:
        """Return a task for each node, and a last one that collects the outputs."""
        needs = _ordered_needs(self._wiring, layout.teams)
        plan = layout.plan(self.module_index.branches, needs, noun=self.noun)
        ends = self._wiring.nodes_among([wire.source for wire in self._wiring.outputs])
        collect = Task(lambda *values: values, None, None, needs=ends, may_share=always)
        return replace(plan, tasks=(*plan.tasks, collect), outputs=(len(plan.tasks),))

    def wire(self, calls: list[Call]) -> list[Call]:
        inputs, wired = dict(zip(self.inputs, calls[0][0], strict=True)), self._wired[:]
        for index, wires in self._from_inputs.items():
            values = {id(wire): trees.copy_of(wire.select(inputs[wire.source])) for wire in wires}
            wired[index] = trees.substitute_arguments(wired[index], values)
        return wired

    def run(
        self, layout: Layout, home: torch.device | None, calls: list[Call], common: Common
    ) -> Any:
        if not self.needs_check:
            return super().run(layout, home, calls, common)
        # The first call runs in order, since a function may turn out to share a node's state.
        (plan, history), parts = self.prepare(layout, calls), self.module_index.branches
        owners = {id(t): index for index, part in enumerate(parts) for t in weights_of(part)}
        tasks, checks = in_turn(plan.tasks[:-1]), {}
        for index, (name, part) in enumerate(self.parts.items()):
            if isinstance(part, FunctionNode):
                checks[index] = WeightUseCheck(name, part, owners)
                tasks[index] = replace(tasks[index], run=checks[index])
        plan = replace(plan, tasks=(*tasks, plan.tasks[-1]))
        result = self.execute(plan, history, home, calls, common)
        self._shared_weights = [(i, owner) for i in checks for owner in checks[i].owners_used]
        self._layouts.clear()
        self.needs_check = False
        return result
