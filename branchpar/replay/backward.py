"""The backward of a recording, for whichever of its outputs get a gradient.

The autograd graph of the captured forward is kept, and every replay refills the tensors that it
saved. So a backward can always run eagerly through it. The first one does, under observation, and
the next forward captures it. Unused outputs thus never stand in as zeros.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import internals
from ..observe import Observer
from ..runtime import streams
from ..trace import Obstacle, Trace, Unreplayable
from .graph import Graph, Workspace, copy_into, on_this_thread, stand_ins

Pattern = tuple[int, ...]  # The outputs that have a gradient.

_MOST_PATTERNS = 4
_ALIGNMENT = 16  # In elements. Optimizers' kernels are slower on memory that is not aligned.


@dataclass
class _Captured:
    graph: Graph
    incoming: list[Tensor]
    gradients: "_Packed"


class Backward:
    def __init__(self, workspace: Workspace, outputs: list[Tensor], leaves: list[Tensor]) -> None:
        self._workspace = workspace
        self._outputs = outputs
        self._leaves = leaves
        self._captured: dict[Pattern, _Captured] = {}
        self._next: Pattern | None = None
        self._obstacle: Obstacle | None = None
        self._traces: dict[Pattern, Trace] = {}
        self.is_due = False  # Whether the next backward is to be compared with the first.

    def __call__(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        """Return the leaves' gradients, in memory that the caller owns."""
        if not pattern:
            return [None] * len(self._leaves)
        is_wrapped = internals.under_transform() or any(map(internals.is_batched, incoming))
        with self._workspace.turn():
            if is_wrapped:
                return self._run_eagerly(pattern, incoming)
            captured = self._captured.get(pattern)
            if captured is None or self.is_due:
                return self._observe(pattern, incoming)
            copy_into(captured.incoming, incoming)
            captured.graph.segments[0].replay()
            return captured.gradients.copy_out()

    def _differentiate(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        with on_this_thread(), torch.autocast(self._workspace.device.type, enabled=False):
            outputs = [self._outputs[index] for index in pattern]
            with internals.no_stream_mismatch_warning():  # An output may be one of the leaves.
                return gradients_of(outputs, self._leaves, incoming, create_graph=False)

    def _run_eagerly(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        gradients = self._differentiate(pattern, incoming)
        # They are allocated on the capture streams, but copied on this one.
        streams.record_use(gradients, torch.accelerator.current_stream(self._workspace.device))
        return [g if g is None else g.clone() for g in gradients]

    def _observe(self, pattern: Pattern, incoming: list[Tensor]) -> list[Tensor | None]:
        observer = Observer([g for g in incoming if g.layout is torch.strided], backward_only=True)
        with observer.watching():
            gradients = self._run_eagerly(pattern, incoming)
        trace, self.is_due = observer.trace, False
        first = self._traces.setdefault(pattern, Trace(trace.steps))
        if trace.obstacles:
            self._obstacle = Obstacle(None, f"in its backward, {trace.obstacles[0].reason}")
        elif trace.draws or trace.written or trace.statistics:
            self._obstacle = Obstacle(None, "its backward draws random numbers or updates state")
        elif difference := trace.difference_from(first):
            self._obstacle = difference
        elif pattern not in self._captured and len(self._captured) < _MOST_PATTERNS:
            self._next = pattern
        return gradients

    def capture_next(self) -> None:
        """Capture the backward that last ran eagerly. Raise if it cannot be replayed."""
        if self._obstacle is not None:
            raise Unreplayable(self._obstacle)
        pattern, self._next = self._next, None
        if pattern is None:
            return
        outputs = [self._outputs[index] for index in pattern]
        with self._workspace.turn():
            # A rehearsal on this thread, whose cuDNN plans and cuBLAS handle the capture will use.
            self._differentiate(pattern, [torch.zeros_like(output) for output in outputs])
            graph = Graph(self._workspace, draws=False)
            with graph.capture():
                incoming = stand_ins(outputs)
                with Observer(incoming, strict=True, backward_only=True).watching():
                    gradients = self._differentiate(pattern, incoming)
                packed = _Packed(gradients)
        self._captured[pattern] = _Captured(graph, incoming, packed)


def gradients_of(
    outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor], *, create_graph: bool
) -> list[Tensor | None]:
    """Differentiate, keeping the graph. A leaf that needs or gets no gradient has None."""
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(
        torch.autograd.grad(
            outputs,
            wanted,
            incoming,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


class _Packed:
    """Gradients side by side, a buffer for each dtype, so that they leave a graph as one copy."""

    def __init__(self, gradients: list[Tensor | None]) -> None:
        present = [gradient for gradient in gradients if gradient is not None]
        self._is_present = [gradient is not None for gradient in gradients]
        self._places, ends = [], dict.fromkeys((gradient.dtype for gradient in present), 0)
        for gradient in present:
            strides = torch.empty_like(gradient, device="meta").stride()
            self._places.append((gradient.dtype, (gradient.shape, strides, ends[gradient.dtype])))
            ends[gradient.dtype] += -(-gradient.numel() // _ALIGNMENT) * _ALIGNMENT
        self._buffers = {
            dtype: present[0].new_empty(end, dtype=dtype) for dtype, end in ends.items()
        }
        copy_into([self._buffers[dtype].as_strided(*at) for dtype, at in self._places], present)

    def copy_out(self) -> list[Tensor | None]:
        buffers = {dtype: buffer.clone() for dtype, buffer in self._buffers.items()}
        with internals.without_view_tracking():
            views = iter([buffers[dtype].as_strided(*at) for dtype, at in self._places])
        return [next(views) if is_present else None for is_present in self._is_present]
