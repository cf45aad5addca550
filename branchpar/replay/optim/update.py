"""Capture a step of SGD, Adam or AdamW in a CUDA graph, leaving its settings as they are."""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...core import internals
from ...core.dispatch.memory import is_dense, lie_alike
from ...core.placement import is_accelerator, is_plain
from ...core.reasons import Cause, FallbackReason
from .arithmetic import ON_LISTS
from .kernel import UpdateKernel, kernel_for
from .rules import RULES, Form, Rule

# In half precision, a setting such as 0.999 would round to 1.
_DTYPES = (torch.float32, torch.float64)
_Place = tuple[torch.device, torch.dtype]  # The settings of each are one tensor.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def why_eager(optimizer: Optimizer) -> FallbackReason | None:
    """Say why the optimizer's own ``step`` has to run, or return None if an ``Update`` will do."""
    if type(optimizer) not in RULES:
        return Cause.OTHER_OPTIMIZER()
    step = vars(optimizer).get("step")
    is_schedulers = getattr(step, "__wrapped__", None) is type(optimizer).step
    if step is not None and not (is_schedulers and hasattr(step, "_wrapped_by_lr_sched")):
        return Cause.STEP_REPLACED()
    if any(internals.optimizer_hooks(optimizer)) or internals.has_global_optimizer_hooks():
        return Cause.HAS_HOOK("it")
    for group in optimizer.param_groups:
        settings = (group["lr"], group["weight_decay"], *group.get("betas", ()))
        if any(isinstance(value, Tensor) and is_accelerator(value.device) for value in settings):
            return Cause.SETTING_ON_GPU()
        if group["differentiable"]:
            return Cause.DIFFERENTIABLE()
    return None


def form_of(optimizer: Optimizer) -> Hashable:
    """Return a key for all that an optimizer's recorded step depends on, other than tensors."""
    tables = id(optimizer.state), *(id(group["params"]) for group in optimizer.param_groups)
    if why_eager(optimizer):
        return tables
    return tables, *map(Form.of, optimizer.param_groups)


def lacks_state(optimizer: Optimizer, stepped: Collection[int]) -> bool:
    """Tell whether the optimizer's own step has yet to create state for these parameters."""
    for group in optimizer.param_groups:
        names = set(RULES[type(optimizer)].state_names(Form.of(group)))
        for parameter in group["params"]:
            if id(parameter) in stepped and not names <= optimizer.state.get(parameter, {}).keys():
                return True
    return False


def fits(optimizer: Optimizer, stepped: Collection[int], devices: Collection[Any]) -> bool:
    """Tell whether the stepped parameters and their state have supported dtypes and devices."""
    for group in optimizer.param_groups:
        names = RULES[type(optimizer)].state_names(Form.of(group))
        for parameter in group["params"]:
            if id(parameter) in stepped:
                state, device = optimizer.state.get(parameter, {}), parameter.device
                if device not in devices:
                    return False
                for tensor in (parameter, *map(state.get, names)):
                    if tensor is None or not is_plain(tensor) or tensor.device != device:
                        return False
                    if tensor.dtype not in _DTYPES or tensor.dtype != parameter.dtype:
                        return False
    return True


def sharing_tensors(optimizers: Iterable[Optimizer]) -> set[Optimizer]:
    """Return the optimizers that list a parameter twice, or that share a state tensor.

    ``second.load_state_dict(first.state_dict())`` leaves both with the same tensors, and each step
    then sees the other's count. An ``Update`` reads the counts before any step, and so cannot.
    """
    states = {optimizer: _state_tensors(optimizer) for optimizer in optimizers}
    uses = Counter(_start_of(tensor) for tensors in states.values() for tensor in tensors)
    return {
        optimizer
        for optimizer, tensors in states.items()
        if any(uses[_start_of(tensor)] > 1 for tensor in tensors)
        or len(set(map(_start_of, listed := parameters_of(optimizer)))) < len(listed)
    }


def _state_tensors(optimizer: Optimizer) -> list[Tensor]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [value for state in states for value in state.values() if isinstance(value, Tensor)]


