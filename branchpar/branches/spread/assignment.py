"""Choose a device for each weight of a model, by finding its independent parts."""

import copy
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...core import trees
from ...core.dispatch.ops import Op, tensors_among
from ...core.dispatch.tracer import traced_by
from ...core.each import Call
from ...core.placement import (
    balance,
    is_plain,
    named_weights,
    own_weights,
    size_in_bytes,
    weights_of,
)
from ...core.runtime.generators import generators_kept
from ...core.state.backup import Backup
from ...core.state.kinds import attributes_of
from ..execution.lanes import assign_lanes

_INPUTS = 1  # In a set of sources, the bit of the call's arguments. Each weight has a higher one.
_NEGLIGIBLE = 0.02  # A module of this share of another's size is too small to be its peer.


def by_data_flow(
    model: nn.Module, call: Call, pool: Sequence[torch.device]
) -> dict[str, torch.device]:
    """Return a device for each weight, so that independent submodules get different devices.

    The call is traced on a copy of the model, on the pool's first device, without side effects.
    """
    twin, flow = _watch_copy(model, call, pool[0])
    parts = sorted(_coarsest_parts(twin, flow), key=flow.first_use)
    needs = []
    for position, part in enumerate(parts):
        earlier = [index for index in range(position) if part.needs & parts[index].bits]
        indirect = reduce(or_, (parts[index].needs & ~parts[index].bits for index in earlier), 0)
        needs.append([index for index in earlier if not indirect & parts[index].bits] or earlier)
    lanes: dict[int, int] = {}
    for part, lane in zip(parts, assign_lanes(needs, [None] * len(parts)), strict=True):
        lanes = dict.fromkeys(map(id, part.weights), lane) | lanes
    members: dict[int, list[Tensor]] = {0: []}
    for weight in weights_of(twin):
        members.setdefault(lanes.setdefault(id(weight), 0), []).append(weight)
    sizes = list(map(size_in_bytes, members.values()))
    slots = dict(zip(members, balance(sizes, pool), strict=True))
    renamed = dict(zip(dict.fromkeys(slots.values()), pool, strict=False))  # The trunk comes first.
    devices = {name: renamed[slots[lanes[id(weight)]]] for name, weight in named_weights(twin)}
    return {name: devices.get(name, pool[0]) for name, _ in named_weights(model)}


class _Part(NamedTuple):
    """Weights that stay on one device. ``bits`` is their bitmask, and ``needs`` what feeds them."""

    weights: list[Tensor]
    bits: int
    needs: int
    module: nn.Module | None  # None if it cannot be split further.

    def is_ordered_with(self, other: "_Part") -> bool:
        return bool((self.needs | self.bits) & other.bits or other.needs & self.bits)


class _WeightFlow:
    """Traces a call's operations, to find which weights feed into the inputs of which others.

    Sources are kept for each storage, so views and writes in place need no rules.
    """

    def __init__(self, weights: list[Tensor], inputs: list[Tensor]) -> None:
        self._bits = {id(weight): 2 << index for index, weight in enumerate(weights)}
        self._needs: dict[int, int] = {}  # By a weight's bit, in the order of their first use.
        self._sources = WeakIdKeyDictionary()
        self._sources.update({_storage_of(tensor): _INPUTS for tensor in inputs})

    def on_op(self, op: Op) -> Any:
        data = weights = 0
        for tensor in op.tensors:
            sources = self._bits.get(id(tensor)) or self._sources.get(_storage_of(tensor), 0)
            if sources & _INPUTS:
                data |= sources
            else:
                weights |= sources
        result = op.run()
        for tensor in tensors_among([result, *(tensor for _, tensor in op.written)]):
            storage = _storage_of(tensor)
            self._sources[storage] = self._sources.get(storage, 0) | data | weights
        # A weight counts once it meets the input data. Weights that do so at once stay together.
        remaining = weights if data else 0
        while bit := remaining & -remaining:
            self._needs[bit] = self._needs.get(bit, 0) | data | weights
            remaining ^= bit
        return result

    def part(self, weights: list[Tensor], module: nn.Module | None) -> _Part:
        bits = [self._bits.get(id(weight), 0) for weight in weights]
        needs = reduce(or_, (self._needs.get(bit, 0) for bit in bits), 0)
        return _Part(weights, reduce(or_, bits, 0), needs, module)

    def first_use(self, part: _Part) -> int:
        return next(position for position, bit in enumerate(self._needs) if bit & part.bits)


def _storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def _coarsest_parts(module: nn.Module, flow: _WeightFlow) -> list[_Part]:
    """Split a module into its children, and recursively each child with no independent sibling.

    So towers stay whole, though the projections inside their attention are independent too.
    """
    parts, final_parts = _children_of(module, flow), []
    used = [(part, size_in_bytes(part.weights)) for part in parts if part.needs]
    for part, size in used:
        peers = (other for other, other_size in used if other_size > _NEGLIGIBLE * size)
        if part.module is not None and all(map(part.is_ordered_with, peers)):
            final_parts += _coarsest_parts(part.module, flow)
        else:
            final_parts.append(part)
    return final_parts


def _children_of(module: nn.Module, flow: _WeightFlow) -> list[_Part]:
    parts = [flow.part(own_weights(module), None)]
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        parts += (
            _children_of(child, flow) if is_container else [flow.part(weights_of(child), child)]
        )
    return parts


def _watch_copy(
    model: nn.Module, call: Call, device: torch.device
) -> tuple[nn.Module, _WeightFlow]:
    """Trace a call of a copy of the model, and undo its changes to state shared with the model."""
    # A tensor with a history, as the old weight_norm keeps one, cannot be copied as it is.
    attributes = [value for module in model.modules() for value in attributes_of(module)]
    memo = {id(t): t.detach().clone() for t in tensors_among(attributes) if not t.is_leaf}
    twin = copy.deepcopy(model, memo).to(device)
    inputs = {
        id(tensor): tensor.detach().to(device, copy=True) for tensor in trees.tensors_in(call)
    }
    args, kwargs = trees.substitute(call, inputs, always_copy=True)
    flow, backup = _WeightFlow(weights_of(twin), list(inputs.values())), Backup()
    backup.add([twin, args, kwargs])
    # A closure in the copy still leads to the model's own layers.
    buffers = [(b, b.clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    try:
        with generators_kept([device]), traced_by(flow.on_op, compiled="off"), backup.watching():
            twin.forward(*args, **kwargs)
    finally:
        backup.restore()
        for buffer, values in buffers:
            buffer.data.copy_(values)
    return twin, flow
