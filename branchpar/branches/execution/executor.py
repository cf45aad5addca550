"""Make one call of a plan, by going through its schedule."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.each import Call
from ...core.runtime import blame, streams
from ...core.runtime.observation import current_observer
from . import buckets, executor_hook, handover, reordering
from .inputs import Inputs
from .lost_writes import WriteCheck
from .plan import Plan, Result
from .schedule import Action, CopyInputs, Gather, Lane, Record, Run, Send, Wait, schedule_of
from .side_effects import SideEffects
from .transfer import anchor, gather


def execute(
    plan: Plan,
    calls: Sequence[Call],
    effects: SideEffects,
    *,
    home: torch.device | None,
    common: Collection[int] | None = None,
) -> list[Any]:
    """Call each task with its arguments, and return the plan's outputs on the home device.

    ``common`` has the ids of the tensors that count as shared even if only one task uses them.
    With None, all do. Tasks cannot change shared tensors for one another or for the caller.
    """
    internals.check_scheduling()
    if executor_hook.way() == "turns":
        plan = plan.one_by_one
    execution = Execution(plan, calls, effects, home, common)
    if not execution.schedule.lanes:
        return execution.complete()
    pool = streams.current_stream_pool() or streams.StreamPool()
    with streams.using_pool(pool), pool.round(), streams.near(plan.devices):
        execution.find_streams(pool)
        try:
            return execution.complete()
        finally:
            execution.events.clear()  # Destroying one opens a context on the current device.


class Execution:
    """The state of one call, and what each action does."""

    def __init__(
        self,
        plan: Plan,
        calls: Sequence[Call],
        effects: SideEffects,
        home: torch.device | None,
        common: Collection[int] | None,
    ) -> None:
        self.plan, self.calls, self.effects = plan, calls, effects
        self.home, self.common = home, common
        # A checkpoint repeats this call inside backward, where nothing would order the side
        # streams of the repeat with those of the nodes that read its tensors.
        self.under_hooks = internals.under_users_saved_tensor_hooks()
        is_captured = plan.has_lanes and streams.is_capturing()
        self.schedule = schedule_of(plan, forks=not self.under_hooks, is_captured=is_captured)
        self.inputs = Inputs(plan, plan.host == "threads" or effects.threads is not None)
        self.writes = WriteCheck()
        self.streams: dict[Lane, torch.Stream] = {}
        self.events: dict[Hashable, tuple[int, torch.Event]] = {}
        self.results: dict[int, Any] = {}
        self.wishes: dict[int, list[tuple[int, Result]]] = {}  # By task, who wants its result.
        self.received: dict[int, dict[int, Any]] = {}  # By task, what each Result stands for.
        self.outputs: list[Any] = []
        self.holds_gradients = False
        self.other_devices: Collection[torch.device] = ()
        self.observer = current_observer()
        self.follower: executor_hook.Follower | None = None
        self.measure: Callable[[int], AbstractContextManager[Any]] | None = None

    def find_streams(self, pool: streams.StreamPool) -> None:
        for lane in self.schedule.lanes:
            if lane.role == "caller":
                stream: Any = torch.accelerator.current_stream(lane.device.index)
            elif lane.role == "given":
                stream = self.plan.tasks[lane.number].lane
            else:
                stream = pool.acquire(lane.device)
            self.streams[lane] = stream
            if stream != self.streams[Lane(lane.device)]:
                self.holds_gradients = True
                if pool.priority:  # A capture also has to know the user's own streams.
                    pool.include(stream)
        self.holds_gradients &= handover.is_needed()

    def complete(self) -> list[Any]:
        plan, schedule = self.plan, self.schedule
        if len(plan.accelerators) > 1:
            current = torch.accelerator.current_device_index()
            self.other_devices = [d for d in plan.accelerators if d.index != current]
        if (listener := executor_hook.current()) is not None:
            self.follower = listener.follow(plan, self.calls, self.home)
        try:
            self.go_through(schedule.start)
            if reordering.is_in_listed_order(plan, self.effects):
                self.go_through(schedule.tasks)
            else:
                reordering.Reordering(self).issue()
        finally:
            self.go_through(schedule.join)
        self.go_through(schedule.gather)
        self.writes.raise_if_lost()
        self.effects.is_new = False
        is_anchored = self.under_hooks and len(plan.devices) > 1 and plan.isolates
        return anchor(self.outputs) if is_anchored else self.outputs

    def go_through(self, actions: Iterable[Action]) -> None:
        for action in actions:
            _METHODS[type(action)](self, action)

    @cached_property
    def task_streams(self) -> list[torch.Stream | None]:
        """The stream that each task runs on, if it runs on one accelerator."""
        by_place: dict[Any, torch.Stream] = dict(self.streams)
        for device in self.plan.accelerators:
            caller = by_place.get(Lane(device))
            by_place[device] = caller or torch.accelerator.current_stream(device)
        runs = [action for action in self.schedule.tasks if isinstance(action, Run)]
        return [by_place.get(run.lane or self.plan.tasks[run.task].device) for run in runs]

    # The actions

    def copy_inputs(self, action: CopyInputs) -> None:
        arrivals = {lane.device: self.streams[lane] for lane in action.lanes}
        calls = dict(enumerate(self.calls))
        for index in self.plan.receivers:
            args, kwargs = calls.pop(index)
            for argument in (*args, *kwargs.values()):
                if type(argument) is Result:
                    self.wishes.setdefault(argument.task, []).append((index, argument))
                else:
                    calls[index] = (*calls.get(index, ((),))[0], argument), {}
        calls = dict(sorted(calls.items())) if self.plan.receivers else calls
        wanted = objects.tensors_by_task(calls, self.plan.destinations, self.inputs.copied)
        self.inputs.deliver(wanted, self.common, arrivals)

    def record(self, action: Record) -> None:
        event = self.streams[action.lane].record_event()
        self.events[action.event] = streams.current_segment(), event

    def wait(self, action: Wait) -> None:
        segment, event = self.events[action.event]
        # An earlier graph of a capture has ended before this one begins, and its events are void.
        if segment == streams.current_segment():
            self.streams[action.lane].wait_event(event)

    def run(self, action: Run) -> None:
        index = action.task
        task = self.plan.tasks[index]
        try:
            for lane in action.readers:
                # An input that is saved for backward is read on this stream long after the join.
                streams.record_use(self.tensors_read_by(index), self.streams[lane])
            if action.lane is not None:
                with streams.on_streams(self.streams[action.lane]):
                    self.results[index] = self.call(index)
            elif task.device and task.device in self.other_devices:
                with streams.on_device(task.device):
                    self.results[index] = self.call(index)
            else:
                self.results[index] = self.call(index)
        except BaseException as error:
            if task.name is not None:
                blame.add_note(error, task.note)
            raise

    def send(self, action: Send) -> None:
        index, is_output = action.task, action.task in self.plan.outputs
        result = self.results[index] if is_output else self.results.pop(index)
        wanted: dict[int, dict[int, Tensor]] = {}
        for later, wish in self.wishes.get(index, ()):
            part = wish.select(result)
            if type(part) is Tensor:
                wanted.setdefault(later, {})[id(part)] = part
            else:
                part = trees.copy_of(part)  # A task may change the containers that it is given.
                device = self.plan.destinations[later]
                tensors = objects.tensors_for(trees.leaves(part), device, self.inputs.copied)
                wanted.setdefault(later, {}).update(zip(map(id, tensors), tensors, strict=True))
            self.received.setdefault(later, {})[id(wish)] = part
        parts = {later: tensors.values() for later, tensors in wanted.items()}
        kept = list(map(id, trees.tensors_in(result))) if is_output else ()
        if not action.lanes:
            return self.inputs.deliver(parts, kept)
        ends = [self.streams[lane] for lane in action.lanes]
        self.order_strays(index, result, ends)
        with streams.on_streams(*ends):
            self.inputs.deliver(parts, kept)

    def gather(self, action: Gather) -> None:
        result = self.results[action.task]
        if action.lane is not None:
            # The side stream would reuse an output's memory while the caller's still reads it.
            streams.record_use(objects.all_tensors(result), self.streams[Lane(action.lane.device)])
        result = gather(result, self.home)
        self.outputs.append(handover.guard_entries(result) if self.holds_gradients else result)

    # One task

    def tensors_read_by(self, index: int) -> list[Tensor]:
        """Return the tensors that were delivered to a task, and those inside its objects."""
        arguments = self.calls[index], list(self.received.get(index, {}).values())
        is_flat = trees.is_flat(self.calls[index])
        return self.inputs.delivered(index) + ([] if is_flat else objects.tensors_inside(arguments))

    def call(self, index: int) -> Any:
        task, call, observer = self.plan.tasks[index], self.calls[index], self.observer
        if task.needs:
            call = trees.substitute_arguments(call, self.received.pop(index, {}))
        first_node, hooks = internals.next_node_number(), internals.hooks_registered()
        delivered, inputs = self.inputs.delivered(index), self.inputs
        work = task.run, call, inputs.take(index), self.plan.destinations[index], inputs.copied
        if observer is not None and observer.branch is None and task.name is not None:
            observer.switch_to(task.name)
            result = self.writes.call_with(*work)
            observer.switch_to(None)
        elif self.measure is not None:
            with self.measure(index):
                result = self.writes.call_with(*work)
        elif self.follower is not None:
            result = self.follower(index, lambda: self.writes.call_with(*work), delivered)
        else:
            result = self.writes.call_with(*work)

        # Walking the graph is too slow to do on every call without a reason.
        effects, is_hooked = self.effects, hooks != internals.hooks_registered()
        is_suspect = effects.is_new or is_hooked or index in effects.python_backward
        if is_suspect and task.name is not None and torch.is_grad_enabled():
            outputs = objects.all_tensors(result)
            if blame.mark_backward(outputs, delivered, first_node, task.note):
                effects.python_backward.add(index)
        if self.holds_gradients:
            self.guard_backward(index, objects.all_tensors(result), delivered, first_node)
        return result

    def guard_backward(
        self, index: int, outputs: list[Tensor], inputs: list[Tensor], first_node: int
    ) -> None:
        handover.guard_exits(outputs, inputs, first_node)
        if not (self.plan.takes_turns or internals.under_data_parallel()):
            return
        if (stream := self.task_streams[index]) is None:
            return
        if self.plan.takes_turns:
            handover.wait_in_backward(outputs, stream, self.task_streams[index:])
        if internals.under_data_parallel():
            buckets.order_copies(outputs, inputs, first_node, self.streams[Lane(stream.device)])

    def order_strays(self, index: int, result: Any, ends: list[torch.Stream]) -> None:
        """Wait for tensors that a task has left on another device, on the caller's stream there."""
        tensors = objects.all_tensors(result)
        devices = {tensor.device for tensor in tensors}
        strays = devices.intersection(self.plan.accelerators)
        for device in strays.difference([self.plan.tasks[index].device]):
            for stream in ends:
                # Or a lane could read one unfinished, or after its memory has been used again.
                stream.wait_stream(self.streams[Lane(device)])
                streams.record_use(tensors, stream)


_METHODS: dict[type, Callable[[Execution, Any], None]] = {
    CopyInputs: Execution.copy_inputs,
    Record: Execution.record,
    Wait: Execution.wait,
    Run: Execution.run,
    Send: Execution.send,
    Gather: Execution.gather,
}
