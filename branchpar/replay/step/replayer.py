"""Replay a whole step: find the modules and optimizers that it uses, guard them, and capture."""

import gc
import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ...core import internals, trees
from ...core.dispatch.compiled import following_compiled_code
from ...core.each import Call
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime.streams import can_capture
from ...core.state.named import named_by
from ..graphs.trial import why_not_across
from ..graphs.workspace import Workspaces
from ..guards import keys
from ..guards.guards import Guards
from ..optim.update import form_of, why_eager
from ..paths import Replayable
from ..replayer import Replayer
from ..trace.signature import Trace
from .data_parallel import UNGUARDED, Replicas, ReplicaWatch
from .discovery import StepUse
from .gradients import guard_leaves
from .homes import GradientWatch
from .observer import observe_step, with_gradients
from .recording import RecordedStep

_SCALER = "a GradScaler, whose step and update() belong inside together,"
_GUARDED = nn.Module, Optimizer, GradScaler


def _modules_among(call: Call) -> list[Any]:
    return [leaf for leaf in trees.leaves(call) if isinstance(leaf, nn.Module | GradScaler)]


def _devices_of(trace: Trace) -> tuple[torch.device, ...]:
    """Return a step's GPUs, the current one first, since that stays current in a capture."""
    current = torch.accelerator.current_device_index()
    return tuple(sorted(trace.devices, key=lambda device: (device.index != current, device.index)))


