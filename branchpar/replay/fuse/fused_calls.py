"""Run modules that do the same operations as one autograd node, on batched kernels."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...core import internals
from ...core.cache import BoundedCache
from ...core.reasons import Cause, FallbackReason
from ...core.runtime import streams
from .choice import unbatched_names
from .members import stacked
from .program import BatchedProgram, laid_out
from .tape import View
from .taped_branch import TapedBranch

Columns = list[list[Tensor]]  # For each input and external, one tensor for all or one for each.
# Calls the module with that number on some inputs, with stand-ins for some of its weights.
Repeat = Callable[[int, list[Tensor], list[Tensor], list[Tensor]], list[Tensor]]


class Outputs(enum.Enum):
    """How a fused call returns its outputs, and how those receive their gradients."""

    ROWS = enum.auto()  # As one tensor for all modules.
    TOGETHER = enum.auto()  # A tensor for each module, in one backward.
    APART = enum.auto()  # The same, but each module may have a backward of its own.


def _places_of(module: nn.Module, externals: list[Tensor]) -> list[tuple[Any, Any]]:
    """Return the dict and key that hold each external tensor, where a capture may put an alias."""
    tables = [table for layer in module.modules() for table in (layer._parameters, layer._buffers)]
    known = {id(value): (table, name) for table in tables for name, value in table.items()}
    return [known.get(id(tensor), ([tensor], 0)) for tensor in externals]


class FusedCalls:
    """Runs modules with equal tapes as one batched program, on stacked copies of their weights."""

    def __init__(self, modules: Sequence[nn.Module], calls: Sequence[TapedBranch]) -> None:
        self.tape, self.backwards, self.count = calls[0].tape, calls[0].backwards, len(calls)
        self.sections = self.backwards.sections_of(self.tape)
        self.unbatched = unbatched_names(self.tape)
        pairs = zip(modules, calls, strict=True)
        self._places = list(zip(*(_places_of(m, call.externals) for m, call in pairs), strict=True))
        self._programs: BoundedCache[BatchedProgram] = BoundedCache(2 * len(self.sections))
        forward = self.sections[0]
        self.sources = *forward.inputs, *forward.externals
        self.gradients = [
            self.backwards.gradients_of(self.tape, number)
            for number in range(len(self.sections) - 1)
        ]
        # Autograd would call whatever an unused leaf comes from, and its hooks.
        reached = zip(self.backwards.leaves, *self.gradients, strict=True)
        self.leaves = [leaf for leaf, *views in reached if any(views)]
        self.saved = forward.outputs[len(self.tape.outputs) :]

    def program(self, section: int, count: int) -> BatchedProgram:
        tape = self.sections[section]
        key = section, count
        return self._programs.get_or_make(
            key, lambda: BatchedProgram(tape, count, keeps_memory=False)
        )

    def columns_of(self, inputs: Sequence[list[Tensor]]) -> Columns:
        """Regroup the modules' inputs and weights into one list for each input or weight."""
        columns = [list(column) for column in zip(*inputs, strict=True)]
        columns += [[table[name] for table, name in column] for column in self._places]
        return [column[:1] if len(set(map(id, column))) == 1 else column for column in columns]

    def why_not(self, columns: Columns, outputs: Outputs) -> FallbackReason | None:
        """Say why this call cannot be one autograd node, or return None.

        A backward through one module's output would also visit the others' arguments.
        """
        if any(internals.gradient_hooks([x for leaf in self.leaves for x in columns[leaf]])):
            return Cause.HAS_HOOK("a weight or an argument")
        inputs = [columns[leaf] for leaf in self.leaves if leaf < len(self.sections[0].inputs)]
        have_histories = any(
            len(column) > 1 and not all(x.is_leaf for x in column) for column in inputs
        )
        is_apart = outputs is Outputs.APART and (have_histories or internals.under_data_parallel())
        return Cause.OWN_BACKWARDS() if is_apart else None

    def __call__(self, columns: Columns, repeat: Repeat, outputs: Outputs) -> Sequence[Tensor]:
        """Return the first output of all modules, then the second, and so on."""
        call = _FusedCall(self, columns, repeat, outputs)
        if not self.leaves:
            return call.forward()[0]
        return _Fused.apply(call, *(x for leaf in self.leaves for x in columns[leaf]))


