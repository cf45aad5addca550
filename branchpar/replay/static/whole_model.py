"""Replay a whole model's forward, for ``parallelize(static=True)``."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ...core import fallback, trees
from ...core.placement import location_of, weights_of
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ..guards import keys
from ..step.captured_step import CapturedStep
from .recording import ModuleReplayer

_SPANNED = "devices; put a training step in a CapturedStep"


class ModelReplay:
    """Calls a model's forward, from a recording where it can.

    On one GPU, that is a recording with a backward. Over several it is a whole step's, which has
    none, and so serves only calls without gradients.
    """

    def __init__(self, model: nn.Module, forward: Callable[..., Any]) -> None:
        self._model, self._forward, self._name = model, forward, type(model).__name__
        devices = {weight.device for weight in weights_of(model)}
        self._spans = len(devices) > 1 and any(map(can_capture, devices))
        is_on_gpus = self._spans and all(map(can_capture, devices))
        self._step = CapturedStep(forward) if is_on_gpus else None
        self._replayer: ModuleReplayer | None = None
        self._reason: FallbackReason | None = None  # Why the latest call was not replayed.
        self._is_closed = False
        self._lock, self._warn = threading.RLock(), fallback.WarnOnce()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if keys.must_run_eagerly():
            return self._forward(*args, **kwargs)
        if self._spans:
            step = None if torch.is_grad_enabled() else self._step
            self._note(None if step else Cause.SPANS(_SPANNED))
            return (step or self._forward)(*args, **kwargs)
        if self._replayer is None:
            device = location_of(weights_of(self._model) or trees.tensors_in((args, kwargs)))
            if device is None or not can_capture(device):
                return self._forward(*args, **kwargs)
            self._replayer = ModuleReplayer(self._forward, {self._name: self._model}, device)
            self._replayer.cache.is_closed = self._is_closed
        with self._lock:  # A recording serves one thread at a time.
            result = self._replayer(*args, **kwargs)
            self._note(next(iter(self._replayer.fallback_reasons), None))
        return result

    def stop_recording(self) -> None:
        self._is_closed = True
        if self._replayer is not None:
            self._replayer.cache.is_closed = True
        if self._step is not None:
            self._step.stop_recording()

    def _note(self, reason: FallbackReason | None) -> None:
        self._reason = reason
        if reason is not None:
            self._warn(f"parallelize: {self._name} is not replayed: {reason}.")

    def state(self) -> tuple[str, Sequence[str]]:
        """Return how the latest call ran, and notes on that, for reports."""
        if self._step is not None and self._reason is None:
            inventory = self._step.__branchpar_inventory__()
            return "replay" if inventory.is_replaying else "eager", inventory.summaries[0].notes
        replayer = self._replayer
        runs_as, reason = replayer.state() if replayer else ("eager", self._reason)
        if replayer and replayer.replaying and replayer.workspace:
            return runs_as, replayer.workspace.stream_use.notes()
        return runs_as, [f"It is not replayed: {reason}."] if reason else []
