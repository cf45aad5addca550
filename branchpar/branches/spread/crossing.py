"""Copy a tensor between two stages of a pipeline, without making the sender wait.

A plain copy waits for all earlier work on both devices, so for the receiver's previous chunk too.
"""

from typing import Any

import torch
from torch import Tensor

from ...core.placement import is_accelerator
from ...core.runtime import streams
from .early_copies import counted_copy


def cross(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device. Only the receiver waits, in backward too."""
    if not is_accelerator(device) or not is_accelerator(tensor.device):
        return counted_copy(tensor, device)
    return _Crossing.apply(tensor, device)


def _receiver(source: torch.device, target: torch.device) -> torch.Stream:
    """Return a stream that only takes one device's copies, so that no sender waits for another."""
    return streams.ring(target, 0, -1 - source.index)


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.source, ctx.target = tensor.device, device
        reader = torch.accelerator.current_stream(device.index)
        with streams.on_streams(receiver := _receiver(tensor.device, device)):
            copy = counted_copy(tensor, device)
            reader.wait_stream(receiver)  # Or it could read the copy unfinished.
        streams.record_use(copy, reader)  # Or the next copy could overwrite it while it is read.
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        # The copy runs on this node's stream, for which autograd makes the reader wait.
        with streams.on_streams(_receiver(ctx.target, ctx.source)):
            return gradient.to(ctx.source), None