@dataclass
class _FusedCall:
    """One call of a group of fused modules: its forward, and the backwards that may follow."""

    group: FusedCalls
    columns: Columns
    repeat: Repeat
    outputs: Outputs

    @torch.no_grad()
    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """Run the batched forward, and return its outputs and the tensors saved for backward."""
        group, tape = self.group, self.group.sections[0]
        sources = [
            column[0].expand(group.count, *view.shape)
            if len(column) == 1
            else laid_out(stacked(column), view)
            for column, view in zip(self.columns, group.sources, strict=True)
        ]
        split = len(tape.inputs)
        made = group.program(0, group.count)(sources[:split], sources[split:]).outputs
        for column, view, rows in zip(self.columns, group.sources, sources, strict=True):
            if view.buffer in tape.written:  # Through aliases, since torch counts no such write.
                internals.foreach_copy_([tensor.data for tensor in column], rows.unbind())
        count = len(group.tape.outputs)
        if self.outputs is Outputs.ROWS:  # Only a merge sees them.
            return [rows.detach() for rows in made[:count]], made[count:]
        # The caller may write to one, so each gets memory and a version of its own.
        return [row.data for rows in made[:count] for row in rows.clone().unbind()], made[count:]

    def needed_by_backward(self) -> list[list[Tensor]]:
        """Return the inputs and weights that backward reads, which must not change before it."""
        saved = {view.buffer for view in self.group.saved} - self.group.tape.written
        pairs = zip(self.columns, self.group.sources, strict=True)
        return [column for column, view in pairs if view.buffer in saved]

    def backward(self, saved: Sequence[Tensor], incoming: Sequence[Any]) -> list[Tensor | None]:
        group, backwards = self.group, self.group.backwards
        totals: dict[int, list[Any]] = {i: [None] * len(self.columns[i]) for i in group.leaves}
        for number, output in enumerate(backwards.differentiable):
            rows, gradient = self._rows_with_gradients(incoming, output)
            if gradient is None:
                continue
            parts = [_some_rows(block, rows) for block in saved]
            made = group.program(number + 1, len(rows))([gradient], parts)
            gradients = _without_aliases(
                made.outputs, group.sections[number + 1].outputs, group.saved
            )
            for leaf, view in zip(backwards.leaves, group.gradients[number], strict=True):
                if view is not None:
                    _add_to(totals[leaf], rows, gradients.pop(0))
        return [gradient for total in totals.values() for gradient in total]

    def _rows_with_gradients(
        self, incoming: Sequence[Any], output: int
    ) -> tuple[list[int], Tensor | None]:
        """Return which modules have a gradient for this output, and a copy of those gradients."""
        count = self.group.count
        if self.outputs is Outputs.ROWS:
            gradient, dense = incoming[output], torch.contiguous_format
            return list(range(count)), None if gradient is None else gradient.clone(
                memory_format=dense
            )
        gradients = incoming[output * count : (output + 1) * count]
        rows = [row for row in range(count) if gradients[row] is not None]
        return rows, torch.stack([gradients[row] for row in rows]) if rows else None

    @torch.enable_grad()
    def repeated_backward(self, incoming: Sequence[Any], *, create_graph: bool) -> list[Any]:
        """Repeat each module's forward unfused, and compute the gradients with autograd."""
        group, count = self.group, len(self.group.sections[0].inputs)
        # Aliases, so that no gradient includes what arrives through the history of an input.
        columns = [[x.view_as(x) for x in column] for column in self.columns]
        weights = [leaf for leaf in group.leaves if leaf >= count]
        # After a capture, the modules have their weights again where this call saw aliases.
        present = self.columns[:count] + group.columns_of([])

        def repeat(row: int) -> list[Tensor]:
            old, new = ([table[leaf][row] for leaf in weights] for table in (present, columns))
            return self.repeat(
                row, [column[row % len(column)] for column in columns[:count]], old, new
            )

        pairs = zip(columns, group.sources, strict=True)
        state = [x for column, view in pairs if view.buffer in group.tape.written for x in column]
        kept = [tensor.clone() for tensor in state]
        try:
            rows = list(map(repeat, range(group.count)))
        finally:
            for tensor, value in zip(state, kept, strict=True):
                tensor.data.copy_(value)
        outputs = [output for column in zip(*rows, strict=True) for output in column]
        if self.outputs is Outputs.ROWS:
            outputs = list(map(torch.stack, zip(*rows, strict=True)))
        used = [index for index, gradient in enumerate(incoming) if gradient is not None]
        leaves = [tensor for leaf in group.leaves for tensor in columns[leaf]]
        ends = [outputs[i] for i in used], leaves, [incoming[i] for i in used]
        return list(torch.autograd.grad(*ends, create_graph=create_graph, allow_unused=True))


