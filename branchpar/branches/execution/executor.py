"""Execute a plan's schedule: copy the inputs, run the tasks and gather the outputs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.each import Call, Common
from ...core.runtime import blame, streams
from ...core.runtime.observation import current_observer
from . import executor_hook
from .history import CallHistory, can_reorder, is_behind, threads_go_unnoticed
from .plan import Plan, Result
from .schedule import Action, CopyInputs, Gather, Record, Run, Send, Wait, schedule_of
from .stand_ins import ArgumentMover
from .transfer import Inputs, anchor, gather


def execute(
    plan: Plan,
    calls: Sequence[Call],
    history: CallHistory | None = None,
    *,
    home: torch.device | None,
    common: Common = "all",
    gathers: bool = True,
) -> list[Any]:
    """Call each task with its arguments, and return the plan's outputs on the home device.

    In-place writes to a tensor stay private to the task, if several tasks use that tensor or it is
    among the ``common`` ones. Without ``gathers``, the caller brings the outputs home itself.
    """
    internals.check_scheduling()
    if executor_hook.way() == "turns":
        plan = plan.one_by_one
    execution = Execution(plan, calls, history or CallHistory(is_new=False), home, common, gathers)
    if not execution.schedule.streams:
        return execution.go_through_schedule()
    from .side_streams import side_streams  # Loaded late, since most calls have none.

    with side_streams(plan, execution.schedule) as execution.sides:
        return execution.go_through_schedule()


def anchored(outputs: list[Any], plan: Plan) -> list[Any]:
    """Return a plan's gathered outputs, made safe for a checkpoint around several devices."""
    is_due = len(plan.devices) > 1 and internals.under_users_saved_tensor_hooks()
    return anchor(outputs) if is_due else outputs


