"""Make the buckets of ``DistributedDataParallel`` wait for gradients on side streams.

It keeps each parameter's autograd node, copies the gradient to a bucket on that node's stream, and
sends the bucket after the last such copy, on that one's stream. As a rule all those nodes have the
caller's stream, and autograd makes it wait for the branches. But if an earlier output was alive
when the model was wrapped, they have the branches' streams, and nothing orders the copies.
"""

from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.runtime.blame import nodes_between

_MARK = "branchpar orders its bucket"


def order_copies(
    outputs: list[Tensor], inputs: list[Tensor], first_node: int, caller: torch.Stream
) -> None:
    """Put each of a task's copies in order with the caller's stream, and so with all others."""

    def before(_: Any) -> None:
        if (current := torch.accelerator.current_stream(caller.device_index)) != caller:
            current.wait_stream(caller)  # Or it could send a bucket that another copy still fills.

    def after(*_: Any) -> None:
        if (current := torch.accelerator.current_stream(caller.device_index)) != caller:
            caller.wait_stream(
                current
            )  # Or another could send the bucket before this copy is in it.

    heads = {tensor.grad_fn for tensor in outputs}
    for node in nodes_between(outputs, inputs, first_node):
        if hasattr(node, "variable"):
            if node.variable.device == caller.device and _MARK not in node.metadata:
                node.metadata[_MARK] = True
                node.register_prehook(before)
                node.register_hook(after)
        elif node in heads:
            # That the nodes have another stream than the branch is as it should be.
            node.register_prehook(lambda _: internals.no_stream_mismatch_warning_in_this_backward())
