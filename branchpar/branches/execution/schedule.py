"""Work out once, as a flat list of actions, how a plan's tasks are copied to, ordered and run.

A copy between two GPUs is a barrier for the current streams of both. So all inputs are copied
before any task runs, and the outputs come home after the last one. For two branches on two GPUs,
that is the whole schedule:

>>> tasks = tuple(Task(print, name, torch.device(name)) for name in ("cuda:0", "cuda:1"))
>>> [type(action).__name__ for action in schedule_of(Plan(tasks, (0, 1))).actions]
['CopyInputs', 'Run', 'Run', 'Gather', 'Gather']

Side streams add a fork after the copies and a join before the gather. Autograd runs each node on
the stream of its forward, so backward is the same schedule in reverse.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from ...core.placement import is_accelerator
from .plan import Plan, Task


class Lane(NamedTuple):
    """A stream, named by its purpose. Each call looks up the real one.

    Attributes:
        role: ``caller`` is the device's current stream, and ``given`` one that the user chose.
            Tasks run on ``side`` streams. ``inputs`` and ``results`` only receive copies.
        number: Tells those of one role apart. For ``given``, the first task that has the stream.
    """

    device: torch.device
    role: Literal["caller", "given", "side", "inputs", "results"] = "caller"
    number: int = 0


@dataclass(frozen=True, slots=True)
class CopyInputs:
    """Copy the call's tensors to the tasks' devices, where these lanes or the callers take them."""

    lanes: tuple[Lane, ...] = ()


@dataclass(frozen=True, slots=True)
class Record:
    """Mark the point that a lane has reached."""

    lane: Lane
    event: Hashable


@dataclass(frozen=True, slots=True)
class Wait:
    """Hold a lane back until another has reached a marked point."""

    lane: Lane
    event: Hashable


@dataclass(frozen=True, slots=True)
class Run:
    """Call a task, on a lane or else on the caller's streams.

    Attributes:
        readers: The lanes that read its inputs, if another stream may have allocated those.
    """

    task: int
    lane: Lane | None = None
    readers: tuple[Lane, ...] = ()


@dataclass(frozen=True, slots=True)
class Send:
    """Hand a task's result to those that need it. Copies run between these lanes."""

    task: int
    lanes: tuple[Lane, ...] = ()


@dataclass(frozen=True, slots=True)
class Gather:
    """Bring a task's result to the home device. ``lane`` is the side stream that made it."""

    task: int
    lane: Lane | None = None


Action = CopyInputs | Record | Wait | Run | Send | Gather


@dataclass(frozen=True)
class Schedule:
    """The actions of one call, in four stages.

    Attributes:
        by_task: What is issued for each task. Threads may take these in another order.
        join: These are done after an error too, since the caller may go on to change weights.
        lanes: All that the actions name, with the callers' first. Empty if they name none.
    """

    start: tuple[Action, ...]
    by_task: tuple[tuple[Action, ...], ...]
    join: tuple[Action, ...]
    gather: tuple[Gather, ...]
    lanes: tuple[Lane, ...]

    @cached_property
    def tasks(self) -> tuple[Action, ...]:
        return tuple(action for actions in self.by_task for action in actions)

    @property
    def actions(self) -> tuple[Action, ...]:
        return *self.start, *self.tasks, *self.join, *self.gather


def schedule_of(plan: Plan, *, forks: bool = True, is_captured: bool = False) -> Schedule:
    """Return a plan's schedule, which is worked out on first use.

    Without ``forks``, tasks stay off side streams. A captured call follows no earlier one.
    """
    if (schedule := plan.schedules.get((forks, is_captured))) is None:
        schedule = _Scheduler(plan, forks, is_captured).schedule()
        plan.schedules[forks, is_captured] = schedule
    return schedule


