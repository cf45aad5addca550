"""Trace a whole training step, and intercept each ``optimizer.step`` to handle it separately."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ...core import internals, trees
from ...core.each import Call
from ...core.placement import is_plain
from ...core.reasons import Cause, FallbackReason
from ...core.runtime.observation import current_observer
from ...core.state.reads import unwatched
from ...core.state.suspension import without_hooks
from ..optim.update import parameters_of, why_eager
from ..results import sign_result, without_arguments
from ..trace.observer import Capture, Observer
from ..trace.signature import Trace
from .data_parallel import ReplicaWatch
from .discovery import StepUse, intercepted, scheduler_states

_STEP = "an optimizer's step"


class OptimizerStep(NamedTuple):
    """One call of ``optimizer.step``, with the ids of the parameters that had a gradient."""

    optimizer: Optimizer
    stepped: frozenset[int]


class StepCapture(NamedTuple):
    """What capturing a step needs: the graph, an eager trace, and the optimizer steps' stand-in."""

    graph: Capture
    expected: Trace
    update: Callable[[OptimizerStep], None]


def optimizer_steps(trace: Trace) -> list[OptimizerStep]:
    return [op.details[0] for op in trace.operations if op.name == _STEP]


def with_gradients(leaves: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Return (leaf, gradient) for each leaf that has one. Gradients are inputs of a step too."""
    return [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None and is_plain(leaf.grad)]


def observe_step(
    step: Callable[..., Any],
    call: Call,
    inputs: list[Tensor],
    optimizers: Sequence[Optimizer],
    replicas: ReplicaWatch,
    use: StepUse,
    capture: StepCapture | None = None,
) -> tuple[Any, Trace]:
    """Run the step, and return its result and trace. That includes tensors put in its arguments."""
    graph, expected, instead = capture or (None, None, None)
    watch, slots = _OptimizerWatch(optimizers, instead), trees.Slots(call)
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(intercepted(optimizer, "step", watch.step))
        stack.enter_context(use.watching(watch.notice_bypass, replicas.notice_use))
        # A weight may be used inside a branch and outside, on streams that the user never chose.
        stack.enter_context(internals.no_stream_mismatch_warning())
        observer = watch.observer = Observer(inputs, graph, expected=expected, is_whole_step=True)
        observer.note_devices(tensor.device for tensor in inputs)
        with replicas.active(observer), observer.watching():
            result = step(*call[0], **call[1])
    watch.notice_settings()
    watch.notice_schedulers()

    outputs, trace = sign_result(observer, without_arguments(result, call)), observer.trace
    trace.replaced = slots.take_replaced()
    trace.sign("its arguments", observer.describe(list(trace.replaced.items())))
    if _awaits_backward([*outputs, *trace.replaced.values()], trace):
        observer.refuse(Cause.BACKWARD_LATER())
    if trace.ran_backward and not all(tensor.is_leaf for tensor in trace.trainable.values()):
        observer.refuse(Cause.BACKWARD_OUTSIDE())
    return result, trace


def _awaits_backward(outputs: list[Tensor], trace: Trace) -> bool:
    """Tell whether an output has autograd history that the step's own backward did not cover."""
    seen: set[Any] = {None}
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                return True
            if internals.node_number(node) not in trace.backward_nodes:
                pending += [earlier for earlier, _ in node.next_functions]
    return False


def _gradient_places(optimizer: Optimizer) -> list[tuple[int, int]]:
    return [(id(grad), grad.data_ptr()) for _, grad in with_gradients(parameters_of(optimizer))]


class _OptimizerWatch:
    """Intercepts the optimizers' steps, and notices changes to their settings and schedulers."""

    observer: Observer

    def __init__(
        self, optimizers: Sequence[Optimizer], instead: Callable[[OptimizerStep], None] | None
    ) -> None:
        self._optimizers = optimizers
        self._instead = instead
        self._stepping = False
        self._why_eager = {optimizer: why_eager(optimizer) for optimizer in optimizers}
        self._settings = self._read_settings()
        states = [state for optimizer in optimizers for state in scheduler_states(optimizer)]
        self._schedulers = [(state, state["last_epoch"]) for state in states]

    def _read_settings(self) -> list[Any]:
        return [
            (name, id(value) if isinstance(value, Tensor | list) else repr(value))
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for name, value in group.items()
        ]

    def _object(self, reason: FallbackReason) -> None:
        """Rule out replay. A capture still finishes, or the step would make its change twice."""
        (self.observer.refuse if self._instead is None else self.observer.note_escape)(reason)

    def notice_settings(self) -> None:
        if self._read_settings() != self._settings:
            self._object(Cause.CHANGES_SETTINGS())

    def notice_schedulers(self) -> None:
        if any(state["last_epoch"] != epoch for state, epoch in self._schedulers):
            self._object(Cause.STEPS_SCHEDULER())

    def notice_bypass(self, optimizer: Optimizer) -> None:
        if current_observer() is self.observer and not self._stepping:
            self.observer.refuse(Cause.INDIRECT_STEP())

    def step(
        self, optimizer: Optimizer, real: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        observer = self.observer
        if self._stepping:  # One optimizer wraps another.
            return real(*args, **kwargs)
        if any(value is not None for value in (*args, *kwargs.values())):
            observer.refuse(Cause.CLOSURE())
        self.notice_settings()
        # A GradScaler leaves it to a fused optimizer to skip a step, and to unscale.
        overflow, is_skipped = getattr(optimizer, "found_inf", None), False
        if overflow is not None and (reason := self._why_eager[optimizer]):
            observer.refuse(Cause.SCALED_STEP(reason))
        elif overflow is not None:
            is_skipped = bool(overflow != 0)
        gradients = {id(p): p.grad for p in parameters_of(optimizer) if p.grad is not None}
        taken = OptimizerStep(optimizer, frozenset(gradients))
        origins = observer.describe(list(filter(is_plain, gradients.values())))
        observer.sign(_STEP, (taken, len(origins)))
        observer.note_devices(gradient.device for gradient in gradients.values())

        self._stepping = True
        try:
            # A replay makes this step too, or has guards of its own for it.
            with internals.without_dispatch_modes(), unwatched():
                if self._instead is None:
                    before = _gradient_places(optimizer)
                    result = real(*args, **kwargs)
                    if _gradient_places(optimizer) != before:
                        observer.refuse(Cause.REPLACES_GRADIENTS(type(optimizer).__name__))
                    return result
                with internals.without_function_modes():
                    return None if is_skipped else without_hooks(self._instead, taken)
        finally:
            self._stepping = False
            self._settings = self._read_settings()
