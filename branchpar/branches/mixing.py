"""Find work that lets one sample of a chunk affect another.

Each element that is computed from the chunk has a mark: it depends on the early samples, on the
late ones, or on both. An elementwise operation and a look-up pass the marks on. Any other is tried
with the inputs of each mark altered, so it needs no rule. No trial may get a bad index, which a GPU
answers by ending the process.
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
from ..core.dispatch.ops import FILLS, Op, tensors_among
from ..core.fallback import users_line
from ..core.placement import is_plain
from ..core.runtime.generators import TorchGenerators
from .batch_watch import NeedsWholeBatch

_EARLY, _LATE, _BOTH = 1, 2, 3
_ALIGNMENT = 256  # A copy keeps its place in such a block, or it might get another kernel.
_UNORDERED_SUMS = "index_add", "index_put", "index_reduce", "scatter", "put", "_embedding_bag"
_MarksFor = Callable[[int, Tensor], Tensor]  # Takes one of an operation's outputs, with its index.
_Alter = Callable[[Tensor, int], Tensor]  # Copies a tensor, and alters what has the given mark.


@dataclass
class _Marks:
    """The marks of a storage's elements, and the operation that gave one both marks, if any."""

    values: Tensor
    mixer: str | None = None


class MixingWatch:
    """A tracer's listener that raises when a float that mixes samples is used.

    Args:
        chunk: The tensors of one chunk.
    """

    def __init__(self, chunk: list[Tensor]) -> None:
        self._by_storage, self._rows = WeakIdKeyDictionary(), len(chunk[0]) if chunk else 0
        for tensor in filter(is_plain, chunk):
            self._mark(tensor, _own_marks(tensor))
        for tensor in chunk:  # Where tensors overlap, an element may belong to two samples.
            if (marks := self._marks_of(tensor)) is not None:
                self._mark(tensor, marks * (marks == _own_marks(tensor)))

    def __call__(self, op: Op) -> object:
        marked = [tensor for tensor in op.tensors if self._marks_of(tensor) is not None]
        # A view has the marks of its storage, unless its elements have another size.
        if not marked or op.name in FILLS or (op.info.is_view and "view_as_" not in op.name):
            return op.run()
        with internals.without_dispatch_modes():
            self._refuse_mixed(list(filter(_is_float, marked)))
            marks_for = self._marks_of_results(op, marked)
        result = op.run()
        with internals.without_dispatch_modes():
            for index, output in enumerate(_outputs(op, result)):
                self._mark(output, marks_for(index, output), op)
        return result

    def check_outputs(self, outputs: list[Tensor]) -> None:
        """Raise unless each row of the chunk's outputs depends on its own sample alone."""
        self._refuse_mixed(outputs)
        for output in outputs:
            marks = self._marks_of(output) if output.shape[:1] == (self._rows,) else None
            if marks is not None and (marks & ~_own_marks(output)).any():
                what = "an output's rows are not the samples, in their order"
                raise NeedsWholeBatch(what, "Put the samples first")

    def _refuse_mixed(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            marks = self._marks_of(tensor)
            mixer = marks is not None and self._by_storage[tensor.untyped_storage()].mixer
            if marks is not None and mixer and (marks == _BOTH).any():
                raise _mixing_error(mixer)

    def _marks_of_results(self, op: Op, marked: list[Tensor]) -> _MarksFor:
        """Work out, before an operation writes to anything, how to mark its outputs."""
        if isinstance(op, CompiledOp):  # It may turn any number into an index.
            is_safe = not op.replays_graphs and all(map(self._has_samples_first, marked))
            return self._by_trials(op, marked, self._swapped) if is_safe else _unmarked
        if not op.info.is_aten:
            return _unmarked
        if _is_elementwise(op):
            target = op.args[0] if op.name == "copy_" else op.named.get("out")
            inputs: list[Any] = [
                self._marks_of(tensor) for tensor in marked if tensor is not target
            ]
            return lambda _, output: reduce(
                torch.bitwise_or, (marks.to(output.device) for marks in inputs), _no_marks(output)
            )
        # The first argument is data. Integers elsewhere may be indices.
        data = set(map(id, tensors_among(op.args[:1])))
        if altered := list(filter(_is_float, marked)) or [t for t in marked if id(t) in data]:
            return self._by_trials(op, altered, self._perturbed)
        index: Any = self._marks_of(marked[0])
        return lambda _, output: _looked_up(index, output)

    def _by_trials(self, op: Op, altered: list[Tensor], alter: _Alter) -> _MarksFor:
        """Give each element of a result the marks whose inputs change it."""
        trials = _trials(op, altered, alter)

        def marks_for(index: int, output: Tensor) -> Tensor:
            if output.dtype is torch.long and self._compares_samples(op):
                raise _mixing_error(op.name + users_line())
            tried = [trial[index] for trial in trials if index < len(trial)]
            if len(tried) < 2 or any(x.shape != output.shape for x in tried):
                return _no_marks(output)
            if not _is_float(tried[0]):  # An index, as a router's, is a choice and no value.
                return _no_marks(output)
            if output.numel() == len(op.tensors) == 1 < altered[0].numel():
                marks: Any = self._marks_of(altered[0])  # A maximum would show only one of them.
                return _joint(marks, ())
            marks = _changes(output, tried, is_unordered=op.name.startswith(_UNORDERED_SUMS))
            has_weights = len(op.tensors) > len(altered) and not op.written
            if has_weights and _is_float(output) and not marks.any():
                return self._marks_by_row(altered[0], output)
            # Code sorts and counts a batch's integers to plan its work.
            return marks if _is_float(output) or (marks != _BOTH).all() else _no_marks(output)

        return marks_for

    def _compares_samples(self, op: Op) -> bool:
        """Tell whether an operation goes along an axis of floats that has several samples."""
        if "dim" not in op.info.parameters or not _is_float(op.tensors[0]):
            return False
        if (marks := self._marks_of(op.tensors[0])) is None or not marks.numel():
            return False
        dim = (internals.default_arguments(op.operator) | op.named)["dim"]
        return bool((_joint(marks, () if dim is None else dim) == _BOTH).any())

    def _marks_by_row(self, source: Tensor, output: Tensor) -> Tensor:
        """Pass each row's mark on to a result that no input has changed, as under zero weights."""
        marks: Any = self._marks_of(source)
        if not source.dim() or not source.numel():
            return _no_marks(output)
        rows = _joint(marks.reshape(len(source), -1), 1)
        return _no_marks(output) if (rows == _BOTH).any() else _looked_up(rows, output)

    def _perturbed(self, tensor: Tensor, mark: int) -> Tensor:
        """Return a copy in floats, with other values at this mark. Probabilities stay valid."""
        marks: Any = self._marks_of(tensor)
        noise = torch.arange(1009, device=tensor.device).mul(0.618).frac()
        noise = noise.repeat(tensor.numel() // len(noise) + 1)[: tensor.numel()]
        values = tensor.detach() if _is_float(tensor) else tensor.double()
        values = values.where(marks != mark, (values + noise.view_as(values).to(values.dtype)) / 4)
        return _copy_of(tensor, values) if _is_float(tensor) else values

    def _swapped(self, tensor: Tensor, mark: int) -> Tensor:
        """Return a copy in which the other mark's samples replace those with this mark."""
        rows, early = torch.arange(self._rows, device=tensor.device), _early_rows(self._rows)
        substitutes = rows % early if mark == _LATE else early + rows % (self._rows - early)
        rows = rows.where((rows < early) != (mark == _EARLY), substitutes)
        return _copy_of(tensor, tensor.detach().unflatten(0, (self._rows, -1))[rows].flatten(0, 1))

    def _has_samples_first(self, tensor: Tensor) -> bool:
        if not tensor.dim() or not tensor.numel() or len(tensor) % self._rows:
            return False
        marks: Any = self._marks_of(tensor)
        by_sample = marks.reshape(self._rows, -1)
        return not (by_sample & ~_own_marks(by_sample)).any()

    def _marks_of(self, tensor: Tensor) -> Tensor | None:
        """Return a view of the tensor's marks, with its shape, or None if it has none."""
        marks = self._by_storage.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if marks is None or len(marks.values) != _storage_size(tensor):
            return None
        return marks.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _mark(self, tensor: Tensor, marks: Tensor, op: Op | None = None) -> None:
        if self._marks_of(tensor) is None and marks.any():
            self._by_storage[tensor.untyped_storage()] = _Marks(
                marks.new_zeros(_storage_size(tensor))
            )
        if (view := self._marks_of(tensor)) is None:
            return
        with suppress(RuntimeError):  # A sampler's result may have another shape than its input.
            _assign(view, marks)
        # This read also ends the write, before another stream can come to these marks.
        if (view == _BOTH).any() and op is not None:
            self._by_storage[tensor.untyped_storage()].mixer = op.name + users_line()


def _mixing_error(what: str) -> NeedsWholeBatch:
    remedy = "Do that outside (a sequence layer needs batch_first=True)"
    return NeedsWholeBatch(f"{what} mixes the samples", remedy)


def _joint(marks: Tensor, dim: Any) -> Tensor:
    """Return all the marks that occur along some axes. An empty tuple stands for every axis."""
    return (marks & _EARLY).amax(dim) | (marks & _LATE).amax(dim)


def _is_elementwise(op: Op) -> bool:
    # A sampler may draw more often for other inputs, and so shift the later rows' numbers.
    is_sampler = op.draws and not any("dropout" in name for name in op.named)
    return op.is_copy or is_sampler or torch.Tag.pointwise in op.operator.tags


def _looked_up(index: Tensor, output: Tensor) -> Tensor:
    """Give the entries of a table the marks of their indices, if those have the leading axes."""
    shape = index.shape[:-1] if index.shape[-1:] == (1,) else index.shape
    if output.shape[: len(shape)] != shape:
        return _no_marks(output)
    return index.reshape(shape + (1,) * (output.dim() - len(shape))).to(output.device)


def _trials(op: Op, altered: list[Tensor], alter: _Alter) -> list[list[Tensor]]:
    """Return the operation's outputs with each mark's inputs altered, and leave no trace."""
    # cuDNN advances the state of its dropout without saying so.
    written = {id(op.named.get("dropout_state")), *(id(tensor) for _, tensor in op.written)}
    generators, trials = TorchGenerators(op.devices), []
    for mark in (_EARLY, _LATE):
        try:
            copies = {id(tensor): alter(tensor, mark) for tensor in altered}
            copies |= {id(t): _copy_of(t, t) for t in op.tensors if id(t) in written - set(copies)}
            trial = op.with_tensors(lambda t, copies=copies: copies.get(id(t), t))  # type: ignore[misc]
            trials.append(_outputs(trial, trial.run()))
        except Exception:  # It refuses such inputs, or there is no memory for them.
            return []
        finally:
            generators.restore()
    return trials


def _outputs(op: Op, result: object) -> list[Tensor]:
    tensors = [*trees.tensors_in(result), *(tensor for _, tensor in op.written)]
    return list({id(tensor): tensor for tensor in tensors if is_plain(tensor)}.values())


def _copy_of(like: Tensor, values: Tensor) -> Tensor:
    """Return a new tensor with these values, which lies in memory as ``like`` does."""
    start, stop = extent_of(like)
    memory = like.new_empty(start % _ALIGNMENT + max(stop - start, 0))
    copy = memory.as_strided(like.shape, like.stride(), start % _ALIGNMENT)
    _assign(copy, values.detach())
    return copy


def _assign(target: Tensor, values: Tensor) -> None:
    """Copy values to a tensor, which may be expanded."""
    first = tuple(slice(None if stride else 1) for stride in target.stride())
    target[first].copy_(values.expand_as(target)[first])


def _changes(output: Tensor, trials: list[Tensor], *, is_unordered: bool) -> Tensor:
    """Mark the elements that each trial has changed by more than rounding could."""
    eps = torch.finfo(trials[0].dtype).eps
    if trials[0].element_size() == 1:  # Torch has no arithmetic for such floats.
        trials = [trial.float() for trial in trials]
    output = output.detach().to(trials[0].dtype)
    size = output.abs().nan_to_num(0, 0)
    rounding = (size + size.mean()) * (eps**0.5 if is_unordered else min(eps**0.5, eps + 3e-4))
    early, late = ((trial - output).abs() > rounding for trial in trials)
    return early.byte() * _EARLY + late.byte() * _LATE


def _early_rows(rows: int) -> int:
    return rows // 2 | 1  # An odd number, so that mixing within pairs crosses the border too.


def _own_marks(tensor: Tensor) -> Tensor:
    """Return the marks of a tensor whose rows each depend on their own sample."""
    marks = torch.full(tensor.shape, _LATE, dtype=torch.uint8, device=tensor.device)
    marks[: _early_rows(len(tensor))] = _EARLY
    return marks


def _no_marks(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.uint8, device=tensor.device)


def _unmarked(_: int, output: Tensor) -> Tensor:
    return _no_marks(output)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