class _Scheduler:
    def __init__(self, plan: Plan, forks: bool, is_captured: bool) -> None:
        self.plan = plan
        self.callers = [Lane(device) for device in plan.accelerators]
        self.lanes = [self.lane_of(task, forks) for task in plan.tasks]
        # By the sending lane and the receiving device. On the lane of the task that needs it, a
        # copy would hold up whatever runs there before that task.
        self.receivers: dict[tuple[Lane | None, torch.device], Lane] = {}
        for task, lane in zip(plan.tasks, self.lanes, strict=True):
            for need in task.needs if lane and lane.role != "caller" and task.moves_inputs else ():
                if lane and plan.tasks[need].device not in (None, lane.device):
                    receiver = Lane(lane.device, "results", len(self.receivers))
                    self.receivers.setdefault((self.lanes[need], lane.device), receiver)
        sides = [lane for lane in self.lanes if lane and lane.role != "caller"]
        self.forked = list(dict.fromkeys([*sides, *self.receivers.values()]))
        # On the callers' streams, the inputs would wait for the last stage of the previous call.
        is_pipelined = bool(self.receivers) and not is_captured
        self.arrivals = [Lane(device, "inputs") for device in plan.accelerators if is_pipelined]
        self.waits: list[dict[Wait, None]] = [{} for _ in plan.tasks]

    def lane_of(self, task: Task, forks: bool) -> Lane | None:
        if task.device is None or not is_accelerator(task.device):
            return None
        if isinstance(task.lane, torch.Stream):
            streams = (other.lane for other in self.plan.tasks)
            same = [isinstance(stream, torch.Stream) and stream == task.lane for stream in streams]
            return Lane(task.device, "given", same.index(True))
        if task.lane is None or not forks:
            return Lane(task.device)
        return Lane(task.device, "side", task.lane)

    def schedule(self) -> Schedule:
        start = CopyInputs(tuple(self.arrivals)), *self.fork()
        by_task = tuple(tuple(self.issue(index)) for index in range(len(self.lanes)))
        gather = tuple(Gather(index, self.side_of(index)) for index in self.plan.outputs)
        has_streams = self.forked or any(self.waits)
        lanes = (*self.callers, *self.forked, *self.arrivals) if has_streams else ()
        return Schedule(start, by_task, tuple(self.join()), gather, lanes)

    def side_of(self, index: int) -> Lane | None:
        return self.lanes[index] if self.lanes[index] in self.forked else None

    def fork(self) -> Iterator[Action]:
        """Make side streams wait for the callers', or they could read an unfinished input."""
        for arrival in self.arrivals:
            yield Record(arrival, ("arrived", arrival))
            yield Wait(Lane(arrival.device), ("arrived", arrival))
        for device in dict.fromkeys(lane.device for lane in self.forked):
            yield Record(Lane(device), ("fork", device))
        for lane in self.forked:
            yield Wait(lane, ("fork", lane.device))

    def join(self) -> Iterator[Action]:
        """Make the callers' streams wait for the others, or they could read unfinished outputs."""
        for lane in self.forked:
            yield Record(lane, ("join", lane))
            yield Wait(Lane(lane.device), ("join", lane))

    def issue(self, index: int) -> Iterator[Action]:
        task, lane, side = self.plan.tasks[index], self.lanes[index], self.side_of(index)
        yield from self.waits[index]
        may_cross = side or self.arrivals or (task.needs and self.forked)
        readers = ([lane] if lane else self.callers) if may_cross else []
        yield Run(index, side, tuple(readers))
        if self.plan.dependents[index]:
            yield from self.send(index)

    def send(self, index: int) -> Iterator[Action]:
        """Send a task's result on, and make its users wait, or they could read it unfinished."""
        tasks, source = self.plan.tasks, self.lanes[index]
        origins = [source] if source else self.callers if tasks[index].device is None else []
        ends = {lane.device: lane for lane in origins}
        records: dict[Lane, Record] = {}
        for later in self.plan.dependents[index]:
            lane, awaited = self.lanes[later], list(origins)
            if lane and tasks[later].moves_inputs:
                receiver = self.receivers.get((source, lane.device), lane)
                awaited.append(ends.setdefault(lane.device, receiver))
            for ready in awaited:
                # A task with no lane copies for itself, and a copy orders its two devices.
                is_free = not lane and not tasks[later].takes_turn
                waiting = [lane] if lane else [Lane(ready.device)] if is_free else self.callers
                for waiter in (other for other in waiting if other != ready):
                    record = records.setdefault(ready, Record(ready, ("sent", index, ready)))
                    self.waits[later][Wait(waiter, record.event)] = None
        yield Send(index, tuple(ends.values()) if self.forked else ())
        yield from records.values()
