"""Decide whether to use threads for deep tasks, whose many operations fill a GPU's launch queue."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ...core import internals
from ...core.dispatch.ops import Op
from ...core.dispatch.tracer import traced_by
from ...core.placement import connected, is_accelerator
from ...core.runtime import observation
from ...core.state.reads import Reads
from ...core.state.shared import SharedState
from .plan import Task

# A stream queues about 1,020 launches before it blocks the host, and an operation may make several.
DEEP = 512
CALLER = "the calling thread"

Draws = Mapping[int, set[Hashable]]  # By task, the random generators that it advances.


class Workload:
    """Traces one call of a task, to count its operations and find what is not thread-safe.

    Attributes:
        shared: The Python state that is checked for changes while the task runs.
        devices: The devices of the tensors that the task's operations use.
        switches: Whether the task seeds torch, or changes a setting that holds for all threads.
    """

    def __init__(self, shared: SharedState) -> None:
        self.shared, self.reads = shared, Reads()
        self.operations, self.devices = 0, set[torch.device]()
        self.draws = self.is_checkpointed = self.switches = False

    def measure(self, work: Callable[[], Any]) -> Any:
        self._settings = _process_wide_settings()
        with (
            observation.traces_only_forward.set_to(True),
            traced_by(self._count, compiled="inside"),
            self.reads.watching(),
        ):
            result = work()
        self.shared.look()
        return result

    def _count(self, op: Op) -> Any:
        self.operations += not op.info.is_view
        self.devices.update(t.device for t in op.tensors if t.dim() or not t.is_cpu)
        self.draws |= op.draws and not op.has_own_generator
        self.is_checkpointed |= internals.saved_tensor_hooks() is not None
        self.switches |= _process_wide_settings() != self._settings
        if self.operations.bit_count() <= 1:
            self.shared.look()  # A change may be undone before the task ends.
        return op.run()


def _process_wide_settings() -> tuple[Any, ...]:
    return internals.kernel_choices(), torch.initial_seed()


def groups_of(tasks: Sequence[Task], uses: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Group the tasks that must run in order, because they share state or a key in ``uses``."""
    links = [(task.follows, i) for i, task in enumerate(tasks) if task.follows is not None]
    first_users: dict[Hashable, int] = {}
    links += [(first_users.setdefault(key, i), i) for i, keys in enumerate(uses) for key in keys]
    groups = connected(len(tasks), links)
    return sorted(groups, key=lambda group: first_users.get(CALLER) not in group)


def queue_of(task: Task) -> Hashable:
    """Return the task's launch queue: a user's stream, its GPU, or else the calling thread."""
    if isinstance(task.lane, torch.Stream):
        return task.lane
    return task.device if is_accelerator(task.device) else CALLER


def threads_for(
    tasks: Sequence[Task], workloads: Sequence[Workload], draws: Draws
) -> list[list[int]] | None:
    """Return the task indices for each thread, or None if a single thread delays no device."""
    # A task may read another's weights, as the loss of a student does.
    pairs = list(zip(tasks, workloads, strict=True))
    visited = {device for task, workload in pairs for device in workload.devices - {task.device}}
    visited &= {task.device for task in tasks}
    uses: list[list[Hashable]] = []
    for index, (task, workload) in enumerate(pairs):
        shared = [("memory", device) for device in {task.device, *workload.devices} & visited]
        uses.append([queue_of(task), *draws[index], *shared, *[CALLER] * task.traits.has_hooks])
        if workload.is_checkpointed and any("cpu" in drawn for drawn in draws.values()):
            uses[-1].append("cpu")  # Its backward rewinds that generator.
    groups = groups_of(tasks, uses)
    thread_of = {index: number for number, group in enumerate(groups) for index in group}

    queued, ancestors, deep = 0, list[set[int]](), set[int]()
    for index, task in enumerate(tasks):
        ancestors.append(set(task.needs).union(*(ancestors[need] for need in task.needs)))
        in_the_way = (thread_of[other] != thread_of[index] for other in deep - ancestors[index])
        if task.device is not None and any(in_the_way):
            return groups
        goes_on = index > 0 and queue_of(tasks[index - 1]) == queue_of(task)
        queued = queued * goes_on + workloads[index].operations
        if queued >= DEEP and is_accelerator(task.device):
            deep.add(index)
    return None


def conflict_in(workloads: Sequence[Workload], draws: Draws) -> str | None:
    """Return why the traced tasks must stay on one thread, in words, or None."""
    if any(seen.switches or (seen.draws and not draws[i]) for i, seen in enumerate(workloads)):
        return "one switches a setting of torch, or seeds or rewinds its generators"
    return workloads[0].shared.conflict
