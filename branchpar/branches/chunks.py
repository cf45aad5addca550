"""Split a batch into chunks and join their outputs, or say why that would change the results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..core import arrays, objects, trees
from ..core.dispatch.modes import FunctionTracer
from ..core.dispatch.ops import written_by
from ..core.each import Call, NoChunk
from ..core.fallback import users_line
from ..core.runtime import streams
from ..core.runtime.observation import current_observer
from .execution.executor import execute
from .execution.history import CallHistory
from .execution.pipeline import pipelined, shifted
from .execution.plan import Plan

_WHOLE = "Wrap it in NoChunk, if every chunk is to get all of it"
_NORMS: Any = tuple(kind for name, kind in vars(nn).items() if "BatchNorm" in name)
_RECURRENT = "lstm", "gru", "rnn_tanh", "rnn_relu"


class Chunks:
    """Runs a pipelined plan of some modules on the chunks of a batch.

    Args:
        modules: By the title that errors give them.
    """

    def __init__(self, count: int, modules: Mapping[str, nn.Module]) -> None:
        self.count = count
        self._inside = [
            (f"{path!r} in {title}" if path else title, inner)
            for title, module in modules.items()
            for path, inner in module.named_modules()
        ]
        self._norms = [pair for pair in self._inside if isinstance(pair[1], _NORMS)]

    def pipeline(self, plan: Plan) -> Plan:
        return pipelined(plan, self.count)

    def run(
        self,
        plan: Plan,
        history: CallHistory,
        home: torch.device | None,
        calls: list[Call],
        wire: Callable[[list[Call]], list[Call]] = list,
    ) -> list[Any]:
        """Return each output for the whole batch. ``wire`` gives one chunk's tasks their calls."""
        for title, norm in self._norms:
            if norm.training or norm.running_mean is None:
                raise ValueError(self._normalises(title))
        sizes, by_chunk = self._split(calls)
        step = len(plan.tasks) // self.count
        wired = [shifted(c, n * step) for n, chunk in enumerate(by_chunk) for c in wire(chunk)]
        # A compiler would compile again for the mode, and a traced call has had an eager one.
        is_seen = not history.is_new or current_observer() or streams.is_capturing()
        is_watched = not is_seen and not any(task.traits.is_compiled for task in plan.tasks)
        with self._watch(set(sizes)) if is_watched else nullcontext():
            outputs = execute(plan, wired, history, home=home)
        count = len(outputs) // self.count
        titles = [plan.tasks[index] for index in plan.outputs[:count]]
        return [
            self._joined(outputs[i::count], sizes, f" of {t.noun} {t.name!r}" if t.name else "")
            for i, t in enumerate(titles)
        ]

    def _split(self, calls: list[Call]) -> tuple[list[int], list[list[Call]]]:
        """Return the chunks' sizes, as ``tensor_split`` has them, and each chunk's calls."""
        distinct = {id(call): call for call in calls}
        leaves = trees.leaves(list(distinct.values()), (NoChunk, PackedSequence))
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
        rows = self._rows_of(list(tensors.values()))
        sizes = [rows // self.count + (n < rows % self.count) for n in range(self.count)]
        pieces = {key: tensor.split(sizes) for key, tensor in tensors.items()}

        def piece(number: int, part: Any) -> Any:
            if isinstance(part, NoChunk):
                return part.value
            if id(part) in pieces:
                return pieces[id(part)][number]
            if not number and (what := _cannot_split(part, rows)):
                raise TypeError(
                    f"chunks={self.count} splits only tensors, but an argument is {what}.\n"
                    f"{_WHOLE}, or pass tensors with one row for each sample."
                )
            return part

        by_chunk = []
        for number in range(self.count):
            split = {key: trees.map_parts(c, partial(piece, number)) for key, c in distinct.items()}
            by_chunk.append([split[id(call)] for call in calls])
        return sizes, by_chunk

    def _rows_of(self, tensors: list[Tensor]) -> int:
        subject = f"chunks={self.count} splits every tensor argument along its first axis"
        if not tensors:
            raise ValueError(f"{subject}, but there is none.\nPass the batch as a tensor.")
        if len(rows := {tensor.shape[:1] for tensor in tensors}) > 1 or () in rows:
            shapes = ", ".join(dict.fromkeys(str(tuple(tensor.shape)) for tensor in tensors))
            raise ValueError(
                f"{subject}, but their shapes are {shapes}.\nOne is no batch. {_WHOLE}."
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
            "Return tensors with one row for each sample, and compute a loss from those."
        )

    # Work that a chunk would do otherwise than the whole batch

    def _normalises(self, what: str) -> str:
        return (
            f"{what} normalises with the statistics of the batch, which chunks={self.count} would "
            "change.\nPut it in eval mode, use another norm such as GroupNorm, or use no chunks."
        )

    def _watch(self, sizes: set[int]) -> FunctionTracer:
        """Return a mode that raises before such work is done."""
        buffers = {
            id(buffer): f"the buffer {name!r} of {title}"
            for title, module in self._inside
            for name, buffer in module.named_buffers(recurse=False)
        }

        def check(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            name = getattr(function, "__name__", "")
            if name in ("batch_norm", "instance_norm"):
                # In both forms of both functions, this flag asks for the input's own statistics.
                flags = kwargs.get("training"), kwargs.get("use_input_stats"), *args[5:6]
                if any(flags) and name == "batch_norm":
                    raise ValueError(self._normalises(f"batch_norm{users_line()}"))
                if not any(flags):
                    return function(*args, **kwargs)
            for tensor in written_by(name, args, kwargs):
                if id(tensor) in buffers:
                    raise ValueError(
                        f"{buffers[id(tensor)]} is updated{users_line()}, which would happen once "
                        f"for each of chunks={self.count}.\nPut it in eval mode, or use no chunks."
                    )
            is_time_first = name in _RECURRENT and args[-1] is False
            if is_time_first or name == "multi_head_attention_forward":
                steps, *others = args[0].shape[:-1]
                if steps in sizes and not any(n % size == 0 for n in others for size in sizes):
                    raise ValueError(
                        f"chunks={self.count} has split a sequence along its time axis, "
                        f"for {name}{users_line()}.\nPut the samples first, with batch_first=True."
                    )
            return function(*args, **kwargs)

        return FunctionTracer(check)


def _cannot_split(part: Any, rows: int) -> str | None:
    """Name an argument that is no tensor, but may have an entry for each sample."""
    if isinstance(part, PackedSequence) or arrays.is_array(part):
        return f"a {type(part).__name__}"
    if objects.is_plain_object(part) and not trees.unpack(part) and objects.tensors_inside([part]):
        return f"a {type(part).__name__} that holds tensors"
    if isinstance(part, list) and len(part) == rows and not trees.tensors_in(part):
        return f"a list of {rows} values"
    return None
