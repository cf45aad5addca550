"""Find the tensors that a captured forward saves for backward, and share their memory."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.memory import Address, address_of, bytes_of
from ...core.placement import is_plain
from ...core.runtime import streams
from ..graphs.graph import CapturedGraph
from ..graphs.workspace import BACKENDS
from ..trace.signature import Trace


class SavedTensors:
    """Collects what autograd saves during a capture, through saved-tensor hooks.

    Such hooks also turn off autograd's check for later writes, which each replay would fail.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._seeds: set[Address] = set()
        self._external: set[Address] = set()

    def noting(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def end_capture(self, trace: Trace) -> None:
        self.tensors, self._seeds = [], set(trace.seeds)
        self._external = set(trace.external)

    @internals.hidden_from_compiler
    def _pack(self, tensor: Tensor) -> Tensor:
        packed = tensor.detach()
        if is_plain(packed):
            self.tensors.append(packed)
        return packed

    @internals.hidden_from_compiler
    def _unpack(self, tensor: Tensor) -> Tensor:
        if not is_plain(tensor) or streams.is_capturing():
            return tensor
        if address_of(tensor) in self._seeds:
            # An eager kernel would follow this GPU address on the host, and crash the process.
            with internals.without_dispatch_modes():
                return tensor.cpu()
        is_at_risk = internals.overwrites_saved_tensors(internals.running_node())
        if is_at_risk and address_of(tensor) not in self._external:  # The next backward needs it.
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return bytes_of(tensor).clone().view(tensor.dtype).as_strided(*place[1:], place[0])
        return tensor


def release(graph: CapturedGraph, activations: list[Tensor]) -> None:
    """Return the activations' memory to the graph's pool, for other shapes. One runs at a time."""
    device = graph.workspace.device
    for tensor in activations:
        if tensor.device == device and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = BACKENDS[device.type].borrow(graph.pool.handle, tensor)