def _start_of(tensor: Tensor) -> Hashable:
    """Return a key that a tensor shares with its aliases, but not with other parts of a buffer."""
    return (tensor.device, tensor.data_ptr()) if is_plain(tensor) and tensor.numel() else id(tensor)


# By a bucket's first counter, its counts. The recordings of all shapes share them.
_device_counts = WeakIdKeyDictionary()


class _StepCounts:
    """Tracks Adam's step counts for some parameters, so that the host knows them without a wait."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.on_device = [tensor for tensor in tensors if is_accelerator(tensor.device)]
        self._on_host = [t.numpy() for t in tensors if not is_accelerator(t.device)]
        self._ids = list(map(id, self.on_device))

    def _stamp(self) -> tuple[list[int], list[int]]:
        return self._ids, list(map(internals.version, self.on_device))

    def read(self) -> set[float]:
        known: set[float] = set()
        if self.on_device:
            stamp, known = _device_counts.get(self.on_device[0], (None, known))
            if stamp != self._stamp():  # An eager step ran.
                known = set(torch.stack(self.on_device).tolist())
                _device_counts[self.on_device[0]] = self._stamp(), known
        return known | set(map(np.ndarray.item, self._on_host))

    def forget(self) -> None:
        """Drop the known counts during a step. If it is interrupted, the graph may have counted."""
        if self.on_device:
            _device_counts.pop(self.on_device[0], None)

    def advance_to(self, count: float) -> None:
        deque(map(np.ndarray.fill, self._on_host, repeat(count)), 0)
        if self.on_device:  # The graph adds to these.
            torch.autograd.graph.increment_version(self.on_device)
            _device_counts[self.on_device[0]] = self._stamp(), {count}


@dataclass
class _Bucket:
    """Parameters of one group, device, dtype and step count, which share all their settings.

    Attributes:
        counts: The step counts, if the kernel reads them itself. They may then differ.
        mirror: Otherwise the kernel's copy of their one value, so that a step sends nothing.
        mirrored: The value that ``mirror`` is known to hold.
    """

    group: int
    parameters: list[Tensor]
    kernel: UpdateKernel | None
    counters: _StepCounts
    counts: list[Tensor]
    mirror: Tensor | None = None
    mirrored: float | None = None
    settings: dict[str, Tensor] = field(default_factory=dict)


class Update:
    """Stands in for ``optimizer.step`` in a CUDA graph, and reads its settings from the device.

    Call ``apply`` once, in the capture, and ``prepare`` and ``conclude`` around each replay.
    """

    def __init__(self, optimizer: Optimizer, stepped: Collection[int]) -> None:
        self._optimizer = optimizer
        self._rule: Rule = RULES[type(optimizer)]
        members: dict[tuple[int, _Place, UpdateKernel | None, float], list[Tensor]] = {}
        for index, group in enumerate(optimizer.param_groups):
            for parameter in group["params"]:
                if id(parameter) in stepped:
                    kernel = self._kernel_for(parameter, Form.of(group))
                    place = parameter.device, parameter.dtype
                    key = index, place, kernel, self._count_of(parameter, kernel)
                    members.setdefault(key, []).append(parameter)

        self._buckets: dict[_Place, list[_Bucket]] = {}
        for (index, place, kernel, count), parameters in members.items():
            counts = [state["step"] for state in map(self._state, parameters) if "step" in state]
            known, unknown = ([], counts) if count == math.inf else (counts, [])
            bucket = _Bucket(index, parameters, kernel, _StepCounts(known), unknown)
            if kernel and known:
                bucket.mirror = parameters[0].new_empty((), dtype=torch.float32)
            self._buckets.setdefault(place, []).append(bucket)
        self._settings: dict[_Place, Tensor] = {}
        self._sent: dict[_Place, list[list[float]]] = {}
        self.written: list[Tensor] = []
        for place, buckets in self._buckets.items():
            names = self._rule.SETTINGS
            self._settings[place] = buckets[0].parameters[0].new_empty(len(buckets), len(names))
            for bucket, row in zip(buckets, self._settings[place], strict=True):
                bucket.settings = dict(zip(names, row, strict=True))

    def _state(self, parameter: Tensor) -> dict[str, Any]:
        return self._optimizer.state.get(parameter, {})  # Indexing would add an entry.

    def _kernel_for(self, parameter: Tensor, form: Form) -> UpdateKernel | None:
        states = map(self._state(parameter).__getitem__, self._rule.state_names(form))
        is_flat = is_dense(parameter.shape, parameter.stride())
        if not is_flat or not all(lie_alike(parameter, state) for state in states):
            return None
        return kernel_for(self._rule, form, parameter.dtype, parameter.device)

    def _count_of(self, parameter: Tensor, kernel: UpdateKernel | None) -> float:
        """Return the step count, or infinity if the kernel can read it from the device."""
        count = self._state(parameter).get("step", 0)
        is_there = isinstance(count, Tensor) and count.device == parameter.device
        return math.inf if kernel and is_there and count.dtype is torch.float32 else float(count)

    def _all_buckets(self) -> list[_Bucket]:
        return list(chain(*self._buckets.values()))

    @torch.no_grad()
    def apply(self) -> None:
        for bucket in self._all_buckets():
            form = Form.of(self._optimizer.param_groups[bucket.group])
            parameters: list[Any] = bucket.parameters
            names = self._rule.state_names(form)
            state = {name: [self._state(p)[name] for p in parameters] for name in names}
            if counts := bucket.counts or bucket.counters.on_device:
                internals.foreach_add_(counts, 1)
            if bucket.kernel is None:
                gradients = [parameter.grad for parameter in parameters]
                self._rule.step(ON_LISTS, form, parameters, gradients, state, bucket.settings)
            else:
                gradients = list(map(_gradient_lying_alike, parameters))
                counts = bucket.counts
                if bucket.mirror is not None:
                    counts = [bucket.mirror.add_(1)] * len(parameters)
                bucket.kernel(parameters, gradients, state, bucket.settings, counts)
            self.written += bucket.parameters

    def touched(self) -> list[Tensor]:
        """Return the parameters that the update writes to, and their state tensors."""
        states = [self._state(parameter).values() for parameter in self.written]
        return self.written + [v for state in states for v in state if isinstance(v, Tensor)]

    def is_current(self) -> bool:
        """Tell whether each bucket's parameters still share a step count, despite other steps."""
        self._counts = [bucket.counters.read() for bucket in self._all_buckets()]
        return all(len(counts) <= 1 for counts in self._counts)

    def prepare(self) -> None:
        """Copy the settings to the device if they changed. Call ``is_current`` first."""
        groups, counts = self._optimizer.param_groups, iter(self._counts)
        for place, buckets in self._buckets.items():
            rows = []
            for bucket in buckets:
                bucket.counters.forget()
                taken = max(next(counts), default=0)
                mirrored, bucket.mirrored = bucket.mirrored, None
                if bucket.mirror is not None and mirrored != taken:
                    bucket.mirror.fill_(taken)
                count = math.inf if bucket.counts or bucket.mirror is not None else taken + 1
                rows.append(self._rule.settings(groups[bucket.group], count))
            if rows != self._sent.get(place):
                values = torch.tensor(rows, dtype=place[1], device="cpu")
                self._sent.pop(place, None)
                self._settings[place].copy_(values, non_blocking=True)
                self._sent[place] = rows

    def conclude(self) -> None:
        """After a replay, advance the step counts that the host keeps."""
        for bucket, counts in zip(self._all_buckets(), self._counts, strict=True):
            bucket.counters.advance_to(count := max(counts, default=0) + 1)
            bucket.mirrored = count


def _gradient_lying_alike(parameter: Any) -> Tensor:
    is_alike = parameter.grad.dtype == parameter.dtype and lie_alike(parameter, parameter.grad)
    return parameter.grad if is_alike else torch.empty_like(parameter).copy_(parameter.grad)
