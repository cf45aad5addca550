"""Hand one tensor to several tasks, with one copy for each device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import internals, objects, trees
from ...placement import is_accelerator
from ...runtime import streams


def share(tensor: Tensor, devices: Sequence[torch.device], *, one_node: bool) -> Sequence[Tensor]:
    """Return the tensor on each of the devices, with one copy for those that repeat.

    With ``one_node``, gradients return only once all users have theirs.
    """
    if one_node and tensor.requires_grad and torch.is_grad_enabled():
        return _fan_out(tensor, devices)
    return _copies(tensor, devices)


def gather(result: Any, home: torch.device | None) -> Any:
    """Return a task's result with all its tensors at home, also those inside plain objects."""
    if home is None:
        return result
    if type(result) is Tensor:
        return result if result.device == home else result.to(home)
    return objects.arguments_on(home, ((result,), {})).call[0][0]


def _copies(tensor: Tensor, devices: Sequence[torch.device]) -> list[Tensor]:
    copies = {device: tensor.to(device) for device in dict.fromkeys(devices)}
    return [copies[device] for device in devices]


def anchor(outputs: Any) -> Any:
    """Return aliases whose backward unpacks a saved tensor.

    The first unpacking makes a checkpoint repeat its forward. If that were left to the branches,
    the autograd threads of two devices would both start to, and mix up their tensors.
    """
    found = [tensor for tensor in trees.tensors_in(outputs) if tensor.requires_grad]
    return trees.substitute(outputs, {id(tensor): _Anchor.apply(tensor) for tensor in found})


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tensor.new_empty(0))
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        _ = ctx.saved_tensors
        return gradient


class _FanOut(torch.autograd.Function):
    """All of a tensor's copies as one autograd node.

    A copy between devices is a barrier for both. With a node per copy, the gradient that one
    task returns could hold up the gradient that another is still waiting for.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, devices: Sequence[torch.device]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # An unused task must not turn None into zeros.
        ctx.device = tensor.device
        ctx.node_device = next(filter(is_accelerator, devices), None)
        # An alias for each task, or autograd would add their gradients up as they arrive.
        return tuple([copy.detach() for copy in _copies(tensor, devices)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        # Reversed, which is the order in which the plain loop adds them.
        present = [gradient for gradient in reversed(gradients) if gradient is not None]
        senders = set(filter(is_accelerator, {gradient.device for gradient in present}))
        devices = filter(is_accelerator, {ctx.device, ctx.node_device, *senders})
        current = {device: torch.accelerator.current_stream(device) for device in devices}
        for device in senders - {ctx.node_device}:
            # Autograd makes only this node's own stream wait for the gradients.
            current[device].wait_stream(current[ctx.node_device])
        total = None
        for gradient in present:
            if gradient.device in senders:
                streams.record_use(gradient, current[gradient.device])
            gradient = gradient.to(ctx.device)
            total = gradient if total is None else total + gradient
        if ctx.device in current and ctx.node_device not in (None, ctx.device):
            # Autograd takes the result to be ready once this node's own stream is.
            current[ctx.node_device].wait_stream(current[ctx.device])
        return total, None


_fan_out = internals.direct_apply(_FanOut)
