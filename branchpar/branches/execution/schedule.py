"""Turn a plan into a schedule: a flat list of copy, wait and run actions, computed once.

A copy between two GPUs is a barrier for the current streams of both. So all inputs are copied
before any task runs, and the outputs come home after the last one. For two branches on two GPUs,
that is the whole schedule:

>>> tasks = tuple(Task(print, name, torch.device(name)) for name in ("cuda:0", "cuda:1"))
>>> [type(action).__name__ for action in schedule_of(Plan(tasks, (0, 1))).actions]
['CopyInputs', 'Run', 'Run', 'Gather', 'Gather']

Side streams add a ``Record`` and a ``Wait`` for each fork after the copies and each join before the
gather. A graph adds a ``Send`` for each result. Autograd runs each node on the stream of its
forward, so backward is the same schedule in reverse.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from ...core.placement import is_accelerator
from .plan import Plan, Task


class StreamName(NamedTuple):
    """Identifies a stream in a schedule by device and role. Each call looks up the real stream.

    Attributes:
        role: ``caller`` is the device's current stream, and ``given`` one that the user chose.
            Tasks run on ``side`` streams, and a spread one goes on to ``stage`` streams.
            ``inputs`` and ``results`` only receive copies.
        number: Tells streams of one role apart. For ``given`` and ``stage``, its first task.
    """

    device: torch.device
    role: Literal["caller", "given", "side", "stage", "inputs", "results"] = "caller"
    number: int = 0


@dataclass(frozen=True, slots=True)
class CopyInputs:
    """Copy the inputs to the tasks' devices, on ``streams`` or else on the current streams."""

    streams: tuple[StreamName, ...] = ()


@dataclass(frozen=True, slots=True)
class Record:
    """Record an event on a stream."""

    stream: StreamName
    event: Hashable


@dataclass(frozen=True, slots=True)
class Wait:
    """Make a stream wait for the event of an earlier ``Record``."""

    stream: StreamName
    event: Hashable


@dataclass(frozen=True, slots=True)
class Run:
    """Call a task, on a side stream or else on the caller's streams.

    Attributes:
        readers: The streams that read its inputs, if another stream may have allocated those.
        stages: Its side streams on further devices.
    """

    task: int
    stream: StreamName | None = None
    readers: tuple[StreamName, ...] = ()
    stages: tuple[StreamName, ...] = ()


@dataclass(frozen=True, slots=True)
class Send:
    """Pass a task's result to the tasks that need it, copying it on ``streams`` if necessary."""

    task: int
    streams: tuple[StreamName, ...] = ()


@dataclass(frozen=True, slots=True)
class Gather:
    """Bring a task's result to the home device. ``stream`` is the side stream that made it."""

    task: int
    stream: StreamName | None = None


Action = CopyInputs | Record | Wait | Run | Send | Gather


@dataclass(frozen=True)
class Schedule:
    """The actions of one call, in four stages: copy inputs, run tasks, join streams and gather.

    Attributes:
        by_task: The actions for each task. Threads may take these in another order.
        join: The callers' streams wait for the side streams. That is done after an error too, since
            the caller may go on to change weights.
        streams: All streams that the actions use, the callers' first. Empty if they name none.
    """

    start: tuple[Action, ...]
    by_task: tuple[tuple[Action, ...], ...]
    join: tuple[Action, ...]
    gather: tuple[Gather, ...]
    streams: tuple[StreamName, ...]
    task_streams: tuple[StreamName | None, ...]

    @cached_property
    def tasks(self) -> tuple[Action, ...]:
        return tuple(action for actions in self.by_task for action in actions)

    @property
    def actions(self) -> tuple[Action, ...]:
        return *self.start, *self.tasks, *self.join, *self.gather


def schedule_of(plan: Plan, *, forks: bool = True, is_captured: bool = False) -> Schedule:
    """Return a plan's schedule, which is computed on first use and then cached.

    Without ``forks``, tasks stay off side streams. A captured call cannot overlap the previous one.
    """
    if (schedule := plan.schedules.get((forks, is_captured))) is None:
        schedule = _Scheduler(plan, forks, is_captured).schedule()
        plan.schedules[forks, is_captured] = schedule
    return schedule


