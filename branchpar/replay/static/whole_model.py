"""Replay a whole model's forward, for ``parallelize(static=True)``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...branches.layout import BranchPlacement, Layout
from ...branches.options import Options
from ...branches.task_graph import Common, Shortcut, Sources, TaskGraph
from ...core import trees
from ...core.each import Call
from ...core.placement import location_of, weights_of
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.streams import can_capture
from ..guards import keys
from ..step.captured_step import CapturedStep
from .runner import StaticRunner
from .task_replayers import TaskFallbacks, TaskReplayers

_SPANNED = "devices; put a training step in a CapturedStep"


class _OneTask(TaskGraph):
    """States a model's call as a single task, which neither moves nor copies its arguments."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        super().__init__({type(model).__name__: model}, replace(options, home=None))
        self._model, self._forward, self._layout = model, forward, Layout((), (), "auto")

    def locate(self, calls: Sequence[Call]) -> tuple[Layout, Sources]:
        if not self._layout.accelerators:
            device = location_of(weights_of(self._model) or trees.tensors_in(calls))
            self._layout = Layout((BranchPlacement("", device, False, None),), ((0,),), "auto")
        return self._layout, ()

    def can_group(self, layout: Layout, calls: Sequence[Call], common: Common) -> bool:
        return True

    def shortcut(self, layout: Layout, home: Any, calls: list[Call]) -> Shortcut | None:
        return None

    def run(self, layout: Layout, home: Any, calls: list[Call], common: Common) -> Any:
        return self._forward(*calls[0][0], **calls[0][1])


class _ModelFallbacks(TaskFallbacks):
    """Words the warnings for a whole model, which cannot be split into smaller recordings."""

    splits = False

    def message(self, name: str | None, reason: FallbackReason) -> str:
        return f"parallelize: {self.noun} is not replayed: {reason}."


class ModelReplay:
    """Calls a model's forward, from a recording where it can.

    On one GPU, that is a recording with a backward. Over several it is a whole step's, which has
    none, and so serves only calls without gradients.
    """

    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        self._forward, self._fallbacks = forward, _ModelFallbacks(type(model).__name__)
        self._runner = StaticRunner(_OneTask(model, forward, options), self._fallbacks)
        devices = {weight.device for weight in weights_of(model)}
        self._spans = len(devices) > 1 and any(map(can_capture, devices))
        is_on_gpus = self._spans and all(map(can_capture, devices))
        self._step = CapturedStep(forward) if is_on_gpus else None
        self._latest_step: CapturedStep | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._spans:
            return self._call_across_devices(args, kwargs)
        runner = self._runner
        replayers = runner.takes_shortcuts and runner.latest and runner.latest.static
        # One task needs no placing, so any call may take the shortcut.
        if isinstance(replayers, TaskReplayers) and replayers.is_one_replay():
            return replayers.replay([(args, kwargs)], None)
        return runner(args, kwargs)

    def _call_across_devices(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if keys.must_run_eagerly():
            return self._forward(*args, **kwargs)
        step = self._latest_step = None if torch.is_grad_enabled() else self._step
        if step is None:
            self._fallbacks.warn(None, Cause.SPANS(_SPANNED))
        return (step or self._forward)(*args, **kwargs)

    def state(self) -> tuple[str, Sequence[str]]:
        """Return how the latest call ran, and notes on that, for reports."""
        if self._latest_step is not None:
            inventory = self._latest_step.__branchpar_inventory__()
            return "replay" if inventory.is_replaying else "eager", inventory.summaries[0].notes
        replayers = self._runner.latest.static if self._runner.latest else None
        if replayers is None:
            runs_as, reason = "eager", self._fallbacks.latest.get(None)
        else:
            runs_as, reason, _ = replayers.state_of(0)
        notes = [f"It is not replayed: {reason}."] if reason else []
        return runs_as, notes + (replayers.stream_use().notes() if replayers else [])
