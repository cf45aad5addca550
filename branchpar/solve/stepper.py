"""Take steps on one device: eagerly or compiled, and on a GPU as replays of a CUDA graph."""

import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals
from ..cache import BoundedCache
from ..placement import is_accelerator
from ..reasons import Cause, FallbackReason, Unreplayable, first_line
from ..replay.cache import RecordingCache, WarmUpPolicy
from ..replay.graph import Graph, copy_into, on_this_thread
from ..replay.life_cycle import LifeCycle, Request
from ..replay.workspace import Workspace
from ..runtime.streams import can_capture
from .batched import Batched
from .methods.method import Method, State
from .tasks import Places, SolverTask, merged

# Recording costs about as much as this many eager steps.
_EAGER_STEPS = 4
_MOST_RECORDINGS = 4
_MOST_IDLE = 2  # Sets of recordings that are kept for later calls, with their memory.
_LONGEST_BURST = 16
# A GPU takes as long for this many numbers as for fewer, so a batch need not shrink below it.
_SMALLEST_ON_GPU = 2**22
# Roughly how many compiled rows cost as much as one that is not.
_COMPILED_GAIN_ON_GPU, _COMPILED_GAIN_ON_CPU = 32, 3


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


def _compiled(advance: Any) -> Advance:
    # Torch counts recompilations by code object, and gives up after a few.
    code = advance.__code__.replace()
    own = types.FunctionType(code, advance.__globals__, closure=advance.__closure__)
    return torch.compile(own, fullgraph=True, dynamic=False)


class _StepGraph:
    """A start and a step for batches of one size, on tensors of its own.

    Attributes:
        needed: How many steps the latest batch took that ran to its end here.
    """

    def __init__(
        self, method: Method, advance: Advance, batch: Batch, shared: list[Tensor]
    ) -> None:
        self.batch, self.needed = batch.like([tensor.clone() for tensor in batch.tensors()]), 0
        self._shared, self._source = [tensor.clone() for tensor in shared], shared
        self._workspace = Workspace(batch.rows.device)
        self._graph = Graph(self._workspace, is_short_lived=True)
        state = self.batch.state
        with self._graph.capture():
            _overwrite(state, method.start(state.x, state.lower, state.upper))
            self._graph.cut()
            advance(state, self.batch.inputs, self._shared)

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor]) -> Batch:
        batch, state = self.batch, self.batch.state
        with self._workspace.turn():
            batch.rows.copy_(rows)
            copy_into([state.x, state.lower, state.upper, *batch.inputs], [*point, *inputs])
            self._graph.segments[0].replay()
        return batch

    def __call__(self, batch: Batch, shared: list[Tensor], steps: int) -> Batch:
        with self._workspace.turn():
            if shared is not self._source:
                copy_into(self._shared, shared)
                self._source = shared
            if batch is not self.batch:
                copy_into(self.batch.tensors(), batch.tensors())
            for _ in range(steps):
                self._graph.segments[1].replay()
        return self.batch

    def release(self) -> None:
        self._source = []


_idle: BoundedCache[RecordingCache[_StepGraph]] = BoundedCache(_MOST_IDLE)
free_recordings = _idle.clear
_Burst = tuple[Batch, int]  # A batch, and how many steps it has yet to take.


