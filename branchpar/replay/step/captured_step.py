"""``CapturedStep``: a whole training or inference step, replayed as one CUDA graph."""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ...core import fallback
from ...core.pickles import public
from ...core.placement import visible_accelerators
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ...core.summary import Inventory, Summary, in_one_line, plural
from ..guards import keys
from .replayer import StepReplayer

_QUIET = Cause.NO_GPU_WORK, Cause.BUSY_REDUCER  # These are no cause for a warning.


@public
class CapturedStep:
    """Replays a whole step as one CUDA graph, on one GPU or over several.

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

    Only tensor work is replayed. A change to Python state that the step reads takes effect at once.
    A step that writes such state, as a scheduler or a meter does, runs eagerly, with one warning.
    No later call overwrites the tensors that it returns. Without a GPU, it just calls ``step``.

    Args:
        step: A function of tensors and constants, in any containers.
        optimizers: The optimizer or optimizers that it steps.
    """

    def __init__(
        self, step: Callable[..., Any], optimizers: Optimizer | Iterable[Optimizer] = ()
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not {type(step).__name__}.")
        listed: Any = optimizers.values() if isinstance(optimizers, Mapping) else optimizers
        self.step = step
        self.optimizers = tuple(listed) if isinstance(listed, Iterable) else (listed,)
        for optimizer in self.optimizers:
            if not isinstance(optimizer, Optimizer):
                raise TypeError(
                    f"optimizers holds a {type(optimizer).__name__}, which is no optimizer.\n"
                    "Pass the optimizers that the step uses, and step schedulers outside it."
                )
        self.reset()

    def reset(self) -> None:
        """Free the recordings, and warm up again on the next call."""
        self._replayer = StepReplayer(self.step, self.optimizers)
        self._has_gpu: bool | None = None
        self._lock = threading.RLock()
        self._warn = fallback.WarnOnce()

    def stop_recording(self) -> None:
        """Keep the recordings, and until ``reset`` run all other kinds of call eagerly."""
        self._replayer.cache.is_closed = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.step(*args, **kwargs)
        if self._has_gpu is None:
            self._has_gpu = any(map(can_capture, visible_accelerators()))
        if not self._has_gpu or keys.must_run_eagerly():
            return self.step(*args, **kwargs)
        with self._lock:
            result = self._replayer(*args, **kwargs)
            for reason in self._replayer.fallback_reasons[:1]:
                if reason.cause not in _QUIET:
                    message = f"CapturedStep({self._name}) runs eagerly: {_explain(reason)}."
                    self._warn(message, str(reason))
        return result

    @property
    def _name(self) -> str:
        step = self.step.func if isinstance(self.step, partial) else self.step
        return getattr(step, "__name__", type(step).__name__)

    def _users_state(self) -> tuple[Any, ...]:
        return (self.step,)

    def __branchpar_inventory__(self) -> Inventory:
        modules = list(self._replayer.modules.values())
        return Inventory([self._summary()], modules=modules, is_replaying=self._replayer.replaying)

    def _summary(self) -> Summary:
        replayer, notes = self._replayer, []
        reason = replayer.state()[1]
        if not any(map(can_capture, visible_accelerators())):
            headline = "eager"
            notes.append("There is no GPU to replay on.")
        elif reason is not None and reason.cause is not Cause.UNSETTLED:
            headline = "eager"
            notes.append(f"It cannot be replayed: {_explain(reason)}.")
        elif reason is not None:
            headline = "eager"
            notes.append("Its shapes or settings change too often for a recording to pay off.")
        elif replayer.recordings:
            headline = f"replay, {plural(replayer.recordings, 'recording')}"
            for devices, workspace in replayer.workspaces.items():
                if len(devices) > 1:
                    notes.append(f"It is one CUDA graph over {len(devices)} devices.")
                notes += workspace.stream_use.notes()
            notes += [
                f"{name} steps eagerly, between two graphs: {reason}."
                for name, reason in replayer.eager_optimizers.items()
            ]
        else:
            headline = "warming up"
            notes.append("It records a call once it has seen its like a few times.")
        return Summary(f"CapturedStep({self._name})", headline, notes=tuple(notes))

    def __repr__(self) -> str:
        return in_one_line(self._summary())

    def __getstate__(self) -> dict[str, Any]:
        return {"step": self.step, "optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.reset()


def _explain(reason: FallbackReason) -> str:
    return str(reason) if reason.branch is None else f"in branch {reason.branch!r}, {reason}"
