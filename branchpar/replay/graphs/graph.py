"""Capture work as CUDA graphs, on streams that the library creates for that."""

import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...core import internals
from ...core.dispatch.tracer import on_this_thread, traced_by
from ...core.fallback import users_line_in
from ...core.reasons import Cause, FallbackReason, Unreplayable, first_line
from ...core.runtime import streams
from .cuda import Memory
from .dataflow import DataFlow
from .workspace import BACKENDS, PRIORITY, Pool, Workspace, lock

_Result = TypeVar("_Result")
BROKEN = Cause.RECORDING_FAILED("the code has caught an earlier failure", "")


class CapturedGraph:
    """Captures work as CUDA graphs: one segment, or several if the host has to work in between.

    Args:
        draws: Whether it draws random numbers that no observer will report.
        awaits_backward: Whether a later graph reads what it leaves in the pool.
        marks_states: Whether its checkpoints' random states are used outside this graph.
        is_short_lived: Whether it is freed before other code needs its memory, and too soon to
            repay the search for side streams.
    """

    def __init__(
        self,
        workspace: Workspace,
        *,
        draws: bool = False,
        pool: Pool | None = None,
        awaits_backward: bool = False,
        marks_states: bool = False,
        is_short_lived: bool = False,
    ) -> None:
        self.segments: list[Any] = []
        self.workspace, self.pool = workspace, pool or workspace.free_pool()
        self._awaits_backward = awaits_backward
        self._draws, self.marks_states, self._is_short_lived = draws, marks_states, is_short_lived
        # Or cuBLAS might keep memory in which another shape's activations wait for backward.
        self.flow = DataFlow(workspace, keeps_to_prepared=awaits_backward and self.pool.graphs > 0)
        self._open = False
        # Torch frees the cuBLAS workspace of a graph's first stream along with the graph, though
        # other graphs may use it. So a capture starts on a stream that runs nothing.
        self._origins = [streams.ring(d, PRIORITY, streams.RING_SIZE) for d in workspace.devices]
        self._callers = workspace.current_streams()

    @property
    def keeps_its_memory(self) -> bool:
        """Whether this is its pool's only graph, so that no other overwrites its results."""
        return self.pool.graphs == 1

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Record the work inside, without running it. Raise ``Unreplayable`` if that fails."""
        backend = BACKENDS[self.workspace.device.type]
        # Any other has no private pools, and really frees what a replay would write to.
        if (allocator := backend.allocator()) != "native":
            raise Unreplayable(Cause.OTHER_ALLOCATOR(allocator, general=True, lasting=True))
        pool = streams.using_pool(self.workspace.stream_pool)
        with lock, pool, on_each_device(self.workspace.streams), on_this_thread():
            backend.free_cached_memory()
            self.workspace.measure_room(memories := self.workspace.memories())
            self.pool.graphs += 1
            try:
                self._begin()
                with self.scheduling():
                    yield
                self._end()
                if not self._is_short_lived:
                    self._take_room(memories)
                held = self.workspace.held_bytes()
                self.workspace.stream_use = replace(self.flow.stream_use, held_bytes=held)
            except BaseException as error:
                self._abort(error)
                raise

    def _take_room(self, memories: list[Memory]) -> None:
        """Add the capture's memory to the pool's count. Raise if eager calls no longer fit."""
        for before, now in zip(memories, self.workspace.memories(), strict=True):
            self.pool.bytes += max(0, now.reserved - before.reserved)
            # A backward's pool will take about as much again.
            held = (now.reserved - before.allocated) * (1 + self._awaits_backward)
            if now.reserved > before.reserved and before.peak + held > now.limit:
                raise Unreplayable(Cause.NO_ROOM(general=True))

    def scheduling(self) -> AbstractContextManager[None]:
        """Return a context that spreads operations over streams by their data dependencies."""
        if self._is_short_lived or self.workspace.why_plain:
            return nullcontext()
        return traced_by(self.flow.on_op)

    def outside(self, work: Callable[[], _Result]) -> _Result:
        """During a capture, run work at once, on the callers' streams and outside the pool.

        CUDA forbids only the capturing thread to allocate, copy and wait.
        """

        def run() -> _Result:
            for caller in reversed(self._callers):
                torch.accelerator.set_device_index(caller.device_index)
                torch.accelerator.set_stream(caller)
            return work()

        with ThreadPoolExecutor(1, "branchpar") as thread:
            return thread.submit(run).result()

    def _begin(self) -> None:
        workspace, backend = self.workspace, BACKENDS[self.workspace.device.type]
        # Outside inference mode, since every replay writes to tensors that torch makes here.
        with on_each_device(self._origins), torch.inference_mode(False):
            segment = backend(
                workspace.devices,
                self.pool.handle,
                draws=self._draws,
                marks_states=self.marks_states,
            )
            self.segments.append(segment)
            self._open = True  # First, so that an interrupt cannot leave it open unseen.
            segment.begin()
        # A cut may come in the middle of a branch, whose stream has to go on in this segment.
        is_first = len(self.segments) == 1
        for stream in workspace.streams if is_first else workspace.stream_pool.acquired:
            stream.wait_stream(self._origins[0])  # Or its work would run now, and not be recorded.
        workspace.stream_pool.segments += 1
        self.flow.start(segment)

    def _end(self) -> None:
        if not self._open:
            raise Unreplayable(BROKEN)
        workspace = self.workspace
        self.flow.end_segment()
        for stream in workspace.current_streams():
            workspace.stream_pool.include(stream)
        try:
            with on_each_device(self._origins):
                self.segments[-1].end(workspace.stream_pool.acquired)
        except RuntimeError as error:
            self._open, self.pool.is_broken = False, True
            raise _failure(error) from None
        self._open = False
        self.pool.first_segment = self.pool.first_segment or self.segments[-1]

    def _abort(self, error: BaseException) -> None:
        """End a capture after an error. Raise ``Unreplayable`` if capturing caused the error."""
        try:
            self._end()
        except Unreplayable:
            if isinstance(error, Exception) and not isinstance(error, Unreplayable):
                raise _failure(error) from None
        if isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError) or "captur" in str(error)
        ):
            raise _failure(error) from None


def launch(workspace: Workspace, segment: Any) -> None:
    """Replay one CUDA graph, in order with the current stream of each of its devices."""
    if len(workspace.devices) == 1:
        return segment.replay()
    first, *others = workspace.current_streams()
    for other in others:  # Or it could read an input or a weight that is being written there.
        first.wait_stream(other)
    try:
        segment.replay()
    finally:
        done = first.record_event()
        for other in others:  # Or a caller there could read a result that is being written.
            other.wait_event(done)


def on_each_device(current: Sequence[torch.Stream]) -> AbstractContextManager[None]:
    """Return a context that makes these streams current, and the first one's device too."""
    return streams.on_streams(*reversed(current))


def _failure(error: Exception) -> Unreplayable:
    if isinstance(error, torch.OutOfMemoryError):
        return Unreplayable(Cause.NO_ROOM(general=True))
    where = users_line_in(error.__traceback__)
    return Unreplayable(Cause.RECORDING_FAILED(first_line(error), where))


def free_failed_capture(reason: FallbackReason) -> None:
    """Free a failed capture's pool, which lies in reference cycles, if memory is short."""
    if reason.cause is Cause.NO_ROOM:
        gc.collect()


def copy_into(destinations: list[Tensor], sources: Sequence[Tensor]) -> None:
    if len(destinations) > 1:
        internals.foreach_copy_(destinations, list(sources))
    else:
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)
