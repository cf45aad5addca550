"""Copy a spread model's inputs to the devices that will want them, before any work is launched.

A copy between GPUs waits for all earlier work on both. Made when the second tower asks for it, it
would wait for the first tower.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...core.dispatch.ops import UNTRACED_READS
from ...core.objects import writes_to
from ...core.placement import is_plain, memory_of

# The position of an input among a call's tensors, and a device.
Route = tuple[int, torch.device]
# Through what these return or do, memory can change without torch counting it.
_EXPOSING = {*UNTRACED_READS, "data", "__set__", "untyped_storage", "storage"}


class EarlyCopies:
    """Copies a call's inputs ahead of time, to the devices where the previous call needed them.

    A wrong guess costs a copy and changes no result.

    Attributes:
        routes: The (input position, device) pairs that this call has needed so far.
    """

    def __init__(self, inputs: list[Tensor], expected: Iterable[Route]) -> None:
        self._inputs, self.routes = inputs, dict[Route, None]()
        self._positions = {_contents_of(tensor): index for index, tensor in enumerate(inputs)}
        self._copies: dict[Route, tuple[Tensor, Hashable]] = {}
        for position, device in expected:
            if position < len(inputs) and is_plain(tensor := inputs[position]):
                copy = counted_copy(tensor, device)
                self._copies[position, device] = copy, (writes_to(tensor), writes_to(copy))

    def take(self, tensor: Tensor, device: torch.device) -> Tensor | None:
        """Return the early copy of an input or its reshaped view, or None if absent or stale."""
        if (position := self._positions.get(_contents_of(tensor))) is None:
            return None
        self.routes[position, device] = None
        source = self._inputs[position]
        copy, writes = self._copies.get((position, device), (None, None))
        if copy is None or writes != (writes_to(source), writes_to(copy)):
            return None
        if tensor.requires_grad and torch.is_grad_enabled():
            return copy if tensor is source and copy.requires_grad else None
        return copy.detach().view(tensor.shape)

    def drop_if_exposed(self, function: Any, args: Any, written: list[Tensor]) -> None:
        """Drop the copies of any input that ``function`` may change, even with no version bump."""
        if not self._copies:
            return
        name = getattr(function, "__name__", "")
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        is_operator = str(getattr(function, "__module__", "")).startswith("torch._ops")
        if name in _EXPOSING or is_operator:
            written = [value for value in args if isinstance(value, Tensor)]
        for memory in map(memory_of, written):
            for route in [r for r in self._copies if memory_of(self._inputs[r[0]]) == memory]:
                del self._copies[route]


def counted_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. The copy has a version counter, even in inference mode."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return tensor.to(device)
    with torch.inference_mode(False), torch.no_grad():
        return tensor.to(device)


def _contents_of(tensor: Tensor) -> Hashable:
    """Return a key that is equal for a contiguous tensor and its reshaped views."""
    if not is_plain(tensor) or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return memory_of(tensor), tensor.storage_offset(), tensor.numel(), tensor.dtype
