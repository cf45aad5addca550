"""Find work that lets one sample of a chunk affect another.

Each element that is computed from the chunk has a mark: it depends on the first sample, on the
others, or on both. An elementwise operation passes the marks on. Any other is tried with the inputs
of each mark altered, so none needs a rule, and a compiled graph is checked in the same way.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core import internals, trees
from ..core.dispatch.compiled import CompiledOp
from ..core.dispatch.memory import extent_of
from ..core.dispatch.ops import FILLS, Op
from ..core.fallback import users_line
from ..core.placement import is_plain
from ..core.runtime.generators import TorchGenerators
from .batch_watch import NeedsWholeBatch

_FIRST, _OTHERS, _BOTH = 1, 2, 3
_ALIGNMENT = 256  # A copy keeps its place in such a block, or it might get another kernel.
_MarksFor = Callable[[int, Tensor], Tensor]  # Takes one of an operation's outputs, with its index.


@dataclass
class _Marks:
    """The marks of a storage's elements, and the operation that gave one both marks, if any."""

    values: Tensor
    mixer: str | None = None


class MixingWatch:
    """A tracer's listener that raises when a value that mixes samples is used.

    Args:
        chunks: The tensors of one chunk. Each needs a storage of its own.
    """

    def __init__(self, chunks: list[Tensor]) -> None:
        self._marks, self._rows = WeakIdKeyDictionary(), {chunk.shape[:1] for chunk in chunks}
        for chunk in filter(is_plain, chunks):
            self._set(chunk, _own_marks(chunk))

    def __call__(self, op: Op) -> object:
        marked = [tensor for tensor in op.tensors if self._of(tensor) is not None]
        # A view has the marks of its storage, unless its elements have another size.
        if not marked or op.name in FILLS or (op.info.is_view and "view_as_" not in op.name):
            return op.run()
        with internals.without_dispatch_modes():
            self._refuse_mixed(marked)
            is_elementwise = op.is_copy or torch.Tag.pointwise in getattr(op.operator, "tags", ())
            marks_for = (self._passed_on if is_elementwise else self._tried)(op, marked)
        result = op.run()
        with internals.without_dispatch_modes():
            for index, output in enumerate(_outputs(op, result)):
                self._set(output, marks_for(index, output), op)
        return result

    def check_outputs(self, outputs: list[Tensor]) -> None:
        """Raise unless each row of the chunk's outputs depends on its own sample alone."""
        self._refuse_mixed(outputs)
        for output in outputs:
            marks = self._of(output) if output.shape[:1] in self._rows else None
            if marks is not None and (marks & ~_own_marks(output)).any():
                what = "an output's rows are not the samples, in their order"
                raise NeedsWholeBatch(what, "Put the samples first")

    def _refuse_mixed(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            marks = self._of(tensor)
            mixer = marks is not None and self._marks[tensor.untyped_storage()].mixer
            if marks is not None and mixer and (marks == _BOTH).any():
                remedy = "Do that outside, give a sequence layer batch_first=True"
                raise NeedsWholeBatch(f"{mixer} mixes the samples", remedy)

    def _passed_on(self, op: Op, marked: list[Tensor]) -> _MarksFor:
        """Give each element of an elementwise result the marks of all its inputs."""
        target = op.args[0] if op.name == "copy_" else op.named.get("out")
        inputs: list[Any] = [self._of(tensor) for tensor in marked if tensor is not target]
        return lambda _, output: reduce(
            torch.bitwise_or, (m.to(output.device) for m in inputs), _no_marks(output)
        )

    def _tried(self, op: Op, marked: list[Tensor]) -> _MarksFor:
        """Give each element of a result the marks whose inputs change it."""
        floats = list(filter(_is_float, marked))
        # Beside numbers, an integer may say where they go, and so stands for no sample.
        altered = marked if isinstance(op, CompiledOp) else floats or marked
        trials = self._trials(op, altered) if _can_try(op, bool(floats)) else []

        def marks_for(index: int, output: Tensor) -> Tensor:
            others = [trial[index] for trial in trials if index < len(trial)]
            # Indices found from numbers, as by a router, are choices and no values.
            is_choice = bool(floats) and not _is_float(output)
            if is_choice or len(others) < 2 or any(x.shape != output.shape for x in others):
                return _no_marks(output)
            if output.numel() == len(op.tensors) == 1 < marked[0].numel():
                marks: Any = self._of(marked[0])  # A maximum would show only one of them.
                return (marks & _FIRST).max() | (marks & _OTHERS).max()
            return _changes(output, others)

        return marks_for

    def _trials(self, op: Op, altered: list[Tensor]) -> list[list[Tensor]]:
        """Return the operation's outputs with each mark's inputs altered, and leave no trace."""
        generators, trials = TorchGenerators(op.devices), []
        marks = {id(tensor): self._marks[tensor.untyped_storage()].values for tensor in altered}
        written = {id(tensor) for _, tensor in op.written}
        for mark in (_FIRST, _OTHERS):

            def stand_in(tensor: Tensor, mark: int = mark) -> Tensor:
                # cuDNN's dropout advances its state, a tensor of bytes, without saying so.
                is_kept = _is_float(tensor) and id(tensor) not in (*marks, *written)
                return tensor if is_kept else _copy_of(tensor, marks.get(id(tensor)), mark)

            try:
                trial = op.with_tensors(stand_in)
                trials.append(_outputs(trial, trial.run()))
            except Exception:  # It refuses such inputs, or there is no memory for them.
                return []
            finally:
                generators.restore()
        return trials

    def _of(self, tensor: Tensor) -> Tensor | None:
        """Return a view of the tensor's marks, with its shape, or None if it has none."""
        marks = self._marks.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if marks is None or len(marks.values) != _storage_size(tensor):
            return None
        return marks.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _set(self, tensor: Tensor, marks: Tensor, op: Op | None = None) -> None:
        if not _is_float(tensor) and (marks == _BOTH).any():
            marks = _no_marks(tensor)  # Code sorts and counts a batch's integers to plan its work.
        if self._of(tensor) is None and marks.any():
            self._marks[tensor.untyped_storage()] = _Marks(marks.new_zeros(_storage_size(tensor)))
        if (view := self._of(tensor)) is None:
            return
        with suppress(RuntimeError):  # An expanded result cannot be written.
            view.copy_(marks)
        # This read also ends the write, before another stream can come to these marks.
        if (view == _BOTH).any() and op is not None:
            self._marks[tensor.untyped_storage()].mixer = op.name + users_line()


def _can_try(op: Op, has_floats: bool) -> bool:
    """Tell whether it is harmless to run an operation again, on altered inputs."""
    if isinstance(op, CompiledOp):
        return not op.replays_graphs
    # Other integers may give another shape, which a GPU would assert against.
    keeps_shapes = has_floats or not (op.info.wait or op.has_mask)
    return op.info.is_aten and keeps_shapes and op.named.get("generator") is None


def _outputs(op: Op, result: object) -> list[Tensor]:
    tensors = [*trees.tensors_in(result), *(tensor for _, tensor in op.written)]
    return list({id(tensor): tensor for tensor in tensors if is_plain(tensor)}.values())


def _copy_of(tensor: Tensor, marks: Tensor | None, mark: int) -> Tensor:
    """Copy a tensor with its strides, and alter the elements that have this mark."""
    offset, stop = extent_of(tensor)
    start = offset - offset % _ALIGNMENT
    if not tensor.numel():
        return tensor.clone()
    values = tensor.detach().as_strided((stop - start,), (1,), start).clone()
    if marks is not None:
        is_chosen = (marks := marks[start:stop]) == mark
        if _is_float(values):  # A probability stays one, and what is positive stays so.
            noise = torch.arange(1009, device=values.device).mul(0.618).frac().to(values.dtype)
            values = values.where(~is_chosen, values / 2 + _cycled(noise, values) / 2)
        elif len(others := values[marks == _BOTH - mark]):  # Another sample's are valid indices.
            values[is_chosen] = _cycled(others, values[is_chosen])
    return values.as_strided(tensor.shape, tensor.stride(), offset - start)


def _cycled(values: Tensor, like: Tensor) -> Tensor:
    return values.repeat(len(like) // len(values) + 1)[: len(like)]


def _changes(output: Tensor, trials: list[Tensor]) -> Tensor:
    """Mark the elements that each trial has changed, by more than the order of a sum could."""
    if _is_float(output := output.detach()):
        if output.element_size() == 1:  # Torch has no arithmetic for such floats.
            output, *trials = (tensor.float() for tensor in (output, *trials))
        size = output.abs().nan_to_num(0, 0)
        rounding = (size + size.mean()) * torch.finfo(output.dtype).eps ** 0.5
        first, others = ((trial - output).abs() > rounding for trial in trials)
    else:
        first, others = (trial != output for trial in trials)
    return first.byte() * _FIRST + others.byte() * _OTHERS


def _own_marks(tensor: Tensor) -> Tensor:
    """Return the marks of a tensor whose rows each depend on their own sample."""
    marks = torch.full(tensor.shape, _OTHERS, dtype=torch.uint8, device=tensor.device)
    marks[:1] = _FIRST
    return marks


def _no_marks(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.uint8, device=tensor.device)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
