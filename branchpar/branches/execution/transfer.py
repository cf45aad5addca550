"""Copy a call's inputs to the tasks' devices, and its results to the home device."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import internals, objects, trees
from ...core.each import Common
from ...core.placement import is_accelerator, memory_of
from ...core.runtime import streams
from ...core.runtime.observation import own_copies
from .plan import Plan


class Inputs:
    """Delivers each task's input tensors to its device, and clones those that tasks share."""

    def __init__(self, plan: Plan, is_threaded: bool) -> None:
        self._plan, self._is_threaded = plan, is_threaded
        # For each task, the tensors on its device, by the id of the original argument.
        self._delivered: list[dict[int, Tensor]] = [{} for _ in plan.tasks]
        self._shared: list[list[int]] = [[] for _ in plan.tasks]  # Ids of tensors others share.
        self._always_copies = False

    def deliver(
        self,
        wanted: Mapping[int, Iterable[Tensor]],
        common: Common,
        arrivals: Mapping[torch.device, torch.Stream] | None = None,
    ) -> None:
        """Move tensors to the tasks that want them, with one copy for each device.

        Args:
            arrivals: By device, the stream to copy on. By default, the current streams.
        """
        users: dict[int, tuple[Tensor, list[int]]] = {}
        for index, tensors in wanted.items():
            for tensor in tensors:
                users.setdefault(id(tensor), (tensor, []))[1].append(index)
        shared = users.keys() if common == "all" else _overlapping(users).union(common)
        for key, (tensor, indices) in users.items():
            # The gradient of a leaf is tied to the streams that it has come by before.
            if not arrivals or (tensor.requires_grad and tensor.is_leaf):
                self._deliver_one(tensor, indices, key in shared)
                continue
            away = {self._plan.destinations[index] for index in indices} - {tensor.device}
            with streams.on_streams(*(arrivals[device] for device in arrivals if device in away)):
                self._deliver_one(tensor, indices, key in shared)

    def _deliver_one(self, tensor: Tensor, indices: list[int], is_shared: bool) -> None:
        plan, key, source = self._plan, id(tensor), tensor.device
        devices = [plan.destinations[index] or source for index in indices]
        crosses = devices.count(source) < len(devices)
        copies: Sequence[Tensor] = [tensor] * len(indices)
        if tensor.requires_grad and torch.is_grad_enabled() and self._fans_out(tensor, devices):
            with own_copies():
                copies = _fan_out(tensor, devices, apart=plan.has_lanes or self._is_threaded)
        elif crosses:
            with own_copies():
                copies = _copies_on(tensor, devices)
        if is_shared and tensor.is_inference() and not torch.is_inference_mode_enabled():
            self._always_copies = True  # Unlike a copy, it could not be saved for backward.
        crowded = {place for place in set(devices) if devices.count(place) > 1} if crosses else ()
        for index, device, copy in zip(indices, devices, copies, strict=True):
            self._delivered[index][key] = copy
            # The copy on another device is a task's own, if it is the only task there.
            if is_shared and (device == source or device in crowded):
                self._shared[index].append(key)

    def _fans_out(self, tensor: Tensor, devices: list[torch.device]) -> bool:
        """Tell whether the tensor's copies must come from a single ``_FanOut`` autograd node."""
        if self._plan.has_lanes and tensor.is_leaf:
            return True  # Used directly on a side stream, its gradient would be tied to that one.
        crosses = devices.count(tensor.device) < len(devices)
        # Between threads, gradients would add up in any order.
        return len(devices) > 1 and (crosses or self._is_threaded or _is_cast_once(tensor))

    def delivered(self, index: int) -> list[Tensor]:
        return list(self._delivered[index].values())

    def take(self, index: int) -> dict[int, Tensor]:
        """Hand over a task's tensors. Shared ones are cloned now, so on the task's stream."""
        task, tensors, shared = self._plan.tasks[index], self._delivered[index], self._shared[index]
        self._delivered[index] = {}
        if shared and (self._always_copies or not task.may_share()):
            with own_copies():
                for key in shared:
                    tensors[key] = tensors[key].clone()
        return tensors


def _is_cast_once(tensor: Tensor) -> bool:
    """Tell whether autocast would cache one cast of the tensor, and sum all gradients in that."""
    if not tensor.is_leaf:
        return False
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _overlapping(users: Mapping[int, tuple[Tensor, list[int]]]) -> set[int]:
    """Return the ids of the tensors whose memory more than one task can reach."""
    if len(users) == 1:
        return {key for key, (_, indices) in users.items() if len(indices) > 1}
    memory = {key: memory_of(tensor) for key, (tensor, _) in users.items()}
    reach: dict[Hashable, set[int]] = {}
    for key, (_, indices) in users.items():
        reach.setdefault(memory[key], set()).update(indices)
    return {key for key, place in memory.items() if len(reach[place]) > 1}


def _copies_on(tensor: Tensor, devices: Sequence[torch.device]) -> list[Tensor]:
    """Return the tensor on each of the devices, with one copy for those that repeat."""
    copies = {device: tensor.to(device) for device in dict.fromkeys(devices)}
    return [copies[device] for device in devices]


def _fan_out(tensor: Tensor, devices: Sequence[torch.device], *, apart: bool) -> Sequence[Tensor]:
    """Copy a tensor to the devices in one autograd node, which waits for all their gradients.

    With ``apart``, the node sums them in a fixed order. Otherwise autograd sums on each device.
    """
    if apart:
        return _apply_fan_out(tensor, devices)
    distinct = list(dict.fromkeys([tensor.device, *devices]))
    copies = dict(zip(distinct, _apply_fan_out(tensor, distinct), strict=True))
    return [copies[device] for device in devices]


def gather(result: Any, home: torch.device | None) -> Any:
    """Move a task's result to the home device, including the tensors inside plain objects."""
    if home is None:
        return result
    if type(result) is Tensor:
        return result if result.device == home else result.to(home)
    leaves = trees.leaves(result)
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    tensors |= objects.tensors_away(leaves, home)
    away = {key: tensor.to(home) for key, tensor in tensors.items() if tensor.device != home}
    return objects.substitute(result, away) if away else result


def anchor(outputs: Any) -> Any:
    """Alias the outputs, so that their backward starts a checkpoint's recomputation on one thread.

    Each alias unpacks a saved tensor, which triggers the recomputation. Left to the branches,
    the autograd threads of two devices would both start it, and mix up their tensors.
    """
    trained = [tensor for tensor in objects.all_tensors(outputs) if tensor.requires_grad]
    return objects.substitute(outputs, {id(tensor): _Anchor.apply(tensor) for tensor in trained})


def quietly(outputs: Any) -> Any:
    """Silence torch's stream-mismatch warning in any backward from these outputs. Return them."""
    for node in {tensor.grad_fn for tensor in trees.tensors_in(outputs)}:
        if node is not None:
            node.register_prehook(lambda _: internals.no_stream_mismatch_warning_in_this_backward())
    return outputs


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
    """Copies a tensor to several devices in one autograd node, and sums their gradients.

    A copy between devices is a barrier for both. With a node per copy, the gradient that one
    task returns could hold up the gradient that another is still waiting for.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, devices: Sequence[torch.device]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # An unused task must not turn None into zeros.
        ctx.device = tensor.device
        ctx.node_device = next(filter(is_accelerator, devices), None)
        return tuple([copy.detach() for copy in _copies_on(tensor, devices)])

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
