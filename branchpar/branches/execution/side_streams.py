"""The side streams of one call, and the waits that keep its forward free of races."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects
from ...core.runtime import blame, streams
from . import handover
from .plan import Plan
from .schedule import Record, Schedule, StreamName, Wait


class SideStreams:
    """Maps a schedule's stream names to real streams, and records and awaits events, for one call.

    Attributes:
        of_task: The stream that each task runs on, if it runs on one accelerator.
        has_backward: Whether a backward may run on side streams.
        holds_gradients: Whether that needs all the hooks of ``handover.py``.
    """

    def __init__(self, plan: Plan, schedule: Schedule, pool: streams.StreamPool) -> None:
        self.plan, self.holds_gradients = plan, False
        self.named: dict[Any, torch.Stream] = {}
        self.events: dict[Hashable, tuple[int, torch.Event]] = {}
        for name in schedule.streams:
            if name.role == "caller":
                stream: Any = torch.accelerator.current_stream(name.device.index)
            elif name.role == "given":
                stream = plan.tasks[name.number].lane
            else:
                stream = pool.acquire(name.device)
            self.named[name] = stream
            if stream != self.callers(name.device):
                self.holds_gradients = True
                if pool.priority:  # A capture also has to know the user's own streams.
                    pool.include(stream)
        self.has_backward = self.holds_gradients and torch.is_grad_enabled()
        self.holds_gradients &= handover.is_needed()
        self.of_task = list(map(self.named.get, schedule.task_streams))

    def callers(self, device: torch.device) -> torch.Stream:
        return self.named[StreamName(device)]

    def record(self, action: Record) -> None:
        event = self.named[action.stream].record_event()
        self.events[action.event] = streams.current_segment(), event

    def wait(self, action: Wait) -> None:
        segment, event = self.events[action.event]
        # An earlier graph of a capture has ended before this one begins, and its events are void.
        if segment == streams.current_segment():
            self.named[action.stream].wait_event(event)

    def ready_to_send(self, index: int, result: Any, names: Sequence[StreamName]) -> list[Any]:
        """Return the streams that will copy a task's result, after making them wait for all of it.

        The task may have left some tensors on another device, on the caller's stream there.
        """
        ends, tensors = [self.named[name] for name in names], objects.all_tensors(result)
        strays = {tensor.device for tensor in tensors}.intersection(self.plan.accelerators)
        for device in strays.difference([self.plan.tasks[index].last_device]):
            for stream in ends:
                # Or a task could read one unfinished, or after its memory has been used again.
                stream.wait_stream(self.callers(device))
                streams.record_use(tensors, stream)
        return ends

    def guard_backward(
        self, index: int, result: Any, inputs: list[Tensor], first_node: int
    ) -> None:
        """Hook a task's new autograd nodes, to prevent races between streams in backward."""
        outputs, stream = objects.all_tensors(result), self.of_task[index]
        if not self.holds_gradients:
            return handover.join_inner_backwards(blame.nodes_between(outputs, inputs, first_node))
        handover.join_inner_backwards(handover.guard_exits(outputs, inputs, first_node))
        if stream and self.plan.takes_turns:
            handover.wait_in_backward(outputs, stream, self.of_task[index:])
        if stream and internals.under_data_parallel():
            for device in dict.fromkeys([stream.device, *self.plan.tasks[index].stages]):
                handover.order_buckets(outputs, inputs, first_node, self.callers(device))

    def guard_output(self, output: Any) -> Any:
        return handover.guard_entries(output) if self.holds_gradients else output


@contextmanager
def side_streams(plan: Plan, schedule: Schedule) -> Iterator[SideStreams]:
    """Take streams from the pool until the call ends, so that calls nested in it get others."""
    pool = streams.current_stream_pool() or streams.StreamPool()
    with streams.using_pool(pool), pool.round(), streams.near(plan.devices):
        sides = SideStreams(plan, schedule, pool)
        try:
            yield sides
        finally:
            sides.events.clear()  # Destroying one opens a context on the current device.
