"""Turn a plan into a pipeline, which runs all its tasks for one chunk of a batch after another.

The host issues chunk by chunk, as a loop over them would. Each stage has a stream of its own, so a
device starts on the next chunk while later stages still work on this one.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ...core.each import Call
from .plan import Plan, Result, Task


def pipelined(plan: Plan, chunks: int) -> Plan:
    """Return a plan with each task once for each chunk. The outputs come chunk by chunk.

    >>> tasks = Task(print, "a", None), Task(print, "b", None, needs=(0,))
    >>> plan = pipelined(Plan(tasks, (1,)), 2)
    >>> [task.needs for task in plan.tasks], plan.outputs
    ([(), (0,), (), (2,)], (1, 3))
    """
    first, tasks, count = _on_stage_lanes(plan.tasks), [], len(plan.tasks)
    for start in range(0, chunks * count, count):
        for index, task in enumerate(first):
            leader = index if start and task.follows is None else task.follows
            tasks.append(replace(task, needs=tuple(start + n for n in task.needs), follows=leader))
    outputs = tuple(start + i for start in range(0, len(tasks), count) for i in plan.outputs)
    return Plan(tuple(tasks), outputs, plan.host)


def without_last_chunk(plan: Plan, chunks: int) -> Plan:
    """Return a pipelined plan for one chunk fewer."""
    tasks, outputs = plan.tasks, plan.outputs
    return replace(
        plan, tasks=tasks[: -len(tasks) // chunks], outputs=outputs[: -len(outputs) // chunks]
    )


def crossings_before(tasks: Sequence[Task]) -> list[int]:
    """Return for each task the most changes of device on the way to it."""
    counts: list[int] = []
    for task in tasks:
        earlier = ((counts[need], tasks[need]) for need in task.needs)
        ways = (n + len(t.stages[1:]) + (t.last_device != task.device) for n, t in earlier)
        counts.append(max(ways, default=0))
    return counts


def _on_stage_lanes(tasks: Sequence[Task]) -> list[Task]:
    """Give work that comes back to a device a new lane, or it would hold up the next chunk."""
    lanes: dict[Hashable, int] = {}
    staged: list[Task] = []
    for task, crossings in zip(tasks, crossings_before(tasks), strict=True):
        lane = task.lane
        if task.follows is not None and tasks[task.follows].device == task.device:
            lane = staged[task.follows].lane if isinstance(lane, int) else lane
        elif isinstance(lane, int):
            lane = lanes.setdefault((task.device, lane, crossings), len(lanes))
        staged.append(replace(task, lane=lane))
    return staged


def shifted(call: Call, offset: int) -> Call:
    """Return a task's arguments for a later chunk, whose tasks come ``offset`` places later."""

    def shift(value: object) -> object:
        return Result(value.task + offset, value.select) if type(value) is Result else value

    return tuple(map(shift, call[0])), {name: shift(value) for name, value in call[1].items()}
