"""Tape real calls, sort them into groups with equal tapes, and verify each group's tape.

Like models and like branches both go through this. A kernel that is launched past torch's
dispatcher, or a generator that is seeded along the way, leaves no mark on a tape. So a group's
tape is run once, on copies, and has to repeat the results of a real call.
"""

from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.modes import WarmUpTracer
from ...core.dispatch.ops import Op
from ...core.dispatch.tracer import traced_by
from ...core.reasons import Cause, FallbackReason, first_line
from ...core.runtime.generators import OUTSIDE_TORCH, TorchGenerators, advanced, generator_states
from ...core.switches import is_on, logger
from ..guards import keys
from . import program
from .numbers import signature_without_numbers
from .recorder import Recorder
from .recurrent import unrolled
from .tape import FusionTape

_MOST_ATTEMPTS = 24
# Work that is missing shows at full size. Rounding can flip a ReLU, which shows at 1 / batch.
_TOLERANCE = 0.05
_NOISE = {torch.float16: 0.02, torch.bfloat16: 0.02}  # Of the largest gradient.


@dataclass(eq=False)
class FusionGroup:
    """The shared tape and the fusion status of models or branches whose tapes are equal.

    Attributes:
        columns: For each external, its place among the trained parameters, or None.
        result: One member's result, for the containers in it.
        refusal: Why the members are not fused.
        broken: How the work of one of them was seen to change between calls.
        is_verified: Whether running the tape was seen to reproduce a member's eager results.
        has_run: Whether it has run for a whole group, which loads the kernels for a capture.
        attempts: How many verifications were tried, which decides the member to try next.
    """

    tape: FusionTape
    columns: tuple[int | None, ...]
    result: Any
    refusal: FallbackReason | None
    broken: FallbackReason | None = None
    is_verified: bool = False
    has_run: bool = False
    attempts: int = 0

    @property
    def is_fusable(self) -> bool:
        return self.refusal is None and self.broken is None


Groups = MutableMapping[Hashable, FusionGroup]


@dataclass
class TapedCall:
    """One model's or branch's tape, with its fusion group and the outside tensors that it uses."""

    group: FusionGroup
    tape: FusionTape
    externals: list[Tensor]


