"""A call of the user's code as CUDA graphs, with the host's part before and between them.

Where the code reads a truth value or a size, the capture ends a graph, runs it, reads the value
and begins the next graph. A replay goes on while each such read has its recorded outcome.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.ops import Op
from ...core.placement import is_accelerator
from ...core.reasons import Cause, Unreplayable
from .graph import BROKEN, Graph, copy_into, launch, on_each_device, stand_ins
from .host import HostWork, Rerun, check_count
from .rollback import Rollback
from .workspace import Pool, Workspace


class GuardedGraph(Graph):
    """Its capture may run part of the call. The first ``run`` does the rest."""

    def __init__(
        self, workspace: Workspace, pool: Pool | None = None, *, awaits_backward: bool = False
    ) -> None:
        super().__init__(workspace, pool=pool, awaits_backward=awaits_backward)
        self.host = HostWork()
        self.before_write: Callable[[Sequence[Tensor]], None] | None = None
        self._rollback = Rollback(workspace.devices)
        self._steps: list[Callable[[], Any]] = []
        self._guarded = 0  # How many steps there are up to the last guard.
        self._inputs: dict[int, Tensor] = {}
        self._sources: Sequence[Tensor] | None = ()  # The captured call's inputs, until it ends.
        self._has_draws = False
        self._last_action: str | None = None

    @property
    def keeps_its_memory(self) -> bool:
        return super().keeps_its_memory and not self._guarded

    # Capturing

    @contextmanager
    def capture(self) -> Iterator[None]:
        """If the code raises, all that it did until then is done. If the capture fails, nothing."""
        try:
            with super().capture():
                yield
        except BaseException as error:
            with self.workspace.turn():
                if isinstance(error, Exception) and not isinstance(error, Unreplayable):
                    self._catch_up()
                else:
                    self._rollback.restore_memory()
                    self._rollback.restore_generators()
            raise
        finally:
            self._rollback.end_capture()

    def stand_ins(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors that the captured code gets in place of these."""
        self._sources = [tensor.detach() for tensor in tensors]
        made = stand_ins(tensors)
        for index, stand_in in enumerate(made):
            if is_accelerator(stand_in.device):
                self._inputs[index] = stand_in.data
            else:
                self.host.add_input(index, stand_in.copy_(self._sources[index]))
        return made

    def add_action(self, action: Callable[[], Any], what: str) -> None:
        """Have the host do something at this point of each call. It cannot be undone."""
        self.cut()
        self._steps.append(action)
        self._last_action = what

    def protect(self, tensors: Sequence[Tensor]) -> None:
        if not self._open:
            raise Unreplayable(BROKEN)
        self._rollback.protect(tensors)
        if self.before_write is not None:
            self.before_write(tensors)

    def note_draw(self) -> None:
        super().note_draw()
        self._has_draws = True

    @contextmanager
    def paused(self, where: str) -> Iterator[None]:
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
        """Only the count leaves the graphs. The GPU would idle while the host launched the rest."""
        count = mask.sum() if mask.dtype is torch.bool else mask.count_nonzero()
        with self.paused(where):
            size = int(count)
            self._steps.append(partial(check_count, count, size, mask.dim(), read))
        return torch.nonzero_static(mask, size=size).T.contiguous().T  # The layout of nonzero.

    def run_on_host(self, op: Op, varying: Sequence[Tensor], read: int | None) -> Any:
        self._has_draws |= op.draws
        pins = op.name == "_pin_memory" or op.named.get("pin_memory")
        return self.host.add(op, partial(self.outside, op.run) if pins else op.run, varying, read)

    def upload(self, op: Op, tensor: Tensor, *, varies: bool) -> Tensor:
        staged = super().upload(op, tensor, varies=False)
        if varies:
            self.host.add_upload(staged, tensor, non_blocking=bool(op.named.get("non_blocking")))
        return staged

    def _end(self) -> None:
        super()._end()
        self._steps.append(partial(launch, self.workspace, self.segments[-1]))

    def _catch_up(self) -> None:
        """Run what has been captured since the last pause."""
        if not self._guarded and self._sources:
            self._fill(self._sources)
        for step in self._steps[self._guarded :]:
            step()

    def forget_call(self) -> None:
        """The captured call was only an example, and the first ``run`` is a replay."""
        self._sources = None

    # Running

    def _fill(self, inputs: Sequence[Tensor]) -> None:
        copy_into(list(self._inputs.values()), list(map(inputs.__getitem__, self._inputs)))

    def run(self, inputs: Sequence[Tensor]) -> None:
        """Raise ``GuardMiss``, with nothing changed, if this call takes another path."""
        if self._sources is not None:
            try:
                self._catch_up()
            finally:
                self._sources = None
            return
        if self._guarded or self.host.is_needed:
            self._run_until_last_guard(inputs)
        else:
            self._fill(inputs)
        for step in self._steps[self._guarded :]:
            step()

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
