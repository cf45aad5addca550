"""Run a fusion group of branches as one task of the executor."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...branches.execution.plan import Task
from ...branches.merge import Merge
from ...core import trees
from ...core.each import Call
from ...core.reasons import Cause, FallbackReason, first_line
from ...core.runtime import blame
from ...core.runtime.observation import own_copies
from ..fuse import program
from ..fuse.fused_calls import FusedCalls, Outputs, Repeat
from ..results import with_tensors
from .aliases import swapped


@dataclass
class FusedBranches:
    """Runs a fusion group of branches on batched kernels, or one by one if that is not possible.

    Attributes:
        template: A branch's result, with stand-ins for its tensors.
        failure: The error of the batched kernels, after which the group is never fused again.
        reason: Why the latest call was not fused.
    """

    calls: FusedCalls
    template: Any
    failure: FallbackReason | None = None
    reason: FallbackReason | None = None

    def __post_init__(self) -> None:
        self._stand_ins = trees.tensors_in(self.template)

    def can_merge(self, merge: Merge) -> bool:
        """Tell whether the merge can take the stacked output as it is, without splitting it."""
        if self.failure or not merge.is_built_in or not isinstance(self.template, Tensor):
            return False
        (view,) = self.calls.tape.outputs
        is_in_order = list(view.stride) == sorted(view.stride, reverse=True)
        return is_in_order and view.dtype.is_floating_point

    def run(self, tasks: Sequence[Task], merge: Merge, outputs: Outputs, *calls: Call) -> Any:
        """Run the branches, on shared or separate arguments. ``Outputs.ROWS`` also merges them."""
        inputs, repeats = list(map(trees.tensors_in, calls)), len(tasks) // len(calls)
        calls, inputs = calls * repeats, inputs * repeats
        columns, failure = self.calls.columns_of(inputs), self.failure
        self.reason = failure or self.calls.why_not(columns, outputs)
        try:
            rows = [] if self.reason else self.calls(columns, _repeater(tasks, calls), outputs)
        except program.FAILURES as error:
            failure = Cause.BATCHED_FORM_FAILED(first_line(error))
        if failure or self.reason:
            users = Counter(id(tensor) for tensors in inputs for tensor in tensors)
            results = list(map(partial(_run_alone, users), tasks, calls))
            # Their own code has not raised, so the fault lies with the batched form.
            self.failure, self.reason = failure, failure or self.reason
            return merge.of_rows(torch.stack(results)) if outputs is Outputs.ROWS else results
        if outputs is Outputs.ROWS:
            return merge.of_rows(rows[0])
        fill = partial(with_tensors, self.template, self._stand_ins)
        return [fill(rows[row :: len(tasks)]) for row in range(len(tasks))]


def _run_alone(users: Counter[int], task: Task, call: Call) -> Any:
    if not task.may_share():  # The group was given the shared tensors themselves.
        tensors = [tensor for tensor in trees.tensors_in(call) if users[id(tensor)] > 1]
        with own_copies():
            call = trees.substitute(call, {id(tensor): tensor.clone() for tensor in tensors})
    try:
        return task.run(*call[0], **call[1])
    except BaseException as error:
        blame.add_note(error, task.note)
        raise


def _repeater(tasks: Sequence[Task], calls: Sequence[Call]) -> Repeat:
    """Return a function that reruns one branch, unfused, in the present autocast mode."""
    branches: list[Any] = [task.run for task in tasks]
    kind = tasks[0].device.type if tasks[0].device else "cpu"
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    modes = [layer.training for layer in branches[0].modules()]

    def repeat(row: int, tensors: list[Tensor], *weights: list[Tensor]) -> list[Tensor]:
        if [layer.training for layer in branches[row].modules()] != modes:
            raise RuntimeError(
                "a fused branch changed its mode between its forward and a backward with "
                "create_graph=True or batched gradients, which has to repeat that forward.\n"
                "Use static=False."
            )
        args, kwargs = with_tensors(calls[row], trees.tensors_in(calls[row]), tensors)
        with torch.autocast(kind, *autocast), swapped(branches[row].modules(), *weights):
            return trees.tensors_in(branches[row](*args, **kwargs))

    return repeat