class Taping(Recorder):
    """Tapes one call for fusion. Create it just before, run under ``watching``, then ``finish``.

    Args:
        earlier: The same call's previous tape. This call must match it, and verifies its group.
        incoming: The gradients of backwards that will be taped after the call.

    Attributes:
        change: How the work differs from the earlier call's.
    """

    def __init__(
        self,
        device: torch.device,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        earlier: TapedCall | None,
        incoming: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(device, inputs, weights)
        self._earlier, self._inputs = earlier, [*inputs, *incoming]
        self.change: FallbackReason | None = None
        if not is_on("fusion"):
            self.refuse(Cause.SWITCHED_OFF("fusion"))
        if earlier and not earlier.group.is_verified:
            written, pairs = (
                earlier.tape.written,
                zip(earlier.tape.externals, earlier.externals, strict=True),
            )
            with internals.without_dispatch_modes():
                self._before = [
                    x.detach().clone() if view.buffer in written else x for view, x in pairs
                ]
                self._generators, self._states = TorchGenerators([device]), generator_states([])

    @contextmanager
    def watching(
        self,
        on_op: Callable[[Op], Any],
        *,
        sees_reads: bool,
        unrolls: bool,
    ) -> Iterator[None]:
        """Tape the operations run in the context. ``sees_reads`` also detects a CPU ``tolist``.

        ``on_op`` is ``self.on_op``, or a function that calls it.
        """
        hooks = internals.hooks_registered()
        with ExitStack() as tracers:
            if sees_reads:
                tracers.enter_context(WarmUpTracer(self.on_function))
            if unrolls and self.refusal is None:
                tracers.enter_context(WarmUpTracer(unrolled))
            tracers.enter_context(traced_by(on_op))
            yield
        if hooks != internals.hooks_registered():
            self.refuse(Cause.USES("a hook that it registers as it runs", ""))

    def finish(
        self,
        groups: Groups,
        result: Any,
        gradients: list[Tensor | None],
        *,
        trained: Sequence[Tensor] = (),
        key: Hashable = None,
    ) -> TapedCall:
        """Add the call to a group, and compare with the earlier call. May raise ``Unreplayable``.

        Args:
            trained: The parameters that the gradients belong to, if the call is a training step.
            key: What else the members of a group have to share.
        """
        form, outputs = keys.describe_result(result)
        tape = self.close(outputs, gradients)
        places = {id(parameter): column for column, parameter in enumerate(trained)}
        columns = tuple(places.get(id(tensor)) for tensor in self.externals)
        for view, column in zip(tape.externals, columns, strict=True):
            if column is not None and view.buffer in tape.written:
                self.refuse(Cause.WRITES_PARAMETER())
        # A refused tape lacks operations, so they do not show whether it draws.
        key = key, signature_without_numbers(tape), columns, form, self.refusal, tape.draws
        group = groups.setdefault(key, FusionGroup(tape, columns, result, self.refusal))
        taped = TapedCall(group, tape, self.externals)
        if earlier := self._earlier:
            self.change = _change_between(taped, earlier)
            if not self.change and not group.refusal and not group.is_verified:
                # An output of a branch that nobody differentiates may have an infinite slope.
                self._verify(group, outputs, gradients, ignores_slopes=not trained)
        state = (
            self.change or group.refusal or ("verified" if group.is_verified else "not verified")
        )
        logger.debug("taped %d operations for fusion: %s", len(tape.operations), state)
        return taped

    def _verify(
        self,
        group: FusionGroup,
        outputs: list[Tensor],
        gradients: list[Tensor | None],
        *,
        ignores_slopes: bool,
    ) -> None:
        """Check the recorded operations against eager outputs and gradients."""
        if advanced(self._states, generator_states([])) & OUTSIDE_TORCH:
            self.change = Cause.WORK_CHANGES(Cause.DRAWS_OUTSIDE_TORCH(), lasting=True)
            return
        group.attempts += 1
        results = outputs if ignores_slopes else [*outputs, *gradients]
        if all(tensor is None or tensor.isfinite().all() for tensor in results):
            group.refusal = self._why_unlike(outputs, gradients)
            group.is_verified = group.refusal is None
        elif group.attempts >= _MOST_ATTEMPTS:
            group.refusal = Cause.NEVER_FINITE()

    @torch.no_grad()
    def _why_unlike(
        self, outputs: list[Tensor], gradients: list[Tensor | None]
    ) -> FallbackReason | None:
        """Run the tape from the state before the call, and say why its results differ, if so."""
        end = TorchGenerators([self.tape.device])
        self._generators.restore()
        try:
            inputs = [tensor.detach()[None] for tensor in self._inputs]
            externals = [tensor.detach()[None] for tensor in self._before]
            rows = program.BatchedProgram(self.tape, 1)(inputs, externals)
            if TorchGenerators([self.tape.device]).states() != end.states():
                return Cause.SEEDS()
        except program.FAILURES as error:
            return Cause.BATCHED_FORM_FAILED(first_line(error))
        finally:
            end.restore()

        dtypes = {view.dtype for view in self.tape.buffers}
        noise = max((_NOISE.get(dtype, 1e-4) for dtype in dtypes), default=0)
        is_alike = _agree(_finite(rows.gradients), _finite(gradients), noise) and all(
            _agree([ours], [real], noise) for ours, real in zip(rows.outputs, outputs, strict=True)
        )
        return None if is_alike else Cause.UNEXPLAINED()


def _change_between(now: TapedCall, before: TapedCall) -> FallbackReason | None:
    places = [list(map(Tensor.data_ptr, call.externals)) for call in (now, before)]
    is_same = now.group is before.group and now.tape.signature == before.tape.signature
    if is_same and places[0] == places[1]:
        return None
    difference = None if now.group.refusal else now.tape.difference_from(before.tape)
    return difference or Cause.WORK_CHANGES(
        now.group.refusal or Cause.OTHER_TENSORS(), lasting=True
    )


def _finite(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients]


def _agree(rows: Sequence[Tensor | None], real: Sequence[Tensor | None], noise: float) -> bool:
    pairs = [(a[0], b) for a, b in zip(rows, real, strict=True) if a is not None and b is not None]
    sizes = [expected.double().norm().item() for _, expected in pairs]
    errors = [(actual.double() - expected.double()).norm().item() for actual, expected in pairs]
    floor = noise * max(sizes, default=0)
    return all(e <= _TOLERANCE * size + floor for e, size in zip(errors, sizes, strict=True))
