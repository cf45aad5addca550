"""Take steps on one device: eagerly, and on a GPU as replays of a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.placement import is_accelerator
from ..core.reasons import FallbackReason, Unreplayable
from ..core.runtime.streams import can_capture
from ..replay.cache import RecordingCache, WarmUpPolicy
from ..replay.graphs.graph import Graph, copy_into
from ..replay.graphs.workspace import Workspace
from ..replay.life_cycle import LifeCycle, Request
from . import plan
from .function.batched import Batched
from .function.tasks import Places, SolverTask, merged
from .methods.method import Method, State

# Recording costs about as much as this many eager steps.
_EAGER_STEPS = 4
_MOST_RECORDINGS = 4
_LONGEST_BURST = 16
# A GPU takes as long for this many numbers as for fewer, so a batch need not shrink below it.
_SMALLEST_ON_GPU = 2**22
_MOST_IDLE_ROWS = 32  # For each row that runs, in a batch whose update is a kernel.


class Batch(NamedTuple):
    """Some problems: their rows in the group, their states, and their own inputs."""

    rows: Tensor
    state: State
    inputs: list[Tensor]

    @property
    def size(self) -> int:
        return self.rows.shape[0]

    def tensors(self) -> list[Tensor]:
        return [self.rows, *self.state, *self.inputs]

    def like(self, tensors: list[Tensor]) -> "Batch":
        end = 1 + len(self.state)
        return Batch(tensors[0], self.state._make(tensors[1:end]), tensors[end:])


Advance = Callable[[State, list[Tensor], list[Tensor]], None]


Update = Callable[[State, Sequence[Tensor]], None]  # A step, given the function's results.


def _advance(
    method: Method, evaluate: Callable[..., Any], places: Places, update: Update | None
) -> Advance:
    def advance(state: State, own: list[Tensor], shared: list[Tensor]) -> None:
        """Take a step, in place."""
        inputs = merged(places, own, shared)
        if update is None:
            _overwrite(state, method.step(state, lambda x: evaluate(x, *inputs)))
        else:
            update(state, evaluate(state.trial, *inputs))

    return advance


def _overwrite(state: State, new: State) -> None:
    for old, value in zip(state, new, strict=True):
        if value is not old:
            old.copy_(value)


class _StepGraph:
    """A start and a step for batches of one size, on tensors of its own."""

    def __init__(
        self, method: Method, advance: Advance, batch: Batch, shared: list[Tensor]
    ) -> None:
        self.batch = batch.like([tensor.clone() for tensor in batch.tensors()])
        self._workspace = Workspace(batch.rows.device)
        self._graph = Graph(self._workspace, is_short_lived=True)
        state = self.batch.state
        with self._graph.capture():
            _overwrite(state, method.start(state.x, state.lower, state.upper))
            self._graph.cut()
            advance(state, self.batch.inputs, shared)

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor]) -> Batch:
        batch, state = self.batch, self.batch.state
        with self._workspace.turn():
            batch.rows.copy_(rows)
            copy_into([state.x, state.lower, state.upper, *batch.inputs], [*point, *inputs])
            self._graph.segments[0].replay()
        return batch

    def __call__(self, batch: Batch, steps: int) -> Batch:
        with self._workspace.turn():
            if batch is not self.batch:
                copy_into(self.batch.tensors(), batch.tensors())
            for _ in range(steps):
                self._graph.segments[1].replay()
        return self.batch


_Burst = tuple[Batch, int]  # A batch, and how many steps it has yet to take.


class Stepper(LifeCycle[_Burst, _StepGraph]):
    """Steps a task's batches on one device. Each size of batch is a kind of call.

    Attributes:
        untuned: Why steps are not recorded, though they were meant to be.
    """

    def __init__(
        self,
        task: SolverTask,
        method: Method,
        batched: Batched,
        device: torch.device,
        update: Update | None,
    ) -> None:
        policy = WarmUpPolicy(_EAGER_STEPS, observed=0, is_cheap=True)
        super().__init__(RecordingCache(_MOST_RECORDINGS, policy))
        plan.keep_freed_memory()
        self._method, self._shared = method, task.load(None, device)
        self._is_batched, self._has_replayed = batched.unbatched is None, False
        self.has_update = update is not None
        elements = batched.elements + method.elements(task.size, task.samples)
        self._smallest = 1 << (_SMALLEST_ON_GPU // elements).bit_length()
        # Without a GPU, a look at the statuses costs nothing. A loop pays for every row.
        self._is_asynchronous = is_accelerator(device) and self._is_batched
        self.untuned: FallbackReason | None = None
        self.is_stopped = not can_capture(device) or batched.untuned is not None
        self._advance = _advance(method, batched.evaluate, task.places, update)

    @property
    def ways(self) -> list[str]:
        """What a note says about how it ran."""
        ways = ["with the method's update as one kernel"] * self.has_update
        return ways + ["replayed"] * self._has_replayed

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor], results: Any) -> Batch:
        """``point`` is the start with its bounds. Only a kernel can work in the ``results``."""
        if recording := self.recording_for(len(rows)):
            return recording.start(rows, point, inputs)
        return Batch(rows, self._method.start(*point), inputs)

    def burst(self, batch: Batch, steps: int) -> int:
        """Return how many steps to take, after these, before the next look at the statuses."""
        if not self._is_asynchronous:
            return 1
        wanted = max(2, steps // 8) if steps else _EAGER_STEPS
        wanted = _LONGEST_BURST if self._method.runs_in_step else min(wanted, _LONGEST_BURST)
        return max(1, min(wanted, self._method.max_steps + 1 - steps))

    def size_for(self, left: int, size: int) -> int:
        """A recording serves one size, so a GPU's batches come in few, with idle rows in them."""
        if self._is_asynchronous:
            if self.has_update:  # It skips what has ended, and a new recording would cost more.
                return size if size < _MOST_IDLE_ROWS * max(left, self._smallest) else left
            smaller = max(self._smallest, 1 << (left - 1).bit_length())
            return smaller if 2 * smaller <= size else size
        return left if 8 * left <= 7 * size or not self._is_batched else size

    def __call__(self, batch: Batch, steps: int) -> Batch:
        """Return the batch after some steps. It is valid until the next call."""
        while steps:
            batch, steps = self.run((batch, steps))
        return batch

    def look_up(self, call: _Burst) -> Request[_Burst, _StepGraph]:
        return self.decide(call, call[0].size, [])

    def run_plainly(self, call: _Burst) -> _Burst:
        self._advance(call[0].state, call[0].inputs, self._shared)
        return call[0], call[1] - 1

    def replay(self, request: Request[_Burst, _StepGraph], recording: _StepGraph) -> _Burst:
        (batch, steps), self._has_replayed = request.call, True
        return recording(batch, steps), 0

    def record(self, request: Request[_Burst, _StepGraph]) -> _Burst:
        batch = request.call[0]
        self.cache.recorded.trim(_MOST_RECORDINGS - 1)  # The new one may need the memory.
        try:
            self.cache.keep(
                request.key, _StepGraph(self._method, self._advance, batch, self._shared)
            )
        except Unreplayable as error:
            self.untuned = error.fallback_reason
            self.stop([self.untuned])
        return request.call
