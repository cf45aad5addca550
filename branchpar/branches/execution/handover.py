"""Hooks that keep a backward over side streams free of races.

A sum hands one gradient tensor to all its terms. Autograd adds in place into any gradient that
nothing else refers to, though a kernel on another stream may only have been launched with it. So a
gradient that changes streams is held until the end of its backward.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, trees
from ...core.dispatch.memory import overlapping
from ...core.placement import is_accelerator
from ...core.runtime import blame, observation, streams
from .transfer import quietly

_ORDERED = "branchpar orders its bucket"


def is_needed() -> bool:
    """Tell whether backward needs these hooks. Under a dispatch mode it never adds in place."""
    is_traced = internals.under_dispatch_mode() and not observation.traces_only_forward.value
    return torch.is_grad_enabled() and not is_traced


def _hold(gradients: Any, *_: Any) -> None:
    internals.after_backward(lambda: gradients)


def guard_exits(outputs: list[Tensor], inputs: list[Tensor], first_node: int) -> list[Any]:
    """Keep the gradients that leave a task's nodes alive until backward ends. Return the nodes."""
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
    return pending


def join_inner_backwards(nodes: Iterable[Any]) -> None:
    """Make the caller wait for the stream of each node that may run a backward of its own.

    Autograd joins only its leaves' streams, and a reentrant checkpoint hides its weights from it.
    """
    for node in filter(internals.is_python_node, nodes):
        node.register_prehook(_join_present_stream)


def _join_present_stream(gradients: Any) -> None:
    for device in {gradient.device for gradient in gradients if gradient is not None}:
        if is_accelerator(device):
            join_after_backward(torch.accelerator.current_stream(device.index))


def join_after_backward(stream: torch.Stream) -> None:
    """Make the caller of the running backward wait for a stream, or it could step too early."""

    def join() -> None:
        if (caller := torch.accelerator.current_stream(stream.device_index)) != stream:
            with streams.on_device(stream.device):
                caller.wait_stream(stream)

    internals.after_backward(join)


def wait_in_backward(
    outputs: list[Tensor], stream: torch.Stream, later: Sequence[torch.Stream | None]
) -> None:
    """Make a task's backward wait for the streams of later tasks, whose backward runs first."""
    others = {other for other in later if other is not None and other.device == stream.device}
    others.discard(stream)

    def wait(_: Any) -> None:
        for other in () if streams.is_capturing() else others:
            stream.wait_stream(other)  # Or tasks that are to take turns could overlap.

    for node in {tensor.grad_fn for tensor in outputs if others}:
        if node is not None:
            node.register_prehook(wait)


def guard_entries(outputs: Any) -> Any:
    """Alias the outputs, so their gradients are summed on the caller's stream and kept alive."""
    tensors = [tensor for tensor in trees.tensors_in(outputs) if tensor.grad_fn is not None]
    shared = {index for group in overlapping(tensors) for index in group}
    aliases = {id(t): _HoldGradient.apply(t, i in shared) for i, t in enumerate(tensors)}
    return trees.substitute(outputs, aliases)


def order_buckets(
    outputs: list[Tensor], inputs: list[Tensor], first_node: int, caller: torch.Stream
) -> None:
    """Order the copies into ``DistributedDataParallel``'s buckets with the caller's stream.

    DDP copies each gradient on the stream of its parameter's autograd node, and sends the bucket on
    the last one's. If an output was alive when the model was wrapped, those are side streams.
    """

    def before(_: Any) -> None:
        if (current := torch.accelerator.current_stream(caller.device_index)) != caller:
            current.wait_stream(caller)  # Or it could send a bucket that another copy still fills.

    def after(*_: Any) -> None:
        if (current := torch.accelerator.current_stream(caller.device_index)) != caller:
            caller.wait_stream(current)  # Or another could send the bucket without this copy.

    for node in blame.nodes_between(outputs, inputs, first_node):
        is_parameters = hasattr(node, "variable") and node.variable.device == caller.device
        if is_parameters and _ORDERED not in node.metadata:
            node.metadata[_ORDERED] = True
            node.register_prehook(internals.OwnHook(before))
            node.register_hook(internals.OwnHook(after))
    quietly(outputs)  # It is intended that those nodes have another stream than the task.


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
