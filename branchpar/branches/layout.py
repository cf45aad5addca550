"""Turn the branches' devices and a strategy into a plan, with streams and a launch order."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import torch

from ..core.placement import CPU, is_accelerator
from .execution.lanes import assign_lanes
from .execution.plan import NO_TRAITS, HostOrder, Plan, Task, in_turn
from .sharing import only_reads
from .traits import Traits

Strategy = Literal["auto", "sequential", "streams", "threads"]


class BranchPlacement(NamedTuple):
    """Where one branch runs on this call. A branch without weights may follow its input.

    Attributes:
        spread: The devices of its weights, if there are several. It then has no ``device``.
        stages: If its tensors are to follow its layers, the devices of those in order.
    """

    name: str
    device: torch.device | None
    moves_inputs: bool
    stream: torch.Stream | None
    traits: Traits = NO_TRAITS
    spread: tuple[torch.device, ...] = ()
    stages: tuple[torch.device, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The branches' devices, streams and strategy for one call. A plan depends on nothing else.

    Attributes:
        copies_midway: Whether values or gradients go between GPUs while some branches still run.
    """

    placements: tuple[BranchPlacement, ...]
    teams: tuple[tuple[int, ...], ...]
    strategy: Strategy
    capturing: bool = False
    copies_midway: bool = False

    @cached_property
    def accelerators(self) -> list[torch.device]:
        devices = dict.fromkeys(placement.device for placement in self.placements)
        return [device for device in devices if device is not None and is_accelerator(device)]

    @cached_property
    def all_devices(self) -> list[torch.device]:
        """The devices of all branches, including branches that are spread over several."""
        devices = (device for place in self.placements for device in (place.device, *place.spread))
        return list(filter(None, dict.fromkeys(devices)))

    @cached_property
    def spans_accelerators(self) -> bool:
        return sum(map(is_accelerator, self.all_devices)) > 1

    @property
    def forks(self) -> bool:
        """Whether branches on accelerators get side streams."""
        if self.strategy == "auto":
            # The host cannot launch fast enough for streams to pay, and devices overlap without
            # them. But a copy holds up all later work on the callers' streams of both its devices.
            return self.copies_midway or (self.capturing and len(self.teams) > 1)
        return self.strategy != "sequential"

    @cached_property
    def host(self) -> HostOrder:
        if self.strategy == "threads":
            return "threads"
        has_cpu = any(placement.device == CPU for placement in self.placements)
        mixed = has_cpu and self.accelerators and self.strategy != "sequential"
        return "cpu last" if mixed else "listed"

    @property
    def may_thread(self) -> bool:
        """Whether branches that fill a launch queue may get a thread for each device or stream."""
        queues = {branch.stream or branch.device for branch in self.placements}
        is_free = not self.capturing and not any(
            branch.traits.is_compiled for branch in self.placements
        )
        return self.strategy == "auto" and is_free and bool(self.accelerators) and len(queues) > 1

    def only(self, members: Sequence[int]) -> "Layout":
        """Return the layout of only these branches, which must share no state with the others."""
        position = {member: index for index, member in enumerate(members)}
        teams = [tuple(position[i] for i in team) for team in self.teams if team[0] in position]
        return Layout(
            tuple(self.placements[member]._replace(stream=None) for member in members),
            tuple(teams),
            "sequential" if self.strategy == "sequential" else "auto",
        )

    def merged(self, groups: Sequence[Sequence[int]]) -> "Layout":
        """Return a layout in which each of these groups of branches is a single task."""
        position = {member: index for index, group in enumerate(groups) for member in group}
        teams = dict.fromkeys(
            tuple(dict.fromkeys(position[i] for i in team)) for team in self.teams
        )
        placements = tuple(self.placements[group[0]] for group in groups)
        return replace(self, placements=placements, teams=tuple(teams))

    def plan(
        self,
        runs: Sequence[Callable[..., Any]],
        needs: Sequence[tuple[int, ...]] = (),
        noun: str = "branch",
    ) -> Plan:
        """Return a plan that runs these functions on the layout's devices and lanes.

        Without ``needs``, the tasks are independent.
        """
        stages = [
            branch.stages * all(map(is_accelerator, branch.stages)) for branch in self.placements
        ]
        devices = [s[0] if s else b.device for s, b in zip(stages, self.placements, strict=True)]
        needs = needs or [()] * len(runs)
        numbers = assign_lanes(needs, devices, self.teams)
        follows = {member: team[0] for team in self.teams for member in team[1:]}
        fixed: dict[int, torch.Stream | None] = {}
        for team in self.teams:  # Tied weights on two streams would race.
            stream = next(filter(None, (self.placements[index].stream for index in team)), None)
            if not self.capturing and any(self.placements[i].traits.replays_graphs for i in team):
                fixed.update(dict.fromkeys(team))  # Graphs that share a pool must take turns.
            elif len({devices[index] for index in team}) > 1:
                # Only in a graph do they wait for one another, and so may keep their streams.
                fixed.update({i: self.placements[i].stream if any(needs) else None for i in team})
            elif stream is not None and not (self.capturing and stream.stream_id == 0):
                fixed.update(dict.fromkeys(team, stream))  # The default stream cannot be captured.
        tasks, firsts, forks = [], dict[Hashable, int](), self.forks
        for index, (branch, number) in enumerate(zip(self.placements, numbers, strict=True)):
            lane = fixed.get(index, number if forks and is_accelerator(devices[index]) else None)
            first = firsts.setdefault((devices[index], number), index)
            shares_thread = first != index and self.host == "threads"
            leader = follows.get(index, first if shares_thread else None)
            place = (
                devices[index],
                branch.moves_inputs or bool(stages[index]),
                lane,
                needs[index],
                leader,
            )
            how: Any = {"traits": branch.traits, "may_share": partial(only_reads, runs[index])}
            run = following(runs[index], stages[index]) if branch.stages else runs[index]
            tasks.append(
                Task(run, branch.name or None, *place, noun=noun, stages=stages[index], **how)
            )
        if self.strategy == "sequential" and len({(t.device, t.lane) for t in tasks}) > 1:
            tasks = in_turn(tasks)
        return Plan(tuple(tasks), tuple(range(len(tasks))), self.host, may_thread=self.may_thread)


def following(branch: Any, stages: Sequence[torch.device] = ()) -> Callable[..., Any]:
    """Return a function that calls a spread branch, with its tensors following its layers."""
    from .spread.following import SpreadModel  # Loaded late, since it brings a function mode.

    return SpreadModel(branch, ends_on=stages[-1] if stages else None)
