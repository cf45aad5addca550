"""The executor's timeline when it has nothing to do: one device, no streams, and no copies.

Most calls with the default options are of this kind. They must cost no more than a plain loop.
"""

from typing import Any

import torch
from torch import Tensor

from .. import internals, trees
from . import blame
from .habits import Habit, memory_of
from .inputs import apart_from, is_cast_once, state_of, unforeseen_write
from .plan import Plan
from .transfer import gather, visible_copy


def can_run_directly(plan: Plan, habit: Habit, tensors: list[Tensor], home: torch.device) -> bool:
    """Tell whether calls like this one, which passes the tensors to all tasks, need no more."""
    return (
        plan.host == "listed"
        and not plan.orders_streams
        and habit.writers == set()
        and not habit.python_backward
        and all(task.device == home for task in plan.tasks)
        and all(tensor.device == home for tensor in tensors)
        and not any(map(is_cast_once, tensors))
    )


def run_directly(
    plan: Plan, habit: Habit, home: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Any]:
    """Call every task with the same arguments, none of which is a container."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(map(Tensor.is_inference, tensors)):
        copies = {id(tensor): visible_copy(tensor) for tensor in tensors}
        args, kwargs = trees.substitute((args, kwargs), copies)
        tensors = list(copies.values())
    states, outputs = list(map(state_of, tensors)), []
    lent = set(map(memory_of, tensors))
    for task in plan.tasks:
        hooks = internals.hooks_registered()
        try:
            output = task.run(*args, **kwargs)
            if states != list(map(state_of, tensors)):
                raise unforeseen_write(habit)
        except BaseException as error:
            blame.add_note(error, task.note)
            raise
        if hooks != internals.hooks_registered():
            blame.mark_backward(trees.tensors_in(output), tensors, 0, task.note)
        is_in_order = (
            type(output) is Tensor and output.device == home and memory_of(output) not in lent
        )
        outputs.append(output if is_in_order else gather(apart_from(lent, output), home))
    return outputs
