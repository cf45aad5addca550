"""Run a tape for many models at once.

Each buffer gets a first dimension, with a row for each model. A row lies in memory just as the
model's own tensor did. So views, aliases and writes in place mean what they meant for one model.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .rules import Rule, rule_for, takes_out
from .tape import EMPTY, FusionTape, KernelCall, View, map_arguments

# What batched work may raise, whether for bad data or for a case that a rule does not cover.
FAILURES = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


class Rows(NamedTuple):
    """The outputs and gradients of a batched run of a tape, with a row for each model."""

    outputs: list[Tensor]
    gradients: list[Tensor | None]


def laid_out(rows: Tensor, view: View) -> Tensor:
    """Return stacked tensors in which each row has the strides of ``view``, copying if needed."""
    if rows.shape[1:] != view.shape or rows.dtype != view.dtype:
        raise RuntimeError(
            f"a batched operation gave {rows.dtype} {tuple(rows.shape[1:])} for each model, "
            f"not {view.dtype} {view.shape}"
        )
    strides = rows.stride()[1:]
    dims = zip(view.shape, strides, view.stride, strict=True)
    if strides == view.stride or all(
        size == 1 or actual == wanted for size, actual, wanted in dims
    ):
        return rows
    return rows.new_empty_strided(rows.shape, (prod(view.shape), *view.stride)).copy_(rows)


def _scratch_for(tape: FusionTape, count: int) -> dict[int, Tensor]:
    """Preallocate some of the tape's intermediate buffers, for reuse on every run.

    The CPU's allocator hands large blocks back to the system, and new pages cost more than the
    arithmetic on them. Buffers that are never alive together share a tensor.
    """
    scratch: dict[int, Tensor] = {}
    spare: dict[View, list[Tensor]] = {}
    returned = {EMPTY, *(view.buffer for view in tape.outputs)}
    for operation, spent in zip(tape.operations, tape.last_uses, strict=True):
        view = operation.results[0]
        if view and view.buffer not in returned and takes_out(operation, tape.device):
            free = spare.get(view._replace(buffer=0))
            form = (count, *view.shape), (prod(view.shape), *view.stride)
            options: Any = {"dtype": view.dtype, "device": tape.device}
            scratch[view.buffer] = free.pop() if free else torch.empty_strided(*form, **options)
        for buffer in scratch.keys() & spent:
            spare.setdefault(tape.buffers[buffer]._replace(buffer=0), []).append(scratch[buffer])
    return scratch


class _PreparedOp(NamedTuple):
    """A taped operation with its batching rule, and its arguments split into fixed and varying."""

    operation: KernelCall
    rule: Rule
    fixed: dict[str, Any]
    varying: dict[str, Any]
    results: list[tuple[int, View]]
    spent: list[int]


class BatchedProgram:
    """Runs a tape for a fixed number of models. The next run overwrites its gradients."""

    def __init__(self, tape: FusionTape, count: int, *, keeps_memory: bool = True) -> None:
        self._tape, self._count = tape, count
        self._scratch = _scratch_for(tape, count) if keeps_memory else {}
        self._steps = list(map(self._prepare, tape.operations, tape.last_uses))

    def _prepare(self, operation: KernelCall, spent: list[int]) -> _PreparedOp:
        fixed, varying = {}, {}
        for name, value in operation.arguments.items():
            if isinstance(value, View) and value.buffer in self._scratch:
                fixed[name] = self._rows_of(self._scratch, value)
            elif isinstance(value, View) or _holds_views(value):
                varying[name] = value
            else:
                fixed[name] = value
        results = [(i, v) for i, v in enumerate(operation.results) if v and v.buffer != EMPTY]
        if results and results[0][1].buffer in self._scratch:
            fixed["out"] = self._scratch[results.pop()[1].buffer]
        rule: Any = rule_for(operation.operator, self._tape.device)
        return _PreparedOp(operation, rule, fixed, varying, results, spent)

    def _rows_of(self, buffers: dict[int, Tensor], view: View) -> Tensor:
        shape = self._count, *view.shape
        if view.buffer == EMPTY:
            return torch.empty(shape, dtype=view.dtype, device=self._tape.device)
        base = buffers[view.buffer]
        if view == self._tape.buffers[view.buffer]:
            return base
        offset = base.storage_offset() + view.offset
        return base.as_strided(shape, (base.stride(0), *view.stride), offset)

    def __call__(self, inputs: Sequence[Tensor], externals: Sequence[Tensor]) -> Rows:
        """Run the tape on stacked tensors. Externals that it writes must be ``laid_out``."""
        tape = self._tape
        sources = zip((*tape.inputs, *tape.externals), (*inputs, *externals), strict=True)
        buffers = {view.buffer: laid_out(rows, view) for view, rows in sources if rows.numel()}
        buffers.update(self._scratch)
        rows_of = partial(self._rows_of, buffers)
        # The tape has autocast's casts and autograd's backward in it already.
        with torch.no_grad(), torch.autocast(tape.device.type, enabled=False):
            for operation, rule, fixed, varying, results, spent in self._steps:
                made = rule(operation, self._count, fixed | map_arguments(rows_of, View, varying))
                for position, view in results:
                    rows = made if isinstance(made, Tensor) else made[position]
                    buffers[view.buffer] = laid_out(rows, view)
                for buffer in spent:
                    del buffers[buffer]
            gradients = [None if view is None else rows_of(view) for view in tape.gradients]
            return Rows(list(map(rows_of, tape.outputs)), gradients)


def _holds_views(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, View) for item in value)
