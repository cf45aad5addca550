"""Split a batch into chunks and join their outputs, or say why that would change the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core import arrays, internals, objects, trees
from ..core.dispatch.memory import overlapping
from ..core.dispatch.tracer import traced_by
from ..core.each import Call, Common, NoChunk, unchunked
from ..core.fallback import WarnOnce
from ..core.runtime import streams
from ..core.runtime.observation import current_observer, traces_only_forward
from .batch_watch import HeldTensors, NeedsWholeBatch
from .execution.executor import anchored, execute
from .execution.history import CallHistory
from .execution.pipeline import pipelined, shifted, without_last_chunk
from .execution.plan import Plan, Task
from .execution.stand_ins import counting
from .execution.transfer import gather
from .mixing import MixingWatch
from .spread.notes import STAYS_WHOLE

_LONGEST_SIZE = 3  # A tuple of up to this many numbers is taken for a size.
_NORMS: Any = tuple(kind for name, kind in vars(nn).items() if "BatchNorm" in name)


class Chunks:
    """Runs a pipelined plan of some modules on the chunks of a batch.

    Args:
        modules: By the title that errors give them.
    """

    def __init__(self, count: int, modules: Mapping[str, nn.Module]) -> None:
        self.count, self._warn = count, WarnOnce()
        self._inside = {
            f"{path!r} in {title}" if path else title: inner
            for title, module in modules.items()
            for path, inner in module.named_modules()
        }
        self._norms = [pair for pair in self._inside.items() if isinstance(pair[1], _NORMS)]

    def count_for(self, tasks: Sequence[Task]) -> int:
        """Return how many chunks these tasks get: one, if chunks would not be safe."""
        has_graphs = any(task.traits.replays_graphs for task in tasks)
        return self.count if internals.can_trace() and not has_graphs else 1

    def pipeline(self, plan: Plan) -> Plan:
        return pipelined(plan, self.count) if self.count_for(plan.tasks) > 1 else plan

    def run(
        self,
        plan: Plan,
        history: CallHistory,
        home: torch.device | None,
        calls: list[Call],
        common: Common,
        wire: Callable[[list[Call]], list[Call]] = list,
    ) -> list[Any]:
        """Return each output for the whole batch. ``wire`` gives one chunk's tasks their calls."""
        if self.count_for(plan.tasks) == 1:
            if internals.can_trace():  # Otherwise that has given its own warning.
                self._warn(STAYS_WHOLE)
            return execute(
                plan, wire(list(map(unchunked, calls))), history, home=home, common=common
            )
        self._refuse_batch_norms()
        distinct = {id(call): call for call in calls}
        leaves = trees.leaves(list(distinct.values()), (NoChunk, PackedSequence))
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        rows = self._rows_of(list(tensors.values()))
        # A traced call has had an eager one before it.
        is_watched = history.is_new and not current_observer() and not streams.is_capturing()
        count, step = self.count, len(plan.tasks) // self.count
        # One sample alone shows no mixing. A checkpoint's repeat needs the first run's chunks.
        is_first = is_watched and not history.was_paired
        if rows == count and (is_first or internals.may_be_checkpointed()):
            plan, count = without_last_chunk(plan, count), count - 1
        sizes = [rows // count + (n < rows % count) for n in range(count)]
        pieces = {key: list(tensor.split(sizes)) for key, tensor in tensors.items()}
        if is_watched:
            _copy_first_chunk(list(pieces.values()))
        # The caller sees writes to these. Views would have one version counter for all chunks.
        private = [] if common == "all" else [key for key in tensors if key not in common]
        pieces |= {key: [counting(piece.clone()) for piece in pieces[key]] for key in private}
        versions = {key: list(map(objects.writes_to, pieces[key])) for key in private}

        wired = list[Call]()
        for number in range(count):
            piece = partial(self._piece, pieces, rows, number)
            by_id = {key: trees.map_parts(call, piece) for key, call in distinct.items()}
            wired += [shifted(c, number * step) for c in wire([by_id[id(c)] for c in calls])]
        if common != "all":
            common = common | {id(piece) for key in common for piece in pieces.get(key, ())}
        run = partial(
            execute, calls=wired, history=history, home=home, common=common, gathers=False
        )
        if is_watched:
            try:
                outputs = self._watched(run, plan, count, wired, [p[0] for p in pieces.values()])
            except NeedsWholeBatch:
                history.is_new = True  # So that the next call is refused too.
                raise
            if count == 1 and is_first:  # It takes two chunks to see what each one changes.
                history.is_new = history.was_paired = True
        else:
            outputs = run(plan)

        for key in private:
            if versions[key] != list(map(objects.writes_to, pieces[key])):
                tensors[key].copy_(torch.cat(pieces[key]))
        width = len(outputs) // count
        makers = [plan.tasks[index] for index in plan.outputs[:width]]
        joined = [
            self._joined(outputs[i::width], sizes, f" of {t.noun} {t.name!r}" if t.name else "")
            for i, t in enumerate(makers)
        ]
        # Copied one by one, a chunk's gradient could have to wait for another's whole backward.
        return anchored([gather(output, home) for output in joined], plan)

    def _refuse_batch_norms(self) -> None:
        for title, norm in self._norms:
            if norm.training or norm.running_mean is None:
                what = f"{title} normalises with the statistics of the batch"
                raise NeedsWholeBatch(what, "Put it in eval mode, take a norm such as GroupNorm")

    def _piece(
        self, pieces: Mapping[int, Sequence[Tensor]], rows: int, number: int, part: Any
    ) -> Any:
        if isinstance(part, NoChunk):
            return part.value
        if id(part) in pieces:
            return pieces[id(part)][number]
        if not number and (what := _cannot_split(part, rows)):
            raise TypeError(
                f"chunks={self.count} splits only tensors, but an argument is {what}.\n"
                "Pass tensors with a row for each sample, or wrap what all chunks get in NoChunk."
            )
        return part

    def _watched(
        self,
        run: Callable[[Plan], list[Any]],
        plan: Plan,
        count: int,
        calls: list[Call],
        first_chunk: list[Tensor],
    ) -> list[Any]:
        """Run the plan, and raise if it does something that needs the whole batch."""
        # A checkpoint's repeat has been watched before, and its backward may overwrite inputs.
        mixing = MixingWatch([] if internals.in_backward() else first_chunk)
        held, leaves = [HeldTensors(self._inside)], trees.leaves(calls)
        tasks, second = list(plan.tasks), len(plan.tasks) // count

        def after_first_chunk(*args: Any, **kwargs: Any) -> Any:
            with internals.without_dispatch_modes():
                held.append(HeldTensors(self._inside))  # It may have filled a cache.
            return plan.tasks[second].run(*args, **kwargs)

        if count > 1:
            tasks[second] = replace(tasks[second], run=after_first_chunk)
        try:
            with traces_only_forward.set_to(True), traced_by(mixing):
                outputs = run(replace(plan, tasks=tuple(tasks)))
            if count > 1 and (what := held[-1].first_change()):
                raise NeedsWholeBatch(f"{what} changes with each chunk", "Put it in eval mode")
            if list(map(id, leaves)) != list(map(id, trees.leaves(calls))):
                what = "a list or dict among the arguments is changed"
                raise NeedsWholeBatch(what, "Change a copy of it and return that")
            mixing.check_outputs(trees.tensors_in(outputs[: len(outputs) // count]))
        except NeedsWholeBatch:
            held[0].restore()
            raise
        return outputs

    def _rows_of(self, tensors: list[Tensor]) -> int:
        subject = f"chunks={self.count} splits every tensor argument along its first axis"
        if not tensors:
            raise ValueError(f"{subject}, but there is none.\nPass the batch as a tensor.")
        if len(rows := {tensor.shape[:1] for tensor in tensors}) > 1 or () in rows:
            shapes = ", ".join(dict.fromkeys(str(tuple(tensor.shape)) for tensor in tensors))
            raise ValueError(
                f"{subject}, but their shapes are {shapes}.\n"
                "Give them one number of samples, or wrap what is no batch in NoChunk."
            )
        if (count := len(tensors[0])) < self.count:
            raise ValueError(
                f"chunks={self.count} is more than the batch's {count} samples.\n"
                "Use fewer chunks, or drop a short last batch."
            )
        return count

    def _joined(self, values: Sequence[Any], sizes: list[int], whose: str) -> Any:
        first = values[0]
        if all(isinstance(value, Tensor) for value in values):
            shapes = [tuple(value.shape) for value in values]
            if shapes == [(size, *first.shape[1:]) for size in sizes]:
                return torch.cat(list(values))
            what = f"has the shapes {shapes} for chunks of {sizes} samples"
        elif isinstance(first, list) and len(first) == sizes[0] and not trees.tensors_in(first):
            what = "is a list of values that is as long as a chunk"
        elif (opened := trees.unpack(first)) and not isinstance(first, PackedSequence):
            parts = [trees.unpack(value) or ((), None) for value in values]
            if all((len(c), context) == (len(opened[0]), opened[1]) for c, context in parts):
                columns = zip(*(children for children, _ in parts), strict=True)
                joined = [self._joined(column, sizes, whose) for column in columns]
                return trees.repack(first, opened[1], joined)
            what = "has another form for each chunk"
        elif objects.all_tensors(values) or arrays.is_array(first):
            what = f"is a {type(first).__name__}"
        elif all(value is first or value == first for value in values):
            return first
        else:
            what = f"is {first!r} for one chunk only"
        raise ValueError(
            f"chunks={self.count} joins outputs along their first axis, but one{whose} {what}.\n"
            "Return tensors with one row for each sample. Compute a loss outside, and turn off a "
            "model's cache."
        )


def _copy_first_chunk(pieces: list[list[Tensor]]) -> None:
    """Give each tensor's first piece a storage of its own, so that its marks take little memory.

    Tensors that overlap stay as they are, since a write to one has to show in the other.
    """
    aliases = set().union(*overlapping([chunks[0] for chunks in pieces]))
    for index, chunks in enumerate(pieces):
        if index not in aliases:
            chunks[0] = chunks[0].clone()


def _cannot_split(part: Any, rows: int) -> str | None:
    """Name an argument that is no tensor, but may have an entry for each sample."""
    if isinstance(part, PackedSequence) or arrays.is_array(part):
        return f"a {type(part).__name__}"
    if objects.is_plain_object(part) and not trees.unpack(part) and objects.tensors_inside([part]):
        return f"a {type(part).__name__} that holds tensors"
    is_long = isinstance(part, list) or (type(part) is tuple and rows > _LONGEST_SIZE)
    if is_long and len(part) == rows and not trees.tensors_in(part):
        return f"a {type(part).__name__} of {rows} values"
    return None