def _some_rows(block: Tensor, rows: list[int]) -> Tensor:
    if rows[-1] - rows[0] + 1 == len(rows):
        return block.narrow(0, rows[0], len(rows))
    return stacked([block[row] for row in rows])


def _without_aliases(made: list[Tensor], views: list[View], saved: list[View]) -> list[Tensor]:
    """Clone the gradients that share memory, since each may become a weight's ``.grad``."""
    uses = Counter(view.buffer for view in (*views, *saved))
    return [x.clone() if uses[view.buffer] > 1 else x for x, view in zip(made, views, strict=True)]


def _add_to(total: list[Any], rows: list[int], gradients: Tensor) -> None:
    """Add the rows' gradients to a leaf's totals. A tensor that all modules share gets the sum."""
    pairs = (
        [(0, gradients.sum(0))] if len(total) == 1 else zip(rows, gradients.unbind(), strict=True)
    )
    for row, gradient in pairs:
        total[row] = gradient if total[row] is None else total[row] + gradient


def _is_wrapped(gradient: Any) -> bool:
    """Tell whether a gradient is from ``is_grads_batched=True`` or a ``vmap`` over backward."""
    return internals.is_batched(gradient) or internals.is_transformed(gradient)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _FusedCall, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        (outputs, saved), group = call.forward(), call.group
        ctx.call, ctx.saved, ctx.versions = call, None, []
        if call.outputs is not Outputs.APART and len(group.backwards.differentiable) == 1:
            ctx.save_for_backward(
                *saved, *(x for column in call.needed_by_backward() for x in column)
            )
        else:  # A backward through one output would free what the others' still need.
            ctx.saved = saved
            watched = () if streams.is_capturing() else (*call.needed_by_backward(), *zip(saved))
            ctx.versions = [[(x, internals.version(x)) for x in column] for column in watched]
        wanted, each = group.backwards.differentiable, len(outputs) // len(group.tape.outputs)
        ctx.mark_non_differentiable(*(x for i, x in enumerate(outputs) if i // each not in wanted))
        ctx.awaited = {index for index in range(len(outputs)) if index // each in wanted}
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        used = {index for index, gradient in enumerate(incoming) if gradient is not None}
        if not used <= ctx.awaited or ctx.call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors "
                "have been freed.\nPass retain_graph=True to the earlier backward."
            )
        call, count = ctx.call, ctx.call.group.count
        saved = ctx.saved_tensors[: len(call.group.saved)] if ctx.saved is None else ctx.saved
        rows = {index % count for index in used}
        read = (column[row % len(column)] for column in ctx.versions for row in rows)
        if any(internals.version(tensor) != version for tensor, version in read):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a tensor of a fused branch changed after its forward."
            )
        if not internals.keeps_graph():
            ctx.awaited -= used
            if not ctx.awaited:  # A loss that is kept for a log must not keep the activations.
                ctx.call = ctx.saved = ctx.versions = None
        # A tape's backward leaves no history, and its views of memory cannot be batched again.
        if torch.is_grad_enabled() or any(_is_wrapped(incoming[index]) for index in used):
            return None, *call.repeated_backward(incoming, create_graph=torch.is_grad_enabled())
        return None, *call.backward(saved, incoming)