class Execution:
    """One run of a schedule: the state of the call, and a method for each kind of action."""

    def __init__(
        self,
        plan: Plan,
        calls: Sequence[Call],
        history: CallHistory,
        home: torch.device | None,
        common: Common,
        gathers: bool,
    ) -> None:
        self.plan, self.calls, self.history = plan, calls, history
        self.home, self.common, self.gathers = home, common, gathers
        # A checkpoint repeats this call inside backward, where nothing would order the side
        # streams of the repeat with those of the nodes that read its tensors.
        self.under_hooks = internals.under_users_saved_tensor_hooks()
        is_captured = plan.has_lanes and streams.is_capturing()
        self.schedule = schedule_of(plan, forks=not self.under_hooks, is_captured=is_captured)
        self.inputs = Inputs(plan, plan.host == "threads" or history.threads is not None)
        self.mover = ArgumentMover()
        self.sides: Any = None  # The SideStreams, if the schedule names any stream.
        self.results: dict[int, Any] = {}
        self.wishes: dict[int, list[tuple[int, Result]]] = {}  # By task, who wants its result.
        self.received: dict[int, dict[int, Any]] = {}  # By task, what each Result stands for.
        self.outputs: list[Any] = []
        self.other_devices: Collection[torch.device] = ()
        self.looks_for_lag = plan.may_thread and history.is_time_to_look()
        self.observer, profile = current_observer(), executor_hook.current()
        self.follower = profile.follow(plan, calls, home) if profile else None

    def go_through_schedule(self) -> list[Any]:
        plan, schedule = self.plan, self.schedule
        if len(plan.accelerators) > 1:
            current = torch.accelerator.current_device_index()
            self.other_devices = [device for device in plan.accelerators if device.index != current]
        try:
            self.go_through(schedule.start)
            if plan.host == "listed" and not self.history.considers_threads:
                self.go_through(schedule.tasks)
            else:
                self.reorder_tasks()
        finally:
            self.go_through(schedule.join)
        self.go_through(schedule.gather)
        self.mover.raise_if_write_was_lost()
        self.history.is_new = False
        return anchored(self.outputs, plan) if self.gathers else self.outputs

    def go_through(self, actions: Iterable[Action]) -> None:
        for action in actions:
            _METHODS[type(action)](self, action)

    # The actions

    def copy_inputs(self, action: CopyInputs) -> None:
        plan, calls = self.plan, dict(enumerate(self.calls))
        for index in plan.receivers:
            args, kwargs = calls.pop(index)
            for argument in (*args, *kwargs.values()):
                if type(argument) is Result:
                    self.wishes.setdefault(argument.task, []).append((index, argument))
                else:
                    calls[index] = (*calls.get(index, ((),))[0], argument), {}
        calls = dict(sorted(calls.items())) if plan.receivers else calls
        arrivals = {name.device: self.sides.named[name] for name in action.streams}
        wanted = self.mover.tensors_by_task(calls, plan.destinations)
        self.inputs.deliver(wanted, self.common, arrivals)

    def run(self, action: Run) -> None:
        index = action.task
        task = self.plan.tasks[index]
        try:
            for name in action.readers:
                # An input that is saved for backward is read on this stream long after the join.
                streams.record_use(self.tensors_read_by(index), self.sides.named[name])
            if action.stream is not None:
                with streams.on_streams(
                    *map(self.sides.named.get, (*action.stages, action.stream))
                ):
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
        # The last task holds up no other.
        if self.looks_for_lag and index + 1 < len(self.plan.tasks):
            stream = self.task_streams()[index]
            self.history.is_behind = stream is not None and is_behind(stream)
            self.looks_for_lag = not self.history.is_behind

    def gather(self, action: Gather) -> None:
        result = self.results[action.task]
        if action.stream is not None:
            # The side stream would reuse an output's memory while the caller's still reads it.
            caller = self.sides.callers(action.stream.device)
            streams.record_use(objects.all_tensors(result), caller)
        result = gather(result, self.home) if self.gathers else result
        self.outputs.append(self.sides.guard_output(result) if self.sides else result)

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
                tensors = self.mover.tensors_for(part, self.plan.destinations[later])
                wanted.setdefault(later, {}).update(zip(map(id, tensors), tensors, strict=True))
            self.received.setdefault(later, {})[id(wish)] = part
        parts = {later: tensors.values() for later, tensors in wanted.items()}
        kept = set(map(id, trees.tensors_in(result) if is_output else ()))
        if not action.streams:
            return self.inputs.deliver(parts, kept)
        with streams.on_streams(*self.sides.ready_to_send(index, result, action.streams)):
            self.inputs.deliver(parts, kept)

    def call(self, index: int) -> Any:
        """Call one task, with its arguments replaced by their copies on the task's device."""
        task, call, observer = self.plan.tasks[index], self.calls[index], self.observer
        if task.needs:
            call = trees.substitute_arguments(call, self.received.pop(index, {}))
        first_node, hooks = internals.next_node_number(), internals.hooks_registered()
        delivered = self.inputs.delivered(index)
        work = task.run, call, self.inputs.take(index), self.plan.destinations[index]
        if observer is not None and observer.branch is None and task.name is not None:
            observer.branch = task.name
            result = self.mover.call(*work)
            observer.branch = None
        elif self.follower is not None:
            result = self.follower(index, partial(self.mover.call, *work), delivered)
        else:
            result = self.mover.call(*work)

        # Have backward errors name the task. That walks its graph, so do it only if needed.
        history, is_hooked = self.history, hooks != internals.hooks_registered()
        is_suspect = history.is_new or is_hooked or index in history.python_backward
        if is_suspect and task.name is not None and torch.is_grad_enabled():
            outputs = objects.all_tensors(result)
            if blame.mark_backward(outputs, delivered, first_node, task.note):
                history.python_backward.add(index)
        if self.sides and self.sides.has_backward:
            self.sides.guard_backward(index, result, delivered, first_node)
        return result

    def tensors_read_by(self, index: int) -> list[Tensor]:
        """Return the tensors that were delivered to a task, and those inside its objects."""
        arguments = self.calls[index], list(self.received.get(index, {}).values())
        is_flat = trees.is_flat(self.calls[index])
        return self.inputs.delivered(index) + ([] if is_flat else objects.tensors_inside(arguments))

    def task_streams(self) -> list[torch.Stream | None]:
        """Return the stream that each task runs on, if it runs on one accelerator."""
        if self.sides:
            return self.sides.of_task
        current = torch.accelerator.current_stream
        return [name and current(name.device) for name in self.schedule.task_streams]

    # Only for threads, and for the CPU beside a GPU

    def reorder_tasks(self) -> None:
        from .reordering import Reordering  # It brings the tracer and the walker of Python state.

        plan, history = self.plan, self.history
        may_thread = plan.may_thread and history.considers_threads and threads_go_unnoticed()
        if may_thread or (plan.host != "listed" and can_reorder()):
            reordering = Reordering(plan, history, self.task_streams(), self.issue_task)
            reordering.issue(self.calls, considers_threads=may_thread)
        else:
            self.go_through(self.schedule.tasks)

    def issue_task(self, index: int, follower: executor_hook.Follower | None) -> None:
        self.follower = follower or self.follower
        self.go_through(self.schedule.by_task[index])


_METHODS: dict[type, Callable[[Execution, Any], None]] = {
    CopyInputs: Execution.copy_inputs,
    Run: Execution.run,
    Gather: Execution.gather,
    Record: lambda execution, action: execution.sides.record(action),
    Wait: lambda execution, action: execution.sides.wait(action),
    Send: Execution.send,
}
