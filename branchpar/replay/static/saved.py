"""Find the tensors that a captured forward saves for backward, and share their memory."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.memory import Address, address_of, bytes_of
from ...core.placement import is_plain
from ...core.runtime import blame, streams
from ..graphs.graph import CapturedGraph
from ..graphs.workspace import BACKENDS
from ..trace.signature import Trace


class SavedTensors:
    """Collects what autograd saves during a capture, through saved-tensor hooks.

    Such hooks also turn off autograd's check for later writes, which each replay would fail.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._external: set[Address] = set()

    def noting(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def end_capture(self, trace: Trace) -> None:
        self.tensors, self._external = [], set(trace.external)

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
        is_at_risk = internals.overwrites_saved_tensors(internals.running_node())
        if is_at_risk and address_of(tensor) not in self._external:  # The next backward needs it.
            place = tensor.storage_offset(), tensor.shape, tensor.stride()
            return bytes_of(tensor).clone().view(tensor.dtype).as_strided(*place[1:], place[0])
        return tensor


class Donations:
    """Tracks the compiled backwards of a recorded forward that overwrite their saved tensors.

    An eager backward gives them copies. A replayed one does not, and so can run only once.
    """

    def __init__(self, outputs: list[Tensor]) -> None:
        def below(ends: list[Tensor]) -> set[Any]:
            return set(filter(internals.overwrites_saved_tensors, blame.nodes_between(ends)))

        self._by_output = [below([output]) for output in outputs] if below(outputs) else []
        self._generation, self._spent = -1, set[Any]()

    def _on_the_way(self, pattern: Sequence[int]) -> set[Any]:
        return set().union(*(self._by_output[index] for index in pattern))

    def begin(self, pattern: Sequence[int], generation: int) -> bool:
        """Tell whether a backward from these outputs has to be eager. Raise if it is too late."""
        if not self._by_output:
            return False
        if generation != self._generation:
            self._generation, self._spent = generation, set()
        if not self._spent.isdisjoint(self._on_the_way(pattern)):
            raise RuntimeError(
                "Trying to backward through compiled code of a static branch a second time.\n"
                "Pass retain_graph=True to the earlier backward."
            )
        return internals.keeps_graph()

    def spend(self, pattern: Sequence[int]) -> None:
        if self._by_output:
            self._spent |= self._on_the_way(pattern)

    def retaining(self) -> AbstractContextManager[Any]:
        return internals.retaining_compiled_graphs() if self._by_output else nullcontext()


def release(graph: CapturedGraph, activations: list[Tensor]) -> None:
    """Return the activations' memory to the graph's pool, for other shapes. One runs at a time."""
    device = graph.workspace.device
    for tensor in activations:
        if tensor.device == device and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = BACKENDS[device.type].borrow(graph.pool.handle, tensor)