class StepReplayer(Replayer):
    """Replays a whole step. It learns during the warm-up what the step uses, and guards that."""

    def __init__(
        self, step: Callable[..., Any], used: Iterable[Any], workspaces: Workspaces | None = None
    ) -> None:
        """Take the step, and the optimizers, modules and scalers that it is known to use."""
        super().__init__(step)
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self.eager_optimizers: dict[str, FallbackReason] = {}
        self.workspaces = Workspaces() if workspaces is None else workspaces
        self._optimizers: list[Optimizer] = []
        self._scalers: list[GradScaler] = []
        self._replicas = Replicas()
        self._loose: dict[int, Tensor] = {}  # Trained tensors outside any module.
        self._leaves: list[Tensor] = []
        self._gradients = GradientWatch(self._leaves)
        # The ids of the leaves whose gradients every watched call has cleared before any use.
        self._cleared: set[int] | None = None
        self._ignored = 0  # The same, as a mask over the watch's pattern.
        self._largest = 0  # The highest count of leaves and optimizer states so far.
        self._placed: list[Any] = []  # The modules that give each device's generator its own seed.
        self._may_have_lost_module = False
        self._learn([*used, *named_by(step, (nn.Module, GradScaler))])

    def _learn(self, used: Iterable[Any]) -> None:
        """Add modules, optimizers, scalers or tensors to guard. Known submodules are skipped."""
        known = {id(part) for module in self.modules.values() for part in module.modules()}
        known.update(map(id, (*self._optimizers, *self._scalers, *self._leaves)))
        for item in used:
            if id(item) in known:
                continue
            known.add(id(item))
            self._may_have_lost_module |= isinstance(item, nn.Module) and bool(
                self.guards_cache.kept
            )
            self.forget_guards()  # That also frees a module which this one has replaced.
            self._placed = []
            if isinstance(item, nn.Module):
                parts = {id(part) for part in item.modules()}
                for key in parts:
                    self.modules.pop(key, None)
                self.modules[id(item)] = item
                known |= parts
            elif isinstance(item, Optimizer):
                self._optimizers.append(item)
            elif isinstance(item, GradScaler):
                self._scalers.append(item)
            else:
                self._loose[id(item)] = item

    def _learn_from(self, trace: Trace, use: StepUse, arguments: int = 0) -> None:
        trained = [tensor for tensor in trace.trainable.values() if tensor.is_leaf]
        self._learn([*use.objects, *trained, *trace.scalers])
        if use.cleared or use.has_looked:
            known = self._cleared
            self._cleared = set(use.cleared) if known is None else known & use.cleared.keys()
            self._mask_cleared()
            # A trace knows a gradient by its place among the inputs, after the arguments.
            is_placed = known is not None or max(trace.used_inputs, default=-1) >= arguments
            if self._cleared != (known or set()) and is_placed:
                self.forget_guards()

    def _mask_cleared(self) -> None:
        self._ignored = int.from_bytes(id(leaf) in (self._cleared or ()) for leaf in self._leaves)

    def _incoming(self) -> list[Tensor]:
        """Return the leaves whose existing gradients a step may use, as it does not clear them."""
        return [leaf for leaf in self._leaves if id(leaf) not in (self._cleared or ())]

    def build_guards(self) -> Guards:
        self._learn(named_by(self.function))
        self.eager_optimizers, self._replicas.modules = {}, []
        if self._may_have_lost_module:  # If it is part of a cycle, new guards would keep it alive.
            gc.collect()
            self._may_have_lost_module = False
        roots = [(None, root) for root in (*self.modules.values(), self.function)]
        guards = Guards(roots, self.guards_cache.reads, UNGUARDED)
        self._replicas.find_among(guards.modules)
        for tensor in self._loose.values():
            guards.watch_tensor(tensor)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                guards.watch_entries(group["params"])
                for parameter in group["params"]:
                    guards.watch_tensor(parameter)
        self._placed = [m for m in guards.modules if hasattr(type(m), "_separate_generators")]
        self._leaves = guard_leaves(guards)
        if list(map(id, self._leaves)) != list(map(id, self._gradients.leaves)):
            self._gradients.leaves = self._leaves
        self._mask_cleared()
        for optimizer in self._optimizers:
            guards.watch_value(partial(form_of, optimizer))
            if why_eager(optimizer) is None:
                guards.watch_state(optimizer)
        # Each new head of a model restarts the warm-up, which must not use up the budget.
        size = len(self._leaves) + sum(len(optimizer.state) for optimizer in self._optimizers)
        if size > self._largest:
            self._largest = size
            self.cache.earn(math.inf)
        for scaler in self._scalers:
            guards.watch_value(partial(internals.scaler_settings, scaler), _SCALER)
        return guards

    def describe_call(self, call: Call) -> tuple[Hashable, list[Tensor]]:
        key, tensors = keys.describe_call(call, by_identity=_GUARDED)
        if any(t.requires_grad and (t.is_leaf or torch.is_grad_enabled()) for t in tensors):
            raise Unreplayable(Cause.ARGUMENT_NEEDS_GRADIENT())
        return key, tensors

    def find_guards(self) -> Guards | None:
        guards = super().find_guards()
        for module in self._placed:  # A capture cannot reseed, and a replay runs none of its code.
            module._separate_generators()
        return guards

    def other_state(self) -> Hashable:
        # Backward adds to a gradient that is there, and creates one that is not.
        pattern = int.from_bytes(self._gradients.read()[0]) & ~self._ignored
        return (pattern, self._replicas.state()) if self._replicas.modules else pattern

    def run(self, call: Call) -> Any:
        try:
            return super().run(call)
        finally:
            self._replicas.done.clear()

    def run_plainly(self, call: Call) -> Any:
        with ReplicaWatch(self._replicas).active() if self._replicas.done else nullcontext():
            return super().run_plainly(call)

    def run_with_new_state(self, call: Call) -> Any:
        use = StepUse(_modules_among(call))
        # Autograd's own thread would keep a second workspace of cuBLAS, for this call alone.
        with (
            use.watching(),
            following_compiled_code(),
            torch.autograd.set_multithreading_enabled(False),
        ):
            result = self._run_unrecorded(call)
        self._learn_from(Trace(), use)
        return result

    def trace(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        use = StepUse(_modules_among(call))
        gradients = [gradient for _, gradient in with_gradients(self._incoming())]
        known = self._optimizers, ReplicaWatch(self._replicas), use
        result, trace = observe_step(self.function, call, inputs + gradients, *known)
        self._learn_from(trace, use, len(inputs))
        if not any(map(can_capture, trace.devices)):
            trace.fallback_reasons = [Cause.NO_GPU_WORK()]
        return result, trace

    def capture(self, call: Call, inputs: list[Tensor], guards: Guards, trace: Trace) -> Replayable:
        if reason := why_not_across(devices := _devices_of(trace)):
            raise Unreplayable(reason)
        workspace = self.workspaces[devices]
        at_rest = [scaler for scaler in self._scalers if not internals.is_scaler_mid_step(scaler)]
        use = StepUse([])
        workspace.measure_work(trace)
        workspace.serves_many_shapes |= self.cache.has_varied_shapes
        known = self._gradients, self._optimizers, self._replicas, use, self._incoming()
        try:
            recording = RecordedStep(self.function, call, inputs, *known, trace, workspace)
        except Unreplayable:
            for scaler in at_rest:  # The step is about to begin again.
                internals.forget_scaler_step(scaler)
            raise
        self._learn_from(recording.trace, use, len(inputs))  # It may have taken a path that is new.
        self.eager_optimizers |= recording.eager_optimizers
        return recording
