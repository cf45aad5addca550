"""Put the chains of an unmodified model on several devices, and let its tensors follow them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core import trees
from ...core.dispatch.ops import is_in_place
from ...core.dispatch.tracer import FunctionTracer
from ...core.each import Call
from ...core.placement import balance, size_in_bytes, weights_of
from ...core.runtime.generators import generators_kept
from ...core.state.backup import Backup
from ...core.state.kinds import attributes_of
from .flow import Flow
from .recorder import ForwardTape, record

# Their second tensor is only a pattern, or the point is that it lies elsewhere.
_CROSSING = ("to", "type_as", "copy_", "expand_as", "view_as", "reshape_as")


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def trace_copy(
    model: nn.Module, call: Call, device: torch.device | None
) -> tuple[nn.Module, ForwardTape]:
    """Record a call of a copy, which leaves all state as it was."""
    # A tensor with a history, as the old weight_norm keeps one, cannot be copied as it is.
    kept = [value for module in model.modules() for value in attributes_of(module)]
    memo = {id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    twin = copy.deepcopy(model, memo)
    twin = twin if device is None else twin.to(device)
    given = trees.tensors_in(call)
    tensors = {id(own): own.detach().to(device or own.device, copy=True) for own in given}
    devices = [tensor.device for tensor in (*weights_of(twin), *tensors.values())]
    with generators_kept(devices), _buffers_kept(model):
        own = trees.substitute(call, tensors, always_copy=True)
        backup = Backup()  # The copy shares the model's closures and globals.
        backup.add([twin, own])
        try:
            return twin, record(twin.forward, own, backup.watching())[1]
        finally:
            backup.restore()


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    """A closure in the copy still leads to the model's own layers."""
    saved = [(own, own.clone()) for own in model.buffers() if not nn.parameter.is_lazy(own)]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


def by_lane(
    model: nn.Module, found: ForwardTape, pool: Sequence[torch.device]
) -> dict[str, torch.device]:
    """Return a device for each weight. A layer's weights stay together."""
    flow = Flow(found, keeps_weights_together=True)
    lanes: dict[int, int] = {}
    for operation, lane in zip(found.operations, flow.lanes([None] * len(flow.needs)), strict=True):
        for value in operation.reads:
            lanes.setdefault(id(value.held), lane)
    chosen: dict[int, int] = {}
    members: dict[int, list[Tensor]] = {0: []}
    for module in model.modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        known = (table[id(t)] for table in (chosen, lanes) for t in own if id(t) in table)
        lane = next(known, 0)
        for tensor in own:
            members.setdefault(chosen.setdefault(id(tensor), lane), []).append(tensor)
    sizes = list(map(size_in_bytes, members.values()))
    slots = dict(zip(members, balance(sizes, pool), strict=True))
    renamed = dict(zip(dict.fromkeys(slots.values()), pool, strict=False))  # The trunk comes first.
    return {name: renamed[slots[chosen[id(tensor)]]] for name, tensor in named_weights(model)}


def by_name(model: nn.Module, devices: Mapping[str, torch.device]) -> dict[str, torch.device]:
    """Return a device for each weight in the named submodules. The innermost name counts."""
    if unknown := [
        name for name in devices if name not in dict(model.named_modules(remove_duplicate=False))
    ]:
        raise ValueError(
            f"devices names {unknown}, but the model has no such submodule.\n"
            f"Its children are {[name for name, _ in model.named_children()]}."
        )
    found, firsts = {}, {}  # type: ignore[var-annotated]
    for name, tensor in named_weights(model):
        owners = [prefix for prefix in devices if not prefix or name.startswith(f"{prefix}.")]
        found[name] = devices[max(owners, key=len)] if owners else tensor.device
        if found[first := firsts.setdefault(id(tensor), name)] != found[name]:
            raise ValueError(
                f"{first!r} and {name!r} are one tensor, but are assigned to {found[first]} and "
                f"{found[name]}.\nGive them the same device."
            )
    return found


def following(model: nn.Module) -> FunctionTracer:
    """Inside, an operation on several devices runs where it writes, or where its weights are."""
    return FunctionTracer(partial(_follow, set(map(id, weights_of(model)))))


def _follow(own: set[int], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    tensors = [t for t in trees.tensors_in((args, kwargs)) if t.dim() or not t.is_cpu]
    if len({tensor.device for tensor in tensors}) > 1 and name not in _CROSSING:
        weights = [] if is_in_place(name) else [t for t in tensors if id(t) in own]
        weights.sort(key=lambda tensor: not tensor.is_floating_point())
        target = (trees.tensors_in(kwargs.get("out")) or weights or tensors)[0].device
        # The lengths of packed sequences have to stay on the CPU.
        away = [t for t in tensors if t.device != target and not _is_lengths(name, t)]
        args, kwargs = trees.substitute((args, kwargs), {id(t): t.to(target) for t in away})
    return func(*args, **kwargs)


def _is_lengths(name: str, tensor: Tensor) -> bool:
    is_recurrent = "pack" in name or name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    return is_recurrent and tensor.is_cpu and not tensor.is_floating_point()
