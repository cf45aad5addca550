"""A whole step as CUDA graphs: forward, backward and the optimizers' updates."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...core import internals, trees
from ...core.each import Call
from ...core.placement import memory_of
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ..graphs.guarded import GuardedGraph
from ..graphs.workspace import Workspace
from ..optim.update import Update, fits, parameters_of, sharing_tensors, why_eager
from ..paths import Outdated
from ..results import Copier, Template, with_arguments, with_tensors, without_arguments
from ..trace.signature import Trace
from .gradients import (
    Gradients,
    GradientWatch,
    forget_streams,
    set_gradients,
    share_incoming,
    share_outgoing,
)
from .observer import OptimizerStep, StepCapture, observe_step, optimizer_steps, with_gradients


class StepRecording:
    """An optimizer that cannot be recorded cuts the graph, and steps eagerly between the parts."""

    def __init__(
        self,
        step: Callable[..., Any],
        call: Call,
        tensors: list[Tensor],
        gradients: GradientWatch,
        optimizers: Sequence[Optimizer],
        used: list[Any],
        expected: Trace,
        workspace: Workspace,
    ) -> None:
        self.eager_optimizers: dict[str, FallbackReason] = {}
        self._step_counts = Counter(own.optimizer for own in optimizer_steps(expected))
        # During the capture, each optimizer's step is replaced by ours.
        self._why_eager = {optimizer: why_eager(optimizer) for optimizer in optimizers}
        self._sharing = sharing_tensors(optimizers)
        self._updates: dict[Optimizer, Update] = {}
        self._stepped_eagerly: set[int] = set()
        self._graph = graph = GuardedGraph(workspace)

        self._watch = gradients
        self._leaves = leaves = gradients.leaves
        self._attached_at: object = None  # The watch's pattern when all gradients were ours.
        count, graded = len(tensors), [leaf for leaf, _ in with_gradients(leaves)]
        added_to = [leaf for i, leaf in enumerate(graded, count) if i in expected.written_inputs]
        share_incoming(graph.pool, added_to)
        self._read_later = {id(p) for i, p in enumerate(graded, count) if i in expected.used_inputs}
        self._before: Gradients = [(leaf, leaf.grad) for leaf in leaves]
        incoming = with_gradients(leaves)
        may_train = expected.ran_backward or bool(expected.reads)
        trained = [leaf for leaf in leaves if leaf.requires_grad and may_train]
        forget_streams(trained)
        try:
            with graph.capture():
                self._inputs = graph.stand_ins(tensors)
                captured = with_tensors(call, tensors, self._inputs)
                result, self.trace = observe_step(
                    step,
                    captured,
                    self._inputs + [gradient for _, gradient in incoming],
                    optimizers,
                    used,
                    StepCapture(graph, expected, self._scheduled_update),
                )
                self.trace.raise_if_refused()
                changed = [(leaf, old) for leaf, old in self._before if leaf.grad is not old]
                trees.Slots(captured).assign(self.trace.replaced)
                marked = without_arguments(result, captured)
                self._returns_arguments = marked is not result
                self._result = Template((marked, self.trace.replaced))
                self._result.hold(_detached(self._result.tensors, changed))
                share_outgoing(graph, changed)
        except BaseException as error:
            self._settle_after(error)
            raise
        finally:
            forget_streams(trained)

        before, self._before = self._before, []
        read = self.trace.used_inputs
        self._incoming = [pair for i, pair in enumerate(incoming, count) if i in read]
        touched = {id(leaf) for leaf, _ in (*self._incoming, *changed)} | self._stepped_eagerly
        self._outgoing: Gradients = [(leaf, leaf.grad) for leaf in leaves if id(leaf) in touched]
        set_gradients(before)  # The call has not ended yet.
        self._written_inputs = [index for index in self.trace.written_inputs if index < count]
        self._written = list(self.trace.written.values())
        self._written += [t for update in self._updates.values() for t in update.written]
        self._is_prepared = True  # The captured call may have changed the settings since.
        self.trace.replaced = {}
        self._copy_out = Copier(self._result.tensors)
        graph.host.note_use(self._result.tensors)

    def _settle_after(self, error: BaseException) -> None:
        """Leave gradients and step counts as the graph has left the memory."""
        if isinstance(error, Unreplayable) or not isinstance(error, Exception):
            set_gradients(self._before)
            return
        for update in self._updates.values():
            update.conclude()
        made = [(leaf, leaf.grad) for leaf, old in self._before if leaf.grad is not old]
        set_gradients([(leaf, own.clone()) for leaf, own in made if own is not None])

    def _scheduled_update(self, step: OptimizerStep) -> None:
        with self._graph.scheduling():  # It left with the observer, which is not to see this.
            self._capture_update(step)

    def _capture_update(self, step: OptimizerStep) -> None:
        graph, (optimizer, stepped) = self._graph, step
        if optimizer in self._updates:
            raise Unreplayable(Cause.OTHER_STEPS(lasting=True))
        parameters = parameters_of(optimizer)
        gradients = [own for p in parameters if (own := p.grad) is not None]
        if gradients and (scale := getattr(optimizer, "grad_scale", None)) is not None:
            graph.protect([old for _, old in self._before if old is not None])
            with torch.no_grad():
                for device in dict.fromkeys(gradient.device for gradient in gradients):
                    here = [gradient for gradient in gradients if gradient.device == device]
                    internals.foreach_div_(here, scale.to(device))

        reason = self._why_eager[optimizer]
        if reason is None and self._step_counts[optimizer] > 1:
            reason = Cause.STEPS_TWICE()
        if reason is None and optimizer in self._sharing:
            reason = Cause.SHARED_TENSOR()
        if reason is None and not fits(optimizer, stepped, graph.workspace.devices):
            reason = Cause.OTHER_DTYPES()
        if reason is None:
            update = self._updates[optimizer] = graph.outside(partial(_prepared, step))
            update.apply()
            graph.protect(update.touched())
            return
        name, own_ids = type(optimizer).__name__, set(map(id, parameters))
        self.eager_optimizers[name] = reason
        self._stepped_eagerly |= own_ids
        movable = own_ids - self._read_later  # The step may still need the others' old gradients.
        share_outgoing(graph, [pair for pair in self._before if id(pair[0]) in movable])
        action = partial(_step_eagerly, optimizer, [(p, p.grad) for p in parameters])
        graph.add_action(action, f"an eager step of {name}")

    def is_ready(self) -> bool:
        if not all(update.is_current() for update in self._updates.values()):
            raise Outdated
        return True

    def check_against(self, held: "StepRecording") -> None:
        """A step's trace includes its backward, so nothing is left to check."""

    def _are_attached(self) -> bool:
        """Tell whether the leaves have this recording's gradients, and will keep them."""
        watch = self._watch
        if watch.pattern is self._attached_at:
            return True
        if self._is_prepared or self.eager_optimizers or watch.leaves is not self._leaves:
            return False
        if all(leaf.grad is own for leaf, own in (*self._incoming, *self._outgoing)):
            self._attached_at = watch.pattern
        return watch.pattern is self._attached_at

    def __call__(self, call: Call, tensors: list[Tensor]) -> Any:
        are_attached = self._are_attached()
        with self._graph.workspace.turn(), torch.no_grad():
            for leaf, gradient in () if are_attached else self._incoming:
                if leaf.grad is not gradient and leaf.grad is not None:
                    gradient.copy_(leaf.grad)
            is_prepared, self._is_prepared = self._is_prepared, False
            for update in () if is_prepared else self._updates.values():
                update.prepare()
            self._graph.run(tensors)
            for update in self._updates.values():
                update.conclude()
            outputs = self._copy_out()
            for index in self._written_inputs:
                tensors[index].copy_(self._inputs[index])
        if not are_attached:
            set_gradients(self._outgoing)
        if self._written:
            torch.autograd.graph.increment_version(self._written)
        result, replaced = self._result.fill(outputs)
        if replaced:
            trees.Slots(call).assign(replaced)
        return with_arguments(result, call) if self._returns_arguments else result


def _detached(results: list[Tensor], replaced: Gradients) -> list[Tensor]:
    """A result that is an old gradient is copied, before the new one takes its memory."""
    old = {memory_of(gradient) for _, gradient in replaced if gradient is not None}
    return [own.detach().clone() if memory_of(own) in old else own.detach() for own in results]


def _prepared(step: OptimizerStep) -> Update:
    """The capture may run the update before it ends, so the settings are sent at once."""
    update = Update(*step)
    update.is_current()
    update.prepare()
    return update


def _step_eagerly(optimizer: Optimizer, gradients: Gradients) -> None:
    set_gradients(gradients)
    optimizer.step()
