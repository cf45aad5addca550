"""``CapturedStep``: a whole training or inference step, replayed as one CUDA graph."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import fallback, trees
from ..each import Call
from ..optim.update import form_of, why_eager
from ..placement import visible_accelerators
from ..replay import keys
from ..replay.graph import can_capture
from ..replay.guards import Snapshot
from ..replay.replayer import Replayer
from ..summary import Summary, plural
from ..trace import Obstacle, Trace, Unreplayable
from .discovery import modules_named_by, noting_use
from .gradients import guard_leaves
from .step_observer import observe_step, with_gradients
from .step_recording import StepRecording

_NO_GPU_WORK = Obstacle(None, "it does no work on a GPU")


class CapturedStep:
    """Replays a whole step as one CUDA graph, with the branches inside it on forked streams.

    >>> import torch
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> def train(x, y):
    ...     optimizer.zero_grad()
    ...     loss = torch.nn.functional.mse_loss(model(x), y)
    ...     loss.backward()
    ...     optimizer.step()
    ...     return loss
    >>> step = CapturedStep(train, [optimizer])
    >>> step(torch.randn(8, 4), torch.randn(8, 1)).shape
    torch.Size([])

    It makes the ``static`` promise: for the same shapes, the step does the same tensor work on
    every call. Only that work is replayed, so schedulers and logging stay outside. It may
    overwrite ``.grad``; what it returns is the caller's. A step that cannot be replayed runs
    eagerly, with one warning. Without a GPU, it simply calls ``step``.

    Args:
        step: A function of tensors and constants, in any containers.
        optimizers: The optimizer or optimizers that it steps.
    """

    def __init__(
        self, step: Callable[..., Any], optimizers: Optimizer | Iterable[Optimizer] = ()
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not {type(step).__name__}.")
        given: Any = optimizers.values() if isinstance(optimizers, Mapping) else optimizers
        self.step = step
        self.optimizers = tuple(given) if isinstance(given, Iterable) else (given,)
        for optimizer in self.optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"optimizers holds a {type(optimizer).__name__}, which is no optimizer.\n"
                    "Pass the optimizers that the step uses, and step schedulers outside it."
                )
        self.reset()

    def reset(self) -> None:
        """Free the recordings, and warm up again on the next call."""
        self._replayer = _StepReplayer(self.step, self.optimizers)
        self._has_gpu: bool | None = None
        self._lock = threading.RLock()
        self._warned = {_NO_GPU_WORK.reason}  # That is no cause for a warning.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_gpu is None:
            self._has_gpu = any(map(can_capture, visible_accelerators()))
        if not self._has_gpu or keys.must_run_eagerly():
            return self.step(*args, **kwargs)
        with self._lock:
            result = self._replayer(*args, **kwargs)
            for obstacle in self._replayer.obstacles[:1]:
                if obstacle.reason not in self._warned:
                    self._warned.add(obstacle.reason)
                    fallback.warn(f"CapturedStep({self._name}) runs eagerly: {_explain(obstacle)}.")
        return result

    @property
    def _name(self) -> str:
        step = self.step.func if isinstance(self.step, partial) else self.step
        return getattr(step, "__name__", type(step).__name__)

    def _modules_used(self) -> list[nn.Module]:
        return list(self._replayer.modules.values())

    def _summary(self) -> Summary:
        replayer, notes = self._replayer, []
        if not any(map(can_capture, visible_accelerators())):
            headline = "eager"
            notes.append("There is no GPU to replay on.")
        elif replayer.obstacles:
            headline = "eager"
            notes.append(f"It cannot be replayed: {_explain(replayer.obstacles[0])}.")
        elif replayer.unsettled:
            headline = "eager"
            notes.append("Its shapes or settings change too often for a recording to pay off.")
        elif replayer.recordings:
            headline = f"replay, {plural(replayer.recordings, 'recording')}"
            notes += [
                f"{name} steps eagerly, between two graphs: {reason}."
                for name, reason in replayer.eager_optimizers.items()
            ]
        else:
            headline = "warming up"
            notes.append("It records a call once it has seen its like a few times.")
        return Summary(f"CapturedStep({self._name})", headline, notes=tuple(notes))

    def __repr__(self) -> str:
        summary = self._summary()
        return " ".join([f"<{summary.name}: {summary.headline}.", *summary.notes]) + ">"

    def __getstate__(self) -> dict[str, Any]:
        return {"step": self.step, "optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.reset()


def _explain(obstacle: Obstacle) -> str:
    if obstacle.branch is None:
        return obstacle.reason
    return f"in branch {obstacle.branch!r}, {obstacle.reason}"


def _modules_among(call: Call) -> list[Any]:
    return [leaf for leaf in trees.leaves(call) if isinstance(leaf, nn.Module)]


class _StepReplayer(Replayer):
    """Learns during the warm-up what the step uses, and guards all of it."""

    def __init__(self, step: Callable[..., Any], optimizers: Iterable[Optimizer]) -> None:
        super().__init__(step)
        self.modules: dict[int, nn.Module] = {}
        self.eager_optimizers: dict[str, str] = {}
        self._optimizers = list(dict.fromkeys(optimizers))
        self._loose: dict[int, Tensor] = {}  # Trained tensors outside any module.
        self._leaves: list[Tensor] = []
        self._learn(modules_named_by(step))

    def _learn(self, used: Iterable[Any]) -> None:
        """Guard these too. A module is kept only if no known one contains it."""
        known = {id(part) for module in self.modules.values() for part in module.modules()}
        known.update(map(id, (*self._optimizers, *self._leaves)))
        for item in used:
            if id(item) in known:
                continue
            known.add(id(item))
            self.forget_snapshots()
            if isinstance(item, nn.Module):
                parts = {id(part) for part in item.modules()}
                self.modules = {k: m for k, m in self.modules.items() if k not in parts}
                self.modules[id(item)] = item
                known |= parts
            elif isinstance(item, Optimizer):
                self._optimizers.append(item)
            else:
                self._loose[id(item)] = item

    def take_snapshot(self) -> Snapshot:
        self._learn(modules_named_by(self.function))
        snapshot = Snapshot((None, module) for module in self.modules.values())
        for tensor in self._loose.values():
            snapshot.watch_tensor(tensor)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                snapshot.watch_table(group["params"])
        self._leaves = guard_leaves(snapshot)
        for optimizer in self._optimizers:
            snapshot.watch_value(partial(form_of, optimizer))
            if why_eager(optimizer) is None:
                for table in (optimizer.state, *optimizer.state.values()):
                    snapshot.watch_table(table)
        return snapshot

    def describe_call(self, call: Call) -> tuple[Hashable, list[Tensor]]:
        key, tensors = keys.describe_call(call, by_identity=(nn.Module, Optimizer))
        if any(t.requires_grad and (t.is_leaf or torch.is_grad_enabled()) for t in tensors):
            raise Unreplayable(Obstacle(None, "an argument needs a gradient"))
        return key, tensors

    def other_state(self) -> Hashable:
        # Backward adds to a gradient that is there, and creates one that is not.
        return tuple([leaf.grad is None for leaf in self._leaves])

    def run_with_new_state(self, call: Call) -> Any:
        used = _modules_among(call)
        with noting_use(used):
            result = self.function(*call[0], **call[1])
        self._learn(used)
        return result

    def observe(self, call: Call, inputs: list[Tensor]) -> tuple[Any, Trace]:
        used = _modules_among(call)
        gradients = [gradient for _, gradient in with_gradients(self._leaves)]
        with noting_use(used):
            result, trace = observe_step(self.function, call, inputs + gradients, self._optimizers)
        self._learn([*used, *(tensor for tensor in trace.trainable.values() if tensor.is_leaf)])
        if not any(map(can_capture, trace.devices)):
            trace.obstacles = [_NO_GPU_WORK]
        elif len(trace.devices) > 1:
            names = " and ".join(sorted(map(str, trace.devices)))
            trace.obstacles = [Obstacle(None, f"it spans {names}")]
        return result, trace

    def record(
        self, call: Call, inputs: list[Tensor], snapshot: Snapshot, trace: Trace
    ) -> StepRecording:
        recording = StepRecording(
            self.function, call, inputs, self._leaves, self._optimizers, trace
        )
        self.eager_optimizers = recording.eager_optimizers
        return recording