class _Scheduler:
    def __init__(self, plan: Plan, forks: bool, is_captured: bool) -> None:
        self.plan = plan
        self.callers = [StreamName(device) for device in plan.accelerators]
        self.streams = [self.stream_of(task, forks) for task in plan.tasks]
        self.stages = list(map(self.stages_of, plan.tasks, self.streams))
        self.ends = [  # The streams that make the tasks' results.
            stages.get(task.last_device, stream)
            for task, stream, stages in zip(plan.tasks, self.streams, self.stages, strict=True)
        ]
        # By the sending stream and the receiving device. On the stream of the task that needs it, a
        # copy would hold up whatever runs there before that task.
        self.receivers: dict[tuple[StreamName | None, torch.device], StreamName] = {}
        for task, stream in zip(plan.tasks, self.streams, strict=True):
            if stream is None or stream.role == "caller" or not task.moves_inputs:
                continue
            for need in task.needs:
                if plan.tasks[need].last_device not in (None, stream.device):
                    receiver = StreamName(stream.device, "results", len(self.receivers))
                    self.receivers.setdefault((self.ends[need], stream.device), receiver)
        used = *self.streams, *(stream for stages in self.stages for stream in stages.values())
        sides = [stream for stream in used if stream and stream.role != "caller"]
        self.forked = list(dict.fromkeys([*sides, *self.receivers.values()]))
        # On the callers' streams, the inputs would wait for the last stage of the previous call.
        pipelined = plan.accelerators if self.receivers and not is_captured else []
        self.arrivals = [StreamName(device, "inputs") for device in pipelined]
        self.waits: list[dict[Wait, None]] = [{} for _ in plan.tasks]

    def stream_of(self, task: Task, forks: bool) -> StreamName | None:
        if task.device is None or not is_accelerator(task.device):
            return None
        if isinstance(task.lane, torch.Stream):
            given = (other.lane for other in self.plan.tasks)
            same = [isinstance(other, torch.Stream) and other == task.lane for other in given]
            return StreamName(task.device, "given", same.index(True))
        if task.lane is None or not forks:
            return StreamName(task.device)
        return StreamName(task.device, "side", task.lane)

    def stages_of(self, task: Task, first: StreamName | None) -> dict[object, StreamName]:
        """Return a spread task's streams on its further devices. Tasks of a lane share those."""
        later = [device for device in task.stages if device != task.device]
        if not later or first is None or first.role == "caller":
            return {device: StreamName(device) for device in later}
        return {device: StreamName(device, "stage", self.streams.index(first)) for device in later}

    def schedule(self) -> Schedule:
        start = CopyInputs(tuple(self.arrivals)), *self.fork()
        by_task = tuple(tuple(self.issue(index)) for index in range(len(self.streams)))
        gather = tuple(Gather(index, self.side(self.ends[index])) for index in self.plan.outputs)
        has_streams = self.forked or any(self.waits)
        streams = (*self.callers, *self.forked, *self.arrivals) if has_streams else ()
        return Schedule(start, by_task, tuple(self.join()), gather, streams, tuple(self.streams))

    def side(self, stream: StreamName | None) -> StreamName | None:
        return stream if stream in self.forked else None

    def fork(self) -> Iterator[Action]:
        """Make side streams wait for the callers', or they could read an unfinished input."""
        for arrival in self.arrivals:
            yield Record(arrival, ("arrived", arrival))
            yield Wait(StreamName(arrival.device), ("arrived", arrival))
        for device in dict.fromkeys(stream.device for stream in self.forked):
            yield Record(StreamName(device), ("fork", device))
        for stream in self.forked:
            yield Wait(stream, ("fork", stream.device))

    def join(self) -> Iterator[Action]:
        """Make the callers' streams wait for the others, or they could read unfinished outputs."""
        for stream in self.forked:
            yield Record(stream, ("join", stream))
            yield Wait(StreamName(stream.device), ("join", stream))

    def issue(self, index: int) -> Iterator[Action]:
        task, stream = self.plan.tasks[index], self.streams[index]
        side, stages = self.side(stream), tuple(filter(self.side, self.stages[index].values()))
        yield from self.waits[index]
        may_cross = side or self.arrivals or (task.needs and self.forked)
        readers = ([stream] if stream else self.callers) if may_cross else []
        yield Run(index, side, tuple(readers), stages)
        if self.plan.dependents[index]:
            yield from self.send(index)

    def send(self, index: int) -> Iterator[Action]:
        """Yield the actions that send a task's result and make its readers wait for it."""
        tasks, source = self.plan.tasks, self.ends[index]
        origins = [source] if source else self.callers if tasks[index].device is None else []
        ends = {stream.device: stream for stream in origins}
        records: dict[StreamName, Record] = {}
        for later in self.plan.dependents[index]:
            stream, awaited = self.streams[later], list(origins)
            if stream and tasks[later].moves_inputs:
                receiver = self.receivers.get((source, stream.device), stream)
                awaited.append(ends.setdefault(stream.device, receiver))
            for ready in awaited:
                # A task with no stream copies for itself, and a copy orders its two devices.
                is_free = not tasks[later].takes_turn
                callers = [StreamName(ready.device)] if is_free else self.callers
                waiting = [stream] if stream else callers
                for waiter in (other for other in waiting if other != ready):
                    record = records.setdefault(ready, Record(ready, ("sent", index, ready)))
                    self.waits[later][Wait(waiter, record.event)] = None
        yield Send(index, tuple(ends.values()) if self.forked else ())
        yield from records.values()
