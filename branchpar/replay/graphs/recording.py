"""Capture one call as CUDA graphs on placeholder inputs, and replay it on other inputs.

Where the code reads a truth value or a size, the capture ends a graph, runs it, reads the value
and begins the next graph. A replay goes on while each such read has its recorded outcome.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.memory import extent_of, overlapping
from ...core.dispatch.ops import Op
from ...core.placement import is_accelerator
from ...core.reasons import Cause, Unreplayable
from .graph import BROKEN, CapturedGraph, copy_into, launch, on_each_device
from .host import HostWork, Rerun, check_count
from .rollback import Rollback
from .workspace import Workspace


class NeedsHost(Unreplayable):
    """Raised when captured code needs CPU work on each replay, but the recording forbids that."""

    def __init__(self, where: str) -> None:
        super().__init__(Cause.NEEDS_HOST(where))


class HostState(Protocol):
    """State on the host that has to keep up with each replay, such as Adam's step counts."""

    def is_current(self) -> bool:
        """Tell whether the graphs still fit this state. It is asked before ``prepare``."""

    def prepare(self) -> None:
        """Before a replay, send the graphs the values that they read from this state."""

    def conclude(self) -> None:
        """After a replay, update this state to match what the graphs have done."""


class Recording(CapturedGraph):
    """Captures and replays one call's CUDA graphs, and holds their input and output tensors.

    Args:
        may_use_host: Whether the host may work before and between the graphs. The capture then
            runs a part of the call, and the first replay the rest. Otherwise it runs nothing, and
            raises ``NeedsHost``.
        options: Those of ``CapturedGraph``.

    Attributes:
        outputs: The tensors that each replay returns copies of.
        written: The tensors from outside that the graphs write to. Autograd is told of that.
        written_inputs: The positions of the inputs that are copied back to the caller's.
        before_write: Called during the capture, with outside tensors that are about to be written.
    """

    def __init__(self, workspace: Workspace, *, may_use_host: bool = True, **options: Any) -> None:
        super().__init__(workspace, **options)
        self.outputs: list[Tensor] = []
        self._sharing: list[list[int]] = []  # Groups of outputs that have elements in common.
        self.written: list[Tensor] = []
        self.written_inputs: list[int] = []
        self.before_write: Callable[[Sequence[Tensor]], None] | None = None
        self.host, self._may_use_host = HostWork(), may_use_host
        self._rollback = Rollback(workspace.devices)
        self._steps: list[Callable[[], Any]] = []
        self._guarded = 0  # How many steps there are up to the last guard.
        self._stand_ins: list[Tensor] = []
        self._on_gpu: dict[int, Tensor] = {}  # The stand-ins that are there, by position.
        self._unfinished: Sequence[Tensor] | None = None  # The captured call's inputs.
        self._uploaded: list[Tensor] = []
        self._has_draws = False
        self._checkpointed_in = 0  # The number of the segment with the first checkpointed draw.
        self._last_action: str | None = None

    @property
    def keeps_its_memory(self) -> bool:
        return super().keeps_its_memory and not self._guarded

    # Capturing

    @contextmanager
    def capturing(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Capture the work in the context, which must use the yielded placeholders as inputs.

        With ``may_use_host``, an error of the code leaves its earlier work done, as in an eager
        call. A capture that fails changes nothing.
        """
        try:
            with self.capture():
                yield self._make_stand_ins(inputs)
        except BaseException as error:
            if self._may_use_host:
                self._settle_after(error)
            raise
        finally:
            self._rollback.end_capture()

    def _make_stand_ins(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Allocate the input placeholders before all else, so that no graph overwrites them."""
        sources = [tensor.detach() for tensor in inputs]
        with torch.inference_mode(False):  # So that writes to them are counted.
            stand_ins = list(map(torch.empty_like, inputs))
        self._stand_ins = [stand_in.data for stand_in in stand_ins]
        for index, stand_in in enumerate(stand_ins):
            if is_accelerator(stand_in.device):
                self._on_gpu[index] = self._stand_ins[index]
            else:
                self.host.add_input(index, stand_in.copy_(sources[index]))
        self._unfinished = sources if self._may_use_host else None
        return stand_ins

    def _settle_after(self, error: BaseException) -> None:
        with self.workspace.turn():
            if isinstance(error, Exception) and not isinstance(error, Unreplayable):
                self._catch_up()
            else:
                self._rollback.restore_memory()
                self._rollback.restore_generators()

    def keep_outputs(self, outputs: list[Tensor]) -> None:
        """Set the outputs. Those that overlap in memory also overlap in each replay's copies."""
        self.outputs, self._sharing = outputs, overlapping(outputs)

    def add_action(self, action: Callable[[], Any], what: str | None = None) -> None:
        """Split the graph here, and call ``action`` between the parts.

        ``what`` names an action that cannot be undone, and so rules out any later guard.
        """
        self._end()
        self._begin()
        self._steps.append(action)
        self._last_action = what or self._last_action

    def _end(self) -> None:
        super()._end()
        self._steps.append(partial(launch, self.workspace, self.segments[-1]))

    def _catch_up(self) -> None:
        """Launch the graphs captured since the capture last paused to read a value."""
        if not self._guarded and self._unfinished:
            self._fill(self._unfinished)
        for step in self._steps[self._guarded :]:
            step()

    def forget_call(self) -> None:
        """Drop the captured call's inputs, which were only an example, so that it never runs."""
        self._unfinished = None

    # What an observer asks of a capture, as its ``Capture`` describes

    def protect(self, tensors: Sequence[Tensor]) -> None:
        if not self._open:
            raise Unreplayable(BROKEN)
        self._rollback.protect(tensors)
        if self.before_write is not None:
            self.before_write(tensors)

    def note_draw(self) -> None:
        self.segments[-1].draws = self._has_draws = True

    def note_checkpointed_draw(self) -> bool:
        self._checkpointed_in = self._checkpointed_in or len(self.segments)
        return self._checkpointed_in == len(self.segments)

    @contextmanager
    def paused(self, where: str) -> Iterator[None]:
        self._require_host(where)
        if self._last_action is not None:
            raise Unreplayable(Cause.WAITS_AFTER_STEP(self._last_action, where))
        self._end()
        try:
            with on_each_device(self._callers), self.workspace.turn():
                self._rollback.save_protected()
                self._catch_up()
                yield
        finally:
            self._guarded = len(self._steps)
            self._begin()

    def run_between_graphs(self, op: Op, read: int, where: str) -> Any:
        if op.operator is torch.ops.aten.nonzero.default and op.args[0].dim():
            return self._nonzero(op.args[0], read, where)
        self._has_draws |= op.draws
        with self.paused(where):
            result = op.run()
            self._steps.append(Rerun(op.with_tensors(attrgetter("data")), result, read))
        return result

    def _nonzero(self, mask: Tensor, read: int, where: str) -> Tensor:
        """Run ``nonzero`` with only its count on the host, which is quicker than all of it."""
        count = mask.sum() if mask.dtype is torch.bool else mask.count_nonzero()
        with self.paused(where):
            size = int(count)
            self._steps.append(partial(check_count, count, size, mask.dim(), read))
        return torch.nonzero_static(mask, size=size).T.contiguous().T  # The layout of nonzero.

    def run_on_host(self, op: Op, varying: Sequence[Tensor], read: int | None) -> Any:
        self._require_host(op.label)
        self._has_draws |= op.draws
        pins = op.name == "_pin_memory" or op.named.get("pin_memory")
        return self.host.add(op, partial(self.outside, op.run) if pins else op.run, varying, read)

    def upload(self, op: Op, tensor: Tensor, *, varies: bool) -> Tensor:
        if varies:
            self._require_host(op.label)
        self._uploaded.append(staged := self.outside(lambda: tensor.detach().to(op.devices[-1])))
        if varies:
            self.host.add_upload(staged, tensor, non_blocking=bool(op.named.get("non_blocking")))
        return staged

    def _require_host(self, where: str) -> None:
        if not self._may_use_host:
            raise NeedsHost(where)

    # Replaying

    def replay(self, inputs: Sequence[Tensor], states: Sequence[HostState] = ()) -> list[Tensor]:
        """Run the graphs on these inputs, and return copies of their outputs.

        Raises:
            GuardMiss: If this call takes another path. Nothing has changed then.
        """
        with self.workspace.turn():
            self.run(inputs, states)
            for index in self.written_inputs:
                inputs[index].copy_(self._stand_ins[index])
            return self.collect()

    def run(self, inputs: Sequence[Tensor] = (), states: Sequence[HostState] = ()) -> None:
        """Launch the graphs, inside ``workspace.turn()``. Without inputs, the last ones stay."""
        if self._unfinished is not None:
            try:
                self._catch_up()
            finally:
                self._unfinished = None
        else:
            for state in states:
                state.prepare()
            if self._guarded or self.host.is_needed:
                self._run_until_last_guard(inputs)
            elif inputs:
                self._fill(inputs)
            for step in self._steps[self._guarded :]:
                step()
        for state in states:
            state.conclude()

    def collect(self) -> list[Tensor]:
        """After ``run``, tell autograd of the writes, and return copies of the outputs."""
        if self.written:
            torch.autograd.graph.increment_version(self.written)
        if not self._sharing:
            return list(map(Tensor.clone, self.outputs))
        views: dict[int, Tensor] = {}
        for indices in self._sharing:
            outputs = [self.outputs[index] for index in indices]
            starts, stops = zip(*map(extent_of, outputs), strict=True)
            block = outputs[0].as_strided([max(stops) - min(starts)], [1], min(starts)).clone()
            for index, output, start in zip(indices, outputs, starts, strict=True):
                views[index] = block.as_strided(output.shape, output.stride(), start - min(starts))
        return [views[i] if i in views else t.clone() for i, t in enumerate(self.outputs)]

    def _fill(self, inputs: Sequence[Tensor]) -> None:
        copy_into(list(self._on_gpu.values()), list(map(inputs.__getitem__, self._on_gpu)))

    def _run_until_last_guard(self, inputs: Sequence[Tensor]) -> None:
        rollback, is_saved = self._rollback, False
        if self._has_draws:
            rollback.save_generators()
        try:
            # The operations were recorded below autograd and autocast.
            with torch.inference_mode(), internals.without_autocast():
                self.host(inputs)
                self._fill(inputs)
                rollback.save_memory()
                is_saved = True
                for step in self._steps[: self._guarded]:
                    step()
        except BaseException:
            if is_saved:
                rollback.restore_memory()
            if self._has_draws:
                rollback.restore_generators()
            raise
