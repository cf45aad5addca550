"""Record a whole step as CUDA graphs: forward, backward and the optimizers' updates."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...core import internals, trees
from ...core.each import Call
from ...core.placement import memory_of
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ..graphs.recording import Recording
from ..graphs.workspace import Workspace
from ..optim.update import Update, fits, parameters_of, sharing_tensors, why_eager
from ..paths import Outdated
from ..results import Template, with_arguments, with_tensors, without_arguments
from ..trace.signature import Trace
from .data_parallel import Replicas, ReplicaWatch, set_flags
from .discovery import StepUse
from .gradients import GradientCapture, new_nodes
from .homes import Gradients, GradientWatch, RecordedGradients, gradient_of, set_gradients
from .observer import OptimizerStep, StepCapture, observe_step, optimizer_steps, with_gradients


class RecordedStep:
    """Captures and replays a whole step, with a recordable ``Update`` for each ``optimizer.step``.

    An optimizer that cannot be recorded cuts the graph, and steps eagerly between the parts.

    Args:
        incoming: The leaves of ``watch`` whose present gradients the step may use.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        call: Call,
        tensors: list[Tensor],
        watch: GradientWatch,
        optimizers: Sequence[Optimizer],
        replicas: Replicas,
        use: StepUse,
        incoming: list[Tensor],
        expected: Trace,
        workspace: Workspace,
    ) -> None:
        self.eager_optimizers: dict[str, FallbackReason] = {}
        self._step_counts = Counter(taken.optimizer for taken in optimizer_steps(expected))
        # During the capture, each optimizer's step is replaced by ours.
        self._why_eager = {optimizer: why_eager(optimizer) for optimizer in optimizers}
        self._sharing = sharing_tensors(optimizers)
        self._updates: dict[Optimizer, Update] = {}
        self._stepped_eagerly: dict[Tensor, Tensor | None] = {}  # With the gradients of that step.
        self._optimizers_copies: Gradients = []
        self._recording = recording = Recording(workspace)

        self._watch, self._leaves = watch, (leaves := watch.leaves)
        count, graded = len(tensors), [leaf for leaf, _ in with_gradients(incoming)]
        read = [leaf for i, leaf in enumerate(graded, count) if i in expected.used_inputs]
        self._capture = gradients = GradientCapture(recording, leaves, read)
        may_train = expected.ran_backward or bool(expected.reads)
        replicated, self._flags = ReplicaWatch(replicas, recording), replicas.flags()
        try:
            with new_nodes(leaves if may_train else ()), recording.capturing(tensors) as inputs:
                captured = with_tensors(call, tensors, inputs)
                result, self.trace = observe_step(
                    step,
                    captured,
                    inputs + [gradient for _, gradient in with_gradients(graded)],
                    optimizers,
                    replicated,
                    use,
                    StepCapture(recording, expected, self._scheduled_update),
                )
                self.trace.raise_if_refused()
                unexpected = self.trace.used_inputs - expected.used_inputs
                if any(index >= count for index in unexpected):  # That gradient is not at home.
                    expected.used_inputs |= unexpected
                    raise Unreplayable(Cause.OTHER_GRADIENTS())
                trees.Slots(captured).assign(self.trace.replaced)
                marked = without_arguments(result, captured)
                self._returns_arguments = marked is not result
                self._result = Template((marked, self.trace.replaced))
                self._result.hold(_detached(self._result.tensors, gradients.changed()))
                written = [p for i, p in enumerate(graded, count) if i in self.trace.written_inputs]
                stepped, self._stepped_eagerly = self._stepped_eagerly, {}
                self._left_as_stepped = {p for p, gradient in stepped.items() if p.grad is gradient}
                cleared = (leaf for leaf in leaves if id(leaf) in use.cleared)
                self._gradients = gradients.finish([*written, *stepped], cleared)
        except BaseException as error:
            self._settle_after(error)
            raise

        flags = replicas.flags()
        self._restore()  # The call has not ended yet.
        self._flags, replicated.may_be_undone[0] = flags, bool(self.trace.reads)
        del self._capture  # It refers to the user's gradients.
        recording.written_inputs = [index for index in self.trace.written_inputs if index < count]
        recording.written = list(self.trace.written.values())
        recording.written += [t for update in self._updates.values() for t in update.written]
        recording.keep_outputs(self._result.tensors)
        recording.host.note_use(self._result.tensors)
        self.trace.replaced = {}

    def _restore(self) -> None:
        self._capture.restore()
        set_flags(self._flags)

    def _settle_after(self, error: BaseException) -> None:
        """After an error, restore the old gradients, or keep the new ones if the graph has run."""
        if isinstance(error, Unreplayable) or not isinstance(error, Exception):
            self._restore()
            return
        for update in self._updates.values():
            update.conclude()
        homes = {id(home.memory) for home in self._recording.pool.gradients.values()}
        made = [p for p, old in self._capture.before if p.grad is not old or id(old) in homes]
        set_gradients([(leaf, leaf.grad.clone()) for leaf in made if leaf.grad is not None])

    def _scheduled_update(self, step: OptimizerStep) -> None:
        with self._recording.scheduling():  # Leaving the observer turned this off too.
            self._capture_update(step)

    def _capture_update(self, step: OptimizerStep) -> None:
        recording, (optimizer, stepped) = self._recording, step
        if optimizer in self._updates:
            raise Unreplayable(Cause.OTHER_STEPS(lasting=True))
        parameters = parameters_of(optimizer)
        gradients = [p.grad for p in parameters if p.grad is not None]
        if gradients and (scale := getattr(optimizer, "grad_scale", None)) is not None:
            recording.protect([old for _, old in self._capture.before if old is not None])
            with torch.no_grad():
                for device in dict.fromkeys(gradient.device for gradient in gradients):
                    here = [gradient for gradient in gradients if gradient.device == device]
                    internals.foreach_div_(here, scale.to(device))

        reason = self._why_eager[optimizer]
        if reason is None and self._step_counts[optimizer] > 1:
            reason = Cause.STEPS_TWICE()
        if reason is None and optimizer in self._sharing:
            reason = Cause.SHARED_TENSOR()
        if reason is None and not fits(optimizer, stepped, recording.workspace.devices):
            reason = Cause.OTHER_DTYPES()
        if reason is None:
            update = self._updates[optimizer] = recording.outside(partial(_prepared, step))
            update.apply()
            recording.protect(update.touched())
            return
        name = type(optimizer).__name__
        self.eager_optimizers[name] = reason
        gradients_now = self._capture.so_far(parameters)
        self._stepped_eagerly |= {parameter: parameter.grad for parameter in parameters}
        action = partial(_step_eagerly, optimizer, gradients_now, self._optimizers_copies)
        recording.add_action(action, f"an eager step of {name}")

    def is_ready(self) -> bool:
        pattern = self._watch.pattern if self._watch.leaves is self._leaves else None
        updates = self._updates.values()
        if not (all(x.is_current() for x in updates) and self._gradients.is_current(pattern)):
            raise Outdated
        return True

    def check_against(self, held: "RecordedStep") -> None:
        """Do nothing, since a step's trace includes its backward."""

    def __call__(self, call: Call, tensors: list[Tensor]) -> Any:
        with torch.no_grad():
            outputs = self._recording.replay(tensors, [*self._updates.values(), self._gradients])
            while self._optimizers_copies:  # In the loop, an optimizer keeps `.grad` itself.
                leaf, copy = self._optimizers_copies.pop()
                if leaf in self._left_as_stepped:
                    leaf.grad = cast(Tensor, copy).copy_(gradient_of(leaf))
        set_flags(self._flags)
        result, replaced = self._result.fill(outputs)
        if replaced:
            trees.Slots(call).assign(replaced)
        return with_arguments(result, call) if self._returns_arguments else result


def _detached(results: list[Tensor], replaced: Gradients) -> list[Tensor]:
    """Detach the results, and copy any that is an old gradient, whose memory the new one takes."""
    old = {memory_of(gradient) for _, gradient in replaced if gradient is not None}
    return [t.detach().clone() if memory_of(t) in old else t.detach() for t in results]


def _prepared(step: OptimizerStep) -> Update:
    """Build an ``Update`` and upload its settings at once, since the capture itself may run it."""
    update = Update(*step)
    update.is_current()
    update.prepare()
    return update


def _step_eagerly(optimizer: Optimizer, gradients: RecordedGradients, kept: Gradients) -> None:
    kept += gradients.call_between_graphs(optimizer.step)
