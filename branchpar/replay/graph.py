"""Capture work on streams of our own, and keep replays that share those streams apart."""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import internals, observe
from ..fallback import users_line_in
from ..runtime import streams
from ..trace import Obstacle, Unreplayable
from .cuda import CudaGraph

# By device type, the class that can capture there.
BACKENDS: dict[str, Any] = {"cuda": CudaGraph}

_PRIORITY = -1
_lock = threading.RLock()
# By capture stream: where the last graph that was captured on it was replayed, and its end.
_last_turn: dict[torch.Stream, tuple[torch.Stream, torch.Event]] = {}
_origins: dict[torch.device, torch.Stream] = {}


def can_capture(device: torch.device | None) -> bool:
    return device is not None and device.type in BACKENDS


class Workspace:
    """The memory pool and the capture streams of the graphs that make up one recording."""

    def __init__(self, device: torch.device, first_stream: int = 0) -> None:
        self.device = device
        self.pool = BACKENDS[device.type].new_pool()
        self.dealer = streams.Dealer(_PRIORITY, first_stream)
        self.stream = self.dealer.deal(device)
        self._done = torch.Event(device)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Order the work inside after that of recordings which were captured on the same streams.

        Their kernels use those streams' cuBLAS workspaces, wherever they are replayed. This also
        keeps a recording's own memory safe when it is called from one stream and then another.
        """
        stream = torch.accelerator.current_stream(self.device.index)
        with _lock:
            for used in self.dealer.dealt:
                last = _last_turn.get(used)
                if last is not None and last[0] != stream:
                    stream.wait_event(last[1])
            try:
                yield
            finally:
                self._done.record(stream)
                _last_turn.update(dict.fromkeys(self.dealer.dealt, (stream, self._done)))


class Graph:
    """Captured work, in segments if the host has something to do in between."""

    def __init__(self, workspace: Workspace, *, draws: bool) -> None:
        self.segments: list[Any] = []
        self._workspace = workspace
        self._draws = draws
        self._open = False
        device = workspace.device
        # Torch frees the cuBLAS workspace of a graph's first stream along with the graph, though
        # other graphs may use it. So a capture starts on a stream that runs nothing.
        if device not in _origins:
            streams.ring(device, _PRIORITY)
            _origins[device] = torch.Stream(device, priority=_PRIORITY)
        self._origin = _origins[device]

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Record the work inside, without running it. Raise ``Unreplayable`` if that fails."""
        collects = gc.isenabled()
        gc.disable()  # Destroying an old graph is not allowed during a capture.
        try:
            with (
                _lock,
                streams.dealing(self._workspace.dealer),
                streams.on_streams(self._workspace.stream),
                on_this_thread(),
            ):
                self._begin()
                try:
                    yield
                except BaseException as error:
                    self._abort(error)
                    raise
                self._end()
        finally:
            if collects:
                gc.enable()

    def cut(self) -> None:
        """During a capture, end one segment and begin the next."""
        if torch.accelerator.current_stream(self._workspace.device.index) != self._workspace.stream:
            raise Unreplayable(Obstacle(None, "an optimizer steps on a stream of its own"))
        self._end()
        self._begin()

    def _begin(self) -> None:
        workspace = self._workspace
        segment = BACKENDS[workspace.device.type](
            workspace.device, workspace.pool, draws=self._draws
        )
        with streams.on_streams(self._origin):
            segment.begin()
        self.segments.append(segment)
        self._open = True
        workspace.stream.wait_stream(self._origin)

    def _end(self) -> None:
        self._open = False
        try:
            with streams.on_streams(self._origin):
                self.segments[-1].end(self._workspace.dealer.dealt)
        except RuntimeError as error:
            raise _failure(error) from None

    def _abort(self, error: BaseException) -> None:
        """End the capture. Tell a failure of the capture from an error of the user's code."""
        try:
            if self._open:
                self._end()
        except Unreplayable:
            if isinstance(error, Exception) and not isinstance(error, Unreplayable):
                raise _failure(error) from None
        if isinstance(error, RuntimeError) and (
            isinstance(error, torch.OutOfMemoryError) or "captur" in str(error)
        ):
            raise _failure(error) from None


def _failure(error: Exception) -> Unreplayable:
    return Unreplayable(Obstacle(None, observe.failure(error, users_line_in(error.__traceback__))))


@contextmanager
def on_this_thread() -> Iterator[None]:
    """Run backward on the calling thread, and cast weights afresh under autocast.

    cuDNN's plans and cuBLAS's handles belong to a thread, so a warm-up has to use the thread that
    will capture. A cached cast would be left out of a graph, and go stale.
    """
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def stand_ins(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Allocate a graph's inputs. Nothing else may have been allocated in its capture yet."""
    with torch.inference_mode(False):  # So that writes to them are counted.
        return [torch.empty_like(tensor) for tensor in tensors]


def copy_into(destinations: list[Tensor], sources: Sequence[Tensor]) -> None:
    if len(destinations) > 1:
        internals.foreach_copy_(destinations, list(sources))
    else:
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)
