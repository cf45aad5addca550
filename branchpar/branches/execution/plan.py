"""``Task`` and ``Plan``: the graph of work that a call runs, with a device and lane for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from ...core.placement import is_accelerator
from ...core.runtime.blame import note_for
from ..traits import Traits

HostOrder = Literal["listed", "cpu last", "threads"]
NO_TRAITS = Traits()


def always() -> bool:
    return True


@dataclass(frozen=True)
class Task:
    """One unit of work in a plan: a function to call, its device and lane, and its dependencies.

    Attributes:
        name: The task's name in errors. None if ``run`` names its own parts.
        device: Where it runs, or starts. None if it spans devices and moves its own tensors.
        moves_inputs: Whether its tensor arguments are copied to that device.
        lane: A stream, or the number of a side stream. None runs on the caller's stream.
        needs: The earlier tasks that must finish first, such as those whose results it takes.
        follows: An earlier task that shares its state, and so its lane and its thread.
        leads: Whether it only launches a graph, and so runs before any thread starts.
        takes_turn: Whether the last of its needs is there only to keep tasks from overlapping.
        reaches: The user's objects that it runs or is given, if ``run`` does not lead to them.
        stages: If its layers are spread over GPUs, those in order. It has a stream on each.
        may_share: Tells, on each call, whether it can take shared tensors without a copy.
    """

    run: Callable[..., Any]
    name: str | None
    device: torch.device | None
    moves_inputs: bool = True
    lane: torch.Stream | int | None = None
    needs: tuple[int, ...] = ()
    follows: int | None = None
    leads: bool = False
    noun: str = "branch"
    takes_turn: bool = False
    traits: Traits = NO_TRAITS
    reaches: tuple[Any, ...] = ()
    stages: tuple[torch.device, ...] = ()
    may_share: Callable[[], bool] = lambda: False

    @property
    def destination(self) -> torch.device | None:
        return self.device if self.moves_inputs else None

    @property
    def last_device(self) -> torch.device | None:
        """The device on which it leaves its result."""
        return self.stages[-1] if self.stages else self.device

    @property
    def note(self) -> str:
        return note_for(self.noun, self.name, None if self.stages else self.device)


def in_turn(tasks: Sequence[Task]) -> list[Task]:
    """Make each task wait for the one before."""
    return [
        task
        if not index or index - 1 in task.needs
        else replace(task, needs=(*task.needs, index - 1), takes_turn=True)
        for index, task in enumerate(tasks)
    ]


class Result:
    """An argument that stands for what an earlier task returns, or for a part of it."""

    def __init__(self, task: int, select: Callable[[Any], Any] = lambda value: value) -> None:
        self.task = task
        self.select = select


@dataclass(frozen=True)
class Plan:
    """The tasks of a call in their plain loop's order, and the indices of those that give outputs.

    Attributes:
        host: The order in which the host issues the tasks.
        may_thread: Whether tasks that fill a GPU's launch queue may get threads.
    """

    tasks: tuple[Task, ...]
    outputs: tuple[int, ...]
    host: HostOrder = "listed"
    may_thread: bool = False

    @cached_property
    def schedules(self) -> dict[Any, Any]:
        """The cache of this plan's schedules, which ``schedule_of`` fills."""
        return {}

    @cached_property
    def dependents(self) -> list[list[int]]:
        dependents: list[list[int]] = [[] for _ in self.tasks]
        for index, task in enumerate(self.tasks):
            for need in task.needs:
                dependents[need].append(index)
        return dependents

    @cached_property
    def receivers(self) -> list[int]:
        """The tasks that need others, and so may have a ``Result`` among their arguments."""
        return [index for index, task in enumerate(self.tasks) if task.needs]

    @cached_property
    def destinations(self) -> list[torch.device | None]:
        return [task.destination for task in self.tasks]

    @cached_property
    def devices(self) -> list[torch.device | None]:
        return list(dict.fromkeys(d for task in self.tasks for d in task.stages or [task.device]))

    @cached_property
    def accelerators(self) -> list[torch.device]:
        return [device for device in self.devices if device and is_accelerator(device)]

    @cached_property
    def has_lanes(self) -> bool:
        return any(task.lane is not None for task in self.tasks)

    @cached_property
    def takes_turns(self) -> bool:
        return any(task.takes_turn for task in self.tasks)

    @cached_property
    def one_by_one(self) -> "Plan":
        """A copy of the plan in which no tasks overlap on a device. The user's streams are kept."""
        tasks = [replace(t, lane=None) if isinstance(t.lane, int) else t for t in self.tasks]
        has_streams = any(task.lane is not None for task in tasks)
        tasks = in_turn(tasks) if has_streams else tasks
        return replace(self, tasks=tuple(tasks), host="listed", may_thread=False)
