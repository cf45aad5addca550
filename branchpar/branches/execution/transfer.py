"""Hand one tensor to several tasks, with one copy for each device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.placement import is_accelerator
from ...core.runtime import streams


def copies_on(tensor: Tensor, devices: Sequence[torch.device]) -> list[Tensor]:
    """Return the tensor on each of the devices, with one copy for those that repeat."""
    copies = {device: tensor.to(device) for device in dict.fromkeys(devices)}
    return [copies[device] for device in devices]


def fan_out(tensor: Tensor, devices: Sequence[torch.device], *, apart: bool) -> Sequence[Tensor]:
    """Copy a tensor to the devices in one autograd node, which waits for all their gradients.

    With ``apart`` it adds those up in a fixed order. Otherwise autograd does that on each device.
    """
    if apart:
        return _apply_fan_out(tensor, devices)
    distinct = list(dict.fromkeys([tensor.device, *devices]))
    copies = dict(zip(distinct, _apply_fan_out(tensor, distinct), strict=True))
    return [copies[device] for device in devices]


def gather(result: Any, home: torch.device | None) -> Any:
    """Return a task's result with all its tensors at home, also those inside plain objects."""
    if home is None:
        return result
    if type(result) is Tensor:
        return result if result.device == home else result.to(home)
    tensors = objects.tensors_for(trees.leaves(result), home, {})
    away = {id(tensor): tensor.to(home) for tensor in tensors if tensor.device != home}
    return objects.substitute(result, away) if away else result


def anchor(outputs: Any) -> Any:
    """Return aliases whose backward unpacks a saved tensor.

    The first unpacking makes a checkpoint repeat its forward. If that were left to the branches,
    the autograd threads of two devices would both start to, and mix up their tensors.
    """
    trained = [tensor for tensor in objects.all_tensors(outputs) if tensor.requires_grad]
    return objects.substitute(outputs, {id(tensor): _Anchor.apply(tensor) for tensor in trained})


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
        return tuple([copy.detach() for copy in copies_on(tensor, devices)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        total, source, node_device = None, ctx.device, ctx.node_device
        for gradient in reversed(gradients):  # The order in which the plain loop adds them.
            if gradient is None:
                continue
            if (device := gradient.device) != node_device and is_accelerator(device):
                stream = torch.accelerator.current_stream(device)
                # Autograd makes only this node's own stream wait for the gradients. A copy to
                # that stream's device waits for it anyway.
                if source != node_device:
                    stream.wait_stream(torch.accelerator.current_stream(node_device))
                # Or its branch's stream could reuse the memory while it is copied.
                streams.record_use(gradient, stream)
            gradient = gradient.to(source)
            total = gradient if total is None else total + gradient
        if node_device not in (None, source) and is_accelerator(source):
            # Autograd takes the result to be ready once this node's own stream is.
            node_stream = torch.accelerator.current_stream(node_device)
            node_stream.wait_stream(torch.accelerator.current_stream(source))
        return total, None


_apply_fan_out = internals.direct_apply(_FanOut)
