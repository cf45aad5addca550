"""Run the backward of a recorded forward, for whichever of its outputs get a gradient.

The autograd graph of the captured forward is kept, and every replay refills the tensors that it
saved. So a backward can always run eagerly through it. The first one does, under observation, and
the next forward captures it. Unused outputs thus never stand in as zeros.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.compiled import saying_captured
from ...core.dispatch.tracer import on_this_thread
from ...core.reasons import Cause, FallbackReason, Unreplayable
from ...core.runtime import streams
from ...core.runtime.generators import OUTSIDE_TORCH, TorchGenerators, advanced, generator_states
from ...core.state.reads import Reads
from ..graphs.recording import Recording
from ..guards.guards import Guards
from ..trace.observer import Observer
from ..trace.signature import Trace
from .as_captured import AsCaptured
from .hook_state import HookWatch
from .outlet import GradientOutlet
from .saved import Donations

Pattern = tuple[int, ...]  # The outputs that have a gradient.

_MOST_PATTERNS = 4


@dataclass
class _BackwardChecks:
    """The traces of observed backwards, and any fallback reason. A confirming capture shares it."""

    traces: dict[Pattern, Trace] = field(default_factory=dict)
    fallback_reason: FallbackReason | None = None


class Backward:
    """Computes the gradients of a recorded forward's leaves, by replay once that is possible.

    Args:
        swap: For a reentrant checkpoint, a context in which the modules hold those leaves.
    """

    def __init__(
        self,
        forward: Recording,
        guards: Guards,
        trace: Trace,
        leaves: list[Tensor],
        swap: Callable[[], AbstractContextManager[None]] | None,
    ) -> None:
        self._workspace, self._forward_pool, self._forward = forward.workspace, forward.pool, trace
        self._guards, self._swap = guards, swap
        self._marks_states = forward.marks_states  # A capture refuses any seed but its own.
        self._runs_users_code, self._clearings = False, internals.cublas_clearings()
        self._outputs = forward.outputs
        self._leaves = leaves
        self._captured: dict[Pattern, tuple[Recording, GradientOutlet]] = {}
        self._next: Pattern | None = None
        self._donations = Donations(self._outputs)
        self._needs_adjusting = trace.has_checkpoints or trace.saves_seeds or swap is not None
        self._start: TorchGenerators | None = None  # As the latest forward found them.
        self.checks = _BackwardChecks()

    def __call__(
        self, pattern: Pattern, incoming: list[Tensor], start: TorchGenerators | None
    ) -> list[Tensor | None]:
        """Return the leaves' gradients, in memory that the caller owns."""
        if not pattern:
            return [None] * len(self._leaves)
        self._start = start
        is_wrapped = internals.under_transform() or any(map(internals.is_batched, incoming))
        must_keep = self._donations.begin(pattern, self._forward_pool.generation)
        with self._workspace.turn():
            if is_wrapped or must_keep or self._is_outdated():
                return self._copied(self._run_eagerly(pattern, incoming)[0])
            captured = self._captured.get(pattern)
            if captured is None:
                return self._observe(pattern, incoming)
            recording, outlet = captured
            self._donations.spend(pattern)
            if start is None or not self._forward.rewinds:
                recording.run(incoming)
                return outlet.copy_out()
            present = TorchGenerators([self._workspace.device])
            try:
                start.restore_devices()  # Its checkpoints count from where the forward began.
                recording.run(incoming)
            finally:
                present.restore_devices()
            return outlet.copy_out()

    def _is_outdated(self) -> bool:
        """Tell whether cuBLAS's memory, or state that a custom backward reads, has changed."""
        has_changed = self._runs_users_code and not self._guards.holds()
        return has_changed or self._clearings != internals.cublas_clearings()

    def _differentiate(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        with on_this_thread(), torch.autocast(self._workspace.device.type, enabled=False):
            outputs = [self._outputs[index] for index in pattern]
            try:
                # An output may be one of the leaves.
                with internals.no_stream_mismatch_warning(), self._donations.retaining():
                    if self._swap is None:
                        return gradients_of(outputs, self._leaves, incoming, create_graph=False)
                    with self._swap():
                        return _accumulated(outputs, self._leaves, incoming)
            except BaseException:
                # A backward that raises joins no streams, and the next replay would overtake them.
                caller = torch.accelerator.current_stream(self._workspace.device)
                used = self._workspace.stream_pool.acquired
                for stream in () if streams.is_capturing() else used:
                    caller.wait_stream(stream)
                raise

    def _run_eagerly(
        self, pattern: Pattern, incoming: list[Tensor]
    ) -> tuple[list[Tensor | None], bool]:
        """Return the gradients, and whether all draws were repeats of the forward's."""
        adjusted = AsCaptured(self._workspace.device, self._start)
        running = adjusted.running(hides_capture=self._forward.hides_capture)
        with running if self._needs_adjusting else nullcontext():
            gradients = self._differentiate(pattern, incoming)
        return gradients, self._forward.rewinds and not adjusted.draws_anew

    def _copied(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        # They are allocated on the capture streams, but copied on this one.
        streams.record_use(gradients, torch.accelerator.current_stream(self._workspace.device))
        return [g if g is None else g.clone() for g in gradients]

    def _observe(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        strided = [gradient for gradient in incoming if gradient.layout is torch.strided]
        guards, reads, hooks = self._guards, Reads(), HookWatch()
        did_hold, generators = guards.holds(), generator_states(())
        with (
            reads.watching(),
            hooks.watching() if self._forward.registers_hooks else nullcontext(),
            Observer(strided, forward=self._forward).watching() as observer,
        ):
            gradients, only_repeats = self._run_eagerly(pattern, incoming)
        trace, checks, is_unproven = observer.trace, self.checks, False
        if reads.users_code or self._forward.registers_hooks:  # A hook may be a C function.
            self._runs_users_code = True
            if advanced(generators, generator_states(())) & OUTSIDE_TORCH:
                trace.fallback_reasons.append(Cause.DRAWS_OUTSIDE_TORCH())
            guards.reads.update(reads)
            if did_hold and not guards.holds():
                trace.fallback_reasons.append(guards.change())
            is_unproven = not guards.holds() or guards.extend()
        summary = Trace(operations=trace.operations, compilations=trace.compilations)
        first = checks.traces.setdefault(pattern, summary)
        if problems := trace.fallback_reasons or trace.escapes:
            checks.fallback_reason = Cause.IN_BACKWARD(problems[0])
        elif hooks.has_changed:
            checks.fallback_reason = Cause.HOOK_CHANGES()
        elif trace.reads:
            checks.fallback_reason = Cause.BACKWARD_READS(trace.reads[0].where)
        elif (trace.draws and not only_repeats) or trace.written or trace.statistics:
            checks.fallback_reason = Cause.BACKWARD_WRITES()
        elif difference := trace.difference_from(first):
            checks.fallback_reason = difference
        elif not is_unproven and len(self._captured) < _MOST_PATTERNS:
            self._next = pattern
        return self._copied(gradients)

    @property
    def awaits_capture(self) -> bool:
        return self._next is not None

    def capture_next(self) -> None:
        """Capture the backward that last ran eagerly. Its activations must still be in the pool."""
        pattern, self._next = self._next, None
        if pattern is None or self._is_outdated():
            return
        outputs, shared = [self._outputs[index] for index in pattern], self._forward_pool
        # The forward's pool counts the activations as free, so a backward needs another.
        if shared.backward is None or shared.backward.is_broken:
            shared.backward = self._workspace.backward_pool()
        with self._workspace.turn():
            # A warm-up on this thread, whose cuDNN plans and cuBLAS handle the capture will use.
            self._run_eagerly(pattern, [torch.zeros_like(output) for output in outputs])
        recording = Recording(
            self._workspace, pool=shared.backward, marks_states=self._marks_states
        )
        try:
            with (
                saying_captured(False) if self._forward.hides_capture else nullcontext(),
                recording.capturing(outputs) as incoming,
            ):
                with Observer(incoming, recording, forward=self._forward).watching():
                    gradients = self._differentiate(pattern, incoming)
                    if self._forward.rewinds:  # Torch would not seed a graph that ends rewound.
                        torch.rand(1, device=self._workspace.device)
                outlet = GradientOutlet(gradients)
        except Unreplayable as error:
            self.checks.fallback_reason = error.fallback_reason
            return
        recording.forget_call()
        outlet.release(shared.backward, self._workspace.device)
        self._captured[pattern] = recording, outlet


def gradients_of(
    outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor], *, create_graph: bool
) -> list[Tensor | None]:
    """Call ``autograd.grad``, retaining the graph. Frozen and unused leaves get None."""
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    options: Any = {"retain_graph": True, "create_graph": create_graph, "allow_unused": True}
    gradients = iter(torch.autograd.grad(outputs, wanted, incoming, **options))
    return [next(gradients) if leaf.requires_grad else None for leaf in leaves]


def _accumulated(
    outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor]
) -> list[Tensor | None]:
    """Return the leaves' gradients by way of ``.grad``, as a reentrant checkpoint needs."""
    try:
        torch.autograd.backward(outputs, incoming, retain_graph=True)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf in leaves:
            leaf.grad = None
