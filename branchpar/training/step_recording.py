"""A whole step as one graph: forward, backward and the optimizers' updates."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import trees
from ..each import Call
from ..optim.update import Update, fits, parameters_of, why_eager
from ..replay.graph import Graph, Workspace, copy_into, stand_ins
from ..replay.replayer import Outdated, with_tensors
from ..trace import Obstacle, Trace, Unreplayable
from .gradients import Gradients, forget_streams, set_gradients
from .step_observer import OptimizerStep, observe_step, optimizer_steps, with_gradients

_OTHER_STEPS = Obstacle(None, "its optimizers' steps change between calls", lasting=True)


class StepRecording:
    """An optimizer that cannot be recorded cuts the graph, and steps eagerly between the parts."""

    def __init__(
        self,
        step: Callable[..., Any],
        call: Call,
        tensors: list[Tensor],
        leaves: list[Tensor],
        optimizers: Sequence[Optimizer],
        expected: Trace,
    ) -> None:
        (device,) = expected.devices
        self.eager_optimizers: dict[str, str] = {}
        self._expected_steps = optimizer_steps(expected)
        self._updates = self._plan_updates(device)
        self._pauses: list[tuple[Optimizer, Gradients]] = []
        self._workspace = Workspace(device)
        self._graph = Graph(self._workspace, draws=expected.draws)

        before: Gradients = [(leaf, leaf.grad) for leaf in leaves]
        incoming = with_gradients(leaves)
        trained = [leaf for leaf in leaves if leaf.requires_grad and expected.ran_backward]
        forget_streams(trained)
        try:
            with self._graph.capture():
                self._inputs = stand_ins(tensors)
                result, self.trace = observe_step(
                    step,
                    with_tensors(call, tensors, self._inputs),
                    self._inputs + [gradient for _, gradient in incoming],
                    optimizers,
                    self._capture_update,
                )
            after = [leaf.grad for leaf in leaves]
        finally:
            set_gradients(before)  # Nothing has run yet.
            forget_streams(trained)
        self.trace.confirm(expected)
        if self._expected_steps:
            raise Unreplayable(_OTHER_STEPS)

        count, used = len(tensors), self.trace.used_inputs
        self._incoming = [pair for i, pair in enumerate(incoming, count) if i in used]
        touched = {id(leaf) for leaf, _ in self._incoming}
        touched |= {id(leaf) for _, gradients in self._pauses for leaf, _ in gradients}
        self._outgoing: Gradients = [
            (leaf, new)
            for (leaf, old), new in zip(before, after, strict=True)
            if new is not old or id(leaf) in touched
        ]
        self._written_inputs = [index for index in self.trace.written_inputs if index < count]
        self._written = list(self.trace.written.values())
        self._written += [t for update in self._updates.values() for t in update.written]
        results = trees.tensors_in(result)
        self._outputs = [tensor.detach() for tensor in results]
        self._result = with_tensors(result, results, self._outputs)
        self.is_ready()

    def _plan_updates(self, device: torch.device) -> dict[Optimizer, Update]:
        updates, counts = {}, Counter(step.optimizer for step in self._expected_steps)
        for optimizer, stepped in self._expected_steps:
            reason = why_eager(optimizer)
            if reason is None and counts[optimizer] > 1:
                reason = "it steps more than once"
            if reason is None and not fits(optimizer, stepped, device):
                reason = "its tensors are not all float32 or float64"
            if reason is None:
                updates[optimizer] = Update(optimizer, stepped)
            else:
                self.eager_optimizers[type(optimizer).__name__] = reason
        return updates

    def _capture_update(self, step: OptimizerStep) -> None:
        if not self._expected_steps or self._expected_steps.pop(0) != step:
            raise Unreplayable(_OTHER_STEPS)
        if step.optimizer in self._updates:
            self._updates[step.optimizer].apply()
        else:
            self._pauses.append(
                (step.optimizer, [(p, p.grad) for p in parameters_of(step.optimizer)])
            )
            self._graph.cut()

    def is_ready(self) -> bool:
        if not all(update.is_current() for update in self._updates.values()):
            raise Outdated
        return True

    def recheck(self) -> None:
        """An observed step includes its backward, so nothing is left to check."""

    def __call__(self, tensors: list[Tensor]) -> Any:
        with self._workspace.turn(), torch.no_grad():
            copy_into(self._inputs, tensors)
            for leaf, gradient in self._incoming:
                if leaf.grad is not gradient and leaf.grad is not None:
                    gradient.copy_(leaf.grad)
            for update in self._updates.values():
                update.prepare()
            segments = iter(self._graph.segments)
            next(segments).replay()
            for (optimizer, gradients), segment in zip(self._pauses, segments, strict=True):
                set_gradients(gradients)
                optimizer.step()
                segment.replay()
            outputs = [output.clone() for output in self._outputs]
            for index in self._written_inputs:
                tensors[index].copy_(self._inputs[index])
        set_gradients(self._outgoing)
        if self._written:
            torch.autograd.graph.increment_version(self._written)
        return with_tensors(self._result, self._outputs, outputs)