class Stepper(LifeCycle[_Burst, _StepGraph]):
    """Steps a task's batches on one device. Each size of batch is a kind of call.

    Attributes:
        compiled_size: The one size of batch whose step is compiled, if any. Some of ``vmap``'s
            rules cannot be compiled for all sizes, and each further size would take many seconds.
        untuned: Why steps are not compiled or recorded, though they were meant to be.
    """

    def __init__(
        self,
        task: SolverTask,
        method: Method,
        batched: Batched,
        device: torch.device,
        compiled_size: int | None,
        update: Update | None,
    ) -> None:
        self._key = compiled_size and (batched, method, compiled_size)
        plain = 1 if compiled_size else _EAGER_STEPS
        policy = WarmUpPolicy(plain, observed=0, is_cheap=True)
        # Another thread that solves the same function must not share them.
        super().__init__(_idle.take(self._key) or RecordingCache(_MOST_RECORDINGS, policy))
        self._method = method
        self.compiled_size, self._shared = compiled_size, task.load(None, device)
        self._is_batched, self._has_replayed = batched.unbatched is None, False
        self._has_update = update is not None
        elements = batched.elements + method.elements(task.size, task.samples)
        self._smallest = 1 << (_SMALLEST_ON_GPU // elements).bit_length()
        # Without a GPU, a look at the statuses costs nothing. A loop pays for every row.
        self._is_asynchronous = is_accelerator(device) and self._is_batched
        self.untuned: FallbackReason | None = None
        self.is_stopped = not can_capture(device) or batched.untuned is not None
        self._eager = self._compiled = _advance(method, batched.evaluate, task.places, update)
        if compiled_size:
            compile_step = partial(_compiled, self._eager)
            self._compiled = batched.compiled.get_or_make((method, compiled_size), compile_step)

    @property
    def ways(self) -> list[str]:
        """What a note says about how it ran."""
        ways = ["compiled"] * bool(self.compiled_size)
        ways += ["with the method's update as one kernel"] * self._has_update
        return ways + ["replayed"] * self._has_replayed

    def close(self) -> None:
        if self.compiled_size and self.cache.recorded:
            self.cache.forget(lambda key: key not in self.cache.recorded)  # A thread warms up anew.
            for entry in self.cache.recorded.values():
                assert entry.recording is not None
                entry.recording.release()
            _idle.put(self._key, self.cache)

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor], results: Any) -> Batch:
        """``point`` is the start with its bounds. Only a kernel can work in the ``results``."""
        if recording := self.recording_for(len(rows)):
            return recording.start(rows, point, inputs)
        return Batch(rows, self._method.start(*point), inputs)

    def burst(self, batch: Batch, steps: int) -> int:
        """Return how many steps to take, after these, before the next look at the statuses."""
        if not self._is_asynchronous:
            return 1
        recording = self.recording_for(batch.size)
        wanted = max(2, steps // 8) if steps else (recording and recording.needed) or 4
        wanted = _LONGEST_BURST if self._method.runs_in_step else min(wanted, _LONGEST_BURST)
        return max(1, min(wanted, self._method.max_steps + 1 - steps))

    def size_for(self, left: int, size: int) -> int:
        """A recording serves one size, so a GPU's batches come in few, with idle rows in them."""
        if size == self.compiled_size:  # Smaller batches are not compiled.
            is_small = self._is_asynchronous and size < _COMPILED_GAIN_ON_GPU * self._smallest
            gain = _COMPILED_GAIN_ON_GPU if self._is_asynchronous else _COMPILED_GAIN_ON_CPU
            if is_small or gain * left > size:
                return size
        if self._is_asynchronous:
            if self._has_update:  # It skips what has ended, and a new recording would cost more.
                return size if size < _COMPILED_GAIN_ON_GPU * max(left, self._smallest) else left
            smaller = max(self._smallest, 1 << (left - 1).bit_length())
            return smaller if 2 * smaller <= size else size
        return left if 8 * left <= 7 * size or not self._is_batched else size

    def note_end(self, batch: Batch) -> None:
        """All of a batch has ended without shrinking. The next may well take as long."""
        if batch.size == self.compiled_size and (recording := self.recording_for(batch.size)):
            recording.needed = int(batch.state.steps.max()) + 1

    def __call__(self, batch: Batch, steps: int) -> Batch:
        """Return the batch after some steps. It is valid until the next call."""
        while steps:
            batch, steps = self.run((batch, steps))
        return batch

    def look_up(self, call: _Burst) -> Request[_Burst, _StepGraph]:
        return self.decide(call, call[0].size, [])

    def run_plainly(self, call: _Burst) -> _Burst:
        self._step(call[0])
        return call[0], call[1] - 1

    def replay(self, request: Request[_Burst, _StepGraph], recording: _StepGraph) -> _Burst:
        (batch, steps), self._has_replayed = request.call, True
        return recording(batch, self._shared, steps), 0

    def _step(self, batch: Batch) -> None:
        if batch.size == self.compiled_size:
            try:
                # As in a capture, or that would compile it once more. Compiling is not thread-safe.
                with on_this_thread(), internals.forward_mode_lock:
                    return self._compiled(batch.state, batch.inputs, self._shared)
            except internals.compile_errors() as error:
                self.compiled_size = None
                self.untuned = Cause.FAILS("torch.compile", f" ({first_line(error)})")
        return self._eager(batch.state, batch.inputs, self._shared)

    def record(self, request: Request[_Burst, _StepGraph]) -> _Burst:
        batch = request.call[0]
        self.cache.recorded.trim(_MOST_RECORDINGS - 1)  # The new one may need the memory.
        advance = self._compiled if batch.size == self.compiled_size else self._eager
        try:
            self.cache.keep(request.key, _StepGraph(self._method, advance, batch, self._shared))
        except Unreplayable as error:
            self.untuned = error.fallback_reason
            self.stop([self.untuned])
        return request.call
