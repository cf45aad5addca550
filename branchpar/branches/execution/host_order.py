"""Which thread issues each task, and in what order, if not the caller in the listed one."""

import time
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from ...core.placement import connected, is_accelerator
from .plan import Task

if TYPE_CHECKING:
    from .workload import Workload

# A stream queues about 1,020 launches before it blocks the host, and an operation may make several.
DEEP = 512
_LAG = 1e-3  # Seconds. A full queue takes longer than this to drain.
_CALLER = "the calling thread"

Draws = Mapping[int, set[Hashable]]


def groups_of(tasks: Sequence[Task], uses: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Group the tasks that keep their listed order: they share state, or something they use."""
    links = [(task.follows, i) for i, task in enumerate(tasks) if task.follows is not None]
    first_users: dict[Hashable, int] = {}
    links += [(first_users.setdefault(key, i), i) for i, keys in enumerate(uses) for key in keys]
    groups = connected(len(tasks), links)
    return sorted(groups, key=lambda group: first_users.get(_CALLER) not in group)


def uses_on_threads(task: Task, stream: torch.Stream | None) -> list[Hashable]:
    return [*filter(None, [stream]), *[_CALLER] * task.traits.replays_graphs]


def queue_of(task: Task) -> Hashable:
    """Return what its launches line up for: a stream that the user gave, or else its device."""
    if isinstance(task.lane, torch.Stream):
        return task.lane
    return task.device if is_accelerator(task.device) else _CALLER


def is_behind(stream: torch.Stream) -> bool:
    """Wait briefly for a stream that was just given a task, and tell whether it is still busy.

    If it is not, the host sets the pace, and threads would only compete for the interpreter.
    """
    deadline = time.perf_counter() + _LAG
    while not stream.query():
        if time.perf_counter() > deadline:
            return True
    return False


def threads_for_depth(
    tasks: Sequence[Task], workloads: Sequence["Workload"], draws: Draws
) -> list[list[int]] | None:
    """Return the tasks for each thread, unless one thread would hold up no device."""
    # A task may read another's weights, as the loss of a student does.
    pairs = list(zip(tasks, workloads, strict=True))
    visited = {device for task, workload in pairs for device in workload.devices - {task.device}}
    visited &= {task.device for task in tasks}
    uses: list[list[Hashable]] = []
    for index, (task, workload) in enumerate(pairs):
        shared = [("memory", device) for device in {task.device, *workload.devices} & visited]
        uses.append([queue_of(task), *draws[index], *shared, *[_CALLER] * task.traits.has_hooks])
        if workload.is_checkpointed and any("cpu" in drawn for drawn in draws.values()):
            uses[-1].append("cpu")  # Its backward rewinds that generator.
    groups = groups_of(tasks, uses)
    thread_of = {index: number for number, group in enumerate(groups) for index in group}

    queued, ancestors, deep = 0, list[int](), dict[int, int]()  # Sets of tasks, as bits.
    for index, task in enumerate(tasks):
        ancestors.append(0)
        for need in task.needs:
            ancestors[index] |= ancestors[need] | 1 << need
        others = (deep_tasks for thread, deep_tasks in deep.items() if thread != thread_of[index])
        if task.device is not None and any(deep_tasks & ~ancestors[index] for deep_tasks in others):
            return groups
        goes_on = index > 0 and queue_of(tasks[index - 1]) == queue_of(task)
        queued = queued * goes_on + workloads[index].operations
        if queued >= DEEP and is_accelerator(task.device):
            deep[thread_of[index]] = deep.get(thread_of[index], 0) | 1 << index
    return None


def conflict_in(workloads: Sequence["Workload"], draws: Draws) -> str | None:
    """Say what the tasks were seen to do that needs one thread."""
    if any(
        workload.switches or (workload.draws and not draws[i])
        for i, workload in enumerate(workloads)
    ):
        return "one switches a setting of torch, or seeds or rewinds its generators"
    return workloads[0].shared.conflict


def leading(tasks: Sequence[Task], groups: Sequence[list[int]], draws: Draws) -> set[int]:
    """Return the replays, and all that has to come before one that draws on the CPU."""
    early: set[int] = set()
    for group in groups:
        last = max((i for i in group if tasks[i].leads and draws[i]), default=-1)
        early.update(i for i in group if tasks[i].leads or i < last)
    return early


def cpu_last(tasks: Sequence[Task], groups: Sequence[list[int]]) -> list[int]:
    """Put off the CPU's tasks, which block the host, and all that has to come after them."""
    late: set[int] = set()
    group_of = {index: number for number, group in enumerate(groups) for index in group}
    late_groups = {
        number
        for number, group in enumerate(groups)
        if not any(is_accelerator(tasks[index].device) for index in group)
    }
    for index in sorted(group_of):
        if group_of[index] in late_groups or not late.isdisjoint(tasks[index].needs):
            late.add(index)
            late_groups.add(group_of[index])
    return sorted(group_of, key=lambda index: (index in late, index))
