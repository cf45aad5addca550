"""Track where each tensor of an observed call comes from: an input, an operation, or outside."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.memory import Address, address_of, span_of
from ...core.dispatch.ops import Op, is_statistic
from .signature import Trace

_SMALL = 2**16
_AS_THEY_ARE = frozenset({int, bool, str, type(None), torch.dtype})


def digest_of(constant: Tensor) -> bytes:
    """Return a hash of a CPU tensor's values, or no bytes if it is empty or on another device."""
    if not constant.is_cpu or not constant.numel():
        return b""
    dense = constant.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return hashlib.blake2b(dense.view(-1).view(torch.uint8).numpy().data).digest()


class _SmallExternal:
    """Identifies in a trace a small CPU tensor that no observed operation has made.

    Two are equal by their address, as a tensor from outside the call keeps it, or by their values,
    as one does that C++ or NumPy makes anew on each call.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.place = address_of(tensor), tensor.storage_offset()
        self.digest = digest_of(tensor)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _SmallExternal):
            return NotImplemented
        return self.place == other.place or self.digest == other.digest


class Origins:
    """Tracks where a call's tensors come from, and which inputs and outside tensors it writes."""

    def __init__(self, trace: Trace, inputs: Sequence[Tensor]) -> None:
        self._trace = trace
        self._by_address: dict[Address, Any] = {}
        # Inputs may share a storage, as the gradients of an RNN do.
        self._inputs: dict[Address, list[tuple[tuple[int, int], int]]] = {}
        for index, tensor in enumerate(inputs):
            if tensor.numel():
                self._inputs.setdefault(address_of(tensor), []).append((span_of(tensor), index))
        self.made: set[int] = set()  # Views of external tensors share their address.

    def describe(self, value: Any) -> Any:
        """Return a comparable form of an op's argument, with each tensor named by its origin."""
        if type(value) in _AS_THEY_ARE:
            return value
        if isinstance(value, Tensor):
            return self.of(value), value.shape, value.dtype
        if isinstance(value, torch.UntypedStorage):  # As recurrent layers use it under autocast.
            return self._by_address.get(address := (value.device, value.data_ptr()), address)
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        # As text, NaN equals itself, and 1 differs from 1.0.
        return repr(value) if isinstance(value, float | complex) else value

    def of(self, tensor: Tensor) -> Any:
        if not tensor.numel():
            return None
        address, trace = address_of(tensor), self._trace
        if address in self._inputs:
            trace.used_inputs.update(indices := self._inputs_under(tensor))
            return "input", indices
        if address in self._by_address:
            return self._by_address[address]
        trace.external.setdefault(address, tensor)
        if tensor.requires_grad and id(tensor) not in self.made and not internals.in_backward():
            trace.trainable[id(tensor)] = tensor
            if internals.in_custom_function():
                trace.in_functions[id(tensor)] = tensor
        if tensor.is_cpu and tensor.numel() <= _SMALL:
            return _SmallExternal(tensor)
        return "external", address, tensor.storage_offset()

    def _inputs_under(self, tensor: Tensor) -> list[int]:
        start, stop = span_of(tensor)
        spans = self._inputs.get(address_of(tensor), ())
        return [index for span, index in spans if span[0] < stop and start < span[1]]

    def outlasts_call(self, tensor: Tensor) -> bool:
        address = address_of(tensor)
        return tensor.numel() > 0 and (address in self._inputs or address not in self._by_address)

    def note_origin(self, tensor: Tensor, origin: Any) -> None:
        self._by_address[address_of(tensor)] = origin
        if tensor.is_cpu:
            self._trace.made_on_cpu.add(address_of(tensor))

    def note_writes(self, op: Op) -> list[Tensor]:
        """Record and return the inputs and outside tensors that the op is about to write to."""
        trace, lasting = self._trace, []
        for name, tensor in op.written:
            address = address_of(tensor)
            if trace.masks:
                trace.masks = {k: v for k, v in trace.masks.items() if address_of(v[0]) != address}
            if address in self._inputs:
                trace.written_inputs.update(self._inputs_under(tensor))
            elif address in trace.external:
                (trace.statistics if is_statistic(name) else trace.written)[address] = tensor
            else:
                continue
            lasting.append(tensor)
        return lasting
