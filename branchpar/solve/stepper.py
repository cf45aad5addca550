"""Run a solver's steps on one device: eagerly, or on a GPU as replays of a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.placement import is_accelerator
from ..core.reasons import Cause, FallbackReason, Unreplayable
from ..core.runtime.streams import can_capture
from ..core.switches import is_on
from ..replay.cache import RecordingCache, WarmUpPolicy
from ..replay.graphs.graph import free_failed_capture
from ..replay.graphs.recording import Recording
from ..replay.graphs.workspace import Workspace
from ..replay.life_cycle import LifeCycle, Request
from . import plan
from .function.batched import Batched
from .function.tasks import SolverTask
from .methods.method import Method, State

# Recording costs about as much as this many eager steps.
_EAGER_STEPS = 4
_MOST_RECORDINGS = 4
_LONGEST_BURST = 16
# A GPU takes as long for this many numbers as for fewer, so a batch need not shrink below it.
_SMALLEST_ON_GPU = 2**22
_MOST_IDLE_ROWS = 32  # For each row that runs, in a batch whose update is a kernel.


class Batch(NamedTuple):
    """The problems being stepped together: their row indices, state and per-problem inputs."""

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


Update = Callable[[State, Sequence[Tensor]], None]  # A step, given the function's results.
_Burst = tuple[Batch, int]  # A batch, and how many steps it has yet to take.
_Recorded = tuple[Recording, Batch]  # One step, and the batch that it works on in place.
_Request = Request[_Burst, _Recorded]


class Stepper(LifeCycle[_Burst, _Recorded]):
    """Runs a method's steps on one device. On a GPU, it replays a CUDA graph for each batch size.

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
        self._evaluate, self._merge, self._update = batched.evaluate, task.merge, update
        self.has_update = update is not None
        elements = batched.elements + method.elements(task.size, task.samples)
        self._smallest = 1 << (_SMALLEST_ON_GPU // elements).bit_length()
        # Without a GPU, a look at the statuses costs nothing. A loop pays for every row.
        self._is_asynchronous = is_accelerator(device) and self._is_batched
        self.untuned: FallbackReason | None = None
        self.is_stopped = not can_capture(device) or batched.untuned is not None
        self._is_switched_off = not self.is_stopped and not is_on("replay")
        self.is_stopped |= self._is_switched_off

    @property
    def ways(self) -> list[str]:
        """Phrases for ``Solution.notes`` that say how the steps ran, such as "replayed"."""
        ways = ["with the method's update as one kernel"] * self.has_update
        ways += [f"eagerly, since {Cause.SWITCHED_OFF('replay')}"] * self._is_switched_off
        return ways + ["replayed"] * self._has_replayed

    def start(self, rows: Tensor, point: list[Tensor], inputs: list[Tensor], results: Any) -> Batch:
        """Build a batch from the start and bounds. ``results`` is only for ``KernelStepper``."""
        return Batch(rows, self._method.start(*point), inputs)

    def burst(self, batch: Batch, steps: int) -> int:
        """Return how many steps to run before next reading the statuses, with ``steps`` done."""
        if not self._is_asynchronous:
            return 1
        wanted = max(2, steps // 8) if steps else _EAGER_STEPS
        wanted = _LONGEST_BURST if self._method.runs_in_step else min(wanted, _LONGEST_BURST)
        return max(1, min(wanted, self._method.max_steps + 1 - steps))

    def size_for(self, left: int, size: int) -> int:
        """Return the size that a batch should shrink to, now that ``left`` of its problems run.

        A recording serves one size, so a GPU uses few sizes and keeps finished rows as filler.
        """
        if self._is_asynchronous:
            if self.has_update:  # It skips what has ended, and a new recording would cost more.
                return size if size < _MOST_IDLE_ROWS * max(left, self._smallest) else left
            smaller = max(self._smallest, 1 << (left - 1).bit_length())
            return smaller if 2 * smaller <= size else size
        return left if 8 * left <= 7 * size or not self._is_batched else size

    def __call__(self, batch: Batch, steps: int) -> Batch:
        """Take ``steps`` steps, and return the batch, which is valid until the next call."""
        while steps:
            batch, steps = self.run((batch, steps))
        return batch

    def _step(self, batch: Batch) -> None:
        """Take one step, in place."""
        state, inputs = batch.state, self._merge(batch.inputs, self._shared)
        if self._update is not None:
            return self._update(state, self._evaluate(state.trial, *inputs))
        stepped = self._method.step(state, lambda x: self._evaluate(x, *inputs))
        for old, new in zip(state, stepped, strict=True):
            if new is not old:
                old.copy_(new)

    def look_up(self, call: _Burst) -> _Request:
        return self.decide(call, call[0].size, [])

    def run_plainly(self, call: _Burst) -> _Burst:
        self._step(call[0])
        return call[0], call[1] - 1

    def replay(self, request: _Request, recording: _Recorded) -> _Burst:
        (batch, steps), (step, stand_in), self._has_replayed = request.call, recording, True
        with step.workspace.turn():
            step.run(() if batch is stand_in else batch.tensors())
            for _ in range(steps - 1):
                step.run()
        return stand_in, 0

    def record(self, request: _Request) -> _Burst:
        batch = request.call[0]
        self.cache.recorded.trim(_MOST_RECORDINGS - 1)  # The new one may need the memory.
        step = Recording(Workspace(batch.rows.device), may_use_host=False, is_short_lived=True)
        try:
            with step.capturing(batch.tensors()) as tensors:
                self._step(stand_in := batch.like(tensors))
        except Unreplayable as error:
            self.untuned = error.fallback_reason
        else:
            self.keep(request.key, (step, stand_in))
            return request.call
        del step
        free_failed_capture(self.untuned)
        if self.untuned.cause is Cause.NO_ROOM:  # The solve goes on in chunks that can be replayed.
            raise torch.OutOfMemoryError(str(self.untuned))
        self.stop([self.untuned])
        return request.call
