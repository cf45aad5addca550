"""Give each task its tensors: on its device, and as a copy of its own if others use them too."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ...core import objects
from ...core.placement import memory_of
from ...core.runtime import streams
from ...core.runtime.observation import unsigned
from .plan import Plan
from .transfer import copies_on, fan_out


class Inputs:
    """The tensors of one call, from their delivery until their task takes them."""

    def __init__(self, plan: Plan, is_threaded: bool) -> None:
        self._plan, self._is_threaded = plan, is_threaded
        # For each task, by the id of a tensor that it was called with: that one on its device.
        self._delivered: list[dict[int, Tensor]] = [{} for _ in plan.tasks]
        self._shared: list[list[int]] = [[] for _ in plan.tasks]  # Those that others can reach.
        self._always_copies = False
        self.copied: objects.Copied = {}

    def deliver(
        self,
        wanted: Mapping[int, Iterable[Tensor]],
        common: Collection[int] | None,
        arrivals: Mapping[torch.device, torch.Stream] | None = None,
    ) -> None:
        """Move tensors to the tasks that want them, with one copy for each device.

        Args:
            common: The ids of those that are shared even if one task uses them. None means all.
            arrivals: The streams that take the copies, if the current ones are not to.
        """
        users: dict[int, tuple[Tensor, list[int]]] = {}
        for index, tensors in wanted.items():
            for tensor in tensors:
                users.setdefault(id(tensor), (tensor, []))[1].append(index)
        shared: Collection[int] = ()
        if self._plan.isolates:
            shared = users.keys() if common is None else _overlapping(users).union(common)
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
            with unsigned():
                copies = fan_out(tensor, devices, apart=plan.has_lanes or self._is_threaded)
        elif crosses:
            with unsigned():
                copies = copies_on(tensor, devices)
        if is_shared and tensor.is_inference() and not torch.is_inference_mode_enabled():
            self._always_copies = True  # Unlike a copy, it could not be saved for backward.
        crowded = (
            {device for device in set(devices) if devices.count(device) > 1} if crosses else ()
        )
        for index, device, copy in zip(indices, devices, copies, strict=True):
            self._delivered[index][key] = copy
            # The copy on another device is a task's own, if it is the only task there.
            if is_shared and (device == source or device in crowded):
                self._shared[index].append(key)

    def _fans_out(self, tensor: Tensor, devices: list[torch.device]) -> bool:
        """Tell whether the users of a tensor have to send its gradient through one node."""
        if self._plan.has_lanes and tensor.is_leaf:
            return True  # Used directly on a side stream, its gradient would be tied to that one.
        crosses = devices.count(tensor.device) < len(devices)
        # Between threads, gradients would add up in any order.
        return len(devices) > 1 and (crosses or self._is_threaded or _is_cast_once(tensor))

    def delivered(self, index: int) -> list[Tensor]:
        return list(self._delivered[index].values())

    def take(self, index: int) -> dict[int, Tensor]:
        """Return a task's tensors. Its own copies are made now, and so on its own stream."""
        task, tensors, shared = self._plan.tasks[index], self._delivered[index], self._shared[index]
        self._delivered[index] = {}
        if shared and (self._always_copies or not task.may_share()):
            with unsigned():
                for key in shared:
                    tensors[key] = tensors[key].clone()
        return tensors


def _is_cast_once(tensor: Tensor) -> bool:
    """Tell whether autocast would keep one cast for all tasks, and add their gradients in it."""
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
