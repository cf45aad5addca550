"""Keep autograd from adding into a gradient that another stream has yet to read.

A sum hands one gradient tensor to all its terms. Autograd adds in place into any gradient that
nothing else refers to, though a kernel on another stream may only have been launched with it. So a
gradient that changes streams is held until the end of its backward.

Under a dispatch mode, and so in every recording, autograd never adds in place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, trees
from ...core.dispatch.memory import overlapping
from ...core.runtime import observation, streams


def is_needed() -> bool:
    is_traced = internals.under_dispatch_mode() and not observation.is_counting.value
    return torch.is_grad_enabled() and not is_traced


def _hold(gradients: Any, *_: Any) -> None:
    internals.after_backward(lambda: gradients)


def guard_exits(outputs: list[Tensor], inputs: list[Tensor], first_node: int) -> None:
    """Hold the gradients that leave a task's nodes for earlier ones."""
    outside = {tensor.grad_fn for tensor in inputs}
    heads: set[Any] = {tensor.grad_fn for tensor in outputs} - outside - {None}
    pending = [node for node in heads if internals.node_number(node) >= first_node]
    visited, exits = {None, *pending}, set()
    for node in pending:  # In one pass, since this is done on every call.
        for earlier, _ in node.next_functions:
            if earlier in visited:
                continue
            if earlier in outside or internals.node_number(earlier) < first_node:
                exits.add(node)
            else:
                visited.add(earlier)
                pending.append(earlier)
    for node in exits:
        node.register_hook(_hold)


def wait_in_backward(
    outputs: list[Tensor], stream: torch.Stream, later: Sequence[torch.Stream | None]
) -> None:
    """Have a task's backward wait for later tasks' on its device, which autograd issues first."""
    others = {other for other in later if other is not None and other.device == stream.device}
    others.discard(stream)

    def wait(_: Any) -> None:
        for other in () if streams.is_capturing() else others:
            stream.wait_stream(other)  # Or tasks that are to take turns could overlap.

    for node in {tensor.grad_fn for tensor in outputs if others}:
        if node is not None:
            node.register_prehook(wait)


def guard_entries(outputs: Any) -> Any:
    """Return aliases, whose gradients are summed on the caller's stream and then held."""
    tensors = [tensor for tensor in trees.tensors_in(outputs) if tensor.grad_fn is not None]
    shared = {index for group in overlapping(tensors) for index in group}
    aliases = {id(t): _HoldGradient.apply(t, i in shared) for i, t in enumerate(tensors)}
    return trees.substitute(outputs, aliases)


def quietly(outputs: Any) -> Any:
    """Keep a backward from these from warning of a weight whose node is on an earlier stream."""
    for node in {tensor.grad_fn for tensor in trees.tensors_in(outputs)}:
        if node is not None:
            node.register_prehook(lambda _: internals.no_stream_mismatch_warning_in_this_backward())
    return outputs


class _HoldGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, is_shared: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        # Torch refuses a write to this view, which another output's gradient would not know of.
        return tensor.view_as(tensor) if is_shared else tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        _hold(gradient)
        return gradient, None
